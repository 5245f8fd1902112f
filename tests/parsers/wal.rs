//! A stream of WAL. The input says how to write it, where to damage it and how to cut it up.

use bytes::BytesMut;
use walrelay_wal::{Batch, Encoder, Layout, Message, Parser, SegmentSize};
use walrelay_wire::{Lsn, Oid, PgVersion, TimelineId, Xid};

const LAYOUT: Layout = Layout {
    version: PgVersion::V18,
    system_id: 1,
    segment_size: SegmentSize::MIN,
};
const START: Lsn = Lsn(1 << 20);

/// Each record's end and body, up to the first error.
fn parse(wal: &[u8], from: usize, chunk: usize) -> Vec<(Lsn, Vec<u8>)> {
    // Page headers have no checksum, so only a known start rules out that records are passed over.
    let mut parser = match from {
        0 => Parser::after(LAYOUT, Lsn::INVALID, START),
        _ => Parser::new(LAYOUT, START + from as u64),
    };
    let mut records = Vec::new();
    for mut input in wal[from..].chunks(chunk) {
        loop {
            match parser.next(&mut input) {
                Ok(Some(record)) => records.push((record.end, record.body.to_vec())),
                Ok(None) => break,
                Err(_) => return records,
            }
        }
    }
    records
}

/// Trusting what is damaged may give any records, but no panic.
fn skim(mut wal: &[u8]) {
    let mut parser = Parser::new(LAYOUT, START);
    parser.trust(true);
    while let Ok(Some(_)) = parser.next(&mut wal) {
        parser.skim(&mut wal, |_, _| true);
    }
}

pub fn run(input: &[u8]) {
    let mut numbers = input
        .as_chunks()
        .0
        .iter()
        .map(|pair| usize::from(u16::from_le_bytes(*pair)));
    let chunk = 7 + numbers.next().unwrap_or(0);
    let (mut encoder, mut wal) = (
        Encoder::new(LAYOUT, TimelineId(1), Lsn::INVALID, START),
        BytesMut::new(),
    );
    for length in numbers.by_ref().take(4) {
        let (mut batch, content) = (Batch::default(), &vec![0; length % 17_000]);
        batch.message(&Message {
            database: Oid(5),
            xid: Xid(3),
            top_xid: None,
            transactional: true,
            prefix: b"p",
            content,
        });
        encoder.append(&mut batch, &mut wal);
    }
    let written = parse(&wal, 0, chunk);
    assert_eq!(written.last().map_or(START, |(end, _)| *end), encoder.end());

    while let (Some(at), Some(value)) = (numbers.next(), numbers.next()) {
        let at = at % wal.len();
        wal[at] = value as u8;
    }
    let read = parse(&wal, 0, chunk);
    assert!(
        read == parse(&wal, 0, usize::MAX),
        "the records depend on how the bytes arrive"
    );
    assert!(written.starts_with(&read), "a damaged record was believed");
    skim(&wal);
    if wal.len() > 8192 {
        parse(&wal, 8192, chunk);
    }
}
