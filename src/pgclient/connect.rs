//! From a [`Conninfo`] to a [`Client`]: choosing a host, TLS, start-up and login.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;

use postgres_protocol::message::frontend;
use rustix::net::sockopt;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream, lookup_host};
use walrelay_proto::{PgError, PgResult, SqlState};

use super::conninfo::Keepalives;
use super::login::{Credentials, Secret};
use super::wire::lost;
use super::{Client, Conninfo, Host, Password, SslMode, Target, Wire, tls};
use crate::auth::ScramKeys;
use crate::auth::certificate::Certificate;
use crate::auth::scram::Verifier;
use crate::backend::ConnectionKind;
use crate::disk::blocking;

#[derive(Clone, Debug)]
pub struct ConnectOptions {
    pub kind: ConnectionKind,
    /// `None` for the connection string's.
    pub database: Option<String>,
    pub login: Login,
    /// Start-up parameters. They overrule the connection string's.
    pub parameters: Vec<(String, String)>,
}

#[derive(Clone, Debug)]
pub enum Login {
    /// The connection string's user, with its password and client certificate.
    Conninfo,
    /// Another role, with what its client proved. Fails unless the server checks that proof.
    Proven { role: String, keys: ScramKeys },
}

impl ConnectOptions {
    pub fn new(kind: ConnectionKind) -> ConnectOptions {
        ConnectOptions {
            kind,
            database: None,
            login: Login::Conninfo,
            parameters: Vec::new(),
        }
    }
}

/// Where a connection leads, once its host's name is looked up.
#[derive(Clone, Debug)]
pub enum Endpoint {
    Tcp(SocketAddr),
    Unix(String),
}

fn unreachable(cause: impl Display) -> PgError {
    PgError::fatal(SqlState::UNABLE_TO_CONNECT, cause.to_string())
}

impl Client {
    /// Connects to the first host that answers and suits `target_session_attrs`.
    pub async fn connect(conninfo: &Conninfo, options: &ConnectOptions) -> PgResult<Client> {
        let target = conninfo.target.unwrap_or(Target::Any);
        Client::connect_among(conninfo, &conninfo.hosts, target, options).await
    }

    /// The error keeps the code, detail and hint of the last server that answered.
    pub async fn connect_among(
        conninfo: &Conninfo,
        hosts: &[Host],
        target: Target,
        options: &ConnectOptions,
    ) -> PgResult<Client> {
        let mut second_best = None;
        let mut failures = Vec::new();
        let mut error = unreachable("");
        for host in hosts {
            let attempt = async {
                let (wire, endpoint, _) = log_in(conninfo, host, options).await?;
                Client::start(wire, host, endpoint, conninfo).await
            };
            let failure = match within_timeout(conninfo, attempt).await {
                Ok(client) => match client.mismatch(target) {
                    None => return Ok(client),
                    Some(_) if target == Target::PreferStandby => {
                        second_best.get_or_insert(client);
                        continue;
                    }
                    Some(mismatch) => unreachable(mismatch),
                },
                Err(failure) => failure,
            };
            failures.push(format!("{host}: {}", failure.message));
            if failure.code != SqlState::UNABLE_TO_CONNECT || failure.hint.is_some() {
                error = failure;
            }
        }
        second_best.ok_or_else(|| {
            error.message = format!("could not connect to {}", failures.join("; "));
            error
        })
    }

    /// Why this server does not suit `target`, if it does not.
    pub fn mismatch(&self, target: Target) -> Option<&'static str> {
        let standby = self.is_standby();
        let read_only = standby || self.parameter("default_transaction_read_only") == Some("on");
        match target {
            Target::Primary if standby => Some("the server is a standby"),
            Target::Standby | Target::PreferStandby if !standby => Some("the server is a primary"),
            Target::ReadWrite if read_only => Some("the session is read-only"),
            Target::ReadOnly if !read_only => Some("the session is not read-only"),
            _ => None,
        }
    }
}

