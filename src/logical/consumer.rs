//! A logical slot that is being read, by a stream or by an SQL function.

use std::sync::Arc;

use tokio::sync::watch;
use walrelay_values::OutputSettings;
use walrelay_wire::replication::PluginOption;
use walrelay_wire::{Lsn, Oid, PgError, PgResult, SqlState, TimelineId};

use super::skipping::Terms;
use super::{Logical, settings};
use crate::audit::audit;
use crate::backend::Backend;
use crate::capture::decode::{Captured, Decoder, View};
use crate::output::{
    Announced, Chunk, Database, Delay, Format, Framing, Limits, Next, Part, Request, Stream,
};
use crate::settings::SessionSettings;
use crate::slots::{AcquiredSlot, refusal};
use crate::stats::SlotStats;
use crate::storage::changelog::{ReadError, Reads};

/// What a reader asks of a slot.
pub struct Reading<'a> {
    pub slot: &'a str,
    pub options: Vec<PluginOption>,
    pub framing: Framing,
    /// Transactions that commit before this, or before the slot's position, are left out.
    pub from: Lsn,
    /// So are those that commit from this on.
    pub before: Lsn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivered {
    /// So many messages, perhaps none, and there may be more at once.
    Messages(u64),
    CaughtUp,
    /// What comes next was not asked for.
    AtLimit,
    /// What comes next has to wait for memory, or for the upstream. [`Consumer::changed`] does so.
    Waiting,
}

pub struct Consumer {
    pub(super) slot: AcquiredSlot,
    database: Oid,
    pub(super) stream: Stream,
    /// What `stream` was made for.
    terms: Terms,
    pub(super) plugin: String,
    pub(super) binary: bool,
    pub(super) settings: OutputSettings,
    announced: Announced,
    /// Unless `client_min_messages` hides them.
    wants_warnings: bool,
    stats: Arc<SlotStats>,
    view: watch::Receiver<View>,
    /// Of the view that `stream` was opened in.
    epoch: u64,
    timeline: TimelineId,
    tick: watch::Receiver<()>,
    decoder: Decoder,
    decoded: watch::Receiver<Lsn>,
    /// Where `stream` began.
    from: Lsn,
    /// Every entry before this has been delivered.
    position: Lsn,
    /// An error to report once the output before it has been sent.
    error: Option<PgError>,
    /// Why the slot waits for the upstream, as last reported.
    pub(super) delay: Option<Delay>,
}

/// The database's change log, unless a reader that starts at `from` would miss a stop marker.
fn readable(view: &View, database: Oid, from: Lsn) -> PgResult<&Captured> {
    let captured = view.databases.get(&database);
    let captured =
        captured.ok_or_else(|| refusal("the changes of the slot's database are no longer kept"))?;
    match captured.coverage.stop_at(from) {
        Some(stop) => Err(stop.to_error()),
        None => Ok(captured),
    }
}

impl Logical {
    pub async fn read(
        &self,
        reading: Reading<'_>,
        backend: &Backend,
        session: &SessionSettings,
    ) -> PgResult<Consumer> {
        self.await_switch().await;
        let mut view = self.0.decoder.view();
        let (acquired, slot) = self.acquire(
            reading.slot,
            backend.client.database.as_deref(),
            backend.pid,
        )?;
        let confirmed = slot.confirmed.unwrap_or_default();
        let from = reading.from.max(confirmed);
        acquired.check_start(from)?;
        self.check_ready(&acquired.state(), from)?;
        let encoding = readable(&view.borrow(), slot.database, from)?
            .coverage
            .encoding;
        let settings = self
            .output_settings(encoding, reading.framing, backend, session)
            .await?;
        let (terms, selection) = Terms::of(&acquired.state(), from);
        let format = Format::new(Request {
            plugin: slot.plugin.clone(),
            options: settings::convert_options(reading.options, reading.framing, &settings)?,
            version: self.0.log.layout().version,
            settings: settings.clone(),
            is_relayed: self.0.defaults.is_some(),
            framing: reading.framing,
            two_phase: slot.two_phase,
            selection,
        })
        .map_err(|error| settings.readable(error))?;
        let two_phase_at = slot.two_phase_at.unwrap_or(from);
        if format.is_two_phase() && !slot.two_phase {
            acquired.update(|state| {
                let slot = state.logical_mut();
                slot.map(|slot| (slot.two_phase, slot.two_phase_at) = (true, Some(two_phase_at)))
            });
            audit!(
                Some(backend),
                "altered a slot",
                slot = reading.slot,
                two_phase = true
            );
            acquired.save().await?;
            // Or a twin would send a prepared transaction a second time, at its commit.
            self.0.slots.twins().exchange().await;
        }
        if reading.framing == Framing::Stream {
            acquired.note_consumer();
        }
        acquired.begin_streaming().await?;
        acquired.set_stopped(None);
        let limits = Limits {
            before: reading.before,
            ..Limits::from(from, two_phase_at)
        };
        let binary = format.is_binary();
        // A fork during the waits above can have replaced the change log.
        self.check_ready(&acquired.state(), from)?;
        let current = view.borrow_and_update();
        let log = &readable(&current, slot.database, from)?.log;
        let database = Database {
            oid: slot.database,
            name: slot.database_name.as_str().into(),
        };
        let stream = Stream::new(&self.0.renderings, log, database, format, limits)?;
        let (epoch, timeline) = (current.epoch, current.timeline);
        drop(current);
        // A fork can have come during the waits above.
        acquired.check_start(from)?;
        Ok(Consumer {
            slot: acquired,
            database: slot.database,
            stream,
            terms,
            plugin: slot.plugin,
            binary,
            settings,
            announced: Announced::default(),
            wants_warnings: session.explicit("client_min_messages") != Some("error"),
            stats: self.0.stats.slot(reading.slot),
            view,
            epoch,
            timeline,
            tick: self.0.tick.subscribe(),
            decoder: self.0.decoder.clone(),
            decoded: self.0.decoder.subscribe_position(),
            from,
            position: confirmed,
            error: None,
            delay: None,
        })
    }
}

