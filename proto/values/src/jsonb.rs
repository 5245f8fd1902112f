//! `jsonb`: containers of entries, each of which gives a child's kind and its length or end.

use crate::nested::varlena;
use crate::{Fault, Numeric, Put, Written};
use walrelay_wire::Reader;

const SIZE: u32 = 0x0FFF_FFFF;
const IS_SCALAR: u32 = 0x1000_0000;
const IS_OBJECT: u32 = 0x2000_0000;
const HAS_END: u32 = 0x8000_0000;

const STRING: u32 = 0;
const NUMBER: u32 = 1;
const FALSE: u32 = 2;
const TRUE: u32 = 3;
const NULL: u32 = 4;
const CONTAINER: u32 = 5;

/// The entries not yet read, and where the data of the next one starts.
struct Entries<'a> {
    entries: &'a [[u8; 4]],
    data: &'a [u8],
    offset: usize,
}

impl<'a> Entries<'a> {
    /// The next child's kind and bytes.
    #[inline]
    fn next(&mut self) -> Result<Option<(u32, &'a [u8])>, Fault> {
        let Some(&entry) = self.entries.split_off_first() else {
            return Ok(None);
        };
        let entry = u32::from_le_bytes(entry);
        let (kind, size) = (entry >> 28 & 7, (entry & SIZE) as usize);
        let start = match kind {
            NUMBER | CONTAINER => self.offset.next_multiple_of(4),
            _ => self.offset,
        };
        self.offset = if entry & HAS_END == 0 {
            self.offset + size
        } else {
            size
        };
        let bytes = self.data.get(start..self.offset).ok_or(Fault::Malformed)?;
        Ok(Some((kind, bytes)))
    }
}

/// A container that is being printed. An object stores all its keys before its values.
struct Open<'a> {
    keys: Entries<'a>,
    values: Entries<'a>,
    separator: &'static str,
    close: &'static str,
}

fn open<'a>(bytes: &'a [u8], out: &mut Vec<u8>) -> Result<Open<'a>, Fault> {
    let mut reader = Reader::new(bytes);
    let header = reader.u32()?;
    let count = (header & SIZE) as usize;
    let (open, close, keys) = match header & (IS_SCALAR | IS_OBJECT) {
        IS_OBJECT => ("{", "}", count),
        IS_SCALAR => ("", "", 0),
        _ => ("[", "]", 0),
    };
    out.put(open);
    let keys = reader.take(4 * keys)?.as_chunks().0;
    let entries = reader.take(4 * count)?.as_chunks().0;
    let from = |entries, offset| Entries {
        entries,
        data: reader.rest(),
        offset,
    };
    let mut skipped = from(keys, 0);
    while skipped.next()?.is_some() {}
    Ok(Open {
        keys: from(keys, 0),
        values: from(entries, skipped.offset),
        separator: "",
        close,
    })
}

pub(crate) fn text(stored: &[u8], out: &mut Vec<u8>) -> Written {
    // Documents can nest deeper than a thread's stack would allow.
    let mut parents = Vec::new();
    let mut current = open(stored, out)?;
    loop {
        let Some((kind, bytes)) = current.values.next()? else {
            out.put(current.close);
            match parents.pop() {
                Some(parent) => current = parent,
                None => return Ok(()),
            }
            continue;
        };
        out.put(std::mem::replace(&mut current.separator, ", "));
        if let Some((_, key)) = current.keys.next()? {
            json_string(key, out);
            out.put(": ");
        }
        match kind {
            STRING => json_string(bytes, out),
            NUMBER => Numeric::parse(&varlena(bytes)?)?.text(out),
            FALSE => out.put("false"),
            TRUE => out.put("true"),
            NULL => out.put("null"),
            CONTAINER => parents.push(std::mem::replace(&mut current, open(bytes, out)?)),
            _ => return Err(Fault::Malformed),
        }
    }
}

/// Appends a JSON string, escaping only what must be.
pub fn json_string(mut text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    while let Some(at) = text
        .iter()
        .position(|&b| b < b' ' || b == b'"' || b == b'\\')
    {
        out.put(&text[..at]);
        out.push(b'\\');
        match text[at] {
            0x08 => out.push(b'b'),
            0x0C => out.push(b'f'),
            b'\n' => out.push(b'n'),
            b'\r' => out.push(b'r'),
            b'\t' => out.push(b't'),
            byte @ (b'"' | b'\\') => out.push(byte),
            byte => {
                out.put("u00");
                out.put_hex(&[byte]);
            }
        }
        text = &text[at + 1..];
    }
    out.put(text);
    out.push(b'"');
}
