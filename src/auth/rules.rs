//! One reading of all the files that decide who gets in, and a login by them.
//!
//! The gate says which users exist and what they may do. `hba_file` says from where they may come,
//! and what they must prove. So a rule can spare a user the password, but it adds no user and no
//! right.

use std::mem::discriminant;
use std::sync::Arc;

use walrelay_wire::{PgError, PgResult, SqlState};

use super::accounts::{Accounts, OwnAccount, wrong_password};
use super::hba::{self, CertificateCheck, Hba, IdentMaps, Method, OsFiles, Place, Rule};
use super::tls::Tls;
use super::users::UsersFile;
use super::{Identity, Rights};
use crate::backend::{Address, ClientInfo};
use crate::blocking::blocking;
use crate::net::Connection;
use crate::settings::Settings;

#[derive(Clone)]
pub(super) struct Rules {
    pub gate: Gate,
    pub tls: Option<Tls>,
    pub tls_required: bool,
    pub hba: Option<Arc<Hba>>,
    pub maps: Arc<IdentMaps>,
}

#[derive(Clone)]
pub(super) enum Gate {
    Open,
    Loopback,
    Password(Arc<Accounts>),
    Own(Arc<OwnAccount>),
}

/// How a client got in.
pub struct Admission {
    pub method: Method,
    pub rule: Option<Place>,
    /// The subject of the client's certificate, or the system's name for a local client.
    pub known_as: Option<String>,
    gate: Gate,
}

impl Admission {
    /// Fails unless the gate that is in force `now` says of `user` what the login went by.
    pub(super) fn confirm(&self, now: &Gate, user: &str) -> PgResult<()> {
        let stands = match (&self.gate, now) {
            (Gate::Password(then), Gate::Password(now)) => {
                then.users.get(user) == now.users.get(user)
            }
            (then, now) => discriminant(then) == discriminant(now),
        };
        let changed = || {
            refused(format!(
                "role \"{user}\" was changed or removed during the login"
            ))
        };
        stands.then_some(()).ok_or_else(changed)
    }
}

pub(super) fn misconfigured(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::CONFIG_FILE_ERROR, message)
}

fn refused(message: impl Into<String>) -> PgError {
    PgError::fatal(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message)
}

impl Gate {
    /// `default` applies when there is no users file. Does blocking I/O.
    pub fn load(settings: &Settings, default: &Gate) -> PgResult<Gate> {
        match (&settings.users_file, default) {
            (Some(path), _) => {
                let users = UsersFile::load(path)?.users().cloned().collect();
                Ok(Gate::Password(Arc::new(Accounts::new(users)?)))
            }
            (None, Gate::Own(own)) if !own.began_with_password && settings.hba_file.is_none() => {
                let message = "a relay needs a way to check its clients, but there is no users \
                               file and the upstream connection has no password";
                Err(misconfigured(message).with_hint(
                    "Give that connection a password, which clients then use too, or set \
                     users_file, or pass --auth trust to let anybody read all of the WAL.",
                ))
            }
            (None, gate) => Ok(gate.clone()),
        }
    }

    fn has_passwords(&self) -> bool {
        match self {
            Gate::Open | Gate::Loopback => false,
            Gate::Password(_) => true,
            Gate::Own(own) => own.began_with_password,
        }
    }

    /// `None` if there is no such user.
    fn rights(&self, user: &str) -> Option<Rights> {
        match self {
            Gate::Open | Gate::Loopback => Some(Rights::ALL),
            Gate::Password(accounts) => Some(accounts.users.get(user)?.rights.clone()),
            Gate::Own(own) => (own.role == user).then_some(Rights::ALL),
        }
    }
}

impl Rules {
    /// Does blocking I/O.
    pub fn load(settings: &Settings, default_gate: &Gate) -> PgResult<Rules> {
        let hba = (settings.hba_file.as_ref()).map(|path| Hba::load(&OsFiles, path));
        let maps = (settings.ident_file.as_ref()).map(|path| IdentMaps::load(&OsFiles, path));
        let rules = Rules {
            gate: Gate::load(settings, default_gate)?,
            tls: Tls::load(settings)?,
            tls_required: settings.ssl_required,
            hba: hba.transpose()?.map(Arc::new),
            maps: Arc::new(maps.transpose()?.unwrap_or_default()),
        };
        for rule in rules.hba.iter().flat_map(|hba| hba.rules()) {
            rules.check_usable(rule, settings)?;
        }
        Ok(rules)
    }

    /// Finds now what would otherwise fail every login that matches `rule`.
    fn check_usable(&self, rule: &Rule, settings: &Settings) -> PgResult<()> {
        let place = &rule.place;
        if rule.needs_tls() && self.tls.is_none() {
            tracing::warn!("{place}: hostssl record cannot match because SSL is disabled");
        } else if rule.certificate.is_some() && settings.ssl_ca_file.is_none() {
            let message =
                "client certificates can only be checked if a root certificate store is available";
            return Err(place.fault(message).with_hint("Set ssl_ca_file."));
        } else if rule.method == Method::Scram && !self.gate.has_passwords() {
            let message = "the rule asks for a password, but no user has one";
            let hint = "Add users with \"walrelay user add\", and set users_file.";
            return Err(place.fault(message).with_hint(hint));
        } else if let Some(map) = rule.map.as_ref().filter(|map| !self.maps.has(map)) {
            tracing::warn!("{place}: ident_file has no map \"{map}\", so the rule admits nobody");
        }
        Ok(())
    }

