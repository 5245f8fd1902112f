//! Connections that a relay keeps open between the short questions that polls and row filters ask.
//!
//! A login costs PostgreSQL far more than a poll does. A kept connection is closed soon after the
//! last question, because `DROP DATABASE` waits only five seconds for other sessions to leave.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use walrelay_wire::PgResult;

use super::client::{Client, Row};
use super::upstream::Upstream;
use crate::backend::ConnectionKind;

/// How long a connection is kept after its last question.
const LINGER: Duration = Duration::from_secs(2);
/// For all databases together, since each takes one of the upstream's `max_connections`.
const MAX_KEPT: usize = 16;

/// Idle connections of one kind, each under its database.
pub struct Kept<T = Client>(Arc<Mutex<Pool<T>>>);

impl<T> Default for Kept<T> {
    fn default() -> Kept<T> {
        let (idle, watched) = (Vec::new(), false);
        Kept(Arc::new(Mutex::new(Pool { idle, watched })))
    }
}

struct Pool<T> {
    /// The most recently used is last.
    idle: Vec<Idle<T>>,
    /// Whether a task is waiting to close them.
    watched: bool,
}

struct Idle<T> {
    client: T,
    database: String,
    /// [`Link::streams`](super::Link::streams) when it was opened. A later stream may come from
    /// another host.
    stream: u64,
    expires: Instant,
}

impl Upstream {
    /// Runs a query as the relay, and keeps the connection for the next. The query may be sent
    /// twice, so it must change nothing. Cancel-safe.
    pub async fn ask(&self, database: &str, sql: &str) -> PgResult<Vec<Row>> {
        if let Some(rows) = self.ask_if_kept(database, sql).await {
            return Ok(rows);
        }
        let stream = self.link().streams;
        let mut client = self.connect(database, ConnectionKind::Sql).await?;
        let rows = client.query(sql).await?;
        self.kept().keep(client, database, stream);
        Ok(rows)
    }

    /// [`Upstream::ask`] without a login. `None` if no connection is kept, or the query fails on it.
    pub async fn ask_if_kept(&self, database: &str, sql: &str) -> Option<Vec<Row>> {
        let stream = self.link().streams;
        let mut client = self.kept().take(database, stream)?;
        let rows = client.query(sql).await.ok()?;
        self.kept().keep(client, database, stream);
        Some(rows)
    }
}

impl<T: Send + 'static> Kept<T> {
    /// The one that was used last, unless it is from before `stream` began.
    pub fn take(&self, database: &str, stream: u64) -> Option<T> {
        let idle = &mut self.0.lock().idle;
        idle.retain(|one| one.stream == stream);
        let newest = idle.iter().rposition(|one| one.database == database)?;
        Some(idle.remove(newest).client)
    }

    pub fn keep(&self, client: T, database: &str, stream: u64) {
        let mut pool = self.0.lock();
        if pool.idle.len() < MAX_KEPT {
            pool.idle.push(Idle {
                client,
                database: database.to_owned(),
                stream,
                expires: Instant::now() + LINGER,
            });
        }
        if !std::mem::replace(&mut pool.watched, true) {
            tokio::spawn(Kept(self.0.clone()).close_expired());
        }
    }

    async fn close_expired(self) {
        loop {
            let next = {
                let (mut pool, now) = (self.0.lock(), Instant::now());
                pool.idle.retain(|one| one.expires > now);
                pool.watched = !pool.idle.is_empty();
                pool.idle.first().map(|oldest| oldest.expires)
            };
            match next {
                Some(expires) => sleep_until(expires).await,
                None => return,
            }
        }
    }
}
