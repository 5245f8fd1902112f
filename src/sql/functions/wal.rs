//! Functions that write WAL, and those on positions in it.

use std::time::SystemTime;

use futures::FutureExt;
use walrelay_wal::Batch;
use walrelay_wire::{Lsn, PgError, PgResult, PgVersion, SqlState};

use crate::sql::context::Context;
use crate::sql::decimal::Decimal;
use crate::sql::types::Type;
use crate::sql::value::{Value, row};

pub const EMIT: &str = "pg_logical_emit_message";
const MAX_RESTORE_POINT_BYTES: usize = 63;
/// Leaves room for the headers within the longest record.
const MAX_MESSAGE_BYTES: usize = walrelay_wal::MAX_RECORD_BYTES - 1024;
const FILE_OFFSET: Type =
    Type::Record(&(&[("file_name", Type::Text), ("file_offset", Type::Int4)] as _));

functions! {
    "pg_logical_emit_message"(transactional: Bool, prefix: Text, message: Text, flush: Bool = "false") -> Lsn = Emit;
    "pg_logical_emit_message"(transactional: Bool, prefix: Text, message: Bytea, flush: Bool = "false") -> Lsn = Emit;
    "pg_switch_wal"() -> Lsn = Waits(|c, _| Box::pin(switch(c)));
    "pg_create_restore_point"(name: Text) -> Lsn = Waits(|c, a| Box::pin(restore_point(c, a)));
    "pg_current_xact_id"() -> Xid8 = Waits(|c, _| Box::pin(assign_xid(c)));
    "txid_current"() -> Int8 = Waits(|c, _| Box::pin(assign_xid(c)));
    "pg_current_xact_id_if_assigned"() -> Xid8 = Immediate(|c, _| Ok(c.transaction.xid().map(|xid| xid.0).into()));

    // The writer flushes all that it writes, so the two positions are one.
    "pg_current_wal_lsn"() -> Lsn = Immediate(flushed);
    "pg_current_wal_flush_lsn"() -> Lsn = Immediate(flushed);
    "pg_current_wal_insert_lsn"() -> Lsn =
        Immediate(|c, _| Ok(c.node.primary().map_or(c.node.log.end(), |primary| primary.insert_lsn()).into()));
    "pg_last_wal_receive_lsn"() -> Lsn = Immediate(received);
    "pg_last_wal_replay_lsn"() -> Lsn = Immediate(received);
    "pg_is_in_recovery"() -> Bool = Immediate(|c, _| Ok((c.settings.show("in_hot_standby")?.1 == "on").into()));
    "pg_walfile_name"(lsn: Lsn) -> Text = Immediate(|c, a| Ok(file_name(c, a[0].lsn()).into()));
    "pg_walfile_name_offset"(lsn: Lsn) -> FILE_OFFSET =
        Immediate(|c, a| Ok(row![file_name(c, a[0].lsn()), c.node.log.layout().segment_size.offset(a[0].lsn())].into()));

    "pg_wal_lsn_diff"(later: Lsn, earlier: Lsn) -> Numeric = Immediate(distance);
    "-"(later: Lsn, earlier: Lsn) -> Numeric = Immediate(distance);
    "-"(lsn: Lsn, bytes: Numeric) -> Lsn = Immediate(|_, a| moved(a[0].lsn(), a[1].numeric().negate()));
    "+"(lsn: Lsn, bytes: Numeric) -> Lsn = Immediate(|_, a| moved(a[0].lsn(), a[1].numeric()));
    "+"(bytes: Numeric, lsn: Lsn) -> Lsn = Immediate(|_, a| moved(a[1].lsn(), a[0].numeric()));
}

