//! The name of a catalog object, and lists of names as settings and options give them.

use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Encoding, escape, unescape};
use walrelay_wire::MAX_NAME_BYTES;

/// An identifier or label in its database's encoding, which need not be UTF-8.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Box<[u8]>);

impl Name {
    /// Splits a setting or option such as `a, "B c"`, folding unquoted names to lower case.
    /// `None` if the syntax is wrong. The text is in `encoding`, and [`escape`]d.
    pub fn parse_list(text: &str, encoding: Encoding) -> Option<Vec<Name>> {
        let mut names = Vec::new();
        let mut rest = text.trim_ascii_start();
        while !rest.is_empty() || !names.is_empty() {
            let mut name = String::new();
            if rest.starts_with('"') {
                loop {
                    let (part, after) = rest[1..].split_once('"')?;
                    name.push_str(part);
                    rest = after;
                    if !rest.starts_with('"') {
                        break;
                    }
                    name.push('"');
                }
            } else {
                let end = rest.find(|c: char| c == ',' || c.is_ascii_whitespace());
                let (word, after) = rest.split_at(end.unwrap_or(rest.len()));
                if word.is_empty() {
                    return None;
                }
                (name, rest) = (word.to_ascii_lowercase(), after);
            }
            names.push(Name::clipped(&unescape(&name), encoding));
            rest = rest.trim_ascii_start();
            if rest.is_empty() {
                break;
            }
            rest = rest.strip_prefix(',')?.trim_ascii_start();
        }
        Some(names)
    }

    /// As many whole characters as an identifier can have.
    fn clipped(name: &[u8], encoding: Encoding) -> Name {
        let ends = encoding.characters(name).scan(0, |end, character| {
            *end += character.len();
            Some(*end).filter(|&end| end <= MAX_NAME_BYTES)
        });
        name[..ends.last().unwrap_or(0)].into()
    }
}

/// Stored as a string with one character for each byte, which is short and mostly readable.
impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match str::from_utf8(self) {
            Ok(text) if text.is_ascii() => serializer.serialize_str(text),
            _ => String::from_iter(self.iter().copied().map(char::from)).serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Name, D::Error> {
        let text = String::deserialize(deserializer)?;
        if text.is_ascii() {
            return Ok(Name(text.into_bytes().into()));
        }
        let bytes: Result<_, _> = text.chars().map(u8::try_from).collect();
        bytes.map(Name).map_err(de::Error::custom)
    }
}

impl Deref for Name {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Name {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl From<&[u8]> for Name {
    fn from(bytes: &[u8]) -> Name {
        Name(bytes.into())
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Name {
        text.as_bytes().into()
    }
}

impl PartialEq<&str> for Name {
    fn eq(&self, other: &&str) -> bool {
        *self.0 == *other.as_bytes()
    }
}

/// For messages: bytes that are not UTF-8 are [`escape`]d.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        escape(self).fmt(f)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.escape_ascii())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_fold_unquoted_names() {
        let parse = |text| Name::parse_list(text, Encoding::UTF8);
        let names = parse(r#" Pub , "A ""b"",c","" "#).unwrap();
        assert_eq!(names, ["pub", "A \"b\",c", ""]);
        assert_eq!(parse(" "), Some(Vec::new()));
        for bad in ["a,", ",a", "a b", "\"a", "\"a\"b"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }
}
