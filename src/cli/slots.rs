//! `walrelay slots`: lists, creates, changes and drops the slots of a running server.

use std::io::{self, Write};

use clap::{ArgGroup, Args, Subcommand};
use walrelay_wire::{Lsn, PgError, SqlState};

use super::adopt::Adopt;
use super::connect::{Server, fetch_status, print_warning};
use super::{printable, report};
use crate::node::SlotStatus;
use crate::pgclient::{Row, field, quote_literal};
use crate::settings::nearest;

pub const WHEN_HELP: &str = "WHEN is an LSN, a time such as '2026-03-01 14:05+01' or 14:05, an age \
    such as 15min, oldest, or now.";

#[derive(Args)]
pub struct Slots {
    #[command(flatten)]
    server: Server,

    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Show each slot with its lag and what it holds
    List {
        /// Print JSON
        #[arg(long, env = "WALRELAY_JSON")]
        json: bool,
    },
    /// Create a physical slot, or with --plugin a logical one; it holds data from now on
    #[command(after_help = WHEN_HELP)]
    Create(Create),
    /// Move a logical slot that is not in use back, so that it is sent changes again
    #[command(after_help = WHEN_HELP)]
    Rewind {
        /// The slot
        name: String,

        /// Where to
        #[arg(long, env = "WALRELAY_TO", value_name = "WHEN")]
        to: String,
    },
    /// Choose tables whose changes a logical slot leaves out
    Alter(Alter),
    /// Drop a slot that is not in use, and let go of what it holds
    Drop {
        /// The slot
        name: String,
    },
    /// Move a logical slot and its consumer from the upstream to the relay, without a resync
    Adopt(Adopt),
}

#[derive(Args)]
struct Create {
    /// Lower-case letters, digits and underscores
    name: String,

    /// The output plugin: pgoutput, test_decoding or wal2json
    #[arg(short = 'P', long, env = "WALRELAY_PLUGIN")]
    plugin: Option<String>,

    /// A logical slot's database [default: the connection's, or postgres]
    #[arg(
        short,
        long,
        env = "WALRELAY_DATABASE",
        value_name = "NAME",
        requires = "plugin"
    )]
    database: Option<String>,

    /// Send prepared transactions when they are prepared
    #[arg(long, env = "WALRELAY_TWO_PHASE", requires = "plugin")]
    two_phase: bool,

    /// Start a logical slot in the past
    #[arg(long, env = "WALRELAY_AT", value_name = "WHEN", requires = "plugin")]
    at: Option<String>,
}

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
struct Alter {
    /// The slot
    name: String,

    /// Leave out this table and its partitions, whose changes the consumer then loses; can be repeated
    #[arg(
        long,
        env = "WALRELAY_SKIP_TABLE",
        value_name = "SCHEMA.TABLE",
        group = "change"
    )]
    skip_table: Vec<String>,

    /// Send this table's changes again; can be repeated
    #[arg(
        long,
        env = "WALRELAY_NO_SKIP_TABLE",
        value_name = "SCHEMA.TABLE",
        group = "change"
    )]
    no_skip_table: Vec<String>,
}

impl Slots {
    pub async fn run(self) -> anyhow::Result<()> {
        let text = match &self.action {
            Action::List { json } => list(&self.server, *json).await?,
            Action::Create(create) => create.run(&self.server).await?,
            Action::Rewind { name, to } => rewind(&self.server, name, to).await?,
            Action::Alter(alter) => return alter.run(&self.server).await,
            Action::Adopt(adopt) => adopt.run(&self.server).await?,
            Action::Drop { name } => drop_slot(&self.server, name).await?,
        };
        Ok(io::stdout().write_all(text.as_bytes())?)
    }
}

async fn list(server: &Server, json: bool) -> anyhow::Result<String> {
    let slots = fetch_status(&mut server.connect(None).await?).await?.slots;
    Ok(match json {
        true => serde_json::to_string_pretty(&slots)? + "\n",
        false => report::slots(&slots),
    })
}

