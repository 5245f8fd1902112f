//! A WAL record whose checksum is right: its blocks, its body, and the heap tuples in it.

use walrelay_wal::body::{Checkpoint, LogicalMessage, ParameterChange, RunningXacts, XactRecord};
use walrelay_wal::heap::{Align, Chunk, HeapRecord, Page, Tuple};
use walrelay_wal::{Record, Rmgr};
use walrelay_wire::{Lsn, PgVersion, Xid};

fn deform(tuple: Tuple<'_>) {
    let _ = Chunk::parse(tuple);
    let mut fields = tuple.fields();
    let columns = [
        (-1, Align::Int),
        (1, Align::Char),
        (-1, Align::Double),
        (8, Align::Double),
        (-2, Align::Char),
    ];
    for (length, align) in columns.into_iter().cycle().take(20) {
        if let Ok(Some(datum)) = fields.read(length, align) {
            let _ = datum.payload();
        }
    }
}

pub fn run(input: &[u8]) {
    let [rmgr, info, body @ ..] = input else {
        return;
    };
    Tuple::parse(input).into_iter().for_each(deform);
    for version in [PgVersion::V15, PgVersion::V18] {
        if let Ok(Some(outcome)) = XactRecord::read(version, info & 0xF0, body) {
            let _ = (outcome.subxacts().count(), outcome.dropped_files().count());
        }
    }
    let _ = RunningXacts::read(body).map(|running| running.xids().count());
    let _ = (
        Checkpoint::read(body),
        ParameterChange::read(body),
        LogicalMessage::read(body),
    );

    let record = Record {
        start: Lsn(8),
        end: Lsn(16),
        prev: Lsn(0),
        xid: Xid(3),
        rmgr: Rmgr(*rmgr),
        info: info & 0xF0,
        body,
    };
    let Ok(contents) = record.contents() else {
        return;
    };
    for page in contents
        .blocks()
        .filter_map(|block| Page::restore(&block.image?).ok())
    {
        page.is_heap();
        page.tuples().flatten().for_each(|(_, tuple)| deform(tuple));
    }
    match HeapRecord::parse(&record, &contents) {
        Ok(Some(HeapRecord::Insert(insert))) => insert.tuple().into_iter().for_each(deform),
        Ok(Some(HeapRecord::MultiInsert(insert))) => {
            insert.places().for_each(drop);
            insert.tuples().flatten().for_each(deform);
        }
        Ok(Some(HeapRecord::Update(update))) => {
            update.new_tuple().into_iter().flatten().for_each(deform);
            let _ = update
                .old_tuple()
                .map(|old| old.map(|old| update.rebuild(old)));
        }
        Ok(Some(HeapRecord::Delete(delete))) => {
            delete.old_tuple().into_iter().flatten().for_each(deform)
        }
        Ok(Some(HeapRecord::Truncate(truncate))) => truncate.relations().for_each(drop),
        _ => {}
    }
}
