//! Character encodings: their names, and conversion between them.
//!
//! Only UTF8 and LATIN1 convert by arithmetic. Every other pair takes a [`CharMap`], which the
//! caller learns from a PostgreSQL server, so that each character comes out as it does there.

mod map;
mod shapes;

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use map::CharMap;

use crate::Put;
use walrelay_wire::{PgError, PgResult, SqlState};

/// One of PostgreSQL's encodings. In those that a database can have, ASCII bytes mean only ASCII.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Encoding(u8);

/// In the order of PostgreSQL's numbers. Those of the last line are for clients only.
#[rustfmt::skip]
const NAMES: [&str; 42] = [
    "SQL_ASCII", "EUC_JP", "EUC_CN", "EUC_KR", "EUC_TW", "EUC_JIS_2004", "UTF8", "MULE_INTERNAL",
    "LATIN1", "LATIN2", "LATIN3", "LATIN4", "LATIN5", "LATIN6", "LATIN7", "LATIN8", "LATIN9",
    "LATIN10", "WIN1256", "WIN1258", "WIN866", "WIN874", "KOI8R", "WIN1251", "WIN1252",
    "ISO_8859_5", "ISO_8859_6", "ISO_8859_7", "ISO_8859_8", "WIN1250", "WIN1253", "WIN1254",
    "WIN1255", "WIN1257", "KOI8U",
    "SJIS", "BIG5", "GBK", "UHC", "GB18030", "JOHAB", "SHIFT_JIS_2004",
];

/// Within each of these, PostgreSQL converts directly.
const FAMILIES: [&[&str]; 5] = [
    &["KOI8R", "WIN1251", "WIN866", "ISO_8859_5"],
    &["LATIN2", "WIN1250"],
    &["EUC_JP", "SJIS"],
    &["EUC_JIS_2004", "SHIFT_JIS_2004"],
    &["EUC_TW", "BIG5"],
];

impl Encoding {
    pub const SQL_ASCII: Encoding = Encoding(0);
    pub const UTF8: Encoding = Encoding(6);
    const MULE_INTERNAL: Encoding = Encoding(7);
    const LATIN1: Encoding = Encoding(8);
    const SJIS: Encoding = Encoding(35);
    const GB18030: Encoding = Encoding(39);

    /// From `pg_database.encoding`.
    pub fn from_id(id: i32) -> PgResult<Encoding> {
        let known = u8::try_from(id)
            .ok()
            .filter(|&id| usize::from(id) < NAMES.len());
        known.map(Encoding).ok_or_else(|| unknown(id))
    }

    /// Finds an encoding by any of its names, ignoring case and punctuation.
    pub fn from_name(name: &str) -> PgResult<Encoding> {
        let key = |name: &str| {
            name.replace(|c: char| !c.is_ascii_alphanumeric(), "")
                .to_ascii_uppercase()
        };
        let given = key(name);
        let code_page = given.strip_prefix("WINDOWS").filter(|n| !n.is_empty());
        let given = code_page.map_or(given.clone(), |number| format!("WIN{number}"));
        let wanted = match given.as_str() {
            "UNICODE" => "UTF8",
            "ISO88591" => "LATIN1",
            "ISO88592" => "LATIN2",
            "ISO88593" => "LATIN3",
            "ISO88594" => "LATIN4",
            "ISO88599" => "LATIN5",
            "ISO885910" => "LATIN6",
            "ISO885913" => "LATIN7",
            "ISO885914" => "LATIN8",
            "ISO885915" => "LATIN9",
            "ISO885916" => "LATIN10",
            "ABC" | "TCVN" | "TCVN5712" | "VSCII" => "WIN1258",
            "ALT" => "WIN866",
            "KOI8" => "KOI8R",
            "WIN" => "WIN1251",
            "MSKANJI" | "SHIFTJIS" | "WIN932" => "SJIS",
            "WIN936" => "GBK",
            "WIN949" => "UHC",
            "WIN950" => "BIG5",
            own => own,
        };
        (NAMES.iter().position(|name| key(name) == wanted))
            .map(|id| Encoding(id as u8))
            .ok_or_else(|| unknown(name))
    }

