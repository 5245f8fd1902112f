//! The boundaries that a tuple's fields start on.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Align {
    Char = 1,
    Short = 2,
    Int = 4,
    Double = 8,
}

impl Align {
    /// From `typalign` or `attalign`.
    pub fn from_code(code: u8) -> Option<Align> {
        match code {
            b'c' => Some(Align::Char),
            b's' => Some(Align::Short),
            b'i' => Some(Align::Int),
            b'd' => Some(Align::Double),
            _ => None,
        }
    }

    /// The first aligned offset from `offset` on.
    #[inline]
    pub fn up(self, offset: usize) -> usize {
        let mask = self as usize - 1;
        (offset + mask) & !mask
    }
}
