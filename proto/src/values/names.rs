//! Names of catalog objects, and types' names as `format_type` prints them.

use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Kind, OutputSettings, Put, Type, quote_tail};
use crate::PgVersion;

/// An identifier or label in its database's encoding, which need not be UTF-8.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Box<[u8]>);

impl Name {
    /// PostgreSQL cuts longer identifiers to this many bytes.
    pub const MAX_LEN: usize = 63;

    /// Splits a setting or option such as `a, "B c"`, folding unquoted names to lower case.
    /// `None` if the syntax is wrong.
    pub fn parse_list(text: &str) -> Option<Vec<Name>> {
        let mut names = Vec::new();
        let mut rest = text.trim_ascii_start();
        while !rest.is_empty() || !names.is_empty() {
            let mut name = String::new();
            if rest.starts_with('"') {
                loop {
                    let (part, after) = rest[1..].split_once('"')?;
                    name.push_str(part);
                    rest = after;
                    if !rest.starts_with('"') {
                        break;
                    }
                    name.push('"');
                }
            } else {
                let end = rest.find(|c: char| c == ',' || c.is_ascii_whitespace());
                let (word, after) = rest.split_at(end.unwrap_or(rest.len()));
                if word.is_empty() {
                    return None;
                }
                (name, rest) = (word.to_ascii_lowercase(), after);
            }
            names.push(name[..name.floor_char_boundary(Name::MAX_LEN)].into());
            rest = rest.trim_ascii_start();
            if rest.is_empty() {
                break;
            }
            rest = rest.strip_prefix(',')?.trim_ascii_start();
        }
        Some(names)
    }
}

/// Stored as a string with one character for each byte, which is short and mostly readable.
impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match str::from_utf8(self) {
            Ok(text) if text.is_ascii() => serializer.serialize_str(text),
            _ => String::from_iter(self.iter().copied().map(char::from)).serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Name, D::Error> {
        let text = String::deserialize(deserializer)?;
        if text.is_ascii() {
            return Ok(Name(text.into_bytes().into()));
        }
        let bytes: Result<_, _> = text.chars().map(u8::try_from).collect();
        bytes.map(Name).map_err(de::Error::custom)
    }
}

impl Deref for Name {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Name {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl From<&[u8]> for Name {
    fn from(bytes: &[u8]) -> Name {
        Name(bytes.into())
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Name {
        text.as_bytes().into()
    }
}

impl PartialEq<&str> for Name {
    fn eq(&self, other: &&str) -> bool {
        *self.0 == *other.as_bytes()
    }
}

/// For messages: bytes that are not UTF-8 are replaced.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(self).fmt(f)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.escape_ascii())
    }
}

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
    let (first, second) = match ty.oid.0 {
        1042 | 1043 => (typmod - HEADER, None),
        // The scale is an 11-bit signed number.
        1700 => ((typmod - HEADER) >> 16, Some((typmod - HEADER) << 21 >> 21)),
        1186 => {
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
    out.push(b')');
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

    #[test]
    fn lists_fold_unquoted_names() {
        let names = Name::parse_list(r#" Pub , "A ""b"",c","" "#).unwrap();
        assert_eq!(names, ["pub", "A \"b\",c", ""]);
        assert_eq!(Name::parse_list(" "), Some(Vec::new()));
        for bad in ["a,", ",a", "a b", "\"a", "\"a\"b"] {
            assert_eq!(Name::parse_list(bad), None, "{bad}");
        }
    }
}
