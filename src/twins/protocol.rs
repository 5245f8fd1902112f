//! What twins say to each other: JSON, one value in each CopyData message.
//!
//! Each side first sends a [`Hello`], and then [`Update`]s, which hold only what has changed since
//! its last. A released version is frozen, but readers pass over fields that they do not know, so a
//! field that an older relay may ignore needs no new version.

use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use walrelay_wal::History;
use walrelay_wire::{Lsn, MAX_NAME_BYTES, Oid, PgError, PgResult, SqlState, TimelineId};

use crate::slots::{self, SlotState};

/// The query with which a connection to the console becomes a link.
pub const COMMAND: &str = "START_MIRRORING";
/// The versions that this program speaks. Each release keeps that of the release before it, so that
/// twins can be upgraded one after the other.
pub const VERSIONS: RangeInclusive<u32> = 1..=1;
pub const MAX_MESSAGE_BYTES: usize = 128 << 20;
/// The highest `max_replication_slots`.
pub const MAX_SLOTS: usize = 262_143;
const MAX_FORKS: usize = 10_000;

/// The same in every version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub oldest_version: u32,
    pub newest_version: u32,
    pub system_id: u64,
    /// Random, for each run of a relay.
    pub instance: u64,
    /// Where the sender listens, by which the other side names it.
    pub port: u16,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Update {
    /// The sender wants an answer, and asks nothing more until it has that.
    pub asks: bool,
    /// The sender has stored the update that asked, but for moves.
    pub answers: bool,
    /// The history that the positions belong to, if it is new.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<Timelines>,
    pub following: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub restored: bool,
    pub flushed: Lsn,
    /// As in [`slots::Report`].
    pub decoded: Vec<(Oid, Lsn)>,
    pub wanted: Vec<(Oid, String)>,
    /// Tombstones: a slot's identifier, and the time of its drop.
    pub dropped: Vec<(u64, i64)>,
    /// Slots that the sender no longer has. That alone drops nothing.
    pub gone: Vec<String>,
    pub slots: Vec<Offer>,
    pub moves: Vec<Move>,
}

/// A slot in full.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// As in version 2 of the slots' file.
    #[serde(with = "slots::as_version_2")]
    pub slot: SlotState,
    /// The connection that has acquired it.
    pub user: Option<i32>,
    pub ready: bool,
}

/// A slot that was offered earlier, with its new position and how far it was sent.
#[derive(Debug, Serialize, Deserialize)]
pub struct Move(pub String, pub Lsn, pub Lsn);

/// The newest timeline, and where each of its ancestors ends.
#[derive(Debug, Serialize, Deserialize)]
pub struct Timelines(TimelineId, Vec<(TimelineId, Lsn)>);

impl From<&History> for Timelines {
    fn from(history: &History) -> Timelines {
        let forks = history.forks().iter().map(|fork| (fork.from, fork.at));
        Timelines(history.timeline(), forks.collect())
    }
}

impl Timelines {
    pub fn to_history(&self) -> PgResult<History> {
        if self.1.len() > MAX_FORKS {
            return Err(violation(format!("more than {MAX_FORKS} timelines")));
        }
        let lines = self.1.iter().map(|(from, at)| format!("{from} {at}\n"));
        History::parse(self.0, lines.collect::<String>().as_bytes()).map_err(violation)
    }
}

