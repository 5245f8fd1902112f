//! Decides whether acknowledgements may be gathered. No I/O and no clock: time is an argument.
//!
//! Each acknowledgement wakes the upstream's sender, which costs the database CPU, and matters at
//! once only if something there waits for it. The stream does not say so. The receiver therefore
//! asks for the upstream's settings, but only while WAL comes often enough to be worth it, and is
//! prompt unless it has a recent answer that nothing waits.

use std::time::{Duration, Instant};

/// The time between lazy acknowledgements.
const LAZY_INTERVAL: Duration = Duration::from_millis(20);
/// Traffic is dense if this many messages of WAL come within [`DENSE_TIME`].
const DENSE_MESSAGES: u32 = 100;
const DENSE_TIME: Duration = Duration::from_millis(500);
/// An answer that nothing waits is renewed after half of this time, if traffic is still dense.
const ANSWER_LIFETIME: Duration = Duration::from_secs(10);
/// The pause after an answer that something waits, or after a failure to get one.
const LONG_PAUSE: Duration = Duration::from_secs(60);
/// The pause after an answer that the traffic has put in doubt.
const SHORT_PAUSE: Duration = Duration::from_secs(1);
/// If WAL stops coming before this many acknowledgements in a row, commits seem to wait for them.
const SUSPICIOUS_STALLS: u32 = 3;

pub struct Laziness {
    /// Since when messages are being counted, and how many have come.
    counted: (Instant, u32),
    last_batch: Instant,
    /// When the upstream answered that nothing waits.
    allowed_at: Option<Instant>,
    next_question: Instant,
    stalls: u32,
}

impl Laziness {
    pub fn new(now: Instant) -> Laziness {
        Laziness {
            counted: (now, 0),
            last_batch: now,
            allowed_at: None,
            next_question: now,
            stalls: 0,
        }
    }

    /// Notes a batch of WAL. Returns whether to ask the upstream now.
    pub fn received(&mut self, now: Instant, messages: u32) -> bool {
        self.last_batch = now;
        self.counted.1 += messages;
        if self.counted.1 < DENSE_MESSAGES {
            return false;
        }
        let (since, _) = std::mem::replace(&mut self.counted, (now, 0));
        let asks = now - since <= DENSE_TIME && now >= self.next_question;
        if asks {
            self.next_question = now + LONG_PAUSE;
        }
        asks
    }

    /// Takes the answer to whether anything upstream may wait for the relay.
    pub fn answered(&mut self, now: Instant, may_wait: bool) {
        (self.allowed_at, self.stalls) = ((!may_wait).then_some(now), 0);
        if !may_wait {
            self.next_question = now + ANSWER_LIFETIME / 2;
        }
    }

    /// Notes an acknowledgement. Stalls before them reveal a change of the upstream's settings
    /// sooner than the next question would.
    pub fn acknowledged(&mut self, now: Instant) {
        let stalled = now - self.last_batch >= LAZY_INTERVAL / 2;
        self.stalls = if stalled { self.stalls + 1 } else { 0 };
        if self.stalls == SUSPICIOUS_STALLS {
            self.stalls = 0;
            if let Some(allowed_at) = self.allowed_at.take() {
                self.next_question = allowed_at + SHORT_PAUSE;
            }
        }
    }

    /// The least time between two reports of progress.
    pub fn interval(&self, now: Instant) -> Duration {
        match self.allowed_at {
            Some(at) if now - at < ANSWER_LIFETIME => LAZY_INTERVAL,
            _ => Duration::ZERO,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// Runs traffic with a batch every `gap` ms. Returns the seconds in which the upstream is asked.
    fn questions(gap: u32, seconds: u32, may_wait: bool) -> Vec<u64> {
        let start = Instant::now();
        let (mut laziness, mut asked) = (Laziness::new(start), Vec::new());
        for now in (0..seconds * 1000 / gap).map(|batch| start + batch * gap * MS) {
            if laziness.received(now, 1) {
                laziness.answered(now, may_wait);
                asked.push((now - start).as_secs());
            }
            laziness.acknowledged(now);
            let is_lazy = !laziness.interval(now).is_zero();
            assert_eq!(is_lazy, !may_wait && !asked.is_empty());
        }
        asked
    }

    #[test]
    fn only_dense_traffic_that_nothing_waits_for_is_acknowledged_lazily() {
        assert_eq!(questions(1, 12, false), [0, 5, 10]);
        assert_eq!(questions(1, 70, true), [0, 60]);
        assert_eq!(questions(10, 70, false), [0; 0]);
    }

    #[test]
    fn an_answer_expires() {
        let start = Instant::now();
        let mut laziness = Laziness::new(start);
        laziness.answered(start, false);
        assert_eq!(laziness.interval(start + 9999 * MS), LAZY_INTERVAL);
        assert_eq!(laziness.interval(start + 10_000 * MS), Duration::ZERO);
    }

    #[test]
    fn commits_that_stall_until_they_are_acknowledged_end_the_laziness() {
        let start = Instant::now();
        let (mut laziness, mut now) = (Laziness::new(start), start);
        laziness.answered(now, false);
        for _ in 0..SUSPICIOUS_STALLS {
            assert_eq!(laziness.interval(now), LAZY_INTERVAL);
            laziness.received(now + MS, 1);
            now += LAZY_INTERVAL;
            laziness.acknowledged(now);
        }
        assert_eq!(laziness.interval(now), Duration::ZERO);
        let asked = (1..2000).find(|&n| laziness.received(now + n * MS, 1));
        assert!((900..1100).contains(&asked.unwrap()));
    }
}
