//! The built-in functions that filters may call, by their OIDs, which never change.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::{malformed, unsupported};
use crate::{Base, Encoding, Numeric};
use walrelay_wire::{PgError, PgResult, Reader, SqlState, Truncated};

#[derive(Clone, Debug)]
pub(super) enum Value<'a> {
    Null,
    /// Integers, and also booleans, dates and times.
    Integer(i64),
    Float(f64),
    /// Any other value, as stored.
    Bytes(Cow<'a, [u8]>),
}

impl<'a> Value<'a> {
    #[inline]
    pub fn load(base: Option<Base>, stored: Cow<'a, [u8]>) -> PgResult<Value<'a>> {
        let mut reader = Reader::new(&stored);
        let value = match base {
            Some(Base::Bool) => reader.u8().map(|n| Value::Integer(n.into())),
            Some(Base::Int2) => reader.i16().map(|n| Value::Integer(n.into())),
            Some(Base::Int4 | Base::Date) => reader.i32().map(|n| Value::Integer(n.into())),
            Some(Base::Int8 | Base::Time | Base::Timestamp | Base::TimestampTz) => {
                reader.i64().map(Value::Integer)
            }
            Some(Base::Float4) => reader.u32().map(|n| Value::Float(f32::from_bits(n).into())),
            Some(Base::Float8) => reader.u64().map(|n| Value::Float(f64::from_bits(n))),
            _ => return Ok(Value::Bytes(stored)),
        };
        value.map_err(|Truncated| malformed())
    }

    #[inline]
    pub fn borrowed(&self) -> Value<'_> {
        match self {
            Value::Bytes(bytes) => Value::Bytes(Cow::Borrowed(bytes)),
            other => other.clone(),
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Value::Null)
    }

    pub fn truth(&self) -> Option<bool> {
        match self {
            Value::Integer(n) => Some(*n != 0),
            _ => None,
        }
    }
}

impl From<bool> for Value<'_> {
    fn from(truth: bool) -> Self {
        Value::Integer(truth.into())
    }
}

