//! Committers that wait for one level of acknowledgement, in LSN order.
//!
//! They arrive nearly in order and leave from the front, so both cost a constant. A waiter takes
//! the lock once, to register, and learns of its release from an atomic.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use walrelay_wire::Lsn;

/// Both atomics change only under the lock.
#[derive(Default)]
pub struct Queue {
    /// The highest position that a quorum has had.
    released: AtomicU64,
    /// Rises each time waiting is turned on or off, and is odd while it is on. A waiter that
    /// registered at an earlier value is released.
    era: AtomicU64,
    waiters: Mutex<Waiters>,
}

#[derive(Default)]
struct Waiters {
    sorted: VecDeque<(Key, Waker)>,
    tickets: u64,
    /// Reused to carry wakers out of the lock.
    spare: Vec<Waker>,
}

/// The ticket tells apart waiters for one position.
type Key = (Lsn, u64);

impl Waiters {
    fn find(&self, key: Key) -> Result<usize, usize> {
        match self.sorted.back() {
            Some((last, _)) if *last >= key => self.sorted.binary_search_by_key(&key, |w| w.0),
            _ => Err(self.sorted.len()),
        }
    }
}

impl Queue {
    #[inline]
    pub fn is_required(&self) -> bool {
        self.era.load(Ordering::Acquire) % 2 == 1
    }

    /// Turns waiting on or off. Turning it off releases every waiter. Calls must not overlap.
    pub fn set_required(&self, required: bool) {
        if required != self.is_required() {
            self.wake_through(Lsn::MAX, || self.era.fetch_add(1, Ordering::Release));
        }
    }

    /// Releases the commits that wait for `lsn` or less. Calls must not overlap.
    pub fn release(&self, lsn: Lsn) {
        if lsn.0 > self.released.load(Ordering::Relaxed) {
            self.wake_through(lsn, || self.released.swap(lsn.0, Ordering::Release));
        }
    }

    fn wake_through(&self, lsn: Lsn, publish: impl FnOnce() -> u64) {
        let mut waiters = self.waiters.lock();
        publish();
        let freed = waiters.sorted.partition_point(|(key, _)| key.0 <= lsn);
        if freed == 0 {
            return;
        }
        let mut wakers = std::mem::take(&mut waiters.spare);
        wakers.extend(waiters.sorted.drain(..freed).map(|(_, waker)| waker));
        drop(waiters);
        wakers.drain(..).for_each(Waker::wake);
        self.waiters.lock().spare = wakers;
    }

    pub fn waiting(&self) -> usize {
        self.waiters.lock().sorted.len()
    }

    pub fn wait(&self, lsn: Lsn) -> Wait<'_> {
        Wait {
            queue: self,
            lsn,
            era: self.era.load(Ordering::Acquire),
            ticket: None,
        }
    }
}

pub struct Wait<'a> {
    queue: &'a Queue,
    lsn: Lsn,
    era: u64,
    ticket: Option<u64>,
}

impl Wait<'_> {
    #[inline]
    fn is_over(&self) -> bool {
        self.queue.released.load(Ordering::Acquire) >= self.lsn.0
            || self.era.is_multiple_of(2)
            || self.queue.era.load(Ordering::Acquire) != self.era
    }
}

impl Future for Wait<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.is_over() {
            return Poll::Ready(());
        }
        let mut waiters = self.queue.waiters.lock();
        if self.is_over() {
            return Poll::Ready(());
        }
        let ticket = *self.ticket.get_or_insert_with(|| {
            waiters.tickets += 1;
            waiters.tickets
        });
        let key = (self.lsn, ticket);
        match waiters.find(key) {
            Ok(at) => waiters.sorted[at].1.clone_from(cx.waker()),
            Err(at) => waiters.sorted.insert(at, (key, cx.waker().clone())),
        }
        Poll::Pending
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket
            && !self.is_over()
        {
            let mut waiters = self.queue.waiters.lock();
            if let Ok(at) = waiters.find((self.lsn, ticket)) {
                waiters.sorted.remove(at);
            }
        }
    }
}
