//! Reads a stretch of a database's history with no slot, for `walrelay changes`.
//!
//! A listing keeps nothing from being removed. One that falls behind the history fails.

use std::time::SystemTime;

use bytes::Bytes;
use walrelay_values::OutputSettings;
use walrelay_wire::replication::{PluginOption, check_options};
use walrelay_wire::{Lsn, Oid, PgError, PgResult, Severity, SqlState, TimelineId, Timestamp, Xid};

use super::history::{When, in_utc, locate, no_history};
use super::{Logical, require_database};
use crate::backend::Backend;
use crate::output::{
    Announced, Database, Format, Framing, Limits, Next, Part, Request, Selection, Stream,
};
use crate::settings::SessionSettings;
use crate::slots::refusal;

/// Starts the last row of a listing that can be taken up again. A [`Token`] follows.
pub const RESUME: &str = "resume ";

/// What a listing that is taken up again has to know of the one before it.
#[derive(Clone, Copy)]
struct Token {
    timeline: TimelineId,
    /// Where it is to end. A time of day would mean another moment if it were read again.
    until: Option<Timestamp>,
}

impl Token {
    fn parse(text: &str) -> PgResult<Token> {
        let read = || {
            let (timeline, until) = match text.split_once('@') {
                Some((timeline, until)) => (timeline, Some(Timestamp(until.parse().ok()?))),
                None => (text, None),
            };
            let timeline = TimelineId(timeline.parse().ok()?);
            Some(Token { timeline, until })
        };
        read().ok_or_else(|| {
            let message = format!("invalid value for option \"resume\": \"{text}\"");
            PgError::new(SqlState::INVALID_PARAMETER_VALUE, message)
        })
    }

    fn row(self) -> String {
        let until = self.until.map(|until| format!("@{}", until.0));
        format!("{RESUME}{}{}", self.timeline, until.unwrap_or_default())
    }
}

/// Refuses a range that could only be listed as if nothing had happened.
fn check_order(since: When, until: Option<When>) -> PgResult<()> {
    let (since, until) = match (since, until) {
        (When::Time(since), Some(When::Time(until))) if until < since => {
            (in_utc(since), in_utc(until))
        }
        (When::Position(since), Some(When::Position(until))) if until < since => {
            (since.to_string(), until.to_string())
        }
        _ => return Ok(()),
    };
    let message = format!("the end, {until}, lies before the start, {since}");
    Err(PgError::new(SqlState::INVALID_PARAMETER_VALUE, message))
}

pub struct Listing {
    stream: Option<Stream>,
    /// The row to end with, which says where a later listing goes on.
    last: Option<(Lsn, Xid, Bytes)>,
    settings: OutputSettings,
    /// No later listing can start past this yet.
    decoded: Lsn,
    /// To report once the rows before it have been returned.
    error: Option<PgError>,
    /// For the caller to take.
    pub warnings: Vec<PgError>,
}

impl Logical {
    /// The changes from `since` to `until`, or else to the present. Beside the plugin's, the options
    /// are `table`, any number of times, and `resume`, which asks for a [`RESUME`] row. Its value is
    /// empty, or the token in the row that `since` came from.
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
        let earlier = resume.as_deref().filter(|text| !text.is_empty());
        let earlier = earlier.map(Token::parse).transpose()?;
        match (earlier, since) {
            (Some(earlier), When::Position(position)) => {
                self.check_survived(earlier.timeline, position)?
            }
            _ => check_order(since, until)?,
        }
        let until = (earlier.and_then(|earlier| earlier.until).map(When::Time)).or(until);
        let database = self
            .decoded_database(name)
            .ok_or_else(|| no_history(name))?;
        // Read first, so that all that committed before it is in the history.
        let now = SystemTime::now().into();
        let (captured, reach) = match (earlier, until) {
            // One that follows without end misses nothing by lagging, so it spares the upstream.
            (Some(_), None) => self.decoded_history(database, name)?,
            _ => self.history(database, name).await?,
        };
        let from = locate(since, &captured, reach).await?;
        let end = match until {
            Some(When::Position(position)) if position > reach.until => None,
            Some(When::Time(time)) if time >= now => None,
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
        let until = match until {
            Some(When::Time(time)) => Some(time),
            _ => None,
        };
        let last = Token { timeline, until }.row();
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
            decoded: reach.until,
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
                        let (mut error, after) = (self.settings.readable(error), stream.reached());
                        // Its own hint is for a slot.
                        error.hint = (after <= self.decoded).then(|| {
                            format!("To go on, start at {after}, after this transaction.")
                        });
                        error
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
