//! Decides when the next state is archived.
//!
//! Each state uploads the files that still grow once more, so a trickle is archived only as often as
//! `archive_timeout` needs. Steady WAL goes in batches. A burst, as when a relay catches up, has the
//! CPU and the disk to itself for as long as that risks nothing that the settings promise.

use std::time::Duration;

use crate::settings::Settings;

const BATCH_SEGMENTS: u64 = 4;
/// WAL that comes faster than this many bytes a second is a burst.
const BURST_RATE: f64 = 32e6;
/// The most of a burst that waits.
const BURST_BYTES: u64 = 1 << 30;
/// A slot that a restore lacked would cost its consumer a new snapshot, so it waits only this long.
const SLOT_DELAY: Duration = Duration::from_secs(1);

/// What the archive lacks.
#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    /// Of the archived state.
    pub age: Duration,
    /// Of WAL.
    pub bytes: u64,
    pub segment: u64,
    /// How fast WAL is coming.
    pub bytes_a_second: f64,
    /// A slot has been created, dropped, altered or rewound.
    pub slots_changed: bool,
    /// The disk needs more room than the archived files can give.
    pub is_cramped: bool,
}

impl Backlog {
    pub fn is_due(&self, settings: &Settings) -> bool {
        let batch = BATCH_SEGMENTS * self.segment;
        let enough = if self.is_cramped {
            self.segment
        } else if self.bytes_a_second > BURST_RATE {
            let kept = settings.archive_upstream_keep_size;
            batch.max(kept.map_or(BURST_BYTES, |kept| BURST_BYTES.min(kept / 4)))
        } else {
            batch
        };
        // The other half of the time is for the upload.
        self.age >= settings.archive_timeout / 2
            || self.bytes >= enough
            || (self.slots_changed && self.age >= SLOT_DELAY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_waits_unless_time_room_or_the_upstreams_allowance_runs_short() {
        type Change = fn(&mut Backlog, &mut Settings);
        let cases: [(Change, bool); 8] = [
            (|_, _| (), false),
            (|b, _| b.bytes_a_second = 1e6, true),
            (|b, _| (b.bytes_a_second, b.bytes) = (1e6, 63 << 20), false),
            (|b, _| b.bytes = 1 << 30, true),
            (|b, _| b.age = Duration::from_secs(30), true),
            (|b, _| b.is_cramped = true, true),
            (|b, _| b.slots_changed = true, true),
            (|_, s| s.archive_upstream_keep_size = Some(1 << 30), true),
        ];
        for (change, is_due) in cases {
            let mut settings = Settings::default();
            let mut backlog = Backlog {
                age: Duration::from_secs(2),
                bytes: 500 << 20,
                segment: 16 << 20,
                bytes_a_second: 500e6,
                slots_changed: false,
                is_cramped: false,
            };
            change(&mut backlog, &mut settings);
            assert_eq!(backlog.is_due(&settings), is_due, "{backlog:?}");
        }
    }
}