impl From<Option<bool>> for Value<'_> {
    fn from(truth: Option<bool>) -> Self {
        truth.map_or(Value::Null, Value::from)
    }
}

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
    },
    Length {
        utf8: bool,
    },
    StartsWith,
    Concatenate,
    /// The cast from `character` to `text`.
    TrimPadding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    /// Numbers compare by value, and other values by their bytes.
    Plain,
    Text,
    /// As text without trailing spaces.
    Padded,
    Numeric,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Number {
    Int2,
    Int4,
    Int8,
    Float4,
    Float8,
    Numeric,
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

/// pg_c_utf8, C, POSIX, ucs_basic and pg_unicode_fast. Filters can use only built-in collations,
/// in all of which equal text is equal bytes, but these also sort by bytes.
const BYTE_ORDER_COLLATIONS: [u32; 5] = [811, 950, 951, 962, 6411];

impl Function {
    pub fn find(oid: u32, collation: u32, encoding: Encoding) -> PgResult<Function> {
        for (oids, order) in COMPARISONS {
            if let Some(at) = oids.iter().position(|&known| known == oid) {
                let sorts_text = at >= 2 && matches!(order, Order::Text | Order::Padded);
                if sorts_text && !BYTE_ORDER_COLLATIONS.contains(&collation) {
                    return Err(unsupported("an ordering of text without COLLATE \"C\""));
                }
                return Ok(Function::Compare(*order, TESTS[at]));
            }
        }
        for (oids, number) in ARITHMETIC {
            if let Some(at) = oids.iter().position(|&known| known == oid) {
                return Ok(Function::Arithmetic(OPERATORS[at], *number));
            }
        }
        let utf8 = || match encoding {
            Encoding::UTF8 => Ok(true),
            _ if encoding.is_single_byte() => Ok(false),
            _ => Err(unsupported(format!("a count of characters in {encoding}"))),
        };
        Ok(match oid {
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
            850 | 1631 => Function::Like {
                utf8: utf8()?,
                negated: false,
            },
            851 | 1632 => Function::Like {
                utf8: utf8()?,
                negated: true,
            },
            1257 | 1317 | 1369 | 1381 => Function::Length { utf8: utf8()? },
            3696 => Function::StartsWith,
            1258 => Function::Concatenate,
            401 => Function::TrimPadding,
            870 => return Err(unsupported("the function lower")),
            871 => return Err(unsupported("the function upper")),
            1633 | 1634 | 1660 | 1661 => return Err(unsupported("ILIKE")),
            1238 | 1239 | 1254 | 1256 => return Err(unsupported("a regular expression")),
            1727..=1729 => return Err(unsupported("a division of numeric")),
            _ => {
                let detail = format!("SELECT {oid}::regprocedure shows its name.");
                return Err(unsupported(format!("the function with OID {oid}")).with_detail(detail));
            }
        })
    }

    #[inline]
    pub fn call(self, arguments: &[Value<'_>]) -> PgResult<Value<'static>> {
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
            (Function::Like { utf8, negated }, [Bytes(text), Bytes(pattern)]) => {
                (crate::like(text, pattern, utf8, || Ok(()))? != negated).into()
            }
            (Function::Length { utf8 }, [Bytes(text)]) => Integer(
                text.iter()
                    .filter(|&byte| !utf8 || byte & 0xC0 != 0x80)
                    .count() as i64,
            ),
            (Function::StartsWith, [Bytes(text), Bytes(prefix)]) => text.starts_with(prefix).into(),
            (Function::Concatenate, [Bytes(a), Bytes(b)]) => Bytes([&**a, b].concat().into()),
            (Function::TrimPadding, [Bytes(text)]) => Bytes(unpadded(text).to_vec().into()),
            _ => return Err(malformed()),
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
fn compare(order: Order, a: &Value<'_>, b: &Value<'_>) -> PgResult<Ordering> {
    Ok(match (a, b) {
        (Value::Integer(a), Value::Integer(b)) => a.cmp(b),
        // NaN equals itself and is above all else.
        (Value::Float(a), Value::Float(b)) => {
            a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
        }
        (Value::Bytes(a), Value::Bytes(b)) => match order {
            Order::Plain | Order::Text => a.cmp(b),
            Order::Padded => unpadded(a).cmp(unpadded(b)),
            Order::Numeric => numeric(a)?.compare(&numeric(b)?),
        },
        _ => return Err(malformed()),
    })
}

fn integer_arithmetic(
    operator: Operator,
    number: Number,
    a: i128,
    b: i128,
) -> PgResult<Value<'static>> {
    let result = match operator {
        Operator::Add => Some(a + b),
        Operator::Subtract => Some(a - b),
        Operator::Multiply => Some(a * b),
        Operator::Divide => a.checked_div(b),
        Operator::Remainder => a.checked_rem(b),
    };
    narrow(result.ok_or_else(division_by_zero)?, number)
}

fn narrow(value: i128, number: Number) -> PgResult<Value<'static>> {
    let (fits, message) = match number {
        Number::Int2 => (i16::try_from(value).is_ok(), "smallint out of range"),
        Number::Int4 => (i32::try_from(value).is_ok(), "integer out of range"),
        _ => (i64::try_from(value).is_ok(), "bigint out of range"),
    };
    fits.then_some(Value::Integer(value as i64))
        .ok_or_else(|| out_of_range(message))
}

fn float_arithmetic(
    operator: Operator,
    number: Number,
    a: f64,
    b: f64,
) -> PgResult<Value<'static>> {
    let (wide, zero_is_exact) = match operator {
        Operator::Add => (a + b, true),
        Operator::Subtract => (a - b, true),
        Operator::Multiply => (a * b, a == 0.0 || b == 0.0),
        _ if b == 0.0 && !a.is_nan() => return Err(division_by_zero()),
        _ => (a / b, a == 0.0 || b.is_infinite()),
    };
    // A double has over twice a float's digits, so rounding twice does no harm.
    let result = if number == Number::Float4 {
        (wide as f32).into()
    } else {
        wide
    };
    if result.is_infinite() && a.is_finite() && b.is_finite() {
        return Err(out_of_range("value out of range: overflow"));
    }
    if result == 0.0 && !zero_is_exact {
        return Err(out_of_range("value out of range: underflow"));
    }
    Ok(Value::Float(result))
}

fn division_by_zero() -> PgError {
    PgError::new(SqlState::DIVISION_BY_ZERO, "division by zero")
}

fn out_of_range(message: &str) -> PgError {
    PgError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message)
}
