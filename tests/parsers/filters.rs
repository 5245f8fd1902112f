//! A row filter's node tree on one line, then a row with a column on each line.

use walrelay_values::Encoding;
use walrelay_values::filter::Filter;
use walrelay_wal::heap::Datum;

pub fn run(input: &[u8]) {
    let mut lines = input.split(|&byte| byte == b'\n');
    if let Ok(filter) = Filter::parse(lines.next().unwrap_or_default(), Encoding::UTF8) {
        let row: Vec<_> = lines.map(Datum::Inline).chain([Datum::Null]).collect();
        let _ = filter.matches(&row);
    }
}