    pub fn name(self) -> &'static str {
        NAMES.get(usize::from(self.0)).unwrap_or(&"unknown")
    }

    pub fn is_single_byte(self) -> bool {
        self == Encoding::SQL_ASCII || (Encoding::LATIN1.0..Encoding::SJIS.0).contains(&self.0)
    }

    /// Whether conversion between the two takes a [`CharMap`] for each direction. Fails unless text
    /// in this encoding can be sent to a client that wants `client`.
    pub fn needs_maps(self, client: Encoding) -> PgResult<bool> {
        let has = |encoding| self == encoding || client == encoding;
        if self == client || has(Self::SQL_ASCII) || (has(Self::UTF8) && has(Self::LATIN1)) {
            return Ok(false);
        }
        let has_both =
            |family: &&[&str]| family.contains(&self.name()) && family.contains(&client.name());
        if (has(Self::UTF8) && !has(Self::MULE_INTERNAL)) || FAMILIES.iter().any(has_both) {
            return Ok(true);
        }
        let message = format!("conversion between {client} and {self} is not supported");
        Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message))
    }

    /// Converts `out[start..]` from this encoding, with the one of `maps` that fits.
    pub fn convert(
        self,
        to: Encoding,
        maps: &[Arc<CharMap>],
        out: &mut Vec<u8>,
        start: usize,
    ) -> PgResult<()> {
        if self == to || to == Encoding::SQL_ASCII || out[start..].is_ascii() {
            return Ok(());
        }
        match (self, to) {
            (Encoding::SQL_ASCII, _) => to.validate(&out[start..])?,
            (Encoding::LATIN1, Encoding::UTF8) => {
                for byte in out.split_off(start) {
                    out.put(char::from(byte).encode_utf8(&mut [0; 2]));
                }
            }
            (Encoding::UTF8, Encoding::LATIN1) => {
                let text = out.split_off(start);
                for chunk in text.utf8_chunks() {
                    for c in chunk.valid().chars() {
                        let lacking = |_| self.untranslatable(to, c.to_string().as_bytes());
                        out.push(u8::try_from(c).map_err(lacking)?);
                    }
                    if !chunk.invalid().is_empty() {
                        return self.validate(&text);
                    }
                }
            }
            _ => match maps.iter().find(|map| map.encodings() == (self, to)) {
                Some(map) => map.convert(&out.split_off(start), out)?,
                None => return Err(self.needs_maps(to).err().unwrap_or(unlearned(self, to))),
            },
        }
        Ok(())
    }

    /// The error for the character that `text` starts with.
    #[cold]
    fn untranslatable(self, to: Encoding, text: &[u8]) -> PgError {
        let bytes = self.first_in_hex(text);
        if self.valid_len(text).is_none() {
            let message = format!("invalid byte sequence for encoding \"{self}\": {bytes}");
            return PgError::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message);
        }
        let message = format!(
            "character with byte sequence {bytes} in encoding \"{self}\" has no equivalent in \
             encoding \"{to}\""
        );
        PgError::new(SqlState::UNTRANSLATABLE_CHARACTER, message)
    }

    fn validate(self, mut text: &[u8]) -> PgResult<()> {
        if self == Encoding::UTF8 {
            text = str::from_utf8(text).map_or_else(|error| &text[error.valid_up_to()..], |_| &[]);
        }
        while !text.is_empty() {
            let len = self.valid_len(text);
            text = &text[len.ok_or_else(|| self.untranslatable(self, text))?..];
        }
        Ok(())
    }

    fn first_in_hex(self, text: &[u8]) -> String {
        let bytes = self.characters(text).next().unwrap_or_default().iter();
        Vec::from_iter(bytes.map(|byte| format!("{byte:#04x}"))).join(" ")
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

fn unknown(name: impl fmt::Display) -> PgError {
    let message = format!("invalid value for parameter \"client_encoding\": \"{name}\"");
    PgError::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

fn unlearned(from: Encoding, to: Encoding) -> PgError {
    let message = format!("the upstream has not told how it converts {from} to {to}");
    PgError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .with_hint("Try again while the upstream answers.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latin1_holds_only_its_own_characters() {
        let (utf8, latin1) = (Encoding::UTF8, Encoding::LATIN1);
        let mut out = "é:é".as_bytes().to_vec();
        utf8.convert(latin1, &[], &mut out, 3).unwrap();
        assert_eq!(out, b"\xc3\xa9:\xe9");
        latin1.convert(utf8, &[], &mut out, 3).unwrap();
        assert_eq!(out, "é:é".as_bytes());
        let error = utf8.convert(latin1, &[], &mut "€".into(), 0);
        assert!(error.unwrap_err().message.contains("0xe2 0x82 0xac"));
    }

    #[test]
    fn a_missing_map_is_an_error() {
        let win = Encoding::from_name("windows-1252").unwrap();
        let error = win.convert(Encoding::UTF8, &[], &mut vec![0x80], 0);
        assert!(error.unwrap_err().message.contains("WIN1252 to UTF8"));
    }
}
