//! The values of the TimeZone setting, and their offsets at a point in time.

use std::hash::{Hash, Hasher};

use jiff::tz::TimeZone;

use crate::Put;

const DAY: i64 = 86_400;

/// Looks up a named time zone, such as `Europe/Rome`, in any case. The caller supplies it, since
/// this crate reads no files.
pub type FindZone = fn(&str) -> Option<TimeZone>;

/// A value of the TimeZone setting, for printing times and for reading them.
#[derive(Clone, Debug)]
pub struct Zone {
    /// A fixed zone's abbreviation, or the name that `rules` were found under.
    name: String,
    /// A fixed zone's seconds east of Greenwich.
    offset: i32,
    rules: Option<TimeZone>,
}

impl Zone {
    pub fn utc() -> Zone {
        Zone::fixed("UTC", 0)
    }

    fn fixed(name: &str, offset: i32) -> Zone {
        Zone {
            name: name.into(),
            offset,
            rules: None,
        }
    }

    fn changing(name: String, rules: TimeZone) -> Zone {
        Zone {
            name,
            offset: 0,
            rules: Some(rules),
        }
    }

    /// Takes a number of hours, an interval, a name or a POSIX rule.
    pub fn parse(text: &str, find: FindZone) -> Option<Zone> {
        let upper = text.to_ascii_uppercase();
        if let "UTC" | "ETC/UTC" = upper.as_str() {
            return Some(Zone::utc());
        }
        if let Some(east) = numeric(&upper) {
            return east.map(Zone::numbered);
        }
        if let Some(rules) = find(text).filter(|rules| !rules.is_unknown()) {
            return Some(Zone::changing(upper, rules));
        }
        let (abbreviation, rest) = match upper.strip_prefix('<') {
            Some(quoted) => quoted.split_once('>')?,
            None => upper.split_at(upper.find(|c: char| c.is_ascii_digit() || "+-,".contains(c))?),
        };
        match clock(rest)? {
            (west, "") => Some(Zone::fixed(abbreviation, -west)),
            (_, summer) => {
                let dates = if summer.contains(',') {
                    ""
                } else {
                    ",M3.2.0,M11.1.0"
                };
                let rules = TimeZone::posix(&format!("{upper}{dates}")).ok()?;
                Some(Zone::changing(upper, rules))
            }
        }
    }

    /// The setting `text` as `SHOW` prints it, if it is valid.
    pub fn canonical(text: &str, find: FindZone) -> Option<String> {
        let (zone, upper) = (Zone::parse(text, find)?, text.to_ascii_uppercase());
        if numeric(&upper).is_some() {
            // A POSIX rule counts westwards.
            let (sign, digits) = (if zone.offset < 0 { '+' } else { '-' }, &zone.name[1..]);
            return Some(format!("<{}>{sign}{digits}", zone.name));
        }
        Some(match zone.rules.as_ref().and_then(TimeZone::iana_name) {
            Some(name) => name.to_owned(),
            None if upper == "ETC/UTC" => "Etc/UTC".to_owned(),
            None => upper,
        })
    }

    /// The seconds east of Greenwich when the clock shows `local`, in seconds since 1970. As in
    /// PostgreSQL, a time that comes twice is the second, and one that is skipped has the old offset.
    pub fn offset_at_local(&self, local: i64) -> i32 {
        let offset = |seconds| self.at(seconds, |east, _| east);
        let after = offset(local + DAY);
        match offset(local - i64::from(after)) == after {
            true => after,
            false => offset(local - DAY),
        }
    }

    /// What `abbreviation` stands for in this zone, if it is in use within half a year of `local`.
    pub fn offset_of(&self, abbreviation: &str, local: i64) -> Option<i32> {
        [0, -1, 1, -91, 91, -182, 182].into_iter().find_map(|days| {
            self.at(local + days * DAY, |east, own| {
                own.eq_ignore_ascii_case(abbreviation).then_some(east)
            })
        })
    }

    /// A fixed zone that is named after its offset.
    fn numbered(offset: i32) -> Zone {
        let mut name = Vec::new();
        put_offset(offset, &mut name);
        Zone::fixed(&String::from_utf8_lossy(&name), offset)
    }

