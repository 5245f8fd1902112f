//! The catalog rows that one transaction sees: the committed ones, overlaid with its own writes.
//!
//! A view can note which rows it was asked for, found or not. Whatever is computed from such a view
//! stays right until one of those rows is written.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use walrelay_wire::Oid;

use super::history::{Committed, OpenWrites};
use super::rows::{Key, Row, Space, Stored};

/// The rows of a catalog or an index whose keys have this first number. With `None`, all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scope(pub Space, pub Option<u32>);

impl Scope {
    /// The scopes that include the row with this key.
    pub fn around(Key(space, first, _): Key) -> [Scope; 2] {
        [Scope(space, Some(first)), Scope(space, None)]
    }

    fn keys(self) -> RangeInclusive<Key> {
        let Scope(space, first) = self;
        Key(space, first.unwrap_or(0), 0)..=Key(space, first.unwrap_or(u32::MAX), u32::MAX)
    }
}

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(super) committed: &'a Committed,
    pub(super) own: Option<&'a OpenWrites>,
    /// Where the scopes that are read get noted.
    pub(super) reads: Option<&'a RefCell<Vec<Scope>>>,
}

impl<'a> View<'a> {
    /// The row of a catalog that one OID identifies.
    pub fn get<T: Stored>(self, oid: Oid) -> Option<&'a T> {
        self.pair(oid, Oid(0))
    }

    /// The row of a catalog that two OIDs identify.
    pub fn pair<T: Stored>(self, first: Oid, second: Oid) -> Option<&'a T> {
        let key = Key(Space::Rows(T::TABLE), first.0, second.0);
        self.note(Scope(key.0, Some(key.1)));
        match self.own.and_then(|own| own.newest(key..=key).next()) {
            Some((_, own)) => T::of(own?),
            None => T::of(self.committed.get(&key)?),
        }
    }

    /// The rows that belong to one object, in the order of their keys.
    pub fn under<T: Stored>(self, owner: Oid) -> impl Iterator<Item = &'a T> {
        let scope = Scope(Space::Rows(T::TABLE), Some(owner.0));
        self.scan(scope, 0).filter_map(|(_, row)| T::of(row))
    }

    pub fn all<T: Stored>(self) -> impl Iterator<Item = &'a T> {
        self.all_from(Oid(0))
    }

    /// A catalog's rows from this OID on, in order.
    pub fn all_from<T: Stored>(self, first: Oid) -> impl Iterator<Item = &'a T> {
        let scope = Scope(Space::Rows(T::TABLE), None);
        self.scan(scope, first.0).filter_map(|(_, row)| T::of(row))
    }

    /// The rows that a secondary index lists under `value`.
    pub fn linked<T: Stored>(self, index: Space, value: u32) -> impl Iterator<Item = &'a T> {
        let links = self.scan(Scope(index, Some(value)), 0);
        links.filter_map(move |(key, _)| self.get(Oid(key.2)))
    }

    /// Whether the transaction has written none of these rows, and so sees the committed ones.
    pub fn is_committed(self, scopes: &[Scope]) -> bool {
        self.own.is_none_or(|own| {
            let mut scopes = scopes.iter();
            scopes.all(|scope| own.newest(scope.keys()).next().is_none())
        })
    }

    fn note(self, scope: Scope) {
        if let Some(reads) = self.reads {
            reads.borrow_mut().push(scope);
        }
    }

    fn scan(self, scope: Scope, from: u32) -> impl Iterator<Item = (Key, &'a Row)> {
        self.note(scope);
        let (start, end) = scope.keys().into_inner();
        let keys = start.max(Key(scope.0, from, 0))..=end;
        let committed = self.committed.range(keys.clone());
        let mut committed = Some(committed.map(|(key, row)| (*key, &**row)));
        // Most scans meet none of the transaction's own writes, and then copy nothing.
        let mut merged = BTreeMap::new();
        for (key, row) in self.own.iter().flat_map(|own| own.newest(keys.clone())) {
            merged.extend(committed.take().into_iter().flatten());
            match row {
                Some(row) => merged.insert(key, row),
                None => merged.remove(&key),
            };
        }
        committed.into_iter().flatten().chain(merged)
    }
}
