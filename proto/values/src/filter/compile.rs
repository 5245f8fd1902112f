//! Turns a node tree into an expression that computes here all that it can.
//!
//! A part without columns becomes a constant, which the upstream supplies if need be. What is left
//! for the upstream becomes one question, as small as the ANDs, ORs and NOTs above it allow.

use std::sync::Arc;

use super::array::Elements;
use super::eval::{Expr, Halt, Scope};
use super::function::{Collation, Function};
use super::question::{Answer, Answers, Question, Template};
use super::tree::Node;
use super::value::Value;
use super::{Context, builtin, malformed, sql};
use crate::Base;
use walrelay_wire::{Oid, PgError};

/// Keeps the recursion of compiling and evaluating well inside a thread's stack. What lies deeper is
/// for the upstream.
pub(super) const MAX_DEPTH: usize = 100;

/// Whether the database's default collation sorts and maps case as "C" does. Before version 17 there
/// is no `datlocale`.
const IS_DEFAULT_C: &str = "\
    SELECT CASE datlocprovider WHEN 'b' THEN to_jsonb(d) ->> 'datlocale' = 'C'
        ELSE datlocprovider = 'c' AND datcollate IN ('C', 'POSIX') AND datctype IN ('C', 'POSIX') END
    FROM pg_database AS d WHERE datname = current_database()";

enum Obstacle {
    /// This part cannot be computed here.
    NotLocal,
    /// A constant part fails. Only PostgreSQL's planner knows whether it gets as far as that part.
    Fails,
}

impl From<PgError> for Obstacle {
    fn from(_: PgError) -> Obstacle {
        Obstacle::Fails
    }
}

type Compiled<T = Expr> = Result<T, Obstacle>;

/// The filter's condition, or else the questions without parameters that have to be answered first.
pub(super) fn compile(
    root: Node<'_>,
    context: &Context,
    answers: &dyn Answers,
) -> Result<Expr, Vec<Arc<Question>>> {
    let mut compiler = Compiler {
        context,
        answers,
        unanswered: Vec::new(),
        depth: 0,
    };
    let condition = compiler.condition(root);
    match compiler.unanswered.is_empty() {
        true => Ok(condition.unwrap_or(Expr::Declined)),
        false => Err(compiler.unanswered),
    }
}

struct Compiler<'a> {
    context: &'a Context,
    answers: &'a dyn Answers,
    /// While there are any, null stands in for their answers, and the result is thrown away.
    unanswered: Vec<Arc<Question>>,
    depth: usize,
}

