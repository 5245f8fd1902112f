//! The relay's part in a rewritten statement: the rows that it supplies before the statement runs,
//! and the calls that it makes afterwards.
//!
//! Every call runs through the relay's own evaluator, with the client's rights.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::{BufMut, Bytes};
use walrelay_values::Encoding;
use walrelay_wire::{Frame, PgError, PgResult, Request, Severity, SqlState};

use super::plan::{Plan, Verb};
use super::{Execution, rows};
use crate::backend::Pid;
use crate::net::Connection;
use crate::node::outage::attend;
use crate::passthrough::names::FunctionKind;
use crate::passthrough::rewrite::{Call, refuse, with_arguments_of};
use crate::sql::context::SharedChanges;
use crate::sql::eval::{Cursor, Machine};
use crate::sql::input;
use crate::sql::session::{Session, send_notices};
use crate::sql::statement::SlotUse;
use crate::sql::value::Value;

/// Stores `$2`, which is in the encoding `$3` or else in the client's, until the transaction ends.
const STORE: &str = "SELECT pg_catalog.set_config($1, pg_catalog.convert_from($2, \
    COALESCE($3, pg_catalog.pg_client_encoding())), true) IS NULL";

/// The text of each argument of a call.
type Arguments = Vec<Option<String>>;

/// Changes that were read for the `get` whose rows are in `setting`. They hold the slot.
pub struct Reading {
    setting: String,
    pub changes: SharedChanges,
}

impl Session {
    /// Stores upstream all that the statement will read.
    pub(super) async fn supply(
        &mut self,
        execution: &mut Execution,
        connection: &mut Connection,
    ) -> PgResult<()> {
        let Some(rewritten) = execution.evaluated().rewritten.clone() else {
            return Ok(());
        };
        self.context.transaction.require_not_failed()?;
        self.context
            .node
            .stats
            .upstream
            .rewritten_statements
            .increment();
        for (view, setting) in &rewritten.views {
            let rows = rows::view(view, &self.context)?;
            self.store(setting, &rows, Some("UTF8"), connection).await?;
        }
        for call in &rewritten.calls {
            let calls = self.arguments(call, execution, connection).await?;
            let (value, encoding) = match call.function.kind {
                FunctionKind::Reads { data, .. } => {
                    let rows = self
                        .read_changes(call, calls, data == "bytea", connection)
                        .await?;
                    let readings = self.context.readings.drain(..).map(|changes| Reading {
                        setting: call.setting.clone(),
                        changes,
                    });
                    execution.readings.extend(readings);
                    (rows, None)
                }
                FunctionKind::Acts { lsn, .. } => (
                    self.act_first(call, calls, lsn, connection).await?,
                    Some("UTF8"),
                ),
                FunctionKind::Signals => {
                    let backends = self.context.node.backends.list();
                    let pids: Vec<_> = backends
                        .iter()
                        .map(|backend| backend.pid.to_string())
                        .collect();
                    (format!("{{{}}}", pids.join(",")).into_bytes(), None)
                }
                FunctionKind::Reports => {
                    let mut report = Vec::new();
                    let keep = |row: &[Value]| {
                        report.extend_from_slice(row[0].bytes());
                        Ok(())
                    };
                    self.invoke(call, Vec::new(), keep, connection).await?;
                    (report, Some("UTF8"))
                }
                FunctionKind::Void => continue,
            };
            self.store(&call.setting, &value, encoding, connection)
                .await?;
        }
        Ok(())
    }

    async fn store(
        &mut self,
        setting: &str,
        value: &[u8],
        encoding: Option<&str>,
        connection: &mut Connection,
    ) -> PgResult<()> {
        self.context
            .node
            .stats
            .upstream
            .substituted_bytes
            .add(value.len() as u64);
        // One format code, which is binary, and three values.
        let mut values = vec![0, 1, 0, 1, 0, 3];
        for value in [
            Some(setting.as_bytes()),
            Some(value),
            encoding.map(str::as_bytes),
        ] {
            values.put_i32(value.map_or(-1, |value| value.len() as i32));
            values.put_slice(value.unwrap_or_default());
        }
        self.ask_values(STORE.as_bytes(), &[0; 2], &values, connection)
            .await
            .map(drop)
    }

    /// Runs a query that the client does not see, and returns its first column in binary form.
    async fn ask_values(
        &mut self,
        sql: &[u8],
        types: &[u8],
        values: &[u8],
        connection: &mut Connection,
    ) -> PgResult<Vec<Bytes>> {
        (self.link().into_iter()).for_each(|link| link.ask_with(sql, types, values));
        self.await_answers(None, connection).await?;
        self.link()
            .map_or(Ok(Vec::new()), |link| link.take_values())
    }

