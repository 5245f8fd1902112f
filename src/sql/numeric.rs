//! Exact decimal numbers of up to 38 digits, which round and divide as PostgreSQL's do.

use std::cmp::Ordering;
use std::fmt;

use bytes::{BufMut, BytesMut};
use walrelay_wire::{PgError, PgResult, Reader, SqlState};

const MAX_SCALE: u32 = 38;
/// A quotient has at least this many significant digits.
const QUOTIENT_DIGITS: i32 = 16;
const NEGATIVE: u16 = 0x4000;

/// `units` times ten to the power of minus `scale`.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(8))]
pub struct Numeric {
    units: i128,
    scale: u32,
}

fn overflow() -> PgError {
    PgError::new(
        SqlState::NUMERIC_VALUE_OUT_OF_RANGE,
        "value overflows numeric format",
    )
    .with_detail("In walrelay a numeric has at most 38 digits.")
}

pub fn division_by_zero() -> PgError {
    PgError::new(SqlState::DIVISION_BY_ZERO, "division by zero")
}

fn shifted(units: i128, digits: u32) -> Option<i128> {
    units.checked_mul(10i128.checked_pow(digits)?)
}

impl From<i128> for Numeric {
    fn from(units: i128) -> Numeric {
        Numeric { units, scale: 0 }
    }
}

impl Numeric {
    pub fn new(units: i128, scale: u32) -> Numeric {
        Numeric { units, scale }
    }

    /// For any scale, also a negative one, and `None` for units that have overflowed.
    fn checked(units: Option<i128>, scale: i64) -> PgResult<Numeric> {
        let digits = u32::try_from(scale.unsigned_abs())
            .ok()
            .filter(|&n| n <= MAX_SCALE);
        let numeric = units.zip(digits).and_then(|(units, digits)| match scale {
            0.. => Some(Numeric::new(units, digits)),
            _ => shifted(units, digits).map(Numeric::from),
        });
        numeric
            .filter(|numeric| numeric.units != i128::MIN)
            .ok_or_else(overflow)
    }

