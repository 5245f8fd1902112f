//! Runs a plan one row at a time.
//!
//! Rows stream through in constant memory, except where they must be sorted, grouped or joined.
//! What is kept for that counts against the connection's bound. A cursor does not borrow its plan,
//! so a portal can hold both between Execute messages.

mod group;

use futures::TryStreamExt;
use futures::future::BoxFuture;
use walrelay_wire::{PgError, PgResult, SqlState};

use super::Machine;
use super::sort::arranged;
use crate::sql::functions::{Batches, Body};
use crate::sql::plan::{Code, Join, Query, RowSource};
use crate::sql::value::{Row, Value, row_bytes};

#[derive(Default)]
pub struct Cursor {
    input: Input,
    /// The flat input row.
    row: Row,
    /// The row last returned.
    output: Row,
    /// The results, if they had to be made all at once.
    finished: Option<Stored>,
    skip: u64,
    remaining: u64,
}

#[derive(Default)]
enum Input {
    #[default]
    Exhausted,
    /// The single row of a SELECT without FROM.
    Once,
    Series {
        next: i128,
        last: i128,
        step: i128,
    },
    Rows(Stored),
    Batches(Stored, Batches),
    Subquery(Box<Cursor>),
}

/// Rows that wait in memory to be read.
#[derive(Default)]
struct Stored {
    rows: std::vec::IntoIter<Row>,
    bytes: usize,
}

impl From<Vec<Row>> for Stored {
    fn from(rows: Vec<Row>) -> Stored {
        Stored {
            bytes: rows.iter().map(|row| row_bytes(row)).sum(),
            rows: rows.into_iter(),
        }
    }
}

impl Stored {
    fn next(&mut self) -> Option<Row> {
        let row = self.rows.next()?;
        // The row's own entry in the vector is freed only with the vector.
        self.bytes -= row_bytes(&row) - size_of::<Row>();
        Some(row)
    }

    fn is_empty(&self) -> bool {
        self.rows.len() == 0
    }
}

impl Input {
    fn open<'f>(
        source: &'f RowSource,
        outer: &'f [Value],
        machine: &'f mut Machine<'_>,
    ) -> BoxFuture<'f, PgResult<Input>> {
        Box::pin(async move {
            let rows = match source {
                RowSource::View(view, positions) => {
                    let pick =
                        |row: Row| positions.iter().map(|&index| row[index].clone()).collect();
                    (view.rows)(machine.context)?
                        .into_iter()
                        .map(pick)
                        .collect()
                }
                RowSource::Series(code) => {
                    return Input::series(machine.eval(code, outer).await?.list());
                }
                RowSource::Rows(function, code) => {
                    let args = machine.eval(code, outer).await?;
                    let batches = match function.body {
                        _ if function.strict && args.list().iter().any(Value::is_null) => {
                            return Ok(Input::Exhausted);
                        }
                        Body::Rows(body) => body(machine.context, args.list()).await?,
                        _ => unreachable!("the function returns rows"),
                    };
                    return Ok(Input::Batches(Stored::default(), batches));
                }
                RowSource::Value(code, width) => {
                    vec![match (machine.eval(code, outer).await?, width) {
                        (Value::Null, Some(width)) => vec![Value::Null; *width],
                        (record, Some(_)) => record.list().to_vec(),
                        (value, None) => vec![value],
                    }]
                }
                RowSource::Subquery(query) => {
                    let mut cursor = Box::<Cursor>::default();
                    cursor.open(query, outer, machine).await?;
                    return Ok(Input::Subquery(cursor));
                }
                RowSource::Join(join) => joined(join, outer, machine).await?,
            };
            Ok(Input::Rows(rows.into()))
        })
    }

    fn series(args: &[Value]) -> PgResult<Input> {
        match *args {
            [_, _, Value::Int(0)] => Err(PgError::new(
                SqlState::INVALID_PARAMETER_VALUE,
                "step size cannot equal zero",
            )),
            [Value::Int(first), Value::Int(last), Value::Int(step)] => Ok(Input::Series {
                next: first.into(),
                last: last.into(),
                step: step.into(),
            }),
            _ => Ok(Input::Exhausted),
        }
    }

    /// Appends the next row's columns to `row`, if there is one.
    #[inline]
    async fn next(
        &mut self,
        source: Option<&RowSource>,
        row: &mut Row,
        machine: &mut Machine<'_>,
    ) -> PgResult<bool> {
        if machine.count_row() {
            machine.pause().await?;
        }
        Ok(match (&mut *self, source) {
            (Input::Once, _) => {
                *self = Input::Exhausted;
                true
            }
            (Input::Series { next, last, step }, _) if (*last - *next) * step.signum() >= 0 => {
                row.push(Value::Int(*next as i64));
                *next += *step;
                true
            }
            (Input::Rows(rows), _) => rows.next().map(|found| row.extend(found)).is_some(),
            (Input::Batches(rows, batches), _) => {
                while rows.is_empty() {
                    let Some((batch, warnings)) = machine
                        .context
                        .backend
                        .interruptible(batches.try_next())
                        .await?
                    else {
                        *self = Input::Exhausted;
                        return Ok(false);
                    };
                    (warnings.into_iter()).for_each(|warning| machine.context.notify(warning));
                    *rows = batch.into();
                }
                row.extend(rows.next().into_iter().flatten());
                true
            }
            (Input::Subquery(cursor), Some(RowSource::Subquery(query))) => {
                let found = cursor.next_boxed(query, machine).await?;
                found.map(|found| row.extend_from_slice(found)).is_some()
            }
            _ => false,
        })
    }
}

