//! The heap records that change rows. Pruning, freezing and locking change none.

use super::{Malformed, Tuple};
use crate::{Block, Contents, Record, RelFile, Rmgr};
use walrelay_wire::{Oid, Reader, Xid};

const OPERATION: u8 = 0x70;

/// Where a tuple lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub block: u32,
    pub offset: u16,
}

#[derive(Clone, Debug)]
pub enum HeapRecord<'a> {
    Insert(Insert<'a>),
    MultiInsert(MultiInsert<'a>),
    Update(Update<'a>),
    Delete(Delete<'a>),
    Truncate(Truncate<'a>),
    /// Confirms the transaction's speculative insert (`INSERT ... ON CONFLICT`).
    Confirm {
        file: RelFile,
    },
    /// A catalog tuple's data was overwritten outside any transaction.
    InPlace {
        file: RelFile,
        place: Place,
        data: &'a [u8],
    },
    /// Comes before each change to a catalog.
    NewCid {
        file: RelFile,
        top_xid: Xid,
    },
}

impl<'a> HeapRecord<'a> {
    /// `None` for any other record.
    #[inline]
    pub fn parse(
        record: &Record<'a>,
        contents: &Contents<'a>,
    ) -> Result<Option<HeapRecord<'a>>, Malformed> {
        let mut main = Reader::new(contents.main);
        let block = || contents.block(0).ok_or(Malformed("a record names no page"));
        let place = |block: &Block<'_>, offset| Place {
            block: block.number,
            offset,
        };
        Ok(Some(match (record.rmgr, record.info & OPERATION) {
            (Rmgr::HEAP, 0x00) => {
                let block = block()?;
                HeapRecord::Insert(Insert {
                    file: block.file,
                    place: place(&block, main.u16()?),
                    flags: main.u8()?,
                    data: block.data,
                })
            }
            (Rmgr::HEAP, 0x10) => {
                let block = block()?;
                let (_xmax, offset, _lock_bits) = (main.u32()?, main.u16()?, main.u8()?);
                HeapRecord::Delete(Delete {
                    file: block.file,
                    place: place(&block, offset),
                    flags: main.u8()?,
                    old: main.rest(),
                })
            }
            (Rmgr::HEAP, 0x20 | 0x40) => {
                let block = block()?;
                let (_xmax, old_offset, _lock_bits) = (main.u32()?, main.u16()?, main.u8()?);
                let (flags, _new_xmax, new_offset) = (main.u8()?, main.u32()?, main.u16()?);
                HeapRecord::Update(Update {
                    file: block.file,
                    from: place(contents.block(1).as_ref().unwrap_or(&block), old_offset),
                    to: place(&block, new_offset),
                    flags,
                    data: block.data,
                    old: main.rest(),
                })
            }
            (Rmgr::HEAP, 0x30) => {
                let (database, count, [flags, ..]) = (main.u32()?, main.u32()?, main.array::<4>()?);
                HeapRecord::Truncate(Truncate {
                    database: Oid(database),
                    cascade: flags & 1 != 0,
                    restart_identity: flags & 2 != 0,
                    relations: main.take((count as usize).saturating_mul(4))?,
                })
            }
            (Rmgr::HEAP, 0x50) => HeapRecord::Confirm {
                file: block()?.file,
            },
            (Rmgr::HEAP, 0x70) => {
                let block = block()?;
                HeapRecord::InPlace {
                    file: block.file,
                    place: place(&block, main.u16()?),
                    data: block.data,
                }
            }
            (Rmgr::HEAP2, 0x50) => {
                let block = block()?;
                let ([flags, _], count) = (main.array()?, main.u16()?);
                HeapRecord::MultiInsert(MultiInsert {
                    file: block.file,
                    block: block.number,
                    count,
                    flags,
                    offsets: main.rest(),
                    data: block.data,
                })
            }
            (Rmgr::HEAP2, 0x70) => {
                let (top_xid, _command_ids) = (Xid(main.u32()?), main.take(12)?);
                let file = RelFile::read(&mut main)?;
                HeapRecord::NewCid { file, top_xid }
            }
            _ => return Ok(None),
        }))
    }
}

const INSERT_LAST_IN_MULTI: u8 = 1 << 1;
const INSERT_SPECULATIVE: u8 = 1 << 2;
const INSERT_HAS_TUPLE: u8 = 1 << 3;

#[derive(Clone, Debug)]
pub struct Insert<'a> {
    pub file: RelFile,
    pub place: Place,
    flags: u8,
    data: &'a [u8],
}

impl<'a> Insert<'a> {
    /// Whether it was logged for logical decoding. Changes to catalogs are not.
    pub fn is_logical(&self) -> bool {
        self.flags & INSERT_HAS_TUPLE != 0
    }

    /// Whether it counts only if a [`HeapRecord::Confirm`] follows.
    pub fn is_speculative(&self) -> bool {
        self.flags & INSERT_SPECULATIVE != 0
    }

    /// The inserted tuple. If the record has a page image, it holds the tuple only for a logical
    /// insert.
    #[inline]
    pub fn tuple(&self) -> Result<Tuple<'a>, Malformed> {
        Tuple::parse(self.data)
    }
}

