//! `walrelay slots adopt`: moves a logical slot's consumer from the upstream to the relay.
//!
//! The command creates a successor to the original slot on the relay, which can decode only from
//! that moment on. So the successor is temporary, under another name, until the consumer has
//! confirmed that position upstream: a consumer that moves too early finds no slot, where it would
//! otherwise skip changes without an error. The successor then follows the original's position and
//! never passes it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish};
use serde::Deserialize;
use walrelay_wire::{Lsn, PgError, SqlState};

use super::connect::{Server, fetch_status};
use super::printable;
use super::report::size;
use crate::backend::ConnectionKind;
use crate::node::{Position, SlotCondition, SlotStatus, Status};
use crate::pgclient::{Client, ConnectOptions, Conninfo, Row, field, quote_ident, quote_literal};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Adopt {
    /// The logical slot on the upstream
    name: String,

    /// The server that has the slot, as a connection string or URI
    #[arg(
        long,
        env = "WALRELAY_UPSTREAM",
        value_name = "CONNINFO",
        hide_env_values = true
    )]
    upstream: String,

    /// Drop the upstream's slot once the consumer has left it and gets on with the relay's
    #[arg(long, env = "WALRELAY_DROP_ORIGINAL")]
    drop_original: bool,
}

/// The upstream's row of `pg_replication_slots`.
#[derive(Deserialize)]
struct Original {
    plugin: Option<String>,
    database: Option<String>,
    temporary: bool,
    active: bool,
    confirmed_flush_lsn: Option<Position>,
    wal_status: Option<String>,
    two_phase: bool,
    #[serde(default)]
    failover: bool,
}

impl Original {
    fn confirmed(&self) -> Lsn {
        self.confirmed_flush_lsn.map_or(Lsn::INVALID, |at| at.0)
    }
}

struct Adoption<'a> {
    name: &'a str,
    upstream: Client,
    console: Client,
    /// On the relay, in the slot's database.
    relay: Client,
    progress: ProgressBar,
}

async fn read_original(upstream: &mut Client, name: &str) -> Result<Original> {
    let sql = format!(
        "SELECT pg_catalog.row_to_json(s) FROM pg_catalog.pg_replication_slots s \
         WHERE slot_name = {}",
        quote_literal(name)
    );
    let Some(row) = upstream.query(&sql).await?.pop() else {
        bail!("the upstream has no replication slot \"{name}\"");
    };
    let original: Original = serde_json::from_str(&field::<String>(&row, 0)?)?;
    let is_lost = original.wal_status.as_deref() == Some("lost");
    ensure!(!is_lost, "the upstream has invalidated slot \"{name}\"");
    ensure!(!original.temporary, "slot \"{name}\" is temporary");
    Ok(original)
}

/// What the upstream says of the slot if it is a relay itself.
async fn read_relayed(upstream: &mut Client, name: &str) -> Result<Option<SlotStatus>> {
    let json: String = match upstream.query_one("SELECT walrelay_status()").await {
        Err(error) if error.code == SqlState::UNDEFINED_FUNCTION => return Ok(None),
        row => field(&row?, 0)?,
    };
    let status: Status = serde_json::from_str(&json).context("the status of --upstream")?;
    Ok(status.slots.into_iter().find(|slot| slot.name == name))
}

/// Positions mean the same on both sides only on one timeline of one cluster.
async fn check_followed(upstream: &mut Client, relay: &Status) -> Result<()> {
    let identity = upstream.query_one("IDENTIFY_SYSTEM").await?;
    ensure!(
        field::<String>(&identity, 0)? == relay.system_id,
        "--upstream is not the cluster that the relay follows"
    );
    let (theirs, ours) = (field::<u32>(&identity, 1)?, relay.timeline);
    ensure!(
        theirs == ours,
        "--upstream is on timeline {theirs} and the relay on timeline {ours}: after a failover, \
         run this against the primary that the relay follows"
    );
    Ok(())
}

async fn connect(conninfo: &Conninfo, database: Option<&str>) -> Result<Client> {
    let options = ConnectOptions {
        database: database.map(String::from),
        parameters: vec![("search_path".into(), String::new())],
        ..ConnectOptions::new(ConnectionKind::Logical)
    };
    Ok(Client::connect(conninfo, &options).await?)
}

