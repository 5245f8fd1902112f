//! The catalogs that are tracked, the columns kept of each, and the keys their rows lie under.

use std::borrow::Cow;

use walrelay_values::Name;
use walrelay_values::relation::Missing;
use walrelay_wal::heap::{Align, Datum, ToastPointer, Tuple};
use walrelay_wire::{Oid, PgError, PgResult, SqlState};

use super::field::Field;

/// Declares each catalog once: `RowType "name" OID { column: Type, .. }`. A field with another
/// name than its column is `field as "column": Type`.
macro_rules! catalogs {
    ($($(#[$doc:meta])* $row:ident $name:literal $oid:literal { $($column:ident $(as $sql:literal)?: $ty:ty),* $(,)? })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Debug, Default, PartialEq)]
            pub struct $row {
                $(pub $column: $ty,)*
            }

            impl Stored for $row {
                const TABLE: Table = Table::$row;

                fn of(row: &Row) -> Option<&Self> {
                    match row {
                        Row::$row(row) => Some(row),
                        _ => None,
                    }
                }
            }
        )*

        #[derive(Clone, Debug, PartialEq)]
        pub enum Row {
            $($row($row),)*
            /// An entry of a secondary index. Its key holds the indexed value and the row's OID.
            Link,
        }

        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Table {
            $($row,)*
        }

        impl Table {
            pub const ALL: &[Table] = &[$(Table::$row,)*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Table::$row => $name,)*
                }
            }

            pub fn oid(self) -> Oid {
                match self {
                    $(Table::$row => Oid($oid),)*
                }
            }

            pub fn columns(self) -> &'static [&'static str] {
                match self {
                    $(Table::$row => const { &[$([$($sql,)? stringify!($column)][0],)*] },)*
                }
            }

            fn read(self, source: &mut ColumnValues<'_>) -> Option<Row> {
                Some(match self {
                    $(Table::$row => Row::$row($row { $($column: source.field()?,)* }),)*
                })
            }
        }
    };
}

catalogs! {
    /// `access_method` is `None` in a row that format version 1 stored.
    Class "pg_class" 1259 {
        oid: Oid, relname: Name, relnamespace: Oid, relfilenode: Oid, reltablespace: Oid,
        relpersistence: u8, relkind: u8, relreplident: u8, relispartition: bool, relrewrite: Oid,
        access_method as "relam": Option<Oid>,
    }
    /// So is `has_default`.
    Attribute "pg_attribute" 1249 {
        attrelid: Oid, attnum: i16, attname: Name, atttypid: Oid, atttypmod: i32, attlen: i16,
        attalign: u8, attnotnull: bool, attgenerated: u8, attisdropped: bool,
        has_default as "atthasdef": Option<bool>, attmissingval: Missing,
    }
    /// A history that began with format version 1 has none of these.
    AttributeDefault "pg_attrdef" 2604 { adrelid: Oid, adnum: i16, adbin: Option<Name> }
    /// Part of a long default, kept like a [`FilterChunk`].
    DefaultChunk "pg_toast_2604" 2830 { chunk_id: Oid, chunk_seq: u32, chunk_data: Box<[u8]> }
    /// `send` and `modifier_output` are `None` in a row that format version 1 stored.
    Type "pg_type" 1247 {
        oid: Oid, typname: Name, typnamespace: Oid, typlen: i16, typtype: u8,
        typdelim: u8, typrelid: Oid, typelem: Oid, typarray: Oid, typoutput: Oid, typalign: u8,
        typbasetype: Oid, typtypmod: i32, send as "typsend": Option<Oid>,
        modifier_output as "typmodout": Option<Oid>,
    }
    Namespace "pg_namespace" 2615 { oid: Oid, nspname: Name }
    Enum "pg_enum" 3501 { enumtypid: Oid, oid: Oid, enumlabel: Name }
    Range "pg_range" 3541 { rngtypid: Oid, rngsubtype: Oid, rngmultitypid: Oid }
    Function "pg_proc" 1255 {
        oid: Oid, proname: Name, pronamespace: Oid, proargtypes: Vec<Oid>, prolang: Oid,
        probin: Name, prosrc: Name,
    }
    Index "pg_index" 2610 {
        indrelid: Oid, indexrelid: Oid, indnkeyatts: i16, indisprimary: bool, indimmediate: bool,
        indisvalid: bool, indislive: bool, indisreplident: bool, indkey: Vec<i16>,
    }
    Inherits "pg_inherits" 2611 {
        inhrelid: Oid, inhseqno: u32, inhparent: Oid, inhdetachpending: bool,
    }
    Publication "pg_publication" 6104 {
        oid: Oid, pubname: Name, puballtables: bool, pubinsert: bool, pubupdate: bool,
        pubdelete: bool, pubtruncate: bool, pubviaroot: bool, pubgencols: u8,
    }
    PublishedRel "pg_publication_rel" 6106 {
        prrelid: Oid, prpubid: Oid, prqual: Option<Name>, prattrs: Option<Vec<i16>>,
    }
    /// Part of a long row filter. It is kept only until its transaction ends.
    FilterChunk "pg_toast_6106" 6228 { chunk_id: Oid, chunk_seq: u32, chunk_data: Box<[u8]> }
    PublishedSchema "pg_publication_namespace" 6237 { pnnspid: Oid, pnpubid: Oid }
    Operator "pg_operator" 2617 {
        oid: Oid, oprname: Name, oprnamespace: Oid, oprleft: Oid, oprright: Oid,
    }
    Collation "pg_collation" 3456 { oid: Oid, collname: Name, collnamespace: Oid, collencoding: i32 }
    SearchConfiguration "pg_ts_config" 3602 { oid: Oid, cfgname: Name, cfgnamespace: Oid }
    SearchDictionary "pg_ts_dict" 3600 { oid: Oid, dictname: Name, dictnamespace: Oid }
    Role "pg_authid" 1260 { oid: Oid, rolname: Name }
    Database "pg_database" 1262 { oid: Oid, datname: Name, encoding: i32, dattablespace: Oid }
    Origin "pg_replication_origin" 6000 { roident: Oid, roname: Option<Name> }
    /// Part of an origin's long name, kept like a [`FilterChunk`]. PostgreSQL 18 has no such table.
    OriginChunk "pg_toast_6000" 4181 { chunk_id: Oid, chunk_seq: u32, chunk_data: Box<[u8]> }
}

