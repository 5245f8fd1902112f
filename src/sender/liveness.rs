//! Decides when a silent consumer is asked for a reply, and when it is disconnected. The caller
//! passes the time in.

use std::time::{Duration, Instant};

pub(super) struct Liveness {
    /// `wal_sender_timeout`.
    timeout: Option<Duration>,
    heard: Instant,
    asked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Alive,
    AskForReply,
    TimedOut,
}

impl Liveness {
    pub fn new(timeout: Option<Duration>, now: Instant) -> Liveness {
        Liveness {
            timeout,
            heard: now,
            asked: false,
        }
    }

    /// A changed time-out counts from `now`, so that the consumer is asked for a reply before it
    /// expires.
    pub fn set_timeout(&mut self, timeout: Option<Duration>, now: Instant) {
        if timeout != self.timeout {
            *self = Liveness::new(timeout, now);
        }
    }

    pub fn heard(&mut self, now: Instant) {
        (self.heard, self.asked) = (now, false);
    }

    /// When [`Liveness::check`] must next be called.
    pub fn deadline(&self) -> Option<Instant> {
        self.timeout
            .map(|timeout| self.heard + if self.asked { timeout } else { timeout / 2 })
    }

    pub fn check(&mut self, now: Instant) -> Verdict {
        match self.deadline() {
            Some(deadline) if now >= deadline && self.asked => Verdict::TimedOut,
            Some(deadline) if now >= deadline => {
                // However late this check is, the consumer gets the second half to answer in.
                self.heard += now - deadline;
                self.asked = true;
                Verdict::AskForReply
            }
            _ => Verdict::Alive,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_consumer_is_asked_at_half_time_and_given_up_at_full_time() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut liveness = Liveness::new(Some(Duration::from_secs(60)), start);
        let verdicts = [29, 30, 31].map(|seconds| liveness.check(at(seconds)));
        assert_eq!(
            verdicts,
            [Verdict::Alive, Verdict::AskForReply, Verdict::Alive]
        );
        liveness.heard(at(40));
        let verdicts = [69, 200, 229, 230].map(|seconds| liveness.check(at(seconds)));
        assert_eq!(
            verdicts,
            [
                Verdict::Alive,
                Verdict::AskForReply,
                Verdict::Alive,
                Verdict::TimedOut
            ]
        );
        liveness.set_timeout(None, at(230));
        assert_eq!(
            (liveness.deadline(), liveness.check(at(9999))),
            (None, Verdict::Alive)
        );
    }
}
