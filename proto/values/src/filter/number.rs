//! Arithmetic on integers and floats, with PostgreSQL's errors.

use super::value::Value;
use walrelay_wire::{PgError, PgResult, SqlState};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Number {
    Int2,
    Int4,
    Int8,
    Float4,
    Float8,
    Numeric,
}

pub(super) fn integer_arithmetic(
    operator: Operator,
    number: Number,
    a: i128,
    b: i128,
) -> PgResult<Value<'static>> {
    let result = match operator {
        Operator::Add => Some(a + b),
        Operator::Subtract => Some(a - b),
        Operator::Multiply => Some(a * b),
        Operator::Divide => a.checked_div(b),
        Operator::Remainder => a.checked_rem(b),
    };
    narrow(result.ok_or_else(division_by_zero)?, number)
}

pub(super) fn narrow(value: i128, number: Number) -> PgResult<Value<'static>> {
    let (fits, message) = match number {
        Number::Int2 => (i16::try_from(value).is_ok(), "smallint out of range"),
        Number::Int4 => (i32::try_from(value).is_ok(), "integer out of range"),
        _ => (i64::try_from(value).is_ok(), "bigint out of range"),
    };
    fits.then_some(Value::Integer(value as i64))
        .ok_or_else(|| out_of_range(message))
}

pub(super) fn float_arithmetic(
    operator: Operator,
    number: Number,
    a: f64,
    b: f64,
) -> PgResult<Value<'static>> {
    let (wide, zero_is_exact) = match operator {
        Operator::Add => (a + b, true),
        Operator::Subtract => (a - b, true),
        Operator::Multiply => (a * b, a == 0.0 || b == 0.0),
        _ if b == 0.0 && !a.is_nan() => return Err(division_by_zero()),
        _ => (a / b, a == 0.0 || b.is_infinite()),
    };
    // A double has over twice a float's digits, so rounding twice does no harm.
    let result = if number == Number::Float4 {
        (wide as f32).into()
    } else {
        wide
    };
    if result.is_infinite() && a.is_finite() && b.is_finite() {
        return Err(out_of_range("value out of range: overflow"));
    }
    if result == 0.0 && !zero_is_exact {
        return Err(out_of_range("value out of range: underflow"));
    }
    Ok(Value::Float(result))
}

fn division_by_zero() -> PgError {
    PgError::new(SqlState::DIVISION_BY_ZERO, "division by zero")
}

pub(super) fn out_of_range(message: &str) -> PgError {
    PgError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message)
}
