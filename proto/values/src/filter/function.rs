//! The built-in functions that are computed here, by their OIDs, which never change.

use std::cmp::Ordering;

use super::eval::Halt;
use super::number::{Number, Operator, float_arithmetic, integer_arithmetic, narrow, out_of_range};
use super::value::Value;
use super::{array, bits, json, malformed, time};
use crate::{Encoding, Numeric};
use walrelay_wire::{Oid, PgResult, Truncated};

/// All of these return null for a null argument.
#[derive(Clone, Copy, Debug)]
pub(super) enum Function {
    Compare(Order, fn(Ordering) -> bool),
    /// An operator and the type of its result.
    Arithmetic(Operator, Number),
    Negate(Number),
    Abs(Number),
    Cast(Number),
    Like {
        utf8: bool,
        negated: bool,
        ignores_case: bool,
    },
    Length {
        utf8: bool,
    },
    StartsWith,
    Concatenate,
    /// The cast from `character` to `text`.
    TrimPadding,
    Partial(Partial),
}

/// A function that computes the ordinary cases. For the others, errors among them, it returns `None`,
/// and the upstream decides the row.
#[derive(Clone, Copy, Debug)]
pub(super) enum Partial {
    One(fn(&Value<'_>) -> Option<Value<'static>>),
    Two(fn(&Value<'_>, &Value<'_>) -> Option<Value<'static>>),
}

/// What is known of a collation. Filters can use only built-in ones, in all of which equal text is
/// equal bytes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
pub(super) enum Collation {
    /// The arguments are not text, or their collations conflict.
    None,
    Other,
    SortsByBytes,
    /// It also maps the case of ASCII letters only.
    C,
}

impl Collation {
    pub fn of(oid: Oid) -> Collation {
        match oid.0 {
            0 => Collation::None,
            // C, POSIX and ucs_basic
            950 | 951 | 962 => Collation::C,
            // pg_c_utf8 and pg_unicode_fast
            811 | 6411 => Collation::SortsByBytes,
            _ => Collation::Other,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    /// Numbers compare by value, and other values by their bytes.
    Plain,
    Text,
    /// As text without trailing spaces.
    Padded,
    Numeric,
    Interval,
    DateWithTimestamp,
    TimestampWithDate,
}

const TESTS: [fn(Ordering) -> bool; 6] = [
    Ordering::is_eq,
    Ordering::is_ne,
    Ordering::is_lt,
    Ordering::is_le,
    Ordering::is_gt,
    Ordering::is_ge,
];

/// The functions behind `=`, `<>`, `<`, `<=`, `>` and `>=`.
const COMPARISONS: &[([u32; 6], Order)] = &[
    ([60, 84, 56, 1691, 57, 1692], Order::Plain),   // bool
    ([63, 145, 64, 148, 146, 151], Order::Plain),   // int2
    ([158, 164, 160, 166, 162, 168], Order::Plain), // int2, int4
    ([1850, 1851, 1852, 1854, 1853, 1855], Order::Plain), // int2, int8
    ([159, 165, 161, 167, 163, 169], Order::Plain), // int4, int2
    ([65, 144, 66, 149, 147, 150], Order::Plain),   // int4
    ([852, 853, 854, 856, 855, 857], Order::Plain), // int4, int8
    ([1856, 1857, 1858, 1860, 1859, 1861], Order::Plain), // int8, int2
    ([474, 475, 476, 478, 477, 479], Order::Plain), // int8, int4
    ([467, 468, 469, 471, 470, 472], Order::Plain), // int8
    ([287, 288, 289, 290, 291, 292], Order::Plain), // float4
    ([299, 300, 301, 302, 303, 304], Order::Plain), // float4, float8
    ([305, 306, 307, 308, 309, 310], Order::Plain), // float8, float4
    ([293, 294, 295, 296, 297, 298], Order::Plain), // float8
    ([1086, 1091, 1087, 1088, 1089, 1090], Order::Plain), // date
    ([1145, 1106, 1102, 1103, 1104, 1105], Order::Plain), // time
    ([2052, 2053, 2054, 2055, 2057, 2056], Order::Plain), // timestamp
    ([1152, 1153, 1154, 1155, 1157, 1156], Order::Plain), // timestamptz
    ([2956, 2959, 2954, 2955, 2958, 2957], Order::Plain), // uuid
    ([1948, 1953, 1949, 1950, 1951, 1952], Order::Plain), // bytea
    ([61, 70, 1246, 72, 73, 74], Order::Plain),     // "char"
    ([67, 157, 740, 741, 742, 743], Order::Text),
    ([1048, 1053, 1049, 1050, 1051, 1052], Order::Padded),
    ([1718, 1719, 1722, 1723, 1720, 1721], Order::Numeric),
    ([1162, 1163, 1164, 1165, 1167, 1166], Order::Interval),
    (
        [2340, 2343, 2338, 2339, 2341, 2342],
        Order::DateWithTimestamp,
    ),
    (
        [2366, 2369, 2364, 2365, 2367, 2368],
        Order::TimestampWithDate,
    ),
];

const OPERATORS: [Operator; 4] = [
    Operator::Add,
    Operator::Subtract,
    Operator::Multiply,
    Operator::Divide,
];

/// The functions behind [`OPERATORS`], for each pair of argument types.
const ARITHMETIC: &[(&[u32], Number)] = &[
    (&[176, 180, 152, 153], Number::Int2),
    (&[177, 181, 141, 154], Number::Int4),
    (&[178, 182, 170, 172], Number::Int4),
    (&[179, 183, 171, 173], Number::Int4),
    (&[463, 464, 465, 466], Number::Int8),
    (&[837, 838, 839, 840], Number::Int8),
    (&[841, 942, 943, 948], Number::Int8),
    (&[1274, 1275, 1276, 1277], Number::Int8),
    (&[1278, 1279, 1280, 1281], Number::Int8),
    (&[204, 205, 202, 203], Number::Float4),
    (&[218, 219, 216, 217], Number::Float8),
    (&[281, 282, 279, 280], Number::Float8),
    (&[285, 286, 283, 284], Number::Float8),
    (&[1724, 1725, 1726], Number::Numeric),
];

impl Function {
    pub fn find(oid: u32, collation: Collation, encoding: Encoding) -> Option<Function> {
        for (oids, order) in COMPARISONS {
            if let Some(at) = oids.iter().position(|&known| known == oid) {
                let needed = match order {
                    Order::Text | Order::Padded if at >= 2 => Collation::SortsByBytes,
                    Order::Text | Order::Padded => Collation::Other,
                    _ => Collation::None,
                };
                return (collation >= needed).then_some(Function::Compare(*order, TESTS[at]));
            }
        }
        for (oids, number) in ARITHMETIC {
            if let Some(at) = oids.iter().position(|&known| known == oid) {
                return Some(Function::Arithmetic(OPERATORS[at], *number));
            }
        }
        // Whether characters are counted as in UTF-8 or by bytes.
        let is_utf8 = encoding == Encoding::UTF8;
        let utf8 = (is_utf8 || encoding.is_single_byte()).then_some(is_utf8);
        let is_c = collation == Collation::C;
        Some(match oid {
            155 | 156 | 945 | 940 | 941 | 947 => {
                Function::Arithmetic(Operator::Remainder, Number::Int8)
            }
            213 => Function::Negate(Number::Int2),
            212 => Function::Negate(Number::Int4),
            462 => Function::Negate(Number::Int8),
            206 | 220 => Function::Negate(Number::Float8),
            1771 => Function::Negate(Number::Numeric),
            1253 | 1398 => Function::Abs(Number::Int2),
            1251 | 1397 => Function::Abs(Number::Int4),
            1230 | 1396 => Function::Abs(Number::Int8),
            207 | 221 | 1394 | 1395 => Function::Abs(Number::Float8),
            1704 | 1705 => Function::Abs(Number::Numeric),
            314 | 714 => Function::Cast(Number::Int2),
            313 | 480 | 2558 => Function::Cast(Number::Int4),
            481 | 754 => Function::Cast(Number::Int8),
            236 | 318 | 652 => Function::Cast(Number::Float4),
            235 | 311 | 316 | 482 | 1746 => Function::Cast(Number::Float8),
            1740 | 1781 | 1782 => Function::Cast(Number::Numeric),
            850 | 851 | 1631 | 1632 if collation != Collation::None => Function::Like {
                utf8: utf8?,
                negated: matches!(oid, 851 | 1632),
                ignores_case: false,
            },
            1633 | 1634 | 1660 | 1661 if is_c => Function::Like {
                utf8: utf8?,
                negated: matches!(oid, 1634 | 1661),
                ignores_case: true,
            },
            1257 | 1317 | 1369 | 1381 => Function::Length { utf8: utf8? },
            3696 if collation != Collation::None => Function::StartsWith,
            1258 => Function::Concatenate,
            401 => Function::TrimPadding,
            870 if is_c => Function::Partial(Partial::One(|text| {
                Some(Value::Bytes(text.bytes()?.to_ascii_lowercase().into()))
            })),
            871 if is_c => Function::Partial(Partial::One(|text| {
                Some(Value::Bytes(text.bytes()?.to_ascii_uppercase().into()))
            })),
            _ => {
                let families = [array::find, bits::find, json::find, time::find];
                Function::Partial(families.iter().find_map(|find| find(oid))?)
            }
        })
    }

    #[inline]
    pub fn call(self, arguments: &[Value<'_>]) -> Result<Value<'static>, Halt> {
        use Value::{Bytes, Float, Integer};
        if arguments.iter().any(Value::is_null) {
            return Ok(Value::Null);
        }
        Ok(match (self, arguments) {
            (Function::Compare(order, test), [a, b]) => test(compare(order, a, b)?).into(),
            (Function::Arithmetic(operator, number), [Integer(a), Integer(b)]) => {
                integer_arithmetic(operator, number, (*a).into(), (*b).into())?
            }
            (Function::Arithmetic(operator, number), [Float(a), Float(b)]) => {
                float_arithmetic(operator, number, *a, *b)?
            }
            (Function::Arithmetic(operator, _), [Bytes(a), Bytes(b)]) => {
                let (a, b) = (numeric(a)?, numeric(b)?);
                let result = match operator {
                    Operator::Add => a.sum(&b),
                    Operator::Subtract => a.sum(&b.negated()),
                    _ => a.product(&b),
                };
                Bytes(
                    result
                        .ok_or_else(|| out_of_range("value overflows numeric format"))?
                        .into(),
                )
            }
            (Function::Negate(number), [Integer(n)]) => narrow(-i128::from(*n), number)?,
            (Function::Negate(_), [Float(n)]) => Float(-n),
            (Function::Negate(_), [Bytes(n)]) => Bytes(numeric(n)?.negated().stored().into()),
            (Function::Abs(number), [Integer(n)]) => narrow(i128::from(*n).abs(), number)?,
            (Function::Abs(_), [Float(n)]) => Float(n.abs()),
            (Function::Abs(_), [Bytes(n)]) => Bytes(numeric(n)?.abs().stored().into()),
            (Function::Cast(Number::Float4), [Integer(n)]) => Float((*n as f32).into()),
            (Function::Cast(Number::Float8), [Integer(n)]) => Float(*n as f64),
            (Function::Cast(Number::Float8), [Float(n)]) => Float(*n),
            (Function::Cast(Number::Float8), [Bytes(n)]) => {
                Float(numeric(n)?.to_float().ok_or_else(|| {
                    out_of_range("value is out of range for type double precision")
                })?)
            }
            (Function::Cast(Number::Numeric), [Integer(n)]) => {
                Bytes(Numeric::store((*n).into(), 0).into())
            }
            (Function::Cast(number), [Integer(n)]) => narrow((*n).into(), number)?,
            (
                Function::Like {
                    utf8,
                    negated,
                    ignores_case,
                },
                [Bytes(text), Bytes(pattern)],
            ) => {
                let like =
                    |text: &[u8], pattern: &[u8]| crate::like(text, pattern, utf8, || Ok(()));
                let matches = match ignores_case {
                    true => like(&text.to_ascii_lowercase(), &pattern.to_ascii_lowercase())?,
                    false => like(text, pattern)?,
                };
                (matches != negated).into()
            }
            (Function::Partial(Partial::One(call)), [only]) => call(only).ok_or(Halt::Declined)?,
            (Function::Partial(Partial::Two(call)), [a, b]) => call(a, b).ok_or(Halt::Declined)?,
            (Function::Length { utf8 }, [Bytes(text)]) => Integer(
                text.iter()
                    .filter(|&byte| !utf8 || byte & 0xC0 != 0x80)
                    .count() as i64,
            ),
            (Function::StartsWith, [Bytes(text), Bytes(prefix)]) => text.starts_with(prefix).into(),
            (Function::Concatenate, [Bytes(a), Bytes(b)]) => Bytes([&**a, b].concat().into()),
            (Function::TrimPadding, [Bytes(text)]) => Bytes(unpadded(text).to_vec().into()),
            _ => return Err(malformed().into()),
        })
    }
}

fn numeric(stored: &[u8]) -> PgResult<Numeric<'_>> {
    Numeric::parse(stored).map_err(|Truncated| malformed())
}

fn unpadded(text: &[u8]) -> &[u8] {
    &text[..text
        .iter()
        .rposition(|&byte| byte != b' ')
        .map_or(0, |last| last + 1)]
}

#[inline]
pub(super) fn compare(order: Order, a: &Value<'_>, b: &Value<'_>) -> PgResult<Ordering> {
    Ok(match (a, b) {
        (Value::Integer(a), Value::Integer(b)) => match order {
            Order::DateWithTimestamp => time::date_rank(*a).cmp(b),
            Order::TimestampWithDate => a.cmp(&time::date_rank(*b)),
            _ => a.cmp(b),
        },
        // NaN equals itself and is above all else.
        (Value::Float(a), Value::Float(b)) => {
            a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
        }
        (Value::Bytes(a), Value::Bytes(b)) => match order {
            Order::Padded => unpadded(a).cmp(unpadded(b)),
            Order::Numeric => numeric(a)?.compare(&numeric(b)?),
            Order::Interval => time::interval_rank(a).cmp(&time::interval_rank(b)),
            _ => a.cmp(b),
        },
        _ => return Err(malformed()),
    })
}
