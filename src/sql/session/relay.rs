//! A relay's session: which messages pass through, and how the two sides stay in step.
//!
//! The upstream connection opens at first need and then belongs to this client. Until then, what
//! changes settings or the transaction runs here alone and is kept to be replayed, so a client
//! that uses only the relay's own views and functions never needs the upstream.
//!
//! A local message waits until all forwarded ones are answered, which keeps answers in order. An
//! error on either side fails the transaction on both.

mod link;

use std::sync::Arc;

use walrelay_wire::reply::{self, TransactionStatus};
use walrelay_wire::{Frame, PgError, PgResult, Request, Severity, SqlState, Target};

use self::link::{FAILURE, Link};
use super::Session;
use crate::auth::Identity;
use crate::backend::ConnectionKind;
use crate::net::Connection;
use crate::node::outage::{Failure, attend};
use crate::pgclient::{Client, Upstream, quote_literal};
use crate::settings::SessionSettings;
use crate::sql::route::{self, Assignment, Route};
use crate::sql::statement::label;
use crate::sql::utility;

/// How much may wait to be replayed. Past it, the upstream connection is opened.
const MAX_DEFERRED_BYTES: usize = 64 << 10;

pub struct Relay {
    upstream: Upstream,
    /// The start-up parameters of its connection, to which RESET returns.
    startup: Vec<(String, String)>,
    link: Option<Link>,
    /// What a new connection must run to be in this session's transaction.
    deferred: Vec<Arc<str>>,
    /// Why a connection ended whose state a new one cannot be given.
    lost: Option<String>,
}

impl Relay {
    /// `settings` are as they were at login.
    pub fn new(upstream: Upstream, kind: ConnectionKind, settings: &SessionSettings) -> Relay {
        // The defaults of the database and of the relay's conninfo may differ from what the client
        // has been told. Of two values for a name, the last counts.
        let told = ["application_name", "client_encoding"]
            .into_iter()
            .flat_map(|name| settings.show(name));
        let given = settings.startup_parameters().chain([("options", "")]);
        // A consumer that streams or holds a snapshot is not idle, but its connection upstream is.
        let patient = kind
            .is_replication()
            .then_some(("idle_session_timeout", "0"));
        let chosen = patient.into_iter().chain(given);
        let startup = told
            .chain(chosen.map(|(name, value)| (name.to_owned(), value.to_owned())))
            .collect();
        Relay {
            upstream,
            startup,
            link: None,
            deferred: Vec::new(),
            lost: None,
        }
    }

    /// Goes on without a connection that ended while idle.
    fn drop_link(&mut self, cause: PgError) {
        if self.link.take().is_some_and(|link| link.has_own_state) {
            self.lost = Some(cause.message.clone());
        }
    }

    /// Fatal, as the loss would have been on a direct connection: a client that went on would run
    /// without its settings, or under another role.
    fn require_state_intact(&self) -> PgResult<()> {
        let Some(cause) = &self.lost else {
            return Ok(());
        };
        let message =
            "the connection to the upstream was lost, and with it this session's state there";
        Err(PgError::fatal(SqlState::CONNECTION_FAILURE, message)
            .with_detail(format!("It ended with: {cause}."))
            .with_hint("Connect again, and repeat any SET."))
    }
}

/// Where a message goes.
enum Destination {
    /// With the view or function that keeps it here, if that is the reason.
    Here(Option<String>),
    /// With, for each statement of a simple query, its text if it must then run here too.
    Upstream(Vec<Option<String>>),
}

/// What to do if the upstream is away.
#[derive(Clone, Copy, PartialEq)]
enum IfAway {
    Wait,
    Fail,
}

fn why_local(name: &str) -> String {
    format!("A query that uses {name} runs on the relay, so it can use nothing of the upstream's.")
}

fn mixed_statements(reason: Option<&str>) -> PgError {
    let message = "a query cannot mix statements for the relay and for its upstream";
    let error =
        PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message).with_hint("Send them separately.");
    match reason {
        Some(name) => error.with_detail(why_local(name)),
        None => error,
    }
}

fn alter_system_refused() -> PgError {
    let message = "ALTER SYSTEM is not passed through a relay";
    PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message).with_hint(
        "Connect to the database \"walrelay\" to change the relay's settings, \
         or to the upstream itself to change its.",
    )
}

pub(super) fn slot_sync_in_console() -> PgError {
    let message = "cannot synchronize replication slots through the relay's console";
    PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
        .with_hint("Name another database in \"primary_conninfo\".")
}

impl Session {
    pub fn has_upstream_connection(&self) -> bool {
        self.relay
            .as_ref()
            .is_some_and(|relay| relay.link.is_some())
    }

    fn link(&mut self) -> Option<&mut Link> {
        self.relay.as_mut()?.link.as_mut()
    }

