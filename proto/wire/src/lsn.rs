//! Positions in the WAL.

use std::fmt;
use std::ops::{Add, AddAssign};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{PgError, SqlState};

/// A byte position in the WAL, written `16/B374D848`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Lsn(pub u64);

impl Lsn {
    /// `0/0`, which the protocol uses for "none".
    pub const INVALID: Lsn = Lsn(0);
    pub const MAX: Lsn = Lsn(u64::MAX);

    /// `None` for `0/0`.
    pub fn valid(self) -> Option<Lsn> {
        (self != Lsn::INVALID).then_some(self)
    }

    /// Bytes from `earlier` to here, or zero if `earlier` is ahead.
    pub fn since(self, earlier: Lsn) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    pub fn saturating_sub(self, bytes: u64) -> Lsn {
        Lsn(self.0.saturating_sub(bytes))
    }

    pub fn align_down(self, unit: u64) -> Lsn {
        Lsn(self.0 - self.0 % unit)
    }

    pub fn align_up(self, unit: u64) -> Lsn {
        (self + (unit - 1)).align_down(unit)
    }
}

/// Saturates, because peers choose some of the positions that are added to.
impl Add<u64> for Lsn {
    type Output = Lsn;

    fn add(self, bytes: u64) -> Lsn {
        Lsn(self.0.saturating_add(bytes))
    }
}

impl AddAssign<u64> for Lsn {
    fn add_assign(&mut self, bytes: u64) {
        *self = *self + bytes;
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl fmt::Debug for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Lsn {
    type Err = PgError;

    fn from_str(text: &str) -> Result<Lsn, PgError> {
        let half = |digits: &str| {
            let hex = digits.len() <= 8 && digits.bytes().all(|b| b.is_ascii_hexdigit());
            u64::from_str_radix(digits, 16).ok().filter(|_| hex)
        };
        text.split_once('/')
            .and_then(|(high, low)| Some(Lsn(half(high)? << 32 | half(low)?)))
            .ok_or_else(|| {
                PgError::new(
                    SqlState::INVALID_TEXT_REPRESENTATION,
                    format!("invalid input syntax for type pg_lsn: \"{text}\""),
                )
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_writes_postgresql_notation() {
        assert_eq!("16/b374D848".parse(), Ok(Lsn(0x16_B374_D848)));
        assert_eq!("0/00000000".parse(), Ok(Lsn::INVALID));
        assert_eq!(Lsn(0x16_0000_D848).to_string(), "16/D848");
        for bad in ["", "1", "/1", "1/", "+1/1", "1/123456789", "1/1/1", " 1/1"] {
            assert!(bad.parse::<Lsn>().is_err(), "{bad:?}");
        }
    }
}
