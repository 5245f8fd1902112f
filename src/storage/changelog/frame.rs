//! Frames: how a change log's files, and the blocks in them, are cut into parts.
//!
//! A file is a run of *checked* frames: the payload's length, a CRC-32C of tag and payload, the tag,
//! and the payload. The first gives the format version. In version 2, entries and changes are *bare*
//! frames, without a checksum, inside checked and compressed blocks. Numbers are little-endian.

use std::path::Path;

use bytes::BufMut;
use walrelay_wire::{Reader, Truncated};

use crate::storage::disk::{DiskError, DiskResult, OpenFile};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Version {
    /// Entries and changes lie in the file as checked frames.
    V1 = 1,
    #[default]
    V2 = 2,
}

const MAGIC: &[u8; 16] = b"walrelay changes";

const CHECKED_HEADER_LEN: usize = 9;
const BARE_HEADER_LEN: usize = 5;
/// The length of the frame that opens a file.
pub const FILE_HEADER_LEN: u64 = (CHECKED_HEADER_LEN + MAGIC.len() + 4) as u64;

pub mod tag {
    pub const FILE: u8 = b'F';
    pub const DEFINITION: u8 = b'R';
    pub const SUMMARY: u8 = b'S';
    pub const BLOCK: u8 = b'B';
    pub const INDEX_V1: u8 = b'X';
    pub const INDEX: u8 = b'Y';
    pub const ENTRY: u8 = b'E';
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
    /// Its length with its header.
    pub size: u64,
}

impl<'a> Frame<'a> {
    /// The checked frame that `bytes` begin with.
    #[inline]
    pub fn checked(bytes: &'a [u8]) -> Result<Frame<'a>, Malformed> {
        let mut fields = Reader::new(bytes);
        let (len, crc) = (fields.u32()?, fields.u32()?);
        let checked = fields.take(1 + len as usize)?;
        if crc32c::crc32c(checked) != crc {
            return Err(Malformed::Checksum);
        }
        Ok(Frame {
            tag: checked[0],
            payload: &checked[1..],
            size: CHECKED_HEADER_LEN as u64 + u64::from(len),
        })
    }

    /// The fields of its payload, if it has this tag.
    pub fn fields(self, tag: u8) -> Result<Reader<'a>, Malformed> {
        (self.tag == tag)
            .then(|| Reader::new(self.payload))
            .ok_or(Malformed::Unexpected)
    }
}

impl Version {
    /// The entry or change that `bytes` begin with.
    #[inline]
    pub fn frame(self, bytes: &[u8]) -> Result<Frame<'_>, Malformed> {
        if self == Version::V1 {
            return Frame::checked(bytes);
        }
        let mut fields = Reader::new(bytes);
        let (len, tag) = (fields.u32()?, fields.u8()?);
        Ok(Frame {
            tag,
            payload: fields.take(len as usize)?,
            size: BARE_HEADER_LEN as u64 + u64::from(len),
        })
    }

    /// How long the entry or change that `bytes` begin with claims to be.
    #[inline]
    pub fn claimed_len(self, bytes: &[u8]) -> Option<usize> {
        let len = u32::from_le_bytes(*bytes.first_chunk()?) as usize;
        Some(match self {
            Version::V1 => CHECKED_HEADER_LEN + len,
            Version::V2 => BARE_HEADER_LEN + len,
        })
    }
}

/// Appends a bare frame. The caller keeps its payload under 4 GiB.
#[inline]
pub fn put_bare(out: &mut Vec<u8>, tag: u8, payload: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.put_slice(&[0, 0, 0, 0, tag]);
    payload(out);
    let len = (out.len() - start - BARE_HEADER_LEN) as u32;
    out[start..start + 4].copy_from_slice(&len.to_le_bytes());
}

