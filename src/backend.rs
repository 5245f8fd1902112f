//! The registry of logged-in connections, and the two ways to interrupt one.
//!
//! Interrupts are cooperative: whatever waits or runs long on a connection's behalf watches
//! [`Backend::interrupted`] or calls [`Backend::check_interrupts`].

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::Notify;
use walrelay_wire::{FullXid, Oid, PgError, PgResult, SqlState, Timestamp};

/// The highest process ID on Linux. Ours are higher, so they never collide with the upstream's.
pub const LAST_SYSTEM_PID: i32 = 1 << 22;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A connection's identifier, shown wherever PostgreSQL shows a process ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pid(pub i32);

impl Pid {
    /// Whether it is in the range of walrelay's connections, and so is not one of the upstream's.
    pub fn is_ours(self) -> bool {
        self.0 > LAST_SYSTEM_PID
    }
}

impl fmt::Display for Pid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What the `replication` start-up parameter asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionKind {
    Sql,
    Physical,
    Logical,
}

impl ConnectionKind {
    pub fn is_replication(self) -> bool {
        self != ConnectionKind::Sql
    }
}

/// Where a client connects from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(SocketAddr),
    /// A Unix socket.
    Local,
}

impl Address {
    /// An IPv4 client of an IPv6 socket has its IPv4 address here.
    pub fn ip(self) -> Option<IpAddr> {
        match self {
            Address::Tcp(address) => Some(address.ip().to_canonical()),
            Address::Local => None,
        }
    }

    /// The address without its port, as PostgreSQL's errors have it.
    pub fn host(self) -> String {
        (self.ip()).map_or_else(|| self.to_string(), |ip| ip.to_string())
    }

    pub fn is_on_this_machine(self) -> bool {
        self.ip().is_none_or(|ip| ip.is_loopback())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Address::Tcp(address) => address.fmt(f),
            Address::Local => f.write_str("[local]"),
        }
    }
}

/// Who connected, and to what.
#[derive(Clone, Debug)]
pub struct ClientInfo {
    pub kind: ConnectionKind,
    pub user: String,
    /// `None` on a physical connection.
    pub database: Option<String>,
    /// Known in a primary. A relay looks it up when a slot needs it.
    pub database_oid: Option<Oid>,
    pub address: Address,
}

/// What a connection is doing, for `pg_stat_activity`.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    /// The running statement or else the last, and when it began.
    pub query: Option<(Arc<str>, Timestamp)>,
    pub running: bool,
    pub transaction_start: Option<Timestamp>,
    pub transaction_failed: bool,
    pub xid: Option<FullXid>,
}

pub struct Backend {
    pub pid: Pid,
    pub client: ClientInfo,
    pub started: Timestamp,
    pub cancel_key: Vec<u8>,
    pub application_name: Mutex<String>,
    pub activity: Mutex<Activity>,
    /// On a relay, the upstream's process for this client, which `pg_backend_pid()` shows it.
    pub upstream_pid: Mutex<Option<Pid>>,
    cancel: AtomicBool,
    terminate: AtomicBool,
    interrupt: Notify,
    wait_began: Notify,
    wait_notice: Mutex<Option<PgError>>,
}

impl Backend {
    /// Interrupts the running command, if there is one.
    pub fn cancel(&self) {
        self.cancel.store(true, Ordering::Release);
        self.interrupt.notify_waiters();
    }

    /// Asks the connection to end.
    pub fn terminate(&self) {
        self.terminate.store(true, Ordering::Release);
        self.interrupt.notify_waiters();
    }

    /// Forgets a cancel request that came while the connection was idle.
    #[inline]
    pub fn begin_command(&self) {
        self.cancel.store(false, Ordering::Relaxed);
    }

    /// Fails with a fatal 57P01 if the connection was terminated, and with 57014 once for each
    /// cancel request.
    #[inline]
    pub fn check_interrupts(&self) -> PgResult<()> {
        if self.terminate.load(Ordering::Acquire) {
            return Err(terminated());
        }
        if self.cancel.load(Ordering::Relaxed) && self.cancel.swap(false, Ordering::Acquire) {
            let message = "canceling statement due to user request";
            return Err(PgError::new(SqlState::QUERY_CANCELED, message));
        }
        Ok(())
    }

    /// Waits until [`Backend::check_interrupts`] fails.
    pub async fn interrupted(&self) -> PgError {
        loop {
            let notified = self.interrupt.notified();
            if let Err(error) = self.check_interrupts() {
                return error;
            }
            notified.await;
        }
    }

    /// Like [`Backend::interrupted`], but leaves cancel requests alone.
    pub async fn terminated(&self) -> PgError {
        loop {
            let notified = self.interrupt.notified();
            if self.terminate.load(Ordering::Acquire) {
                return terminated();
            }
            notified.await;
        }
    }

