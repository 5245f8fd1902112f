//! Gives expressions their types, and compiles them.

use walrelay_wire::{PgError, PgResult, SqlState};

use super::{Binder, Typed};
use crate::lexer::error_at;
use crate::sql::ast::{Expr, Node, Select};
use crate::sql::decimal::Decimal;
use crate::sql::operators::Comparison;
use crate::sql::parser::{MAX_DEPTH, too_deep};
use crate::sql::plan::{Code, Gather, Op};
use crate::sql::types::{Fields, Type};
use crate::sql::value::Value;
use crate::sql::{functions, input, unsupported};

pub(super) fn fields_of(record: &Typed) -> PgResult<Fields> {
    match record.ty {
        Type::Record(fields) => Ok(fields),
        ty => Err(error_at(
            SqlState::WRONG_OBJECT_TYPE,
            format!("type {ty} is not composite"),
            record.at,
        )),
    }
}

pub(super) fn field(record: Typed, index: usize) -> PgResult<Typed> {
    let ty = fields_of(&record)?[index].1;
    Ok(Typed::new(record.code, Op::Field(index), ty, record.at))
}

impl Typed {
    /// `operands`, and then `last`.
    pub(super) fn new(mut operands: Code, last: Op, ty: Type, at: usize) -> Typed {
        operands.push(last);
        Typed {
            code: operands,
            ty,
            at,
        }
    }

    pub(super) fn constant(value: Value, ty: Type, at: usize) -> Typed {
        Typed::new(Vec::new(), Op::Constant(value), ty, at)
    }
}

pub(super) fn no_operator(operator: &str, types: &[Type], at: usize) -> PgError {
    let usage = match types {
        [left, right] => format!("{left} {operator} {right}"),
        _ => format!("{operator} {}", types[0]),
    };
    error_at(
        SqlState::UNDEFINED_FUNCTION,
        format!("operator does not exist: {usage}"),
        at,
    )
}

/// The type that all can take, or the first two that have none in common.
fn common_type(values: &[Typed]) -> Result<Type, [Type; 2]> {
    let unite = |so_far: Type, value: &Typed| so_far.common(value.ty).ok_or([so_far, value.ty]);
    values
        .iter()
        .try_fold(Type::Unknown, unite)
        .map(Type::or_text)
}

/// Joins `parts`, with a jump to the very end after each but the last.
pub(super) fn with_exits(parts: Vec<Code>, exit: impl Fn(usize) -> Op) -> Code {
    let mut remaining = parts.iter().map(|part| part.len() + 1).sum::<usize>();
    let mut code = Vec::with_capacity(remaining);
    for part in parts {
        remaining -= part.len() + 1;
        code.extend(part);
        code.extend(remaining.checked_sub(1).map(&exit));
    }
    code
}

const ORDERING: [&str; 4] = ["<", "<=", ">", ">="];

