//! `walrelay check`: says whether a database can be relayed, and creates nothing.
//!
//! Every check runs even if an earlier one failed, so that one run lists all there is to do.

use std::io::{self, Write};

use anyhow::ensure;
use clap::Args;
use walrelay_values::{Encoding, OutputSettings};
use walrelay_wire::{Cause, PgError, PgResult, PgVersion, Severity, SqlState};

use super::printable;
use crate::backend::ConnectionKind;
use crate::blocking::blocking;
use crate::capture::catalog;
use crate::node::CONCURRENT_SNAPSHOTS;
use crate::pgclient::{Client, Conninfo, Upstream, field, quote_ident, quote_literal};
use crate::settings::find_zone;
use crate::source::receiver;

#[derive(Args)]
pub struct Check {
    /// The server, role and database to check, as a connection string or URI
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

    /// `found` is a few words on a part that has no faults.
    fn part(&mut self, part: &str, outcome: PgResult<(String, Vec<PgError>)>) {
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
        let conninfo = upstream.conninfo();
        let database = conninfo.dbname.as_deref().unwrap_or(&conninfo.user);
        let mut report = Report::default();

        let streaming = receiver::probe(&upstream).await;
        let is_reachable = !streaming.as_ref().is_err_and(|e| e.is(Cause::Unreachable));
        report.part("streaming", streaming.map(|found| (found, Vec::new())));
        if is_reachable {
            report.part("login", Ok(login(&upstream)));
            match catalog::connect(&upstream, database).await {
                Ok(mut client) => {
                    report.part("slots", capacity(&mut client).await);
                    report.part("settings", decoding_settings(&mut client).await);
                    report.part("snapshots", snapshots(&upstream, database).await);
                    report.part("tables", tables(&mut client).await);
                }
                Err(error) => report.fault("database", &refused(error, &conninfo.user, database)),
            }
        }
        let (name, failures) = (printable(database), report.failures);
        ensure!(
            failures == 0,
            "database \"{name}\" is not ready to be relayed: {failures} to fix"
        );
        let _ = writeln!(io::stdout(), "\nDatabase \"{name}\" can be relayed.");
        Ok(())
    }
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

/// Whether the relay's own clients would have a way to log in.
fn login(upstream: &Upstream) -> (String, Vec<PgError>) {
    let lacks_password = upstream.conninfo().own_password().is_none();
    let fault = lacks_password.then(|| {
        let message = "without a password for the upstream, a relay has no account for its clients";
        unmet(
            message,
            "Give it a password, set users_file, or pass --auth trust.",
        )
        .with_severity(Severity::Warning)
    });
    let found = format!(
        "clients can log in as role {}",
        quote_ident(&upstream.conninfo().user)
    );
    (found, Vec::from_iter(fault))
}

/// A relay needs one slot and one WAL sender upstream, and one more of each for every snapshot that
/// it is creating.
async fn capacity(client: &mut Client) -> PgResult<(String, Vec<PgError>)> {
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

async fn decoding_settings(client: &mut Client) -> PgResult<(String, Vec<PgError>)> {
    let (_, faults) = catalog::read_settings(client).await?;
    Ok((
        "wal_level and full_page_writes allow decoding".into(),
        faults,
    ))
}

/// Checks that a logical replication connection works, which the relay needs to create a snapshot.
async fn snapshots(upstream: &Upstream, database: &str) -> PgResult<(String, Vec<PgError>)> {
    let client = upstream
        .connect_primary(database, ConnectionKind::Logical)
        .await;
    client.map_err(|error| refused(error, &upstream.conninfo().user, database))?;
    Ok((
        "the role can open a logical replication connection".into(),
        Vec::new(),
    ))
}

async fn tables(client: &mut Client) -> PgResult<(String, Vec<PgError>)> {
    // The session has its own `lc_monetary`. A reader would get the one that it started with.
    let sql = "SELECT current_setting('server_version_num')::int / 10000,
                      current_setting('server_encoding'), current_setting('TimeZone'), reset_val
               FROM pg_settings WHERE name = 'lc_monetary'";
    let row = client.query_one(sql).await?;
    let version: PgVersion = field(&row, 0)?;
    let mut settings =
        OutputSettings::new(version, Encoding::from_name(&field::<String>(&row, 1)?)?);
    let values: [(_, String); 2] = [
        ("TimeZone", field(&row, 2)?),
        ("lc_monetary", field(&row, 3)?),
    ];
    let (mut faults, settings) = blocking(move || {
        let set = values.map(|(name, value)| settings.set(name, &value, "", find_zone));
        (
            Vec::from_iter(set.into_iter().filter_map(Result::err)),
            settings,
        )
    })
    .await;
    let tables = catalog::read_tables(client).await?;
    faults.extend(
        tables
            .iter()
            .flat_map(|table| catalog::obstacles(table, &settings)),
    );
    let plural = if tables.len() == 1 { "" } else { "s" };
    Ok((
        format!(
            "every column and row filter of {} table{plural} can be decoded",
            tables.len()
        ),
        faults,
    ))
}
