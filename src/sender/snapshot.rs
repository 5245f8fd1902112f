//! Snapshots for new logical slots on a relay. A snapshot and its slot's stream together hold every
//! transaction exactly once.
//!
//! Only PostgreSQL can pair a snapshot with a WAL position (a "cut"), because commits do not become
//! visible in the order of their records. So the relay creates a temporary slot upstream, starts
//! its own slot at that slot's consistent point, and has an ordinary connection import the
//! snapshot. The temporary slot and its WAL sender are then dropped.

use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, oneshot};
use walrelay_wire::replication::SnapshotAction;
use walrelay_wire::{Lsn, PgError, PgResult, Severity, SqlState, TimelineId};

use crate::backend::{Backend, ConnectionKind};
use crate::logical::{Created, NewSlot, Pending};
use crate::node::Node;
use crate::pgclient::{Client, Upstream, field, quote_literal};
use crate::settings::SessionSettings;
use crate::slots::refusal;
use crate::syncrep::Quorum;

/// How often a cancel request is repeated, since one that arrives before the command starts is
/// lost.
const CANCEL_INTERVAL: Duration = Duration::from_millis(500);

/// A snapshot that clients can import until this is dropped.
pub struct Exported {
    pub name: String,
    _holder: Client,
}

/// PostgreSQL's rules on the transaction in which a slot is created.
pub fn check_transaction(
    action: SnapshotAction,
    in_block: bool,
    settings: &SessionSettings,
) -> PgResult<()> {
    let (option, rule) = match action {
        SnapshotAction::Export if in_block => ("export", "must not be called inside a transaction"),
        SnapshotAction::Use if !in_block => ("use", "must be called inside a transaction"),
        SnapshotAction::Use if settings.show("transaction_isolation")?.1 != "repeatable read" => (
            "use",
            "must be called in REPEATABLE READ isolation mode transaction",
        ),
        _ => return Ok(()),
    };
    let message = format!("CREATE_REPLICATION_SLOT ... (SNAPSHOT '{option}') {rule}");
    Err(PgError::new(SqlState::INTERNAL_ERROR, message))
}

/// Creates a slot. On a relay it also makes the snapshot that the client asked for; a primary has
/// no tables. `transaction` is the client's own connection to the upstream.
pub(super) async fn create(
    node: &Node,
    new: NewSlot,
    action: SnapshotAction,
    transaction: Option<&mut Client>,
    backend: &Backend,
) -> PgResult<(Created, Option<Exported>)> {
    let Some(upstream) = node
        .upstream()
        .filter(|_| action != SnapshotAction::Nothing)
    else {
        return Ok((
            backend
                .interruptible(node.logical.create(new, backend.pid))
                .await?,
            None,
        ));
    };
    let mut transaction = transaction.filter(|_| action == SnapshotAction::Use);
    // The client waits for a command, but to the upstream its transaction is idle meanwhile.
    let idle_timeout = match &mut transaction {
        Some(client) => {
            require_no_query_yet(client).await?;
            replace_idle_timeout(client, "0").await?
        }
        None => String::new(),
    };
    let database = new.database.clone();
    let reserve_and_cut = async {
        // From here on every change is kept, so the cut can be anywhere later.
        let pending = node.logical.reserve(new, backend.pid).await?;
        Ok((pending, Cut::make(node, upstream, &database).await?))
    };
    let (pending, cut) = tokio::select! {
        biased;
        error = quorum_missing(node) => return Err(error),
        made = backend.interruptible(reserve_and_cut) => made?,
    };
    let exported = match &mut transaction {
        // Not interrupted, since that would leave its answer unread.
        Some(client) => cut.import(client).await.map(|()| None)?,
        None => Some(
            backend
                .interruptible(cut.export(upstream, &database))
                .await?,
        ),
    };
    let created = backend.interruptible(cut.start(pending)).await?;
    if let Some(client) = transaction {
        // The slot exists, so the client must hear of it. Its next statement meets any failure.
        let _ = replace_idle_timeout(client, &idle_timeout).await;
    }
    Ok((created, exported))
}

/// Fails if the client's transaction has run a query. It could not import the snapshot then, and if
/// it has written, the snapshot would wait for it. PostgreSQL refuses this SET in just that case.
async fn require_no_query_yet(client: &mut Client) -> PgResult<()> {
    match client.query("SET TRANSACTION NOT DEFERRABLE").await {
        Err(error) if error.code == SqlState::ACTIVE_SQL_TRANSACTION => {
            let message = "CREATE_REPLICATION_SLOT ... (SNAPSHOT 'use') must be called before any \
                           query, and not in a subtransaction";
            Err(PgError::new(error.code, message))
        }
        outcome => outcome.map(drop).map_err(from_upstream),
    }
}

