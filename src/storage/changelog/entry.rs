//! What a change log holds, and how each thing is laid out in a frame.

use std::sync::Arc;

use bytes::BufMut;
use walrelay_wal::heap::{Compressed, Datum};
use walrelay_wire::{Lsn, Oid, PgError, Reader, SqlState, Timestamp, Xid};

use super::definition::DefinitionId;
use super::frame::{self, Frame, Malformed, Version, counted, put_counted, tag};
use super::invalidation::Invalidated;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Action {
    Insert = tag::INSERT,
    Update = tag::UPDATE,
    Delete = tag::DELETE,
    Truncate = tag::TRUNCATE,
    /// Whatever an extension's own WAL records did to the table.
    Unknown = b'?',
    /// Not an action: the definition lists the publications that existed at the next change.
    Publications = b'p',
}

impl Action {
    fn parse(tag: u8) -> Result<Action, Malformed> {
        match tag {
            tag::INSERT => Ok(Action::Insert),
            tag::UPDATE => Ok(Action::Update),
            tag::DELETE => Ok(Action::Delete),
            tag::TRUNCATE => Ok(Action::Truncate),
            b'?' => Ok(Action::Unknown),
            b'p' => Ok(Action::Publications),
            _ => Err(Malformed::Unexpected),
        }
    }
}

/// One kind of change that a transaction makes to one table. An entry lists these before its
/// changes, so a slot that cannot render one of them stops before BEGIN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Use {
    pub table: DefinitionId,
    pub action: Action,
    /// How many fields a tuple has that is too old for a column whose default is not known.
    pub short: Option<u16>,
}

/// Set in a stored [`Use`]'s action if [`Use::short`] follows.
const SHORT: u8 = 0x80;
/// Flags of a stored entry. Version 1 has only the first.
const SPILLED: u8 = 1;
const INVALIDATES: u8 = 2;
const ONLY_TABLES: u8 = 4;
const REPLAYED: u8 = 8;

/// The server that a transaction was replayed from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub id: u16,
    /// Where the transaction ended on that server.
    pub lsn: Lsn,
    /// Empty if the origin has none.
    pub name: Vec<u8>,
    /// When it committed here. A prepare lacks this, and so does version 1.
    pub replayed: Option<Timestamp>,
}

/// The WAL record that made an entry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub start: Lsn,
    pub end: Lsn,
    /// What plugins are told. A replayed transaction has its original's, or zero.
    pub time: Timestamp,
    pub origin: Option<Origin>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prepared {
    pub gid: Vec<u8>,
    pub at: Stamp,
}

/// Why a transaction could not be decoded exactly.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stop {
    pub reason: String,
    pub remedy: String,
}

impl From<PgError> for Stop {
    fn from(mut error: PgError) -> Stop {
        let remedy = error.hint.take().unwrap_or_default();
        let reason = error.to_string();
        Stop { reason, remedy }
    }
}

impl Stop {
    fn put(&self, out: &mut Vec<u8>) {
        put_counted(out, self.reason.as_bytes());
        put_counted(out, self.remedy.as_bytes());
    }

    fn parse(fields: &mut Reader<'_>) -> Result<Box<Stop>, Malformed> {
        let reason = String::from_utf8_lossy(counted(fields)?).into_owned();
        let remedy = String::from_utf8_lossy(counted(fields)?).into_owned();
        Ok(Box::new(Stop { reason, remedy }))
    }

