//! Floating-point numbers: the shortest text that reads back exactly, or a fixed number of digits
//! when extra_float_digits is not positive.

use std::fmt::LowerExp;
use std::io::Write;
use std::str::FromStr;

use crate::{OutputSettings, Put};

pub(crate) trait Float: ryu::Float + LowerExp + FromStr + PartialEq + Into<f64> {
    /// How many decimal digits always survive; exponents are used from this one on.
    const DIGITS: i32;
    const MANTISSA_BITS: u32;
}

impl Float for f32 {
    const DIGITS: i32 = 6;
    const MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS;
}

impl Float for f64 {
    const DIGITS: i32 = 15;
    const MANTISSA_BITS: u32 = f64::MANTISSA_DIGITS;
}

pub fn float4(value: f32, settings: &OutputSettings, out: &mut Vec<u8>) {
    put(value, settings.extra_float_digits, out);
}

pub fn float8(value: f64, settings: &OutputSettings, out: &mut Vec<u8>) {
    put(value, settings.extra_float_digits, out);
}

pub(crate) fn shortest_float4(value: f32, out: &mut Vec<u8>) {
    put(value, 1, out);
}

/// As C's `%.15g`.
pub(crate) fn fifteen_digits(value: f64, out: &mut Vec<u8>) {
    put(value, 0, out);
}

#[inline]
fn put<F: Float>(value: F, extra_digits: i8, out: &mut Vec<u8>) {
    let wide: f64 = value.into();
    if wide.is_nan() {
        return out.put("NaN");
    }
    let sign = if wide.is_sign_negative() { "-" } else { "" };
    if wide.is_infinite() || wide == 0.0 {
        out.put(sign);
        return out.put(if wide == 0.0 { "0" } else { "Infinity" });
    }
    if extra_digits <= 0 {
        let digits = (F::DIGITS + i32::from(extra_digits)).max(1);
        out.put(sign);
        return Decimal::rounded(value, digits).0.put(digits, out);
    }
    let mut buffer = ryu::Buffer::new();
    let text = buffer.format_finite(value);
    if (1e-3..10f64.powi(F::DIGITS - 1)).contains(&wide.abs()) {
        return out.put(text.strip_suffix(".0").unwrap_or(text));
    }
    let mut decimal = Decimal::parse(text.as_bytes());
    if decimal.is_halfway(value) {
        // It reads back only by rounding to even, which PostgreSQL does not rely on.
        let mut longer = (1..=17).map(|digits| Decimal::rounded(value, digits));
        let exact = longer.find(|(decimal, exact)| *exact && !decimal.is_halfway(value));
        decimal = exact.map_or(decimal, |(decimal, _)| decimal);
    }
    out.put(sign);
    decimal.put(F::DIGITS, out);
}

/// A magnitude of `digits` times ten to the `exponent`, where `digits` does not end in zero.
#[derive(Clone, Copy)]
pub(crate) struct Decimal {
    digits: u64,
    exponent: i32,
}

impl Decimal {
    /// Reads a number other than zero, as ryu or the standard library print it.
    fn parse(text: &[u8]) -> Decimal {
        let (mut digits, mut exponent, mut step) = (0, 0, 0);
        for (at, &byte) in text.iter().enumerate() {
            match byte {
                b'0'..=b'9' => {
                    digits = digits * 10 + u64::from(byte - b'0');
                    exponent -= step;
                }
                b'.' => step = 1,
                b'e' => {
                    let power = str::from_utf8(&text[at + 1..]).ok();
                    exponent += power.and_then(|power| power.parse().ok()).unwrap_or(0);
                    break;
                }
                _ => {}
            }
        }
        Decimal::new(digits, exponent)
    }

    fn new(mut digits: u64, mut exponent: i32) -> Decimal {
        while digits >= 10 && digits.is_multiple_of(10) {
            (digits, exponent) = (digits / 10, exponent + 1);
        }
        Decimal { digits, exponent }
    }

