//! A life with an archive: files leave the disk, the disk is lost, and a restore takes the archive
//! from a server that still runs.
//!
//! What was promised is noted with each snapshot. A restored directory goes on from the note of the
//! snapshot that it was made from, so it must keep all that a crash at that moment would have kept.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use parking_lot::Mutex;
use walrelay::server::archive::{restore, snapshot};
use walrelay::storage::archive::{
    ArchiveError, ArchiveResult, Archiver, RESTORING_FILE, Room, Snapshot, Tier,
};
use walrelay::storage::disk::Dir;
use walrelay::storage::wal::Log;
use walrelay_wire::{Lsn, PgError, PgResult, SqlState};

use super::World;
use crate::disk::{Fault, FaultyDisk, Operation};
use crate::producer::{Producer, Writer};
use crate::promises::Promises;
use crate::server::Server;
use crate::store::{Bucket, Client, Mishap};

/// What a server with an archive can do besides, and how likely each is.
pub const STEPS: [(&str, usize); 6] = [
    ("snapshot", 2),
    ("archive", 5),
    ("evict", 4),
    ("expire", 2),
    ("close segments", 2),
    ("trim", 1),
];
/// Gives a server something new to archive, to remove from its disk, and to delete from the store.
const ROUND: [&str; 16] = [
    "consumer",
    "save",
    "release",
    "expire",
    "trim",
    "write",
    "write",
    "write",
    "write",
    "write",
    "write",
    "flush",
    "mark",
    "decode",
    "checkpoint",
    "close segments",
];

/// What had been promised at a snapshot.
#[derive(Clone)]
struct Note {
    producer: Producer,
    slots: Promises<Option<Lsn>>,
    databases: Promises<()>,
    limit: Promises<Lsn>,
}

/// What all the servers of one archive share. A snapshot's time is the index of its note.
#[derive(Clone)]
struct Shared {
    bucket: Bucket,
    notes: Arc<Mutex<Vec<Note>>>,
}

pub struct Archived {
    shared: Shared,
    pub client: Arc<Client>,
    /// The running server's. Some run without an archiver, as without `archive_url`.
    archiver: Option<Archiver>,
    tier: Option<Tier>,
    snapshot: Option<Snapshot>,
    /// The time of the last state that a server took to be archived.
    acknowledged: Option<u64>,
    may_be_refused: bool,
    pub is_restored: bool,
}

impl Archived {
    fn new(shared: Shared, disk: &FaultyDisk) -> Archived {
        Archived {
            client: shared.bucket.client(disk),
            shared,
            archiver: None,
            tier: None,
            snapshot: None,
            acknowledged: None,
            may_be_refused: false,
            is_restored: false,
        }
    }

    /// Ends the process before, and opens the directory for the next.
    pub fn open(&mut self, disk: &FaultyDisk) -> PgResult<Dir> {
        (self.snapshot, self.archiver) = (None, None);
        let tier = Tier::open(
            Arc::new(disk.clone()),
            disk.dir().path(),
            self.client.clone(),
        );
        Ok(self.tier.insert(tier?).dir())
    }

    pub fn start(&mut self, log: &Log, writer: u64) {
        self.archiver = Some(Archiver::new(self.tier.as_ref().unwrap(), log, writer));
    }

    pub fn stop(&mut self) {
        self.archiver = None;
    }

    pub fn plan_mishap(&self, random: &mut Rng, within: u32) -> String {
        let (mishap, count) = (random.choice(Mishap::ALL).unwrap(), random.u32(..within));
        self.client.plan(mishap, count);
        format!("{mishap:?} after {count} requests")
    }

    /// No fault excuses a missing object, or a refusal of the archive's only server.
    fn judge(&self, result: ArchiveResult<()>) -> PgResult<()> {
        match &result {
            Err(ArchiveError::Overtaken(_)) => return Ok(()),
            Ok(()) | Err(ArchiveError::Store(_) | ArchiveError::Disk(_)) => {}
            Err(ArchiveError::Refused(_)) if self.may_be_refused => {}
            Err(error) => self.shared.bucket.note_violation(error.to_string()),
        }
        result.map_err(|error| PgError::new(SqlState::IO_ERROR, error.to_string()))
    }
}

/// Where to bring a fault while a server archives or a restore runs.
#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    Disk(Fault),
    Store(Mishap),
}

impl World {
    pub fn with_archive(mut self) -> World {
        let bucket = Bucket::new(self.random.u64(..));
        let notes = Arc::default();
        self.archived = Some(Archived::new(Shared { bucket, notes }, &self.disk));
        self
    }

    fn archived(&mut self) -> &mut Archived {
        self.archived.as_mut().unwrap()
    }

