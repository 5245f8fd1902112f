//! Finds the places where a statement uses the relay's views and functions.
//!
//! It follows brackets and clause keywords, which is enough to tell a table in FROM from a column,
//! an alias or a WITH query of the same name. It accepts any tokens, and leaves syntax errors to the
//! upstream.

use std::ops::Range;

use crate::lexer::{Kind, Token, is_among};
use crate::passthrough::names::{self, Function};

/// The keywords that end a SELECT's FROM and WHERE, and can change which of its rows are computed.
const NARROWING: &str = "group having window limit offset fetch union intersect except";
/// The other keywords that end them.
const CLOSING: &str = "order for returning set do";
const NOT_BEFORE_A_CALL: &str = "as into with recursive table function routine";
const NOT_BEFORE_A_TABLE_QUERY: &str =
    "create temp temporary unlogged into drop alter lock truncate on returns";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Clause {
    #[default]
    Start,
    With,
    List,
    From,
    Other,
}

/// One SELECT, or another statement that can have a FROM. Positions are indexes of tokens.
#[derive(Default)]
pub struct Select {
    pub keyword: usize,
    /// The keywords FROM and WHERE, and the first token after those clauses.
    pub from: Option<usize>,
    pub filter: Option<usize>,
    pub end: Option<usize>,
    /// Whether something other than its own FROM and WHERE decides which rows it computes.
    pub conditional: bool,
}

/// A use of a view, or a call of a function.
#[derive(Clone)]
pub struct Site {
    /// Its name, with the schema if there is one.
    pub name: Range<usize>,
    pub what: What,
    pub clause: Clause,
    /// Whether it is an item of FROM.
    pub is_table: bool,
    pub select: Option<usize>,
    /// The WITH queries that it can see, from the keyword on.
    pub with: Range<usize>,
}

