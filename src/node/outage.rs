//! How a client's command waits while the upstream is away.
//!
//! PostgreSQL refuses logins while it restarts, and clients try again. A relay lets them in, and
//! many take the failure of a statement as final. So the statement waits instead, for at most
//! `upstream_wait_timeout`. Only steps that leave nothing behind are tried again: a statement that
//! has been sent to the upstream never is.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use walrelay_wire::{Cause, PgError, PgResult, Severity, SqlState, reply};

use super::{Node, Phase};
use crate::backend::{Backend, ConnectionKind};
use crate::net::Connection;
use crate::pgclient::Upstream;
use crate::settings::SessionSettings;

/// The pause between attempts doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Why the upstream could not be used.
pub enum UpstreamFailure {
    /// It is down, starting, stopping or not yet promoted, so a later attempt may succeed.
    Away(PgError),
    /// Another attempt would fail in the same way.
    Final(PgError),
}

impl UpstreamFailure {
    pub fn of(error: PgError, upstream: &Upstream) -> UpstreamFailure {
        /// What a server sends while it starts or stops. The first two come from an upstream that
        /// is itself a relay, whose own upstream is away.
        const AWAY: [SqlState; 4] = [
            SqlState::UNABLE_TO_CONNECT,
            SqlState::CONNECTION_FAILURE,
            SqlState::CANNOT_CONNECT_NOW,
            SqlState::ADMIN_SHUTDOWN,
        ];
        const LOCKED_OUT: [SqlState; 3] = [
            SqlState::INVALID_PASSWORD,
            SqlState::INVALID_AUTHORIZATION_SPECIFICATION,
            SqlState::INSUFFICIENT_PRIVILEGE,
        ];
        // If every host refuses the relay's own login, the relay chooses no host, and so reports
        // the upstream as unreachable. Waiting would not help.
        let link = upstream.link();
        let never_admitted = link.host.is_none()
            && (link.error).is_some_and(|refusal| LOCKED_OUT.contains(&refusal.code));
        let gone = matches!(error.cause, Some(Cause::Unreachable | Cause::ServerGone));
        match (gone || AWAY.contains(&error.code)) && !never_admitted {
            true => UpstreamFailure::Away(error),
            false => UpstreamFailure::Final(error),
        }
    }
}

/// One command's wait. Run it under [`attend`], which sends the client a notice of the wait.
pub struct Wait<'a> {
    node: &'a Node,
    backend: &'a Backend,
    settings: &'a SessionSettings,
    started: Instant,
    /// When the upstream was first found to be away.
    away_since: Option<Instant>,
    pause: Duration,
}

