//! The kinds of value that a setting can have: how each is read and printed.

use std::path::PathBuf;
use std::time::Duration;
use walrelay_wire::MAX_NAME_BYTES;

use super::invalid::Invalid;
use super::standby_names::StandbyNames;
use super::units::{BYTES, PLAIN, Unit};

pub trait Kind {
    type Value;

    fn parse(&self, text: &str) -> Result<Self::Value, Invalid>;
    fn show(&self, value: &Self::Value) -> String;

    fn unit(&self) -> Option<Unit> {
        None
    }

    /// The name that `pg_settings` has for the kind.
    fn vartype(&self) -> &'static str {
        self.unit().map_or("string", |_| "integer")
    }
}

/// A whole number between two bounds.
pub struct Count(pub i64, pub i64);

impl Kind for Count {
    type Value = usize;

    fn vartype(&self) -> &'static str {
        "integer"
    }

    fn parse(&self, text: &str) -> Result<usize, Invalid> {
        PLAIN.parse(text, self.0, self.1).map(|n| n as usize)
    }

    fn show(&self, value: &usize) -> String {
        value.to_string()
    }
}

/// Bytes, with bounds in the unit. A negative value survives the round trip for [`Or`] to see.
pub struct Size(pub Unit, pub i64, pub i64);

impl Kind for Size {
    type Value = u64;

    fn unit(&self) -> Option<Unit> {
        Some(self.0)
    }

    fn parse(&self, text: &str) -> Result<u64, Invalid> {
        self.0.parse(text, self.1, self.2).map(i64::cast_unsigned)
    }

    fn show(&self, value: &u64) -> String {
        self.0.show(value.cast_signed())
    }
}

/// A span of time, with bounds in the unit.
pub struct Time(pub Unit, pub i64, pub i64);

impl Kind for Time {
    type Value = Duration;

    fn unit(&self) -> Option<Unit> {
        Some(self.0)
    }

    fn parse(&self, text: &str) -> Result<Duration, Invalid> {
        let micros = self.0.parse(text, self.1, self.2)?;
        Ok(Duration::from_micros(micros as u64))
    }

    fn show(&self, value: &Duration) -> String {
        self.0.show(value.as_micros() as i64)
    }
}

pub struct SegmentBytes;

impl Kind for SegmentBytes {
    type Value = u64;

    fn unit(&self) -> Option<Unit> {
        Some(BYTES)
    }

    fn parse(&self, text: &str) -> Result<u64, Invalid> {
        let bytes = BYTES.parse(text, 1 << 20, 1 << 30)? as u64;
        let detail = "The WAL segment size must be a power of two between 1 MB and 1 GB.";
        Some(bytes)
            .filter(|bytes| bytes.is_power_of_two())
            .ok_or_else(|| Invalid::detail(detail))
    }

    fn show(&self, value: &u64) -> String {
        BYTES.show(*value as i64)
    }
}

/// Makes the kind `K` optional: the value that prints as the given text, such as `-1`, means
/// "none".
pub struct Or<K>(pub &'static str, pub K);

impl<K: Kind> Kind for Or<K> {
    type Value = Option<K::Value>;

    fn unit(&self) -> Option<Unit> {
        self.1.unit()
    }

    fn vartype(&self) -> &'static str {
        self.1.vartype()
    }

    fn parse(&self, text: &str) -> Result<Self::Value, Invalid> {
        if text.trim() == self.0 {
            return Ok(None);
        }
        Ok(Some(self.1.parse(text)?).filter(|value| self.1.show(value) != self.0))
    }

    fn show(&self, value: &Self::Value) -> String {
        match value {
            Some(value) => self.1.show(value),
            None => self.0.to_owned(),
        }
    }
}

/// Any unambiguous start of one of PostgreSQL's words for true or false.
pub fn parse_bool(text: &str) -> Option<bool> {
    let text = text.trim();
    let starts = |words: [&str; 4]| {
        let mut heads = words.iter().filter_map(|word| word.get(..text.len()));
        heads.any(|head| head.eq_ignore_ascii_case(text))
    };
    let yes = starts(["on", "true", "yes", "1"]);
    (yes != starts(["off", "false", "no", "0"])).then_some(yes)
}

pub struct Boolean;

impl Kind for Boolean {
    type Value = bool;

    fn vartype(&self) -> &'static str {
        "bool"
    }

    fn parse(&self, text: &str) -> Result<bool, Invalid> {
        parse_bool(text).ok_or(Invalid::NotBoolean)
    }

    fn show(&self, value: &bool) -> String {
        if *value { "on" } else { "off" }.to_owned()
    }
}

/// One of a list of words. The first word for a value is its name, and later ones are aliases.
pub struct Choice<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Kind for Choice<T> {
    type Value = T;

    fn vartype(&self) -> &'static str {
        "enum"
    }

    fn parse(&self, text: &str) -> Result<T, Invalid> {
        let mut words = self.0.iter();
        if let Some((_, value)) = words.find(|(word, _)| word.eq_ignore_ascii_case(text.trim())) {
            return Ok(*value);
        }
        let names = self.0.iter().filter(|(word, v)| self.show(v) == *word);
        let names = names.map(|(word, _)| *word).collect::<Vec<_>>().join(", ");
        Err(Invalid::Hint(format!("Available values: {names}.")))
    }

    fn show(&self, value: &T) -> String {
        let name = self.0.iter().find(|(_, named)| named == value);
        name.map_or("", |(word, _)| word).to_owned()
    }
}

