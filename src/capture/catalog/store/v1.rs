//! Version 1 of the files `catalog` and `catalog-journal`. Nothing here may change.
//!
//! Version 2 has more catalogs and columns in the same steps, so the steps are generic over both.

use serde::{Deserialize, Serialize};
use walrelay_values::Name;
use walrelay_values::relation;
use walrelay_wire::{Lsn, Oid, Xid};

use crate::capture::catalog::{history, rows, store};

/// Declares frozen rows, each with conversions from and to the live row of its name. A live
/// column that a frozen row lacks gets its default.
macro_rules! frozen_rows {
    ($($row:ident { $($column:ident: $ty:ty),* $(,)? })*) => {$(
        #[derive(Serialize, Deserialize)]
        pub struct $row {
            $($column: $ty,)*
        }

        impl From<$row> for rows::$row {
            #[allow(clippy::needless_update)]
            fn from(row: $row) -> Self {
                Self { $($column: row.$column.into(),)* ..Self::default() }
            }
        }

        impl From<rows::$row> for $row {
            fn from(row: rows::$row) -> Self {
                Self { $($column: row.$column.into(),)* }
            }
        }
    )*};
}

/// Declares a version's `Table` and `Row`, with conversions to the live types.
macro_rules! frozen_catalogs {
    ($($row:ident)*) => {
        #[derive(Serialize, Deserialize)]
        pub enum Table {
            $($row,)*
        }

        #[derive(Serialize, Deserialize)]
        pub enum Row {
            $($row($row),)*
            Link,
        }

        impl From<Table> for rows::Table {
            fn from(table: Table) -> Self {
                match table {
                    $(Table::$row => Self::$row,)*
                }
            }
        }

        impl From<Row> for rows::Row {
            fn from(row: Row) -> Self {
                match row {
                    $(Row::$row(row) => Self::$row(row.into()),)*
                    Row::Link => Self::Link,
                }
            }
        }
    };
}

pub(super) use {frozen_catalogs, frozen_rows};

frozen_rows! {
    Class {
        oid: Oid, relname: Name, relnamespace: Oid, relfilenode: Oid, reltablespace: Oid,
        relpersistence: u8, relkind: u8, relreplident: u8, relispartition: bool, relrewrite: Oid,
    }
    Attribute {
        attrelid: Oid, attnum: i16, attname: Name, atttypid: Oid, atttypmod: i32, attlen: i16,
        attalign: u8, attnotnull: bool, attgenerated: u8, attisdropped: bool,
        attmissingval: Missing,
    }
    Type {
        oid: Oid, typname: Name, typnamespace: Oid, typlen: i16, typtype: u8,
        typdelim: u8, typrelid: Oid, typelem: Oid, typarray: Oid, typoutput: Oid, typalign: u8,
        typbasetype: Oid, typtypmod: i32,
    }
    Namespace { oid: Oid, nspname: Name }
    Enum { enumtypid: Oid, oid: Oid, enumlabel: Name }
    Range { rngtypid: Oid, rngsubtype: Oid, rngmultitypid: Oid }
    Function {
        oid: Oid, proname: Name, pronamespace: Oid, proargtypes: Vec<Oid>, prolang: Oid,
        probin: Name, prosrc: Name,
    }
    Index {
        indrelid: Oid, indexrelid: Oid, indnkeyatts: i16, indisprimary: bool, indimmediate: bool,
        indisvalid: bool, indislive: bool, indisreplident: bool, indkey: Vec<i16>,
    }
    Inherits { inhrelid: Oid, inhseqno: u32, inhparent: Oid, inhdetachpending: bool }
    Publication {
        oid: Oid, pubname: Name, puballtables: bool, pubinsert: bool, pubupdate: bool,
        pubdelete: bool, pubtruncate: bool, pubviaroot: bool, pubgencols: u8,
    }
    PublishedRel { prrelid: Oid, prpubid: Oid, prqual: Option<Name>, prattrs: Option<Vec<i16>> }
    FilterChunk { chunk_id: Oid, chunk_seq: u32, chunk_data: Box<[u8]> }
    PublishedSchema { pnnspid: Oid, pnpubid: Oid }
    Operator { oid: Oid, oprname: Name, oprnamespace: Oid, oprleft: Oid, oprright: Oid }
    Collation { oid: Oid, collname: Name, collnamespace: Oid, collencoding: i32 }
    SearchConfiguration { oid: Oid, cfgname: Name, cfgnamespace: Oid }
    SearchDictionary { oid: Oid, dictname: Name, dictnamespace: Oid }
    Role { oid: Oid, rolname: Name }
    Database { oid: Oid, datname: Name, encoding: i32, dattablespace: Oid }
    Origin { roident: Oid, roname: Option<Name> }
}

