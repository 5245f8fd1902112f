//! Functions on replication slots.
//!
//! A user needs the right to stream WAL for a physical slot, and the right to its database for a
//! logical one.

use walrelay_wire::{Lsn, PgError, PgResult, SqlState};

use crate::slots::{self, PhysicalSlot, SlotKind, SlotState};
use crate::sql::context::Context;
use crate::sql::types::Type;
use crate::sql::value::{Value, row};

pub(super) const CREATED: Type =
    Type::Record(&(&[("slot_name", Type::Name), ("lsn", Type::Lsn)] as _));
const ADVANCED: Type = Type::Record(&(&[("slot_name", Type::Name), ("end_lsn", Type::Lsn)] as _));

const USE_PHYSICAL: &str = "use a physical replication slot";

functions! {
    "pg_create_physical_replication_slot"(
        slot_name: Name, immediately_reserve: Bool = "false", temporary: Bool = "false"
    ) -> CREATED = Waits(|c, a| Box::pin(create_physical(c, a)));
    #[takes_nulls] "pg_copy_physical_replication_slot"(
        src_slot_name: Name, dst_slot_name: Name, temporary: Bool = "NULL"
    ) -> CREATED = Waits(|c, a| Box::pin(copy_physical(c, a)));
    "pg_drop_replication_slot"(slot_name: Name) -> Void = Waits(|c, a| Box::pin(drop_slot(c, a)));
    "pg_replication_slot_advance"(slot_name: Name, upto_lsn: Lsn) -> ADVANCED =
        Waits(|c, a| Box::pin(advance(c, a)));
    #[takes_nulls] "pg_stat_reset_replication_slot"(target: Text) -> Void = Immediate(reset_statistics);
}

/// Finds a slot, and checks the user's right to it.
pub(super) async fn usable(context: &mut Context, name: &str) -> PgResult<SlotState> {
    context.require_slot_rights()?;
    context.node.slots.usable_by(name, &context.identity).await
}

async fn create_physical(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    context.identity.require_physical(USE_PHYSICAL)?;
    context.require_slot_rights()?;
    let (name, reserve, temporary) = (args[0].text()?, args[1].is_true(), args[2].is_true());
    (context.node.logical.drop_orphan(name, context.backend.pid)).await?;
    let slot = context
        .node
        .slots
        .create_physical(name, reserve, temporary, context.backend.pid)
        .await?;
    Ok(row![name, slot.position()].into())
}

async fn copy_physical(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    if args[..2].iter().any(Value::is_null) {
        return Ok(Value::Null);
    }
    let (from, to) = (args[0].text()?, args[1].text()?);
    context.identity.require_physical(USE_PHYSICAL)?;
    let source = usable(context, from).await?;
    context.node.logical.require_data(&source)?;
    if source.physical().is_none() {
        let message = format!(
            "cannot copy logical replication slot \"{from}\" as a physical replication slot"
        );
        return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
    }
    let Some(restart) = source.position() else {
        let message = "cannot copy a replication slot that doesn't reserve WAL";
        return Err(PgError::new(
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            message,
        ));
    };
    let kind = SlotKind::Physical(PhysicalSlot {
        restart: Some(restart),
        ..PhysicalSlot::default()
    });
    let temporary = args[2].present().map_or(source.temporary, Value::is_true);
    (context.node.logical.drop_orphan(to, context.backend.pid)).await?;
    let copy = context
        .node
        .slots
        .create(SlotState::new(to, temporary, kind), context.backend.pid)?;
    copy.persist().await?;
    Ok(row![to, Value::Null].into())
}

async fn drop_slot(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    let name = args[0].text()?;
    let slot = usable(context, name).await?;
    context
        .node
        .slots
        .drop_slot(&slot, context.backend.pid, false)
        .await?;
    Ok(Value::VOID)
}

async fn advance(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    let (name, target) = (args[0].text()?, args[1].lsn());
    if target == Lsn::INVALID {
        return Err(PgError::new(
            SqlState::INVALID_PARAMETER_VALUE,
            "invalid target WAL LSN",
        ));
    }
    let found = usable(context, name).await?;
    let Context { node, backend, .. } = &*context;
    let reached = if found.logical().is_some() {
        let advance = node
            .logical
            .advance(name, context.database(), backend.pid, target);
        backend.interruptible(advance).await?
    } else {
        let slot = node.slots.acquire_seen(&found, backend.pid)?;
        let reached = slot.advance_physical(target)?;
        slot.save().await?;
        reached
    };
    Ok(row![name, reached].into())
}

fn reset_statistics(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    context.identity.require_admin("reset statistics")?;
    if (context.caller.other_role.as_ref()).is_some_and(|role| !role.may_reset_statistics) {
        let message = "permission denied for function pg_stat_reset_replication_slot";
        return Err(PgError::new(SqlState::INSUFFICIENT_PRIVILEGE, message));
    }
    let slots = match args[0].present().map(Value::text).transpose()? {
        None => context.node.slots.list(),
        Some(name) => vec![context.node.slots.get(name).ok_or_else(|| {
            PgError::new(
                SqlState::INVALID_PARAMETER_VALUE,
                slots::missing(name).message.clone(),
            )
        })?],
    };
    for slot in slots.iter().filter(|slot| slot.state.logical().is_some()) {
        context.node.stats.slot(&slot.state.name).reset();
    }
    Ok(Value::VOID)
}
