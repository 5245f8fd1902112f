//! The state of one database's catalogs at one position, and the steps that change it.
//!
//! A transaction sees what has been committed, overlaid with its own writes, less those of
//! subtransactions that it has rolled back. [`Step`]s are the only way that any of it changes,
//! so replaying a journal of them gives the state at any earlier position.

use std::collections::BTreeMap;
use std::ops::RangeBounds;

use foldhash::{HashMap, HashSet};
use walrelay_wal::RelFile;
use walrelay_wal::heap::Packed;
use walrelay_wire::{Lsn, Oid, Xid};

use super::rows::{Key, Row, Table};
use super::shelf::{PageId, Shelf};
use super::view::View;

/// The rows are boxed because a B-tree's nodes can be half empty.
pub type Committed = BTreeMap<Key, Box<Row>>;

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// A row that is committed already.
    Seed(Key, Row),
    /// A write by a transaction, or by a subtransaction of it.
    Write {
        top: Xid,
        write: Write,
    },
    /// These transactions and subtransactions committed together.
    Commit(Vec<Xid>),
    Abort(Vec<Xid>),
    /// From here on this file holds a catalog.
    Track(CatalogFile, Table),
    Untrack(CatalogFile),
    /// A checkpoint with this redo pointer completed.
    Redo(Lsn),
    /// A page, the position of its last change, and its tuples.
    Shelve(PageId, Lsn, Packed),
    /// See [`CatalogState::shelved_from`].
    ShelvedFrom(Lsn),
    /// See [`CatalogState::images_off_at`].
    ImagesOff(Option<Lsn>),
    /// See [`CatalogState::is_unfollowed`].
    Unfollowed(CatalogFile),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub lsn: Lsn,
    pub xid: Xid,
    pub key: Key,
    /// `None` deletes.
    pub row: Option<Row>,
}

/// A file in the database's default tablespace, which can move, or in the shared one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CatalogFile {
    pub shared: bool,
    pub number: Oid,
}

impl CatalogFile {
    pub fn of(table: Table, number: Oid) -> CatalogFile {
        let shared = table.is_shared();
        CatalogFile { shared, number }
    }
}

impl From<RelFile> for CatalogFile {
    fn from(file: RelFile) -> CatalogFile {
        CatalogFile {
            shared: file.database.0 == 0,
            number: file.number,
        }
    }
}

/// The writes of a transaction that has not ended.
#[derive(Default)]
pub struct OpenWrites {
    /// In order, each with the index of the write to the same key that it hides.
    writes: Vec<(Write, Option<usize>)>,
    newest: BTreeMap<Key, usize>,
}

impl OpenWrites {
    fn push(&mut self, write: Write) {
        let hidden = self.newest.insert(write.key, self.writes.len());
        self.writes.push((write, hidden));
    }

    /// A subtransaction and its children always made the latest writes when it rolls back.
    fn roll_back(&mut self, xids: &[Xid]) {
        while let Some((write, hidden)) = self.writes.pop_if(|(write, _)| xids.contains(&write.xid))
        {
            match hidden {
                Some(index) => self.newest.insert(write.key, index),
                None => self.newest.remove(&write.key),
            };
        }
    }

    /// The last write to each of these keys. `None` is a deletion.
    pub fn newest(&self, keys: impl RangeBounds<Key>) -> impl Iterator<Item = (Key, Option<&Row>)> {
        let newest = self.newest.range(keys);
        newest.map(|(key, &index)| (*key, self.writes[index].0.row.as_ref()))
    }
}

#[derive(Default)]
pub struct CatalogState {
    committed: Committed,
    open: HashMap<Xid, OpenWrites>,
    /// For each xid that has an open write, the key of that write in `open`.
    tops: HashMap<Xid, Xid>,
    files: HashMap<CatalogFile, Table>,
    redo: Lsn,
    shelf: Shelf,
    shelved_from: Option<Lsn>,
    images_off_at: Option<Lsn>,
    unfollowed: HashSet<CatalogFile>,
}

