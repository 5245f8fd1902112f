//! What a relay tells its upstream and when, and when it gives a connection up. No I/O and no
//! clock: time is an argument.

use std::time::{Duration, Instant};

use walrelay_wire::replication::Keepalive;
use walrelay_wire::{Lsn, Timestamp};

use crate::stats::Positions;
use crate::syncrep::Quorum;

/// How long an upstream that is shutting down is kept waiting for the relay's quorum.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);
/// A sender that is shutting down asks again as soon as it has read a reply. Any other waits for
/// half of `wal_sender_timeout` first. A reply that itself asks for one has the sender note when it
/// read it, so both times are from the upstream's clock and the link's latency plays no part.
const INSISTENT: Duration = Duration::from_millis(200);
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
    /// The least time from one status update to the next that only reports progress.
    pub progress: Duration,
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

pub struct Timers {
    heard: Instant,
    pinged: bool,
    /// The last status update.
    told: Option<(Instant, Positions)>,
    /// There is progress that the last status update did not report.
    has_news: bool,
    asked: bool,
    /// The reply that is owed should ask for one in turn, to time the upstream's next request.
    probing: bool,
    /// When the upstream answered, by its own clock, if it has not asked since.
    answered: Option<Timestamp>,
    /// The first and last of an unbroken run of insistent requests for what cannot be acknowledged.
    pressed: Option<(Instant, Instant)>,
}

impl Timers {
    pub fn new(now: Instant) -> Timers {
        Timers {
            heard: now,
            pinged: false,
            told: None,
            has_news: false,
            asked: false,
            probing: false,
            answered: None,
            pressed: None,
        }
    }

    pub fn heard(&mut self, now: Instant) {
        (self.heard, self.pinged) = (now, false);
    }

    /// Takes a keepalive. `withheld`: the upstream has sent more than can be acknowledged.
    pub fn keepalive(&mut self, now: Instant, keepalive: Keepalive, withheld: bool) {
        if !keepalive.reply_requested {
            self.answered = Some(keepalive.sent);
            return;
        }
        (self.asked, self.probing) = (true, withheld);
        let micros = (self.answered.take()).map(|at| keepalive.sent.0.abs_diff(at.0));
        self.pressed = match micros.map(Duration::from_micros) {
            _ if !withheld => None,
            Some(pause) if pause >= INSISTENT => None,
            Some(_) => Some((self.pressed.map_or(now, |(first, _)| first), now)),
            None => self.pressed,
        };
    }

    /// What to do now. A status update is taken as sent.
    pub fn poll(&mut self, now: Instant, intervals: Intervals, ack: Positions) -> Option<Due> {
        if (self.pressed).is_some_and(|(first, last)| last - first >= SHUTDOWN_GRACE) {
            return Some(Due::ShutdownHeldUp);
        }
        self.has_news = self.told.is_none_or(|(_, told)| told != ack);
        let [silent, ping, answer, routine, progress] = self
            .times(intervals)
            .map(|at| at.is_some_and(|at| at <= now));
        if silent {
            return Some(Due::Silent);
        }
        let news = progress || self.told.is_none() || (self.has_news && self.asked);
        (news || ping || answer || routine).then(|| {
            (self.told, self.has_news, self.asked) = (Some((now, ack)), false, false);
            self.pinged |= ping;
            Due::Status {
                reply_requested: std::mem::take(&mut self.probing) || ping,
            }
        })
    }

    /// When to poll again if nothing happens.
    pub fn deadline(&self, intervals: Intervals) -> Option<Instant> {
        self.times(intervals).into_iter().flatten().min()
    }

    fn times(&self, intervals: Intervals) -> [Option<Instant>; 5] {
        let (timeout, status) = (intervals.timeout, intervals.status);
        let told = self.told.map(|(at, _)| at);
        [
            timeout.map(|timeout| self.heard + timeout),
            (timeout.filter(|_| !self.pinged)).map(|timeout| self.heard + timeout / 2),
            told.filter(|_| self.asked).map(|at| at + REPEAT_PAUSE),
            told.zip(status).map(|(at, interval)| at + interval),
            (told.filter(|_| self.has_news)).map(|at| at + intervals.progress),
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
        progress: Duration::ZERO,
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
        let (mut timers, mut now, mut seen) = (Timers::new(start), start, Vec::new());
        while seen.last().is_none_or(|(_, due)| *due != Due::Silent) {
            let due = timers.poll(now, INTERVALS, at([1; 3])).unwrap();
            seen.push(((now - start).as_secs(), due));
            now = timers.deadline(INTERVALS).unwrap();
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
    fn lazy_progress_is_reported_by_a_timer_or_when_the_upstream_asks() {
        let (start, progress) = (Instant::now(), Duration::from_millis(20));
        let lazy = Intervals {
            progress,
            ..INTERVALS
        };
        let mut timers = Timers::new(start);
        assert!(timers.poll(start, lazy, at([1; 3])).is_some());
        assert_eq!(timers.poll(start, lazy, at([2; 3])), None);
        let later = timers.deadline(lazy).unwrap();
        assert_eq!(later, start + progress);
        assert!(timers.poll(later, lazy, at([2; 3])).is_some());
        assert_eq!(
            timers.deadline(lazy),
            INTERVALS.status.map(|status| later + status)
        );

        let request = Keepalive {
            position: Lsn(3),
            sent: Timestamp(0),
            reply_requested: true,
        };
        timers.keepalive(later, request, false);
        assert!(timers.poll(later, lazy, at([3; 3])).is_some());
    }

    /// After how many milliseconds an upstream is left that asks `pause` after it reads each reply.
    fn left_after(round_trip: u64, pause: u64, withheld: bool) -> Option<u64> {
        let start = Instant::now();
        let mut timers = Timers::new(start);
        let mut probed = false;
        (1..200).map(|n| n * (round_trip + pause)).find(|&elapsed| {
            let now = start + Duration::from_millis(elapsed);
            let keepalive = |millis: u64, reply_requested| Keepalive {
                position: Lsn(2),
                sent: Timestamp(millis as i64 * 1000),
                reply_requested,
            };
            timers.heard(now);
            if probed {
                timers.keepalive(now, keepalive(elapsed - pause, false), withheld);
            }
            timers.keepalive(now, keepalive(elapsed, true), withheld);
            let due = timers.poll(now, INTERVALS, at([1; 3])).unwrap();
            probed = matches!(due, Due::Status { reply_requested } if reply_requested);
            due == Due::ShutdownHeldUp
        })
    }

    #[test]
    fn only_an_insistent_upstream_that_is_kept_waiting_is_left_whatever_the_latency() {
        for (round_trip, left) in [(60, 3120), (600, 4200), (5000, 15000)] {
            assert_eq!(left_after(round_trip, 0, true), Some(left));
            assert_eq!(left_after(round_trip, 0, false), None);
            assert_eq!(left_after(round_trip, 250, true), None);
        }
    }
}
