//! Random interleavings of transactions, savepoints and restarts, against a model of what commits.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;
use tokio::time::timeout;
use walrelay_wal::{Batch, Layout, Message, Outcome, SegmentSize};
use walrelay_wire::{Lsn, Oid, PgVersion, Timestamp, Xid};

use super::{Decoder, Engine, OutputLimit, Step, verify};
use crate::settings::{Settings, SharedSettings};
use crate::stats::Stats;
use crate::storage::changelog::{ChangeKind, Io};
use crate::storage::disk::Dir;
use crate::storage::wal::{Holder, Log, Origin, Primary};

/// The last has no slot.
const DATABASES: [Oid; 3] = [Oid(5), Oid(6), Oid(7)];
const SESSIONS: usize = 5;

#[derive(Clone, Debug)]
enum Op {
    Emit {
        len: usize,
    },
    EmitAlone,
    Savepoint,
    Release,
    RollbackTo,
    Commit,
    Abort,
    /// Decodes up to so many bytes before the log's end.
    Decode {
        short: u64,
    },
    Checkpoint,
    Restart,
}

fn op() -> impl Strategy<Value = Op> {
    prop_oneof![
        8 => (8..200usize).prop_map(|len| Op::Emit { len }),
        3 => (8..40_000usize).prop_map(|len| Op::Emit { len }),
        1 => Just(Op::EmitAlone),
        4 => Just(Op::Savepoint),
        2 => Just(Op::Release),
        2 => Just(Op::RollbackTo),
        2 => Just(Op::Commit),
        1 => Just(Op::Abort),
        2 => (0..300u64).prop_map(|short| Op::Decode { short }),
        1 => prop_oneof![Just(Op::Checkpoint), Just(Op::Restart)],
    ]
}

/// A transaction or an open savepoint.
#[derive(Default)]
struct Level {
    xid: Xid,
    has_logged: bool,
    released: Vec<Xid>,
    messages: Vec<u64>,
}

struct World {
    dir: Dir,
    settings: SharedSettings,
    primary: Primary,
    engine: Option<Engine>,
    sessions: [Vec<Level>; SESSIONS],
    /// For each database, the numbers of the messages of each entry.
    committed: [Vec<Vec<u64>>; 3],
    messages: u64,
    _temporary: TempDir,
}

impl World {
    fn new() -> World {
        let temporary = TempDir::new().unwrap();
        let dir = Dir::os(&temporary);
        let layout = Layout {
            version: PgVersion::V15,
            system_id: 1,
            segment_size: SegmentSize::MIN,
        };
        Log::create(&dir, &Origin::primary(layout)).unwrap();
        let settings = SharedSettings::new(Settings {
            logical_decoding_work_mem: 64 << 10,
            ..Settings::default()
        });
        let log = Log::open(&dir, settings.clone(), Stats::default()).unwrap();
        let mut world = World {
            dir,
            settings,
            primary: Primary::new(log),
            engine: None,
            sessions: Default::default(),
            committed: Default::default(),
            messages: 0,
            _temporary: temporary,
        };
        world.primary.log().flush_now().unwrap();
        world.restart();
        for database in &DATABASES[..2] {
            world.engine().capture(*database).unwrap();
            world.engine().complete(*database, Lsn::INVALID).unwrap();
        }
        world
    }

    fn engine(&mut self) -> &mut Engine {
        self.engine.as_mut().unwrap()
    }

    fn restart(&mut self) {
        self.engine = None;
        let (log, settings) = (self.primary.log().clone(), self.settings.clone());
        self.engine = Some(Engine::open(&self.dir, log, settings, Stats::default()).unwrap());
    }

    fn decode(&mut self, short: u64) {
        self.primary.log().flush_now().unwrap();
        let limit = self.primary.log().flushed().lsn.saturating_sub(short);
        while self.engine().step(OutputLimit::UpTo(limit)).unwrap() == Step::Decoded {}
    }

