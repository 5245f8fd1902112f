//! Functions and operators on numbers, sizes and times.

use std::time::{Duration, SystemTime};

use walrelay_wire::{PgError, PgResult, SqlState, Timestamp};

use crate::sql::context::Context;
use crate::sql::decimal::Decimal;
use crate::sql::operators::integer;
use crate::sql::time::{self, SECOND};
use crate::sql::types::Type;
use crate::sql::unsupported;
use crate::sql::value::Value;

const UNITS: [&str; 6] = ["bytes", "kB", "MB", "GB", "TB", "PB"];

functions! {
    "generate_series"(start: Int4, stop: Int4, step: Int4 = "1") -> Int4 = Series;
    "generate_series"(start: Int8, stop: Int8, step: Int8 = "1") -> Int8 = Series;
    "abs"(x: Float8) -> Float8 = Immediate(|_, a| Ok(a[0].float().abs().into()));
    "abs"(x: Int4) -> Int4 = Immediate(|_, a| integer(Some(a[0].int().unsigned_abs().into()), Type::Int4));
    "abs"(x: Int8) -> Int8 = Immediate(|_, a| integer(Some(a[0].int().unsigned_abs().into()), Type::Int8));
    "abs"(x: Numeric) -> Numeric = Immediate(|_, a| Ok(a[0].clone().max(a[0].numeric().negate().into())));
    "round"(x: Float8) -> Float8 = Immediate(|_, a| Ok(a[0].float().round_ties_even().into()));
    "round"(x: Numeric, scale: Int4 = "0") -> Numeric =
        Immediate(|_, a| a[0].numeric().round_to(a[1].int()).map(Value::from));
    "floor"(x: Float8) -> Float8 = Immediate(|_, a| Ok(a[0].float().floor().into()));
    "floor"(x: Numeric) -> Numeric = Immediate(|_, a| Ok(Value::Numeric(a[0].numeric().floor().into())));
    "ceil"(x: Float8) -> Float8 = Immediate(|_, a| Ok(a[0].float().ceil().into()));
    "ceil"(x: Numeric) -> Numeric =
        Immediate(|_, a| Ok(Value::Numeric((-a[0].numeric().negate().floor()).into())));
    "random"() -> Float8 = Immediate(random);
    "pg_size_pretty"(bytes: Numeric) -> Text = Immediate(|_, a| Ok(size_pretty(a[0].numeric()).into()));
    "pg_size_bytes"(size: Text) -> Int8 = Immediate(|_, a| size_bytes(a[0].text()?));

    "now"() -> Timestamp = Immediate(|c, _| Ok(c.transaction.started.into()));
    "current_timestamp"() -> Timestamp = Immediate(|c, _| Ok(c.transaction.started.into()));
    "clock_timestamp"() -> Timestamp = Immediate(|_, _| Ok(Value::Timestamp(SystemTime::now().into())));
    "extract"(field: Text, source: Timestamp) -> Numeric = Immediate(|_, a| epoch(a).map(Value::from));
    "extract"(field: Text, source: Interval) -> Numeric = Immediate(|_, a| epoch(a).map(Value::from));
    "date_part"(field: Text, source: Timestamp) -> Float8 = Immediate(|_, a| Ok(epoch(a)?.to_float().into()));
    "date_part"(field: Text, source: Interval) -> Float8 = Immediate(|_, a| Ok(epoch(a)?.to_float().into()));
    "pg_sleep"(seconds: Float8) -> Void = Waits(|c, a| Box::pin(sleep(c, a[0].float())));

    "-"(later: Timestamp, earlier: Timestamp) -> Interval =
        Immediate(|_, a| time::between(a[0].timestamp(), a[1].timestamp()).map(Value::from));
    "+"(time: Timestamp, span: Interval) -> Timestamp = Immediate(|_, a| shift(a[0].timestamp(), &a[1], 1.0));
    "-"(time: Timestamp, span: Interval) -> Timestamp = Immediate(|_, a| shift(a[0].timestamp(), &a[1], -1.0));
    "+"(left: Interval, right: Interval) -> Interval =
        Immediate(|_, a| time::sum(a[0].interval(), a[1].interval()).map(Value::from));
    "-"(left: Interval, right: Interval) -> Interval =
        Immediate(|_, a| time::sum(a[0].interval(), time::product(a[1].interval(), -1.0)?).map(Value::from));
    "*"(span: Interval, factor: Float8) -> Interval =
        Immediate(|_, a| time::product(a[0].interval(), a[1].float()).map(Value::from));
    "*"(factor: Float8, span: Interval) -> Interval =
        Immediate(|_, a| time::product(a[1].interval(), a[0].float()).map(Value::from));
}

fn random(_: &mut Context, _: &[Value]) -> PgResult<Value> {
    let bits = getrandom::u64().map_err(|error| {
        PgError::new(
            SqlState::INTERNAL_ERROR,
            format!("could not generate random values: {error}"),
        )
    })?;
    Ok(((bits >> 11) as f64 / (1u64 << 53) as f64).into())
}

fn size_pretty(size: Decimal) -> String {
    let bytes = size.truncate();
    if bytes.abs() < 10 * 1024 {
        return format!("{} bytes", String::from_utf8_lossy(&size.text()));
    }
    // Counting halves of each unit lets the last step round.
    let (mut halves, mut unit) = (bytes / 512, 1);
    while halves.abs() >= 20 * 1024 - 1 && unit + 1 < UNITS.len() {
        (halves, unit) = (halves / 1024, unit + 1);
    }
    format!("{} {}", (halves + halves.signum()) / 2, UNITS[unit])
}

fn size_bytes(text: &str) -> PgResult<Value> {
    let invalid = || {
        PgError::new(
            SqlState::INVALID_PARAMETER_VALUE,
            format!("invalid size: \"{text}\""),
        )
    };
    let number = text
        .trim()
        .trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let power = match &text.trim()[number.len()..] {
        "" | "b" | "B" => 0,
        unit => UNITS
            .iter()
            .position(|known| known.eq_ignore_ascii_case(unit))
            .ok_or_else(invalid)?,
    };
    let size = Decimal::parse(number.trim_end()).ok_or_else(invalid)??;
    integer(
        Some(size.times((1 << (10 * power)).into())?.round()),
        Type::Int8,
    )
}

fn epoch(args: &[Value]) -> PgResult<Decimal> {
    let field = args[0].text()?;
    if !field.eq_ignore_ascii_case("epoch") {
        return Err(unsupported(&format!("extracting \"{field}\"")).with_hint("Extract the epoch."));
    }
    let micros = match &args[1] {
        Value::Timestamp(time) => time.unix_micros().into(),
        span => time::total_micros(span.interval()),
    };
    Ok(Decimal::new(micros, SECOND.ilog10()))
}

fn shift(start: Timestamp, span: &Value, direction: f64) -> PgResult<Value> {
    time::after(start, time::product(span.interval(), direction)?).map(Value::from)
}

async fn sleep(context: &mut Context, seconds: f64) -> PgResult<Value> {
    let time = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
    tokio::select! {
        () = tokio::time::sleep(time) => Ok(Value::VOID),
        error = context.backend.interrupted() => Err(error),
    }
}
