//! Decides who is trusted, who needs a password, and whether TLS is required.
//!
//! A reload replaces all rules at once, so no login is judged by a mix of old and new ones.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rustls::ServerConfig;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use walrelay_wire::{PgError, PgResult, SqlState, reply};

use super::accounts::{Accounts, OwnAccount, PasswordSource};
use super::certificate::{self, Certificate};
use super::private_key::load_key;
use super::provider::{ALPN, provider};
use super::scram::Verifier;
use super::users::{User, UsersFile};
use super::{Databases, Identity, request};
use crate::blocking::blocking;
use crate::net::Connection;
use crate::settings::{Settings, SharedSettings};

/// What decides who gets in when there is no users file.
pub enum Mode {
    Primary,
    /// The role and password of the upstream connection.
    Relay {
        role: String,
        password: PasswordSource,
    },
}

/// Somebody who can log in with a password.
#[derive(Clone)]
pub struct Account {
    pub name: String,
    /// From the users file. `None` where the password is that of the upstream connection.
    pub verifier: Option<Verifier>,
    /// One of the databases that the users file names for it.
    pub database: Option<String>,
}

impl From<&User> for Account {
    fn from(user: &User) -> Account {
        Account {
            name: user.name.clone(),
            verifier: Some(user.verifier.clone()),
            database: match &user.rights.databases {
                Databases::All => None,
                Databases::Named(names) => names.first().cloned(),
            },
        }
    }
}

impl From<&OwnAccount> for Account {
    fn from(own: &OwnAccount) -> Account {
        Account {
            name: own.role.clone(),
            verifier: None,
            database: None,
        }
    }
}

#[derive(Clone)]
pub struct Access(Arc<Shared>);

struct Shared {
    settings: SharedSettings,
    /// Who may log in when there is no users file. `None` if nobody may.
    default_gate: Option<Gate>,
    rules: RwLock<Arc<Rules>>,
    reloading: Mutex<()>,
    reloaded: watch::Sender<()>,
}

#[derive(Clone)]
struct Rules {
    gate: Gate,
    tls: Option<Tls>,
    tls_required: bool,
}

#[derive(Clone)]
enum Gate {
    Open,
    Loopback,
    Password(Arc<Accounts>),
    Own(Arc<OwnAccount>),
}

#[derive(Clone)]
struct Tls {
    acceptor: TlsAcceptor,
    certificate_hash: Option<Vec<u8>>,
}

fn misconfigured(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::CONFIG_FILE_ERROR, message)
}

fn refused(message: String) -> PgError {
    PgError::fatal(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message)
}

impl Access {
    /// Reads the users file and the certificate, so it does blocking I/O.
    pub fn new(settings: SharedSettings, trust: bool, mode: Mode) -> PgResult<Access> {
        let default_gate = match mode {
            _ if trust => Some(Gate::Open),
            Mode::Primary => Some(Gate::Loopback),
            Mode::Relay { role, password } => {
                password().map(|_| Gate::Own(Arc::new(OwnAccount::new(role, password))))
            }
        };
        let current = settings.get();
        if trust && current.users_file.is_some() {
            tracing::warn!("--auth trust has no effect while users_file is set");
        }
        let rules = Rules::load(&current, default_gate.as_ref())
            .map_err(|error| name_altered(error, &settings))?;
        Ok(Access(Arc::new(Shared {
            settings,
            default_gate,
            rules: RwLock::new(Arc::new(rules)),
            reloading: Mutex::default(),
            reloaded: watch::Sender::default(),
        })))
    }

    /// Reloads the settings and the files that they name, for logins from now on.
    ///
    /// On an error the old settings stay, so that `SHOW` never claims a protection that is not in
    /// force. The users file that they name is still read again, so that a removed user is locked
    /// out whatever else is wrong.
    pub fn reload(&self) -> PgResult<()> {
        let Shared {
            settings,
            default_gate,
            rules,
            reloading,
            ..
        } = &*self.0;
        let _turn = reloading.lock();
        let reloaded = settings.reload(|new| {
            *rules.write() = Arc::new(Rules::load(new, default_gate.as_ref())?);
            Ok(())
        });
        if reloaded.is_err()
            && let Ok(gate) = Gate::load(&settings.get(), default_gate.as_ref())
        {
            let old = Rules::clone(&rules.read());
            *rules.write() = Arc::new(Rules { gate, ..old });
        }
        self.0.reloaded.send_replace(());
        reloaded
    }

    /// Changes after each reload.
    pub fn reloads(&self) -> watch::Receiver<()> {
        self.0.reloaded.subscribe()
    }

    pub fn accounts(&self) -> Vec<Account> {
        match &self.0.rules.read().gate {
            Gate::Open | Gate::Loopback => Vec::new(),
            Gate::Password(accounts) => accounts.users.values().map(Account::from).collect(),
            Gate::Own(own) => vec![Account::from(&**own)],
        }
    }

    pub fn account(&self, name: &str) -> Option<Account> {
        match &self.0.rules.read().gate {
            Gate::Open | Gate::Loopback => None,
            Gate::Password(accounts) => accounts.users.get(name).map(Account::from),
            Gate::Own(own) => (own.role == name).then(|| Account::from(&**own)),
        }
    }

