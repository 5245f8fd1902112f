//! `numeric`: digits in base 10,000 behind a short or a long header.

use std::cmp::Ordering;

use crate::Put;
use walrelay_wire::{Reader, Truncated};

const BASE: i64 = 10_000;
const MAX_SCALE: u16 = 0x3FFF;

const POSITIVE: u16 = 0x0000;
const NEGATIVE: u16 = 0x4000;
const SHORT: u16 = 0x8000;
const NAN: u16 = 0xC000;
const INFINITY: u16 = 0xD000;
const MINUS_INFINITY: u16 = 0xF000;

/// A stored number, which has no zero as its first or last digit.
#[derive(Clone, Copy, Debug)]
pub struct Numeric<'a> {
    sign: u16,
    /// The power of 10,000 of the first digit.
    weight: i16,
    /// How many decimal places are shown.
    scale: u16,
    digits: &'a [[u8; 2]],
}

impl<'a> Numeric<'a> {
    #[inline]
    pub fn parse(stored: &'a [u8]) -> Result<Numeric<'a>, Truncated> {
        let mut reader = Reader::new(stored);
        let header = reader.u16()?;
        let short_scale = header >> 7 & 0x3F;
        let (sign, weight, scale) = match header & 0xC000 {
            // The scale means nothing here, but PostgreSQL sends these bits.
            NAN => (header & 0xF000, 0, short_scale),
            SHORT => (
                header << 1 & NEGATIVE,
                (header as i16) << 9 >> 9,
                short_scale,
            ),
            sign => (sign, reader.i16()?, header & MAX_SCALE),
        };
        let digits = reader.rest().as_chunks().0;
        Ok(Numeric {
            sign,
            weight,
            scale,
            digits,
        })
    }

    /// The power of 10,000 of the first digit, and that digit.
    pub fn leading(&self) -> (i16, u16) {
        (self.weight, self.digit(self.weight.into()))
    }

    /// The digit for a power of 10,000.
    #[inline]
    fn digit(&self, power: i32) -> u16 {
        let index = usize::try_from(i32::from(self.weight) - power).ok();
        let digit = index.and_then(|index| self.digits.get(index));
        digit.map_or(0, |&digit| u16::from_le_bytes(digit))
    }

    /// Appends the number as `numeric_out` prints it.
    pub fn text(&self, out: &mut Vec<u8>) {
        let four = |digit: u16| [1000, 100, 10, 1].map(|unit| b'0' + (digit / unit % 10) as u8);
        match self.sign {
            POSITIVE => {}
            NEGATIVE => out.push(b'-'),
            INFINITY => return out.put("Infinity"),
            MINUS_INFINITY => return out.put("-Infinity"),
            _ => return out.put("NaN"),
        }
        let top = i32::from(self.weight.max(0));
        out.put_decimal(self.digit(top));
        for power in (0..top).rev() {
            out.put(four(self.digit(power)));
        }
        if self.scale > 0 {
            out.push(b'.');
            let end = out.len() + usize::from(self.scale);
            for place in 1..=self.scale.div_ceil(4) {
                out.put(four(self.digit(-i32::from(place))));
            }
            out.truncate(end);
        }
    }

    /// Appends the number as `numeric_send` does.
    pub fn binary(&self, out: &mut Vec<u8>) {
        let header = [
            self.digits.len() as u16,
            self.weight as u16,
            self.sign,
            self.scale,
        ];
        out.extend(header.into_iter().flat_map(u16::to_be_bytes));
        out.extend(self.digits.iter().flat_map(|&[low, high]| [high, low]));
    }

    /// PostgreSQL's order, in which NaN equals itself and is above all else.
    pub fn compare(&self, other: &Numeric<'_>) -> Ordering {
        let magnitudes = || {
            let value = |digit: &[u8; 2]| u16::from_le_bytes(*digit);
            let (ours, theirs) = (
                self.digits.iter().map(value),
                other.digits.iter().map(value),
            );
            self.weight
                .cmp(&other.weight)
                .then_with(|| ours.cmp(theirs))
        };
        match (self.outline(), other.outline()) {
            (1.0, 1.0) => magnitudes(),
            (-1.0, -1.0) => magnitudes().reverse(),
            (ours, theirs) => ours.total_cmp(&theirs),
        }
    }

    pub fn negated(mut self) -> Numeric<'a> {
        self.sign = match self.sign {
            POSITIVE => NEGATIVE,
            NEGATIVE => POSITIVE,
            INFINITY => MINUS_INFINITY,
            MINUS_INFINITY => INFINITY,
            _ => NAN,
        };
        self
    }

