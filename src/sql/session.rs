//! One connection's side of the query protocol.
//!
//! Answers are only appended to the connection's output, unless a result grows long, so that a
//! whole Bind, Execute and Sync costs one write. An implicit transaction commits before the last
//! completion of a simple query, and at Sync in the extended protocol.

mod caller;
mod command;
mod extended;
mod forward;
mod mixed;
mod portal;
mod repeated;

use std::sync::Arc;

use bytes::BytesMut;
use walrelay_wire::reply::{self, TransactionStatus};
use walrelay_wire::{Frame, PgError, PgResult, Request, SqlState};

use self::extended::Statements;
use self::mixed::Mixed;
use self::portal::{Outcome, Portal};
use super::context::Context;
use super::statement::Statement;
use super::types::Type;
use super::value::Value;
use super::{parser, psql, unsupported};
use crate::auth::Identity;
use crate::backend::Backend;
use crate::lexer::{count_characters, utf8};
use crate::net::Connection;
use crate::node::Node;
use crate::passthrough::{Passthrough, route};
use crate::settings::SessionSettings;

/// A longer statement is seldom sent twice, and would be costly to keep.
const MAX_RECENT_BYTES: usize = 8 << 10;

pub struct Session {
    context: Context,
    /// Set on a relay, except in its console and on physical replication connections.
    passthrough: Option<Box<Passthrough>>,
    mixed: Mixed,
    statements: Statements,
    /// The open portals, which last until the transaction ends.
    portals: Vec<Portal>,
    /// A closed portal, whose buffers the next one takes over.
    spare: Option<Portal>,
    stack: Vec<Value>,
    recent: Option<Recent>,
    /// After an error in the extended protocol, messages are ignored until Sync.
    skipping: bool,
}

/// The statement that was last parsed and bound. Clients that prepare nothing tend to send the same
/// text again.
struct Recent {
    text: Box<[u8]>,
    declared: Option<Vec<Type>>,
    statement: Arc<Statement>,
}

impl Session {
    pub fn new(
        node: Arc<Node>,
        backend: Arc<Backend>,
        identity: Identity,
        settings: SessionSettings,
    ) -> Session {
        let kind = backend.client.kind;
        let context = Context::new(node, backend, identity, settings);
        Session {
            passthrough: context.upstream().map(|upstream| {
                Box::new(Passthrough::new(upstream.clone(), kind, &context.settings))
            }),
            context,
            mixed: Mixed::default(),
            statements: Statements::default(),
            portals: Vec::new(),
            spare: None,
            stack: Vec::new(),
            recent: None,
            skipping: false,
        }
    }

    pub fn settings(&self) -> &SessionSettings {
        &self.context.settings
    }

    /// Fails if this transaction has written, since a new logical slot would wait for it to end.
    pub fn require_no_writes(&self) -> PgResult<()> {
        self.context.require_no_writes()
    }

    pub fn require_not_failed(&self) -> PgResult<()> {
        self.context.transaction.require_not_failed()
    }

    pub fn in_block(&self) -> bool {
        self.context.in_block()
    }

    /// Answers any message but Terminate. An `Err` ends the connection, and the caller sends it.
    pub async fn handle(&mut self, frame: Frame, connection: &mut Connection) -> PgResult<()> {
        if self.skipping && frame.tag != b'S' {
            return Ok(());
        }
        let ends_exchange = matches!(frame.tag, b'Q' | b'S' | b'F');
        let replication = self.context.backend.client.kind.is_replication();
        let handled = match self.passthrough {
            _ if replication && b"PBDECF".contains(&frame.tag) => {
                Err(simple_queries_only(frame.tag))
            }
            None => self.dispatch(&frame, connection).await.map(|()| true),
            Some(_) => Box::pin(self.relay_message(&frame, connection)).await,
        };
        match handled {
            Ok(false) => return Ok(()),
            Ok(true) => {}
            Err(error) => {
                self.report(error, connection.out())?;
                self.skipping = true;
            }
        }
        if ends_exchange {
            self.ready(connection).await?;
            // The next statement of a pipeline may take long, and this answer must not wait for it.
            if connection.has_input() {
                tokio::select! {
                    biased;
                    flushed = connection.flush() => flushed?,
                    error = self.context.backend.terminated() => return Err(error),
                }
            }
        }
        Ok(())
    }

