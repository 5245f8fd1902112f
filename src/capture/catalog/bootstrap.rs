//! Reads a database's catalogs over SQL, as any role that may connect to it.
//!
//! The rows are read at no particular WAL position. They become exact by replaying over them
//! every catalog change since a redo pointer, because a change writes whole rows and changes to
//! one row commit in order. Two conditions make that sound: whoever wrote before the redo pointer
//! had ended when the rows were read, and the replay has passed the position after the reading.

mod images;

use std::borrow::Cow;
use std::time::Duration;

use walrelay_values::relation::{Missing, Relation};
use walrelay_wal::PAGE_SIZE;
use walrelay_wire::{Lsn, Oid, PgError, PgResult, PgVersion, SqlState, TimelineId, Xid};

use super::checks;
use super::history::{CatalogFile, CatalogState, Step};
use super::missing;
use super::resolver::Resolver;
use super::rows::{Attribute, Row, Table};
use super::store::{Base, Facts};
use super::types::Allowance;
use crate::backend::ConnectionKind;
use crate::blocking::blocking;
use crate::pgclient::{Client, LinkState, Upstream, field};
use crate::storage::wal::{Holder, Log, Pin};

/// An attempt fails only if a catalog is rewritten, or the upstream fails over, while it runs.
const ATTEMPTS: usize = 10;
const LONGEST_POLL: Duration = Duration::from_millis(500);

/// What reading catalogs needs besides the settings of [`Upstream::connect`], whatever the role and
/// the database have set. Above all, a column's default is printed and parsed again, and must come
/// out the same. Settings that a server lacks are left out.
const SESSION: &str = "SELECT set_config(name, value, false) FROM pg_settings JOIN (VALUES
        ('array_nulls', 'on'), ('bytea_output', 'hex'), ('DateStyle', 'ISO, YMD'),
        ('extra_float_digits', '3'), ('IntervalStyle', 'postgres'), ('lc_monetary', 'C'),
        ('quote_all_identifiers', 'off'), ('xmloption', 'content'),
        ('exit_on_error', 'off'),
        ('synchronous_commit', 'local'), ('transaction_timeout', '0')
    ) AS own (name, value) USING (name)";

/// What a database's catalog history starts from.
pub struct Seed {
    pub database: Oid,
    /// Where replay starts.
    pub redo: Lsn,
    /// From here on the replayed catalogs are exact. The log has reached it.
    pub lsn: Lsn,
    /// Keeps the WAL from `redo` on.
    pub pin: Pin,
    pub base: Base,
    pub upstream: Upstream,
}

/// Reads a database's catalogs. It first waits for the upstream's transactions that have written.
/// Drop the future to cancel.
pub async fn bootstrap(upstream: &Upstream, database: &str, log: &Log) -> PgResult<Seed> {
    let mut client = connect(upstream, database).await?;
    let mut unusable = None;
    for _ in 0..ATTEMPTS {
        match attempt(&mut client, upstream, log, unusable).await? {
            Attempt::Read(seed) => return Ok(*seed),
            Attempt::Spoilt => {}
            Attempt::LacksImages { redo } => unusable = Some(redo),
        }
    }
    let message =
        format!("the catalogs of database \"{database}\" kept moving while they were read");
    Err(PgError::new(SqlState::OBJECT_IN_USE, message).with_hint("Try again."))
}

/// Waits for the end of every transaction that has written so far, and returns a position after it.
pub async fn running_ended(upstream: &Upstream, database: &str) -> PgResult<Lsn> {
    let mut client = connect(upstream, database).await?;
    await_writers(&mut client).await?;
    flushed_position(&mut client).await
}

