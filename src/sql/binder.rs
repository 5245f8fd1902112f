//! Turns a parsed SELECT into a plan: resolves names, infers types and checks grouping.
//!
//! Errors are PostgreSQL's wherever it would fail too. An unknown relation or function may well
//! exist there, so it is "not supported" and not "does not exist".

mod call;
mod expression;
mod from;

use std::ops::Range;

use walrelay_wire::{PgError, PgResult, PgVersion, SqlState};

use super::ast::{Expr, Item, Node, Select};
use super::parser::too_complex;
use super::plan::{AggregateCall, Code, Column, Grouping, Op, Query};
use super::types::Type;
use crate::lexer::error_at;
use crate::settings::SessionSettings;

/// PostgreSQL's limit. It bounds the keys of GROUP BY and of ORDER BY too.
const MAX_COLUMNS: usize = 1664;
/// `GROUP BY 1` and `(record).*` bind an expression more than once, so with subqueries a short text
/// can make a plan of any size. These bound it.
const MAX_PLAN_NODES: usize = 1_000_000;
const MAX_CONSTANT_BYTES: usize = 1 << 30;
/// The size that a SELECT adds to a plan, beyond its expressions.
const QUERY_NODES: usize = 1000;

pub struct Bound {
    pub query: Query,
    pub parameters: Vec<Type>,
    /// Roughly the length of a text that would spell out the whole plan.
    pub size_bytes: usize,
    /// Whether the result depends on the order of text, which PostgreSQL takes from a collation.
    pub orders_text: bool,
}

/// Makes the plan of a SELECT. `declared` holds the parameters' types, and is `None` where there
/// can be no parameters. The plan does not depend on `settings`, which the input functions merely
/// require.
pub fn bind(
    select: &Select,
    declared: Option<&[Type]>,
    version: PgVersion,
    settings: &SessionSettings,
) -> PgResult<Bound> {
    let mut binder = Binder {
        version,
        settings,
        parameters: declared.map(<[Type]>::to_vec),
        columns: Vec::new(),
        levels: Vec::new(),
        depth: 0,
        nodes: 0,
        constant_bytes: 0,
        orders_text: false,
    };
    let query = binder.query(select)?;
    let parameters = binder.parameters.unwrap_or_default();
    if let Some(index) = parameters.iter().position(|&ty| ty == Type::Unknown) {
        let message = format!("could not determine data type of parameter ${}", index + 1);
        return Err(PgError::new(SqlState::INDETERMINATE_DATATYPE, message));
    }
    Ok(Bound {
        query,
        parameters,
        size_bytes: binder.nodes + binder.constant_bytes,
        orders_text: binder.orders_text,
    })
}

struct Binder<'a> {
    version: PgVersion,
    settings: &'a SessionSettings,
    parameters: Option<Vec<Type>>,
    /// The flat row at the place being bound.
    columns: Vec<InScope>,
    /// The queries that enclose that place, innermost last.
    levels: Vec<Level<'a>>,
    depth: usize,
    nodes: usize,
    constant_bytes: usize,
    orders_text: bool,
}

struct InScope {
    table: String,
    name: String,
    ty: Type,
    /// Left out of `*`, and found only with its table's name.
    hidden: bool,
    /// Columns with a higher value come first in `*`, as those of USING do.
    precedence: usize,
}

#[derive(Default)]
struct Level<'a> {
    /// Where its columns start in the flat row.
    start: usize,
    /// The clause being bound, if aggregates may not be used in it.
    clause: Option<&'static str>,
    group_by: Vec<&'a Expr>,
    grouped_columns: Vec<usize>,
    aggregates: Vec<AggregateCall>,
    /// The first column that was used outside an aggregate and is not grouped by.
    loose: Option<(usize, usize)>,
    /// The calls in the select list that return rows, and the columns that they became.
    set_calls: Vec<(&'a Expr, Type, Range<usize>)>,
}

/// A compiled expression.
struct Typed {
    code: Code,
    ty: Type,
    at: usize,
}

