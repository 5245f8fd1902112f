//! The statements that return no rows. Each function returns its statement's completion tag.

mod control;
mod database;

use walrelay_values::quote_identifier;
use walrelay_wire::{PgError, PgResult, SqlState};

pub use self::control::control;
use self::control::set_modes;
use super::ast::Utility;
use super::context::Context;
use crate::audit::audit;
use crate::blocking::blocking;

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
        // The session owns the prepared statements, and removes them itself.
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

/// Joins the values of `SET name = a, b` into the setting's text. `None` stands for DEFAULT.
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
    let backend = context.backend.clone();
    let warning = blocking(move || {
        let warning = match &name {
            Some(name) => settings.alter_system(name, value.as_deref())?,
            None => settings.alter_system_reset_all().map(|()| None)?,
        };
        // Only after the checks, since a value that they refuse may be a misplaced secret.
        audit!(Some(&backend), "altered a setting", name, value);
        PgResult::Ok(warning)
    });
    if let Some(warning) = warning.await? {
        context.notify(warning);
    }
    Ok(())
}
