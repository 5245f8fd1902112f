//! Ranges and multiranges.

use std::borrow::Cow;

use crate::nested::{next_value, put_member, put_nullable};
use crate::{Fault, Kind, OutputSettings, Put, Type, Written};
use walrelay_wal::heap::Fields;
use walrelay_wire::Reader;

const EMPTY: u8 = 0x01;
const LOWER_INCLUSIVE: u8 = 0x02;
const UPPER_INCLUSIVE: u8 = 0x04;
const LOWER_INFINITE: u8 = 0x08;
const UPPER_INFINITE: u8 = 0x10;

struct Range<'a> {
    subtype: &'a Type,
    flags: u8,
    lower: Option<Cow<'a, [u8]>>,
    upper: Option<Cow<'a, [u8]>>,
}

impl<'a> Range<'a> {
    /// A stored range is its type's OID, the bounds it has, and a byte of flags.
    fn parse(subtype: &'a Type, stored: &'a [u8]) -> Result<Range<'a>, Fault> {
        let [_, _, _, _, bounds @ .., flags] = stored else {
            return Err(Fault::Malformed);
        };
        Range::read(subtype, *flags, &mut Fields::new(bounds, 2, None))
    }

    fn read(subtype: &'a Type, flags: u8, bounds: &mut Fields<'a>) -> Result<Range<'a>, Fault> {
        let mut bound = |infinite: u8| match flags & (EMPTY | infinite) {
            0 => next_value(bounds, subtype.len, subtype.align),
            _ => Ok(None),
        };
        let (lower, upper) = (bound(LOWER_INFINITE)?, bound(UPPER_INFINITE)?);
        Ok(Range {
            subtype,
            flags,
            lower,
            upper,
        })
    }

    fn text(&self, settings: &OutputSettings, out: &mut Vec<u8>) -> Written {
        if self.flags & EMPTY != 0 {
            out.put("empty");
            return Ok(());
        }
        out.push(if self.flags & LOWER_INCLUSIVE != 0 {
            b'['
        } else {
            b'('
        });
        let close = if self.flags & UPPER_INCLUSIVE != 0 {
            b']'
        } else {
            b')'
        };
        for (bound, after) in [(&self.lower, b','), (&self.upper, close)] {
            if let Some(bound) = bound {
                put_member(self.subtype, bound, b"\"\\(),[]", settings, out)?;
            }
            out.push(after);
        }
        Ok(())
    }

    fn binary(&self, settings: &OutputSettings, out: &mut Vec<u8>) -> Written {
        out.push(self.flags);
        let mut bounds = self.lower.iter().chain(&self.upper);
        bounds.try_for_each(|bound| put_nullable(self.subtype, Some(bound), settings, out))
    }
}

pub(crate) fn text(
    subtype: &Type,
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    Range::parse(subtype, stored)?.text(settings, out)
}

pub(crate) fn binary(
    subtype: &Type,
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    Range::parse(subtype, stored)?.binary(settings, out)
}

/// A stored multirange is its type's OID, a count, an index that serves only random access, the
/// flags of every range, and then their bounds.
fn ranges<'a>(
    range: &'a Type,
    stored: &'a [u8],
) -> Result<impl ExactSizeIterator<Item = Result<Range<'a>, Fault>>, Fault> {
    /// Alignment counts from the varlena header, which `stored` lacks.
    const HEADER: usize = 4;
    let Kind::Range(subtype) = &range.kind else {
        return Err(Fault::Malformed);
    };
    let mut reader = Reader::new(stored);
    let (_type, count) = (reader.u32()?, reader.u32()? as usize);
    reader.take(4 * count.saturating_sub(1))?;
    let flags = reader.take(count)?;
    let start = subtype
        .align
        .up(HEADER + stored.len() - reader.rest().len())
        - HEADER;
    let mut bounds = Fields::new(stored.get(start..).unwrap_or_default(), 2 * count, None);
    Ok(flags
        .iter()
        .map(move |&flags| Range::read(subtype, flags, &mut bounds)))
}

pub(crate) fn multi_text(
    range: &Type,
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    out.push(b'{');
    for (index, range) in ranges(range, stored)?.enumerate() {
        out.put(if index > 0 { "," } else { "" });
        range?.text(settings, out)?;
    }
    out.push(b'}');
    Ok(())
}

pub(crate) fn multi_binary(
    range: &Type,
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    let mut ranges = ranges(range, stored)?;
    out.put((ranges.len() as u32).to_be_bytes());
    ranges.try_for_each(|range| out.put_counted(|out| range?.binary(settings, out)))
}
