//! How far the decoder may go, and how far it has gone. `failover::Gate` sets the first and asks
//! for the second.

use std::sync::Arc;

use walrelay_wal::History;
use walrelay_wire::Lsn;

/// How far logical output may go. The decoder reads no WAL past it, which holds back every slot's
/// data and keepalives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputLimit {
    /// `synchronized_standby_slots` is empty.
    Open,
    /// Output is to be held and no position is stored yet, so nothing more is decoded.
    Closed,
    UpTo(Lsn),
}

impl OutputLimit {
    /// The position at which the decoder stops reading.
    pub fn end(self) -> Lsn {
        match self {
            OutputLimit::Open => Lsn::MAX,
            OutputLimit::Closed => Lsn::INVALID,
            OutputLimit::UpTo(lsn) => lsn,
        }
    }
}

/// The furthest that the decoder has been since the process started. Recovery moves the decoder
/// back to its checkpoint, but a sender may still hold output from up to here, and go on to send it.
#[derive(Clone, Debug)]
pub struct Frontier {
    /// The timelines to which `lsn` refers.
    pub history: Arc<History>,
    pub lsn: Lsn,
}
