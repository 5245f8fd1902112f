//! `numeric`: digits in base 10,000 behind a short or a long header.

use std::cmp::Ordering;

use super::Put;
use crate::{Reader, Truncated};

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
            sign => (sign, reader.i16()?, header & 0x3FFF),
        };
        let digits = reader.rest().as_chunks().0;
        Ok(Numeric {
            sign,
            weight,
            scale,
            digits,
        })
    }

    /// The digit for a power of 10,000.
    #[inline]
    fn digit(&self, power: i32) -> u16 {
        let index = usize::try_from(i32::from(self.weight) - power).ok();
        let digit = index.and_then(|index| self.digits.get(index));
        digit.map_or(0, |&digit| u16::from_le_bytes(digit))
    }

    pub(super) fn text(&self, out: &mut Vec<u8>) {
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

    pub(super) fn binary(&self, out: &mut Vec<u8>) {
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
        let class = |number: &Numeric<'_>| match number.sign {
            MINUS_INFINITY => -2,
            POSITIVE | NEGATIVE if number.digits.is_empty() => 0,
            NEGATIVE => -1,
            POSITIVE => 1,
            INFINITY => 2,
            _ => 3,
        };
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
        match (class(self), class(other)) {
            (1, 1) => magnitudes(),
            (-1, -1) => magnitudes().reverse(),
            (ours, theirs) => ours.cmp(&theirs),
        }
    }

    /// The stored form of an integer.
    pub fn store(value: i64) -> Vec<u8> {
        let magnitude = value.unsigned_abs();
        let weight = magnitude.checked_ilog(10_000).unwrap_or(0);
        let mut words = vec![if value < 0 { NEGATIVE } else { POSITIVE }, weight as u16];
        words.extend(
            (0..=weight)
                .rev()
                .map(|n| (magnitude / 10_000u64.pow(n) % 10_000) as u16),
        );
        while words.len() > 2 && words.pop_if(|digit| *digit == 0).is_some() {}
        words.into_iter().flat_map(u16::to_le_bytes).collect()
    }
}
