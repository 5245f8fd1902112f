//! What the log's writer has written and the senders have read.

use std::time::Duration;

use walrelay_wire::{PgResult, Timestamp};

use super::View;
use crate::sql::context::Context;
use crate::sql::types::{Fields, Type};
use crate::sql::value::{Row, Value, row};
use crate::stats::{Histogram, Reads};

/// Before version 18 PostgreSQL has no rows for WAL here, and none of the `_bytes` columns. They
/// are the point of this view, so every version gets them.
pub static STAT_IO: View = View {
    name: "pg_stat_io",
    columns: IO_COLUMNS,
    rows: io_rows,
};

const IO_COLUMNS: &[super::ViewColumn] = columns! {
    backend_type: Text, object: Text, context: Text,
    reads: Int8, read_bytes: Numeric, read_time: Float8,
    writes: Int8, write_bytes: Numeric, write_time: Float8,
    writebacks: Int8, writeback_time: Float8, extends: Int8, extend_bytes: Numeric, extend_time: Float8,
    op_bytes: Int8 in 16..=17, hits: Int8, evictions: Int8, reuses: Int8,
    fsyncs: Int8, fsync_time: Float8, stats_reset: Timestamp,
};
const OP_BYTES: usize = 14;

/// The result of `pg_stat_get_backend_io`: version 18's columns.
pub const BACKEND_FIELDS: Fields = &{
    let (mut fields, mut index) = ([("", Type::Unknown); IO_COLUMNS.len() - 1], 0);
    while index < fields.len() {
        let column = &IO_COLUMNS[index + (index >= OP_BYTES) as usize];
        fields[index] = (column.name, column.ty);
        index += 1;
    }
    fields
};

fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

fn total_millis(times: &Histogram) -> f64 {
    millis(Duration::from_micros(times.sum().since_reset()))
}

/// A row with NULL for the operations that this kind of backend does not have.
fn io_row(backend_type: &str, counts: [(&str, Value); 3], more: Vec<(&str, Value)>) -> Row {
    let mut given = vec![
        ("backend_type", backend_type.into()),
        ("object", "wal".into()),
        ("context", "normal".into()),
    ];
    given.extend(counts.into_iter().chain(more));
    let value = |name| {
        given
            .iter()
            .find(|given| given.0 == name)
            .map(|given| given.1.clone())
    };
    IO_COLUMNS
        .iter()
        .map(|column| value(column.name).into())
        .collect()
}

fn reads_row(reads: Reads, reset: Option<Timestamp>) -> Row {
    let counts = [
        ("reads", reads.count.into()),
        ("read_bytes", Value::big(reads.bytes)),
        ("read_time", millis(reads.time).into()),
    ];
    io_row("walsender", counts, vec![("stats_reset", reset.into())])
}

/// A row of [`BACKEND_FIELDS`].
pub fn sender_row(reads: Reads) -> Row {
    let mut row = reads_row(reads, None);
    row.remove(OP_BYTES);
    row
}

fn io_rows(context: &Context) -> PgResult<Vec<Row>> {
    let stats = &context.node.stats;
    let (wal, reset) = (&stats.wal, stats.io_reset.get());
    let writes = [
        ("writes", wal.writes.since_reset().into()),
        ("write_bytes", Value::big(wal.written_bytes.since_reset())),
        ("write_time", total_millis(&wal.write_time).into()),
    ];
    let syncs = vec![
        ("fsyncs", wal.syncs.since_reset().into()),
        ("fsync_time", total_millis(&wal.fsync_time).into()),
        ("stats_reset", reset.into()),
    ];
    let writer = if context.node.primary().is_some() {
        "walwriter"
    } else {
        "walreceiver"
    };
    Ok(vec![
        reads_row(stats.sender_io_since_reset().reads(), Some(reset)),
        io_row(writer, writes, syncs),
    ])
}

pub static STAT_WAL: View = View {
    name: "pg_stat_wal",
    columns: columns! {
        wal_records: Int8, wal_fpi: Int8, wal_bytes: Numeric, wal_buffers_full: Int8,
        wal_write: Int8 in 15..=17, wal_sync: Int8 in 15..=17,
        wal_write_time: Float8 in 15..=17, wal_sync_time: Float8 in 15..=17, stats_reset: Timestamp,
    },
    rows: |context| {
        let wal = &context.node.stats.wal;
        Ok(vec![row![
            wal.records.since_reset(),
            0i64,
            Value::big(wal.bytes.since_reset()),
            wal.buffers_full.since_reset(),
            wal.writes.since_reset(),
            wal.syncs.since_reset(),
            total_millis(&wal.write_time),
            total_millis(&wal.fsync_time),
            context.node.stats.wal_reset.get(),
        ]])
    },
};
