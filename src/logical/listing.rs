//! Reads a stretch of a database's history with no slot, for `walrelay changes`.
//!
//! A listing keeps nothing from being removed. One that falls behind the history fails.

use std::time::SystemTime;

use bytes::Bytes;
use walrelay_values::OutputSettings;
use walrelay_wire::replication::{PluginOption, check_options};
use walrelay_wire::{Lsn, Oid, PgError, PgResult, Severity, SqlState, TimelineId, Timestamp, Xid};

use super::history::{When, locate, no_history};
use super::{Logical, require_database};
use crate::backend::Backend;
use crate::output::{
    Announced, Database, Format, Framing, Limits, Next, Part, Request, Selection, Stream,
};
use crate::settings::SessionSettings;
use crate::slots::refusal;

/// Starts the last row of a listing that can be taken up again. Its timeline follows.
pub const RESUME: &str = "resume ";

pub struct Listing {
    stream: Option<Stream>,
    /// The row to end with, which says where a later listing goes on.
    last: Option<(Lsn, Xid, Bytes)>,
    settings: OutputSettings,
    /// To report once the rows before it have been returned.
    error: Option<PgError>,
    /// For the caller to take.
    pub warnings: Vec<PgError>,
}

impl Logical {
    /// The changes from `since` to `until`, or else to the present. Beside the plugin's, the options
    /// are `table`, any number of times, and `resume`, which asks for a [`RESUME`] row. Its value is
    /// empty, or the timeline in the row that `since` came from.
    pub async fn list(
        &self,
        (since, until): (When, Option<When>),
        mut options: Vec<PluginOption>,
        backend: &Backend,
        session: &SessionSettings,
    ) -> PgResult<Listing> {
        check_options(&options)?;
        let name = require_database(backend.client.database.as_deref())?;
        let timeline = self.await_switch().await;
        let mut take = |wanted: &str| -> Vec<String> {
            let taken = options.extract_if(.., |(name, _)| name == wanted);
            taken.map(|(_, value)| value.unwrap_or_default()).collect()
        };
        let (tables, resume) = (take("table"), take("resume").pop());
        let earlier = resume.as_ref().and_then(|text| text.parse().ok());
        if let (Some(earlier), When::Position(position)) = (earlier, since) {
            self.check_survived(TimelineId(earlier), position)?;
        }
        let database = self
            .decoded_database(name)
            .ok_or_else(|| no_history(name))?;
        let (captured, reach) = self.history(database, name).await?;
        let from = locate(since, &captured, reach).await?;
        let end = match until {
            Some(When::Position(position)) if position > reach.until => None,
            Some(When::Time(time)) if time >= SystemTime::now().into() => None,
            Some(When::Time(time)) => Some(When::Time(Timestamp(time.0 + 1))),
            until => until,
        };
        let before = match end {
            Some(end) => locate(end, &captured, reach).await?,
            // The listing ends with the error that says why no more was decoded.
            None if captured.coverage.is_lost() => Lsn::MAX,
            None => reach.until,
        };
        let encoding = captured.coverage.encoding;
        let settings = (self.listing_settings(encoding, backend, session)).await?;
        let (mut selection, mut warnings) = (Selection::default(), Vec::new());
        for text in tables {
            let table = self.table_name(&text, database, &settings).await?;
            if table.oid.is_none() && earlier.is_none() {
                let message = format!("no table has the name {text} now");
                warnings.push(
                    PgError::new(SqlState::WARNING, message).with_severity(Severity::Warning),
                );
            }
            selection.listed.push(table);
        }
        let format = Format::listing(Request {
            plugin: String::new(),
            options,
            version: self.0.log.layout().version,
            is_relayed: self.0.defaults.is_some(),
            settings: settings.clone(),
            framing: Framing::Rows,
            two_phase: false,
            selection,
        })?;
        let limits = Limits {
            before,
            ..Limits::from(from, from)
        };
        let last = format!("{RESUME}{timeline}");
        Ok(Listing {
            stream: Some(Stream::new(
                &self.0.renderings,
                &captured.log,
                Database {
                    oid: database,
                    name: name.into(),
                },
                format,
                limits,
            )?),
            last: (resume.is_some() && end.is_none()).then(|| (before, Xid::INVALID, last.into())),
            settings,
            error: None,
            warnings,
        })
    }

    /// The database of this name that has slots. One that was dropped counts only if it has no
    /// successor.
    fn decoded_database(&self, name: &str) -> Option<Oid> {
        let slots = self.0.slots.list();
        let own = slots.iter().filter_map(|info| {
            let slot = info
                .state
                .logical()
                .filter(|_| info.state.position().is_some())?;
            let is_named = self.belongs_to(slot, name);
            is_named.then(|| (self.is_orphan(&info.state), slot.database))
        });
        own.min().map(|(_, database)| database)
    }

    fn check_survived(&self, timeline: TimelineId, position: Lsn) -> PgResult<()> {
        match self.0.log.history().end_of(timeline) {
            Some(fork) if position > fork.at => Err(refusal(format!(
                "a failover has undone the changes after {}",
                fork.at
            ))
            .with_hint("List the changes from that position again.")),
            _ => Ok(()),
        }
    }
}

impl Listing {
    /// A bounded batch of rows, or `None` at the end.
    pub async fn next(&mut self) -> PgResult<Option<Vec<(Lsn, Xid, Bytes)>>> {
        self.error.take().map_or(Ok(()), Err)?;
        while let Some(stream) = &mut self.stream {
            match stream.next().await? {
                Next::Waiting => stream.changed().await,
                Next::CaughtUp | Next::AtLimit => self.stream = None,
                Next::Chunk(chunk) => {
                    let mut rows = Vec::new();
                    chunk.output.deliver(&mut Announced::default(), |part| {
                        if let Part::Messages(mut framed) = part {
                            rows.extend(std::iter::from_fn(|| Framing::split_row(&mut framed)));
                        }
                    });
                    self.error = chunk.error.clone().map(|error| {
                        let after = stream.reached();
                        let hint = format!(
                            "List other tables, or start at {after}, after this transaction."
                        );
                        self.settings.readable(error).with_hint(hint)
                    });
                    return Ok(Some(rows));
                }
            }
        }
        Ok(self
            .last
            .take()
            .map(|row| vec![row])
            .or_else(|| (!self.warnings.is_empty()).then(Vec::new)))
    }
}
