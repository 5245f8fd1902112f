//! Functions on settings, connections, statistics and the server itself.

use std::time::Duration;

use futures::{StreamExt, stream};
use walrelay_values::Encoding;
use walrelay_wire::{PgError, PgResult, SqlState};

use super::Batches;
use crate::audit::audit;
use crate::backend::{Backend, Pid};
use crate::sql::context::Context;
use crate::sql::types::Type;
use crate::sql::value::{Value, row};
use crate::sql::views::io;

const BACKEND_IO: Type = Type::Record(&io::BACKEND_FIELDS);
const CONTROL_SYSTEM: Type = Type::Record(&(&[("system_identifier", Type::Int8)] as _));

functions! {
    "version"() -> Text = Immediate(version);
    "walrelay_status"() -> Text = Waits(|c, _| Box::pin(status(c)));
    "current_database"() -> Name = Immediate(|c, _| Ok(c.database().into()));
    "current_catalog"() -> Name = Immediate(|c, _| Ok(c.database().into()));
    "current_user"() -> Name = Immediate(user);
    "current_role"() -> Name = Immediate(user);
    "session_user"() -> Name = Immediate(|c, _| Ok(c.identity.role.as_str().into()));
    "user"() -> Name = Immediate(user);
    "pg_backend_pid"() -> Int4 = Immediate(|c, _| Ok(c.backend.pid.into()));
    "pg_postmaster_start_time"() -> Timestamp = Immediate(|c, _| Ok(c.node.started.into()));
    "pg_control_system"() -> CONTROL_SYSTEM =
        Immediate(|c, _| Ok(row![c.node.log.layout().system_id as i64].into()));
    // For psql's `\l`. No role has an OID here.
    "pg_get_userbyid"(role: Oid) -> Name = Immediate(|_, a| Ok(format!("unknown (OID={})", a[0].int()).into()));
    "pg_encoding_to_char"(encoding: Int4) -> Name =
        Immediate(|_, a| Ok(Encoding::from_id(a[0].int() as i32).map_or("", Encoding::name).into()));

    "current_setting"(name: Text, missing_ok: Bool = "false") -> Text = Immediate(current_setting);
    #[takes_nulls] "set_config"(name: Text, value: Text, is_local: Bool) -> Text = Immediate(set_config);
    "pg_reload_conf"() -> Bool = Waits(|c, _| Box::pin(reload(c)));

    "pg_cancel_backend"(pid: Int4) -> Bool = Immediate(|c, a| signal(c, &a[0], "cancel", Backend::cancel).map(Value::from));
    "pg_terminate_backend"(pid: Int4, timeout: Int8 = "0") -> Bool = Waits(|c, a| Box::pin(terminate(c, a)));

    #[takes_nulls] "pg_stat_reset_shared"(target: Text = "NULL") -> Void = Immediate(reset_shared);
    "pg_stat_get_backend_io"(backend_pid: Int4) -> BACKEND_IO = Rows(|c, a| Box::pin(backend_io(c, a)));
    // Statistics are never cached for a transaction, and senders flush theirs unasked.
    "pg_stat_clear_snapshot"() -> Void = Immediate(|_, _| Ok(Value::VOID));
    "pg_stat_force_next_flush"() -> Void = Immediate(|_, _| Ok(Value::VOID));
}

fn version(context: &mut Context, _: &[Value]) -> PgResult<Value> {
    let (_, version) = context.settings.show("server_version")?;
    let (arch, os) = (std::env::consts::ARCH, std::env::consts::OS);
    Ok(format!("PostgreSQL {version} on {arch}-{os}").into())
}

async fn status(context: &mut Context) -> PgResult<Value> {
    let node = context.node.clone();
    node.refresh_upstream_slots().await;
    let identity = context.identity.clone();
    let status = move || serde_json::to_string(&node.status().shown_to(&identity));
    let json = crate::blocking::blocking(status).await;
    let json = json.map_err(|error| PgError::new(SqlState::INTERNAL_ERROR, error.to_string()))?;
    Ok(json.into())
}

