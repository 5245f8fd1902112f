//! From a connection's first byte to a logged-in backend.

use std::sync::Arc;

use bytes::BufMut;
use tokio_rustls::TlsAcceptor;
use walrelay_wire::{
    MAX_NAME_BYTES, PgError, PgResult, ProtocolVersion, Severity, SqlState, Startup, reply,
};

use super::roles::Roles;
use crate::audit::audit;
use crate::auth::{Identity, tls};
use crate::backend::{Address, ClientInfo, ConnectionKind, Limits, Pid, Registered};
use crate::capture::catalog::ADMIN_DATABASE;
use crate::net::{self, Connection};
use crate::node::outage::UpstreamFailure;
use crate::node::{Node, Phase, WalSource};
use crate::pgclient::{LinkState, Upstream};
use crate::settings::{ServerFacts, SessionSettings, parse_bool};

/// Connections to the admin console beyond `max_connections`, so that an operator can always get
/// in.
const RESERVED_CONNECTIONS: usize = 8;

pub(super) struct Login {
    pub backend: Registered,
    pub identity: Identity,
    pub settings: SessionSettings,
}

type Parameters = Vec<(String, String)>;

/// `None` for a cancel request, which has been acted on. Every error is fatal.
pub(super) async fn log_in(
    node: &Arc<Node>,
    roles: Option<&Arc<Roles>>,
    client: &mut Connection,
) -> PgResult<Option<Login>> {
    let login = match read_startup(node, client).await? {
        Some((version, parameters)) => admit(node, roles, client, version, parameters).await,
        None => return Ok(None),
    };
    login
        .map(Some)
        .map_err(|error| error.with_severity(Severity::Fatal))
}

/// Settles encryption, which a client may ask about once for each kind.
async fn read_startup(
    node: &Node,
    client: &mut Connection,
) -> PgResult<Option<(ProtocolVersion, Parameters)>> {
    if client.begins_with_tls().await? {
        accept_direct_tls(node, client).await?;
    }
    let (mut asked_ssl, mut asked_gss) = (false, false);
    loop {
        let (asked, acceptor) = match Startup::parse(&client.read_startup().await?)? {
            Startup::Start {
                version,
                parameters,
            } => return Ok(Some((version, parameters))),
            Startup::Cancel { pid, key } => {
                node.backends.cancel_with_key(Pid(pid), &key);
                return Ok(None);
            }
            Startup::SslRequest if client.is_tls() || client.peer() == Address::Local => {
                (&mut asked_ssl, None)
            }
            Startup::SslRequest => (&mut asked_ssl, node.access.tls()),
            Startup::GssEncRequest => (&mut asked_gss, None),
        };
        let violation = |message| Err(PgError::fatal(SqlState::PROTOCOL_VIOLATION, message));
        if std::mem::replace(asked, true) {
            return violation("encryption was requested twice");
        }
        if acceptor.is_some() && client.has_input() {
            return violation("received unencrypted data after SSL request");
        }
        client
            .out()
            .put_u8(if acceptor.is_some() { b'S' } else { b'N' });
        client.flush().await?;
        if let Some(acceptor) = acceptor {
            start_tls(node, client, &acceptor).await?;
        }
    }
}

/// `sslnegotiation=direct`. The client must name PostgreSQL's protocol, so that nobody can divert a
/// connection here that was meant for another service with the same certificate.
async fn accept_direct_tls(node: &Node, client: &mut Connection) -> PgResult<()> {
    let Some(acceptor) = node.access.tls() else {
        return Err(failed_tls(node, client, "ssl_cert_file is not set"));
    };
    start_tls(node, client, &acceptor).await?;
    if !client.has_alpn() {
        let cause = "received direct SSL connection request without ALPN protocol negotiation \
                     extension";
        return Err(failed_tls(node, client, cause));
    }
    Ok(())
}

async fn start_tls(node: &Node, client: &mut Connection, acceptor: &TlsAcceptor) -> PgResult<()> {
    let started = client.start_tls(acceptor).await;
    started.map_err(|error| failed_tls(node, client, &tls::describe(&error)))
}