    fn emit(&mut self, database: Oid, xid: Xid, top_xid: Option<Xid>, len: usize) -> u64 {
        self.messages += 1;
        let mut content = self.messages.to_le_bytes().to_vec();
        content.resize(len, self.messages as u8);
        let mut batch = Batch::default();
        batch.message(&Message {
            database,
            xid,
            top_xid,
            transactional: xid != Xid::INVALID,
            prefix: b"p",
            content: &content,
        });
        self.primary.append(&mut batch, true);
        self.messages
    }

    fn end(&mut self, database: Oid, level: &Level, commit: bool) {
        let (mut batch, subxacts) = (Batch::default(), &level.released);
        let (xid, time) = (level.xid, Timestamp(1));
        let outcome = Outcome {
            database,
            xid,
            subxacts,
            time,
        };
        match commit {
            _ if xid == Xid::INVALID => return,
            true => batch.commit(&outcome),
            false => batch.abort(&outcome),
        }
        self.primary.append(&mut batch, true);
    }

    fn apply(&mut self, session: usize, op: Op) {
        let (which, mut levels) = (session % 3, std::mem::take(&mut self.sessions[session]));
        let database = DATABASES[which];
        if levels.is_empty() {
            levels.push(Level::default());
        }
        match op {
            Op::Emit { len } => {
                for level in levels.iter_mut().filter(|level| level.xid == Xid::INVALID) {
                    level.xid = self.primary.assign_subxid().xid();
                }
                let (top, level) = (levels[0].xid, levels.last_mut().unwrap());
                let first = !std::mem::replace(&mut level.has_logged, true);
                let top_xid = (first && level.xid != top).then_some(top);
                level
                    .messages
                    .push(self.emit(database, level.xid, top_xid, len));
            }
            Op::EmitAlone => {
                let number = self.emit(database, Xid::INVALID, None, 8);
                self.committed[which].push(vec![number]);
            }
            Op::Savepoint => levels.push(Level::default()),
            Op::Release if levels.len() > 1 => release(&mut levels),
            Op::RollbackTo if levels.len() > 1 => self.end(database, &levels.pop().unwrap(), false),
            Op::Release | Op::RollbackTo => {}
            Op::Commit => {
                (1..levels.len()).for_each(|_| release(&mut levels));
                let level = levels.remove(0);
                self.end(database, &level, true);
                self.committed[which].extend(level.xid.valid().map(|_| level.messages));
            }
            Op::Abort => levels
                .drain(..)
                .rev()
                .for_each(|level| self.end(database, &level, false)),
            Op::Decode { short } => self.decode(short),
            Op::Checkpoint => self.engine().checkpoint().unwrap(),
            Op::Restart => self.restart(),
        }
        self.sessions[session] = levels;
    }

    fn logged(&mut self, database: Oid) -> Vec<Vec<u64>> {
        let log = self.engine().databases()[&database].log.clone();
        let mut reader = log.reader();
        let (mut place, mut entries) = (reader.near(log.start()).unwrap(), Vec::new());
        while let Some(found) = reader.entry(&mut place, Io::Disk).unwrap() {
            let (mut offset, mut numbers) = (0, Vec::new());
            while offset < found.size() {
                let (change, size) = reader.change(&found, offset, Io::Disk).unwrap();
                let ChangeKind::Message { content, .. } = change.kind else {
                    panic!("{change:?}");
                };
                numbers.push(u64::from_le_bytes(*content.first_chunk().unwrap()));
                offset += size;
            }
            entries.push(numbers);
            place = found.next;
        }
        entries
    }

    fn spill_files(&self) -> usize {
        self.dir.sub("logical").sub("spill").list().unwrap().len()
    }
}

