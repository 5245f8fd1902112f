//! The one framing of transaction buffers, spill files and segments.
//!
//! A frame is the length of its payload, a CRC-32C of its tag and payload, the tag, and the
//! payload. Numbers are little-endian. Every file opens with a frame that gives the format version.

use std::path::Path;

use bytes::BufMut;
use walrelay_wire::{Reader, Truncated};

use crate::storage::disk::{DiskError, DiskResult};

pub const VERSION: u32 = 2;
const MAGIC: &[u8; 16] = b"walrelay changes";

const CHECKED_FROM: usize = 8;
pub const HEADER_LEN: usize = CHECKED_FROM + 1;
/// The length of the frame that opens a file.
pub const FILE_HEADER_LEN: u64 = (HEADER_LEN + MAGIC.len() + 4) as u64;

pub mod tag {
    pub const FILE: u8 = b'F';
    pub const DEFINITION: u8 = b'R';
    pub const ENTRY: u8 = b'E';
    pub const INDEX: u8 = b'X';
    pub const MESSAGE: u8 = b'M';
    pub const INSERT: u8 = b'I';
    pub const UPDATE: u8 = b'U';
    pub const DELETE: u8 = b'D';
    pub const TRUNCATE: u8 = b'T';
    pub const INVALIDATE: u8 = b'V';
}

/// Why bytes are not a frame, or a payload is not what its tag says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a frame is cut short")]
    Truncated,
    #[error("a frame's checksum does not match")]
    Checksum,
    #[error("a frame is not of the kind that belongs there")]
    Unexpected,
}

impl From<Truncated> for Malformed {
    fn from(_: Truncated) -> Malformed {
        Malformed::Truncated
    }
}

impl Malformed {
    pub fn at(self, path: &Path, offset: u64) -> DiskError {
        DiskError::damaged(path, format!("{self}, at byte {offset}"))
    }
}

#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub tag: u8,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The frame that `bytes` begin with, checked.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Frame<'a>, Malformed> {
        let mut fields = Reader::new(bytes);
        let (len, crc) = (fields.u32()?, fields.u32()?);
        let checked = fields.take(1 + len as usize)?;
        if crc32c::crc32c(checked) != crc {
            return Err(Malformed::Checksum);
        }
        Ok(Frame {
            tag: checked[0],
            payload: &checked[1..],
        })
    }

    /// Its length with its header.
    pub fn size(&self) -> u64 {
        (HEADER_LEN + self.payload.len()) as u64
    }
}

/// How long the frame that `bytes` begin with claims to be.
#[inline]
pub fn claimed_len(bytes: &[u8]) -> Option<usize> {
    let len = u32::from_le_bytes(*bytes.first_chunk()?);
    Some(HEADER_LEN + len as usize)
}

/// Appends a frame. The caller keeps its payload under 4 GiB.
#[inline]
pub fn put(out: &mut Vec<u8>, tag: u8, payload: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.put_u64(0);
    out.push(tag);
    payload(out);
    let (header, checked) = out[start..].split_at_mut(CHECKED_FROM);
    header[..4].copy_from_slice(&(checked.len() as u32 - 1).to_le_bytes());
    header[4..].copy_from_slice(&crc32c::crc32c(checked).to_le_bytes());
}

pub fn file_header() -> Vec<u8> {
    let mut out = Vec::new();
    put(&mut out, tag::FILE, |out| {
        out.put_slice(MAGIC);
        out.put_u32_le(VERSION);
    });
    out
}

/// Checks the frame that the file at `path` opens with, and returns its format version.
pub fn check_file_header(path: &Path, bytes: &[u8]) -> DiskResult<u32> {
    let version = || {
        let frame = Frame::parse(bytes)?;
        match frame.payload.strip_prefix(MAGIC) {
            Some(rest) if frame.tag == tag::FILE => Ok(Reader::new(rest).u32()?),
            _ => Err(Malformed::Unexpected),
        }
    };
    match version().map_err(|error| error.at(path, 0))? {
        version @ ..=VERSION => Ok(version),
        found => Err(DiskError::TooNew {
            path: path.to_owned(),
            found,
            known: VERSION,
        }),
    }
}

/// Appends bytes behind their length.
#[inline]
pub fn put_counted(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u32_le(bytes.len() as u32);
    out.put_slice(bytes);
}

#[inline]
pub fn counted<'a>(fields: &mut Reader<'a>) -> Result<&'a [u8], Truncated> {
    let len = fields.u32()?;
    fields.take(len as usize)
}
