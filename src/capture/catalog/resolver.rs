//! Caches what is built from catalog rows, and drops it when one of the rows that it read changes.
//!
//! Nothing lists dependencies by hand: the [`View`] notes each [`Scope`] that a builder reads. One
//! cache serves the committed rows. A transaction that has written catalog rows gets a second, and
//! still shares the committed cache's entries that read none of its writes. So a temporary table
//! costs the other tables nothing.

use std::cell::RefCell;
use std::hash::Hash;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use walrelay_values::expression::Qualified;
use walrelay_values::relation::Relation;
use walrelay_values::{Name, Type};
use walrelay_wal::RelFile;
use walrelay_wire::{Oid, PgResult, PgVersion, Xid};

use super::define::Target;
use super::history::{CatalogState, Step};
use super::publications::Publications;
use super::rows::{Class, Key, Table};
use super::view::{Scope, View};

pub struct Entry<V> {
    value: V,
    reads: Box<[Scope]>,
    /// The [`Watch::clock`] at which the value was last known to be right.
    checked: u64,
}

type Entries<K, V> = HashMap<K, Entry<V>>;

/// What is cached, by kind.
#[derive(Default)]
pub struct Kinds {
    files: Entries<RelFile, PgResult<Target>>,
    /// By OID and depth, each with its number of parts.
    pub types: Entries<(Oid, usize), (Arc<Type>, usize)>,
    /// Partitioned tables as their partitions list them, each with its number of parts.
    pub ancestors: Entries<Oid, PgResult<(Arc<Relation>, usize)>>,
    pub publications: Entries<(), Publications>,
    /// Of the functions, operators and collations in defaults.
    pub names: Entries<(Table, Oid), Option<Qualified>>,
}

type Kind<K, V> = fn(&mut Kinds) -> &mut Entries<K, V>;

/// The scopes that cached entries have read.
#[derive(Default)]
struct Watch {
    /// For each, the time since which none of its rows has changed.
    unchanged_since: HashMap<Scope, u64>,
    /// Counts the changes to watched scopes.
    clock: u64,
    /// The scopes that have come to be watched since the resolver last looked.
    added: Vec<Scope>,
}

impl Watch {
    fn includes(&self, key: Key) -> bool {
        let mut scopes = Scope::around(key).into_iter();
        scopes.any(|scope| self.unchanged_since.contains_key(&scope))
    }

    fn note_change(&mut self, key: Key) {
        for scope in Scope::around(key) {
            self.clock += u64::from(self.unchanged_since.remove(&scope).is_some());
        }
    }

    #[inline]
    fn is_current<V>(&self, entry: &mut Entry<V>) -> bool {
        let is_unchanged = |scope| {
            let since = self.unchanged_since.get(scope);
            since.is_some_and(|since| *since <= entry.checked)
        };
        if entry.checked != self.clock && entry.reads.iter().all(is_unchanged) {
            entry.checked = self.clock;
        }
        entry.checked == self.clock
    }

    /// Removes the entries that are out of date, and adds what the others read to `needed`.
    fn sweep<K, V>(&self, entries: &mut Entries<K, V>, needed: &mut HashSet<Scope>) {
        entries.retain(|_, entry| self.is_current(entry));
        needed.extend(entries.values().flat_map(|entry| &entry.reads));
    }
}

#[derive(Default)]
struct Cache {
    kinds: Kinds,
    watch: Watch,
}

impl Cache {
    #[inline]
    fn get<K: Hash + Eq + 'static, V>(&mut self, kind: Kind<K, V>, key: K) -> Option<&Entry<V>> {
        let entry = kind(&mut self.kinds).get_mut(&key)?;
        self.watch.is_current(entry).then_some(entry)
    }

    fn put<K: Hash + Eq, V>(&mut self, kind: Kind<K, V>, key: K, value: V, reads: &[Scope]) {
        let checked = self.watch.clock;
        for &scope in reads {
            self.watch.unchanged_since.entry(scope).or_insert_with(|| {
                self.watch.added.push(scope);
                checked
            });
        }
        let reads = reads.into();
        kind(&mut self.kinds).insert(
            key,
            Entry {
                value,
                reads,
                checked,
            },
        );
    }
}

/// The last value that was built of each, so that an equal one can keep its `Arc`. The change log
/// goes by that to store a definition only once.
#[derive(Default)]
pub struct Latest {
    pub tables: HashMap<Oid, Arc<Relation>>,
    pub publication_names: Arc<[Name]>,
}

/// Builds definitions and types from one transaction's view.
pub struct Builder<'a> {
    pub view: View<'a>,
    pub version: PgVersion,
    pub latest: &'a mut Latest,
    reads: &'a RefCell<Vec<Scope>>,
    committed: &'a mut Cache,
    own: Option<&'a mut Cache>,
}

impl Builder<'_> {
    /// The cached value, or else what `build` returns. That may depend only on `key` and the view.
    pub fn cached<K: Copy + Hash + Eq + 'static, V: Clone>(
        &mut self,
        kind: Kind<K, V>,
        key: K,
        build: impl FnOnce(&mut Self) -> V,
    ) -> V {
        if let Some(entry) = self.own.as_mut().and_then(|own| own.get(kind, key)) {
            self.reads.borrow_mut().extend(&entry.reads);
            return entry.value.clone();
        }
        let start = self.reads.borrow().len();
        let shared = self.committed.get(kind, key);
        let value = match shared.filter(|entry| self.view.is_committed(&entry.reads)) {
            Some(entry) => {
                self.reads.borrow_mut().extend(&entry.reads);
                entry.value.clone()
            }
            None => {
                let value = build(self);
                let mut reads = self.reads.borrow_mut().split_off(start);
                reads.sort_unstable();
                reads.dedup_by(|scope, kept| scope == kept || *kept == Scope(scope.0, None));
                if self.view.is_committed(&reads) {
                    self.committed.put(kind, key, value.clone(), &reads);
                }
                self.reads.borrow_mut().extend(reads);
                value
            }
        };
        if let Some(own) = &mut self.own {
            own.put(kind, key, value.clone(), &self.reads.borrow()[start..]);
            own.watch.added.clear();
        }
        value
    }
}

