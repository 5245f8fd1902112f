//! Whole numbers with PostgreSQL's units of memory and time.

use super::invalid::Invalid;

/// The largest value of an integer setting, in its own unit.
pub const MAX: i64 = i32::MAX as i64;

/// Suffixes and their worth in bytes or microseconds, largest first.
type Suffixes = &'static [(&'static str, i64)];

const MEMORY: Suffixes = &[
    ("TB", 1 << 40),
    ("GB", 1 << 30),
    ("MB", 1 << 20),
    ("kB", 1 << 10),
    ("B", 1),
];
const TIME: Suffixes = &[
    ("d", 86_400_000_000),
    ("h", 3_600_000_000),
    ("min", 60_000_000),
    ("s", 1_000_000),
    ("ms", 1000),
    ("us", 1),
];

/// What a bare number counts. Values are rounded to a whole number of it.
#[derive(Clone, Copy)]
pub struct Unit {
    label: &'static str,
    worth: i64,
    suffixes: Suffixes,
}

pub const PLAIN: Unit = Unit::new("", 1, &[]);
pub const BYTES: Unit = Unit::new(" B", 1, MEMORY);
pub const KB: Unit = Unit::new(" kB", 1 << 10, MEMORY);
pub const BLOCKS: Unit = Unit::new(" 8kB", 8 << 10, MEMORY);
pub const MB: Unit = Unit::new(" MB", 1 << 20, MEMORY);
pub const MICROSECONDS: Unit = Unit::new(" us", 1, TIME);
pub const MS: Unit = Unit::new(" ms", 1000, TIME);
pub const SECONDS: Unit = Unit::new(" s", 1_000_000, TIME);

impl Unit {
    const fn new(label: &'static str, worth: i64, suffixes: Suffixes) -> Unit {
        Unit {
            label,
            worth,
            suffixes,
        }
    }

    /// Reads between `min` and `max` of this unit, and returns bytes, microseconds or a count.
    pub fn parse(self, text: &str, min: i64, max: i64) -> Result<i64, Invalid> {
        let text = text.trim();
        let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let suffix = &text[digits.len()..];
        let number: f64 = digits.trim_end().parse().map_err(|_| Invalid::Syntax)?;
        let worth = match self.suffix(suffix) {
            Some(worth) => worth,
            None if self.suffixes.is_empty() => return Err(Invalid::Syntax),
            None => return Err(Invalid::Hint(self.valid_suffixes())),
        };
        let count = (number * worth as f64 / self.worth as f64).round_ties_even();
        if count.is_nan() || count.abs() > MAX as f64 {
            return Err(Invalid::Hint("Value exceeds integer range.".into()));
        }
        let count = count as i64;
        if !(min..=max).contains(&count) {
            let label = self.label;
            return Err(Invalid::Range {
                value: format!("{count}{label}"),
                range: format!("{min}{label} .. {max}{label}"),
            });
        }
        Ok(count * self.worth)
    }

    pub fn name(self) -> &'static str {
        self.label.trim_start()
    }

    /// `text` as a number of this unit, with no suffix.
    pub fn bare(self, text: &str) -> Option<String> {
        let value = self.parse(text, -MAX, MAX).ok()?;
        Some((value / self.worth).to_string())
    }

    fn suffix(self, text: &str) -> Option<i64> {
        if text.is_empty() {
            return Some(self.worth);
        }
        let found = |(suffix, _): &&(&str, i64)| suffix.eq_ignore_ascii_case(text);
        self.suffixes.iter().find(found).map(|(_, worth)| *worth)
    }

    fn valid_suffixes(self) -> String {
        let quoted = |(suffix, _): &(&str, i64)| format!("\"{suffix}\"");
        let smaller: Vec<_> = self.suffixes[1..].iter().rev().map(quoted).collect();
        let (smaller, largest) = (smaller.join(", "), quoted(&self.suffixes[0]));
        format!("Valid units for this parameter are {smaller}, and {largest}.")
    }

    /// Writes what [`Unit::parse`] returned, with the largest suffix that loses nothing.
    pub fn show(self, value: i64) -> String {
        match self.suffixes.iter().find(|(_, worth)| value % worth == 0) {
            Some((suffix, worth)) if value > 0 => format!("{}{suffix}", value / worth),
            _ => (value / self.worth).to_string(),
        }
    }
}
