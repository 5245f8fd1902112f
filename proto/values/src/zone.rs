//! The values of the TimeZone setting, and their offsets at a point in time.

use std::hash::{Hash, Hasher};

use jiff::tz::TimeZone;

use crate::Put;

/// Looks up a named time zone, such as `Europe/Rome`, in any case. The caller supplies it, since
/// this crate reads no files.
pub type FindZone = fn(&str) -> Option<TimeZone>;

#[derive(Clone, Debug)]
pub(crate) struct Zone {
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
        if let Ok(hours) = text.parse::<f64>() {
            return (hours.abs() < 168.0).then(|| Zone::numbered((hours * 3600.0) as i32));
        }
        if let Some(quoted) = upper.strip_prefix("INTERVAL") {
            let (seconds, rest) = clock(quoted.trim_start().strip_prefix('\'')?)?;
            return (rest == "'").then(|| Zone::numbered(seconds));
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
        const CYCLE: i64 = 146_097 * 86_400;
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
