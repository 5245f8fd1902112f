//! Moves slots back into a database's history, and creates them there.
//!
//! A slot is only a position, so this needs neither WAL nor catalogs. A rewind leaves `sent_upto`
//! alone: the consumer has seen what it has seen, and a failover that loses it invalidates the slot.

use std::time::{Duration, Instant, SystemTime};

use walrelay_values::{self as values, Encoding, OutputSettings};
use walrelay_wire::{Lsn, Oid, PgError, PgResult, PgVersion, Severity, SqlState, Timestamp};

use super::{Created, Logical, NewSlot};
use crate::backend::Pid;
use crate::blocking::blocking;
use crate::capture::decode::{Captured, Present, Reach};
use crate::slots::{AcquiredSlot, LogicalSlot, Rewound, refusal};

/// How far a time may lie ahead, as the upstream's clock may. More is a mistake, as of time zone.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// How long going back waits for transactions that are older than a publication, and how often it looks.
const OLDER_PATIENCE: Duration = Duration::from_secs(3);
const OLDER_INTERVAL: Duration = Duration::from_millis(50);

/// A point in a database's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    Oldest,
    Now,
    Position(Lsn),
    Time(Timestamp),
}

/// A time as PostgreSQL prints it in UTC.
pub fn in_utc(time: Timestamp) -> String {
    let mut text = Vec::new();
    values::timestamptz(
        time.0,
        &OutputSettings::new(PgVersion::V18, Encoding::UTF8),
        &mut text,
    );
    String::from_utf8_lossy(&text).into_owned()
}

pub(super) fn no_history(database: &str) -> PgError {
    refusal(format!("database \"{database}\" has no history"))
        .with_detail("Its changes are kept only while it has a logical slot here.")
}

fn reads_publications(slot: &LogicalSlot) -> bool {
    slot.plugin == "pgoutput"
}

fn out_of_reach(what: String, reach: Reach) -> PgError {
    let (Reach { from, until, .. }, time) = (reach, in_utc(reach.time));
    let detail =
        format!("Positions from {from} to {until} are possible, and times from {time} on.");
    PgError::new(
        SqlState::INVALID_PARAMETER_VALUE,
        format!("{what} is out of reach"),
    )
    .with_detail(detail)
}

fn check_position(position: Lsn, reach: Reach) -> PgResult<Lsn> {
    match (reach.from..=reach.until).contains(&position) {
        true => Ok(position),
        false => Err(out_of_reach(format!("position {position}"), reach)),
    }
}

/// The position from which a reader gets all that has committed since `when`.
pub(super) async fn locate(when: When, captured: &Captured, reach: Reach) -> PgResult<Lsn> {
    let time = match when {
        When::Oldest => return Ok(reach.from),
        When::Now => return Ok(reach.until),
        When::Position(position) => return check_position(position, reach),
        When::Time(time) => time,
    };
    let (now, refuse) = (SystemTime::now(), || {
        out_of_reach(format!("time {}", in_utc(time)), reach)
    });
    if time < reach.time {
        return Err(refuse());
    }
    if time > (now + CLOCK_SKEW).into() {
        let hint = format!("That is in the future: it is now {}.", in_utc(now.into()));
        return Err(refuse().with_hint(hint));
    }
    let mut reader = captured.log.reader();
    let position = blocking(move || reader.position_at(time, reach.from)).await?;
    Ok(position.min(reach.until))
}

impl Logical {
    /// A database's history, with all that the upstream has committed by now.
    pub(super) async fn history(&self, database: Oid, name: &str) -> PgResult<(Captured, Reach)> {
        let decoder = &self.0.decoder;
        decoder.database(database).ok_or_else(|| no_history(name))?;
        decoder
            .catch_up(self.catch_up_with_upstream(name).await)
            .await?;
        self.decoded_history(database, name)
    }

    /// A database's history, as far as it has been decoded.
    pub(super) fn decoded_history(&self, database: Oid, name: &str) -> PgResult<(Captured, Reach)> {
        let decoder = &self.0.decoder;
        // In this order: whatever lies before this position is then in the log.
        let decoded = decoder.position();
        let found = decoder.database(database);
        let found =
            found.and_then(|captured| captured.reach(decoded).map(|reach| (captured, reach)));
        found.ok_or_else(|| no_history(name))
    }

