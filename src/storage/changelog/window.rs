//! The part of one file that a reader has in memory, and how it is moved.

use bytes::Bytes;

use super::block::{Blocks, Span};
use super::frame::{self, FILE_HEADER_LEN, Frame, Malformed, Version, tag};
use super::reader::{Io, READ_BYTES, ReadError, ReadResult};
use super::segment::FileName;
use crate::storage::disk::{Dir, Open, OpenFile};

#[derive(Default)]
pub struct Window {
    pub name: Option<FileName>,
    file: Option<OpenFile>,
    /// The index of an entry's own file. A segment's is in the log.
    blocks: Blocks,
    pub version: Version,
    /// The position of `frames`.
    offset: u64,
    frames: Bytes,
    is_from_disk: bool,
}

impl Window {
    /// What it holds from `offset` on.
    #[inline]
    pub fn from(&self, offset: u64) -> &[u8] {
        let skip = offset.checked_sub(self.offset);
        let rest = skip.and_then(|skip| self.frames.get(skip as usize..));
        rest.unwrap_or_default()
    }

    /// What was left over from the disk does not count for [`Io::Memory`]: the caller would render
    /// it, find that the next block needs the disk, and have to render it again.
    #[inline]
    pub fn has_frame(&self, offset: u64, io: Io) -> bool {
        let rest = self.from(offset);
        (io == Io::Disk || !self.is_from_disk)
            && (self.version.claimed_len(rest)).is_some_and(|len| len <= rest.len())
    }

    #[inline]
    pub fn frame(&self, offset: u64) -> Result<Frame<'_>, Malformed> {
        self.version.frame(self.from(offset))
    }

    pub fn len(&self) -> usize {
        self.frames.len()
    }

    pub fn clear(&mut self) {
        self.frames = Bytes::new();
    }

    /// Starts over, unless it is in this file already.
    #[inline]
    pub fn turn_to(&mut self, name: FileName) {
        if self.name != Some(name) {
            *self = Window::default();
            self.name = Some(name);
        }
    }

    /// Shows frames of the log's tail.
    pub fn show(&mut self, offset: u64, frames: Bytes) {
        (self.offset, self.frames, self.is_from_disk) = (offset, frames, false);
    }

    /// Its file, which is opened on the first use.
    pub fn file(&mut self, dir: &Dir, name: FileName) -> ReadResult<OpenFile> {
        self.turn_to(name);
        if let Some(file) = &self.file {
            return Ok(file.clone());
        }
        let file = dir.open(&name.text(), Open::Read)?;
        self.version = frame::read_header(&file)?;
        if matches!((name, self.version), (FileName::Changes(_), Version::V2)) {
            let parse = |frame: Frame<'_>| Ok(Blocks::parse(&mut frame.fields(tag::INDEX)?)?);
            self.blocks = frame::read_index(&file, parse)?;
        }
        Ok(self.file.insert(file).clone())
    }

    /// Reads the frames at `offset` of a file whose frames end at `end`. `span` is their block in a
    /// segment. Returns how many bytes came from the disk.
    pub fn load(
        &mut self,
        file: &OpenFile,
        offset: u64,
        end: u64,
        span: Option<Span>,
        max_bytes: usize,
    ) -> ReadResult<u64> {
        self.clear();
        self.is_from_disk = true;
        if self.version == Version::V1 {
            return self.load_plain(file, offset, end, max_bytes);
        }
        let span = span.or_else(|| self.blocks.find(offset, end));
        let span = span.ok_or_else(|| Malformed::Truncated.at(file.path(), offset))?;
        if span.len() > max_bytes {
            return Err(ReadError::Large);
        }
        (self.offset, self.frames) = (span.block.start, span.read(file)?);
        Ok(span.block.stored)
    }

    /// In version 1 a position is a place in the file, counted past the header in an entry's own.
    fn load_plain(
        &mut self,
        file: &OpenFile,
        offset: u64,
        end: u64,
        max_bytes: usize,
    ) -> ReadResult<u64> {
        let base = match self.name {
            Some(FileName::Changes(_)) => FILE_HEADER_LEN,
            _ => 0,
        };
        let available =
            (end.min(file.size()?.saturating_sub(base))).saturating_sub(offset) as usize;
        let mut bytes = vec![0; available.min(READ_BYTES)];
        file.read_exact_at(&mut bytes, base + offset)?;
        let have = bytes.len();
        if let Some(len) =
            (Version::V1.claimed_len(&bytes)).filter(|len| (have..=available).contains(len))
        {
            if len > max_bytes {
                return Err(ReadError::Large);
            }
            bytes.resize(len, 0);
            file.read_exact_at(&mut bytes[have..], base + offset + have as u64)?;
        }
        (self.offset, self.frames) = (offset, bytes.into());
        Ok(self.frames.len() as u64)
    }
}
