//! Runs plans: a stack machine computes expressions, and a [`Cursor`] feeds it rows.
//!
//! The machine bounds a statement's memory, and yields to other tasks as it works.

mod cursor;
mod sort;

use bytes::BytesMut;
use walrelay_wire::{PgError, PgResult, SqlState};

pub use self::cursor::Cursor;
use super::context::Context;
use super::functions::{Body, Function, wal};
use super::operators::{Comparison, arithmetic, cast, connect};
use super::plan::{Gather, Op, Query};
use super::printer::{MAX_ROW_BYTES, row_too_long};
use super::value::{Value, row_bytes};

/// What a connection may keep in memory: the rows that its running statement sorts, groups, joins
/// or gathers, and all that its open portals hold.
const MAX_KEPT_BYTES: usize = 256 << 20;
/// After this much work the machine checks for interrupts and yields to other tasks.
const WORK_PER_TURN: usize = 256 << 10;
/// The work that a row or a step counts as, beyond the bytes of its values.
const STEP_WORK: usize = 64;

/// Runs the expressions of one statement.
pub struct Machine<'a> {
    pub context: &'a mut Context,
    parameters: &'a [Value],
    pub stack: &'a mut Vec<Value>,
    portal_bytes: usize,
    kept_bytes: usize,
}

/// Fails if a connection cannot keep `bytes` beside the `portal_bytes` of its other portals.
#[inline]
pub fn check_memory(bytes: usize, portal_bytes: usize) -> PgResult<()> {
    if bytes + portal_bytes > MAX_KEPT_BYTES {
        return Err(out_of_memory(portal_bytes));
    }
    Ok(())
}

#[cold]
fn out_of_memory(portal_bytes: usize) -> PgError {
    let error = |who| {
        let message = format!("{who} more than {} MB of memory", MAX_KEPT_BYTES >> 20);
        PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
    };
    match portal_bytes >> 20 {
        0 => error("statement needs"),
        held => error("statement and open portals need")
            .with_detail(format!("The connection's open portals hold {held} MB."))
            .with_hint("Fetch their remaining rows, or close them."),
    }
}