impl<'a> Binder<'a> {
    pub(super) fn expr(&mut self, expr: &'a Expr) -> PgResult<Typed> {
        self.grow(1, 0)?;
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(too_deep());
        }
        let loose = self.level().loose;
        let value = match &expr.node {
            Node::Call(call) if functions::returns_rows(&call.name) => self.set_call_result(expr),
            Node::Call(call) => self.call(call, expr),
            Node::And | Node::Or | Node::Not | Node::Is(_) => self.logic(expr),
            Node::Case { subject } => self.case(expr, *subject),
            _ => self
                .exprs(&expr.args)
                .and_then(|operands| self.combine(expr, operands)),
        };
        if self.level().group_by.contains(&expr) {
            self.level().loose = loose;
        }
        self.depth -= 1;
        value
    }

    pub(super) fn exprs(&mut self, exprs: &'a [Expr]) -> PgResult<Vec<Typed>> {
        let mut values = Vec::with_capacity(exprs.len());
        for expr in exprs {
            values.push(self.expr(expr)?);
        }
        Ok(values)
    }

    fn combine(&mut self, expr: &'a Expr, mut operands: Vec<Typed>) -> PgResult<Typed> {
        let at = expr.at;
        let test = |code, op| Typed::new(code, op, Type::Bool, at);
        Ok(match &expr.node {
            Node::Null => Typed::constant(Value::Null, Type::Unknown, at),
            Node::Bool(value) => Typed::constant((*value).into(), Type::Bool, at),
            Node::String(text) => {
                self.grow(0, text.len())?;
                Typed::constant(text.as_str().into(), Type::Unknown, at)
            }
            Node::Number(digits) => number(digits, at)?,
            Node::Parameter(number) => self.parameter(*number, at)?,
            Node::Column { table, name } => {
                self.column(self.resolve(table.as_deref(), name, at)?, at)
            }
            Node::Field(Some(name)) => {
                let record = operands.remove(0);
                let index = fields_of(&record)?.iter().position(|field| field.0 == name);
                let message = format!("could not identify column \"{name}\" in record data type");
                field(
                    record,
                    index.ok_or_else(|| error_at(SqlState::UNDEFINED_COLUMN, message, at))?,
                )?
            }
            Node::Operator(operator) => self.operator(operator, operands, at)?,
            Node::IsNull => test(operands.remove(0).code, Op::IsNull),
            Node::IsDistinct => test(self.comparable("=", operands, at)?, Op::IsDistinct),
            Node::Between => test(self.comparable(">=", operands, at)?, Op::Between),
            Node::In => {
                let mut code = self.comparable("=", operands, at)?;
                code.push(Op::List(expr.args.len() - 1));
                test(code, Op::Quantify(Comparison::EQUAL, false))
            }
            Node::Quantified { operator, all } => self.quantified(operator, *all, operands, at)?,
            Node::Cast(ty) => self.cast(operands.remove(0), *ty, at)?,
            Node::Array => {
                let (elements, element) = self.alike("ARRAY", operands)?;
                let ty = element
                    .array()
                    .ok_or_else(|| unsupported(&format!("an array of {element}")))?;
                Typed::new(
                    elements.into_iter().flatten().collect(),
                    Op::List(expr.args.len()),
                    ty,
                    at,
                )
            }
            Node::Subquery(select) => self.subquery(select, Gather::Scalar, at)?,
            Node::Exists(select) => self.subquery(select, Gather::Exists, at)?,
            Node::InSubquery(select) => {
                operands.push(self.subquery(select, Gather::Array, at)?);
                self.quantified("=", false, operands, at)?
            }
            _ => return Err(unsupported("* within an expression").with_position(at + 1)),
        })
    }

    fn parameter(&mut self, number: usize, at: usize) -> PgResult<Typed> {
        let types = self.parameters.as_mut().ok_or_else(|| {
            error_at(
                SqlState::UNDEFINED_PARAMETER,
                format!("there is no parameter ${number}"),
                at,
            )
        })?;
        types.resize(types.len().max(number), Type::Unknown);
        Ok(Typed::new(
            Vec::new(),
            Op::Parameter(number - 1),
            types[number - 1],
            at,
        ))
    }

    /// Compiles a conversion that the caller has found to be allowed. A constant or parameter of
    /// unknown type gets its type here.
    pub(super) fn convert(&mut self, value: Typed, to: Type) -> PgResult<Code> {
        let Typed {
            mut code,
            ty: from,
            at,
        } = value;
        match (&mut code[..], from) {
            _ if from == to || (from.is_string() && matches!(to, Type::Text | Type::Varchar)) => {}
            (_, Type::Int2 | Type::Int4) if to == Type::Int8 => {}
            ([Op::Constant(Value::Null)], _) => {}
            ([Op::Constant(constant)], Type::Unknown) if !input::depends_on_settings(to) => {
                if let Value::Bytes(text) = std::mem::take(constant) {
                    let counted = text.len();
                    let value = input::from_text(text, to, self.settings);
                    *constant = value.map_err(|error| error.with_position(at + 1))?;
                    self.grow(0, constant.heap_bytes().saturating_sub(counted))?;
                }
            }
            (&mut [Op::Parameter(index)], Type::Unknown) => {
                let known = &mut self.parameters.get_or_insert_default()[index];
                if *known == Type::Unknown {
                    *known = to;
                } else if *known != to {
                    let message =
                        format!("inconsistent types deduced for parameter ${}", index + 1);
                    return Err(error_at(SqlState::AMBIGUOUS_PARAMETER, message, at));
                }
            }
            _ => code.push(Op::Cast(from, to)),
        }
        Ok(code)
    }

    pub(super) fn convert_all(&mut self, values: Vec<Typed>, to: Type) -> PgResult<Vec<Code>> {
        values
            .into_iter()
            .map(|value| self.convert(value, to))
            .collect()
    }

    pub(super) fn cast(&mut self, value: Typed, ty: Type, at: usize) -> PgResult<Typed> {
        if !value.ty.converts_explicitly(ty) {
            let message = format!("cannot cast type {} to {ty}", value.ty);
            return Err(error_at(SqlState::CANNOT_COERCE, message, at));
        }
        Ok(Typed {
            code: self.convert(value, ty)?,
            ty,
            at,
        })
    }

    /// Converts the alternatives of `construct` to one type.
    pub(super) fn alike(
        &mut self,
        construct: &str,
        values: Vec<Typed>,
    ) -> PgResult<(Vec<Code>, Type)> {
        let ty = common_type(&values).map_err(|[a, b]| {
            let message = format!("{construct} types {a} and {b} cannot be matched");
            PgError::new(SqlState::DATATYPE_MISMATCH, message)
        })?;
        Ok((self.convert_all(values, ty)?, ty))
    }

    fn comparable(&mut self, operator: &str, values: Vec<Typed>, at: usize) -> PgResult<Code> {
        let ty = common_type(&values).map_err(|types| no_operator(operator, &types, at))?;
        if ORDERING.contains(&operator) {
            self.orders(ty);
        }
        Ok(self
            .convert_all(values, ty)?
            .into_iter()
            .flatten()
            .collect())
    }

    pub(super) fn operator(
        &mut self,
        operator: &str,
        mut operands: Vec<Typed>,
        at: usize,
    ) -> PgResult<Typed> {
        if let Some(comparison) = Comparison::named(operator) {
            let code = self.comparable(operator, operands, at)?;
            return Ok(Typed::new(code, Op::Compare(comparison), Type::Bool, at));
        }
        let number = common_type(&operands)
            .ok()
            .filter(|ty| ty.number_rank().is_some());
        if let (&[symbol @ (b'+' | b'-' | b'*' | b'/' | b'%')], Some(ty)) =
            (operator.as_bytes(), number)
            && !(symbol == b'%' && matches!(ty, Type::Float4 | Type::Float8))
        {
            if operands.len() == 1 {
                operands.insert(0, Typed::constant(Value::Int(0), Type::Int2, at));
            }
            let code = self
                .convert_all(operands, ty)?
                .into_iter()
                .flatten()
                .collect();
            return Ok(Typed::new(code, Op::Arithmetic(symbol, ty), ty, at));
        }
        // Beside a string, `||` takes anything.
        let textual = |value: &Typed| value.ty.is_string() || value.ty == Type::Unknown;
        let has_own = |value: &Typed| matches!(value.ty, Type::Bytea | Type::Array(_));
        if operator == "||" && operands.iter().any(textual) && !operands.iter().any(has_own) {
            let texts = operands
                .into_iter()
                .map(|value| self.cast(value, Type::Text, at));
            operands = texts.collect::<PgResult<_>>()?;
        }
        self.operator_function(operator, operands, at)
    }

    fn quantified(
        &mut self,
        operator: &str,
        all: bool,
        mut operands: Vec<Typed>,
        at: usize,
    ) -> PgResult<Typed> {
        let comparison = Comparison::named(operator)
            .ok_or_else(|| unsupported(&format!("operator {operator} with ANY or ALL")))?;
        let (array, left) = (operands.remove(1), operands.remove(0));
        let element = match array.ty {
            Type::Array(element) => *element,
            Type::Unknown => Type::Unknown,
            _ => {
                let message = "op ANY/ALL (array) requires array on right side";
                return Err(error_at(SqlState::WRONG_OBJECT_TYPE, message, at));
            }
        };
        let ty = left.ty.common(element).map(Type::or_text);
        let (ty, array_ty) = ty
            .zip(ty.and_then(Type::array))
            .ok_or_else(|| no_operator(operator, &[left.ty, element], at))?;
        if ORDERING.contains(&operator) {
            self.orders(ty);
        }
        let mut code = self.convert(left, ty)?;
        code.extend(self.convert(array, array_ty)?);
        Ok(Typed::new(
            code,
            Op::Quantify(comparison, all),
            Type::Bool,
            at,
        ))
    }

    fn logic(&mut self, expr: &'a Expr) -> PgResult<Typed> {
        let (keyword, last) = match expr.node {
            Node::Not => ("NOT", Some(Op::Not)),
            Node::Is(truth) => (
                if truth { "IS TRUE" } else { "IS FALSE" },
                Some(Op::Is(truth)),
            ),
            Node::Or => ("OR", None),
            _ => ("AND", None),
        };
        let decisive = expr.node == Node::Or;
        let mut parts: Vec<Code> = Vec::new();
        for operand in &expr.args {
            let mut part = self.argument(operand, keyword, Type::Bool)?;
            part.extend((!parts.is_empty()).then_some(Op::Connect(decisive)));
            parts.push(part);
        }
        let mut code = with_exits(parts, |skip| Op::JumpIfEqual(decisive, skip));
        code.extend(last);
        Ok(Typed {
            code,
            ty: Type::Bool,
            at: expr.at,
        })
    }

    fn case(&mut self, expr: &'a Expr, has_subject: bool) -> PgResult<Typed> {
        let (subject, rest) = expr.args.split_at(has_subject.into());
        let (branches, otherwise) = rest.as_chunks::<2>();
        let (mut tests, mut results) = (self.exprs(subject)?, Vec::new());
        let mut conditions = Vec::new();
        for [when, then] in branches {
            match has_subject {
                true => tests.push(self.expr(when)?),
                false => conditions.push(self.argument(when, "CASE/WHEN", Type::Bool)?),
            }
            results.push(self.expr(then)?);
        }
        results.extend(self.exprs(otherwise)?);

        // The subject stays on the stack until a branch is chosen.
        let mut code = Vec::new();
        if has_subject {
            let ty = common_type(&tests).map_err(|types| no_operator("=", &types, expr.at))?;
            conditions = self.convert_all(tests, ty)?;
            code = conditions.remove(0);
            for condition in &mut conditions {
                condition.insert(0, Op::Duplicate);
                condition.push(Op::Compare(Comparison::EQUAL));
            }
        }
        let (results, ty) = self.alike("CASE", results)?;
        let mut conditions = conditions.into_iter();
        let parts = results.into_iter().map(|result| {
            let skip = Op::JumpUnless(usize::from(has_subject) + result.len() + 1);
            let test = conditions
                .next()
                .map(|condition| condition.into_iter().chain([skip]));
            test.into_iter()
                .flatten()
                .chain(has_subject.then_some(Op::Discard))
                .chain(result)
                .collect()
        });
        code.extend(with_exits(parts.collect(), Op::Jump));
        Ok(Typed {
            code,
            ty,
            at: expr.at,
        })
    }

    fn subquery(&mut self, select: &'a Select, gather: Gather, at: usize) -> PgResult<Typed> {
        let query = self.query(select)?;
        let ty = match (gather, &query.columns[..]) {
            (Gather::Exists, _) => Type::Bool,
            (Gather::Scalar, [column]) => column.ty,
            (Gather::Array, [column]) => column
                .ty
                .array()
                .ok_or_else(|| unsupported(&format!("IN with {}", column.ty)))?,
            _ => {
                return Err(error_at(
                    SqlState::SYNTAX_ERROR,
                    "subquery must return only one column",
                    at,
                ));
            }
        };
        Ok(Typed::new(
            Vec::new(),
            Op::Subquery(Box::new(query), gather),
            ty,
            at,
        ))
    }

    /// What a call that became an item of FROM has returned for this row.
    fn set_call_result(&mut self, expr: &'a Expr) -> PgResult<Typed> {
        let Some((_, ty, columns)) = self.level().set_calls.iter().find(|call| call.0 == expr)
        else {
            let error = unsupported("a set-returning function in this place");
            return Err(error
                .with_hint("Call it in FROM.")
                .with_position(expr.at + 1));
        };
        let mut code: Code = columns.clone().map(Op::Column).collect();
        code.extend(matches!(ty, Type::Record(_)).then_some(Op::List(columns.len())));
        Ok(Typed {
            code,
            ty: *ty,
            at: expr.at,
        })
    }
}

fn number(digits: &str, at: usize) -> PgResult<Typed> {
    let (value, ty) = match digits.parse::<i64>() {
        Ok(value) if input::fits(value, Type::Int4) => (value.into(), Type::Int4),
        Ok(value) => (value.into(), Type::Int8),
        Err(_) => (Decimal::parse(digits).transpose()?.into(), Type::Numeric),
    };
    Ok(Typed::constant(value, ty, at))
}
