//! One data directory's life: runs of a server, each ended by a fault or a crash.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use walrelay::backend::{Backends, Pid};
use walrelay::catalog::Databases;
use walrelay::settings::{Settings, SharedSettings};
use walrelay::slots::{PhysicalSlot, SlotKind, SlotState, Slots};
use walrelay::stats::Stats;
use walrelay::wal::{self, Health, Log, Mode, Origin};
use walrelay_proto::{Lsn, Oid, PgResult};

use crate::disk::{Fault, FaultyDisk, Operation};
use crate::promises::Promises;
use crate::source::{LAYOUT, Source, Writer};

const RUNS: usize = 8;
const OWNER: Pid = Pid(1);

/// The storage of a running server, without its threads.
struct Server {
    log: Log,
    slots: Slots,
    databases: Databases,
}

impl Server {
    fn slot_positions(&self) -> BTreeMap<String, Option<Lsn>> {
        let slots = self.slots.list().into_iter();
        slots
            .map(|slot| (slot.state.name.clone(), slot.state.position()))
            .collect()
    }

    fn database_names(&self) -> BTreeMap<String, ()> {
        let created = self
            .databases
            .list()
            .into_iter()
            .filter(|(_, oid)| *oid != Oid(5));
        created.map(|(name, _)| (name, ())).collect()
    }
}

struct World<'a> {
    disk: &'a FaultyDisk,
    random: Rng,
    source: Source,
    slots: Promises<Option<Lsn>>,
    databases: Promises<()>,
    /// Whether a server has ever started.
    created: bool,
    /// What has happened, for the report of a violation.
    story: Vec<String>,
}

/// The error is a broken promise, with the events that led to it.
pub fn live(seed: u64, disk: &FaultyDisk) -> Result<()> {
    let mode = if seed.is_multiple_of(2) {
        Mode::Primary
    } else {
        Mode::Relay
    };
    let mut world = World {
        disk,
        random: Rng::with_seed(!seed),
        source: Source::new(mode),
        slots: Promises::default(),
        databases: Promises::default(),
        created: false,
        story: vec![mode.to_string()],
    };
    world.live().with_context(|| world.story.join(", "))
}

