//! One data directory's life: runs of a server, each ended by a fault or a crash.

mod archived;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use walrelay::capture::catalog::Databases;
use walrelay::capture::decode::{self, Engine, Frontier};
use walrelay::failover::{OutputLimit, stored_limit};
use walrelay::slots::{LogicalSlot, PhysicalSlot, SlotKind};
use walrelay::storage::wal::{self, Health, Log, Mode, Origin};
use walrelay_wire::{Lsn, PgResult};

use self::archived::Archived;
pub use self::archived::Trouble;
use crate::consumer::{self, DATABASE, SLOT};
use crate::disk::{Fault, FaultyDisk, Operation};
use crate::producer::{LAYOUT, Producer, Writer};
use crate::promises::Promises;
use crate::server::Server;

const RUNS: usize = 8;
/// What a server can do next, and how likely each is.
const STEPS: [(&str, usize); 14] = [
    ("write", 9),
    ("flush", 6),
    ("prepare", 1),
    ("mark", 1),
    ("trim", 1),
    ("slot", 2),
    ("save", 1),
    ("database", 1),
    ("hold back", 1),
    ("decode", 3),
    ("decode a little", 1),
    ("checkpoint", 2),
    ("consumer", 2),
    ("release", 1),
];
const LIMIT: &str = "the limit on logical output";

fn limit(server: &Server) -> PgResult<BTreeMap<String, Lsn>> {
    Ok(stored_limit(&server.dir)?
        .map(|lsn| (LIMIT.to_owned(), lsn))
        .into_iter()
        .collect())
}

pub struct World {
    disk: FaultyDisk,
    archived: Option<Archived>,
    random: Rng,
    producer: Producer,
    slots: Promises<Option<Lsn>>,
    databases: Promises<()>,
    limit: Promises<Lsn>,
    /// Whether a server has ever started.
    created: bool,
    /// What has happened, for the report of a violation.
    story: Vec<String>,
}

impl World {
    /// `consumer` is the position of the logical slot, if the disk has a data directory already.
    pub fn new(seed: u64, disk: &FaultyDisk, producer: Producer, consumer: Option<Lsn>) -> World {
        let mut slots = Promises::default();
        slots.promise(
            consumer
                .map(|lsn| (SLOT.to_owned(), Some(lsn)))
                .into_iter()
                .collect(),
        );
        let story = vec![producer.mode().to_string()];
        World {
            disk: disk.clone(),
            archived: None,
            random: Rng::with_seed(!seed),
            producer,
            slots,
            databases: Promises::default(),
            limit: Promises::default(),
            created: consumer.is_some(),
            story,
        }
    }

    /// The error is a broken promise, with the events that led to it.
    pub fn live(mut self) -> Result<()> {
        self.all_runs().with_context(|| self.story.join(", "))
    }

    /// Begins a primary's life with crashes that chance seldom brings: the process dies while
    /// it gives up change log, and the power goes right after the restart.
    pub fn live_after_interrupted_release(mut self) -> Result<()> {
        let interrupted = self.interrupt_release();
        interrupted.with_context(|| self.story.join(", "))?;
        self.live()
    }

    fn interrupt_release(&mut self) -> Result<()> {
        let mut server = self.open()?;
        let mut writer = self.check(&mut server)?;
        let steps = [
            &["consumer"][..],
            &["write"; 20],
            &["flush", "decode", "checkpoint", "consumer", "save"],
        ];
        for step in steps.concat() {
            self.step(step, &mut server, &mut writer)?;
        }
        self.producer.observe(&server.log)?;
        self.disk
            .plan(Fault::Death, self.random.u32(..2), Operation::Sync);
        let released = server.release_changes();
        self.excuse(released, 0)?;
        drop((server, writer));
        self.heal();
        self.open()?;
        self.disk.lose_power();
        Ok(())
    }

    fn all_runs(&mut self) -> Result<()> {
        for run in 1..=RUNS {
            self.run_and_crash(run == RUNS)?;
        }
        self.check_at_last()
    }

    fn run_and_crash(&mut self, must_lose_power: bool) -> Result<()> {
        if !self.created && self.random.bool() {
            self.plan_fault(15);
        } else if self.random.u8(..5) == 0 {
            self.plan_fault(80);
        }
        self.run()?;
        self.heal();
        if self.random.bool() || must_lose_power {
            self.story.push("POWER LOSS".into());
            self.disk.lose_power();
        }
        Ok(())
    }

    fn check_at_last(&mut self) -> Result<()> {
        let mut server = self.open().context("the last recovery failed")?;
        self.check(&mut server)?;
        server.decoder(consumer::catch_up)?;
        self.check_changes(&mut server)?;
        wal::verify(&server.dir, |_, _| {})?;
        Ok(())
    }

    fn plan_fault(&mut self, within: u32) {
        let fault = [Fault::Death, Fault::Death, Fault::Io, Fault::Full][self.random.usize(..4)];
        // Syncs are few among the operations, and faults there matter most.
        let (count, of) = match self.random.bool() {
            true => (self.random.u32(..within), Operation::Any),
            false => (self.random.u32(..=within / 5), Operation::Sync),
        };
        self.story.push(format!("{fault:?} after {count} {of:?}"));
        self.disk.plan(fault, count, of);
    }

