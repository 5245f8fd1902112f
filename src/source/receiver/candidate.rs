//! A physical connection to a server that could be followed, and the commands sent on it.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use walrelay_wal::{History, Layout, PAGE_SIZE, SegmentSize};
use walrelay_wire::{Cause, Lsn, PgError, PgResult, PgVersion, SqlState, TimelineId, reply};

use super::plan::{self, Obstacle, Remote};
use crate::backend::ConnectionKind;
use crate::pgclient::{
    Client, ConnectOptions, Host, Target, Upstream, field, quote_ident, unexpected,
};

/// How long other hosts may take to answer once one has that would do.
const STRAGGLER_GRACE: Duration = Duration::from_secs(1);

pub struct Candidate {
    pub client: Client,
    pub remote: Remote,
}

impl Candidate {
    pub async fn connect(upstream: &Upstream, host: &Host) -> Result<Candidate, Obstacle> {
        let options = ConnectOptions::new(ConnectionKind::Physical);
        let hosts = std::slice::from_ref(host);
        let mut client =
            Client::connect_among(upstream.conninfo(), hosts, Target::Any, &options).await?;
        let remote = identify(&mut client).await.map_err(|o| o.at(host))?;
        Ok(Candidate { client, remote })
    }

    /// Asks all hosts at once, and takes the best of those that `accept` does.
    pub async fn choose(
        upstream: &Upstream,
        accept: impl Fn(&Remote) -> Result<(), Obstacle>,
    ) -> Result<Candidate, Obstacle> {
        let (target, accept) = (upstream.target(), &accept);
        let hosts = upstream.conninfo().hosts.iter().enumerate();
        let mut attempts: FuturesUnordered<_> = hosts
            .map(|(index, host)| async move {
                let attempt = async {
                    let candidate = Candidate::connect(upstream, host).await?;
                    let fit = candidate
                        .suits(target)
                        .and_then(|()| accept(&candidate.remote));
                    fit.map(|()| candidate)
                        .map_err(|obstacle| obstacle.at(host))
                };
                (index, attempt.await)
            })
            .collect();
        let (mut found, mut obstacles) = (Vec::new(), BTreeMap::new());
        while let Some(outcome) = match found.is_empty() {
            true => attempts.next().await,
            false => (tokio::time::timeout(STRAGGLER_GRACE, attempts.next()).await).unwrap_or(None),
        } {
            match outcome {
                (index, Ok(candidate)) => found.push((index, candidate)),
                (index, Err(obstacle)) => drop(obstacles.insert(index, obstacle)),
            }
        }
        let prefer_standby = target == Target::PreferStandby;
        let best = (found.into_iter()).min_by_key(|(index, candidate)| {
            plan::preference(&candidate.remote, prefer_standby, *index)
        });
        let best = best.map(|(_, candidate)| candidate);
        best.ok_or_else(|| Obstacle::of_all(obstacles.into_values().collect()))
    }

    pub fn suits(&self, target: Target) -> Result<(), Obstacle> {
        match self.client.mismatch(target) {
            Some(mismatch) if target != Target::PreferStandby => {
                let error = PgError::new(SqlState::UNABLE_TO_CONNECT, mismatch);
                Err(error.caused_by(Cause::Unreachable).into())
            }
            _ => Ok(()),
        }
    }

    /// The content of a timeline's history file, if the server has it.
    pub async fn history_file(&mut self, timeline: TimelineId) -> PgResult<Option<Vec<u8>>> {
        match history_file(&mut self.client, timeline).await {
            Err(error) if error.code == SqlState::UNDEFINED_FILE => Ok(None),
            content => content.map(Some),
        }
    }

    /// What the relay repeats to its own clients.
    pub async fn parameters(&mut self) -> PgResult<BTreeMap<String, String>> {
        let mut parameters = BTreeMap::new();
        for name in ["server_version", "TimeZone", "DateStyle", "IntervalStyle"] {
            let value = self.client.parameter(name);
            parameters.extend(value.map(|value| (name.to_owned(), value.to_owned())));
        }
        for name in ["server_version_num", "wal_level", "data_directory_mode"] {
            let value = show(&mut self.client, name).await?;
            parameters.extend(value.map(|value| (name.to_owned(), value)));
        }
        Ok(parameters)
    }

    /// The position from which a slot keeps WAL, if it exists. It is invalid if the slot keeps none.
    pub async fn slot(&mut self, name: &str) -> Result<Option<Lsn>, Obstacle> {
        match read_slot(&mut self.client, name).await {
            Err(error) if error.code == SqlState::FEATURE_NOT_SUPPORTED => {
                let message = format!("the upstream's replication slot \"{name}\" is logical");
                let remedy = "Set primary_slot_name to another name.";
                Err(Obstacle::refusal(message, remedy))
            }
            position => Ok(position?),
        }
    }

    pub async fn create_slot(&mut self, name: &str) -> PgResult<()> {
        let slot = quote_ident(name);
        let create = format!("CREATE_REPLICATION_SLOT {slot} PHYSICAL (RESERVE_WAL)");
        self.client.query(&create).await?;
        let host = self.client.host();
        tracing::info!("created replication slot \"{name}\" on {host}");
        Ok(())
    }

