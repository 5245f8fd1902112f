//! Appending to a change log, trimming it, and opening it at its durable mark.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::sync::watch;
use walrelay_wal::SegmentSize;
use walrelay_wire::Lsn;

use super::definition::DefinitionId;
use super::entry::{Entry, Extent};
use super::frame::{self, FILE_HEADER_LEN};
use super::segment::{self, FileName, Segment};
use super::{Body, ChangeLog, Place, Shared, State};
use crate::storage::disk::{Dir, DiskError, DiskResult, Open, OpenFile};

/// Space is given back a segment at a time.
const SEGMENT_BYTES: u64 = if cfg!(test) { 256 << 10 } else { 8 << 20 };
/// On a disk that runs short, a segment of this size is worth closing early.
const SMALL_SEGMENT_BYTES: u64 = 128 << 10;
/// Small entries are served from memory until there are this many bytes to write.
const WRITE_BYTES: usize = 64 << 10;
/// Bounds the tail, which spares readers that keep up a trip to another thread.
const TAIL_BYTES: u64 = if cfg!(test) { 16 << 10 } else { 1 << 20 };

/// The end of a change log at some moment: a segment, and an offset in it.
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

pub struct Writer {
    log: ChangeLog,
    /// The start of the last segment. Earlier entries are already there, or no longer wanted.
    segment: Lsn,
    file: OpenFile,
    /// The length of `file`, which `pending` follows.
    written: u64,
    pending: Vec<u8>,
    /// How much of `pending` readers can see.
    published: usize,
    /// The entries and definitions in the rest of `pending`, for the index.
    new_entries: Vec<(Lsn, u64, Extent)>,
    new_definitions: Vec<(DefinitionId, u64)>,
    defined: HashSet<DefinitionId>,
    unsynced: Vec<FileName>,
    names_changed: bool,
    segment_bytes: u64,
}

fn create_segment(dir: &Dir, start: Lsn) -> DiskResult<OpenFile> {
    let file = dir.open(&FileName::Segment(start).text(), Open::Create)?;
    file.write_all_at(&frame::file_header(), 0)?;
    Ok(file)
}

