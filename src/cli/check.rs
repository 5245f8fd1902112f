//! `walrelay check`: says whether databases can be relayed, and creates nothing.
//!
//! Every check runs even if an earlier one failed, so that one run lists all there is to do.

mod database;

use std::io::{self, Write};

use anyhow::ensure;
use clap::Args;
use walrelay_wire::{Cause, PgError, PgResult, Severity, SqlState};

use super::printable;
use crate::auth::Account;
use crate::auth::standing::Standing;
use crate::capture::catalog::{self, Learned};
use crate::node::CONCURRENT_SNAPSHOTS;
use crate::pgclient::{Client, Conninfo, Upstream, field, inquire, quote_ident, quote_literal};
use crate::source::receiver;

/// A few words on a part in case it has no faults, and its faults.
type Findings = PgResult<(String, Vec<PgError>)>;

#[derive(Args)]
pub struct Check {
    /// The server and role, as a connection string or URI. Without dbname, every database is checked
    #[arg(
        long,
        env = "WALRELAY_UPSTREAM",
        value_name = "CONNINFO",
        hide_env_values = true
    )]
    upstream: String,
}

/// Prints findings as they come.
#[derive(Default)]
struct Report {
    failures: usize,
}

impl Report {
    fn line(part: &str, text: &str) {
        // The exit status must tell the truth even if nobody reads this.
        let _ = writeln!(io::stdout(), "{part:<12} {}", printable(text));
    }

    fn fault(&mut self, part: &str, fault: &PgError) {
        let is_failure = fault.severity > Severity::Warning;
        self.failures += usize::from(is_failure);
        let verdict = if is_failure { "FAILED" } else { "WARNING" };
        Report::line(part, &format!("{verdict}: {}", fault.message));
        for sentence in [&fault.detail, &fault.hint].into_iter().flatten() {
            Report::line("", &format!("  {sentence}"));
        }
    }

    fn part(&mut self, part: &str, outcome: Findings) {
        match outcome {
            Ok((found, faults)) if faults.is_empty() => Report::line(part, &format!("ok: {found}")),
            Ok((_, faults)) => faults.iter().for_each(|fault| self.fault(part, fault)),
            Err(fault) => self.fault(part, &fault),
        }
    }
}

impl Check {
    pub async fn run(self) -> anyhow::Result<()> {
        let upstream = Upstream::without_receiver(Conninfo::parse(&self.upstream)?);
        let mut report = Report::default();
        let streaming = receiver::probe(&upstream).await;
        let is_reachable = !streaming.as_ref().is_err_and(|e| e.is(Cause::Unreachable));
        let streams = streaming.is_ok();
        report.part("streaming", streaming.map(|found| (found, Vec::new())));
        let mut checked = Vec::from_iter(upstream.conninfo().dbname.clone());
        if is_reachable {
            report.part("login", login(&upstream, streams).await);
            match first_connection(&upstream).await {
                Ok(client) => checked = databases(&upstream, client, &mut report).await?,
                Err(error) => report.fault("database", &error),
            }
        }
        let names = checked
            .iter()
            .map(|name| format!("\"{}\"", printable(name)));
        let (names, failures) = (Vec::from_iter(names).join(", "), report.failures);
        let (subject, noun) = match checked.len() {
            1 => (format!("database {names}"), "Database"),
            _ => ("the upstream".into(), "Databases"),
        };
        ensure!(
            failures == 0,
            "{subject} is not ready to be relayed: {failures} to fix"
        );
        let _ = writeln!(io::stdout(), "\n{noun} {names} can be relayed.");
        Ok(())
    }
}

/// A connection to the database that is named, or else to any that most servers have.
async fn first_connection(upstream: &Upstream) -> PgResult<Client> {
    let Conninfo { dbname, user, .. } = upstream.conninfo();
    let first = dbname.as_deref().unwrap_or("postgres");
    let error = match catalog::connect(upstream, first).await {
        Ok(client) => return Ok(client),
        Err(error) => refused(error, user, first),
    };
    for other in [user, "template1"].into_iter().filter(|_| dbname.is_none()) {
        if let Ok(client) = catalog::connect(upstream, other).await {
            return Ok(client);
        }
    }
    Err(error)
}

/// Checks the server and then its databases, and returns the names of those.
async fn databases(
    upstream: &Upstream,
    mut client: Client,
    report: &mut Report,
) -> PgResult<Vec<String>> {
    report.part("slots", capacity(&mut client).await);
    report.part("settings", decoding_settings(&mut client).await);
    let Conninfo { dbname, user, .. } = upstream.conninfo();
    let mut names = Vec::from_iter(dbname.clone());
    if names.is_empty() {
        // A limit of -2 marks what is left of an interrupted DROP DATABASE.
        let sql =
            "SELECT datname FROM pg_database WHERE datallowconn AND datconnlimit <> -2 ORDER BY 1";
        let rows = client.query(sql).await?;
        names = rows
            .iter()
            .map(|row| field(row, 0))
            .collect::<PgResult<_>>()?;
    }
    drop(client);
    let (learned, mut checked) = (Learned::new(None, upstream.clone()), Vec::new());
    for name in names {
        if dbname.is_none() {
            let _ = writeln!(io::stdout());
            Report::line("database", &quote_ident(&name));
        }
        match catalog::connect(upstream, &name).await {
            Ok(client) => database::check(upstream, &learned, &name, client, report).await,
            Err(error) if dbname.is_none() && is_closed_to_role(&error) => {
                Report::line("", &format!("not checked: {}", error.message));
                continue;
            }
            Err(error) => report.fault("database", &refused(error, user, &name)),
        }
        checked.push(name);
    }
    Ok(checked)
}

