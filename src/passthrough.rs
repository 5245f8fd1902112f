//! A client's own connection to a relay's upstream, which runs the SQL that the relay does not.
//!
//! [`route`] decides where a statement runs, [`rewrite`] makes one that needs both sides fit to run
//! upstream, and [`Link`] carries the messages. This module runs no SQL locally: it reads the
//! session through [`LocalSession`], and returns an [`Effect`] for each upstream answer that the
//! session must follow.
//!
//! The connection opens when a statement first needs it. Until then, statements that change
//! settings or the transaction run only on the relay, and are kept to be replayed upstream. So a
//! client that uses only the relay's own views and functions never needs the upstream.

mod link;
pub mod names;
pub mod rewrite;
pub mod route;

use std::sync::Arc;

use walrelay_wire::reply::{self, TransactionStatus};
use walrelay_wire::{Frame, PgError, PgResult, Severity, SqlState};

pub use self::link::{Effect, Hold, Link};
use self::link::{Event, FAILURE};
use crate::auth::Identity;
use crate::backend::{Backend, ConnectionKind};
use crate::net::Connection;
use crate::node::Node;
use crate::node::outage::{UpstreamFailure, Wait, attend};
use crate::pgclient::{Client, Upstream, parse_error, quote_literal};
use crate::settings::SessionSettings;

/// How much SQL may wait to be replayed. Past it, the upstream connection is opened.
const MAX_DEFERRED_BYTES: usize = 64 << 10;

pub struct Passthrough {
    upstream: Upstream,
    /// The start-up parameters of the upstream connection, to which RESET returns.
    startup: Vec<(String, String)>,
    /// The upstream connection, once a statement has needed it.
    pub link: Option<Link>,
    /// What a new connection must run to be in this session's transaction.
    deferred: Vec<Arc<str>>,
    /// Why the last connection ended, if it had state that a new one cannot be given.
    lost: Option<String>,
    /// Why the last connection ended, if it was in the transaction that is still open here.
    lost_transaction: Option<String>,
}

/// The relay's side of a session, which a new upstream connection is made to match.
pub struct LocalSession<'a> {
    pub node: &'a Node,
    pub backend: &'a Backend,
    pub identity: &'a Identity,
    pub settings: &'a SessionSettings,
    pub status: TransactionStatus,
}

/// What ended the wait of an idle session.
pub enum Wakeup {
    /// The client sent its next message.
    Client(Frame),
    /// The upstream sent a message unasked, and the session must follow it.
    Upstream(Effect),
}

/// What a statement does if the upstream is away.
#[derive(Clone, Copy)]
pub enum IfAway {
    Wait,
    Fail,
}

impl Passthrough {
    /// `settings` are as they were at login.
    pub fn new(
        upstream: Upstream,
        kind: ConnectionKind,
        settings: &SessionSettings,
    ) -> Passthrough {
        // The client has already been told these two values, and the upstream's defaults may
        // differ. Of two values for a name, the last counts.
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
        Passthrough {
            upstream,
            startup,
            link: None,
            deferred: Vec::new(),
            lost: None,
            lost_transaction: None,
        }
    }