    /// `None` if `text` is not a number.
    pub fn parse(text: &str) -> Option<PgResult<Numeric>> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let exponent: i32 = exponent.parse().ok()?;
        let unsigned = mantissa.strip_prefix(['+', '-']).unwrap_or(mantissa);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let mut digits = whole.bytes().chain(fraction.bytes());
        if unsigned.is_empty() || unsigned == "." || !digits.clone().all(|b| b.is_ascii_digit()) {
            return None;
        }
        let sign = if mantissa.starts_with('-') { -1 } else { 1 };
        let units = digits.try_fold(0, |units, digit| {
            shifted(units, 1)?.checked_add(sign * i128::from(digit - b'0'))
        });
        Some(Numeric::checked(
            units,
            fraction.len() as i64 - i64::from(exponent),
        ))
    }

    /// With `digits` significant digits, less trailing zeros.
    pub fn from_float(value: f64, digits: usize) -> PgResult<Numeric> {
        let text = format!("{value:.0$e}", digits - 1);
        let (mantissa, exponent) = text.split_once('e').ok_or_else(overflow)?;
        let text = format!("{}e{exponent}", mantissa.trim_end_matches('0'));
        Numeric::parse(&text).ok_or_else(overflow)?
    }

    pub fn to_float(self) -> f64 {
        self.to_string().parse().unwrap_or(f64::NAN)
    }

    fn is_negative(self) -> bool {
        self.units < 0
    }

    pub fn negate(self) -> Numeric {
        Numeric::new(-self.units, self.scale)
    }

    /// The digits before the point, and those after it.
    fn split(self) -> (i128, i128) {
        let one = 10i128.pow(self.scale);
        (self.units / one, self.units % one)
    }

    pub fn truncate(self) -> i128 {
        self.split().0
    }

    pub fn floor(self) -> i128 {
        self.units.div_euclid(10i128.pow(self.scale))
    }

    /// The nearest integer, halves away from zero.
    pub fn round(self) -> i128 {
        let (whole, fraction) = self.split();
        let away = 2 * fraction.unsigned_abs() >= 10u128.pow(self.scale);
        whole + i128::from(away) * fraction.signum()
    }

    pub fn round_to(self, scale: i64) -> PgResult<Numeric> {
        let dropped = i64::from(self.scale) - scale;
        let units = match u32::try_from(dropped) {
            Ok(dropped @ ..=MAX_SCALE) => Some(Numeric::new(self.units, dropped).round()),
            Ok(_) => return Ok(Numeric::from(0)),
            Err(_) => u32::try_from(-dropped)
                .ok()
                .and_then(|more| shifted(self.units, more)),
        };
        Numeric::checked(units, scale)
    }

    /// The units of both at the larger scale, and that scale.
    fn align(self, other: Numeric) -> PgResult<(i128, i128, i64)> {
        let scale = i64::from(self.scale.max(other.scale));
        Ok((
            self.round_to(scale)?.units,
            other.round_to(scale)?.units,
            scale,
        ))
    }

    pub fn plus(self, other: Numeric) -> PgResult<Numeric> {
        let (a, b, scale) = self.align(other)?;
        Numeric::checked(a.checked_add(b), scale)
    }

    pub fn times(self, other: Numeric) -> PgResult<Numeric> {
        Numeric::checked(
            self.units.checked_mul(other.units),
            (self.scale + other.scale).into(),
        )
    }

    pub fn modulo(self, other: Numeric) -> PgResult<Numeric> {
        let (a, b, scale) = self.align(other)?;
        Numeric::checked(Some(a.checked_rem(b).ok_or_else(division_by_zero)?), scale)
    }

    pub fn divided_by(self, other: Numeric) -> PgResult<Numeric> {
        if other.units == 0 {
            return Err(division_by_zero());
        }
        let ((weight, digits), (other_weight, other_digits)) = (self.groups(), other.groups());
        let weight = weight - other_weight - i32::from(digits.first() <= other_digits.first());
        let significant = (QUOTIENT_DIGITS - 4 * weight).clamp(0, MAX_SCALE as i32) as u32;
        let scale = significant.max(self.scale).max(other.scale);
        // Long division, since the dividend at full scale would overflow where the quotient fits.
        let (a, b) = (self.units.abs(), other.units.abs());
        let steps = (self.scale..scale + other.scale).try_fold((a / b, a % b), |(q, r), _| {
            let r = shifted(r, 1)?;
            Some((shifted(q, 1)?.checked_add(r / b)?, r % b))
        });
        let sign = self.units.signum() * other.units.signum();
        let units = steps.and_then(|(q, r)| Some(q.checked_add((r >= b - r).into())? * sign));
        Numeric::checked(units, scale.into())
    }

    pub fn compare(self, other: Numeric) -> Ordering {
        let scale = self.scale.max(other.scale);
        let key = |n: Numeric| (n.split().0, n.split().1 * 10i128.pow(scale - n.scale));
        key(self).cmp(&key(other))
    }

    /// The digits in base 10,000 without zeros at either end, and the power of the first.
    fn groups(self) -> (i32, Vec<u16>) {
        let scale = self.scale as usize;
        let mut text = self.units.unsigned_abs().to_string().into_bytes();
        text.resize(text.len() + scale.next_multiple_of(4) - scale, b'0');
        let group = |digits: &[u8]| digits.iter().fold(0, |n, d| n * 10 + u16::from(d - b'0'));
        let mut groups: Vec<u16> = text.rchunks(4).rev().map(group).collect();
        let weight = groups.len() as i32 - 1 - scale.div_ceil(4) as i32;
        while groups.pop_if(|group| *group == 0).is_some() {}
        (if groups.is_empty() { 0 } else { weight }, groups)
    }

    pub fn write_binary(self, out: &mut BytesMut) {
        let (weight, groups) = self.groups();
        let sign = if self.is_negative() { NEGATIVE } else { 0 };
        let header = [groups.len() as u16, weight as u16, sign, self.scale as u16];
        header
            .into_iter()
            .chain(groups)
            .for_each(|word| out.put_u16(word));
    }

    /// `None` if the bytes are not a finite number that fits.
    pub fn read_binary(fields: &mut Reader<'_>) -> Option<Numeric> {
        let mut word = || fields.be_u16().ok();
        let (count, weight, sign, scale) = (word()?, word()? as i16, word()?, word()?);
        let units = (0..count).try_fold(0, |units, _| {
            shifted(units, 4)?.checked_add(word().filter(|&group| group < 10_000)?.into())
        });
        let exact = Numeric::checked(units, 4 * (i64::from(count) - 1 - i64::from(weight)));
        let value = exact.ok()?.round_to(scale.into()).ok()?;
        match sign {
            0 => Some(value),
            NEGATIVE => Some(value.negate()),
            _ => None,
        }
    }
}

impl fmt::Display for Numeric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (whole, fraction) = self.split();
        let sign = if self.is_negative() { "-" } else { "" };
        write!(f, "{sign}{}", whole.unsigned_abs())?;
        match self.scale as usize {
            0 => Ok(()),
            width => write!(f, ".{:0width$}", fraction.unsigned_abs()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn text_and_binary_forms_read_back(units: i64, scale in 0..30u32) {
            let text = Numeric::new(units.into(), scale).to_string();
            let mut bytes = BytesMut::new();
            Numeric::parse(&text).unwrap().unwrap().write_binary(&mut bytes);
            let read = Numeric::read_binary(&mut Reader::new(&bytes)).unwrap();
            proptest::prop_assert_eq!(read.to_string(), text);
        }

        #[test]
        fn extremes_fail_without_panic(a: i128, b: i128, s in 0..=MAX_SCALE, t in 0..=MAX_SCALE) {
            let (a, b) = (Numeric::new(a, s), Numeric::new(b, t));
            let _ = (a.plus(b), a.times(b), a.divided_by(b), a.modulo(b), a.round_to(-3));
            proptest::prop_assert_eq!(a.compare(b), b.compare(a).reverse());
        }
    }
}