impl Consumer {
    /// A position that a keepalive may carry.
    pub fn position(&self) -> Lsn {
        self.position
    }

    /// Moves [`Consumer::position`] up to the decoder's if no output lies between. Any error that
    /// prevents this is reported by the next [`Consumer::deliver`].
    pub fn refresh(&mut self) {
        let decoded = *self.decoded.borrow();
        if self.error.is_none()
            && self.view.has_changed().is_ok_and(|changed| !changed)
            && self.stream.is_caught_up()
            && self.slot.record_sent(self.timeline, decoded).is_ok()
        {
            self.position = self.position.max(decoded);
        }
    }

    pub fn confirm(&self, lsn: Lsn) {
        self.slot.confirm(self.timeline, lsn);
    }

    pub fn take_reads(&mut self) -> Reads {
        self.stream.take_reads()
    }

    /// Whether the output that was last delivered is large.
    pub fn holds_memory(&self) -> bool {
        self.stream.holds_memory()
    }

    /// Whether other streams wait for the memory that large output takes.
    pub fn is_memory_wanted(&self) -> bool {
        self.stream.is_memory_wanted()
    }

    /// Gives `send` a bounded amount of output. Large output counts against
    /// `max_logical_output_memory` until the next call. Cancel-safe.
    pub async fn deliver(&mut self, send: impl FnMut(Part<'_>)) -> PgResult<Delivered> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        loop {
            // In this order: whatever lies before this position is then in the view and the log.
            let decoded = *self.decoded.borrow_and_update();
            self.tick.mark_unchanged();
            if self.view.has_changed().unwrap_or(false) {
                self.follow_view()?;
            }
            let was_between = self.stream.is_between_transactions();
            let next = self.stream.next().await;
            self.report_delay();
            return match next {
                // Asked only now, so that the old terms apply to nothing that committed after them.
                Ok(Next::Chunk(_) | Next::Waiting) if self.follow_terms(was_between)? => continue,
                Ok(Next::Chunk(chunk)) => self.pass_on(&chunk, send),
                Ok(Next::AtLimit) => Ok(Delivered::AtLimit),
                Ok(Next::Waiting) => Ok(Delivered::Waiting),
                Ok(Next::CaughtUp) => {
                    if decoded > self.position {
                        self.slot.record_sent(self.timeline, decoded)?;
                        self.position = decoded;
                    }
                    Ok(Delivered::CaughtUp)
                }
                Err(ReadError::Closed) => {
                    self.await_recovery().await?;
                    continue;
                }
                Err(error) => Err(self.stop(error.into())),
            };
        }
    }

    /// Starts the stream anew behind what has been delivered, if the slot's tables or publications
    /// are no longer what it was made for. Returns whether it did.
    fn follow_terms(&mut self, was_between_transactions: bool) -> PgResult<bool> {
        let (from, is_altered) = (
            self.from.max(self.position),
            self.slot.generation() != self.terms.generation,
        );
        match was_between_transactions {
            true if is_altered || from >= self.terms.until => {
                let (terms, selection) = Terms::of(&self.slot.state(), from);
                (self.stream, self.terms) = (self.stream.reselect(selection, from)?, terms);
                Ok(true)
            }
            false if is_altered => {
                let message = "terminating connection because its replication slot was altered";
                Err(PgError::fatal(SqlState::SERIALIZATION_FAILURE, message)
                    .with_hint("Connect again. The transaction that was under way is sent again."))
            }
            _ => Ok(false),
        }
    }