impl Adopt {
    pub async fn run(&self, server: &Server) -> Result<String> {
        let name = &self.name;
        let mut console = server.connect(None).await?;
        let status = fetch_status(&mut console).await?;
        ensure!(status.upstream.is_some(), "this walrelay is not a relay");
        let defaults = [("dbname", "postgres"), ("target_session_attrs", "primary")];
        let conninfo = Conninfo::with_defaults(&self.upstream, &defaults).context("--upstream")?;
        let mut upstream = connect(&conninfo, None).await?;
        check_followed(&mut upstream, &status).await?;

        let original = read_original(&mut upstream, name).await?;
        let (Some(plugin), Some(database)) = (&original.plugin, &original.database) else {
            bail!("slot \"{name}\" is physical: create one on the relay, and move its consumer");
        };
        let mut adoption = Adoption {
            name,
            upstream,
            console,
            relay: connect(&server.conninfo()?, Some(database)).await?,
            progress: ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear),
        };
        let relayed = read_relayed(&mut adoption.upstream, name).await?;
        match successor_in(&status, name) {
            // Dropping the original would drop this one too.
            Ok(ours)
                if ours.id.is_some() && relayed.as_ref().is_some_and(|slot| slot.id == ours.id) =>
            {
                bail!(
                    "the relay has this very slot already, since --upstream is itself or its twin: there is nothing to adopt"
                )
            }
            Ok(successor) => check_resumable(successor, &original)?,
            Err(_) => adoption.create_successor(&original, plugin).await?,
        }
        for table in relayed.iter().flat_map(|slot| &slot.skipped_tables) {
            adoption.skip(table).await?;
        }
        let handed_over = adoption.keep_in_step(&original).await?;
        if !self.drop_original {
            return Ok(format!(
                "The consumer has moved. The original holds the upstream's WAL until you run \
                 there: SELECT pg_drop_replication_slot({})\n",
                quote_literal(name)
            ));
        }
        adoption.drop_original(handed_over).await?;
        Ok(format!(
            "The consumer has moved, and the upstream's slot {name} is dropped.\n"
        ))
    }
}

fn successor_in<'a>(status: &'a Status, name: &str) -> Result<&'a SlotStatus> {
    let successor = status.slots.iter().find(|slot| slot.name == name);
    successor.with_context(|| format!("the relay's slot \"{name}\" was dropped"))
}

/// The successor's position. Fails if it is stopped or invalidated.
fn position(successor: &SlotStatus) -> Result<Lsn> {
    if let SlotCondition::Stopped | SlotCondition::Invalidated = successor.state {
        let (state, reason) = (successor.state.as_str(), successor.reason.as_deref());
        let reason = reason.unwrap_or_default();
        bail!("the relay's slot is {state}, so keep the consumer on the upstream: {reason}");
    }
    Ok(successor
        .lsn
        .context("the relay's slot is still being created")?
        .0)
}

/// Accepts a slot that the relay already has, as after an interrupted run, unless it differs from
/// the original or is ahead of it.
fn check_resumable(successor: &SlotStatus, original: &Original) -> Result<()> {
    let name = &successor.name;
    ensure!(
        (&successor.plugin, &successor.database) == (&original.plugin, &original.database),
        "the relay has another slot named \"{name}\": drop it first"
    );
    let (ours, theirs) = (position(successor)?, original.confirmed());
    ensure!(
        ours <= theirs,
        "the relay's slot \"{name}\" is at {ours}, ahead of the upstream's at {theirs}. If the \
         consumer has moved, there is nothing to do. If not, it would miss the changes in \
         between: drop the relay's slot and run this again"
    );
    Ok(())
}

