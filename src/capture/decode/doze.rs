//! Decides whether the decoder waits for the next flush, or dozes through some.

use std::time::Duration;

use walrelay_wire::Lsn;

/// How far a quiet slot's position can be behind while the decoder dozes.
pub const DOZE_TIME: Duration = Duration::from_millis(50);
/// A database that is written now and then keeps the decoder awake, which is cheaper than waking it
/// at the append and again at the flush.
const IDLE_STEPS: u32 = 8;

#[derive(Default)]
pub struct Doze {
    wanted: Lsn,
    position: Lsn,
    /// Steps in a row over WAL that nobody waited for.
    idle_steps: u32,
}

impl Doze {
    /// Takes the decoder's position, and the position that someone waits for.
    pub fn observe(&mut self, position: Lsn, wanted: Lsn) {
        if std::mem::replace(&mut self.wanted, wanted) != wanted || position < wanted {
            self.idle_steps = 0;
        } else if position != self.position {
            self.idle_steps = self.idle_steps.saturating_add(1);
        }
        self.position = position;
    }

    pub fn dozes(&self) -> bool {
        self.idle_steps >= IDLE_STEPS
    }

    /// A doze has ended with the log at `flushed`. An idle log is waited for without a timer.
    pub fn woke(&mut self, flushed: Lsn) {
        if flushed <= self.position {
            self.idle_steps = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_dozes_only_while_the_log_grows_and_nobody_waits() {
        let (mut doze, mut end) = (Doze::default(), Lsn(100));
        let mut dozes_after_steps = |doze: &mut Doze, wanted| {
            for _ in 0..=IDLE_STEPS {
                end += 10;
                doze.observe(end, wanted);
            }
            doze.dozes()
        };
        assert!(dozes_after_steps(&mut doze, Lsn(50)));
        assert!(!dozes_after_steps(&mut doze, Lsn::MAX));
        assert!(dozes_after_steps(&mut doze, Lsn(50)));
        doze.observe(doze.position, Lsn(60));
        assert!(!doze.dozes());
        assert!(dozes_after_steps(&mut doze, Lsn(60)));
        doze.woke(doze.position + 10);
        assert!(doze.dozes());
        doze.woke(doze.position);
        assert!(!doze.dozes());
    }
}
