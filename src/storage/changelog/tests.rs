use std::sync::Arc;

use tempfile::TempDir;
use walrelay_wire::{Lsn, PgError, Timestamp, Xid};

use super::*;
use crate::storage::disk::{Dir, Open};

struct Fixture {
    dir: Dir,
    spills: Dir,
    table: Arc<Definition>,
    _temporary: TempDir,
}

/// Entry `n` starts at `100 n`.
fn lsn(n: u64) -> Lsn {
    Lsn(100 * n)
}

/// Entry 150 commits with a time from the future.
fn time(n: u64) -> Timestamp {
    Timestamp(if n == 150 { 2000 } else { 10 * n as i64 })
}

/// It does not compress, even when it is repeated.
fn tuple(n: u64, nth: u64) -> Vec<u8> {
    let mut tuple = vec![0; 1 + (n * 7919 % 3000) as usize];
    fastrand::Rng::with_seed(2 * n + nth).fill(&mut tuple);
    tuple
}

impl Fixture {
    fn new() -> (Fixture, Writer) {
        let temporary = tempfile::tempdir().unwrap();
        let root = Dir::os(temporary.path());
        let fixture = Fixture {
            dir: root.ensure_sub("log").unwrap(),
            spills: root.ensure_sub("spill").unwrap(),
            table: Arc::new(Definition::new(b"a table".to_vec())),
            _temporary: temporary,
        };
        let writer = Writer::create(fixture.dir.clone(), lsn(1)).unwrap();
        (fixture, writer)
    }

    fn insert<'a>(&self, tuple: &'a [u8]) -> Change<'a> {
        let kind = ChangeKind::Row(Row {
            action: Action::Insert,
            table: self.table.id,
            old: None,
            new: Some(tuple),
            toasted: Toasted::default(),
        });
        let (lsn, origin) = (Lsn(1), 0);
        Change {
            lsn,
            origin,
            xid: Xid(1),
            kind,
        }
    }

    /// Each entry has two changes left after a rollback, and every seventh is spilled.
    fn append(&self, writer: &mut Writer, entries: std::ops::Range<u64>) {
        for n in entries {
            let mut body = Body::default();
            body.note_use(&self.table, Action::Insert, Some(3));
            body.push(&self.insert(&tuple(n, 0)));
            let savepoint = body.len();
            body.note_use(&self.table, Action::Delete, None);
            body.push(&self.insert(&[9; 5000]));
            if n % 7 == 0 {
                body.spill(&self.spills, || n.to_string(), 0).unwrap();
            }
            body.truncate(savepoint, Abort::default());
            body.push(&self.insert(&tuple(n, 1)));
            let entry = Entry {
                kind: EntryKind::Commit,
                xid: Xid(n as u32),
                first: lsn(n),
                invalidated: Invalidated::default(),
                at: Stamp {
                    start: lsn(n),
                    end: lsn(n + 1),
                    time: time(n),
                    ..Stamp::default()
                },
            };
            writer.append(&entry, body).unwrap();
            if n % 3 == 0 {
                writer.publish().unwrap();
            }
        }
        writer.publish().unwrap();
    }

    /// The numbers of the entries from `n` on, each checked.
    fn read(&self, log: &ChangeLog, n: u64) -> ReadResult<Vec<u64>> {
        let mut reader = log.reader();
        let mut place = reader.near(lsn(n))?;
        reader.skip(&mut place, lsn(n), Io::Disk)?;
        let mut numbers = Vec::new();
        while let Some(found) = reader.entry(&mut place, Io::Disk)? {
            let (table, action) = (self.table.id, Action::Insert);
            assert_eq!(
                *found.uses,
                [Use {
                    table,
                    action,
                    short: Some(3)
                }]
            );
            assert_eq!(
                reader.definition(place.segment, table, Io::Disk)?,
                b"a table"
            );
            let n = found.entry.xid.0.into();
            let mut offset = 0;
            for nth in 0..2 {
                let (change, size) = reader.change(&found, offset, Io::Disk)?;
                assert_eq!(change, self.insert(&tuple(n, nth)));
                offset += size;
            }
            assert_eq!(offset, found.size());
            numbers.push(n);
            place = found.next;
        }
        Ok(numbers)
    }

    fn files(&self, extension: &str) -> Vec<String> {
        let names = self.dir.list().unwrap().into_iter();
        names.filter(|name| name.ends_with(extension)).collect()
    }

    #[track_caller]
    fn assert_holds(&self, writer: &Writer, entries: std::ops::Range<u64>) {
        let read = self.read(writer.log(), entries.start).unwrap();
        assert_eq!(read, entries.collect::<Vec<_>>());
    }
}

fn sync(writer: &mut Writer) -> Mark {
    let (mark, unsynced) = writer.flush().unwrap();
    unsynced.sync().unwrap();
    mark
}