    pub(super) fn step_archive(&mut self, step: &str, server: &mut Server) -> PgResult<()> {
        let archived = self.archived.as_mut().unwrap();
        let Some(archiver) = &mut archived.archiver else {
            return Ok(());
        };
        let (tier, now) = (
            archived.tier.clone().unwrap(),
            archived.shared.notes.lock().len(),
        );
        let now = now as u64;
        let result = match step {
            "evict" => {
                let (cached, lacking) = (self.random.u64(..2) << 20, 0);
                return Ok(archiver.evict(Room { cached, lacking }).map(drop)?);
            }
            "expire" => {
                archiver.expire(now.saturating_sub(self.random.u64(..3)));
                Ok(())
            }
            "snapshot" => {
                archived.snapshot = None;
                let (claimed, log) = (archiver.claim(), server.log.clone());
                archived.judge(claimed)?;
                let taken = server.decoder(|_| Ok(snapshot(&tier, &log, now)))?;
                archived.shared.notes.lock().push(Note {
                    producer: self.producer.clone(),
                    slots: self.slots.clone(),
                    databases: self.databases.clone(),
                    limit: self.limit.clone(),
                });
                taken.map(|taken| archived.snapshot = Some(taken))
            }
            _ => {
                let Some(taken) = archived.snapshot.take() else {
                    self.step_archive("snapshot", server)?;
                    return match self.archived().snapshot {
                        Some(_) => self.step_archive(step, server),
                        None => Ok(()),
                    };
                };
                let done = archiver.archive(taken);
                let time = archiver.totals().extent.map(|extent| extent.time);
                archived.acknowledged = archived.acknowledged.max(time);
                done
            }
        };
        archived.judge(result)
    }

    fn steps(&mut self, steps: &[&str], server: &mut Server, writer: &mut Writer) -> Result<()> {
        for step in steps {
            self.step(step, server, writer)?;
            self.producer.observe(&server.log)?;
        }
        Ok(())
    }

    /// Starts a server on a healthy disk and store.
    fn start(&mut self) -> Result<(Server, Writer)> {
        self.story.push("\nhealthy start".into());
        self.heal();
        let mut server = self.open()?;
        let writer = self.check(&mut server)?;
        Ok((server, writer))
    }

    /// Once the faults are over, one attempt must archive all that is durable.
    fn archive_all(&mut self) -> Result<()> {
        let (mut server, mut writer) = self.start()?;
        self.steps(&["archive", "evict"], &mut server, &mut writer)?;
        let manifest = self.archived().shared.bucket.manifest();
        let end = manifest.and_then(|manifest| Some(manifest.extent?.end));
        let durable = server.log.flushed().record_end;
        ensure!(end == Some(durable), "{end:?} is archived, not {durable}");
        Ok(())
    }

    fn plan(&mut self, trouble: Trouble, count: u32) {
        self.story.push(format!("{trouble:?} after {count}"));
        match trouble {
            Trouble::Disk(fault) => self.disk.plan(fault, count, Operation::Any),
            Trouble::Store(mishap) => self.archived().client.plan(mishap, count),
        }
    }

    fn has_met_trouble(&mut self) -> bool {
        self.disk.failures() + self.archived().client.troubles().0 > 0
    }

    /// The world of a new machine with an empty disk. Its promises come with the restore.
    fn elsewhere(&mut self) -> World {
        let seed = self.random.u64(..);
        let disk = self.disk.another(seed);
        let mut next = World::new(seed, &disk, Producer::new(self.producer.mode()), None);
        let mut archived = Archived::new(self.archived().shared.clone(), &disk);
        (archived.acknowledged, archived.is_restored) = (self.archived().acknowledged, true);
        (next.archived, next.created) = (Some(archived), true);
        next.story.clone_from(&self.story);
        next.story.push("\nELSEWHERE".into());
        next
    }

    /// Restores, and does so again if the trouble that has been planned interrupts that.
    fn restore(&mut self) -> Result<()> {
        let (disk, client) = (self.disk.clone(), self.archived().client.clone());
        let dir = disk.dir();
        let attempt = |writer| {
            restore(
                Arc::new(disk.clone()),
                dir.path(),
                client.clone(),
                writer,
                |_, _| {},
            )
        };
        let outcome = attempt(self.random.u64(..));
        self.heal();
        if self.random.bool() {
            self.story.push("POWER LOSS".into());
            disk.lose_power();
        }
        if let Err(error) = outcome {
            ensure!(self.failures() > 0, "with no fault: {error:#}");
            // A directory with a control file and no mark is one that a server would start from.
            if dir.has(RESTORING_FILE)? || Log::identify(&dir)?.is_none() {
                attempt(self.random.u64(..)).context("the second restore failed")?;
            }
        }
        ensure!(!dir.has(RESTORING_FILE)?, "the restore is not finished");
        let archived = self.archived();
        let extent = archived.shared.bucket.manifest().and_then(|m| m.extent);
        let (extent, acknowledged) = (extent.context("no state")?, archived.acknowledged);
        ensure!(
            Some(extent.time) >= acknowledged,
            "state {} was restored, but {acknowledged:?} had been archived",
            extent.time
        );
        let note = archived.shared.notes.lock()[extent.time as usize].clone();
        (self.slots, self.databases, self.limit) = (note.slots, note.databases, note.limit);
        self.producer = note.producer;
        self.producer.restored(extent.end);
        let (server, _) = self.start()?;
        let flushed = server.log.flushed();
        Ok(server.gate.bound_restored(flushed.timeline, flushed.lsn)?)
    }

