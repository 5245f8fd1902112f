//! A statement that is ready to run any number of times.

use std::sync::Arc;

use bytes::BytesMut;
use walrelay_wire::{Format, PgResult, reply};

use super::ast::{self, Control, Utility};
use super::context::Context;
use super::plan::{Column, Op, Query};
use super::shared::is_shared;
use super::types::Type;
use super::{binder, functions, parser};
use crate::lexer::Lexer;

const SHOW_ALL: &str =
    "SELECT name, current_setting(name) AS setting, short_desc AS description FROM pg_settings";
/// What `pg_stat_activity` keeps of a statement, as in PostgreSQL.
const MAX_LABEL_BYTES: usize = 1023;

pub struct Statement {
    /// The start of its text, for `pg_stat_activity`.
    pub label: Arc<str>,
    /// An estimate of its memory: the length of its text, or the size of its plan if that is more.
    pub size_bytes: usize,
    pub action: Action,
    /// Its whole text, if a relay must run it upstream too.
    pub shared: Option<Arc<str>>,
    pub parameters: Vec<Type>,
    /// Set if it calls a slot function, in a session that has an upstream.
    pub slot_use: Option<SlotUse>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SlotUse {
    Call,
    /// The statement also calls `pg_current_wal_lsn` or one of its kin.
    CallWithWalPosition,
}

impl SlotUse {
    fn of(text: &str) -> Option<SlotUse> {
        let (mut calls, mut position) = (false, false);
        for name in Lexer::new(text).flatten().filter_map(|token| token.name()) {
            calls |= functions::is_slot_function(&name);
            position |= name.starts_with("pg_current_wal_");
        }
        calls.then_some(match position {
            true => SlotUse::CallWithWalPosition,
            false => SlotUse::Call,
        })
    }
}

pub enum Action {
    Empty,
    Select(Query),
    Show(Query),
    Transaction(Control),
    Utility(Utility),
}

pub fn label(text: &str) -> Arc<str> {
    text[..text.floor_char_boundary(MAX_LABEL_BYTES)].into()
}

impl Statement {
    /// `declared` holds the types that Parse gave, and is `None` in a simple query.
    pub fn new(
        parsed: Option<ast::Statement>,
        text: &str,
        declared: Option<&[Type]>,
        context: &Context,
    ) -> PgResult<Statement> {
        let bind = |select: &ast::Select| {
            binder::bind(select, declared, context.version(), &context.settings)
        };
        let mut parameters = declared.unwrap_or_default().to_vec();
        let mut size_bytes = text.len();
        let action = match parsed {
            None => Action::Empty,
            Some(ast::Statement::Transaction(control)) => Action::Transaction(control),
            Some(ast::Statement::Select(select)) => {
                context.transaction.require_not_failed()?;
                let bound = bind(&select)?;
                (parameters, size_bytes) = (bound.parameters, size_bytes.max(bound.size_bytes));
                Action::Select(bound.query)
            }
            Some(ast::Statement::Show(name)) => {
                context.transaction.require_not_failed()?;
                Action::Show(match (name, parser::parse(SHOW_ALL)?.pop()) {
                    (Some(name), _) => show(context.settings.show(&name)?.0),
                    (None, Some((ast::Statement::Select(all), _))) => bind(&all)?.query,
                    _ => unreachable!("SHOW ALL is a SELECT"),
                })
            }
            Some(ast::Statement::Utility(utility)) => Action::Utility(utility),
        };
        let shared = (context.upstream().is_some() && is_shared(text)).then(|| text.into());
        Ok(Statement {
            label: label(text),
            slot_use: context.upstream().and_then(|_| SlotUse::of(text)),
            size_bytes,
            shared,
            action,
            parameters,
        })
    }

    /// `None` for a statement that returns no rows.
    #[inline]
    pub fn query(&self) -> Option<&Query> {
        match &self.action {
            Action::Select(query) | Action::Show(query) => Some(query),
            _ => None,
        }
    }

    /// Fails in a failed transaction, unless this statement is a way out of it.
    #[inline]
    pub fn check_allowed(&self, context: &Context) -> PgResult<()> {
        match self.action {
            Action::Empty
            | Action::Transaction(
                Control::Commit { .. } | Control::Rollback { .. } | Control::RollbackTo(_),
            ) => Ok(()),
            _ => context.transaction.require_not_failed(),
        }
    }

    /// Appends RowDescription, or NoData. Columns beyond `formats` are text.
    pub fn describe(&self, formats: &[Format], out: &mut BytesMut) {
        let Some(query) = self.query() else {
            return reply::no_data(out);
        };
        let columns = query
            .columns
            .iter()
            .enumerate()
            .map(|(index, column)| reply::Column {
                name: &column.name,
                type_oid: column.ty.oid(),
                type_len: column.ty.length(),
                format: formats.get(index).copied().unwrap_or_default(),
            });
        reply::row_description(out, &columns.collect::<Vec<_>>());
    }
}

fn show(name: String) -> Query {
    let mut code = vec![
        Op::Constant(name.as_str().into()),
        Op::Constant(false.into()),
    ];
    code.extend(functions::named("current_setting").map(|function| Op::Call(function, 2)));
    Query {
        outputs: vec![code],
        columns: vec![Column {
            name,
            ty: Type::Text,
        }],
        ..Query::default()
    }
}
