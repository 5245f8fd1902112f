//! Values as a client gives them: constants, and parameters in text or in binary form.

use std::net::IpAddr;
use std::num::IntErrorKind;

use bytes::Bytes;
use walrelay_wire::{Lsn, PgError, PgResult, Reader, SqlState};

use super::decimal::Decimal;
use super::time;
use super::types::Type;
use super::value::{Row, Value};
use crate::lexer::{clip_name, utf8};
use crate::settings::{SessionSettings, parse_bool};

/// The most elements that an input array may have. An element takes many times more memory than its
/// text.
const MAX_ELEMENTS: usize = 1_000_000;

/// Whether the meaning of a text depends on the connection's settings.
pub fn depends_on_settings(ty: Type) -> bool {
    matches!(ty, Type::Timestamp | Type::Array(Type::Timestamp))
}

/// Whether `value` is within the range of the integer type `ty`.
pub fn fits(value: i64, ty: Type) -> bool {
    match ty {
        Type::Int2 => i16::try_from(value).is_ok(),
        Type::Int4 => i32::try_from(value).is_ok(),
        Type::Oid | Type::Xid => u32::try_from(value).is_ok(),
        Type::Xid8 => value >= 0,
        _ => true,
    }
}

/// Reads a value from its text. A string keeps `bytes` without a copy.
pub fn from_text(bytes: Bytes, ty: Type, settings: &SessionSettings) -> PgResult<Value> {
    let text = utf8(&bytes)?;
    let trimmed = text.trim_ascii();
    let invalid = || {
        let message = format!("invalid input syntax for type {ty}: \"{text}\"");
        PgError::new(SqlState::INVALID_TEXT_REPRESENTATION, message)
    };
    let out_of_range = |noun| {
        let message = format!("{noun}\"{text}\" is out of range for type {ty}");
        PgError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message)
    };
    Ok(match ty {
        Type::Unknown | Type::Text | Type::Varchar => Value::Bytes(bytes),
        // A copy, or a short name would keep a long text in memory.
        Type::Name => clip_name(text).into(),
        Type::Bool => parse_bool(trimmed).ok_or_else(invalid)?.into(),
        Type::Int2 | Type::Int4 | Type::Int8 | Type::Oid | Type::Xid | Type::Xid8 => {
            match trimmed.parse::<i64>().map_err(|error| *error.kind()) {
                Ok(value) if fits(value, ty) => value.into(),
                Err(IntErrorKind::Empty | IntErrorKind::InvalidDigit) => return Err(invalid()),
                _ => return Err(out_of_range("value ")),
            }
        }
        Type::Numeric => Decimal::parse(trimmed).ok_or_else(invalid)??.into(),
        Type::Float4 | Type::Float8 => {
            let value = match ty {
                Type::Float4 => trimmed.parse::<f32>().map(f64::from),
                _ => trimmed.parse(),
            };
            match value.map_err(|_| invalid())? {
                value if value.is_infinite() && !text.contains(['i', 'I']) => {
                    return Err(out_of_range(""));
                }
                value => value.into(),
            }
        }
        Type::Bytea => match bytes.strip_prefix(b"\\x") {
            Some(digits) => unhex(digits)?.into(),
            None => unescape_bytea(&bytes)?.into(),
        },
        Type::Lsn => text.parse::<Lsn>()?.into(),
        Type::Timestamp => time::parse_timestamp(text, &settings.show("TimeZone")?.1)?.into(),
        Type::Interval => time::parse_interval(text)?.into(),
        Type::Inet => text
            .parse::<IpAddr>()
            .map_err(|_| invalid())?
            .to_string()
            .into(),
        Type::Void => Value::VOID,
        Type::Array(element) => array_from_text(text, *element, settings)?,
        Type::Record(_) => return Err(super::unsupported("input of a record")),
    })
}

fn array_from_text(text: &str, element: Type, settings: &SessionSettings) -> PgResult<Value> {
    let elements = array_elements(text.trim_ascii()).ok_or_else(|| {
        let message = format!("malformed array literal: \"{text}\"");
        PgError::new(SqlState::INVALID_TEXT_REPRESENTATION, message)
    })?;
    read_elements(elements, |text| {
        from_text(text.into(), element, settings).map(Some)
    })
    .map(Value::from)
}

/// An array of `elements`, or `None` if `read` gives that for one of them.
fn read_elements<T>(
    elements: Vec<Option<T>>,
    read: impl Fn(T) -> PgResult<Option<Value>>,
) -> PgResult<Option<Value>> {
    if elements.len() > MAX_ELEMENTS {
        let message = format!("array size exceeds the maximum allowed ({MAX_ELEMENTS})");
        return Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
    }
    let values = elements
        .into_iter()
        .map(|element| element.map_or(Ok(Some(Value::Null)), &read));
    Ok(values.collect::<PgResult<Option<Row>>>()?.map(Value::from))
}

pub fn unhex(text: &[u8]) -> PgResult<Vec<u8>> {
    let invalid = |message: String| PgError::new(SqlState::INVALID_PARAMETER_VALUE, message);
    let digit = |&byte: &u8| {
        let symbol = char::from(byte);
        symbol
            .to_digit(16)
            .ok_or_else(|| invalid(format!("invalid hexadecimal digit: \"{symbol}\"")))
    };
    let (mut bytes, mut rest) = (Vec::with_capacity(text.len() / 2), text.iter());
    while let Some(high) = rest.find(|byte| !byte.is_ascii_whitespace()) {
        let high = digit(high)?;
        let odd = || invalid("invalid hexadecimal data: odd number of digits".into());
        bytes.push((high << 4 | digit(rest.next().ok_or_else(odd)?)?) as u8);
    }
    Ok(bytes)
}

