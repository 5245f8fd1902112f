//! How the client subcommands reach a running server.

use std::io::{self, Write};

use anyhow::{Context, anyhow};
use clap::Args;
use walrelay_wire::{PgError, SqlState};

use super::printable;
use crate::backend::ConnectionKind;
use crate::capture::catalog::ADMIN_DATABASE;
use crate::node::Status;
use crate::pgclient::{Client, ConnectOptions, Conninfo, Host, field};

#[derive(Args)]
pub struct Server {
    /// A connection string or URI; the PG* variables and ~/.pgpass fill in the rest
    /// [default: host=127.0.0.1 port=7432]
    #[arg(
        long,
        env = "WALRELAY_SERVER",
        value_name = "CONNINFO",
        hide_env_values = true,
        global = true
    )]
    server: Option<String>,
}

impl Server {
    pub fn conninfo(&self) -> anyhow::Result<Conninfo> {
        let defaults = [("host", "127.0.0.1"), ("port", "7432")];
        let text = self.server.as_deref().unwrap_or_default();
        Ok(Conninfo::with_defaults(text, &defaults)?)
    }

    /// Connects to the database that a flag names, or else to the connection's, or to `postgres`.
    pub async fn connect_to(&self, database: Option<&str>) -> anyhow::Result<Client> {
        let own = self.conninfo()?.dbname;
        (self.connect(Some(database.or(own.as_deref()).unwrap_or("postgres")))).await
    }

    /// Connects to `database`, or without one to the admin console.
    pub async fn connect(&self, database: Option<&str>) -> anyhow::Result<Client> {
        let mut options = ConnectOptions::new(ConnectionKind::Sql);
        options.database = Some(database.unwrap_or(ADMIN_DATABASE).to_owned());
        options.parameters = vec![("client_encoding".into(), "UTF8".into())];
        let conninfo = self.conninfo()?;
        match Client::connect(&conninfo, &options).await {
            Err(error) if database.is_none() && error.code == SqlState::INVALID_CATALOG_NAME => {
                Err(not_walrelay(&conninfo.hosts[0]))
            }
            connected => Ok(connected?),
        }
    }
}

pub async fn fetch_status(client: &mut Client) -> anyhow::Result<Status> {
    let json: String = match client.query_one("SELECT walrelay_status()").await {
        Err(error) if error.code == SqlState::UNDEFINED_FUNCTION => {
            return Err(not_walrelay(client.host()));
        }
        row => field(&row?, 0)?,
    };
    serde_json::from_str(&json)
        .context("the server's status is not in a form that this version knows")
}

/// The error for a server that is not walrelay. The `PG*` variables often name a real database,
/// whose slots must be left alone.
fn not_walrelay(host: &Host) -> anyhow::Error {
    anyhow!("the server at {host} is not walrelay: check --server, PGHOST and PGPORT")
}

pub fn print_warning(warning: &PgError) {
    let _ = writeln!(io::stderr(), "warning: {}", printable(&warning.to_string()));
}

/// Runs a client subcommand to its end.
pub fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(command)
}