    fn restore_by_chance(&mut self) -> Result<()> {
        match self.random.u8(..3) {
            0 => self.plan_fault(150),
            1 => {
                let planned = (self.archived.as_ref().unwrap()).plan_mishap(&mut self.random, 15);
                self.story.push(planned);
            }
            _ => {}
        }
        self.restore()
    }

    /// Has a restore, and its server's first runs, come between two requests of this server. That
    /// goes on regardless, and must come to be refused.
    fn be_taken_over(&mut self, count: u32) -> Result<World> {
        let (mut server, mut writer) = self.start()?;
        let (mut next, result) = (self.elsewhere(), Arc::new(Mutex::new(None)));
        let place = result.clone();
        self.archived().may_be_refused = true;
        self.archived().client.intrude(count, move || {
            let lived = (next.restore_by_chance())
                .and_then(|()| next.run_and_crash(false))
                .and_then(|()| next.archive_all());
            *place.lock() = Some((next, lived));
        });
        let mut rounds_after = 0;
        while rounds_after < 2 {
            rounds_after += u32::from(result.lock().is_some());
            if self.random.bool() {
                (self.archived.as_ref().unwrap()).plan_mishap(&mut self.random, 12);
            }
            // The successor may delete what this server has only in the archive, so all may fail.
            for step in ROUND.into_iter().chain(["archive", "evict"]) {
                drop(self.steps(&[step], &mut server, &mut writer));
            }
            if self.disk.is_dead() || self.random.u8(..4) == 0 {
                self.heal();
                match self.open() {
                    Ok(again) if result.lock().is_some() => {
                        server = again;
                        break;
                    }
                    Ok(again) => server = again,
                    Err(_) if result.lock().is_some() => break,
                    Err(error) => return Err(error.into()),
                }
                match self.producer.recovered(&server.log) {
                    Ok(again) => writer = again,
                    Err(_) if result.lock().is_some() => break,
                    Err(error) => return Err(error),
                }
            }
            self.heal();
        }
        self.heal();
        let (archived, disk) = (self.archived.as_mut().unwrap(), &self.disk);
        archived.open(disk)?;
        archived.start(&server.log, self.random.u64(..));
        let claimed = archived.archiver.as_mut().unwrap().claim();
        ensure!(
            matches!(claimed, Err(ArchiveError::Refused(_))),
            "a server that was taken over claims the archive: {claimed:?}"
        );
        let (next, lived) = result.lock().take().unwrap();
        self.story.clone_from(&next.story);
        lived.map(|()| next)
    }

    /// Checks the directory, and then one that is restored from it.
    fn finish(&mut self) -> Result<()> {
        self.archive_all()?;
        self.check_at_last()?;
        *self = self.elsewhere();
        self.restore()?;
        self.check_at_last()
    }

    /// Runs `life`, and adds the store's own findings and the story to a violation.
    fn judged<T>(mut self, life: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
        let (lived, bucket) = (life(&mut self), self.archived().shared.bucket.clone());
        (bucket.check().and(lived)).with_context(|| self.story.join(", "))
    }

    pub fn live_archived(self) -> Result<()> {
        self.judged(|world| {
            for _ in 0..3 {
                world.run_and_crash(false)?;
                world.run_and_crash(false)?;
                let manifest = world.archived().shared.bucket.manifest();
                match world.random.u8(..3) {
                    _ if manifest.is_none_or(|manifest| manifest.extent.is_none()) => {}
                    0 => {
                        *world = world.elsewhere();
                        world.restore_by_chance()?;
                    }
                    1 => {
                        let count = world.random.u32(..25);
                        *world = world.be_taken_over(count)?;
                    }
                    _ => {}
                }
            }
            world.finish()
        })
    }

