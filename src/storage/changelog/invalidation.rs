//! What DDL has made out of date, so that readers of pgoutput are sent Relation messages again.
//!
//! Consumers such as Debezium take a Relation message as the sign to read the table's catalog rows,
//! so one must come after DDL even if its bytes are the same as before.

use std::collections::BTreeSet;

use bytes::BufMut;
use walrelay_wal::Stale;
use walrelay_wire::Oid;

/// A transaction that changes more tables than this counts as having changed all.
const MAX_TABLES: usize = 16 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Invalidated(BTreeSet<Stale>);

impl Invalidated {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = Stale> {
        self.0.iter().copied()
    }

    pub fn add(&mut self, stale: Stale) {
        let has_all = self.0.contains(&Stale::AllTables);
        match stale {
            Stale::Table(_) if has_all => {}
            Stale::Table(_) if self.0.len() < MAX_TABLES => drop(self.0.insert(stale)),
            Stale::Publications => drop(self.0.insert(stale)),
            Stale::Table(_) | Stale::AllTables => {
                self.0.retain(|kept| *kept == Stale::Publications);
                self.0.insert(Stale::AllTables);
            }
        }
    }

    pub(super) fn put(&self, out: &mut Vec<u8>) {
        self.iter().for_each(|stale| out.put_u32_le(code(stale)));
    }

    pub(super) fn parse(bytes: &[u8]) -> Invalidated {
        let codes = bytes.as_chunks().0.iter();
        codes
            .map(|code| match u32::from_le_bytes(*code) {
                0 => Stale::AllTables,
                1 => Stale::Publications,
                oid => Stale::Table(Oid(oid)),
            })
            .collect()
    }
}

/// No table has the OID 0 or 1.
fn code(stale: Stale) -> u32 {
    match stale {
        Stale::AllTables => 0,
        Stale::Publications => 1,
        Stale::Table(oid) => oid.0,
    }
}

impl Extend<Stale> for Invalidated {
    fn extend<I: IntoIterator<Item = Stale>>(&mut self, more: I) {
        more.into_iter().for_each(|stale| self.add(stale));
    }
}

impl FromIterator<Stale> for Invalidated {
    fn from_iter<I: IntoIterator<Item = Stale>>(all: I) -> Invalidated {
        let mut invalidated = Invalidated::default();
        invalidated.extend(all);
        invalidated
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_tables_become_all_tables() {
        let tables = |count| (2..).take(count).map(|oid| Stale::Table(Oid(oid)));
        let mut invalidated: Invalidated = tables(MAX_TABLES - 1).collect();
        invalidated.add(Stale::Publications);
        assert_eq!(invalidated.iter().count(), MAX_TABLES);
        invalidated.extend(tables(2 * MAX_TABLES));
        assert!(
            invalidated
                .iter()
                .eq([Stale::Publications, Stale::AllTables])
        );
    }
}
