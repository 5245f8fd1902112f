//! The types of the extensions hstore, ltree and pgvector.

use crate::float::shortest_float4;
use crate::{Fault, OutputSettings, Put, Written, quote_tail};
use walrelay_wire::Reader;

/// An hstore's keys and values in turn, in stored order. `None` is a null value.
fn hstore_strings(
    stored: &[u8],
) -> Result<impl ExactSizeIterator<Item = Result<Option<&[u8]>, Fault>>, Fault> {
    const CURRENT_FORMAT: u32 = 0x8000_0000;
    const COUNT: u32 = 0x0FFF_FFFF;
    const IS_NULL: u32 = 0x4000_0000;
    const END: u32 = 0x3FFF_FFFF;
    let mut reader = Reader::new(stored);
    let header = reader.u32()?;
    if header != 0 && header & CURRENT_FORMAT == 0 {
        return Err(Fault::Unsupported(
            "the value has the format of PostgreSQL 8.4",
        ));
    }
    let entries = reader.take(8 * (header & COUNT) as usize)?.as_chunks().0;
    let mut end = 0;
    Ok(entries.iter().map(move |&entry| {
        let entry = u32::from_le_bytes(entry);
        let start = std::mem::replace(&mut end, (entry & END) as usize);
        let string = reader.rest().get(start..end).ok_or(Fault::Malformed)?;
        Ok((entry & IS_NULL == 0).then_some(string))
    }))
}

pub(crate) fn hstore_text(stored: &[u8], out: &mut Vec<u8>) -> Written {
    for (index, string) in hstore_strings(stored)?.enumerate() {
        if index > 0 {
            out.put(if index % 2 == 1 { "=>" } else { ", " });
        }
        let start = out.len();
        match string? {
            Some(string) => {
                out.put(string);
                quote_tail(out, start, b'"', |b| {
                    matches!(b, b'"' | b'\\').then_some(b'\\')
                });
            }
            None => out.put("NULL"),
        }
    }
    Ok(())
}

pub(crate) fn hstore_binary(
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    let strings = hstore_strings(stored)?;
    out.put((strings.len() as u32 / 2).to_be_bytes());
    for string in strings {
        let string = string?;
        // hstore sends the length from before any conversion.
        out.put(
            string
                .map_or(-1, |string| string.len() as i32)
                .to_be_bytes(),
        );
        settings.send(string.unwrap_or_default(), out)?;
    }
    Ok(())
}

pub(crate) fn ltree_text(stored: &[u8], out: &mut Vec<u8>) -> Written {
    let levels = Reader::new(stored).u16()?;
    let mut offset = 4;
    for level in 0..levels {
        let mut reader = Reader::new(stored.get(offset..).ok_or(Fault::Malformed)?);
        let len = usize::from(reader.u16()?);
        out.put(if level > 0 { "." } else { "" });
        out.put(reader.take(len)?);
        offset += (2 + len).next_multiple_of(8);
    }
    Ok(())
}

pub(crate) fn vector_text(mut reader: Reader<'_>, out: &mut Vec<u8>) -> Written {
    let (dimensions, _unused) = (reader.u16()?, reader.u16()?);
    out.push(b'[');
    for index in 0..dimensions {
        out.put(if index > 0 { "," } else { "" });
        shortest_float4(f32::from_bits(reader.u32()?), out);
    }
    out.push(b']');
    Ok(())
}
