//! `walrelay status`: the server's source, positions, senders and slots.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Context;
use clap::Args;

use super::connect::{Server, fetch_status};
use super::report::{self, Width};
use crate::node::Status;
use crate::pgclient::Client;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct ShowStatus {
    #[command(flatten)]
    server: Server,

    /// Show it again every second, until interrupted
    #[arg(short, long, env = "WALRELAY_WATCH")]
    watch: bool,

    /// Show every column, and neither wrap nor cut at 80 characters
    #[arg(long, env = "WALRELAY_WIDE")]
    wide: bool,

    /// Print JSON; with --watch, one line each time
    #[arg(long, env = "WALRELAY_JSON")]
    json: bool,
}

impl ShowStatus {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut client = None;
        self.print(&self.fetch(&mut client).await?)?;
        if !self.watch {
            return Ok(());
        }
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            match self.fetch(&mut client).await {
                Ok(status) => self.print(&status)?,
                // It answered before, so it is probably restarting.
                Err(error) => writeln!(io::stderr(), "walrelay: {error:#}")?,
            }
        }
    }

    /// Connects if need be, and keeps the connection only if it worked.
    async fn fetch(&self, kept: &mut Option<Client>) -> anyhow::Result<Status> {
        let fetch = async {
            let mut client = match kept.take() {
                Some(client) => client,
                None => self.server.connect(None).await?,
            };
            let status = fetch_status(&mut client).await?;
            *kept = Some(client);
            Ok(status)
        };
        let answer = tokio::time::timeout(ANSWER_TIMEOUT, fetch).await;
        answer.ok().context("the server does not answer")?
    }

    fn print(&self, status: &Status) -> anyhow::Result<()> {
        let width = if self.wide {
            Width::Wide
        } else {
            Width::Narrow
        };
        let text = match (self.json, self.watch) {
            (true, true) => serde_json::to_string(status)? + "\n",
            (true, false) => serde_json::to_string_pretty(status)? + "\n",
            (false, true) if io::stdout().is_terminal() => {
                format!("{CLEAR_SCREEN}{}", report::status(status, width))
            }
            (false, true) => report::status(status, width) + "\n",
            (false, false) => report::status(status, width),
        };
        Ok(io::stdout().write_all(text.as_bytes())?)
    }
}
