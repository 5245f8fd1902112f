//! Row filters of publications, from the node trees in `pg_publication_rel.prqual`.
//!
//! Only what can be evaluated exactly as PostgreSQL would is accepted, which includes its errors:
//! an overflow or a division by zero stops a reader here as it does there. All else is refused
//! when the filter is parsed.

mod compile;
mod function;
mod tree;

use std::fmt::Display;

use function::{Function, Value};

use crate::relation::{Coverage, PAST_A_STOP, Relation};
use crate::{Array, Base, Encoding, Type};
use walrelay_wal::heap::Datum;
use walrelay_wire::{PgError, PgResult, SqlState};

#[derive(Clone, Debug)]
pub struct Filter {
    condition: Expr,
    /// The attribute numbers that it mentions.
    attributes: Vec<usize>,
}

#[derive(Clone, Debug)]
enum Expr {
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
        left: Box<Expr>,
        right: Elements,
    },
    Coalesce(Vec<Expr>),
    /// Conditions with their results, and the result when none holds.
    Case {
        subject: Option<Box<Expr>>,
        arms: Vec<[Expr; 2]>,
        otherwise: Box<Expr>,
    },
    /// The subject of the nearest `CASE`.
    Subject,
}

#[derive(Clone, Debug)]
enum Elements {
    Listed(Vec<Expr>),
    /// An array, and the type of its elements.
    Stored(Box<Expr>, Box<Type>),
}

impl Filter {
    /// The filter of a publication's terms for `table`, if they have one. `encoding` is the
    /// database's. The error names the publication, the table and what is not supported.
    pub fn of(terms: &Coverage, table: &Relation, encoding: Encoding) -> Option<PgResult<Filter>> {
        let filter = Filter::parse(terms.filter.as_ref()?, encoding);
        Some(filter.map_err(|cause| {
            let message = format!(
                "the row filter of publication \"{}\" on table \"{}.{}\" cannot be evaluated: {}",
                terms.publication, table.namespace, table.name, cause.message
            );
            let mut error = PgError::new(cause.code, message).with_hint(format!(
                "Rewrite the filter with ALTER PUBLICATION, which helps later changes only. \
                 {PAST_A_STOP}"
            ));
            error.detail.clone_from(&cause.detail);
            error
        }))
    }

    pub fn parse(prqual: &[u8], encoding: Encoding) -> PgResult<Filter> {
        let tree = tree::parse(prqual)?;
        let mut attributes = Vec::new();
        tree.visit(&mut |node| attributes.extend(node.get::<usize>("varattno")));
        Ok(Filter {
            condition: compile::expression(&tree, encoding)?,
            attributes,
        })
    }

    /// Whether it looks at the column of this index.
    pub fn reads(&self, column: usize) -> bool {
        self.attributes.contains(&(column + 1))
    }

    /// Whether a row passes. `row` has a datum for each of the table's columns.
    #[inline]
    pub fn matches(&self, row: &[Datum<'_>]) -> PgResult<bool> {
        let scope = Scope {
            row,
            subject: &Value::Null,
        };
        Ok(scope.eval(&self.condition)?.truth() == Some(true))
    }
}

struct Scope<'a, 's> {
    row: &'a [Datum<'a>],
    subject: &'s Value<'a>,
}

impl<'a> Scope<'a, '_> {
    fn eval(&self, expr: &'a Expr) -> PgResult<Value<'a>> {
        Ok(match expr {
            Expr::Constant(value) => value.borrowed(),
            Expr::Column(index, base) => self.column(*index, *base)?,
            Expr::Call(function, arguments) => match arguments.as_slice() {
                [only] => function.call(&[self.eval(only)?])?,
                [left, right] => function.call(&[self.eval(left)?, self.eval(right)?])?,
                _ => return Err(malformed()),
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
                left,
                right,
            } => self.quantify(*decisive, *function, self.eval(left)?, right)?,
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
                let subject = own.as_ref().unwrap_or(self.subject);
                let scope = Scope {
                    row: self.row,
                    subject,
                };
                for [condition, result] in arms {
                    if scope.eval(condition)?.truth() == Some(true) {
                        return self.eval(result);
                    }
                }
                self.eval(otherwise)?
            }
            Expr::Subject => self.subject.clone(),
        })
    }

    #[inline]
    fn column(&self, index: usize, base: Option<Base>) -> PgResult<Value<'a>> {
        let datum = *self.row.get(index).ok_or_else(malformed)?;
        if let Datum::External(_) = datum {
            let message = "a row filter needs a TOAST value that is not in the WAL";
            return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        datum
            .payload()?
            .map_or(Ok(Value::Null), |stored| Value::load(base, stored))
    }

    fn quantify(
        &self,
        decisive: bool,
        function: Function,
        left: Value<'a>,
        right: &'a Elements,
    ) -> PgResult<Value<'static>> {
        let test = |element: Value<'_>| function.call(&[left.borrowed(), element]);
        match right {
            Elements::Listed(terms) => {
                decide(decisive, terms.iter().map(|term| test(self.eval(term)?)))
            }
            Elements::Stored(array, ty) => {
                let Value::Bytes(stored) = self.eval(array)? else {
                    return Ok(Value::Null);
                };
                let elements = Array::parse(ty, &stored).map_err(|fault| fault.explain(ty))?;
                let results =
                    elements.map(
                        |element| match element.map_err(|fault| fault.explain(ty))? {
                            Some(element) => test(Value::load(Base::builtin(ty.oid), element)?),
                            None => Ok(Value::Null),
                        },
                    );
                decide(decisive, results)
            }
        }
    }
}

