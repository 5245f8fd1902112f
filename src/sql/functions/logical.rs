//! Functions that create logical slots and read their changes.

use futures::{StreamExt, stream};
use walrelay_wire::replication::PluginOption;
use walrelay_wire::{PgError, PgResult, SqlState};

use super::Batches;
use super::slots::{CREATED, usable};
use crate::backend::Backend;
use crate::logical::{ChangesRequest, Created, NewSlot};
use crate::sql::context::{Context, SharedChanges};
use crate::sql::types::Type;
use crate::sql::value::{Value, row};

pub(super) const OPTIONS: Type = Type::TEXTS;
pub(super) const TEXT_CHANGE: Type =
    Type::Record(&(&[("lsn", Type::Lsn), ("xid", Type::Xid), ("data", Type::Text)] as _));
const BINARY_CHANGE: Type = Type::Record(
    &(&[
        ("lsn", Type::Lsn),
        ("xid", Type::Xid),
        ("data", Type::Bytea),
    ] as _),
);

functions! {
    "pg_create_logical_replication_slot"(
        slot_name: Name, plugin: Name, temporary: Bool = "false", twophase: Bool = "false", failover: Bool = "false"
    ) -> CREATED = Waits(|c, a| Box::pin(create(c, a)));
    #[takes_nulls] "pg_copy_logical_replication_slot"(
        src_slot_name: Name, dst_slot_name: Name, temporary: Bool = "NULL", plugin: Name = "NULL"
    ) -> CREATED = Waits(|c, a| Box::pin(copy(c, a)));
    #[takes_nulls] "pg_logical_slot_get_changes"(
        slot_name: Name, upto_lsn: Lsn, upto_nchanges: Int4, #[variadic] options: OPTIONS = "{}"
    ) -> TEXT_CHANGE = Rows(|c, a| Box::pin(changes(c, a, Type::Text, Mode::Get)));
    #[takes_nulls] "pg_logical_slot_peek_changes"(
        slot_name: Name, upto_lsn: Lsn, upto_nchanges: Int4, #[variadic] options: OPTIONS = "{}"
    ) -> TEXT_CHANGE = Rows(|c, a| Box::pin(changes(c, a, Type::Text, Mode::Peek)));
    #[takes_nulls] "pg_logical_slot_get_binary_changes"(
        slot_name: Name, upto_lsn: Lsn, upto_nchanges: Int4, #[variadic] options: OPTIONS = "{}"
    ) -> BINARY_CHANGE = Rows(|c, a| Box::pin(changes(c, a, Type::Bytea, Mode::Get)));
    #[takes_nulls] "pg_logical_slot_peek_binary_changes"(
        slot_name: Name, upto_lsn: Lsn, upto_nchanges: Int4, #[variadic] options: OPTIONS = "{}"
    ) -> BINARY_CHANGE = Rows(|c, a| Box::pin(changes(c, a, Type::Bytea, Mode::Peek)));
}

#[derive(PartialEq)]
enum Mode {
    Get,
    Peek,
}

pub(super) fn created(context: &mut Context, name: &str, created: Created) -> Value {
    created
        .warnings
        .into_iter()
        .for_each(|warning| context.notify(warning));
    row![name, created.position].into()
}

async fn create(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    context.require_slot_rights()?;
    context.identity.require_database(context.database())?;
    context.require_no_writes()?;
    let name = args[0].text()?;
    let plugin = args[1].text()?;
    let new = || NewSlot {
        name: name.to_owned(),
        plugin: plugin.to_owned(),
        database: context.database().to_owned(),
        temporary: args[2].is_true(),
        two_phase: args[3].is_true(),
        failover: args[4].is_true(),
    };
    let create = || context.node.logical.create(new(), context.backend.pid);
    let create = context.wait().complete(context.database(), create);
    let slot = context.backend.interruptible(create).await?;
    Ok(created(context, name, slot))
}

async fn copy(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    if args[..2].iter().any(Value::is_null) {
        return Ok(Value::Null);
    }
    let (from, to) = (args[0].text()?, args[1].text()?);
    usable(context, from).await?;
    context.identity.require_database(context.database())?;
    let temporary = args[2].present().map(Value::is_true);
    let plugin = args[3]
        .present()
        .map(Value::text)
        .transpose()?
        .map(str::to_owned);
    let copy = context.node.logical.copy(
        from,
        context.database(),
        to,
        temporary,
        plugin,
        context.backend.pid,
    );
    let slot = context.backend.interruptible(copy).await?;
    Ok(created(context, to, slot))
}

fn required<'v>(value: &'v Value, what: &str) -> PgResult<&'v Value> {
    value.present().ok_or_else(|| {
        PgError::new(
            SqlState::NULL_VALUE_NOT_ALLOWED,
            format!("{what} must not be null"),
        )
    })
}

pub(super) fn options(array: &Value) -> PgResult<Vec<PluginOption>> {
    let values = required(array, "options array")?.list();
    let refuse = |message| Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
    match values.as_chunks() {
        _ if values.iter().any(Value::is_null) => refuse("array must not contain nulls"),
        (pairs, []) => pairs
            .iter()
            .map(|[name, value]| Ok((name.text()?.into(), Some(value.text()?.into()))))
            .collect(),
        _ => refuse("array must have even number of elements"),
    }
}

async fn changes(
    context: &mut Context,
    args: &[Value],
    data: Type,
    mode: Mode,
) -> PgResult<Batches> {
    context.require_slot_rights()?;
    context.identity.require_database(context.database())?;
    let slot = required(&args[0], "slot name")?.text()?;
    let options = options(&args[3])?;
    let request = || ChangesRequest {
        slot: slot.to_owned(),
        upto_lsn: args[1].present().map(Value::lsn),
        upto_nchanges: args[2]
            .present()
            .and_then(|count| count.int().try_into().ok()),
        options: options.clone(),
        binary: data == Type::Bytea,
        consume: mode == Mode::Get,
    };
    let Context {
        node,
        backend,
        settings,
        ..
    } = &*context;
    let open = || node.logical.changes(request(), backend, settings);
    let open = context.wait().complete(context.database(), open);
    let changes = backend.interruptible(open).await?;
    let changes = SharedChanges::new(changes.into());
    if mode == Mode::Get {
        context.readings.push(changes.clone());
    }
    let batches = stream::try_unfold(changes, |changes| async move {
        let (batch, warnings) = {
            let mut changes = changes.lock().await;
            (changes.next().await?, std::mem::take(&mut changes.warnings))
        };
        let to_row = |(lsn, xid, data)| row![lsn, xid, Value::Bytes(data)];
        Ok(batch.map(|batch| ((batch.into_iter().map(to_row).collect(), warnings), changes)))
    });
    Ok(batches.boxed())
}

/// Moves the slots that a statement has read, now that it has succeeded. As in PostgreSQL, they
/// move past all that the function returns, whether or not the query asked for those rows.
pub async fn consume(readings: Vec<SharedChanges>, backend: &Backend) -> PgResult<()> {
    for reading in &readings {
        let mut changes = reading.lock().await;
        while backend.interruptible(changes.next()).await?.is_some() {
            changes.warnings.clear();
            tokio::task::yield_now().await;
            backend.check_interrupts()?;
        }
    }
    for reading in readings {
        reading.lock().await.consume();
    }
    Ok(())
}
