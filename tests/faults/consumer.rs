//! What a logical slot's consumer would get from the decoder's change log.

use crc32c::crc32c_append;
use walrelay::capture::decode::{Engine, OutputLimit, Step};
use walrelay::storage::changelog::{ChangeKind, EntryKind, Io};
use walrelay_wire::{Lsn, Oid, PgError, PgResult, SqlState, Xid};

/// `postgres`, in a primary and in PostgreSQL.
pub const DATABASE: Oid = Oid(5);
pub const SLOT: &str = "consumer";

/// One entry: where its record lies, and a checksum of its changes and their tables' definitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivery {
    pub start: Lsn,
    pub end: Lsn,
    pub xid: Xid,
    pub checksum: u32,
}

/// Decodes all that is flushed, up to a change of timeline.
pub fn catch_up(engine: &mut Engine) -> PgResult<Step> {
    loop {
        match engine.step(OutputLimit::Open)? {
            Step::Decoded => {}
            rest => return Ok(rest),
        }
    }
}

/// Everything that is published for a slot at `position`.
pub fn deliveries(engine: &Engine, position: Lsn) -> PgResult<Vec<Delivery>> {
    let gone = || PgError::new(SqlState::DATA_CORRUPTED, "the slot's change log is gone");
    let mut reader = engine
        .databases()
        .get(&DATABASE)
        .ok_or_else(gone)?
        .log
        .reader();
    let mut place = reader.near(position)?;
    reader.skip(&mut place, position, Io::Disk)?;
    let mut deliveries = Vec::new();
    while let Some(found) = reader.entry(&mut place, Io::Disk)? {
        if let EntryKind::Stop(stop) = &found.entry.kind {
            return Err(stop.to_error());
        }
        let (mut checksum, mut offset) = (0, 0);
        for used in found.uses.iter() {
            checksum = crc32c_append(
                checksum,
                &reader.definition(place.segment, used.table, Io::Disk)?,
            );
        }
        while offset < found.size() {
            let (change, size) = reader.change(&found, offset, Io::Disk)?;
            checksum = match change.kind {
                ChangeKind::Message { content, .. } => crc32c_append(checksum, content),
                other => crc32c_append(checksum, format!("{other:?}").as_bytes()),
            };
            offset += size;
        }
        let at = &found.entry.at;
        deliveries.push(Delivery {
            start: at.start,
            end: at.end,
            xid: found.entry.xid,
            checksum,
        });
        place = found.next;
    }
    Ok(deliveries)
}
