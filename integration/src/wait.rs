//! Waiting for a condition, never for a length of time.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// How long anything may take before a test fails. Generous, because test machines are loaded.
pub const DEADLINE: Duration = Duration::from_secs(90);

pub(crate) fn poll<T>(limit: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    loop {
        let found = probe();
        let waited = started.elapsed();
        if found.is_some() || waited > limit {
            return found;
        }
        std::thread::sleep(
            (waited / 8).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        );
    }
}

/// Calls `probe` until it returns something.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    let Some(found) = poll(DEADLINE, probe) else {
        panic!("gave up waiting for {what}");
    };
    found
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Calls `probe` until it returns `expected`. A failure shows what it returned last.
#[track_caller]
pub fn wait_eq<T: PartialEq<E> + Debug, E: Debug>(expected: E, mut probe: impl FnMut() -> T) {
    let mut last = None;
    let equal = poll(DEADLINE, || {
        (*last.insert(probe()) == expected).then_some(())
    });
    assert!(
        equal.is_some(),
        "gave up waiting for {expected:?}; last saw {last:?}"
    );
}
