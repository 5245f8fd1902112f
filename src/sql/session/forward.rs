//! Joins a relay's session to its [`Passthrough`]: hands each message to the side that it belongs
//! to, and applies the upstream's answers to the local settings and transaction.
//!
//! A local message waits until all forwarded ones are answered, which keeps answers in order. An
//! error on either side fails the transaction on both.
//!
//! [`Passthrough`]: crate::passthrough::Passthrough

use std::sync::Arc;

use walrelay_wire::reply::TransactionStatus;
use walrelay_wire::{Frame, PgError, PgResult, Request, SqlState, Target};

use super::Session;
use super::extended::Statements;
use crate::auth::Identity;
use crate::lexer::first_keyword;
use crate::net::Connection;
use crate::passthrough::route::{self, Destination, Side};
use crate::passthrough::{Effect, IfAway, Link, Wakeup};
use crate::pgclient::Client;
use crate::settings::SessionSettings;
use crate::sql::context::Context;
use crate::sql::shared::{Assignment, StateChange, state_change};
use crate::sql::statement::{Statement, label};
use crate::sql::{parser, utility};

pub(super) fn slot_sync_in_console() -> PgError {
    let message = "cannot synchronize replication slots through the relay's console";
    PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
        .with_hint("Name another database in \"primary_conninfo\".")
}

impl Session {
    pub fn has_upstream_connection(&self) -> bool {
        self.passthrough.as_ref().is_some_and(|p| p.link.is_some())
    }

    pub(super) fn link(&mut self) -> Option<&mut Link> {
        self.passthrough.as_mut()?.link.as_mut()
    }

    /// [`Session::dispatch`] for a session that has an upstream. Returns false if the message
    /// must get no ReadyForQuery, because a COPY took it or it was skipped after an error.
    pub(super) async fn relay_message(
        &mut self,
        frame: &Frame,
        connection: &mut Connection,
    ) -> PgResult<bool> {
        self.probe_spare_link(frame, connection).await?;
        let destination = Request::parse(frame).and_then(|request| self.destination(request));
        let pipelined = match (&destination, self.link()) {
            (Ok(Destination::Upstream(_)), Some(link)) => {
                !matches!(frame.tag, b'Q' | b'F') && link.takes_more()
            }
            (_, Some(link)) => frame.tag == b'S' && link.takes_more(),
            _ => false,
        };
        if !pipelined && self.await_answers(Some(frame), connection).await? {
            return Ok(false);
        }
        if self.skipping && frame.tag != b'S' {
            return Ok(false);
        }
        match destination? {
            Destination::Upstream(shared) => self.forward(frame, shared, connection).await?,
            // The transaction ends once the upstream has answered it.
            Destination::Here if frame.tag == b'S' && self.link().is_some() => {}
            Destination::Here => self.dispatch(frame, connection).await?,
            Destination::Mixed(shared) => {
                Box::pin(self.mixed_message(frame, shared, connection)).await?
            }
        }
        Ok(true)
    }

    fn destination(&mut self, request: Request<'_>) -> PgResult<Destination> {
        if self.refers_to_rewritten(&request) && self.link().is_some() {
            return Ok(Destination::Mixed(Vec::new()));
        }
        let (target, rebound) = match request {
            Request::Query(sql) => return self.destination_of(sql, true),
            Request::Parse { statement, sql, .. } => {
                let destination = self.destination_of(sql, false)?;
                let taken = !statement.is_empty() && self.statements.get(statement).is_some();
                return Ok(if taken {
                    Destination::Here
                } else {
                    destination
                });
            }
            Request::FunctionCall => return Ok(Destination::Upstream(Vec::new())),
            Request::Bind(bind) => (Target::Statement(bind.statement), Some(bind.portal)),
            Request::Describe(target) | Request::Close(target) => (target, None),
            Request::Execute { portal, .. } => (Target::Portal(portal), None),
            _ => return Ok(Destination::Here),
        };
        let local = match target {
            Target::Statement(name) => self.statements.get(name).is_some(),
            Target::Portal(name) => self.portals.iter().any(|portal| portal.name == name),
        };
        if local || self.link().is_none() {
            return Ok(Destination::Here);
        }
        rebound.and_then(|name| self.take_portal(name));
        Ok(Destination::Upstream(Vec::new()))
    }

