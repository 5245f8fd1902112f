//! A twin's messages, one a line, as far as the merge of its slots.

use walrelay::slots::merge::{Standing, Step, Tombstones, step};
use walrelay::slots::{SlotId, SlotState};
use walrelay::twins::{Heard, Hello, Update};
use walrelay_wal::History;
use walrelay_wire::{TimelineId, Timestamp};

pub fn run(input: &[u8]) {
    let own_history = History::parse(TimelineId(3), b"1 0/40\n2 0/50").unwrap();
    let (mut heard, mut dropped) = (Heard::default(), Tombstones::default());
    let mut own: Option<SlotState> = None;
    for line in input.split(|&byte| byte == b'\n') {
        if let Ok(hello) = Hello::parse(line) {
            let _ = hello.agree(&hello);
        }
        let Ok(mut update) = Update::parse(line) else {
            continue;
        };
        let Ok(news) = heard.take(&mut update) else {
            return;
        };
        dropped.extend((update.dropped.iter()).map(|&(id, at)| (SlotId(id), Timestamp(at))));
        dropped.bury(SlotId(1), Timestamp(0));
        let standing = Standing::of(&news.history, &own_history);
        for twin in news
            .slots
            .iter()
            .filter_map(|slot| standing.translate(slot))
        {
            if let Step::Become(state) = step(own.as_ref(), &twin, &dropped) {
                assert_eq!(step(Some(&state), &twin, &dropped), Step::Nothing);
                own = Some(*state);
            }
        }
    }
}
