//! PostGIS's types. A geometry's binary form is little-endian EWKB, and its text is that in
//! hexadecimal.
//!
//! A stored geometry is an SRID, flags, perhaps a bounding box, and then its shapes. Each has a kind
//! and a count: of points, of rings, or of the shapes that follow as its parts.

use super::Extension;
use crate::float::{Decimal, fifteen_digits};
use crate::{Fault, OutputSettings, Put, Written};
use walrelay_wire::Reader;

pub(super) const TYPES: &[Extension] = &[
    Extension::new("Geometry", "postgis", "LWGEOM_out", text)
        .sent_by("LWGEOM_send", binary)
        .modified_by("postgis_typmod_out", modifier),
    Extension::new("Geography", "postgis", "geography_out", text)
        .sent_by("geography_send", binary)
        .modified_by("postgis_typmod_out", modifier),
    Extension::new("Box2d", "postgis", "BOX2D_out", box2d),
    Extension::new("Box3d", "postgis", "BOX3D_out", box3d),
    Extension::new("Spheroid", "postgis", "ellipsoid_out", spheroid),
];

/// By their stored number: a kind's name in a column's type, and its number in EWKB.
const KINDS: [(&str, u32); 16] = [
    ("Geometry", 0),
    ("Point", 1),
    ("LineString", 2),
    ("Polygon", 3),
    ("MultiPoint", 4),
    ("MultiLineString", 5),
    ("MultiPolygon", 6),
    ("GeometryCollection", 7),
    ("CircularString", 8),
    ("CompoundCurve", 9),
    ("CurvePolygon", 10),
    ("MultiCurve", 11),
    ("MultiSurface", 12),
    ("PolyhedralSurface", 15),
    ("Triangle", 17),
    ("Tin", 16),
];
const POINT: usize = 1;
const LINE: usize = 2;
const POLYGON: usize = 3;
const ARC: usize = 8;
const TRIANGLE: usize = 14;

/// What all the shapes of a geometry share.
struct Header {
    /// Zero if it has none.
    srid: i32,
    has_z: bool,
    has_m: bool,
}

impl Header {
    fn read(reader: &mut Reader<'_>) -> Result<Header, Fault> {
        const Z: u8 = 0x01;
        const M: u8 = 0x02;
        const BOX: u8 = 0x04;
        const GEODETIC: u8 = 0x08;
        const MORE_FLAGS: u8 = 0x10;
        const VERSION_2: u8 = 0x40;
        let [high, middle, low, flags] = reader.array()?;
        let has = |wanted: u8| flags & wanted == wanted;
        let header = Header {
            // It has 21 bits and a sign.
            srid: i32::from_be_bytes([0, high, middle, low]) << 11 >> 11,
            has_z: has(Z),
            has_m: has(M),
        };
        if has(VERSION_2 | MORE_FLAGS) {
            reader.take(8)?;
        }
        if has(BOX) {
            reader.take(8 * if has(GEODETIC) { 3 } else { header.axes() })?;
        }
        Ok(header)
    }

    fn axes(&self) -> usize {
        2 + usize::from(self.has_z) + usize::from(self.has_m)
    }
}

fn binary(stored: &[u8], _: &OutputSettings, out: &mut Vec<u8>) -> Written {
    const LITTLE_ENDIAN: u8 = 1;
    let mut reader = Reader::new(stored);
    let header = Header::read(&mut reader)?;
    let axes = u32::from(header.has_z) << 31 | u32::from(header.has_m) << 30;
    // Only the outermost shape names it.
    let mut srid = Some(header.srid).filter(|&srid| srid != 0);
    // In both forms a shape's parts simply follow it, so nesting takes no recursion.
    let mut shapes_left: u64 = 1;
    while shapes_left > 0 {
        let (kind, count) = (reader.u32()? as usize, reader.u32()?);
        let Some((_, number @ 1..)) = KINDS.get(kind) else {
            return Err(Fault::Unsupported("a value has an unknown kind of shape"));
        };
        out.push(LITTLE_ENDIAN);
        out.put((number | axes | u32::from(srid.is_some()) << 29).to_le_bytes());
        out.extend(srid.take().into_iter().flat_map(i32::to_le_bytes));
        let parts = put_shape(kind, count, header.axes(), &mut reader, out)?;
        shapes_left = (shapes_left - 1).saturating_add(parts.into());
    }
    Ok(())
}

