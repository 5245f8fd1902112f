//! A relay's upstream: how to reach it, what it reported, and how the link to it stands.
//!
//! The receiver keeps this up to date. Everything else reads it, and opens connections through it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::sync::{OnceCell, watch};
use tokio_util::sync::CancellationToken;
use walrelay_wire::{Cause, Lsn, PgError, PgResult, SqlState, TimelineId, Timestamp};

use super::client::{Client, field};
use super::connect::{ConnectOptions, Login};
use super::conninfo::{Conninfo, Host, Target};
use super::kept::Kept;
use super::slots::KnownSlots;
use super::wire::deposed;
use crate::auth::{Identity, Mode};
use crate::backend::ConnectionKind;

/// How long a relay that has just started keeps clients waiting for its first attempt to connect.
const FIRST_ATTEMPT_PATIENCE: Duration = Duration::from_secs(3);

/// What the relay's own sessions set at login, over any setting of the role or the database. A
/// `SET` would come too late, since it runs under those.
const OWN_SETTINGS: [(&str, &str); 7] = [
    // A database's owner can put functions on its path that shadow the built-in ones.
    ("search_path", ""),
    // Names arrive as they are stored.
    ("client_encoding", "SQL_ASCII"),
    // A serializable reader can be made to wait or to fail.
    ("default_transaction_isolation", "read committed"),
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkState {
    /// Not connected, and trying.
    #[default]
    Connecting,
    Streaming,
    /// Fetching from an archive what the upstream has removed.
    Restoring,
    /// Not connected until there is room for more WAL.
    DiskFull,
    /// The upstream answers but cannot be followed until an operator acts. Still trying.
    Refused,
}

impl LinkState {
    pub const ALL: [LinkState; 5] = [
        LinkState::Connecting,
        LinkState::Streaming,
        LinkState::Restoring,
        LinkState::DiskFull,
        LinkState::Refused,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            LinkState::Connecting => "connecting",
            LinkState::Streaming => "streaming",
            LinkState::Restoring => "restoring",
            LinkState::DiskFull => "disk_full",
            LinkState::Refused => "refused",
        }
    }

    pub fn is_connected(self) -> bool {
        self == LinkState::Streaming
    }
}

/// The link at one moment. While it is down, the fields keep their last values.
#[derive(Clone, Debug, Default)]
pub struct Link {
    pub state: LinkState,
    /// Why it is not streaming.
    pub error: Option<PgError>,
    /// The upstream has removed WAL that the relay lacks, and has streamed nothing since.
    pub has_gap: bool,
    /// The host whose WAL was last found to continue the relay's, and its timeline then.
    pub host: Option<Host>,
    pub host_timeline: TimelineId,
    pub slot_name: String,
    /// How many streams have begun. While it stays the same, WAL comes from one unbroken stream.
    pub streams: u64,
    /// Where the stream began.
    pub start: Lsn,
    pub start_timeline: TimelineId,
    pub received: Lsn,
    /// The end of the upstream's WAL as it last said, and when it did.
    pub upstream_end: Lsn,
    pub upstream_end_time: Option<Timestamp>,
    /// The last message, by the upstream's clock and by ours.
    pub last_sent: Option<Timestamp>,
    pub last_received: Option<Timestamp>,
    /// The flush position that the upstream was last told.
    pub acknowledged: Lsn,
}

impl Link {
    /// Bytes that the upstream is known to have and the relay has not received.
    pub fn lag_bytes(&self) -> u64 {
        self.upstream_end.since(self.received)
    }
}

#[derive(Clone)]
pub struct Upstream(Arc<Shared>);

struct Shared {
    conninfo: Conninfo,
    has_receiver: bool,
    link: watch::Sender<Link>,
    state: watch::Sender<LinkState>,
    /// Set once nobody need wait for the first attempt to connect.
    first_attempt: OnceCell<()>,
    parameters: RwLock<BTreeMap<String, String>>,
    kept: Kept,
    slots: KnownSlots,
    /// Cancelled and replaced when the relay goes to another host, on a newer timeline.
    tenure: Mutex<CancellationToken>,
}

impl Upstream {
    pub fn new(conninfo: Conninfo) -> Upstream {
        Upstream::with(conninfo, true)
    }

    /// For a command that only looks at the hosts, so that none will ever be followed.
    pub fn without_receiver(conninfo: Conninfo) -> Upstream {
        Upstream::with(conninfo, false)
    }

    fn with(conninfo: Conninfo, has_receiver: bool) -> Upstream {
        Upstream(Arc::new(Shared {
            conninfo,
            has_receiver,
            link: watch::Sender::default(),
            state: watch::Sender::default(),
            first_attempt: OnceCell::new(),
            parameters: RwLock::default(),
            kept: Kept::default(),
            slots: KnownSlots::default(),
            tenure: Mutex::default(),
        }))
    }

    pub(super) fn kept(&self) -> &Kept {
        &self.0.kept
    }

