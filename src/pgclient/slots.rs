//! Finds out what holds WAL on a relay's upstream, for `status` and the metrics: the relay's own
//! slots, and logical ones.
//!
//! A logical slot there is usually left over from before the relay, or was made by mistake, and the
//! relay's own views do not show it. The upstream is asked only when somebody looks, so a relay that
//! nobody monitors opens no connection for this.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use walrelay_wire::{MAX_NAME_BYTES, PgResult};

use super::client::{field, quote_literal};
use super::upstream::{LinkState, Upstream};
use crate::backend::ConnectionKind;

/// How long an answer is used.
const MAX_AGE: Duration = Duration::from_secs(5);
/// The pause after a failure. `pg_hba.conf` may admit the relay to no database, and the upstream
/// logs each refusal.
const RETRY_AFTER: Duration = Duration::from_secs(120);
/// How long `status` or a scrape waits. A later answer serves the next one.
const PATIENCE: Duration = Duration::from_secs(1);
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);

const TRAILING_SUFFIX: &str = "_archive";

/// The slot with which a relay whose own slot is `own` keeps the WAL that it has yet to archive.
/// A name that must be cut gets a checksum, so that two relays do not share a slot.
pub fn trailing_name(own: &str) -> String {
    let mut suffix = TRAILING_SUFFIX.to_owned();
    if own.len() + suffix.len() > MAX_NAME_BYTES {
        suffix = format!("_{:08x}{suffix}", crc32c::crc32c(own.as_bytes()));
    }
    format!("{own:.*}{suffix}", MAX_NAME_BYTES - suffix.len())
}

/// Temporary slots end with their sessions, and the relay makes some itself, for snapshots. Only a
/// walrelay has pids above 2^22, and its logical slots hold no WAL.
fn query(own: &str) -> String {
    format!(
        "SELECT slot_name, database, active,
                greatest(0, CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
                                 ELSE pg_current_wal_lsn() END - restart_lsn), slot_type
         FROM pg_replication_slots
         WHERE slot_name = {} OR slot_name = {} OR slot_type = 'logical' AND NOT temporary
             AND NOT EXISTS (SELECT 1 FROM pg_replication_slots WHERE active_pid > 4194304)
         ORDER BY 1",
        quote_literal(own),
        quote_literal(&trailing_name(own)),
    )
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpstreamSlot {
    pub name: String,
    pub database: String,
    pub active: bool,
    /// The WAL that the upstream keeps for it.
    pub retained_bytes: u64,
}

#[derive(Default)]
pub(super) struct KnownSlots(Mutex<Known>);

#[derive(Default)]
struct Answer {
    logical: Vec<UpstreamSlot>,
    /// The WAL that the relay's own slots hold.
    own_bytes: u64,
}

#[derive(Default)]
struct Known {
    answer: Option<Answer>,
    /// When to ask again, unless the relay has begun another stream since then.
    next: Option<(Instant, u64)>,
}

impl Upstream {
    /// The last answer. `None` if there has been none, or the upstream has refused since.
    pub fn logical_slots(&self) -> Option<Vec<UpstreamSlot>> {
        Some(self.known_slots().0.lock().answer.as_ref()?.logical.clone())
    }

    /// The WAL that the upstream held for the relay by that answer, or else 0.
    pub fn retained_bytes(&self) -> u64 {
        (self.known_slots().0.lock().answer.as_ref()).map_or(0, |answer| answer.own_bytes)
    }

    /// Asks about the slots, unless that was done just now or the upstream is away. Any
    /// database shows all of them. `admitted` is one that is known to admit the relay.
    pub async fn refresh_slots(&self, admitted: Option<String>) {
        let link = self.link();
        let after = move |pause| Some((Instant::now() + pause, link.streams));
        {
            let next = &mut self.known_slots().0.lock().next;
            let early = |(at, streams)| Instant::now() < at && streams == link.streams;
            // A relay with a full disk has left an upstream that still answers, and now holds WAL.
            let answers = matches!(link.state, LinkState::Streaming | LinkState::DiskFull);
            if !answers || next.is_some_and(early) {
                return;
            }
            *next = after(QUERY_TIMEOUT);
        }
        let database = admitted.or_else(|| self.conninfo().dbname.clone());
        let upstream = self.clone();
        let refresh = tokio::spawn(async move {
            let database = database.as_deref().unwrap_or("postgres");
            let asked = ask(&upstream, database, &link.slot_name);
            let Ok(answer) = timeout(QUERY_TIMEOUT, asked).await else {
                return;
            };
            if let Err(error) = &answer {
                tracing::debug!("could not list the upstream's slots: {error}");
            }
            *upstream.known_slots().0.lock() = Known {
                next: after(if answer.is_ok() { MAX_AGE } else { RETRY_AFTER }),
                answer: answer.ok(),
            };
        });
        let _ = timeout(PATIENCE, refresh).await;
    }
}

async fn ask(upstream: &Upstream, database: &str, own: &str) -> PgResult<Answer> {
    let query = query(own);
    let rows = match upstream.ask_if_kept(database, &query).await {
        Some(rows) => rows,
        None => {
            let mut client = upstream.connect(database, ConnectionKind::Sql).await?;
            client.query(&query).await?
        }
    };
    let mut answer = Answer::default();
    for row in &rows {
        let retained_bytes = field(row, 3)?;
        if field::<String>(row, 4)? == "physical" {
            answer.own_bytes = answer.own_bytes.max(retained_bytes);
            continue;
        }
        answer.logical.push(UpstreamSlot {
            name: field(row, 0)?,
            database: field(row, 1).unwrap_or_default(),
            active: field::<char>(row, 2)? == 't',
            retained_bytes,
        });
    }
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_that_differ_at_the_end_give_different_trailing_slots() {
        assert_eq!(trailing_name("walrelay"), "walrelay_archive");
        let [a, b] = ["a", "b"].map(|end| trailing_name(&("x".repeat(62) + end)));
        assert!(a != b && a.len() == MAX_NAME_BYTES && a.ends_with(TRAILING_SUFFIX));
    }
}
