//! Renders a change log's entries: transactions that have ended, and messages outside any.

use super::{CHUNK_BYTES, Known, Pass, Shelf};
use crate::output::following::Update;
use crate::output::out::Label;
use crate::output::plugin::{Message, Outcome, Plugin, StreamEvent, Transaction, origin_of};
use crate::output::selection::blame;
use crate::storage::changelog::{
    Abort, Change, ChangeKind, EntryKind, Found, Io, Place, ReadResult, Reader, Stamp,
};

fn crosses(from: u64, to: u64) -> bool {
    from / CHUNK_BYTES != to / CHUNK_BYTES
}

/// Whether a pass came to the end of an entry. If not, the chunk ends, and the next goes on there.
type Finished = ReadResult<bool>;

impl<P: Plugin> Pass<'_, P> {
    pub(super) fn entries(&mut self, reader: &mut Reader) -> ReadResult<()> {
        while reader.has_entry(&mut self.cursor.place)? {
            let from = self.cursor.place;
            let goes_on = self.pass_over_run(reader)? || self.next_entry(reader)?;
            if !goes_on || crosses(from.offset, self.cursor.place.offset) || self.is_full()? {
                break;
            }
        }
        Ok(())
    }

    /// Whether the reader gets nothing for a change to this table, not even a warning.
    fn is_ignored(plugin: &P, known: &Known<P::Table>) -> bool {
        known.absent.is_none()
            && !known.is_skipped
            && known
                .table
                .as_ref()
                .is_none_or(|table| plugin.ignores(table))
    }

    /// Moves the cursor past a whole run of entries, if its summary shows that they give no output.
    fn pass_over_run(&mut self, reader: &mut Reader) -> ReadResult<bool> {
        let plugin = &self.renderer.plugin;
        let may_skip = self.io == Io::Disk
            && P::SKIPS_EMPTY_TRANSACTIONS
            && self.cursor.within.is_none()
            && self.streamed.is_empty()
            && self.out.messages < self.limits.messages;
        let place @ Place { segment, .. } = self.cursor.place;
        let Some((run, end)) = may_skip
            .then(|| reader.summary(place))
            .transpose()?
            .flatten()
        else {
            return Ok(false);
        };
        if run.is_mixed || run.last_start >= self.limits.before {
            return Ok(false);
        }
        // A run that needs a backdated publication then shows that one as absent.
        self.set_era(None);
        for &id in &run.tables {
            self.tidy();
            // An error is for the entry that uses the definition to report, after those before it.
            let known = self.fetch(reader, Shelf::Segment(segment), id);
            if !known.is_ok_and(|known| Self::is_ignored(plugin, known)) {
                return Ok(false);
            }
        }
        (self.cursor.place, self.cursor.reached) = (end, run.last_start);
        self.cursor.finished = run.last_end;
        self.counts.transactions += run.entries;
        self.counts.bytes += run.change_bytes;
        Ok(true)
    }

    /// Returns whether the chunk may go on.
    fn next_entry(&mut self, reader: &mut Reader) -> ReadResult<bool> {
        let Some(found) = reader.entry(&mut self.cursor.place, self.io)? else {
            return Ok(false);
        };
        let start = found.entry.at.start;
        let enough = start >= self.limits.before || self.out.messages >= self.limits.messages;
        if enough && self.cursor.within.is_none() {
            return Ok(false);
        }
        self.cursor.reached = start;
        if self.cursor.within.is_none()
            && let Some(open) = self.streamed.iter().find(|open| open.aborts_before(start))
        {
            self.updates.push(Update::AbortIsDue(open.xid));
            return Ok(false);
        }
        if start >= self.limits.from {
            if !self.entry(reader, &found)? {
                return Ok(false);
            }
            self.invalidate(&found.entry.invalidated);
        }
        (self.cursor.place, self.cursor.finished) = (found.next, found.entry.at.end);
        Ok(!found.is_spilled())
    }

    fn entry(&mut self, reader: &mut Reader, found: &Found) -> Finished {
        let (plugin, two_phase) = (&self.renderer.plugin, self.renderer.two_phase);
        let (entry, at) = (&found.entry, &found.entry.at);
        let (prepared, committed) = match &entry.kind {
            EntryKind::Stop(stop) => return Err(stop.to_error().into()),
            EntryKind::Message | EntryKind::Invalidation if plugin.skips_origin(origin_of(at)) => {
                return Ok(true);
            }
            _ if plugin.skips_origin(origin_of(at)) => return self.leave_out(found),
            EntryKind::StopAtPrepare(stop, gid) if two_phase && !plugin.defers(gid) => {
                return Err(stop.to_error().into());
            }
            // If it commits, that has a stop of its own.
            EntryKind::StopAtPrepare(..) | EntryKind::Invalidation => return Ok(true),
            EntryKind::Message => return self.lone_message(reader, found).map(|()| true),
            EntryKind::Commit => return self.transaction(reader, found, at, None),
            EntryKind::Prepare(prepared) => {
                let sent = two_phase && !plugin.defers(&prepared.gid);
                return Ok(!sent || self.transaction(reader, found, at, Some(&prepared.gid))?);
            }
            EntryKind::CommitPrepared(prepared) => (prepared, true),
            EntryKind::RollbackPrepared(prepared) => (prepared, false),
        };
        if !two_phase || plugin.defers(&prepared.gid) {
            return match committed {
                true => self.transaction(reader, found, at, None),
                false => self.leave_out(found),
            };
        }
        if committed {
            self.oldest_prepare = self.oldest_prepare.min(prepared.at.start);
            if prepared.at.start < self.limits.two_phase_at
                && !self.transaction(reader, found, &prepared.at, Some(&prepared.gid))?
            {
                return Ok(false);
            }
        }
        let xid = entry.xid;
        self.out.at = Label { lsn: at.end, xid };
        let outcome = Outcome {
            xid,
            committed,
            at,
            prepared,
        };
        plugin.outcome(&outcome, &mut self.out)?;
        Ok(true)
    }

    /// Sends nothing for a transaction, unless the reader has to discard pieces of it.
    fn leave_out(&mut self, found: &Found) -> Finished {
        let (xid, at) = (found.entry.xid, &found.entry.at);
        if let Some(index) = self.streamed.iter().position(|open| open.xid == xid) {
            let mut transaction =
                Transaction::streamed(xid, at, self.streamed.swap_remove(index).progress);
            self.out.at = Label { lsn: at.end, xid };
            let abort = Abort {
                lsn: at.end,
                time: at.time,
            };
            (self.renderer.plugin).stream(
                &mut transaction,
                StreamEvent::Abort(xid, abort),
                &mut self.out,
            )?;
            self.end_stream(xid);
        }
        Ok(true)
    }

    fn lone_message(&mut self, reader: &mut Reader, found: &Found) -> ReadResult<()> {
        let (Change { lsn, kind, .. }, _) = reader.change(found, 0, self.io)?;
        if let ChangeKind::Message { prefix, content } = kind {
            let xid = found.entry.xid;
            self.out.at = Label { lsn, xid };
            let message = Message {
                lsn,
                prefix,
                content,
            };
            (self.renderer.plugin).message(None, &message, &mut self.out)?;
        }
        Ok(())
    }

    /// Fails before the transaction begins if the reader cannot be sent one of its changes exactly.
    /// Returns whether any of them can give output, and whether a table has doubtful columns.
    fn check(&mut self, reader: &mut Reader, found: &Found) -> ReadResult<(bool, bool)> {
        let mut has_doubts = false;
        let (plugin, mut matters) = (&self.renderer.plugin, !found.changes_only_tables());
        for &used in found.uses.iter() {
            self.tidy();
            let known = self.fetch(reader, Shelf::Segment(found.next.segment), used.table)?;
            // Skipped changes give no output, but are counted.
            matters |= known.is_skipped;
            if let Some(table) = &known.table {
                plugin
                    .check(table, used)
                    .map_err(|error| blame(&known.name, error))?;
                matters |= !plugin.ignores(table);
                has_doubts |= !plugin.doubtful(table).is_empty();
            }
            if let Some(absent) = known.absent.clone() {
                self.out.warn_absent(&absent);
            }
        }
        Ok((matters, has_doubts))
    }

    fn transaction(
        &mut self,
        reader: &mut Reader,
        found: &Found,
        at: &Stamp,
        gid: Option<&[u8]>,
    ) -> Finished {
        let plugin = &self.renderer.plugin;
        let (xid, first) = (found.entry.xid, found.entry.first);
        self.enter_era(reader, found)?;
        let begun = self.cursor.within.take();
        let (mut offset, progress) = begun.unwrap_or_default();
        let mut transaction = Transaction {
            xid,
            at,
            gid,
            progress,
            is_streamed: false,
        };
        self.out.at = Label { lsn: first, xid };
        if begun.is_none() {
            let (matters, has_doubts) = self.check(reader, found)?;
            if let Some(index) = self.streamed.iter().position(|open| open.xid == xid) {
                if !self.streamed[index].is_whole {
                    self.updates.push(Update::Met(xid));
                    return Ok(false);
                }
                transaction.progress = self.streamed.swap_remove(index).progress;
                transaction.is_streamed = true;
            } else {
                if has_doubts {
                    self.try_doubtful_rows(reader, found, &transaction)?;
                }
                plugin.begin(&mut transaction, &mut self.out)?;
            }
            if transaction.is_streamed || !matters {
                offset = found.size();
            }
        }
        while offset < found.size() {
            let (change, size) = reader.change(found, offset, self.io)?;
            let lacking = self.change(&mut transaction, change)?;
            if !lacking.is_empty() {
                self.fetch_all(reader, Shelf::Segment(found.next.segment), lacking)?;
                continue;
            }
            offset += size;
            if (self.is_full()? || crosses(offset - size, offset)) && self.out.is_between_messages()
            {
                self.cursor.within = Some((offset, transaction.progress));
                return Ok(false);
            }
        }
        self.out.at.lsn = at.end;
        plugin.end(&mut transaction, &mut self.out)?;
        if transaction.is_streamed {
            self.end_stream(xid);
            return Ok(true);
        }
        self.counts.transactions += 1;
        self.counts.bytes += found.size();
        if found.is_spilled() {
            self.counts.spilled_transactions += 1;
            self.counts.spilled_bytes += found.size();
        }
        Ok(true)
    }
}
