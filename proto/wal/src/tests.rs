//! Properties of the encoder and the parser together.

use bytes::BytesMut;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::body::{LogicalMessage, RunningXacts, XactKind, XactRecord};
use crate::*;
use walrelay_wire::{Oid, PgVersion, TimelineId, Timestamp, Xid};

const LAYOUT: Layout = Layout {
    version: PgVersion::V15,
    system_id: 77,
    segment_size: SegmentSize::MIN,
};
const START: Lsn = Lsn(1 << 20);

fn message(content: &[u8]) -> Message<'_> {
    Message {
        database: Oid(5),
        xid: Xid(9),
        top_xid: (content.len() % 3 == 1).then_some(Xid(8)),
        transactional: true,
        prefix: b"p",
        content,
    }
}

/// A log of messages with contents of these lengths, and a switch for each `None`.
fn encode(steps: &[Option<usize>]) -> (BytesMut, Vec<Lsn>) {
    let mut encoder = Encoder::new(LAYOUT, TimelineId(1), Lsn::INVALID, START);
    let (mut wal, mut ends) = (BytesMut::new(), Vec::new());
    for step in steps {
        if let Some(len) = *step {
            let mut batch = Batch::default();
            batch.message(&message(&vec![len as u8; len]));
            encoder.append(&mut batch, &mut wal);
            ends.extend(batch.ends());
        } else {
            encoder.switch(&mut wal);
        }
        assert_eq!(encoder.end(), START + wal.len() as u64);
    }
    (wal, ends)
}

/// The end and content length of each message, up to the first error.
fn parse(wal: &[u8], from: Lsn, chunk: usize) -> (Vec<(Lsn, usize)>, Option<WalError>) {
    let mut parser = Parser::new(LAYOUT, from);
    let mut found = Vec::new();
    for mut input in wal[from.since(START) as usize..].chunks(chunk) {
        loop {
            match parser.next(&mut input) {
                Ok(Some(record)) if record.rmgr == Rmgr::LOGICAL_MESSAGE => {
                    let contents = record.contents().unwrap();
                    let content = LogicalMessage::read(contents.main).unwrap().content;
                    assert_eq!(content, vec![content.len() as u8; content.len()]);
                    assert_eq!(contents.top_xid, message(content).top_xid);
                    found.push((record.end, content.len()));
                }
                Ok(Some(switch)) => assert_eq!(LAYOUT.segment_size.offset(switch.end), 0),
                Ok(None) => break,
                Err(error) => return (found, Some(error)),
            }
        }
    }
    (found, None)
}

fn steps() -> impl Strategy<Value = Vec<Option<usize>>> {
    let step = prop_oneof![
        40 => (0..400_usize).prop_map(Some),
        20 => (7900..8300_usize).prop_map(Some),
        1 => (1_000_000..1_100_000_usize).prop_map(Some),
        1 => Just(None),
    ];
    proptest::collection::vec(step, 1..40)
}

/// The ends of the records that are not skimmed off.
fn skim(wal: &[u8], chunk: usize, trusting: bool, ignored: Oid) -> Vec<Lsn> {
    let mut parser = Parser::new(LAYOUT, START);
    parser.trust(trusting);
    let mut ends = Vec::new();
    for mut input in wal.chunks(chunk) {
        loop {
            parser.skim(&mut input, |database, _| database == ignored);
            match parser.next(&mut input).unwrap() {
                Some(record) => ends.push(record.end),
                None => break,
            }
        }
    }
    ends
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn records_read_back_in_any_chunks(steps in steps(), chunk in 23..20_000_usize) {
        let (wal, ends) = encode(&steps);
        let expected: Vec<_> = ends.into_iter().zip(steps.into_iter().flatten()).collect();
        prop_assert_eq!(parse(&wal, START, chunk), (expected.clone(), None));
        for (index, &(end, _)) in expected.iter().enumerate().step_by(13) {
            prop_assert_eq!(parse(&wal, end, chunk), (expected[index + 1..].to_vec(), None));
        }
    }

    #[test]
    fn skimming_leaves_out_only_trusted_records_of_ignored_databases(
        records in proptest::collection::vec((0..4_u32, 1..300_usize), 200..400),
        chunk in 4000..20_000_usize,
    ) {
        let (mut batch, mut wal) = (Batch::default(), BytesMut::new());
        for &(database, len) in &records {
            match database {
                3 => batch.message(&message(&vec![0; len])),
                _ => batch.page_change(Oid(database), &vec![0; len]),
            }
        }
        Encoder::new(LAYOUT, TimelineId(1), Lsn::INVALID, START).append(&mut batch, &mut wal);
        prop_assert_eq!(skim(&wal, chunk, false, Oid(1)), batch.ends());

        let seen = skim(&wal, chunk, true, Oid(1));
        let all = records.iter().zip(batch.ends());
        let (ignored, wanted): (Vec<_>, Vec<_>) = all.partition(|((database, _), _)| *database == 1);
        prop_assert!(wanted.iter().all(|(_, end)| seen.contains(end)));
        prop_assert!(seen.len() - wanted.len() < ignored.len() / 2);
    }

    #[test]
    fn damage_never_yields_another_record(steps in steps(), at: prop::sample::Index, bit in 0..8_u8) {
        let (mut wal, _) = encode(&steps);
        prop_assume!(!wal.is_empty());
        let (whole, _) = parse(&wal, START, 4096);
        let at = at.index(wal.len());
        wal[at] ^= 1_u8 << bit;
        let (found, _) = parse(&wal, START, 4096);
        prop_assert!(whole.starts_with(&found));
        prop_assert!(found.len() >= whole.iter().filter(|(end, _)| *end <= START + at as u64).count());
    }
}

