//! Appending to a change log, trimming it, and opening it at its durable mark.
//!
//! New entries are published from memory at once. When enough have gathered, or at a checkpoint,
//! they are compressed and written to the growing segment as one run.

mod open;

use std::collections::BTreeMap;

use bytes::Bytes;
use foldhash::HashSet;
use walrelay_wal::SegmentSize;
use walrelay_wire::{Lsn, Xid};

use super::block::{BLOCK_BYTES, Blocks};
use super::definition_files::DefinitionFiles;
use super::entry::{Entry, Origin};
use super::frame::{self, FILE_HEADER_LEN, tag};
use super::segment::{FileName, Segment, Step};
use super::spill::Spill;
use super::summary::Summary;
use super::{Body, ChangeLog, Place};
use crate::storage::disk::{Dir, DiskResult, Open, OpenFile};

/// Space is given back a segment at a time.
const SEGMENT_BYTES: u64 = if cfg!(test) { 256 << 10 } else { 8 << 20 };
/// On a disk that runs short, a segment of this size is worth closing early.
const SMALL_SEGMENT_BYTES: u64 = 128 << 10;
/// Bounds the tail, which spares readers that keep up a trip to another thread.
const TAIL_BYTES: u64 = if cfg!(test) { 16 << 10 } else { 1 << 20 };

/// The end of a change log at some moment: a segment, and a position in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub segment: Lsn,
    pub offset: u64,
}

/// What must be synced before a [`Mark`] can be trusted.
#[must_use]
pub struct Unsynced {
    dir: Dir,
    files: Vec<FileName>,
    names_changed: bool,
}

impl Unsynced {
    /// Does blocking I/O.
    pub fn sync(self) -> DiskResult<()> {
        for name in self.files {
            self.dir.open(&name.text(), Open::Write)?.sync()?;
        }
        if self.names_changed {
            self.dir.sync()?;
        }
        Ok(())
    }
}

/// The one writer of a change log. Its methods do blocking I/O.
pub struct Writer {
    log: ChangeLog,
    /// The start of the growing segment. Earlier entries are already there, or no longer wanted.
    segment: Lsn,
    file: OpenFile,
    /// The length of `file`.
    stored: u64,
    /// False if the next entry needs a new segment. See [`super::segment::Scanned::can_grow`].
    can_grow: bool,
    /// The end of the last run in `file`, which `pending` follows.
    written: Step,
    pending: Vec<u8>,
    summary: Summary,
    /// How much of `pending`, and of the summary's definitions, readers can see.
    published: usize,
    published_definitions: usize,
    definitions: DefinitionFiles,
    /// Whether the log lists transactions that readers may stream.
    has_open: bool,
    unsynced: Vec<FileName>,
    names_changed: bool,
    segment_bytes: u64,
    /// What has gone to the disk since [`Writer::take_written_bytes`].
    written_bytes: u64,
}

fn create_segment(dir: &Dir, start: Lsn) -> DiskResult<OpenFile> {
    let file = dir.open(&FileName::Segment(start).text(), Open::Create)?;
    frame::write_header(&file)?;
    Ok(file)
}

impl Writer {
    /// Starts a log in the empty `dir`, for entries from `start` on.
    pub fn create(dir: Dir, start: Lsn) -> DiskResult<Writer> {
        Writer::after(dir, BTreeMap::new(), start)
    }

    /// Starts a segment at `start` behind `segments`.
    fn after(dir: Dir, mut segments: BTreeMap<Lsn, Segment>, start: Lsn) -> DiskResult<Writer> {
        let file = create_segment(&dir, start)?;
        segments.insert(start, Segment::empty());
        let mut writer = Writer::new(dir, segments, start, file);
        writer.note_new(FileName::Segment(start));
        Ok(writer)
    }

    fn new(dir: Dir, segments: BTreeMap<Lsn, Segment>, segment: Lsn, file: OpenFile) -> Writer {
        Writer {
            written: segments[&segment].last,
            log: ChangeLog::new(dir, segments),
            segment,
            file,
            stored: FILE_HEADER_LEN,
            can_grow: true,
            pending: Vec::new(),
            summary: Summary::default(),
            published: 0,
            published_definitions: 0,
            definitions: DefinitionFiles::default(),
            has_open: false,
            unsynced: Vec::new(),
            names_changed: false,
            segment_bytes: SEGMENT_BYTES,
            written_bytes: 0,
        }
    }

    /// Where WAL segments are small, so that space is given back in small steps, these are too.
    pub fn beside(mut self, wal: SegmentSize) -> Writer {
        self.segment_bytes = SEGMENT_BYTES.min(wal.bytes() / 2);
        self
    }

    pub fn log(&self) -> &ChangeLog {
        &self.log
    }

    fn dir(&self) -> &Dir {
        &self.log.0.dir
    }

    pub fn take_written_bytes(&mut self) -> u64 {
        std::mem::take(&mut self.written_bytes)
    }

    fn note_new(&mut self, name: FileName) {
        self.unsynced.push(name);
        self.names_changed = true;
    }