    /// Has the upstream compute the arguments of the calls that the relay must make first.
    async fn arguments(
        &mut self,
        call: &Call,
        execution: &Execution,
        connection: &mut Connection,
    ) -> PgResult<Vec<Arguments>> {
        let Some(query) = &call.arguments else {
            return Ok(Vec::new());
        };
        let text = &execution.evaluated().text;
        let query = text.encode(&match execution.target {
            Some(_) => with_arguments_of(&execution.plan.text.sql, query, self.standard_strings())?,
            None => query.clone(),
        });
        let (types, values) = match &execution.bind {
            Some(bind) => self.parameters(bind, connection).await?,
            None => (Bytes::from_static(&[0; 2]), Bytes::from_static(&[0; 4])),
        };
        let rows = self.ask_values(&query, &types, &values, connection).await;
        let rows = rows.map_err(|error| match error.code {
            SqlState::UNDEFINED_COLUMN | SqlState::UNDEFINED_TABLE => {
                let what = format!(
                    "a call of {} that depends on these values",
                    call.function.name
                );
                refuse(
                    &what,
                    "Compute them first, and pass them as constants or parameters.",
                )
                .with_detail(format!("Before the statement runs, {}.", error.message))
            }
            _ => error,
        })?;
        rows.iter()
            .map(|row| serde_json::from_slice(row).map_err(unreadable))
            .collect()
    }

    /// The parameters of a Bind message: their types as Parse takes them, and their formats and
    /// values as Bind does.
    async fn parameters(
        &mut self,
        frame: &Frame,
        connection: &mut Connection,
    ) -> PgResult<(Bytes, Bytes)> {
        let Request::Bind(bind) = Request::parse(frame)? else {
            unreachable!("an execution keeps only its Bind message");
        };
        let start = bind.portal.len() + bind.statement.len() + 2;
        let end = frame.body.len() - 2 - 2 * bind.result_formats.count();
        let mut types = Bytes::from_static(&[0; 2]);
        if bind.parameters.len() > 0 {
            (self.link().into_iter()).for_each(|link| link.ask_parameter_types(bind.statement));
            self.await_answers(None, connection).await?;
            let described = self.link().map(|link| link.take_parameter_types());
            types = described.transpose()?.unwrap_or(types);
        }
        Ok((types, frame.body.slice(start..end)))
    }

