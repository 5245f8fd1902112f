//! The log on a real disk, stepped by hand.

use std::os::unix::fs::FileExt;

use tempfile::TempDir;
use walrelay_wal::{Batch, Message, SegmentSize};
use walrelay_wire::{Oid, PgVersion, SqlState, Xid};

use super::*;
use crate::settings::Settings;

const LAYOUT: Layout = Layout {
    version: PgVersion::V15,
    system_id: 1,
    segment_size: SegmentSize::MIN,
};
const START: Lsn = Lsn(1 << 20);

fn create(mode: Mode) -> (TempDir, Log) {
    let temporary = tempfile::tempdir().unwrap();
    Log::create(
        &Dir::os(&temporary),
        &Origin {
            mode,
            ..Origin::primary(LAYOUT)
        },
    )
    .unwrap();
    let log = open(&temporary).unwrap();
    (temporary, log)
}

fn open(dir: &TempDir) -> DiskResult<Log> {
    let settings = Settings {
        max_wal_size: 2 << 20,
        ..Settings::default()
    };
    Log::open(
        &Dir::os(dir),
        SharedSettings::new(settings),
        Stats::default(),
    )
}

fn emit(primary: &Primary, len: usize) -> Lsn {
    let mut batch = Batch::default();
    let xid = primary.begin().xid().xid();
    batch.message(&Message {
        database: Oid(5),
        xid,
        top_xid: None,
        transactional: true,
        prefix: b"p",
        content: &vec![7; len],
    });
    let end = primary.append(&mut batch, true);
    primary.log().flush_now().unwrap();
    end
}

fn read(log: &Log, mut at: Lsn) -> Vec<u8> {
    let (mut reader, end, mut bytes) = (log.reader(), log.flushed().lsn, Vec::new());
    while at < end {
        let chunk = reader.read_blocking(at, end, 100_000).unwrap();
        at += chunk.bytes.len() as u64;
        bytes.extend_from_slice(&chunk.bytes);
    }
    bytes
}

fn flip(dir: &TempDir, lsn: Lsn) {
    let path = dir
        .path()
        .join("wal")
        .join(SegmentSize::MIN.file_name(TimelineId(1), lsn));
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(&[0xAA], SegmentSize::MIN.offset(lsn))
        .unwrap();
}

#[test]
fn flushed_wal_and_xids_survive_a_crash() {
    let (dir, log) = create(Mode::Primary);
    let primary = Primary::new(log.clone());
    for len in [10, 20, 2_500_000, 30] {
        emit(&primary, len);
    }
    let recovered = open(&dir).unwrap();
    assert_eq!(recovered.flushed(), log.flushed());
    assert!(read(&recovered, START) == read(&log, START));
    assert_eq!(Primary::new(recovered).next_xid().xid(), Xid(7));
    assert_eq!(verify(&Dir::os(&dir), |_, _| {}).unwrap().records, 5);
}

#[test]
fn a_fault_is_a_torn_tail_above_the_mark_and_damage_below_it() {
    let (dir, log) = create(Mode::Primary);
    let primary = Primary::new(log.clone());
    let marked = emit(&primary, 100);
    log.record_mark().unwrap();
    let (whole, torn, _after) = (
        emit(&primary, 100),
        emit(&primary, 100),
        emit(&primary, 100),
    );
    flip(&dir, torn.saturating_sub(20));
    assert_eq!(open(&dir).unwrap().flushed().lsn, whole);
    let file = std::fs::read(dir.path().join("wal/000000010000000000000001")).unwrap();
    assert!(
        file[whole.since(START) as usize..]
            .iter()
            .all(|&byte| byte == 0)
    );

    flip(&dir, marked + 50);
    let error = open(&dir).err().unwrap().to_string();
    assert!(
        error.contains("000000010000000000000001") && error.contains(&marked.to_string()),
        "{error}"
    );
}

#[test]
fn a_pin_holds_segments_back() {
    let (dir, log) = create(Mode::Primary);
    let primary = Primary::new(log.clone());
    let pin = log.pin(START + (1 << 20), Holder::Slot).unwrap();
    emit(&primary, 6_000_000);
    emit(&primary, 1);
    log.record_mark().unwrap();
    log.trim().unwrap();
    assert_eq!(log.oldest(), pin.lsn());
    assert_eq!(
        log.pin(START, Holder::Sender).err().unwrap().code,
        SqlState::UNDEFINED_FILE
    );
    drop(pin);
    log.trim().unwrap();
    assert_eq!(log.oldest(), Lsn(4 << 20));
    assert_eq!(
        std::fs::read_dir(dir.path().join("wal")).unwrap().count(),
        3
    );
    assert_eq!(open(&dir).unwrap().flushed(), log.flushed());
}