    /// Ends all faults of the disk and the store, present and planned.
    fn heal(&self) {
        self.disk.heal();
        (self.archived.iter()).for_each(|archived| archived.client.heal());
    }

    fn failures(&self) -> u64 {
        let store = self.archived.as_ref();
        self.disk.failures() + store.map_or(0, |archived| archived.client.troubles().1)
    }

    /// Only a fault of the disk or the store excuses an error.
    fn excuse<T>(&mut self, result: PgResult<T>, failures_before: u64) -> Result<Option<T>> {
        if let Err(error) = &result {
            ensure!(
                self.failures() > failures_before,
                "with a healthy disk: {error}"
            );
            self.story.push("failed".into());
        }
        Ok(result.ok())
    }

    fn open(&mut self) -> PgResult<Server> {
        let dir = match &mut self.archived {
            Some(archived) => archived.open(&self.disk)?,
            None => self.disk.dir(),
        };
        if !self.created && Log::identify(&dir)?.is_none() {
            Log::create(
                &dir,
                &Origin {
                    mode: self.producer.mode(),
                    ..Origin::primary(LAYOUT)
                },
            )?;
        }
        let server = Server::open(&dir)?;
        self.created = true;
        if let Some(archived) = &mut self.archived {
            archived.start(&server.log, self.random.u64(..));
        }
        Ok(server)
    }

    /// Checks a server that has just recovered.
    fn check(&mut self, server: &mut Server) -> Result<Writer> {
        self.heal();
        let writer = self.producer.recovered(&server.log)?;
        self.slots.recovered(server.slot_positions())?;
        self.limit.recovered(limit(server)?)?;
        self.databases.recovered(server.created_databases())?;
        self.check_changes(server)?;
        for (_, entries) in decode::verify(&server.dir)? {
            entries?;
        }
        Ok(writer)
    }

    /// The slot must get exactly what committed between its position and the decoder's.
    fn check_changes(&self, server: &mut Server) -> Result<()> {
        let Some(&Some(from)) = server.slot_positions().get(SLOT) else {
            return Ok(());
        };
        let (found, upto) = server
            .decoder(|engine| Ok((consumer::deliveries(engine, from)?, engine.position())))?;
        ensure!(
            upto <= server.log.flushed().lsn,
            "WAL up to {upto} was decoded, which is not flushed"
        );
        let all = self.producer.deliveries().iter().copied();
        let expected: Vec<_> = all
            .filter(|delivery| (from..upto).contains(&delivery.start))
            .collect();
        ensure!(
            found == expected,
            "from {from} to {upto} the slot gets {found:?}, not {expected:?}"
        );
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        self.story.push("\nstart".into());
        let failures = self.failures();
        let opened = self.open();
        let Some(mut server) = self.excuse(opened, failures)? else {
            return Ok(());
        };
        let mut writer = self.check(&mut server)?;
        let steps = if self.random.u8(..3) == 0 {
            0
        } else {
            self.random.u32(..50)
        };
        if self.random.u8(..4) > 0 {
            self.plan_fault(1 + 3 * steps);
        }
        let mut possible = STEPS.to_vec();
        if let Some(archived) = &mut self.archived {
            possible.extend(archived::STEPS);
            match self.random.u8(..8) {
                0 => archived.stop(),
                1 | 2 => {}
                _ => (self.story).push(archived.plan_mishap(&mut self.random, 1 + steps)),
            }
        }
        let weighted = possible.iter().map(|&(step, weight)| vec![step; weight]);
        let weighted = Vec::from_iter(weighted.flatten());
        for _ in 0..steps {
            let step = weighted[self.random.usize(..weighted.len())];
            let stepped = self.step(step, &mut server, &mut writer);
            let failed = self.excuse(stepped, failures)?.is_none();
            self.producer.observe(&server.log)?;
            for slot in server
                .slots
                .list()
                .iter()
                .filter(|slot| slot.state.physical().is_some())
            {
                ensure!(
                    slot.state.position() >= Some(server.log.oldest()),
                    "WAL that a slot needs was removed"
                );
            }
            if self.disk.is_dead() {
                return Ok(());
            }
            // The server goes on, with every chance to turn the failure into a false success.
            if failed && self.random.bool() {
                self.heal();
                let broken = matches!(*server.log.health().borrow(), Health::Failed(_));
                ensure!(
                    server.log.flush_now().is_err() == broken,
                    "a flush after a failure"
                );
                self.producer.observe(&server.log)?;
            }
        }
        self.heal();
        self.check_changes(&mut server)
    }