    fn destination_of(&mut self, sql: &[u8], simple: bool) -> PgResult<Destination> {
        let link = self.passthrough.as_ref().and_then(|p| p.link.as_ref());
        route::destination(sql, simple, link, self.mixed.is_tracking(), |text| {
            side_of(text, &self.statements, &mut self.context)
        })
    }

    pub(super) async fn forward(
        &mut self,
        frame: &Frame,
        shared: Vec<Option<String>>,
        connection: &mut Connection,
    ) -> PgResult<()> {
        let sql = match Request::parse(frame)? {
            Request::Query(sql)
            | Request::Parse {
                statement: b"",
                sql,
                ..
            } => {
                self.statements.remove(b"");
                Some(sql)
            }
            Request::Parse { sql, .. } => Some(sql),
            _ => None,
        };
        // `pg_stat_activity` shows only the first keyword: the rest may hold a password.
        let start = sql.map(|sql| String::from_utf8_lossy(&sql[..sql.len().min(1024)]));
        if let Some(start) = &start {
            self.begin(&label(first_keyword(start)));
        }
        // Only a shared statement can lead out of a failed transaction.
        if self.link().is_none() && !matches!(shared.first(), Some(Some(_))) {
            self.context.transaction.require_not_failed()?;
        }
        if let Some(passthrough) = &mut self.passthrough {
            let local = self.context.local_session();
            passthrough
                .forward(frame, sql, shared, local, connection)
                .await?;
        }
        if matches!(frame.tag, b'Q' | b'F') {
            self.await_answers(None, connection).await?;
        }
        Ok(())
    }

    /// Runs upstream, now or when there is a connection, a statement that is about to run here.
    pub(super) async fn share(
        &mut self,
        sql: &Arc<str>,
        connection: &mut Connection,
    ) -> PgResult<()> {
        if let Some(passthrough) = &mut self.passthrough {
            passthrough
                .share(sql, self.context.local_session(), connection)
                .await?;
        }
        self.await_answers(None, connection).await?;
        self.link().and_then(Link::take_error).map_or(Ok(()), Err)
    }

    /// Waits for the client's next message, and meanwhile follows what the upstream sends unasked.
    /// `None` if there is no upstream connection to watch.
    pub async fn read_beside_upstream(
        &mut self,
        connection: &mut Connection,
    ) -> PgResult<Option<Frame>> {
        // Streaming needs nothing of the upstream, so a consumer that is outside a transaction
        // and holds no lock goes on when its upstream connection ends.
        let expendable = self.has_spare_link()
            || (self.context.backend.client.kind.is_replication()
                && !self.context.in_block()
                && !self.holds_upstream_lock());
        let had_link = self.has_upstream_connection();
        while let Some(passthrough) = &mut self.passthrough {
            match passthrough.idle(expendable, connection).await? {
                Some(Wakeup::Client(frame)) => return Ok(Some(frame)),
                Some(Wakeup::Upstream(effect)) => self.apply(effect).await,
                None => break,
            }
        }
        if had_link {
            self.go_on_without_link()?;
        }
        Ok(None)
    }

    /// Passes the upstream's answers on until none is due. Returns whether a COPY took `held`, the
    /// client's message that is being handled.
    pub(super) async fn await_answers(
        &mut self,
        mut held: Option<&Frame>,
        connection: &mut Connection,
    ) -> PgResult<bool> {
        let (backend, was_held) = (self.context.backend.clone(), held.is_some());
        if let Some(link) = self.link() {
            link.request_answers();
        }
        while let Some(link) = self.link()
            && let Some(effect) = link.next_effect(&backend, &mut held, connection).await?
        {
            self.apply(effect).await;
        }
        Ok(was_held && held.is_none())
    }