    /// Moves an idle slot back, durably, and returns where it now is. A slot that has yet to be sent
    /// what committed at a time stays where it is. There may also be a warning for the client.
    pub async fn rewind(
        &self,
        name: &str,
        to: When,
        owner: Pid,
    ) -> PgResult<(Lsn, Option<PgError>)> {
        self.await_switch().await;
        // How far back is "back" depends on what a consumer has just confirmed on a twin.
        self.0.slots.twins().exchange().await;
        self.0.slots.merge_postponed().await;
        let acquired = self.0.slots.acquire(name, owner)?;
        let before = acquired.state();
        let Some((slot, confirmed)) = before.logical().zip(before.position()) else {
            return Err(refusal(format!(
                "cannot rewind physical replication slot \"{name}\""
            )));
        };
        let (captured, mut reach) = self.history(slot.database, &slot.database_name).await?;
        reach.until = reach.until.min(confirmed).max(reach.from);
        let position = locate(to, &captured, reach).await?.min(confirmed);
        let warning = self.await_older(slot).await?;
        let acquired = self.go_back(acquired, position).await?;
        if let Err(error) = acquired.save().await {
            acquired.update(|state| {
                (state.kind, state.generation) = (before.kind, state.generation + 1)
            });
            acquired.note_move(position, confirmed);
            return Err(error.into());
        }
        acquired.set_stopped(None);
        Ok((position, warning))
    }

    /// Creates a slot that is sent all that has committed since `at`.
    pub async fn create_at(&self, new: NewSlot, at: When, owner: Pid) -> PgResult<Created> {
        let name = new.database.clone();
        let (database, _) = self.present(&name).await?;
        // A first slot would wait for running transactions, only to find nothing behind it.
        self.0
            .decoder
            .database(database)
            .ok_or_else(|| no_history(&name))?;
        let mut pending = self.reserve(new, owner).await?;
        let (captured, reach) = self.history(database, &name).await?;
        let position = locate(at, &captured, reach).await?;
        let slot = pending.slot.state().logical().cloned().unwrap_or_default();
        let warning = self.await_older(&slot).await?;
        pending.slot = self.go_back(pending.slot, position).await?;
        let timeline = pending.timeline;
        let mut created = pending.finish_at(timeline, position).await?;
        created.warnings.extend(warning);
        Ok(created)
    }

    /// Publications are backdated only for what has committed by the time that a slot goes back. So
    /// this waits for the open transactions that would need that. One that lasts earns a warning and
    /// no refusal, since the slot's consumer may not read that publication at all.
    async fn await_older(&self, slot: &LogicalSlot) -> PgResult<Option<PgError>> {
        let began = Instant::now();
        while reads_publications(slot)
            && let Some((xid, name)) = self.0.decoder.older_than_publication(slot.database).await?
        {
            if began.elapsed() >= OLDER_PATIENCE {
                let message = format!(
                    "open transaction {xid} has changes that are older than publication \"{name}\""
                );
                let warning = PgError::new(SqlState::WARNING, message)
                    .with_severity(Severity::Warning)
                    .with_hint(
                        "To read them through it, rewind the slot to \"now\" after the transaction \
                         has ended, and before the consumer starts.",
                    );
                let readable = self.readable(slot.database, &slot.database_name, vec![warning]);
                return Ok(readable.await.pop());
            }
            tokio::time::sleep(OLDER_INTERVAL).await;
        }
        Ok(None)
    }

    /// Has the changes from `position` on kept for a slot, and moves it there unless it is being
    /// created. Fails if they are not all there, or would cost the slot its life at once.
    async fn go_back(&self, slot: AcquiredSlot, position: Lsn) -> PgResult<AcquiredSlot> {
        let logical = slot.state().logical().cloned().unwrap_or_default();
        let (database, cap) = (
            logical.database,
            self.0.settings.get().max_slot_changelog_size,
        );
        let step = move |present: Option<Present>| {
            let missing = || no_history(&logical.database_name);
            let Present {
                captured,
                decoded,
                publications,
            } = present.ok_or_else(missing)?;
            check_position(position, captured.reach(decoded).ok_or_else(missing)?)?;
            let bytes = captured.log.bytes_from(position);
            if cap.is_some_and(|cap| bytes > cap) {
                let message =
                    format!("a slot at {position} would exceed \"max_slot_changelog_size\"");
                return Err(
                    PgError::new(SqlState::CONFIGURATION_LIMIT_EXCEEDED, message)
                        .with_detail(format!("The changes from there on take {bytes} bytes."))
                        .with_hint("Go back less far, or raise the setting."),
                );
            }
            slot.check_valid()?;
            let has_use =
                reads_publications(&logical) && position < decoded && !publications.is_empty();
            let rewound = has_use.then(|| Rewound {
                at: decoded,
                publications: publications.into(),
            });
            slot.update(|state| state.go_back(position, rewound));
            (logical.confirmed).inspect(|&from| slot.note_move(from, position));
            Ok(slot)
        };
        let slots = self.0.slots.clone();
        (self
            .0
            .decoder
            .go_back(database, step, move || slots.changes_needed()))
        .await?
    }
}
