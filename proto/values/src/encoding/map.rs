//! What one encoding's characters are in another, and which characters to ask a server about.

use std::fmt;
use std::hash::{Hash, Hasher};

use foldhash::HashMap;
use walrelay_wire::PgResult;

use super::Encoding;
use crate::Put;

/// GB18030 counts through the code points past U+FFFF in four digits, each with this lowest byte
/// and this many values.
const GB18030_DIGITS: [(u8, u32); 4] = [(0x90, 111), (b'0', 10), (0x81, 126), (b'0', 10)];

/// One direction of a conversion. Two maps of the same encodings count as equal.
pub struct CharMap {
    from: Encoding,
    to: Encoding,
    characters: HashMap<Packed, Packed>,
    /// Whether some entries are a letter and its accent, which the other encoding has as one.
    has_pairs: bool,
}

/// Up to eight bytes, none of them zero, as the low end of a big-endian number.
type Packed = u64;

#[inline]
fn pack(bytes: &[u8]) -> Packed {
    (bytes.iter()).fold(0, |packed, &byte| packed << 8 | Packed::from(byte))
}

#[inline]
fn unpack(packed: Packed, out: &mut Vec<u8>) {
    out.put(&packed.to_be_bytes()[packed.leading_zeros() as usize / 8..]);
}

impl CharMap {
    /// `None` if an entry is empty, has a zero byte or is longer than any character.
    pub fn new<B: AsRef<[u8]>>(
        (from, to): (Encoding, Encoding),
        entries: impl IntoIterator<Item = (B, B)>,
    ) -> Option<CharMap> {
        let (mut characters, mut has_pairs) = (HashMap::default(), false);
        for (source, result) in entries {
            let [source, result] = [source.as_ref(), result.as_ref()];
            let fits = |bytes: &[u8]| (1..=8).contains(&bytes.len()) && !bytes.contains(&0);
            if !(fits(source) && fits(result)) {
                return None;
            }
            has_pairs |= from.announced_len(source) < source.len();
            characters.insert(pack(source), pack(result));
        }
        Some(CharMap {
            from,
            to,
            characters,
            has_pairs,
        })
    }

    /// What to ask a server about, for a map from `from`. Unicode is too large to ask about all of
    /// it, so a map from UTF8 is learned second, and takes the `opposite` one's results as a guide.
    pub fn candidates(from: Encoding, opposite: Option<&CharMap>) -> Vec<Vec<u8>> {
        let Some(opposite) = opposite.filter(|_| from == Encoding::UTF8) else {
            return from.repertoire();
        };
        let mut all = Vec::from_iter(opposite.entries().map(|(_, result)| result));
        // The larger encodings also take look-alikes that they never give back.
        if !opposite.from.is_single_byte() {
            all.extend(from.repertoire());
        }
        all.sort_unstable();
        all.dedup();
        all
    }

    /// From which, and to which.
    pub fn encodings(&self) -> (Encoding, Encoding) {
        (self.from, self.to)
    }

    /// In no particular order.
    pub fn entries(&self) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
        let bytes = |&packed| {
            let mut bytes = Vec::new();
            unpack(packed, &mut bytes);
            bytes
        };
        (self.characters.iter()).map(move |(source, result)| (bytes(source), bytes(result)))
    }

    pub(super) fn convert(&self, mut text: &[u8], out: &mut Vec<u8>) -> PgResult<()> {
        out.reserve(text.len());
        while let Some(&first) = text.first() {
            let len = match first.is_ascii() {
                true => {
                    out.push(first);
                    Some(1)
                }
                false => self.convert_first(text, out),
            };
            text = &text[len.ok_or_else(|| self.from.untranslatable(self.to, text))?..];
        }
        Ok(())
    }

    /// Returns how many bytes it took.
    #[inline]
    fn convert_first(&self, text: &[u8], out: &mut Vec<u8>) -> Option<usize> {
        let len = self.from.announced_len(text);
        let (character, rest) = text.split_at_checked(len)?;
        let find = |len| Some((len, *self.characters.get(&pack(text.get(..len)?))?));
        let pair = (self.has_pairs).then(|| find(len + self.from.announced_len(rest)));
        match pair.flatten().or_else(|| find(len)) {
            Some((len, result)) => {
                unpack(result, out);
                Some(len)
            }
            None => self.count_past_ffff(character, out).map(|()| len),
        }
    }

    fn count_past_ffff(&self, character: &[u8], out: &mut Vec<u8>) -> Option<()> {
        self.from.valid_len(character).filter(|&len| len == 4)?;
        match self.encodings() {
            (Encoding::UTF8, Encoding::GB18030) => {
                let code = str::from_utf8(character).ok()?.chars().next()?;
                let (mut left, mut bytes) = (u32::from(code) - 0x10000, [0; 4]);
                for (byte, (lowest, values)) in bytes.iter_mut().zip(GB18030_DIGITS).rev() {
                    (*byte, left) = (lowest + (left % values) as u8, left / values);
                }
                out.put(bytes);
            }
            (Encoding::GB18030, Encoding::UTF8) => {
                let mut count = 0;
                for (byte, (lowest, values)) in character.iter().zip(GB18030_DIGITS) {
                    count = count * values + u32::from(byte.checked_sub(lowest)?);
                }
                out.put(char::from_u32(0x10000 + count)?.encode_utf8(&mut [0; 4]));
            }
            _ => return None,
        }
        Some(())
    }
}

impl PartialEq for CharMap {
    fn eq(&self, other: &CharMap) -> bool {
        self.encodings() == other.encodings()
    }
}

impl Eq for CharMap {}

impl Hash for CharMap {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.encodings().hash(state);
    }
}

impl fmt::Debug for CharMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}", self.from, self.to)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert(map: &CharMap, text: &[u8]) -> PgResult<Vec<u8>> {
        let mut out = Vec::new();
        map.convert(text, &mut out).map(|()| out)
    }

    #[test]
    fn a_pair_goes_before_its_first_character() {
        let entries = [("æ", "1"), ("æ\u{300}", "2")];
        let map = CharMap::new((Encoding::UTF8, Encoding::SJIS), entries).unwrap();
        assert_eq!(convert(&map, "æ\u{300}æ.æ".as_bytes()).unwrap(), b"21.1");
        let error = |text: &[u8]| convert(&map, text).unwrap_err().message.clone();
        assert!(error("é".as_bytes()).starts_with("character with byte sequence 0xc3 0xa9 in"));
        assert!(error(b"\xe2\x82").ends_with("\"UTF8\": 0xe2 0x82"));
    }

    #[test]
    fn gb18030_counts_through_the_other_planes() {
        let map = |encodings| CharMap::new::<&str>(encodings, []).unwrap();
        let (text, bytes) = ("\u{10000}\u{10FFFF}", b"\x90\x30\x81\x30\xe3\x32\x9a\x35");
        let there = map((Encoding::UTF8, Encoding::GB18030));
        assert_eq!(convert(&there, text.as_bytes()).unwrap(), bytes);
        let back = map((Encoding::GB18030, Encoding::UTF8));
        assert_eq!(convert(&back, bytes).unwrap(), text.as_bytes());
        assert!(convert(&back, b"\xe3\x32\x9a\x36").is_err());
    }
}
