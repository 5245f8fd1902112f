//! The log: WAL bytes at their LSNs, durable before anyone sees them.
//!
//! A [`Primary`] or an [`Ingest`] appends to one buffer. The writer thread takes all that is there,
//! writes and syncs it, and only then publishes it as [`Flushed`]. The maintenance thread prepares
//! segments and records the durable mark, off the commit path. Each thread only calls blocking
//! steps of [`Log`], which a test can call in their place.
//!
//! Positions are ordered: oldest ≤ durable mark ≤ flushed ≤ end of the buffer.

mod archived;
mod blocks;
mod buffer;
mod control;
mod fork;
mod group_commit;
mod ingest;
mod interest;
mod inventory;
mod maintenance;
mod pins;
mod primary;
mod reader;
mod recovery;
mod segments;
mod space;
mod stored;
mod tail;
#[cfg(test)]
mod tests;
mod verify;
mod waiters;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};

pub use archived::{check_control, history_content, restore_control};
pub use control::{Mode, NAME as CONTROL_FILE, Origin};
pub use ingest::Ingest;
pub use interest::{Hurry, Interest};
pub use inventory::{give_up_file, give_up_segment, lost_segment, state_files};
use parking_lot::{Condvar, Mutex};
pub use pins::Pin;
pub use primary::{Primary, Running};
pub use reader::{Chunk, LogReader};
pub use segments::{ABANDONED, DIRECTORY};
use tokio::sync::{Notify, watch};
pub use verify::{Verified, verify, verify_older_histories};
use walrelay_wal::{History, Layout, Parser};
use walrelay_wire::{FullXid, Lsn, TimelineId, Xid};
pub use writer::{FULL_DISK_PATIENCE, FlushError};

use self::buffer::Buffer;
use self::control::Control;
use self::segments::Segments;
use crate::settings::SharedSettings;
use crate::stats::Stats;
use crate::storage::disk::{Dir, DiskError, DiskResult};
pub use crate::storage::retention::Holder;

/// How far the log is durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flushed {
    pub timeline: TimelineId,
    pub lsn: Lsn,
    /// The end of the last whole record. Only in a relay can it be behind `lsn`.
    pub record_end: Lsn,
    /// Rises when a fork discards published WAL. It starts at zero in every run.
    pub generation: u64,
}

#[derive(Clone, Debug, Default)]
pub enum Health {
    #[default]
    Good,
    /// No segment could be prepared for some seconds. The log goes on once there is room.
    Full(DiskError),
    /// A write or sync failed, so nothing is flushed until recovery has run.
    Failed(DiskError),
}

#[derive(Clone)]
pub struct Log(Arc<Shared>);

/// Where several locks are held, they are taken in the order of these fields.
struct Shared {
    writer: Mutex<writer::Writer>,
    prepared: Mutex<maintenance::Prepared>,
    control: Mutex<Control>,
    buffer: Mutex<Buffer>,
    tail: Mutex<tail::Tail>,
    pins: Mutex<pins::Pins>,

