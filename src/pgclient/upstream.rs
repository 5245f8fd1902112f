//! A relay's upstream: how to reach it, what it reported, and how the link to it stands.
//!
//! The receiver keeps this up to date. Everything else reads it, and opens connections through it.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;
use tokio::sync::watch;
use walrelay_proto::{Lsn, PgError, PgResult, SqlState, TimelineId, Timestamp};

use super::{Client, ConnectOptions, Conninfo, Host, Login, Target};
use crate::auth::{Identity, Mode};
use crate::backend::ConnectionKind;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkState {
    /// Not connected, and trying.
    #[default]
    Connecting,
    Streaming,
    /// Not connected until there is room for more WAL.
    DiskFull,
    /// The upstream answers but cannot be followed until an operator acts. Still trying.
    Refused,
}

impl LinkState {
    pub const ALL: [LinkState; 4] = [
        LinkState::Connecting,
        LinkState::Streaming,
        LinkState::DiskFull,
        LinkState::Refused,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            LinkState::Connecting => "connecting",
            LinkState::Streaming => "streaming",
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
    pub host: Option<Host>,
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
    /// How far `synchronized_standby_slots` lets logical output go, if it is set.
    pub released: Option<Lsn>,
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
    link: watch::Sender<Link>,
    parameters: RwLock<BTreeMap<String, String>>,
}

impl Upstream {
    pub fn new(conninfo: Conninfo) -> Upstream {
        Upstream(Arc::new(Shared {
            conninfo,
            link: watch::Sender::default(),
            parameters: RwLock::default(),
        }))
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

    /// The account that a relay without a users file accepts. Can wait on the disk.
    pub fn access_mode(&self) -> Mode {
        let conninfo = self.conninfo();
        let mut hosts = conninfo.hosts.iter();
        let password = hosts.find_map(|host| conninfo.password_for(host, "replication"));
        Mode::Relay {
            role: conninfo.user.clone(),
            password: password.map(|password| password.0),
        }
    }

    pub fn link(&self) -> Link {
        self.0.link.borrow().clone()
    }

    /// Changes with every batch of WAL.
    pub fn subscribe(&self) -> watch::Receiver<Link> {
        self.0.link.subscribe()
    }

    pub fn update(&self, change: impl FnOnce(&mut Link)) {
        self.0.link.send_modify(change);
    }

    /// What the upstream last reported on the relay's physical connection, such as
    /// `server_version`, `TimeZone`, `wal_level` and `data_directory_mode`. Outlasts restarts.
    pub fn parameter(&self, name: &str) -> Option<String> {
        self.0.parameters.read().get(name).cloned()
    }

    pub fn parameters(&self) -> Vec<(String, String)> {
        self.0.parameters.read().clone().into_iter().collect()
    }

    /// Whether they differ from those before.
    pub fn set_parameters(&self, parameters: BTreeMap<String, String>) -> bool {
        let mut known = self.0.parameters.write();
        std::mem::replace(&mut *known, parameters) != *known
    }

    /// Connects as the relay, with an empty `search_path`, to the host that it follows.
    /// `database` is ignored for a physical connection.
    pub async fn connect(&self, database: &str, kind: ConnectionKind) -> PgResult<Client> {
        self.open(&own_options(database, kind)).await
    }

    /// Connects as the relay with the database's own `search_path`, in order to read it.
    pub async fn connect_unchanged(&self, database: &str) -> PgResult<Client> {
        let mut options = own_options(database, ConnectionKind::Sql);
        options.parameters.clear();
        self.open(&options).await
    }

    /// Like [`Upstream::connect`], but to whichever host is the primary.
    pub async fn connect_primary(&self, database: &str, kind: ConnectionKind) -> PgResult<Client> {
        let mut hosts = self.conninfo().hosts.clone();
        let followed = self.link().host;
        hosts.sort_by_key(|host| Some(host) != followed.as_ref());
        let options = own_options(database, kind);
        Client::connect_among(self.conninfo(), &hosts, Target::Primary, &options).await
    }

    /// Connects as a client's own role. The relay's credentials serve only the relay's role; any
    /// other must pass the upstream's own check with what it proved here.
    pub async fn connect_as(
        &self,
        identity: &Identity,
        database: &str,
        kind: ConnectionKind,
        parameters: Vec<(String, String)>,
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
        self.open(&options).await.map_err(|error| {
            if passed_on && error.code == SqlState::INVALID_PASSWORD {
                return error.with_hint(
                    "The users file must hold the upstream's own verifier for this role: \
                     run \"walrelay user add --replace --upstream\".",
                );
            }
            error
        })
    }

    async fn open(&self, options: &ConnectOptions) -> PgResult<Client> {
        let (conninfo, link) = (self.conninfo(), self.link());
        match link.host.filter(|_| link.state.is_connected()) {
            Some(host) => Client::connect_among(conninfo, &[host], Target::Any, options).await,
            None => Client::connect_among(conninfo, &conninfo.hosts, self.target(), options).await,
        }
    }
}

/// A database's owner can put functions on its `search_path` that shadow the built-in ones.
fn own_options(database: &str, kind: ConnectionKind) -> ConnectOptions {
    ConnectOptions {
        database: Some(database.to_owned()),
        parameters: vec![("search_path".into(), String::new())],
        ..ConnectOptions::new(kind)
    }
}