/// Keeps damage for the slots that come to it, and passes other errors on.
fn or_damaged(segment: DiskResult<Segment>) -> DiskResult<Segment> {
    match segment {
        Err(error) if error.is_not_found() || matches!(error, DiskError::Damaged { .. }) => {
            tracing::error!(%error, "slots that need this part of a change log will stop");
            let mut segment = Segment::empty();
            segment.damage = Some(error);
            Ok(segment)
        }
        segment => segment,
    }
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
        let written = segments[&segment].end();
        let defined = segments[&segment].definitions.keys().copied().collect();
        let state = Mutex::new(State {
            segments,
            ..State::default()
        });
        let changed = watch::Sender::new(());
        Writer {
            log: ChangeLog(Arc::new(Shared {
                dir,
                state,
                changed,
            })),
            segment,
            file,
            written,
            pending: Vec::new(),
            published: 0,
            new_entries: Vec::new(),
            new_definitions: Vec::new(),
            defined,
            unsynced: Vec::new(),
            names_changed: false,
            segment_bytes: SEGMENT_BYTES,
        }
    }

    /// Opens the log as it was at `mark`, when it held the entries before `decoded`. All that was
    /// added later is removed.
    pub fn open(dir: Dir, mark: Mark, decoded: Lsn) -> DiskResult<Writer> {
        let mut segments = BTreeMap::new();
        // The listing is sorted, so a segment comes before the files of its entries.
        for name in dir.list()? {
            match FileName::parse(&name) {
                Some(FileName::Segment(start)) if start < mark.segment => {
                    let loaded = Segment::load(&dir.open(&name, Open::Read)?);
                    segments.insert(start, or_damaged(loaded)?);
                }
                Some(FileName::Segment(start)) if start > mark.segment => dir.remove(&name)?,
                Some(FileName::Changes(lsn))
                    if lsn >= decoded || (segments.is_empty() && lsn < mark.segment) =>
                {
                    dir.remove(&name)?;
                }
                _ => {}
            }
        }
        dir.sync()?;
        let file = dir.open(&FileName::Segment(mark.segment).text(), Open::Write);
        let scanned = file.clone();
        let mut last = or_damaged(scanned.and_then(|file| Segment::scan(&file, mark.offset)))?;
        if last.damage.is_some() {
            let start = decoded.max(mark.segment);
            last.next = Some(start);
            segments.insert(mark.segment, last);
            return Writer::after(dir, segments, start);
        }
        let file = file?;
        file.set_len(mark.offset)?;
        let (version, last_entry) = (segment::check_header(&file)?, last.last_entry());
        segments.insert(mark.segment, last);
        let mut writer = Writer::new(dir, segments, mark.segment, file);
        // Entries are added only to a segment of the newest version.
        match last_entry {
            _ if version == frame::VERSION => {}
            Some(last) => writer.roll(decoded.max(last + 1))?,
            None => writer.file.write_all_at(&frame::file_header(), 0)?,
        }
        // A segment's index is found from the end of its file, so the cut must last.
        writer.note_written();
        Ok(writer)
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

    fn end(&self) -> u64 {
        self.written + self.pending.len() as u64
    }

    fn note_new(&mut self, name: FileName) {
        self.unsynced.push(name);
        self.names_changed = true;
    }

    fn note_written(&mut self) {
        let name = FileName::Segment(self.segment);
        if !self.unsynced.contains(&name) {
            self.unsynced.push(name);
        }
    }

    /// Appends an entry, taking over its spill file.
    pub fn append(&mut self, entry: &Entry, mut body: Body) -> DiskResult<()> {
        if self.put(entry, &body) && body.is_spilled() {
            let name = FileName::Changes(entry.at.start);
            body.move_to(self.dir(), &name.text())?;
            self.note_new(name);
        }
        Ok(())
    }

    /// Appends an entry whose changes will be needed again.
    pub fn append_copy(&mut self, entry: &Entry, body: &Body) -> DiskResult<()> {
        if self.put(entry, body) && body.is_spilled() {
            let name = FileName::Changes(entry.at.start);
            body.copy_to(self.dir(), &name.text())?;
            self.note_new(name);
        }
        Ok(())
    }

    /// Returns whether the entry belongs in the log.
    fn put(&mut self, entry: &Entry, body: &Body) -> bool {
        if entry.at.start < self.segment {
            return false;
        }
        for definition in body.definitions() {
            if self.defined.insert(definition.id) {
                self.new_definitions.push((definition.id, self.end()));
                definition.put(&mut self.pending);
            }
        }
        let extent = body.extent();
        entry.put(&mut self.pending, extent, body.uses());
        self.pending.extend_from_slice(body.inline());
        self.new_entries.push((entry.at.start, self.end(), extent));
        true
    }

    /// What has been appended since the last [`Writer::publish`], entries' own files aside.
    pub fn unpublished_bytes(&self) -> u64 {
        (self.pending.len() - self.published) as u64
    }

    /// Lets readers see what has been appended, and wakes them.
    pub fn publish(&mut self) -> DiskResult<()> {
        let Some(&(newest, ..)) = self.new_entries.last() else {
            return Ok(());
        };
        let offset = self.written + self.published as u64;
        let fresh = &self.pending[self.published..];
        let block = (fresh.len() as u64 <= TAIL_BYTES).then(|| Bytes::copy_from_slice(fresh));
        self.published = self.pending.len();
        if block.is_none() || self.pending.len() >= WRITE_BYTES {
            self.write()?;
        }
        let keep_from = self.written.min(self.end().saturating_sub(TAIL_BYTES));

        let mut guard = self.log.0.state.lock();
        let state = &mut *guard;
        state.tail.extend(block.map(|block| (offset, block)));
        let is_old = |(at, block): &mut (u64, Bytes)| *at + block.len() as u64 <= keep_from;
        while state.tail.pop_front_if(is_old).is_some() {}
        let segment = state.segments.entry(self.segment).or_default();
        segment.definitions.extend(self.new_definitions.drain(..));
        for (lsn, end, extent) in self.new_entries.drain(..) {
            segment.add(lsn, end, extent);
        }
        let full = segment.bytes() >= self.segment_bytes;
        drop(guard);

        self.log.0.changed.send_replace(());
        if full { self.roll(newest + 1) } else { Ok(()) }
    }

    /// Writes `pending`, all of which is published.
    fn write(&mut self) -> DiskResult<()> {
        if !self.pending.is_empty() {
            self.file.write_all_at(&self.pending, self.written)?;
            self.written = self.end();
            self.pending.clear();
            self.pending.shrink_to(TAIL_BYTES as usize);
            self.published = 0;
            self.note_written();
        }
        Ok(())
    }

    /// Closes the last segment with its index, and starts one at `next`.
    fn roll(&mut self, next: Lsn) -> DiskResult<()> {
        self.log.0.state.lock().segments[&self.segment].put_index(&mut self.pending, next);
        self.write()?;
        self.file = create_segment(self.dir(), next)?;
        self.note_new(FileName::Segment(next));
        self.written = FILE_HEADER_LEN;
        self.defined.clear();

        let mut state = self.log.0.state.lock();
        state.segments.entry(self.segment).or_default().next = Some(next);
        state.segments.insert(next, Segment::empty());
        state.tail.clear();
        self.segment = next;
        Ok(())
    }

    /// Closes the last segment early, so that [`Writer::trim`] can remove it. Returns whether it
    /// held enough for that.
    pub fn close_segment(&mut self) -> DiskResult<bool> {
        self.publish()?;
        let newest = {
            let last = &self.log.0.state.lock().segments[&self.segment];
            (last.last_entry()).filter(|_| last.bytes() >= SMALL_SEGMENT_BYTES)
        };
        newest.map_or(Ok(false), |newest| self.roll(newest + 1).map(|()| true))
    }

    /// Publishes and writes everything. The mark holds once the rest is synced.
    pub fn flush(&mut self) -> DiskResult<(Mark, Unsynced)> {
        self.publish()?;
        self.write()?;
        let mark = Mark {
            segment: self.segment,
            offset: self.written,
        };
        let unsynced = Unsynced {
            dir: self.dir().clone(),
            files: std::mem::take(&mut self.unsynced),
            names_changed: std::mem::take(&mut self.names_changed),
        };
        Ok((mark, unsynced))
    }

    /// Removes the segments that hold nothing at or after `needed`, as far as the durable mark.
    pub fn trim(&mut self, needed: Lsn, durable: Mark) -> DiskResult<()> {
        let mut state = self.log.0.state.lock();
        let first = state.segments_from(needed.min(durable.segment)).next();
        let keep = first.map_or(Lsn::INVALID, |(start, _)| *start);
        let kept = state.segments.split_off(&keep);
        let old = std::mem::replace(&mut state.segments, kept);
        if let Some((&segment, last)) = old.last_key_value() {
            let offset = last.end();
            state.removed_end = Some(Place { segment, offset });
        }
        drop(state);
        if old.is_empty() {
            return Ok(());
        }
        // One at a time and before their entries' files, so that a crash leaves no hole.
        for start in old.keys() {
            self.dir().remove(&FileName::Segment(*start).text())?;
            self.dir().sync()?;
        }
        for name in self.dir().list()? {
            if matches!(FileName::parse(&name), Some(FileName::Changes(lsn)) if lsn < keep) {
                self.dir().remove(&name)?;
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
