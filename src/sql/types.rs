//! SQL's types, and the implicit casts between them.

use std::fmt;

use walrelay_wire::Oid;

/// The named fields of a record or the columns of a function's result.
pub type Fields = &'static [(&'static str, Type)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    /// A string constant, NULL or parameter whose context has not yet given it a type.
    Unknown,
    Bool,
    Int2,
    Int4,
    Int8,
    Numeric,
    Float4,
    Float8,
    Text,
    Varchar,
    Name,
    Bytea,
    Oid,
    Xid,
    Xid8,
    Lsn,
    Timestamp,
    Interval,
    Inet,
    Void,
    /// An array of one dimension.
    Array(&'static Type),
    Record(&'static Fields),
}

struct Facts {
    ty: Type,
    /// As the catalog spells it.
    name: &'static str,
    /// As the SQL standard, and so an error message, spells it.
    standard_name: &'static str,
    oid: u32,
    array_oid: u32,
    length: i16,
}

macro_rules! facts {
    ($($ty:ident $name:literal $standard_name:literal $oid:literal $array_oid:literal, $length:literal;)*) => {
        &[$(Facts {
            ty: Type::$ty,
            name: $name,
            standard_name: $standard_name,
            oid: $oid,
            array_oid: $array_oid,
            length: $length,
        }),*]
    };
}

static FACTS: &[Facts] = facts! {
    Unknown "unknown" "unknown" 705 0, -2;
    Bool "bool" "boolean" 16 1000, 1;
    Int2 "int2" "smallint" 21 1005, 2;
    Int4 "int4" "integer" 23 1007, 4;
    Int8 "int8" "bigint" 20 1016, 8;
    Numeric "numeric" "numeric" 1700 1231, -1;
    Float4 "float4" "real" 700 1021, 4;
    Float8 "float8" "double precision" 701 1022, 8;
    Text "text" "text" 25 1009, -1;
    Varchar "varchar" "character varying" 1043 1015, -1;
    Name "name" "name" 19 1003, 64;
    Bytea "bytea" "bytea" 17 1001, -1;
    Oid "oid" "oid" 26 1028, 4;
    Xid "xid" "xid" 28 1011, 4;
    Xid8 "xid8" "xid8" 5069 271, 8;
    Lsn "pg_lsn" "pg_lsn" 3220 3221, 8;
    Timestamp "timestamptz" "timestamp with time zone" 1184 1185, 8;
    Interval "interval" "interval" 1186 1187, 16;
    Inet "inet" "inet" 869 1041, -1;
    Void "void" "void" 2278 0, 4;
};

const RECORD_OID: u32 = 2249;

impl Type {
    pub const TEXTS: Type = Type::Array(&Type::Text);

    fn facts(self) -> Option<&'static Facts> {
        FACTS.iter().find(|facts| facts.ty == self)
    }

    pub fn from_name(name: &str) -> Option<Type> {
        let name = match name {
            "int" => "int4",
            "float" => "float8",
            "decimal" => "numeric",
            other => other,
        };
        let facts = FACTS[1..]
            .iter()
            .find(|f| f.name == name || f.standard_name == name);
        facts.map(|facts| facts.ty)
    }

    /// The type with this OID. Zero, which leaves a parameter's type open, is [`Type::Unknown`].
    pub fn from_oid(Oid(oid): Oid) -> Option<Type> {
        FACTS.iter().find_map(|facts| match oid {
            0 => Some(Type::Unknown),
            _ if oid == facts.oid => Some(facts.ty),
            _ => (oid == facts.array_oid).then_some(Type::Array(&facts.ty)),
        })
    }

    pub fn array(self) -> Option<Type> {
        let facts = self.facts().filter(|facts| facts.array_oid != 0)?;
        Some(Type::Array(&facts.ty))
    }

    pub fn oid(self) -> Oid {
        Oid(match self {
            Type::Array(element) => element.facts().map_or(0, |facts| facts.array_oid),
            _ => self.facts().map_or(RECORD_OID, |facts| facts.oid),
        })
    }

    /// -1 for a type of varying size.
    pub fn length(self) -> i16 {
        self.facts().map_or(-1, |facts| facts.length)
    }

    /// What a column is called that is only a cast to this type.
    pub fn column_name(self) -> &'static str {
        match self {
            Type::Array(element) => element.column_name(),
            _ => self.facts().map_or("record", |facts| facts.name),
        }
    }

    pub fn is_string(self) -> bool {
        matches!(self, Type::Text | Type::Varchar | Type::Name)
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Type::Int2 | Type::Int4 | Type::Int8)
    }

    /// A number type casts implicitly to those of a higher rank.
    pub fn number_rank(self) -> Option<usize> {
        use Type::*;
        [Int2, Int4, Int8, Numeric, Float4, Float8]
            .iter()
            .position(|&ty| ty == self)
    }

    pub fn converts_implicitly(self, to: Type) -> bool {
        match (self, to) {
            _ if self == to || self == Type::Unknown => true,
            (Type::Array(from), Type::Array(to)) => from.converts_implicitly(*to),
            (_, Type::Oid) => self.is_integer(),
            _ if self.is_string() => to.is_string(),
            _ => self
                .number_rank()
                .zip(to.number_rank())
                .is_some_and(|(from, to)| from < to),
        }
    }

    pub fn converts_explicitly(self, to: Type) -> bool {
        match (self, to) {
            _ if self.converts_implicitly(to) || self.is_string() || to.is_string() => true,
            (Type::Array(from), Type::Array(to)) => from.converts_explicitly(*to),
            (Type::Bool, Type::Int4) | (Type::Int4, Type::Bool) | (Type::Xid8, Type::Xid) => true,
            (Type::Oid, Type::Int4 | Type::Int8) => true,
            _ => self.number_rank().is_some() && to.number_rank().is_some(),
        }
    }

    /// The type in which values of both can be compared or combined.
    pub fn common(self, other: Type) -> Option<Type> {
        match (self, other) {
            _ if self == other => Some(self),
            _ if self.is_string() && other.is_string() => Some(Type::Text),
            _ if self.converts_implicitly(other) => Some(other),
            _ => other.converts_implicitly(self).then_some(self),
        }
    }

    /// This type, or text if it is still unknown.
    pub fn or_text(self) -> Type {
        if self == Type::Unknown {
            Type::Text
        } else {
            self
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Type::Array(element) => write!(f, "{element}[]"),
            _ => f.write_str(self.facts().map_or("record", |facts| facts.standard_name)),
        }
    }
}
