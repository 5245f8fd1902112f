//! Arithmetic on times and intervals, and the reading of both from text.
//!
//! An interval in SQL never has months, and its days always have 24 hours.

use jiff::fmt::temporal::{Pieces, PiecesOffset};
use jiff::tz::Offset;
use walrelay_values::{Interval, Zone};
use walrelay_wire::{PgError, PgResult, SqlState, Timestamp};

use crate::settings::find_zone;

pub const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;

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

pub fn span(days: i32, micros: i64) -> Interval {
    let months = 0;
    Interval {
        micros,
        days,
        months,
    }
}

pub fn total_micros(span: Interval) -> i128 {
    i128::from(span.days) * i128::from(DAY) + i128::from(span.micros)
}

pub fn between(later: Timestamp, earlier: Timestamp) -> PgResult<Interval> {
    let micros = later.0.checked_sub(earlier.0);
    let micros = micros.ok_or_else(|| out_of_range("interval"))?;
    Ok(span((micros / DAY) as i32, micros % DAY))
}

pub fn after(start: Timestamp, span: Interval) -> PgResult<Timestamp> {
    let end = i64::try_from(i128::from(start.0) + total_micros(span));
    checked_timestamp(end.unwrap_or(i64::MAX))
}

pub fn sum(a: Interval, b: Interval) -> PgResult<Interval> {
    match (a.days.checked_add(b.days), a.micros.checked_add(b.micros)) {
        (Some(days), Some(micros)) => Ok(span(days, micros)),
        _ => Err(out_of_range("interval")),
    }
}

pub fn product(value: Interval, factor: f64) -> PgResult<Interval> {
    let days = f64::from(value.days) * factor;
    let micros = (value.micros as f64 * factor + days.fract() * DAY as f64).round_ties_even();
    if days.abs() < f64::from(i32::MAX) && micros.abs() < i64::MAX as f64 {
        return Ok(span(days as i32, micros as i64));
    }
    Err(out_of_range("interval"))
}

/// Reads quantities with units, such as `1 day 2.5h`, and `hours:minutes[:seconds]`.
pub fn parse_interval(text: &str) -> PgResult<Interval> {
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
        total = sum(total, product(part.0, part.1)?)?;
        rest = tail.trim_start();
        if rest.is_empty() {
            return Ok(total);
        }
    }
}

fn unit_length(unit: &str) -> Option<Interval> {
    let micros = match unit {
        "us" | "microsecond" | "microseconds" => 1,
        "ms" | "millisecond" | "milliseconds" => 1000,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
        "m" | "min" | "mins" | "minute" | "minutes" => 60 * SECOND,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600 * SECOND,
        "d" | "day" | "days" => return Some(span(1, 0)),
        "w" | "week" | "weeks" => return Some(span(7, 0)),
        _ => return None,
    };
    Some(span(0, micros))
}

/// Reads `[-]hours:minutes[:seconds]` as a unit (plus or minus one second) and a count of it.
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
    Some((span(0, sign), parts.sum::<Option<f64>>()?))
}

/// A time within PostgreSQL's range.
pub fn checked_timestamp(micros: i64) -> PgResult<Timestamp> {
    match (-211_813_488_000_000_000..9_223_371_331_200_000_000).contains(&micros) {
        true => Ok(Timestamp(micros)),
        false => Err(out_of_range("timestamp")),
    }
}

/// The commoner of PostgreSQL's default abbreviations, by their minutes east of Greenwich. Some are
/// also the names of zones, which unlike them have a summer time.
const ABBREVIATIONS: &[(i32, &[&str])] = &[
    (-600, &["HST"]),
    (-540, &["AKST"]),
    (-480, &["PST", "AKDT"]),
    (-420, &["MST", "PDT"]),
    (-360, &["CST", "MDT"]),
    (-300, &["EST", "CDT"]),
    (-240, &["AST", "EDT"]),
    (-180, &["ADT"]),
    (0, &["Z", "UTC", "GMT", "WET"]),
    (60, &["CET", "MET", "BST", "WAT"]),
    (120, &["EET", "CEST", "MEST", "SAST"]),
    (180, &["EEST", "EAT"]),
    (480, &["HKT", "AWST"]),
    (540, &["JST", "KST"]),
    (570, &["ACST"]),
    (600, &["AEST"]),
    (630, &["ACDT"]),
    (660, &["AEDT"]),
    (720, &["NZST"]),
    (780, &["NZDT"]),
];

/// The seconds east that `word` stands for behind the time `local`: an abbreviation of the session's
/// zone, a common one, or a zone's name.
fn offset_of(word: &str, local: i64, session: Option<Zone>) -> Option<i32> {
    let is_listed = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(word));
    let common = ABBREVIATIONS.iter().find(|(_, names)| is_listed(names));
    (session.and_then(|zone| zone.offset_of(word, local)))
        .or(common.map(|(minutes, _)| minutes * 60))
        .or_else(|| Some(Zone::parse(word, find_zone)?.offset_at_local(local)))
}

/// Reads ISO 8601, which a zone may follow as a word. A time that names none is in `zone`, a value
/// of the TimeZone setting.
pub fn parse_timestamp(text: &str, zone: &str) -> PgResult<Timestamp> {
    let read = || {
        let (stamp, word) = match text.trim().rsplit_once(' ') {
            Some((stamp, word)) if word.starts_with(char::is_alphabetic) => {
                (stamp.to_owned(), Some(word))
            }
            Some((stamp, offset)) if offset.starts_with(['+', '-']) => {
                (format!("{stamp}{offset}"), None)
            }
            _ => (text.trim().to_owned(), None),
        };
        // PostgreSQL has no zones in brackets, and here one would be ignored.
        let pieces = Pieces::parse(&stamp)
            .ok()
            .filter(|_| !stamp.contains('['))?;
        let clock = pieces.date().to_datetime(pieces.time().unwrap_or_default());
        let local = Offset::UTC.to_timestamp(clock).ok()?;
        let session = || Zone::parse(zone, find_zone);
        let east = match (pieces.offset(), word) {
            (Some(_), Some(_)) => return None,
            (Some(PiecesOffset::Numeric(numeric)), None) => numeric.offset().seconds(),
            (Some(_), None) => 0,
            (None, Some(word)) => offset_of(word, local.as_second(), session())?,
            (None, None) => session()?.offset_at_local(local.as_second()),
        };
        Some(local.as_microsecond() - i64::from(east) * SECOND)
    };
    let micros = read().ok_or_else(|| invalid("timestamp with time zone", text))?;
    Ok(Timestamp(micros - Timestamp(0).unix_micros()))
}
