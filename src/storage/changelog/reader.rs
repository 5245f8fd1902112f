//! Reading a change log, from its tail in memory or from its files.
//!
//! A reader has no position of its own: its caller keeps a [`Place`], and so can skip what another
//! reader has already been through. Each call says whether it may wait on the disk.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use walrelay_wire::{Lsn, PgError, SqlState};

use super::block::BLOCK_BYTES;
use super::definition::{Definition, DefinitionId};
use super::entry::{Change, Entry, Extent, Use};
use super::frame::{self, FILE_HEADER_LEN, Frame, Malformed, Version, tag};
use super::segment::{FileName, Segment};
use super::spill::Piece;
use super::summary::Summary;
use super::window::Window;
use super::{ChangeLog, Mark, State};
use crate::storage::disk::DiskError;

/// An entry that lists more tables than this is parsed once, and not again for each of its chunks.
const MANY_USES: usize = 64;
/// How much is read from a file of version 1 at a time, unless a frame is longer.
pub const READ_BYTES: usize = 256 << 10;

/// A point between two entries. Places of one log are ordered as its entries are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    pub segment: Lsn,
    pub offset: u64,
}

impl From<Place> for Mark {
    fn from(Place { segment, offset }: Place) -> Mark {
        Mark { segment, offset }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Io {
    /// Use only what is in memory. The caller is on a Tokio worker.
    Memory,
    Disk,
}

pub type ReadResult<T> = Result<T, ReadError>;

#[derive(Clone, Debug)]
pub enum ReadError {
    /// The same call will succeed with [`Io::Disk`].
    NeedsDisk,
    /// A change is longer than [`Reader::max_change_bytes`].
    Large,
    /// The decoder has opened the log anew, or dropped it.
    Closed,
    Failed(PgError),
}

impl From<PgError> for ReadError {
    fn from(error: PgError) -> ReadError {
        ReadError::Failed(error)
    }
}

impl From<DiskError> for ReadError {
    fn from(error: DiskError) -> ReadError {
        ReadError::Failed(error.into())
    }
}

impl From<ReadError> for PgError {
    fn from(error: ReadError) -> PgError {
        let code = SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE;
        match error {
            ReadError::Failed(error) => error,
            ReadError::NeedsDisk | ReadError::Large | ReadError::Closed => {
                PgError::new(code, "the change log was rebuilt while it was being read")
                    .with_hint("Start again from the slot's position.")
            }
        }
    }
}

fn removed() -> ReadError {
    let code = SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE;
    PgError::new(code, "the requested changes have already been removed").into()
}

/// An entry, and where it is.
#[derive(Clone, Debug)]
pub struct Found {
    pub entry: Entry,
    pub uses: Arc<[Use]>,
    /// The place of the next entry.
    pub next: Place,
    extent: Extent,
}

impl Found {
    /// How many bytes its changes take.
    pub fn size(&self) -> u64 {
        self.extent.len
    }

    pub fn is_spilled(&self) -> bool {
        self.extent.spilled
    }

    /// Whether it has no message, so that [`Found::uses`] tells all that its changes are about.
    pub fn changes_only_tables(&self) -> bool {
        self.extent.only_tables
    }
}

/// What a reader has fetched.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reads {
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub disk_time: Duration,
}

impl Reads {
    pub fn add(&mut self, more: Reads) {
        self.memory_bytes += more.memory_bytes;
        self.disk_bytes += more.disk_bytes;
        self.disk_time += more.disk_time;
    }
}

pub struct Reader {
    log: ChangeLog,
    segment: Window,
    /// The buffer for a large transaction, whose changes have a file of their own.
    changes: Window,
    definitions: Window,
    piece: Window,
    /// The last entry with [`MANY_USES`], and its place.
    wide: Option<(Place, Found)>,
    /// The end of the run that [`Reader::summary`] last looked at.
    run_end: Option<Place>,
    /// All of this segment up to this offset is known to be published.
    published: Place,
    reads: Reads,
    /// A longer change is not fetched from a file.
    pub max_change_bytes: usize,
}

impl State {
    pub(super) fn segment(&self, start: Lsn) -> ReadResult<&Segment> {
        if self.closed {
            return Err(ReadError::Closed);
        }
        let segment = self.segments.get(&start).ok_or_else(removed)?;
        match &segment.damage {
            Some(damage) => Err(damage.clone().into()),
            None => Ok(segment),
        }
    }

    /// The part of the tail that holds `offset` of the segment at `start`.
    fn tail_at(&self, start: Lsn, offset: u64) -> Option<(u64, Bytes)> {
        self.segments
            .keys()
            .next_back()
            .filter(|&&at| at == start)?;
        let blocks = self.tail.partition_point(|(at, _)| *at <= offset);
        let (at, block) = &self.tail[blocks.checked_sub(1)?];
        (offset - at < block.len() as u64).then(|| (*at, block.clone()))
    }
}

impl Reader {
    pub(super) fn new(log: ChangeLog) -> Reader {
        Reader {
            log,
            segment: Window::default(),
            changes: Window::default(),
            definitions: Window::default(),
            piece: Window::default(),
            wide: None,
            run_end: None,
            published: Place {
                segment: Lsn::INVALID,
                offset: 0,
            },
            reads: Reads::default(),
            max_change_bytes: usize::MAX,
        }
    }