/// Connects to the primary, in the way that reading catalogs needs.
pub async fn connect(upstream: &Upstream, database: &str) -> PgResult<Client> {
    let mut client = upstream.connect(database, ConnectionKind::Sql).await?;
    if client.is_standby() {
        client = upstream
            .connect_primary(database, ConnectionKind::Sql)
            .await
            .map_err(|cause| {
                let message =
                    "a logical slot cannot be created while the relay reaches only a standby";
                PgError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                    .with_detail(format!("{}.", cause.message))
                    .with_hint("List the primary among the hosts of --upstream.")
            })?;
    }
    client.query(SESSION).await?;
    Ok(client)
}

enum Attempt {
    Read(Box<Seed>),
    Spoilt,
    /// Since this redo pointer, a catalog was changed while `full_page_writes` was off.
    LacksImages {
        redo: Lsn,
    },
}

/// Starts from a checkpoint whose redo pointer is past `unusable`.
async fn attempt(
    client: &mut Client,
    upstream: &Upstream,
    log: &Log,
    unusable: Option<Lsn>,
) -> PgResult<Attempt> {
    let (pin, checkpoint) = pin_redo_pointer(client, log, unusable).await?;
    let files = catalog_files(client).await?;
    let sql = "SELECT oid, pg_current_wal_insert_lsn(), \
               ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int8 \
               FROM pg_database WHERE datname = current_database()";
    let row = client.query_one(sql).await?;
    let (database, files_from) = (Oid(field(&row, 0)?), field(&row, 1)?);
    let timeline = TimelineId(field(&row, 2)?);

    await_writers(client).await?;
    let mut state = read_rows(client).await?;
    if catalog_files(client).await? != files {
        return Ok(Attempt::Spoilt);
    }
    let lsn = flushed_position(client).await?;
    if !await_log(client, upstream, log, timeline, lsn).await? {
        return Ok(Attempt::Spoilt);
    }
    if !checkpoint.full_page_writes {
        let (log, redo) = (log.clone(), checkpoint.redo);
        let files: Vec<_> = files.iter().map(|(file, _)| *file).collect();
        if !blocking(move || images::are_complete(&log, redo..lsn, database, &files)).await? {
            return Ok(Attempt::LacksImages { redo });
        }
    }

    files
        .into_iter()
        .for_each(|(file, table)| state.apply(Step::Track(file, table)));
    state.apply(Step::Redo(pin.lsn()));
    state.apply(Step::ShelvedFrom(pin.lsn()));
    let facts = Facts {
        database,
        files_from,
        exact_from: lsn,
    };
    let base = Base::new(facts, Lsn::INVALID, state);
    Ok(Attempt::Read(Box::new(Seed {
        database,
        redo: pin.lsn(),
        lsn,
        pin,
        base,
        upstream: upstream.clone(),
    })))
}

/// Pauses between polls, briefly at first.
struct Backoff(Duration);

impl Backoff {
    fn new() -> Backoff {
        Backoff(Duration::from_millis(2))
    }

    async fn pause(&mut self) {
        tokio::time::sleep(self.0).await;
        self.0 = LONGEST_POLL.min(self.0 * 3 / 2);
    }
}

/// The upstream's latest checkpoint.
pub struct LastCheckpoint {
    redo: Lsn,
    /// As it was when the checkpoint began.
    full_page_writes: bool,
}

/// The upstream's latest checkpoint, and its present settings that rule out decoding.
pub async fn read_settings(client: &mut Client) -> PgResult<(LastCheckpoint, Vec<PgError>)> {
    let sql = "SELECT redo_lsn, current_setting('wal_level') = 'logical', \
               current_setting('full_page_writes')::bool, full_page_writes, \
               current_setting('block_size') \
               FROM pg_control_checkpoint()";
    let row = client.query_one(sql).await?;
    let checkpoint = LastCheckpoint {
        redo: field(&row, 0)?,
        full_page_writes: field::<char>(&row, 3)? == 't',
    };
    let mut faults = Vec::from_iter(check_block_size(field(&row, 4)?).err());
    faults.extend((field::<char>(&row, 1)? != 't').then(checks::wal_level));
    faults.extend((field::<char>(&row, 2)? != 't').then(checks::full_page_writes));
    Ok((checkpoint, faults))
}

