//! The rules of `hba_file`, which has the syntax of PostgreSQL's `pg_hba.conf`.
//!
//! The first rule that matches a connection says how the client must prove who it is. A rule
//! grants no right. What walrelay cannot check is refused when the file is read, because a
//! `reject` that silently matched nobody would let people in.

mod hosts;
mod ident;
mod names;
mod parse;
mod tokens;

use std::path::Path;

use walrelay_wire::{PgError, PgResult, SqlState};

use self::hosts::{Hosts, Lookups};
pub use self::ident::IdentMaps;
use self::names::Name;
pub use self::tokens::{Files, OsFiles, Place};
use crate::backend::{Address, ClientInfo};

pub struct Hba {
    rules: Vec<Rule>,
}

pub struct Rule {
    pub place: Place,
    transport: Transport,
    databases: Vec<Database>,
    users: Vec<Name>,
    hosts: Hosts,
    pub method: Method,
    pub certificate: Option<CertificateCheck>,
    /// Whether a certificate names its holder by the whole subject, and not by the common name.
    pub by_subject: bool,
    /// The map in `ident_file` that leads from a certificate's or a system user's name to a role.
    pub map: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transport {
    Local,
    Tcp,
    Tls,
    PlainTcp,
    /// `hostgssenc`, which matches nothing, since no client gets GSSAPI encryption.
    Gss,
}

enum Database {
    /// Physical replication, which no other entry matches. A logical connection goes by its
    /// database.
    Replication,
    SameUser,
    Named(Name),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Trust,
    Reject,
    Scram,
    Cert,
    Peer,
}

impl Method {
    pub fn name(self) -> &'static str {
        match self {
            Method::Trust => "trust",
            Method::Reject => "reject",
            Method::Scram => "scram-sha-256",
            Method::Cert => "cert",
            Method::Peer => "peer",
        }
    }
}

/// The option `clientcert`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CertificateCheck {
    /// Any certificate from `ssl_ca_file`'s authorities.
    VerifyCa,
    /// One that also names the user.
    VerifyFull,
}

impl Hba {
    /// Reads the file and all that it includes. An error names the file and the line.
    pub fn load(files: &dyn Files, path: &Path) -> PgResult<Hba> {
        let lines = tokens::read(files, path)?;
        let rules = lines.into_iter().map(parse::rule);
        let rules = rules.collect::<PgResult<Vec<_>>>()?;
        if rules.is_empty() {
            let path = path.display();
            let message = format!("configuration file \"{path}\" contains no entries");
            return Err(PgError::new(SqlState::CONFIG_FILE_ERROR, message));
        }
        Ok(Hba { rules })
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// The first rule that matches, or PostgreSQL's error if there is none. Names are resolved
    /// only when a rule that needs them is reached.
    pub async fn find(&self, client: &ClientInfo, is_tls: bool) -> PgResult<&Rule> {
        let mut lookups = client.address.ip().map(Lookups::of);
        for rule in self.rules.iter().filter(|it| it.concerns(client, is_tls)) {
            let is_from_there = match &mut lookups {
                Some(lookups) => rule.hosts.contain(lookups).await?,
                None => true,
            };
            if is_from_there {
                return Ok(rule);
            }
        }
        if let Some(lookups) = lookups {
            lookups.log_name();
        }
        let what = match client.database {
            Some(_) => "no pg_hba.conf entry for",
            None => "no pg_hba.conf entry for replication connection from",
        };
        Err(refusal(what, client, is_tls))
    }
}

impl Rule {
    /// Whether all but the host matches.
    pub fn concerns(&self, client: &ClientInfo, is_tls: bool) -> bool {
        let is_local = client.address == Address::Local;
        let carries = match self.transport {
            Transport::Local => is_local,
            Transport::Tcp => !is_local,
            Transport::Tls => !is_local && is_tls,
            Transport::PlainTcp => !is_local && !is_tls,
            Transport::Gss => false,
        };
        let covers = |entry: &Database| match (entry, &client.database) {
            (Database::Replication, database) => database.is_none(),
            (_, None) => false,
            (Database::SameUser, Some(database)) => *database == client.user,
            (Database::Named(name), Some(database)) => name.matches(database),
        };
        carries
            && self.databases.iter().any(covers)
            && self.users.iter().any(|name| name.matches(&client.user))
    }

    pub fn needs_tls(&self) -> bool {
        self.transport == Transport::Tls
    }
}

/// PostgreSQL's error for a client that matches a `reject`.
pub fn rejection(client: &ClientInfo, is_tls: bool) -> PgError {
    let what = match client.database {
        Some(_) => "pg_hba.conf rejects connection for",
        None => "pg_hba.conf rejects replication connection for",
    };
    refusal(what, client, is_tls)
}

fn refusal(what: &str, client: &ClientInfo, is_tls: bool) -> PgError {
    let (host, user) = (client.address.host(), &client.user);
    let database = (client.database.as_ref()).map(|name| format!(", database \"{name}\""));
    let database = database.unwrap_or_default();
    let encryption = if is_tls { "SSL" } else { "no" };
    let message =
        format!("{what} host \"{host}\", user \"{user}\"{database}, {encryption} encryption");
    PgError::fatal(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message)
}

#[cfg(test)]
mod tests;
