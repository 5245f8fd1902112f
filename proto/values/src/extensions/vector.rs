//! pgvector's types. Their text does not depend on `extra_float_digits`.

use super::Extension;
use crate::float::shortest_float4;
use crate::put::swap;
use crate::{Fault, OutputSettings, Put, Written};
use walrelay_wire::Reader;

pub(super) const TYPES: &[Extension] = &[
    Extension::new("Vector", "vector", "vector_out", dense_text::<4>)
        .sent_by("vector_send", dense_binary::<4>),
    Extension::new("HalfVector", "vector", "halfvec_out", dense_text::<2>)
        .sent_by("halfvec_send", dense_binary::<2>),
    Extension::new("SparseVector", "vector", "sparsevec_out", sparse_text)
        .sent_by("sparsevec_send", sparse_binary),
];

/// A 16-bit float. pgvector stores only finite ones.
fn half(bits: u16) -> Result<f32, Fault> {
    const EXPONENT: u16 = 0x7C00;
    /// Two to the difference between the two formats' exponent biases.
    const SCALE: f32 = (1u128 << (127 - 15)) as f32;
    if bits & EXPONENT == EXPONENT {
        return Err(Fault::Malformed);
    }
    let bits = u32::from(bits);
    Ok(f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * SCALE)
}

/// A count, two unused bytes, and that many floats of `WIDTH` bytes.
fn dense_text<const WIDTH: usize>(stored: &[u8], _: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let mut reader = Reader::new(stored);
    let (dimensions, _unused) = (reader.u16()?, reader.u16()?);
    out.push(b'[');
    for index in 0..dimensions {
        out.put(if index > 0 { "," } else { "" });
        let value = match WIDTH {
            2 => half(reader.u16()?)?,
            _ => f32::from_bits(reader.u32()?),
        };
        shortest_float4(value, out);
    }
    out.push(b']');
    Ok(())
}

fn dense_binary<const WIDTH: usize>(
    stored: &[u8],
    _: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    let mut reader = Reader::new(stored);
    let dimensions = reader.clone().u16()?;
    swap::<2>(&mut reader, 2, out)?;
    Ok(swap::<WIDTH>(&mut reader, dimensions.into(), out)?)
}

/// The dimensions, a count, four unused bytes, that many indexes from zero, and as many floats.
fn sparse_text(stored: &[u8], _: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let mut reader = Reader::new(stored);
    let (dimensions, count, _unused) = (reader.u32()?, reader.u32()? as usize, reader.u32()?);
    let mut indexes = Reader::new(reader.take(4 * count)?);
    out.push(b'{');
    for nth in 0..count {
        out.put(if nth > 0 { "," } else { "" });
        out.put_decimal(u64::from(indexes.u32()?) + 1);
        out.push(b':');
        shortest_float4(f32::from_bits(reader.u32()?), out);
    }
    out.put("}/");
    out.put_decimal(dimensions);
    Ok(())
}

fn sparse_binary(stored: &[u8], _: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let mut header = Reader::new(stored);
    let (_dimensions, count) = (header.u32()?, header.u32()? as usize);
    Ok(swap::<4>(&mut Reader::new(stored), 3 + 2 * count, out)?)
}