impl<'a> Machine<'a> {
    /// `portal_bytes` is what the connection's portals hold already.
    pub fn new(
        context: &'a mut Context,
        parameters: &'a [Value],
        stack: &'a mut Vec<Value>,
        portal_bytes: usize,
    ) -> Machine<'a> {
        stack.clear();
        (context.built_bytes, context.work) = (0, 0);
        Machine {
            context,
            parameters,
            stack,
            portal_bytes,
            kept_bytes: 0,
        }
    }

    /// Accounts for values that stay in memory.
    fn keep(&mut self, values: &[Value]) -> PgResult<()> {
        self.keep_bytes(row_bytes(values))
    }

    fn keep_bytes(&mut self, bytes: usize) -> PgResult<()> {
        self.kept_bytes += bytes;
        check_memory(self.kept_bytes, self.portal_bytes)
    }

    /// Counts a row, and says whether it is time for [`Machine::pause`].
    #[inline]
    fn count_row(&mut self) -> bool {
        self.context.built_bytes = 0;
        self.context.work += STEP_WORK;
        self.context.work >= WORK_PER_TURN
    }

    async fn pause(&mut self) -> PgResult<()> {
        self.context.work = 0;
        tokio::task::yield_now().await;
        self.context.backend.check_interrupts()
    }

    pub async fn eval(&mut self, mut code: &[Op], row: &[Value]) -> PgResult<Value> {
        while !code.is_empty() {
            let Some(waiting) = self.run(&mut code, row)? else {
                if self.context.work >= WORK_PER_TURN {
                    self.pause().await?;
                }
                continue;
            };
            let value = match waiting {
                Op::Subquery(query, gather) => Box::pin(self.subquery(query, *gather, row)).await?,
                &Op::Call(function, count) => {
                    let start = self.stack.len() - count;
                    let args = &self.stack[start..];
                    let value = match function.body {
                        Body::Waits(body) => body(self.context, args).await?,
                        _ => wal::emit_when_possible(self.context, args).await?,
                    };
                    self.stack.truncate(start);
                    value
                }
                _ => unreachable!("no other step waits"),
            };
            self.push_built(value)?;
        }
        Ok(self.pop())
    }

    /// Whether a condition is true, or absent.
    async fn holds(&mut self, condition: Option<&[Op]>, row: &[Value]) -> PgResult<bool> {
        match condition {
            Some(code) => Ok(self.eval(code, row).await?.is_true()),
            None => Ok(true),
        }
    }

    #[inline]
    fn pop(&mut self) -> Value {
        self.stack.pop().expect("each step finds its operands")
    }

    /// Pushes a value, and counts its size as work. All operands and results pass through here.
    #[inline]
    fn push(&mut self, value: Value) {
        self.context.work += STEP_WORK + value.heap_bytes();
        self.stack.push(value);
    }

    /// Pushes a value that may have taken new memory, and fails if the row grows too large.
    #[inline]
    fn push_built(&mut self, value: Value) -> PgResult<()> {
        self.context.built_bytes += value.heap_bytes();
        if self.context.built_bytes > MAX_ROW_BYTES {
            return Err(row_too_long());
        }
        self.push(value);
        Ok(())
    }

    fn pop_two(&mut self) -> (Value, Value) {
        let right = self.pop();
        (self.pop(), right)
    }

    /// Runs steps until the program ends, it is time to yield, or a step must wait. Returns that
    /// step.
    fn run<'c>(&mut self, code: &mut &'c [Op], row: &[Value]) -> PgResult<Option<&'c Op>> {
        while self.context.work < WORK_PER_TURN
            && let Some(op) = code.split_off_first()
        {
            match *op {
                Op::Constant(ref value) => self.push(value.clone()),
                Op::Parameter(index) => self.push(self.parameters[index].clone()),
                Op::Column(index) => self.push(row[index].clone()),
                Op::Call(function, count) => match self.call(function, count)? {
                    Some(value) => self.push_built(value)?,
                    None => return Ok(Some(op)),
                },
                Op::Subquery(..) => return Ok(Some(op)),
                Op::Jump(_)
                | Op::JumpUnless(_)
                | Op::JumpIfEqual(..)
                | Op::JumpIfPresent(_)
                | Op::Discard => {
                    *code = &code[self.branch(op)..];
                }
                Op::Cast(..) | Op::Print(_) => {
                    let value = self.compute(op)?;
                    self.push_built(value)?;
                }
                _ => {
                    let value = self.compute(op)?;
                    self.push(value);
                }
            }
        }
        Ok(None)
    }

    /// `None`, with the arguments left on the stack, if the call must wait.
    #[inline]
    fn call(&mut self, function: &Function, count: usize) -> PgResult<Option<Value>> {
        let start = self.stack.len() - count;
        let args = &self.stack[start..];
        let value = match function.body {
            _ if function.strict && args.iter().any(Value::is_null) => Some(Value::Null),
            Body::Immediate(body) => Some(body(self.context, args)?),
            Body::Emit => wal::try_emit(self.context, args)?,
            _ => None,
        };
        if value.is_some() {
            self.stack.truncate(start);
        }
        Ok(value)
    }

    /// Runs a jump or a discard, and returns how many of the following steps to skip.
    fn branch(&mut self, op: &Op) -> usize {
        let top = self.stack.last().unwrap_or(&Value::Null);
        match *op {
            Op::Jump(skip) => skip,
            Op::JumpIfEqual(truth, skip) => {
                skip * usize::from(matches!(*top, Value::Bool(b) if b == truth))
            }
            Op::JumpIfPresent(skip) if !top.is_null() => skip,
            Op::JumpUnless(skip) => skip * usize::from(!self.pop().is_true()),
            _ => {
                self.pop();
                0
            }
        }
    }

    fn compute(&mut self, op: &Op) -> PgResult<Value> {
        Ok(match *op {
            Op::Field(index) => self
                .pop()
                .present()
                .map_or(Value::Null, |record| record.list()[index].clone()),
            Op::List(count) => {
                let list = Value::List(self.stack.drain(self.stack.len() - count..).collect());
                // Its elements can be one value many times over, which a cast or its text copies.
                if list.heap_bytes() > MAX_ROW_BYTES {
                    return Err(row_too_long());
                }
                list
            }
            Op::Cast(from, to) => cast(self.pop(), from, to, &mut self.context.printer())?,
            Op::Print(ty) => {
                let (value, mut text) = (self.pop(), BytesMut::new());
                self.context.printer().text(&value, ty, &mut text)?;
                if value.is_null() {
                    value
                } else {
                    Value::Bytes(text.freeze())
                }
            }
            Op::IsNull => self.pop().is_null().into(),
            Op::Is(truth) => matches!(self.pop(), Value::Bool(value) if value == truth).into(),
            Op::Not => self.pop().present().map(|value| !value.is_true()).into(),
            Op::Duplicate => self.stack.last().cloned().unwrap_or_default(),
            Op::Between => {
                let ((low, high), value) = (self.pop_two(), self.pop());
                let at_most = Comparison::AT_MOST;
                connect(
                    at_most.apply(&low, &value),
                    at_most.apply(&value, &high),
                    false,
                )
            }
            _ => {
                let (left, right) = self.pop_two();
                binary(op, left, right)?
            }
        })
    }

    async fn subquery(&mut self, query: &Query, gather: Gather, row: &[Value]) -> PgResult<Value> {
        let before = (self.kept_bytes, self.context.built_bytes);
        let (mut cursor, mut values) = (Cursor::default(), Vec::new());
        cursor.open(query, row, self).await?;
        while let Some(found) = cursor.next_boxed(query, self).await? {
            if gather == Gather::Scalar && !values.is_empty() {
                let message = "more than one row returned by a subquery used as an expression";
                return Err(PgError::new(SqlState::CARDINALITY_VIOLATION, message));
            }
            self.keep(found)?;
            values.push(found.first().cloned().unwrap_or_default());
            if gather == Gather::Exists {
                break;
            }
        }
        (self.kept_bytes, self.context.built_bytes) = before;
        Ok(match gather {
            Gather::Exists => (!values.is_empty()).into(),
            Gather::Scalar => values.pop().into(),
            Gather::Array => values.into(),
        })
    }
}

fn binary(op: &Op, left: Value, right: Value) -> PgResult<Value> {
    Ok(match *op {
        Op::Arithmetic(operator, ty) => arithmetic(operator, &left, &right, ty)?,
        Op::Compare(comparison) => comparison.apply(&left, &right),
        Op::Quantify(comparison, all) => right
            .present()
            .map(|array| comparison.quantify(&left, array.list(), all))
            .into(),
        Op::IsDistinct => (left != right).into(),
        Op::Connect(decisive) => connect(left, right, decisive),
        Op::NullIf => (left != right).then_some(left).into(),
        // NULL sorts last, so only the greatest has to avoid it.
        Op::Extreme(true) if !left.is_null() && !right.is_null() => left.max(right),
        Op::Extreme(_) => left.min(right),
        _ => unreachable!("the step does not take two operands"),
    })
}
