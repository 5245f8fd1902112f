//! The checks of one database. They run the code that its slots and their readers would.

use foldhash::HashSet;
use walrelay_values::filter::Filter;
use walrelay_values::relation::Relation;
use walrelay_values::{Encoding, OutputSettings};
use walrelay_wire::{Oid, PgError, PgResult, Severity, SqlState};

use super::{Findings, Report, refused, unmet};
use crate::backend::ConnectionKind;
use crate::capture::catalog::{self, ADMIN_DATABASE, Defaults, Learned, Reader};
use crate::output::FilterSession;
use crate::pgclient::{Client, Upstream, field};

pub(super) async fn check(
    upstream: &Upstream,
    learned: &Learned,
    database: &str,
    mut client: Client,
    report: &mut Report,
) {
    if database == ADMIN_DATABASE {
        let message =
            format!("a client that asks for database \"{database}\" gets the relay's console");
        let fault = unmet(
            message,
            "Rename the database if it is to have logical slots.",
        );
        // Nobody asked about this one in particular.
        let is_named = upstream.conninfo().dbname.is_some();
        let severity = if is_named {
            Severity::Error
        } else {
            Severity::Warning
        };
        report.fault("name", &fault.with_severity(severity));
    }
    report.part("snapshots", snapshots(upstream, database).await);
    let reader = match describe(&mut client, database).await {
        Ok(reader) => reader,
        Err(error) => return report.fault("encoding", &error),
    };
    report.part("encoding", encoding(learned, reader).await);
    report.part("readers", readers(upstream, learned, reader).await);
    report.part(
        "tables",
        tables(upstream, &mut client, learned, reader).await,
    );
}

async fn describe<'a>(client: &mut Client, database: &'a str) -> PgResult<Reader<'a>> {
    let sql = "SELECT current_setting('server_version_num')::int / 10000, getdatabaseencoding()";
    let row = client.query_one(sql).await?;
    let major: String = field(&row, 0)?;
    let unsupported = |_| {
        let message = format!("PostgreSQL version {major} is not supported");
        PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
    };
    Ok(Reader {
        version: major.parse().map_err(unsupported)?,
        encoding: Encoding::from_name(&field::<String>(&row, 1)?)?,
        database,
        role: "",
    })
}

/// The relay needs a logical replication connection to create a snapshot.
async fn snapshots(upstream: &Upstream, database: &str) -> Findings {
    let client = upstream
        .connect_primary(database, ConnectionKind::Logical)
        .await;
    client.map_err(|error| refused(error, &upstream.conninfo().user, database))?;
    Ok((
        "the role can open a logical replication connection".into(),
        Vec::new(),
    ))
}

async fn encoding(learned: &Learned, reader: Reader<'_>) -> Findings {
    let server = reader.encoding;
    if server == Encoding::SQL_ASCII {
        let message =
            "SQL_ASCII lets in text that is not UTF-8, which stops a reader that asks for UTF8";
        let remedy = "It does so on PostgreSQL too. Store only UTF-8, or read with client_encoding SQL_ASCII.";
        return Err(unmet(message, remedy).with_severity(Severity::Warning));
    }
    let maps = learned
        .maps(reader.database, (server, Encoding::UTF8))
        .await;
    maps.map_err(|error| {
        error.with_detail("No client that reads UTF8, as JDBC does, could read this database.")
    })?;
    let found = match server {
        Encoding::UTF8 => "UTF8".into(),
        _ => format!("{server}, which can be read as UTF8"),
    };
    Ok((found, Vec::new()))
}

/// Tries each value that the server, the database or a role gives to a reader's setting.
async fn readers(upstream: &Upstream, learned: &Learned, reader: Reader<'_>) -> Findings {
    let mut faults = Vec::new();
    for value in Defaults::survey(upstream, reader.database).await? {
        let is_money = value.0 == "lc_monetary";
        match learned.settings(reader, std::slice::from_ref(&value)).await {
            Ok(settings) if is_money && !settings.knows_money() => {
                let message = format!(
                    "the format of money in locale \"{}\" cannot be learned",
                    value.1
                );
                faults.push(unmet(
                    message,
                    "Give the slots' readers another lc_monetary.",
                ));
            }
            outcome => faults.extend(outcome.err()),
        }
    }
    Ok((
        "the time zone and formats of every role can be printed".into(),
        faults,
    ))
}

async fn tables(
    upstream: &Upstream,
    client: &mut Client,
    learned: &Learned,
    reader: Reader<'_>,
) -> Findings {
    let settings = learned.settings(reader, &[]).await?;
    let tables = catalog::read_tables(client).await?;
    let obstacles = tables
        .iter()
        .flat_map(|table| catalog::obstacles(table, &settings));
    let defaults = tables
        .iter()
        .flat_map(|table| unprintable_defaults(table, &settings));
    let sql = "SELECT oid FROM pg_database WHERE datname = current_database()";
    let oid = Oid(field(&client.query_one(sql).await?, 0)?);
    let open = async || FilterSession::open(upstream, reader.database, oid).await;
    let faults = obstacles
        .chain(refused_filters(open, &tables, &settings).await?)
        .chain(defaults)
        .map(|fault| settings.readable(fault));
    let (count, plural) = (tables.len(), if tables.len() == 1 { "" } else { "s" });
    let found = format!("every column and row filter of {count} table{plural} can be decoded");
    Ok((found, faults.collect()))
}

/// The row filters that the upstream would evaluate for no row. Equal ones are tried once.
async fn refused_filters(
    open: impl AsyncFn() -> PgResult<FilterSession>,
    tables: &[Relation],
    settings: &OutputSettings,
) -> PgResult<Vec<PgError>> {
    let (mut kept, mut passed, mut faults) = (None, HashSet::default(), Vec::new());
    for table in tables {
        for terms in &table.publications {
            let table = table.ancestor(terms.level);
            // One that cannot even be put as a question is among the obstacles.
            let Some(Ok(filter)) = Filter::of(terms, table, settings) else {
                continue;
            };
            if passed.contains(&filter.question().key()) {
                continue;
            }
            let mut session = match kept.take() {
                Some(session) => session,
                None => open().await?,
            };
            match session.rehearse(filter.question()).await? {
                Some(cause) => faults.push(with_remedy(Filter::refusal(terms, table, &cause))),
                None => drop(passed.insert(filter.question().key())),
            }
            kept = (!session.is_worn()).then_some(session);
        }
    }
    Ok(faults)
}

fn with_remedy(error: PgError) -> PgError {
    let remedy = match error.code {
        SqlState::INSUFFICIENT_PRIVILEGE => "Grant the relay's role EXECUTE on that function.",
        _ => "Rewrite the filter with ALTER PUBLICATION.",
    };
    error.with_hint(remedy)
}

/// Only warnings, since it takes an option of one plugin to be sent a default.
fn unprintable_defaults(table: &Relation, settings: &OutputSettings) -> Vec<PgError> {
    let columns = table.columns.iter();
    let faults = columns.filter_map(|column| table.default_text(column, settings).err());
    faults
        .map(|fault| fault.with_severity(Severity::Warning))
        .collect()
}
