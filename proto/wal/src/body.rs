//! The main data of the records that concern no table: transactions' ends, checkpoints, running
//! transactions and logical messages.
//!
//! Each `read` takes [`super::Contents::main`]. Map its error with [`super::Record::malformed`].

use crate::{Invalidations, Record, RelFile, Rmgr, invalidation};
use walrelay_wire::{FullXid, Lsn, Oid, PgVersion, Reader, TimelineId, Timestamp, Truncated, Xid};

/// The kinds of [`super::Rmgr::XLOG`] records.
pub mod xlog {
    pub const CHECKPOINT_SHUTDOWN: u8 = 0x00;
    pub const CHECKPOINT_ONLINE: u8 = 0x10;
    pub const SWITCH: u8 = 0x40;
    pub const PARAMETER_CHANGE: u8 = 0x60;
    pub const RESTORE_POINT: u8 = 0x70;
    /// Its one byte is the new value of `full_page_writes`.
    pub const FPW_CHANGE: u8 = 0x80;
}

/// The kinds of [`super::Rmgr::STANDBY`] records.
pub mod standby {
    pub const LOCK: u8 = 0x00;
    pub const RUNNING_XACTS: u8 = 0x10;
}

/// The kinds of [`super::Rmgr::XACT`] records, under [`xact::KIND_MASK`].
pub mod xact {
    pub const KIND_MASK: u8 = 0x70;
    pub const COMMIT: u8 = 0x00;
    pub const PREPARE: u8 = 0x10;
    pub const ABORT: u8 = 0x20;
    pub const COMMIT_PREPARED: u8 = 0x30;
    pub const ABORT_PREPARED: u8 = 0x40;
    pub const INVALIDATIONS: u8 = 0x60;

    pub(crate) const HAS_INFO: u8 = 0x80;
    pub(crate) const HAS_DBINFO: u32 = 1 << 0;
    pub(crate) const HAS_SUBXACTS: u32 = 1 << 1;
    pub(crate) const HAS_FILES: u32 = 1 << 2;
    pub(crate) const HAS_INVALS: u32 = 1 << 3;
    pub(crate) const HAS_TWOPHASE: u32 = 1 << 4;
    pub(crate) const HAS_ORIGIN: u32 = 1 << 5;
    pub(crate) const HAS_GID: u32 = 1 << 7;
    pub(crate) const HAS_DROPPED_STATS: u32 = 1 << 8;
}

const FILE_LEN: usize = 12;

/// The database that a record without pages names, if it is its transaction's own lock, a new or
/// cut file, or a list of invalidations. Zero stands for the shared catalogs.
pub fn named_database(record: &Record<'_>, main: &[u8]) -> Option<Oid> {
    const CREATE_FILE: u8 = 0x10;
    const CUT_FILE: u8 = 0x20;
    let word = |offset| Reader::new(main.get(offset..)?).u32().ok();
    let offset = match (record.rmgr, record.info & xact::KIND_MASK) {
        (Rmgr::XACT, xact::INVALIDATIONS) => return Invalidations::read(main).ok()?.database(),
        (Rmgr::STORAGE, CREATE_FILE) => 4,
        (Rmgr::STORAGE, CUT_FILE) => 8,
        // pg_log_standby_snapshot() logs everybody's locks under its caller's transaction.
        (Rmgr::STANDBY, standby::LOCK) if word(4)? == record.xid.0 => 8,
        _ => return None,
    };
    word(offset).map(Oid)
}

fn dropped_stats_len(version: PgVersion) -> usize {
    if version >= PgVersion::V18 { 16 } else { 12 }
}

fn xids(bytes: &[u8]) -> impl ExactSizeIterator<Item = Xid> + Clone + '_ {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&xid| Xid(u32::from_le_bytes(xid)))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XactKind {
    Commit,
    Abort,
    Prepare,
    CommitPrepared,
    AbortPrepared,
}

/// A record that ends or prepares a transaction.
#[derive(Clone, Copy, Debug)]
pub struct XactRecord<'a> {
    pub kind: XactKind,
    pub time: Timestamp,
    /// A plain abort names none, nor does anything below `wal_level=logical`, as a rule.
    pub database: Option<Oid>,
    /// The transaction, for the three two-phase kinds. Otherwise it is the record's.
    pub prepared_xid: Option<Xid>,
    pub gid: &'a [u8],
    /// The position and time of the commit at the origin that it was replicated from.
    pub origin: Option<(Lsn, Timestamp)>,
    /// Of a commit. A prepare's are not read.
    pub invalidations: Invalidations<'a>,
    subxacts: &'a [u8],
    dropped_files: &'a [u8],
}

