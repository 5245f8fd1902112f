//! The statements that return no rows. Each runs to its completion tag.

mod database;

use walrelay_values::quote_identifier;
use walrelay_wire::reply::TransactionStatus;
use walrelay_wire::{PgError, PgResult, SqlState};

use super::ast::{Control, Modes, Utility};
use super::context::Context;
use crate::blocking::blocking;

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
        Utility::CreateDatabase(name) => database::create(context, name).await?,
        Utility::DropDatabase {
            name,
            if_exists,
            force,
        } => database::remove(context, name, *if_exists, *force).await?,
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
    let warning = blocking(move || match name {
        Some(name) => settings.alter_system(&name, value.as_deref()),
        None => settings.alter_system_reset_all().map(|()| None),
    });
    if let Some(warning) = warning.await? {
        context.notify(warning);
    }
    Ok(())
}
