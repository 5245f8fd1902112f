//! Hands single changes to a plugin, whether they are of an entry or of an open transaction.

use std::cell::Cell;

use walrelay_wal::heap::Tuple;
use walrelay_wire::{PgError, PgResult};

use super::Pass;
use crate::output::plugin::{Message, Plugin, RowChange, Transaction, Truncate};
use crate::output::selection::blame;
use crate::storage::changelog::{
    Change, ChangeKind, DefinitionId, Invalidated, ReadError, ReadResult, Use,
};

impl<P: Plugin> Pass<'_, P> {
    #[inline]
    pub(super) fn invalidate(&mut self, invalidated: &Invalidated) {
        for stale in invalidated.iter() {
            self.renderer.plugin.invalidate(stale, &mut self.out);
        }
    }

    /// Renders a change. If that needs definitions which are not at hand, it only returns those: the
    /// change lies in the reader's buffer, so the caller has to fetch them and read it again.
    #[inline]
    pub(super) fn change(
        &mut self,
        transaction: &mut Transaction<'_>,
        change: Change<'_>,
    ) -> ReadResult<Vec<DefinitionId>> {
        let (plugin, out, lsn) = (&self.renderer.plugin, &mut self.out, change.lsn);
        if plugin.skips_origin(change.origin) {
            return Ok(Vec::new());
        }
        out.at.lsn = lsn;
        match change.kind {
            ChangeKind::Invalidate(invalidated) => self.invalidate(&invalidated),
            ChangeKind::Message { prefix, content } => {
                let message = Message {
                    lsn,
                    prefix,
                    content,
                };
                plugin.message(Some(transaction), &message, out)?;
            }
            ChangeKind::Row(row) => {
                let Some(known) = self.at_hand.get(&row.table) else {
                    return Ok(vec![row.table]);
                };
                if known.is_skipped {
                    self.counts.skipped_changes += 1;
                    return Ok(Vec::new());
                }
                if transaction.is_streamed {
                    // An open transaction has no entry yet, whose uses could have been checked.
                    let (table, action, short) = (row.table, row.action, None);
                    plugin
                        .check(
                            known.table()?,
                            Use {
                                table,
                                action,
                                short,
                            },
                        )
                        .map_err(|error| blame(&known.name, error))?;
                }
                let tuple =
                    |bytes: Option<_>| bytes.map(Tuple::parse).transpose().map_err(PgError::from);
                let change = RowChange {
                    action: row.action,
                    old: tuple(row.old)?,
                    new: tuple(row.new)?,
                    toasted: row.toasted,
                    inquiry: self.inquiry,
                    room: Cell::new(Some(self.max_bytes)),
                };
                let sent = plugin.row(transaction, known.table()?, &change, out);
                change.room.get().ok_or(ReadError::Large)?;
                sent.map_err(|error| blame(&known.name, error))?;
            }
            ChangeKind::Truncate {
                tables,
                cascade,
                restart_identity,
            } => {
                if !tables.iter().all(|id| self.at_hand.contains_key(id)) {
                    return Ok(tables);
                }
                let sent = tables
                    .iter()
                    .map(|id| &self.at_hand[id])
                    .filter(|known| !known.is_skipped);
                let truncate = Truncate {
                    tables: sent.map(|known| known.table()).collect::<PgResult<_>>()?,
                    cascade,
                    restart_identity,
                };
                self.counts.skipped_changes += (tables.len() - truncate.tables.len()) as u64;
                if !truncate.tables.is_empty() {
                    plugin.truncate(transaction, &truncate, out)?;
                }
            }
        }
        Ok(Vec::new())
    }
}
