//! Intervals, and the reading of times and intervals from text.

use jiff::fmt::temporal::{Pieces, PiecesOffset};
use jiff::tz::TimeZone;
use walrelay_wire::{PgError, PgResult, SqlState, Timestamp};

pub const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;

/// A span of time. There are no months, and a day always has 24 hours.
#[derive(Clone, Copy, Debug, Default)]
pub struct Interval {
    pub days: i32,
    pub micros: i64,
}

pub fn out_of_range(what: &str) -> PgError {
    PgError::new(
        SqlState::DATETIME_FIELD_OVERFLOW,
        format!("{what} out of range"),
    )
}

pub fn no_months() -> PgError {
    super::unsupported("an interval with months or years")
}

fn invalid(ty: &str, text: &str) -> PgError {
    let message = format!("invalid input syntax for type {ty}: \"{text}\"");
    PgError::new(SqlState::INVALID_DATETIME_FORMAT, message)
}

impl Interval {
    pub fn from_micros(micros: i64) -> Interval {
        Interval { days: 0, micros }
    }

    pub fn total_micros(self) -> i128 {
        i128::from(self.days) * i128::from(DAY) + i128::from(self.micros)
    }

    pub fn between(later: Timestamp, earlier: Timestamp) -> PgResult<Interval> {
        let micros = later
            .0
            .checked_sub(earlier.0)
            .ok_or_else(|| out_of_range("interval"))?;
        Ok(Interval {
            days: (micros / DAY) as i32,
            micros: micros % DAY,
        })
    }

    pub fn after(self, start: Timestamp) -> PgResult<Timestamp> {
        let end = i64::try_from(i128::from(start.0) + self.total_micros());
        checked_timestamp(end.unwrap_or(i64::MAX))
    }

    pub fn plus(self, other: Interval) -> PgResult<Interval> {
        let sum = self
            .days
            .checked_add(other.days)
            .zip(self.micros.checked_add(other.micros));
        let (days, micros) = sum.ok_or_else(|| out_of_range("interval"))?;
        Ok(Interval { days, micros })
    }

    pub fn times(self, factor: f64) -> PgResult<Interval> {
        let days = f64::from(self.days) * factor;
        let micros = (self.micros as f64 * factor + days.fract() * DAY as f64).round_ties_even();
        if days.abs() < f64::from(i32::MAX) && micros.abs() < i64::MAX as f64 {
            return Ok(Interval {
                days: days as i32,
                micros: micros as i64,
            });
        }
        Err(out_of_range("interval"))
    }

    /// Reads quantities with units, such as `1 day 2.5h`, and `hours:minutes[:seconds]`.
    pub fn parse(text: &str) -> PgResult<Interval> {
        let invalid = || invalid("interval", text);
        let (mut total, mut rest) = (Interval::default(), text.trim());
        loop {
            let (number, tail) = rest.split_at(
                rest.find(|c| !"0123456789+-.:".contains(c))
                    .unwrap_or(rest.len()),
            );
            let tail = tail.trim_start();
            let (unit, tail) = tail.split_at(
                tail.find(|c: char| !c.is_ascii_alphabetic())
                    .unwrap_or(tail.len()),
            );
            let part = match unit.to_ascii_lowercase().as_str() {
                "" if number.contains(':') => clock(number).ok_or_else(invalid)?,
                "mon" | "mons" | "month" | "months" | "y" | "year" | "years" => {
                    return Err(no_months());
                }
                unit => (unit_length(unit).zip(number.parse().ok())).ok_or_else(invalid)?,
            };
            total = total.plus(part.0.times(part.1)?)?;
            rest = tail.trim_start();
            if rest.is_empty() {
                return Ok(total);
            }
        }
    }
}

fn unit_length(unit: &str) -> Option<Interval> {
    Some(Interval::from_micros(match unit {
        "us" | "microsecond" | "microseconds" => 1,
        "ms" | "millisecond" | "milliseconds" => 1000,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
        "m" | "min" | "mins" | "minute" | "minutes" => 60 * SECOND,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600 * SECOND,
        "d" | "day" | "days" => return Some(Interval { days: 1, micros: 0 }),
        "w" | "week" | "weeks" => return Some(Interval { days: 7, micros: 0 }),
        _ => return None,
    }))
}

/// A second, and how many of them `[-]hours:minutes[:seconds]` is.
fn clock(text: &str) -> Option<(Interval, f64)> {
    let mut units = [3600.0, 60.0, 1.0].into_iter();
    let parts = text
        .split(':')
        .map(|part| Some(part.parse::<f64>().ok()?.abs() * units.next()?));
    let sign = if text.starts_with('-') {
        -SECOND
    } else {
        SECOND
    };
    Some((Interval::from_micros(sign), parts.sum::<Option<f64>>()?))
}

/// A time within PostgreSQL's range.
pub fn checked_timestamp(micros: i64) -> PgResult<Timestamp> {
    match (-211_813_488_000_000_000..9_223_371_331_200_000_000).contains(&micros) {
        true => Ok(Timestamp(micros)),
        false => Err(out_of_range("timestamp")),
    }
}

/// Reads ISO 8601. A time without an offset is in `zone`.
pub fn parse_timestamp(text: &str, zone: &str) -> PgResult<Timestamp> {
    let read = || {
        let pieces = Pieces::parse(text.trim()).ok()?;
        let zone = match pieces.offset() {
            Some(PiecesOffset::Numeric(numeric)) => TimeZone::fixed(numeric.offset()),
            Some(_) => TimeZone::UTC,
            None => TimeZone::get(zone).ok()?,
        };
        zone.to_timestamp(pieces.date().to_datetime(pieces.time().unwrap_or_default()))
            .ok()
    };
    let time = read().ok_or_else(|| invalid("timestamp with time zone", text))?;
    Ok(Timestamp(
        time.as_microsecond() - Timestamp(0).unix_micros(),
    ))
}