impl Create {
    async fn run(&self, server: &Server) -> anyhow::Result<String> {
        let name = quote_literal(&self.name);
        let mut client = server.connect(None).await?;
        // Only to make sure that it is walrelay.
        fetch_status(&mut client).await?;
        let (kind, call) = match &self.plugin {
            None => (
                "physical",
                format!("pg_create_physical_replication_slot({name}, true)"),
            ),
            Some(plugin) => {
                client = server.connect_to(self.database.as_deref()).await?;
                let (plugin, two_phase) = (quote_literal(plugin), self.two_phase);
                let call = match self.at.as_deref().map(quote_literal) {
                    Some(at) => format!(
                        "walrelay_create_slot_at({name}, {plugin}, {at}, false, {two_phase})"
                    ),
                    None => format!(
                        "pg_create_logical_replication_slot({name}, {plugin}, false, {two_phase})"
                    ),
                };
                ("logical", call)
            }
        };
        let sql = format!("SELECT slot_name, lsn FROM {call}");
        client.on_notice(print_warning);
        let row = client.query_one(&sql).await?;
        let (name, lsn): (String, String) = (field(&row, 0)?, field(&row, 1)?);
        Ok(format!("Created {kind} slot {name} at {lsn}.\n"))
    }
}

impl Alter {
    /// Reports each table as it is done, since a later one can fail.
    async fn run(&self, server: &Server) -> anyhow::Result<()> {
        let unskipped = (self.no_skip_table.iter()).map(|table| ("unskip", "no longer", table));
        let skipped = self.skip_table.iter().map(|table| ("skip", "now", table));
        for (verb, when, table) in unskipped.chain(skipped) {
            let (name, literal) = (quote_literal(&self.name), quote_literal(table));
            let sql = format!("SELECT walrelay_{verb}_table({name}, {literal})");
            act_on(server, &self.name, &sql).await?;
            writeln!(
                io::stdout(),
                "Slot {} {when} skips {}.",
                self.name,
                printable(table)
            )?;
        }
        Ok(())
    }
}

/// Runs a statement about the slot `name`. Returns its row, and the slots as they were before.
async fn act_on(server: &Server, name: &str, sql: &str) -> anyhow::Result<(Row, Vec<SlotStatus>)> {
    let mut client = server.connect(None).await?;
    let slots = fetch_status(&mut client).await?.slots;
    let suggest = |error: PgError| match nearest(name, slots.iter().map(|slot| &*slot.name)) {
        Some(near) if near != name && error.code == SqlState::UNDEFINED_OBJECT => {
            error.with_hint(format!("Did you mean \"{near}\"?"))
        }
        _ => error,
    };
    client.on_notice(print_warning);
    let row = client.query_one(sql).await.map_err(suggest)?;
    Ok((row, slots))
}

async fn rewind(server: &Server, name: &str, to: &str) -> anyhow::Result<String> {
    let (literal, to) = (quote_literal(name), quote_literal(to));
    let sql = format!("SELECT lsn FROM walrelay_rewind_slot({literal}, {to})");
    let (row, slots) = act_on(server, name, &sql).await?;
    let lsn: Lsn = field(&row, 0)?;
    let before = slots
        .iter()
        .find(|slot| slot.name == name)
        .and_then(|slot| slot.lsn);
    Ok(match before.filter(|before| before.0 != lsn) {
        None => format!("Slot {name} stays at {lsn}, since it has confirmed nothing later.\n"),
        Some(before) => format!(
            "Rewound slot {name} from {before} to {lsn}.\n\
             A consumer that remembers its own position, as a subscription and Debezium do, must be \
             told too.\n"
        ),
    })
}

async fn drop_slot(server: &Server, name: &str) -> anyhow::Result<String> {
    let sql = format!("SELECT pg_drop_replication_slot({})", quote_literal(name));
    let (_, slots) = act_on(server, name, &sql).await?;
    let valid = || slots.iter().filter(|slot| slot.lsn.is_some());
    let database = valid()
        .find(|slot| slot.name == name)
        .and_then(|slot| slot.database.as_ref());
    let sharing = valid().filter(|slot| slot.database.as_ref() == database);
    if let Some(database) = database.filter(|_| sharing.count() == 1) {
        let database = printable(database);
        writeln!(
            io::stderr(),
            "note: the history of database {database} goes with its last slot"
        )?;
    }
    Ok(format!("Dropped slot {name}.\n"))
}
