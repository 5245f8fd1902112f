//! A primary's databases. They have no tables: a database only decides which slots get a message.

mod stored;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use walrelay_wire::{Oid, PgError, PgResult, SqlState};

use self::stored::DATABASES;
use crate::storage::disk::{Dir, DiskResult};

/// The identifier that PostgreSQL gives `postgres`.
const POSTGRES: Oid = Oid(5);
const ADMIN: Oid = Oid(6);

/// The console that every user may enter, in a primary and in a relay.
pub const ADMIN_DATABASE: &str = "walrelay";

#[derive(Clone)]
pub struct Databases(Arc<Shared>);

struct Shared {
    dir: Dir,
    /// Held while the file is replaced, so that look-ups do not wait on the disk.
    changing: Mutex<()>,
    list: RwLock<List>,
}

#[derive(Clone)]
struct List {
    oids: BTreeMap<String, Oid>,
    /// Never reused, so WAL of a dropped database cannot pass for a new one's.
    next: Oid,
}

impl Default for List {
    fn default() -> List {
        let oids = [("postgres", POSTGRES), (ADMIN_DATABASE, ADMIN)];
        List {
            oids: oids.map(|(name, oid)| (name.to_owned(), oid)).into(),
            next: Oid::FIRST_USER,
        }
    }
}

impl Databases {
    pub const FILE: &str = "databases";

    /// Makes the file exist durably. A new one also lists the databases that are `in_use`, so that
    /// their identifiers go to no other. Does blocking I/O.
    pub fn ensure_stored(dir: &Dir, in_use: impl Iterator<Item = (String, Oid)>) -> DiskResult<()> {
        let mut list = List::default();
        for (name, oid) in in_use {
            list.next = list.next.max(Oid(oid.0.saturating_add(1)));
            list.oids.insert(name, oid);
        }
        dir.ensure(Self::FILE, DATABASES, &list)
    }

    /// Does blocking I/O.
    pub fn open(dir: &Dir) -> DiskResult<Databases> {
        let list = dir.load(Self::FILE, DATABASES)?.unwrap_or_default();
        Ok(Databases(Arc::new(Shared {
            dir: dir.clone(),
            changing: Mutex::default(),
            list: RwLock::new(list),
        })))
    }

    /// Fails with 3D000 if there is no such database.
    pub fn oid(&self, name: &str) -> PgResult<Oid> {
        self.0
            .list
            .read()
            .oids
            .get(name)
            .copied()
            .ok_or_else(|| missing(name))
    }

    /// All databases, by name.
    pub fn list(&self) -> Vec<(String, Oid)> {
        self.0.list.read().oids.clone().into_iter().collect()
    }

    /// Does blocking I/O.
    pub fn create(&self, name: &str) -> PgResult<Oid> {
        self.change(|list| {
            if list.oids.contains_key(name) {
                return Err(PgError::new(
                    SqlState::DUPLICATE_DATABASE,
                    format!("database \"{name}\" already exists"),
                ));
            }
            let oid = list.next;
            let used_up = || {
                PgError::new(
                    SqlState::PROGRAM_LIMIT_EXCEEDED,
                    "all database identifiers have been used",
                )
            };
            list.next = Oid(oid.0.checked_add(1).ok_or_else(used_up)?);
            list.oids.insert(name.to_owned(), oid);
            Ok(oid)
        })
    }

    /// Does blocking I/O. The caller has dealt with the database's connections and slots.
    pub fn remove(&self, name: &str) -> PgResult<Oid> {
        if name == ADMIN_DATABASE {
            let message = format!("cannot drop database \"{name}\": it is the admin console");
            return Err(PgError::new(SqlState::WRONG_OBJECT_TYPE, message));
        }
        self.change(|list| list.oids.remove(name).ok_or_else(|| missing(name)))
    }

    fn change(&self, change: impl FnOnce(&mut List) -> PgResult<Oid>) -> PgResult<Oid> {
        let _turn = self.0.changing.lock();
        let mut list = self.0.list.read().clone();
        let oid = change(&mut list)?;
        self.0.dir.store(Self::FILE, DATABASES, &list)?;
        *self.0.list.write() = list;
        Ok(oid)
    }
}

fn missing(name: &str) -> PgError {
    PgError::new(
        SqlState::INVALID_CATALOG_NAME,
        format!("database \"{name}\" does not exist"),
    )
}