/// Writes a checked frame whose payload is `head` and then `rest`, and moves `at` past it.
pub fn write(file: &OpenFile, at: &mut u64, tag: u8, head: &[u8], rest: &[u8]) -> DiskResult<()> {
    /// A longer rest gets a write of its own, which is cheaper than copying it.
    const MAX_COPIED: usize = 64 << 10;
    let crc = [&[tag], head, rest]
        .into_iter()
        .fold(0, crc32c::crc32c_append);
    let len = (head.len() + rest.len()) as u32;
    let (copied, rest) = rest.split_at(if rest.len() > MAX_COPIED {
        0
    } else {
        rest.len()
    });
    let front = [
        &len.to_le_bytes()[..],
        &crc.to_le_bytes(),
        &[tag],
        head,
        copied,
    ]
    .concat();
    for part in [&front, rest].into_iter().filter(|part| !part.is_empty()) {
        file.write_all_at(part, *at)?;
        *at += part.len() as u64;
    }
    Ok(())
}

/// Reads the checked frame at `at`, and has `parse` make something of it.
pub fn read<T>(
    file: &OpenFile,
    at: u64,
    parse: impl FnOnce(Frame<'_>) -> Result<T, Malformed>,
) -> DiskResult<T> {
    let available = file.size()?.saturating_sub(at) as usize;
    let mut bytes = vec![0; available.min(4096)];
    file.read_exact_at(&mut bytes, at)?;
    let have = bytes.len();
    if let Some(len) = Version::V1
        .claimed_len(&bytes)
        .filter(|len| (have..=available).contains(len))
    {
        bytes.resize(len, 0);
        file.read_exact_at(&mut bytes[have..], at + have as u64)?;
    }
    (Frame::checked(&bytes).and_then(parse)).map_err(|error| error.at(file.path(), at))
}

/// Writes the index that closes a file at `at`, and returns the file's length. The index ends with
/// its own offset, which is how [`read_index`] finds it.
pub fn write_index(file: &OpenFile, mut at: u64, index: &[u8]) -> DiskResult<u64> {
    let pointer = at.to_le_bytes();
    write(file, &mut at, tag::INDEX, index, &pointer)?;
    Ok(at)
}

pub fn read_index<T>(
    file: &OpenFile,
    parse: impl FnOnce(Frame<'_>) -> Result<T, Malformed>,
) -> DiskResult<T> {
    let (size, mut pointer) = (file.size()?, [0; 8]);
    file.read_exact_at(&mut pointer, size.saturating_sub(8))?;
    read(file, u64::from_le_bytes(pointer).min(size), parse)
}

pub fn write_header(file: &OpenFile) -> DiskResult<()> {
    write(
        file,
        &mut 0,
        tag::FILE,
        MAGIC,
        &(Version::V2 as u32).to_le_bytes(),
    )
}

/// Checks the frame that a file opens with, and returns its format version.
pub fn read_header(file: &OpenFile) -> DiskResult<Version> {
    let mut header = [0; FILE_HEADER_LEN as usize];
    file.read_exact_at(&mut header, 0)?;
    let number = || {
        let mut fields = Frame::checked(&header)?.fields(tag::FILE)?;
        match fields.array()? == *MAGIC {
            true => Ok(fields.u32()?),
            false => Err(Malformed::Unexpected),
        }
    };
    match number().map_err(|error| error.at(file.path(), 0))? {
        ..=1 => Ok(Version::V1),
        2 => Ok(Version::V2),
        found => Err(DiskError::TooNew {
            path: file.path().to_owned(),
            found,
            known: Version::V2 as u32,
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

/// Appends a count, and that many rows of 64-bit numbers.
pub fn put_rows<const N: usize>(out: &mut Vec<u8>, rows: impl ExactSizeIterator<Item = [u64; N]>) {
    out.put_u32_le(rows.len() as u32);
    rows.flatten().for_each(|number| out.put_u64_le(number));
}

pub fn rows<'a, const N: usize>(
    fields: &mut Reader<'a>,
) -> Result<impl Iterator<Item = [u64; N]> + use<'a, N>, Truncated> {
    let count = fields.u32()? as usize;
    let numbers = fields.take(count * N * 8)?.as_chunks::<8>().0;
    Ok((numbers.as_chunks::<N>().0.iter()).map(|row| row.map(u64::from_le_bytes)))
}