/// Logs the message that `args` describe `count` times, and returns where each ends.
#[inline]
pub fn emit<'c>(context: &'c mut Context, args: &[Value], count: usize) -> PgResult<&'c [Lsn]> {
    context.writer(EMIT)?;
    let (prefix, content) = (args[1].bytes(), args[2].bytes());
    if prefix.len() + content.len() > MAX_MESSAGE_BYTES {
        return Err(PgError::new(
            SqlState::PROGRAM_LIMIT_EXCEEDED,
            "oversized WAL record",
        ));
    }
    context
        .transaction
        .log_messages(args[0].is_true(), prefix, content, count)
}

/// A transactional message is flushed by its commit, whatever `flush` says.
#[inline]
pub fn must_flush(args: &[Value]) -> bool {
    args[3].is_true() && !args[0].is_true()
}

/// Logs a message without waiting. `None` if the call must wait for room in the WAL buffer, or for
/// its flush.
#[inline]
pub fn try_emit(context: &mut Context, args: &[Value]) -> PgResult<Option<Value>> {
    if must_flush(args) || !context.node.log.has_room() {
        return Ok(None);
    }
    Ok(Some(emit(context, args, 1)?[0].into()))
}

pub async fn emit_when_possible(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    room(context, EMIT).await?;
    let end = emit(context, args, 1)?[0];
    if must_flush(args) {
        flush(context, end).await?;
    }
    Ok(end.into())
}

/// Waits until the WAL has room for more of this user's messages.
pub async fn room(context: &Context, function: &str) -> PgResult<()> {
    let log = context.writer(function)?.log();
    context.backend.interruptible(log.room().map(Ok)).await
}

pub async fn flush(context: &Context, lsn: Lsn) -> PgResult<()> {
    context
        .backend
        .interruptible(context.node.log.flush(lsn).map(Ok))
        .await
}

async fn switch(context: &mut Context) -> PgResult<Value> {
    const NAME: &str = "pg_switch_wal";
    room(context, NAME).await?;
    let end = context.writer(NAME)?.switch();
    flush(context, end).await.map(|()| end.into())
}

async fn restore_point(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    const NAME: &str = "pg_create_restore_point";
    room(context, NAME).await?;
    if args[0].bytes().len() > MAX_RESTORE_POINT_BYTES {
        let message = format!(
            "value too long for restore point (maximum {MAX_RESTORE_POINT_BYTES} characters)"
        );
        return Err(PgError::new(SqlState::INVALID_PARAMETER_VALUE, message));
    }
    let mut batch = Batch::default();
    batch.restore_point(args[0].bytes(), SystemTime::now().into());
    Ok(context.writer(NAME)?.append(&mut batch, false).into())
}

async fn assign_xid(context: &mut Context) -> PgResult<Value> {
    // Wait for room now, because the commit record cannot wait for it later.
    room(context, "pg_current_xact_id").await?;
    Ok(context.transaction.assign_xid().map(|xid| xid.0).into())
}

fn flushed(context: &mut Context, _: &[Value]) -> PgResult<Value> {
    Ok(context.node.log.flushed().lsn.into())
}

fn received(context: &mut Context, _: &[Value]) -> PgResult<Value> {
    Ok(context
        .node
        .upstream()
        .map(|_| context.node.log.flushed().lsn)
        .into())
}

fn file_name(context: &Context, lsn: Lsn) -> String {
    // Before version 17, a position on a boundary names the segment that it ends.
    let lsn = lsn.saturating_sub((context.version() < PgVersion::V17).into());
    let log = &context.node.log;
    log.layout()
        .segment_size
        .file_name(log.flushed().timeline, lsn)
}

fn distance(_: &mut Context, args: &[Value]) -> PgResult<Value> {
    Ok(Value::Numeric(
        (i128::from(args[0].lsn().0) - i128::from(args[1].lsn().0)).into(),
    ))
}

fn moved(lsn: Lsn, bytes: Decimal) -> PgResult<Value> {
    let position = u64::try_from(bytes.plus(i128::from(lsn.0).into())?.round());
    let out_of_range = |_| PgError::new(SqlState::INVALID_PARAMETER_VALUE, "pg_lsn out of range");
    Ok(Lsn(position.map_err(out_of_range)?).into())
}
