//! Looks in older WAL for a catalog tuple that is neither cached nor on the shelf.
//!
//! That is needed when a promoted standby changes a page without logging its image, and the page's
//! last image is older than the database's first slot or has left the shelf. The relay's own WAL
//! is read first, then the upstream's: a promoted server keeps the WAL since its last restartpoint
//! until it has completed a checkpoint, and the image is in there.

use std::ops::Range;
use std::time::Duration;

use tokio::runtime::Handle;
use walrelay_wal::heap::{HeapRecord, Place};
use walrelay_wal::{Parser, Record, Rmgr};
use walrelay_wire::replication::Streamed;
use walrelay_wire::{Cause, Lsn, PgError, PgResult, SqlState};

use super::Catalog;
use crate::backend::ConnectionKind;
use crate::capture::catalog::history::CatalogFile;
use crate::capture::catalog::pages::{MAIN_FORK, Pages};
use crate::capture::catalog::shelf::PageId;
use crate::pgclient::{Upstream, unexpected};
use crate::storage::wal::Holder;

const READ_BYTES: usize = 1 << 20;
/// How long a silent upstream is waited for. The decoder serves no database meanwhile.
const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(10);

/// One reading of older WAL, and what it has shown of the catalogs' pages.
struct Reading {
    parser: Parser,
    pages: Pages,
}

impl Catalog {
    /// Lets a search for a page go on in this upstream's WAL.
    pub fn set_upstream(&mut self, upstream: Upstream) {
        self.upstream = Some(upstream);
    }

    /// Whether a record on the newest timeline could start a search in the upstream's WAL.
    pub fn may_wait_for_upstream(&self) -> bool {
        let timelines = self.log.history();
        timelines.timeline_at(self.state.redo()) != timelines.timeline()
    }

    /// Reads ever more of the WAL before the present record, until that shows the tuple or there
    /// is no more. The other pages that turn up are cached too, so that one search serves them all.
    #[cold]
    pub(super) fn reread(&mut self, file: CatalogFile, place: Place) -> PgResult<()> {
        let pin = self.log.pin_at_least(Lsn::INVALID, Holder::Decoder);
        let (own, segment) = (pin.lsn(), self.log.layout().segment_size.bytes());
        let (timelines, redo) = (self.log.history(), self.state.redo());
        let is_promoted = timelines.timeline_at(redo) != timelines.timeline_at(self.observed);
        // Neither the relay nor the upstream has WAL before this.
        let mut floor = match self.upstream {
            Some(_) if is_promoted => Lsn(segment),
            _ => own,
        };
        let (mut searched, mut span) = (self.observed, segment);
        while self.pages.get(file, place).is_none() && searched > floor {
            let limit = if searched > own { own } else { floor };
            let from = searched.min(redo).saturating_sub(span);
            let from = from.align_down(segment).max(limit);
            let database = &self.database.datname;
            tracing::info!(%database, %from, "reading older WAL for the image of a catalog page");
            let pages = self.pages_since(from, own);
            if self.log.history().timeline() != self.timeline {
                return Err(try_again("the timeline changed"));
            }
            match pages? {
                Some(pages) => {
                    self.pages.add(pages, self.state.shelf());
                    (searched, span) = (from, span.saturating_mul(2));
                }
                None => (floor, span) = (from + segment, segment.max(span / 2)),
            }
        }
        Ok(())
    }

    /// What the records from `from` up to the present one tell of the catalogs' pages. The relay's
    /// WAL starts at `own`. `None` if the upstream has removed what lies before that.
    fn pages_since(&self, from: Lsn, own: Lsn) -> PgResult<Option<Pages>> {
        let mut reading = Reading {
            parser: Parser::new(self.log.layout(), from),
            pages: Pages::default(),
        };
        if let Some(upstream) = &self.upstream {
            let timelines = self.log.history();
            while reading.parser.position() < own {
                let at = reading.parser.position();
                let fork = timelines.end_of(timelines.timeline_at(at));
                let range = at..fork.map_or(own, |fork| fork.at.min(own));
                match Handle::current().block_on(self.fetch(upstream, range, &mut reading)) {
                    Ok(applied) => applied?,
                    // PostgreSQL's answer for a segment that it has removed.
                    Err(error) if error.code == SqlState::UNDEFINED_FILE => return Ok(None),
                    Err(error) => return Err(try_again(&error.message)),
                }
            }
        }
        let mut reader = self.log.reader();
        while reading.parser.position() < self.observed {
            let chunk =
                reader.read_blocking(reading.parser.position(), self.observed, READ_BYTES)?;
            self.feed(&mut reading, &chunk.bytes)?;
        }
        Ok(Some(reading.pages))
    }

    /// Streams WAL of one timeline from the upstream. The outer error is the connection's, and the
    /// inner one says that the WAL is malformed.
    async fn fetch(
        &self,
        upstream: &Upstream,
        range: Range<Lsn>,
        reading: &mut Reading,
    ) -> PgResult<PgResult<()>> {
        let mut client = patiently(upstream.connect("", ConnectionKind::Physical)).await?;
        let (mut at, timeline) = (range.start, self.log.history().timeline_at(range.start));
        client.send_query(&format!(
            "START_REPLICATION PHYSICAL {at} TIMELINE {timeline}"
        ))?;
        while at < range.end {
            let frame = patiently(client.reply()).await?;
            match frame.tag {
                b'W' => {}
                b'd' => {
                    if let Streamed::Data { data, .. } = Streamed::parse(&frame.body)? {
                        let wanted = range.end.since(at).min(data.len() as u64);
                        if let Err(error) = self.feed(reading, &data[..wanted as usize]) {
                            return Ok(Err(error));
                        }
                        at += wanted;
                    }
                }
                _ => return Err(unexpected(&frame)),
            }
        }
        Ok(Ok(()))
    }

    fn feed(&self, reading: &mut Reading, mut wal: &[u8]) -> PgResult<()> {
        while let Some(record) = reading.parser.next(&mut wal)? {
            self.redo(&mut reading.pages, &record)?;
        }
        Ok(())
    }

    fn redo(&self, pages: &mut Pages, record: &Record<'_>) -> PgResult<()> {
        let (contents, mut changed) = (record.contents()?, false);
        for block in contents.blocks() {
            let file = CatalogFile::from(block.file);
            if block.fork != MAIN_FORK || self.state.table_in(file).is_none() {
                continue;
            }
            if file.shared || self.is_beside_catalogs(block.file) {
                pages.load(&block, record.start)?;
                changed = true;
            } else if block.file.database == self.facts.database {
                // The database may have been in that tablespace then, and the page has changed.
                let block = block.number;
                pages.forget(PageId { file, block });
            }
        }
        if changed
            && matches!(record.rmgr, Rmgr::HEAP | Rmgr::HEAP2)
            && let Some(heap) = HeapRecord::parse(record, &contents)?
        {
            pages.apply(&heap, &contents, record.start)?;
        }
        Ok(())
    }
}

async fn patiently<T>(answer: impl Future<Output = PgResult<T>>) -> PgResult<T> {
    let silent = |_| PgError::new(SqlState::CONNECTION_FAILURE, "the upstream does not answer");
    tokio::time::timeout(UPSTREAM_TIMEOUT, answer)
        .await
        .map_err(silent)?
}

/// After this error the decoder starts again from its checkpoint, and no slot stops.
fn try_again(cause: &str) -> PgError {
    let message = format!("could not read older WAL for the image of a catalog page: {cause}");
    PgError::new(SqlState::IO_ERROR, message).caused_by(Cause::Io)
}