    pub fn abs(self) -> Numeric<'a> {
        if self.signum() < 0 {
            self.negated()
        } else {
            self
        }
    }

    /// The nearest float, unless the number is too large or too small for one.
    pub fn to_float(&self) -> Option<f64> {
        let mut text = Vec::new();
        self.text(&mut text);
        let float: f64 = str::from_utf8(&text).ok()?.parse().ok()?;
        (self.digits.is_empty() || (float.is_finite() && float != 0.0)).then_some(float)
    }

    /// The stored form of the sum, or `None` if it is too large.
    pub fn sum(&self, other: &Numeric<'_>) -> Option<Vec<u8>> {
        if self.sign >= NAN || other.sign >= NAN {
            return Some(special(self.outline() + other.outline()));
        }
        let lowest = self.lowest_power().min(other.lowest_power());
        let term = |number: &Numeric<'_>, power| number.signum() * i64::from(number.digit(power));
        let powers = lowest..=self.weight.max(other.weight).into();
        let columns = powers.map(|power| term(self, power) + term(other, power));
        finite(columns.collect(), lowest, self.scale.max(other.scale))
    }

    /// The stored form of the product, or `None` if it has too many digits.
    pub fn product(&self, other: &Numeric<'_>) -> Option<Vec<u8>> {
        if self.sign >= NAN || other.sign >= NAN {
            return Some(special(self.outline() * other.outline()));
        }
        let value = |digit: &[u8; 2]| i64::from(u16::from_le_bytes(*digit));
        let sign = self.signum() * other.signum();
        let mut columns = vec![0; self.digits.len() + other.digits.len()];
        for (place, ours) in self.digits.iter().rev().map(value).enumerate() {
            for (column, theirs) in columns[place..].iter_mut().zip(other.digits.iter().rev()) {
                *column += sign * ours * value(theirs);
            }
        }
        finite(
            columns,
            self.lowest_power() + other.lowest_power(),
            self.scale + other.scale,
        )
    }

    fn lowest_power(&self) -> i32 {
        i32::from(self.weight) + 1 - self.digits.len() as i32
    }

    fn signum(&self) -> i64 {
        self.outline().clamp(-1.0, 1.0) as i64
    }

    /// -1, 0 or 1 for a finite number, and otherwise the same infinity or NaN as a float.
    fn outline(&self) -> f64 {
        match self.sign {
            POSITIVE | NEGATIVE if self.digits.is_empty() => 0.0,
            POSITIVE => 1.0,
            NEGATIVE => -1.0,
            INFINITY => f64::INFINITY,
            MINUS_INFINITY => f64::NEG_INFINITY,
            _ => f64::NAN,
        }
    }

    pub fn stored(&self) -> Vec<u8> {
        if self.sign >= NAN {
            return special(self.outline());
        }
        let header = [self.sign | self.scale, self.weight as u16].map(u16::to_le_bytes);
        [&header, self.digits].concat().into_flattened()
    }

    /// The stored form of `units` times ten to the power of minus `scale`.
    pub fn store(units: i128, scale: u8) -> Vec<u8> {
        let (base, scale) = (i128::from(BASE), u16::from(scale));
        let padding = 10i64.pow((scale.next_multiple_of(4) - scale).into());
        let rests =
            std::iter::successors(Some(units), |rest| Some(rest / base).filter(|&n| n != 0));
        let columns = rests.map(|rest| (rest % base) as i64 * padding);
        finite(columns.collect(), -i32::from(scale.div_ceil(4)), scale).expect("any i128 fits")
    }
}

/// The stored form of an infinity or NaN.
fn special(value: f64) -> Vec<u8> {
    let sign = match value {
        f64::INFINITY => INFINITY,
        f64::NEG_INFINITY => MINUS_INFINITY,
        _ => NAN,
    };
    sign.to_le_bytes().into()
}

/// The stored form of the sum of `columns[i]` times 10,000 to the power of `lowest + i`. The highest
/// column that is not zero must have the sign of the sum.
fn finite(columns: Vec<i64>, lowest: i32, scale: u16) -> Option<Vec<u8>> {
    let sign = columns
        .iter()
        .rfind(|&&column| column != 0)
        .map_or(1, |column| column.signum());
    let (mut digits, mut carry) = (Vec::new(), 0);
    while digits.len() < columns.len() || carry > 0 {
        carry += sign * columns.get(digits.len()).unwrap_or(&0);
        digits.push((carry.rem_euclid(BASE) as u16).to_le_bytes());
        carry = carry.div_euclid(BASE);
    }
    while digits.pop_if(|digit| *digit == [0, 0]).is_some() {}
    let weight = match digits.len() {
        0 => 0,
        count => i16::try_from(lowest + count as i32 - 1).ok()?,
    };
    digits.reverse();
    while digits.pop_if(|digit| *digit == [0, 0]).is_some() {}
    let sign = if sign < 0 { NEGATIVE } else { POSITIVE };
    (scale <= MAX_SCALE).then(|| {
        Numeric {
            sign,
            weight,
            scale,
            digits: &digits,
        }
        .stored()
    })
}
