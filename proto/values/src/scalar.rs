//! Dispatches on a value's base type, and prints the types that are too simple for a module.

use std::io::Write;

use crate::datetime::{date, put_clock};
use crate::put::swap;
use crate::zone::put_offset;
use crate::{
    Base, Format, Interval, Numeric, OutputSettings, Put, UNKNOWN_SEND, Written, array, float4,
    float8, geometry, interval, jsonb, jsonpath, network, search, timestamp, timestamptz, xml,
};
use walrelay_wire::Reader;

pub(crate) fn supported(base: Base, format: Format, settings: &OutputSettings) -> Written {
    if base == Base::Money && format == Format::Text {
        settings.money()?;
    }
    Ok(())
}

/// An output function returns a C string, which ends at its first zero byte. No input function
/// lets one into a value, but a cast from `bytea` without a function does.
#[inline]
fn before_zero(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(0, text).unwrap_or(text.len())]
}

/// Appends the text of a value that has strings inside it. See [`before_zero`].
pub(crate) fn with_strings(
    out: &mut Vec<u8>,
    write: impl FnOnce(&mut Vec<u8>) -> Written,
) -> Written {
    let start = out.len();
    write(out)?;
    out.truncate(start + before_zero(&out[start..]).len());
    Ok(())
}

pub(crate) fn text(
    base: Base,
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    let mut reader = Reader::new(stored);
    match base {
        Base::Text => out.put(before_zero(stored)),
        Base::Name => out.put(reader.cstr()?),
        Base::Bool => out.push(if reader.u8()? == 0 { b'f' } else { b't' }),
        Base::Int2 => out.put_decimal(reader.i16()?),
        Base::Int4 => out.put_decimal(reader.i32()?),
        Base::Int8 => out.put_decimal(reader.i64()?),
        Base::Uint4 => out.put_decimal(reader.u32()?),
        Base::Uint8 => out.put_decimal(reader.u64()?),
        Base::Float4 => float4(f32::from_bits(reader.u32()?), settings, out),
        Base::Float8 => float8(f64::from_bits(reader.u64()?), settings, out),
        Base::Numeric => Numeric::parse(stored)?.text(out),
        Base::Bytea => bytea(stored, settings, out),
        Base::Date => date(reader.i32()?, settings, out),
        Base::Time => put_clock(reader.u64()?, 2, out),
        Base::TimeTz => {
            put_clock(reader.u64()?, 2, out);
            put_offset(reader.i32()?.saturating_neg(), out);
        }
        Base::Timestamp => timestamp(reader.i64()?, settings, out),
        Base::TimestampTz => timestamptz(reader.i64()?, settings, out),
        Base::Interval => interval(Interval::read(reader)?, settings, out),
        Base::Uuid => hex_groups(reader, &[4, 2, 2, 2, 6], b'-', out)?,
        Base::Macaddr => hex_groups(reader, &[1; 6], b':', out)?,
        Base::Macaddr8 => hex_groups(reader, &[1; 8], b':', out)?,
        Base::Char => match reader.u8()? {
            0 => {}
            byte @ ..0x80 => out.push(byte),
            byte => put_octal(byte, out),
        },
        Base::Tid => tid(reader, out)?,
        Base::Lsn => write!(out, "{}", reader.lsn()?).expect("a vector takes any write"),
        Base::Bit => bits(reader, out)?,
        Base::Snapshot => snapshot(reader, out)?,
        Base::Money => settings.money()?.put(reader.i64()?, out),
        Base::Int2Vector | Base::OidVector => array::vector_text(base, stored, settings, out)?,
        Base::Point
        | Base::Lseg
        | Base::Path
        | Base::Box
        | Base::Polygon
        | Base::Line
        | Base::Circle => geometry::text(base, reader, settings, out)?,
        Base::Inet | Base::Cidr => network::text(base, reader, out)?,
        Base::Xml => xml::text(before_zero(stored), None, out),
        Base::Jsonb => jsonb::text(stored, out)?,
        Base::JsonPath => jsonpath::text(stored, out)?,
        Base::TsVector => with_strings(out, |out| search::vector_text(stored, out))?,
        Base::TsQuery => search::query_text(stored, out)?,
        Base::Extension(extension) => extension.output.1(stored, settings, out)?,
    }
    Ok(())
}