    /// Refuses to listen where clients from other machines would get in without a password.
    pub fn check_listen(&self, address: SocketAddr) -> PgResult<()> {
        if matches!(self.0.rules.read().gate, Gate::Loopback) && !is_loopback(address) {
            let message = format!("cannot listen on {address} without a users file");
            return Err(misconfigured(message).with_hint(
                "Create one with \"walrelay user add\" and set users_file, \
                 or pass --auth trust to let in anybody who can reach that address.",
            ));
        }
        Ok(())
    }

    pub fn tls(&self) -> Option<TlsAcceptor> {
        let rules = self.0.rules.read();
        rules.tls.as_ref().map(|tls| tls.acceptor.clone())
    }

    /// Runs the login of `user`. On success AuthenticationOk is in the output, not yet flushed.
    pub async fn authenticate(&self, client: &mut Connection, user: &str) -> PgResult<Identity> {
        let rules = self.0.rules.read().clone();
        if rules.tls_required && !client.is_tls() {
            return Err(refused("this server accepts only SSL connections".into())
                .with_hint("Connect with sslmode=require or stricter."));
        }
        let tls = rules.tls.as_ref().filter(|_| client.is_tls());
        let hash = tls.and_then(|tls| tls.certificate_hash.as_deref());
        let identity = match &rules.gate {
            // A reload can take the users file away from a server that listens everywhere.
            Gate::Loopback if !is_loopback(client.peer()) => {
                let host = client.peer().ip();
                return Err(refused(format!(
                    "host \"{host}\" is not admitted: this server has no users file"
                )));
            }
            Gate::Open | Gate::Loopback => Identity::trusted(user),
            Gate::Password(accounts) => accounts.challenge(client, user, hash).await?,
            Gate::Own(own) => {
                let own = own.clone();
                let accounts = blocking(move || own.current()).await?;
                accounts.challenge(client, user, hash).await?
            }
        };
        reply::authentication(client.out(), request::OK, &[]);
        Ok(identity)
    }
}

/// Adds to `error` which settings `ALTER SYSTEM` has set, since an operator easily overlooks those.
fn name_altered(error: PgError, settings: &SharedSettings) -> PgError {
    let mut names = settings.altered().unwrap_or_default();
    names.retain(|name| name == "users_file" || name.starts_with("ssl_"));
    if names.is_empty() {
        return error;
    }
    error.with_hint(format!(
        "ALTER SYSTEM has set {}: start with -c NAME=VALUE to override that.",
        names.join(", ")
    ))
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

impl Rules {
    fn load(settings: &Settings, default_gate: Option<&Gate>) -> PgResult<Rules> {
        let gate = Gate::load(settings, default_gate)?;
        let tls = match (&settings.ssl_cert_file, &settings.ssl_key_file) {
            (Some(chain), Some(key)) => Some(Tls::load(chain, key)?),
            (None, None) if !settings.ssl_required => None,
            _ => {
                let message = "SSL needs both ssl_cert_file and ssl_key_file to be set";
                return Err(misconfigured(message));
            }
        };
        Ok(Rules {
            gate,
            tls,
            tls_required: settings.ssl_required,
        })
    }
}

impl Tls {
    fn load(chain: &Path, key: &Path) -> PgResult<Tls> {
        let chain = certificate::load_chain(chain)?;
        let certificate_hash = Certificate::parse(&chain[0]).and_then(|c| c.end_point_hash());
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| misconfigured(format!("could not set up SSL: {error}")))?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(load_key(chain, key)?));
        config.alpn_protocols = vec![ALPN.to_vec()];
        // PostgreSQL's clients never resume a session.
        config.send_tls13_tickets = 0;
        Ok(Tls {
            acceptor: Arc::new(config).into(),
            certificate_hash,
        })
    }
}

impl Gate {
    fn load(settings: &Settings, default_gate: Option<&Gate>) -> PgResult<Gate> {
        Ok(match (&settings.users_file, default_gate) {
            (Some(path), _) => Gate::for_users(UsersFile::load(path)?.users().cloned().collect())?,
            (None, Some(gate)) => gate.clone(),
            (None, None) => {
                let message = "a relay needs a way to check its clients, but there is no users \
                               file and the upstream connection has no password";
                return Err(misconfigured(message).with_hint(
                    "Give that connection a password, which clients then use too, or set \
                     users_file, or pass --auth trust to let anybody read all of the WAL.",
                ));
            }
        })
    }

    fn for_users(users: Vec<User>) -> PgResult<Gate> {
        Ok(Gate::Password(Arc::new(Accounts::new(users)?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_passwords_or_explicit_trust_open_other_addresses() {
        let admits = |trust, mode, address: &str| {
            let access = Access::new(SharedSettings::default(), trust, mode).unwrap();
            access.check_listen(address.parse().unwrap()).is_ok()
        };
        for loopback in ["127.0.0.2:1", "[::1]:1", "[::ffff:127.0.0.1]:1"] {
            assert!(admits(false, Mode::Primary, loopback));
        }
        for other in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"] {
            let relay = Mode::Relay {
                role: "r".into(),
                password: Box::new(|| Some(b"p".into())),
            };
            assert!(!admits(false, Mode::Primary, other));
            assert!(admits(true, Mode::Primary, other) && admits(false, relay, other));
        }
    }
}
