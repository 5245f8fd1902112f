//! The storage of a running server, without its threads.

use std::collections::BTreeMap;

use walrelay::backend::{Backends, Pid};
use walrelay::capture::catalog::Databases;
use walrelay::capture::decode::{Engine, Frontier};
use walrelay::failover::Gate;
use walrelay::server::inventory;
use walrelay::settings::{Settings, SharedSettings};
use walrelay::slots::{SlotKind, SlotState, Slots};
use walrelay::stats::Stats;
use walrelay::storage::disk::Dir;
use walrelay::storage::wal::{Holder, Log, Pin};
use walrelay_wire::{Lsn, PgResult};

pub const OWNER: Pid = Pid(1);

pub struct Server {
    pub dir: Dir,
    pub log: Log,
    pub slots: Slots,
    pub gate: Gate,
    pub databases: Databases,
    /// While the decoder is down, all WAL is kept for it.
    engine: Result<Engine, Pin>,
    frontier: Option<Frontier>,
}

fn settings() -> SharedSettings {
    SharedSettings::new(Settings {
        max_wal_size: 2 << 20,
        logical_decoding_work_mem: 64 << 10,
        max_replication_slots: 100,
        changelog_keep_size: 0,
        ..Settings::default()
    })
}

impl Server {
    pub fn open(dir: &Dir) -> PgResult<Server> {
        Server::open_with(dir, true)
    }

    /// `is_held` says whether `synchronized_standby_slots` is set.
    pub fn open_with(dir: &Dir, is_held: bool) -> PgResult<Server> {
        inventory::check(dir)?;
        let log = Log::open(dir, settings(), Stats::default())?;
        inventory::complete(dir, &log)?;
        let (stats, backends) = (Stats::default(), Backends::default());
        let slots = Slots::open(dir, log.clone(), settings(), stats, backends)?;
        let holding = Settings {
            synchronized_standby_slots: is_held.then(|| "standby".into()).into_iter().collect(),
            ..Settings::default()
        };
        let mut server = Server {
            dir: dir.clone(),
            gate: Gate::recover(dir, &log, &slots, &holding)?,
            slots,
            frontier: None,
            databases: Databases::open(dir)?,
            engine: Err(log.pin_at_least(Lsn::INVALID, Holder::Decoder)),
            log,
        };
        server.decoder(|_| Ok(()))?;
        Ok(server)
    }

    /// Steps the decoder. As its thread does, it recovers after an error and after a fork.
    pub fn decoder<T>(&mut self, work: impl FnOnce(&mut Engine) -> PgResult<T>) -> PgResult<T> {
        let pin = self.log.pin_at_least(Lsn::INVALID, Holder::Decoder);
        let timeline = self.log.flushed().timeline;
        let running = std::mem::replace(&mut self.engine, Err(pin)).ok();
        let mut engine = match running.filter(|engine| engine.timeline() == timeline) {
            Some(engine) => engine,
            None => {
                let opened =
                    Engine::open(&self.dir, self.log.clone(), settings(), Stats::default());
                self.frontier.iter().fold(opened?, Engine::after)
            }
        };
        let result = work(&mut engine);
        self.frontier = Some(engine.frontier());
        result.inspect(|_| self.engine = Ok(engine))
    }

    /// Has the decoder recover at its next step, as an error would.
    pub fn fail_decoder(&mut self) {
        self.engine = Err(self.log.pin_at_least(Lsn::INVALID, Holder::Decoder));
    }

    /// Lets the decoder drop what the logical slot could not ask for, even after a crash.
    pub fn release_changes(&mut self) -> PgResult<()> {
        self.slots.save_now()?;
        let needed = self.slots.changes_needed();
        self.decoder(|engine| engine.retain(&needed))
    }

    pub fn create_slot(&self, name: &str, kind: SlotKind) -> PgResult<()> {
        Ok(self
            .slots
            .create(SlotState::new(name, false, kind), OWNER)?
            .persist_now()?)
    }

    pub fn drop_slot(&self, name: &str) -> PgResult<()> {
        Ok(self.slots.acquire(name, OWNER)?.remove_now()?)
    }

    pub fn slot_positions(&self) -> BTreeMap<String, Option<Lsn>> {
        let slots = self.slots.list().into_iter();
        slots
            .map(|slot| (slot.state.name.clone(), slot.state.position()))
            .collect()
    }

    pub fn created_databases(&self) -> BTreeMap<String, ()> {
        let created = self
            .databases
            .list()
            .into_iter()
            .filter(|(name, _)| name.starts_with("test_"));
        created.map(|(name, _)| (name, ())).collect()
    }
}
