//! Decompression of stored values and page images: pglz, LZ4 blocks and Zstandard.
//!
//! The expected size always comes with the data. Output of any other size is an error.

use walrelay_wire::{PgError, PgResult, SqlState};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Pglz,
    Lz4,
    Zstd,
}

impl Method {
    fn name(self) -> &'static str {
        match self {
            Method::Pglz => "pglz",
            Method::Lz4 => "lz4",
            Method::Zstd => "zstd",
        }
    }

    /// An upper bound on the bytes of output that one byte of input can produce.
    fn max_ratio(self) -> usize {
        match self {
            Method::Pglz => 92,
            Method::Lz4 => 256,
            Method::Zstd => 1 << 16,
        }
    }

    /// Appends to `out` the `size` bytes that `input` expands to.
    pub fn decompress(self, input: &[u8], size: usize, out: &mut Vec<u8>) -> PgResult<()> {
        let start = out.len();
        if size <= input.len().saturating_mul(self.max_ratio()) {
            out.resize(start + size, 0);
            let room = &mut out[start..];
            let produced = match self {
                Method::Pglz => pglz(input, room),
                Method::Lz4 => lz4_flex::block::decompress_into(input, room).ok(),
                Method::Zstd => zstd::bulk::decompress_to_buffer(input, room).ok(),
            };
            if produced == Some(size) {
                return Ok(());
            }
            out.truncate(start);
        }
        let message = format!("compressed {} data is corrupt", self.name());
        Err(PgError::new(SqlState::DATA_CORRUPTED, message))
    }
}

/// A control byte announces eight items, lowest bit first: 0 is a literal byte, and 1 is a copy
/// of earlier output with a 12-bit distance and a 4-bit length, which a third byte can extend.
fn pglz(mut input: &[u8], out: &mut [u8]) -> Option<usize> {
    let mut at = 0;
    while let Some(&control) = input.split_off_first() {
        for item in 0..8 {
            let Some(&first) = input.split_off_first() else {
                break;
            };
            if control >> item & 1 == 0 {
                *out.get_mut(at)? = first;
                at += 1;
                continue;
            }
            let distance = usize::from(first >> 4) << 8 | usize::from(*input.split_off_first()?);
            let mut len = usize::from(first & 0x0f) + 3;
            if len == 18 {
                len += usize::from(*input.split_off_first()?);
            }
            let (from, end) = (at.checked_sub(distance)?, at + len);
            if distance == 0 || end > out.len() {
                return None;
            }
            // A copy that overlaps its own output repeats a pattern, which doubles each round.
            while at < end {
                let step = (at - from).min(end - at);
                out.copy_within(from..from + step, at);
                at += step;
            }
        }
    }
    Some(at)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn expand(method: Method, input: &[u8], size: usize) -> PgResult<Vec<u8>> {
        let mut out = b">".to_vec();
        method.decompress(input, size, &mut out)?;
        Ok(out.split_off(1))
    }

    #[test]
    fn pglz_repeats_an_overlapping_pattern() {
        let input = [0b1000, b'a', b'b', b'c', 0x0f, 3, 3, b'!'];
        assert_eq!(
            expand(Method::Pglz, &input, 25).unwrap(),
            format!("{}!", "abc".repeat(8)).as_bytes()
        );
        assert!(expand(Method::Pglz, &input, 24).is_err());
        assert!(expand(Method::Pglz, &input, 26).is_err());
    }

    #[test]
    fn an_impossible_size_is_refused_before_any_allocation() {
        let mut out = Vec::new();
        assert!(Method::Lz4.decompress(b"abc", 1 << 30, &mut out).is_err());
        assert_eq!(out.capacity(), 0);
    }

    proptest! {
        #[test]
        fn libraries_round_trip(data in prop::collection::vec(0..4u8, 1..3000)) {
            let lz4 = lz4_flex::block::compress(&data);
            prop_assert_eq!(&expand(Method::Lz4, &lz4, data.len()).unwrap(), &data);
            let zstd = zstd::bulk::compress(&data, 1).unwrap();
            prop_assert_eq!(&expand(Method::Zstd, &zstd, data.len()).unwrap(), &data);
        }

        #[test]
        fn noise_gives_the_size_or_an_error(noise: Vec<u8>, size in 0..200usize) {
            for method in [Method::Pglz, Method::Lz4, Method::Zstd] {
                if let Ok(out) = expand(method, &noise, size) {
                    prop_assert_eq!(out.len(), size);
                }
            }
        }
    }
}
