//! The words under which stored definitions hold the variants of enums.
//!
//! They are part of every version of the format, so a word never changes, whatever its variant is
//! called. A new variant gets a new word. An extension's type has its word in its own file.

use walrelay_values::relation::{Generated, RelationKind, ReplicaIdentity};
use walrelay_values::{Base, Extension, Modifier, Naming, SendFunction};
use walrelay_wal::heap::Align;

pub trait Named: Sized {
    fn word(self) -> &'static str;
    fn from_word(word: &[u8]) -> Option<Self>;
}

/// A last `..Variant` holds a value whose own word stands for it.
macro_rules! words {
    ($ty:ident: $($variant:ident $word:literal,)* $(..$holder:ident)?) => {
        impl Named for $ty {
            fn word(self) -> &'static str {
                match self {
                    $($ty::$variant => $word,)*
                    $($ty::$holder(held) => held.word(),)?
                }
            }

            fn from_word(word: &[u8]) -> Option<$ty> {
                match str::from_utf8(word).ok()? {
                    $($word => Some($ty::$variant),)*
                    _ => None$(.or(Named::from_word(word).map($ty::$holder)))?,
                }
            }
        }
    };
}

impl Named for &'static Extension {
    fn word(self) -> &'static str {
        Extension::word(self)
    }

    fn from_word(word: &[u8]) -> Option<Self> {
        Extension::all().find(|known| known.word().as_bytes() == word)
    }
}

words! { Align:
    Char "Char", Short "Short", Int "Int", Double "Double",
}
words! { Generated:
    No "No", Stored "Stored", Virtual "Virtual",
}
words! { RelationKind:
    Table "Table", Partitioned "Partitioned", MaterializedView "MaterializedView",
}
words! { ReplicaIdentity:
    Default "Default", Nothing "Nothing", Full "Full", Index "Index",
}
words! { SendFunction:
    Usual "Usual", Absent "Absent", Unknown "Unknown", ..Of
}
words! { Modifier:
    Usual "Usual", Number "Number", Length "Length", Numeric "Numeric", Interval "Interval",
    WithoutZone "WithoutZone", WithZone "WithZone", Unknown "Unknown",
}
words! { Naming:
    Relation "Relation", Type "Type", Function "Function",
    FunctionWithArguments "FunctionWithArguments", Operator "Operator",
    OperatorWithArguments "OperatorWithArguments", SearchConfiguration "SearchConfiguration",
    SearchDictionary "SearchDictionary", Collation "Collation", Schema "Schema", Role "Role",
    Grant "Grant",
}
words! { Base:
    Bool "Bool", Bytea "Bytea", Char "Char", Name "Name", Int2 "Int2", Int4 "Int4", Int8 "Int8",
    Uint4 "Uint4", Uint8 "Uint8", Int2Vector "Int2Vector", OidVector "OidVector", Text "Text",
    Tid "Tid", Xml "Xml", Point "Point", Lseg "Lseg", Path "Path", Box "Box", Polygon "Polygon",
    Line "Line", Circle "Circle", Float4 "Float4", Float8 "Float8", Money "Money",
    Macaddr "Macaddr", Macaddr8 "Macaddr8", Inet "Inet", Cidr "Cidr", Date "Date", Time "Time",
    TimeTz "TimeTz", Timestamp "Timestamp", TimestampTz "TimestampTz", Interval "Interval",
    Bit "Bit", Numeric "Numeric", Uuid "Uuid", Snapshot "Snapshot", Lsn "Lsn", TsVector "TsVector",
    TsQuery "TsQuery", Jsonb "Jsonb", JsonPath "JsonPath", ..Extension
}