/// A row of one catalog.
pub trait Stored: 'static {
    const TABLE: Table;
    fn of(row: &Row) -> Option<&Self>;
}

impl Table {
    pub fn from_oid(oid: Oid) -> Option<Table> {
        Table::ALL.iter().copied().find(|table| table.oid() == oid)
    }

    /// Whether all databases have it in common.
    pub fn is_shared(self) -> bool {
        matches!(
            self,
            Table::Role | Table::Database | Table::Origin | Table::OriginChunk
        )
    }

    /// Whether it is the TOAST table of a catalog.
    pub fn is_toast(self) -> bool {
        matches!(
            self,
            Table::FilterChunk | Table::OriginChunk | Table::DefaultChunk
        )
    }

    /// Reads a row from SQL's texts for [`Table::columns`].
    pub fn row_from_text(self, texts: Vec<Option<Cow<'_, [u8]>>>) -> PgResult<Row> {
        self.row(texts, false)
    }

    fn row(self, values: Vec<Option<Cow<'_, [u8]>>>, stored: bool) -> PgResult<Row> {
        let values = values.into_iter();
        let mut row = self
            .read(&mut ColumnValues { values, stored })
            .ok_or_else(|| {
                let message = format!("a row of catalog \"{}\" is malformed", self.name());
                PgError::new(SqlState::DATA_CORRUPTED, message)
            })?;
        const INTERNAL_OR_C: [Oid; 2] = [Oid(12), Oid(13)];
        if let Row::Function(function) = &mut row
            && !INTERNAL_OR_C.contains(&function.prolang)
        {
            function.prosrc = Name::default();
        }
        Ok(row)
    }
}

/// One row's values, as stored bytes or as SQL's texts.
struct ColumnValues<'a> {
    values: std::vec::IntoIter<Option<Cow<'a, [u8]>>>,
    stored: bool,
}

impl ColumnValues<'_> {
    fn field<T: Field>(&mut self) -> Option<T> {
        match self.values.next()? {
            None => Some(T::default()),
            Some(bytes) if self.stored => T::from_stored(&bytes),
            Some(text) => T::from_text(&text),
        }
    }
}

/// How one catalog's tuples are laid out in the upstream's version.
#[derive(Clone, Debug, PartialEq)]
pub struct TupleLayout {
    pub table: Table,
    /// Each attribute's length and alignment, and its place in [`Table::columns`] if it is kept.
    attributes: Vec<(i16, Align, Option<usize>)>,
}

