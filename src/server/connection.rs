//! One connection's task: logs the client in, then hands each message to SQL or to the sender.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::Instrument;
use walrelay_wire::replication::{Command, CreateSlot, SlotRequest, SnapshotAction};
use walrelay_wire::reply::{self, TransactionStatus};
use walrelay_wire::{Cause, Frame, PgError, PgResult, SqlState};

use super::listener::Connections;
use super::login::{Login, log_in};
use crate::audit::audit;
use crate::backend::{Backend, ConnectionKind};
use crate::net::Connection;
use crate::node::{Node, Phase};
use crate::pgclient::Client;
use crate::sender::{self, Exported, Manifest, Next, Sender};
use crate::sql::Session;
use crate::stats::{SenderKind, SenderStats};
use crate::twins;

/// How long a client gets to read its last message.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn run(connections: Connections, mut client: Connection) {
    let Connections {
        node,
        roles,
        logged_in,
        writers,
        ..
    } = connections;
    let limit = node.settings.get().authentication_timeout;
    // Boxed, so that the task does not keep room for a login for all its life.
    let login = Box::pin(log_in(&node, roles.as_ref(), &mut client));
    let login = timeout(limit, login).await.unwrap_or_else(|_| {
        let message = "canceling authentication due to timeout";
        Err(PgError::fatal(SqlState::QUERY_CANCELED, message))
    });
    // Kept until the client has its last message.
    let mut tokens = Vec::from_iter(matches!(login, Ok(Some(_))).then(|| logged_in.token()));
    let result = match login {
        Ok(Some(login)) => {
            let (pid, who) = (login.backend.pid, &login.backend.client);
            let span = tracing::info_span!("connection", pid = pid.0, user = who.user);
            tokens.extend((who.kind == ConnectionKind::Sql).then(|| writers.token()));
            let served = serve(&node, &mut client, login, &mut tokens);
            let result = served.instrument(span).await;
            tokens.truncate(1);
            result
        }
        Ok(None) => Ok(()),
        Err(error) => {
            if !error.is(Cause::ClientGone) {
                node.stats.connections.refused.increment();
                tracing::warn!(peer = %client.peer(), reason = ?error.to_string(), "refused a connection");
            }
            Err(error)
        }
    };
    match result {
        Err(error) if error.is(Cause::ClientGone) => return,
        Err(error) => reply::report(client.out(), &error),
        Ok(()) => {}
    }
    let _ = timeout(CLOSE_TIMEOUT, client.close()).await;
}

async fn serve(
    node: &Arc<Node>,
    client: &mut Connection,
    login: Login,
    tokens: &mut Vec<TaskTrackerToken>,
) -> PgResult<()> {
    let Login {
        backend,
        identity,
        mut settings,
    } = login;
    for (name, value) in settings.take_reports() {
        reply::parameter_status(client.out(), name, &value);
    }
    reply::backend_key_data(client.out(), backend.pid.0, &backend.cancel_key);
    reply::ready_for_query(client.out(), TransactionStatus::Idle);
    tracing::debug!(peer = %client.peer(), "logged in");

    let sender_kind = match backend.client.kind {
        ConnectionKind::Sql => None,
        ConnectionKind::Physical => Some(SenderKind::Physical),
        ConnectionKind::Logical => Some(SenderKind::Logical),
    };
    let mut served = Served {
        session: Session::new(node.clone(), Arc::clone(&backend), identity, settings),
        stats: sender_kind.map(|kind| node.stats.register_sender(Arc::clone(&backend), kind, None)),
        node,
        client,
        backend: &backend,
        manifest: Manifest::default(),
        exported: None,
    };
    let began = Instant::now();
    let result = served.run(tokens).await;
    drop(served);
    if node.settings.get().log_disconnections {
        let seconds = began.elapsed().as_millis() as f64 / 1000.0;
        let reason = result.as_ref().err().map(|error| &error.message);
        audit!(Some(&backend), "disconnection", seconds, reason);
    }
    match &result {
        // An administrator's termination is no fault, whether it happened here or upstream.
        Err(error) if !error.is(Cause::ClientGone) && error.code != SqlState::ADMIN_SHUTDOWN => {
            tracing::warn!(reason = ?error.to_string(), "ended a connection");
        }
        _ => tracing::debug!("disconnected"),
    }
    result
}

struct Served<'a> {
    node: &'a Arc<Node>,
    client: &'a mut Connection,
    backend: &'a Arc<Backend>,
    session: Session,
    /// Set on a replication connection.
    stats: Option<SenderStats>,
    manifest: Manifest,
    /// The snapshot of the slot that the last command created.
    exported: Option<Exported>,
}

