//! WAL positions, as servers print them.

use std::fmt;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub u64);

impl Lsn {
    #[track_caller]
    pub fn parse(text: &str) -> Lsn {
        let halves = text.split('/').map(|half| u64::from_str_radix(half, 16));
        match halves.collect::<Vec<_>>()[..] {
            [Ok(high), Ok(low)] => Lsn((high << 32) + low),
            _ => panic!("{text:?} is not an LSN"),
        }
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl fmt::Debug for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 & 0xFFFF_FFFF)
    }
}
