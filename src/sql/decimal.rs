//! SQL's `numeric`: exact numbers of up to 38 digits, which round and divide as PostgreSQL's do.
//!
//! Only input and arithmetic are here. A number is printed and sent as a stored [`Numeric`].

use std::cmp::Ordering;

use walrelay_values::Numeric;
use walrelay_wire::{PgError, PgResult, Reader, SqlState};

const MAX_SCALE: u32 = 38;
/// A quotient has at least this many significant digits.
const QUOTIENT_DIGITS: i32 = 16;
const NEGATIVE: u16 = 0x4000;

/// `units` times ten to the power of minus `scale`.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(8))]
pub struct Decimal {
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

impl From<i128> for Decimal {
    fn from(units: i128) -> Decimal {
        Decimal { units, scale: 0 }
    }
}

impl Decimal {
    pub fn new(units: i128, scale: u32) -> Decimal {
        Decimal { units, scale }
    }

    /// Fails if the number does not fit. `scale` may be negative, and `units` is `None` if the
    /// caller's arithmetic has overflowed.
    fn checked(units: Option<i128>, scale: i64) -> PgResult<Decimal> {
        let digits = u32::try_from(scale.unsigned_abs())
            .ok()
            .filter(|&n| n <= MAX_SCALE);
        let numeric = units.zip(digits).and_then(|(units, digits)| match scale {
            0.. => Some(Decimal::new(units, digits)),
            _ => shifted(units, digits).map(Decimal::from),
        });
        numeric
            .filter(|numeric| numeric.units != i128::MIN)
            .ok_or_else(overflow)
    }

    /// `None` if `text` is not a number.
    pub fn parse(text: &str) -> Option<PgResult<Decimal>> {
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
        Some(Decimal::checked(
            units,
            fraction.len() as i64 - i64::from(exponent),
        ))
    }

    /// With `digits` significant digits, less trailing zeros.
    pub fn from_float(value: f64, digits: usize) -> PgResult<Decimal> {
        let text = format!("{value:.0$e}", digits - 1);
        let (mantissa, exponent) = text.split_once('e').ok_or_else(overflow)?;
        let text = format!("{}e{exponent}", mantissa.trim_end_matches('0'));
        Decimal::parse(&text).ok_or_else(overflow)?
    }

    pub fn text(self) -> Vec<u8> {
        let mut text = Vec::new();
        self.stored(|n| n.text(&mut text));
        text
    }

    pub fn binary(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.stored(|n| n.binary(&mut bytes));
        bytes
    }

    pub fn to_float(self) -> f64 {
        self.stored(|n| n.to_float()).unwrap_or(f64::NAN)
    }

    pub fn negate(self) -> Decimal {
        Decimal::new(-self.units, self.scale)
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

    pub fn round_to(self, scale: i64) -> PgResult<Decimal> {
        let dropped = i64::from(self.scale) - scale;
        let units = match u32::try_from(dropped) {
            Ok(dropped @ ..=MAX_SCALE) => Some(Decimal::new(self.units, dropped).round()),
            Ok(_) => return Ok(Decimal::from(0)),
            Err(_) => u32::try_from(-dropped)
                .ok()
                .and_then(|more| shifted(self.units, more)),
        };
        Decimal::checked(units, scale)
    }

    /// The units of both at the larger scale, and that scale.
    fn align(self, other: Decimal) -> PgResult<(i128, i128, i64)> {
        let scale = i64::from(self.scale.max(other.scale));
        Ok((
            self.round_to(scale)?.units,
            other.round_to(scale)?.units,
            scale,
        ))
    }

    pub fn plus(self, other: Decimal) -> PgResult<Decimal> {
        let (a, b, scale) = self.align(other)?;
        Decimal::checked(a.checked_add(b), scale)
    }

    pub fn times(self, other: Decimal) -> PgResult<Decimal> {
        Decimal::checked(
            self.units.checked_mul(other.units),
            (self.scale + other.scale).into(),
        )
    }

    pub fn modulo(self, other: Decimal) -> PgResult<Decimal> {
        let (a, b, scale) = self.align(other)?;
        Decimal::checked(Some(a.checked_rem(b).ok_or_else(division_by_zero)?), scale)
    }

    pub fn divided_by(self, other: Decimal) -> PgResult<Decimal> {
        if other.units == 0 {
            return Err(division_by_zero());
        }
        let [ours, theirs] = [self, other].map(|number| number.stored(|n| n.leading()));
        let weight = i32::from(ours.0 - theirs.0) - i32::from(ours.1 <= theirs.1);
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
        Decimal::checked(units, scale.into())
    }

    pub fn compare(self, other: Decimal) -> Ordering {
        let scale = self.scale.max(other.scale);
        let key = |n: Decimal| (n.split().0, n.split().1 * 10i128.pow(scale - n.scale));
        key(self).cmp(&key(other))
    }

    /// Calls `with` with this number in PostgreSQL's stored form.
    fn stored<T>(self, with: impl FnOnce(Numeric<'_>) -> T) -> T {
        let stored = Numeric::store(self.units, self.scale as u8);
        with(Numeric::parse(&stored).expect("it was just stored"))
    }

    /// `None` if the bytes are not a finite number that fits.
    pub fn read_binary(fields: &mut Reader<'_>) -> Option<Decimal> {
        let mut word = || fields.be_u16().ok();
        let (count, weight, sign, scale) = (word()?, word()? as i16, word()?, word()?);
        let units = (0..count).try_fold(0, |units, _| {
            shifted(units, 4)?.checked_add(word().filter(|&group| group < 10_000)?.into())
        });
        let exact = Decimal::checked(units, 4 * (i64::from(count) - 1 - i64::from(weight)));
        let value = exact.ok()?.round_to(scale.into()).ok()?;
        match sign {
            0 => Some(value),
            NEGATIVE => Some(value.negate()),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn text_and_binary_forms_read_back(units: i64, scale in 0..30u32) {
            let text = Decimal::new(units.into(), scale).text();
            let bytes = Decimal::parse(str::from_utf8(&text).unwrap()).unwrap().unwrap().binary();
            let read = Decimal::read_binary(&mut Reader::new(&bytes)).unwrap();
            proptest::prop_assert_eq!(read.text(), text);
            proptest::prop_assert_eq!((read.units, read.scale), (units.into(), scale));
        }

        #[test]
        fn extremes_fail_without_panic(a: i128, b: i128, s in 0..=MAX_SCALE, t in 0..=MAX_SCALE) {
            let (a, b) = (Decimal::new(a, s), Decimal::new(b, t));
            let _ = (a.plus(b), a.times(b), a.divided_by(b), a.modulo(b), a.round_to(-3));
            proptest::prop_assert_eq!(a.compare(b), b.compare(a).reverse());
        }
    }
}