fn user(context: &mut Context, _: &[Value]) -> PgResult<Value> {
    let other = context.caller.other_role.as_ref();
    Ok(other
        .map_or(&context.identity.role, |role| &role.name)
        .as_str()
        .into())
}

fn current_setting(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    match context.settings.show(args[0].text()?) {
        Err(_) if args[1].is_true() => Ok(Value::Null),
        shown => Ok(shown?.1.into()),
    }
}

fn set_config(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    let missing = || {
        PgError::new(
            SqlState::NULL_VALUE_NOT_ALLOWED,
            "SET requires parameter name",
        )
    };
    let name = args[0].present().ok_or_else(missing)?.text()?;
    context.set(
        name,
        args[1].present().map(Value::text).transpose()?,
        args[2].is_true(),
    )?;
    Ok(context
        .settings
        .show(name)
        .map(|shown| shown.1)
        .unwrap_or_default()
        .into())
}

async fn reload(context: &mut Context) -> PgResult<Value> {
    context.identity.require_admin("reload the settings")?;
    audit!(Some(&context.backend), "asked for a reload");
    context.node.reload().await;
    Ok(true.into())
}

fn pid(value: &Value) -> Pid {
    Pid(value.int() as i32)
}

fn signal(
    context: &mut Context,
    target: &Value,
    signal: &str,
    send: fn(&Backend),
) -> PgResult<bool> {
    let Some(backend) = context.node.backends.get(pid(target)) else {
        context.warn(
            SqlState::WARNING,
            format!("PID {} is not a PostgreSQL backend process", pid(target)),
        );
        return Ok(false);
    };
    if backend.client.user != context.identity.role {
        context
            .identity
            .require_admin("signal another user's connection")?;
    }
    audit!(
        Some(&context.backend),
        "signalled a connection",
        signal,
        target_pid = backend.pid.0,
        target_user = backend.client.user
    );
    send(&backend);
    context.backend.check_interrupts().map(|()| true)
}

async fn terminate(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    let negative = |_| {
        PgError::new(
            SqlState::NUMERIC_VALUE_OUT_OF_RANGE,
            "\"timeout\" must not be negative",
        )
    };
    let (target, millis) = (
        pid(&args[0]),
        u64::try_from(args[1].int()).map_err(negative)?,
    );
    let sent = signal(context, &args[0], "terminate", Backend::terminate)?;
    let patience = Duration::from_millis(millis);
    let gone = || context.node.backends.get(target).is_none();
    if millis == 0 || context.backend.poll_until(patience, gone).await? {
        return Ok(sent.into());
    }
    let message =
        format!("backend with PID {target} did not terminate within {millis} milliseconds");
    context.warn(SqlState::WARNING, message);
    Ok(false.into())
}

fn reset_shared(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    /// PostgreSQL's other targets, for which nothing is counted here.
    const EMPTY: [&str; 5] = [
        "archiver",
        "bgwriter",
        "checkpointer",
        "recovery_prefetch",
        "slru",
    ];
    context.identity.require_admin("reset statistics")?;
    let (stats, target) = (
        &context.node.stats,
        args[0].present().map(Value::text).transpose()?,
    );
    if let Some(other) =
        target.filter(|name| !["io", "wal"].contains(name) && !EMPTY.contains(name))
    {
        let message = format!("unrecognized reset target: \"{other}\"");
        return Err(PgError::new(SqlState::INVALID_PARAMETER_VALUE, message)
            .with_hint("Target must be \"io\" or \"wal\"."));
    }
    if target.is_none_or(|name| name == "wal") {
        stats.reset_wal();
    }
    if target.is_none_or(|name| name == "io") {
        stats.reset_io();
    }
    Ok(Value::VOID)
}

async fn backend_io(context: &mut Context, args: &[Value]) -> PgResult<Batches> {
    let sender = context.node.stats.sender(pid(&args[0]));
    let rows = sender.map(|sender| io::sender_row(sender.io.reads()));
    Ok(stream::iter([Ok((rows.into_iter().collect(), Vec::new()))]).boxed())
}
