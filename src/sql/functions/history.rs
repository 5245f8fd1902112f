//! walrelay's own functions on logical slots: going back in time, and skipping tables.
//!
//! All take the right `admin`. A user who may read a database from now on must not thereby get to
//! read its past, or to choose what another consumer misses.

use std::time::SystemTime;

use futures::{StreamExt, stream};
use walrelay_wire::PgResult;

use super::Batches;
use super::logical::{OPTIONS, TEXT_CHANGE, created, options};
use super::slots::CREATED;
use crate::logical::{NewSlot, When};
use crate::sql::context::Context;
use crate::sql::value::{Value, row};
use crate::sql::when::Clock;

functions! {
    "walrelay_rewind_slot"(slot_name: Name, target: Text) -> CREATED = Waits(|c, a| Box::pin(rewind(c, a)));
    "walrelay_create_slot_at"(
        slot_name: Name, plugin: Name, target: Text, temporary: Bool = "false", twophase: Bool = "false"
    ) -> CREATED = Waits(|c, a| Box::pin(create(c, a)));
    "walrelay_skip_table"(slot_name: Name, table_name: Text) -> Void = Waits(|c, a| Box::pin(skip(c, a, true)));
    "walrelay_unskip_table"(slot_name: Name, table_name: Text) -> Void = Waits(|c, a| Box::pin(skip(c, a, false)));
    #[takes_nulls] "walrelay_read_history"(
        since: Text, upto: Text, #[variadic] options: OPTIONS = "{}"
    ) -> TEXT_CHANGE = Rows(|c, a| Box::pin(list(c, a)));
}

fn clock(context: &Context) -> PgResult<Clock> {
    Ok(Clock {
        zone: context.settings.show("TimeZone")?.1,
        is_day_first: context.settings.show("DateStyle")?.1.ends_with("DMY"),
        now: SystemTime::now().into(),
    })
}

fn when(context: &Context, value: &Value) -> PgResult<When> {
    clock(context)?.parse(value.text()?)
}

fn require_admin(context: &Context, action: &str) -> PgResult<()> {
    context.identity.require_admin(action)?;
    context.require_slot_rights()
}

async fn rewind(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    require_admin(context, "rewind a slot")?;
    let (name, to) = (args[0].text()?, when(context, &args[1])?);
    let rewind = context.node.logical.rewind(name, to, context.backend.pid);
    let (position, warning) = context.backend.interruptible(rewind).await?;
    warning
        .into_iter()
        .for_each(|warning| context.notify(warning));
    warn_unless_mirrored(context, name);
    Ok(row![name, position].into())
}

fn warn_unless_mirrored(context: &mut Context, name: &str) {
    if let Some(warning) = context.node.slots.unmirrored(name) {
        context.notify(warning);
    }
}

async fn create(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    require_admin(context, "create a slot in the past")?;
    context.identity.require_database(context.database())?;
    context.require_no_writes()?;
    let (name, at) = (args[0].text()?, when(context, &args[2])?);
    let new = NewSlot {
        name: name.to_owned(),
        plugin: args[1].text()?.to_owned(),
        database: context.database().to_owned(),
        temporary: args[3].is_true(),
        two_phase: args[4].is_true(),
        failover: false,
    };
    let create = context.node.logical.create_at(new, at, context.backend.pid);
    let slot = context.backend.interruptible(create).await?;
    Ok(created(context, name, slot))
}

async fn skip(context: &mut Context, args: &[Value], skips: bool) -> PgResult<Value> {
    require_admin(context, "change which tables a slot skips")?;
    let (name, table) = (args[0].text()?, args[1].text()?);
    let Context { node, backend, .. } = &*context;
    match skips {
        true => {
            backend
                .interruptible(node.logical.skip_table(name, table, backend))
                .await?
        }
        false => {
            backend
                .interruptible(node.logical.unskip_table(name, table, backend))
                .await?
        }
    }
    warn_unless_mirrored(context, name);
    Ok(Value::VOID)
}

async fn list(context: &mut Context, args: &[Value]) -> PgResult<Batches> {
    require_admin(context, "read a database's history")?;
    context.identity.require_database(context.database())?;
    let [since, until] = [0, 1].map(|at| args[at].present().map(Value::text).transpose());
    let clock = clock(context)?;
    let since = since?.map_or(Ok(When::Oldest), |text| clock.parse(text))?;
    let range = (
        since,
        until?
            .map(|text| clock.parse_end(text, since))
            .transpose()?,
    );
    let Context {
        node,
        backend,
        settings,
        ..
    } = &*context;
    let listing = node
        .logical
        .list(range, options(&args[2])?, backend, settings);
    let listing = backend.interruptible(listing).await?;
    let batches = stream::try_unfold(listing, |mut listing| async move {
        let batch = listing.next().await?;
        let warnings = std::mem::take(&mut listing.warnings);
        let to_row = |(lsn, xid, data)| row![lsn, xid, Value::Bytes(data)];
        Ok(batch.map(|batch| ((batch.into_iter().map(to_row).collect(), warnings), listing)))
    });
    Ok(batches.boxed())
}