#[derive(Clone, Copy)]
pub enum What {
    View(&'static str),
    /// `TABLE view`.
    WholeView(&'static str),
    /// `pg_catalog.view.column`.
    Column,
    Call(&'static Function),
}

/// The state inside one pair of brackets.
#[derive(Clone, Default)]
struct Level {
    open: usize,
    clause: Clause,
    select: Option<usize>,
    /// Whether `select` began at this level, and not around it.
    has_select: bool,
    /// Whether a SELECT that begins here runs only if an enclosing one needs it.
    nested: bool,
    expects_table: bool,
    with: Range<usize>,
    recursive: bool,
    /// The views that a WITH query hides, and one that it will hide after its definition.
    hidden: Vec<&'static str>,
    hides_next: Option<&'static str>,
}

#[derive(Default)]
pub struct Scan {
    pub sites: Vec<Site>,
    pub selects: Vec<Select>,
    /// For each opening bracket, the index of its partner. Zero for all other tokens.
    pub partners: Vec<usize>,
    level: Level,
    outer: Vec<Level>,
    /// Whether the tokens define something, or grant rights, and so run nothing now.
    defining: bool,
    creates_table: bool,
}

/// Whether there is a token at `index`, and it is one of the keywords or symbols in `words`.
pub fn is_at(tokens: &[Token<'_>], index: usize, words: &str) -> bool {
    (tokens.get(index)).is_some_and(|token| words.split(' ').any(|word| token.is(word)))
}

/// Like [`is_at`], for the token before `index`.
pub fn follows(tokens: &[Token<'_>], index: usize, words: &str) -> bool {
    index > 0 && is_at(tokens, index - 1, words)
}

impl Scan {
    /// `in_block` is true for the body of a DO block.
    pub fn of(tokens: &[Token<'_>], in_block: bool) -> Scan {
        let mut scan = Scan {
            partners: vec![0; tokens.len()],
            ..Scan::default()
        };
        for (index, token) in tokens.iter().enumerate() {
            let expects_table = std::mem::take(&mut scan.level.expects_table);
            // Outside a block, a semicolon is inside the body of a function or a rule.
            if in_block && (token.is(";") || token.is("loop")) {
                scan.end_select(index);
                (scan.defining, scan.creates_table) = (false, false);
                scan.level = Level {
                    open: scan.level.open,
                    ..Level::default()
                };
            } else if token.kind == Kind::Symbol {
                scan.symbol(token, index, expects_table);
            } else if !follows(tokens, index, ".") {
                if !scan.defining {
                    scan.name(tokens, index, expects_table);
                }
                let is_label = follows(tokens, index, "as")
                    && matches!(scan.level.clause, Clause::List | Clause::From);
                if token.kind == Kind::Word && !is_label {
                    scan.keyword(tokens, index, expects_table, in_block);
                }
            }
        }
        scan
    }

    /// The tokens of each argument in the parentheses that begin at `open`.
    pub fn split(&self, tokens: &[Token<'_>], open: usize) -> Vec<Range<usize>> {
        let (mut arguments, mut start, mut index) = (Vec::new(), open + 1, open + 1);
        let close = self.partners[open];
        while index < close {
            if tokens[index].is(",") {
                arguments.push(start..index);
                start = index + 1;
            }
            index = self.partners[index].max(index) + 1;
        }
        arguments.extend((close > open + 1).then_some(start..close));
        arguments
    }

    fn symbol(&mut self, token: &Token<'_>, index: usize, expects_table: bool) {
        let level = &mut self.level;
        if token.is("(") || token.is("[") {
            let inner = Level {
                open: index,
                // It may be a join in parentheses.
                clause: if expects_table {
                    Clause::From
                } else {
                    Clause::Start
                },
                expects_table,
                select: level.select,
                nested: level.nested || !matches!(level.clause, Clause::Start | Clause::With),
                with: level.with.clone(),
                hidden: level.hidden.clone(),
                ..Level::default()
            };
            self.outer.push(std::mem::replace(level, inner));
        } else if token.is(")") || token.is("]") {
            self.end_select(index);
            if let Some(outer) = self.outer.pop() {
                self.partners[self.level.open] = index;
                self.level = outer;
            }
        } else if token.is(",") {
            level.expects_table = level.clause == Clause::From;
            self.end_with_query(index);
        }
    }

    fn end_with_query(&mut self, index: usize) {
        let level = &mut self.level;
        if level.clause == Clause::With {
            level.with.end = index;
            let name = level.hides_next.take();
            level.hide(name);
        }
    }

    fn own_select(&mut self) -> Option<&mut Select> {
        let index = self.level.select.filter(|_| self.level.has_select)?;
        self.selects.get_mut(index)
    }

    fn end_select(&mut self, index: usize) {
        if let Some(select) = self.own_select() {
            select.end.get_or_insert(index);
        }
    }

    fn keyword(&mut self, tokens: &[Token<'_>], index: usize, expects_table: bool, in_block: bool) {
        let (token, clause) = (&tokens[index], self.level.clause);
        let starts = expects_table || matches!(clause, Clause::Start | Clause::With);
        // A PL/pgSQL expression is a SELECT without the keyword, and so can have a FROM.
        if in_block && clause == Clause::Start && self.outer.is_empty() && token.is("from") {
            self.level.clause = Clause::List;
        }
        let clause = self.level.clause;
        if is_among(token, "select values table")
            || (in_block && token.is("perform"))
            || (starts && is_among(token, "update delete merge"))
        {
            self.creates_table |= token.is("table") && self.level.clause == Clause::Start;
            if token.is("table") && follows(tokens, index, NOT_BEFORE_A_TABLE_QUERY) {
                return;
            }
            self.end_with_query(index);
            self.end_select(index);
            self.selects.push(Select {
                keyword: index,
                conditional: self.level.nested
                    || self.level.has_select
                    || is_among(token, "update delete merge"),
                ..Select::default()
            });
            let level = &mut self.level;
            (level.select, level.has_select) = (Some(self.selects.len() - 1), true);
            level.clause = Clause::List;
        } else if token.is("insert") && clause == Clause::With {
            self.end_with_query(index);
            self.level.clause = Clause::Start;
        } else if token.is("with") && starts && !is_at(tokens, index + 1, "hold time ordinality (")
        {
            let level = &mut self.level;
            (level.clause, level.with) = (Clause::With, index..index);
            level.recursive = is_at(tokens, index + 1, "recursive");
        } else if clause == Clause::List && is_among(token, "from using")
            || clause == Clause::From && token.is("using") && !is_at(tokens, index + 1, "(")
        {
            if !follows(tokens, index, "distinct") {
                self.level.clause = Clause::From;
                // The table after DELETE FROM is written to.
                self.level.expects_table = !follows(tokens, index, "delete");
                if let Some(select) = self.own_select() {
                    select.from.get_or_insert(index);
                }
            }
        } else if token.is("join") || (expects_table && is_among(token, "lateral only")) {
            self.level.expects_table = clause == Clause::From;
        } else if token.is("where") {
            self.level.clause = Clause::Other;
            if let Some(select) = self.own_select().filter(|select| select.end.is_none()) {
                select.filter = Some(index);
            }
        } else if token.is("set") && clause == Clause::List {
            // An UPDATE's FROM is still to come.
        } else if self.level.has_select
            && !follows(tokens, index, "within")
            && (is_among(token, NARROWING)
                || is_among(token, CLOSING)
                || (token.is("on") && is_at(tokens, index + 1, "conflict")))
        {
            self.level.clause = Clause::Other;
            self.end_select(index);
            if let Some(select) = self.own_select() {
                select.conditional |= is_among(token, NARROWING);
            }
        } else if is_among(token, "case coalesce") {
            if let Some(select) = self.level.select.filter(|_| clause != Clause::Other) {
                self.selects[select].conditional = true;
            }
        } else if self.outer.is_empty() && clause == Clause::Start {
            if is_among(token, "create alter grant revoke") {
                self.defining = true;
            } else if token.is("as") && self.creates_table {
                self.defining = false;
            }
        }
    }

    /// Records a site, if the name that starts at `start` is one.
    fn name(&mut self, tokens: &[Token<'_>], start: usize, is_table: bool) {
        let name_at = |index: usize| tokens.get(index).and_then(Token::name);
        // A database's name may come before the schema's.
        let schema = [start, start + 2].into_iter().find(|&index| {
            is_at(tokens, start + 1, ".")
                && is_at(tokens, index + 1, ".")
                && name_at(index).is_some_and(|name| name == "pg_catalog")
        });
        let last = schema.map_or(start, |schema| schema + 2);
        let Some(name) = name_at(last) else { return };
        let (level, next_is) = (&mut self.level, |words| is_at(tokens, last + 1, words));
        let names_with_query =
            level.clause == Clause::With && follows(tokens, start, "with recursive ,");
        let what = match (names::view(&name), names::function(&name)) {
            (view, _) if names_with_query => {
                level.hides_next = view;
                return level.hide(view.filter(|_| level.recursive));
            }
            (Some(_), _) if next_is(".") && schema.is_some() => What::Column,
            (Some(_), _) if next_is(". (") => return,
            (Some(view), _) if schema.is_none() && level.hidden.contains(&view) => return,
            (Some(view), _) if is_table => What::View(view),
            (Some(view), _)
                if follows(tokens, start, "table")
                    && !follows(tokens, start - 1, NOT_BEFORE_A_TABLE_QUERY) =>
            {
                What::WholeView(view)
            }
            (_, Some(function)) if next_is("(") && !follows(tokens, start, NOT_BEFORE_A_CALL) => {
                What::Call(function)
            }
            _ => return,
        };
        // Inside the parentheses of an expression, the clause is that of the SELECT around them.
        let mut levels = std::iter::once(&self.level).chain(self.outer.iter().rev().take(100));
        let owner = levels.find(|level| level.has_select);
        self.sites.push(Site {
            name: start..last + 1,
            what,
            clause: owner.map_or(Clause::Other, |level| level.clause),
            is_table,
            select: self.level.select,
            with: self.level.with.clone(),
        });
    }
}

impl Level {
    fn hide(&mut self, view: Option<&'static str>) {
        let new = view.filter(|view| !self.hidden.contains(view));
        self.hidden.extend(new);
    }
}