impl CatalogState {
    pub fn apply(&mut self, step: Step) {
        match step {
            Step::Seed(key, row) => drop(self.committed.insert(key, row.into())),
            Step::Write { top, write } => {
                let top = *self.tops.entry(write.xid).or_insert(top);
                self.open.entry(top).or_default().push(write);
            }
            Step::Commit(xids) => self.commit(&xids),
            Step::Abort(xids) => self.abort(&xids),
            Step::Track(file, table) => drop(self.files.insert(file, table)),
            Step::Untrack(file) => {
                self.files.remove(&file);
                self.shelf.remove_file(file);
            }
            Step::Redo(redo) => {
                self.redo = redo;
                self.shelf.trim(redo);
            }
            Step::Shelve(page, changed, tuples) => {
                self.shelf.put(page, changed, tuples);
                self.shelf.trim(self.redo);
            }
            Step::ShelvedFrom(lsn) => self.shelved_from = Some(lsn),
            Step::ImagesOff(at) => self.images_off_at = at,
            Step::Unfollowed(file) => drop(self.unfollowed.insert(file)),
        }
    }

    /// Adds a committed row, with its entry in a secondary index.
    pub fn seed(&mut self, row: Row) {
        let entries = row.entries().into_iter();
        self.committed
            .extend(entries.map(|(key, row)| (key, row.into())));
    }

    pub fn committed_rows(&self) -> usize {
        self.committed.len()
    }

    /// The committed rows that the commit of `xids` would change. A row that they create and delete
    /// again, as for a temporary table, is not among them.
    pub fn changed_by(&self, xids: &[Xid]) -> impl Iterator<Item = Key> {
        let tops = HashSet::from_iter(xids.iter().filter_map(|xid| self.top_of(*xid)));
        let open = tops.into_iter().filter_map(|top| self.open.get(&top));
        open.flat_map(|open| open.newest(..))
            .filter(|(key, row)| *row != self.committed.get(key).map(Box::as_ref))
            .map(|(key, _)| key)
    }

    fn commit(&mut self, xids: &[Xid]) {
        // A subtransaction whose parent was never seen has an entry of its own in `open`.
        let tops = xids.iter().filter_map(|xid| self.tops.remove(xid));
        let ended = tops.filter_map(|top| self.open.remove(&top));
        let mut writes: Vec<_> = ended.flat_map(|open| open.writes).collect();
        writes.sort_by_key(|(write, _)| write.lsn);
        for (Write { key, row, .. }, _) in writes {
            match row.filter(|row| {
                !matches!(
                    row,
                    Row::FilterChunk(_) | Row::OriginChunk(_) | Row::DefaultChunk(_)
                )
            }) {
                Some(row) => self.committed.insert(key, row.into()),
                None => self.committed.remove(&key),
            };
        }
    }

    fn abort(&mut self, xids: &[Xid]) {
        for xid in xids {
            let Some(top) = self.tops.remove(xid) else {
                continue;
            };
            let Some(open) = self.open.get_mut(&top) else {
                continue;
            };
            open.roll_back(xids);
            if open.writes.is_empty() {
                self.open.remove(&top);
            }
        }
    }

    /// Steps that rebuild this state from nothing.
    pub fn steps(&self) -> impl Iterator<Item = Step> {
        let (files, rows) = (self.files.iter(), self.committed.iter());
        let writes = self.open.iter().flat_map(|(&top, open)| {
            let writes = open.writes.iter().map(|(write, _)| write.clone());
            writes.map(move |write| Step::Write { top, write })
        });
        let pages = self.shelf.pages();
        std::iter::once(Step::Redo(self.redo))
            .chain(files.map(|(&file, &table)| Step::Track(file, table)))
            .chain(rows.map(|(&key, row)| Step::Seed(key, Row::clone(row))))
            .chain(writes)
            .chain(pages.map(|(page, at, tuples)| Step::Shelve(page, at, tuples.clone())))
            .chain(self.shelved_from.map(Step::ShelvedFrom))
            .chain(self.images_off_at.map(|at| Step::ImagesOff(Some(at))))
            .chain(self.unfollowed.iter().copied().map(Step::Unfollowed))
    }

    /// At this position, and at the start of each later segment, the shelf is up to date. `None` in
    /// a history of format version 1, which stored no pages.
    pub fn shelved_from(&self) -> Option<Lsn> {
        self.shelved_from
    }

    /// Where `full_page_writes` was last seen off, until a checkpoint has begun with it on.
    pub fn images_off_at(&self) -> Option<Lsn> {
        self.images_off_at
    }

