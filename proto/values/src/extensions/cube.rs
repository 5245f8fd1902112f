//! contrib's `cube`: a header, the coordinates of one corner, and those of the opposite corner
//! unless it is a point.

use super::Extension;
use crate::put::swap;
use crate::{OutputSettings, Put, Written, float8};
use walrelay_wire::Reader;

pub(super) const TYPES: &[Extension] =
    &[Extension::new("Cube", "cube", "cube_out", text).sent_by("cube_send", binary)];

/// The number of dimensions, and how many corners are stored.
fn shape(header: u32) -> (usize, usize) {
    const IS_POINT: u32 = 1 << 31;
    let corners = if header & IS_POINT == 0 { 2 } else { 1 };
    ((header & !IS_POINT) as usize, corners)
}

fn coordinates(corner: &[u8]) -> impl Iterator<Item = f64> {
    corner.as_chunks().0.iter().copied().map(f64::from_le_bytes)
}

fn text(stored: &[u8], settings: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let mut reader = Reader::new(stored);
    let (dimensions, corners) = shape(reader.u32()?);
    let (first, second) = (reader.take(8 * dimensions * corners)?).split_at(8 * dimensions);
    let mut put = |open, corner| {
        out.put(open);
        for (index, coordinate) in coordinates(corner).enumerate() {
            out.put(if index > 0 { ", " } else { "" });
            float8(coordinate, settings, out);
        }
        out.push(b')');
    };
    put("(", first);
    if corners == 2 && coordinates(first).ne(coordinates(second)) {
        put(",(", second);
    }
    Ok(())
}

fn binary(stored: &[u8], _: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let mut reader = Reader::new(stored);
    let header = reader.u32()?;
    let (dimensions, corners) = shape(header);
    out.put(header.to_be_bytes());
    Ok(swap::<8>(&mut reader, dimensions * corners, out)?)
}