impl<'a> XactRecord<'a> {
    /// `None` for the other kinds of transaction record.
    #[inline]
    pub fn read(
        version: PgVersion,
        info: u8,
        main: &'a [u8],
    ) -> Result<Option<XactRecord<'a>>, Truncated> {
        let kind = match info & xact::KIND_MASK {
            xact::COMMIT => XactKind::Commit,
            xact::ABORT => XactKind::Abort,
            xact::COMMIT_PREPARED => XactKind::CommitPrepared,
            xact::ABORT_PREPARED => XactKind::AbortPrepared,
            xact::PREPARE => return XactRecord::prepare(main).map(Some),
            _ => return Ok(None),
        };
        let mut fields = Reader::new(main);
        let time = Timestamp(fields.i64()?);
        let flags = if info & xact::HAS_INFO != 0 {
            fields.u32()?
        } else {
            0
        };
        let has = |flag| flags & flag != 0;
        let mut database = None;
        if has(xact::HAS_DBINFO) {
            database = Some(Oid(fields.u32()?));
            fields.u32()?; // its tablespace
        }
        let mut list = |flag, item_len: usize| {
            let count = if has(flag) { fields.u32()? } else { 0 };
            fields.take(count as usize * item_len)
        };
        let subxacts = list(xact::HAS_SUBXACTS, 4)?;
        let dropped_files = list(xact::HAS_FILES, FILE_LEN)?;
        list(xact::HAS_DROPPED_STATS, dropped_stats_len(version))?;
        let invalidations = Invalidations(list(xact::HAS_INVALS, invalidation::MESSAGE_LEN)?);
        let prepared_xid = has(xact::HAS_TWOPHASE)
            .then(|| fields.u32().map(Xid))
            .transpose()?;
        let gid = if has(xact::HAS_GID) {
            fields.cstr()?
        } else {
            &[]
        };
        let origin = has(xact::HAS_ORIGIN)
            .then(|| origin(&mut fields))
            .transpose()?;
        Ok(Some(XactRecord {
            kind,
            time,
            database,
            prepared_xid,
            gid,
            origin,
            invalidations,
            subxacts,
            dropped_files,
        }))
    }

    /// A prepare record is a two-phase state file, whose parts are padded to eight bytes.
    fn prepare(main: &'a [u8]) -> Result<XactRecord<'a>, Truncated> {
        let mut fields = Reader::new(main);
        fields.take(8)?; // magic and length
        let (xid, database, time) = (fields.u32()?, fields.u32()?, fields.i64()?);
        let (_owner, subxacts) = (fields.u32()?, fields.u32()? as usize);
        fields.take(20)?; // counts of files and statistics to drop, and of invalidations
        let (_init_file, gid_len) = (fields.u16()?, fields.u16()?);
        let origin = origin(&mut fields)?;
        let gid = fields.take(usize::from(gid_len).next_multiple_of(8))?;
        Ok(XactRecord {
            kind: XactKind::Prepare,
            time: Timestamp(time),
            database: Some(Oid(database)),
            prepared_xid: Some(Xid(xid)),
            gid: Reader::new(gid).cstr()?,
            origin: Some(origin).filter(|&origin| origin != Default::default()),
            invalidations: Invalidations::default(),
            subxacts: fields.take(subxacts * 4)?,
            dropped_files: &[],
        })
    }

    /// The subtransactions that share this outcome.
    pub fn subxacts(&self) -> impl ExactSizeIterator<Item = Xid> + Clone + use<'a> {
        xids(self.subxacts)
    }

    /// The files that go with a commit or abort.
    pub fn dropped_files(&self) -> impl Iterator<Item = RelFile> + use<'a> {
        let mut fields = Reader::new(self.dropped_files);
        std::iter::from_fn(move || RelFile::read(&mut fields).ok())
    }
}

fn origin(fields: &mut Reader<'_>) -> Result<(Lsn, Timestamp), Truncated> {
    Ok((fields.lsn()?, Timestamp(fields.i64()?)))
}

/// The transactions that were running at about this record's position.
#[derive(Clone, Copy, Debug)]
pub struct RunningXacts<'a> {
    pub next_xid: Xid,
    /// Every older transaction has ended. Prepared ones count as running.
    pub oldest_running: Xid,
    xids: &'a [u8],
}

impl<'a> RunningXacts<'a> {
    pub fn read(main: &'a [u8]) -> Result<RunningXacts<'a>, Truncated> {
        let mut fields = Reader::new(main);
        let (count, _subxacts, _overflow) = (fields.u32()?, fields.u32()?, fields.u32()?);
        let (next, oldest, _latest_completed) = (fields.u32()?, fields.u32()?, fields.u32()?);
        Ok(RunningXacts {
            next_xid: Xid(next),
            oldest_running: Xid(oldest),
            xids: fields.take(count as usize * 4)?,
        })
    }

    /// The top-level transactions.
    pub fn xids(&self) -> impl ExactSizeIterator<Item = Xid> + Clone + use<'a> {
        xids(self.xids)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pub redo: Lsn,
    pub timeline: TimelineId,
    pub full_page_writes: bool,
    pub next_xid: FullXid,
}

impl Checkpoint {
    pub fn read(main: &[u8]) -> Result<Checkpoint, Truncated> {
        let mut fields = Reader::new(main);
        let (redo, timeline, _previous) = (fields.lsn()?, fields.u32()?, fields.u32()?);
        // Version 17 put `wal_level` into what was padding, so nothing moved.
        let [full_page_writes, ..] = fields.array::<8>()?;
        Ok(Checkpoint {
            redo,
            timeline: TimelineId(timeline),
            full_page_writes: full_page_writes != 0,
            next_xid: FullXid(fields.u64()?),
        })
    }
}

/// Settings that changed with a restart of the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParameterChange {
    /// Whether `wal_level` is now `logical`.
    pub logical: bool,
}

impl ParameterChange {
    pub fn read(main: &[u8]) -> Result<ParameterChange, Truncated> {
        let mut fields = Reader::new(main);
        fields.take(20)?; // five limits
        Ok(ParameterChange {
            logical: fields.u32()? >= 2,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogicalMessage<'a> {
    pub database: Oid,
    pub transactional: bool,
    pub prefix: &'a [u8],
    pub content: &'a [u8],
}

impl<'a> LogicalMessage<'a> {
    #[inline]
    pub fn read(main: &'a [u8]) -> Result<LogicalMessage<'a>, Truncated> {
        let mut fields = Reader::new(main);
        let (database, [transactional, ..]) = (fields.u32()?, fields.array::<4>()?);
        let (prefix_len, content_len) = (fields.u64()? as usize, fields.u64()? as usize);
        Ok(LogicalMessage {
            database: Oid(database),
            transactional: transactional != 0,
            prefix: Reader::new(fields.take(prefix_len)?).cstr()?,
            content: fields.take(content_len)?,
        })
    }
}