    pub fn to_error(&self) -> PgError {
        let mut error = PgError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, &self.reason);
        error.hint = Some(self.remedy.clone()).filter(|remedy| !remedy.is_empty());
        error
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EntryKind {
    Commit,
    /// One message that is outside any transaction.
    Message,
    /// Invalidations that are outside any transaction, as a vacuum's are.
    Invalidation,
    Prepare(Box<Prepared>),
    /// It repeats the changes of its prepare, for slots that have not been sent that.
    CommitPrepared(Box<Prepared>),
    RollbackPrepared(Box<Prepared>),
    /// In place of a transaction. No slot reads past it.
    Stop(Box<Stop>),
    /// In place of a prepare, with its GID. It stops only the slots that would be sent that.
    StopAtPrepare(Box<Stop>, Vec<u8>),
}

/// The head of an entry. Its changes follow it, or lie in a file of their own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub kind: EntryKind,
    pub xid: Xid,
    /// The transaction's first record.
    pub first: Lsn,
    pub at: Stamp,
    /// The tables and types that its DDL changed. Readers that filter the transaction out need
    /// these too.
    pub invalidated: Invalidated,
}

/// Where an entry's changes are, and how many bytes they take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub len: u64,
    pub spilled: bool,
    /// Whether it is known that none of them is a message.
    pub only_tables: bool,
}

impl Extent {
    pub fn inline_len(self) -> u64 {
        if self.spilled { 0 } else { self.len }
    }
}

impl Stamp {
    /// The time by the clock of the server that wrote the record, which history goes by.
    pub fn local_time(&self) -> Timestamp {
        self.replayed().unwrap_or(self.time)
    }

    fn replayed(&self) -> Option<Timestamp> {
        self.origin.as_ref()?.replayed
    }

    fn put(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.start.0);
        out.put_u64_le(self.end.0);
        out.put_i64_le(self.time.0);
        out.put_u16_le(self.origin.as_ref().map_or(0, |origin| origin.id));
        if let Some(origin) = &self.origin {
            out.put_u64_le(origin.lsn.0);
            put_counted(out, &origin.name);
        }
    }

    fn parse(fields: &mut Reader<'_>) -> Result<Stamp, Malformed> {
        Ok(Stamp {
            start: fields.lsn()?,
            end: fields.lsn()?,
            time: Timestamp(fields.i64()?),
            origin: match fields.u16()? {
                0 => None,
                id => Some(Origin {
                    id,
                    lsn: fields.lsn()?,
                    name: counted(fields)?.to_vec(),
                    replayed: None,
                }),
            },
        })
    }
}

impl EntryKind {
    fn put(&self, out: &mut Vec<u8>) {
        let (code, prepared) = match self {
            EntryKind::Commit => return out.push(b'C'),
            EntryKind::Message => return out.push(b'M'),
            EntryKind::Invalidation => return out.push(b'V'),
            EntryKind::Stop(stop) => {
                out.push(b'S');
                return stop.put(out);
            }
            EntryKind::StopAtPrepare(stop, gid) => {
                out.push(b'F');
                stop.put(out);
                return put_counted(out, gid);
            }
            EntryKind::Prepare(prepared) => (b'P', prepared),
            EntryKind::CommitPrepared(prepared) => (b'K', prepared),
            EntryKind::RollbackPrepared(prepared) => (b'R', prepared),
        };
        out.push(code);
        put_counted(out, &prepared.gid);
        prepared.at.put(out);
    }

    fn parse(fields: &mut Reader<'_>) -> Result<EntryKind, Malformed> {
        let kind = match fields.u8()? {
            b'C' => return Ok(EntryKind::Commit),
            b'M' => return Ok(EntryKind::Message),
            b'V' => return Ok(EntryKind::Invalidation),
            b'S' => return Ok(EntryKind::Stop(Stop::parse(fields)?)),
            b'F' => {
                let stop = Stop::parse(fields)?;
                return Ok(EntryKind::StopAtPrepare(stop, counted(fields)?.to_vec()));
            }
            b'P' => EntryKind::Prepare,
            b'K' => EntryKind::CommitPrepared,
            b'R' => EntryKind::RollbackPrepared,
            _ => return Err(Malformed::Unexpected),
        };
        let gid = counted(fields)?.to_vec();
        let at = Stamp::parse(fields)?;
        Ok(kind(Box::new(Prepared { gid, at })))
    }
}

