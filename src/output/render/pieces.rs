//! Renders what a reader with streaming on gets of a transaction before its end.

use walrelay_wire::{PgResult, Xid};

use super::{Pass, Shelf};
use crate::output::following::{AbortTask, PieceTask, Sent, Update};
use crate::output::out::{Label, Out};
use crate::output::plugin::{Plugin, StreamEvent, Transaction};
use crate::storage::changelog::{ReadError, ReadResult, Reader, Stamp};

impl<P: Plugin> Pass<'_, P> {
    /// Renders one block of the stream. While the transaction is open, a change that would stop the
    /// reader may yet be rolled back. So the block is dropped, and the transaction's end decides.
    pub(super) fn piece(&mut self, reader: &mut Reader, task: &PieceTask) -> ReadResult<()> {
        let xid = task.piece.transaction.xid;
        match self.block(reader, task) {
            Ok(sent) => {
                self.counts.streamed_transactions += u64::from(task.is_first);
                self.counts.streamed_blocks += 1;
                self.counts.streamed_bytes += sent.offset - task.piece.range.start;
                self.updates.push(Update::Sent(xid, sent));
            }
            Err(ReadError::Failed(_)) if !task.has_ended => {
                self.out = Out::new(self.renderer.framing);
                self.updates.push(Update::Halted(xid));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn block(&mut self, reader: &mut Reader, task: &PieceTask) -> ReadResult<Sent> {
        let (plugin, piece, open) = (&self.renderer.plugin, &task.piece, &task.piece.transaction);
        let at = Stamp {
            origin: open.origin.clone(),
            ..Stamp::default()
        };
        let mut transaction = Transaction::streamed(open.xid, &at, task.progress);
        let (mut offset, mut subxacts) = (piece.range.start, Vec::new());
        let (mut lsn, xid) = (reader.piece_change(piece, offset, self.io)?.0.lsn, open.xid);
        self.out.at = Label { lsn, xid };
        self.out.begin_block(xid);
        let is_first = task.is_first;
        plugin.stream(
            &mut transaction,
            StreamEvent::Start { is_first },
            &mut self.out,
        )?;
        while offset < piece.range.end && !self.is_full()? {
            let (change, size) = reader.piece_change(piece, offset, self.io)?;
            lsn = lsn.max(change.lsn);
            if change.xid != Xid::INVALID {
                self.out.subxact = Some(change.xid);
                if change.xid != xid && subxacts.last().is_none_or(|(_, last)| *last != change.xid)
                {
                    subxacts.push((offset, change.xid));
                }
            }
            let lacking = self.change(&mut transaction, change)?;
            match lacking.is_empty() {
                true => offset += size,
                false => self.fetch_all(reader, Shelf::Piece(piece), lacking)?,
            }
        }
        plugin.stream(&mut transaction, StreamEvent::Stop, &mut self.out)?;
        Ok(Sent {
            offset,
            lsn,
            progress: transaction.progress,
            subxacts,
        })
    }

    pub(super) fn abort(&mut self, task: &AbortTask) -> PgResult<()> {
        let (at, xid) = (Stamp::default(), task.xid);
        let mut transaction = Transaction::streamed(xid, &at, task.progress);
        self.out.at = Label { lsn: task.lsn, xid };
        for &aborted in &task.aborted {
            let event = StreamEvent::Abort(aborted, task.abort);
            (self.renderer.plugin).stream(&mut transaction, event, &mut self.out)?;
        }
        if task.aborted == [xid] {
            self.end_stream(xid);
        } else {
            self.out.roll_back_stream(xid);
            self.updates.push(Update::RolledBack(xid));
        }
        Ok(())
    }

    pub(super) fn end_stream(&mut self, xid: Xid) {
        self.out.end_stream(xid);
        self.updates.push(Update::Ended(xid));
    }
}
