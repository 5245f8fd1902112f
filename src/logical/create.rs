//! Creating and copying logical slots.
//!
//! A database's first slot starts its decoding, and so has to wait for the transactions that are
//! running, whose beginnings the decoder has not seen. A later slot waits only for the commits
//! before its position that are not visible yet: see [`super::visibility`].

use walrelay_wire::{Lsn, Oid, PgError, PgResult, SqlState, TimelineId};

use super::{Logical, WalSource};
use crate::backend::Pid;
use crate::blocking::blocking;
use crate::capture::catalog::{self, Warnings};
use crate::capture::decode::{Seeded, interrupted};
use crate::output;
use crate::slots::{AcquiredSlot, LogicalSlot, SlotKind, SlotState, missing, refusal};
use crate::storage::wal::FULL_DISK_PATIENCE;

pub struct NewSlot {
    pub name: String,
    pub plugin: String,
    pub database: String,
    pub temporary: bool,
    pub two_phase: bool,
    pub failover: bool,
}

pub struct Created {
    pub slot: AcquiredSlot,
    /// Its consistent point.
    pub position: Lsn,
    /// For the client: the columns that would stop the slot.
    pub warnings: Vec<PgError>,
}

/// A slot that is listed and has no position yet. Dropping this removes the slot.
pub struct Pending {
    logical: Logical,
    pub(super) slot: AcquiredSlot,
    database: Oid,
    database_name: String,
    /// Every transaction that commits from here on is kept for it.
    earliest: Lsn,
    /// The timeline that `earliest` is on.
    pub(super) timeline: TimelineId,
}

fn forked() -> PgError {
    refusal("the upstream changed its timeline while the slot was being created")
        .with_hint("Create the slot again.")
}

impl Logical {
    pub async fn create(&self, new: NewSlot, owner: Pid) -> PgResult<Created> {
        let pending = self.reserve(new, owner).await?;
        let (timeline, position) = (pending.timeline, pending.earliest);
        pending.finish_at(timeline, position).await
    }

    /// The first half of a creation, for a caller that then has a position chosen upstream.
    pub async fn reserve(&self, new: NewSlot, owner: Pid) -> PgResult<Pending> {
        if new.temporary && new.failover {
            let message = "cannot enable failover for a temporary replication slot";
            return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        if let WalSource::Primary { primary, .. } = &self.0.source {
            // Or an asynchronous commit from before the slot would be sent to it.
            primary.log().flush(primary.log().end()).await;
        }
        let (database, end) = self.present(&new.database).await?;
        if let Some(namesake) = self.0.slots.get(&new.name)
            && (namesake.state.logical()).is_some_and(|slot| slot.database != database)
        {
            // Its database may have been dropped just now. If the decoder fails, the name is taken.
            let _ = self.0.decoder.catch_up(end).await;
            if self.is_orphan(&namesake.state) {
                // A mistyped plugin must not cost a consumer its last changes.
                output::check_plugin(&new.plugin)?;
                self.drop_orphan(&new.name, owner).await?;
            }
        }
        let state = LogicalSlot {
            database,
            database_name: new.database.clone(),
            plugin: new.plugin.clone(),
            two_phase: new.two_phase,
            failover: new.failover,
            ..LogicalSlot::default()
        };
        let state = SlotState::new(&new.name, new.temporary, SlotKind::Logical(state));
        let slot = self.0.slots.create(state, owner)?;
        output::check_plugin(&new.plugin)?;
        let timeline = self.await_switch().await;
        let from = (self.unless_full(Box::pin(self.capture(database, &new.database)))).await?;
        Box::pin(self.prepare_for_outage(database, &new.database)).await?;
        if !new.temporary {
            Box::pin(self.await_twins(database)).await;
        }
        Ok(Pending {
            logical: self.clone(),
            slot,
            database,
            database_name: new.database,
            earliest: from.max(self.0.log.flushed().record_end),
            timeline,
        })
    }

    /// Has the database decoded, and returns from where on its change log lacks nothing.
    pub(super) async fn capture(&self, database: Oid, name: &str) -> PgResult<Lsn> {
        let decoder = &self.0.decoder;
        // Asking the decoder's own thread orders this after any dropping of the database that was
        // decided before the slot was listed.
        let coverage = || decoder.coverage(database);
        if let Some(from) = coverage().await?.and_then(|coverage| coverage.open_from()) {
            return Ok(from);
        }
        let turn = self.0.capturing.clone().lock_owned().await;
        let epoch = decoder.view().borrow().epoch;
        let known = coverage().await?;
        if let Some(from) = known.as_ref().and_then(|coverage| coverage.open_from()) {
            return Ok(from);
        }
        let (_turn, ended) = match &self.0.source {
            WalSource::Primary { primary, .. } => {
                decoder.capture(database).await?;
                primary.running_ended().await;
                let end = primary.log().end();
                primary.log().flush(end).await;
                (turn, end)
            }
            WalSource::Relay(upstream) => {
                let turn = match known {
                    Some(coverage) if !coverage.is_lost() => turn,
                    _ => {
                        let seed = catalog::bootstrap(upstream, name, &self.0.log).await?;
                        if seed.database != database {
                            return Err(refusal(format!(
                                "database \"{name}\" was replaced while the slot was being created"
                            )));
                        }
                        self.install(seed, epoch, turn).await?
                    }
                };
                let ended = catalog::running_ended(upstream, name).await?;
                self.flushed(ended).await;
                (turn, ended)
            }
        };
        let completed = decoder.complete(database, ended, epoch).await?;
        let coverage = completed.ok_or_else(interrupted)?;
        match (coverage.open_from(), coverage.gaps.last()) {
            (Some(from), _) => Ok(from),
            (None, Some(gap)) if coverage.is_lost() => Err(gap.stop.to_error()),
            (None, _) => Err(interrupted()),
        }
    }

    /// Hands a seed to the decoder. The `turn` goes with the work, which outlives a cancellation.
    async fn install<T: Send + 'static>(
        &self,
        seed: catalog::Seed,
        epoch: u64,
        turn: T,
    ) -> PgResult<T> {
        let shared = self.0.clone();
        // The seed catches up with the decoder on another thread, so that the other databases'
        // slots do not wait meanwhile.
        let (seeded, turn) = blocking(move || {
            let mut seeded = Seeded::new(&shared.dir, &shared.log, seed)?;
            let decoded = shared.decoder.position();
            seeded.advance(decoded.min(shared.log.flushed().record_end))?;
            PgResult::Ok((seeded, turn))
        })
        .await?;
        self.0.decoder.capture_seeded(seeded, epoch, turn).await
    }

