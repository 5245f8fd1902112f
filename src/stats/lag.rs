//! How long a consumer takes to acknowledge a position, by this server's clock alone.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use walrelay_wire::Lsn;

/// At this many samples, every other one is dropped, so that a stalled consumer takes bounded
/// memory.
const MAX_SAMPLES: usize = 64;

/// Measures the lag of one position: write, flush or apply.
#[derive(Default)]
pub struct LagTracker {
    /// Positions that are not acknowledged yet, and when each was there to be sent.
    pending: VecDeque<(Lsn, Instant)>,
    acknowledged: Lsn,
    lag: Option<Duration>,
}

impl LagTracker {
    pub fn sample(&mut self, lsn: Lsn, now: Instant) {
        if lsn <= self.pending.back().map_or(self.acknowledged, |last| last.0) {
            return;
        }
        if self.pending.len() == MAX_SAMPLES {
            let mut keep = [true, false].into_iter().cycle();
            self.pending.retain(|_| keep.next() == Some(true));
        }
        self.pending.push_back((lsn, now));
    }

    pub fn acknowledge(&mut self, lsn: Lsn, now: Instant) {
        self.acknowledged = lsn;
        while let Some((_, sampled)) = self.pending.pop_front_if(|first| first.0 <= lsn) {
            self.lag = Some(now.saturating_duration_since(sampled));
        }
    }

    /// The last measured lag, or the age of what is outstanding if that is more. `None` if the
    /// consumer does not report this position.
    pub fn lag(&self, now: Instant) -> Option<Duration> {
        self.acknowledged.valid()?;
        let oldest = self.pending.front();
        let outstanding = oldest.map(|(_, sampled)| now.saturating_duration_since(*sampled));
        self.lag.max(outstanding)
    }

    /// Drops a measurement that has gone stale, if nothing is outstanding.
    pub fn settle(&mut self) {
        if self.pending.is_empty() {
            self.lag = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_is_measured_grows_in_a_stall_and_clears() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let lag = |tracker: &LagTracker, now| tracker.lag(at(now)).map(|lag| lag.as_secs());
        let mut tracker = LagTracker::default();
        tracker.sample(Lsn(10), at(0));
        assert_eq!(lag(&tracker, 1), None);
        tracker.acknowledge(Lsn(10), at(2));
        assert_eq!(lag(&tracker, 5), Some(2));

        for second in 10..1000 {
            tracker.sample(Lsn(100 + second), at(second));
        }
        assert!(tracker.pending.len() <= MAX_SAMPLES);
        tracker.settle();
        assert_eq!(lag(&tracker, 1010), Some(1000));

        tracker.acknowledge(Lsn(1099), at(1002));
        assert_eq!(lag(&tracker, 1010), Some(3));
        tracker.settle();
        assert_eq!(lag(&tracker, 1010), None);
    }
}
