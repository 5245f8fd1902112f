//! Values as a client receives them, in text or in binary form.

use std::net::IpAddr;

use bytes::{BufMut, BytesMut};
use walrelay_values::{self as values, Encoding, OutputSettings};
use walrelay_wire::{Format, Lsn, PgError, PgResult, PgVersion, SqlState, reply};

use super::types::Type;
use super::value::Value;
use crate::settings::{SessionSettings, find_zone};

/// The settings on which the text of a value depends.
pub const STYLE_SETTINGS: [&str; 5] = [
    "TimeZone",
    "DateStyle",
    "IntervalStyle",
    "extra_float_digits",
    "bytea_output",
];

/// PostgreSQL's limit, which keeps a row's length within its field.
pub const MAX_ROW_BYTES: usize = 1 << 30;

pub fn row_too_long() -> PgError {
    PgError::new(
        SqlState::PROGRAM_LIMIT_EXCEEDED,
        "row needs more than 1 GB of memory",
    )
}

/// Writes values as a connection's settings ask. It parses the settings only when a type needs
/// them.
pub struct Printer<'a> {
    pub settings: &'a SessionSettings,
    /// A cache of the parsed `settings`. Code that changes a setting must clear it.
    pub style: &'a mut Option<Box<OutputSettings>>,
}

impl Printer<'_> {
    pub fn style(&mut self) -> PgResult<&OutputSettings> {
        let style = match self.style.take() {
            Some(style) => style,
            None => {
                let mut style = OutputSettings::new(PgVersion::V18, Encoding::from_name("UTF8")?);
                for name in STYLE_SETTINGS {
                    style.set(name, &self.settings.show(name)?.1, "", find_zone)?;
                }
                Box::new(style)
            }
        };
        Ok(self.style.insert(style))
    }

    /// Appends a DataRow, or nothing if it fails.
    #[inline]
    pub fn data_row<'v>(
        &mut self,
        fields: impl ExactSizeIterator<Item = (&'v Value, Type, Format)>,
        out: &mut BytesMut,
    ) -> PgResult<()> {
        let start = out.len();
        reply::message(out, b'D', |out| {
            out.put_u16(fields.len() as u16);
            fields
                .into_iter()
                .try_for_each(|(value, ty, format)| self.field(value, ty, format, out))
        })
        .inspect_err(|_| out.truncate(start))
    }

    #[inline]
    fn field(
        &mut self,
        value: &Value,
        ty: Type,
        format: Format,
        out: &mut BytesMut,
    ) -> PgResult<()> {
        out.put_i32(-1);
        if value.is_null() {
            return Ok(());
        }
        let start = out.len();
        match format {
            Format::Text => self.text(value, ty, out)?,
            Format::Binary => self.binary(value, ty, out)?,
        }
        if out.len() > MAX_ROW_BYTES {
            return Err(row_too_long());
        }
        let length = (out.len() - start) as u32;
        out[start - 4..start].copy_from_slice(&length.to_be_bytes());
        Ok(())
    }

    pub fn text(&mut self, value: &Value, ty: Type, out: &mut BytesMut) -> PgResult<()> {
        match value {
            Value::Null => {}
            Value::Bool(value) => out.put_u8(if *value { b't' } else { b'f' }),
            Value::Int(value) => out.put_slice(itoa::Buffer::new().format(*value).as_bytes()),
            Value::Lsn(lsn) => {
                let mut text = [0; LSN_BYTES];
                let length = write_lsn(*lsn, &mut text);
                out.put_slice(&text[..length]);
            }
            Value::Numeric(value) => out.put_slice(&value.text()),
            Value::Bytes(text) if ty != Type::Bytea => out.put_slice(text),
            Value::List(values) => self.list(values, ty, out)?,
            _ => out.put_slice(&styled(value, ty, self.style()?)),
        }
        Ok(())
    }

    fn list(&mut self, values: &[Value], ty: Type, out: &mut BytesMut) -> PgResult<()> {
        let array = matches!(ty, Type::Array(_));
        let brackets = if array { b"{}" } else { b"()" };
        out.put_u8(brackets[0]);
        for (index, value) in values.iter().enumerate() {
            if index > 0 {
                out.put_u8(b',');
            }
            if value.is_null() {
                out.put_slice(if array { b"NULL" } else { b"" });
                continue;
            }
            let mut text = BytesMut::new();
            self.text(value, member_type(ty, index), &mut text)?;
            let special =
                |b: &u8| b.is_ascii_whitespace() || b"\"\\,".contains(b) || brackets.contains(b);
            let looks_null = text.is_empty() || (array && text.eq_ignore_ascii_case(b"null"));
            let (needs_quotes, mut text) =
                (looks_null || text.iter().any(special), Vec::from(text));
            if needs_quotes {
                let escape = |b| matches!(b, b'"' | b'\\').then_some(if array { b'\\' } else { b });
                values::quote_tail(&mut text, 0, b'"', escape);
            }
            out.put_slice(&text);
        }
        out.put_u8(brackets[1]);
        Ok(())
    }

    fn binary(&mut self, value: &Value, ty: Type, out: &mut BytesMut) -> PgResult<()> {
        match value {
            Value::Null => {}
            Value::Bool(value) => out.put_u8((*value).into()),
            Value::Int(value) => out.put_int(*value, ty.length() as usize),
            Value::Float(value) if ty == Type::Float4 => out.put_f32(*value as f32),
            Value::Float(value) => out.put_f64(*value),
            Value::Numeric(value) => out.put_slice(&value.binary()),
            Value::Bytes(_) if ty == Type::Inet => match value.text()?.parse() {
                Ok(IpAddr::V4(address)) => {
                    out.put_slice(&[&[2, 32, 0, 4], &address.octets()[..]].concat())
                }
                Ok(IpAddr::V6(address)) => {
                    out.put_slice(&[&[3, 128, 0, 16], &address.octets()[..]].concat())
                }
                Err(_) => unreachable!("an inet is made from an address"),
            },
            Value::Bytes(bytes) => out.put_slice(bytes),
            Value::Lsn(lsn) => out.put_u64(lsn.0),
            Value::Timestamp(time) => out.put_i64(time.0),
            Value::Interval(interval) => {
                out.put_i64(interval.micros);
                out.put_i32(interval.days);
                out.put_i32(interval.months);
            }
            Value::List(values) => self.binary_list(values, ty, out)?,
        }
        Ok(())
    }

    fn binary_list(&mut self, values: &[Value], ty: Type, out: &mut BytesMut) -> PgResult<()> {
        let count = values.len() as u32;
        if let Type::Array(element) = ty {
            let has_nulls = values.iter().any(Value::is_null).into();
            let header = [count.min(1), has_nulls, element.oid().0, count, 1];
            header[..if count == 0 { 3 } else { 5 }]
                .iter()
                .for_each(|&word| out.put_u32(word));
        } else {
            out.put_u32(count);
        }
        for (index, value) in values.iter().enumerate() {
            let member = member_type(ty, index);
            if matches!(ty, Type::Record(_)) {
                out.put_u32(member.oid().0);
            }
            self.field(value, member, Format::Binary, out)?;
        }
        Ok(())
    }
}

