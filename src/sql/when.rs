//! Reads the ways in which an operator can name a point in history.

use jiff::civil::{Date, Time};
use jiff::tz::Offset;
use walrelay_values::Zone;
use walrelay_wire::{PgError, PgResult, SqlState, Timestamp};

use super::time;
use crate::logical::When;
use crate::settings::find_zone;

/// What a session reads times by.
pub struct Clock {
    /// Its TimeZone.
    pub zone: String,
    /// Whether its DateStyle has the day before the month.
    pub is_day_first: bool,
    pub now: Timestamp,
}

fn time_of_day(text: &str) -> Option<Time> {
    // An offset would be read and ignored.
    let is_plain = text.bytes().all(|byte| b"0123456789:.".contains(&byte));
    let padded = match text.find(':').filter(|_| is_plain)? {
        1 => format!("0{text}"),
        _ => text.to_owned(),
    };
    padded.parse().ok()
}

impl Clock {
    /// Reads an LSN, a date and time, a time of day, an age, `oldest` or `now`. A time of day is the
    /// last at which the clock showed that.
    pub fn parse(&self, text: &str) -> PgResult<When> {
        let text = text.trim();
        let latest = || {
            let (time, today) = (time_of_day(text)?, self.day_of(self.now)?);
            let at = self.on(today, time).filter(|&at| at <= self.now);
            at.or_else(|| self.on(today.yesterday().ok()?, time))
        };
        let when = match text {
            "oldest" => Some(When::Oldest),
            "now" => Some(When::Now),
            _ => (text.parse().ok().map(When::Position)).or_else(|| {
                (self
                    .date_and_time(text)
                    .or_else(latest)
                    .or_else(|| self.age(text)))
                .map(When::Time)
            }),
        };
        when.ok_or_else(|| {
            let message = format!("\"{text}\" is not a position, a time or an age");
            PgError::new(SqlState::INVALID_DATETIME_FORMAT, message).with_hint(
                "Examples are 0/16B3748, \"2026-03-01 14:05:00+01\", 14:05, 15min, oldest and now.",
            )
        })
    }

    /// Reads the end of a range. There a time of day is the first from the start on, or today's if the
    /// start has no time, so it can lie ahead.
    pub fn parse_end(&self, text: &str, start: When) -> PgResult<When> {
        let start = match start {
            When::Time(time) => Some(time),
            When::Now => Some(self.now),
            When::Oldest | When::Position(_) => None,
        };
        let first = || {
            let (time, day) = (
                time_of_day(text.trim())?,
                self.day_of(start.unwrap_or(self.now))?,
            );
            let at = self.on(day, time).filter(|&at| Some(at) >= start);
            at.or_else(|| self.on(day.tomorrow().ok()?, time))
        };
        first().map_or_else(|| self.parse(text), |at| Ok(When::Time(at)))
    }

    fn day_of(&self, time: Timestamp) -> Option<Date> {
        let seconds = time.unix_micros().div_euclid(time::SECOND);
        let east = Zone::parse(&self.zone, find_zone)?.at(seconds, |east, _| east);
        let local = jiff::Timestamp::from_second(seconds + i64::from(east)).ok()?;
        Some(Offset::UTC.to_datetime(local).date())
    }

    fn on(&self, day: Date, time: Time) -> Option<Timestamp> {
        time::parse_timestamp(&format!("{day} {time}"), &self.zone).ok()
    }

    /// Reads ISO 8601, and what PostgreSQL prints in any DateStyle.
    fn date_and_time(&self, text: &str) -> Option<Timestamp> {
        let slashed = if self.is_day_first {
            "%d/%m/%Y"
        } else {
            "%m/%d/%Y"
        };
        let in_other_style = || {
            let words: Vec<_> = text.split(' ').collect();
            let (date, formats, rest) = match &words[..] {
                [weekday, a, b, time, year, zone @ ..] => (
                    format!("{weekday} {a} {b} {year}"),
                    ["%a %b %d %Y", "%a %d %b %Y"],
                    [&[*time], zone].concat(),
                ),
                [date, rest @ ..] => (date.to_string(), [slashed, "%d.%m.%Y"], rest.to_vec()),
                [] => return None,
            };
            let date = formats
                .iter()
                .find_map(|format| Date::strptime(format, &date).ok())?;
            Some(format!("{date} {}", rest.join(" ")))
        };
        time::parse_timestamp(in_other_style().as_deref().unwrap_or(text), &self.zone).ok()
    }