pub(crate) fn binary(
    base: Base,
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    let mut reader = Reader::new(stored);
    match base {
        Base::Text => settings.send(stored, out)?,
        Base::Name => settings.send(reader.cstr()?, out)?,
        Base::Bytea | Base::Bool | Base::Char | Base::Uuid | Base::Macaddr | Base::Macaddr8 => {
            out.put(stored);
        }
        Base::Int2 => swap::<2>(&mut reader, 1, out)?,
        Base::Int4 | Base::Uint4 | Base::Float4 | Base::Date => {
            swap::<4>(&mut reader, 1, out)?;
        }
        Base::Int8
        | Base::Uint8
        | Base::Float8
        | Base::Money
        | Base::Lsn
        | Base::Time
        | Base::Timestamp
        | Base::TimestampTz => swap::<8>(&mut reader, 1, out)?,
        Base::TimeTz | Base::Interval => {
            swap::<8>(&mut reader, 1, out)?;
            swap::<4>(&mut reader, if base == Base::Interval { 2 } else { 1 }, out)?;
        }
        Base::Numeric => Numeric::parse(stored)?.binary(out),
        Base::Tid => swap::<2>(&mut reader, 3, out)?,
        Base::Bit => {
            swap::<4>(&mut reader, 1, out)?;
            out.put(reader.rest());
        }
        Base::Snapshot => {
            let running = reader.u32()?;
            out.put(running.to_be_bytes());
            swap::<8>(&mut reader, 2 + running as usize, out)?;
        }
        Base::Jsonb | Base::JsonPath => {
            const VERSION: u8 = 1;
            out.push(VERSION);
            settings.send_with(out, |out| text(base, stored, settings, out))?;
        }
        Base::Xml => settings.send_with(out, |out| {
            xml::text(before_zero(stored), Some(settings.client_encoding), out);
            Ok(())
        })?,
        Base::Int2Vector | Base::OidVector => array::vector_binary(base, stored, settings, out)?,
        Base::Point
        | Base::Lseg
        | Base::Path
        | Base::Box
        | Base::Polygon
        | Base::Line
        | Base::Circle => geometry::binary(base, reader, out)?,
        Base::Inet | Base::Cidr => network::binary(base, reader, out)?,
        Base::TsVector => search::vector_binary(stored, settings, out)?,
        Base::TsQuery => search::query_binary(stored, settings, out)?,
        Base::Extension(extension) => extension.send.ok_or(UNKNOWN_SEND)?.1(stored, settings, out)?,
    }
    Ok(())
}

pub fn bytea(bytes: &[u8], settings: &OutputSettings, out: &mut Vec<u8>) {
    if settings.bytea_hex {
        out.put("\\x");
        return out.put_hex(bytes);
    }
    for &byte in bytes {
        match byte {
            b'\\' => out.put("\\\\"),
            b' '..=b'~' => out.push(byte),
            _ => put_octal(byte, out),
        }
    }
}

fn put_octal(byte: u8, out: &mut Vec<u8>) {
    out.push(b'\\');
    out.put([6, 3, 0].map(|shift| b'0' + (byte >> shift & 7)));
}

#[inline]
fn hex_groups(
    mut reader: Reader<'_>,
    widths: &[usize],
    separator: u8,
    out: &mut Vec<u8>,
) -> Written {
    for &width in widths {
        out.put_hex(reader.take(width)?);
        out.push(separator);
    }
    out.pop();
    Ok(())
}

fn tid(mut reader: Reader<'_>, out: &mut Vec<u8>) -> Written {
    out.push(b'(');
    // The block number is stored as two halves, the high one first.
    out.put_decimal(reader.u32()?.rotate_left(16));
    out.push(b',');
    out.put_decimal(reader.u16()?);
    out.push(b')');
    Ok(())
}

fn bits(mut reader: Reader<'_>, out: &mut Vec<u8>) -> Written {
    let len = reader.u32()? as usize;
    let bytes = reader.take(len.div_ceil(8))?;
    out.extend((0..len).map(|at| b'0' + (bytes[at / 8] >> (7 - at % 8) & 1)));
    Ok(())
}

/// `xmin:xmax:running,running`
fn snapshot(mut reader: Reader<'_>, out: &mut Vec<u8>) -> Written {
    let running = reader.u32()?;
    for _bound in 0..2 {
        out.put_decimal(reader.u64()?);
        out.push(b':');
    }
    for index in 0..running {
        out.put(if index > 0 { "," } else { "" });
        out.put_decimal(reader.u64()?);
    }
    Ok(())
}