    async fn dispatch(&mut self, frame: &Frame, connection: &mut Connection) -> PgResult<()> {
        match Request::parse(frame)? {
            Request::Query(sql) => self.simple_query(sql, connection).await,
            Request::CopyData(_)
            | Request::CopyDone
            | Request::CopyFail(_)
            | Request::Terminate => Ok(()),
            Request::Parse {
                statement,
                sql,
                types,
            } => self.parse(statement, sql, &types, connection.out()),
            Request::Bind(bind) => self.bind(bind, &frame.body, connection.out()),
            Request::Describe(target) => self.describe(target, connection.out()),
            Request::Execute { portal, max_rows } => {
                self.execute(portal, max_rows, connection).await
            }
            Request::Close(target) => {
                self.close_target(target, connection.out());
                Ok(())
            }
            Request::Sync => self.end_implicit_transaction(connection).await,
            Request::Flush => connection.flush().await,
            Request::FunctionCall => Err(unsupported("the function call message")),
        }
    }

    /// Sends an error to the client and fails the transaction. A fatal error is returned instead.
    pub fn report(&mut self, error: PgError, out: &mut BytesMut) -> PgResult<()> {
        send_notices(&mut self.context, out);
        if error.is_fatal() {
            return Err(error);
        }
        reply::report(out, &error);
        self.portals.clear();
        self.context.fail();
        self.fail_upstream();
        Ok(())
    }

    /// Sends the parameters that have changed, and then ReadyForQuery.
    #[inline]
    pub async fn ready(&mut self, connection: &mut Connection) -> PgResult<()> {
        if self.passthrough.is_some() {
            Box::pin(self.synchronize(connection)).await?;
        }
        let (context, out) = (&mut self.context, connection.out());
        self.skipping = false;
        send_notices(context, out);
        for (name, value) in context.settings.take_reports() {
            reply::parameter_status(out, name, &value);
            if name == "application_name" {
                *context.backend.application_name.lock() = value;
            }
        }
        let transaction = &context.transaction;
        reply::ready_for_query(out, transaction.status);
        let mut activity = context.backend.activity.lock();
        activity.running = false;
        activity.transaction_start = transaction.started;
        activity.transaction_failed = transaction.status == TransactionStatus::Failed;
        activity.xid = transaction.xid();
        Ok(())
    }

    /// Records the start of a statement, for the transaction and for `pg_stat_activity`.
    #[inline]
    fn begin(&mut self, label: &Arc<str>) {
        let now = self.context.begin_statement();
        let mut activity = self.context.backend.activity.lock();
        activity.running = true;
        activity.query = Some((label.clone(), now));
        activity.transaction_start = self.context.transaction.started;
    }

    #[inline]
    async fn end_implicit_transaction(&mut self, connection: &mut Connection) -> PgResult<()> {
        if self.context.in_block() {
            return Ok(());
        }
        self.close_portals();
        let watch = self.context.node.syncrep.is_required();
        while_connected(watch, self.context.commit(), connection).await
    }

    fn recall(&self, sql: &[u8], declared: Option<&[Type]>) -> Option<Arc<Statement>> {
        let recent = self.recent.as_ref()?;
        (*recent.text == *sql && recent.declared.as_deref() == declared)
            .then(|| recent.statement.clone())
    }

    fn remember(&mut self, sql: &[u8], declared: Option<&[Type]>, statement: &Arc<Statement>) {
        if sql.len() <= MAX_RECENT_BYTES {
            let (declared, statement) = (declared.map(<[Type]>::to_vec), statement.clone());
            self.recent = Some(Recent {
                text: sql.into(),
                declared,
                statement,
            });
        }
    }