#[test]
fn entries_are_found_from_any_position() {
    let (fixture, mut writer) = Fixture::new();
    fixture.append(&mut writer, 1..300);
    for n in [1, 2, 85, 86, 87, 170, 299, 300] {
        fixture.assert_holds(&writer, n..300);
    }
    assert!(fixture.spills.list().unwrap().is_empty());
    assert_eq!(writer.log().bytes_from(lsn(300)), 0);
    assert!((400_000..600_000).contains(&writer.log().bytes_from(lsn(150))));
}

#[test]
fn the_newest_entry_needs_no_disk() {
    let (fixture, mut writer) = Fixture::new();
    fixture.append(&mut writer, 1..3);
    let mut reader = writer.log().reader();
    let mut place = reader.near(lsn(1)).unwrap();
    assert!(reader.entry(&mut place, Io::Memory).unwrap().is_some());
    fixture.append(&mut writer, 3..60);
    reader.rest();
    let old = reader.entry(&mut place, Io::Memory);
    assert!(matches!(old, Err(ReadError::NeedsDisk)));
}

#[test]
fn opening_drops_what_followed_the_mark() {
    let (fixture, mut writer) = Fixture::new();
    fixture.append(&mut writer, 1..120);
    let mark = sync(&mut writer);
    fixture.append(&mut writer, 120..300);
    let old = writer.log().clone();
    drop(writer);
    assert!(matches!(fixture.read(&old, 1), Err(ReadError::Closed)));

    let mut writer = Writer::open(fixture.dir.clone(), mark, lsn(120)).unwrap();
    fixture.assert_holds(&writer, 1..120);
    fixture.append(&mut writer, 120..250);
    fixture.assert_holds(&writer, 1..250);
    assert_eq!(verify(&fixture.dir, sync(&mut writer)), Ok(249));
}

#[test]
fn trimming_keeps_what_is_needed_and_what_is_not_durable() {
    let (fixture, mut writer) = Fixture::new();
    let early = sync(&mut writer);
    fixture.append(&mut writer, 1..300);
    writer.trim(lsn(200), early).unwrap();
    fixture.assert_holds(&writer, 1..300);

    let mark = sync(&mut writer);
    writer.trim(lsn(200), mark).unwrap();
    fixture.assert_holds(&writer, 200..300);
    let first = writer.log().start();
    let spilled = (1..300).filter(|&n| n % 7 == 0 && lsn(n) >= first);
    assert!(first > lsn(80), "{first}");
    assert_eq!(fixture.files(".txn").len(), spilled.count());
    let error = PgError::from(fixture.read(writer.log(), 1).unwrap_err());
    assert!(error.message.contains("already been removed"), "{error}");
}

#[test]
fn damage_stops_only_the_readers_that_come_to_it() {
    let (fixture, mut writer) = Fixture::new();
    fixture.append(&mut writer, 1..200);
    let mark = sync(&mut writer);
    drop(writer);
    let first = &fixture.files(".log")[0];
    let file = fixture.dir.open(first, Open::Write).unwrap();
    for offset in [3, 400, 5000, file.size().unwrap() - 2] {
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset).unwrap();
        file.write_all_at(&[byte[0] ^ 0x40], offset).unwrap();
        assert!(
            verify(&fixture.dir, mark)
                .unwrap_err()
                .message
                .contains(first)
        );
        let writer = Writer::open(fixture.dir.clone(), mark, lsn(200)).unwrap();
        let error = PgError::from(fixture.read(writer.log(), 1).unwrap_err());
        assert!(error.message.contains(first), "{error}");
        fixture.assert_holds(&writer, 150..200);
        file.write_all_at(&byte, offset).unwrap();
    }
}

#[test]
fn a_fork_can_take_the_log_back_to_any_entry_and_again() {
    for back_to in [1, 2, 40, 85, 86, 87, 100, 119] {
        let (fixture, mut writer) = Fixture::new();
        fixture.append(&mut writer, 1..120);
        sync(&mut writer);
        let mut reader = writer.log().reader();
        let mut place = reader.near(lsn(back_to)).unwrap();
        reader.skip(&mut place, lsn(back_to), Io::Disk).unwrap();
        // The second round is a crash before the next checkpoint.
        for _ in 0..2 {
            drop(writer);
            writer = Writer::open(fixture.dir.clone(), place.into(), lsn(back_to)).unwrap();
            fixture.assert_holds(&writer, 1..back_to);
            fixture.append(&mut writer, 130..140);
            let expected: Vec<_> = (1..back_to).chain(130..140).collect();
            assert_eq!(fixture.read(writer.log(), 1).unwrap(), expected);
            assert_eq!(verify(&fixture.dir, sync(&mut writer)), Ok(back_to + 9));
        }
    }
}