impl<'a> Wait<'a> {
    pub fn new(node: &'a Node, backend: &'a Backend, settings: &'a SessionSettings) -> Wait<'a> {
        Wait {
            node,
            backend,
            settings,
            started: Instant::now(),
            away_since: None,
            pause: FIRST_PAUSE,
        }
    }

    /// Repeats `attempt`, which opens a connection, for as long as the upstream is away.
    pub async fn connect<T, F>(mut self, attempt: impl Fn() -> F) -> PgResult<T>
    where
        F: Future<Output = Result<T, UpstreamFailure>>,
    {
        match self.bounded(attempt()).await? {
            Ok(connection) => Ok(connection),
            Err(UpstreamFailure::Final(error)) => Err(error),
            Err(UpstreamFailure::Away(cause)) => self.outlast(cause, attempt).await,
        }
    }

    /// Runs `work`, which opens its own connections to `database` and undoes itself when it fails.
    /// If an outage breaks it, it starts over afterwards. The work itself has no time limit.
    pub async fn complete<T, F>(mut self, database: &str, work: impl Fn() -> F) -> PgResult<T>
    where
        F: Future<Output = PgResult<T>>,
    {
        let Some(upstream) = self.node.upstream() else {
            return work().await;
        };
        let probe = || async {
            let connected = upstream.connect(database, ConnectionKind::Sql).await;
            connected.map_err(|error| UpstreamFailure::of(error, upstream))
        };
        let mut repeated = false;
        loop {
            let error = match work()
                .await
                .map_err(|error| UpstreamFailure::of(error, upstream))
            {
                Ok(done) => return Ok(done),
                Err(UpstreamFailure::Final(error)) => return Err(error),
                Err(UpstreamFailure::Away(error)) => error,
            };
            // A single connection can break while the upstream is up, so try a new login to tell.
            match self.bounded(probe()).await? {
                Err(UpstreamFailure::Away(cause)) => {
                    let back = self.outlast(cause, probe).await;
                    back.map_err(|last| match self.backend.check_interrupts() {
                        Err(interrupt) => interrupt,
                        // The first error says what the upstream was needed for.
                        Ok(()) => (last.with_severity(Severity::Error))
                            .with_detail(format!("The first attempt ended with: {error}")),
                    })?;
                }
                // The upstream may have come back just now, so repeat the work once, unless an
                // administrator terminated its connection there.
                Ok(_) if !repeated && error.code != SqlState::ADMIN_SHUTDOWN => repeated = true,
                _ => return Err(error),
            }
        }
    }

    /// Runs `step` unless an interrupt or `statement_timeout` comes first.
    async fn bounded<T>(&self, step: impl Future<Output = T>) -> PgResult<T> {
        let limit = self.settings.statement_timeout();
        tokio::select! {
            biased;
            interrupt = self.backend.interrupted() => Err(interrupt),
            outcome = step => Ok(outcome),
            () = sleep_until(self.started + limit.unwrap_or_default()), if limit.is_some() => {
                let message = "canceling statement due to statement timeout";
                Err(PgError::new(SqlState::QUERY_CANCELED, message))
            }
        }
    }

    /// Repeats `attempt` until the upstream is back, or `upstream_wait_timeout` has passed.
    async fn outlast<T, F>(&mut self, mut cause: PgError, attempt: impl Fn() -> F) -> PgResult<T>
    where
        F: Future<Output = Result<T, UpstreamFailure>>,
    {
        let patience = self.node.settings.get().upstream_wait_timeout;
        if patience.is_zero() {
            return Err(cause);
        }
        let deadline = *self.away_since.get_or_insert_with(Instant::now) + patience;
        let stats = &self.node.stats.upstream;
        let _counted = stats.waiting_clients.hold();
        self.announce(&cause, patience);
        loop {
            let pause = self.pause;
            self.pause = (pause * 2).min(LONGEST_PAUSE);
            let again = self.bounded(async {
                sleep(pause).await;
                attempt().await
            });
            cause = tokio::select! {
                biased;
                () = self.node.reached(Phase::Closing) => {
                    self.backend.terminate();
                    return Err(self.backend.terminated().await);
                }
                outcome = again => match outcome? {
                    Ok(connection) => return Ok(connection),
                    Err(UpstreamFailure::Final(error)) => return Err(error),
                    Err(UpstreamFailure::Away(cause)) => cause,
                },
                () = sleep_until(deadline) => {
                    stats.wait_timeouts.increment();
                    let hint = "The upstream stayed away for longer than \"upstream_wait_timeout\".";
                    return Err(cause.with_hint(hint));
                }
            };
        }
    }

    fn announce(&self, cause: &PgError, patience: Duration) {
        let message = "the upstream is away, so this statement waits for it";
        let notice = PgError::new(SqlState::SUCCESSFUL_COMPLETION, message)
            .with_severity(Severity::Notice)
            .with_detail(format!("The last attempt ended with: {}.", cause.message))
            .with_hint(format!(
                "It waits for at most {patience:?} (\"upstream_wait_timeout\"), and can be canceled."
            ));
        let wanted = self.settings.wants(Severity::Notice);
        self.backend.announce_wait(wanted.then_some(notice));
    }
}

/// Runs `work`. Once a [`Wait`] in it begins, tells the client so, and gives up if the client leaves.
#[inline]
pub async fn attend<T>(
    backend: &Backend,
    client: &mut Connection,
    work: impl Future<Output = PgResult<T>>,
) -> PgResult<T> {
    let left = async {
        let mut notice = backend.wait_announced().await;
        loop {
            if let Some(notice) = notice {
                reply::report(client.out(), &notice);
            }
            client.flush().await?;
            notice = tokio::select! {
                next = backend.wait_announced() => next,
                error = client.closed() => return Err(error),
            };
        }
    };
    tokio::select! {
        biased;
        result = work => result,
        error = left => error,
    }
}
