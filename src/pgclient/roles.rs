//! Asks the upstream whether one of the relay's accounts may still log in.
//!
//! A password is tried only once the upstream is known to have it, so an account that exists only
//! in the relay causes no failed login there. An unclear answer is not reported as a finding.

use walrelay_wire::{Cause, PgError, SqlState};

use super::client::{Client, Row, field, quote_literal};
use super::connect::{ConnectOptions, Login, log_in};
use super::conninfo::{Conninfo, Host, Target};
use super::login::Learned;
use super::socket;
use super::upstream::Upstream;
use crate::auth::scram::Verifier;
use crate::auth::standing::{Bar, Finding};
use crate::auth::{Account, ScramKeys};
use crate::backend::ConnectionKind;
use crate::blocking::blocking;

/// Reports each finding as it comes. `keys` and `database` are those of a client that is logging in.
pub async fn inquire(
    upstream: &Upstream,
    account: &Account,
    keys: Option<ScramKeys>,
    database: Option<String>,
    report: impl Fn(Finding),
) {
    let conninfo = upstream.conninfo();
    let mut databases = Vec::new();
    let (named, usual) = (account.database.clone(), Some("postgres".to_owned()));
    for name in [database, named, conninfo.dbname.clone(), usual] {
        databases.extend(name.filter(|name| !databases.contains(name)));
    }
    let inquiry = Inquiry {
        upstream,
        conninfo,
        // Another host may be a deposed primary, whose roles are out of date.
        hosts: (upstream.link().host).map_or_else(|| conninfo.hosts.clone(), |host| vec![host]),
        databases,
        role: &account.name,
    };
    if account.name == conninfo.user {
        inquiry.about_own_role(account, report).await;
    } else if let Some(verifier) = &account.verifier {
        inquiry.about_other_role(verifier, keys, report).await;
    }
}

struct Inquiry<'a> {
    upstream: &'a Upstream,
    conninfo: &'a Conninfo,
    hosts: Vec<Host>,
    /// Where to try SQL connections, the likeliest first.
    databases: Vec<String>,
    role: &'a str,
}