/// Several rows for one page, from `COPY` or for a catalog.
#[derive(Clone, Debug)]
pub struct MultiInsert<'a> {
    pub file: RelFile,
    pub block: u32,
    pub count: u16,
    flags: u8,
    offsets: &'a [u8],
    data: &'a [u8],
}

impl<'a> MultiInsert<'a> {
    /// Whether it was logged for logical decoding. Changes to catalogs are not.
    pub fn is_logical(&self) -> bool {
        self.flags & INSERT_HAS_TUPLE != 0
    }

    /// Whether it ends its batch. The TOAST chunks of a whole batch come before its first record.
    pub fn is_last(&self) -> bool {
        self.flags & INSERT_LAST_IN_MULTI != 0
    }

    /// Where each tuple goes. A record that initialises its page lists no offsets: they count up.
    pub fn places(&self) -> impl Iterator<Item = Place> + use<'a> {
        let (block, mut offsets) = (self.block, Reader::new(self.offsets));
        (1..=self.count).map(move |nth| Place {
            block,
            offset: offsets.u16().unwrap_or(nth),
        })
    }

    /// The inserted tuples. If the record has a page image, it holds them only for a logical
    /// insert.
    #[inline]
    pub fn tuples(&self) -> impl Iterator<Item = Result<Tuple<'a>, Malformed>> + use<'a> {
        let mut data = Reader::new(self.data);
        let mut padding = 0;
        (0..self.count).map(move |_| {
            data.take(padding)?;
            let len = usize::from(data.u16()?) + 5;
            padding = len % 2;
            Tuple::parse(data.take(len)?)
        })
    }
}

#[derive(Clone, Debug)]
pub struct Update<'a> {
    pub file: RelFile,
    pub from: Place,
    pub to: Place,
    flags: u8,
    data: &'a [u8],
    old: &'a [u8],
}

impl<'a> Update<'a> {
    const HAS_OLD: u8 = 1 << 2 | 1 << 3;
    const HAS_NEW: u8 = 1 << 4;
    const SHARES_PREFIX: u8 = 1 << 5;
    const SHARES_SUFFIX: u8 = 1 << 6;

