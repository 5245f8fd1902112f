//! Which sequences of bytes are characters in each encoding, by PostgreSQL's rules.

use std::ops::RangeInclusive;

use super::Encoding;

/// What each byte of a character can be.
type Shape = &'static [RangeInclusive<u8>];

const HIGH: RangeInclusive<u8> = 0x80..=0xFF;
const EUC: RangeInclusive<u8> = 0xA1..=0xFE;
const DIGIT: RangeInclusive<u8> = b'0'..=b'9';
const GB: RangeInclusive<u8> = 0x81..=0xFE;
const FOLLOWING: RangeInclusive<u8> = 0x80..=0xBF;

impl Encoding {
    /// The characters beyond ASCII.
    #[rustfmt::skip]
    fn shapes(self) -> &'static [Shape] {
        match self.name() {
            "UTF8" => &[
                &[0xC2..=0xDF, FOLLOWING],
                &[0xE0..=0xE0, 0xA0..=0xBF, FOLLOWING],
                &[0xE1..=0xEC, FOLLOWING, FOLLOWING],
                &[0xED..=0xED, 0x80..=0x9F, FOLLOWING],
                &[0xEE..=0xEF, FOLLOWING, FOLLOWING],
                &[0xF0..=0xF0, 0x90..=0xBF, FOLLOWING, FOLLOWING],
                &[0xF1..=0xF3, FOLLOWING, FOLLOWING, FOLLOWING],
                &[0xF4..=0xF4, 0x80..=0x8F, FOLLOWING, FOLLOWING],
            ],
            "EUC_JP" | "EUC_JIS_2004" => {
                &[&[EUC, EUC], &[0x8E..=0x8E, 0xA1..=0xDF], &[0x8F..=0x8F, EUC, EUC]]
            }
            "EUC_CN" | "EUC_KR" => &[&[EUC, EUC]],
            "EUC_TW" => {
                &[&[0x90..=0xFF, EUC], &[0x80..=0x8D, EUC], &[0x8E..=0x8E, 0xA1..=0xA7, EUC, EUC]]
            }
            "JOHAB" => &[&[0x90..=0xFF, EUC], &[0x80..=0x8E, EUC], &[0x8F..=0x8F, EUC, EUC]],
            "SJIS" | "SHIFT_JIS_2004" => &[
                &[0xA1..=0xDF],
                &[0x81..=0x9F, 0x40..=0x7E], &[0x81..=0x9F, 0x80..=0xFC],
                &[0xE0..=0xFC, 0x40..=0x7E], &[0xE0..=0xFC, 0x80..=0xFC],
            ],
            // PostgreSQL reserves 0x8D 0x20 as a sequence that is never valid.
            "BIG5" | "GBK" | "UHC" => &[
                &[0x8E..=0xFF, 0x01..=0xFF], &[0x80..=0x8C, 0x01..=0xFF],
                &[0x8D..=0x8D, 0x01..=0x1F], &[0x8D..=0x8D, 0x21..=0xFF],
            ],
            "GB18030" => &[
                &[GB, 0x40..=0x7E], &[GB, 0x80..=0xFE],
                &[0x81..=0x84, DIGIT, GB, DIGIT], &[0x85..=0xFE, DIGIT, GB, DIGIT],
            ],
            "MULE_INTERNAL" => &[
                &[0x81..=0x8D, HIGH], &[0x90..=0x9B, HIGH, HIGH], &[0x9C..=0x9D, HIGH, HIGH, HIGH],
                &[0x80..=0x80], &[0x8E..=0x8F], &[0x9E..=0xFF],
            ],
            _ => &[&[HIGH]],
        }
    }

    /// The length that the first character announces, whether or not it is valid.
    #[inline]
    pub(super) fn announced_len(self, text: &[u8]) -> usize {
        let first = text.first().copied().unwrap_or_default();
        if first.is_ascii() || self.is_single_byte() {
            return 1;
        }
        if self == Encoding::UTF8 {
            return match first.leading_ones() {
                len @ 2..=4 => len as usize,
                _ => 1,
            };
        }
        match (self.name(), first) {
            ("SJIS" | "SHIFT_JIS_2004", 0xA1..=0xDF) => 1,
            ("GB18030", _) if text.get(1).is_some_and(u8::is_ascii_digit) => 4,
            ("SJIS" | "SHIFT_JIS_2004" | "GB18030" | "BIG5" | "GBK" | "UHC", _) => 2,
            ("MULE_INTERNAL", 0x81..=0x8D) => 2,
            ("MULE_INTERNAL", 0x90..=0x9B) => 3,
            ("MULE_INTERNAL", 0x9C..=0x9D) | ("EUC_TW", 0x8E) => 4,
            ("MULE_INTERNAL", _) => 1,
            ("EUC_CN", 0x8E) | (_, 0x8F) => 3,
            _ => 2,
        }
    }

    /// Splits text into its characters, without checking them. The last can be incomplete.
    pub fn characters(self, mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
        std::iter::from_fn(move || {
            let len = self.announced_len(text).min(text.len());
            text.split_off(..len).filter(|first| !first.is_empty())
        })
    }

    /// The length of the first character, if it is valid.
    pub(super) fn valid_len(self, text: &[u8]) -> Option<usize> {
        let fits = |shape: &&Shape| {
            shape.len() <= text.len() && shape.iter().zip(text).all(|(all, b)| all.contains(b))
        };
        match text.first()?.is_ascii() {
            true => Some(1),
            false => self.shapes().iter().find(fits).map(|shape| shape.len()),
        }
    }

    /// Every character beyond ASCII, except those that UTF8 and GB18030 have past U+FFFF.
    pub(super) fn repertoire(self) -> Vec<Vec<u8>> {
        let is_listed = |shape: &&Shape| match self {
            Encoding::UTF8 => shape.len() < 4,
            Encoding::GB18030 => *shape[0].start() < 0x85,
            _ => true,
        };
        let extend = |starts: Vec<Vec<u8>>, next: &RangeInclusive<u8>| {
            let longer = |start: Vec<u8>| next.clone().map(move |b| [&start[..], &[b]].concat());
            starts.into_iter().flat_map(longer).collect()
        };
        let shapes = self.shapes().iter().filter(is_listed);
        (shapes.flat_map(|shape| shape.iter().fold(vec![Vec::new()], extend))).collect()
    }
}
