//! Settings: what they are, where their values come from, and each connection's view of them.
//!
//! One table drives parsing, `SHOW`, `-c`, the environment, the settings file and `ALTER SYSTEM`.
//! [`Settings`] is an immutable snapshot of it, [`SharedSettings`] hands out the newest snapshot,
//! and [`SessionSettings`] lays one connection's `SET`s over that.

mod archive_url;
mod client;
mod file;
mod invalid;
mod kinds;
mod restore_command;
mod session;
mod shared;
mod standby_names;
mod standby_slots;
mod table;
mod units;
mod zones;

use std::collections::BTreeMap;

pub use archive_url::ArchiveUrl;
pub use file::{FLAGS, Flag, apply_text, fault, read_flags, read_text, read_text_lossy};
pub use kinds::{LogFormat, LogLevel, SynchronousCommit, parse_bool};
pub use restore_command::RestoreCommand;
pub use session::{Savepoint, ServerFacts, SessionSettings};
pub use shared::{Altered, AlteredStore, SettingSources, SharedSettings};
pub use standby_names::{Method, StandbyNames};
pub use standby_slots::StandbySlots;
pub use table::{SETTINGS, Settings};
use walrelay_wire::{PgError, PgResult, SqlState};
pub use zones::find_zone;

/// When a new value takes effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// At the next start.
    Start,
    /// At a reload.
    Reload,
    /// At a reload, or for one connection with `SET`.
    Session,
}

/// A row of the table.
pub struct Setting {
    pub name: &'static str,
    pub default: &'static str,
    pub scope: Scope,
    description: &'static str,
    unit: fn() -> Option<units::Unit>,
    vartype: fn() -> &'static str,
    parse: fn(&mut Settings, &str) -> Result<(), invalid::Invalid>,
    show: fn(&Settings) -> String,
    copy: fn(&mut Settings, &Settings),
}

impl Setting {
    /// The setting called `name`, in any letter case.
    pub fn find(name: &str) -> Option<&'static Setting> {
        SETTINGS.iter().find(|s| s.name.eq_ignore_ascii_case(name))
    }

    /// Like [`Setting::find`], with an error that suggests the nearest name.
    pub fn require(name: &str) -> PgResult<&'static Setting> {
        Setting::find(name).ok_or_else(|| {
            let error = unrecognized(name, SETTINGS.iter().map(|s| s.name));
            match FLAGS.iter().find(|flag| flag.eq_ignore_ascii_case(name)) {
                Some(flag) => error.with_hint(format!(
                    "It is a flag: pass --{} to \"walrelay serve\", or put it in the settings file.",
                    flag.replace('_', "-")
                )),
                None => error,
            }
        })
    }

    pub fn description(&self) -> &'static str {
        self.description.trim()
    }

    /// The value in `settings`, as `SHOW` prints it.
    pub fn show(&self, settings: &Settings) -> String {
        (self.show)(settings)
    }

    /// Refuses `ALTER SYSTEM` a setting that would let a client run programs as the relay's user.
    fn check_alterable(&self) -> PgResult<()> {
        if self.name != "restore_command" {
            return Ok(());
        }
        let message = format!("parameter \"{}\" cannot be changed", self.name);
        let error = PgError::new(SqlState::CANT_CHANGE_RUNTIME_PARAM, message);
        Err(error.with_hint("Set it in the settings file, the environment or with -c."))
    }

    fn assign(&self, settings: &mut Settings, text: &str) -> PgResult<()> {
        (self.parse)(settings, text).map_err(|invalid| invalid.explain(self.name, text))
    }
}

impl Settings {
    /// Gives the setting called `name` the value written in `text`.
    pub fn set(&mut self, name: &str, text: &str) -> PgResult<()> {
        Setting::require(name)?.assign(self, text)
    }