    dir: Dir,
    segments: Segments,
    mode: Mode,
    settings: SharedSettings,
    stats: Stats,
    wake_writer: Condvar,
    room: Notify,
    chores: maintenance::Chores,
    pressure: space::Pressure,
    waiters: waiters::Waiters,
    interest: Interest,
    flushed: watch::Sender<Flushed>,
    health: watch::Sender<Health>,
    /// The next transaction identifier. A relay's is as far as it has seen, and its epoch is not the
    /// upstream's.
    next_xid: AtomicU64,
    /// Where recovery's parser stopped, until the [`Ingest`] takes it.
    parser: Mutex<Option<Parser>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Log {
    /// Makes `dir` a data directory with an empty log.
    pub fn create(dir: &Dir, origin: &Origin) -> DiskResult<()> {
        let segments = Segments::new(dir, origin.layout);
        segments.create(origin.timeline, &origin.history)?;
        Control::new(origin).store(dir)
    }

    /// The mode and layout of the log in `dir`, or `None` if there is none.
    pub fn identify(dir: &Dir) -> DiskResult<Option<(Mode, Layout)>> {
        Ok(Control::load(dir)?.map(|control| (control.mode, control.layout)))
    }

    /// Recovers the log. Nothing is flushed before [`Log::start`] or [`Log::flush_now`].
    pub fn open(dir: &Dir, settings: SharedSettings, stats: Stats) -> DiskResult<Log> {
        let recovery::Recovered {
            control,
            history,
            tip,
            parser,
        } = recovery::recover(dir)?;
        let flushed = Flushed {
            timeline: control.timeline,
            lsn: tip.end,
            record_end: tip.record_end,
            generation: 0,
        };
        Ok(Log(Arc::new(Shared {
            writer: Mutex::new(writer::Writer::new(tip)),
            prepared: Mutex::default(),
            buffer: Mutex::new(Buffer::new(tip, &settings.get())),
            tail: Mutex::new(tail::Tail::new(history, tip)),
            pins: Mutex::new(pins::Pins::new(control.oldest)),
            dir: dir.clone(),
            segments: Segments::new(dir, control.layout),
            mode: control.mode,
            settings,
            stats,
            wake_writer: Condvar::new(),
            room: Notify::new(),
            chores: maintenance::Chores::default(),
            pressure: space::Pressure::default(),
            waiters: waiters::Waiters::new(tip.end),
            interest: Interest::default(),
            flushed: watch::Sender::new(flushed),
            health: watch::Sender::default(),
            next_xid: AtomicU64::new(control.next_xid.0),
            parser: Mutex::new(Some(parser)),
            threads: Mutex::default(),
            control: Mutex::new(control),
        })))
    }

    /// Starts the writer and maintenance threads.
    pub fn start(&self) -> std::io::Result<()> {
        let tasks: [(_, fn(&Log)); 2] = [
            ("wal-writer", Log::run_writer),
            ("wal-maintenance", Log::run_maintenance),
        ];
        for (name, run) in tasks {
            let log = self.clone();
            let thread = thread::Builder::new()
                .name(name.to_owned())
                .spawn(move || run(&log))?;
            self.0.threads.lock().push(thread);
        }
        Ok(())
    }

    /// Ends the threads, flushes what is left and marks it all durable. Does blocking I/O.
    pub fn stop(&self) -> DiskResult<()> {
        self.0.buffer.lock().stopping = true;
        self.0.wake_writer.notify_one();
        self.0.chores.stop();
        for thread in self.0.threads.lock().drain(..) {
            thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        }
        let flushed = self.flush_now().map_err(FlushError::into_inner);
        self.record_mark().and(flushed)?;
        // The segment that was prepared is known to be empty, so losing it loses nothing.
        let mut prepared = self.0.prepared.lock();
        *prepared = maintenance::Prepared::default();
        self.update_control(Control::end_segments_at_mark)
    }

    /// `None` on a relay that has seen no transaction yet.
    pub fn next_xid(&self) -> Option<Xid> {
        let next = FullXid(self.0.next_xid.load(Ordering::Acquire));
        (self.mode() == Mode::Primary || next > FullXid::new(0, Xid::FIRST_NORMAL))
            .then(|| next.xid())
    }

    /// Notes that a relay's upstream has given out the transaction identifiers before `next`.
    pub fn raise_next_xid(&self, next: Xid) {
        let known = FullXid(self.0.next_xid.load(Ordering::Acquire));
        self.0
            .next_xid
            .fetch_max(next.widen(known).0, Ordering::AcqRel);
    }

    pub fn mode(&self) -> Mode {
        self.0.mode
    }

    pub fn layout(&self) -> Layout {
        self.0.segments.layout()
    }

    pub fn flushed(&self) -> Flushed {
        *self.0.flushed.borrow()
    }

    /// A watch on the flush position. Copy each value out at once: a borrow that is held stalls the
    /// writer.
    pub fn subscribe(&self) -> watch::Receiver<Flushed> {
        self.0.flushed.subscribe()
    }

    pub fn interest(&self) -> &Interest {
        &self.0.interest
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.0.health.subscribe()
    }

    /// The timeline history, whose newest timeline is never older than that of [`Log::flushed`].
    pub fn history(&self) -> Arc<History> {
        self.0.tail.lock().history.clone()
    }

    /// The content of a timeline's history file. Does blocking I/O.
    pub fn history_file(&self, timeline: TimelineId) -> DiskResult<Option<Vec<u8>>> {
        self.0.segments.history_file(timeline)
    }

    /// Keeps the history file of an ancestor, for consumers that ask for it. Does blocking I/O.
    pub fn store_history_file(&self, timeline: TimelineId, content: &[u8]) -> DiskResult<()> {
        self.0.segments.store_history(timeline, content)
    }

    /// Reports a failed write or sync, after which no step touches the disk again.
    fn fail(&self, error: DiskError) -> DiskError {
        self.0.health.send_if_modified(|health| {
            let first = !matches!(health, Health::Failed(_));
            if first {
                *health = Health::Failed(error.clone());
            }
            first
        });
        error
    }

    pub fn check_not_failed(&self) -> DiskResult<()> {
        match &*self.0.health.borrow() {
            Health::Failed(error) => Err(error.clone()),
            Health::Good | Health::Full(_) => Ok(()),
        }
    }
}
