//! Named time zones, from the host's tzdata. No other module reads them.
//!
//! A zone's name turns up deep inside synchronous code, such as a cast or the printing of a row.
//! So the lookup is synchronous too, and takes its thread out of Tokio's workers while it reads.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use jiff::tz::TimeZone;
use parking_lot::Mutex;

/// How long an answer is reused, so that an update of tzdata takes effect without a restart.
const MAX_AGE: Duration = Duration::from_secs(60);
/// Clients choose the names, so the cache has bounds. tzdata's names are fewer and shorter.
const MAX_NAMES: usize = 2048;
const MAX_NAME_BYTES: usize = 255;

/// The zone called `name`, in any case. It can block the calling task, but no other. On a runtime
/// with a single thread, call it inside [`crate::blocking::blocking`].
pub fn find_zone(name: &str) -> Option<TimeZone> {
    type Answers = BTreeMap<String, (Instant, Option<TimeZone>)>;
    static ANSWERS: Mutex<Answers> = Mutex::new(Answers::new());
    if name.len() > MAX_NAME_BYTES {
        return None;
    }
    if let Some((read, zone)) = ANSWERS.lock().get(name)
        && read.elapsed() < MAX_AGE
    {
        return zone.clone();
    }
    let zone = tokio::task::block_in_place(|| TimeZone::get(name).ok());
    let mut answers = ANSWERS.lock();
    if answers.len() >= MAX_NAMES {
        answers.clear();
    }
    answers.insert(name.to_owned(), (Instant::now(), zone.clone()));
    zone
}
