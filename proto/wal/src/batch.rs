//! New records, built before it is known where in the log they will go.
//!
//! The checksum of a record's body is computed here, so that whoever holds the log's lock has only
//! the header left to finish.

use bytes::BufMut;

use crate::Rmgr;
use crate::body::{standby, xact, xlog};
use crate::record::{CRC_AT, HEADER_LEN, ID_MAIN_LONG, ID_MAIN_SHORT, ID_TOP_XID};
use walrelay_wire::{Lsn, Oid, Timestamp, Xid};

const DEFAULT_TABLESPACE: u32 = 1663;
const RESTORE_POINT_NAME_BYTES: usize = 64;
/// A batch that grew past this frees its memory when it is cleared.
const MAX_IDLE_BYTES: usize = 256 * 1024;

/// Records to be appended together. Callers keep each under [`super::MAX_RECORD_BYTES`].
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// The records, each padded to eight bytes.
    pub(crate) bytes: Vec<u8>,
    pub(crate) ends: Vec<Lsn>,
    records: usize,
    commits: usize,
    aborts: usize,
    databases: u64,
}

/// The bit that represents `database` in [`Batch::databases`]. Several databases can share one.
#[inline]
pub fn database_bit(database: Oid) -> u64 {
    1 << (database.0 % 64)
}

/// What `pg_logical_emit_message` logs.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub database: Oid,
    /// The (sub)transaction, if the session has one with an identifier.
    pub xid: Xid,
    /// The top-level transaction, on a subtransaction's first record.
    pub top_xid: Option<Xid>,
    pub transactional: bool,
    pub prefix: &'a [u8],
    pub content: &'a [u8],
}