impl Compiler<'_> {
    fn condition(&mut self, node: Node<'_>) -> Compiled {
        match self.expression(node) {
            Err(Obstacle::NotLocal) => {}
            compiled => return compiled,
        }
        if node.kind() != "BOOLEXPR" || self.depth == MAX_DEPTH {
            return self.asked(vec![node], "");
        }
        self.depth += 1;
        let compiled = self.partly_local(node);
        self.depth -= 1;
        compiled
    }

    /// Keeps the order of the terms, since an earlier one can spare a row a later one's error.
    fn partly_local(&mut self, node: Node<'_>) -> Compiled {
        let (operator, nodes) = (node.get::<String>("boolop")?, node.children("args")?);
        if operator == "not" {
            return Ok(Expr::Not(self.condition(node.child("args")?)?.into()));
        }
        let mut terms = Vec::from_iter(nodes.iter().map(|&term| self.expression(term)));
        let first = terms
            .iter()
            .position(Result::is_err)
            .ok_or_else(malformed)?;
        let last = terms.iter().rposition(Result::is_err).unwrap_or(first);
        let decisive = operator == "or";
        let asked = match nodes[first..=last] {
            [only] => self.condition(only),
            ref several => self.asked(several.into(), if decisive { " OR " } else { " AND " }),
        };
        terms.splice(first..=last, [asked]);
        Ok(junction(
            decisive,
            terms.into_iter().collect::<Compiled<_>>()?,
        ))
    }

    fn asked(&self, terms: Vec<Node<'_>>, separator: &'static str) -> Compiled {
        Ok(Expr::Asked(
            sql::question(terms, separator, self.context)?.into(),
        ))
    }

    fn ask(&mut self, question: Question) -> Compiled<Answer> {
        let question = Arc::new(question);
        Ok(self.answers.get(&question, &[])?.unwrap_or_else(|| {
            self.unanswered.push(question);
            Answer::Null
        }))
    }

    fn expression(&mut self, node: Node<'_>) -> Compiled {
        if self.depth == MAX_DEPTH {
            return Err(Obstacle::NotLocal);
        }
        self.depth += 1;
        let compiled = self.local(node);
        self.depth -= 1;
        if !node.is_constant() {
            return compiled;
        }
        match compiled {
            Ok(expr) => match Scope::new(&[], self.answers).eval(&expr) {
                Ok(value) => return Ok(Expr::Constant(value.into_owned())),
                Err(Halt::Failed(_)) => return Err(Obstacle::Fails),
                Err(_) => {}
            },
            Err(Obstacle::Fails) => return Err(Obstacle::Fails),
            Err(Obstacle::NotLocal) => {}
        }
        let read = Value::binary_reader(node.result_type()?).ok_or(Obstacle::NotLocal)?;
        let answer = self.ask(sql::question(vec![node], "", self.context)?)?;
        let value = answer.bytes().map_or(Some(Value::Null), read);
        value.map(Expr::Constant).ok_or(Obstacle::NotLocal)
    }

    fn local(&mut self, node: Node<'_>) -> Compiled {
        Ok(match node.kind() {
            "CONST" => Expr::Constant(match builtin::stored(node)? {
                Some(stored) => Value::load(Base::builtin(node.result_type()?), stored.into())?,
                None => Value::Null,
            }),
            "VAR" => {
                let ty = self.context.type_of(node)?.base_type().oid;
                Expr::Column(node.column()?, Base::builtin(ty))
            }
            "OPEXPR" => self.call(node, "opfuncid")?,
            "FUNCEXPR" => self.call(node, "funcid")?,
            "DISTINCTEXPR" => Expr::Distinct(self.function(node, "opfuncid")?, self.pair(node)?),
            "NULLIFEXPR" => Expr::NullIf(self.function(node, "opfuncid")?, self.pair(node)?),
            "COALESCEEXPR" => Expr::Coalesce(self.all(node, "args")?),
            "BOOLEXPR" => match node.get::<String>("boolop")?.as_str() {
                "not" => Expr::Not(self.one(node, "args")?),
                operator => junction(operator == "or", self.all(node, "args")?),
            },
            "NULLTEST" if !node.get::<bool>("argisrow")? => negated_if(
                node.get::<u8>("nulltesttype")? == 1,
                Expr::IsNull(self.one(node, "arg")?),
            ),
            "BOOLEANTEST" => {
                // TRUE, FALSE and UNKNOWN, each followed by its negation.
                let (test, term) = (node.get::<u8>("booltesttype")?, self.one(node, "arg")?);
                let expr = match test {
                    0..4 => Expr::Is(term, test < 2),
                    _ => Expr::IsNull(term),
                };
                negated_if(test % 2 == 1, expr)
            }
            "SCALARARRAYOPEXPR" => {
                let (function, mut operands) = (self.function(node, "opfuncid")?, self.pair(node)?);
                // Its shape does not matter here, so a constant is taken apart once for all rows.
                if let Expr::Constant(array) = &mut operands[1]
                    && let Some(list) = Elements::of(array).map(Elements::into_list)
                {
                    *array = list;
                }
                Expr::Quantified {
                    decisive: node.get("useOr")?,
                    function,
                    operands,
                }
            }
            "ARRAYEXPR" if !node.get::<bool>("multidims")? => {
                Expr::Array(node.oid("element_typeid")?, self.all(node, "elements")?)
            }
            "CASEEXPR" => self.case(node)?,
            "CASETESTEXPR" => Expr::Subject,
            "COLLATEEXPR" => *self.one(node, "arg")?,
            "RELABELTYPE" if self.keeps_meaning(node)? => *self.one(node, "arg")?,
            _ => return Err(Obstacle::NotLocal),
        })
    }

    fn one(&mut self, node: Node<'_>, field: &str) -> Compiled<Box<Expr>> {
        self.expression(node.child(field)?).map(Box::new)
    }

    fn all(&mut self, node: Node<'_>, field: &str) -> Compiled<Vec<Expr>> {
        let nodes = node.children(field)?.into_iter();
        nodes.map(|node| self.expression(node)).collect()
    }

    fn pair(&mut self, node: Node<'_>) -> Compiled<Box<[Expr; 2]>> {
        let [left, right] = node.pair()?;
        Ok([self.expression(left)?, self.expression(right)?].into())
    }

    fn function(&mut self, node: Node<'_>, field: &str) -> Compiled<Function> {
        const DEFAULT: Oid = Oid(100);
        let (oid, collation) = (node.get(field)?, node.oid("inputcollid")?);
        let find =
            |collation| Function::find(oid, collation, self.context.settings.server_encoding());
        if let Some(function) = find(Collation::of(collation)) {
            return Ok(function);
        }
        let in_c = find(Collation::C).filter(|_| collation == DEFAULT);
        let in_c = in_c.ok_or(Obstacle::NotLocal)?;
        let sql = Template {
            text: IS_DEFAULT_C.into(),
            gaps: Vec::new(),
        };
        match self.ask(Question::new(
            sql,
            Vec::new(),
            self.context.settings.clone(),
        ))? {
            Answer::Byte(1) => Ok(in_c),
            _ => Err(Obstacle::NotLocal),
        }
    }

    fn call(&mut self, node: Node<'_>, field: &str) -> Compiled {
        let (function, arguments) = (self.function(node, field)?, self.all(node, "args")?);
        // PostgreSQL does not compute the other arguments then, so they cannot fail.
        let is_null = |argument: &Expr| matches!(argument, Expr::Constant(Value::Null));
        Ok(match arguments.iter().any(is_null) {
            true => Expr::Constant(Value::Null),
            false => Expr::Call(function, arguments),
        })
    }

    fn case(&mut self, node: Node<'_>) -> Compiled {
        let subject = self.all(node, "arg")?.pop().map(Box::new);
        let arms = node.children("args")?.into_iter();
        let arms = arms.map(|arm| Ok([*self.one(arm, "expr")?, *self.one(arm, "result")?]));
        Ok(Expr::Case {
            subject,
            arms: arms.collect::<Compiled<_>>()?,
            otherwise: self.one(node, "defresult")?,
        })
    }

    /// Whether the bytes that a `RELABELTYPE` leaves as they are mean the same in the new type.
    fn keeps_meaning(&self, node: Node<'_>) -> Compiled<bool> {
        let (argument, to) = (node.child("arg")?, node.result_type()?);
        Ok(matches!(Base::builtin(to), Some(Base::Text | Base::Bit))
            || argument.kind() == "VAR" && self.context.type_of(argument)?.base_type().oid == to)
    }
}

/// A constant that decides it does so wherever it stands, as in PostgreSQL.
fn junction(decisive: bool, terms: Vec<Expr>) -> Expr {
    let decides =
        |term: &Expr| matches!(term, Expr::Constant(value) if value.truth() == Some(decisive));
    match terms.iter().any(decides) {
        true => Expr::Constant(decisive.into()),
        false => Expr::Junction { decisive, terms },
    }
}

fn negated_if(negate: bool, expr: Expr) -> Expr {
    if negate {
        Expr::Not(Box::new(expr))
    } else {
        expr
    }
}