/// The WAL does not say how large a page is, and an image's hole is known only from that size.
/// Physical consumers are not affected, since the relay passes records on unread.
fn check_block_size(bytes: u64) -> PgResult<()> {
    if bytes == PAGE_SIZE {
        return Ok(());
    }
    let message = format!(
        "logical decoding in a relay requires \"block_size\" = {PAGE_SIZE}, and the upstream has {bytes}"
    );
    let hint = "Only physical consumers can use a relay of this build of PostgreSQL.";
    Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message).with_hint(hint))
}

/// The tables of the database as they are now, without following them.
pub async fn read_tables(client: &mut Client) -> PgResult<Vec<Relation>> {
    let state = read_rows(client).await?;
    Ok(resolver().build(&state, Xid::INVALID, |builder| {
        let classes = builder.view.all();
        classes
            .filter_map(|class| checks::decoded_table(builder, class))
            .collect()
    }))
}

/// The version decides only about partitioned tables' keys, which nothing here looks at.
fn resolver() -> Resolver {
    Resolver::new(PgVersion::V18)
}

/// Checks the upstream's settings, and pins its latest checkpoint's redo pointer. Waits for another
/// checkpoint if that one is `unusable`, or its WAL is gone.
async fn pin_redo_pointer(
    client: &mut Client,
    log: &Log,
    unusable: Option<Lsn>,
) -> PgResult<(Pin, LastCheckpoint)> {
    let pin = log.pin_at_least(Lsn::INVALID, Holder::Decoder);
    let (mut backoff, mut logged) = (Backoff::new(), false);
    loop {
        let (checkpoint, faults) = read_settings(client).await?;
        if let Some(fault) = faults.into_iter().next() {
            return Err(fault);
        }
        let redo = checkpoint.redo;
        let reason = if redo < pin.lsn() {
            "the relay lacks the WAL since its last one; run CHECKPOINT there, or raise the \
             relay's max_wal_size"
        } else if unusable == Some(redo) {
            "a catalog was changed since its last one while full_page_writes was off; run \
             CHECKPOINT there"
        } else {
            pin.advance(redo);
            return Ok((pin, checkpoint));
        };
        if !std::mem::replace(&mut logged, true) {
            tracing::warn!(%redo, "a new slot waits for the upstream's next checkpoint, because {reason}");
        }
        backoff.pause().await;
    }
}

async fn catalog_files(client: &mut Client) -> PgResult<Vec<(CatalogFile, Table)>> {
    let calls = Table::ALL
        .iter()
        .map(|table| format!("coalesce(pg_relation_filenode({}), 0)", table.oid()));
    let row = client
        .query_one(&format!("SELECT {}", Vec::from_iter(calls).join(", ")))
        .await?;
    let file = |(index, &table): (usize, &Table)| {
        Ok((CatalogFile::of(table, Oid(field(&row, index)?)), table))
    };
    let files = Table::ALL.iter().enumerate().map(file);
    let mut files: Vec<_> = files.collect::<PgResult<_>>()?;
    files.retain(|(file, _)| file.number != Oid(0));
    Ok(files)
}

/// Returns once every transaction that has an xid now has ended.
async fn await_writers(client: &mut Client) -> PgResult<()> {
    let newest: u64 = field(&client.query_one("SELECT pg_current_xact_id()").await?, 0)?;
    let mut backoff = Backoff::new();
    loop {
        let row = client
            .query_one("SELECT pg_snapshot_xmin(pg_current_snapshot())")
            .await?;
        if field::<u64>(&row, 0)? > newest {
            return Ok(());
        }
        backoff.pause().await;
    }
}

/// The upstream's insert position. The empty commit after it has the WAL writer flush that far.
async fn flushed_position(client: &mut Client) -> PgResult<Lsn> {
    let sql = "SELECT pg_current_wal_insert_lsn(), pg_current_xact_id()";
    field(&client.query_one(sql).await?, 0)
}