/// The client could not read an error, so only the log has the cause.
fn failed_tls(node: &Node, client: &Connection, cause: &str) -> PgError {
    node.stats.connections.refused.increment();
    tracing::warn!(peer = %client.peer(), "could not accept SSL connection: {cause}");
    net::lost(cause)
}

async fn admit(
    node: &Arc<Node>,
    roles: Option<&Arc<Roles>>,
    client: &mut Connection,
    asked: ProtocolVersion,
    mut parameters: Parameters,
) -> PgResult<Login> {
    let version = negotiate(client, asked, &mut parameters);
    let mut who = identify(client, &parameters)?;
    refuse_if_closing(node)?;
    if who
        .database
        .as_ref()
        .is_some_and(|name| name != ADMIN_DATABASE)
    {
        if let Some(upstream) = node.upstream() {
            upstream.await_first_attempt().await;
        }
        refuse_if_upstream_is_required(node)?;
    }
    if who.database.as_deref() != Some(ADMIN_DATABASE) {
        // libpq tries its next host only for a refusal that comes before authentication.
        node.slots.twins().await_introduction().await;
        node.slots.twins().check_login(&who)?;
    }

    let (identity, admission) = node.access.authenticate(client, &who).await?;
    match (&who.database, &node.source) {
        (None, _) => identity.require_physical("start a physical WAL sender")?,
        (Some(database), source) => {
            if database != ADMIN_DATABASE {
                identity.require_database(database)?;
                refuse_if_upstream_would(node, database).await?;
            }
            if let WalSource::Primary { databases, .. } = source {
                who.database_oid = Some(databases.oid(database)?);
            }
        }
    }
    if let Some(roles) = roles {
        let database = who.database.as_deref();
        let database = database.filter(|&name| name != ADMIN_DATABASE);
        roles.admit(&identity, database).await?;
    }
    let facts = server_facts(node, &who, &identity);
    let settings = SessionSettings::new(node.settings.clone(), facts, &parameters)?;

    let shared = node.settings.get();
    let console = identity.rights.admin && who.database.as_deref() == Some(ADMIN_DATABASE);
    let limits = Limits {
        max_connections: shared.max_connections + if console { RESERVED_CONNECTIONS } else { 0 },
        max_wal_senders: shared.max_wal_senders,
    };
    let key_len = if version >= ProtocolVersion::V3_2 {
        32
    } else {
        4
    };
    let backend = node.backends.register(who, key_len, limits)?;
    // Checked again: shutdown, DROP DATABASE or whoever locks a user out may have read the registry
    // just before this connection entered it.
    refuse_if_closing(node)?;
    node.access.confirm(&admission, &identity.role)?;
    if let (Some(database), WalSource::Primary { databases, .. }) =
        (&backend.client.database, &node.source)
    {
        databases.oid(database)?;
    }
    settings
        .application_name()
        .clone_into(&mut backend.application_name.lock());
    client.set_max_message_bytes(shared.max_message_size as usize);
    if shared.log_connections {
        audit!(
            Some(&backend),
            "connection authorized",
            replication = backend.client.kind.is_replication(),
            method = admission.method.name(),
            rule = admission.rule.map(|place| place.to_string()),
            known_as = admission.known_as,
            tls = client.encryption()
        );
    }
    Ok(Login {
        backend,
        identity,
        settings,
    })
}

/// The version to speak. The client is told if that is not all that it asked for.
fn negotiate(
    client: &mut Connection,
    asked: ProtocolVersion,
    parameters: &mut Parameters,
) -> ProtocolVersion {
    let version = match asked {
        _ if asked >= ProtocolVersion::V3_2 => ProtocolVersion::V3_2,
        _ => asked,
    };
    let extensions = parameters.extract_if(.., |(name, _)| name.starts_with("_pq_."));
    let extensions: Vec<_> = extensions.map(|(name, _)| name).collect();
    if version != asked || !extensions.is_empty() {
        reply::negotiate_protocol_version(client.out(), version, &extensions);
    }
    version
}

