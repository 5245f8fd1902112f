//! Holds the rules that logins go by, and reloads them.
//!
//! A reload replaces all rules at once, so no login is judged by a mix of old and new ones.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use walrelay_wire::{PgError, PgResult, reply};

use super::accounts::{OwnAccount, PasswordSource};
use super::rules::{Admission, Gate, Rules, misconfigured};
use super::scram::Verifier;
use super::users::User;
use super::{Databases, Identity, request};
use crate::backend::{Address, ClientInfo};
use crate::net::Connection;
use crate::settings::SharedSettings;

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
    /// Who may log in when there is no users file.
    default_gate: Gate,
    rules: RwLock<Arc<Rules>>,
    reloading: Mutex<()>,
    reloaded: watch::Sender<()>,
}

impl Access {
    /// Reads the files that the settings name, so it does blocking I/O.
    pub fn new(settings: SharedSettings, trust: bool, mode: Mode) -> PgResult<Access> {
        let default_gate = match mode {
            _ if trust => Gate::Open,
            Mode::Primary => Gate::Loopback,
            Mode::Relay { role, password } => Gate::Own(Arc::new(OwnAccount::new(role, password))),
        };
        let current = settings.get();
        if trust && current.users_file.is_some() {
            tracing::warn!("--auth trust has no effect while users_file is set");
        }
        let rules =
            Rules::load(&current, &default_gate).map_err(|error| name_altered(error, &settings))?;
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
            *rules.write() = Arc::new(Rules::load(new, default_gate)?);
            Ok(())
        });
        if reloaded.is_err()
            && let Ok(gate) = Gate::load(&settings.get(), default_gate)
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
        let is_loopback = Address::Tcp(address).is_on_this_machine();
        if matches!(self.0.rules.read().gate, Gate::Loopback) && !is_loopback {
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

    /// Runs a client's login. On success AuthenticationOk is in the output, not yet flushed.
    pub async fn authenticate(
        &self,
        client: &mut Connection,
        who: &ClientInfo,
    ) -> PgResult<(Identity, Admission)> {
        let rules = self.0.rules.read().clone();
        let admitted = rules.authenticate(client, who).await?;
        reply::authentication(client.out(), request::OK, &[]);
        Ok(admitted)
    }

    /// Refuses a login if a reload has changed or removed its user since it began. A client can
    /// draw a login out, and `pg_terminate_backend` does not reach it meanwhile.
    pub fn confirm(&self, admission: &Admission, user: &str) -> PgResult<()> {
        admission.confirm(&self.0.rules.read().gate, user)
    }
}

/// Adds to `error` which settings `ALTER SYSTEM` has set, since an operator easily overlooks those.
fn name_altered(error: PgError, settings: &SharedSettings) -> PgError {
    let mut names = settings.altered().unwrap_or_default();
    names.retain(|name| name.ends_with("_file") || name.starts_with("ssl_"));
    if names.is_empty() {
        return error;
    }
    error.with_hint(format!(
        "ALTER SYSTEM has set {}: start with -c NAME=VALUE to override that.",
        names.join(", ")
    ))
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
