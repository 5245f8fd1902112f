//! Expressions, by precedence climbing.

use walrelay_wire::{PgResult, SqlState};

use super::{MAX_DEPTH, Parser, too_deep};
use crate::lexer::{Kind, Token, error_at, is_among};
use crate::sql::ast::{Call, Expr, Node};
use crate::sql::types::Type;

/// PostgreSQL's levels, loosest first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Precedence {
    Lowest,
    Or,
    And,
    Not,
    Is,
    Comparison,
    Like,
    Other,
    Sum,
    Product,
    Power,
    Sign,
    Cast,
}

/// Functions that are called without parentheses.
const BARE_FUNCTIONS: &str =
    "current_user current_role session_user user current_catalog current_timestamp";

impl Expr {
    pub(super) fn leaf(node: Node, at: usize) -> Expr {
        Expr {
            node,
            args: Vec::new(),
            at,
            height: 0,
        }
    }

    fn new(node: Node, args: Vec<Expr>, at: usize) -> PgResult<Expr> {
        let height = args.iter().map(|arg| arg.height + 1).max().unwrap_or(0);
        if height > MAX_DEPTH {
            Err(too_deep())
        } else {
            Ok(Expr {
                node,
                args,
                at,
                height,
            })
        }
    }

    fn function(name: &str, args: Vec<Expr>, at: usize) -> PgResult<Expr> {
        Expr::new(
            Node::Call(Call {
                name: name.to_owned(),
                ..Call::default()
            }),
            args,
            at,
        )
    }

    fn negated_if(self, negated: bool) -> PgResult<Expr> {
        let at = self.at;
        if negated {
            Expr::new(Node::Not, vec![self], at)
        } else {
            Ok(self)
        }
    }
}

