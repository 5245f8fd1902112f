//! From a [`Conninfo`] to a [`Client`]: choosing a host, TLS, start-up and login.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use postgres_protocol::message::frontend;
use walrelay_wire::{Cause, PgError, PgResult, SqlState};

use super::client::Client;
use super::conninfo::{Conninfo, Host, Password, SslMode, Target};
use super::login::{Credentials, Learned, Secret};
use super::socket::{self, Encryption, Endpoint, Failure, unreachable};
use super::wire::Wire;
use crate::auth::ScramKeys;
use crate::auth::scram::Verifier;
use crate::backend::ConnectionKind;
use crate::blocking::blocking;

#[derive(Clone, Debug)]
pub struct ConnectOptions {
    pub kind: ConnectionKind,
    /// `None` uses the connection string's database.
    pub database: Option<String>,
    pub login: Login,
    /// Start-up parameters. They overrule the connection string's.
    pub parameters: Vec<(String, String)>,
}

#[derive(Clone, Debug)]
pub enum Login {
    /// The connection string's user, with its password and client certificate.
    Conninfo,
    /// Another role, with the SCRAM keys from its client's login here. Fails unless the server
    /// checks them.
    Proven { role: String, keys: ScramKeys },
    /// Another role, only to read the salt in the server's challenge. The connection is unusable
    /// afterwards.
    ChallengeOnly { role: String },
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

impl Client {
    /// Connects to the first host that answers and suits `target_session_attrs`.
    pub async fn connect(conninfo: &Conninfo, options: &ConnectOptions) -> PgResult<Client> {
        let target = conninfo.target.unwrap_or(Target::Any);
        Client::connect_among(conninfo, &conninfo.hosts, target, options).await
    }

    /// Like [`Client::connect`], among `hosts`. The error keeps the code, detail and hint of the
    /// last server that answered.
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
            let attempt = |endpoint| async move {
                let (wire, _) = log_in(conninfo, host, &endpoint, options).await?;
                Client::start(wire, host, endpoint, conninfo).await
            };
            let failure = match socket::reach(conninfo, host, attempt).await {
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
            if !failure.is(Cause::Unreachable) || failure.hint.is_some() {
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
    let (conninfo, options) = (&conninfo, &ConnectOptions::new(ConnectionKind::Sql));
    let mut error = unreachable("there is no host");
    for host in &conninfo.hosts {
        let attempt = |endpoint| async move { log_in(conninfo, host, &endpoint, options).await };
        error = match socket::reach(conninfo, host, attempt).await {
            Ok((_, Learned::Verifier(verifier))) => return Ok(verifier),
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

/// Logs in with or without TLS, as `sslmode` has it.
pub(super) async fn log_in(
    conninfo: &Conninfo,
    host: &Host,
    endpoint: &Endpoint,
    options: &ConnectOptions,
) -> PgResult<(Wire, Learned)> {
    let tls = match options.login {
        Login::Conninfo => Encryption::WithCertificate,
        Login::Proven { .. } | Login::ChallengeOnly { .. } => Encryption::Anonymous,
    };
    let (first, second) = match conninfo.sslmode {
        SslMode::Disable => (Encryption::Off, None),
        SslMode::Allow => (Encryption::Off, Some(tls)),
        SslMode::Prefer => (tls, Some(Encryption::Off)),
        SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => (tls, None),
    };
    let attempt = |encryption| log_in_with(conninfo, host, endpoint, options, encryption);
    match (attempt(first).await, second, endpoint) {
        (Err(Failure::Rejected(cause)), Some(second), Endpoint::Tcp(_)) => {
            let outcome = match attempt(second).await {
                Err(Failure::Rejected(_)) => return Err(cause),
                outcome => outcome?,
            };
            if second == Encryption::Off {
                warn_of_plain_text(host, &cause);
            }
            Ok(outcome)
        }
        (outcome, ..) => Ok(outcome?),
    }
}

/// Warns once for each host, since every connection to it is likely to fall back too.
fn warn_of_plain_text(host: &Host, cause: &PgError) {
    static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if WARNED.lock().insert(host.to_string()) {
        tracing::warn!(
            "connected to {host} without encryption, as sslmode=prefer allows: {}",
            cause.message
        );
    }
}

async fn log_in_with(
    conninfo: &Conninfo,
    host: &Host,
    endpoint: &Endpoint,
    options: &ConnectOptions,
    encryption: Encryption,
) -> Result<(Wire, Learned), Failure> {
    let (mut wire, certificate_hash) = socket::open(conninfo, host, endpoint, encryption).await?;
    let user = match &options.login {
        Login::Conninfo => &conninfo.user,
        Login::Proven { role, .. } | Login::ChallengeOnly { role } => role,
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
        Login::ChallengeOnly { .. } => Secret::Withheld,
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
    match credentials.log_in(&mut wire).await {
        Ok(learned) => Ok((wire, learned)),
        // pg_hba.conf may admit only the other kind of connection.
        Err(error) if error.code == SqlState::INVALID_AUTHORIZATION_SPECIFICATION => {
            Err(Failure::Rejected(error))
        }
        Err(error) => Err(Failure::Final(error)),
    }
}