    fn step(&mut self, step: &str, server: &mut Server, writer: &mut Writer) -> PgResult<()> {
        let name = format!("test_{}", self.random.u8(..3));
        self.story.push(step.into());
        match step {
            "write" => {
                if let Some(fork) = self.producer.due_fork(writer) {
                    self.limit.attempt(LIMIT, None);
                    self.limit.attempt(LIMIT, Some(fork));
                    for (name, position) in server.slot_positions() {
                        self.slots.attempt(&name, Some(position.min(Some(fork))));
                        // A restored slot counts as having been sent all that there was.
                        if self.archived.as_ref().is_some_and(|a| a.is_restored) {
                            self.slots.attempt(&name, Some(None));
                        }
                    }
                }
                self.producer.write(writer, server, &mut self.random)?;
            }
            "flush" => server.log.flush_now().map_err(|error| error.into_inner())?,
            "prepare" => server.log.prepare_ahead()?,
            "mark" => server.log.record_mark()?,
            "trim" => server.log.trim()?,
            "slot" => self.change_physical_slot(server, &name)?,
            "save" => {
                server.slots.save_now()?;
                self.slots.promise(server.slot_positions());
            }
            "database" => {
                let exists = server.databases.oid(&name).is_ok();
                self.databases.attempt(&name, (!exists).then_some(()));
                let change = if exists {
                    Databases::remove
                } else {
                    Databases::create
                };
                change(&server.databases, &name)?;
                self.databases.promise(server.created_databases());
            }
            "hold back" => self.change_limit(server)?,
            "decode" => drop(server.decoder(consumer::catch_up)?),
            "decode a little" => drop(server.decoder(|engine| engine.step(OutputLimit::Open))?),
            "checkpoint" => server.decoder(Engine::checkpoint)?,
            "consumer" => self.change_logical_slot(server, writer)?,
            "release" => server.release_changes()?,
            "close segments" => server.decoder(Engine::make_room)?,
            _ => self.step_archive(step, server)?,
        }
        Ok(())
    }

    /// Lifts the output limit, or sets it to the end of the log.
    fn change_limit(&mut self, server: &Server) -> PgResult<()> {
        let (gate, flushed) = (&server.gate, server.log.flushed());
        let (history, lsn) = (server.log.history(), flushed.lsn);
        if self.random.bool() {
            self.limit.attempt(LIMIT, None);
            gate.open()?;
        } else if gate.limit() == OutputLimit::UpTo(lsn) {
            return Ok(());
        } else {
            self.limit.attempt(LIMIT, Some(lsn));
            gate.close();
            gate.hold_at(&Frontier { history, lsn })?;
            gate.raise(flushed.timeline, lsn)?;
        }
        self.limit.promise(limit(server)?);
        Ok(())
    }

    fn create_slot(
        &mut self,
        server: &Server,
        name: &str,
        at: Option<Lsn>,
        kind: SlotKind,
    ) -> PgResult<()> {
        self.slots.attempt(name, Some(at));
        server.create_slot(name, kind)?;
        self.slots.promise(server.slot_positions());
        Ok(())
    }

    fn drop_slot(&mut self, server: &Server, name: &str) -> PgResult<()> {
        self.slots.attempt(name, None);
        server.drop_slot(name)?;
        self.slots.promise(server.slot_positions());
        Ok(())
    }

    fn change_physical_slot(&mut self, server: &Server, name: &str) -> PgResult<()> {
        let restart = Some(server.log.flushed().record_end);
        if server.slots.get(name).is_none() {
            let kind = SlotKind::Physical(PhysicalSlot {
                restart,
                ..PhysicalSlot::default()
            });
            return self.create_slot(server, name, restart, kind);
        }
        if self.random.u8(..3) == 0 {
            return self.drop_slot(server, name);
        }
        self.slots.attempt(name, Some(restart));
        server
            .slots
            .update(name, |slot| slot.physical_mut().unwrap().restart = restart);
        Ok(())
    }

    /// Confirms what has been decoded. In a primary the slot also comes and goes.
    fn change_logical_slot(&mut self, server: &mut Server, writer: &Writer) -> PgResult<()> {
        match (server.slots.get(SLOT), writer) {
            (Some(_), _) if self.producer.mode() == Mode::Primary && self.random.u8(..15) == 0 => {
                self.drop_slot(server, SLOT)
            }

            (Some(slot), _) => {
                let decoded = server.decoder(|engine| Ok(engine.position()))?;
                let confirmed = slot
                    .state
                    .position()
                    .max(Some(decoded.min(self.producer.lasting())));
                self.slots.attempt(SLOT, Some(confirmed));
                server.slots.update(SLOT, |slot| {
                    slot.logical_mut().unwrap().confirmed = confirmed
                });
                Ok(())
            }
            (None, Writer::Primary { open, .. }) if open.is_empty() => {
                server.decoder(|engine| engine.capture(DATABASE))?;
                server.log.flush_now().map_err(|error| error.into_inner())?;
                let start = server.log.flushed().lsn;
                server.decoder(|engine| engine.complete(DATABASE, start))?;
                let slot = LogicalSlot {
                    database: DATABASE,
                    confirmed: Some(start),
                    ..LogicalSlot::default()
                };
                self.create_slot(server, SLOT, Some(start), SlotKind::Logical(slot))
            }
            (None, _) => Ok(()),
        }
    }
}
