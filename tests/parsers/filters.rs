//! A row filter's node tree on one line, then a row with a column on each line.

use walrelay_proto::filter::Filter;
use walrelay_proto::heap::Datum;
use walrelay_proto::values::Encoding;

pub fn run(input: &[u8]) {
    let mut lines = input.split(|&byte| byte == b'\n');
    if let Ok(filter) = Filter::parse(lines.next().unwrap_or_default(), Encoding::UTF8) {
        let row: Vec<_> = lines.map(Datum::Inline).chain([Datum::Null]).collect();
        let _ = filter.matches(&row);
    }
}
