//! One bound on the memory that large output takes, for all readers together.
//!
//! A chunk is small unless a value in it, or a message of wal2json, is large, and then it can take
//! a gigabyte until its reader has read it. Rendering such a chunk takes a [`Permit`], which is
//! given only while the large chunks that readers still hold are within the limit. A chunk's size
//! is not known before it is rendered, so the permits' chunks can go past the limit.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::Framing;
use crate::settings::SharedSettings;
use crate::stats::Stats;

/// A stored or decompressed value of more than this needs a permit, as does output of twice this.
pub(super) const LARGE_BYTES: usize = 1 << 20;
const MAX_PERMITS: usize = 2;

#[derive(Clone)]
pub(super) struct Budget(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    freed: watch::Sender<()>,
    settings: SharedSettings,
    stats: Stats,
}

#[derive(Default)]
struct State {
    streams: Pool,
    queries: Pool,
    permits: usize,
}

/// A stream that stalls can be ended, but an SQL client cannot. So each kind has a pool of its own,
/// and an SQL client never holds up a stream.
#[derive(Default)]
struct Pool {
    bytes: u64,
    waiting: u64,
}

impl State {
    fn pool(&mut self, framing: Framing) -> &mut Pool {
        match framing {
            Framing::Stream => &mut self.streams,
            Framing::Rows => &mut self.queries,
        }
    }
}

impl Budget {
    pub fn new(settings: SharedSettings, stats: Stats) -> Budget {
        Budget(Arc::new(Shared {
            state: Mutex::default(),
            freed: watch::Sender::new(()),
            settings,
            stats,
        }))
    }

    /// Changes when a permit may have become available.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.0.freed.subscribe()
    }

    fn limit(&self, framing: Framing) -> u64 {
        let limit = self.0.settings.get().max_logical_output_memory;
        match framing {
            Framing::Stream => limit - limit / 4,
            Framing::Rows => limit / 4,
        }
    }

    pub fn permit(&self, framing: Framing) -> Option<Permit> {
        let (limit, mut state) = (self.limit(framing), self.0.state.lock());
        (state.permits < MAX_PERMITS && state.pool(framing).bytes < limit).then(|| {
            state.permits += 1;
            Permit(self.clone())
        })
    }

    /// Counts memory that is already in use.
    pub fn lease(&self, framing: Framing, bytes: u64) -> Lease {
        self.update(framing, |pool| pool.bytes += bytes);
        Lease(self.clone(), framing, bytes)
    }

    /// Counts a reader that was refused a permit.
    pub fn wait(&self, framing: Framing) -> Waiting {
        self.update(framing, |pool| pool.waiting += 1);
        Waiting(self.clone(), framing)
    }

    /// Whether a stream waits because the others hold all that streams may.
    pub fn is_contended(&self) -> bool {
        let (limit, state) = (self.limit(Framing::Stream), self.0.state.lock());
        state.streams.waiting > 0 && state.streams.bytes >= limit
    }

    fn update(&self, framing: Framing, change: impl FnOnce(&mut Pool)) {
        let mut state = self.0.state.lock();
        change(state.pool(framing));
        let (streams, queries, stats) = (&state.streams, &state.queries, &self.0.stats.decoder);
        stats.large_output_bytes.set(streams.bytes + queries.bytes);
        (stats.large_output_waiting).set(streams.waiting + queries.waiting);
    }
}

pub(super) struct Permit(Budget);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.0.state.lock().permits -= 1;
        self.0.0.freed.send_replace(());
    }
}

/// A large chunk's share of the budget, for as long as any reader has yet to send the chunk.
pub(super) struct Lease(Budget, Framing, u64);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.update(self.1, |pool| pool.bytes -= self.2);
        self.0.0.freed.send_replace(());
    }
}

pub(super) struct Waiting(Budget, Framing);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.update(self.1, |pool| pool.waiting -= 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Settings;

    #[test]
    fn permits_stop_at_each_pools_limit_and_come_back() {
        let settings = SharedSettings::new(Settings {
            max_logical_output_memory: 400,
            ..Settings::default()
        });
        let budget = Budget::new(settings, Stats::default());
        let permits: Vec<_> = (0..9)
            .flat_map(|_| budget.permit(Framing::Stream))
            .collect();
        assert_eq!(permits.len(), MAX_PERMITS);
        drop(permits);

        let _query = budget.lease(Framing::Rows, 1000);
        assert!(budget.permit(Framing::Rows).is_none());
        assert!(budget.permit(Framing::Stream).is_some());

        let stream = budget.lease(Framing::Stream, 300);
        assert!(budget.permit(Framing::Stream).is_none() && !budget.is_contended());
        let _waiting = budget.wait(Framing::Stream);
        assert!(budget.is_contended());
        let freed = budget.subscribe();
        drop(stream);
        assert!(freed.has_changed().unwrap() && !budget.is_contended());
    }
}
