//! BEGIN, COMMIT, ROLLBACK, savepoints and transaction modes.

use walrelay_wire::reply::TransactionStatus;
use walrelay_wire::{PgResult, SqlState};

use crate::sql::ast::{Control, Modes};
use crate::sql::context::Context;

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
pub(super) fn set_modes(context: &mut Context, modes: &Modes, session: bool) -> PgResult<()> {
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