    async fn simple_query(&mut self, sql: &[u8], connection: &mut Connection) -> PgResult<()> {
        self.statements.remove(b"");
        if let Some(statement) = self.recall(sql, None) {
            return self
                .simple_statement(statement, true, true, connection)
                .await;
        }
        if route::is_slot_sync(sql) && self.context.node.upstream().is_some() {
            return Err(forward::slot_sync_in_console());
        }
        let text = utf8(sql)?;
        let translated = (self.passthrough.is_none()).then(|| psql::translate(text));
        let text = translated
            .as_ref()
            .and_then(Option::as_deref)
            .unwrap_or(text);
        let parsed = parser::parse(text).map_err(|error| count_characters(error, text))?;
        let count = parsed.len();
        if count == 0 {
            reply::empty_query_response(connection.out());
            self.end_implicit_transaction(connection).await?;
        }
        for (index, (parsed, own_text)) in parsed.into_iter().enumerate() {
            let statement = Statement::new(Some(parsed), own_text, None, &self.context);
            let statement = Arc::new(statement.map_err(|error| count_characters(error, text))?);
            if count == 1 {
                self.remember(sql, None, &statement);
            }
            self.simple_statement(statement, count == 1, index + 1 == count, connection)
                .await?;
            if index > 0 {
                tokio::task::consume_budget().await;
            }
        }
        Ok(())
    }

    async fn simple_statement(
        &mut self,
        statement: Arc<Statement>,
        alone: bool,
        last: bool,
        connection: &mut Connection,
    ) -> PgResult<()> {
        statement.check_allowed(&self.context)?;
        if statement.query().is_some() {
            statement.describe(&[], connection.out());
        }
        let mut portal = self.new_portal(b"");
        let outcome = self
            .run(&statement, &mut portal, None, alone, connection)
            .await?;
        self.recycle(portal);
        if last {
            self.end_implicit_transaction(connection).await?;
        }
        self.complete(outcome, connection.out());
        if connection.is_congested() {
            flush(&self.context, connection).await?;
        }
        Ok(())
    }

    #[inline]
    fn complete(&mut self, outcome: Outcome, out: &mut BytesMut) {
        send_notices(&mut self.context, out);
        match outcome {
            Outcome::Empty => reply::empty_query_response(out),
            Outcome::Suspended => reply::portal_suspended(out),
            Outcome::Done(tag) => reply::command_complete(out, tag),
            Outcome::Selected(rows) => reply::message(out, b'C', |out| {
                out.extend_from_slice(b"SELECT ");
                out.extend_from_slice(itoa::Buffer::new().format(rows).as_bytes());
                out.extend_from_slice(b"\0");
            }),
        }
    }
}

/// Aborts the open transaction and drops the temporary slots, however the connection ends.
impl Drop for Session {
    fn drop(&mut self) {
        self.portals.clear();
        self.context.fail();
    }
}

fn simple_queries_only(tag: u8) -> PgError {
    let what = match tag {
        b'F' => "fastpath function calls",
        _ => "extended query protocol",
    };
    let message = format!("{what} not supported in a replication connection");
    PgError::new(SqlState::PROTOCOL_VIOLATION, message)
}

/// Runs `commit`, and if `watch` is set stops waiting for it when the client disconnects.
/// Synchronous standbys can be away for long, and clients that time out and retry would otherwise
/// use up all connections.
#[inline]
async fn while_connected<T>(
    watch: bool,
    commit: impl Future<Output = PgResult<T>>,
    connection: &mut Connection,
) -> PgResult<T> {
    tokio::select! {
        biased;
        result = commit => result,
        left = connection.closed(), if watch => Err(left),
    }
}

#[inline]
fn send_notices(context: &mut Context, out: &mut BytesMut) {
    if !context.notices.is_empty() {
        context
            .notices
            .drain(..)
            .for_each(|notice| reply::report(out, &notice));
    }
}

/// Waits for the client to take the output, which holds a fast query back to a slow reader's pace.
async fn flush(context: &Context, connection: &mut Connection) -> PgResult<()> {
    context.backend.interruptible(connection.flush()).await?;
    context.backend.check_interrupts()
}
