//! Moves the log's files to another timeline, which is one step of `failover::Gate::fork`.
//!
//! The new timeline's history and first segment are stored, then the control file commits the move,
//! then the old timeline's files are set aside. After a crash, recovery clears away the files
//! of whichever timeline the control file does not name.

use walrelay_wal::History;
use walrelay_wire::{Lsn, PgError, PgResult, SqlState, TimelineId};

use super::control::Tip;
use super::segments::BLOCK_BYTES;
use super::tail::Tail;
use super::writer::Writer;
use super::{Flushed, Log};
use crate::storage::disk::{DiskResult, Open};

impl Log {
    /// Moves to `timeline`, whose history file is `content`, and returns the new end of the log.
    /// All that was appended must have been flushed. Does blocking I/O.
    pub(super) fn fork(&self, timeline: TimelineId, content: &[u8]) -> PgResult<Tip> {
        let mut writer = self.0.writer.lock();
        let mut prepared = self.0.prepared.lock();
        let mut control = self.0.control.lock();
        self.check_not_failed()?;
        let (old, flushed) = (self.history(), self.flushed());
        let new = History::parse(timeline, content)?;
        let at = self.fork_point(&old, &new)?;
        let tip = match self.0.tail.lock().tip {
            tip if tip.record_end == at => Tip::at(tip.last_record, at),
            _ => Tip::at(Lsn::INVALID, at),
        };

        let segments = &self.0.segments;
        if segments.size().offset(at) > 0 && self.is_away(at) {
            // Brought back first, since a store that fails must not stop the log.
            segments.dir().open(&segments.name(&old, at), Open::Write)?;
        }
        let mut moved = control.clone();
        (moved.timeline, moved.mark) = (timeline, tip);
        moved.segments_end = Some(at.align_up(segments.size().bytes()));
        let prepare = || {
            if !content.is_empty() {
                segments.store_history(timeline, content)?;
            }
            self.copy_up_to(at, &old, &new)
        };
        if let Err(error) = prepare() {
            if error.is_full() {
                // The old timeline's next segment will not be used, and the next attempt needs room.
                prepared.discard()?;
            }
            return Err(self.fail_unless_full(error).into());
        }
        // Any error here, even a full disk, can come after the file's rename. Only recovery can
        // tell which timeline the log is on then, so the log stops.
        (moved.store(&self.0.dir)).map_err(|error| self.fail(error))?;

        let generation = flushed.generation + u64::from(at < flushed.lsn);
        (*writer, *prepared, *control) = (Writer::new(tip), Default::default(), moved);
        self.0.buffer.lock().tip = tip;
        {
            let mut tail = self.0.tail.lock();
            *tail = Tail::new(new.clone(), tip);
            tail.generation = generation;
        }
        self.0.pins.lock().rewind(at);
        self.0.waiters.release(at);
        self.0.flushed.send_replace(Flushed {
            timeline,
            lsn: at,
            record_end: at,
            generation,
        });
        self.0.chores.segment_is_needed();
        if let Err(error) = segments.set_strays_aside(&new) {
            tracing::warn!(%error, "could not set the old timeline's files aside before the next start");
        }
        Ok(tip)
    }

    fn fork_point(&self, old: &History, new: &History) -> PgResult<Lsn> {
        let (timeline, flushed) = (new.timeline(), self.flushed().lsn);
        let reason = match old.divergence(new) {
            None => "the log is on it already".to_owned(),
            Some(at) if new.timeline_at(at) != timeline => {
                format!("timeline {} comes first", new.timeline_at(at))
            }
            Some(at) if at > flushed || self.end() > flushed => {
                format!("the log has not been flushed up to the fork at {at}")
            }
            Some(at) if at < self.oldest() => format!(
                "it forks at {at}, before the oldest stored WAL at {}; start the relay again with a new data directory",
                self.oldest()
            ),
            Some(at) => return Ok(at),
        };
        let message = format!("cannot switch to timeline {timeline}: {reason}");
        Err(PgError::new(
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            message,
        ))
    }

    /// Stores the segment that holds `at` under its new name, with zeros from `at` on.
    fn copy_up_to(&self, at: Lsn, old: &History, new: &History) -> DiskResult<()> {
        let (segments, dir) = (&self.0.segments, self.0.segments.dir());
        let len = segments.size().offset(at);
        if len == 0 {
            return Ok(());
        }
        let from = dir.open(&segments.name(old, at), Open::Read)?;
        let to = dir.open(&segments.name(new, at), Open::Create)?;
        let mut block = vec![0; BLOCK_BYTES];
        for offset in (0..len).step_by(BLOCK_BYTES) {
            let part = &mut block[..BLOCK_BYTES.min((len - offset) as usize)];
            from.read_exact_at(part, offset)?;
            to.write_all_at(part, offset)?;
        }
        segments.zero(&to, len)?;
        to.sync()?;
        dir.sync()
    }
}
