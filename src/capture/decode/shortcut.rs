//! Small steps that a relay's receiver takes for the decoder, right after it has flushed their WAL.
//!
//! The decoder's thread offers this while it has caught up and waits. It is woken for all else: WAL
//! in bulk or past the room that it has measured, an output limit, a fork or an error.

use std::pin::pin;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use walrelay_wire::{Lsn, PgError, PgResult};

use super::{Engine, OutputLimit, Published, Step};
use crate::inline;
use crate::storage::wal::{Flushed, Log};

/// More WAL than this is left to the decoder's thread, so that the receiver can read on.
const MAX_STEP_BYTES: u64 = 64 << 10;

/// The engine of one run. The decoder's thread holds the lock, except while it waits.
pub struct SharedEngine {
    pub engine: Mutex<Engine>,
    /// The error of a step that the receiver took.
    pub failure: Mutex<Option<PgError>>,
}

pub(super) struct Shortcut {
    pub shared: Arc<SharedEngine>,
    pub log: Log,
    pub published: Arc<Published>,
    pub flushed: watch::Receiver<Flushed>,
    pub limit: watch::Receiver<OutputLimit>,
    /// The disk is known to have room for a step that starts before this.
    pub room_until: Lsn,
}

impl Shortcut {
    /// Waits for a flush that needs the decoder's thread.
    pub async fn flush_needs_thread(mut self) {
        let follow = async {
            while self.flushed.changed().await.is_ok() && inline::is_guest() {
                match self.step() {
                    Ok(true) => {}
                    Ok(false) => return,
                    Err(error) => {
                        *self.shared.failure.lock() = Some(error);
                        return;
                    }
                }
            }
        };
        inline::section(pin!(follow)).await;
    }

    /// Returns whether it has decoded all that is flushed.
    fn step(&mut self) -> PgResult<bool> {
        let mut engine = self.shared.engine.lock();
        let end = self.flushed.borrow_and_update().record_end;
        let position = engine.position();
        let fits = position < self.room_until && end.since(position) <= MAX_STEP_BYTES;
        if !(fits || engine.is_idle()) || *self.limit.borrow() != OutputLimit::Open {
            return Ok(false);
        }
        let mut step = Step::Decoded;
        while step == Step::Decoded {
            step = engine.step(OutputLimit::UpTo(end))?;
        }
        self.log.note_decoded(engine.read_upto());
        self.published.follow(&mut engine);
        Ok(step == Step::Idle)
    }
}