fn server_facts(node: &Node, who: &ClientInfo, identity: &Identity) -> ServerFacts {
    let layout = node.log.layout();
    let mut reported = node
        .upstream()
        .map(Upstream::parameters)
        .unwrap_or_default();
    if let Some(encoding) = (who.database.as_ref()).and_then(|name| node.logical.encoding_of(name))
    {
        let names = ["server_encoding", "client_encoding"];
        reported.extend(names.map(|name| (name.to_owned(), encoding.to_string())));
    }
    ServerFacts {
        version: layout.version,
        segment_size: layout.segment_size.bytes(),
        user: who.user.clone(),
        is_superuser: identity.rights.admin,
        relay: node.upstream().is_some(),
        reported,
    }
}

fn refuse_if_closing(node: &Node) -> PgResult<()> {
    match *node.phase.borrow() {
        Phase::Running => Ok(()),
        _ => Err(PgError::new(
            SqlState::CANNOT_CONNECT_NOW,
            "the database system is shutting down",
        )),
    }
}

/// Applies `upstream_required_for_login`. A relay that left its upstream because the disk is full
/// still admits consumers, since they free room.
fn refuse_if_upstream_is_required(node: &Node) -> PgResult<()> {
    let is_away = |upstream: &Upstream| {
        matches!(
            upstream.link().state,
            LinkState::Connecting | LinkState::Refused
        )
    };
    if !(node.settings.get().upstream_required_for_login && node.upstream().is_some_and(is_away)) {
        return Ok(());
    }
    Err(defer_login(node, "The relay is not following its upstream"))
}

/// Refuses a login if the upstream refuses a trial connection. An upstream that shuts down does so
/// long before it ends the relay's stream, just when its clients reconnect. The trial costs a
/// connection, so it is made only for authenticated clients.
async fn refuse_if_upstream_would(node: &Node, database: &str) -> PgResult<()> {
    if node.settings.get().upstream_required_for_login
        && let Some(upstream) = node.upstream()
        && upstream.link().state.is_connected()
        && let Err(error) = upstream.connect(database, ConnectionKind::Sql).await
        && let UpstreamFailure::Away(_) = UpstreamFailure::of(error, upstream)
    {
        return Err(defer_login(node, "The upstream takes no logins now"));
    }
    Ok(())
}

fn defer_login(node: &Node, cause: &str) -> PgError {
    node.stats.upstream.deferred_logins.increment();
    let message = "the database system is not accepting connections";
    PgError::new(SqlState::CANNOT_CONNECT_NOW, message)
        .with_detail(format!("{cause}, and upstream_required_for_login is on."))
        .with_hint("Try again later. The database \"walrelay\" stays open.")
}

fn identify(client: &Connection, parameters: &Parameters) -> PgResult<ClientInfo> {
    let get = |wanted: &str| {
        let (_, value) = parameters.iter().rfind(|(name, _)| name == wanted)?;
        Some(&value[..value.floor_char_boundary(MAX_NAME_BYTES)]).filter(|value| !value.is_empty())
    };
    let user = get("user").ok_or_else(|| {
        PgError::new(
            SqlState::INVALID_AUTHORIZATION_SPECIFICATION,
            "no PostgreSQL user name specified in startup packet",
        )
    })?;
    let replication = get("replication").unwrap_or("false");
    let kind = match parse_bool(replication) {
        Some(false) => ConnectionKind::Sql,
        Some(true) => ConnectionKind::Physical,
        None if replication.eq_ignore_ascii_case("database") => ConnectionKind::Logical,
        None => {
            let message = format!("invalid value for parameter \"replication\": \"{replication}\"");
            return Err(PgError::new(SqlState::INVALID_PARAMETER_VALUE, message)
                .with_hint("Valid values are: \"false\", 0, \"true\", 1, \"database\"."));
        }
    };
    Ok(ClientInfo {
        kind,
        user: user.to_owned(),
        database: (kind != ConnectionKind::Physical)
            .then(|| get("database").unwrap_or(user).to_owned()),
        database_oid: None,
        address: client.peer(),
    })
}
