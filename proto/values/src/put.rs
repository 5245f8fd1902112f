//! Appending numbers and quoted text to a buffer, without allocating.

use walrelay_wire::{Reader, Truncated};

pub(crate) const HEX: &[u8; 16] = b"0123456789abcdef";

pub trait Put {
    fn put(&mut self, bytes: impl AsRef<[u8]>);

    fn put_decimal(&mut self, value: impl itoa::Integer);

    /// In decimal, with zeros in front up to `width` digits.
    fn put_padded(&mut self, value: u64, width: usize);

    /// Two lower-case digits for each byte.
    fn put_hex(&mut self, bytes: &[u8]);

    /// What `write` appends, after its length as a big-endian 32-bit number.
    fn put_counted<E>(&mut self, write: impl FnOnce(&mut Self) -> Result<(), E>) -> Result<(), E>;
}

impl Put for Vec<u8> {
    #[inline]
    fn put(&mut self, bytes: impl AsRef<[u8]>) {
        self.extend_from_slice(bytes.as_ref());
    }

    #[inline]
    fn put_decimal(&mut self, value: impl itoa::Integer) {
        self.put(itoa::Buffer::new().format(value));
    }

    #[inline]
    fn put_padded(&mut self, value: u64, width: usize) {
        if width == 2 && value < 100 {
            return self.put([b'0' + value as u8 / 10, b'0' + value as u8 % 10]);
        }
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(value);
        self.resize(self.len() + width.saturating_sub(digits.len()), b'0');
        self.put(digits);
    }

    #[inline]
    fn put_hex(&mut self, bytes: &[u8]) {
        let digits = |&byte: &u8| [HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]];
        self.extend(bytes.iter().flat_map(digits));
    }

    #[inline]
    fn put_counted<E>(&mut self, write: impl FnOnce(&mut Self) -> Result<(), E>) -> Result<(), E> {
        self.put([0; 4]);
        let start = self.len();
        write(self)?;
        let len = (self.len() - start) as u32;
        self[start - 4..start].copy_from_slice(&len.to_be_bytes());
        Ok(())
    }
}

/// Puts `out[start..]` between two `quote`s, in place. A byte for which `escape` returns another
/// gets that one in front of it.
#[inline]
pub fn quote_tail(out: &mut Vec<u8>, start: usize, quote: u8, escape: impl Fn(u8) -> Option<u8>) {
    let mut read = out.len();
    let escapes = out[start..]
        .iter()
        .filter(|&&b| escape(b).is_some())
        .count();
    out.resize(read + escapes + 2, quote);
    let mut write = read + escapes + 1;
    while write > read + 1 {
        (read, write) = (read - 1, write - 1);
        let byte = out[read];
        out[write] = byte;
        if let Some(prefix) = escape(byte) {
            write -= 1;
            out[write] = prefix;
        }
    }
    out.copy_within(start..read, start + 1);
    out[start] = quote;
}

/// Copies `count` numbers of `N` bytes into network byte order.
#[inline]
pub(crate) fn swap<const N: usize>(
    reader: &mut Reader<'_>,
    count: usize,
    out: &mut Vec<u8>,
) -> Result<(), Truncated> {
    for _ in 0..count {
        let mut number = reader.array::<N>()?;
        number.reverse();
        out.put(number);
    }
    Ok(())
}

/// The C library's `isspace`, which unlike Rust's includes the vertical tab.
#[inline]
pub(crate) fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoting_touches_only_the_tail() {
        for (tail, quoted) in [("", "''"), ("ab", "'ab'"), ("'a''b'", r"'\'a\'\'b\''")] {
            let mut out = format!("it's {tail}").into_bytes();
            quote_tail(&mut out, 5, b'\'', |b| (b == b'\'').then_some(b'\\'));
            assert_eq!(out, format!("it's {quoted}").as_bytes());
        }
    }
}