/// Logs in as `role` to check `password`, and returns the verifier that the server holds for it.
pub async fn learn_verifier(
    conninfo: &Conninfo,
    role: &str,
    password: Password,
) -> PgResult<Verifier> {
    let mut conninfo = conninfo.clone();
    conninfo.user = role.to_owned();
    conninfo.password = Some(password);
    let options = ConnectOptions::new(ConnectionKind::Sql);
    let mut error = unreachable("there is no host");
    for host in &conninfo.hosts {
        error = match within_timeout(&conninfo, log_in(&conninfo, host, &options)).await {
            Ok((_, _, Some(verifier))) => return Ok(verifier),
            Ok(_) => unreachable(format!("it does not ask \"{role}\" for a SCRAM password")),
            Err(error) => error,
        };
        error.message = format!("could not learn the salt from {host}: {}", error.message);
        if error.code == SqlState::INVALID_PASSWORD {
            break;
        }
    }
    Err(error)
}

pub async fn within_timeout<T>(
    conninfo: &Conninfo,
    attempt: impl Future<Output = PgResult<T>>,
) -> PgResult<T> {
    match conninfo.connect_timeout {
        None => attempt.await,
        Some(limit) => (tokio::time::timeout(limit, attempt).await)
            .unwrap_or_else(|_| Err(unreachable("timeout expired"))),
    }
}

async fn endpoints(host: &Host) -> io::Result<Vec<Endpoint>> {
    Ok(match (host.socket_path(), host.address) {
        (Some(path), _) => vec![Endpoint::Unix(path)],
        (None, Some(address)) => vec![Endpoint::Tcp((address, host.port).into())],
        (None, None) => {
            let found = lookup_host((host.name.as_str(), host.port)).await?;
            found.map(Endpoint::Tcp).collect()
        }
    })
}

async fn log_in(
    conninfo: &Conninfo,
    host: &Host,
    options: &ConnectOptions,
) -> PgResult<(Wire, Endpoint, Option<Verifier>)> {
    let mut error = unreachable("the name has no address");
    for endpoint in endpoints(host).await.map_err(unreachable)? {
        let attempt = |tls| log_in_at(conninfo, host, &endpoint, options, tls);
        let mut encrypted = conninfo.sslmode >= SslMode::Prefer;
        let mut outcome = attempt(encrypted).await;
        // pg_hba.conf may admit only the other kind of connection.
        if let (Err(failure), Endpoint::Tcp(_)) = (&outcome, &endpoint)
            && matches!(conninfo.sslmode, SslMode::Allow | SslMode::Prefer)
            && failure.code == SqlState::INVALID_AUTHORIZATION_SPECIFICATION
        {
            encrypted = !encrypted;
            outcome = match attempt(encrypted).await {
                Err(second) if second.code == failure.code => outcome,
                second => second,
            };
        }
        match outcome {
            Ok((wire, verifier)) => return Ok((wire, endpoint, verifier)),
            Err(failure) if failure.code == SqlState::UNABLE_TO_CONNECT => error = failure,
            Err(failure) => return Err(failure),
        }
    }
    Err(error)
}

