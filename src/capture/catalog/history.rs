//! The state of one database's catalogs at one position, and the steps that change it.
//!
//! A transaction sees what has been committed, overlaid with its own writes, less those of
//! subtransactions that it has rolled back. [`Step`]s are the only way that any of it changes,
//! so replaying a journal of them gives the state at any earlier position.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use foldhash::{HashMap, HashSet};
use walrelay_wal::RelFile;
use walrelay_wal::heap::Packed;
use walrelay_wire::{Lsn, Oid, Xid};

use super::rows::{Key, Row, Space, Stored, Table};
use super::shelf::{PageId, Shelf};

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
struct Open {
    /// In order, each with the index of the write to the same key that it hides.
    writes: Vec<(Write, Option<usize>)>,
    newest: BTreeMap<Key, usize>,
}

impl Open {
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

    fn row(&self, index: usize) -> Option<&Row> {
        self.writes[index].0.row.as_ref()
    }
}

#[derive(Default)]
pub struct CatalogState {
    committed: BTreeMap<Key, Row>,
    open: HashMap<Xid, Open>,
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
            Step::Seed(key, row) => drop(self.committed.insert(key, row)),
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
        self.committed.extend(row.entries());
    }

    fn commit(&mut self, xids: &[Xid]) {
        // A subtransaction whose parent was never seen has an entry of its own in `open`.
        let tops = xids.iter().filter_map(|xid| self.tops.remove(xid));
        let ended = tops.filter_map(|top| self.open.remove(&top));
        let mut writes: Vec<_> = ended.flat_map(|open| open.writes).collect();
        writes.sort_by_key(|(write, _)| write.lsn);
        for (Write { key, row, .. }, _) in writes {
            match row.filter(|row| !matches!(row, Row::FilterChunk(_) | Row::OriginChunk(_))) {
                Some(row) => self.committed.insert(key, row),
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
    pub fn into_steps(self) -> Vec<Step> {
        let mut steps = vec![Step::Redo(self.redo)];
        steps.extend(
            self.files
                .into_iter()
                .map(|(file, table)| Step::Track(file, table)),
        );
        steps.extend(
            self.committed
                .into_iter()
                .map(|(key, row)| Step::Seed(key, row)),
        );
        for (top, open) in self.open {
            steps.extend(
                open.writes
                    .into_iter()
                    .map(|(write, _)| Step::Write { top, write }),
            );
        }
        let pages = self.shelf.pages();
        steps.extend(pages.map(|(page, at, tuples)| Step::Shelve(page, at, tuples.clone())));
        steps.extend(self.shelved_from.map(Step::ShelvedFrom));
        steps.extend(self.images_off_at.map(|at| Step::ImagesOff(Some(at))));
        steps.extend(self.unfollowed.into_iter().map(Step::Unfollowed));
        steps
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
        }
    }
}

#[derive(Clone, Copy)]
pub struct View<'a> {
    committed: &'a BTreeMap<Key, Row>,
    own: Option<&'a Open>,
}

impl<'a> View<'a> {
    /// The row of a catalog that one OID identifies.
    pub fn get<T: Stored>(self, oid: Oid) -> Option<&'a T> {
        self.pair(oid, Oid(0))
    }

    /// The row of a catalog that two OIDs identify.
    pub fn pair<T: Stored>(self, first: Oid, second: Oid) -> Option<&'a T> {
        let key = Key(Space::Rows(T::TABLE), first.0, second.0);
        match self
            .own
            .and_then(|own| Some(own.row(*own.newest.get(&key)?)))
        {
            Some(own) => T::of(own?),
            None => T::of(self.committed.get(&key)?),
        }
    }

    /// The rows that belong to one object, in the order of their keys.
    pub fn under<T: Stored>(self, owner: Oid) -> impl Iterator<Item = &'a T> {
        let rows = self.scan(Space::Rows(T::TABLE), owner.0..=owner.0);
        rows.into_values().filter_map(T::of)
    }

    pub fn all<T: Stored>(self) -> impl Iterator<Item = &'a T> {
        let rows = self.scan(Space::Rows(T::TABLE), 0..=u32::MAX);
        rows.into_values().filter_map(T::of)
    }

    /// The rows that a secondary index lists under `value`.
    pub fn linked<T: Stored>(self, index: Space, value: u32) -> impl Iterator<Item = &'a T> {
        let links = self.scan(index, value..=value);
        links
            .into_keys()
            .filter_map(move |key| self.get(Oid(key.2)))
    }

    fn scan(self, space: Space, first: RangeInclusive<u32>) -> BTreeMap<Key, &'a Row> {
        let keys = Key(space, *first.start(), 0)..=Key(space, *first.end(), u32::MAX);
        let committed = self.committed.range(keys.clone());
        let mut rows: BTreeMap<_, _> = committed.map(|(key, row)| (*key, row)).collect();
        let Some(own) = self.own else { return rows };
        for (key, &index) in own.newest.range(keys) {
            match own.row(index) {
                Some(row) => rows.insert(*key, row),
                None => rows.remove(key),
            };
        }
        rows
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::capture::catalog::rows::Namespace;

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