    fn note_written(&mut self, name: FileName) {
        if !self.unsynced.iter().rev().any(|noted| *noted == name) {
            self.unsynced.push(name);
        }
    }

    /// Appends an entry, taking over its spill file.
    pub fn append(&mut self, entry: &Entry, mut body: Body) -> DiskResult<()> {
        self.put(entry, &mut body, Spill::move_to)
    }

    /// Appends an entry whose changes will be needed again.
    pub fn append_copy(&mut self, entry: &Entry, body: &mut Body) -> DiskResult<()> {
        self.put(entry, body, |spill, dir, name| spill.copy_to(dir, name))
    }

    /// `adopt` makes a spill file the entry's own, and returns its length.
    fn put(
        &mut self,
        entry: &Entry,
        body: &mut Body,
        adopt: impl FnOnce(&mut Spill, &Dir, &str) -> DiskResult<u64>,
    ) -> DiskResult<()> {
        if !self.can_grow {
            self.roll()?;
        }
        if entry.at.start < self.segment {
            return Ok(());
        }
        let mut other_bytes = self.store_definitions(body)?;
        if let Some(spill) = body.spilled()? {
            let name = FileName::Changes(entry.at.start);
            other_bytes += adopt(spill, self.dir(), &name.text())?;
            self.note_new(name);
        }
        entry.put(&mut self.pending, body.extent(), body.uses());
        self.pending.extend_from_slice(body.inline());
        self.summary.add(entry, body);
        self.summary.other_bytes += other_bytes;
        self.written_bytes += other_bytes;
        Ok(())
    }

    /// Returns how many bytes that took.
    #[inline]
    fn store_definitions(&mut self, body: &Body) -> DiskResult<u64> {
        let before = self.definitions.len;
        for definition in body.definitions() {
            let location = (self.definitions).store(&self.log.0.dir, self.segment, definition)?;
            (self.summary.located).extend(location.map(|location| (definition.id, location)));
        }
        let name = FileName::Definitions(self.segment);
        match (before, self.definitions.len - before) {
            (_, 0) => {}
            (0, _) => self.note_new(name),
            _ => self.note_written(name),
        }
        Ok(self.definitions.len - before)
    }

    /// Offers a spilled transaction to the readers that stream, from the next [`Writer::publish`] on.
    pub fn offer(&mut self, body: &mut Body, xid: Xid, origin: Option<Origin>) -> DiskResult<()> {
        if let Some(open) = body.follow(xid, origin)? {
            self.log.0.state.lock().open.push(open);
            self.has_open = true;
        }
        Ok(())
    }

    /// Whether [`Writer::publish`] can have something to say although no entry was appended.
    pub fn has_open_transactions(&self) -> bool {
        self.has_open
    }

    /// Lets readers see what has been appended, and wakes them.
    pub fn publish(&mut self) -> DiskResult<()> {
        // Large entries count too, because a slot's share of the log is known only run by run.
        let gathered = self.pending.len() as u64 + self.summary.other_bytes;
        self.publish_entries(gathered >= BLOCK_BYTES as u64)?;
        self.publish_open_transactions();
        if self.written.bytes >= self.segment_bytes {
            self.roll()?;
        }
        Ok(())
    }

    /// Publishes the new entries. With `write`, all of `pending` also goes to the file.
    fn publish_entries(&mut self, write: bool) -> DiskResult<()> {
        let (offset, fresh) = (
            self.written.offset + self.published as u64,
            &self.pending[self.published..],
        );
        let is_news = !fresh.is_empty();
        let copy =
            (is_news && fresh.len() as u64 <= TAIL_BYTES).then(|| Bytes::copy_from_slice(fresh));
        let write = (write && !self.pending.is_empty()) || (is_news && copy.is_none());
        if !is_news && !write {
            return Ok(());
        }
        let run = write.then(|| self.write_run()).transpose()?;

        let mut guard = self.log.0.state.lock();
        let state = &mut *guard;
        let segment = state.segments.entry(self.segment).or_default();
        (segment.definitions).extend(
            self.summary.located[self.published_definitions..]
                .iter()
                .copied(),
        );
        if let Some((at, blocks)) = run {
            segment.add_run(&std::mem::take(&mut self.summary), at, blocks);
            self.written = segment.last;
            self.pending.clear();
            self.pending.shrink_to(TAIL_BYTES as usize);
        } else {
            let len = self.pending.len() as u64;
            segment.last = Step {
                lsn: self.summary.last_start,
                offset: self.written.offset + len,
                bytes: self.written.bytes + len + self.summary.other_bytes,
                time: self.written.time.max(self.summary.latest()),
                summary_at: 0,
            };
        }
        (self.published, self.published_definitions) =
            (self.pending.len(), self.summary.located.len());
        let keep_from = (self.written.offset).min(segment.end().saturating_sub(TAIL_BYTES));
        state.tail.extend(copy.map(|copy| (offset, copy)));
        let is_old = |(at, frames): &mut (u64, Bytes)| *at + frames.len() as u64 <= keep_from;
        while state.tail.pop_front_if(is_old).is_some() {}
        drop(guard);

        if is_news {
            self.log.0.changed.send_replace(());
        }
        Ok(())
    }