impl Served<'_> {
    /// Shutdown waits for the connection while it holds `tokens`.
    async fn run(&mut self, tokens: &mut Vec<TaskTrackerToken>) -> PgResult<()> {
        let (node, backend) = (self.node, self.backend);
        // Streams deliver what remains first, so shutdown ends a connection only between commands.
        let mut ended = pin!(async {
            tokio::select! {
                error = backend.terminated() => error,
                () = node.reached(Phase::Closing) => {
                    backend.terminate();
                    backend.terminated().await
                }
            }
        });
        loop {
            let client = &mut *self.client;
            let frame = tokio::select! {
                biased;
                error = &mut ended => return Err(error),
                frame = next_message(client, &mut self.session) => frame?,
            };
            backend.begin_command();
            if frame.tag == b'X' {
                return Ok(());
            } else if twins::is_call(&frame, backend) {
                // A link stays open while consumers drain, to pass their last positions on.
                tokens.clear();
                let (identity, ..) = self.session.lend();
                return Err(Box::pin(twins::answer(node, self.client, backend, identity)).await);
            } else if self.stats.is_none() {
                self.session.handle(frame, self.client).await?;
            } else if Box::pin(self.replication_message(frame)).await? == Next::Close {
                return Ok(());
            }
        }
    }

    async fn replication_message(&mut self, frame: Frame) -> PgResult<Next> {
        self.exported = None;
        let result = match self.session.replication_command(&frame, self.client.out()) {
            Ok(None) => {
                self.session.handle(frame, self.client).await?;
                return Ok(Next::Ready);
            }
            Ok(Some(command)) => self.execute(command).await,
            Err(error) => Err(error),
        };
        match result {
            Ok(Next::Ready) => {}
            Ok(Next::Close) => return Ok(Next::Close),
            Err(error) if error.is_fatal() => return Err(error),
            Err(error) => {
                tracing::info!(reason = ?error.to_string(), "a replication command failed");
                self.session.report(error, self.client.out())?;
            }
        }
        self.session.ready(self.client).await?;
        Ok(Next::Ready)
    }

    /// A stream keeps this future's memory for all its life, so the steps beside it are boxed.
    async fn execute(&mut self, command: Command) -> PgResult<Next> {
        self.session.require_not_failed()?;
        if let Command::CreateSlot(CreateSlot {
            request: SlotRequest::Logical { snapshot, .. },
            ..
        }) = command
        {
            let in_block = self.session.in_block();
            sender::check_transaction(snapshot, in_block, self.session.settings())?;
            if snapshot == SnapshotAction::Use {
                // A question would be the transaction's first query, and so forbid the import.
                Box::pin(self.session.connect_upstream(self.client)).await?;
            } else if in_block {
                Box::pin(self.session.update_caller(self.client)).await?;
            }
            self.session.require_no_writes()?;
        }
        let streams = matches!(
            command,
            Command::StartLogical { .. } | Command::StartPhysical { .. }
        );
        if streams && self.session.in_block() {
            Box::pin(self.session.update_caller(self.client)).await?;
        }
        let guarded = streams && self.session.holds_upstream_lock();
        let (identity, settings, mut upstream_transaction) = self.session.lend();
        let lock_holder = upstream_transaction.take_if(|_| guarded);
        let mut sender = Sender {
            node: self.node,
            client: self.client,
            backend: self.backend,
            identity,
            settings,
            stats: self
                .stats
                .as_mut()
                .expect("only a replication connection has commands"),
            manifest: &mut self.manifest,
            upstream_transaction,
            exported: &mut self.exported,
        };
        let mut running = pin!(sender.execute(command));
        let Some(lock_holder) = lock_holder else {
            return running.await;
        };
        tokio::select! {
            outcome = &mut running => outcome,
            error = Box::pin(lock_lost(lock_holder)) => {
                // The stream ends itself, so that it leaves no message half sent.
                self.backend.terminate();
                drop(running.await);
                Err(error)
            }
        }
    }
}

/// Waits for the end of the idle upstream connection that holds a client's advisory lock.
async fn lock_lost(holder: &mut Client) -> PgError {
    let cause = loop {
        if let Err(error) = holder.reply().await {
            break error;
        }
    };
    let message =
        "the connection to the upstream was lost, and with it this session's advisory locks";
    PgError::fatal(SqlState::CONNECTION_FAILURE, message)
        .with_detail(format!("It ended with: {}.", cause.message))
        .with_hint("Connect again, and take the lock again.")
}

/// Answers are written once no whole message waits, so that a pipeline costs one write.
async fn next_message(client: &mut Connection, session: &mut Session) -> PgResult<Frame> {
    if session.has_upstream_connection()
        && let Some(frame) = Box::pin(session.read_beside_upstream(client)).await?
    {
        return Ok(frame);
    }
    if !client.is_congested()
        && let Some(frame) = client.try_read()?
    {
        return Ok(frame);
    }
    client.flush().await?;
    client.read().await
}
