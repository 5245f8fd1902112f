//! One WAL record: its header, and the blocks and main data in it.

use serde::{Deserialize, Serialize};

use crate::{PAGE_SIZE, WalError};
use walrelay_wire::{Lsn, Oid, Reader, Truncated, Xid};

pub(crate) const HEADER_LEN: usize = 24;
/// Where the back link and the checksum lie in the header.
pub(crate) const PREV_AT: usize = 8;
pub(crate) const CRC_AT: usize = 20;

pub(crate) const ID_MAIN_SHORT: u8 = 255;
pub(crate) const ID_MAIN_LONG: u8 = 254;
const ID_ORIGIN: u8 = 253;
pub(crate) const ID_TOP_XID: u8 = 252;
const MAX_BLOCK_ID: u8 = 32;

const HAS_IMAGE: u8 = 0x10;
pub(crate) const HAS_DATA: u8 = 0x20;
const WILL_INIT: u8 = 0x40;
const SAME_REL: u8 = 0x80;

/// A resource manager: the part of PostgreSQL that a record belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rmgr(pub u8);

impl Rmgr {
    pub const XLOG: Rmgr = Rmgr(0);
    pub const XACT: Rmgr = Rmgr(1);
    pub const STORAGE: Rmgr = Rmgr(2);
    pub const RELMAP: Rmgr = Rmgr(7);
    pub const STANDBY: Rmgr = Rmgr(8);
    pub const HEAP2: Rmgr = Rmgr(9);
    pub const HEAP: Rmgr = Rmgr(10);
    pub const LOGICAL_MESSAGE: Rmgr = Rmgr(21);

    /// Whether an extension registered it, and so only that extension can read its records.
    #[inline]
    pub fn is_custom(self) -> bool {
        self.0 >= 128
    }
}

/// A record whose checksum and back link are right.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub start: Lsn,
    /// The end of the record with its padding. A segment switch ends with its segment.
    pub end: Lsn,
    pub prev: Lsn,
    pub xid: Xid,
    pub rmgr: Rmgr,
    /// The resource manager's four high bits.
    pub info: u8,
    /// All that follows the header.
    pub body: &'a [u8],
}

/// The identifiers that locate a relation's files: PostgreSQL's `RelFileLocator`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct RelFile {
    pub tablespace: Oid,
    pub database: Oid,
    pub number: Oid,
}

impl RelFile {
    #[inline]
    pub fn read(fields: &mut Reader<'_>) -> Result<RelFile, Truncated> {
        Ok(RelFile {
            tablespace: Oid(fields.u32()?),
            database: Oid(fields.u32()?),
            number: Oid(fields.u32()?),
        })
    }
}

/// A page that a record changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block<'a> {
    pub id: u8,
    pub file: RelFile,
    /// Zero for the main fork.
    pub fork: u8,
    pub number: u32,
    pub will_init: bool,
    pub data: &'a [u8],
    pub image: Option<Image<'a>>,
}

/// A page as it is after the record, without its hole of zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Image<'a> {
    pub bytes: &'a [u8],
    pub hole_offset: u16,
    pub hole_length: u16,
    pub compression: Option<ImageCompression>,
    /// Unset where the image serves consistency checks only.
    pub apply: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageCompression {
    Pglz,
    Lz4,
    Zstd,
}

/// A record's parts. All lengths in it have been checked.
#[derive(Clone, Copy, Debug)]
pub struct Contents<'a> {
    pub main: &'a [u8],
    /// The replication origin of the session that wrote the record.
    pub origin: Option<u16>,
    /// Set on a subtransaction's first record, at `wal_level=logical`.
    pub top_xid: Option<Xid>,
    block_headers: &'a [u8],
    block_data: &'a [u8],
}

/// A block whose image and data are yet to be cut out.
struct BlockHeader {
    block: Block<'static>,
    image_len: usize,
    data_len: usize,
}

impl BlockHeader {
    /// `previous` is the file of the block before this one.
    #[inline]
    fn read(
        id: u8,
        fields: &mut Reader<'_>,
        previous: Option<RelFile>,
    ) -> Result<BlockHeader, Truncated> {
        let flags = fields.u8()?;
        let data_len = usize::from(fields.u16()?);
        if (flags & HAS_DATA != 0) != (data_len > 0) {
            return Err(Truncated);
        }
        let (image, image_len) = match flags & HAS_IMAGE {
            0 => (None, 0),
            _ => image_header(fields)?,
        };
        let file = match flags & SAME_REL {
            0 => RelFile::read(fields)?,
            _ => previous.ok_or(Truncated)?,
        };
        let block = Block {
            id,
            file,
            fork: flags & 0x0F,
            number: fields.u32()?,
            will_init: flags & WILL_INIT != 0,
            data: &[],
            image,
        };
        Ok(BlockHeader {
            block,
            image_len,
            data_len,
        })
    }
}