    /// Runs `work` unless an interrupt comes first.
    pub async fn interruptible<T>(&self, work: impl Future<Output = PgResult<T>>) -> PgResult<T> {
        tokio::select! {
            biased;
            result = work => result,
            error = self.interrupted() => Err(error),
        }
    }

    /// Lets code without access to the socket tell the connection's task that the command has begun
    /// a long wait. The task sends `notice` to the client.
    pub fn announce_wait(&self, notice: Option<PgError>) {
        *self.wait_notice.lock() = notice;
        self.wait_began.notify_one();
    }

    /// Waits for [`Backend::announce_wait`], and returns its notice.
    pub async fn wait_announced(&self) -> Option<PgError> {
        self.wait_began.notified().await;
        self.wait_notice.lock().take()
    }

    /// Polls `done`, and returns whether it became true in time. For rare waits that have no event
    /// to wake them.
    pub async fn poll_until(
        &self,
        patience: Duration,
        mut done: impl FnMut() -> bool,
    ) -> PgResult<bool> {
        let start = Instant::now();
        while !done() {
            if start.elapsed() >= patience {
                return Ok(false);
            }
            self.check_interrupts()?;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(true)
    }
}

fn terminated() -> PgError {
    let message = "terminating connection due to administrator command";
    PgError::fatal(SqlState::ADMIN_SHUTDOWN, message)
}

#[derive(Clone, Default)]
pub struct Backends(Arc<Mutex<Registry>>);

#[derive(Default)]
struct Registry {
    live: BTreeMap<Pid, Arc<Backend>>,
    replication_connections: usize,
    last_pid: i32,
}

/// How many connections of each kind may be open.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_connections: usize,
    pub max_wal_senders: usize,
}

impl Backends {
    /// Admits a connection, with a cancel key of `key_len` bytes.
    pub fn register(
        &self,
        client: ClientInfo,
        key_len: usize,
        limits: Limits,
    ) -> PgResult<Registered> {
        let mut cancel_key = vec![0; key_len];
        getrandom::fill(&mut cancel_key).map_err(|error| {
            let message = format!("could not generate random cancel key: {error}");
            PgError::fatal(SqlState::INTERNAL_ERROR, message)
        })?;
        let mut registry = self.0.lock();
        registry.admit(client.kind, limits)?;
        let backend = Arc::new(Backend {
            pid: registry.unused_pid(),
            client,
            started: SystemTime::now().into(),
            cancel_key,
            application_name: Mutex::default(),
            activity: Mutex::default(),
            upstream_pid: Mutex::default(),
            cancel: AtomicBool::new(false),
            terminate: AtomicBool::new(false),
            interrupt: Notify::new(),
            wait_began: Notify::new(),
            wait_notice: Mutex::default(),
        });
        registry.live.insert(backend.pid, backend.clone());
        let backends = self.clone();
        Ok(Registered { backends, backend })
    }

    pub fn get(&self, pid: Pid) -> Option<Arc<Backend>> {
        self.0.lock().live.get(&pid).cloned()
    }

    /// All connections, by pid.
    pub fn list(&self) -> Vec<Arc<Backend>> {
        self.0.lock().live.values().cloned().collect()
    }

    /// Acts on a cancel request. One with the wrong key does nothing.
    pub fn cancel_with_key(&self, pid: Pid, key: &[u8]) {
        if let Some(backend) = self.get(pid)
            && bool::from(backend.cancel_key.ct_eq(key))
        {
            backend.cancel();
        }
    }
}

impl Registry {
    fn admit(&mut self, kind: ConnectionKind, limits: Limits) -> PgResult<()> {
        let refuse = |message| Err(PgError::fatal(SqlState::TOO_MANY_CONNECTIONS, message));
        if !kind.is_replication() {
            if self.live.len() - self.replication_connections >= limits.max_connections {
                return refuse("sorry, too many clients already".to_owned());
            }
        } else if self.replication_connections >= limits.max_wal_senders {
            return refuse(format!(
                "number of requested standby connections exceeds \"max_wal_senders\" (currently {})",
                limits.max_wal_senders
            ));
        } else {
            self.replication_connections += 1;
        }
        Ok(())
    }

    fn unused_pid(&mut self) -> Pid {
        loop {
            self.last_pid = self.last_pid.wrapping_add(1).max(LAST_SYSTEM_PID + 1);
            if !self.live.contains_key(&Pid(self.last_pid)) {
                return Pid(self.last_pid);
            }
        }
    }
}

/// Keeps a connection in the registry until it is dropped.
pub struct Registered {
    backends: Backends,
    backend: Arc<Backend>,
}

impl Deref for Registered {
    type Target = Arc<Backend>;

    fn deref(&self) -> &Arc<Backend> {
        &self.backend
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let mut registry = self.backends.0.lock();
        registry.live.remove(&self.pid);
        registry.replication_connections -= usize::from(self.client.kind.is_replication());
    }
}