    /// [`Session::dispatch`] for a session that has an upstream. Returns whether the message
    /// counts: a Sync during COPY does not.
    pub(super) async fn relay_message(
        &mut self,
        frame: &Frame,
        connection: &mut Connection,
    ) -> PgResult<bool> {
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
            Destination::Here(_) if frame.tag == b'S' && self.link().is_some() => {}
            Destination::Here(reason) => {
                self.dispatch(frame, connection)
                    .await
                    .map_err(|error| match reason {
                        Some(name)
                            if error.code == SqlState::FEATURE_NOT_SUPPORTED
                                && error.position.is_some() =>
                        {
                            error.with_detail(why_local(&name))
                        }
                        _ => error,
                    })?
            }
        }
        Ok(true)
    }

    fn destination(&mut self, request: Request<'_>) -> PgResult<Destination> {
        let (target, rebound) = match request {
            Request::Query(sql) => return self.destination_of(sql, true),
            Request::Parse { statement, sql, .. } => {
                let destination = self.destination_of(sql, false)?;
                let taken = !statement.is_empty() && self.statements.get(statement).is_some();
                return Ok(if taken {
                    Destination::Here(None)
                } else {
                    destination
                });
            }
            Request::FunctionCall => return Ok(Destination::Upstream(Vec::new())),
            Request::Bind(bind) => (Target::Statement(bind.statement), Some(bind.portal)),
            Request::Describe(target) | Request::Close(target) => (target, None),
            Request::Execute { portal, .. } => (Target::Portal(portal), None),
            _ => return Ok(Destination::Here(None)),
        };
        let local = match target {
            Target::Statement(name) => self.statements.get(name).is_some(),
            Target::Portal(name) => self.portals.iter().any(|portal| portal.name == name),
        };
        if local || self.link().is_none() {
            return Ok(Destination::Here(None));
        }
        rebound.and_then(|name| self.take_portal(name));
        Ok(Destination::Upstream(Vec::new()))
    }

    fn destination_of(&mut self, sql: &[u8], simple: bool) -> PgResult<Destination> {
        let text = String::from_utf8_lossy(sql);
        let standard_strings = self.link().is_none_or(|link| link.standard_strings);
        let (mut reason, mut local, mut remote, mut shared) = (None, false, false, Vec::new());
        for (statement, route) in route::statements(&text, standard_strings) {
            let mut both = false;
            match route {
                Route::Local(name) => (reason, local) = (Some(name), true),
                Route::Deallocate(name) if self.statements.get(name.as_bytes()).is_some() => {
                    local = true
                }
                Route::Both(assignments)
                    if text.as_bytes() == sql && self.can_assign(&assignments) =>
                {
                    both = true
                }
                Route::AlterSystem => return Err(alter_system_refused()),
                _ => remote = true,
            }
            shared.push(both.then(|| statement.to_owned()));
        }
        if local && remote {
            return Err(mixed_statements(reason.as_deref()));
        }
        // With a link, one round trip serves a simple query that only changes shared state.
        let forward = remote || (simple && !local && !shared.is_empty() && self.link().is_some());
        Ok(if forward {
            Destination::Upstream(shared)
        } else {
            Destination::Here(reason)
        })
    }

    /// Whether these are settings that both sides have, with values that are good here. All others
    /// are the upstream's business alone.
    fn can_assign(&mut self, assignments: &[Assignment]) -> bool {
        assignments.iter().all(|(name, values)| {
            if !SessionSettings::is_per_connection(name)
                || name.to_ascii_lowercase().starts_with("transaction_")
            {
                return false;
            }
            let context = &mut self.context;
            let before = context.settings.savepoint();
            let tried = utility::joined(context, name, values.as_deref())
                .and_then(|value| context.set(name, value.as_deref(), false))
                .and_then(|()| context.printer().style().map(drop));
            context.settings.rollback_to(&before);
            tried.is_ok()
        })
    }

    async fn forward(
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
        // The rest may hold a password, and may be long.
        let start = sql.map(|sql| String::from_utf8_lossy(&sql[..sql.len().min(1024)]));
        if let Some(start) = &start {
            self.begin(&label(route::first_keyword(start)));
        }
        // Only a shared statement can lead out of a failed transaction.
        if self.link().is_none() && !matches!(shared.first(), Some(Some(_))) {
            self.context.transaction.require_not_failed()?;
        }
        // A standby's promotion waits for its slot synchronization, and must not wait for the
        // primary that it replaces.
        let syncs_slots = sql.is_some_and(route::is_slot_sync);
        let if_away = if syncs_slots {
            IfAway::Fail
        } else {
            IfAway::Wait
        };
        let link = self.open_link(if_away, connection).await?;
        if syncs_slots && link.client.is_standby() {
            let message = "cannot synchronize replication slots from a standby server";
            return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        link.may_copy |= frame.tag == b'P' && sql.is_some_and(route::is_copy);
        link.forward(frame, shared);
        if matches!(frame.tag, b'Q' | b'F') {
            self.await_answers(None, connection).await?;
        }
        Ok(())
    }

    /// What makes a new connection's settings those of this session.
    fn settings_sql(&self) -> Vec<Arc<str>> {
        let call = |(name, value)| {
            format!(
                "pg_catalog.set_config({}, {}, false)",
                quote_literal(name),
                quote_literal(value)
            )
        };
        let calls: Vec<_> = self
            .context
            .settings
            .session_parameters()
            .map(call)
            .collect();
        Vec::from_iter((!calls.is_empty()).then(|| format!("SELECT {}", calls.join(", ")).into()))
    }

    async fn open_link(
        &mut self,
        if_away: IfAway,
        connection: &mut Connection,
    ) -> PgResult<&mut Link> {
        if self.link().is_none() {
            let client = self.connect(if_away, connection).await?;
            for (name, value) in client.parameters() {
                if !self
                    .context
                    .settings
                    .show(name)
                    .is_ok_and(|shown| shown.1 == *value)
                {
                    reply::parameter_status(connection.out(), name, value);
                }
            }
            let link = Link::new(client, self.context.transaction.status);
            self.relay.as_mut().expect("only a relay forwards").link = Some(link);
        }
        Ok(self.link().expect("it was just opened"))
    }

    /// A failure to connect leaves the client connected: the relay's own SQL still works.
    async fn connect(&mut self, if_away: IfAway, connection: &mut Connection) -> PgResult<Client> {
        let (settings_sql, context) = (self.settings_sql(), &self.context);
        let relay = self.relay.as_ref().expect("only a relay forwards");
        relay.require_state_intact()?;
        let replay = if relay.deferred.is_empty() {
            &settings_sql
        } else {
            &relay.deferred
        };
        let connect = || async {
            let mut client = relay
                .upstream
                .connect_as(
                    &context.identity,
                    context.database(),
                    ConnectionKind::Sql,
                    relay.startup.clone(),
                    // A new slot's snapshot is cut on the primary, and exists only there.
                    context.backend.client.kind == ConnectionKind::Logical,
                )
                .await?;
            for sql in replay {
                client.query(sql).await?;
            }
            if context.transaction.status == TransactionStatus::Failed
                && let Err(error) = client.query(FAILURE).await
                && error.is_fatal()
            {
                return Err(error);
            }
            Ok(client)
        };
        let explain = |mut error: PgError| {
            error
                .message
                .insert_str(0, "could not pass the statement to the upstream: ");
            error.position = None;
            error.with_severity(Severity::Error)
        };
        let attempt = || async {
            connect().await.map_err(|error| match if_away {
                IfAway::Wait => Failure::of(explain(error), &relay.upstream),
                IfAway::Fail => Failure::Final(explain(error)),
            })
        };
        attend(
            &context.backend,
            connection,
            context.wait().connect(attempt),
        )
        .await
    }

    /// Runs upstream, now or when there is a connection, a statement that is about to run here.
    pub(super) async fn share(
        &mut self,
        sql: &Arc<str>,
        connection: &mut Connection,
    ) -> PgResult<()> {
        let settings_sql = self.settings_sql();
        let Some(relay) = &mut self.relay else {
            return Ok(());
        };
        let deferred_bytes: usize = relay.deferred.iter().map(|sql| sql.len()).sum();
        if relay.link.is_none() && deferred_bytes < MAX_DEFERRED_BYTES {
            if relay.deferred.is_empty() {
                relay.deferred = settings_sql;
            }
            relay.deferred.push(sql.clone());
            return Ok(());
        }
        self.open_link(IfAway::Wait, connection)
            .await?
            .run_quietly(sql);
        self.await_answers(None, connection).await?;
        self.link().and_then(Link::take_error).map_or(Ok(()), Err)
    }

    /// Forgets the last deferred statement, which failed here.
    pub(super) fn unshare(&mut self) {
        self.relay.as_mut().and_then(|relay| relay.deferred.pop());
    }

    /// Carries a local error over to the upstream's transaction.
    pub(super) fn fail_upstream(&mut self) {
        if let Some(link) = self.link() {
            link.fail();
        }
    }

    /// Before ReadyForQuery: has the upstream end its implicit transaction, and follows it.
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
        if let Some(relay) = self.relay.as_mut().filter(|_| !self.context.in_block()) {
            relay.deferred.clear();
        }
        Ok(())
    }

    /// Opens the upstream connection, if this session passes statements through.
    pub async fn connect_upstream(&mut self, connection: &mut Connection) -> PgResult<()> {
        if self.relay.is_some() {
            self.open_link(IfAway::Wait, connection).await?;
        }
        Ok(())
    }

    /// What a replication command needs of the session.
    pub fn lend(&mut self) -> (&Identity, &SessionSettings, Option<&mut Client>) {
        let link = self.relay.as_mut().and_then(|relay| relay.link.as_mut());
        (
            &self.context.identity,
            &self.context.settings,
            link.map(|link| &mut link.client),
        )
    }
}
