//! Identifiers of objects, timelines and transactions.

use std::fmt;

use serde::{Deserialize, Serialize};

/// PostgreSQL cuts longer identifiers, user names and database names to this.
pub const MAX_NAME_BYTES: usize = 63;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($int:ty) $(, $derive:ident)*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize $(, $derive)*)]
        pub struct $name(pub $int);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// The identifier of a catalog object.
    Oid(u32), PartialOrd, Ord
}
id! {
    /// A branch of the WAL's history. Each promotion starts a higher one.
    TimelineId(u32), PartialOrd, Ord
}
id! {
    /// A transaction identifier as WAL records hold it. It wraps around, so it has no `Ord`.
    Xid(u32)
}
id! {
    /// A transaction identifier with its epoch, which never wraps.
    FullXid(u64), PartialOrd, Ord
}

impl Oid {
    /// Objects with a lower OID were created by `initdb`.
    pub const FIRST_USER: Oid = Oid(16384);
}

impl Xid {
    pub const INVALID: Xid = Xid(0);
    /// Lower values have special meanings and are skipped in every epoch.
    pub const FIRST_NORMAL: Xid = Xid(3);

    /// `None` for the invalid identifier.
    pub fn valid(self) -> Option<Xid> {
        (self != Xid::INVALID).then_some(self)
    }

    pub fn is_normal(self) -> bool {
        self.0 >= Xid::FIRST_NORMAL.0
    }

    /// Whether this transaction is the older, of two that are less than 2^31 apart.
    pub fn precedes(self, other: Xid) -> bool {
        (self.0.wrapping_sub(other.0) as i32) < 0
    }

    /// The full identifier nearest to `near`.
    pub fn widen(self, near: FullXid) -> FullXid {
        let distance = self.0.wrapping_sub(near.xid().0) as i32;
        let full = near.0.checked_add_signed(distance.into());
        FullXid(full.unwrap_or(self.0.into()))
    }
}

impl FullXid {
    pub fn new(epoch: u32, xid: Xid) -> FullXid {
        FullXid(u64::from(epoch) << 32 | u64::from(xid.0))
    }

    pub fn epoch(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub fn xid(self) -> Xid {
        Xid(self.0 as u32)
    }

    /// The next identifier that a transaction can have.
    pub fn next(self) -> FullXid {
        let next = FullXid(self.0.saturating_add(1));
        next.max(FullXid::new(next.epoch(), Xid::FIRST_NORMAL))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn xids_cross_an_epoch() {
        let last = FullXid::new(4, Xid(u32::MAX));
        assert_eq!(last.next(), FullXid::new(5, Xid(3)));
        assert_eq!(Xid(7).widen(last), FullXid::new(5, Xid(7)));
        assert_eq!(Xid(u32::MAX).widen(last.next()), last);
        assert!(Xid(u32::MAX).precedes(Xid(3)));
        assert!(!Xid(3).precedes(Xid(3)));
    }
}