async fn all_rows(
    source: &RowSource,
    outer: &[Value],
    machine: &mut Machine<'_>,
) -> PgResult<Vec<Row>> {
    let mut input = Input::open(source, outer, machine).await?;
    let (mut rows, mut row) = (Vec::new(), Row::new());
    while input.next(Some(source), &mut row, machine).await? {
        machine.keep(&row)?;
        rows.push(std::mem::take(&mut row));
    }
    Ok(rows)
}

async fn joined(join: &Join, outer: &[Value], machine: &mut Machine<'_>) -> PgResult<Vec<Row>> {
    let (mut rows, mut right_rows) = (Vec::new(), None);
    for left in all_rows(&join.left, outer, machine).await? {
        let mut row = [outer, &left].concat();
        let (middle, before) = (row.len(), rows.len());
        if join.lateral || right_rows.is_none() {
            right_rows = Some(all_rows(&join.right, &row, machine).await?);
        }
        for right in right_rows.iter().flatten() {
            if machine.count_row() {
                machine.pause().await?;
            }
            row.extend_from_slice(right);
            if machine.holds(join.condition.as_deref(), &row).await? {
                machine.keep(&row)?;
                rows.push(row[outer.len()..].to_vec());
            }
            row.truncate(middle);
        }
        if let Some(padding) = join.padding.filter(|_| rows.len() == before) {
            row.resize(middle + padding, Value::Null);
            machine.keep(&row)?;
            rows.push(row[outer.len()..].to_vec());
        }
    }
    Ok(rows)
}

impl Cursor {
    /// Starts `query` within the row `outer`. The buffers of an earlier run are used again.
    pub async fn open(
        &mut self,
        query: &Query,
        outer: &[Value],
        machine: &mut Machine<'_>,
    ) -> PgResult<()> {
        self.close();
        self.row.extend_from_slice(&outer[..query.outer_width]);
        (self.skip, self.remaining) = (0, u64::MAX);
        if query.offset.is_some() || query.limit.is_some() {
            self.read_bounds(query, machine).await?;
        }
        self.input = match &query.source {
            Some(source) => Input::open(source, &self.row, machine).await?,
            None => Input::Once,
        };
        if self.remaining > 0 && !query.streams() {
            self.finished = Some(self.finish(query, machine).await?.into());
        }
        Ok(())
    }

    /// Passes over what is left of a series, and says how many rows that was.
    pub fn skip_series(&mut self) -> u64 {
        match std::mem::take(&mut self.input) {
            Input::Series { next, last, step } => {
                ((last - next + step) / step).clamp(0, i64::MAX.into()) as u64
            }
            _ => 0,
        }
    }

    /// Frees the current row when a portal is suspended. Returns the memory of the rows that the
    /// cursor still holds.
    pub fn suspend(&mut self) -> usize {
        self.row.clear();
        self.output.clear();
        let input_bytes = match &mut self.input {
            Input::Rows(rows) | Input::Batches(rows, _) => rows.bytes,
            Input::Subquery(cursor) => cursor.suspend(),
            Input::Exhausted | Input::Once | Input::Series { .. } => 0,
        };
        input_bytes + self.finished.as_ref().map_or(0, |rows| rows.bytes)
    }