impl Entry {
    /// When it committed, if it is a commit.
    pub fn commit_time(&self) -> Option<Timestamp> {
        matches!(self.kind, EntryKind::Commit | EntryKind::CommitPrepared(_))
            .then(|| self.at.local_time())
    }

    pub(super) fn put(&self, out: &mut Vec<u8>, extent: Extent, uses: impl Iterator<Item = Use>) {
        frame::put_bare(out, tag::ENTRY, |out| {
            self.kind.put(out);
            out.put_u32_le(self.xid.0);
            out.put_u64_le(self.first.0);
            self.at.put(out);
            out.put_u64_le(extent.len);
            let replayed = self.at.replayed();
            let flags = (u8::from(extent.spilled) * SPILLED)
                | (u8::from(extent.only_tables) * ONLY_TABLES)
                | (u8::from(replayed.is_some()) * REPLAYED);
            if self.invalidated.is_empty() {
                out.push(flags);
            } else {
                let mut invalidated = Vec::new();
                self.invalidated.put(&mut invalidated);
                out.push(flags | INVALIDATES);
                put_counted(out, &invalidated);
            }
            if let Some(time) = replayed {
                out.put_i64_le(time.0);
            }
            for Use {
                table,
                action,
                short,
            } in uses
            {
                out.put_u64_le(table.0);
                out.push(action as u8 | short.map_or(0, |_| SHORT));
                if let Some(fields) = short {
                    out.put_u16_le(fields);
                }
            }
        });
    }

    pub(super) fn parse(frame: Frame<'_>) -> Result<(Entry, Extent, Arc<[Use]>), Malformed> {
        let mut fields = frame.fields(tag::ENTRY)?;
        let mut entry = Entry {
            kind: EntryKind::parse(&mut fields)?,
            xid: Xid(fields.u32()?),
            first: fields.lsn()?,
            at: Stamp::parse(&mut fields)?,
            invalidated: Invalidated::default(),
        };
        let (len, flags) = (fields.u64()?, fields.u8()?);
        let extent = Extent {
            len,
            spilled: flags & SPILLED != 0,
            only_tables: flags & ONLY_TABLES != 0,
        };
        if flags & INVALIDATES != 0 {
            entry.invalidated = Invalidated::parse(counted(&mut fields)?);
        }
        if flags & REPLAYED != 0 {
            let origin = entry.at.origin.as_mut().ok_or(Malformed::Unexpected)?;
            origin.replayed = Some(Timestamp(fields.i64()?));
        }
        if len > i64::MAX as u64 / 2 {
            return Err(Malformed::Unexpected);
        }
        let mut uses = Vec::new();
        while !fields.is_empty() {
            let table = DefinitionId(fields.u64()?);
            let code = fields.u8()?;
            let action = Action::parse(code & !SHORT)?;
            let short = (code & SHORT != 0).then(|| fields.u16()).transpose()?;
            uses.push(Use {
                table,
                action,
                short,
            });
        }
        Ok((entry, extent, uses.into()))
    }
}

/// The out-of-line values that came with a row, as the TOAST table stores them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Toasted<'a>(pub &'a [u8]);

impl<'a> Toasted<'a> {
    /// Adds a value to the bytes that a `Toasted` is made of.
    pub fn put(out: &mut Vec<u8>, id: Oid, stored: &[u8]) {
        out.put_u32_le(id.0);
        put_counted(out, stored);
    }

    /// Puts what the change logged of a TOAST value in place of its pointer.
    #[inline]
    pub fn resolve(self, datum: Datum<'a>) -> Datum<'a> {
        let Datum::External(pointer) = datum else {
            return datum;
        };
        match self.get(pointer.value) {
            None => datum,
            Some(stored) if pointer.is_compressed() => Datum::Compressed(Compressed(stored)),
            Some(stored) => Datum::Inline(stored),
        }
    }

    /// `None` if the change left the value as it was.
    pub fn get(self, id: Oid) -> Option<&'a [u8]> {
        let mut fields = Reader::new(self.0);
        loop {
            let (found, stored) = (fields.u32().ok()?, counted(&mut fields).ok()?);
            if found == id.0 {
                return Some(stored);
            }
        }
    }
}

