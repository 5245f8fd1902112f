//! The decoder on a nearly full disk: it waits for room before it writes, and frees what it can.

use walrelay_wire::{Lsn, PgResult};

use crate::capture::decode::Engine;

impl Engine {
    /// How far the WAL has been read in this run, or `None` while no database is decoded.
    pub fn read_upto(&self) -> Option<Lsn> {
        (!self.is_idle()).then_some(self.read)
    }

    /// Whether the next step would decode WAL for the first time, and so may need disk space.
    pub fn has_new_wal(&self, limit: Lsn) -> bool {
        let flushed = self.log.flushed();
        !self.is_idle()
            && !self.is_replaying()
            && flushed.timeline == self.timeline()
            && self.parser.position() < flushed.record_end.min(limit)
    }

    /// Whether the disk has room for what a step can write, after removing WAL that nobody needs.
    pub fn find_room(&self) -> PgResult<bool> {
        let buffered = self.reassembly.transactions.buffered() as u64;
        Ok(self.log.find_room_for_decoder(buffered)?)
    }

    /// Where the oldest transaction began that was open at the last checkpoint.
    pub fn oldest_open(&self) -> Option<Lsn> {
        let point = self.state.points.last()?;
        (point.restart < point.decoded).then_some(point.restart)
    }

    /// Unpins all the WAL that it can, and closes the change logs' last segments, so that
    /// those can be removed as soon as their slots have confirmed them.
    pub fn make_room(&mut self) -> PgResult<()> {
        if self.is_idle() || self.is_replaying() {
            return Ok(());
        }
        if !self.find_room()? && !self.dir.space()?.admits_checkpoint() {
            return Ok(());
        }
        let mut changed = self.unsaved_bytes() > 0;
        for database in self.reassembly.databases.values_mut() {
            changed |= database.writer.close_segment()?;
        }
        if changed { self.checkpoint() } else { Ok(()) }
    }
}