    /// Creates the slot unless it exists. Returns whether it was missing.
    pub async fn ensure_slot(&mut self, name: &str) -> Result<bool, Obstacle> {
        let is_missing = self.slot(name).await?.is_none();
        if is_missing {
            self.create_slot(name).await?;
        }
        Ok(is_missing)
    }

    /// Whether there was such a slot.
    pub async fn drop_slot(&mut self, name: &str) -> PgResult<bool> {
        let command = format!("DROP_REPLICATION_SLOT {}", quote_ident(name));
        match self.client.query(&command).await {
            Err(error) if error.code == SqlState::UNDEFINED_OBJECT => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// Opens a stream, unless the timeline ends at `from`.
    pub async fn start(
        &mut self,
        slot: Option<&str>,
        from: Lsn,
        timeline: TimelineId,
    ) -> PgResult<bool> {
        let slot = slot.map(|name| format!("SLOT {} ", quote_ident(name)));
        let slot = slot.unwrap_or_default();
        let command = format!("START_REPLICATION {slot}PHYSICAL {from} TIMELINE {timeline}");
        self.client.send_query(&command)?;
        match self.client.reply().await {
            Ok(frame) if frame.tag == b'W' => Ok(true),
            Ok(frame) if frame.tag == b'T' => self.client.finish(|_| Ok(())).await.map(|()| false),
            Ok(frame) => Err(unexpected(&frame)),
            Err(error) => Err(self.recover(error).await),
        }
    }

    /// Ends a stream from this side, which leaves the connection ready for a command.
    pub async fn stop(&mut self) -> PgResult<()> {
        reply::copy_done(self.client.out());
        loop {
            match self.client.reply().await {
                Ok(frame) if frame.tag == b'Z' => return Ok(()),
                Ok(_) => {}
                Err(error) => return Err(self.recover(error).await),
            }
        }
    }

    /// Reads what follows `error`, so that the connection can take another command.
    pub async fn recover(&mut self, error: PgError) -> PgError {
        if !error.is_fatal() {
            // A connection that fails now fails the next command too.
            let _ = self.client.finish(|_| Ok(())).await;
        }
        error
    }
}

/// A physical slot's position, which is invalid if it has none. `None` if there is no such slot.
pub async fn read_slot(client: &mut Client, name: &str) -> PgResult<Option<Lsn>> {
    let command = format!("READ_REPLICATION_SLOT {}", quote_ident(name));
    let row = client.query_one(&command).await?;
    let exists = row.first().is_some_and(Option::is_some);
    Ok(exists.then(|| field(&row, 1).unwrap_or(Lsn::INVALID)))
}

/// `None` if the server has no such setting.
pub async fn show(client: &mut Client, name: &str) -> PgResult<Option<String>> {
    match client.query_one(&format!("SHOW {name}")).await {
        Err(error) if error.code == SqlState::UNDEFINED_OBJECT => Ok(None),
        row => field(&row?, 0).map(Some),
    }
}

async fn history_file(client: &mut Client, timeline: TimelineId) -> PgResult<Vec<u8>> {
    let mut content = Vec::new();
    if timeline > TimelineId(1) {
        let command = format!("TIMELINE_HISTORY {timeline}");
        let keep = |values: &[Option<&[u8]>]| {
            content = values.get(1).copied().flatten().unwrap_or_default().into();
            Ok(())
        };
        client.query_each(&command, keep).await?;
    }
    Ok(content)
}

async fn identify(client: &mut Client) -> Result<Remote, Obstacle> {
    let reported = client.parameter("server_version").unwrap_or("unknown");
    let major = reported.split(|c: char| !c.is_ascii_digit()).next();
    let Some(version) = major.and_then(|major| major.parse::<PgVersion>().ok()) else {
        let message = format!("PostgreSQL version {reported} is not supported");
        let remedy = "This walrelay follows PostgreSQL 15, 16, 17 and 18.";
        return Err(Obstacle::refusal(message, remedy));
    };
    let page = show(client, "wal_block_size").await?;
    if let Some(page) = page.filter(|page| page.parse() != Ok(PAGE_SIZE)) {
        let message = format!("WAL pages of {page} bytes are not supported");
        let remedy = "Use a PostgreSQL that was built with the default wal_block_size.";
        return Err(Obstacle::refusal(message, remedy));
    }
    let size = show(client, "wal_segment_size").await?.unwrap_or_default();
    let Some(segment_size) = segment_size(&size) else {
        let message = format!("the server reports an invalid wal_segment_size \"{size}\"");
        return Err(PgError::new(SqlState::PROTOCOL_VIOLATION, message).into());
    };
    let row = client.query_one("IDENTIFY_SYSTEM").await?;
    let timeline = TimelineId(field(&row, 1)?);
    Ok(Remote {
        layout: Layout {
            version,
            system_id: field(&row, 0)?,
            segment_size,
        },
        history: History::parse(timeline, &history_file(client, timeline).await?)?,
        end: field(&row, 2)?,
        is_standby: client.is_standby(),
    })
}

fn segment_size(shown: &str) -> Option<SegmentSize> {
    let (count, shift) = match shown.strip_suffix("GB") {
        Some(count) => (count, 30),
        None => (shown.strip_suffix("MB")?, 20),
    };
    SegmentSize::new(u64::from(count.parse::<u16>().ok()?) << shift)
}
