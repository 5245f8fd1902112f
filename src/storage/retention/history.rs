//! Decides how much change log is kept although no slot needs it, so that slots can go back.
//!
//! All databases share one allowance, and the oldest segment goes first, whoever's it is.

use foldhash::HashMap;
use walrelay_wire::{Lsn, Oid, Timestamp};

use crate::settings::Settings;
use crate::storage::disk::Budget;

/// History leaves the log this much more room than it needs, or a tenth of a smaller disk. So it is
/// given up before anything else has to be, and before a writer has to wait.
const SPARE_BYTES: u64 = 256 << 20;

/// A full segment of a change log.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start: Lsn,
    pub end: Lsn,
    pub bytes: u64,
    /// Nothing in it committed later. `None` if that is not known.
    pub latest: Option<Timestamp>,
}

/// How much history must go for lack of room on the disk.
pub fn lacking(budget: &Budget, settings: &Settings) -> u64 {
    let segment = budget.segment + SPARE_BYTES.min(budget.space.total / 10);
    let wanted = segment + settings.min_free_space;
    (Budget { segment, ..*budget }.shortfall()).max(wanted.saturating_sub(budget.space.free()))
}

/// From where on each database's history is kept. `logs` has the segments that no slot needs, oldest
/// first, and `lacking` bytes of them must go in any case. A database that keeps none is not listed.
pub fn plan(
    logs: &[(Oid, Vec<Span>)],
    now: Timestamp,
    settings: &Settings,
    lacking: u64,
) -> HashMap<Oid, Lsn> {
    let mut all = Vec::new();
    for (database, spans) in logs {
        // A log is cut from its start, so a segment counts as no older than those before it.
        let mut time = Timestamp(i64::MIN);
        for span in spans {
            time = time.max(span.latest.unwrap_or(now).min(now));
            all.push((time, span.start, *database, span.bytes));
        }
    }
    all.sort_unstable();
    let stored: u64 = all.iter().map(|(.., bytes)| bytes).sum();
    let mut room = (settings.changelog_keep_size).min(stored.saturating_sub(lacking));
    let mut kept = HashMap::default();
    for (time, start, database, bytes) in all.into_iter().rev() {
        let age = u128::from(now.0.abs_diff(time.0));
        if age >= settings.changelog_keep_time.as_micros() || bytes > room || room == 0 {
            break;
        }
        room -= bytes;
        kept.insert(database, start);
    }
    kept
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::storage::disk::Space;

    const NOW: Timestamp = Timestamp(1000);

    /// Segment `n` starts at `n`, and has 10 bytes.
    fn log(database: u32, times: &[Option<i64>]) -> (Oid, Vec<Span>) {
        let span = |(n, time): (u64, &Option<i64>)| Span {
            start: Lsn(n),
            end: Lsn(n + 1),
            bytes: 10,
            latest: time.map(Timestamp),
        };
        (Oid(database), (0..).zip(times).map(span).collect())
    }

    fn kept(logs: &[(Oid, Vec<Span>)], micros: u64, size: u64, lacking: u64) -> [Option<u64>; 2] {
        let settings = Settings {
            changelog_keep_time: Duration::from_micros(micros),
            changelog_keep_size: size,
            ..Settings::default()
        };
        let plan = plan(logs, NOW, &settings, lacking);
        [1, 2].map(|database| plan.get(&Oid(database)).map(|lsn| lsn.0))
    }

    #[test]
    fn the_oldest_goes_first_for_age_for_size_and_for_room() {
        let logs = [
            log(1, &[Some(100), Some(500), Some(900)]),
            log(2, &[Some(300), Some(700)]),
        ];
        assert_eq!(kept(&logs, 2000, 50, 0), [Some(0), Some(0)]);
        assert_eq!(kept(&logs, 600, 50, 0), [Some(1), Some(1)]);
        assert_eq!(kept(&logs, 2000, 29, 0), [Some(2), Some(1)]);
        assert_eq!(kept(&logs, 2000, 50, 1), [Some(1), Some(0)]);
        assert_eq!(kept(&logs, 2000, 50, 31), [Some(2), None]);
        for (micros, size, lacking) in [(0, 50, 0), (2000, 0, 0), (2000, 50, 99)] {
            assert_eq!(kept(&logs, micros, size, lacking), [None, None]);
        }
    }

    #[test]
    fn odd_times_leave_no_hole_and_stay_within_the_size() {
        let logs = [log(1, &[Some(900), Some(100), Some(5000), None])];
        assert_eq!(kept(&logs, 200, 50, 0), [Some(0), None]);
        assert_eq!(kept(&logs, 200, 30, 0), [Some(1), None]);
        assert_eq!(kept(&logs, 0, 50, 0), [None, None]);
    }

    #[test]
    fn history_yields_before_the_log_is_short() {
        for total in [64 << 20, 1 << 40] {
            let budget = |available| Budget {
                space: Space { total, available },
                segment: 1 << 20,
                reserve: u64::MAX,
                undecoded: Some(0),
            };
            let mut settings = Settings::default();
            assert_eq!(lacking(&budget(total / 2), &settings), 0);
            let tight = budget(8 << 20);
            assert!(tight.shortfall() == 0 && lacking(&tight, &settings) > 0);
            settings.min_free_space = total / 2;
            assert!(lacking(&budget(total / 2), &settings) > 0);
        }
    }
}