    /// The shortest that reads back as `value`, which is finite and not zero.
    pub fn shortest(value: f64) -> Decimal {
        Decimal::parse(ryu::Buffer::new().format_finite(value).as_bytes())
    }

    /// The power of ten that its first digit stands for.
    pub fn power(self) -> i32 {
        self.exponent + self.digits.checked_ilog10().unwrap_or(0) as i32
    }

    /// Its digits, and [`Decimal::power`].
    pub fn scientific(self) -> (Vec<u8>, i32) {
        (self.digits.to_string().into_bytes(), self.power())
    }

    /// The nearest multiple of ten to the `power`, and of two such the even one. That must not be
    /// zero.
    pub fn to_power(self, power: i32) -> Decimal {
        let Ok(dropped) = u32::try_from(power - self.exponent) else {
            return self;
        };
        let unit = 10u64.pow(dropped);
        let (kept, rest) = (self.digits / unit, self.digits % unit);
        Decimal::new(kept + u64::from(2 * rest + kept % 2 > unit), power)
    }

    /// The nearest number of so many digits, and whether it reads back as `value`.
    pub fn rounded<F: Float>(value: F, digits: i32) -> (Decimal, bool) {
        let mut buffer = [0; 32];
        let mut free = &mut buffer[..];
        write!(free, "{value:.*e}", digits as usize - 1).expect("17 digits and an exponent fit");
        let unused = free.len();
        let text = &buffer[..buffer.len() - unused];
        let read_back = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
        (Decimal::parse(text), read_back == Some(value))
    }

    /// Whether this number, which is close to `value`, lies just between it and the next float.
    fn is_halfway<F: Float>(self, value: F) -> bool {
        // Halfway points of smaller numbers are fractions that are longer than the number itself,
        // and higher powers of five do not divide any mantissa.
        let Ok(power @ 0..=23) = u32::try_from(self.exponent) else {
            return false;
        };
        let wide: f64 = value.into();
        let mantissa = (wide.to_bits() << 11 | 1 << 63) >> (64 - F::MANTISSA_BITS);
        let odd_part = u128::from(self.digits >> self.digits.trailing_zeros()) * 5u128.pow(power);
        odd_part.abs_diff(2 * u128::from(mantissa)) == 1
    }

    /// Appends it as C's `%g` does, with an exponent from ten to the `limit` on.
    fn put(self, limit: i32, out: &mut Vec<u8>) {
        self.put_as(!(-4..limit).contains(&self.power()), out);
    }

    /// Appends it without an exponent.
    pub fn put_plain(self, out: &mut Vec<u8>) {
        self.put_as(false, out);
    }

    fn put_as(self, scientific: bool, out: &mut Vec<u8>) {
        let mut buffer = itoa::Buffer::new();
        let (digits, leading) = (buffer.format(self.digits), self.power());
        if leading < 0 && !scientific {
            out.put("0.");
            return out.put_padded(self.digits, -self.exponent as usize);
        }
        let whole = if scientific { 1 } else { leading as usize + 1 };
        let (before, after) = digits.split_at(whole.min(digits.len()));
        out.put(before);
        out.resize(out.len() + whole - before.len(), b'0');
        if !after.is_empty() {
            out.push(b'.');
            out.put(after);
        }
        if scientific {
            out.put(if leading < 0 { "e-" } else { "e+" });
            out.put_padded(leading.unsigned_abs().into(), 2);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notation_and_digits_are_postgresqls() {
        for (value, extra_digits, expected) in [
            (1e23, 1, "9.999999999999999e+22"),
            (1e15, 1, "1e+15"),
            (1e14, 1, "100000000000000"),
            (-0.0001, 1, "-0.0001"),
            (0.00001, 1, "1e-05"),
            (-0.0, 1, "-0"),
            (12.0, 1, "12"),
            (0.1 + 0.2, 0, "0.3"),
            (1250.0, -13, "1.2e+03"),
        ] {
            let mut out = Vec::new();
            put::<f64>(value, extra_digits, &mut out);
            assert_eq!(String::from_utf8(out).unwrap(), expected);
        }
    }
}
