//! Logical slots: positions in the change logs that the decoder writes.
//!
//! A slot is listed before its database is decoded, and a database is decoded for as long as a
//! slot of it is listed. Futures here are cancelled by being dropped.

mod changes;
mod consumer;
mod create;
mod history;
mod listing;
mod mirrors;
mod obstacles;
mod orphans;
mod settings;
mod skipping;
mod upkeep;
mod visibility;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use walrelay_wire::{FullXid, Lsn, Oid, PgError, PgResult, TimelineId};

pub use changes::{Changes, ChangesRequest};
pub use consumer::{Consumer, Delivered, Reading};
pub use create::{Created, NewSlot, Pending};
pub use history::{When, in_utc};
pub use listing::RESUME;
pub use mirrors::Readiness;

use crate::backend::{ConnectionKind, Pid};
use crate::capture::catalog::{Databases, Defaults, Learned};
use crate::capture::decode::Decoder;
use crate::output::{Asker, Renderings};
use crate::pgclient::{Upstream, field};
use crate::settings::SharedSettings;
use crate::slots::{AcquiredSlot, LogicalSlot, Slots, refusal};
use crate::stats::Stats;
use crate::storage::disk::Dir;
use crate::storage::wal::{FULL_DISK_PATIENCE, Health, Log, Primary};
use crate::syncrep::Quorum;

/// How long a command on a relay waits to see all that the upstream had when it began.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(3);
/// How many such commands ask at once, since each takes one of the upstream's connections.
const MAX_QUESTIONS: usize = 4;
/// How long a command waits for the decoder to follow a timeline switch.
const SWITCH_TIMEOUT: Duration = Duration::from_secs(10);

/// Where the WAL comes from.
#[derive(Clone)]
pub enum WalSource {
    Primary {
        primary: Primary,
        databases: Databases,
    },
    Relay(Upstream),
}

#[derive(Clone)]
pub struct Logical(Arc<Shared>);

/// The parts of the server that logical slots are built on.
pub struct Parts {
    pub dir: Dir,
    pub log: Log,
    pub settings: SharedSettings,
    pub stats: Stats,
    pub slots: Slots,
    pub decoder: Decoder,
    pub source: WalSource,
    /// Of the server's own synchronous standbys.
    pub quorum: watch::Receiver<Quorum>,
}

struct Shared {
    dir: Dir,
    log: Log,
    settings: SharedSettings,
    stats: Stats,
    slots: Slots,
    decoder: Decoder,
    source: WalSource,
    /// What a relay's readers get for the settings that they leave alone.
    defaults: Option<Defaults>,
    learned: Option<Learned>,
    obstacles: obstacles::Obstacles,
    /// Why a database that twins have slots in cannot be decoded.
    mirror_complaints: parking_lot::Mutex<foldhash::HashMap<Oid, PgError>>,
    renderings: Renderings,
    /// Databases get their first slots in turn. Each waits for the same transactions anyway.
    capturing: Arc<tokio::sync::Mutex<()>>,
    /// Bounds the connections that ask the upstream for the end of its WAL.
    asking: Semaphore,
    /// The same for new slots that wait for commits upstream, which can take much longer.
    checking: Semaphore,
    quorum: watch::Receiver<Quorum>,
    /// Changes at most once a second, while the decoder's position moves.
    tick: watch::Sender<()>,
}

impl Logical {
    /// Starts the task that tells the decoder what the slots need.
    pub fn start(parts: Parts) -> Logical {
        let Parts {
            dir,
            log,
            settings,
            stats,
            slots,
            decoder,
            source,
            quorum,
        } = parts;
        let asker = match &source {
            WalSource::Primary { .. } => None,
            WalSource::Relay(upstream) => {
                Some(Asker::new(upstream.clone(), decoder.clone(), stats.clone()))
            }
        };
        let logical = Logical(Arc::new(Shared {
            defaults: match &source {
                WalSource::Primary { .. } => None,
                WalSource::Relay(upstream) => Some(Defaults::new(dir.clone(), upstream.clone())),
            },
            learned: match &source {
                WalSource::Primary { .. } => None,
                WalSource::Relay(upstream) => {
                    Some(Learned::new(Some(dir.clone()), upstream.clone()))
                }
            },
            renderings: Renderings::new(settings.clone(), stats.clone(), asker),
            obstacles: Default::default(),
            mirror_complaints: Default::default(),
            capturing: Arc::default(),
            asking: Semaphore::new(MAX_QUESTIONS),
            checking: Semaphore::new(MAX_QUESTIONS),
            quorum,
            tick: watch::Sender::new(()),
            dir,
            log,
            settings,
            stats,
            slots,
            decoder,
            source,
        }));
        tokio::spawn(logical.clone().keep());
        logical
    }

    pub fn decoder(&self) -> &Decoder {
        &self.0.decoder
    }

    /// Whether the log or the decoder has waited some seconds for room on the disk.
    pub fn waits_for_disk(&self) -> bool {
        let stalled = self.0.decoder.stalled_since();
        stalled.is_some_and(|since| since.elapsed() >= FULL_DISK_PATIENCE)
            || matches!(*self.0.log.health().borrow(), Health::Full(_))
    }

    /// Waits until the decoder has followed a timeline switch that is under way, since the switch
    /// would fail a command that began during it. Returns the timeline that is being decoded.
    async fn await_switch(&self) -> TimelineId {
        let mut view = self.0.decoder.view();
        let switched = view.wait_for(|view| self.0.slots.fence(view.timeline).is_none());
        drop(timeout(SWITCH_TIMEOUT, switched).await);
        view.borrow().timeline
    }