pub fn unescape_bytea(mut rest: &[u8]) -> PgResult<Vec<u8>> {
    let mut bytes = Vec::with_capacity(rest.len());
    loop {
        let (byte, length) = match *rest {
            [] => return Ok(bytes),
            [b'\\', b'\\', ..] => (b'\\', 2),
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => {
                ((a & 7) << 6 | (b & 7) << 3 | c & 7, 4)
            }
            [b'\\', ..] => {
                let message = "invalid input syntax for type bytea";
                return Err(PgError::new(SqlState::INVALID_TEXT_REPRESENTATION, message));
            }
            [byte, ..] => (byte, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
}

/// Stops at the first element that is one too many.
fn array_elements(text: &str) -> Option<Vec<Option<String>>> {
    let mut rest = text.strip_prefix('{')?.strip_suffix('}')?.trim_ascii();
    let mut elements = Vec::new();
    while !rest.is_empty() && elements.len() <= MAX_ELEMENTS {
        let quoted = rest.starts_with('"');
        let (mut element, mut chars) = (String::new(), rest[usize::from(quoted)..].chars());
        while quoted || !(chars.as_str().is_empty() || chars.as_str().starts_with(',')) {
            match chars.next()? {
                '\\' => element.push(chars.next()?),
                '"' if quoted => break,
                '"' | '{' | '}' if !quoted => return None,
                other => element.push(other),
            }
        }
        elements.push(match element.trim_ascii() {
            _ if quoted => Some(element),
            "" => return None,
            bare => (!bare.eq_ignore_ascii_case("null")).then(|| bare.to_owned()),
        });
        rest = chars.as_str().trim_ascii();
        if !rest.is_empty() {
            rest = Some(rest.strip_prefix(',')?.trim_ascii()).filter(|rest| !rest.is_empty())?;
        }
    }
    Some(elements)
}

/// Reads a value from its binary form. `None` if the bytes do not have the type's layout.
pub fn from_binary(bytes: Bytes, ty: Type, settings: &SessionSettings) -> PgResult<Option<Value>> {
    let mut fields = Reader::new(&bytes);
    let value: Option<Value> = match ty {
        Type::Bytea => return Ok(Some(Value::Bytes(bytes))),
        Type::Unknown | Type::Text | Type::Varchar | Type::Name => {
            return from_text(bytes, ty, settings).map(Some);
        }
        Type::Bool => fields.u8().ok().map(|byte| (byte != 0).into()),
        Type::Int2 => fields.be_i16().ok().map(|value| Value::Int(value.into())),
        Type::Int4 => fields.be_i32().ok().map(|value| Value::Int(value.into())),
        Type::Oid | Type::Xid => fields.be_u32().ok().map(|value| Value::Int(value.into())),
        Type::Int8 | Type::Xid8 => fields.be_i64().ok().map(Value::Int),
        Type::Float4 => fields
            .be_u32()
            .ok()
            .map(|bits| Value::Float(f32::from_bits(bits).into())),
        Type::Float8 => fields
            .be_u64()
            .ok()
            .map(|bits| Value::Float(f64::from_bits(bits))),
        Type::Numeric => Decimal::read_binary(&mut fields).map(Value::Numeric),
        Type::Lsn => fields.be_u64().ok().map(|lsn| Lsn(lsn).into()),
        Type::Timestamp => fields
            .be_i64()
            .ok()
            .map(time::checked_timestamp)
            .transpose()?
            .map(Value::Timestamp),
        Type::Interval => match (fields.be_i64(), fields.be_i32(), fields.be_i32()) {
            (Ok(micros), Ok(days), Ok(0)) => Some(time::span(days, micros).into()),
            (_, _, Ok(_)) => return Err(time::no_months()),
            _ => None,
        },
        Type::Inet => match fields.array() {
            Ok([2, 32, _, 4]) => fields.array::<4>().map(IpAddr::from).ok(),
            Ok([3, 128, _, 16]) => fields.array::<16>().map(IpAddr::from).ok(),
            _ => None,
        }
        .map(|address| address.to_string().into()),
        Type::Array(element) => match binary_elements(&mut fields, *element) {
            Some(elements) => read_elements(elements, |field| {
                from_binary(bytes.slice_ref(field), *element, settings)
            })?,
            None => None,
        },
        Type::Void | Type::Record(_) => None,
    };
    Ok(value.filter(|_| fields.is_empty()))
}

/// Stops at the first element that is one too many.
fn binary_elements<'a>(fields: &mut Reader<'a>, element: Type) -> Option<Vec<Option<&'a [u8]>>> {
    let mut word = || fields.be_u32().ok();
    let (dimensions, _has_nulls, oid) = (word()?, word()?, word()?);
    if dimensions > 1 || oid != element.oid().0 {
        return None;
    }
    let (count, _lower_bound) = if dimensions == 0 {
        (0, 1)
    } else {
        (word()?, word()?)
    };
    let read = |_| match fields.be_i32().ok()? {
        -1 => Some(None),
        length => fields.take(length.try_into().ok()?).ok().map(Some),
    };
    (0..count).take(MAX_ELEMENTS + 1).map(read).collect()
}
