//! A bound SELECT: every name is resolved, every type is known, and expressions are compiled.
//!
//! A plan depends on no state of the connection, so a prepared statement keeps it for good.
//!
//! Expressions see one flat row. It starts with the row of the enclosing query, if there is one,
//! and goes on with the columns of each FROM item in turn. After grouping, the results of the
//! aggregates follow the group's first row.

use super::aggregate::Aggregate;
use super::ast::Direction;
use super::functions::Function;
use super::operators::Comparison;
use super::types::Type;
use super::value::Value;
use super::views::View;

/// A program that leaves one value on the stack.
pub type Code = Vec<Op>;

/// A step of a stack machine. Unlike a tree, a program can stop at a call that must wait, and go
/// on afterwards, without making every other step asynchronous.
pub enum Op {
    Constant(Value),
    Parameter(usize),
    Column(usize),
    Field(usize),
    /// Makes an array or a record of that many values.
    List(usize),
    Cast(Type, Type),
    /// Turns a value into its text, for a function that takes any type.
    Print(Type),
    Arithmetic(u8, Type),
    Compare(Comparison),
    /// Compares a value with all, or with any, of an array's.
    Quantify(Comparison, bool),
    Between,
    IsDistinct,
    IsNull,
    Is(bool),
    Not,
    /// See [`super::operators::connect`].
    Connect(bool),
    /// Keeps the greater (`true`) or the lesser of the top two values.
    Extreme(bool),
    NullIf,
    Duplicate,
    Discard,
    /// Jumps count the steps that they skip.
    Jump(usize),
    /// Pops a condition, and jumps unless it is true.
    JumpUnless(usize),
    /// Jumps if the top value is this boolean, and leaves it on the stack.
    JumpIfEqual(bool, usize),
    /// Jumps if the top value is not NULL, and otherwise pops it.
    JumpIfPresent(usize),
    /// Calls a function with that many arguments.
    Call(&'static Function, usize),
    Subquery(Box<Query>, Gather),
}

/// What an expression makes of a subquery's rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Gather {
    Scalar,
    Exists,
    Array,
}

#[derive(Clone, Debug)]
pub struct Column {
    pub name: String,
    pub ty: Type,
}

#[derive(Default)]
pub struct Query {
    /// How many columns belong to enclosing queries.
    pub outer_width: usize,
    pub source: Option<RowSource>,
    pub filter: Option<Code>,
    pub grouping: Option<Grouping>,
    /// The code of each result column, and then of the sort keys that are not result columns.
    pub outputs: Vec<Code>,
    pub columns: Vec<Column>,
    pub distinct: bool,
    pub order: Vec<(usize, Direction)>,
    pub offset: Option<Code>,
    pub limit: Option<Code>,
}

impl Query {
    /// Whether a result can be given before all input has been read.
    #[inline]
    pub fn streams(&self) -> bool {
        self.grouping.is_none() && !self.distinct && self.order.is_empty()
    }
}

pub enum RowSource {
    /// A view, and the positions in its rows of the columns that this version has.
    View(&'static View, Vec<usize>),
    /// `generate_series`. The code makes an array of the first value, the last and the step.
    Series(Code),
    /// A function that returns rows. The code makes an array of its arguments.
    Rows(&'static Function, Code),
    /// One row: a value, or that many fields of a record.
    Value(Code, Option<usize>),
    Subquery(Box<Query>),
    Join(Box<Join>),
}

pub struct Join {
    pub left: RowSource,
    pub right: RowSource,
    /// Whether `right` must be run again for each row of `left`.
    pub lateral: bool,
    pub condition: Option<Code>,
    /// In an outer join, how many NULLs stand for a missing right row.
    pub padding: Option<usize>,
}

pub struct Grouping {
    pub keys: Vec<Code>,
    pub aggregates: Vec<AggregateCall>,
    pub having: Option<Code>,
    /// The width of an input row.
    pub width: usize,
}

pub struct AggregateCall {
    pub aggregate: Aggregate,
    /// The type that it accumulates in.
    pub ty: Type,
    /// The arguments, and then the sort keys.
    pub inputs: Vec<Code>,
    pub order: Vec<(usize, Direction)>,
    pub distinct: bool,
    pub filter: Option<Code>,
}
