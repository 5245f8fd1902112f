//! Finds the logical slots on a relay's upstream, for the warning in `status` and the metrics.
//!
//! Such a slot is usually left over from before the relay, or was made there by mistake. It holds
//! the upstream's WAL, and the relay's own views do not show it. The upstream is asked only when
//! somebody looks, so a relay that nobody monitors opens no connection for this.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use walrelay_wire::PgResult;

use super::client::field;
use super::upstream::Upstream;
use crate::backend::ConnectionKind;

/// How long an answer is used.
const MAX_AGE: Duration = Duration::from_secs(5);
/// The pause after a failure. `pg_hba.conf` may admit the relay to no database, and the upstream
/// logs each refusal.
const RETRY_AFTER: Duration = Duration::from_secs(120);
/// How long `status` or a scrape waits. A later answer serves the next one.
const PATIENCE: Duration = Duration::from_secs(1);
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);

/// Temporary slots end with their sessions, and the relay makes some itself, for snapshots. Only a
/// walrelay has pids above 2^22, and its logical slots hold no WAL.
const QUERY: &str = "\
    SELECT slot_name, database, active,
           greatest(0, CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
                            ELSE pg_current_wal_lsn() END - restart_lsn)
    FROM pg_replication_slots WHERE slot_type = 'logical' AND NOT temporary
        AND NOT EXISTS (SELECT 1 FROM pg_replication_slots WHERE active_pid > 4194304)
    ORDER BY 1";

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
struct Known {
    slots: Option<Vec<UpstreamSlot>>,
    /// When to ask again, unless the relay has begun another stream since then.
    next: Option<(Instant, u64)>,
}

impl Upstream {
    /// The last answer. `None` if there has been none, or the upstream has refused since.
    pub fn logical_slots(&self) -> Option<Vec<UpstreamSlot>> {
        self.known_slots().0.lock().slots.clone()
    }

    /// Asks for the logical slots, unless that was done just now or the upstream is away. Any
    /// database shows all of them. `admitted` is one that is known to admit the relay.
    pub async fn refresh_logical_slots(&self, admitted: Option<String>) {
        let link = self.link();
        let after = move |pause| Some((Instant::now() + pause, link.streams));
        {
            let next = &mut self.known_slots().0.lock().next;
            let early = |(at, streams)| Instant::now() < at && streams == link.streams;
            if !link.state.is_connected() || next.is_some_and(early) {
                return;
            }
            *next = after(QUERY_TIMEOUT);
        }
        let database = admitted.or_else(|| self.conninfo().dbname.clone());
        let upstream = self.clone();
        let refresh = tokio::spawn(async move {
            let asked = ask(&upstream, database.as_deref().unwrap_or("postgres"));
            let Ok(answer) = timeout(QUERY_TIMEOUT, asked).await else {
                return;
            };
            if let Err(error) = &answer {
                tracing::debug!("could not list the upstream's logical slots: {error}");
            }
            *upstream.known_slots().0.lock() = Known {
                next: after(if answer.is_ok() { MAX_AGE } else { RETRY_AFTER }),
                slots: answer.ok(),
            };
        });
        let _ = timeout(PATIENCE, refresh).await;
    }
}

async fn ask(upstream: &Upstream, database: &str) -> PgResult<Vec<UpstreamSlot>> {
    let rows = match upstream.ask_if_kept(database, QUERY).await {
        Some(rows) => rows,
        None => {
            let mut client = upstream.connect(database, ConnectionKind::Sql).await?;
            client.query(QUERY).await?
        }
    };
    let slot = |row| {
        Ok(UpstreamSlot {
            name: field(row, 0)?,
            database: field(row, 1).unwrap_or_default(),
            active: field::<char>(row, 2)? == 't',
            retained_bytes: field(row, 3)?,
        })
    };
    rows.iter().map(slot).collect()
}
