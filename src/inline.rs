//! Lets the thread that wakes a future poll it too, which saves waking another thread.
//!
//! Waking a thread costs more CPU than decoding and sending one small transaction. So a future can
//! be made [`Pollable`] by other threads, and mark with [`section`] where that is safe. A thread
//! that wakes such futures inside [`collect`] then polls a few of them itself, as their guest.
//! Every other wake-up goes home: to the task or thread that awaits the future.
//!
//! A guest runs no code that follows a section, and a panic is raised at home.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures::future::BoxFuture;
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::runtime::Handle;

/// The most futures that one [`collect`] takes. More are better served by several threads.
const MAX_COLLECTED: usize = 4;

thread_local! {
    /// What has been woken inside [`collect`].
    static COLLECTED: RefCell<Option<Vec<Arc<Task>>>> = const { RefCell::new(None) };
    static IS_GUEST: Cell<bool> = const { Cell::new(false) };
    /// Whether the poll that is running has stopped inside a [`section`].
    static IN_SECTION: Cell<bool> = const { Cell::new(false) };
}

struct Task {
    state: Mutex<State>,
    /// Whether the future waits inside a [`section`]. It changes under the lock on `state`.
    in_section: AtomicBool,
    home: AtomicWaker,
    /// The future's timers and jobs belong to this runtime, whoever polls it.
    runtime: Handle,
}

enum State {
    Running(BoxFuture<'static, ()>),
    Ended(std::thread::Result<()>),
}

impl Task {
    /// Returns whether the future has ended.
    fn poll(self: &Arc<Task>, state: &mut State) -> bool {
        if let State::Running(future) = state {
            let waker = Waker::from(self.clone());
            let poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
            IN_SECTION.set(false);
            match catch_unwind(AssertUnwindSafe(poll)) {
                Ok(Poll::Pending) => {}
                ended => *state = State::Ended(ended.map(drop)),
            }
            self.in_section.store(IN_SECTION.get(), Ordering::Relaxed);
        }
        matches!(state, State::Ended(_))
    }

    fn poll_as_guest(self: Arc<Task>) {
        let state = self.state.try_lock();
        let Some(mut state) = state.filter(|_| self.in_section.load(Ordering::Relaxed)) else {
            return self.home.wake();
        };
        let _context = self.runtime.enter();
        IS_GUEST.set(true);
        let ended = self.poll(&mut state);
        IS_GUEST.set(false);
        drop(state);
        if ended {
            self.home.wake();
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Task>) {
        let collect = |collected: &RefCell<Option<Vec<_>>>| match &mut *collected.borrow_mut() {
            Some(tasks) if tasks.len() < MAX_COLLECTED => {
                tasks.push(self.clone());
                true
            }
            _ => false,
        };
        if !self.in_section.load(Ordering::Relaxed) || COLLECTED.try_with(collect) != Ok(true) {
            self.home.wake();
        }
    }
}

/// A future that guests may poll while it waits in a [`section`]. Dropping it waits for such a poll
/// to end.
pub struct Pollable(Arc<Task>);

impl Pollable {
    pub fn new(future: impl Future<Output = ()> + Send + 'static) -> Pollable {
        Pollable(Arc::new(Task {
            state: Mutex::new(State::Running(Box::pin(future))),
            in_section: AtomicBool::new(false),
            home: AtomicWaker::new(),
            runtime: Handle::current(),
        }))
    }
}

impl Future for Pollable {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.home.register(cx.waker());
        let mut state = self.0.state.lock();
        if !self.0.poll(&mut state) {
            return Poll::Pending;
        }
        match std::mem::replace(&mut *state, State::Ended(Ok(()))) {
            State::Ended(Err(panic)) => resume_unwind(panic),
            _ => Poll::Ready(()),
        }
    }
}

impl Drop for Pollable {
    fn drop(&mut self) {
        // Wakers keep the task alive, and must not keep what the future holds.
        let state = std::mem::replace(&mut *self.0.state.lock(), State::Ended(Ok(())));
        if let State::Ended(Err(panic)) = state
            && !std::thread::panicking()
        {
            resume_unwind(panic);
        }
    }
}

/// Runs `future`, which guests may poll if it is part of a [`Pollable`]. It must not wait for long
/// in a poll, nor call `block_on` or `block_in_place`.
pub async fn section<F: Future>(mut future: Pin<&mut F>) -> F::Output {
    let output = poll_fn(|cx| {
        let poll = future.as_mut().poll(cx);
        IN_SECTION.set(poll.is_pending());
        poll
    });
    let output = output.await;
    poll_fn(|cx| match is_guest() {
        true => {
            cx.waker().wake_by_ref();
            Poll::Pending
        }
        false => Poll::Ready(()),
    })
    .await;
    output
}

/// Whether a guest is polling the caller.
pub fn is_guest() -> bool {
    IS_GUEST.get()
}

/// Futures whose wake-ups have been held back. They go home if this is dropped.
#[derive(Default)]
pub struct Woken(Vec<Arc<Task>>);

/// Runs `work`, and holds back the wake-ups that it causes in sections.
pub fn collect(work: impl FnOnce()) -> Woken {
    COLLECTED.set(Some(Vec::new()));
    work();
    Woken(COLLECTED.take().unwrap_or_default())
}

impl Woken {
    /// Polls these futures, and then those that they wake: the decoder, and then its senders.
    pub fn poll(self) {
        collect(|| self.poll_each()).poll_each();
    }

