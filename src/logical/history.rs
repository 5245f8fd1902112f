//! Moves slots back into a database's history, and creates them there.
//!
//! A slot is only a position, so this needs neither WAL nor catalogs. A rewind leaves `sent_upto`
//! alone: the consumer has seen what it has seen, and a failover that loses it invalidates the slot.

use std::time::{Duration, SystemTime};

use walrelay_values::{self as values, Encoding, OutputSettings};
use walrelay_wire::{Lsn, Oid, PgError, PgResult, PgVersion, SqlState, Timestamp};

use super::{Created, Logical, NewSlot};
use crate::backend::Pid;
use crate::blocking::blocking;
use crate::capture::decode::{Captured, Present, Reach};
use crate::slots::{AcquiredSlot, Rewound, refusal};

/// How far a time may lie ahead, as the upstream's clock may. More is a mistake, as of time zone.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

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
    if time < reach.time || time > (SystemTime::now() + CLOCK_SKEW).into() {
        return Err(out_of_reach(format!("time {}", in_utc(time)), reach));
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
        // In this order: whatever lies before this position is then in the log.
        let decoded = decoder.position();
        let found = decoder.database(database);
        let found =
            found.and_then(|captured| captured.reach(decoded).map(|reach| (captured, reach)));
        found.ok_or_else(|| no_history(name))
    }

    /// Moves an idle slot back, durably, and returns where it now is. A slot that has yet to be sent
    /// what committed at a time stays where it is.
    pub async fn rewind(&self, name: &str, to: When, owner: Pid) -> PgResult<Lsn> {
        self.await_switch().await;
        self.0.slots.consult(name).await;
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
        let acquired = self.go_back(acquired, position).await?;
        if let Err(error) = acquired.save().await {
            acquired.update(|state| {
                (state.kind, state.generation) = (before.kind, state.generation + 1)
            });
            acquired.note_move(position, confirmed);
            return Err(error.into());
        }
        acquired.set_stopped(None);
        Ok(position)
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
        pending.slot = self.go_back(pending.slot, position).await?;
        let timeline = pending.timeline;
        pending.finish_at(timeline, position).await
    }

    /// Has the changes from `position` on kept for a slot, and moves it there unless it is being
    /// created. Fails if they are not all there, or would cost the slot its life at once.
    async fn go_back(&self, slot: AcquiredSlot, position: Lsn) -> PgResult<AcquiredSlot> {
        let logical = slot.state().logical().cloned().unwrap_or_default();
        let cap = self.0.settings.get().max_slot_changelog_size;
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
                logical.plugin == "pgoutput" && position < decoded && !publications.is_empty();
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
            .go_back(logical.database, step, move || slots.changes_needed()))
        .await?
    }
}
