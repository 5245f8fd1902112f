//! `jsonb`: containers of entries, each of which gives a child's kind and its length or end.

use crate::nested::varlena;
use crate::{Fault, Numeric, Put, Written};
use walrelay_wire::Reader;

const SIZE: u32 = 0x0FFF_FFFF;
pub(crate) const IS_SCALAR: u32 = 0x1000_0000;
pub(crate) const IS_OBJECT: u32 = 0x2000_0000;
const HAS_END: u32 = 0x8000_0000;

pub(crate) const STRING: u32 = 0;
pub(crate) const NUMBER: u32 = 1;
pub(crate) const FALSE: u32 = 2;
pub(crate) const TRUE: u32 = 3;
pub(crate) const NULL: u32 = 4;
pub(crate) const CONTAINER: u32 = 5;

/// The entries not yet read, and where the data of the next one starts.
pub(crate) struct Entries<'a> {
    entries: &'a [[u8; 4]],
    data: &'a [u8],
    offset: usize,
}

impl<'a> Entries<'a> {
    /// The next child's kind and bytes.
    #[inline]
    pub fn next(&mut self) -> Result<Option<(u32, &'a [u8])>, Fault> {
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

/// An object stores all its keys before its values.
pub(crate) struct Container<'a> {
    /// [`IS_OBJECT`], [`IS_SCALAR`], or zero for an array.
    pub shape: u32,
    pub keys: Entries<'a>,
    pub values: Entries<'a>,
}

impl<'a> Container<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Container<'a>, Fault> {
        let mut reader = Reader::new(bytes);
        let header = reader.u32()?;
        let (count, shape) = ((header & SIZE) as usize, header & (IS_SCALAR | IS_OBJECT));
        let keys = if shape == IS_OBJECT { count } else { 0 };
        let keys = reader.take(4 * keys)?.as_chunks().0;
        let entries = reader.take(4 * count)?.as_chunks().0;
        let from = |entries, offset| Entries {
            entries,
            data: reader.rest(),
            offset,
        };
        let mut skipped = from(keys, 0);
        while skipped.next()?.is_some() {}
        Ok(Container {
            shape,
            keys: from(keys, 0),
            values: from(entries, skipped.offset),
        })
    }
}

/// A container that is being printed.
struct Open<'a> {
    keys: Entries<'a>,
    values: Entries<'a>,
    separator: &'static str,
    close: &'static str,
}

fn open<'a>(bytes: &'a [u8], out: &mut Vec<u8>) -> Result<Open<'a>, Fault> {
    let container = Container::parse(bytes)?;
    let (open, close) = match container.shape {
        IS_OBJECT => ("{", "}"),
        IS_SCALAR => ("", ""),
        _ => ("[", "]"),
    };
    out.put(open);
    Ok(Open {
        keys: container.keys,
        values: container.values,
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
