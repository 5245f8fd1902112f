//! The statements that return no rows. Each runs to its completion tag.

use std::time::Duration;

use walrelay_proto::values::quote_identifier;
use walrelay_proto::wire::reply::TransactionStatus;
use walrelay_proto::{Oid, PgError, PgResult, Severity, SqlState};

use super::ast::{Control, Modes, Utility};
use super::context::Context;
use crate::catalog::Databases;
use crate::disk;
use crate::node::Source;

/// How long DROP DATABASE waits for its connections to end, as in PostgreSQL.
const DROP_PATIENCE: Duration = Duration::from_secs(5);
const MODE_SETTINGS: [&str; 2] = ["transaction_isolation", "transaction_read_only"];

pub async fn control(context: &mut Context, control: &Control) -> PgResult<&'static str> {
    match control {
        Control::Begin { tag, modes } => {
            if context.in_block() {
                context.warn(
                    SqlState::ACTIVE_SQL_TRANSACTION,
                    "there is already a transaction in progress",
                );
            }
            context.transaction.status = TransactionStatus::InTransaction;
            set_modes(context, modes, false).map(|()| *tag)
        }
        Control::Commit { chain } => end(context, "COMMIT", *chain).await,
        Control::Rollback { chain } => end(context, "ROLLBACK", *chain).await,
        Control::Savepoint(name) => context
            .transaction
            .savepoint(name, &context.settings)
            .map(|()| "SAVEPOINT"),
        Control::Release(name) => context.transaction.release(name).map(|()| "RELEASE"),
        Control::RollbackTo(name) => context
            .transaction
            .rollback_to(name, &mut context.settings)
            .map(|()| "ROLLBACK"),
    }
}

async fn end(context: &mut Context, verb: &str, chain: bool) -> PgResult<&'static str> {
    let mut modes = Vec::new();
    if chain {
        context
            .transaction
            .require_block(&format!("{verb} AND CHAIN"))?;
        modes.extend(
            MODE_SETTINGS
                .iter()
                .flat_map(|name| context.settings.show(name)),
        );
    } else if !context.in_block() {
        context.warn(
            SqlState::NO_ACTIVE_SQL_TRANSACTION,
            "there is no transaction in progress",
        );
    }
    let commits = verb == "COMMIT" && context.transaction.status != TransactionStatus::Failed;
    if commits {
        context.commit().await?;
    } else {
        context.rollback();
    }
    if chain {
        context.begin_statement();
        context.transaction.status = TransactionStatus::InTransaction;
        modes
            .iter()
            .try_for_each(|(name, value)| context.set(name, Some(value), true))?;
    }
    Ok(if commits { "COMMIT" } else { "ROLLBACK" })
}

/// With no tables to read or write, the modes have no effect beyond being shown.
fn set_modes(context: &mut Context, modes: &Modes, session: bool) -> PgResult<()> {
    let values = [
        modes.isolation,
        modes.read_only.map(|on| if on { "on" } else { "off" }),
    ];
    for (name, value) in MODE_SETTINGS
        .into_iter()
        .zip(values)
        .filter(|mode| mode.1.is_some())
    {
        let prefix = if session { "default_" } else { "" };
        context.set(&format!("{prefix}{name}"), value, !session)?;
    }
    Ok(())
}

