//! `query_int`, of contrib's `intarray`.

use super::{Extension, infix};
use crate::{OutputSettings, Put, Written};
use walrelay_wire::Reader;

pub(super) const TYPES: &[Extension] = &[Extension::new("QueryInt", "_int", "bqarr_out", text)];

fn text(stored: &[u8], _: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let mut reader = Reader::new(stored);
    let count = reader.u32()? as usize;
    let items = reader.take(8 * count)?.as_chunks::<8>().0;
    let put_operand = |item: &[u8; 8], out: &mut Vec<u8>| {
        out.put_decimal(Reader::new(&item[4..]).i32()?);
        Ok(())
    };
    infix::text(items.iter().rev(), put_operand, out)
}