#[test]
fn a_definition_is_stored_once_and_goes_with_the_last_segment_that_uses_it() {
    let (fixture, mut writer) = Fixture::new();
    fixture.append(&mut writer, 1..300);
    let first = fixture.files(".def");
    assert!(first.len() == 1 && fixture.files(".log").len() > 2);
    let mark = sync(&mut writer);
    writer.trim(lsn(299), mark).unwrap();
    assert_eq!(fixture.files(".def"), first);
    fixture.append(&mut writer, 300..600);
    let mark = sync(&mut writer);
    writer.trim(lsn(599), mark).unwrap();
    fixture.assert_holds(&writer, 599..600);
    assert!(fixture.files(".def").len() == 1 && fixture.files(".def") != first);
}

#[test]
fn new_entries_do_not_depend_on_a_lost_definition() {
    let (fixture, mut writer) = Fixture::new();
    fixture.append(&mut writer, 1..120);
    let mark = sync(&mut writer);
    drop(writer);
    let lost = &fixture.files(".def")[0];
    fixture.dir.remove(lost).unwrap();
    assert!(
        verify(&fixture.dir, mark)
            .unwrap_err()
            .message
            .contains(lost)
    );
    let mut writer = Writer::open(fixture.dir.clone(), mark, lsn(120)).unwrap();
    fixture.append(&mut writer, 120..130);
    fixture.assert_holds(&writer, 120..130);
}

#[test]
fn a_time_maps_to_the_first_commit_in_the_log_that_is_not_earlier() {
    let (fixture, mut writer) = Fixture::new();
    fixture.append(&mut writer, 1..300);
    let mark = sync(&mut writer);
    drop(writer);
    let writer = Writer::open(fixture.dir.clone(), mark, lsn(300)).unwrap();
    for wanted in (0..3100).step_by(47).map(Timestamp) {
        let mut reader = writer.log().reader();
        let first = (1..300).find(|&n| time(n) >= wanted).unwrap_or(300);
        let position = reader.position_at(wanted, lsn(1)).unwrap();
        assert!(lsn(first - 1) < position && position <= lsn(first));
        // The entries between the commit from the future and its time are no help to the search.
        let most = if (2000..2100).contains(&wanted.0) {
            500
        } else {
            300
        };
        assert!(reader.take_reads().disk_bytes < most << 10);
    }
}

#[test]
fn history_reaches_back_to_the_last_lost_segment() {
    let (fixture, mut writer) = Fixture::new();
    fixture.append(&mut writer, 1..400);
    let mark = sync(&mut writer);
    let spans = writer.log().spans_before(lsn(400));
    assert_eq!(writer.log().whole_from(), lsn(1));
    assert_eq!(writer.log().spans_before(spans[1].end).len(), 2);
    let (start, before) = writer.log().time_before(spans[1].start + 1).unwrap();
    assert_eq!(
        (start, Some(Timestamp(before.0 - 1))),
        (spans[1].start, spans[0].latest)
    );
    assert!(writer.log().time_after(start) >= Some(before));
    drop(writer);
    fixture.dir.remove(&fixture.files(".log")[1]).unwrap();
    let writer = Writer::open(fixture.dir.clone(), mark, lsn(400)).unwrap();
    assert_eq!(writer.log().whole_from(), spans[1].end);
}

#[test]
fn a_piece_keeps_its_changes_when_they_are_rolled_back_and_others_follow() {
    let (fixture, mut writer) = Fixture::new();
    let mut body = Body::default();
    let add = |body: &mut Body, n| {
        body.push(&fixture.insert(&tuple(n, 0)));
        body.spill(&fixture.spills, || "open".into(), 0).unwrap();
        body.len()
    };
    let (kept, end) = (add(&mut body, 1), add(&mut body, 2));
    writer.offer(&mut body, Xid(1), None).unwrap();
    let open = writer.log().open_transactions().remove(0);
    assert_eq!(open.status(0).published.len, 0);
    writer.publish().unwrap();
    assert_eq!(open.status(0).published.len, end);

    let before = open.piece(kept..end, 0).unwrap();
    body.truncate(kept, Abort::default());
    let end = add(&mut body, 3);
    assert!(open.piece(kept..end, 0).is_none());
    let after = open.piece(kept..end, 1).unwrap();
    drop(body);
    for (piece, n) in [(before, 2), (after, 3)] {
        let mut reader = writer.log().reader();
        let (change, _) = reader.piece_change(&piece, kept, Io::Disk).unwrap();
        assert_eq!(change, fixture.insert(&tuple(n, 0)));
    }
    writer.publish().unwrap();
    assert!(open.status(1).published.aborted.is_some());
    assert!(writer.log().open_transactions().is_empty());
}