async fn log_in_at(
    conninfo: &Conninfo,
    host: &Host,
    endpoint: &Endpoint,
    options: &ConnectOptions,
    tls: bool,
) -> PgResult<(Wire, Option<Verifier>)> {
    let mut conninfo = conninfo.clone();
    conninfo.presents_certificate = matches!(options.login, Login::Conninfo);
    let (mut wire, certificate_hash) = open(&conninfo, host, endpoint, tls).await?;
    let user = match &options.login {
        Login::Conninfo => &conninfo.user,
        Login::Proven { role, .. } => role,
    };
    let named = options.database.as_ref().or(conninfo.dbname.as_ref());
    let named = named.unwrap_or(user).as_str();
    let (database, replication) = match options.kind {
        ConnectionKind::Sql => (named, None),
        ConnectionKind::Logical => (named, Some("database")),
        ConnectionKind::Physical => ("replication", Some("true")),
    };
    let secret = match &options.login {
        Login::Proven { keys, .. } => Secret::Keys(keys.clone()),
        Login::Conninfo => {
            let (conninfo, host, database) = (conninfo.clone(), host.clone(), database.to_owned());
            Secret::Password(blocking(move || conninfo.password_for(&host, &database)).await)
        }
    };

    let own = [
        ("application_name", Some(conninfo.application_name.as_str())),
        ("options", conninfo.options.as_deref()),
    ];
    let fixed = [
        ("user", Some(user.as_str())),
        ("database", Some(database)),
        ("replication", replication),
    ];
    // The last value of a name counts. Parameters may be a client's, and never choose the login.
    let given = (options.parameters.iter())
        .filter(|(name, _)| !name.starts_with("_pq_."))
        .filter(|(name, _)| fixed.iter().all(|(fixed, _)| fixed != name))
        .map(|(name, value)| (name.as_str(), Some(value.as_str())));
    let parameters = own.into_iter().chain(given).chain(fixed);
    let parameters = parameters.filter_map(|(name, value)| Some((name, value?)));
    frontend::startup_message(parameters, wire.out()).map_err(unreachable)?;

    let credentials = Credentials {
        user,
        secret,
        channel_binding: conninfo.channel_binding,
        certificate_hash,
    };
    let verifier = credentials.log_in(&mut wire).await?;
    Ok((wire, verifier))
}

/// Opens a socket, and returns it with the hash of the server's certificate.
pub async fn open(
    conninfo: &Conninfo,
    host: &Host,
    endpoint: &Endpoint,
    tls: bool,
) -> PgResult<(Wire, Option<Vec<u8>>)> {
    let mut socket = match endpoint {
        Endpoint::Unix(path) => {
            let socket = UnixStream::connect(path).await.map_err(unreachable)?;
            return Ok((Wire::new(Box::new(socket)), None));
        }
        Endpoint::Tcp(address) => TcpStream::connect(address).await.map_err(unreachable)?,
    };
    tune(&socket, conninfo.keepalives).map_err(unreachable)?;
    if !tls {
        return Ok((Wire::new(Box::new(socket)), None));
    }
    let mut request = bytes::BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await.map_err(lost)?;
    // One byte only: whatever follows it unencrypted must not pass for the server's words.
    match socket.read_u8().await.map_err(lost)? {
        b'S' => {}
        b'N' if conninfo.sslmode < SslMode::Require => {
            return Ok((Wire::new(Box::new(socket)), None));
        }
        b'N' => {
            return Err(unreachable(
                "the server does not support SSL, but it is required",
            ));
        }
        _ => {
            return Err(unreachable(
                "the server gave no valid answer to the SSL request",
            ));
        }
    }
    let name =
        ServerName::try_from(host.name.clone()).or_else(|error| match socket.peer_addr() {
            Ok(peer) if conninfo.sslmode < SslMode::VerifyFull => Ok(peer.ip().into()),
            _ => Err(unreachable(error)),
        })?;
    let conninfo = conninfo.clone();
    let connector = blocking(move || tls::connector(&conninfo)).await?;
    let socket = connector.connect(name, socket).await.map_err(|error| {
        let code = SqlState::INVALID_AUTHORIZATION_SPECIFICATION;
        PgError::fatal(code, format!("SSL handshake failed: {error}"))
    })?;
    let leaf = socket
        .get_ref()
        .1
        .peer_certificates()
        .and_then(<[_]>::first);
    let hash = leaf.and_then(|der| Certificate::parse(der)?.end_point_hash());
    Ok((Wire::new(Box::new(socket)), hash))
}

fn tune(socket: &TcpStream, keepalives: Keepalives) -> io::Result<()> {
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(socket, keepalives.enabled)?;
    if let Some(idle) = keepalives.idle {
        sockopt::set_tcp_keepidle(socket, idle)?;
    }
    if let Some(interval) = keepalives.interval {
        sockopt::set_tcp_keepintvl(socket, interval)?;
    }
    if let Some(count) = keepalives.count {
        sockopt::set_tcp_keepcnt(socket, count)?;
    }
    if let Some(milliseconds) = keepalives.user_timeout_ms {
        sockopt::set_tcp_user_timeout(socket, milliseconds)?;
    }
    Ok(())
}
