//! Version 2 of the files `catalog` and `catalog-journal`, and the list of journal files that
//! came with it. Nothing here may change once it is released.

use std::error::Error;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::{Deserialize, Serialize};
use walrelay_values::Name;
use walrelay_wal::heap::Packed;
use walrelay_wire::{Lsn, Oid};

use super::v1::{
    self, Collation, Database, Enum, Facts, File, FilterChunk, Function, Index, Inherits, Key,
    Missing, Namespace, Operator, Origin, Publication, PublishedRel, PublishedSchema, Range, Role,
    SearchConfiguration, SearchDictionary, Space, Write, frozen_catalogs, frozen_rows,
};
use crate::capture::catalog::shelf::PageId;
use crate::capture::catalog::{history, rows, store};

frozen_rows! {
    Class {
        oid: Oid, relname: Name, relnamespace: Oid, relfilenode: Oid, reltablespace: Oid,
        relpersistence: u8, relkind: u8, relreplident: u8, relispartition: bool, relrewrite: Oid,
        access_method: Option<Oid>,
    }
    Type {
        oid: Oid, typname: Name, typnamespace: Oid, typlen: i16, typtype: u8,
        typdelim: u8, typrelid: Oid, typelem: Oid, typarray: Oid, typoutput: Oid, typalign: u8,
        typbasetype: Oid, typtypmod: i32, send: Option<Oid>, modifier_output: Option<Oid>,
    }
    Attribute {
        attrelid: Oid, attnum: i16, attname: Name, atttypid: Oid, atttypmod: i32, attlen: i16,
        attalign: u8, attnotnull: bool, attgenerated: u8, attisdropped: bool,
        attmissingval: Missing, has_default: Option<bool>,
    }
    AttributeDefault { adrelid: Oid, adnum: i16, adbin: Option<Name> }
    DefaultChunk { chunk_id: Oid, chunk_seq: u32, chunk_data: Box<[u8]> }
    OriginChunk { chunk_id: Oid, chunk_seq: u32, chunk_data: Box<[u8]> }
}

/// [`frozen_catalogs`], with the conversions from the live types that writing needs.
macro_rules! written_catalogs {
    ($($row:ident)*) => {
        frozen_catalogs!($($row)*);

        impl From<rows::Table> for Table {
            fn from(table: rows::Table) -> Self {
                match table {
                    $(rows::Table::$row => Self::$row,)*
                }
            }
        }

        impl From<rows::Row> for Row {
            fn from(row: rows::Row) -> Self {
                match row {
                    $(rows::Row::$row(row) => Self::$row(row.into()),)*
                    rows::Row::Link => Self::Link,
                }
            }
        }
    };
}

written_catalogs! {
    Class Attribute Type Namespace Enum Range Function Index Inherits Publication PublishedRel
    FilterChunk PublishedSchema Operator Collation SearchConfiguration SearchDictionary Role
    Database Origin OriginChunk AttributeDefault DefaultChunk
}

impl From<rows::Key> for Key<Table> {
    fn from(rows::Key(space, first, second): rows::Key) -> Self {
        let space = match space {
            rows::Space::Rows(table) => Space::Rows(table.into()),
            rows::Space::ClassByFile => Space::ClassByFile,
            rows::Space::TypeByName => Space::TypeByName,
            rows::Space::RangeByMultirange => Space::RangeByMultirange,
        };
        Self(space, first, second)
    }
}

impl From<history::CatalogFile> for File {
    fn from(history::CatalogFile { shared, number }: history::CatalogFile) -> Self {
        Self { shared, number }
    }
}

#[derive(Serialize, Deserialize)]
enum Step {
    Catalog(v1::Step<Table, Row>),
    /// A file, a block, its last change, and its packed tuples in Base64.
    Shelve(File, u32, Lsn, String),
    ShelvedFrom(Lsn),
    ImagesOff(Option<Lsn>),
    Unfollowed(File),
}

impl TryFrom<Step> for history::Step {
    type Error = base64::DecodeError;

    fn try_from(step: Step) -> Result<Self, Self::Error> {
        Ok(match step {
            Step::Catalog(step) => step.into(),
            Step::Shelve(file, block, changed, tuples) => {
                let (file, tuples) = (file.into(), BASE64_STANDARD.decode(tuples)?);
                Self::Shelve(PageId { file, block }, changed, Packed(tuples.into()))
            }
            Step::ShelvedFrom(lsn) => Self::ShelvedFrom(lsn),
            Step::ImagesOff(at) => Self::ImagesOff(at),
            Step::Unfollowed(file) => Self::Unfollowed(file.into()),
        })
    }
}