    async fn apply(&mut self, effect: Effect) {
        match effect {
            Effect::Failed { extended } => {
                self.skipping = extended;
                self.portals.clear();
                self.context.fail();
            }
            Effect::Repeat(sql) => {
                // The client already has the upstream's answer, so it gets none from here.
                if let Err(error) = self.repeat(&sql).await {
                    tracing::debug!("a statement that ran upstream failed on the relay: {error}");
                }
                self.context.notices.clear();
            }
            Effect::Parameter { name, value } => {
                if (self.context.settings.show(&name)).is_ok_and(|shown| shown.1 != value) {
                    // A setting that cannot be set here, such as is_superuser, has no effect here.
                    let _ = self.context.set(&name, Some(&value), false);
                }
            }
        }
    }

    async fn repeat(&mut self, sql: &str) -> PgResult<()> {
        let parsed = parser::parse(sql)?.pop().map(|parsed| parsed.0);
        let statement = Statement::new(parsed, sql, None, &self.context)?;
        self.act(&statement.action, true).await.map(drop)
    }

    /// Carries a local error over to the upstream's transaction.
    pub(super) fn fail_upstream(&mut self) {
        if let Some(link) = self.link() {
            link.fail();
        }
    }

    /// Runs before ReadyForQuery. Makes the upstream end its implicit transaction, and gives the
    /// local transaction the status that the upstream then reports.
    pub(super) async fn synchronize(&mut self, connection: &mut Connection) -> PgResult<()> {
        if self.link().is_some_and(Link::sync) {
            self.await_answers(None, connection).await?;
        }
        if let Some(status) = self.link().map(|link| link.status) {
            let context = &mut self.context;
            match (status, context.transaction.status) {
                (TransactionStatus::Idle, TransactionStatus::Failed) => context.rollback(),
                _ => context.transaction.status = status,
            }
            self.end_implicit_transaction(connection).await?;
        }
        // Once the upstream connection is lost, it is too late to ask what the client held there.
        if self.context.backend.client.kind.is_replication()
            && !self.context.in_block()
            && let Err(error) = self.update_caller(connection).await
            && error.is_fatal()
        {
            return Err(error);
        }
        if let Some(passthrough) = self
            .passthrough
            .as_mut()
            .filter(|_| !self.context.in_block())
        {
            passthrough.end_transaction();
        }
        Ok(())
    }

    /// Opens the upstream connection, if this session passes statements through.
    pub async fn connect_upstream(&mut self, connection: &mut Connection) -> PgResult<()> {
        if let Some(passthrough) = &mut self.passthrough {
            passthrough
                .open(IfAway::Wait, self.context.local_session(), connection)
                .await?;
        }
        Ok(())
    }

    /// What a replication command needs of the session: the user, the settings and the client's
    /// upstream connection.
    pub fn lend(&mut self) -> (&Identity, &SessionSettings, Option<&mut Client>) {
        let link = self.passthrough.as_mut().and_then(|p| p.link.as_mut());
        (
            &self.context.identity,
            &self.context.settings,
            link.map(|link| &mut link.client),
        )
    }
}

/// Where a [`route::Route::Stateful`] statement runs.
pub(super) fn side_of(text: &str, statements: &Statements, context: &mut Context) -> Side {
    match state_change(text) {
        Some(StateChange::Deallocate(name)) if statements.get(name.as_bytes()).is_some() => {
            Side::Here
        }
        Some(StateChange::Shared(settings)) if can_assign(context, &settings) => Side::Both,
        _ => Side::Upstream,
    }
}

/// Whether the relay has all these settings too, and accepts their values. If not, only the
/// upstream runs the statement. The assignments are tried and then undone.
fn can_assign(context: &mut Context, assignments: &[Assignment]) -> bool {
    assignments.iter().all(|(name, values)| {
        if !SessionSettings::is_per_connection(name)
            || name.to_ascii_lowercase().starts_with("transaction_")
        {
            return false;
        }
        let before = context.settings.savepoint();
        let tried = utility::joined(context, name, values.as_deref())
            .and_then(|value| context.set(name, value.as_deref(), false))
            .and_then(|()| context.printer().style().map(drop));
        context.settings.rollback_to(&before);
        tried.is_ok()
    })
}
