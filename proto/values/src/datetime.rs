//! Dates, times and timestamps, in every DateStyle.

use crate::date_style::DateFormat;
use crate::zone::put_offset;
use crate::{OutputSettings, Put};

pub(crate) const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;
/// From 1970-01-01 to 2000-01-01.
const EPOCH_SECONDS: i64 = 946_684_800;

/// A day of the proleptic Gregorian calendar. The year before 1 is 0.
struct Date {
    year: i64,
    month: u64,
    day: u64,
}

impl Date {
    /// From days since 2000-01-01.
    #[inline]
    fn new(days: i64) -> Date {
        // Years that start in March end with their leap day, and 2000-03-01 starts a cycle of 400.
        let days = days - 60;
        let of_cycle = days.rem_euclid(146_097) as u64;
        let year = (of_cycle - of_cycle / 1460 + of_cycle / 36_524 - of_cycle / 146_096) / 365;
        let of_year = of_cycle - (365 * year + year / 4 - year / 100);
        let from_march = (5 * of_year + 2) / 153;
        Date {
            year: 2000 + 400 * days.div_euclid(146_097) + year as i64 + i64::from(from_march > 9),
            month: (from_march + 2) % 12 + 1,
            day: of_year - (153 * from_march + 2) / 5 + 1,
        }
    }

    #[inline]
    fn put(&self, settings: &OutputSettings, out: &mut Vec<u8>) {
        let (separator, day_first) = match settings.date_style.format {
            DateFormat::Iso => {
                self.put_year(out);
                for field in [self.month, self.day] {
                    out.push(b'-');
                    out.put_padded(field, 2);
                }
                return;
            }
            DateFormat::Sql => (b'/', settings.date_style.day_first()),
            DateFormat::German => (b'.', true),
            DateFormat::Postgres => (b'-', settings.date_style.day_first()),
        };
        for field in if day_first {
            [self.day, self.month]
        } else {
            [self.month, self.day]
        } {
            out.put_padded(field, 2);
            out.push(separator);
        }
        self.put_year(out);
    }

    /// `Sat Jan 01` or `Sat 01 Jan`.
    fn put_in_words(&self, days: i64, day_first: bool, out: &mut Vec<u8>) {
        let word = |words: &'static str, index: usize| &words[3 * index..][..3];
        let month = word(
            "JanFebMarAprMayJunJulAugSepOctNovDec",
            self.month as usize - 1,
        );
        out.put(word("SatSunMonTueWedThuFri", days.rem_euclid(7) as usize));
        out.push(b' ');
        if day_first {
            out.put_padded(self.day, 2);
            out.push(b' ');
            out.put(month);
        } else {
            out.put(month);
            out.push(b' ');
            out.put_padded(self.day, 2);
        }
    }

    #[inline]
    fn put_year(&self, out: &mut Vec<u8>) {
        out.put_padded(
            if self.year > 0 {
                self.year
            } else {
                1 - self.year
            } as u64,
            4,
        );
    }

    #[inline]
    fn put_era(&self, out: &mut Vec<u8>) {
        if self.year <= 0 {
            out.put(" BC");
        }
    }
}

pub(crate) fn date(days: i32, settings: &OutputSettings, out: &mut Vec<u8>) {
    match days {
        i32::MIN => out.put("-infinity"),
        i32::MAX => out.put("infinity"),
        _ => {
            let date = Date::new(days.into());
            date.put(settings, out);
            date.put_era(out);
        }
    }
}

/// Appends `h:mm:ss[.f]`, with at least `width` digits of hours.
#[inline]
pub(crate) fn put_clock(micros: u64, width: usize, out: &mut Vec<u8>) {
    const MINUTE: u64 = 60 * SECOND as u64;
    out.put_padded(micros / (60 * MINUTE), width);
    out.push(b':');
    out.put_padded(micros / MINUTE % 60, 2);
    out.push(b':');
    put_seconds(micros % MINUTE, 2, out);
}

/// Appends seconds, with as much of a fraction as they have.
#[inline]
pub(crate) fn put_seconds(micros: u64, width: usize, out: &mut Vec<u8>) {
    out.put_padded(micros / SECOND as u64, width);
    let fraction = micros % SECOND as u64;
    if fraction != 0 {
        out.push(b'.');
        out.put_padded(fraction, 6);
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

/// Appends a `timestamp`, given in microseconds since 2000-01-01.
pub fn timestamp(micros: i64, settings: &OutputSettings, out: &mut Vec<u8>) {
    put_timestamp(micros, None, settings, out);
}

/// Appends a `timestamptz`, given in microseconds since 2000-01-01 UTC.
pub fn timestamptz(micros: i64, settings: &OutputSettings, out: &mut Vec<u8>) {
    let seconds = micros.div_euclid(SECOND) + EPOCH_SECONDS;
    settings.zone.at(seconds, |east, abbreviation| {
        put_timestamp(micros, Some((east, abbreviation)), settings, out);
    });
}

#[inline]
fn put_timestamp(
    micros: i64,
    zone: Option<(i32, &str)>,
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) {
    /// PostgreSQL prints no more of an abbreviation.
    const MAX_ABBREVIATION: usize = 10;
    let local = match micros {
        i64::MIN => return out.put("-infinity"),
        i64::MAX => return out.put("infinity"),
        _ => micros.saturating_add(zone.map_or(0, |(east, _)| i64::from(east) * SECOND)),
    };
    let days = local.div_euclid(DAY);
    let date = Date::new(days);
    let in_words = settings.date_style.format == DateFormat::Postgres;
    if in_words {
        date.put_in_words(days, settings.date_style.day_first(), out);
    } else {
        date.put(settings, out);
    }
    out.push(b' ');
    put_clock(local.rem_euclid(DAY) as u64, 2, out);
    if in_words {
        out.push(b' ');
        date.put_year(out);
    }
    match zone {
        None => {}
        Some((east, _)) if settings.date_style.format == DateFormat::Iso => put_offset(east, out),
        Some((_, abbreviation)) => {
            out.push(b' ');
            out.extend(abbreviation.bytes().take(MAX_ABBREVIATION));
        }
    }
    date.put_era(out);
}