/// The caches of one database.
pub struct Resolver {
    version: PgVersion,
    committed: Cache,
    /// By top-level transaction.
    own: HashMap<Xid, Cache>,
    /// Transactions with catalog writes that no entry of the committed cache has read. All of those
    /// entries are right for them, with no need to check each.
    unaffected: HashSet<Xid>,
    latest: Latest,
    /// The committed cache's clock at the last sweep.
    swept: u64,
}

impl Resolver {
    pub fn new(version: PgVersion) -> Resolver {
        Resolver {
            version,
            committed: Cache::default(),
            own: HashMap::default(),
            unaffected: HashSet::default(),
            latest: Latest::default(),
            swept: 0,
        }
    }

    /// Runs `work` on the view of transaction `top`.
    pub fn build<T>(
        &mut self,
        state: &CatalogState,
        top: Xid,
        work: impl FnOnce(&mut Builder<'_>) -> T,
    ) -> T {
        let (mut view, reads) = (state.view(top), &RefCell::default());
        view.reads = Some(reads);
        let built = work(&mut Builder {
            view,
            version: self.version,
            latest: &mut self.latest,
            reads,
            committed: &mut self.committed,
            own: (state.has_own_view(top)).then(|| self.own.entry(top).or_default()),
        });
        let added = std::mem::take(&mut self.committed.watch.added);
        (self.unaffected).retain(|top| state.view(*top).is_committed(&added));
        built
    }

    /// The tablespace of `file` is as `pg_class` has it: zero for the database's default.
    #[inline]
    pub fn by_file(&mut self, state: &CatalogState, top: Xid, file: RelFile) -> PgResult<&Target> {
        let build = |builder: &mut Builder<'_>| builder.target_in(file);
        let target = self.get(state, top, |kinds| &mut kinds.files, file, build);
        target.as_ref().map_err(Clone::clone)
    }

    #[inline]
    pub fn publication_names(&mut self, state: &CatalogState, top: Xid) -> Arc<[Name]> {
        let build = |builder: &mut Builder<'_>| builder.publications();
        let all = self.get(state, top, |kinds| &mut kinds.publications, (), build);
        all.names.clone()
    }

    /// [`Builder::cached`] for the look-ups that each row makes, with no copy.
    #[inline]
    fn get<K: Copy + Hash + Eq + 'static, V: Clone>(
        &mut self,
        state: &CatalogState,
        top: Xid,
        kind: Kind<K, V>,
        key: K,
        build: impl FnOnce(&mut Builder<'_>) -> V,
    ) -> &V {
        let is_own = state.has_own_view(top);
        if (!is_own || self.unaffected.contains(&top)) && self.committed.get(kind, key).is_some() {
            return &kind(&mut self.committed.kinds)[&key].value;
        }
        let own = self.own.get_mut(&top);
        if own.and_then(|own| own.get(kind, key)).is_none() {
            self.build(state, top, |builder| builder.cached(kind, key, build));
        }
        let cache = self.own.get_mut(&top).unwrap_or(&mut self.committed);
        &kind(&mut cache.kinds)[&key].value
    }

    /// Applies a step to `state`, and outdates the entries that it affects.
    pub fn apply(&mut self, state: &mut CatalogState, step: Step) {
        if let Step::Commit(xids) | Step::Abort(xids) = &step {
            for top in xids.iter().filter_map(|xid| state.top_of(*xid)) {
                self.own.remove(&top);
                self.unaffected.remove(&top);
            }
        }
        match &step {
            Step::Write { top, write } => {
                let top = state.top_of(write.xid).unwrap_or(*top);
                if self.committed.watch.includes(write.key) {
                    self.unaffected.remove(&top);
                } else if !state.has_own_view(top) {
                    self.unaffected.insert(top);
                }
                if let Some(own) = self.own.get_mut(&top) {
                    own.watch.note_change(write.key);
                }
            }
            Step::Commit(xids) => {
                for key in state.changed_by(xids) {
                    let caches = self.own.values_mut().chain([&mut self.committed]);
                    caches.for_each(|cache| cache.watch.note_change(key));
                }
            }
            _ => {}
        }
        state.apply(step);
    }

    /// Frees the entries that are out of date, such as those of dropped tables.
    pub fn sweep(&mut self, state: &CatalogState) {
        let view = state.view(Xid::INVALID);
        let tables = &mut self.latest.tables;
        tables.retain(|oid, _| view.get::<Class>(*oid).is_some());
        let Cache { kinds, watch } = &mut self.committed;
        if std::mem::replace(&mut self.swept, watch.clock) != watch.clock {
            let mut needed = HashSet::default();
            watch.sweep(&mut kinds.files, &mut needed);
            watch.sweep(&mut kinds.types, &mut needed);
            watch.sweep(&mut kinds.ancestors, &mut needed);
            watch.sweep(&mut kinds.publications, &mut needed);
            watch.sweep(&mut kinds.names, &mut needed);
            (watch.unchanged_since).retain(|scope, _| needed.contains(scope));
        }
    }
}

#[cfg(test)]
mod tests;
