//! The tasks that wait for a flush. Each is woken once, by the flush that covers its position.

use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use walrelay_wire::Lsn;

use super::Log;

pub(super) struct Waiters {
    flushed: AtomicU64,
    /// Not sorted: a flush takes the whole buffer, so at most two flushes scan each entry.
    queue: Mutex<Vec<(Lsn, Waker)>>,
}

impl Waiters {
    pub fn new(flushed: Lsn) -> Waiters {
        Waiters {
            flushed: AtomicU64::new(flushed.0),
            queue: Mutex::default(),
        }
    }

    pub fn release(&self, flushed: Lsn) {
        let released: Vec<_> = {
            let mut queue = self.queue.lock();
            self.flushed.store(flushed.0, Ordering::Release);
            queue.extract_if(.., |(lsn, _)| *lsn <= flushed).collect()
        };
        released.into_iter().for_each(|(_, waker)| waker.wake());
    }
}

impl Log {
    #[inline]
    pub fn is_flushed(&self, lsn: Lsn) -> bool {
        self.0.waiters.flushed.load(Ordering::Acquire) >= lsn.0
    }

    /// Waits for a flush that has been requested, of a position that has been appended.
    pub async fn wait_flushed(&self, lsn: Lsn) {
        let mut registered: Option<Waker> = None;
        poll_fn(|cx| {
            if self.is_flushed(lsn) {
                return Poll::Ready(());
            }
            if !registered
                .as_ref()
                .is_some_and(|waker| waker.will_wake(cx.waker()))
            {
                let mut queue = self.0.waiters.queue.lock();
                if self.is_flushed(lsn) {
                    return Poll::Ready(());
                }
                queue.push((lsn, cx.waker().clone()));
                registered = Some(cx.waker().clone());
            }
            Poll::Pending
        })
        .await;
    }
}
