//! From a host to an open [`Wire`]: its addresses, TCP's options and the TLS handshake.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use rustix::net::sockopt;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream, lookup_host};
use walrelay_wire::{Cause, PgError, PgResult, SqlState};

use super::conninfo::{Conninfo, Host, Keepalives, SslMode};
use super::tls;
use super::wire::{Wire, lost};
use crate::auth::certificate::Certificate;
use crate::blocking::blocking;

/// Where a connection leads, once its host's name is looked up.
#[derive(Clone, Debug)]
pub enum Endpoint {
    Tcp(SocketAddr),
    Unix(String),
}

/// Whether to ask for TLS. A Unix socket never has it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Encryption {
    Off,
    /// For the login of another role, which the client certificate must not vouch for.
    Anonymous,
    WithCertificate,
}

/// Why an attempt with one kind of [`Encryption`] failed.
pub enum Failure {
    /// `sslmode=allow` and `prefer` go on to the other kind, as libpq's do.
    Rejected(PgError),
    Final(PgError),
}

impl From<PgError> for Failure {
    fn from(error: PgError) -> Failure {
        Failure::Final(error)
    }
}

impl From<Failure> for PgError {
    fn from((Failure::Rejected(error) | Failure::Final(error)): Failure) -> PgError {
        error
    }
}

pub fn unreachable(cause: impl Display) -> PgError {
    PgError::fatal(SqlState::UNABLE_TO_CONNECT, cause.to_string()).caused_by(Cause::Unreachable)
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

/// The outcome of `attempt` at the first address of `host` that answers.
pub async fn reach<T, F: Future<Output = PgResult<T>>>(
    conninfo: &Conninfo,
    host: &Host,
    attempt: impl Fn(Endpoint) -> F,
) -> PgResult<T> {
    let endpoints = within_timeout(conninfo, look_up(host)).await?;
    first_to_answer(conninfo, endpoints, attempt).await
}

async fn look_up(host: &Host) -> PgResult<Vec<Endpoint>> {
    Ok(match (host.socket_path(), host.address) {
        (Some(path), _) => vec![Endpoint::Unix(path)],
        (None, Some(address)) => vec![Endpoint::Tcp((address, host.port).into())],
        (None, None) => {
            let found = lookup_host((host.name.as_str(), host.port)).await;
            found.map_err(unreachable)?.map(Endpoint::Tcp).collect()
        }
    })
}

/// Each address has its own `connect_timeout`, so one that is silent does not hide the next.
async fn first_to_answer<T, F: Future<Output = PgResult<T>>>(
    conninfo: &Conninfo,
    endpoints: Vec<Endpoint>,
    attempt: impl Fn(Endpoint) -> F,
) -> PgResult<T> {
    let mut error = unreachable("the name has no address");
    for endpoint in endpoints {
        match within_timeout(conninfo, attempt(endpoint)).await {
            Err(failure) if failure.is(Cause::Unreachable) => error = failure,
            outcome => return outcome,
        }
    }
    Err(error)
}

/// Opens a socket, and returns it with the hash of the server's certificate.
pub async fn open(
    conninfo: &Conninfo,
    host: &Host,
    endpoint: &Endpoint,
    encryption: Encryption,
) -> Result<(Wire, Option<Vec<u8>>), Failure> {
    let address = match endpoint {
        Endpoint::Unix(path) => {
            let socket = UnixStream::connect(path).await.map_err(unreachable)?;
            return Ok((Wire::new(Box::new(socket)), None));
        }
        Endpoint::Tcp(address) => address,
    };
    let mut socket = TcpStream::connect(address).await.map_err(unreachable)?;
    tune(&socket, conninfo.keepalives).map_err(unreachable)?;
    if encryption == Encryption::Off
        || !(conninfo.direct_tls || agrees_to_tls(&mut socket, conninfo.sslmode).await?)
    {
        return Ok((Wire::new(Box::new(socket)), None));
    }
    let name = match ServerName::try_from(host.name.clone()) {
        Ok(name) => name,
        Err(_) if conninfo.sslmode < SslMode::VerifyFull => address.ip().into(),
        Err(error) => return Err(unreachable(error).into()),
    };
    let (options, certified) = (conninfo.clone(), encryption == Encryption::WithCertificate);
    let connector = blocking(move || tls::connector(&options, certified)).await?;
    let socket = connector.connect(name, socket).await;
    let socket = socket.map_err(|error| failed_handshake(&error, host))?;
    if conninfo.direct_tls && socket.get_ref().1.alpn_protocol().is_none() {
        let message = "direct SSL connection was established without ALPN protocol negotiation \
                       extension";
        return Err(unreachable(message).into());
    }
    let chain = socket.get_ref().1.peer_certificates();
    let hash = chain.and_then(|chain| Certificate::parse(chain.first()?)?.end_point_hash());
    Ok((Wire::new(Box::new(socket)), hash))
}

fn failed_handshake(error: &io::Error, host: &Host) -> Failure {
    let message = format!("SSL handshake failed: {}", tls::describe(error, &host.name));
    // Any other kind is an error of the socket, as when the server stops, so a retry may work.
    if error.kind() != io::ErrorKind::InvalidData {
        return Failure::Final(unreachable(message));
    }
    let failure = PgError::fatal(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message);
    if tls::fails_libpq_too(error) {
        return Failure::Rejected(failure);
    }
    Failure::Final(failure.with_hint(
        "Check the SSL options, and the server's certificate, ssl_ciphers and \
         ssl_max_protocol_version. To do without encryption, set sslmode=disable.",
    ))
}

/// Asks for TLS. A refusal is an error where `sslmode` requires it.
async fn agrees_to_tls(socket: &mut TcpStream, sslmode: SslMode) -> PgResult<bool> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await.map_err(lost)?;
    // Reads one byte only: unencrypted bytes that follow it must not be taken as part of the TLS
    // session.
    let fault = match socket.read_u8().await.map_err(lost)? {
        b'S' => return Ok(true),
        b'N' if sslmode < SslMode::Require => return Ok(false),
        b'N' => "the server does not support SSL, but it is required",
        _ => "the server gave no valid answer to the SSL request",
    };
    Err(unreachable(fault))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_silent_address_does_not_hide_the_next() {
        let mut conninfo = Conninfo::resolve("user=u", &[], &|_| None).unwrap();
        conninfo.connect_timeout = Some(std::time::Duration::from_millis(1));
        let endpoints = ["silent", "refusing", "answering"].map(|name| Endpoint::Unix(name.into()));
        let attempt = |endpoint| async move {
            match endpoint {
                Endpoint::Unix(name) if name == "silent" => std::future::pending().await,
                Endpoint::Unix(name) if name == "answering" => Ok(name),
                _ => Err(unreachable("refused")),
            }
        };
        let answer = first_to_answer(&conninfo, endpoints.into(), attempt).await;
        assert_eq!(answer.unwrap(), "answering");
    }
}