pub struct FilePath;

impl Kind for FilePath {
    type Value = PathBuf;

    fn parse(&self, text: &str) -> Result<PathBuf, Invalid> {
        Ok(text.into())
    }

    fn show(&self, value: &PathBuf) -> String {
        value.display().to_string()
    }
}

/// Absolute paths, with commas between them.
pub struct Directories;

impl Kind for Directories {
    type Value = Vec<PathBuf>;

    fn parse(&self, text: &str) -> Result<Vec<PathBuf>, Invalid> {
        let names = text.split(',').map(|name| name.trim().trim_matches('"'));
        let paths = Vec::from_iter(names.filter(|name| !name.is_empty()).map(PathBuf::from));
        // libpq takes any other name for a host's.
        match paths.iter().all(|path| path.is_absolute()) {
            true => Ok(paths),
            false => Err(Invalid::detail("Each directory must begin with a slash.")),
        }
    }

    fn show(&self, value: &Vec<PathBuf>) -> String {
        Vec::from_iter(value.iter().map(|path| path.to_string_lossy())).join(", ")
    }
}

/// A file's permissions, in octal.
pub struct FileMode;

impl Kind for FileMode {
    type Value = u32;

    fn parse(&self, text: &str) -> Result<u32, Invalid> {
        // PostgreSQL reads 770 as decimal, which nobody means.
        let digits = text.trim().strip_prefix('0');
        let mode = digits.and_then(|_| u32::from_str_radix(text.trim(), 8).ok());
        let hint = "Write it in octal with a leading zero, such as \"0770\".";
        (mode.filter(|mode| *mode <= 0o777)).ok_or_else(|| Invalid::Hint(hint.into()))
    }

    fn show(&self, value: &u32) -> String {
        format!("{value:04o}")
    }
}

pub struct Word;

impl Kind for Word {
    type Value = String;

    fn parse(&self, text: &str) -> Result<String, Invalid> {
        Ok(text.trim().to_owned())
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }
}

pub struct SlotName;

impl Kind for SlotName {
    type Value = String;

    fn parse(&self, text: &str) -> Result<String, Invalid> {
        let name = text.trim();
        let allowed = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'_';
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(allowed) {
            return Err(Invalid::detail(
                "A replication slot's name has 1 to 63 lower case letters, numbers and underscores.",
            ));
        }
        Ok(name.to_owned())
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }
}

/// A slot's name, or the empty string.
pub struct OptionalSlotName;

impl Kind for OptionalSlotName {
    type Value = String;

    fn parse(&self, text: &str) -> Result<String, Invalid> {
        Ok(Or("", SlotName).parse(text)?.unwrap_or_default())
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }
}

/// A list of identifiers that name slots.
pub struct SlotNames;

impl Kind for SlotNames {
    type Value = Vec<String>;

    fn parse(&self, text: &str) -> Result<Vec<String>, Invalid> {
        if text.trim().is_empty() {
            return Ok(Vec::new());
        }
        let name = |item: &str| match item.strip_prefix('"').and_then(|s| s.strip_suffix('"')) {
            Some(quoted) => SlotName.parse(quoted),
            None => SlotName.parse(&item.to_ascii_lowercase()),
        };
        text.split(',').map(str::trim).map(name).collect()
    }

    fn show(&self, value: &Vec<String>) -> String {
        value.join(", ")
    }
}

pub struct Standbys;

impl Kind for Standbys {
    type Value = StandbyNames;

    fn parse(&self, text: &str) -> Result<StandbyNames, Invalid> {
        StandbyNames::parse(text)
    }

    fn show(&self, value: &StandbyNames) -> String {
        value.to_string()
    }
}

/// What a commit waits for. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SynchronousCommit {
    Off,
    /// The local flush.
    Local,
    /// The synchronous standbys' write.
    RemoteWrite,
    /// Their flush.
    On,
    /// Their replay.
    RemoteApply,
}

impl SynchronousCommit {
    pub(super) const NAMES: &[(&str, Self)] = &[
        ("local", Self::Local),
        ("remote_write", Self::RemoteWrite),
        ("remote_apply", Self::RemoteApply),
        ("on", Self::On),
        ("off", Self::Off),
        ("true", Self::On),
        ("false", Self::Off),
        ("yes", Self::On),
        ("no", Self::Off),
        ("1", Self::On),
        ("0", Self::Off),
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogLevel {
    Debug,
    Info,
    Warning,
    Error,
}

impl LogLevel {
    pub(super) const NAMES: &[(&str, Self)] = &[
        ("debug", Self::Debug),
        ("info", Self::Info),
        ("warning", Self::Warning),
        ("error", Self::Error),
        ("debug1", Self::Debug),
        ("notice", Self::Info),
        ("warn", Self::Warning),
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

impl LogFormat {
    pub(super) const NAMES: &[(&str, Self)] = &[("text", Self::Text), ("json", Self::Json)];
}