    pub async fn authenticate(
        &self,
        client: &mut Connection,
        who: &ClientInfo,
    ) -> PgResult<(Identity, Admission)> {
        if self.tls_required && !client.is_tls() && who.address != Address::Local {
            return Err(refused("this server accepts only SSL connections")
                .with_hint("Connect with sslmode=require or stricter."));
        }
        // A reload can take the users file away from a server that listens everywhere.
        if matches!(self.gate, Gate::Loopback) && !who.address.is_on_this_machine() {
            let host = who.address.host();
            return Err(refused(format!(
                "host \"{host}\" is not admitted: this server has no users file"
            )));
        }
        let Some(hba) = &self.hba else {
            let (method, identity) = match self.gate {
                Gate::Open | Gate::Loopback => (Method::Trust, Identity::trusted(&who.user)),
                Gate::Password(_) | Gate::Own(_) => {
                    (Method::Scram, self.challenge(client, &who.user).await?)
                }
            };
            let admission = Admission {
                method,
                rule: None,
                known_as: None,
                gate: self.gate.clone(),
            };
            return Ok((identity, admission));
        };
        let rule = hba.find(who, client.is_tls()).await?;
        let followed = self.follow(rule, client, who).await;
        if followed.is_err() {
            let (user, rule) = (&who.user, rule.place.to_string());
            tracing::warn!(user, client = %who.address, rule, "a refused login matched this rule");
        }
        followed
    }

    /// The checks come in PostgreSQL's order, so that a client with two faults hears of the same.
    async fn follow(
        &self,
        rule: &Rule,
        client: &mut Connection,
        who: &ClientInfo,
    ) -> PgResult<(Identity, Admission)> {
        let user = &*who.user;
        let certificate = (self.tls.as_ref()).and_then(|tls| tls.certified(client.certificates()?));
        let (mut known_as, common_name) = match certificate {
            Some(it) => (Some(it.subject()), it.common_name().map(str::to_owned)),
            None if rule.certificate.is_some() => {
                return Err(refused("connection requires a valid client certificate"));
            }
            None => (None, None),
        };
        let check_name = |name: Option<&str>| {
            let name = name.unwrap_or_default();
            if !name.is_empty() && self.maps.allow(rule.map.as_deref(), name, user) {
                return Ok(());
            }
            let (known_as, map) = (name, &rule.map);
            tracing::warn!(user, known_as, map, "login refused: the names do not match");
            Err(failure(rule.method, user))
        };
        let proven = match rule.method {
            Method::Reject => return Err(hba::rejection(who, client.is_tls())),
            Method::Scram => Some(self.challenge(client, user).await?),
            Method::Peer => {
                known_as = system_user(client).await;
                check_name(known_as.as_deref())?;
                None
            }
            Method::Trust | Method::Cert => None,
        };
        if rule.certificate == Some(CertificateCheck::VerifyFull) {
            check_name(match rule.by_subject {
                true => known_as.as_deref(),
                false => common_name.as_deref(),
            })?;
        }
        let identity = match (proven, self.gate.rights(user)) {
            (Some(identity), _) => identity,
            (None, Some(rights)) => Identity {
                rights,
                ..Identity::trusted(user)
            },
            (None, None) => return Err(refused(format!("role \"{user}\" does not exist"))),
        };
        let admission = Admission {
            method: rule.method,
            rule: Some(rule.place.clone()),
            known_as,
            gate: self.gate.clone(),
        };
        Ok((identity, admission))
    }

    async fn challenge(&self, client: &mut Connection, user: &str) -> PgResult<Identity> {
        let accounts = match &self.gate {
            Gate::Open | Gate::Loopback => return Err(wrong_password(user)),
            Gate::Password(accounts) => accounts.clone(),
            Gate::Own(own) => {
                let own = own.clone();
                blocking(move || own.current()).await?
            }
        };
        let tls = self.tls.as_ref().filter(|_| client.is_tls());
        let hash = tls.and_then(|tls| tls.certificate_hash.as_deref());
        accounts.challenge(client, user, hash).await
    }
}

/// The name of the system user at the other end of a Unix socket.
async fn system_user(client: &Connection) -> Option<String> {
    let uid = client.peer_uid()?;
    let user = blocking(move || uzers::get_user_by_uid(uid)).await?;
    user.name().to_str().map(str::to_owned)
}

/// PostgreSQL's error, which names the rule's method whichever check failed.
fn failure(method: Method, user: &str) -> PgError {
    let method = match method {
        Method::Scram => return wrong_password(user),
        Method::Cert => "certificate",
        Method::Peer => "Peer",
        Method::Trust | Method::Reject => "\"trust\"",
    };
    refused(format!(
        "{method} authentication failed for user \"{user}\""
    ))
}
