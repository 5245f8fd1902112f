//! `walrelay slots`: lists, creates and drops the slots of a running server.

use std::io::{self, Write};

use clap::{Args, Subcommand};
use walrelay_wire::{PgError, SqlState};

use super::adopt::Adopt;
use super::connect::{Server, fetch_status};
use super::{printable, report};
use crate::pgclient::{field, quote_literal};
use crate::settings::nearest;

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
    Create(Create),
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
}

impl Slots {
    pub async fn run(self) -> anyhow::Result<()> {
        let text = match &self.action {
            Action::List { json } => list(&self.server, *json).await?,
            Action::Create(create) => create.run(&self.server).await?,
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
        let (kind, arguments) = match &self.plugin {
            None => ("physical", format!("{name}, true")),
            Some(plugin) => {
                let database = self.database.clone().or(server.conninfo()?.dbname);
                client = server
                    .connect(Some(database.as_deref().unwrap_or("postgres")))
                    .await?;
                let plugin = quote_literal(plugin);
                (
                    "logical",
                    format!("{name}, {plugin}, false, {}", self.two_phase),
                )
            }
        };
        let sql =
            format!("SELECT slot_name, lsn FROM pg_create_{kind}_replication_slot({arguments})");
        client.on_notice(|warning| {
            let _ = writeln!(io::stderr(), "warning: {}", printable(&warning.to_string()));
        });
        let row = client.query_one(&sql).await?;
        let (name, lsn): (String, String) = (field(&row, 0)?, field(&row, 1)?);
        Ok(format!("Created {kind} slot {name} at {lsn}.\n"))
    }
}

async fn drop_slot(server: &Server, name: &str) -> anyhow::Result<String> {
    let mut client = server.connect(None).await?;
    let slots = fetch_status(&mut client).await?.slots;
    let sql = format!("SELECT pg_drop_replication_slot({})", quote_literal(name));
    let suggest = |error: PgError| match nearest(name, slots.iter().map(|slot| &*slot.name)) {
        Some(near) if error.code == SqlState::UNDEFINED_OBJECT => {
            error.with_hint(format!("Did you mean \"{near}\"?"))
        }
        _ => error,
    };
    client.query(&sql).await.map_err(suggest)?;
    Ok(format!("Dropped slot {name}.\n"))
}
