//! What a statement can see and change: the server, and the state of its connection.

use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::Mutex;
use walrelay_values::{OutputSettings, Zone};
use walrelay_wire::reply::TransactionStatus;
use walrelay_wire::{Lsn, PgError, PgResult, PgVersion, Severity, SqlState, Timestamp};

use super::printer::{Printer, STYLE_SETTINGS};
use super::transaction::Transaction;
use crate::auth::Identity;
use crate::backend::Backend;
use crate::capture::catalog::ADMIN_DATABASE;
use crate::logical::Changes;
use crate::node::Node;
use crate::node::outage::Wait;
use crate::passthrough::LocalSession;
use crate::pgclient::Upstream;
use crate::settings::{SessionSettings, SynchronousCommit, find_zone};
use crate::storage::wal::Primary;
use crate::syncrep;

/// The least that `max_message_size` can be, so shorter values need no look at it.
const ALWAYS_FITS_BYTES: usize = 64 << 10;
/// How many notices may wait for the next row.
const MAX_NOTICES: usize = 1000;

/// A slot's changes. A cursor reads them, and the statement advances the slot past them when it has
/// succeeded.
pub type SharedChanges = Arc<Mutex<Changes>>;

/// What a relay last learned about the client's session upstream.
#[derive(Default)]
pub struct Caller {
    /// The current role, if it is not the one that logged in.
    pub other_role: Option<OtherRole>,
    /// Whether the transaction has written.
    pub has_written: bool,
    /// Whether it holds an advisory lock. Known on replication connections only.
    pub holds_lock: bool,
}

/// A role that `SET ROLE` has chosen. It can take rights on the relay away, and adds none.
pub struct OtherRole {
    pub name: String,
    pub may_use_slots: bool,
    pub may_reset_statistics: bool,
}

pub struct Context {
    pub node: Arc<Node>,
    pub backend: Arc<Backend>,
    pub identity: Identity,
    pub caller: Caller,
    pub settings: SessionSettings,
    pub transaction: Transaction,
    /// Notices that go to the client before the next row or completion.
    pub notices: Vec<PgError>,
    /// The lengths of the values that functions have built for the current row.
    pub built_bytes: usize,
    /// The work done since this task last yielded to others, roughly in bytes handled.
    pub work: usize,
    /// The changes that the running statement consumes if it succeeds.
    pub readings: Vec<SharedChanges>,
    style: Option<Box<OutputSettings>>,
}

impl Context {
    pub fn new(
        node: Arc<Node>,
        backend: Arc<Backend>,
        identity: Identity,
        settings: SessionSettings,
    ) -> Context {
        let database = backend.client.database_oid.unwrap_or_default();
        Context {
            transaction: Transaction::new(node.primary().cloned(), database),
            node,
            backend,
            identity,
            settings,
            caller: Caller::default(),
            notices: Vec::new(),
            built_bytes: 0,
            work: 0,
            readings: Vec::new(),
            style: None,
        }
    }

    pub fn version(&self) -> PgVersion {
        self.node.log.layout().version
    }

    pub fn database(&self) -> &str {
        self.backend.client.database.as_deref().unwrap_or_default()
    }

    /// The server to which this session passes statements. `None` on a primary, in a relay's
    /// console and on a physical replication connection.
    pub fn upstream(&self) -> Option<&Upstream> {
        let database = self.backend.client.database.as_deref();
        self.node
            .upstream()
            .filter(|_| database.is_some_and(|name| name != ADMIN_DATABASE))
    }

