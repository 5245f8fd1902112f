//! Change logs: what one database has committed, in commit order, for its logical slots to read.
//!
//! A change log is a directory of segments, which hold [`Entry`]s in compressed blocks. It has tuples as
//! PostgreSQL stored them, so it depends on no plugin and on no reader's settings. A slot is only
//! an LSN in it: an entry is delivered if its WAL record starts at or after that position.
//!
//! The log can always be made again from the WAL. So its one [`Writer`] lets readers see entries
//! before they are written or synced. After a crash the log is cut back to the last [`Mark`] that
//! was synced, and the decoder reads the WAL after that again.

mod archived;
mod block;
mod body;
mod definition;
mod definition_files;
mod entry;
mod frame;
mod holes;
mod invalidation;
mod reader;
mod segment;
mod spill;
mod summary;
#[cfg(test)]
mod tests;
mod times;
mod verify;
mod window;
mod writer;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;
use walrelay_wire::Lsn;

pub use archived::{add_to, may_leave};
pub use body::Body;
pub use definition::{Definition, DefinitionId, Stored};
pub use entry::{
    Action, Change, ChangeKind, Entry, EntryKind, Origin, Prepared, Row, Stamp, Stop, Toasted, Use,
};
pub use holes::{Bounds, Hole, holes};
pub use invalidation::Invalidated;
pub use reader::{Found, Io, Place, READ_BYTES, ReadError, ReadResult, Reader, Reads};
pub use spill::{Abort, OpenTransaction, Piece, Reached};
pub use summary::Summary;
pub use verify::verify;
pub use writer::{Mark, Unsynced, Writer};

use crate::storage::disk::Dir;
use segment::Segment;

/// The reading side of one database's change log.
#[derive(Clone)]
pub struct ChangeLog(Arc<Shared>);

struct Shared {
    dir: Dir,
    state: Mutex<State>,
    changed: watch::Sender<()>,
    open_changed: watch::Sender<()>,
}

/// What has been published.
#[derive(Default)]
struct State {
    /// By the position they start at. Never empty; the last is the one that grows.
    segments: BTreeMap<Lsn, Segment>,
    /// The end of the last segment, as whole entries by offset. It includes all that is not in
    /// the file yet.
    tail: VecDeque<(u64, Bytes)>,
    /// The end of the segment that was removed last. A reader that had caught up when that one was
    /// closed can still stand there.
    removed_end: Option<Place>,
    /// The large transactions that have not ended, which readers may stream.
    open: Vec<Arc<OpenTransaction>>,
    /// The writer has gone, and the files may now belong to another.
    closed: bool,
}

impl State {
    /// The segments that can hold entries at or after `position`.
    fn segments_from(&self, position: Lsn) -> impl Iterator<Item = (&Lsn, &Segment)> {
        let first = self.segments.range(..=position).next_back();
        self.segments
            .range(first.map_or(position, |(start, _)| *start)..)
    }
}

impl ChangeLog {
    fn new(dir: Dir, segments: BTreeMap<Lsn, Segment>) -> ChangeLog {
        let state = Mutex::new(State {
            segments,
            ..State::default()
        });
        let (changed, open_changed) = Default::default();
        ChangeLog(Arc::new(Shared {
            dir,
            state,
            changed,
            open_changed,
        }))
    }

    pub fn open_transactions(&self) -> Vec<Arc<OpenTransaction>> {
        self.0.state.lock().open.clone()
    }

    /// Changes when one of the open transactions has grown or rolled back.
    pub fn subscribe_open(&self) -> watch::Receiver<()> {
        self.0.open_changed.subscribe()
    }

    pub fn reader(&self) -> Reader {
        Reader::new(self.clone())
    }

    /// Changes when entries are published, and when the log is closed.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.0.changed.subscribe()
    }

    pub fn is_same(&self, other: &ChangeLog) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The oldest position that can still be read from.
    pub fn start(&self) -> Lsn {
        let state = self.0.state.lock();
        state.segments.keys().next().copied().unwrap_or_default()
    }

    /// How many stored bytes a slot at `position` has yet to confirm, to within one step of the
    /// index.
    pub fn bytes_from(&self, position: Lsn) -> u64 {
        let state = self.0.state.lock();
        let segments = state.segments_from(position);
        segments
            .map(|(_, segment)| segment.bytes_from(position))
            .sum()
    }
}
