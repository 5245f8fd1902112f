//! What a relay tells its upstream and when, and when it gives a connection up. No I/O and no
//! clock: time is an argument.

use std::time::{Duration, Instant};

use walrelay_proto::Lsn;

use crate::stats::Positions;
use crate::syncrep::Quorum;

/// How long an upstream that is shutting down is kept waiting for the relay's quorum.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);
/// A sender that is shutting down asks again as soon as it is answered. Any other waits for half
/// of `wal_sender_timeout` first.
const INSISTENT: Duration = Duration::from_millis(450);
/// Keeps that exchange from spinning.
const REPEAT_PAUSE: Duration = Duration::from_millis(50);

/// What may be acknowledged, given what the relay has made durable and what it said before.
pub fn acknowledgement(before: Positions, durable: Lsn, quorum: Quorum) -> Positions {
    let allowed = match quorum {
        Quorum::NotRequired => [durable; 3],
        Quorum::Missing => return before,
        // Some consumers report a flush position only.
        Quorum::Reached(had) => [had.write.max(had.flush), had.flush, had.apply],
    };
    let before = before.to_array();
    std::array::from_fn(|level| allowed[level].min(durable).max(before[level])).into()
}

#[derive(Clone, Copy, Debug)]
pub struct Intervals {
    pub timeout: Option<Duration>,
    pub status: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    Status {
        reply_requested: bool,
    },
    /// Nothing has come for `wal_receiver_timeout`.
    Silent,
    /// The upstream cannot finish its shutdown until it is acknowledged or left.
    ShutdownHeldUp,
}

pub struct Pace {
    heard: Instant,
    pinged: bool,
    /// The last status update.
    told: Option<(Instant, Positions)>,
    asked: bool,
    /// The first and last of an unbroken run of requests for what cannot be acknowledged.
    pressed: Option<(Instant, Instant)>,
}

impl Pace {
    pub fn new(now: Instant) -> Pace {
        Pace {
            heard: now,
            pinged: false,
            told: None,
            asked: false,
            pressed: None,
        }
    }

    pub fn heard(&mut self, now: Instant) {
        (self.heard, self.pinged) = (now, false);
    }

    /// The upstream asked for a reply. `withheld`: it has sent more than can be acknowledged.
    pub fn asked(&mut self, now: Instant, withheld: bool) {
        self.asked = true;
        let run = self.pressed.filter(|&(_, last)| now - last < INSISTENT);
        self.pressed = withheld.then(|| (run.map_or(now, |(first, _)| first), now));
    }

    /// What to do now. A status update is taken as sent.
    pub fn poll(&mut self, now: Instant, intervals: Intervals, ack: Positions) -> Option<Due> {
        if (self.pressed).is_some_and(|(first, last)| last - first >= SHUTDOWN_GRACE) {
            return Some(Due::ShutdownHeldUp);
        }
        let [silent, ping, answer, routine] = self
            .times(intervals)
            .map(|at| at.is_some_and(|at| at <= now));
        if silent {
            return Some(Due::Silent);
        }
        let news = self.told.is_none_or(|(_, told)| told != ack);
        (news || ping || answer || routine).then(|| {
            (self.told, self.asked) = (Some((now, ack)), false);
            self.pinged |= ping;
            Due::Status {
                reply_requested: ping,
            }
        })
    }

    /// When to poll again if nothing happens.
    pub fn deadline(&self, intervals: Intervals) -> Option<Instant> {
        self.times(intervals).into_iter().flatten().min()
    }

    fn times(&self, Intervals { timeout, status }: Intervals) -> [Option<Instant>; 4] {
        let told = self.told.map(|(at, _)| at);
        [
            timeout.map(|timeout| self.heard + timeout),
            (timeout.filter(|_| !self.pinged)).map(|timeout| self.heard + timeout / 2),
            told.filter(|_| self.asked).map(|at| at + REPEAT_PAUSE),
            told.zip(status).map(|(at, interval)| at + interval),
        ]
    }
}

/// The pauses between attempts to connect. They double, up to a limit.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    pub fn next(&mut self, limit: Duration) -> Duration {
        let pause = Duration::from_millis(50 << self.failures.min(20));
        self.failures = self.failures.saturating_add(1);
        pause.min(limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVALS: Intervals = Intervals {
        timeout: Some(Duration::from_secs(60)),
        status: Some(Duration::from_secs(25)),
    };

    fn at(positions: [u64; 3]) -> Positions {
        positions.map(Lsn).into()
    }

    #[test]
    fn only_what_the_relay_and_its_quorum_have_is_acknowledged() {
        let ack = |quorum| acknowledgement(at([5, 4, 3]), Lsn(20), quorum);
        assert_eq!(ack(Quorum::NotRequired), at([20, 20, 20]));
        assert_eq!(ack(Quorum::Missing), at([5, 4, 3]));
        assert_eq!(ack(Quorum::Reached(at([30, 9, 8]))), at([20, 9, 8]));
        assert_eq!(ack(Quorum::Reached(at([0, 9, 0]))), at([9, 9, 3]));
    }

    #[test]
    fn a_quiet_upstream_is_told_then_asked_then_left() {
        let start = Instant::now();
        let (mut pace, mut now, mut seen) = (Pace::new(start), start, Vec::new());
        while seen.last().is_none_or(|(_, due)| *due != Due::Silent) {
            let due = pace.poll(now, INTERVALS, at([1; 3])).unwrap();
            seen.push(((now - start).as_secs(), due));
            now = pace.deadline(INTERVALS).unwrap();
        }
        let status = |reply_requested| Due::Status { reply_requested };
        let expected = [
            (0, status(false)),
            (25, status(false)),
            (30, status(true)),
            (55, status(false)),
            (60, Due::Silent),
        ];
        assert_eq!(seen, expected);
    }

    #[test]
    fn only_an_insistent_upstream_that_is_kept_waiting_is_left() {
        let left_after = |milliseconds: u64, withheld| {
            let start = Instant::now();
            let mut pace = Pace::new(start);
            (0..200).map(|n| n * milliseconds).find(|&elapsed| {
                let now = start + Duration::from_millis(elapsed);
                pace.heard(now);
                pace.asked(now, withheld);
                pace.poll(now, INTERVALS, at([1; 3])).unwrap() == Due::ShutdownHeldUp
            })
        };
        assert_eq!(left_after(60, true), Some(3000));
        assert_eq!(left_after(60, false), None);
        assert_eq!(left_after(500, true), None);
    }
}