impl TupleLayout {
    /// `attributes` are the catalog's own rows of `pg_attribute`, in order.
    pub fn new<'a>(table: Table, attributes: impl Iterator<Item = &'a Attribute>) -> TupleLayout {
        let describe = |attribute: &Attribute| {
            let mut names = table.columns().iter();
            let place = names.position(|name| name.as_bytes() == &*attribute.attname);
            (attribute.attlen, align(attribute.attalign), place)
        };
        let attributes = attributes.map(describe).collect();
        TupleLayout { table, attributes }
    }

    /// Reads a stored tuple. `fetch` gives the payload of a value in a TOAST table, or `None`
    /// to take it as null.
    pub fn read(
        &self,
        tuple: Tuple<'_>,
        mut fetch: impl FnMut(ToastPointer) -> PgResult<Option<Vec<u8>>>,
    ) -> PgResult<Row> {
        let mut values = vec![None; self.table.columns().len()];
        let mut fields = tuple.fields();
        for &(len, align, place) in &self.attributes {
            let datum = fields.read(len, align)?;
            let Some(value) = place.and_then(|place| values.get_mut(place)) else {
                continue;
            };
            *value = match datum {
                None | Some(Datum::Null) => None,
                Some(Datum::Inline(bytes)) => Some(Cow::Borrowed(bytes)),
                Some(Datum::External(pointer)) => fetch(pointer)?.map(Cow::Owned),
                Some(Datum::Compressed(compressed)) => {
                    let mut bytes = Vec::new();
                    compressed.decompress(&mut bytes)?;
                    Some(Cow::Owned(bytes))
                }
            };
        }
        self.table.row(values, true)
    }
}

pub fn align(code: u8) -> Align {
    Align::from_code(code).unwrap_or(Align::Char)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Space {
    Rows(Table),
    /// File number, then the relation.
    ClassByFile,
    /// [`name_hash`], then the type or the sequence.
    TypeByName,
    /// The multirange type, then its range type.
    RangeByMultirange,
}

/// What identifies a row across its versions. Rows that are looked up together share the first
/// number, such as the columns of one table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(pub Space, pub u32, pub u32);

pub fn name_hash(name: &Name) -> u32 {
    crc32c::crc32c(name)
}

impl Row {
    /// This row under its key, and its entries in secondary indexes.
    pub fn entries(self) -> Vec<(Key, Row)> {
        fn key<T: Stored>(_: &T, first: Oid, second: u32) -> Key {
            Key(Space::Rows(T::TABLE), first.0, second)
        }
        let own = match &self {
            Row::Class(row) => key(row, row.oid, 0),
            Row::Attribute(row) if row.attnum > 0 => key(row, row.attrelid, row.attnum as u32),
            Row::AttributeDefault(row) => key(row, row.adrelid, row.adnum as u32),
            Row::DefaultChunk(row) => key(row, row.chunk_id, row.chunk_seq),
            Row::Type(row) => key(row, row.oid, 0),
            Row::Namespace(row) => key(row, row.oid, 0),
            Row::Enum(row) => key(row, row.enumtypid, row.oid.0),
            Row::Range(row) => key(row, row.rngtypid, 0),
            Row::Function(row) => key(row, row.oid, 0),
            Row::Index(row) => key(row, row.indrelid, row.indexrelid.0),
            Row::Inherits(row) => key(row, row.inhrelid, row.inhseqno),
            Row::Publication(row) => key(row, row.oid, 0),
            Row::PublishedRel(row) => key(row, row.prrelid, row.prpubid.0),
            Row::FilterChunk(row) => key(row, row.chunk_id, row.chunk_seq),
            Row::PublishedSchema(row) => key(row, row.pnnspid, row.pnpubid.0),
            Row::Operator(row) => key(row, row.oid, 0),
            Row::Collation(row) => key(row, row.oid, 0),
            Row::SearchConfiguration(row) => key(row, row.oid, 0),
            Row::SearchDictionary(row) => key(row, row.oid, 0),
            Row::Role(row) => key(row, row.oid, 0),
            Row::Database(row) => key(row, row.oid, 0),
            Row::Origin(row) => key(row, row.roident, 0),
            Row::OriginChunk(row) => key(row, row.chunk_id, row.chunk_seq),
            Row::Attribute(_) | Row::Link => return Vec::new(),
        };
        let link = match &self {
            Row::Class(row) if row.relpersistence == b'p' && row.relfilenode.0 != 0 => {
                Some((Space::ClassByFile, row.relfilenode.0))
            }
            Row::Type(row) => Some((Space::TypeByName, name_hash(&row.typname))),
            Row::Range(row) => Some((Space::RangeByMultirange, row.rngmultitypid.0)),
            _ => None,
        };
        let by_name = match &self {
            Row::Class(row) if row.relkind == b'S' => {
                Some((Space::TypeByName, name_hash(&row.relname)))
            }
            _ => None,
        };
        let links = link.into_iter().chain(by_name);
        let links = links.map(|(space, first)| (Key(space, first, own.1), Row::Link));
        std::iter::once((own, self)).chain(links).collect()
    }
}