impl Parser<'_> {
    pub(super) fn expr(&mut self) -> PgResult<Expr> {
        self.tighter_than(Precedence::Lowest)
    }

    fn tighter_than(&mut self, floor: Precedence) -> PgResult<Expr> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(too_deep());
        }
        let mut left = self.prefixed()?;
        while let Some(level) = self.next_precedence().filter(|&level| level > floor) {
            left = self.suffixed(left, level)?;
            if level == Precedence::Comparison && self.next_precedence() == Some(level) {
                return Err(self.unexpected());
            }
        }
        self.depth -= 1;
        Ok(left)
    }

    fn next_precedence(&self) -> Option<Precedence> {
        const LIKE: &str = "between in like ilike similar";
        Some(match self.rest {
            [token, ..] if token.kind == Kind::Symbol => match token.text {
                "::" | "[" => Precedence::Cast,
                "=" | "<" | ">" | "<=" | ">=" | "<>" | "!=" => Precedence::Comparison,
                "+" | "-" => Precedence::Sum,
                "*" | "/" | "%" => Precedence::Product,
                "^" => Precedence::Power,
                "=>" | ":=" => return None,
                text if text.starts_with(|c| "(),;.]:${}\\".contains(c)) => return None,
                _ => Precedence::Other,
            },
            [token, ..] if token.is("or") => Precedence::Or,
            [token, ..] if token.is("and") => Precedence::And,
            [token, ..] if is_among(token, "is isnull notnull") => Precedence::Is,
            [token, ..] if is_among(token, LIKE) => Precedence::Like,
            [not, token, ..] if not.is("not") && is_among(token, LIKE) => Precedence::Like,
            _ if ["collate", "at time zone", "operator ("]
                .iter()
                .any(|words| self.sees(words)) =>
            {
                Precedence::Cast
            }
            _ => return None,
        })
    }

    fn prefixed(&mut self) -> PgResult<Expr> {
        let at = self.at();
        if self.eat("not") {
            return Expr::new(Node::Not, vec![self.tighter_than(Precedence::Not)?], at);
        }
        let Some(sign) = self.next_if(|token| token.is("-") || token.is("+")) else {
            return self.primary();
        };
        let operand = self.tighter_than(Precedence::Sign)?;
        match &operand.node {
            // The sign belongs to the constant, so that -2147483648 is an integer.
            Node::Number(digits) if sign.is("-") && !digits.starts_with('-') => {
                Ok(Expr::leaf(Node::Number(format!("-{digits}")), at))
            }
            _ => Expr::new(Node::Operator(sign.text.to_owned()), vec![operand], at),
        }
    }

    fn suffixed(&mut self, left: Expr, level: Precedence) -> PgResult<Expr> {
        let at = self.at();
        match level {
            Precedence::Or => self.chain(left, "or", Node::Or, level),
            Precedence::And => self.chain(left, "and", Node::And, level),
            Precedence::Is => self.is_test(left),
            Precedence::Like => self.membership(left),
            Precedence::Cast if self.eat("::") => {
                Expr::new(Node::Cast(self.type_name()?), vec![left], at)
            }
            Precedence::Cast => {
                self.refuse(&["COLLATE", "AT TIME ZONE", "OPERATOR"])?;
                Err(self.unsupported("an array subscript"))
            }
            _ => self.binary(left, level),
        }
    }

    /// A run of ANDs or ORs is one node, so its length is no nesting.
    fn chain(&mut self, first: Expr, word: &str, node: Node, level: Precedence) -> PgResult<Expr> {
        let (at, mut args) = (self.at(), vec![first]);
        while self.eat(word) {
            args.push(self.tighter_than(level)?);
        }
        Expr::new(node, args, at)
    }

    fn binary(&mut self, left: Expr, level: Precedence) -> PgResult<Expr> {
        let token = self.next_if(|_| true).ok_or_else(|| self.unexpected())?;
        let operator = if token.is("!=") { "<>" } else { token.text }.to_owned();
        let all = self.eat("all (");
        if !(all || self.eat("any (") || self.eat("some (")) {
            let right = self.tighter_than(level)?;
            return Expr::new(Node::Operator(operator), vec![left, right], token.at);
        }
        if self.sees("select") {
            return Err(self.unsupported("ANY or ALL with a subquery"));
        }
        let array = self.expr()?;
        self.expect(")")?;
        Expr::new(
            Node::Quantified { operator, all },
            vec![left, array],
            token.at,
        )
    }

    fn is_test(&mut self, left: Expr) -> PgResult<Expr> {
        let at = self.at();
        let mut args = vec![left];
        let (node, negated) = if self.eat("isnull") {
            (Node::IsNull, false)
        } else if self.eat("notnull") {
            (Node::IsNull, true)
        } else {
            self.expect("is")?;
            let negated = self.eat("not");
            if self.eat("null") || self.eat("unknown") {
                (Node::IsNull, negated)
            } else if let Some(truth) = self.next_if(|token| is_among(token, "true false")) {
                (Node::Is(truth.is("true")), negated)
            } else {
                self.expect("distinct from")?;
                args.push(self.tighter_than(Precedence::Is)?);
                (Node::IsDistinct, negated)
            }
        };
        Expr::new(node, args, at)?.negated_if(negated)
    }

    fn membership(&mut self, left: Expr) -> PgResult<Expr> {
        let at = self.at();
        let negated = self.eat("not");
        self.refuse(&["SIMILAR TO", "BETWEEN SYMMETRIC"])?;
        let mut args = vec![left];
        let node = if self.eat("between") {
            args.push(self.tighter_than(Precedence::Like)?);
            self.expect("and")?;
            args.push(self.tighter_than(Precedence::Like)?);
            Node::Between
        } else if self.eat("in") {
            self.expect("(")?;
            let node = if self.sees("select") {
                Node::InSubquery(self.select()?)
            } else {
                args.extend(self.list(Self::expr)?);
                Node::In
            };
            self.expect(")")?;
            node
        } else {
            let operator = if self.eat("ilike") {
                "~~*"
            } else {
                self.expect("like").map(|()| "~~")?
            };
            args.push(self.tighter_than(Precedence::Like)?);
            self.refuse(&["ESCAPE"])?;
            Node::Operator(operator.to_owned())
        };
        Expr::new(node, args, at)?.negated_if(negated)
    }

    fn primary(&mut self) -> PgResult<Expr> {
        let at = self.at();
        if let Some(node) = self.constant()? {
            Ok(Expr::leaf(node, at))
        } else if self.eat("(") {
            self.parenthesized(at)
        } else if self.eat("case") {
            self.case(at)
        } else if let Some(special) = self.special_form(at)? {
            Ok(special)
        } else {
            self.named(at)
        }
    }

    fn constant(&mut self) -> PgResult<Option<Node>> {
        Ok(Some(if let Some(digits) = self.number()? {
            Node::Number(digits.to_owned())
        } else if let Some(token) = self.next_if(Token::is_string) {
            Node::String(token.string()?)
        } else if let Some(token) = self.next_if(|token| token.kind == Kind::Parameter) {
            let number = token.text[1..]
                .parse::<u16>()
                .ok()
                .filter(|&number| number > 0);
            Node::Parameter(usize::from(number.ok_or_else(|| {
                let message = format!("there is no parameter {}", token.text);
                error_at(SqlState::UNDEFINED_PARAMETER, message, token.at)
            })?))
        } else if self.eat("true") {
            Node::Bool(true)
        } else if self.eat("false") {
            Node::Bool(false)
        } else if self.eat("null") {
            Node::Null
        } else {
            return Ok(None);
        }))
    }

    fn parenthesized(&mut self, at: usize) -> PgResult<Expr> {
        let inner = match self.sees("select") || self.sees("with") {
            true => Expr::leaf(Node::Subquery(self.select()?), at),
            false => self.expr()?,
        };
        if self.sees(",") {
            return Err(self.unsupported("a row constructor"));
        }
        self.expect(")")?;
        if !self.eat(".") {
            return Ok(inner);
        }
        let field = if self.eat("*") {
            None
        } else {
            Some(self.label()?)
        };
        Expr::new(Node::Field(field), vec![inner], at)
    }

    fn case(&mut self, at: usize) -> PgResult<Expr> {
        let subject = !self.sees("when");
        let mut args = if subject {
            vec![self.expr()?]
        } else {
            Vec::new()
        };
        while args.len() < 2 || self.sees("when") {
            self.expect("when")?;
            args.push(self.expr()?);
            self.expect("then")?;
            args.push(self.expr()?);
        }
        args.push(self.clause("else")?.unwrap_or(Expr::leaf(Node::Null, at)));
        self.expect("end")?;
        Expr::new(Node::Case { subject }, args, at)
    }

    /// What looks like a call but has a grammar of its own.
    fn special_form(&mut self, at: usize) -> PgResult<Option<Expr>> {
        let expr = if self.eat("cast (") {
            let operand = self.expr()?;
            self.expect("as")?;
            Expr::new(Node::Cast(self.type_name()?), vec![operand], at)?
        } else if self.eat("exists (") {
            Expr::leaf(Node::Exists(self.select()?), at)
        } else if self.eat("extract (") {
            let field = Expr::leaf(Node::String(self.setting_value()?), at);
            self.expect("from")?;
            Expr::function("extract", vec![field, self.expr()?], at)?
        } else if self.eat("array [") {
            let elements = if self.sees("]") {
                Vec::new()
            } else {
                self.list(Self::expr)?
            };
            self.expect("]")?;
            return Expr::new(Node::Array, elements, at).map(Some);
        } else {
            self.refuse(&["ARRAY", "ROW ("])?;
            return Ok(None);
        };
        self.expect(")")?;
        Ok(Some(expr))
    }

    fn named(&mut self, at: usize) -> PgResult<Expr> {
        if let Some(word) = self.next_if(|token| is_among(token, BARE_FUNCTIONS)) {
            return Expr::function(&word.text.to_ascii_lowercase(), Vec::new(), at);
        }
        if let [_, string, ..] = self.rest
            && string.is_string()
            && self.sees_name()
        {
            let ty = self.type_name()?;
            return Expr::new(Node::Cast(ty), vec![self.primary()?], at);
        }
        let unreserved = self.eat("pg_catalog .") || self.sees("left (") || self.sees("right (");
        let first = if unreserved {
            self.label()?
        } else {
            self.name()?
        };
        let (table, name) = if !self.eat(".") {
            (None, first)
        } else if self.eat("*") {
            return Ok(Expr::leaf(Node::Star(Some(first)), at));
        } else {
            (Some(first), self.label()?)
        };
        match table {
            _ if !self.sees("(") => Ok(Expr::leaf(Node::Column { table, name }, at)),
            Some(schema) => self.call(format!("{schema}.{name}"), at),
            None => self.call(name, at),
        }
    }

    pub(super) fn call(&mut self, name: String, at: usize) -> PgResult<Expr> {
        self.expect("(")?;
        let mut call = Call {
            name,
            distinct: self.eat("distinct"),
            ..Call::default()
        };
        let mut args = Vec::new();
        if self.eat("*") {
            args.push(Expr::leaf(Node::Star(None), at));
        } else if !self.sees(")") {
            args = self.list(|parser| parser.argument(&mut call))?;
        }
        for (key, direction) in self.order_by()? {
            args.push(key);
            call.order_by.push(direction);
        }
        if self.sees("from") || self.sees("for") {
            return Err(self.unsupported(&format!("the keyword syntax of {}", call.name)));
        }
        self.expect(")")?;
        if self.eat("filter ( where") {
            args.push(self.expr()?);
            call.filtered = true;
            self.expect(")")?;
        }
        self.refuse(&["OVER", "WITHIN GROUP"])?;
        Expr::new(Node::Call(call), args, at)
    }

    fn argument(&mut self, call: &mut Call) -> PgResult<Expr> {
        if call.variadic {
            return Err(self.unexpected());
        }
        call.variadic = self.eat("variadic");
        if self
            .rest
            .get(1)
            .is_some_and(|token| token.is("=>") || token.is(":="))
        {
            call.named.push(self.label()?);
            self.next_if(|_| true);
        } else if !call.named.is_empty() {
            let message = "positional argument cannot follow named argument";
            return Err(error_at(SqlState::SYNTAX_ERROR, message, self.at()));
        }
        self.expr()
    }

    fn type_name(&mut self) -> PgResult<Type> {
        let at = self.at();
        self.eat("pg_catalog .");
        let long_names = [
            "double precision",
            "character varying",
            "timestamp with time zone",
        ];
        let mut name = match long_names.into_iter().find(|words| self.eat(words)) {
            Some(name) => name.to_owned(),
            None => self.label()?,
        };
        if self.sees("(") {
            return Err(self.unsupported("a type modifier"));
        }
        let mut ty = Type::from_name(&name);
        if self.eat("[ ]") {
            ty = ty.and_then(Type::array);
            name.push_str("[]");
        }
        ty.ok_or_else(|| crate::sql::unsupported(&format!("type \"{name}\"")).with_position(at + 1))
    }
}
