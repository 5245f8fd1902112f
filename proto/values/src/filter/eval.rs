//! A compiled filter, and its value for a row.

use std::borrow::Cow;
use std::sync::Arc;

use super::array::Elements;
use super::function::Function;
use super::malformed;
use super::question::{Answers, Question};
use super::value::Value;
use crate::Base;
use walrelay_wal::heap::Datum;
use walrelay_wire::{Oid, PgError, PgResult, SqlState};

#[derive(Debug)]
pub(super) enum Expr {
    Constant(Value<'static>),
    /// An index in the table's columns, and their format if functions can take it.
    Column(usize, Option<Base>),
    Call(Function, Vec<Expr>),
    Not(Box<Expr>),
    /// OR if the flag is true, and AND if it is false. A term that equals the flag decides the
    /// result.
    Junction {
        decisive: bool,
        terms: Vec<Expr>,
    },
    IsNull(Box<Expr>),
    /// `IS TRUE` or `IS FALSE`.
    Is(Box<Expr>, bool),
    /// `IS DISTINCT FROM`, by an equality function.
    Distinct(Function, Box<[Expr; 2]>),
    NullIf(Function, Box<[Expr; 2]>),
    /// `ANY` if the flag is true, and `ALL` if it is false.
    Quantified {
        decisive: bool,
        function: Function,
        /// A value and an array.
        operands: Box<[Expr; 2]>,
    },
    /// `ARRAY[...]`, and the type of its elements.
    Array(Oid, Vec<Expr>),
    Coalesce(Vec<Expr>),
    /// Conditions with their results, and the result when none holds.
    Case {
        subject: Option<Box<Expr>>,
        arms: Vec<[Expr; 2]>,
        otherwise: Box<Expr>,
    },
    /// The subject of the nearest `CASE`.
    Subject,
    /// A condition that the upstream evaluates.
    Asked(Arc<Question>),
    /// Leaves every row to the upstream.
    Declined,
}

/// Why an expression has no value.
pub(super) enum Halt {
    Failed(PgError),
    /// A function has met a case that it leaves to the upstream.
    Declined,
    /// The upstream has yet to be asked.
    Unanswered,
}

impl From<PgError> for Halt {
    fn from(error: PgError) -> Halt {
        Halt::Failed(error)
    }
}

type Evaluated<'a> = Result<Value<'a>, Halt>;

pub(super) struct Scope<'a, 's> {
    row: &'a [Datum<'a>],
    /// Of the nearest `CASE`.
    subject: Option<&'s Value<'a>>,
    answers: &'s dyn Answers,
}

impl<'a, 's> Scope<'a, 's> {
    #[inline]
    pub fn new(row: &'a [Datum<'a>], answers: &'s dyn Answers) -> Scope<'a, 's> {
        Scope {
            row,
            subject: None,
            answers,
        }
    }

    pub fn eval(&self, expr: &'a Expr) -> Evaluated<'a> {
        Ok(match expr {
            Expr::Constant(value) => value.borrowed(),
            Expr::Column(index, base) => match self.column(*index)? {
                Some(stored) => Value::load(*base, stored)?,
                None => Value::Null,
            },
            Expr::Call(function, arguments) => match arguments.as_slice() {
                [only] => function.call(&[self.eval(only)?])?,
                [left, right] => function.call(&[self.eval(left)?, self.eval(right)?])?,
                _ => return Err(malformed().into()),
            },
            Expr::Not(term) => self.eval(term)?.truth().map(|truth| !truth).into(),
            Expr::Junction { decisive, terms } => {
                decide(*decisive, terms.iter().map(|term| self.eval(term)))?
            }
            Expr::IsNull(term) => self.eval(term)?.is_null().into(),
            Expr::Is(term, truth) => (self.eval(term)?.truth() == Some(*truth)).into(),
            Expr::Distinct(equals, pair) => match [self.eval(&pair[0])?, self.eval(&pair[1])?] {
                [Value::Null, other] | [other, Value::Null] => (!other.is_null()).into(),
                pair => (equals.call(&pair)?.truth() == Some(false)).into(),
            },
            Expr::NullIf(equals, pair) => {
                let first = self.eval(&pair[0])?;
                let equal = equals
                    .call(&[first.borrowed(), self.eval(&pair[1])?])?
                    .truth();
                if equal == Some(true) {
                    Value::Null
                } else {
                    first
                }
            }
            Expr::Quantified {
                decisive,
                function,
                operands,
            } => {
                let (left, array) = (self.eval(&operands[0])?, self.eval(&operands[1])?);
                let test =
                    |element: &Value<'_>| function.call(&[left.borrowed(), element.borrowed()]);
                match &array {
                    Value::Null => Value::Null,
                    Value::List(_, elements) => decide(*decisive, elements.iter().map(test))?,
                    stored => {
                        let elements = Elements::of(stored).ok_or(Halt::Declined)?;
                        decide(*decisive, elements.values.iter().map(test))?
                    }
                }
            }
            Expr::Array(ty, terms) => {
                let values = terms
                    .iter()
                    .map(|term| self.eval(term).map(Value::into_owned));
                Value::List(*ty, values.collect::<Result<_, _>>()?)
            }
            Expr::Coalesce(terms) => {
                let mut values = terms.iter().map(|term| self.eval(term));
                let first = values.find(|value| !matches!(value, Ok(Value::Null)));
                first.unwrap_or(Ok(Value::Null))?
            }
            Expr::Case {
                subject,
                arms,
                otherwise,
            } => {
                let own = subject
                    .as_ref()
                    .map(|subject| self.eval(subject))
                    .transpose()?;
                let scope = Scope {
                    subject: own.as_ref().or(self.subject),
                    ..*self
                };
                for [condition, result] in arms {
                    if scope.eval(condition)?.truth() == Some(true) {
                        return self.eval(result);
                    }
                }
                self.eval(otherwise)?
            }
            Expr::Subject => self.subject.ok_or_else(malformed)?.clone(),
            Expr::Asked(question) => self.ask(question)?,
            Expr::Declined => return Err(Halt::Declined),
        })
    }

    #[inline]
    fn column(&self, index: usize) -> PgResult<Option<Cow<'a, [u8]>>> {
        let datum = *self.row.get(index).ok_or_else(malformed)?;
        if let Datum::External(_) = datum {
            let message = "a row filter needs a TOAST value that is not in the WAL";
            return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        datum.payload()
    }

    /// The upstream's value of a condition for this row.
    pub fn ask(&self, question: &Arc<Question>) -> Evaluated<'static> {
        let arguments = question
            .parameters
            .iter()
            .map(|each| self.column(each.column));
        let answer = (self.answers).get(question, &arguments.collect::<PgResult<Vec<_>>>()?)?;
        let truth = answer
            .ok_or(Halt::Unanswered)?
            .bytes()
            .map(|byte| byte == [1]);
        Ok(truth.into())
    }
}

/// Three-valued logic: the first decisive term ends it, and otherwise any null makes it null.
#[inline]
fn decide<'a>(decisive: bool, terms: impl Iterator<Item = Evaluated<'a>>) -> Evaluated<'static> {
    let mut outcome = Some(!decisive);
    for term in terms {
        match term?.truth() {
            Some(truth) if truth == decisive => return Ok(decisive.into()),
            Some(_) => {}
            None => outcome = None,
        }
    }
    Ok(outcome.into())
}
