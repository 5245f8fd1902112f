//! The rows of `INSERT ... ON CONFLICT` that have been logged, but not yet confirmed or taken back.
//!
//! PostgreSQL computes the row's index entries in between. An index expression can call a function
//! that logs anything, subtransactions and other upserts included. So such a row waits outside the
//! transaction's body, and enters it at its confirmation.

use std::sync::Arc;

use walrelay_wal::RelFile;
use walrelay_wire::{Lsn, Xid};

use crate::storage::changelog::{Action, Change, ChangeKind, Definition, Row, Toasted};

pub struct Unconfirmed {
    pub xid: Xid,
    pub file: RelFile,
    pub lsn: Lsn,
    pub origin: u16,
    pub definition: Arc<Definition>,
    pub short: Option<u16>,
    pub tuple: Vec<u8>,
    pub toasted: Vec<u8>,
}

impl Unconfirmed {
    pub fn change(&self) -> Change<'_> {
        Change {
            xid: self.xid,
            lsn: self.lsn,
            origin: self.origin,
            kind: ChangeKind::Row(Row {
                action: Action::Insert,
                table: self.definition.id,
                old: None,
                new: Some(&self.tuple),
                toasted: Toasted(&self.toasted),
            }),
        }
    }
}

/// One transaction's unconfirmed rows. The innermost upsert's is the last.
#[derive(Default)]
pub struct Speculative(Vec<Unconfirmed>);

impl Speculative {
    pub fn push(&mut self, row: Unconfirmed) {
        self.0.push(row);
    }

    /// The row that a confirmation or a taking back in this file is about. There is none if the
    /// file is a TOAST table's, or that of a table which is not decoded.
    pub fn take(&mut self, file: RelFile) -> Option<Unconfirmed> {
        self.0.pop_if(|last| last.file == file)
    }

    /// Drops the rows of a subtransaction that failed in the middle of an upsert.
    pub fn abort(&mut self, xid: Xid) {
        self.0.retain(|row| row.xid != xid);
    }
}