/// An insert, update or delete. Tuples are as WAL has them, behind their five header bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row<'a> {
    pub action: Action,
    pub table: DefinitionId,
    pub old: Option<&'a [u8]>,
    pub new: Option<&'a [u8]>,
    pub toasted: Toasted<'a>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChangeKind<'a> {
    Message {
        prefix: &'a [u8],
        content: &'a [u8],
    },
    Row(Row<'a>),
    Truncate {
        tables: Vec<DefinitionId>,
        cascade: bool,
        restart_identity: bool,
    },
    /// DDL at this point of the transaction.
    Invalidate(Invalidated),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change<'a> {
    /// Where a table change's record starts, or a message's ends.
    pub lsn: Lsn,
    /// The replication origin, or zero.
    pub origin: u16,
    /// The transaction or subtransaction that made it. Version 1 does not say.
    pub xid: Xid,
    pub kind: ChangeKind<'a>,
}

impl<'a> Change<'a> {
    #[inline]
    pub(super) fn put(&self, out: &mut Vec<u8>) {
        let tag = match &self.kind {
            ChangeKind::Message { .. } => tag::MESSAGE,
            ChangeKind::Row(row) => row.action as u8,
            ChangeKind::Truncate { .. } => tag::TRUNCATE,
            ChangeKind::Invalidate(_) => tag::INVALIDATE,
        };
        frame::put_bare(out, tag, |out| {
            out.put_u64_le(self.lsn.0);
            out.put_u16_le(self.origin);
            out.put_u32_le(self.xid.0);
            match &self.kind {
                ChangeKind::Message { prefix, content } => {
                    put_counted(out, prefix);
                    out.put_slice(content);
                }
                ChangeKind::Invalidate(invalidated) => invalidated.put(out),
                ChangeKind::Row(row) => {
                    out.put_u64_le(row.table.0);
                    put_counted(out, row.old.unwrap_or_default());
                    put_counted(out, row.new.unwrap_or_default());
                    out.put_slice(row.toasted.0);
                }
                ChangeKind::Truncate {
                    tables,
                    cascade,
                    restart_identity,
                } => {
                    out.push(u8::from(*cascade) | u8::from(*restart_identity) << 1);
                    tables.iter().for_each(|table| out.put_u64_le(table.0));
                }
            }
        });
    }

    #[inline]
    pub(super) fn parse(frame: Frame<'a>, version: Version) -> Result<Change<'a>, Malformed> {
        let mut fields = Reader::new(frame.payload);
        let (lsn, origin) = (fields.lsn()?, fields.u16()?);
        let xid = match version {
            Version::V1 => Xid::INVALID,
            Version::V2 => Xid(fields.u32()?),
        };
        let kind = match frame.tag {
            tag::MESSAGE => ChangeKind::Message {
                prefix: counted(&mut fields)?,
                content: fields.rest(),
            },
            tag::TRUNCATE => {
                let flags = fields.u8()?;
                let ids = fields.rest().as_chunks().0.iter();
                ChangeKind::Truncate {
                    tables: ids
                        .map(|id| DefinitionId(u64::from_le_bytes(*id)))
                        .collect(),
                    cascade: flags & 1 != 0,
                    restart_identity: flags & 2 != 0,
                }
            }
            tag::INVALIDATE => ChangeKind::Invalidate(Invalidated::parse(fields.rest())),
            tag => ChangeKind::Row(Row {
                action: Action::parse(tag)?,
                table: DefinitionId(fields.u64()?),
                old: Some(counted(&mut fields)?).filter(|tuple| !tuple.is_empty()),
                new: Some(counted(&mut fields)?).filter(|tuple| !tuple.is_empty()),
                toasted: Toasted(fields.rest()),
            }),
        };
        Ok(Change {
            lsn,
            origin,
            xid,
            kind,
        })
    }
}