    pub(super) fn known_slots(&self) -> &KnownSlots {
        &self.0.slots
    }

    pub fn conninfo(&self) -> &Conninfo {
        &self.0.conninfo
    }

    /// Among several hosts one may be the relay's own standby, so the default is the primary.
    pub fn target(&self) -> Target {
        let several = self.conninfo().hosts.len() > 1;
        let default = if several {
            Target::Primary
        } else {
            Target::Any
        };
        self.conninfo().target.unwrap_or(default)
    }

    /// The account that a relay without a users file accepts.
    pub fn access_mode(&self) -> Mode {
        let conninfo = self.conninfo().clone();
        Mode::Relay {
            role: conninfo.user.clone(),
            password: Box::new(move || conninfo.own_password().map(|password| password.0)),
        }
    }

    pub fn link(&self) -> Link {
        self.0.link.borrow().clone()
    }

    /// A watch that changes with every batch of WAL.
    pub fn subscribe(&self) -> watch::Receiver<Link> {
        self.0.link.subscribe()
    }

    /// A watch that changes only with the link's state.
    pub fn states(&self) -> watch::Receiver<LinkState> {
        self.0.state.subscribe()
    }

    /// Waits briefly for the outcome of the first attempt to connect. Until then the link is down,
    /// though the upstream may be there, and a client would be answered as in an outage.
    pub async fn await_first_attempt(&self) {
        let wait = || async {
            let mut link = self.subscribe();
            let ended = |link: &Link| link.state != LinkState::Connecting || link.error.is_some();
            let _ = tokio::time::timeout(FIRST_ATTEMPT_PATIENCE, link.wait_for(ended)).await;
        };
        self.0.first_attempt.get_or_init(wait).await;
    }

    pub fn update(&self, change: impl FnOnce(&mut Link)) {
        self.0.link.send_modify(|link| {
            let before = link.state;
            change(link);
            if link.state != before {
                self.0.state.send_replace(link.state);
            }
        });
    }

    /// Records that `host`, on `timeline`, continues the relay's WAL. After a failover this ends the
    /// connections to the old host, which may never answer again, or may still take writes.
    pub fn follow(&self, host: Host, timeline: TimelineId) {
        self.update(|link| {
            if link.host.as_ref().is_some_and(|old| *old != host) && timeline > link.host_timeline {
                std::mem::take(&mut *self.0.tenure.lock()).cancel();
            }
            (link.host, link.host_timeline) = (Some(host), timeline);
        });
    }

    /// What the upstream last reported on the relay's physical connection, such as
    /// `server_version`, `TimeZone`, `wal_level` and `data_directory_mode`. Outlasts restarts.
    pub fn parameter(&self, name: &str) -> Option<String> {
        self.0.parameters.read().get(name).cloned()
    }

    pub fn parameters(&self) -> Vec<(String, String)> {
        self.0.parameters.read().clone().into_iter().collect()
    }

    /// Records the upstream's parameters, and returns whether they have changed.
    pub fn set_parameters(&self, parameters: BTreeMap<String, String>) -> bool {
        let mut known = self.0.parameters.write();
        std::mem::replace(&mut *known, parameters) != *known
    }

    /// Connects as the relay, with [`OWN_SETTINGS`], to the host that it follows.
    /// `database` is ignored for a physical connection.
    pub async fn connect(&self, database: &str, kind: ConnectionKind) -> PgResult<Client> {
        self.open(&self.own_options(database, kind)).await
    }

    /// Connects as the relay with the database's own `search_path`, in order to read it.
    pub async fn connect_unchanged(
        &self,
        database: &str,
        kind: ConnectionKind,
    ) -> PgResult<Client> {
        let mut options = self.own_options(database, kind);
        options.parameters.retain(|(name, _)| name != "search_path");
        self.open(&options).await
    }

    /// Like [`Upstream::connect`], but to the primary if the followed host is a standby.
    pub async fn connect_primary(&self, database: &str, kind: ConnectionKind) -> PgResult<Client> {
        self.open_primary(&self.own_options(database, kind)).await
    }

    /// Connects as a client's own role. The relay's credentials are used only for the relay's role.
    /// Any other role logs in upstream with the SCRAM keys from its login here.
    ///
    /// With `prefer_primary`, a followed standby is used only if its primary cannot be reached.
    pub async fn connect_as(
        &self,
        identity: &Identity,
        database: &str,
        kind: ConnectionKind,
        parameters: Vec<(String, String)>,
        prefer_primary: bool,
    ) -> PgResult<Client> {
        let role = identity.role.clone();
        let (login, passed_on) = match identity.proof.clone() {
            _ if role == self.conninfo().user => (Login::Conninfo, false),
            Some(keys) => (Login::Proven { role, keys }, true),
            None => {
                let message = format!(
                    "role \"{role}\" gave no password, so the relay cannot log it in upstream"
                );
                let hint = "Connect as the role of the relay's own upstream connection, or set \
                            users_file and add this one with \"walrelay user add --upstream\".";
                let code = SqlState::INVALID_AUTHORIZATION_SPECIFICATION;
                return Err(PgError::new(code, message).with_hint(hint));
            }
        };
        let options = ConnectOptions {
            kind,
            database: Some(database.to_owned()),
            login,
            parameters,
        };
        let mut opened = self.open(&options).await;
        if prefer_primary
            && opened.as_ref().is_ok_and(Client::is_standby)
            && let Ok(primary) = self.open_primary(&options).await
        {
            opened = Ok(primary);
        }
        opened.map_err(|error| {
            if passed_on && error.code == SqlState::INVALID_PASSWORD {
                return error.with_hint(
                    "The users file must hold the upstream's own verifier for this role: \
                     run \"walrelay user add --replace --upstream\".",
                );
            }
            error
        })
    }