    /// Leaves a server that has files away, objects to delete, and new files to archive.
    fn prepare(&mut self) -> Result<(Server, Writer)> {
        let (mut server, mut writer) = self.start()?;
        self.steps(&ROUND, &mut server, &mut writer)?;
        self.steps(&["archive", "evict"], &mut server, &mut writer)?;
        self.steps(&ROUND, &mut server, &mut writer)?;
        Ok((server, writer))
    }

    /// Brings `trouble` after `count` operations of a claim, a swap and an eviction, and then a
    /// crash. Returns whether they had that many.
    pub fn archive_with(self, trouble: Trouble, count: u32) -> Result<bool> {
        self.judged(|world| {
            let (mut server, mut writer) = world.prepare()?;
            world.archived().start(&server.log, count.into());
            world.plan(trouble, count);
            // A second attempt follows a store's failure, but would make up for the disk's.
            let again = matches!(trouble, Trouble::Store(_)).then_some("archive");
            for step in ["archive", "evict"].into_iter().chain(again) {
                let stepped = world.step(step, &mut server, &mut writer);
                world.excuse(stepped, 0)?;
            }
            let was_met = world.has_met_trouble();
            drop((server, writer));
            world.heal();
            world.disk.lose_power();
            world.archive_all()?;
            world.check_at_last().map(|()| was_met)
        })
    }

    /// Takes the first `count` steps of a round before a snapshot, and the rest between it and its
    /// upload. The same process then archives again, and that state is restored. Returns whether
    /// there was a rest.
    pub fn work_while_archiving(self, count: usize) -> Result<bool> {
        self.judged(|world| {
            let (mut server, mut writer) = world.prepare()?;
            let (before, meanwhile) = ROUND.split_at(count);
            let after = &["archive", "evict", "archive"];
            let steps = [before, &["snapshot"], meanwhile, after].concat();
            world.steps(&steps, &mut server, &mut writer)?;
            world.check_changes(&mut server)?;
            *world = world.elsewhere();
            world.restore()?;
            world.check_at_last().map(|()| !meanwhile.is_empty())
        })
    }

    /// A full disk keeps the control file from giving up segments that are away. The server then
    /// archives, and must still be able to start.
    pub fn archive_after_failed_trim(self) -> Result<()> {
        self.judged(|world| {
            let (mut server, mut writer) = world.prepare()?;
            let mut untrimmed = ROUND.repeat(8);
            untrimmed.retain(|step| *step != "trim");
            untrimmed.push("archive");
            world.steps(&untrimmed, &mut server, &mut writer)?;
            let (archiver, cached, lacking) = (world.archived().archiver.as_ref().unwrap(), 0, 0);
            archiver.evict(Room { cached, lacking })?;
            archiver.expire(u64::MAX);
            let before = server.log.oldest();
            ensure!(server.log.is_away(before), "no segment is away");
            world.plan(Trouble::Disk(Fault::Full), 0);
            let has_failed = server.log.trim().is_err();
            ensure!(server.log.oldest() > before, "there was nothing to trim");
            ensure!(has_failed, "the trim did not fail");
            world.heal();
            world.steps(&["archive"], &mut server, &mut writer)?;
            drop((server, writer));
            world.finish()
        })
    }

    /// Like [`World::archive_with`], for a restore.
    pub fn restore_with(&mut self, trouble: Trouble, count: u32) -> Result<bool> {
        if self.archived().acknowledged.is_none() {
            self.prepare()?;
            self.archive_all()?;
        }
        self.elsewhere().judged(|world| {
            world.plan(trouble, count);
            world.restore()?;
            world.check_at_last().map(|()| world.has_met_trouble())
        })
    }

    /// Two new directories of one cluster start on an empty prefix, the second after `count`
    /// requests of the first. Returns whether the second has got it.
    pub fn race(self, count: u32) -> Result<bool> {
        fn claims(world: &mut World) -> Result<bool> {
            let (mut server, mut writer) = world.start()?;
            world.archived().may_be_refused = true;
            world.steps(&ROUND, &mut server, &mut writer)?;
            let claimed = world.archived().archiver.as_mut().unwrap().claim();
            match claimed {
                Ok(()) => world.steps(&["archive"], &mut server, &mut writer)?,
                Err(ArchiveError::Refused(_)) => {}
                Err(error) => bail!(error),
            }
            Ok(claimed.is_ok())
        }
        self.judged(|world| {
            let (mut rival, result) = (world.elsewhere(), Arc::new(Mutex::new(None)));
            let place = result.clone();
            rival.created = false;
            (world.archived().client).intrude(count, move || {
                let won = claims(&mut rival);
                *place.lock() = Some((rival, won));
            });
            let first = claims(world)?;
            let (rival, second) = result.lock().take().context("no race")?;
            let second = second?;
            ensure!(first != second, "both or neither have the archive");
            if second {
                *world = rival;
            }
            world.finish().map(|()| second)
        })
    }
}
