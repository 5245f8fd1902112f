//! Counters, gauges and histograms that take no lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

#[derive(Default)]
pub struct Counter {
    total: AtomicU64,
    at_reset: AtomicU64,
}

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.total.fetch_add(amount, Relaxed);
    }

    #[inline]
    pub fn increment(&self) {
        self.add(1);
    }

    /// The count since the server started.
    pub fn get(&self) -> u64 {
        self.total.load(Relaxed)
    }

    pub fn since_reset(&self) -> u64 {
        self.get().saturating_sub(self.at_reset.load(Relaxed))
    }

    pub(super) fn reset(&self) {
        self.at_reset.store(self.get(), Relaxed);
    }
}

#[derive(Default)]
pub struct Gauge(AtomicU64);

impl Gauge {
    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Adds one until the result is dropped.
    pub fn hold(&self) -> impl Drop {
        struct Held<'a>(&'a Gauge);
        impl Drop for Held<'_> {
            fn drop(&mut self) {
                self.0.0.fetch_sub(1, Relaxed);
            }
        }
        self.0.fetch_add(1, Relaxed);
        Held(self)
    }
}

const BUCKETS: usize = 32;

/// Counts values by the power of two at or above them. Times are in microseconds.
#[derive(Default)]
pub struct Histogram {
    buckets: [AtomicU64; BUCKETS],
    sum: Counter,
}

pub struct HistogramSnapshot {
    /// How many values were at most `1 << index`. The last counts all.
    pub cumulative: [u64; BUCKETS],
    pub sum: u64,
}

impl Histogram {
    #[inline]
    pub fn record(&self, value: u64) {
        let power = u64::BITS - value.saturating_sub(1).leading_zeros();
        self.buckets[(power as usize).min(BUCKETS - 1)].fetch_add(1, Relaxed);
        self.sum.add(value);
    }

    #[inline]
    pub fn record_time(&self, time: Duration) {
        self.record(time.as_micros() as u64);
    }

    pub fn sum(&self) -> &Counter {
        &self.sum
    }

    pub fn snapshot(&self) -> HistogramSnapshot {
        let mut count = 0;
        let cumulative = self.buckets.each_ref().map(|bucket| {
            count += bucket.load(Relaxed);
            count
        });
        let sum = self.sum.get();
        HistogramSnapshot { cumulative, sum }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_includes_its_bound() {
        let histogram = Histogram::default();
        for value in [0, 1, 2, 3, 4, 5, 1 << 40] {
            histogram.record(value);
        }
        let snapshot = histogram.snapshot();
        assert_eq!(snapshot.cumulative[..4], [2, 3, 5, 6]);
        assert_eq!(snapshot.cumulative[BUCKETS - 2..], [6, 7]);
        assert_eq!(snapshot.sum, 15 + (1 << 40));
    }
}