    /// The new row, if the update was logged for logical decoding.
    #[inline]
    pub fn new_tuple(&self) -> Result<Option<Tuple<'a>>, Malformed> {
        logged(self.flags & Self::HAS_NEW, self.data)
    }

    /// The old row's replica identity, if it was logged.
    #[inline]
    pub fn old_tuple(&self) -> Result<Option<Tuple<'a>>, Malformed> {
        logged(self.flags & Self::HAS_OLD, self.old)
    }

    /// The bytes of the new tuple, for a record without a page image. It may leave out the data
    /// at either end that equals the `old` tuple's.
    pub fn rebuild(&self, old: Tuple<'_>) -> Result<Vec<u8>, Malformed> {
        let mut data = Reader::new(self.data);
        let mut shared = |flag: u8| match self.flags & flag {
            0 => Ok(0),
            _ => data.u16().map(usize::from),
        };
        let (prefix, suffix) = (shared(Self::SHARES_PREFIX)?, shared(Self::SHARES_SUFFIX)?);
        let (middle, old) = (Tuple::parse(data.rest())?, old.data());
        if prefix.max(suffix) > old.len() {
            return Err(Malformed("an update shares more than the old tuple has"));
        }
        let (prefix, suffix) = (&old[..prefix], &old[old.len() - suffix..]);
        Ok([middle.head(), prefix, middle.data(), suffix].concat())
    }
}

#[derive(Clone, Debug)]
pub struct Delete<'a> {
    pub file: RelFile,
    pub place: Place,
    flags: u8,
    old: &'a [u8],
}

impl<'a> Delete<'a> {
    const HAS_OLD: u8 = 1 << 1 | 1 << 2;
    const SUPER: u8 = 1 << 3;

    /// The row's replica identity, if it was logged.
    #[inline]
    pub fn old_tuple(&self) -> Result<Option<Tuple<'a>>, Malformed> {
        logged(self.flags & Self::HAS_OLD, self.old)
    }

    /// Whether it deletes a speculative insert that lost its conflict, or a TOAST chunk of one.
    pub fn is_speculative_abort(&self) -> bool {
        self.flags & Self::SUPER != 0
    }
}

#[inline]
fn logged(flag: u8, bytes: &[u8]) -> Result<Option<Tuple<'_>>, Malformed> {
    (flag != 0).then(|| Tuple::parse(bytes)).transpose()
}

#[derive(Clone, Debug)]
pub struct Truncate<'a> {
    pub database: Oid,
    pub cascade: bool,
    pub restart_identity: bool,
    relations: &'a [u8],
}

impl<'a> Truncate<'a> {
    pub fn relations(&self) -> impl Iterator<Item = Oid> + use<'a> {
        let mut oids = Reader::new(self.relations);
        std::iter::from_fn(move || oids.u32().ok().map(Oid))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: RelFile = RelFile {
        tablespace: Oid(1),
        database: Oid(2),
        number: Oid(3),
    };
    const HEAD: &[u8] = b"\x01\0\0\0\x18\0";

    #[test]
    fn an_update_borrows_both_ends_of_the_old_tuple() {
        let old = [HEAD, b"left-OLD-right"].concat();
        let place = Place {
            block: 0,
            offset: 1,
        };
        let data = [b"\x05\0\x06\0", HEAD, b"newer"].concat();
        let update = Update {
            file: FILE,
            from: place,
            to: place,
            flags: Update::SHARES_PREFIX | Update::SHARES_SUFFIX,
            data: &data,
            old: &[],
        };
        let new = update.rebuild(Tuple::parse(&old).unwrap()).unwrap();
        assert_eq!(new, [HEAD, b"left-newer-right"].concat());
        assert!(update.rebuild(Tuple::parse(HEAD).unwrap()).is_err());
    }

    #[test]
    fn tuples_of_a_multi_insert_are_aligned_to_two_bytes() {
        let data = [b"\x02\0", HEAD, b"a\0\x03\0", HEAD, b"bc\x02\0", HEAD, b"d"].concat();
        let insert = MultiInsert {
            file: FILE,
            block: 9,
            count: 3,
            flags: 0,
            offsets: &[],
            data: &data,
        };
        let rows: Vec<_> = insert.tuples().map(|tuple| tuple.unwrap().data()).collect();
        assert_eq!(rows, [&b"a"[..], b"bc", b"d"]);
        assert!(insert.places().map(|place| place.offset).eq(1..=3));
    }
}