    fn own_options(&self, database: &str, kind: ConnectionKind) -> ConnectOptions {
        let mut settings = OWN_SETTINGS.to_vec();
        // Older servers refuse a login that names it.
        let version = self.parameter("server_version_num");
        if version.and_then(|number| number.parse().ok()) >= Some(170_000) {
            settings.push(("transaction_timeout", "0"));
        }
        let owned = |(name, value): (&str, &str)| (name.to_owned(), value.to_owned());
        ConnectOptions {
            database: Some(database.to_owned()),
            parameters: settings.into_iter().map(owned).collect(),
            ..ConnectOptions::new(kind)
        }
    }

    /// The host to use, where there is a choice. Only the receiver can tell a deposed primary from
    /// the real one, so this waits for its first attempt.
    async fn followed(&self) -> PgResult<Option<Host>> {
        if self.conninfo().hosts.len() == 1 || !self.0.has_receiver {
            return Ok(None);
        }
        let tried = |link: &Link| link.host.is_some() || link.error.is_some();
        // The sender is ours, so the wait cannot fail.
        let _ = self.subscribe().wait_for(tried).await;
        let link = self.link();
        link.host.map(Some).ok_or_else(|| {
            let message = "the relay follows none of its hosts yet, so it cannot tell which to use";
            let error =
                PgError::new(SqlState::UNABLE_TO_CONNECT, message).caused_by(Cause::Unreachable);
            (link.error.iter()).fold(error, |error, cause| {
                error.with_detail(format!("{}.", cause.message))
            })
        })
    }

    /// Ties `opening`, which must choose its host only once it is polled, to the present tenure.
    async fn in_tenure(&self, opening: impl Future<Output = PgResult<Client>>) -> PgResult<Client> {
        let tenure = self.0.tenure.lock().clone();
        let opened = tenure.run_until_cancelled(opening).await;
        let mut client = opened.ok_or_else(deposed)??;
        client.end_with(tenure);
        Ok(client)
    }

    async fn open(&self, options: &ConnectOptions) -> PgResult<Client> {
        self.in_tenure(Box::pin(self.reach_followed(options))).await
    }

    async fn open_primary(&self, options: &ConnectOptions) -> PgResult<Client> {
        self.in_tenure(Box::pin(self.reach_primary(options))).await
    }

    async fn reach_followed(&self, options: &ConnectOptions) -> PgResult<Client> {
        let conninfo = self.conninfo();
        let hosts = self
            .followed()
            .await?
            .map_or_else(|| conninfo.hosts.clone(), |host| vec![host]);
        let target = match self.link().state.is_connected() {
            true => Target::Any,
            false => self.target(),
        };
        Client::connect_among(conninfo, &hosts, target, options).await
    }

    async fn reach_primary(&self, options: &ConnectOptions) -> PgResult<Client> {
        let conninfo = self.conninfo();
        let Some(followed) = self.followed().await? else {
            return Client::connect_among(conninfo, &conninfo.hosts, Target::Primary, options)
                .await;
        };
        let mut hosts = vec![followed];
        let client = Client::connect_among(conninfo, &hosts, Target::Any, options).await?;
        if !client.is_standby() {
            return Ok(client);
        }
        let timeline = self.link().host_timeline;
        for host in conninfo.hosts.iter().filter(|&host| host != client.host()) {
            if self
                .primary_timeline(host)
                .await
                .is_ok_and(|theirs| theirs == timeline)
            {
                hosts.insert(0, host.clone());
                break;
            }
        }
        Client::connect_among(conninfo, &hosts, Target::Primary, options).await
    }

    /// Fails unless `host` is a primary.
    async fn primary_timeline(&self, host: &Host) -> PgResult<TimelineId> {
        let (hosts, options) = (
            std::slice::from_ref(host),
            ConnectOptions::new(ConnectionKind::Physical),
        );
        let mut client =
            Client::connect_among(self.conninfo(), hosts, Target::Primary, &options).await?;
        field(&client.query_one("IDENTIFY_SYSTEM").await?, 1).map(TimelineId)
    }
}
