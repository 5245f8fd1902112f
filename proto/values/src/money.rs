//! The text of `money`, in a format that is worked out from two amounts that a server printed.

use crate::Put;

/// What a locale puts around and between the digits, in the server's encoding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MoneyFormat {
    /// What comes before and after the digits: of an amount that is not negative, and of one that is.
    around: [(Vec<u8>, Vec<u8>); 2],
    group_digits: usize,
    group_mark: Vec<u8>,
    decimals: u32,
    /// Empty without decimals.
    decimal_mark: Vec<u8>,
}

impl MoneyFormat {
    /// An amount with more digits than the longest group that PostgreSQL makes.
    pub const SAMPLE: i64 = 1_234_567;

    /// The format of the locales that need no sample.
    pub fn built_in(locale: &str) -> Option<MoneyFormat> {
        let language = locale.split('.').next()?.to_ascii_lowercase();
        (["c", "posix", "en_us"].contains(&&*language))
            .then(|| MoneyFormat::from_samples(b"$1,234,567.00", b"-$1,234,567.00"))?
    }

    /// From the texts of [`SAMPLE`](Self::SAMPLE) and of its negative. `None` unless the format
    /// prints just those.
    pub fn from_samples(positive: &[u8], negative: &[u8]) -> Option<MoneyFormat> {
        let split = |text: &[u8]| {
            let start = text.iter().position(u8::is_ascii_digit)?;
            let end = text.iter().rposition(u8::is_ascii_digit)? + 1;
            Some((text[..start].to_vec(), text[end..].to_vec()))
        };
        let around = [split(positive)?, split(negative)?];
        let number = &positive[around[0].0.len()..positive.len() - around[0].1.len()];
        let (whole, fraction) = number.split_at(number.iter().position(|&b| b == b'7')? + 1);
        let decimals = fraction.iter().filter(|&&byte| byte == b'0').count();
        let mut runs = whole.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        let format = MoneyFormat {
            around,
            group_digits: runs.next_back()?.len(),
            group_mark: runs.next_back()?.into(),
            decimals: u32::try_from(decimals).ok().filter(|&count| count <= 10)?,
            decimal_mark: fraction[..fraction.len() - decimals].into(),
        };
        let prints = |sign: i64, expected: &[u8]| {
            let mut text = Vec::new();
            format.put(sign * Self::SAMPLE * 10i64.pow(format.decimals), &mut text);
            text == expected
        };
        (prints(1, positive) && prints(-1, negative)).then_some(format)
    }

    /// `amount` is in the smallest unit.
    pub(crate) fn put(&self, amount: i64, out: &mut Vec<u8>) {
        let (before, after) = &self.around[usize::from(amount < 0)];
        let (amount, unit) = (amount.unsigned_abs(), 10u64.pow(self.decimals));
        out.put(before);
        let mut buffer = itoa::Buffer::new();
        let whole = buffer.format(amount / unit).as_bytes();
        for group in whole.rchunks(self.group_digits).rev() {
            out.put(group);
            out.put(&self.group_mark);
        }
        out.truncate(out.len() - self.group_mark.len());
        if self.decimals > 0 {
            out.put(&self.decimal_mark);
            out.put_padded(amount % unit, self.decimals as usize);
        }
        out.put(after);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_give_the_format() {
        for (positive, negative, expected) in [
            ("1.234.567,00 €", "-1.234.567,00 €", "-123,45 €"),
            ("¥123,4567", "¥-123,4567", "¥-1,2345"),
            ("D. 1 234 567.000", "(D. 1 234 567.000)", "(D. 12.345)"),
        ] {
            let format = MoneyFormat::from_samples(positive.as_bytes(), negative.as_bytes());
            let mut text = Vec::new();
            format.unwrap().put(-12345, &mut text);
            assert_eq!(text, expected.as_bytes());
        }
        for odd in ["", "7", "1234567", "1,234,567.01", "12,34.567"] {
            let odd = odd.as_bytes();
            assert_eq!(MoneyFormat::from_samples(odd, odd), None);
        }
    }
}
