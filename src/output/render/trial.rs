//! Finds out, before a transaction begins, whether it would send a value that cannot be printed.
//!
//! A column's type does not tell. A null, an empty array and an unchanged TOAST value need no
//! printer, and a filter may leave the row out. So the rows in doubt are rendered and thrown away.

use walrelay_wal::heap::Tuple;

use super::{Pass, Shelf};
use crate::output::out::Out;
use crate::output::plugin::{Plugin, Transaction};
use crate::storage::changelog::{ChangeKind, Found, ReadResult, Reader};

impl<P: Plugin> Pass<'_, P> {
    /// Fails as the first row would that has a value in a [doubtful](Plugin::doubtful) column.
    pub(super) fn try_doubtful_rows(
        &mut self,
        reader: &mut Reader,
        found: &Found,
        transaction: &Transaction<'_>,
    ) -> ReadResult<()> {
        let (renderer, shelf) = (self.renderer, Shelf::Segment(found.next.segment));
        let mut offset = 0;
        while offset < found.size() {
            let (change, size) = reader.change(found, offset, self.io)?;
            if let ChangeKind::Row(row) = &change.kind {
                let id = row.table;
                let Some(known) = self.at_hand.get(&id) else {
                    self.fetch_all(reader, shelf, vec![id])?;
                    continue;
                };
                let doubtful =
                    (known.table.as_ref()).map_or(&[][..], |table| renderer.plugin.doubtful(table));
                let has_value = |tuple: Tuple<'_>| doubtful.iter().any(|&at| !tuple.is_null(at));
                let tuples = [row.old, row.new].into_iter().flatten();
                if tuples.flat_map(Tuple::parse).any(has_value) {
                    let kept = std::mem::replace(&mut self.out, Out::new(renderer.framing));
                    let (inquiry, mut transaction) = (self.inquiry, Transaction { ..*transaction });
                    let tried = inquiry.on_trial(|| self.change(&mut transaction, change));
                    self.out = kept;
                    tried?;
                }
            }
            offset += size;
        }
        Ok(())
    }
}
