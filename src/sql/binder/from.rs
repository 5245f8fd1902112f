//! The items of FROM, which bring columns into scope.

use walrelay_wire::{PgError, PgResult, SqlState};

use super::{Binder, InScope, Typed};
use crate::sql::ast::{self, Alias, Expr, Node, Select, Table};
use crate::sql::functions::{self, Body};
use crate::sql::plan::{Code, Join, Op, Query, RowSource};
use crate::sql::types::Type;
use crate::sql::{unsupported, views};

impl<'a> Binder<'a> {
    pub(super) fn table(&mut self, table: &'a Table) -> PgResult<RowSource> {
        match table {
            Table::Named { name, alias, at } => {
                let view = views::find(name).ok_or_else(|| {
                    unsupported(&format!("relation \"{name}\"")).with_position(at + 1)
                })?;
                let (positions, columns): (_, Vec<_>) = view.columns_in(self.version).unzip();
                self.introduce(name, alias, columns)?;
                Ok(RowSource::View(view, positions))
            }
            Table::Function { call, alias } => Ok(self.function_table(call, alias)?.0),
            Table::Subquery { select, alias } => {
                let query = self.query(select)?;
                let columns = query
                    .columns
                    .iter()
                    .map(|column| (column.name.as_str(), column.ty));
                self.introduce("unnamed_subquery", alias, columns.collect())?;
                Ok(RowSource::Subquery(Box::new(query)))
            }
            Table::Join(join) => self.join(join),
        }
    }

    fn introduce(&mut self, name: &str, alias: &Alias, columns: Vec<(&str, Type)>) -> PgResult<()> {
        let table = alias.name.as_deref().unwrap_or(name);
        let (available, specified) = (columns.len(), alias.columns.len());
        if specified > available {
            let message = format!(
                "table \"{table}\" has {available} columns available but {specified} columns specified"
            );
            return Err(PgError::new(SqlState::INVALID_COLUMN_REFERENCE, message));
        }
        self.columns
            .extend(columns.into_iter().enumerate().map(|(index, (name, ty))| {
                InScope {
                    table: table.to_owned(),
                    name: alias
                        .columns
                        .get(index)
                        .map_or(name, String::as_str)
                        .to_owned(),
                    ty,
                    hidden: false,
                    precedence: 0,
                }
            }));
        Ok(())
    }

    /// Also gives the type of a whole row.
    fn function_table(&mut self, expr: &'a Expr, alias: &Alias) -> PgResult<(RowSource, Type)> {
        let Node::Call(call) = &expr.node else {
            unreachable!("only a call is parsed as a function in FROM")
        };
        let Typed { mut code, ty, .. } =
            self.within("functions in FROM", |binder| binder.call(call, expr))?;
        let (columns, width) = match ty {
            Type::Record(fields) => (fields.to_vec(), Some(fields.len())),
            _ => (
                vec![(alias.name.as_deref().unwrap_or(&call.name), ty)],
                None,
            ),
        };
        self.introduce(&call.name, alias, columns)?;
        let source = match code.last_mut() {
            Some(last @ &mut Op::Call(function, count)) if function.returns_rows() => {
                *last = Op::List(count);
                match function.body {
                    Body::Series => RowSource::Series(code),
                    _ => RowSource::Rows(function, code),
                }
            }
            _ => RowSource::Value(code, width),
        };
        Ok((source, ty))
    }

    fn join(&mut self, join: &'a ast::Join) -> PgResult<RowSource> {
        let start = self.columns.len();
        let left = self.table(&join.left)?;
        let middle = self.columns.len();
        // GROUP BY is not bound yet, so any use of a column to the left is recorded as ungrouped.
        // That tells whether this item is lateral.
        let used_before = self.level().loose.take();
        let right = self.table(&join.right)?;
        let lateral = self.level().loose.is_some();
        let end = self.columns.len();

        let mut condition = self.clause(&join.on, "JOIN/ON", Type::Bool)?;
        for name in &join.using {
            let find = |scope, side| {
                self.visible(scope, name, 0)?.ok_or_else(|| {
                    let message = format!(
                        "column \"{name}\" specified in USING clause does not exist in {side} table"
                    );
                    PgError::new(SqlState::UNDEFINED_COLUMN, message)
                })
            };
            let (a, b) = (find(start..middle, "left")?, find(middle..end, "right")?);
            (self.columns[a].precedence, self.columns[b].hidden) = (end, true);
            let operands = vec![self.column(a, 0), self.column(b, 0)];
            let equal = self.operator("=", operands, 0)?.code;
            condition = Some(both(condition, equal));
        }
        self.level().loose = self.level().loose.or(used_before);
        let padding = join.outer.then_some(end - middle);
        Ok(RowSource::Join(Box::new(Join {
            left,
            right,
            lateral,
            condition,
            padding,
        })))
    }

    /// Turns a call in the select list that returns rows into one more item of FROM.
    pub(super) fn set_calls(&mut self, select: &'a Select, query: &mut Query) -> PgResult<()> {
        let Some(expr) = select.items.iter().find_map(|item| set_call(&item.expr)) else {
            return Ok(());
        };
        if query.source.is_some() && query.filter.is_some() {
            // The filter would run after the call, which may have effects.
            let outputs = (query.outer_width..self.columns.len()).map(|i| vec![Op::Column(i)]);
            query.source = Some(RowSource::Subquery(Box::new(Query {
                outer_width: query.outer_width,
                source: query.source.take(),
                filter: query.filter.take(),
                outputs: outputs.collect(),
                ..Query::default()
            })));
        }
        let start = self.columns.len();
        let (right, ty) = self.function_table(expr, &Alias::default())?;
        self.columns[start..]
            .iter_mut()
            .for_each(|column| column.hidden = true);
        let columns = start..self.columns.len();
        self.level().set_calls.push((expr, ty, columns));
        query.source = Some(match query.source.take() {
            Some(left) => RowSource::Join(Box::new(Join {
                left,
                right,
                lateral: true,
                condition: None,
                padding: None,
            })),
            None => right,
        });
        Ok(())
    }
}

fn both(first: Option<Code>, second: Code) -> Code {
    match first {
        Some(first) => first
            .into_iter()
            .chain(second)
            .chain([Op::Connect(false)])
            .collect(),
        None => second,
    }
}

/// The first call in `expr` that returns rows.
fn set_call(expr: &Expr) -> Option<&Expr> {
    match &expr.node {
        Node::Call(call) if functions::returns_rows(&call.name) => Some(expr),
        _ => expr.args.iter().find_map(set_call),
    }
}