impl Adoption<'_> {
    fn say(&self, line: String) {
        self.progress.suspend(|| println!("{line}"));
    }

    async fn wait(&self, for_what: String) {
        self.progress.set_message(for_what);
        self.progress.enable_steady_tick(POLL_INTERVAL);
        tokio::time::sleep(POLL_INTERVAL).await;
    }

    async fn create_successor(&mut self, original: &Original, plugin: &str) -> Result<()> {
        let scaffold = format!("'walrelay_adopt_{:08x}'", getrandom::u32()?);
        self.wait("Creating a slot on the relay".into()).await;
        let create = format!(
            "SELECT lsn FROM pg_create_logical_replication_slot({scaffold}, {}, true)",
            quote_literal(plugin)
        );
        let mut start: Lsn = field(&self.relay.query_one(&create).await?, 0)?;
        if original.two_phase {
            start = start.max(self.outlast_prepared(original).await?);
        }
        self.say(format!(
            "Waiting for the consumer to confirm {start} on the upstream."
        ));
        loop {
            let now = read_original(&mut self.upstream, self.name).await?;
            let behind = size(start.since(now.confirmed()));
            match (now.confirmed() >= start, now.active) {
                (true, _) => break,
                (false, true) => self.wait(format!("{behind} to go")).await,
                (false, false) => {
                    self.wait(format!("{behind} to go; it is not connected"))
                        .await
                }
            }
        }
        let name = quote_literal(self.name);
        let copy = format!("SELECT pg_copy_logical_replication_slot({scaffold}, {name}, false)");
        self.relay.query(&copy).await?;
        let drop = format!("SELECT pg_drop_replication_slot({scaffold})");
        Ok(self.relay.query(&drop).await.map(|_| ())?)
    }

    /// Has the successor skip a table that the original does. One that has since been dropped or
    /// renamed is left to the operator.
    async fn skip(&mut self, table: &str) -> Result<()> {
        let (name, literal) = (quote_literal(self.name), quote_literal(table));
        let sql = format!("SELECT walrelay_skip_table({name}, {literal})");
        let table = printable(table);
        match self.relay.query(&sql).await {
            Err(error) if error.code == SqlState::UNDEFINED_TABLE => self.say(format!(
                "The original skips {table}, but no table has that name now. If it was renamed, \
                 skip it on the relay before the consumer moves."
            )),
            skipped => _ = skipped.with_context(|| format!("could not skip {table}"))?,
        }
        Ok(())
    }

    /// Waits for the transactions that were prepared before the successor's start, which it would
    /// send a second time at their commit. Returns a position by which they have all ended.
    async fn outlast_prepared(&mut self, original: &Original) -> Result<Lsn> {
        let database = quote_literal(original.database.as_deref().unwrap_or_default());
        let sql = format!(
            "SELECT transaction FROM pg_catalog.pg_prepared_xacts WHERE database = {database}"
        );
        let mut open: Vec<Row> = self.upstream.query(&sql).await?;
        if !open.is_empty() {
            self.say("Waiting for the transactions that are prepared upstream to end.".into());
        }
        while !open.is_empty() {
            self.wait(format!("{} to go", open.len())).await;
            let now = self.upstream.query(&sql).await?;
            open.retain(|transaction| now.contains(transaction));
        }
        let end = "SELECT pg_catalog.pg_current_wal_flush_lsn()";
        Ok(field(&self.upstream.query_one(end).await?, 0)?)
    }

    /// Advances the successor after the original until the consumer takes it over, and returns its
    /// position then.
    async fn keep_in_step(&mut self, original: &Original) -> Result<Lsn> {
        let alter = format!(
            "ALTER_REPLICATION_SLOT {} (TWO_PHASE {}, FAILOVER {})",
            quote_ident(self.name),
            original.two_phase,
            original.failover
        );
        self.relay.query(&alter).await?;
        let (mut stepped, mut announced, mut lags) = (None, false, false);
        loop {
            let status = fetch_status(&mut self.console).await?;
            let ours = position(successor_in(&status, self.name)?)?;
            let before = *stepped.get_or_insert(ours);
            if is_streamed(&status, self.name) || ours > before {
                return Ok(before);
            }
            let theirs = read_original(&mut self.upstream, self.name)
                .await?
                .confirmed();
            ensure!(
                theirs >= ours,
                "the original has gone back to {theirs}, so the relay's slot would pass over \
                 changes: drop it, and run this again"
            );
            let reached = match theirs > ours {
                true => self.advance(theirs, &status).await?.unwrap_or(ours),
                false => ours,
            };
            stepped = Some(reached);
            let behind = theirs.since(reached);
            if behind > 0 && !lags {
                self.say(format!(
                    "The relay's slot is {} behind the original. A consumer that moves before it \
                     has caught up may get those changes again.",
                    size(behind)
                ));
            }
            lags = behind > 0;
            if !std::mem::replace(&mut announced, true) {
                let name = self.name;
                self.say(format!(
                    "Slot {name} is ready on the relay. Point its consumer there now."
                ));
            }
            let state = match behind {
                0 => format!("In step at {theirs}"),
                _ => format!("{} behind the original", size(behind)),
            };
            self.wait(format!("{state}; waiting for the consumer to move"))
                .await;
        }
    }

    /// Advances the successor and returns its position. `None` if the consumer has just acquired it
    /// or it is invalidated; the caller's next poll finds out which.
    async fn advance(&mut self, to: Lsn, before: &Status) -> Result<Option<Lsn>> {
        check_followed(&mut self.upstream, before).await?;
        let name = quote_literal(self.name);
        let sql = format!("SELECT end_lsn FROM pg_replication_slot_advance({name}, '{to}')");
        let row = match self.relay.query_one(&sql).await {
            Err(error) if is_overtaken(&error) => return Ok(None),
            row => row?,
        };
        ensure!(
            fetch_status(&mut self.console).await?.timeline == before.timeline,
            "the relay changed timeline while its slot was being moved, so the slot may have \
             passed changes: drop it, and run this against the new primary"
        );
        Ok(Some(field(&row, 0)?))
    }

    async fn drop_original(&mut self, handed_over: Lsn) -> Result<()> {
        loop {
            let status = fetch_status(&mut self.console).await?;
            let successor = successor_in(&status, self.name)?;
            let (ours, original) = (
                position(successor)?,
                read_original(&mut self.upstream, self.name).await?,
            );
            // The consumer's progress is the proof that the relay can serve it.
            let is_idle = successor.lag_bytes == Some(0) && is_streamed(&status, self.name);
            if original.active {
                self.wait("The original is still in use".into()).await;
            } else if ours < original.confirmed() || (ours == handed_over && !is_idle) {
                self.wait("Waiting for the consumer to confirm on the relay".into())
                    .await;
            } else {
                let drop = format!("DROP_REPLICATION_SLOT {}", quote_ident(self.name));
                return Ok(self.upstream.query(&drop).await.map(|_| ())?);
            }
        }
    }
}

fn is_streamed(status: &Status, name: &str) -> bool {
    (status.senders.iter()).any(|sender| sender.slot.as_deref() == Some(name))
        || successor_in(status, name).is_ok_and(|slot| slot.active_on().is_some())
}

fn is_overtaken(error: &PgError) -> bool {
    [
        SqlState::OBJECT_IN_USE,
        SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
    ]
    .contains(&error.code)
}