    /// Starts a wait for the upstream, for a step that needs it while it may be away.
    pub fn wait(&self) -> Wait<'_> {
        Wait::new(&self.node, &self.backend, &self.settings)
    }

    pub fn local_session(&self) -> LocalSession<'_> {
        LocalSession {
            node: &self.node,
            backend: &self.backend,
            identity: &self.identity,
            settings: &self.settings,
            status: self.transaction.status,
        }
    }

    #[inline]
    pub fn printer(&mut self) -> Printer<'_> {
        Printer {
            settings: &self.settings,
            style: &mut self.style,
        }
    }

    /// The handle that writes WAL. Fails on a relay, and for a user who may not write. `function`
    /// is named in the error.
    #[inline]
    pub fn writer(&self, function: &str) -> PgResult<&Primary> {
        let primary = self.node.primary().ok_or_else(|| {
            let message = format!("{function} cannot run on a relay, whose WAL is its upstream's");
            PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
                .with_hint("Call it in one of the upstream's databases, in a statement of its own.")
        })?;
        self.identity.require_write("write WAL")?;
        Ok(primary)
    }

    /// Fails after `SET ROLE` to a role that PostgreSQL does not let use slots.
    pub fn require_slot_rights(&self) -> PgResult<()> {
        if (self.caller.other_role.as_ref()).is_none_or(|role| role.may_use_slots) {
            return Ok(());
        }
        let denied = |message| PgError::new(SqlState::INSUFFICIENT_PRIVILEGE, message);
        Err(match self.version() {
            PgVersion::V15 => {
                denied("must be superuser or replication role to use replication slots")
            }
            _ => denied("permission denied to use replication slots").with_detail(
                "Only roles with the REPLICATION attribute may use replication slots.",
            ),
        })
    }

    /// Fails if this transaction has written, here or upstream. A new logical slot waits for all
    /// such transactions to end, so the client would wait for itself.
    pub fn require_no_writes(&self) -> PgResult<()> {
        if self.caller.has_written || self.transaction.has_written() {
            let message =
                "cannot create logical replication slot in transaction that has performed writes";
            return Err(PgError::new(SqlState::ACTIVE_SQL_TRANSACTION, message));
        }
        Ok(())
    }

    /// Fails if a value of this length exceeds `max_message_size`. Call it before building a value
    /// that can be much longer than the arguments.
    #[inline]
    pub fn check_length(&self, bytes: usize) -> PgResult<()> {
        if bytes > ALWAYS_FITS_BYTES && bytes as u64 > self.node.settings.get().max_message_size {
            return Err(PgError::new(
                SqlState::PROGRAM_LIMIT_EXCEEDED,
                "requested length too large",
            )
            .with_detail(format!("{bytes} bytes is more than \"max_message_size\".")));
        }
        Ok(())
    }

    pub fn notify(&mut self, notice: PgError) {
        if self.settings.wants(notice.severity) && self.notices.len() < MAX_NOTICES {
            self.notices.push(notice);
        }
    }

    pub fn warn(&mut self, code: SqlState, message: impl Into<String>) {
        self.notify(PgError::new(code, message).with_severity(Severity::Warning));
    }

    /// SET, or SET LOCAL if `local`. A `value` of `None` resets the setting.
    pub fn set(&mut self, name: &str, value: Option<&str>, local: bool) -> PgResult<()> {
        self.style = None;
        match value {
            Some(value) if name.eq_ignore_ascii_case("TimeZone") => {
                let shown = Zone::canonical(value, find_zone);
                (self.settings).set(name, shown.as_deref().unwrap_or(value), local)?
            }
            Some(value) => self.settings.set(name, value, local)?,
            None => self.settings.reset(name, local)?,
        }
        // Building the style rejects an unknown time zone. A relay skips the check, because its
        // upstream may know zones that this host does not.
        if self.node.primary().is_some()
            && STYLE_SETTINGS.iter().any(|s| s.eq_ignore_ascii_case(name))
        {
            self.printer().style()?;
        }
        Ok(())
    }

    /// Opens an implicit transaction unless a transaction is open, and returns the current time.
    #[inline]
    pub fn begin_statement(&mut self) -> Timestamp {
        let now = SystemTime::now().into();
        self.transaction.started.get_or_insert(now);
        self.style = None;
        now
    }

    pub fn in_block(&self) -> bool {
        self.transaction.status != TransactionStatus::Idle
    }

    /// Commits the transaction, and waits as long as `synchronous_commit` asks.
    #[inline]
    pub async fn commit(&mut self) -> PgResult<()> {
        let level = self.settings.synchronous_commit();
        let end: Option<Lsn> = self.transaction.commit(level != SynchronousCommit::Off);
        if let Some(end) = end
            && let Some(interrupt) = self.node.await_commit(end, level, &self.backend).await
        {
            self.notices.push(syncrep::interrupted_wait(&interrupt));
            if interrupt.is_fatal() {
                // A completion would tell the client that the standbys have the commit.
                return Err(self.backend.terminated().await);
            }
        }
        self.settings.commit();
        Ok(())
    }

    pub fn rollback(&mut self) {
        self.transaction.abort();
        self.settings.rollback();
    }

    /// After an error: fails the transaction and, as PostgreSQL does, drops the connection's
    /// temporary slots.
    pub fn fail(&mut self) {
        self.readings.clear();
        self.transaction.fail(&mut self.settings);
        self.node.slots.drop_temporary(self.backend.pid);
    }
}