    /// What has been fetched since the last call.
    pub fn take_reads(&mut self) -> Reads {
        std::mem::take(&mut self.reads)
    }

    /// Gives up its large buffers, so that a reader that stalls holds little. A small one is kept,
    /// since the next chunk starts in the same block.
    pub fn release_buffers(&mut self) {
        for window in [&mut self.segment, &mut self.changes] {
            if window.len() > 2 * BLOCK_BYTES {
                window.clear();
            }
        }
        self.piece.clear();
    }

    /// Frees its buffers and closes its files. Call it when there is nothing to read.
    pub fn rest(&mut self) {
        (self.segment, self.changes, self.definitions, self.wide) = Default::default();
    }

    pub(super) fn log(&self) -> &ChangeLog {
        &self.log
    }

    /// A place at or a little before the first entry at or after `position`.
    pub fn near(&self, position: Lsn) -> ReadResult<Place> {
        let state = self.log.0.state.lock();
        let first = state.segments.range(..=position).next_back();
        let (&start, segment) = first.ok_or_else(removed)?;
        let offset = segment.offset_before(position);
        Ok(Place {
            segment: start,
            offset,
        })
    }

    /// Moves `place` on while the entries there start before `position`. Returns whether it has
    /// come to one that does not.
    pub fn skip(&mut self, place: &mut Place, position: Lsn, io: Io) -> ReadResult<bool> {
        while let Some(found) = self.entry(place, io)? {
            if found.entry.at.start >= position {
                return Ok(true);
            }
            *place = found.next;
        }
        Ok(false)
    }

    /// Whether an entry follows `place`, which is moved over the ends of segments.
    pub fn has_entry(&mut self, place: &mut Place) -> ReadResult<bool> {
        if place.segment == self.published.segment && place.offset < self.published.offset {
            return Ok(true);
        }
        let state = self.log.0.state.lock();
        if state.removed_end == Some(*place)
            && let Some(&first) = state.segments.keys().next()
        {
            (place.segment, place.offset) = (first, FILE_HEADER_LEN);
        }
        loop {
            let segment = state.segment(place.segment)?;
            if place.offset < segment.end() {
                self.published = Place {
                    offset: segment.end(),
                    ..*place
                };
                return Ok(true);
            }
            let Some(next) = segment.next else {
                return Ok(false);
            };
            (place.segment, place.offset) = (next, FILE_HEADER_LEN);
        }
    }

    /// The summary of the run that starts at `place`, if one does, and the place behind that run.
    /// Does blocking I/O.
    pub fn summary(&mut self, place: Place) -> ReadResult<Option<(Summary, Place)>> {
        if self
            .run_end
            .is_some_and(|end| end.segment == place.segment && place < end)
        {
            return Ok(None);
        }
        let state = self.log.indexed(place.segment, Io::Disk)?;
        let run = state.segment(place.segment)?.run_at(place.offset);
        drop(state);
        let Some((start, step)) = run else {
            return Ok(None);
        };
        let end = *self.run_end.insert(Place {
            offset: step.offset,
            ..place
        });
        if start != place.offset || step.summary_at == 0 {
            return Ok(None);
        }
        let name = FileName::Segment(place.segment);
        let file = self.segment.file(&self.log.0.dir, name);
        let summary =
            file.and_then(|file| Ok(frame::read(&file, step.summary_at, Summary::parse)?));
        self.log.check_open()?;
        Ok(Some((summary?, end)))
    }

    /// The entry that follows `place`, if one has been published.
    pub fn entry(&mut self, place: &mut Place, io: Io) -> ReadResult<Option<Found>> {
        if !self.has_entry(place)? {
            return Ok(None);
        }
        if let Some((_, found)) = self.wide.as_ref().filter(|(at, _)| at == place) {
            return Ok(Some(found.clone()));
        }
        let (name, mut next) = (FileName::Segment(place.segment), *place);
        loop {
            let (head, size) =
                self.read(
                    name,
                    next.offset,
                    None,
                    usize::MAX,
                    io,
                    |frame, _| match frame.tag {
                        // Version 1 has definitions between its entries.
                        tag::DEFINITION => Ok(None),
                        _ => Entry::parse(frame).map(Some),
                    },
                )?;
            next.offset += size;
            if let Some((entry, extent, uses)) = head {
                next.offset += extent.inline_len();
                let found = Found {
                    entry,
                    uses,
                    next,
                    extent,
                };
                self.wide = (found.uses.len() > MANY_USES).then(|| (*place, found.clone()));
                return Ok(Some(found));
            }
        }
    }