/// Sets `idle_in_transaction_session_timeout` until the transaction ends, and returns what it was.
/// Unlike a SELECT, these statements leave the transaction free to import a snapshot.
async fn replace_idle_timeout(client: &mut Client, value: &str) -> PgResult<String> {
    const NAME: &str = "idle_in_transaction_session_timeout";
    let sql = format!("SHOW {NAME}; SET LOCAL {NAME} = {}", quote_literal(value));
    let before = client.query_one(&sql).await.and_then(|row| field(&row, 0));
    before.map_err(from_upstream)
}

async fn quorum_missing(node: &Node) -> PgError {
    let _ = node
        .syncrep
        .subscribe_quorum()
        .wait_for(|quorum| *quorum == Quorum::Missing)
        .await;
    let message = "cannot take a snapshot while the relay's synchronous standbys are missing";
    refusal(message)
        .with_detail("Commits upstream may be waiting for them, and the snapshot would wait for those commits.")
        .with_hint("Connect the standbys that \"synchronous_standby_names\" lists.")
}

/// A temporary slot upstream, whose snapshot lasts until the next command on its connection.
struct Cut {
    client: Client,
    slot: String,
    snapshot: String,
    timeline: TimelineId,
    point: Lsn,
    _turn: OwnedSemaphorePermit,
}

/// Downgrades an upstream's error, so that it ends the command and not the client's connection.
fn from_upstream(mut error: PgError) -> PgError {
    error
        .message
        .insert_str(0, "could not take a snapshot upstream: ");
    error.position = None;
    error.with_severity(Severity::Error)
}

impl Cut {
    /// Waits for the transactions that are running upstream. Dropping the future cancels the
    /// creation there, which would otherwise keep a WAL sender for as long as they run.
    async fn make(node: &Node, upstream: &Upstream, database: &str) -> PgResult<Cut> {
        let turn = node
            .snapshot_turns
            .clone()
            .acquire_owned()
            .await
            .expect("it is never closed");
        let client = upstream
            .connect_primary(database, ConnectionKind::Logical)
            .await
            .map_err(from_upstream)?;
        let (sender, receiver) = oneshot::channel();
        tokio::spawn(create_slot(client, turn, sender));
        receiver
            .await
            .unwrap_or_else(|_| {
                Err(PgError::new(
                    SqlState::ADMIN_SHUTDOWN,
                    "the relay is stopping",
                ))
            })
            .map_err(from_upstream)
    }

    /// Makes this the snapshot of the transaction that `client` is in.
    async fn import(&self, client: &mut Client) -> PgResult<()> {
        let sql = format!("SET TRANSACTION SNAPSHOT {}", quote_literal(&self.snapshot));
        client.query(&sql).await.map(drop).map_err(from_upstream)
    }

    /// The same snapshot, held by a connection that pins no WAL and takes no WAL sender.
    async fn export(&self, upstream: &Upstream, database: &str) -> PgResult<Exported> {
        let mut holder = upstream
            .connect_primary(database, ConnectionKind::Sql)
            .await
            .map_err(from_upstream)?;
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
        holder.query(begin).await.map_err(from_upstream)?;
        self.import(&mut holder).await?;
        let row = holder
            .query_one("SELECT pg_catalog.pg_export_snapshot()")
            .await
            .map_err(from_upstream)?;
        Ok(Exported {
            name: field(&row, 0).map_err(from_upstream)?,
            _holder: holder,
        })
    }

    /// Drops the upstream's slot, and starts the relay's where that one started.
    async fn start(self, pending: Pending) -> PgResult<Created> {
        let (timeline, point) = (self.timeline, self.point);
        self.release().await?;
        pending.finish_at(timeline, point).await
    }

    async fn release(mut self) -> PgResult<()> {
        let sql = format!("DROP_REPLICATION_SLOT {}", self.slot);
        self.client
            .query(&sql)
            .await
            .map(drop)
            .map_err(from_upstream)
    }
}

/// Creates the upstream's slot. Holds `turn` until the upstream has finished, even if the client
/// has gone.
async fn create_slot(
    mut client: Client,
    turn: OwnedSemaphorePermit,
    mut result: oneshot::Sender<PgResult<Cut>>,
) {
    let token = client.cancel_token();
    let create = async {
        let timeline = TimelineId(field(&client.query_one("IDENTIFY_SYSTEM").await?, 1)?);
        let slot = format!(
            "walrelay_snapshot_{:016x}",
            getrandom::u64().unwrap_or_default()
        );
        let command = format!(
            "CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput (SNAPSHOT 'export')"
        );
        let row = client.query_one(&command).await?;
        Ok((slot, timeline, field(&row, 1)?, field(&row, 2)?))
    };
    let cancel = async {
        result.closed().await;
        loop {
            if let Err(error) = token.cancel().await {
                return error;
            }
            tokio::time::sleep(CANCEL_INTERVAL).await;
        }
    };
    let created = tokio::select! {
        created = create => created,
        unreachable = cancel => Err(unreachable),
    };
    let cut = created.map(|(slot, timeline, point, snapshot)| Cut {
        client,
        slot,
        snapshot,
        timeline,
        point,
        _turn: turn,
    });
    let _ = result.send(cut);
}
