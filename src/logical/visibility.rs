//! Holds a relay's new slot back until upstream sessions can see all that it will not be sent.
//!
//! PostgreSQL writes a commit record, waits for its synchronous standbys, and only then shows the
//! transaction to others. A slot that starts in between is past that commit, and a copy of the
//! tables made right after would lack it too.
//!
//! Only a privileged role can see which sessions wait for a standby. So the relay lists the
//! database's transactions that still run upstream, and rules out those that the decoder has open:
//! they commit after the slot's position. It waits for the rest to end.

use std::time::Duration;

use foldhash::HashSet;
use tokio::time::{sleep, timeout};
use walrelay_wire::{Lsn, Oid, PgError, PgResult, Severity, SqlState, Xid};

use super::Logical;
use crate::backend::ConnectionKind;
use crate::pgclient::{Client, Upstream, field};
use crate::slots::refusal;
use crate::syncrep::Quorum;

/// How long the upstream gets to accept a connection, while the relay streams from it and while not.
const PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_IN_OUTAGE: Duration = Duration::from_secs(1);
/// A commit that needs no standby has ended long before this.
const QUORUM_GRACE: Duration = Duration::from_secs(3);
const SHORTEST_POLL: Duration = Duration::from_millis(2);
const LONGEST_POLL: Duration = Duration::from_millis(250);

impl Logical {
    /// Waits until the commits before `position`, which is decoded, are visible on the host that
    /// the relay follows and on its primary. Slots can be made during an outage, so a host that
    /// cannot be asked is no error: the result is then a warning for the client.
    pub(super) async fn await_visible(
        &self,
        upstream: &Upstream,
        (database, name): (Oid, &str),
        position: Lsn,
    ) -> PgResult<Option<PgError>> {
        let _turn = self.0.checking.acquire().await;
        let followed = |kind| upstream.connect(name, kind);
        let mut client = match connect(upstream, followed).await {
            Ok(client) => client,
            Err(cause) => return Ok(Some(unchecked(&cause))),
        };
        if client.is_standby() {
            await_replay(&mut client, position).await.map_err(lost)?;
            if upstream.conninfo().hosts.len() == 1 {
                return Ok(None);
            }
            let primary = |kind| upstream.connect_primary(name, kind);
            client = match connect(upstream, primary).await {
                Ok(client) => client,
                Err(cause) => return Ok(Some(unchecked(&cause))),
            };
        }
        tokio::select! {
            ended = self.await_committers(&mut client, database) => ended.map(|()| None),
            error = self.quorum_stays_missing() => Err(error),
        }
    }

    /// Waits for the transactions that run on a primary now and may have logged their commit.
    async fn await_committers(&self, primary: &mut Client, database: Oid) -> PgResult<()> {
        let mut suspects = running(primary, database).await.map_err(lost)?;
        let (mut pause, mut has_flushed) = (SHORTEST_POLL, false);
        while !suspects.is_empty() {
            suspects = self.0.decoder.not_open(suspects).await?;
            if suspects.is_empty() {
                break;
            }
            if !std::mem::replace(&mut has_flushed, true) {
                // An open transaction's first records may still be in the upstream's buffers. This
                // empty commit has them flushed, so that the decoder comes to see them.
                let commit = primary.query("SELECT pg_current_xact_id()");
                commit.await.map_err(lost)?;
            }
            back_off(&mut pause).await;
            let still = running(primary, database).await.map_err(lost)?;
            suspects.retain(|xid| still.contains(xid));
        }
        Ok(())
    }

    /// A commit may wait for the relay, the relay for its own standbys, and one of those for this
    /// slot. Nobody would ever get on, so the slot gives way.
    async fn quorum_stays_missing(&self) -> PgError {
        let mut quorum = self.0.quorum.clone();
        loop {
            // The sending side lasts as long as the process, so these waits cannot fail.
            drop(quorum.wait_for(|now| *now == Quorum::Missing).await);
            let returned = quorum.wait_for(|now| *now != Quorum::Missing);
            if timeout(QUORUM_GRACE, returned).await.is_err() {
                let message =
                    "cannot create a slot while the relay's synchronous standbys are missing";
                return refusal(message)
                    .with_detail("A commit upstream may be waiting for them. The slot would start after it, and no query can see it yet.")
                    .with_hint("Connect the standbys that \"synchronous_standby_names\" lists, or empty that setting until the slot exists.");
            }
        }
    }
}

/// The database's transactions that have an xid, prepared ones included. A session that the relay's
/// role can see to be idle is not committing, and is left out.
async fn running(primary: &mut Client, database: Oid) -> PgResult<HashSet<Xid>> {
    let sql = format!(
        "SELECT backend_xid FROM pg_stat_activity
         WHERE datid = {database} AND backend_xid IS NOT NULL
           AND (backend_type = 'client backend' AND state = 'idle in transaction') IS NOT TRUE
         UNION ALL
         SELECT transaction FROM pg_prepared_xacts WHERE database = current_database()"
    );
    let rows = primary.query(&sql).await?;
    rows.iter().map(|row| field(row, 0).map(Xid)).collect()
}

/// A standby passes WAL on before it has replayed it, and shows a commit only after that.
async fn await_replay(standby: &mut Client, position: Lsn) -> PgResult<()> {
    let sql = format!("SELECT NOT pg_is_in_recovery() OR pg_last_wal_replay_lsn() >= '{position}'");
    let mut pause = SHORTEST_POLL;
    while field::<char>(&standby.query_one(&sql).await?, 0)? != 't' {
        back_off(&mut pause).await;
    }
    Ok(())
}

async fn back_off(pause: &mut Duration) {
    sleep(*pause).await;
    *pause = LONGEST_POLL.min(*pause * 2);
}

async fn connect<F: Future<Output = PgResult<Client>>>(
    upstream: &Upstream,
    open: impl Fn(ConnectionKind) -> F,
) -> PgResult<Client> {
    let connect = async {
        match open(ConnectionKind::Sql).await {
            // Commits that wait tend to use up `max_connections`. A WAL sender does not count
            // against that, and runs SQL too.
            Err(error) if error.code == SqlState::TOO_MANY_CONNECTIONS => {
                open(ConnectionKind::Logical).await
            }
            opened => opened,
        }
    };
    let patience = match upstream.link().state.is_connected() {
        true => PATIENCE,
        false => PATIENCE_IN_OUTAGE,
    };
    let outcome = timeout(patience, connect).await;
    outcome.unwrap_or_else(|_| Err(refusal("no answer came in time")))
}

fn unchecked(cause: &PgError) -> PgError {
    refusal("could not check that the commits before the slot's position are visible upstream")
        .with_severity(Severity::Warning)
        .with_detail(format!("Connecting failed: {}.", cause.message))
        .with_hint(
            "A commit that still waits for a synchronous standby is neither sent to this slot nor \
             seen by queries. Before you copy tables for it, make sure that none does.",
        )
}

/// The upstream's failure ends the command, not the client's connection.
fn lost(mut error: PgError) -> PgError {
    let context = "could not wait for the commits before the slot's position: ";
    error.message.insert_str(0, context);
    error.position = None;
    error.with_severity(Severity::Error)
}
