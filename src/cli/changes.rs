//! `walrelay changes`: prints a database's history, with no slot.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use clap::Args;

use super::connect::{Server, fetch_status, print_warning};
use super::printable;
use crate::logical::RESUME;
use crate::pgclient::{Client, quote_literal};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
#[command(after_help = super::slots::WHEN_HELP)]
pub struct Changes {
    #[command(flatten)]
    server: Server,

    /// The database, which must have a logical slot [default: the connection's, or postgres]
    #[arg(short, long, env = "WALRELAY_DATABASE", value_name = "NAME")]
    database: Option<String>,

    /// Only this table and its partitions; can be repeated
    #[arg(short, long, env = "WALRELAY_TABLE", value_name = "SCHEMA.TABLE")]
    table: Vec<String>,

    /// Where to start [default: oldest, or with --follow now]
    #[arg(long, env = "WALRELAY_FROM", value_name = "WHEN")]
    from: Option<String>,

    /// Where to end [default: now, or with --follow never]
    #[arg(long, env = "WALRELAY_TO", value_name = "WHEN")]
    to: Option<String>,

    /// Go on with new changes as they commit
    #[arg(short, long, env = "WALRELAY_FOLLOW")]
    follow: bool,

    /// Print a JSON object for each change
    #[arg(long, env = "WALRELAY_JSON")]
    json: bool,
}

/// Where the next listing starts, and the timeline that this is on.
struct Resume {
    from: String,
    timeline: String,
}

impl Changes {
    pub async fn run(self) -> anyhow::Result<()> {
        // Only to make sure that it is walrelay.
        fetch_status(&mut self.server.connect(None).await?).await?;
        let mut client = self.server.connect_to(self.database.as_deref()).await?;
        client.on_notice(print_warning);
        let start = if self.follow { "now" } else { "oldest" };
        let mut resume = Resume {
            from: self.from.clone().unwrap_or(start.into()),
            timeline: String::new(),
        };
        while let Some(next) = self.print(&mut client, resume).await? {
            resume = next;
            tokio::time::sleep(FOLLOW_INTERVAL).await;
        }
        Ok(())
    }

    fn query(&self, resume: &Resume) -> String {
        let tables = self.table.iter().map(|table| ("table", &**table));
        let options = tables
            .chain(self.json.then_some(("json", "on")))
            .chain(self.follow.then_some(("resume", &*resume.timeline)));
        let options = options.map(|(name, value)| format!(", '{name}', {}", quote_literal(value)));
        format!(
            "SELECT lsn, data FROM walrelay_read_history({}, {}{})",
            quote_literal(&resume.from),
            self.to.as_deref().map_or("NULL".into(), quote_literal),
            options.collect::<String>()
        )
    }

    /// Prints one listing. It returns as soon as the output is closed, and does not read to the end.
    async fn print(&self, client: &mut Client, resume: Resume) -> anyhow::Result<Option<Resume>> {
        client.send_query(&self.query(&resume))?;
        let (mut out, mut next) = (BufWriter::new(io::stdout().lock()), None);
        loop {
            let frame = client.reply().await?;
            match frame.tag {
                b'Z' => return Ok(out.flush().map(|()| next)?),
                b'D' => {}
                _ => continue,
            }
            let values = Client::values(&frame)?;
            let text = |at: usize| {
                String::from_utf8_lossy(values.get(at).copied().flatten().unwrap_or_default())
            };
            match text(1).strip_prefix(RESUME) {
                Some(timeline) => {
                    let (from, timeline) = (text(0).into(), timeline.into());
                    next = Some(Resume { from, timeline });
                }
                None if self.json => writeln!(out, "{}", text(1))?,
                None => writeln!(out, "{}", printable(&text(1)))?,
            }
        }
    }
}