/// A primary's WAL, and the ends of its three messages.
fn upstream() -> (Vec<u8>, [Lsn; 3]) {
    let (_dir, log) = create(Mode::Primary);
    let primary = Primary::new(log.clone());
    let ends = [100, 50_000, 1_500_000].map(|len| emit(&primary, len));
    (read(&log, START), ends)
}

#[test]
fn a_relay_keeps_part_of_a_record_and_refuses_what_does_not_continue_it() {
    let (wal, ends) = upstream();
    let (dir, log) = create(Mode::Relay);
    Ingest::new(log.clone())
        .append_now(START, &wal[..16384])
        .unwrap();
    log.flush_now().unwrap();
    assert_eq!(log.acknowledgeable(), ends[0]);
    log.record_mark().unwrap();
    assert_eq!(log.acknowledgeable(), START + 16384);

    let log = open(&dir).unwrap();
    let mut ingest = Ingest::new(log.clone());
    let mut wrong = wal[16384..].to_vec();
    wrong[100] ^= 1;
    assert!(
        ingest
            .append_now(START + 16384, &wrong)
            .unwrap_err()
            .message
            .contains("checksum")
    );
    assert!(ingest.append_now(START + 24576, &wal[24576..]).is_err());
    ingest.append_now(START + 16384, &wal[16384..]).unwrap();
    log.flush_now().unwrap();
    assert!(read(&log, START) == wal);
}

#[test]
fn wal_past_a_fork_is_set_aside() {
    let (wal, ends) = upstream();
    for (fork, abandoned) in [(ends[1], 2), (ends[2], 0)] {
        let (dir, log) = create(Mode::Relay);
        let mut ingest = Ingest::new(log.clone());
        ingest.append_now(START, &wal).unwrap();
        log.flush_now().unwrap();
        log.prepare_ahead().unwrap();
        let mut stale = log.reader();
        ingest
            .switch_timeline(TimelineId(2), format!("1\t{fork}\tpromoted\n").as_bytes())
            .unwrap();

        assert_eq!(
            stale.read_blocking(START, fork, 100).is_err(),
            abandoned > 0
        );
        let set_aside = std::fs::read_dir(dir.path().join("abandoned"));
        assert_eq!(set_aside.map_or(0, Iterator::count), abandoned);
        let kept = fork.since(START) as usize;
        ingest.append_now(fork, &wal[kept..]).unwrap();
        log.flush_now().unwrap();
        let log = open(&dir).unwrap();
        assert_eq!(
            (log.flushed().timeline, log.flushed().lsn),
            (TimelineId(2), ends[2])
        );
        assert!(read(&log, START) == wal);
    }
}

#[test]
fn wal_that_is_pinned_only_for_a_crash_counts_as_read() {
    let (_temporary, log) = create(Mode::Primary);
    assert_eq!(log.first_unread(), Lsn::MAX);
    let decoder = log.pin(START, Holder::Decoder).unwrap();
    let sender = log.pin(START + 100, Holder::Sender).unwrap();
    assert_eq!(log.first_unread(), START);
    decoder.has_read(START + 200);
    assert_eq!(log.first_unread(), sender.lsn());
    assert_eq!(log.pinned_by(Holder::Decoder), Some(START));
}

#[test]
fn a_lost_segment_past_the_mark_is_no_torn_tail() {
    let (dir, log) = create(Mode::Primary);
    let end = emit(&Primary::new(log), 2_500_000);
    for start in [Lsn(2 << 20), Lsn(3 << 20)] {
        let name = SegmentSize::MIN.file_name(TimelineId(1), start);
        let (path, aside) = (dir.path().join("wal").join(name), dir.path().join("aside"));
        std::fs::rename(&path, &aside).unwrap();
        let refusal = open(&dir).err();
        assert!(matches!(refusal, Some(DiskError::Missing { path: named, .. }) if named == path));
        let lost = lost_segment(&Dir::os(&dir)).unwrap();
        assert_eq!(lost, Some((path.clone(), start)));
        std::fs::rename(&aside, &path).unwrap();
    }
    assert_eq!(open(&dir).unwrap().flushed().lsn, end);
}
