//! Parse, Bind, Describe, Execute and Close.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use foldhash::HashMap;
use walrelay_wire::{Bind, Format, Oid, PgError, PgResult, SqlState, Target, reply};

use super::Session;
use crate::lexer::count_characters;
use crate::lexer::utf8;
use crate::net::Connection;
use crate::sql::eval::check_memory;
use crate::sql::statement::{Action, Statement};
use crate::sql::types::Type;
use crate::sql::value::Value;
use crate::sql::{input, parser, unsupported};

/// The size that a connection's named statements may add up to, each counting 1 kB at least.
const MAX_PREPARED_BYTES: usize = 16 << 20;
const MIN_STATEMENT_BYTES: usize = 1 << 10;
const MAX_PORTALS: usize = 100;

/// A connection's prepared statements.
#[derive(Default)]
pub struct Statements {
    unnamed: Option<Arc<Statement>>,
    /// Each named statement, with the size that it adds to `bytes`.
    named: HashMap<Box<[u8]>, (Arc<Statement>, usize)>,
    bytes: usize,
}

fn named_error(code: SqlState, kind: &str, name: &[u8], problem: &str) -> PgError {
    PgError::new(
        code,
        format!("{kind} \"{}\" {problem}", String::from_utf8_lossy(name)),
    )
}

fn no_statement(name: &[u8]) -> PgError {
    let code = SqlState::INVALID_SQL_STATEMENT_NAME;
    match name {
        b"" => PgError::new(code, "unnamed prepared statement does not exist"),
        _ => named_error(code, "prepared statement", name, "does not exist"),
    }
}

fn no_portal(name: &[u8]) -> PgError {
    named_error(
        SqlState::INVALID_CURSOR_NAME,
        "portal",
        name,
        "does not exist",
    )
}

fn violation(message: String) -> PgError {
    PgError::new(SqlState::PROTOCOL_VIOLATION, message)
}

impl Statements {
    #[inline]
    pub fn get(&self, name: &[u8]) -> Option<&Arc<Statement>> {
        match name {
            b"" => self.unnamed.as_ref(),
            _ => self.named.get(name).map(|entry| &entry.0),
        }
    }

    fn insert(&mut self, name: &[u8], statement: Arc<Statement>) -> PgResult<()> {
        let bytes = (name.len() + statement.size_bytes).max(MIN_STATEMENT_BYTES);
        if name.is_empty() {
            self.unnamed = Some(statement);
        } else if self.named.contains_key(name) {
            return Err(named_error(
                SqlState::DUPLICATE_PREPARED_STATEMENT,
                "prepared statement",
                name,
                "already exists",
            ));
        } else if self.bytes + bytes > MAX_PREPARED_BYTES {
            let message = format!(
                "a connection's prepared statements may take {} MB",
                MAX_PREPARED_BYTES >> 20
            );
            return Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        } else {
            self.bytes += bytes;
            self.named.insert(name.into(), (statement, bytes));
        }
        Ok(())
    }

    /// Whether there was such a statement.
    #[inline]
    pub fn remove(&mut self, name: &[u8]) -> bool {
        match name {
            b"" => self.unnamed.take().is_some(),
            _ => self
                .named
                .remove(name)
                .map(|(_, bytes)| self.bytes -= bytes)
                .is_some(),
        }
    }

    pub fn deallocate(&mut self, name: &[u8]) -> PgResult<()> {
        if self.remove(name) {
            Ok(())
        } else {
            Err(no_statement(name))
        }
    }

    pub fn clear(&mut self) {
        self.named.clear();
        self.bytes = 0;
    }
}

impl Session {
    pub(super) fn parse(
        &mut self,
        name: &[u8],
        sql: &[u8],
        oids: &[Oid],
        out: &mut BytesMut,
    ) -> PgResult<()> {
        if name.is_empty() {
            self.statements.remove(name);
        }
        let known = |&oid: &Oid| {
            Type::from_oid(oid).ok_or_else(|| unsupported(&format!("a parameter of type {oid}")))
        };
        let types = oids.iter().map(known).collect::<PgResult<Vec<_>>>()?;
        let statement = match self.recall(sql, Some(&types)) {
            Some(statement) => statement,
            None => {
                let text = utf8(sql)?;
                let statement = Arc::new(
                    self.prepare(text, &types)
                        .map_err(|error| count_characters(error, text))?,
                );
                self.remember(sql, Some(&types), &statement);
                statement
            }
        };
        statement.check_allowed(&self.context)?;
        self.statements.insert(name, statement)?;
        reply::parse_complete(out);
        Ok(())
    }

    pub(super) fn prepare(&self, text: &str, types: &[Type]) -> PgResult<Statement> {
        let mut parsed = parser::parse(text)?;
        if parsed.len() > 1 {
            let message = "cannot insert multiple commands into a prepared statement";
            return Err(PgError::new(SqlState::SYNTAX_ERROR, message));
        }
        Statement::new(
            parsed.pop().map(|parsed| parsed.0),
            text,
            Some(types),
            &self.context,
        )
    }