/// Appends what follows a shape's kind, but for its parts. Returns how many of those it has.
fn put_shape(
    kind: usize,
    count: u32,
    axes: usize,
    reader: &mut Reader<'_>,
    out: &mut Vec<u8>,
) -> Result<u32, Fault> {
    let put_points = |count: u32, reader: &mut Reader<'_>, out: &mut Vec<u8>| -> Written {
        out.put(count.to_le_bytes());
        out.put(reader.take(8 * axes * count as usize)?);
        Ok(())
    };
    match (kind, count) {
        (POINT, 0) => (0..axes).for_each(|_| out.put(0x7FF8_0000_0000_0000_u64.to_le_bytes())),
        (POINT, 1) => out.put(reader.take(8 * axes)?),
        (POINT, _) => return Err(Fault::Malformed),
        (LINE | ARC, _) | (TRIANGLE, 0) => put_points(count, reader, out)?,
        (TRIANGLE, _) => {
            out.put(1u32.to_le_bytes());
            put_points(count, reader, out)?;
        }
        (POLYGON, _) => {
            let sizes = reader.take((4 * count as usize).next_multiple_of(8))?;
            let sizes = &sizes.as_chunks().0[..count as usize];
            let start = out.len();
            out.put(count.to_le_bytes());
            for size in sizes {
                put_points(u32::from_le_bytes(*size), reader, out)?;
            }
            // Without an outer ring it is empty, whatever holes it has.
            if sizes.first() == Some(&[0; 4]) {
                out.truncate(start);
                out.put([0; 4]);
            }
        }
        _ => {
            out.put(count.to_le_bytes());
            return Ok(count);
        }
    }
    Ok(0)
}

fn text(stored: &[u8], settings: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let start = out.len();
    binary(stored, settings, out)?;
    let len = out.len() - start;
    out.resize(start + 2 * len, 0);
    let text = &mut out[start..];
    // From the end, so that no byte is overwritten before it is read.
    for at in (0..len).rev() {
        let digit = |nibble: u8| b"0123456789ABCDEF"[usize::from(nibble)];
        (text[2 * at], text[2 * at + 1]) = (digit(text[at] >> 4), digit(text[at] & 15));
    }
    Ok(())
}

/// As in `(PointZ,4326)`. From the lowest bit it has M, Z, six bits of kind and 21 of SRID.
fn modifier(typmod: i32, out: &mut Vec<u8>) {
    let (kind, srid) = ((typmod >> 2 & 63) as usize, typmod << 3 >> 11);
    if typmod << 3 == 0 {
        return;
    }
    out.push(b'(');
    out.put(KINDS.get(kind).map_or("Invalid type", |(name, _)| name));
    out.put(["", "M", "Z", "ZM"][(typmod & 3) as usize]);
    if srid != 0 {
        out.push(b',');
        out.put_decimal(srid);
    }
    out.push(b')');
}

fn floats<const N: usize>(reader: &mut Reader<'_>) -> Result<[f64; N], Fault> {
    let floats = reader.take(8 * N)?.as_chunks().0;
    Ok(std::array::from_fn(|nth| f64::from_le_bytes(floats[nth])))
}

fn box2d(stored: &[u8], _: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let [_flags, left, right, bottom, top] = floats(&mut Reader::new(stored))?;
    put_box("BOX", &[left, bottom, right, top], out);
    Ok(())
}

fn box3d(stored: &[u8], _: &OutputSettings, out: &mut Vec<u8>) -> Written {
    put_box("BOX3D", &floats::<6>(&mut Reader::new(stored))?, out);
    Ok(())
}

fn put_box(name: &str, corners: &[f64], out: &mut Vec<u8>) {
    out.put(name);
    for (index, &coordinate) in corners.iter().enumerate() {
        out.push(match index {
            0 => b'(',
            _ if index == corners.len() / 2 => b',',
            _ => b' ',
        });
        put_coordinate(coordinate, out);
    }
    out.push(b')');
}

/// The shortest text that reads back, rounded to 15 places after its point.
fn put_coordinate(value: f64, out: &mut Vec<u8>) {
    const PLACES: i32 = 15;
    if value == 0.0 || !value.is_finite() {
        // Adding zero takes the sign off a negative one.
        return fifteen_digits(value + 0.0, out);
    }
    out.extend((value < 0.0).then_some(b'-'));
    let decimal = Decimal::shortest(value);
    if value.abs() > 1e-8 && value.abs() < 1e15 {
        return decimal.to_power(-PLACES).put_plain(out);
    }
    let (digits, power) = decimal.to_power(decimal.power() - PLACES).scientific();
    let (first, rest) = digits.split_at(1);
    out.put(first);
    out.put(if rest.is_empty() { "" } else { "." });
    out.put(rest);
    out.put(if power < 0 { "e" } else { "e+" });
    out.put_decimal(power);
}

/// Six measures and a name, of which the text has the longer axis and the inverse flattening.
fn spheroid(stored: &[u8], _: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let mut reader = Reader::new(stored);
    let [axis, _, flattening, ..] = floats::<6>(&mut reader)?;
    out.put("SPHEROID(\"");
    out.extend(reader.rest().iter().take_while(|&&byte| byte != 0));
    out.put("\",");
    fifteen_digits(axis, out);
    out.push(b',');
    fifteen_digits(1.0 / flattening, out);
    out.push(b')');
    Ok(())
}