    /// `pg_copy_logical_replication_slot`. What is not given is as in the original.
    pub async fn copy(
        &self,
        from: &str,
        database: &str,
        name: &str,
        temporary: Option<bool>,
        plugin: Option<String>,
        owner: Pid,
    ) -> PgResult<Created> {
        let original = || {
            let state = self.0.slots.get(from).ok_or_else(|| missing(from))?.state;
            let Some(slot) = state.logical() else {
                let message = format!(
                    "cannot copy physical replication slot \"{from}\" as a logical replication slot"
                );
                return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
            };
            match (slot.confirmed, &state.invalidated) {
                (_, Some(_)) => Err(refusal(format!(
                    "cannot copy invalidated replication slot \"{from}\""
                ))),
                (None, _) => Err(refusal(format!(
                    "cannot copy unfinished logical replication slot \"{from}\""
                ))
                .with_hint(
                    "Retry when the source replication slot's confirmed_flush_lsn is valid.",
                )),
                _ if !self.belongs_to(slot, database) => Err(refusal(format!(
                    "replication slot \"{from}\" was not created in this database"
                ))),
                (Some(position), None) => {
                    (self.require_data(&state)).map(|()| (slot.clone(), state.temporary, position))
                }
            }
        };
        let timeline = self.await_switch().await;
        let (slot, was_temporary, _) = original()?;
        let copy = LogicalSlot {
            database: slot.database,
            database_name: database.to_owned(),
            plugin: plugin.unwrap_or(slot.plugin),
            ..LogicalSlot::default()
        };
        output::check_plugin(&copy.plugin)?;
        let state = SlotState::new(
            name,
            temporary.unwrap_or(was_temporary),
            SlotKind::Logical(copy),
        );
        if name != from {
            self.drop_orphan(name, owner).await?;
        }
        let acquired = self.0.slots.create(state, owner)?;
        // The copy now keeps the whole change log, so what the original needs now is there.
        let (again, _, position) = original()?;
        if again.database != slot.database {
            return Err(refusal(format!(
                "could not copy replication slot \"{from}\""
            )));
        }
        acquired.update(|state| state.go_back(position, again.rewound));
        acquired.record_sent(timeline, position)?;
        self.finish(acquired, position, Vec::new()).await
    }