impl From<history::Step> for Step {
    fn from(step: history::Step) -> Self {
        use history::Step as Live;
        Self::Catalog(match step {
            Live::Seed(key, row) => v1::Step::Seed(key.into(), row.into()),
            Live::Write { top, write } => {
                let write = Write {
                    lsn: write.lsn,
                    xid: write.xid,
                    key: write.key.into(),
                    row: write.row.map(Row::from),
                };
                v1::Step::Write { top, write }
            }
            Live::Commit(xids) => v1::Step::Commit(xids),
            Live::Abort(xids) => v1::Step::Abort(xids),
            Live::Track(file, table) => v1::Step::Track(file.into(), table.into()),
            Live::Untrack(file) => v1::Step::Untrack(file.into()),
            Live::Redo(redo) => v1::Step::Redo(redo),
            Live::Shelve(PageId { file, block }, changed, Packed(tuples)) => {
                return Self::Shelve(file.into(), block, changed, BASE64_STANDARD.encode(tuples));
            }
            Live::ShelvedFrom(lsn) => return Self::ShelvedFrom(lsn),
            Live::ImagesOff(at) => return Self::ImagesOff(at),
            Live::Unfollowed(file) => return Self::Unfollowed(file.into()),
        })
    }
}

/// How many steps of a base are converted and compressed together.
const BLOCK_STEPS: usize = 2000;

/// Steps as the Base64 of their compressed JSON. The JSON of a whole base would take more memory
/// than its rows do.
#[derive(Serialize, Deserialize)]
struct Block(String);

impl Block {
    fn new(steps: &[Step]) -> Block {
        let json = serde_json::to_vec(steps).expect("steps have no maps, so they always print");
        let packed = zstd::bulk::compress(&json, 1).expect("memory for compression");
        Block(BASE64_STANDARD.encode(packed))
    }

    fn steps(self) -> Result<Vec<Step>, Box<dyn Error>> {
        let json = zstd::decode_all(&BASE64_STANDARD.decode(self.0)?[..])?;
        Ok(serde_json::from_slice(&json)?)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Base {
    facts: Facts,
    until: Lsn,
    blocks: Vec<Block>,
}

impl TryFrom<Base> for store::Base {
    type Error = Box<dyn Error>;

    fn try_from(base: Base) -> Result<Self, Self::Error> {
        let mut state = history::CatalogState::default();
        for block in base.blocks {
            for step in block.steps()? {
                state.apply(step.try_into()?);
            }
        }
        Ok(Self::new(base.facts.into(), base.until, state))
    }
}

impl From<&store::Base> for Base {
    fn from(base: &store::Base) -> Self {
        let facts = Facts {
            database: base.facts.database,
            files_from: base.facts.files_from,
            exact_from: base.facts.exact_from,
        };
        let mut steps = base.state.steps().map(Step::from);
        let blocks = std::iter::repeat_with(|| Vec::from_iter(steps.by_ref().take(BLOCK_STEPS)));
        let blocks = blocks.take_while(|steps| !steps.is_empty());
        Self {
            facts,
            until: base.until,
            blocks: blocks.map(|steps| Block::new(&steps)).collect(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Journal(Vec<(Lsn, Step)>);

impl TryFrom<Journal> for store::Journal {
    type Error = base64::DecodeError;

    fn try_from(Journal(steps): Journal) -> Result<Self, Self::Error> {
        let steps = steps.into_iter();
        steps
            .map(|(lsn, step)| Ok((lsn, step.try_into()?)))
            .collect()
    }
}

impl From<&store::Journal> for Journal {
    fn from(steps: &store::Journal) -> Self {
        Self(Vec::from_iter(
            steps.iter().map(|(lsn, step)| (*lsn, step.clone().into())),
        ))
    }
}

/// Where each journal file starts.
#[derive(Serialize, Deserialize)]
pub struct List(Vec<Lsn>);

impl From<List> for Vec<Lsn> {
    fn from(List(starts): List) -> Self {
        starts
    }
}

impl From<&Vec<Lsn>> for List {
    fn from(starts: &Vec<Lsn>) -> Self {
        Self(starts.clone())
    }
}