#[test]
fn a_start_inside_a_record_finds_the_next() {
    let (wal, ends) = encode(&[Some(3 * 8192), Some(5)]);
    assert_eq!(
        parse(&wal, START + PAGE_SIZE, 1),
        (vec![(ends[1], 5)], None)
    );
}

#[test]
fn a_switch_record_may_cross_into_the_segment_that_it_ends() {
    let boundary = START + LAYOUT.segment_size.bytes();
    let end_of = |len| encode(&[Some(len)]).1[0];
    let guess = 1_045_000 + boundary.since(end_of(1_045_000)) as usize - 8;
    let len = (guess - 16..guess + 8)
        .find(|&len| end_of(len) + 8 == boundary)
        .unwrap();
    let (wal, ends) = encode(&[Some(len), None, Some(5)]);
    assert!(ends[1] > boundary + LAYOUT.segment_size.bytes());
    assert_eq!(parse(&wal, START, 4096).0.len(), 2);
    assert_eq!(parse(&wal, boundary, 4096), (vec![(ends[1], 5)], None));
}

#[test]
fn an_overwritten_continuation_drops_its_record() {
    let (mut wal, ends) = encode(&[Some(1), Some(9000)]);
    wal.truncate(PAGE_SIZE as usize);
    let mut encoder = Encoder::new(
        LAYOUT,
        TimelineId(1),
        LAYOUT.record_start(START),
        START + PAGE_SIZE,
    );
    let mut batch = Batch::default();
    batch.message(&message(&[2, 2]));
    encoder.append(&mut batch, &mut wal);
    assert!(
        parse(&wal, START, 100)
            .1
            .unwrap()
            .reason
            .contains("is missing")
    );
    wal[PAGE_SIZE as usize + 2] |= 0x8;
    assert_eq!(
        parse(&wal, START, 100),
        (vec![(ends[0], 1), (encoder.end(), 2)], None)
    );
}

#[test]
fn transaction_records_read_back() {
    let mut batch = Batch::default();
    batch.commit(&Outcome {
        database: Oid(5),
        xid: Xid(7),
        subxacts: &[Xid(8), Xid(9)],
        time: Timestamp(3),
    });
    batch.nothing_running(Xid(10));
    let mut wal = BytesMut::new();
    Encoder::new(LAYOUT, TimelineId(1), Lsn::INVALID, START).append(&mut batch, &mut wal);
    let (mut parser, mut input) = (Parser::new(LAYOUT, START), &wal[..]);

    let record = parser.next(&mut input).unwrap().unwrap();
    let commit = XactRecord::read(LAYOUT.version, record.info, record.contents().unwrap().main)
        .unwrap()
        .unwrap();
    assert_eq!(
        (record.xid, commit.kind, commit.database, commit.time),
        (Xid(7), XactKind::Commit, Some(Oid(5)), Timestamp(3))
    );
    assert!(commit.subxacts().eq([Xid(8), Xid(9)]));

    let record = parser.next(&mut input).unwrap().unwrap();
    let running = RunningXacts::read(record.contents().unwrap().main).unwrap();
    assert_eq!((running.oldest_running, running.xids().len()), (Xid(10), 0));
}

#[test]
fn a_false_continuation_at_the_start_hides_no_records() {
    let (mut wal, _) = encode(&[Some(100), Some(9000), Some(5)]);
    (wal[2], wal[17]) = (0x3, 0xF5);
    let (found, error) = parse(&wal, START, 4096);
    assert_eq!((found, error.unwrap().at), (vec![], START + PAGE_SIZE));
}