impl Inquiry<'_> {
    /// A client of this role acts upstream with the relay's credentials, so those are tried.
    async fn about_own_role(&self, account: &Account, report: impl Fn(Finding)) {
        if let Some(verifier) = account.verifier.clone() {
            let conninfo = self.conninfo.clone();
            let same = blocking(move || Some(verifier.matches(&conninfo.own_password()?.0)));
            if let Some(same) = same.await {
                report(Finding::SamePassword(same));
            }
        }
        let physical = ConnectOptions::new(ConnectionKind::Physical);
        let login = self.try_login(&physical).await.map(Finding::Login);
        let finding = match login {
            Some(Finding::Login(Err(_))) => login,
            _ => self.look_up().await.or(login),
        };
        finding.into_iter().for_each(report);
    }

    async fn about_other_role(
        &self,
        verifier: &Verifier,
        keys: Option<ScramKeys>,
        report: impl Fn(Finding),
    ) {
        let listed = self.look_up().await;
        listed.into_iter().for_each(&report);
        if listed == Some(Finding::NoSuchRole) {
            return;
        }
        let Some((same, mut options)) = self.compare_salt(verifier).await else {
            return;
        };
        report(Finding::SamePassword(same));
        // Without `pg_roles`, only a whole login shows NOLOGIN.
        if let Some(keys) = keys.filter(|_| same && listed.is_none()) {
            let role = self.role.to_owned();
            options.login = Login::Proven { role, keys };
            if let Some(outcome) = self.try_login(&options).await {
                report(Finding::Login(outcome));
            }
        }
    }

    fn sql_options(&self) -> impl Iterator<Item = ConnectOptions> {
        let options = |name: &String| ConnectOptions {
            database: Some(name.clone()),
            parameters: vec![("search_path".into(), String::new())],
            ..ConnectOptions::new(ConnectionKind::Sql)
        };
        Vec::from_iter(self.databases.iter().map(options)).into_iter()
    }

    /// Reads `pg_roles` as the relay, which `pg_hba.conf` may admit to no database.
    async fn look_up(&self) -> Option<Finding> {
        // The limits turn `infinity` and `-infinity` into numbers.
        let sql = format!(
            "SELECT rolcanlogin::int4, CASE WHEN rolvaliduntil IS NOT NULL THEN \
             floor(greatest(0, least(1e12, extract(epoch FROM rolvaliduntil))))::int8 END \
             FROM pg_catalog.pg_roles WHERE rolname = {}",
            quote_literal(self.role)
        );
        // A poller that logs in for each call would otherwise cost a second login each time.
        if let Some(rows) = self.upstream.ask_if_kept(&self.databases[0], &sql).await {
            return listed(rows.first());
        }
        for options in self.sql_options() {
            let opened = Client::connect_among(self.conninfo, &self.hosts, Target::Any, &options);
            let mut client = match opened.await {
                Ok(client) => client,
                Err(error) if is_away(&error) => break,
                Err(_) => continue,
            };
            return listed(client.query(&sql).await.ok()?.first());
        }
        None
    }

    /// Whether the upstream's challenge has the verifier's salt, and the options that led to it.
    ///
    /// PostgreSQL draws a new salt for each new password, and shows a made-up one for a role that
    /// is gone or whose password has expired.
    async fn compare_salt(&self, verifier: &Verifier) -> Option<(bool, ConnectOptions)> {
        let physical = ConnectOptions::new(ConnectionKind::Physical);
        for host in &self.hosts {
            for mut options in self.sql_options().chain([physical.clone()]) {
                let role = self.role.to_owned();
                options.login = Login::ChallengeOnly { role };
                let asked = &options;
                let attempt =
                    |endpoint| async move { log_in(self.conninfo, host, &endpoint, asked).await };
                let same = match socket::reach(self.conninfo, host, attempt).await {
                    Ok((_, Learned::Salt(salt))) => salt == *verifier.salt(),
                    Ok((_, Learned::Md5)) => false,
                    Err(error) if is_away(&error) => break,
                    _ => continue,
                };
                return Some((same, options));
            }
        }
        None
    }

    async fn try_login(&self, options: &ConnectOptions) -> Option<Result<(), Bar>> {
        for host in &self.hosts {
            let attempt = |endpoint| async move {
                let (wire, _) = log_in(self.conninfo, host, &endpoint, options).await?;
                let started = Client::start(wire, host, endpoint, self.conninfo).await;
                match started.as_ref().map_err(|error| error.code) {
                    // Before the password is accepted, this code is pg_hba.conf's or TLS's.
                    Err(SqlState::INVALID_AUTHORIZATION_SPECIFICATION) => Ok(Err(Bar::NoLogin)),
                    // PostgreSQL checks these after it has let the role in.
                    Err(SqlState::INSUFFICIENT_PRIVILEGE | SqlState::INVALID_CATALOG_NAME) => {
                        Ok(Ok(()))
                    }
                    _ => started.map(|_| Ok(())),
                }
            };
            match socket::reach(self.conninfo, host, attempt).await {
                Ok(outcome) => return Some(outcome),
                Err(error) if error.code == SqlState::INVALID_PASSWORD => {
                    return Some(Err(Bar::Password));
                }
                Err(_) => {}
            }
        }
        None
    }
}

/// What a role's row in `pg_roles` says, or the lack of one.
fn listed(row: Option<&Row>) -> Option<Finding> {
    Some(match row {
        None => Finding::NoSuchRole,
        Some(row) => Finding::Role {
            can_log_in: field::<u8>(row, 0).ok()? == 1,
            valid_until: field(row, 1).ok(),
        },
    })
}

/// Whether another database on the same host would fare no better.
fn is_away(error: &PgError) -> bool {
    matches!(error.cause, Some(Cause::Unreachable | Cause::ServerGone))
        || error.code == SqlState::CANNOT_CONNECT_NOW
}