    fn age(&self, text: &str) -> Option<Timestamp> {
        let span = time::parse_interval(text.strip_suffix("ago").unwrap_or(text)).ok()?;
        // A bare number has no unit, and digits with colons are a time of day.
        let has_unit = text.contains(|c: char| c.is_ascii_alphabetic());
        let micros = i64::try_from(time::total_micros(span)).ok();
        let micros = micros.filter(|&micros| micros >= 0 && has_unit)?;
        time::checked_timestamp(self.now.0.checked_sub(micros)?).ok()
    }
}

#[cfg(test)]
mod tests {
    use walrelay_wire::Lsn;

    use super::*;

    fn utc(text: &str) -> Timestamp {
        time::parse_timestamp(text, "UTC").unwrap()
    }

    /// It shows 21:00.
    fn clock(zone: &str) -> Clock {
        Clock {
            zone: zone.into(),
            is_day_first: false,
            now: utc("2026-03-01 12:00"),
        }
    }

    #[test]
    fn a_point_in_history_has_several_spellings() {
        for zone in ["Asia/Tokyo", "+9", "JST-9", "<+09>-09"] {
            let parse = |text| clock(zone).parse(text).ok();
            assert_eq!(parse("1/A0"), Some(When::Position(Lsn((1 << 32) + 0xA0))));
            assert_eq!(
                [parse("oldest"), parse(" now")],
                [Some(When::Oldest), Some(When::Now)]
            );
            for (text, expected) in [
                ("2026-03-01 11:30:00.25+01", "2026-03-01 10:30:00.25"),
                ("2026-03-01 11:30:00 +05:30", "2026-03-01 06:00"),
                ("2026-03-01T11:30:00Z", "2026-03-01 11:30"),
                ("2026-03-01 11:30 UTC", "2026-03-01 11:30"),
                ("2025-07-01 11:30:00.123 CEST", "2025-07-01 09:30:00.123"),
                ("2025-07-01 11:30 Europe/Paris", "2025-07-01 09:30"),
                ("2026-03-01 11:30", "2026-03-01 02:30"),
                ("2026-03-01", "2026-02-28 15:00"),
                ("02/01/2026 11:30:00 PST", "2026-02-01 19:30"),
                ("02.01.2026 11:30:00 +03", "2026-01-02 08:30"),
                ("Sun Mar 01 11:30:00.5 2026 CET", "2026-03-01 10:30:00.5"),
                ("Sun 01 Mar 11:30:00 2026 JST", "2026-03-01 02:30"),
                ("14:05", "2026-03-01 05:05"),
                ("9:05", "2026-03-01 00:05"),
                ("22:05:30", "2026-02-28 13:05:30"),
                ("15min", "2026-03-01 11:45"),
                ("1d 2h ago", "2026-02-28 10:00"),
            ] {
                assert_eq!(
                    parse(text),
                    Some(When::Time(utc(expected))),
                    "{text} in {zone}"
                );
            }
            for bad in [
                "",
                "15",
                "-5min",
                "25:00",
                "14:05+02",
                "1 month",
                "soon",
                "1e30d",
                "0/",
                "é:é",
                "2026-03-01 11:30 Nowhere",
                "2026-03-01T11:30[Europe/Paris]",
            ] {
                assert_eq!(parse(bad), None, "{bad}");
            }
        }
    }

    #[test]
    fn a_time_of_day_ends_a_range_after_its_start() {
        let clock = clock("Asia/Tokyo");
        for (start, end, expected) in [
            ("20:55", "21:05", "2026-03-01 12:05"),
            ("23:55", "0:05", "2026-02-28 15:05"),
            ("2026-02-20 10:00", "11:00", "2026-02-20 02:00"),
            ("now", "20:00", "2026-03-02 11:00"),
            ("oldest", "21:05", "2026-03-01 12:05"),
            ("oldest", "1h", "2026-03-01 11:00"),
        ] {
            let parsed = clock.parse_end(end, clock.parse(start).unwrap());
            assert_eq!(parsed, Ok(When::Time(utc(expected))), "{start} to {end}");
        }
    }
}