    async fn read_changes(
        &mut self,
        call: &Call,
        mut calls: Vec<Arguments>,
        binary: bool,
        connection: &mut Connection,
    ) -> PgResult<Vec<u8>> {
        let name = call.function.name;
        if calls.len() > 1 {
            let what = format!("a call of {name} for each of several rows");
            return Err(refuse(
                &what,
                "Read one slot in each call, and combine the calls with UNION ALL.",
            ));
        }
        let encoding = Encoding::from_name(&self.context.settings.show("client_encoding")?.1)?;
        let limit = self.context.node.settings.get().max_message_size;
        let mut json = vec![b'['];
        let append = |row: &[Value]| {
            if json.len() > 1 {
                json.push(b',');
            }
            rows::change(row, binary, encoding, &mut json);
            if json.len() as u64 <= limit {
                return Ok(());
            }
            let message = format!("{name} returns too much for a statement that runs upstream");
            Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .with_detail(format!("The rows take more than \"max_message_size\" ({limit} bytes). The slot has not moved."))
                .with_hint("Take a part with upto_nchanges, or select from the function alone."))
        };
        if let Some(arguments) = calls.pop() {
            self.invoke(call, arguments, append, connection).await?;
        }
        json.push(b']');
        Ok(json)
    }

    /// Makes the calls whose results the statement uses, and returns those by slot name.
    async fn act_first(
        &mut self,
        call: &Call,
        calls: Vec<Arguments>,
        lsn_column: &str,
        connection: &mut Connection,
    ) -> PgResult<Vec<u8>> {
        let (mut results, is_single) = (BTreeMap::new(), calls.len() == 1);
        for arguments in calls {
            let keep = |row: &[Value]| {
                if let Some(name) = row[0].present().map(Value::text).transpose()? {
                    let lsn = row[1].present().map(|lsn| lsn.lsn().to_string());
                    let key = if is_single { "" } else { name };
                    results.insert(
                        key.to_owned(),
                        serde_json::json!({"slot_name": name, lsn_column: lsn}),
                    );
                }
                Ok(())
            };
            self.invoke(call, arguments, keep, connection).await?;
        }
        Ok(serde_json::to_vec(&results).expect("maps of strings are JSON"))
    }

    /// Makes the calls that the statement has noted, in order. Returns the readings of each `get`
    /// that it called: PostgreSQL does not call a function whose rows it does not need.
    pub(super) async fn settle(
        &mut self,
        execution: &mut Execution,
        connection: &mut Connection,
    ) -> PgResult<Vec<Reading>> {
        let mut plans: Vec<Arc<Plan>> = vec![execution.evaluated().clone()];
        if execution.plan.verb == Verb::Fetch {
            plans.extend(
                self.mixed
                    .open
                    .values()
                    .map(|open| open.evaluated().clone()),
            );
        }
        let calls: Vec<_> = plans.iter().flat_map(|plan| plan.calls()).collect();
        if calls.is_empty() || !execution.plan.evaluates {
            return Ok(Vec::new());
        }
        let take_notes = format!(
            "SELECT pg_catalog.convert_to(pg_catalog.current_setting('{0}', true), 'UTF8'), \
             pg_catalog.set_config('{0}', '', true)",
            self.notes_setting()
        );
        let notes = self
            .ask_values(take_notes.as_bytes(), &[0; 2], &[0; 4], connection)
            .await?;
        let notes = notes.into_iter().next().unwrap_or_default();
        let mut called = Vec::new();
        for note in serde_json::Deserializer::from_slice(&notes).into_iter() {
            let (setting, arguments): (String, Arguments) = note.map_err(unreadable)?;
            let Some(call) = calls.iter().find(|call| call.setting == setting) else {
                continue;
            };
            match call.function.kind {
                FunctionKind::Reads { .. } => {
                    for open in self.mixed.open.values_mut().chain([&mut *execution]) {
                        called.extend(
                            open.readings
                                .extract_if(.., |reading| reading.setting == setting),
                        );
                    }
                }
                FunctionKind::Signals => self.signal(call, arguments, connection).await?,
                _ => {
                    let made = self.invoke(call, arguments, |_| Ok(()), connection).await;
                    made.map_err(|error| {
                        match self.context.caller.has_written && error.hint.is_none() {
                            true => error.with_hint(
                                "A relay makes this call after the whole statement has run. \
                             Make it in a transaction of its own.",
                            ),
                            false => error,
                        }
                    })?;
                }
            }
        }
        Ok(called)
    }

    /// Signals a connection of the relay's. If the statement has signalled an upstream process
    /// that serves a sender, the sender gets the signal too, since its stream would go on otherwise.
    async fn signal(
        &mut self,
        call: &Call,
        mut arguments: Arguments,
        connection: &mut Connection,
    ) -> PgResult<()> {
        let place = call.parameters.iter().position(|&name| name == "pid");
        let Some(Some(text)) = place.and_then(|place| arguments.get_mut(place)) else {
            return Ok(());
        };
        let pid = Pid(text.parse().unwrap_or_default());
        if pid.is_ours() {
            return self.invoke(call, arguments, |_| Ok(()), connection).await;
        }
        let Some(sender) = self
            .context
            .node
            .backends
            .list()
            .into_iter()
            .find(|backend| {
                backend.client.kind.is_replication() && *backend.upstream_pid.lock() == Some(pid)
            })
        else {
            return Ok(());
        };
        *text = sender.pid.to_string();
        match self.invoke(call, arguments, |_| Ok(()), connection).await {
            // The upstream's process has had its signal, so the statement has not failed.
            Err(error) if !error.is_fatal() => {
                self.context.notify(error.with_severity(Severity::Warning))
            }
            result => result?,
        }
        Ok(())
    }

    /// Calls a function on the relay, and hands over each row of its result.
    async fn invoke(
        &mut self,
        call: &Call,
        arguments: Arguments,
        mut each: impl FnMut(&[Value]) -> PgResult<()>,
        connection: &mut Connection,
    ) -> PgResult<()> {
        let statement = self.prepare(&call.local_sql, &[]).map_err(|mut error| {
            error.position = None;
            error
        })?;
        let query = statement.query().expect("a call is a SELECT");
        if let Some(slot_use) = statement.slot_use {
            // The upstream has computed the position, which the relay may not have received yet.
            let advances = call.function.name == "pg_replication_slot_advance";
            let slot_use = if advances {
                SlotUse::CallWithWalPosition
            } else {
                slot_use
            };
            self.prepare_slot_call(slot_use, connection).await?;
        }
        let mut values = vec![Value::Null; statement.parameters.len()];
        for ((value, &ty), text) in values.iter_mut().zip(&statement.parameters).zip(arguments) {
            if let Some(text) = text {
                *value = input::from_text(text.into(), ty, &self.context.settings)?;
            }
        }
        let (backend, held) = (self.context.backend.clone(), self.portal_bytes());
        let mut machine = Machine::new(&mut self.context, &values, &mut self.stack, held);
        let mut cursor = Box::<Cursor>::default();
        attend(
            &backend,
            connection,
            Box::pin(cursor.open(query, &[], &mut machine)),
        )
        .await?;
        while let Some(row) =
            attend(&backend, connection, cursor.next_boxed(query, &mut machine)).await?
        {
            each(row)?;
        }
        send_notices(&mut self.context, connection.out());
        Ok(())
    }
}

fn unreadable(error: serde_json::Error) -> PgError {
    let message = format!("could not read a call's arguments from the upstream: {error}");
    PgError::new(SqlState::PROTOCOL_VIOLATION, message)
}
