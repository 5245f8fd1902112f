//! The fast path for one message that is logged for each row of a series.
//!
//! The message's arguments are computed once, and each append to the WAL writes many records.

use walrelay_wire::{Format, Lsn, PgResult};

use super::flush;
use crate::net::Connection;
use crate::sql::eval::Machine;
use crate::sql::functions::{Body, wal};
use crate::sql::plan::{Op, Query, RowSource};
use crate::sql::printer::position_row;
use crate::sql::value::Value;

/// Roughly the most that one append holds, unless a single message is longer.
const BATCH_BYTES: usize = 16 << 10;
/// What a message takes in the log beyond its prefix and content.
const RECORD_BYTES: usize = 56;

/// The code of the arguments, if `query` is `SELECT pg_logical_emit_message(...) FROM
/// generate_series(...)` and they are the same for every row.
#[inline]
pub fn arguments(query: &Query) -> Option<&[Op]> {
    let (Some(RowSource::Series(_)), [output]) = (&query.source, &query.outputs[..]) else {
        return None;
    };
    let (Op::Call(function, _), arguments) = output.split_last()? else {
        return None;
    };
    let constant = |op: &Op| match op {
        Op::Call(function, _) => function.name == "repeat",
        _ => matches!(op, Op::Constant(_) | Op::Parameter(_) | Op::Cast(..)),
    };
    let plain = [&query.filter, &query.offset, &query.limit]
        .iter()
        .all(|clause| clause.is_none())
        && query.streams();
    (plain && matches!(function.body, Body::Emit) && arguments.iter().all(constant))
        .then_some(arguments)
}

/// Logs the message `count` times, and sends a row with the position of each.
pub async fn run(
    arguments: &[Op],
    count: u64,
    format: Format,
    machine: &mut Machine<'_>,
    connection: &mut Connection,
) -> PgResult<u64> {
    if count == 0 {
        return Ok(0);
    }
    let last = machine.eval(arguments, &[]).await?;
    let args: Vec<_> = machine.stack.drain(..).chain([last]).collect();
    let has_null = args.iter().any(Value::is_null);
    let context = &mut *machine.context;
    let mut remaining = count;
    while remaining > 0 {
        if has_null {
            position_row(None, format, connection.out());
            remaining -= 1;
        } else {
            let fit =
                BATCH_BYTES.div_ceil(RECORD_BYTES + args[1].bytes().len() + args[2].bytes().len());
            wal::room(context, wal::EMIT).await?;
            let ends = wal::emit(context, &args, remaining.min(fit as u64) as usize)?;
            ends.iter()
                .for_each(|&end| position_row(Some(end), format, connection.out()));
            let (logged, end) = (ends.len(), ends.last().copied().unwrap_or(Lsn::INVALID));
            if wal::must_flush(&args) {
                wal::flush(context, end).await?;
            }
            remaining -= logged as u64;
            context.backend.check_interrupts()?;
            tokio::task::consume_budget().await;
        }
        if connection.is_congested() {
            flush(context, connection).await?;
            tokio::task::yield_now().await;
        }
    }
    Ok(count)
}