/// An entry of the select list, with `*` spread out.
struct Output<'a> {
    name: String,
    value: Origin<'a>,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin<'a> {
    Expr(&'a Expr),
    Column(usize),
    Field(&'a Expr, usize),
}

impl<'a> Binder<'a> {
    fn level(&mut self) -> &mut Level<'a> {
        self.levels
            .last_mut()
            .expect("expressions are bound within a query")
    }

    /// Records that values of this type are put in order. A `name` is always ordered by its bytes.
    fn orders(&mut self, ty: Type) {
        self.orders_text |= matches!(
            ty,
            Type::Text | Type::Varchar | Type::Array(Type::Text | Type::Varchar)
        );
    }

    /// Adds to the plan's size, and fails past the limits.
    fn grow(&mut self, nodes: usize, constant_bytes: usize) -> PgResult<()> {
        self.nodes += nodes;
        self.constant_bytes += constant_bytes;
        if self.nodes > MAX_PLAN_NODES || self.constant_bytes > MAX_CONSTANT_BYTES {
            let detail = format!("A plan may have {MAX_PLAN_NODES} nodes, and 1 GB of constants.");
            return Err(too_complex(detail));
        }
        Ok(())
    }

    fn query(&mut self, select: &'a Select) -> PgResult<Query> {
        self.grow(QUERY_NODES, 0)?;
        let start = self.columns.len();
        self.levels.push(Level {
            start,
            ..Level::default()
        });
        let mut query = Query {
            outer_width: start,
            distinct: select.distinct,
            ..Query::default()
        };
        query.offset = self.clause(&select.offset, "OFFSET", Type::Int8)?;
        query.limit = self.clause(&select.limit, "LIMIT", Type::Int8)?;
        query.source = select
            .from
            .as_ref()
            .map(|table| self.table(table))
            .transpose()?;
        query.filter = self.clause(&select.filter, "WHERE", Type::Bool)?;
        self.set_calls(select, &mut query)?;

        check_width(select.group_by.len().max(select.order_by.len()))?;
        let mut outputs = Vec::new();
        for item in &select.items {
            self.spread(item, &mut outputs)?;
            check_width(outputs.len())?;
        }
        let keys = select
            .group_by
            .iter()
            .map(|key| self.group_key(key, &outputs));
        let keys: Vec<_> = keys.collect::<PgResult<_>>()?;
        self.level().loose = None;
        for output in &outputs {
            let value = self.output(output.value)?;
            query.columns.push(Column {
                name: output.name.clone(),
                ty: value.ty,
            });
            query.outputs.push(value.code);
        }
        let having = select
            .having
            .as_ref()
            .map(|e| self.argument(e, "HAVING", Type::Bool));
        let having = having.transpose()?;
        for (key, direction) in &select.order_by {
            let index = self.sort_key(key, &outputs, &mut query)?;
            query.order.push((index, *direction));
        }
        query.grouping = self.grouping(keys, having)?;
        self.levels.pop();
        self.columns.truncate(start);
        Ok(query)
    }

    /// The position of an ORDER BY key among the query's outputs, to which it may have to be added.
    fn sort_key(
        &mut self,
        key: &'a Expr,
        outputs: &[Output<'a>],
        query: &mut Query,
    ) -> PgResult<usize> {
        if let Some(index) = self.find_output(key, outputs, "ORDER BY")? {
            self.orders(query.columns[index].ty);
            return Ok(index);
        }
        if query.distinct {
            let message = "for SELECT DISTINCT, ORDER BY expressions must appear in select list";
            return Err(error_at(
                SqlState::INVALID_COLUMN_REFERENCE,
                message,
                key.at,
            ));
        }
        let value = self.output(Origin::Expr(key))?;
        self.orders(value.ty);
        query.outputs.push(value.code);
        Ok(query.outputs.len() - 1)
    }

    fn grouping(&mut self, keys: Vec<Code>, having: Option<Code>) -> PgResult<Option<Grouping>> {
        let Level {
            aggregates,
            loose,
            set_calls,
            ..
        } = std::mem::take(self.level());
        if keys.is_empty() && aggregates.is_empty() && having.is_none() {
            return Ok(None);
        }
        if !set_calls.is_empty() {
            return Err(super::unsupported(
                "a set-returning function beside an aggregate",
            ));
        }
        if let Some((index, at)) = loose {
            let InScope { table, name, .. } = &self.columns[index];
            let message = format!(
                "column \"{table}.{name}\" must appear in the GROUP BY clause or be used in an aggregate function"
            );
            return Err(error_at(SqlState::GROUPING_ERROR, message, at));
        }
        Ok(Some(Grouping {
            keys,
            aggregates,
            having,
            width: self.columns.len(),
        }))
    }

    /// Binds something in which aggregates are not allowed.
    fn within<T>(&mut self, clause: &'static str, bind: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.level().clause.replace(clause);
        let bound = bind(self);
        self.level().clause = outer;
        bound
    }

    fn clause(
        &mut self,
        expr: &'a Option<Expr>,
        name: &'static str,
        ty: Type,
    ) -> PgResult<Option<Code>> {
        expr.as_ref()
            .map(|expr| self.within(name, |binder| binder.argument(expr, name, ty)))
            .transpose()
    }

    /// The operand of a keyword that takes one type.
    fn argument(&mut self, expr: &'a Expr, keyword: &str, ty: Type) -> PgResult<Code> {
        let value = self.expr(expr)?;
        if !value.ty.converts_implicitly(ty) {
            let message = format!(
                "argument of {keyword} must be type {ty}, not type {}",
                value.ty
            );
            return Err(error_at(SqlState::DATATYPE_MISMATCH, message, expr.at));
        }
        self.convert(value, ty)
    }

    fn spread(&mut self, item: &'a Item, outputs: &mut Vec<Output<'a>>) -> PgResult<()> {
        let expr = &item.expr;
        match &expr.node {
            Node::Star(table) => {
                let mut columns = match table {
                    Some(table) => self.columns_of(table, expr.at)?,
                    None => (self.level().start..self.columns.len())
                        .filter(|&i| !self.columns[i].hidden)
                        .collect(),
                };
                if columns.is_empty() {
                    let message = "SELECT * with no tables specified is not valid";
                    return Err(error_at(SqlState::SYNTAX_ERROR, message, expr.at));
                }
                if table.is_none() {
                    columns.sort_by_key(|&index| std::cmp::Reverse(self.columns[index].precedence));
                }
                outputs.extend(columns.into_iter().map(|index| Output {
                    name: self.columns[index].name.clone(),
                    value: Origin::Column(index),
                }));
            }
            Node::Field(None) => {
                let record = &expr.args[0];
                let fields = expression::fields_of(&self.expr(record)?)?
                    .iter()
                    .enumerate();
                outputs.extend(fields.map(|(index, field)| Output {
                    name: field.0.to_owned(),
                    value: Origin::Field(record, index),
                }));
            }
            _ => {
                let name = item
                    .alias
                    .as_deref()
                    .or(default_name(expr).map(|named| named.0));
                let name = name.unwrap_or("?column?").to_owned();
                outputs.push(Output {
                    name,
                    value: self.origin(expr)?,
                });
            }
        }
        Ok(())
    }

    /// Identifies an expression so that all spellings of one column compare equal.
    fn origin(&mut self, expr: &'a Expr) -> PgResult<Origin<'a>> {
        Ok(match &expr.node {
            Node::Column { table, name } => {
                Origin::Column(self.resolve(table.as_deref(), name, expr.at)?)
            }
            _ => Origin::Expr(expr),
        })
    }

    fn output(&mut self, origin: Origin<'a>) -> PgResult<Typed> {
        let value = match origin {
            Origin::Expr(expr) => self.expr(expr)?,
            Origin::Column(index) => self.column(index, 0),
            Origin::Field(record, index) => expression::field(self.expr(record)?, index)?,
        };
        let (ty, at) = (value.ty.or_text(), value.at);
        Ok(Typed {
            code: self.convert(value, ty)?,
            ty,
            at,
        })
    }

    /// The entry of the select list that `key` stands for: by position, by name or by being equal.
    fn find_output(
        &mut self,
        key: &'a Expr,
        outputs: &[Output<'a>],
        clause: &str,
    ) -> PgResult<Option<usize>> {
        match &key.node {
            Node::Number(digits) => {
                let position = digits
                    .parse()
                    .ok()
                    .filter(|n| (1..=outputs.len()).contains(n));
                return position.map(|n: usize| Some(n - 1)).ok_or_else(|| {
                    let message = format!("{clause} position {digits} is not in select list");
                    error_at(SqlState::INVALID_COLUMN_REFERENCE, message, key.at)
                });
            }
            Node::Column { table: None, name } => {
                if let Some(index) = outputs.iter().position(|output| output.name == *name) {
                    if outputs
                        .iter()
                        .any(|o| o.name == *name && o.value != outputs[index].value)
                    {
                        let message = format!("{clause} \"{name}\" is ambiguous");
                        return Err(error_at(SqlState::AMBIGUOUS_COLUMN, message, key.at));
                    }
                    return Ok(Some(index));
                }
            }
            _ => {}
        }
        let origin = self.origin(key)?;
        Ok(outputs.iter().position(|output| output.value == origin))
    }

    fn group_key(&mut self, key: &'a Expr, outputs: &[Output<'a>]) -> PgResult<Code> {
        // Here, unlike in ORDER BY, an input column wins over an output of the same name.
        let origin = match self.origin(key) {
            Ok(column @ Origin::Column(_)) => column,
            _ => self
                .find_output(key, outputs, "GROUP BY")?
                .map_or(Origin::Expr(key), |i| outputs[i].value),
        };
        match origin {
            Origin::Column(index) => self.level().grouped_columns.push(index),
            Origin::Expr(expr) => self.level().group_by.push(expr),
            Origin::Field(..) => {}
        }
        Ok(self
            .within("GROUP BY", |binder| binder.output(origin))?
            .code)
    }

    /// The columns of each enclosing query, innermost first.
    fn scopes(&self) -> impl Iterator<Item = Range<usize>> {
        let mut end = self.columns.len();
        self.levels
            .iter()
            .rev()
            .map(move |level| level.start..std::mem::replace(&mut end, level.start))
    }

    fn columns_of(&self, table: &str, at: usize) -> PgResult<Vec<usize>> {
        let of_table =
            |scope: Range<usize>| scope.filter(|&i| self.columns[i].table == table).collect();
        self.scopes()
            .map(of_table)
            .find(|columns: &Vec<usize>| !columns.is_empty())
            .ok_or_else(|| {
                let message = format!("missing FROM-clause entry for table \"{table}\"");
                error_at(SqlState::UNDEFINED_TABLE, message, at)
            })
    }

    /// The one column among `candidates` that is called `name`.
    fn only(
        &self,
        candidates: impl Iterator<Item = usize>,
        name: &str,
        at: usize,
    ) -> PgResult<Option<usize>> {
        let mut matches = candidates.filter(|&index| self.columns[index].name == name);
        match (matches.next(), matches.next()) {
            (found, None) => Ok(found),
            _ => {
                let message = format!("column reference \"{name}\" is ambiguous");
                Err(error_at(SqlState::AMBIGUOUS_COLUMN, message, at))
            }
        }
    }

    fn visible(&self, scope: Range<usize>, name: &str, at: usize) -> PgResult<Option<usize>> {
        self.only(scope.filter(|&index| !self.columns[index].hidden), name, at)
    }

    fn resolve(&self, table: Option<&str>, name: &str, at: usize) -> PgResult<usize> {
        let found = match table {
            Some(table) => self.only(self.columns_of(table, at)?.into_iter(), name, at)?,
            None => self
                .scopes()
                .find_map(|scope| self.visible(scope, name, at).transpose())
                .transpose()?,
        };
        found.ok_or_else(|| {
            let column = table.map_or(format!("\"{name}\""), |table| format!("{table}.{name}"));
            error_at(
                SqlState::UNDEFINED_COLUMN,
                format!("column {column} does not exist"),
                at,
            )
        })
    }

    fn column(&mut self, index: usize, at: usize) -> Typed {
        if let Some(level) = self.levels.iter_mut().rfind(|level| level.start <= index)
            && !level.grouped_columns.contains(&index)
        {
            level.loose.get_or_insert((index, at));
        }
        Typed {
            code: vec![Op::Column(index)],
            ty: self.columns[index].ty,
            at,
        }
    }
}

fn check_width(columns: usize) -> PgResult<()> {
    if columns > MAX_COLUMNS {
        let detail = format!("A SELECT may have {MAX_COLUMNS} columns, and as many keys.");
        return Err(too_complex(detail));
    }
    Ok(())
}

/// What PostgreSQL calls a column without an alias, and whether a cast leaves that name alone.
fn default_name(expr: &Expr) -> Option<(&str, bool)> {
    let strong = |operand| default_name(operand).filter(|named| named.1);
    match &expr.node {
        Node::Column { name, .. } | Node::Field(Some(name)) => Some((name, true)),
        Node::Call(call) => Some((&call.name, true)),
        Node::Array => Some(("array", true)),
        Node::Exists(_) => Some(("exists", true)),
        Node::Subquery(select) => {
            let item = select.items.first()?;
            Some((
                item.alias
                    .as_deref()
                    .or(default_name(&item.expr).map(|named| named.0))?,
                true,
            ))
        }
        Node::Cast(ty) => strong(&expr.args[0]).or(Some((ty.column_name(), false))),
        Node::Case { .. } => strong(expr.args.last()?).or(Some(("case", false))),
        _ => None,
    }
}
