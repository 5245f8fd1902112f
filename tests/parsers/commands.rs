//! Text that is typed: replication commands, settings and timeline histories.

use walrelay::settings::{Setting, Settings};
use walrelay_wal::History;
use walrelay_wire::TimelineId;
use walrelay_wire::replication::Command;

pub fn run(input: &[u8]) {
    let _ = History::parse(TimelineId(9), input);
    let text = String::from_utf8_lossy(input);
    let _ = Command::parse(&text, &mut Vec::new());

    // What SHOW prints can be set again, and means the same.
    let mut settings = Settings::default();
    if let Some((name, value)) = text.split_once('=')
        && settings.set(name, value).is_ok()
    {
        let setting = Setting::require(name).unwrap();
        let shown = setting.show(&settings);
        settings.set(name, &shown).unwrap();
        assert_eq!(setting.show(&settings), shown);
    }
}
