//! Group commit: when the writer delays a flush for more committers, and when it stays awake after
//! one.
//!
//! Each flush costs a sync here and one on every synchronous standby, so concurrent committers are
//! better served by fewer and larger ones. A lone committer is never delayed. Its main cost is
//! waking the writer, so the writer stays awake if it commits back to back.

use std::time::Duration;

/// However slow the disk, no commit is held back for longer.
const MAX_GATHER: Duration = Duration::from_millis(1);
/// About one round trip to a client on the same machine.
const MAX_SPIN: Duration = Duration::from_micros(150);

#[derive(Default)]
pub(super) struct GroupCommit {
    /// The requests that the next flush will serve.
    waiting: usize,
    /// Those that the last one served.
    served: usize,
    /// A moving average.
    flush_time: Duration,
    /// How long the writer last had to wait for work.
    pause: Duration,
}

impl GroupCommit {
    pub fn request(&mut self) {
        self.waiting += 1;
    }

    /// Notes that the writer has taken the buffer, and with it every waiting request.
    pub fn take(&mut self) {
        self.served = std::mem::take(&mut self.waiting);
    }

    pub fn record(&mut self, pause: Duration, flush_time: Duration) {
        self.pause = pause;
        self.flush_time = (self.flush_time * 7 + flush_time.min(MAX_GATHER)) / 8;
    }

    /// How long to wait for more committers, unless as many wait as the last flush served. Two
    /// flushes' time is about what they need to come back by way of a standby.
    pub fn gather(&self) -> Option<Duration> {
        (1..self.served)
            .contains(&self.waiting)
            .then_some(MAX_GATHER.min(2 * self.flush_time))
    }

    /// How long to stay awake for a lone committer that came back that quickly last time.
    pub fn spin(&self) -> Option<Duration> {
        (self.served == 1 && self.pause < MAX_SPIN).then_some(MAX_SPIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(served: usize, pause: Duration) -> GroupCommit {
        let mut group = GroupCommit::default();
        for _ in 0..100 {
            (0..served).for_each(|_| group.request());
            group.take();
            group.record(pause, Duration::from_secs(1));
        }
        group
    }

    #[test]
    fn a_crowd_is_waited_for_within_a_bound() {
        let mut group = after(3, Duration::ZERO);
        assert_eq!((group.gather(), group.spin()), (None, None));
        group.request();
        assert!((MAX_GATHER / 2..=MAX_GATHER).contains(&group.gather().unwrap()));
        group.request();
        group.request();
        assert_eq!(group.gather(), None);
    }

    #[test]
    fn a_lone_committer_is_never_held_back() {
        let mut group = after(1, Duration::ZERO);
        assert_eq!(group.spin(), Some(MAX_SPIN));
        group.request();
        assert_eq!(group.gather(), None);
        assert_eq!(after(1, MAX_SPIN).spin(), None);
    }
}
