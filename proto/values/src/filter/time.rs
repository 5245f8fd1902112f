//! Casts, comparisons and arithmetic among dates, times and intervals.
//!
//! Arithmetic and fields cover the years 1 to 9999. The rest, where versions of PostgreSQL differ,
//! is left to the upstream.

use jiff::civil::{DateTime, Time};
use jiff::{SignedDuration, Span};

use super::function::Partial;
use super::value::Value;
use crate::datetime::SECOND;
use crate::{Interval, Numeric};
use walrelay_wire::Reader;

const DAY: i64 = 86_400 * SECOND;
const EPOCH: DateTime = jiff::civil::datetime(2000, 1, 1, 0, 0, 0, 0);

pub(super) fn find(oid: u32) -> Option<Partial> {
    Some(match oid {
        // timestamp(date), date(timestamp) and time(timestamp)
        2024 => Partial::One(midnight),
        2029 => Partial::One(|micros| {
            Some(Value::Integer(match micros.integer()? {
                i64::MIN => i32::MIN.into(),
                i64::MAX => i32::MAX.into(),
                micros => micros.div_euclid(DAY),
            }))
        }),
        1316 => Partial::One(|micros| {
            civil(micros).and(Some(Value::Integer(micros.integer()?.rem_euclid(DAY))))
        }),
        // date - date, and date plus or minus days
        1140 => Partial::Two(|a, b| Some(Value::Integer(days(a)? - days(b)?))),
        1141 => Partial::Two(|date, n| add_days(date, n.integer()?)),
        1142 => Partial::Two(|date, n| add_days(date, -n.integer()?)),
        // timestamp and date, plus or minus an interval
        2032 => Partial::Two(|micros, span| add(micros, span, 1)),
        2033 => Partial::Two(|micros, span| add(micros, span, -1)),
        2071 => Partial::Two(|date, span| add(&midnight(date)?, span, 1)),
        2072 => Partial::Two(|date, span| add(&midnight(date)?, span, -1)),
        1188 | 2031 => Partial::Two(difference),
        // AT TIME ZONE
        1159 | 2069 => Partial::Two(|zone, micros| {
            let is_utc = zone.bytes()?.eq_ignore_ascii_case(b"UTC");
            micros.integer().filter(|_| is_utc).map(Value::Integer)
        }),
        2020 => Partial::Two(truncate),
        // extract and date_part
        6202 => Partial::Two(|unit, micros| numeric(field(unit, micros, true)?)),
        6199 => Partial::Two(|unit, date| numeric(field(unit, &midnight(date)?, false)?)),
        2021 => Partial::Two(|unit, micros| float(field(unit, micros, true)?)),
        1384 => Partial::Two(|unit, date| float(field(unit, &midnight(date)?, true)?)),
        _ => return None,
    })
}

/// Where a date's midnight lies among timestamps. A date can be past the last finite one.
pub(super) fn date_rank(days: i64) -> i64 {
    match i32::try_from(days) {
        Ok(i32::MIN) => i64::MIN,
        Ok(i32::MAX) => i64::MAX,
        _ => days.saturating_mul(DAY).min(i64::MAX - 1),
    }
}

/// The length by which intervals are compared, in which a month has 30 days.
pub(super) fn interval_rank(stored: &[u8]) -> Option<i128> {
    let span = Interval::read(Reader::new(stored)).ok()?;
    let days = i128::from(span.months) * 30 + i128::from(span.days);
    Some(days * i128::from(DAY) + i128::from(span.micros))
}

fn civil(micros: &Value<'_>) -> Option<DateTime> {
    let moment = EPOCH.checked_add(SignedDuration::from_micros(micros.integer()?));
    moment.ok().filter(|moment| moment.year() >= 1)
}

fn timestamp(moment: DateTime) -> Option<Value<'static>> {
    let micros = moment.duration_since(EPOCH).as_micros() as i64;
    (moment.year() >= 1).then_some(Value::Integer(micros))
}

fn midnight(date: &Value<'_>) -> Option<Value<'static>> {
    let micros = Value::Integer(date_rank(date.integer()?));
    let is_infinite = matches!(micros, Value::Integer(i64::MIN | i64::MAX));
    (is_infinite || civil(&micros).is_some()).then_some(micros)
}

fn days(date: &Value<'_>) -> Option<i64> {
    civil(&midnight(date)?).and(date.integer())
}

fn add_days(date: &Value<'_>, count: i64) -> Option<Value<'static>> {
    days(&Value::Integer(days(date)? + count)).map(Value::Integer)
}

/// Adds months, then days, then the time, as PostgreSQL does.
fn add(micros: &Value<'_>, span: &Value<'_>, sign: i64) -> Option<Value<'static>> {
    let span = Interval::read(Reader::new(span.bytes()?)).ok()?;
    let months = Span::new().try_months(sign * i64::from(span.months)).ok()?;
    let days = Span::new().try_days(sign * i64::from(span.days)).ok()?;
    let time = SignedDuration::from_micros(span.micros.checked_mul(sign)?);
    let moved = civil(micros)?
        .checked_add(months)
        .ok()
        .filter(|moved| moved.year() >= 1)?;
    let moved = moved
        .checked_add(days)
        .ok()
        .filter(|moved| moved.year() >= 1)?;
    timestamp(moved.checked_add(time).ok()?)
}

fn difference(a: &Value<'_>, b: &Value<'_>) -> Option<Value<'static>> {
    let micros = civil(a)?.duration_since(civil(b)?).as_micros() as i64;
    let (time, days) = ((micros % DAY).to_le_bytes(), (micros / DAY) as i32);
    Some(Value::Bytes(
        [&time[..], &days.to_le_bytes(), &[0; 4]].concat().into(),
    ))
}

fn truncate(unit: &Value<'_>, micros: &Value<'_>) -> Option<Value<'static>> {
    let (date, micros) = (civil(micros)?.date(), micros.integer()?);
    let step = match &*unit.bytes()?.to_ascii_lowercase() {
        b"year" => return timestamp(date.first_of_year().to_datetime(Time::midnight())),
        b"month" => return timestamp(date.first_of_month().to_datetime(Time::midnight())),
        b"day" => DAY,
        b"hour" => 3600 * SECOND,
        b"minute" => 60 * SECOND,
        b"second" => SECOND,
        _ => return None,
    };
    Some(Value::Integer(micros - micros.rem_euclid(step)))
}

fn field(unit: &Value<'_>, micros: &Value<'_>, has_time: bool) -> Option<i16> {
    let moment = civil(micros)?;
    Some(match &*unit.bytes()?.to_ascii_lowercase() {
        b"year" => moment.year(),
        b"quarter" => ((moment.month() + 2) / 3).into(),
        b"month" => moment.month().into(),
        b"day" => moment.day().into(),
        b"doy" => moment.day_of_year(),
        b"dow" => moment.weekday().to_sunday_zero_offset().into(),
        b"isodow" => moment.weekday().to_monday_one_offset().into(),
        b"hour" if has_time => moment.hour().into(),
        b"minute" if has_time => moment.minute().into(),
        _ => return None,
    })
}

fn numeric(field: i16) -> Option<Value<'static>> {
    Some(Value::Bytes(Numeric::store(field.into(), 0).into()))
}

fn float(field: i16) -> Option<Value<'static>> {
    Some(Value::Float(field.into()))
}