    /// Writes the summary and the blocks of `pending`. Returns where the summary is, and the blocks.
    fn write_run(&mut self) -> DiskResult<(u64, Blocks)> {
        let at = self.stored;
        (self.summary.len, self.summary.definitions_len) =
            (self.pending.len() as u64, self.definitions.len);
        frame::write(
            &self.file,
            &mut self.stored,
            tag::SUMMARY,
            &self.summary.to_bytes(),
            &[],
        )?;
        let blocks = Blocks::write(
            &self.file,
            &mut self.stored,
            self.written.offset,
            &self.pending,
        )?;
        self.written_bytes += self.stored - at;
        self.note_written(FileName::Segment(self.segment));
        Ok((at, blocks))
    }

    /// It follows the entries, because a reader must send those before a transaction's later changes.
    fn publish_open_transactions(&mut self) {
        if !self.has_open {
            return;
        }
        let (mut is_news, mut state) = (false, self.log.0.state.lock());
        state.open.retain(|open| {
            let (has_moved, has_ended) = open.publish();
            is_news |= has_moved;
            !has_ended
        });
        self.has_open = !state.open.is_empty();
        drop(state);
        if is_news {
            self.log.0.open_changed.send_replace(());
        }
    }

    /// Closes the growing segment with its index, and starts one right behind its last entry. A later
    /// start would not do: a fork can take the log back to this point, and bring other entries.
    fn roll(&mut self) -> DiskResult<()> {
        self.publish_entries(true)?;
        let next = self.written.lsn + 1;
        let index = self.log.0.state.lock().segments[&self.segment].index(next);
        frame::write_index(&self.file, self.stored, &index)?;
        self.note_written(FileName::Segment(self.segment));
        self.file = create_segment(self.dir(), next)?;
        self.note_new(FileName::Segment(next));
        (self.stored, self.written, self.can_grow) = (FILE_HEADER_LEN, Segment::empty().last, true);
        self.definitions.start_segment();

        let mut state = self.log.0.state.lock();
        state.segments.entry(self.segment).or_default().next = Some(next);
        state.segments.insert(next, Segment::empty());
        state.tail.clear();
        self.segment = next;
        Ok(())
    }

    /// Closes the growing segment early, so that [`Writer::trim`] can remove it. Returns whether it
    /// held enough for that.
    pub fn close_segment(&mut self) -> DiskResult<bool> {
        self.publish_entries(true)?;
        if self.written.bytes < SMALL_SEGMENT_BYTES {
            return Ok(false);
        }
        self.roll().map(|()| true)
    }

    /// Publishes and writes everything. The mark holds once the rest is synced.
    pub fn flush(&mut self) -> DiskResult<(Mark, Unsynced)> {
        self.publish_entries(true)?;
        if self.written.bytes >= self.segment_bytes {
            self.roll()?;
        }
        let mark = Mark {
            segment: self.segment,
            offset: self.written.offset,
        };
        let unsynced = Unsynced {
            dir: self.dir().clone(),
            files: std::mem::take(&mut self.unsynced),
            names_changed: std::mem::take(&mut self.names_changed),
        };
        Ok((mark, unsynced))
    }

    /// Removes the segments that hold nothing at or after `needed`, as far as the durable mark and
    /// the archive allow.
    pub fn trim(&mut self, needed: Lsn, durable: Mark) -> DiskResult<()> {
        self.log.keep_outlines();
        let needed = self.log.first_kept(needed.min(durable.segment));
        let mut state = self.log.0.state.lock();
        let first = state.segments_from(needed).next();
        let keep = first.map_or(Lsn::INVALID, |(start, _)| *start);
        let kept = state.segments.split_off(&keep);
        let old = std::mem::replace(&mut state.segments, kept);
        let Some((&segment, last)) = old.last_key_value() else {
            return Ok(());
        };
        let offset = last.end();
        state.removed_end = Some(Place { segment, offset });
        let unpublished = self.summary.located.iter().map(|(_, at)| at.file);
        let files = state.segments.values().flat_map(Segment::definition_files);
        let in_use: HashSet<_> = files.chain(unpublished).collect();
        drop(state);
        self.definitions.forget_before(keep, self.segment);
        // One at a time and before their other files, so that a crash leaves no hole.
        // Segments that are away are forgotten together, by one write.
        let names = Vec::from_iter(old.keys().map(|start| FileName::Segment(*start).text()));
        let is_away = |name: &String| self.dir().away(name).is_some();
        for together in names.chunk_by(|a, b| is_away(a) && is_away(b)) {
            (together.iter()).try_for_each(|name| self.dir().remove(name))?;
            self.dir().sync()?;
        }
        for name in self.dir().list()? {
            match FileName::parse(&name) {
                Some(FileName::Changes(lsn)) if lsn < keep => self.dir().remove(&name)?,
                Some(FileName::Definitions(lsn)) if lsn < keep && !in_use.contains(&lsn) => {
                    self.dir().remove(&name)?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.log.0.state.lock().closed = true;
        self.log.0.changed.send_replace(());
    }
}