pub fn violation(what: impl std::fmt::Display) -> PgError {
    let message = format!("the peer sent an invalid message: {what}");
    PgError::fatal(SqlState::PROTOCOL_VIOLATION, message)
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> PgResult<T> {
    serde_json::from_slice(body).map_err(violation)
}

impl Hello {
    pub fn parse(body: &[u8]) -> PgResult<Hello> {
        parse(body)
    }

    /// The version to speak with `twin`, or why it cannot be a twin.
    pub fn agree(&self, twin: &Hello) -> PgResult<u32> {
        let refuse = |message| PgError::fatal(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
        if twin.system_id != self.system_id {
            return Err(refuse(format!(
                "the peer follows another cluster: its system identifier is {}, and this relay's is {}",
                twin.system_id, self.system_id
            ))
            .with_hint("Check --peer and --upstream on both."));
        }
        let version = self.newest_version.min(twin.newest_version);
        if version < self.oldest_version.max(twin.oldest_version) {
            return Err(refuse(format!(
                "the peer speaks versions {} to {} of the twins' protocol, and this relay {} to {}",
                twin.oldest_version, twin.newest_version, self.oldest_version, self.newest_version
            ))
            .with_hint("Upgrade the older of the two."));
        }
        Ok(version)
    }
}

impl Update {
    /// Refuses any slot that this relay could not have made itself.
    pub fn parse(body: &[u8]) -> PgResult<Update> {
        let update: Update = parse(body)?;
        let is_name = |name: &str| name.len() <= 4 * MAX_NAME_BYTES && !name.contains('\0');
        for Offer { slot, .. } in &update.slots {
            slots::check_name(&slot.name).map_err(violation)?;
            let is_whole = slot.logical().is_none_or(|slot| {
                let is_sorted = slot.skipped.is_sorted_by_key(|table| table.oid);
                slot.confirmed.is_some() && is_sorted && is_name(&slot.database_name)
            });
            // No alteration could outrank the highest generation.
            if !is_whole || !slot.id.is_set() || i64::try_from(slot.generation).is_err() {
                return Err(violation(format!("slot \"{}\" is malformed", slot.name)));
            }
        }
        if update.wanted.len().max(update.decoded.len()) > MAX_SLOTS {
            return Err(violation(format!("more than {MAX_SLOTS} databases")));
        }
        match update.wanted.iter().all(|(_, name)| is_name(name)) {
            true => Ok(update),
            false => Err(violation("a database's name is malformed")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello(system_id: u64, versions: RangeInclusive<u32>) -> Hello {
        Hello {
            oldest_version: *versions.start(),
            newest_version: *versions.end(),
            system_id,
            instance: 1,
            port: 7432,
        }
    }

    #[test]
    fn twins_speak_the_newest_version_that_both_know() {
        let agree = |own, twin| hello(1, own).agree(&hello(1, twin));
        assert_eq!(agree(1..=1, 1..=2), Ok(1));
        assert_eq!(agree(2..=3, 1..=2), Ok(2));
        assert!(agree(1..=1, 2..=3).unwrap_err().message.contains("2 to 3"));
        let other = hello(1, VERSIONS).agree(&hello(77, VERSIONS));
        assert!(other.unwrap_err().message.contains("identifier is 77"));
    }

    #[test]
    fn version_1() {
        let json = include_str!("../../tests/parsers/inputs/twins/update");
        let updates = json.lines().map(|line| Update::parse(line.as_bytes()));
        let printed = updates.map(|update| serde_json::to_string(&update.unwrap()).unwrap());
        assert_eq!(
            printed.collect::<Vec<_>>(),
            json.lines().collect::<Vec<_>>()
        );

        let newer = Update::parse(br#"{"asks":true,"novelty":[1]}"#);
        assert!(newer.unwrap().asks);
        let first = json.lines().next().unwrap();
        for (good, bad) in [
            ("orders", "../x"),
            ("\"confirmed\":96", "\"confirmed\":null"),
        ] {
            let error = Update::parse(first.replace(good, bad).as_bytes()).unwrap_err();
            assert_eq!(error.code, SqlState::PROTOCOL_VIOLATION);
        }
    }

    #[test]
    fn numbers_that_no_relay_reaches_are_refused() {
        let json = include_str!("../../tests/parsers/inputs/twins/update");
        let refusal = |change: fn(&mut Update)| {
            let mut update = Update::parse(json.lines().next().unwrap().as_bytes()).unwrap();
            change(&mut update);
            Update::parse(&serde_json::to_vec(&update).unwrap()).unwrap_err()
        };
        let highest = refusal(|update| update.slots[0].slot.generation = u64::MAX);
        assert!(highest.message.contains("is malformed"));
        let many = refusal(|update| update.wanted = vec![(Oid(1), String::new()); MAX_SLOTS + 1]);
        assert!(many.message.contains("databases"));
    }
}
