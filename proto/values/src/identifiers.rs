//! Identifiers as SQL quotes them, and types' names as `format_type` prints them.

use crate::{Base, Kind, Modifier, OutputSettings, Put, Type, quote_tail};
use walrelay_wire::PgVersion;

/// The keywords that an identifier cannot be without quotes, sorted.
#[rustfmt::skip]
const KEYWORDS: &[&str] = &[
    "all", "analyse", "analyze", "and", "any", "array", "as", "asc", "asymmetric", "authorization",
    "between", "bigint", "binary", "bit", "boolean", "both", "case", "cast", "char", "character",
    "check", "coalesce", "collate", "collation", "column", "concurrently", "constraint", "create",
    "cross", "current_catalog", "current_date", "current_role", "current_schema", "current_time",
    "current_timestamp", "current_user", "dec", "decimal", "default", "deferrable", "desc",
    "distinct", "do", "else", "end", "except", "exists", "extract", "false", "fetch", "float",
    "for", "foreign", "freeze", "from", "full", "grant", "greatest", "group", "grouping", "having",
    "ilike", "in", "initially", "inner", "inout", "int", "integer", "intersect", "interval",
    "into", "is", "isnull", "join", "lateral", "leading", "least", "left", "like", "limit",
    "localtime", "localtimestamp", "national", "natural", "nchar", "none", "normalize", "not",
    "notnull", "null", "nullif", "numeric", "offset", "on", "only", "or", "order", "out", "outer",
    "overlaps", "overlay", "placing", "position", "precision", "primary", "real", "references",
    "returning", "right", "row", "select", "session_user", "setof", "similar", "smallint", "some",
    "substring", "symmetric", "table", "tablesample", "then", "time", "timestamp", "to",
    "trailing", "treat", "trim", "true", "union", "unique", "user", "using", "values", "varchar",
    "variadic", "verbose", "when", "where", "window", "with", "xmlattributes", "xmlconcat",
    "xmlelement", "xmlexists", "xmlforest", "xmlnamespaces", "xmlparse", "xmlpi", "xmlroot",
    "xmlserialize", "xmltable",
];

fn is_keyword(word: &[u8], version: PgVersion) -> bool {
    match word {
        b"json_array" | b"json_arrayagg" | b"json_object" | b"json_objectagg" | b"system_user" => {
            version >= PgVersion::V16
        }
        b"json" | b"json_exists" | b"json_query" | b"json_scalar" | b"json_serialize"
        | b"json_table" | b"json_value" | b"merge_action" => version >= PgVersion::V17,
        _ => KEYWORDS
            .binary_search_by(|k| k.as_bytes().cmp(word))
            .is_ok(),
    }
}

/// Appends an identifier, in double quotes if SQL would need them.
pub fn quote_identifier(name: &[u8], version: PgVersion, out: &mut Vec<u8>) {
    let start = out.len();
    out.put(name);
    let plain = matches!(name.first(), Some(b'a'..=b'z' | b'_'))
        && name
            .iter()
            .all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if !plain || is_keyword(name, version) {
        quote_tail(out, start, b'"', |b| (b == b'"').then_some(b));
    }
}

/// Appends a type's name as `format_type(oid, typmod)` prints it. No modifier is not the same as
/// -1: `character` would mean `character(1)`, so a column without a length is `bpchar`.
pub fn type_name(ty: &Type, typmod: Option<i32>, settings: &OutputSettings, out: &mut Vec<u8>) {
    if let Kind::Array(element) = &ty.kind {
        type_name(element, typmod, settings, out);
        return out.put("[]");
    }
    let modifier = typmod.filter(|&typmod| typmod >= 0);
    let unlimited = typmod.is_some() && modifier.is_none();
    let (name, suffix) = match ty.oid.0 {
        16 => ("boolean", ""),
        20 => ("bigint", ""),
        21 => ("smallint", ""),
        23 => ("integer", ""),
        114 => ("json", ""),
        700 => ("real", ""),
        701 => ("double precision", ""),
        1042 if !unlimited => ("character", ""),
        1043 => ("character varying", ""),
        1083 => ("time", " without time zone"),
        1114 => ("timestamp", " without time zone"),
        1184 => ("timestamp", " with time zone"),
        1186 => ("interval", ""),
        1266 => ("time", " with time zone"),
        1560 if !unlimited => ("bit", ""),
        1562 => ("bit varying", ""),
        1700 => ("numeric", ""),
        _ => {
            if !settings.is_visible(ty) {
                quote_identifier(&ty.namespace, settings.version, out);
                out.push(b'.');
            }
            quote_identifier(&ty.name, settings.version, out);
            ("", "")
        }
    };
    out.put(name);
    if let Some(typmod) = modifier {
        put_modifier(ty, typmod, out);
    }
    out.put(suffix);
}

fn put_modifier(ty: &Type, typmod: i32, out: &mut Vec<u8>) {
    /// Lengths are stored with that of a varlena header added.
    const HEADER: i32 = 4;
    const ANY_PRECISION: i32 = 0xFFFF;
    let modifier = match (ty.modifier, ty.oid.0, &ty.kind) {
        (Modifier::Usual, 1042 | 1043, _) => Modifier::Length,
        (Modifier::Usual, 1700, _) => Modifier::Numeric,
        (Modifier::Usual, 1186, _) => Modifier::Interval,
        (Modifier::Usual, _, Kind::Base(Base::Extension(known)))
            if let Some((_, put)) = known.modifier =>
        {
            return put(typmod, out);
        }
        (modifier, ..) => modifier,
    };
    let (first, second) = match modifier {
        Modifier::Length if typmod <= HEADER => return,
        Modifier::Length => (typmod - HEADER, None),
        Modifier::Numeric if typmod < HEADER => return,
        // The scale is an 11-bit signed number.
        Modifier::Numeric => ((typmod - HEADER) >> 16, Some((typmod - HEADER) << 21 >> 21)),
        Modifier::Interval => {
            out.put(interval_fields(typmod >> 16));
            match typmod & 0xFFFF {
                ANY_PRECISION => return,
                precision => (precision, None),
            }
        }
        _ => (typmod, None),
    };
    out.push(b'(');
    out.put_decimal(first);
    if let Some(second) = second {
        out.push(b',');
        out.put_decimal(second);
    }
    out.put(match modifier {
        Modifier::WithoutZone => ") without time zone",
        Modifier::WithZone => ") with time zone",
        _ => ")",
    });
}

fn interval_fields(mask: i32) -> &'static str {
    match mask {
        0x0004 => " year",
        0x0002 => " month",
        0x0008 => " day",
        0x0400 => " hour",
        0x0800 => " minute",
        0x1000 => " second",
        0x0006 => " year to month",
        0x0408 => " day to hour",
        0x0C08 => " day to minute",
        0x1C08 => " day to second",
        0x0C00 => " hour to minute",
        0x1C00 => " hour to second",
        0x1800 => " minute to second",
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keywords_depend_on_the_version() {
        assert!(KEYWORDS.is_sorted());
        let quoted = |name: &str, version| {
            let mut out = Vec::new();
            quote_identifier(name.as_bytes(), version, &mut out);
            String::from_utf8(out).unwrap()
        };
        assert_eq!(quoted("json", PgVersion::V16), "json");
        assert_eq!(quoted("json", PgVersion::V17), "\"json\"");
        assert_eq!(quoted("a\"B", PgVersion::V15), "\"a\"\"B\"");
    }
}