    /// The values that are not the defaults, as `SHOW` prints them, by the settings' names.
    pub fn unlike_defaults(&self) -> BTreeMap<&'static str, String> {
        let values = SETTINGS.iter().map(|setting| (setting, setting.show(self)));
        let unlike = values.filter(|(setting, value)| value != setting.default);
        BTreeMap::from_iter(unlike.map(|(setting, value)| (setting.name, value)))
    }
}

/// The one of `known` that `name` is most likely a mistyping of.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // No name is this long, and comparing costs the product of the lengths.
    if name.len() > 64 {
        return None;
    }
    let name = name.to_ascii_lowercase();
    let likeness = |known: &str| {
        let known = known.to_ascii_lowercase();
        let part = name.len() >= 6 && known.contains(&name);
        let floor = if part { 0.6 } else { 0.0 };
        strsim::normalized_damerau_levenshtein(&name, &known).max(floor)
    };
    known
        .into_iter()
        .map(|known| (likeness(known), known))
        .filter(|(likeness, _)| *likeness >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, known)| known)
}

fn unrecognized<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> PgError {
    let message = format!("unrecognized configuration parameter \"{name}\"");
    let error = PgError::new(SqlState::UNDEFINED_OBJECT, message);
    match nearest(name, known) {
        Some(known) => error.with_hint(format!("Did you mean \"{known}\"?")),
        None => error,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn shown(name: &str, text: &str) -> PgResult<String> {
        let mut settings = Settings::default();
        settings.set(name, text)?;
        Ok(Setting::require(name)?.show(&settings))
    }

    #[test]
    fn every_default_is_written_as_show_prints_it() {
        for setting in SETTINGS {
            assert_eq!(setting.show(&Settings::default()), setting.default);
        }
    }

    #[test]
    fn values_read_and_print_as_in_postgresql() {
        for (name, text, expected) in [
            ("wal_sender_timeout", "60000", "1min"),
            ("wal_sender_timeout", " 1.5 s ", "1500ms"),
            ("wal_sender_timeout", "0", "0"),
            ("WAL_KEEP_SIZE", "2048", "2GB"),
            ("wal_keep_size", "1gb", "1GB"),
            ("wal_keep_size", "1500kB", "1MB"),
            ("wal_writer_flush_after", "2", "16kB"),
            ("max_slot_wal_keep_size", "-1", "-1"),
            ("max_slot_wal_keep_size", "0", "0"),
            ("checkpoint_timeout", "1d", "1d"),
            ("synchronous_commit", "FALSE", "off"),
            ("synchronous_commit", "Remote_Apply", "remote_apply"),
            ("hot_standby_feedback", "y", "on"),
            ("synchronized_standby_slots", " A ,\"b\"", "a, b"),
        ] {
            assert_eq!(shown(name, text).unwrap(), expected, "{name} = {text}");
        }
        let timeout = Settings::default().wal_sender_timeout;
        assert_eq!(timeout, Some(Duration::from_secs(60)));
    }

    #[test]
    fn bad_values_name_the_cause() {
        for (name, text, expected) in [
            ("wal_writer_delay", "0", "0 ms is outside the valid range"),
            ("wal_writer_delay", "5MB", "Valid units"),
            ("wal_writer_delay", "NaN", "invalid value"),
            ("max_wal_size", "1e300", "exceeds integer range"),
            ("max_connections", "", "invalid value"),
            ("wal_segment_size", "3MB", "power of two"),
            ("synchronous_commit", "maybe", "Available values: "),
            ("ssl_required", "o", "requires a Boolean"),
            ("primary_slot_name", "a-b", "lower case letters"),
            ("wal_keep_sise", "1", "Did you mean \"wal_keep_size\"?"),
            ("standby_names", "a", "\"synchronous_standby_names\"?"),
        ] {
            let error = shown(name, text).unwrap_err().to_string();
            assert!(error.contains(expected), "{name} = {text}: {error}");
        }
        assert_eq!(shown("zzz", "1").unwrap_err().hint, None);
    }
}
