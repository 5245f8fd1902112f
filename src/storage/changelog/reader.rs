//! Reading a change log, from its tail in memory or from its files.
//!
//! A reader has no position of its own: its caller keeps a [`Place`], and so can skip what another
//! reader has already been through. Each call says whether it may wait on the disk.

use std::time::{Duration, Instant};

use bytes::Bytes;
use walrelay_wire::{Lsn, PgError, SqlState};

use super::definition::{Definition, DefinitionId};
use super::entry::{Change, Entry, Extent, Use};
use super::frame::{self, FILE_HEADER_LEN, Frame, Malformed, tag};
use super::segment::{self, FileName, Segment};
use super::{ChangeLog, Mark, State};
use crate::storage::disk::{DiskError, Open, OpenFile};

/// How much is read from a file at a time, unless a frame is longer.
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
    /// The call must not wait.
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
    pub uses: Vec<Use>,
    /// The place behind it.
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

/// Some bytes of one file.
#[derive(Default)]
struct Window {
    name: Option<FileName>,
    file: Option<OpenFile>,
    offset: u64,
    bytes: Bytes,
}

impl Window {
    /// What it holds from `offset` on.
    #[inline]
    fn from(&self, offset: u64) -> &[u8] {
        let skip = offset.checked_sub(self.offset);
        let rest = skip.and_then(|skip| self.bytes.get(skip as usize..));
        rest.unwrap_or_default()
    }

    #[inline]
    fn has_frame(&self, name: FileName, offset: u64) -> bool {
        let rest = self.from(offset);
        self.name == Some(name) && frame::claimed_len(rest).is_some_and(|len| len <= rest.len())
    }
}

pub struct Reader {
    log: ChangeLog,
    /// One for segments and one for entries' own files.
    windows: [Window; 2],
    /// All of this segment up to this offset is known to be published.
    published: Place,
    reads: Reads,
    /// A longer change is not fetched from a file.
    pub max_change_bytes: usize,
}

impl State {
    fn segment(&self, start: Lsn) -> ReadResult<&Segment> {
        if self.closed {
            return Err(ReadError::Closed);
        }
        let segment = self.segments.get(&start).ok_or_else(removed)?;
        match &segment.damage {
            Some(damage) => Err(damage.clone().into()),
            None => Ok(segment),
        }
    }

    /// The block of the tail that holds `offset` of the segment at `start`.
    fn tail_block(&self, start: Lsn, offset: u64) -> Option<(u64, Bytes)> {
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
            windows: Default::default(),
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

    /// Gives up its buffers, so that a reader that stalls holds none.
    pub fn release_buffers(&mut self) {
        for window in &mut self.windows {
            window.bytes = Bytes::new();
        }
    }

    /// Gives up its buffers and files, for a while with nothing to read.
    pub fn rest(&mut self) {
        self.windows = Default::default();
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

    /// The entry that follows `place`, if one has been published.
    pub fn entry(&mut self, place: &mut Place, io: Io) -> ReadResult<Option<Found>> {
        if !self.has_entry(place)? {
            return Ok(None);
        }
        let mut next = *place;
        loop {
            let name = FileName::Segment(next.segment);
            let (head, size) = self.read(name, next.offset, io, |frame| match frame.tag {
                tag::DEFINITION => Ok(None),
                _ => Entry::parse(frame).map(Some),
            })?;
            next.offset += size;
            if let Some((entry, extent, uses)) = head {
                next.offset += extent.inline_len();
                return Ok(Some(Found {
                    entry,
                    uses,
                    next,
                    extent,
                }));
            }
        }
    }

    /// The change that is `offset` bytes into an entry's changes, and how many bytes it takes.
    #[inline]
    pub fn change(&mut self, found: &Found, offset: u64, io: Io) -> ReadResult<(Change<'_>, u64)> {
        let (name, base) = if found.extent.spilled {
            (FileName::Changes(found.entry.at.start), FILE_HEADER_LEN)
        } else {
            let base = found.next.offset - found.extent.len;
            (FileName::Segment(found.next.segment), base)
        };
        self.read(name, base + offset, io, Change::parse)
    }

    /// The content of a definition that an entry of the segment at `start` uses.
    pub fn definition(&mut self, start: Lsn, id: DefinitionId, io: Io) -> ReadResult<&[u8]> {
        let name = FileName::Segment(start);
        let state = self.log.0.state.lock();
        let offset = state.segment(start)?.definitions.get(&id).copied();
        drop(state);
        let offset = offset.ok_or_else(|| {
            let path = self.log.0.dir.join(&name.text());
            DiskError::damaged(&path, "an entry uses a definition that is not there")
        })?;
        let ((_, content), _) = self.read(name, offset, io, Definition::parse)?;
        Ok(content)
    }

    #[inline]
    fn read<'a, T>(
        &'a mut self,
        name: FileName,
        offset: u64,
        io: Io,
        parse: impl FnOnce(Frame<'a>) -> Result<T, Malformed>,
    ) -> ReadResult<(T, u64)> {
        let which = usize::from(matches!(name, FileName::Changes(_)));
        if !self.windows[which].has_frame(name, offset) {
            self.fetch(which, name, offset, io)?;
        }
        Frame::parse(self.windows[which].from(offset))
            .and_then(|frame| Ok((parse(frame)?, frame.size())))
            .map_err(|error| error.at(&self.log.0.dir.join(&name.text()), offset).into())
    }

    /// Moves a window to the frame at `offset`.
    fn fetch(&mut self, which: usize, name: FileName, offset: u64, io: Io) -> ReadResult<()> {
        let window = &mut self.windows[which];
        if window.name != Some(name) {
            *window = Window::default();
            window.name = Some(name);
        }
        // Beyond what is published, a file can hold half of a write.
        let mut end = u64::MAX;
        if let FileName::Segment(start) = name {
            let state = self.log.0.state.lock();
            end = state.segment(start)?.end();
            if let Some(block) = state.tail_block(start, offset) {
                (window.offset, window.bytes) = block;
                self.reads.memory_bytes += window.from(offset).len() as u64;
                return Ok(());
            }
        }
        if io == Io::Memory {
            return Err(ReadError::NeedsDisk);
        }
        let began = Instant::now();
        window.bytes = Bytes::new();
        let read = (|| {
            let file = match &mut window.file {
                Some(file) => file,
                closed => {
                    let file = self.log.0.dir.open(&name.text(), Open::Read)?;
                    segment::check_header(&file)?;
                    closed.insert(file)
                }
            };
            let available = end.min(file.size()?).saturating_sub(offset) as usize;
            let mut bytes = vec![0; available.min(READ_BYTES)];
            file.read_exact_at(&mut bytes, offset)?;
            let have = bytes.len();
            let tag = bytes.get(frame::HEADER_LEN - 1).copied();
            let is_change = !matches!(tag, Some(tag::DEFINITION | tag::ENTRY));
            if let Some(len) =
                frame::claimed_len(&bytes).filter(|len| (have..=available).contains(len))
            {
                if is_change && len > self.max_change_bytes {
                    return Err(ReadError::Large);
                }
                bytes.resize(len, 0);
                file.read_exact_at(&mut bytes[have..], offset + have as u64)?;
            }
            Ok(bytes)
        })();
        // Another writer may have changed the file meanwhile.
        if self.log.0.state.lock().closed {
            return Err(ReadError::Closed);
        }
        (window.offset, window.bytes) = (offset, read?.into());
        self.reads.disk_bytes += window.bytes.len() as u64;
        self.reads.disk_time += began.elapsed();
        Ok(())
    }
}
