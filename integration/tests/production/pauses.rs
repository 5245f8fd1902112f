//! How long the database and the consumers stand still.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crate::consumers::CONSUMERS;
use crate::faults::Fault;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(50);

struct Seen {
    furthest: u64,
    moved: Instant,
    longest_pause: Duration,
}

impl Seen {
    fn note(&mut self, count: u64) {
        if count > self.furthest {
            self.longest_pause = self.longest_pause.max(self.moved.elapsed());
            (self.furthest, self.moved) = (count, Instant::now());
        }
    }
}

/// Samples a count of transactions until it is dropped. A repeat is no progress.
pub struct Watch(Arc<Mutex<Seen>>);

impl Watch {
    /// Each source has a thread, since one that hangs must not stop the others.
    pub fn start<F>(sources: impl IntoIterator<Item = F>) -> Watch
    where
        F: FnMut() -> Option<u64> + Send + 'static,
    {
        let watch = Watch(Arc::new(Mutex::new(Seen {
            furthest: 0,
            moved: Instant::now(),
            longest_pause: Duration::ZERO,
        })));
        for mut sample in sources {
            let shared = Arc::downgrade(&watch.0);
            thread::spawn(move || {
                while let (count, Some(seen)) = (sample().unwrap_or(0), shared.upgrade()) {
                    seen.lock().unwrap().note(count);
                    drop(seen);
                    thread::sleep(SAMPLE_INTERVAL);
                }
            });
        }
        watch
    }

    pub fn furthest(&self) -> u64 {
        self.0.lock().unwrap().furthest
    }

    pub fn take_pause(&self) -> Duration {
        std::mem::take(&mut self.0.lock().unwrap().longest_pause)
    }
}

/// Prints as the manual's table: the median and the longest pause, in seconds.
#[derive(Default)]
pub struct Pauses(BTreeMap<Fault, Vec<[Duration; 4]>>);

impl Pauses {
    pub fn add(&mut self, fault: Fault, pauses: [Duration; 4]) {
        self.0.entry(fault).or_default().push(pauses);
    }
}

impl fmt::Display for Pauses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "| Fault | Times | database | {} |",
            CONSUMERS.join(" | ")
        )?;
        writeln!(f, "|---|---|---|---|---|---|")?;
        for (fault, all) in &self.0 {
            write!(f, "| {} | {} |", fault.name(), all.len())?;
            for column in 0..4 {
                let mut pauses: Vec<_> = all.iter().map(|pauses| pauses[column]).collect();
                pauses.sort();
                let [median, longest] =
                    [pauses.len() / 2, pauses.len() - 1].map(|at| pauses[at].as_secs_f64());
                write!(f, " {median:.1} / {longest:.1} |")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