    /// Waits until `position` of `timeline` is decoded, or never will be.
    async fn decoded(&self, timeline: TimelineId, position: Lsn) -> PgResult<()> {
        let (log, decoder) = (&self.0.log, &self.0.decoder);
        let reached = async {
            let mut flushed = log.subscribe();
            let arrived = flushed.wait_for(|now| now.lsn >= position || now.timeline > timeline);
            let end = arrived.await.map_or(position, |now| now.record_end);
            let history = log.history();
            let is_past = history
                .end_of(timeline)
                .is_some_and(|fork| position > fork.at);
            if is_past || !history.contains(timeline) {
                return Err(forked());
            }
            self.await_switch().await;
            decoder.reach(end.min(position)).await
        };
        self.unless_forked(timeline, position, reached).await
    }

    /// Gives `wait` up once a failover has abandoned `position` of `timeline`.
    async fn unless_forked<T>(
        &self,
        timeline: TimelineId,
        position: Lsn,
        wait: impl Future<Output = PgResult<T>>,
    ) -> PgResult<T> {
        let mut view = self.0.decoder.view();
        tokio::select! {
            biased;
            _ = view.wait_for(|_| self.0.slots.passes_fence(timeline, position)) => Err(forked()),
            outcome = self.unless_full(Box::pin(wait)) => outcome,
        }
    }

    /// Gives `wait` up on a full disk. A slot without a position keeps its database's whole change
    /// log, so it would prevent the very room that it waits for.
    async fn unless_full<T>(&self, wait: impl Future<Output = PgResult<T>>) -> PgResult<T> {
        let mut wait = std::pin::pin!(wait);
        loop {
            if let Ok(outcome) = tokio::time::timeout(FULL_DISK_PATIENCE, &mut wait).await {
                return outcome;
            }
            if self.waits_for_disk() {
                let message = "cannot create the slot while the server waits for room on its disk";
                return Err(PgError::new(SqlState::DISK_FULL, message)
                    .with_hint("\"walrelay status\" says what holds the disk."));
            }
        }
    }

    async fn finish(
        &self,
        slot: AcquiredSlot,
        position: Lsn,
        warnings: Vec<PgError>,
    ) -> PgResult<Created> {
        slot.update(|state| {
            if let Some(slot) = state.logical_mut() {
                slot.confirmed = Some(position);
                slot.two_phase_at = slot.two_phase.then_some(position);
            }
        });
        slot.persist().await?;
        Ok(Created {
            slot,
            position,
            warnings,
        })
    }
}

impl Pending {
    /// Gives the slot the transactions whose commit records start at or after `position` of
    /// `timeline`. After a failover the same position can stand for others, which is an error.
    pub async fn finish_at(self, timeline: TimelineId, position: Lsn) -> PgResult<Created> {
        let Pending {
            logical,
            slot,
            database,
            database_name,
            ..
        } = self;
        logical.decoded(timeline, position).await?;
        let mut unchecked = None;
        if let WalSource::Relay(upstream) = &logical.0.source {
            let visible = logical.await_visible(upstream, (database, &database_name), position);
            unchecked = logical.unless_forked(timeline, position, visible).await?;
        }
        let decoder = &logical.0.decoder;
        let warnings = decoder.warnings(database, Warnings::for_new_slot()).await?;
        let mut warnings = logical.readable(database, &database_name, warnings).await;
        let coverage = decoder.coverage(database).await?;
        warnings.extend(unchecked);
        let from = coverage
            .and_then(|coverage| coverage.open_from())
            .ok_or_else(interrupted)?;
        if position < from {
            return Err(refusal(format!(
                "a slot cannot start at {position}: its database is decoded from {from} on"
            )));
        }
        slot.record_sent(timeline, position).map_err(|_| forked())?;
        let is_alone = logical.0.slots.twins().are_out_of_reach();
        slot.update(|state| {
            let alone_at = (is_alone && !state.temporary).then_some(position);
            state
                .logical_mut()
                .map(|slot| slot.made_alone_at = alone_at)
        });
        logical.finish(slot, position, warnings).await
    }
}
