//! contrib's `hstore`.

use super::Extension;
use crate::scalar::with_strings;
use crate::{Fault, OutputSettings, Put, Written, quote_tail};
use walrelay_wire::Reader;

pub(super) const TYPES: &[Extension] =
    &[Extension::new("Hstore", "hstore", "hstore_out", text).sent_by("hstore_send", binary)];

/// An hstore's keys and values in turn, in stored order. `None` is a null value.
fn strings(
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

fn text(stored: &[u8], _: &OutputSettings, out: &mut Vec<u8>) -> Written {
    with_strings(out, |out| pairs(stored, out))
}

fn pairs(stored: &[u8], out: &mut Vec<u8>) -> Written {
    for (index, string) in strings(stored)?.enumerate() {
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

fn binary(stored: &[u8], settings: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let strings = strings(stored)?;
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
