//! CREATE DATABASE and DROP DATABASE, on a primary.

use std::time::Duration;

use walrelay_wire::{Oid, PgError, PgResult, Severity, SqlState};

use crate::audit::audit;
use crate::blocking::blocking;
use crate::capture::catalog::{ADMIN_DATABASE, Databases};
use crate::node::WalSource;
use crate::sql::context::Context;

/// How long DROP DATABASE waits for its connections to end, as in PostgreSQL.
const DROP_PATIENCE: Duration = Duration::from_secs(5);

fn databases(context: &Context, action: &str) -> PgResult<Databases> {
    context.identity.require_admin(action)?;
    match &context.node.source {
        WalSource::Primary { databases, .. } => Ok(databases.clone()),
        WalSource::Relay(_) => {
            let message = format!("cannot {action} on a relay, whose databases are its upstream's");
            Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message))
        }
    }
}

fn in_use(message: String, count: usize, one: &str, many: &str) -> PgError {
    PgError::new(SqlState::OBJECT_IN_USE, message).with_detail(match count {
        1 => format!("There is 1 {one}."),
        _ => format!("There are {count} {many}."),
    })
}

pub async fn create(context: &Context, name: &str) -> PgResult<()> {
    let databases = databases(context, "create database")?;
    let created = name.to_owned();
    blocking(move || databases.create(&created)).await?;
    audit!(Some(&context.backend), "created a database", name);
    Ok(())
}

pub async fn remove(
    context: &mut Context,
    name: &str,
    if_exists: bool,
    force: bool,
) -> PgResult<()> {
    let databases = databases(context, "drop database")?;
    let oid = match databases.oid(name) {
        Err(missing) if if_exists => {
            let notice = PgError::new(
                SqlState::SUCCESSFUL_COMPLETION,
                format!("{missing}, skipping"),
            );
            context.notify(notice.with_severity(Severity::Notice));
            return Ok(());
        }
        oid => oid?,
    };
    if context.backend.client.database_oid == Some(oid) {
        return Err(PgError::new(
            SqlState::OBJECT_IN_USE,
            "cannot drop the currently open database",
        ));
    }
    // The console cannot be dropped, so its slots and connections must be left alone until the
    // catalog refuses.
    if name != ADMIN_DATABASE {
        vacate(context, name, oid, force).await?;
    }
    let dropped = name.to_owned();
    blocking(move || databases.remove(&dropped)).await?;
    audit!(Some(&context.backend), "dropped a database", name);
    // A client that connected meanwhile would commit messages that no slot can ever get.
    users_of(context, oid, true);
    Ok(())
}

/// Waits for the database's connections to end, terminating them if forced, and drops its slots.
async fn vacate(context: &Context, name: &str, oid: Oid, force: bool) -> PgResult<()> {
    let node = &context.node;
    let slots = || {
        let mut slots = node.slots.list();
        slots.retain(|slot| {
            slot.state
                .logical()
                .is_some_and(|slot| slot.database == oid)
        });
        slots
    };
    let active = slots().iter().filter(|slot| slot.owner.is_some()).count();
    if active > 0 {
        let message = format!("database \"{name}\" is used by an active logical replication slot");
        return Err(in_use(message, active, "active slot", "active slots"));
    }
    await_departures(context, name, oid, force).await?;
    for slot in slots() {
        node.slots
            .drop_slot(&slot.state, context.backend.pid, false)
            .await?;
    }
    Ok(())
}

/// How many connections the database has.
fn users_of(context: &Context, database: Oid, terminate: bool) -> usize {
    let mut users = context.node.backends.list();
    users.retain(|backend| backend.client.database_oid == Some(database));
    if terminate {
        users.iter().for_each(|backend| backend.terminate());
    }
    users.len()
}

async fn await_departures(
    context: &Context,
    name: &str,
    database: Oid,
    force: bool,
) -> PgResult<()> {
    let all_gone = context
        .backend
        .poll_until(DROP_PATIENCE, || users_of(context, database, force) == 0);
    if all_gone.await? {
        return Ok(());
    }
    let message = format!("database \"{name}\" is being accessed by other users");
    let count = users_of(context, database, false);
    Err(in_use(
        message,
        count,
        "other session using the database",
        "other sessions using the database",
    ))
}