/// The database of the first page that a record with this body changes.
#[inline]
pub(crate) fn first_database(body: &[u8]) -> Option<Oid> {
    let mut fields = Reader::new(body);
    let id = fields.u8().ok().filter(|&id| id <= MAX_BLOCK_ID)?;
    let header = BlockHeader::read(id, &mut fields, None).ok()?;
    Some(header.block.file.database)
}

fn image_header(fields: &mut Reader<'_>) -> Result<(Option<Image<'static>>, usize), Truncated> {
    let (len, hole_offset, flags) = (fields.u16()?, fields.u16()?, fields.u8()?);
    let compression = match flags & 0x1C {
        0 => None,
        0x04 => Some(ImageCompression::Pglz),
        0x08 => Some(ImageCompression::Lz4),
        0x10 => Some(ImageCompression::Zstd),
        _ => return Err(Truncated),
    };
    let has_hole = flags & 0x01 != 0;
    let hole_length = match compression {
        None => (PAGE_SIZE as u16).checked_sub(len).ok_or(Truncated)?,
        Some(_) if has_hole => fields.u16()?,
        Some(_) => 0,
    };
    if u64::from(hole_offset) + u64::from(hole_length) > PAGE_SIZE {
        return Err(Truncated);
    }
    let image = Image {
        bytes: &[],
        hole_offset,
        hole_length,
        compression,
        apply: flags & 0x02 != 0,
    };
    Ok((Some(image), len.into()))
}

impl<'a> Record<'a> {
    #[inline]
    pub fn contents(&self) -> Result<Contents<'a>, WalError> {
        Contents::read(self.body).map_err(|_| self.malformed())
    }

    /// The error for a record whose fields do not fit its length.
    #[cold]
    pub fn malformed(&self) -> WalError {
        let (rmgr, info) = (self.rmgr.0, self.info);
        let reason = format!("malformed record of resource manager {rmgr}, kind {info:#04X}");
        WalError::new(self.start, reason)
    }
}

impl<'a> Contents<'a> {
    #[inline]
    fn read(body: &'a [u8]) -> Result<Contents<'a>, Truncated> {
        let mut fields = Reader::new(body);
        let (mut origin, mut top_xid, mut file) = (None, None, None);
        let (mut headers_len, mut blocks_len, mut main_len) = (0, 0, 0);
        // Headers go on until what is left is the data that they announced.
        while main_len == 0 && fields.rest().len() > blocks_len {
            match fields.u8()? {
                ID_MAIN_SHORT => main_len = fields.u8()?.into(),
                ID_MAIN_LONG => main_len = fields.u32()? as usize,
                ID_ORIGIN => origin = Some(fields.u16()?),
                ID_TOP_XID => top_xid = Some(Xid(fields.u32()?)),
                id if id <= MAX_BLOCK_ID && body.len() - fields.rest().len() == headers_len + 1 => {
                    let header = BlockHeader::read(id, &mut fields, file)?;
                    file = Some(header.block.file);
                    blocks_len += header.image_len + header.data_len;
                    headers_len = body.len() - fields.rest().len();
                }
                _ => return Err(Truncated),
            }
        }
        let block_data = fields.take(blocks_len)?;
        if fields.rest().len() != main_len {
            return Err(Truncated);
        }
        Ok(Contents {
            main: fields.rest(),
            origin,
            top_xid,
            block_headers: &body[..headers_len],
            block_data,
        })
    }

    #[inline]
    pub fn blocks(&self) -> impl Iterator<Item = Block<'a>> + use<'a> {
        let mut headers = Reader::new(self.block_headers);
        let mut data = Reader::new(self.block_data);
        let mut file = None;
        std::iter::from_fn(move || {
            let header = BlockHeader::read(headers.u8().ok()?, &mut headers, file).ok()?;
            let bytes = data.take(header.image_len).ok()?;
            file = Some(header.block.file);
            Some(Block {
                image: header.block.image.map(|image| Image { bytes, ..image }),
                data: data.take(header.data_len).ok()?,
                ..header.block
            })
        })
    }

    #[inline]
    pub fn block(&self, id: u8) -> Option<Block<'a>> {
        self.blocks().find(|block| block.id == id)
    }
}
