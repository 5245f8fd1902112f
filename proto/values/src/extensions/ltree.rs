//! contrib's `ltree`, and its two kinds of query. Their parts are aligned to 8 bytes, counted from
//! the varlena header.

use super::{Extension, Printer, infix};
use crate::{Fault, OutputSettings, Put, Written};
use walrelay_wire::Reader;

pub(super) const TYPES: &[Extension] = &[
    Extension::new("Ltree", "ltree", "ltree_out", path)
        .sent_by("ltree_send", |stored, settings, out| {
            binary(path, stored, settings, out)
        }),
    Extension::new("Lquery", "ltree", "lquery_out", pattern)
        .sent_by("lquery_send", |stored, settings, out| {
            binary(pattern, stored, settings, out)
        }),
    Extension::new("Ltxtquery", "ltree", "ltxtq_out", search)
        .sent_by("ltxtq_send", |stored, settings, out| {
            binary(search, stored, settings, out)
        }),
];

fn binary(text: Printer, stored: &[u8], settings: &OutputSettings, out: &mut Vec<u8>) -> Written {
    const VERSION: u8 = 1;
    out.push(VERSION);
    settings.send_with(out, |out| text(stored, settings, out))
}

fn reader_at(stored: &[u8], offset: usize) -> Result<Reader<'_>, Fault> {
    stored
        .get(offset..)
        .map(Reader::new)
        .ok_or(Fault::Malformed)
}

fn path(stored: &[u8], _: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let mut offset = 4;
    for level in 0..Reader::new(stored).u16()? {
        let mut reader = reader_at(stored, offset)?;
        let len = usize::from(reader.u16()?);
        out.put(if level > 0 { "." } else { "" });
        out.put(reader.take(len)?);
        offset += (2 + len).next_multiple_of(8);
    }
    Ok(())
}

/// A label of a query, with the marks that say how it matches.
fn put_label(label: &[u8], flags: u8, out: &mut Vec<u8>) {
    out.put(label);
    for (flag, mark) in [(4, b'%'), (2, b'@'), (1, b'*')] {
        out.extend((flags & flag != 0).then_some(mark));
    }
}

/// An `lquery`: levels, each of which starts with its length.
fn pattern(stored: &[u8], _: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let mut offset = 12;
    for level in 0..Reader::new(stored).u16()? {
        let len = usize::from(reader_at(stored, offset)?.u16()?);
        out.put(if level > 0 { "." } else { "" });
        put_level(reader_at(stored, offset)?.take(len)?, out)?;
        offset += len.next_multiple_of(8);
    }
    Ok(())
}

/// Alternative labels, or `*` if there are none, and how often they may repeat.
fn put_level(level: &[u8], out: &mut Vec<u8>) -> Written {
    const NOT: u16 = 0x10;
    const IS_COUNTED: u16 = 0x20;
    let mut header = reader_at(level, 2)?;
    let (flags, labels) = (header.u16()?, header.u16()?);
    let (least, most) = (header.u16()?, header.u16()?);
    out.put(match labels {
        0 => "*",
        _ if flags & NOT != 0 => "!",
        _ => "",
    });
    let mut offset = 16;
    for index in 0..labels {
        let mut reader = reader_at(level, offset)?;
        let (_checksum, len, flags) = (reader.u32()?, usize::from(reader.u16()?), reader.u8()?);
        out.put(if index > 0 { "|" } else { "" });
        put_label(reader.take(len)?, flags, out);
        offset += 8 + len.next_multiple_of(8);
    }
    let has_count = match labels {
        0 => (least, most) != (0, u16::MAX),
        _ => flags & IS_COUNTED != 0,
    };
    if has_count {
        out.push(b'{');
        if least > 0 || least == most {
            out.put_decimal(least);
        }
        if least != most {
            out.push(b',');
            if most < u16::MAX {
                out.put_decimal(most);
            }
        }
        out.push(b'}');
    }
    Ok(())
}

/// An `ltxtquery`: a count, that many items, and the labels that they point to.
fn search(stored: &[u8], _: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let mut reader = Reader::new(stored);
    let count = reader.u32()? as usize;
    let items = reader.take(12 * count)?.as_chunks::<12>().0;
    let put_operand = |&[.., flags, len, low, high]: &[u8; 12], out: &mut Vec<u8>| {
        let mut label = reader_at(reader.rest(), u16::from_le_bytes([low, high]).into())?;
        put_label(label.take(len.into())?, flags, out);
        Ok(())
    };
    infix::text(items.iter(), put_operand, out)
}
