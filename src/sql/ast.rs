//! Statements as the parser leaves them: names are not yet resolved, and nothing has a type.

use super::types::Type;

#[derive(Debug)]
pub enum Statement {
    Select(Box<Select>),
    /// `None` stands for ALL.
    Show(Option<String>),
    Transaction(Control),
    Utility(Utility),
}

/// A statement that starts or ends a transaction or a part of one.
#[derive(Clone, Debug, PartialEq)]
pub enum Control {
    Begin { tag: &'static str, modes: Modes },
    Commit { chain: bool },
    Rollback { chain: bool },
    Savepoint(String),
    Release(String),
    RollbackTo(String),
}

/// The characteristics of a transaction that a statement names.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Modes {
    pub isolation: Option<&'static str>,
    pub read_only: Option<bool>,
    pub deferrable: Option<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Utility {
    /// `values` is `None` for the default.
    Set {
        name: String,
        values: Option<Vec<String>>,
        local: bool,
    },
    SetModes {
        modes: Modes,
        session: bool,
    },
    /// `None` stands for ALL, here and below.
    Reset(Option<String>),
    AlterSystem {
        name: Option<String>,
        values: Option<Vec<String>>,
    },
    CreateDatabase(String),
    DropDatabase {
        name: String,
        if_exists: bool,
        force: bool,
    },
    Checkpoint,
    Deallocate(Option<String>),
    DiscardAll,
}

#[derive(Debug, Default, PartialEq)]
pub struct Select {
    pub distinct: bool,
    pub items: Vec<Item>,
    pub from: Option<Table>,
    pub filter: Option<Expr>,
    pub group_by: Vec<Expr>,
    pub having: Option<Expr>,
    pub order_by: Vec<(Expr, Direction)>,
    pub limit: Option<Expr>,
    pub offset: Option<Expr>,
}

#[derive(Debug, PartialEq)]
pub struct Item {
    pub expr: Expr,
    pub alias: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Direction {
    pub descending: bool,
    pub nulls_first: bool,
}

#[derive(Debug, PartialEq)]
pub enum Table {
    Named {
        name: String,
        alias: Alias,
        at: usize,
    },
    Function {
        call: Expr,
        alias: Alias,
    },
    Subquery {
        select: Box<Select>,
        alias: Alias,
    },
    Join(Box<Join>),
}

#[derive(Debug, Default, PartialEq)]
pub struct Alias {
    pub name: Option<String>,
    pub columns: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub struct Join {
    pub left: Table,
    pub right: Table,
    /// Whether a left row that matches nothing is kept.
    pub outer: bool,
    pub on: Option<Expr>,
    pub using: Vec<String>,
}

/// A node and its operands.
#[derive(Debug)]
pub struct Expr {
    pub node: Node,
    pub args: Vec<Expr>,
    /// The byte offset to which errors point.
    pub at: usize,
    /// The depth of the tree below this node.
    pub height: usize,
}

/// Ignores positions in the text, so that an expression in the select list equals the same one in
/// GROUP BY.
impl PartialEq for Expr {
    fn eq(&self, other: &Expr) -> bool {
        self.node == other.node && self.args == other.args
    }
}

#[derive(Debug, PartialEq)]
pub enum Node {
    Null,
    Bool(bool),
    Number(String),
    String(String),
    /// Counted from 1.
    Parameter(usize),
    Column {
        table: Option<String>,
        name: String,
    },
    /// `*` or `table.*`.
    Star(Option<String>),
    /// A field of a record, or `None` for all.
    Field(Option<String>),
    /// An operator with one operand or two.
    Operator(String),
    /// `a op ANY (array)`, or `ALL`.
    Quantified {
        operator: String,
        all: bool,
    },
    And,
    Or,
    Not,
    IsNull,
    Is(bool),
    IsDistinct,
    In,
    Between,
    /// Operands: the subject if there is one, pairs of WHEN and THEN, and the ELSE.
    Case {
        subject: bool,
    },
    Cast(Type),
    Array,
    Call(Call),
    Subquery(Box<Select>),
    Exists(Box<Select>),
    InSubquery(Box<Select>),
}

#[derive(Debug, Default, PartialEq)]
pub struct Call {
    pub name: String,
    /// The names of the last arguments, for those given as `name => value`.
    pub named: Vec<String>,
    /// Whether the last argument is an array marked VARIADIC.
    pub variadic: bool,
    pub distinct: bool,
    /// The directions of an aggregate's ORDER BY, whose keys follow the arguments.
    pub order_by: Vec<Direction>,
    /// Whether the last operand is the condition of a FILTER.
    pub filtered: bool,
}