    /// Acquires a logical slot for a connection to `database`.
    fn acquire(
        &self,
        name: &str,
        database: Option<&str>,
        owner: Pid,
    ) -> PgResult<(AcquiredSlot, LogicalSlot)> {
        let database = require_database(database)?;
        let acquired = self.0.slots.acquire(name, owner)?;
        let Some(slot) = acquired.state().logical().cloned() else {
            return Err(refusal(
                "cannot use physical replication slot for logical decoding",
            ));
        };
        if !self.belongs_to(&slot, database) {
            return Err(refusal(format!(
                "replication slot \"{name}\" was not created in this database"
            )));
        }
        Ok((acquired, slot))
    }

    /// A relay's database can have been renamed since the slot was made.
    fn belongs_to(&self, slot: &LogicalSlot, database: &str) -> bool {
        let name = self
            .0
            .decoder
            .database(slot.database)
            .and_then(|captured| captured.name);
        name.as_deref().unwrap_or(&slot.database_name) == database
    }

    /// The end of the WAL that is flushed as of now. A relay first waits for what its upstream has,
    /// so that a client sees what it has just committed there. While the upstream is away, the
    /// relay answers from what it has. Each poll calls this, so it is cheap for the upstream.
    pub async fn catch_up_with_upstream(&self, database: &str) -> Lsn {
        if let WalSource::Relay(upstream) = &self.0.source
            && upstream.link().state.is_connected()
        {
            let ask = async {
                let turn = self.0.asking.acquire().await;
                let rows = upstream.ask(database, END_OF_WAL).await.ok()?;
                drop(turn);
                self.flushed(field(rows.first()?, 0).ok()?).await;
                Some(())
            };
            let _ = timeout(CATCH_UP_TIMEOUT, ask).await;
        }
        self.0.log.flushed().record_end
    }

    /// Like [`Logical::catch_up_with_upstream`], for a new slot: also finds the database's OID.
    async fn present(&self, database: &str) -> PgResult<(Oid, Lsn)> {
        let log = &self.0.log;
        let upstream = match &self.0.source {
            WalSource::Primary { databases, .. } => {
                return Ok((databases.oid(database)?, log.flushed().record_end));
            }
            WalSource::Relay(upstream) => upstream,
        };
        let view = self.0.decoder.view();
        let known = view.borrow().databases.iter().find_map(|(oid, captured)| {
            (captured.name.as_deref() == Some(database)).then_some(*oid)
        });
        let mut oid = known;
        let ask = async {
            let row = {
                let _turn = self.0.asking.acquire().await;
                let mut client = upstream.connect(database, ConnectionKind::Sql).await?;
                client
                    .query_one(&format!("{END_OF_WAL}, {DATABASE_AND_XID}"))
                    .await?
            };
            oid = Some(Oid(field(&row, 1)?));
            log.raise_next_xid(FullXid(field(&row, 2)?).xid());
            self.flushed(field(&row, 0)?).await;
            PgResult::Ok(())
        };
        let failure = match known {
            Some(_) if !upstream.link().state.is_connected() => {
                drop(ask);
                None
            }
            Some(_) => timeout(CATCH_UP_TIMEOUT, ask)
                .await
                .ok()
                .and_then(Result::err),
            None => ask.await.err(),
        };
        let oid = oid.ok_or_else(|| failure.unwrap_or_else(crate::capture::decode::interrupted))?;
        Ok((oid, log.flushed().record_end))
    }

    /// Waits until the log is durable up to `lsn`.
    async fn flushed(&self, lsn: Lsn) {
        let mut flushed = self.0.log.subscribe();
        // The log holds the sending side, so the wait cannot fail.
        let _ = flushed.wait_for(|flushed| flushed.lsn >= lsn).await;
    }

    /// `pg_replication_slot_advance`: returns where the slot now is.
    pub async fn advance(&self, name: &str, database: &str, owner: Pid, to: Lsn) -> PgResult<Lsn> {
        let (acquired, slot) = self.acquire(name, Some(database), owner)?;
        let confirmed = slot.confirmed.unwrap_or_default();
        if to < confirmed {
            return Err(refusal(format!(
                "cannot advance replication slot to {to}, minimum is {confirmed}"
            )));
        }
        // Taken before the wait: after a fork in it, `to` would stand for other transactions.
        let timeline = self.await_switch().await;
        if to > self.0.decoder.position() {
            let end = self.catch_up_with_upstream(database).await;
            self.0.decoder.catch_up(end.min(to)).await?;
        }
        let position = to.min(self.0.decoder.position()).max(confirmed);
        acquired.record_sent(timeline, position)?;
        acquired.confirm(timeline, position);
        acquired.note_move(confirmed, position);
        acquired.set_stopped(None);
        Ok(position)
    }
}

const END_OF_WAL: &str = "\
    SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
                ELSE pg_current_wal_flush_lsn() END";
/// Further columns for that query. An idle upstream's WAL would not tell the next transaction ID.
const DATABASE_AND_XID: &str = "\
    oid, pg_snapshot_xmax(pg_current_snapshot()) FROM pg_database WHERE datname = current_database()";

/// The database of a connection that is to use a logical slot.
pub fn require_database(database: Option<&str>) -> PgResult<&str> {
    database.ok_or_else(|| refusal("logical decoding requires a database connection"))
}
