//! Whether the catalogs can be followed from a checkpoint that had `full_page_writes` off.
//!
//! `pg_upgrade` leaves such a checkpoint, and so does a bulk load that turns the setting off for a
//! while. It does harm only if a catalog page was changed before the setting came back on: the WAL
//! then has no image of that page, and gets none until the next checkpoint.

use std::ops::Range;

use foldhash::HashSet;
use walrelay_wal::{Parser, Record, Rmgr};
use walrelay_wire::{Lsn, Oid, PgResult};

use crate::capture::catalog::history::CatalogFile;
use crate::storage::wal::Log;

const READ_BYTES: usize = 256 << 10;
const MAIN_FORK: u8 = 0;
const HEAP2_OPERATION: u8 = 0x70;
const HEAP2_VISIBLE: u8 = 0x40;

/// Whether each page of `files` that the WAL in `range` changes came whole with its first change.
/// Does blocking I/O.
pub fn are_complete(
    log: &Log,
    range: Range<Lsn>,
    database: Oid,
    files: &[CatalogFile],
) -> PgResult<bool> {
    let (mut parser, mut reader) = (Parser::new(log.layout(), range.start), log.reader());
    let mut seen_whole = HashSet::default();
    while parser.position() < range.end {
        let chunk = reader.read_blocking(parser.position(), range.end, READ_BYTES)?;
        let mut input = &chunk.bytes[..];
        while let Some(record) = parser.next(&mut input)? {
            for block in record.contents()?.blocks() {
                let file = CatalogFile::from(block.file);
                let is_ours = file.shared || block.file.database == database;
                if block.fork != MAIN_FORK || !is_ours || !files.contains(&file) {
                    continue;
                }
                if block.image.is_some() || block.will_init {
                    seen_whole.insert((file, block.number));
                } else if !seen_whole.contains(&(file, block.number)) && !marks_visible(&record) {
                    return Ok(false);
                }
            }
        }
    }
    Ok(true)
}

/// Without checksums, VACUUM marks a page all-visible with no image. It then leaves the page's
/// LSN alone, so the next change still brings one.
fn marks_visible(record: &Record<'_>) -> bool {
    record.rmgr == Rmgr::HEAP2 && record.info & HEAP2_OPERATION == HEAP2_VISIBLE
}