/// Three-valued logic: the first decisive term ends it, and otherwise any null makes it null.
#[inline]
fn decide<'a>(
    decisive: bool,
    terms: impl Iterator<Item = PgResult<Value<'a>>>,
) -> PgResult<Value<'static>> {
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

fn unsupported(what: impl Display) -> PgError {
    PgError::new(
        SqlState::FEATURE_NOT_SUPPORTED,
        format!("{what} is not supported"),
    )
}

fn malformed() -> PgError {
    PgError::new(SqlState::DATA_CORRUPTED, "the stored filter is malformed")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `10 / a > 1 OR b IS NULL`, with the fields that are not read left out.
    const FILTER: &str = "{BOOLEXPR :boolop or :args ({OPEXPR :opfuncid 147 :inputcollid 0 :args (\
        {OPEXPR :opfuncid 154 :inputcollid 0 :args ({CONST :consttype 23 :constlen 4 \
        :constisnull false :constvalue 4 [ 10 0 0 0 0 0 0 0 ]} {VAR :varattno 1 :vartype 23 \
        :varnullingrels (b)})} {CONST :consttype 23 :constlen 4 :constisnull false \
        :constvalue 4 [ 1 0 0 0 0 0 0 0 ]})} {NULLTEST :arg {VAR :varattno 2 :vartype 3802} \
        :nulltesttype 0 :argisrow false})}";

    #[test]
    fn null_fails_a_filter_and_errors_are_kept() {
        let filter = Filter::parse(FILTER.as_bytes(), Encoding::UTF8).unwrap();
        let [zero, five, six] = [0i32, 5, 6].map(i32::to_le_bytes);
        let other = Datum::Inline(b"x");
        assert_eq!(filter.matches(&[Datum::Inline(&five), other]), Ok(true));
        assert_eq!(filter.matches(&[Datum::Inline(&six), other]), Ok(false));
        assert_eq!(filter.matches(&[Datum::Null, other]), Ok(false));
        assert_eq!(filter.matches(&[Datum::Null, Datum::Null]), Ok(true));
        let error = filter.matches(&[Datum::Inline(&zero), other]).unwrap_err();
        assert_eq!(error.code, SqlState::DIVISION_BY_ZERO);
    }

    #[test]
    fn an_unknown_function_is_named() {
        let error = Filter::parse(FILTER.replace("154", "4321").as_bytes(), Encoding::UTF8);
        assert_eq!(
            error.unwrap_err().message,
            "the function with OID 4321 is not supported"
        );
    }

    #[test]
    fn nesting_is_bounded() {
        let negated = |times| {
            let open = "{BOOLEXPR :boolop not :args (".repeat(times);
            let text = open + "{VAR :varattno 1 :vartype 16}" + &")}".repeat(times);
            Filter::parse(text.as_bytes(), Encoding::UTF8)
        };
        let deepest = negated(tree::MAX_DEPTH - 1).unwrap();
        assert_eq!(deepest.matches(&[Datum::Inline(&[0])]), Ok(true));
        let error = negated(100_000).unwrap_err();
        assert_eq!(error.code, SqlState::FEATURE_NOT_SUPPORTED);
    }

    proptest! {
        #[test]
        fn a_damaged_filter_never_panics(at in 0..FILTER.len(), byte: u8, cut: bool) {
            let mut text = FILTER.as_bytes().to_vec();
            text[at] = byte;
            text.truncate(if cut { at } else { text.len() });
            let outcome = Filter::parse(&text, Encoding::UTF8)
                .and_then(|filter| filter.matches(&[Datum::Inline(&[3, 0, 0, 0]), Datum::Null]));
            prop_assert!(!cut || outcome.is_err());
        }
    }
}