    /// Strings among the parameters share `body`, the message that `bind` was read from.
    pub(super) fn bind(
        &mut self,
        bind: Bind<'_>,
        body: &Bytes,
        out: &mut BytesMut,
    ) -> PgResult<()> {
        let statement = self
            .statements
            .get(bind.statement)
            .ok_or_else(|| no_statement(bind.statement))?
            .clone();
        check_counts(&bind, &statement)?;
        statement.check_allowed(&self.context)?;
        if !bind.portal.is_empty() && self.portals.iter().any(|portal| portal.name == bind.portal) {
            return Err(named_error(
                SqlState::DUPLICATE_CURSOR,
                "cursor",
                bind.portal,
                "already exists",
            ));
        }
        let mut portal = self.new_portal(bind.portal);
        if self.portals.len() == MAX_PORTALS {
            let message = format!("a connection can have at most {MAX_PORTALS} portals");
            return Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        // There is only one unnamed portal, so `max_message_size` bounds what was sent for it.
        let carried = match bind.portal {
            b"" => 0,
            _ => body.len() + statement.size_bytes,
        };
        let (others, mut array_bytes) = (self.portal_bytes(), 0);
        for (index, (bytes, &ty)) in bind.parameters.zip(&statement.parameters).enumerate() {
            let format = bind.parameter_formats.get(index);
            let value = match bytes.map(|bytes| body.slice_ref(bytes)) {
                Some(bytes) => self.parameter(index, bytes, ty, format)?,
                None => Value::Null,
            };
            // An array takes many times the room of its text.
            if let Value::List(_) = value {
                array_bytes += value.heap_bytes();
                check_memory(carried + array_bytes, others)?;
            }
            portal.parameters.push(value);
        }
        portal.bound_bytes = carried + array_bytes;
        check_memory(portal.bound_bytes, others)?;
        let columns = statement.query().map_or(0, |query| query.columns.len());
        portal
            .formats
            .extend((0..columns).map(|index| bind.result_formats.get(index)));
        portal.statement = Some(statement);
        self.portals.push(portal);
        reply::bind_complete(out);
        Ok(())
    }

    #[inline]
    fn parameter(&self, index: usize, bytes: Bytes, ty: Type, format: Format) -> PgResult<Value> {
        let settings = &self.context.settings;
        match format {
            Format::Text => input::from_text(bytes, ty, settings),
            Format::Binary => input::from_binary(bytes, ty, settings)?.ok_or_else(|| {
                let number = index + 1;
                let message = format!("incorrect binary data format in bind parameter {number}");
                PgError::new(SqlState::INVALID_BINARY_REPRESENTATION, message)
            }),
        }
    }

    pub(super) fn describe(&mut self, target: Target<'_>, out: &mut BytesMut) -> PgResult<()> {
        let (statement, formats) = match target {
            Target::Statement(name) => (
                self.statements
                    .get(name)
                    .ok_or_else(|| no_statement(name))?,
                &[][..],
            ),
            Target::Portal(name) => {
                let portal = self.portals.iter().find(|portal| portal.name == name);
                let bound = portal
                    .and_then(|portal| Some((portal.statement.as_ref()?, &portal.formats[..])));
                bound.ok_or_else(|| no_portal(name))?
            }
        };
        if statement.query().is_some() {
            self.context.transaction.require_not_failed()?;
        }
        if let Target::Statement(_) = target {
            let oids: Vec<_> = statement.parameters.iter().map(|ty| ty.oid()).collect();
            reply::parameter_description(out, &oids);
        }
        statement.describe(formats, out);
        Ok(())
    }

    pub(super) async fn execute(
        &mut self,
        name: &[u8],
        max_rows: Option<u32>,
        connection: &mut Connection,
    ) -> PgResult<()> {
        let mut portal = self.take_portal(name).ok_or_else(|| no_portal(name))?;
        let statement = portal.statement.take().ok_or_else(|| no_portal(name))?;
        statement.check_allowed(&self.context)?;
        if portal.started
            && matches!(
                statement.action,
                Action::Transaction(_) | Action::Utility(_)
            )
        {
            return Err(named_error(
                SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                "portal",
                name,
                "cannot be run",
            ));
        }
        let outcome = self
            .run(&statement, &mut portal, max_rows, true, connection)
            .await?;
        portal.statement = Some(statement);
        self.portals.push(portal);
        self.complete(outcome, connection.out());
        Ok(())
    }

    pub(super) fn close_target(&mut self, target: Target<'_>, out: &mut BytesMut) {
        match target {
            Target::Statement(name) => _ = self.statements.remove(name),
            Target::Portal(name) => _ = self.take_portal(name),
        }
        reply::close_complete(out);
    }
}

#[inline]
fn check_counts(bind: &Bind<'_>, statement: &Statement) -> PgResult<()> {
    let (given, formats, wanted) = (
        bind.parameters.len(),
        bind.parameter_formats.count(),
        statement.parameters.len(),
    );
    if formats > 1 && formats != given {
        return Err(violation(format!(
            "bind message has {formats} parameter formats but {given} parameters"
        )));
    }
    if given != wanted {
        let name = String::from_utf8_lossy(bind.statement);
        return Err(violation(format!(
            "bind message supplies {given} parameters, but prepared statement \"{name}\" requires {wanted}"
        )));
    }
    match (
        bind.result_formats.count(),
        statement.query().map(|query| query.columns.len()),
    ) {
        (formats @ 2.., Some(columns)) if formats != columns => Err(violation(format!(
            "bind message has {formats} result formats but query has {columns} columns"
        ))),
        _ => Ok(()),
    }
}
