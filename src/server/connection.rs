//! One connection's task: logs the client in, then hands each message to SQL or to the sender.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use tracing::Instrument;
use walrelay_proto::replication::{Command, CreateSlot, SlotRequest, SnapshotAction};
use walrelay_proto::wire::reply::{self, TransactionStatus};
use walrelay_proto::wire::{Frame, Request};
use walrelay_proto::{PgError, PgResult, SqlState};

use super::login::{Login, log_in};
use crate::backend::{Backend, ConnectionKind};
use crate::net::{self, Connection};
use crate::node::{Node, Phase};
use crate::sender::{self, Exported, Manifest, Next, Sender};
use crate::sql::Session;
use crate::stats::{SenderKind, SenderStats};

/// What streaming clients ask before they start. A relay answers these itself, or each consumer
/// would need the upstream to be up, and would keep a connection to it.
const STREAMING_FACTS: [&str; 2] = ["data_directory_mode", "wal_segment_size"];
/// How long a client gets to take its last message.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// `writers` gets a token for as long as an ordinary connection is logged in.
pub(super) async fn run(node: Arc<Node>, mut client: Connection, writers: TaskTracker) {
    let limit = node.settings.get().authentication_timeout;
    // Boxed, so that the task does not keep room for a login for all its life.
    let login = tokio::select! {
        biased;
        login = timeout(limit, Box::pin(log_in(&node, &mut client))) => login.unwrap_or_else(|_| {
            Err(PgError::fatal(SqlState::QUERY_CANCELED, "canceling authentication due to timeout"))
        }),
        () = node.reached(Phase::Draining), if *node.phase.borrow() < Phase::Draining => Ok(None),
    };
    let result = match login {
        Ok(Some(login)) => {
            let (pid, who) = (login.backend.pid, &login.backend.client);
            let span = tracing::info_span!("connection", pid = pid.0, user = who.user);
            let _token = (who.kind == ConnectionKind::Sql).then(|| writers.token());
            serve(&node, &mut client, login).instrument(span).await
        }
        Ok(None) => Ok(()),
        Err(error) => {
            if !net::is_disconnect(&error) {
                node.stats.connections.refused.increment();
                tracing::warn!(peer = %client.peer(), reason = ?error.to_string(), "refused a connection");
            }
            Err(error)
        }
    };
    match result {
        Err(error) if net::is_disconnect(&error) => return,
        Err(error) => reply::report(client.out(), &error),
        Ok(()) => {}
    }
    let _ = timeout(CLOSE_TIMEOUT, client.close()).await;
}

async fn serve(node: &Arc<Node>, client: &mut Connection, login: Login) -> PgResult<()> {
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
    let result = served.run().await;
    drop(served);
    match &result {
        Err(error) if !net::is_disconnect(error) && error.code != SqlState::ADMIN_SHUTDOWN => {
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
    async fn run(&mut self) -> PgResult<()> {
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
            } else if self.stats.is_none() {
                self.session.handle(frame, self.client).await?;
            } else if Box::pin(self.replication_message(frame)).await? == Next::Close {
                return Ok(());
            }
        }
    }

    async fn replication_message(&mut self, frame: Frame) -> PgResult<Next> {
        self.exported = None;
        let result = match self.classify(&frame) {
            Ok(None) => {
                return self
                    .session
                    .handle(frame, self.client)
                    .await
                    .map(|()| Next::Ready);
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

    /// The replication command in a message, or `None` if the message is the session's.
    fn classify(&mut self, frame: &Frame) -> PgResult<Option<Command>> {
        let text = match Request::parse(frame)? {
            Request::Query(text) => String::from_utf8_lossy(text),
            Request::Sync
            | Request::Flush
            | Request::CopyData(_)
            | Request::CopyDone
            | Request::CopyFail(_) => return Ok(None),
            _ => {
                let message = "extended query protocol not supported in a replication connection";
                return Err(PgError::new(SqlState::PROTOCOL_VIOLATION, message));
            }
        };
        let mut notices = Vec::new();
        let command = Command::parse(&text, &mut notices);
        let physical = self.backend.client.kind == ConnectionKind::Physical;
        // SQL's SHOW does all that the replication command does, and in a relay more.
        let is_sql = match &command {
            Some(Ok(Command::Show(name))) => !STREAMING_FACTS.contains(&name.as_str()),
            command => command.is_none() || text.trim_start().starts_with("SHOW"),
        };
        if is_sql && !physical {
            return Ok(None);
        }
        notices
            .iter()
            .for_each(|notice| reply::report(self.client.out(), notice));
        let message = "cannot execute SQL commands in WAL sender for physical replication";
        command
            .unwrap_or_else(|| Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message)))
            .map(Some)
    }

    async fn execute(&mut self, command: Command) -> PgResult<Next> {
        let (Some(stats), false) = (
            &mut self.stats,
            self.session.transaction_status() == TransactionStatus::Failed,
        ) else {
            let message =
                "current transaction is aborted, commands ignored until end of transaction block";
            return Err(PgError::new(SqlState::IN_FAILED_SQL_TRANSACTION, message));
        };
        if let Command::CreateSlot(CreateSlot {
            request: SlotRequest::Logical { snapshot, .. },
            ..
        }) = command
        {
            let in_block = self.session.transaction_status() != TransactionStatus::Idle;
            sender::check_transaction(snapshot, in_block, self.session.settings())?;
            self.session.require_no_writes()?;
            if snapshot == SnapshotAction::Use {
                self.session.connect_upstream(self.client).await?;
            }
        }
        let (identity, settings, upstream_transaction) = self.session.lend();
        let mut sender = Sender {
            node: self.node,
            client: self.client,
            backend: self.backend,
            identity,
            settings,
            stats,
            manifest: &mut self.manifest,
            upstream_transaction,
            exported: &mut self.exported,
        };
        sender.execute(command).await
    }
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
