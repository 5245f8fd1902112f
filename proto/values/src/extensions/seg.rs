//! contrib's `seg`: an interval whose bounds remember their significant digits, and a mark such as
//! `<` or `~`.

use super::Extension;
use crate::float::Decimal;
use crate::{OutputSettings, Put, Written, float4};
use walrelay_wire::Reader;

pub(super) const TYPES: &[Extension] = &[Extension::new("Seg", "seg", "seg_out", text)];

/// The mark of a bound that is left open.
const OPEN: u8 = b'-';

fn text(stored: &[u8], settings: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let mut reader = Reader::new(stored);
    let (lower, upper) = (f32::from_bits(reader.u32()?), f32::from_bits(reader.u32()?));
    let [lower_digits, upper_digits, lower_mark, upper_mark] = reader.array()?;
    let put = |value: f32, digits: u8, mark: u8, out: &mut Vec<u8>| {
        out.extend(b"<>~".contains(&mark).then_some(mark));
        match value.is_finite() {
            true => put_significant(value, digits, out),
            false => float4(value, settings, out),
        }
    };
    if lower == upper && lower_mark == upper_mark {
        put(lower, lower_digits, lower_mark, out);
        return Ok(());
    }
    if lower_mark != OPEN {
        put(lower, lower_digits, lower_mark, out);
        out.push(b' ');
    }
    out.put("..");
    if upper_mark != OPEN {
        out.push(b' ');
        put(upper, upper_digits, upper_mark, out);
    }
    Ok(())
}

/// Appends exactly so many significant digits. A number gets an exponent if it is far from 1, or if
/// it would otherwise end without a fraction.
fn put_significant(value: f32, digits: u8, out: &mut Vec<u8>) {
    let count = if matches!(digits, 1..=6) { digits } else { 6 }.into();
    let (mut digits, power) = match value == 0.0 {
        true => (Vec::new(), 0),
        false => Decimal::rounded(value, count).0.scientific(),
    };
    digits.resize(count as usize, b'0');
    out.extend(value.is_sign_negative().then_some(b'-'));
    if let -4..0 = power {
        out.put(&"0.000"[..(1 - power) as usize]);
        return out.put(digits);
    }
    let is_plain = power == 0 || (1..count - 1).contains(&power);
    let (whole, fraction) = digits.split_at(if is_plain { power as usize + 1 } else { 1 });
    out.put(whole);
    out.put(if fraction.is_empty() { "" } else { "." });
    out.put(fraction);
    match power {
        _ if is_plain => {}
        1..=4 => out.put([b'e', b'0' + power as u8]),
        _ => {
            out.put(if power < 0 { "e-" } else { "e+" });
            out.put_padded(power.unsigned_abs().into(), 2);
        }
    }
}
