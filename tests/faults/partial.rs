//! A disk that fills in the middle of a flush which spans several segments.

use walrelay::settings::{Settings, SharedSettings};
use walrelay::stats::Stats;
use walrelay::storage::wal::{Ingest, Log, Mode, Origin, Primary};
use walrelay_wal::{Batch, Layout, Message, SegmentSize};
use walrelay_wire::{Lsn, Oid, PgVersion};

use crate::disk::{Fault, FaultyDisk, Operation};

const START: Lsn = Lsn(1 << 20);

fn create(mode: Mode) -> (FaultyDisk, Log) {
    let disk = FaultyDisk::new(0, None);
    let origin = Origin::primary(Layout {
        version: PgVersion::V15,
        system_id: 1,
        segment_size: SegmentSize::MIN,
    });
    Log::create(&disk.dir(), &Origin { mode, ..origin }).unwrap();
    let settings = SharedSettings::new(Settings::default());
    let log = Log::open(&disk.dir(), settings, Stats::default()).unwrap();
    (disk, log)
}

fn emit(primary: &Primary, len: usize) -> Lsn {
    let mut batch = Batch::default();
    batch.message(&Message {
        database: Oid(5),
        xid: primary.begin().xid().xid(),
        top_xid: None,
        transactional: true,
        prefix: b"p",
        content: &vec![7; len],
    });
    primary.append(&mut batch, true)
}

fn published(log: &Log) -> Vec<u8> {
    let (mut reader, end, mut bytes) = (log.reader(), log.flushed().lsn, Vec::new());
    while START + (bytes.len() as u64) < end {
        let chunk = reader.read_blocking(START + bytes.len() as u64, end, 100_000);
        bytes.extend_from_slice(&chunk.unwrap().bytes);
    }
    bytes
}

/// WAL that is not published is never read, so it could not be removed to make room for the rest.
#[test]
fn what_fits_of_a_flush_is_published() {
    let (disk, log) = create(Mode::Primary);
    let primary = Primary::new(log.clone());
    emit(&primary, 100);
    log.flush_now().unwrap();
    let first = log.flushed().lsn.since(START) as usize;
    let ends = [400_000; 6].map(|len| emit(&primary, len));
    disk.plan(Fault::Full, 0, Operation::Growth);
    assert!(log.flush_now().is_err());
    assert_eq!(log.flushed().lsn, ends[1], "whole records only");
    disk.heal();
    log.flush_now().unwrap();
    assert_eq!(log.flushed().lsn, ends[5]);
    let wal = published(&log);

    let (disk, log) = create(Mode::Relay);
    let mut ingest = Ingest::new(log.clone());
    ingest.append_now(START, &wal[..first]).unwrap();
    log.flush_now().unwrap();
    ingest.append_now(ingest.end(), &wal[first..]).unwrap();
    disk.plan(Fault::Full, 0, Operation::Growth);
    assert!(log.flush_now().is_err());
    let flushed = log.flushed();
    assert_eq!((flushed.record_end, flushed.lsn), (ends[1], Lsn(2 << 20)));
    disk.heal();
    log.flush_now().unwrap();
    assert!(published(&log) == wal);
}
