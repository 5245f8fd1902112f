//! The geometric types, which are all sequences of `float8`.

use crate::put::swap;
use crate::{Base, OutputSettings, Put, Written, float8};
use walrelay_wire::{Reader, Truncated};

/// Reads the header of a path or polygon: its number of points, and whether it is closed.
fn outline(base: Base, reader: &mut Reader<'_>) -> Result<(u32, bool), Truncated> {
    const BOUNDING_BOX: usize = 32;
    const PADDING: usize = 4;
    let points = reader.u32()?;
    let closed = base == Base::Polygon || reader.u32()? != 0;
    reader.take(if base == Base::Polygon {
        BOUNDING_BOX
    } else {
        PADDING
    })?;
    Ok((points, closed))
}

pub(crate) fn text(
    base: Base,
    mut reader: Reader<'_>,
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    // Each `#` stands for the next number.
    let (open, pattern, repeats, close) = match base {
        Base::Point => ("", "(#,#)", 1, ""),
        Base::Lseg => ("[", "(#,#)", 2, "]"),
        Base::Box => ("", "(#,#)", 2, ""),
        Base::Line => ("{", "#", 3, "}"),
        Base::Circle => ("<", "(#,#),#", 1, ">"),
        _ => match outline(base, &mut reader)? {
            (points, true) => ("(", "(#,#)", points, ")"),
            (points, false) => ("[", "(#,#)", points, "]"),
        },
    };
    out.put(open);
    for index in 0..repeats {
        out.put(if index > 0 { "," } else { "" });
        for byte in pattern.bytes() {
            match byte {
                b'#' => float8(f64::from_bits(reader.u64()?), settings, out),
                _ => out.push(byte),
            }
        }
    }
    out.put(close);
    Ok(())
}

pub(crate) fn binary(base: Base, mut reader: Reader<'_>, out: &mut Vec<u8>) -> Written {
    let mut numbers = reader.rest().len() / 8;
    if let Base::Path | Base::Polygon = base {
        let (points, closed) = outline(base, &mut reader)?;
        if base == Base::Path {
            out.push(closed.into());
        }
        out.put(points.to_be_bytes());
        numbers = 2 * points as usize;
    }
    Ok(swap::<8>(&mut reader, numbers, out)?)
}