/// `alone` is false for one of several statements in a simple query.
pub async fn run(context: &mut Context, utility: &Utility, alone: bool) -> PgResult<&'static str> {
    let tag = tag(utility);
    let in_transaction = context.in_block() || !alone;
    let mut wants_block = |statement| {
        if !in_transaction {
            let message = format!("{statement} can only be used in transaction blocks");
            context.warn(SqlState::NO_ACTIVE_SQL_TRANSACTION, message);
        }
    };
    match utility {
        Utility::Set { local: true, .. } => wants_block("SET LOCAL"),
        Utility::SetModes { session: false, .. } => wants_block("SET TRANSACTION"),
        Utility::AlterSystem { .. }
        | Utility::CreateDatabase(_)
        | Utility::DropDatabase { .. }
        | Utility::DiscardAll
            if in_transaction =>
        {
            let message = format!("{tag} cannot run inside a transaction block");
            return Err(PgError::new(SqlState::ACTIVE_SQL_TRANSACTION, message));
        }
        _ => {}
    }
    match utility {
        Utility::Set {
            name,
            values,
            local,
        } => {
            let value = joined(context, name, values.as_deref())?;
            context.set(name, value.as_deref(), *local)?;
        }
        Utility::SetModes { modes, session } => set_modes(context, modes, *session)?,
        Utility::Reset(Some(name)) => context.set(name, None, false)?,
        Utility::Reset(None) | Utility::DiscardAll => context.settings.reset_all(),
        Utility::AlterSystem { name, values } => {
            alter_system(context, name.clone(), values.as_deref()).await?
        }
        Utility::CreateDatabase(name) => {
            let (databases, name) = (databases(context, "create database")?, name.clone());
            disk::blocking(move || databases.create(&name)).await?;
        }
        Utility::DropDatabase {
            name,
            if_exists,
            force,
        } => drop_database(context, name, *if_exists, *force).await?,
        Utility::Checkpoint => {
            context
                .identity
                .require_admin("execute CHECKPOINT command")?;
            context
                .backend
                .interruptible(context.node.checkpoint())
                .await?;
        }
        // Prepared statements are the session's.
        Utility::Deallocate(_) => {}
    }
    Ok(tag)
}

fn tag(utility: &Utility) -> &'static str {
    match utility {
        Utility::Set { .. } | Utility::SetModes { .. } => "SET",
        Utility::Reset(_) => "RESET",
        Utility::AlterSystem { .. } => "ALTER SYSTEM",
        Utility::CreateDatabase(_) => "CREATE DATABASE",
        Utility::DropDatabase { .. } => "DROP DATABASE",
        Utility::Checkpoint => "CHECKPOINT",
        Utility::Deallocate(Some(_)) => "DEALLOCATE",
        Utility::Deallocate(None) => "DEALLOCATE ALL",
        Utility::DiscardAll => "DISCARD ALL",
    }
}

/// The one text that a list of values stands for.
pub fn joined(
    context: &Context,
    name: &str,
    values: Option<&[String]>,
) -> PgResult<Option<String>> {
    const LISTS: [&str; 3] = [
        "datestyle",
        "synchronous_standby_names",
        "synchronized_standby_slots",
    ];
    let quoted = |value: &String| {
        let mut text = Vec::new();
        quote_identifier(value.as_bytes(), context.version(), &mut text);
        String::from_utf8_lossy(&text).into_owned()
    };
    Ok(match values {
        None => None,
        Some(values) if name.eq_ignore_ascii_case("search_path") => {
            Some(values.iter().map(quoted).collect::<Vec<_>>().join(", "))
        }
        Some(values)
            if values.len() == 1 || LISTS.iter().any(|list| list.eq_ignore_ascii_case(name)) =>
        {
            Some(values.join(", "))
        }
        Some(_) => {
            let message = format!("SET {name} takes only one argument");
            return Err(PgError::new(SqlState::INVALID_PARAMETER_VALUE, message));
        }
    })
}

async fn alter_system(
    context: &mut Context,
    name: Option<String>,
    values: Option<&[String]>,
) -> PgResult<()> {
    context.identity.require_admin("perform ALTER SYSTEM")?;
    let settings = context.node.settings.clone();
    let value = joined(context, name.as_deref().unwrap_or_default(), values)?;
    let warning = disk::blocking(move || match name {
        Some(name) => settings.alter_system(&name, value.as_deref()),
        None => settings.alter_system_reset_all().map(|()| None),
    });
    if let Some(warning) = warning.await? {
        context.notify(warning);
    }
    Ok(())
}

fn databases(context: &Context, action: &str) -> PgResult<Databases> {
    context.identity.require_admin(action)?;
    match &context.node.source {
        Source::Primary { databases, .. } => Ok(databases.clone()),
        Source::Relay(_) => {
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

async fn drop_database(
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
            .drop_slot(&slot.state.name, context.backend.pid, false)
            .await?;
    }
    let name = name.to_owned();
    disk::blocking(move || databases.remove(&name)).await?;
    // Whoever got in meanwhile would commit messages that no slot can ever get.
    users_of(context, oid, true);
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
    let all_gone = super::functions::server::poll(&context.backend, DROP_PATIENCE, || {
        users_of(context, database, force) == 0
    });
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