    /// Whether rows in this shared file changed while it was not known to hold a tracked catalog.
    pub fn is_unfollowed(&self, file: CatalogFile) -> bool {
        self.unfollowed.contains(&file)
    }

    pub fn shelf(&self) -> &Shelf {
        &self.shelf
    }

    /// The redo pointer of the latest checkpoint.
    pub fn redo(&self) -> Lsn {
        self.redo
    }

    #[inline]
    pub fn table_in(&self, file: CatalogFile) -> Option<Table> {
        self.files.get(&file).copied()
    }

    pub fn files_of(&self, table: Table) -> impl Iterator<Item = CatalogFile> {
        self.files
            .iter()
            .filter(move |(_, held)| **held == table)
            .map(|(file, _)| *file)
    }

    #[inline]
    pub fn has_open_writes(&self) -> bool {
        !self.open.is_empty()
    }

    /// Whether this top-level transaction sees anything but what is committed.
    #[inline]
    pub fn has_own_view(&self, top: Xid) -> bool {
        self.has_open_writes() && self.open.contains_key(&top)
    }

    /// The top-level transaction of `xid`, if `xid` has an open write.
    pub fn top_of(&self, xid: Xid) -> Option<Xid> {
        self.tops.get(&xid).copied()
    }

    /// The xids with open writes whose transactions are older than `oldest_running`.
    pub fn abandoned(&self, oldest_running: Xid) -> Vec<Xid> {
        let old = self
            .tops
            .iter()
            .filter(|(_, top)| top.precedes(oldest_running));
        old.map(|(xid, _)| *xid).collect()
    }

    /// The rows that transaction `top` sees. With an invalid xid, the committed ones.
    pub fn view(&self, top: Xid) -> View<'_> {
        View {
            committed: &self.committed,
            own: self.open.get(&top),
            reads: None,
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::capture::catalog::rows::{Namespace, Space};

    /// A step that names schema 1, or drops it.
    pub fn rename(lsn: u64, top: u32, xid: u32, name: Option<&str>) -> Step {
        let row = name.map(|name| {
            Row::Namespace(Namespace {
                oid: Oid(1),
                nspname: name.into(),
            })
        });
        let key = Key(Space::Rows(Table::Namespace), 1, 0);
        let write = Write {
            lsn: Lsn(lsn),
            xid: Xid(xid),
            key,
            row,
        };
        Step::Write {
            top: Xid(top),
            write,
        }
    }

    pub fn name(state: &CatalogState, top: u32) -> Option<String> {
        let view = state.view(Xid(top));
        let schema = view.get::<Namespace>(Oid(1));
        assert_eq!(schema, view.all().next());
        schema.map(|schema| schema.nspname.to_string())
    }

    #[test]
    fn a_transaction_alone_sees_its_writes_until_it_commits() {
        let mut state = CatalogState::default();
        state.apply(rename(1, 10, 10, Some("first")));
        state.apply(rename(2, 10, 11, Some("second")));
        state.apply(rename(3, 10, 12, None));
        assert_eq!(name(&state, 10), None);
        state.apply(Step::Abort(vec![Xid(12)]));
        assert_eq!(name(&state, 10).unwrap(), "second");
        state.apply(Step::Abort(vec![Xid(11)]));
        assert_eq!(name(&state, 10).unwrap(), "first");
        assert_eq!(name(&state, 20), None);
        state.apply(Step::Commit(vec![Xid(10)]));
        assert_eq!(name(&state, 20).unwrap(), "first");
        assert!(!state.has_open_writes());
    }

    #[test]
    fn a_subtransaction_of_unknown_parentage_commits_in_order() {
        let mut state = CatalogState::default();
        state.apply(rename(1, 11, 11, Some("early")));
        state.apply(rename(2, 10, 10, Some("late")));
        state.apply(Step::Commit(vec![Xid(10), Xid(11)]));
        assert_eq!(name(&state, 0).unwrap(), "late");
    }

    #[test]
    fn a_crashed_transaction_expires() {
        let mut state = CatalogState::default();
        state.apply(rename(1, 10, 12, Some("lost")));
        assert_eq!(state.abandoned(Xid(10)), []);
        state.apply(Step::Abort(state.abandoned(Xid(11))));
        assert!(!state.has_open_writes());
    }
}
