//! Decides whether a primary's decoder wakes at every flush, or "dozes": it then wakes on a timer,
//! because the recent WAL was all for databases without slots.

use std::time::Duration;

use walrelay_wire::Lsn;

/// How far a quiet slot's position can be behind while the decoder dozes.
pub const DOZE_TIME: Duration = Duration::from_millis(50);
/// How many steps over unwanted WAL it takes to start dozing. A slot's database that is written
/// more often keeps the decoder awake, since ending a doze costs an extra wake-up.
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

    /// Notes that the timer ended a doze. If no WAL came meanwhile, dozing stops, so that an idle
    /// server runs no timer.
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