    fn pass_on(&mut self, chunk: &Chunk, mut send: impl FnMut(Part<'_>)) -> PgResult<Delivered> {
        self.slot
            .record_sent(self.timeline, self.stream.reached())?;
        self.position = self.position.max(self.stream.finished());
        self.error = chunk.error.clone().map(|error| {
            let at = self.stream.reached().saturating_sub(1);
            self.stop(crate::output::name_stop(error, &self.slot.state().name, at))
        });
        let (stats, counts) = (&self.stats, chunk.counts);
        stats.total_txns.add(counts.transactions);
        stats.total_bytes.add(counts.bytes);
        if counts.skipped_changes > 0 {
            stats.skipped_changes.add(counts.skipped_changes);
        }
        if counts.streamed_blocks > 0 {
            stats.total_txns.add(counts.streamed_transactions);
            stats.total_bytes.add(counts.streamed_bytes);
            stats.stream_txns.add(counts.streamed_transactions);
            stats.stream_count.add(counts.streamed_blocks);
            stats.stream_bytes.add(counts.streamed_bytes);
        }
        if counts.spilled_transactions > 0 {
            stats.spill_txns.add(counts.spilled_transactions);
            stats.spill_count.add(counts.spilled_transactions);
            stats.spill_bytes.add(counts.spilled_bytes);
        }
        let messages = chunk
            .output
            .deliver(&mut self.announced, |part| match part {
                Part::Messages(_) => send(part),
                Part::Warning(_) if !self.wants_warnings => {}
                Part::Warning(warning) => {
                    send(Part::Warning(&self.settings.readable(warning.clone())))
                }
            });
        Ok(Delivered::Messages(messages))
    }

    /// Shows in the slot's state why it waits for the upstream, and logs when that begins and ends.
    #[inline]
    fn report_delay(&mut self) {
        let delay = self.stream.delay();
        if delay == self.delay {
            return;
        }
        let (slot, reason) = (
            self.slot.state().name,
            delay.as_ref().map(|delay| delay.error().message.clone()),
        );
        match (&self.delay, &reason) {
            (None, Some(reason)) => tracing::warn!(slot, "a slot is waiting: {reason}"),
            (Some(_), None) => tracing::info!(
                slot,
                "the upstream has answered a row filter, so the slot goes on"
            ),
            _ => {}
        }
        *self.stats.waiting.lock() = reason;
        self.delay = delay;
    }

    /// Marks the slot as stopped, for an error that the consumer would meet again if it reconnected.
    fn stop(&self, error: PgError) -> PgError {
        let error = self.settings.readable(error);
        self.slot.set_stopped(Some(error.to_string()));
        error
    }

    /// Waits until the decoder has opened the logs again, or has failed to.
    async fn await_recovery(&mut self) -> PgResult<()> {
        let epoch = self.epoch;
        let settled = self.view.wait_for(|view| {
            view.epoch != epoch || view.unopened || !view.databases.contains_key(&self.database)
        });
        let failure = settled.await.ok().and_then(|view| view.failure.clone());
        self.follow_view()?;
        match failure {
            Some(failure) if self.epoch == epoch => Err(failure),
            _ => Ok(()),
        }
    }

    fn follow_view(&mut self) -> PgResult<()> {
        self.slot.check_valid()?;
        let view = self.view.borrow_and_update();
        if view.epoch != self.epoch {
            // Recovery can put a stop marker behind a reader.
            self.from = self.from.max(self.position);
        }
        let captured = readable(&view, self.database, self.from)?;
        if view.epoch != self.epoch {
            self.stream = self.stream.reopen(&captured.log)?;
            (self.epoch, self.timeline) = (view.epoch, view.timeline);
        }
        drop(view);
        // The fork can also come after the start.
        self.slot.check_start(self.from)
    }

    /// Waits for more output, or for the position to move: each time if `eager`, and otherwise
    /// about once a second. Cancel-safe.
    pub async fn changed(&mut self, eager: bool) {
        let _hurry = eager.then(|| self.decoder.hurry());
        // The sending sides last as long as the process, so these waits cannot fail.
        tokio::select! {
            biased;
            () = self.stream.changed() => {}
            _ = self.decoded.changed(), if eager => {}
            _ = self.tick.changed() => {}
        }
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        *self.stats.waiting.lock() = None;
    }
}