    /// Queues a client's message for the upstream. `sql` is its text, if it is a Query or a Parse.
    pub async fn forward(
        &mut self,
        frame: &Frame,
        sql: Option<&[u8]>,
        shared: Vec<Option<String>>,
        local: LocalSession<'_>,
        connection: &mut Connection,
    ) -> PgResult<()> {
        // A standby's promotion waits for its slot synchronization, and must not wait for the
        // primary that it replaces.
        let syncs_slots = sql.is_some_and(route::is_slot_sync);
        let if_away = if syncs_slots {
            IfAway::Fail
        } else {
            IfAway::Wait
        };
        let link = self.open(if_away, local, connection).await?;
        if syncs_slots && link.client.is_standby() {
            let message = "cannot synchronize replication slots from a standby server";
            return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        link.may_copy |= frame.tag == b'P' && sql.is_some_and(route::is_copy);
        link.forward(frame, shared);
        Ok(())
    }

    /// Queues for the upstream a shared statement that is about to run on the relay, or keeps it for
    /// replay if there is no connection yet. The caller then awaits the answers that are due, and
    /// checks [`Link::take_error`].
    pub async fn share(
        &mut self,
        sql: &Arc<str>,
        local: LocalSession<'_>,
        connection: &mut Connection,
    ) -> PgResult<()> {
        let deferred_bytes: usize = self.deferred.iter().map(|sql| sql.len()).sum();
        if self.link.is_some() || deferred_bytes >= MAX_DEFERRED_BYTES {
            let link = self.open(IfAway::Wait, local, connection).await?;
            link.run_quietly(sql);
            return Ok(());
        }
        if self.deferred.is_empty() {
            self.deferred = settings_sql(local.settings);
        }
        self.deferred.push(sql.clone());
        Ok(())
    }

    /// Forgets the last statement that was kept for replay, because it failed on the relay.
    pub fn unshare(&mut self) {
        self.deferred.pop();
    }

    /// Forgets what was kept for replay. Between transactions, a new connection needs only the
    /// session's settings.
    pub fn end_transaction(&mut self) {
        self.deferred.clear();
        self.lost_transaction = None;
    }

    /// Closes the upstream connection, while the client's goes on.
    pub fn give_up(&mut self, cause: String) {
        match self.link.take() {
            Some(link) if link.has_own_state => self.lost = Some(cause),
            Some(link) if link.status != TransactionStatus::Idle => {
                self.lost_transaction = Some(cause)
            }
            _ => {}
        }
    }

    /// Waits for the client's next message, and meanwhile passes on what the upstream sends unasked,
    /// such as notifications. `None` if there is no upstream connection to watch.
    ///
    /// If the connection is `expendable`, its loss does not end the client's session.
    pub async fn idle(
        &mut self,
        expendable: bool,
        connection: &mut Connection,
    ) -> PgResult<Option<Wakeup>> {
        while let Some(link) = &mut self.link {
            let cause = match link.next_event(connection, true).await? {
                Event::Client(frame) => return Ok(Some(Wakeup::Client(frame))),
                Event::Upstream(Err(error)) if expendable => error,
                Event::Upstream(Ok(Frame { tag: b'E', body })) if expendable => parse_error(&body),
                Event::Upstream(frame) => match link.pass_on(frame, connection)? {
                    Some(effect) => return Ok(Some(Wakeup::Upstream(effect))),
                    None => continue,
                },
            };
            self.give_up(cause.message.clone());
        }
        Ok(None)
    }

    /// The upstream connection, which is opened if there is none. The client is then told of each
    /// reported setting that has another value upstream.
    pub async fn open(
        &mut self,
        if_away: IfAway,
        local: LocalSession<'_>,
        connection: &mut Connection,
    ) -> PgResult<&mut Link> {
        if self.link.is_none() {
            let client = self.connect(if_away, &local, connection).await?;
            for (name, value) in client.parameters() {
                if !(local.settings.show(name)).is_ok_and(|shown| shown.1 == *value) {
                    reply::parameter_status(connection.out(), name, value);
                }
            }
            *local.backend.upstream_pid.lock() = client.pid();
            self.link = Some(Link::new(client, local.status));
        }
        Ok(self.link.as_mut().expect("it was just opened"))
    }

    /// Logs in upstream, and brings that session to the state of `local`. A failure to connect is
    /// not fatal to the client, for whom the relay's own SQL still works.
    async fn connect(
        &self,
        if_away: IfAway,
        local: &LocalSession<'_>,
        connection: &mut Connection,
    ) -> PgResult<Client> {
        self.require_state_intact()?;
        let (settings_sql, who) = (settings_sql(local.settings), &local.backend.client);
        let replay = if self.deferred.is_empty() {
            &settings_sql
        } else {
            &self.deferred
        };
        let connect = || async {
            let mut client = self
                .upstream
                .connect_as(
                    local.identity,
                    who.database.as_deref().unwrap_or_default(),
                    ConnectionKind::Sql,
                    self.startup.clone(),
                    // A new slot's snapshot is taken on the primary, and exists only there.
                    who.kind == ConnectionKind::Logical,
                )
                .await?;
            for sql in replay {
                client.query(sql).await?;
            }
            if local.status == TransactionStatus::Failed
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
                IfAway::Wait => UpstreamFailure::of(explain(error), &self.upstream),
                IfAway::Fail => UpstreamFailure::Final(explain(error)),
            })
        };
        let wait = Wait::new(local.node, local.backend, local.settings);
        attend(local.backend, connection, wait.connect(attempt)).await
    }

    /// Fails if a connection with state of its own was lost. The error is fatal, as on a direct
    /// connection: a client that went on would run without its settings, or under another role.
    fn require_state_intact(&self) -> PgResult<()> {
        let Some(cause) = self.lost.as_ref().or(self.lost_transaction.as_ref()) else {
            return Ok(());
        };
        let message =
            "the connection to the upstream was lost, and with it this session's state there";
        Err(PgError::fatal(SqlState::CONNECTION_FAILURE, message)
            .with_detail(format!("It ended with: {cause}."))
            .with_hint("Connect again, and repeat any SET."))
    }
}

/// The statement, if one is needed, that gives a new connection what the client has SET so far.
fn settings_sql(settings: &SessionSettings) -> Vec<Arc<str>> {
    let call = |(name, value)| {
        let (name, value) = (quote_literal(name), quote_literal(value));
        format!("pg_catalog.set_config({name}, {value}, false)")
    };
    let calls: Vec<_> = settings.session_parameters().map(call).collect();
    Vec::from_iter((!calls.is_empty()).then(|| format!("SELECT {}", calls.join(", ")).into()))
}