    /// Calls `with` with the offset and abbreviation at `seconds` since 1970.
    #[inline]
    pub fn at<T>(&self, seconds: i64, with: impl FnOnce(i32, &str) -> T) -> T {
        /// After 400 years dates fall on the same weekdays again, and so do a zone's rules.
        const CYCLE: i64 = 146_097 * DAY;
        let Some(rules) = &self.rules else {
            return with(self.offset, &self.name);
        };
        // The zone library ends at the year 9999, PostgreSQL much later.
        let seconds = seconds.min(10 * CYCLE + seconds.rem_euclid(CYCLE));
        let time = jiff::Timestamp::from_second(seconds).unwrap_or(jiff::Timestamp::MIN);
        let info = rules.to_offset_info(time);
        with(info.offset().seconds(), info.abbreviation())
    }
}

impl PartialEq for Zone {
    fn eq(&self, other: &Zone) -> bool {
        (&self.name, self.offset, self.rules.is_some())
            == (&other.name, other.offset, other.rules.is_some())
    }
}

impl Eq for Zone {}

impl Hash for Zone {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.name, self.offset).hash(state);
    }
}

/// If `upper` is a number of hours or an interval, its seconds east, provided that it is valid.
fn numeric(upper: &str) -> Option<Option<i32>> {
    let seconds = match upper.strip_prefix("INTERVAL") {
        Some(quoted) => interval(quoted.trim_start()),
        None => Some(upper.trim_start().parse::<f64>().ok()? * 3600.0),
    };
    Some(
        seconds
            .filter(|seconds| seconds.abs() < 168.0 * 3600.0)
            .map(|seconds| seconds as i32),
    )
}

/// The seconds of `'h:m[:s]'`, or of quantities such as `'5 hours 30 min'`. A bare number is seconds.
fn interval(quoted: &str) -> Option<f64> {
    let mut rest = quoted.strip_prefix('\'')?.strip_suffix('\'')?.trim();
    if rest.contains(':') {
        return clock(rest)
            .filter(|(_, rest)| rest.is_empty())
            .map(|(seconds, _)| seconds.into());
    }
    let (mut total, is_letter) = (0.0, |c: char| c.is_ascii_alphabetic());
    loop {
        let (number, tail) = rest.split_at(rest.find(is_letter).unwrap_or(rest.len()));
        let (unit, tail) = tail.split_at(tail.find(|c| !is_letter(c)).unwrap_or(tail.len()));
        let length = match unit {
            "H" | "HR" | "HRS" | "HOUR" | "HOURS" => 3600.0,
            "M" | "MIN" | "MINS" | "MINUTE" | "MINUTES" => 60.0,
            "" | "S" | "SEC" | "SECS" | "SECOND" | "SECONDS" => 1.0,
            _ => return None,
        };
        (total, rest) = (total + length * number.trim().parse::<f64>().ok()?, tail);
        if rest.is_empty() {
            return Some(total);
        }
    }
}

/// Reads `[+-]h[:m[:s]]` as seconds, and returns what follows.
fn clock(text: &str) -> Option<(i32, &str)> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != ':');
    let (fields, rest) = unsigned.split_at(end.unwrap_or(unsigned.len()));
    let mut seconds = 0;
    for (field, (unit, max)) in fields.splitn(3, ':').zip([(3600, 167), (60, 59), (1, 60)]) {
        seconds += unit * field.parse::<i32>().ok().filter(|&value| value <= max)?;
    }
    Some((
        if text.starts_with('-') {
            -seconds
        } else {
            seconds
        },
        rest,
    ))
}

/// Appends `+hh[:mm[:ss]]`.
#[inline]
pub(crate) fn put_offset(east: i32, out: &mut Vec<u8>) {
    let seconds = u64::from(east.unsigned_abs());
    out.push(if east < 0 { b'-' } else { b'+' });
    out.put_padded(seconds / 3600, 2);
    if seconds % 3600 != 0 {
        out.push(b':');
        out.put_padded(seconds / 60 % 60, 2);
    }
    if seconds % 60 != 0 {
        out.push(b':');
        out.put_padded(seconds % 60, 2);
    }
}