fn release(levels: &mut Vec<Level>) {
    let (child, parent) = (levels.pop().unwrap(), levels.last_mut().unwrap());
    parent
        .released
        .extend(child.xid.valid().into_iter().chain(child.released));
    parent.messages.extend(child.messages);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: std::env::var("PROPTEST_CASES").map_or(24, |cases| cases.parse().unwrap()),
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_commits_comes_out_whole_and_in_order(ops in prop::collection::vec((0..SESSIONS, op()), 0..300)) {
        let mut world = World::new();
        let commits = (0..SESSIONS).map(|session| (session, Op::Commit));
        ops.into_iter().chain(commits).for_each(|(session, op)| world.apply(session, op));
        world.decode(0);
        world.engine().checkpoint().unwrap();
        for (which, (database, entries)) in verify(&world.dir).unwrap().into_iter().enumerate() {
            prop_assert_eq!(&world.logged(database), &world.committed[which]);
            prop_assert_eq!(entries, Ok(world.committed[which].len() as u64));
        }
        prop_assert_eq!(world.spill_files(), 0);
        let log = world.primary.log();
        prop_assert_eq!(log.pinned_by(Holder::Decoder), Some(log.flushed().lsn));
    }
}

#[test]
fn a_crashed_transaction_is_let_go_at_the_next_start() {
    let mut world = World::new();
    let begun = world.primary.insert_lsn();
    world.apply(0, Op::Emit { len: 100_000 });
    world.decode(0);
    world.engine().checkpoint().unwrap();
    assert_eq!(world.spill_files(), 1);
    assert_eq!(world.primary.log().pinned_by(Holder::Decoder), Some(begun));

    world.primary = Primary::new(world.primary.log().clone());
    world.decode(0);
    world.engine().checkpoint().unwrap();
    assert_eq!(world.spill_files(), 0);
    assert!(world.primary.log().pinned_by(Holder::Decoder) > Some(begun));
    assert!(world.logged(DATABASES[0]).is_empty());
}

#[test]
fn without_slots_nothing_is_read_or_kept() {
    let mut world = World::new();
    world.apply(0, Op::Emit { len: 100_000 });
    world.decode(0);
    world.engine().retain(&Default::default()).unwrap();
    for restart in [false, true] {
        if restart {
            world.restart();
        }
        world.apply(1, Op::EmitAlone);
        world.primary.log().flush_now().unwrap();
        assert_eq!(world.engine().step(OutputLimit::Open), Ok(Step::Idle));
        assert_eq!(world.primary.log().pinned_by(Holder::Decoder), None);
        assert_eq!(world.dir.sub("logical").list().unwrap(), ["spill", "state"]);
        assert_eq!(world.spill_files(), 0);
    }
}

#[tokio::test]
async fn a_wait_for_the_decoder_ends_where_it_can_get_no_further() {
    let mut world = World::new();
    let mut ends = Vec::new();
    for _ in 0..50 {
        world.apply(0, Op::EmitAlone);
        ends.push(world.primary.log().end());
    }
    world.engine = None;
    let (log, settings) = (world.primary.log().clone(), world.settings.clone());
    log.flush_now().unwrap();
    let (first, last) = (ends[0], log.end());
    let (gate, limit) = tokio::sync::watch::channel(OutputLimit::UpTo(first));
    let decoder = Decoder::start(&world.dir, log, settings, Stats::default(), limit, None).unwrap();
    decoder.catch_up(last).await.unwrap();
    assert_eq!(decoder.position(), first);
    for limit in ends {
        gate.send_replace(OutputLimit::UpTo(limit));
        decoder.catch_up(last).await.unwrap();
        assert_eq!(decoder.position(), limit);
    }
    gate.send_replace(OutputLimit::Open);
    // As after a fork that took the position back.
    let beyond = timeout(Duration::from_secs(60), decoder.catch_up(last + 8));
    beyond.await.unwrap().unwrap();
    decoder.retain(Default::default).await.unwrap();
    let never = timeout(Duration::from_secs(60), decoder.reach(last + 8));
    assert_eq!(never.await.unwrap(), Err(super::interrupted()));
    decoder.stop().await;
}
