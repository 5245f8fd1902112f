//! Character encodings, and the conversions between those that walrelay knows.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Put;
use walrelay_wire::{PgError, PgResult, SqlState};

/// One of the encodings that a database can have. In all of them, ASCII bytes mean only ASCII.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Encoding(u8);

/// In the order of PostgreSQL's numbers.
#[rustfmt::skip]
const NAMES: [&str; 35] = [
    "SQL_ASCII", "EUC_JP", "EUC_CN", "EUC_KR", "EUC_TW", "EUC_JIS_2004", "UTF8", "MULE_INTERNAL",
    "LATIN1", "LATIN2", "LATIN3", "LATIN4", "LATIN5", "LATIN6", "LATIN7", "LATIN8", "LATIN9",
    "LATIN10", "WIN1256", "WIN1258", "WIN866", "WIN874", "KOI8R", "WIN1251", "WIN1252",
    "ISO_8859_5", "ISO_8859_6", "ISO_8859_7", "ISO_8859_8", "WIN1250", "WIN1253", "WIN1254",
    "WIN1255", "WIN1257", "KOI8U",
];

impl Encoding {
    pub const SQL_ASCII: Encoding = Encoding(0);
    pub const UTF8: Encoding = Encoding(6);
    const LATIN1: Encoding = Encoding(8);

    /// From `pg_database.encoding`.
    pub fn from_id(id: i32) -> PgResult<Encoding> {
        let known = u8::try_from(id)
            .ok()
            .filter(|&id| usize::from(id) < NAMES.len());
        known.map(Encoding).ok_or_else(|| unsupported(id))
    }

    /// Finds an encoding by name, ignoring case and punctuation.
    pub fn from_name(name: &str) -> PgResult<Encoding> {
        let key = |name: &str| {
            name.replace(|c: char| !c.is_ascii_alphanumeric(), "")
                .to_ascii_uppercase()
        };
        match key(name).as_str() {
            "UNICODE" => Ok(Encoding::UTF8),
            "ISO88591" => Ok(Encoding::LATIN1),
            wanted => (NAMES.iter().position(|name| key(name) == wanted))
                .map(|id| Encoding(id as u8))
                .ok_or_else(|| unsupported(name)),
        }
    }

    pub fn name(self) -> &'static str {
        NAMES.get(usize::from(self.0)).unwrap_or(&"unknown")
    }

    pub fn is_single_byte(self) -> bool {
        self == Encoding::SQL_ASCII || self.0 >= Encoding::LATIN1.0
    }

    /// Fails unless text in this encoding can be sent to a client that wants `client`.
    pub(crate) fn check_conversion(self, client: Encoding) -> PgResult<()> {
        let known = |encoding| [Self::SQL_ASCII, Self::UTF8, Self::LATIN1].contains(&encoding);
        if client == self || client == Self::SQL_ASCII || (known(self) && known(client)) {
            return Ok(());
        }
        let message = format!("conversion between {client} and {self} is not supported");
        Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
            .with_hint(format!("Set client_encoding to {self}.")))
    }

    /// Converts `out[start..]` from this encoding.
    pub fn convert(self, to: Encoding, out: &mut Vec<u8>, start: usize) -> PgResult<()> {
        if self == to || to == Encoding::SQL_ASCII || out[start..].is_ascii() {
            return Ok(());
        }
        match (self, to) {
            (Encoding::SQL_ASCII, Encoding::LATIN1) => {}
            (Encoding::SQL_ASCII, Encoding::UTF8) => drop(utf8(&out[start..])?),
            (Encoding::LATIN1, Encoding::UTF8) => {
                for byte in out.split_off(start) {
                    out.put(char::from(byte).encode_utf8(&mut [0; 2]));
                }
            }
            (Encoding::UTF8, Encoding::LATIN1) => {
                for c in utf8(&out.split_off(start))?.chars() {
                    out.push(u8::try_from(c).map_err(|_| untranslatable(c))?);
                }
            }
            _ => self.check_conversion(to)?,
        }
        Ok(())
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

fn unsupported(name: impl fmt::Display) -> PgError {
    let message = format!("encoding \"{name}\" is not supported");
    PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
        .with_hint("Use UTF8, LATIN1, SQL_ASCII or the database's own encoding.")
}

fn utf8(bytes: &[u8]) -> PgResult<&str> {
    str::from_utf8(bytes).map_err(|error| {
        let bad = &bytes[error.valid_up_to()..];
        let announced = match bad[0].leading_ones() {
            len @ 2..=4 => len as usize,
            _ => 1,
        };
        let bad = sequence(&bad[..announced.min(bad.len())]);
        PgError::new(
            SqlState::CHARACTER_NOT_IN_REPERTOIRE,
            format!("invalid byte sequence for encoding \"UTF8\": {bad}"),
        )
    })
}

fn untranslatable(c: char) -> PgError {
    let bytes = sequence(c.to_string().as_bytes());
    PgError::new(
        SqlState::UNTRANSLATABLE_CHARACTER,
        format!(
            "character with byte sequence {bytes} in encoding \"UTF8\" has no equivalent in \
             encoding \"LATIN1\""
        ),
    )
}

fn sequence(bytes: &[u8]) -> String {
    let bytes: Vec<_> = bytes.iter().map(|byte| format!("{byte:#04x}")).collect();
    bytes.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latin1_holds_only_its_own_characters() {
        let mut out = "é:é".as_bytes().to_vec();
        Encoding::UTF8
            .convert(Encoding::LATIN1, &mut out, 3)
            .unwrap();
        assert_eq!(out, b"\xc3\xa9:\xe9");
        Encoding::LATIN1
            .convert(Encoding::UTF8, &mut out, 3)
            .unwrap();
        assert_eq!(out, "é:é".as_bytes());
        let error = Encoding::UTF8.convert(Encoding::LATIN1, &mut "€".into(), 0);
        assert!(error.unwrap_err().message.contains("0xe2 0x82 0xac"));
    }

    #[test]
    fn other_encodings_are_refused_by_name() {
        assert_eq!(Encoding::from_name("utf-8"), Ok(Encoding::UTF8));
        assert!(
            Encoding::from_name("SJIS")
                .unwrap_err()
                .message
                .contains("SJIS")
        );
        let win = Encoding::from_name("WIN1252").unwrap();
        assert_eq!(win.check_conversion(win), Ok(()));
        let error = Encoding::UTF8.check_conversion(win).unwrap_err();
        assert!(error.message.contains("WIN1252"));
    }
}
