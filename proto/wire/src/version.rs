//! The PostgreSQL major versions whose formats are known.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PgVersion {
    V15 = 15,
    V16 = 16,
    V17 = 17,
    V18 = 18,
}

impl PgVersion {
    pub const ALL: [PgVersion; 4] = [Self::V15, Self::V16, Self::V17, Self::V18];

    fn from_major(major: u32) -> Option<PgVersion> {
        Self::ALL.into_iter().find(|v| v.major() == major)
    }

    pub fn major(self) -> u32 {
        self as u32
    }
}

impl fmt::Display for PgVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.major().fmt(f)
    }
}

impl FromStr for PgVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<PgVersion, String> {
        text.parse().ok().and_then(Self::from_major).ok_or_else(|| {
            format!("PostgreSQL version \"{text}\" is not supported: use 15, 16, 17 or 18")
        })
    }
}