/// Waits until the log holds `lsn` as this server wrote it. False if it has left that timeline.
///
/// The rows may show commits that were not durable yet. A crash would undo those, and would
/// also end this connection, so it must still answer afterwards.
async fn await_log(
    client: &mut Client,
    upstream: &Upstream,
    log: &Log,
    timeline: TimelineId,
    lsn: Lsn,
) -> PgResult<bool> {
    let mut flushes = log.subscribe();
    loop {
        let reached =
            flushes.wait_for(|flushed| (flushed.timeline, flushed.record_end) >= (timeline, lsn));
        let reached = async { reached.await.map(|flushed| flushed.timeline) };
        let reached = tokio::time::timeout(LONGEST_POLL, reached).await;
        client.query("").await?;
        if let Ok(reached) = reached {
            return Ok(reached.is_ok_and(|reached| reached == timeline));
        }
        let link = upstream.link();
        if let (LinkState::Refused, Some(cause)) = (link.state, link.error) {
            let message =
                "a logical slot cannot be created while the relay is not following its upstream";
            return Err(
                PgError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                    .with_detail(cause.to_string()),
            );
        }
    }
}

async fn read_rows(client: &mut Client) -> PgResult<CatalogState> {
    let mut state = CatalogState::default();
    let mut defaults: Vec<(Attribute, Vec<u8>)> = Vec::new();
    // The columns come first, since they say which columns this version's catalogs have.
    let others = Table::ALL
        .iter()
        .filter(|table| **table != Table::Attribute && !table.is_toast());
    for &table in [Table::Attribute].iter().chain(others) {
        let sql = select(&state, table);
        let each = |texts: &[Option<&[u8]>]| {
            let row =
                table.row_from_text(texts.iter().map(|text| text.map(Cow::from)).collect())?;
            if let (Row::Attribute(attribute), Some(Some(text))) = (&row, texts.last()) {
                defaults.push((attribute.clone(), text.to_vec()));
            }
            state.seed(row);
            Ok(())
        };
        client.query_each(&sql, each).await?;
    }
    let (mut learner, mut resolver) = (missing::Learner::default(), resolver());
    for (mut attribute, text) in defaults {
        let ty = resolver.build(&state, Xid::INVALID, |builder| {
            builder.column_type(&attribute, &mut Allowance::default())
        });
        let stored = learner.stored_form(client, ty.as_deref(), text).await?;
        attribute.attmissingval = stored.map_or(Missing::Unknown, Missing::Value);
        state.seed(Row::Attribute(attribute));
    }
    Ok(state)
}

/// The query for [`Table::columns`].
fn select(state: &CatalogState, table: Table) -> String {
    let present: Vec<_> = state
        .view(Xid::INVALID)
        .under::<Attribute>(table.oid())
        .collect();
    let expression = |&column: &&'static str| match column {
        "attmissingval" => "array_to_string(attmissingval, '')",
        "typoutput" => "typoutput::oid",
        "typmodout" => "typmodout::oid",
        "typsend" => "typsend::oid",
        "prosrc" => "CASE WHEN prolang IN (12, 13) THEN prosrc END",
        _ if present.is_empty() || present.iter().any(|known| known.attname == column) => column,
        _ => "NULL",
    };
    let list = Vec::from_iter(table.columns().iter().map(expression)).join(", ");
    match table {
        // No definition needs the columns of users' indexes, sequences and TOAST tables.
        Table::Attribute => format!(
            "SELECT {list} FROM pg_attribute WHERE attnum > 0 AND NOT EXISTS (SELECT FROM pg_class \
             WHERE oid = attrelid AND oid >= {} AND relkind IN ('i', 'I', 'S', 't'))",
            Oid::FIRST_USER
        ),
        // The catalog itself is for superusers.
        Table::Role => format!("SELECT {list} FROM pg_roles"),
        _ => format!("SELECT {list} FROM {}", table.name()),
    }
}
