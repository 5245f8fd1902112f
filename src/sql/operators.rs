//! Casts, comparisons and arithmetic.

use std::cmp::Ordering;

use bytes::BytesMut;
use walrelay_wire::{PgError, PgResult, SqlState};

use super::decimal::{Decimal, division_by_zero};
use super::input::{self, fits};
use super::printer::Printer;
use super::types::Type;
use super::value::{Row, Value};

/// The orderings for which a comparison holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Comparison(&'static [Ordering]);

impl Comparison {
    pub const EQUAL: Comparison = Comparison(&[Ordering::Equal]);
    pub const AT_MOST: Comparison = Comparison(&[Ordering::Less, Ordering::Equal]);

    pub fn named(operator: &str) -> Option<Comparison> {
        Some(match operator {
            "=" => Comparison::EQUAL,
            "<=" => Comparison::AT_MOST,
            "<" => Comparison(&[Ordering::Less]),
            ">" => Comparison(&[Ordering::Greater]),
            ">=" => Comparison(&[Ordering::Greater, Ordering::Equal]),
            "<>" => Comparison(&[Ordering::Less, Ordering::Greater]),
            _ => return None,
        })
    }

    pub fn apply(self, left: &Value, right: &Value) -> Value {
        let known = !left.is_null() && !right.is_null();
        known.then(|| self.0.contains(&left.cmp(right))).into()
    }

    /// Whether it holds for all of `values`, or for any.
    pub fn quantify(self, left: &Value, values: &[Value], all: bool) -> Value {
        let results = values.iter().map(|right| self.apply(left, right));
        results.fold(all.into(), |so_far, result| connect(so_far, result, !all))
    }
}

/// SQL's three-valued OR if `decisive` is true, and AND if it is false.
pub fn connect(left: Value, right: Value, decisive: bool) -> Value {
    match (left, right) {
        (Value::Bool(value), _) | (_, Value::Bool(value)) if value == decisive => decisive.into(),
        (Value::Bool(value), Value::Bool(_)) => value.into(),
        _ => Value::Null,
    }
}

fn out_of_range(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message)
}

/// Fails unless `value` fits the integer type `ty`. `None` means that the caller's arithmetic
/// overflowed.
pub fn integer(value: Option<i128>, ty: Type) -> PgResult<Value> {
    match value.and_then(|value| i64::try_from(value).ok()) {
        Some(value) if fits(value, ty) => Ok(Value::Int(value)),
        _ if ty == Type::Oid => Err(out_of_range("OID out of range")),
        _ => Err(out_of_range(format!("{ty} out of range"))),
    }
}

fn float(value: f64, ty: Type, from_finite: bool) -> PgResult<Value> {
    let value = if ty == Type::Float4 {
        (value as f32).into()
    } else {
        value
    };
    if value.is_infinite() && from_finite {
        return Err(out_of_range("value out of range: overflow"));
    }
    Ok(Value::Float(value))
}

/// `operator` is one of `+-*/%`, and both operands have the number type `ty`.
pub fn arithmetic(operator: u8, left: &Value, right: &Value, ty: Type) -> PgResult<Value> {
    match (left, right) {
        (&Value::Int(a), &Value::Int(b)) => {
            let (a, b) = (i128::from(a), i128::from(b));
            let result = match operator {
                b'+' => a + b,
                b'-' => a - b,
                b'*' => a * b,
                b'/' => a.checked_div(b).ok_or_else(division_by_zero)?,
                _ => a.checked_rem(b).ok_or_else(division_by_zero)?,
            };
            integer(Some(result), ty)
        }
        (&Value::Float(a), &Value::Float(b)) => {
            let result = match operator {
                b'+' => a + b,
                b'-' => a - b,
                b'*' => a * b,
                _ if b == 0.0 && !a.is_nan() => return Err(division_by_zero()),
                _ => a / b,
            };
            float(result, ty, a.is_finite() && b.is_finite())
        }
        (&Value::Numeric(a), &Value::Numeric(b)) => match operator {
            b'+' => a.plus(b),
            b'-' => a.plus(b.negate()),
            b'*' => a.times(b),
            b'/' => a.divided_by(b),
            _ => a.modulo(b),
        }
        .map(Value::Numeric),
        _ => Ok(Value::Null),
    }
}

/// Casts a value. The binder has checked that the cast exists.
pub fn cast(value: Value, from: Type, to: Type, printer: &mut Printer<'_>) -> PgResult<Value> {
    let to_float = matches!(to, Type::Float4 | Type::Float8);
    match (value, from, to) {
        (Value::Null, ..) => Ok(Value::Null),
        (Value::Bytes(text), ..) if from.is_string() || from == Type::Unknown => {
            input::from_text(text, to, printer.settings)
        }
        (Value::Bool(value), ..) if to.is_string() => Ok(value.to_string().into()),
        (value, ..) if to.is_string() => {
            let mut text = BytesMut::new();
            printer.text(&value, from, &mut text)?;
            if from == Type::Inet {
                text.extend_from_slice(if text.contains(&b':') {
                    b"/128"
                } else {
                    b"/32"
                });
            }
            input::from_text(text.freeze(), to, printer.settings)
        }
        (Value::List(values), Type::Array(from), Type::Array(to)) => {
            let values = values
                .iter()
                .map(|value| cast(value.clone(), *from, *to, printer));
            values.collect::<PgResult<Row>>().map(Value::from)
        }
        (Value::Bool(value), _, Type::Int4) => Ok(Value::Int(value.into())),
        (Value::Int(value), _, Type::Bool) => Ok((value != 0).into()),
        (Value::Int(value), _, Type::Xid) => Ok(Value::Int((value as u32).into())),
        (Value::Int(value), _, Type::Numeric) => Ok(Value::Numeric(i128::from(value).into())),
        (Value::Int(value), ..) if to_float => float(value as f64, to, true),
        (Value::Int(value), ..) => integer(Some(value.into()), to),
        (Value::Numeric(value), ..) if to_float => float(value.to_float(), to, true),
        (Value::Numeric(value), ..) if to.is_integer() => integer(Some(value.round()), to),
        (Value::Float(value), ..) if to_float => float(value, to, value.is_finite()),
        (Value::Float(value), _, Type::Numeric) => {
            Decimal::from_float(value, if from == Type::Float4 { 6 } else { 15 }).map(Value::from)
        }
        (Value::Float(value), ..) => integer(
            value.is_finite().then(|| value.round_ties_even() as i128),
            to,
        ),
        (value, ..) => Ok(value),
    }
}