    /// Frees all rows.
    #[inline]
    pub fn close(&mut self) {
        (self.input, self.finished) = (Input::Exhausted, None);
        self.row.clear();
        self.output.clear();
    }

    fn read_bounds<'f>(
        &'f mut self,
        query: &'f Query,
        machine: &'f mut Machine<'_>,
    ) -> BoxFuture<'f, PgResult<()>> {
        Box::pin(async move {
            let bounds = [
                (
                    &query.offset,
                    &mut self.skip,
                    "OFFSET",
                    SqlState::INVALID_ROW_COUNT_IN_RESULT_OFFSET_CLAUSE,
                ),
                (
                    &query.limit,
                    &mut self.remaining,
                    "LIMIT",
                    SqlState::INVALID_ROW_COUNT_IN_LIMIT_CLAUSE,
                ),
            ];
            for (code, bound, clause, state) in bounds {
                if let Some(code) = code
                    && let Value::Int(count) = machine.eval(code, &self.row).await?
                {
                    let negative =
                        |_| PgError::new(state, format!("{clause} must not be negative"));
                    *bound = count.try_into().map_err(negative)?;
                }
            }
            Ok(())
        })
    }

    pub async fn next(
        &mut self,
        query: &Query,
        machine: &mut Machine<'_>,
    ) -> PgResult<Option<&[Value]>> {
        while self.remaining > 0 {
            if let Some(rows) = &mut self.finished {
                let Some(row) = rows.next() else { break };
                self.output = row;
            } else if self.advance(query, machine).await? {
                self.output.clear();
                for code in &query.outputs {
                    self.output.push(machine.eval(code, &self.row).await?);
                }
            } else {
                break;
            }
            if self.skip == 0 {
                self.remaining -= 1;
                return Ok(Some(&self.output));
            }
            self.skip -= 1;
        }
        Ok(None)
    }

    /// [`Cursor::next`] for a subquery. It is boxed because the future would otherwise contain
    /// itself.
    pub fn next_boxed<'f, 'c: 'f>(
        &'c mut self,
        query: &'f Query,
        machine: &'f mut Machine<'_>,
    ) -> BoxFuture<'f, PgResult<Option<&'c [Value]>>> {
        Box::pin(self.next(query, machine))
    }

    /// Moves to the next input row that passes the filter.
    #[inline]
    async fn advance(&mut self, query: &Query, machine: &mut Machine<'_>) -> PgResult<bool> {
        loop {
            self.row.truncate(query.outer_width);
            if !self
                .input
                .next(query.source.as_ref(), &mut self.row, machine)
                .await?
            {
                return Ok(false);
            }
            if query.filter.is_none() || machine.holds(query.filter.as_deref(), &self.row).await? {
                return Ok(true);
            }
        }
    }

    fn finish<'f>(
        &'f mut self,
        query: &'f Query,
        machine: &'f mut Machine<'_>,
    ) -> BoxFuture<'f, PgResult<Vec<Row>>> {
        Box::pin(async move {
            let mut rows = Vec::new();
            if let Some(grouping) = &query.grouping {
                for row in self.groups(query, grouping, machine).await? {
                    if machine.count_row() {
                        machine.pause().await?;
                    }
                    if machine.holds(grouping.having.as_deref(), &row).await? {
                        rows.push(kept(&query.outputs, &row, machine).await?);
                    }
                }
            }
            while query.grouping.is_none() && self.advance(query, machine).await? {
                rows.push(kept(&query.outputs, &self.row, machine).await?);
            }
            let mut rows = arranged(rows, query.distinct, &query.order).await;
            rows.iter_mut()
                .for_each(|row| row.truncate(query.columns.len()));
            Ok(rows)
        })
    }
}

async fn evaluate(
    codes: &[Code],
    row: &[Value],
    values: &mut Row,
    machine: &mut Machine<'_>,
) -> PgResult<()> {
    values.clear();
    for code in codes {
        values.push(machine.eval(code, row).await?);
    }
    Ok(())
}

async fn kept(codes: &[Code], row: &[Value], machine: &mut Machine<'_>) -> PgResult<Row> {
    let mut values = Row::with_capacity(codes.len());
    evaluate(codes, row, &mut values, machine).await?;
    machine.keep(&values)?;
    Ok(values)
}