/// The end of a transaction, or of a subtransaction that is rolled back.
#[derive(Clone, Copy, Debug)]
pub struct Outcome<'a> {
    pub database: Oid,
    pub xid: Xid,
    /// The subtransactions that share the outcome.
    pub subxacts: &'a [Xid],
    pub time: Timestamp,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.records == 0
    }

    pub fn records(&self) -> usize {
        self.records
    }

    pub fn commits(&self) -> usize {
        self.commits
    }

    pub fn aborts(&self) -> usize {
        self.aborts
    }

    /// The [`database_bit`] of every database that a message, commit or abort in the batch belongs
    /// to.
    pub fn databases(&self) -> u64 {
        self.databases
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Where each record ends, once the batch has been appended.
    pub fn ends(&self) -> &[Lsn] {
        &self.ends
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.bytes.shrink_to(MAX_IDLE_BYTES);
        self.ends.clear();
        (self.records, self.commits, self.aborts, self.databases) = (0, 0, 0, 0);
    }

    #[inline]
    pub fn message(&mut self, message: &Message<'_>) {
        self.databases |= database_bit(message.database);
        let mut fields = [0; 24];
        fields[..4].copy_from_slice(&message.database.0.to_le_bytes());
        fields[4] = message.transactional.into();
        fields[8..16].copy_from_slice(&(message.prefix.len() as u64 + 1).to_le_bytes());
        fields[16..].copy_from_slice(&(message.content.len() as u64).to_le_bytes());
        let parts = [&fields, message.prefix, &[0], message.content];
        self.push(
            Rmgr::LOGICAL_MESSAGE,
            0,
            message.xid,
            message.top_xid,
            &parts,
        );
    }

    pub fn commit(&mut self, outcome: &Outcome<'_>) {
        self.commits += 1;
        self.outcome(xact::COMMIT, outcome);
    }

    pub fn abort(&mut self, outcome: &Outcome<'_>) {
        self.aborts += 1;
        self.outcome(xact::ABORT, outcome);
    }

    fn outcome(&mut self, kind: u8, outcome: &Outcome<'_>) {
        self.databases |= database_bit(outcome.database);
        let mut subxacts = Vec::new();
        let mut info = xact::HAS_DBINFO;
        if !outcome.subxacts.is_empty() {
            info |= xact::HAS_SUBXACTS;
            subxacts.put_u32_le(outcome.subxacts.len() as u32);
            outcome
                .subxacts
                .iter()
                .for_each(|xid| subxacts.put_u32_le(xid.0));
        }
        let mut fields = [0; 20];
        let mut out = &mut fields[..];
        out.put_i64_le(outcome.time.0);
        out.put_u32_le(info);
        out.put_u32_le(outcome.database.0);
        out.put_u32_le(DEFAULT_TABLESPACE);
        self.push(
            Rmgr::XACT,
            kind | xact::HAS_INFO,
            outcome.xid,
            None,
            &[&fields, &subxacts],
        );
    }

    /// Adds the record of `pg_create_restore_point`. `name` is cut to 63 bytes.
    pub fn restore_point(&mut self, name: &[u8], time: Timestamp) {
        let mut field = [0; RESTORE_POINT_NAME_BYTES];
        let len = name.len().min(RESTORE_POINT_NAME_BYTES - 1);
        field[..len].copy_from_slice(&name[..len]);
        let parts = [&time.0.to_le_bytes()[..], &field];
        self.push(Rmgr::XLOG, xlog::RESTORE_POINT, Xid::INVALID, None, &parts);
    }

    /// Adds a running-transactions record, which tells readers that every transaction before `next`
    /// has ended, even one that logged no commit or abort.
    pub fn nothing_running(&mut self, next: Xid) {
        let mut fields = vec![0; 12]; // no transactions, no subtransactions, no overflow
        fields.put_u32_le(next.0);
        fields.put_u32_le(next.0);
        fields.put_u32_le(next.0.wrapping_sub(1));
        self.push(
            Rmgr::STANDBY,
            standby::RUNNING_XACTS,
            Xid::INVALID,
            None,
            &[&fields],
        );
    }

    pub(crate) fn switch(&mut self) {
        self.push(Rmgr::XLOG, xlog::SWITCH, Xid::INVALID, None, &[]);
    }

    /// Adds a record whose main data is `parts`, one after the other.
    #[inline]
    fn push(&mut self, rmgr: Rmgr, info: u8, xid: Xid, top_xid: Option<Xid>, parts: &[&[u8]]) {
        let main_len: usize = parts.iter().map(|part| part.len()).sum();
        let out = &mut self.bytes;
        let start = out.len();
        out.reserve(HEADER_LEN + main_len + 24);
        out.extend_from_slice(&[0; HEADER_LEN]);
        if let Some(top) = top_xid {
            out.push(ID_TOP_XID);
            out.put_u32_le(top.0);
        }
        match u8::try_from(main_len) {
            Ok(0) => {}
            Ok(len) => out.extend_from_slice(&[ID_MAIN_SHORT, len]),
            Err(_) => {
                out.push(ID_MAIN_LONG);
                out.put_u32_le(main_len as u32);
            }
        }
        parts.iter().for_each(|part| out.extend_from_slice(part));
        self.seal(start, rmgr, info, xid);
    }

    /// Adds a record that changes a page of `database`.
    #[cfg(test)]
    pub(crate) fn page_change(&mut self, database: Oid, data: &[u8]) {
        let (start, out) = (self.bytes.len(), &mut self.bytes);
        out.extend_from_slice(&[0; HEADER_LEN]);
        out.put_slice(&[0, super::record::HAS_DATA]);
        out.put_u16_le(data.len() as u16);
        for field in [DEFAULT_TABLESPACE, database.0, 1, 0] {
            out.put_u32_le(field);
        }
        out.put_slice(data);
        self.seal(start, Rmgr::HEAP, 0, Xid::FIRST_NORMAL);
    }

    /// Fills in the header of the last record, which starts at `start`, and pads it.
    #[inline]
    fn seal(&mut self, start: usize, rmgr: Rmgr, info: u8, xid: Xid) {
        let out = &mut self.bytes;
        let len = (out.len() - start) as u32;
        let (header, body) = out[start..].split_at_mut(HEADER_LEN);
        header[..4].copy_from_slice(&len.to_le_bytes());
        header[4..8].copy_from_slice(&xid.0.to_le_bytes());
        header[16..18].copy_from_slice(&[info, rmgr.0]);
        header[CRC_AT..].copy_from_slice(&crc32c::crc32c(body).to_le_bytes());
        out.resize(out.len().next_multiple_of(8), 0);
        self.records += 1;
    }
}