impl World<'_> {
    fn live(&mut self) -> Result<()> {
        for _ in 0..RUNS {
            if !self.created && self.random.bool() {
                self.plan_fault(15);
            } else if self.random.u8(..5) == 0 {
                self.plan_fault(40);
            }
            self.run()?;
            self.disk.heal();
            if self.random.bool() {
                self.story.push("POWER LOSS".into());
                self.disk.lose_power();
            }
        }
        self.run()?;
        self.disk.heal();
        self.disk.lose_power();
        let server = self.open().context("the last recovery failed")?;
        self.check(&server)?;
        wal::verify(&self.disk.dir(), |_, _| {})?;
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

    /// Only a fault of the disk excuses an error.
    fn excuse<T>(&mut self, result: PgResult<T>, failures_before: u64) -> Result<Option<T>> {
        if let Err(error) = &result {
            ensure!(
                self.disk.failures() > failures_before,
                "with a healthy disk: {error}"
            );
            self.story.push("failed".into());
        }
        Ok(result.ok())
    }

    fn open(&mut self) -> PgResult<Server> {
        let (dir, stats) = (self.disk.dir(), Stats::default());
        let settings = SharedSettings::new(Settings {
            max_wal_size: 2 << 20,
            ..Settings::default()
        });
        if !self.created && Log::identify(&dir)?.is_none() {
            Log::create(
                &dir,
                &Origin {
                    mode: self.source.mode,
                    ..Origin::primary(LAYOUT)
                },
            )?;
        }
        let log = Log::open(&dir, settings.clone(), stats.clone())?;
        let slots = Slots::open(&dir, log.clone(), settings, stats, Backends::default())?;
        let databases = Databases::open(&dir)?;
        self.created = true;
        Ok(Server {
            log,
            slots,
            databases,
        })
    }

    /// Checks a server that has just recovered.
    fn check(&mut self, server: &Server) -> Result<Writer> {
        self.disk.heal();
        let writer = self.source.recovered(&server.log)?;
        self.source.observe(&server.log)?;
        self.source.compare(&server.log)?;
        self.slots.recovered(server.slot_positions())?;
        self.databases.recovered(server.database_names())?;
        Ok(writer)
    }

    fn run(&mut self) -> Result<()> {
        self.story.push("\nstart".into());
        let failures = self.disk.failures();
        let opened = self.open();
        let Some(server) = self.excuse(opened, failures)? else {
            return Ok(());
        };
        let mut writer = self.check(&server)?;
        let steps = if self.random.u8(..3) == 0 {
            0
        } else {
            self.random.u32(..30)
        };
        if self.random.u8(..4) > 0 {
            self.plan_fault(1 + 2 * steps);
        }
        for _ in 0..steps {
            let stepped = self.step(&server, &mut writer);
            let failed = self.excuse(stepped, failures)?.is_none();
            self.source.observe(&server.log)?;
            let needed = server.slot_positions().into_values().flatten().min();
            let kept = needed.is_none_or(|needed| needed >= server.log.oldest());
            ensure!(kept, "WAL that a slot needs was removed");
            if self.disk.is_dead() {
                break;
            }
            // The server goes on, with every chance to turn the failure into a false success.
            if failed && self.random.bool() {
                self.disk.heal();
                let broken = matches!(*server.log.health().borrow(), Health::Failed(_));
                ensure!(
                    server.log.flush_now().is_err() == broken,
                    "a flush after a failure"
                );
                self.source.observe(&server.log)?;
            }
        }
        Ok(())
    }

    fn step(&mut self, server: &Server, writer: &mut Writer) -> PgResult<()> {
        let (log, name) = (&server.log, format!("n{}", self.random.u8(..3)));
        let choice = self.random.u8(..20);
        let mut tell = |what: &str| self.story.push(what.into());
        match choice {
            0..7 => {
                tell("write");
                self.source.write(writer, log, &mut self.random)?;
            }
            7..12 => {
                tell("flush");
                log.flush_now().map_err(|error| error.into_inner())?;
            }
            12 => {
                tell("prepare");
                log.prepare_ahead()?;
            }
            13 => {
                tell("mark");
                log.record_mark()?;
            }
            14 => {
                tell("trim");
                log.trim()?;
            }
            15..18 => {
                tell("slot");
                self.change_slot(server, &name)?;
            }
            18 => {
                tell("save");
                server.slots.save_now()?;
                self.slots.promise(server.slot_positions());
            }
            _ => {
                tell("database");
                let exists = server.databases.oid(&name).is_ok();
                self.databases.attempt(&name, (!exists).then_some(()));
                let change = if exists {
                    Databases::remove
                } else {
                    Databases::create
                };
                change(&server.databases, &name)?;
                self.databases.promise(server.database_names());
            }
        }
        Ok(())
    }

    /// Creates, moves or drops a physical slot.
    fn change_slot(&mut self, server: &Server, name: &str) -> PgResult<()> {
        let restart = Some(server.log.flushed().record_end);
        if server.slots.get(name).is_none() {
            self.slots.attempt(name, Some(restart));
            let kind = SlotKind::Physical(PhysicalSlot {
                restart,
                ..PhysicalSlot::default()
            });
            server
                .slots
                .create(SlotState::new(name, false, kind), OWNER)?
                .persist_now()?;
        } else if self.random.u8(..3) == 0 {
            self.slots.attempt(name, None);
            server.slots.acquire(name, OWNER)?.remove_now()?;
        } else {
            self.slots.attempt(name, Some(restart));
            server
                .slots
                .update(name, |slot| slot.physical_mut().unwrap().restart = restart);
            return Ok(());
        }
        self.slots.promise(server.slot_positions());
        Ok(())
    }
}