    /// The change that is `offset` bytes into an entry's changes, and how many bytes it takes.
    #[inline]
    pub fn change(&mut self, found: &Found, offset: u64, io: Io) -> ReadResult<(Change<'_>, u64)> {
        let (name, base) = match found.extent.spilled {
            true => (FileName::Changes(found.entry.at.start), 0),
            false => (
                FileName::Segment(found.next.segment),
                found.next.offset - found.extent.len,
            ),
        };
        let len = found.extent.spilled.then_some(found.extent.len);
        self.read(
            name,
            base + offset,
            len,
            self.max_change_bytes,
            io,
            Change::parse,
        )
    }

    /// The change at `offset` of an open transaction, and how many bytes it takes.
    #[inline]
    pub fn piece_change(
        &mut self,
        piece: &Piece,
        offset: u64,
        io: Io,
    ) -> ReadResult<(Change<'_>, u64)> {
        if io == Io::Memory {
            return Err(ReadError::NeedsDisk);
        }
        if !self.piece.has_frame(offset, io) {
            let (began, span) = (Instant::now(), piece.span(offset));
            self.reads.disk_bytes += (self.piece).load(
                piece.file(),
                offset,
                piece.range.end,
                span,
                self.max_change_bytes,
            )?;
            self.reads.disk_time += began.elapsed();
        }
        (self.piece.frame(offset))
            .and_then(|frame| Ok((Change::parse(frame, Version::V2)?, frame.size)))
            .map_err(|error| error.at(piece.file().path(), offset).into())
    }

    /// The content of a definition that an entry of the segment at `start` uses.
    pub fn definition(&mut self, start: Lsn, id: DefinitionId, io: Io) -> ReadResult<Vec<u8>> {
        if io == Io::Memory {
            return Err(ReadError::NeedsDisk);
        }
        let state = self.log.indexed(start, io)?;
        let segment = state.segment(start)?;
        let (version, location) = (segment.version, segment.definitions.get(&id).copied());
        drop(state);
        let dir = &self.log.0.dir;
        let location = location.ok_or_else(|| {
            let path = dir.join(&FileName::Segment(start).text());
            DiskError::damaged(&path, "an entry uses a definition that is not there")
        })?;
        let name = match version {
            Version::V1 => FileName::Segment(start),
            Version::V2 => FileName::Definitions(location.file),
        };
        let file = self.definitions.file(dir, name);
        let content = file.and_then(|file| Ok(Definition::read(&file, location.offset, version)?));
        self.log.check_open()?;
        content
    }

    /// Parses the frame at `offset`. `len` is the length of the changes in an entry's own file.
    #[inline]
    fn read<'a, T>(
        &'a mut self,
        name: FileName,
        offset: u64,
        len: Option<u64>,
        max_bytes: usize,
        io: Io,
        parse: impl FnOnce(Frame<'a>, Version) -> Result<T, Malformed>,
    ) -> ReadResult<(T, u64)> {
        let window = match len {
            Some(_) => &mut self.changes,
            None => &mut self.segment,
        };
        window.turn_to(name);
        if !window.has_frame(offset, io) {
            let reads = self.log.fetch(window, name, offset, len, max_bytes, io)?;
            self.reads.add(reads);
        }
        (window.frame(offset))
            .and_then(|frame| Ok((parse(frame, window.version)?, frame.size)))
            .map_err(|error| error.at(&self.log.0.dir.join(&name.text()), offset).into())
    }
}

impl ChangeLog {
    /// Fails if the decoder has reopened the log. Call it after each read, because recovery can
    /// rewrite the file that was read.
    fn check_open(&self) -> ReadResult<()> {
        match self.0.state.lock().closed {
            true => Err(ReadError::Closed),
            false => Ok(()),
        }
    }

    /// Moves a window to the frame at `offset`.
    fn fetch(
        &self,
        window: &mut Window,
        name: FileName,
        offset: u64,
        len: Option<u64>,
        max_bytes: usize,
        io: Io,
    ) -> ReadResult<Reads> {
        let (mut reads, mut end, mut span) = (Reads::default(), len.unwrap_or_default(), None);
        if let FileName::Segment(start) = name {
            let state = self.indexed(start, io)?;
            let segment = state.segment(start)?;
            if let Some((at, frames)) = state.tail_at(start, offset) {
                window.show(at, frames);
                reads.memory_bytes = window.from(offset).len() as u64;
                return Ok(reads);
            }
            end = segment.end();
            span = segment.blocks.find(offset, segment.written().offset);
        }
        if io == Io::Memory {
            return Err(ReadError::NeedsDisk);
        }
        let began = Instant::now();
        let file = window.file(&self.0.dir, name);
        let loaded = file.and_then(|file| window.load(&file, offset, end, span, max_bytes));
        self.check_open()?;
        (reads.disk_bytes, reads.disk_time) = (loaded?, began.elapsed());
        Ok(reads)
    }
}
