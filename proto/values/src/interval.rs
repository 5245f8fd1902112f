//! Intervals, in every IntervalStyle.

use crate::datetime::{SECOND, put_clock, put_seconds};
use crate::settings::IntervalStyle;
use crate::{OutputSettings, Put};
use walrelay_wire::{PgVersion, Reader, Truncated};

/// PostgreSQL's `interval`. Each of its three parts has its own sign.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interval {
    pub micros: i64,
    pub days: i32,
    pub months: i32,
}

const MINUTE: i64 = 60 * SECOND;

impl Interval {
    pub(crate) fn read(mut stored: Reader<'_>) -> Result<Interval, Truncated> {
        Ok(Interval {
            micros: stored.i64()?,
            days: stored.i32()?,
            months: stored.i32()?,
        })
    }

    /// Years, months, days, hours and minutes.
    fn fields(self) -> [i64; 5] {
        let (months, minutes) = (i64::from(self.months), self.micros / MINUTE);
        [
            months / 12,
            months % 12,
            self.days.into(),
            minutes / 60,
            minutes % 60,
        ]
    }
}

pub fn interval(value: Interval, settings: &OutputSettings, out: &mut Vec<u8>) {
    if settings.version >= PgVersion::V17 {
        match (value.micros, value.days, value.months) {
            (i64::MIN, i32::MIN, i32::MIN) => return out.put("-infinity"),
            (i64::MAX, i32::MAX, i32::MAX) => return out.put("infinity"),
            _ => {}
        }
    }
    match settings.interval_style {
        IntervalStyle::Postgres => postgres(value, out),
        IntervalStyle::Verbose => verbose(value, out),
        IntervalStyle::SqlStandard => sql_standard(value, out),
        IntervalStyle::Iso8601 => iso_8601(value, out),
    }
}

fn put_count(count: i64, unit: &str, out: &mut Vec<u8>) {
    out.put_decimal(count);
    out.put(unit);
    if count != 1 {
        out.push(b's');
    }
}

/// `1 year -2 days +03:04:05`
fn postgres(value: Interval, out: &mut Vec<u8>) {
    let separator = |previous: i64, next: i64| match previous {
        0 => "",
        ..0 if next > 0 => " +",
        _ => " ",
    };
    let mut previous = 0;
    for (count, unit) in value.fields().into_iter().zip([" year", " mon", " day"]) {
        if count != 0 {
            out.put(separator(previous, count));
            put_count(count, unit, out);
            previous = count;
        }
    }
    if previous == 0 || value.micros != 0 {
        out.put(separator(previous, value.micros));
        out.put(if value.micros < 0 { "-" } else { "" });
        put_clock(value.micros.unsigned_abs(), 2, out);
    }
}

/// `@ 1 year -2 days 3 hours ago`, where "ago" reverses every sign.
fn verbose(value: Interval, out: &mut Vec<u8>) {
    let (fields, seconds) = (value.fields(), value.micros % MINUTE);
    let Some(first) = fields.into_iter().chain([seconds]).find(|&n| n != 0) else {
        return out.put("@ 0");
    };
    out.push(b'@');
    for (count, unit) in fields
        .into_iter()
        .zip([" year", " mon", " day", " hour", " min"])
    {
        if count != 0 {
            out.push(b' ');
            put_count(count * first.signum(), unit, out);
        }
    }
    if seconds != 0 {
        out.put(if seconds.signum() == first.signum() {
            " "
        } else {
            " -"
        });
        put_seconds(seconds.unsigned_abs(), 1, out);
        out.put(if seconds.abs() == SECOND {
            " sec"
        } else {
            " secs"
        });
    }
    if first < 0 {
        out.put(" ago");
    }
}

/// `-1-2` or `-3 4:05:06`, and with a sign for each part if the standard has no such interval.
fn sql_standard(value: Interval, out: &mut Vec<u8>) {
    let Interval {
        micros,
        days,
        months,
    } = value;
    let parts = [months.into(), days.into(), micros];
    let (negative, positive) = (parts.iter().any(|&n| n < 0), parts.iter().any(|&n| n > 0));
    let put_months = |out: &mut Vec<u8>| {
        out.put_decimal(months.unsigned_abs() / 12);
        out.push(b'-');
        out.put_decimal(months.unsigned_abs() % 12);
    };
    if !negative && !positive {
        out.push(b'0');
    } else if (negative && positive) || (months != 0 && (days != 0 || micros != 0)) {
        out.put(if months < 0 { "-" } else { "+" });
        put_months(out);
        out.put(if days < 0 { " -" } else { " +" });
        out.put_decimal(days.unsigned_abs());
        out.put(if micros < 0 { " -" } else { " +" });
        put_clock(micros.unsigned_abs(), 1, out);
    } else {
        out.put(if negative { "-" } else { "" });
        if months != 0 {
            return put_months(out);
        }
        if days != 0 {
            out.put_decimal(days.unsigned_abs());
            out.push(b' ');
        }
        put_clock(micros.unsigned_abs(), 1, out);
    }
}

/// `P1Y2M-3DT4H5M6S`
fn iso_8601(value: Interval, out: &mut Vec<u8>) {
    if value == Interval::default() {
        return out.put("PT0S");
    }
    out.push(b'P');
    for (count, unit) in value.fields().into_iter().zip(*b"YMDHM") {
        if unit == b'H' && value.micros != 0 {
            out.push(b'T');
        }
        if count != 0 {
            out.put_decimal(count);
            out.push(unit);
        }
    }
    let seconds = value.micros % MINUTE;
    if seconds != 0 {
        out.put(if seconds < 0 { "-" } else { "" });
        put_seconds(seconds.unsigned_abs(), 1, out);
        out.push(b'S');
    }
}