    fn poll_each(mut self) {
        self.0.drain(..).for_each(Task::poll_as_guest);
    }
}

impl Drop for Woken {
    fn drop(&mut self) {
        self.0.iter().for_each(|task| task.home.wake());
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use tokio::sync::mpsc;
    use tokio::task::{JoinHandle, yield_now};

    use super::*;

    /// For each number that the task has taken, whether a guest polled it.
    type Seen = Arc<Mutex<Vec<bool>>>;

    /// A task that takes numbers in a section until 0, and panics at 13.
    async fn start() -> (mpsc::UnboundedSender<u32>, Seen, JoinHandle<()>) {
        let ((send, mut numbers), seen) = (mpsc::unbounded_channel(), Seen::default());
        let noted = seen.clone();
        let task = tokio::spawn(Pollable::new(async move {
            let take = async {
                while let Some(number @ 1..) = numbers.recv().await {
                    assert_ne!(number, 13);
                    noted.lock().push(is_guest());
                }
            };
            section(pin!(take)).await;
            noted.lock().push(is_guest());
        }));
        yield_now().await;
        (send, seen, task)
    }

    #[tokio::test]
    async fn a_guest_polls_the_section_and_nothing_after_it() {
        let (send, seen, task) = start().await;
        collect(|| send.send(1).unwrap()).poll();
        assert_eq!(*seen.lock(), [true]);
        collect(|| send.send(0).unwrap()).poll();
        assert_eq!(*seen.lock(), [true]);
        task.await.unwrap();
        assert_eq!(*seen.lock(), [true, false]);
    }

    #[tokio::test]
    async fn no_wake_up_is_lost() {
        let mut tasks = Vec::new();
        for _ in 0..2 * MAX_COLLECTED {
            tasks.push(start().await);
        }
        drop(collect(|| {
            tasks.iter().for_each(|(send, ..)| send.send(0).unwrap())
        }));
        for (_, seen, task) in tasks {
            task.await.unwrap();
            assert_eq!(*seen.lock(), [false]);
        }
    }

    #[tokio::test]
    async fn a_panic_ends_the_task_and_not_its_guest() {
        let (send, _, task) = start().await;
        collect(|| send.send(13).unwrap()).poll();
        assert!(task.await.unwrap_err().is_panic());
    }
}
