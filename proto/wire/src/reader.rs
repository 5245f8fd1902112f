//! Bounds-checked reading of fields from a byte slice.

use crate::Lsn;

/// The input ended inside a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the data ends inside a field")]
pub struct Truncated;

/// A cursor over bytes. The wire is big-endian (`be_*`); WAL and stored values are little-endian.
#[derive(Clone, Debug)]
pub struct Reader<'a> {
    rest: &'a [u8],
}

macro_rules! integers {
    ($($name:ident: $int:ty = $from:ident;)*) => {$(
        #[inline]
        pub fn $name(&mut self) -> Result<$int, Truncated> {
            self.array().map(<$int>::$from)
        }
    )*};
}

impl<'a> Reader<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Reader<'a> {
        Reader { rest: bytes }
    }

    /// What has not been read yet.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Truncated> {
        self.rest.split_off(..len).ok_or(Truncated)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Truncated> {
        let (field, rest) = self.rest.split_first_chunk().ok_or(Truncated)?;
        self.rest = rest;
        Ok(*field)
    }

    /// The bytes before the next NUL, which is consumed too.
    #[inline]
    pub fn cstr(&mut self) -> Result<&'a [u8], Truncated> {
        let text = self.take(memchr::memchr(0, self.rest).ok_or(Truncated)?)?;
        self.take(1)?;
        Ok(text)
    }

    #[inline]
    pub fn lsn(&mut self) -> Result<Lsn, Truncated> {
        self.u64().map(Lsn)
    }

    integers! {
        u8: u8 = from_le_bytes;
        u16: u16 = from_le_bytes;
        u32: u32 = from_le_bytes;
        u64: u64 = from_le_bytes;
        i16: i16 = from_le_bytes;
        i32: i32 = from_le_bytes;
        i64: i64 = from_le_bytes;
        be_u16: u16 = from_be_bytes;
        be_u32: u32 = from_be_bytes;
        be_u64: u64 = from_be_bytes;
        be_i16: i16 = from_be_bytes;
        be_i32: i32 = from_be_bytes;
        be_i64: i64 = from_be_bytes;
    }
}