fn is_closed_to_role(error: &PgError) -> bool {
    matches!(
        error.code,
        SqlState::INSUFFICIENT_PRIVILEGE | SqlState::INVALID_AUTHORIZATION_SPECIFICATION
    )
}

fn unmet(message: impl Into<String>, remedy: impl Into<String>) -> PgError {
    PgError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).with_hint(remedy)
}

/// Adds the remedy to the error of a connection to a database.
fn refused(mut error: PgError, role: &str, database: &str) -> PgError {
    let (role, database) = (quote_ident(role), quote_ident(database));
    let remedy = match error.code {
        SqlState::INSUFFICIENT_PRIVILEGE if error.message.contains("database") => {
            format!("Run GRANT CONNECT ON DATABASE {database} TO {role}.")
        }
        SqlState::INSUFFICIENT_PRIVILEGE => format!("Run ALTER ROLE {role} REPLICATION."),
        SqlState::INVALID_CATALOG_NAME => "Name the database to check with dbname.".into(),
        _ if error.message.contains("pg_hba") => {
            format!("Add a line for database {database} and role {role} to pg_hba.conf.")
        }
        _ => return error,
    };
    error.hint.get_or_insert(remedy);
    error
}

/// Whether a relay without a users file would let its clients in. It asks what that would ask.
async fn login(upstream: &Upstream, streams: bool) -> Findings {
    let conninfo = upstream.conninfo();
    let role = quote_ident(&conninfo.user);
    if conninfo.own_password().is_none() {
        let message = "without a password for the upstream, a relay has no account for its clients";
        let remedy = "Give it a password, set users_file, or pass --auth trust.";
        return Err(unmet(message, remedy).with_severity(Severity::Warning));
    }
    let account = Account {
        name: conninfo.user.clone(),
        verifier: None,
        database: None,
    };
    let standing = parking_lot::Mutex::new(Standing::default());
    inquire(upstream, &account, None, None, |finding| {
        standing.lock().learn(finding)
    })
    .await;
    let now = jiff::Timestamp::now().as_second();
    if let Some((_, cause)) = standing.into_inner().refusal(&account.name, now) {
        let message = format!("clients cannot log in as role {role}: {cause}");
        return Err(unmet(
            message,
            "Give the role LOGIN and a valid password, and use that in --upstream.",
        ));
    }
    if !streams {
        let message = format!("clients can log in as role {role} only once the relay can stream");
        return Err(unmet(message, "See the fault above.").with_severity(Severity::Warning));
    }
    Ok((format!("clients can log in as role {role}"), Vec::new()))
}

/// A relay needs one slot and one WAL sender upstream, and one more of each for every snapshot that
/// it is creating.
async fn capacity(client: &mut Client) -> Findings {
    let own = quote_literal(receiver::FIRST_SLOT);
    let sql = format!(
        "SELECT current_setting('max_replication_slots')::int
                    - (SELECT count(*) FROM pg_replication_slots WHERE slot_name <> {own}),
                current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication
                    WHERE pid NOT IN (SELECT active_pid FROM pg_replication_slots
                                      WHERE slot_name = {own} AND active))"
    );
    let row = client.query_one(&sql).await?;
    let (slots, senders): (i64, i64) = (field(&row, 0)?, field(&row, 1)?);
    let (wanted, mut faults) = (1 + CONCURRENT_SNAPSHOTS as i64, Vec::new());
    for (free, setting) in [
        (slots, "max_replication_slots"),
        (senders, "max_wal_senders"),
    ] {
        let (purpose, severity) = match free {
            _ if free >= wanted => continue,
            ..=0 => ("for a relay", Severity::Error),
            1 => ("to cut a new slot's snapshot", Severity::Warning),
            _ => ("to cut several snapshots at once", Severity::Warning),
        };
        let remedy = format!(
            "Raise {setting} by {} and restart the upstream.",
            wanted - free
        );
        let fault = unmet(format!("{setting} leaves no room {purpose}"), remedy);
        faults.push(fault.with_severity(severity));
    }
    Ok((
        format!("room for {slots} slots and {senders} senders"),
        faults,
    ))
}

async fn decoding_settings(client: &mut Client) -> Findings {
    let (_, faults) = catalog::read_settings(client).await?;
    Ok((
        "wal_level and full_page_writes allow decoding".into(),
        faults,
    ))
}