frozen_catalogs! {
    Class Attribute Type Namespace Enum Range Function Index Inherits Publication PublishedRel
    FilterChunk PublishedSchema Operator Collation SearchConfiguration SearchDictionary Role
    Database Origin
}

#[derive(Serialize, Deserialize)]
pub enum Missing {
    Null,
    Value(Vec<u8>),
    Unknown,
}

impl From<Missing> for relation::Missing {
    fn from(missing: Missing) -> Self {
        match missing {
            Missing::Null => Self::Null,
            Missing::Value(bytes) => Self::Value(bytes),
            Missing::Unknown => Self::Unknown,
        }
    }
}

impl From<relation::Missing> for Missing {
    fn from(missing: relation::Missing) -> Self {
        match missing {
            relation::Missing::Null => Self::Null,
            relation::Missing::Value(bytes) => Self::Value(bytes),
            relation::Missing::Unknown => Self::Unknown,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Space<T> {
    Rows(T),
    ClassByFile,
    TypeByName,
    RangeByMultirange,
}

#[derive(Serialize, Deserialize)]
pub struct Key<T>(pub Space<T>, pub u32, pub u32);

impl<T: Into<rows::Table>> From<Key<T>> for rows::Key {
    fn from(Key(space, first, second): Key<T>) -> Self {
        let space = match space {
            Space::Rows(table) => rows::Space::Rows(table.into()),
            Space::ClassByFile => rows::Space::ClassByFile,
            Space::TypeByName => rows::Space::TypeByName,
            Space::RangeByMultirange => rows::Space::RangeByMultirange,
        };
        Self(space, first, second)
    }
}

#[derive(Serialize, Deserialize)]
pub struct File {
    pub shared: bool,
    pub number: Oid,
}

impl From<File> for history::CatalogFile {
    fn from(File { shared, number }: File) -> Self {
        Self { shared, number }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Write<T, R> {
    pub lsn: Lsn,
    pub xid: Xid,
    pub key: Key<T>,
    pub row: Option<R>,
}

#[derive(Serialize, Deserialize)]
pub enum Step<T, R> {
    Seed(Key<T>, R),
    Write { top: Xid, write: Write<T, R> },
    Commit(Vec<Xid>),
    Abort(Vec<Xid>),
    Track(File, T),
    Untrack(File),
    Redo(Lsn),
}

impl<T: Into<rows::Table>, R: Into<rows::Row>> From<Step<T, R>> for history::Step {
    fn from(step: Step<T, R>) -> Self {
        match step {
            Step::Seed(key, row) => Self::Seed(key.into(), row.into()),
            Step::Write { top, write } => {
                let write = history::Write {
                    lsn: write.lsn,
                    xid: write.xid,
                    key: write.key.into(),
                    row: write.row.map(R::into),
                };
                Self::Write { top, write }
            }
            Step::Commit(xids) => Self::Commit(xids),
            Step::Abort(xids) => Self::Abort(xids),
            Step::Track(file, table) => Self::Track(file.into(), table.into()),
            Step::Untrack(file) => Self::Untrack(file.into()),
            Step::Redo(redo) => Self::Redo(redo),
        }
    }
}

/// The file also has `layouts` here. They are not read, since the rows of `pg_attribute` give them.
#[derive(Serialize, Deserialize)]
pub struct Facts {
    pub database: Oid,
    pub files_from: Lsn,
    pub exact_from: Lsn,
}

impl From<Facts> for store::Facts {
    fn from(facts: Facts) -> Self {
        Self {
            database: facts.database,
            files_from: facts.files_from,
            exact_from: facts.exact_from,
        }
    }
}

#[derive(Deserialize)]
pub struct Base {
    facts: Facts,
    until: Lsn,
    steps: Vec<Step<Table, Row>>,
}

impl From<Base> for store::Base {
    fn from(base: Base) -> Self {
        let mut state = history::CatalogState::default();
        base.steps
            .into_iter()
            .for_each(|step| state.apply(step.into()));
        store::track_origin_chunks(&mut state);
        Self {
            facts: base.facts.into(),
            until: base.until,
            state,
            has_list: false,
        }
    }
}

#[derive(Deserialize)]
pub struct Journal(Vec<(Lsn, Step<Table, Row>)>);

impl From<Journal> for store::Journal {
    fn from(Journal(steps): Journal) -> Self {
        Self::from_iter(steps.into_iter().map(|(lsn, step)| (lsn, step.into())))
    }
}