fn member_type(list: Type, index: usize) -> Type {
    match list {
        Type::Array(element) => *element,
        Type::Record(fields) => fields[index].1,
        other => unreachable!("a list was bound as {other}"),
    }
}

fn styled(value: &Value, ty: Type, style: &OutputSettings) -> Vec<u8> {
    let mut text = Vec::new();
    match value {
        Value::Float(value) if ty == Type::Float4 => {
            values::float4(*value as f32, style, &mut text)
        }
        Value::Float(value) => values::float8(*value, style, &mut text),
        Value::Timestamp(time) => values::timestamptz(time.0, style, &mut text),
        Value::Interval(span) => values::interval(*span, style, &mut text),
        _ => values::bytea(value.bytes(), style, &mut text),
    }
    text
}

/// The longest text of a position.
const LSN_BYTES: usize = 17;

/// Writes `lsn` as `Display` does, but several times faster: every message answers with one.
/// Returns its length.
#[inline]
fn write_lsn(lsn: Lsn, text: &mut [u8]) -> usize {
    let mut length = 0;
    for half in [(lsn.0 >> 32) as u32, lsn.0 as u32] {
        if length > 0 {
            text[length] = b'/';
            length += 1;
        }
        for digit in (0..=(half | 1).ilog2() / 4).rev() {
            text[length] = b"0123456789ABCDEF"[(half >> (4 * digit)) as usize % 16];
            length += 1;
        }
    }
    length
}

/// Appends a DataRow of one position, in one copy.
#[inline]
pub fn position_row(lsn: Option<Lsn>, format: Format, out: &mut BytesMut) {
    let Some(lsn) = lsn else {
        return reply::data_row(out, &[None::<&[u8]>]);
    };
    let mut row = [0; 11 + LSN_BYTES];
    let (header, value) = row.split_at_mut(11);
    value[..8].copy_from_slice(&lsn.0.to_be_bytes());
    let length = if format == Format::Text {
        write_lsn(lsn, value)
    } else {
        8
    };
    header.copy_from_slice(&[
        b'D',
        0,
        0,
        0,
        10 + length as u8,
        0,
        1,
        0,
        0,
        0,
        length as u8,
    ]);
    out.extend_from_slice(&row[..11 + length]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_print_as_elsewhere() {
        for lsn in [0, 0xF, 0x10, 0x1_0000_0000, 0x16_B374_D848, u64::MAX].map(Lsn) {
            let (mut fast, mut plain) = (BytesMut::new(), BytesMut::new());
            position_row(Some(lsn), Format::Text, &mut fast);
            reply::data_row(&mut plain, &[Some(lsn.to_string())]);
            assert_eq!(fast, plain);
        }
    }
}
