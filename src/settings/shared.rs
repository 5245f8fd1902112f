//! The server's current settings, and their reload.
//!
//! A reload is all or nothing: if any source is at fault, every old value stays.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::sync::watch;
use walrelay_wire::{PgError, PgResult, Severity, SqlState};

use super::{Flag, SETTINGS, Scope, Setting, Settings, file};

/// What `ALTER SYSTEM` has set: values by the settings' names.
pub type Altered = BTreeMap<String, String>;

/// Where those values are kept, which is a file in the data directory. Every call does blocking I/O.
pub trait AlteredStore: Send + Sync {
    /// Takes a missing file for an empty one, because the directory may be new. If it is not, the
    /// start goes on to refuse it.
    fn read_at_start(&self) -> PgResult<Altered>;
    fn read(&self) -> PgResult<Altered>;
    fn write(&self, altered: &Altered) -> PgResult<()>;
}

/// Judges the flags in the settings file, each time that it is read.
pub type FlagReview = Arc<dyn Fn(&[Flag]) -> PgResult<()> + Send + Sync>;

/// Where values come from. As in PostgreSQL, each source overrides those before it.
#[derive(Clone, Default)]
pub struct SettingSources {
    /// The defaults, with the environment applied.
    pub base: Settings,
    pub file: Option<PathBuf>,
    pub review_flags: Option<FlagReview>,
    pub store: Option<Arc<dyn AlteredStore>>,
    pub command_line: Vec<(String, String)>,
}

impl SettingSources {
    /// What `ALTER SYSTEM` has set. The start created the file, so a missing one is an error.
    fn altered(&self) -> PgResult<Altered> {
        (self.store.as_ref()).map_or(Ok(Altered::new()), |store| store.read())
    }

    fn read(&self, altered: BTreeMap<String, String>) -> PgResult<Settings> {
        let mut settings = self.base.clone();
        if let Some(path) = &self.file {
            let flags = file::apply(path, &mut settings)?;
            (self.review_flags.iter()).try_for_each(|review| review(&flags))?;
        }
        // The stored values may have come from elsewhere, with a restored data directory.
        for name in altered.keys() {
            Setting::require(name)?.check_alterable()?;
        }
        for (name, value) in altered.into_iter().chain(self.command_line.clone()) {
            settings.set(&name, &value)?;
        }
        Ok(settings)
    }
}

#[derive(Clone)]
pub struct SharedSettings(Arc<Shared>);

struct Shared {
    current: watch::Sender<Arc<Settings>>,
    generation: AtomicU64,
    /// Its lock makes reloads and `ALTER SYSTEM` take turns.
    sources: Mutex<SettingSources>,
}

impl Default for SharedSettings {
    fn default() -> SharedSettings {
        SharedSettings::new(Settings::default())
    }
}

impl SharedSettings {
    /// Settings with no files behind them.
    pub fn new(settings: Settings) -> SharedSettings {
        let sources = SettingSources {
            base: settings.clone(),
            ..SettingSources::default()
        };
        SharedSettings::with(settings, sources)
    }

    /// Reads every source. Does blocking I/O.
    pub fn load(sources: SettingSources) -> PgResult<SharedSettings> {
        let altered = sources.store.as_ref().map(|store| store.read_at_start());
        let altered = altered.transpose()?.unwrap_or_default();
        Ok(SharedSettings::with(sources.read(altered)?, sources))
    }

    fn with(settings: Settings, sources: SettingSources) -> SharedSettings {
        SharedSettings(Arc::new(Shared {
            current: watch::Sender::new(Arc::new(settings)),
            generation: AtomicU64::new(0),
            sources: Mutex::new(sources),
        }))
    }

    pub fn get(&self) -> Arc<Settings> {
        self.0.current.borrow().clone()
    }

    /// Changes at every successful reload, even one that changes no value.
    pub fn subscribe(&self) -> watch::Receiver<Arc<Settings>> {
        self.0.current.subscribe()
    }

    /// Rises after every reload. A hot path reads this, then [`SharedSettings::get`] if it rose.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.0.generation.load(Ordering::Acquire)
    }

    /// Reads every source again, and logs what changed. Does blocking I/O.
    /// Nothing changes unless `accept` takes the new values too.
    pub fn reload(&self, accept: impl FnOnce(&Settings) -> PgResult<()>) -> PgResult<()> {
        let sources = self.0.sources.lock();
        let new = sources.read(sources.altered()?)?;
        accept(&new)?;
        self.publish(new);
        Ok(())
    }

    /// Gives `primary_slot_name` the data directory's value, unless it is set. Only for the start.
    pub fn default_slot_name(&self, name: String) {
        self.0.current.send_modify(|current| {
            if current.primary_slot_name.is_empty() {
                Arc::make_mut(current).primary_slot_name = name;
            }
        });
    }

    /// The names of the settings that `ALTER SYSTEM` has set. Does blocking I/O.
    pub fn altered(&self) -> PgResult<Vec<String>> {
        Ok(self.0.sources.lock().altered()?.into_keys().collect())
    }

    fn publish(&self, mut new: Settings) {
        let old = self.get();
        if new.primary_slot_name.is_empty() {
            new.primary_slot_name.clone_from(&old.primary_slot_name);
        }
        for setting in SETTINGS {
            let (name, value) = (setting.name, setting.show(&new));
            if value == setting.show(&old) {
                continue;
            }
            if setting.scope == Scope::Start {
                tracing::warn!(name, value, "this setting changes only at the next start");
                (setting.copy)(&mut new, &old);
            } else {
                crate::audit::audit!(
                    None,
                    "setting changed",
                    name,
                    value,
                    was = setting.show(&old)
                );
            }
        }
        self.0.current.send_replace(Arc::new(new));
        self.0.generation.fetch_add(1, Ordering::Release);
    }

    /// `ALTER SYSTEM SET`, or `RESET` without a value. It takes effect at the next reload.
    /// Returns a warning for the client if `-c` hides the value. Does blocking I/O.
    pub fn alter_system(&self, name: &str, value: Option<&str>) -> PgResult<Option<PgError>> {
        let setting = Setting::require(name)?;
        let name = setting.name;
        if let Some(value) = value {
            setting.check_alterable()?;
            setting.assign(&mut Settings::default(), value)?;
        }
        let sources = self.0.sources.lock();
        let mut altered = sources.altered()?;
        match value {
            Some(value) => altered.insert(name.to_owned(), value.to_owned()),
            None => altered.remove(name),
        };
        store(&sources, &altered)?;
        let mut given = sources.command_line.iter();
        let hidden = given.any(|(given, _)| given.eq_ignore_ascii_case(name));
        Ok(hidden.then(|| {
            let message = format!("parameter \"{name}\" is overridden on the command line");
            PgError::new(SqlState::WARNING, message).with_severity(Severity::Warning)
        }))
    }

    /// `ALTER SYSTEM RESET ALL`. Does blocking I/O.
    pub fn alter_system_reset_all(&self) -> PgResult<()> {
        store(&self.0.sources.lock(), &BTreeMap::new())
    }

    /// Changes a value as a reload would.
    #[cfg(test)]
    pub fn change(&self, name: &str, value: &str) {
        let mut settings = Settings::clone(&self.get());
        settings.set(name, value).unwrap();
        self.publish(settings);
    }
}

fn store(sources: &SettingSources, altered: &BTreeMap<String, String>) -> PgResult<()> {
    let store = sources.store.as_ref().ok_or_else(|| {
        let message = "ALTER SYSTEM needs a data directory";
        PgError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
    })?;
    store.write(altered)
}

#[cfg(test)]
mod tests {
    use super::*;

    impl AlteredStore for Mutex<Altered> {
        fn read_at_start(&self) -> PgResult<Altered> {
            self.read()
        }

        fn read(&self) -> PgResult<Altered> {
            Ok(self.lock().clone())
        }

        fn write(&self, altered: &Altered) -> PgResult<()> {
            self.lock().clone_from(altered);
            Ok(())
        }
    }

    #[test]
    fn sources_override_in_order_and_a_bad_reload_changes_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("walrelay.toml");
        let write = |text: &str| std::fs::write(&file, text).unwrap();
        write("max_connections = 1\nmax_wal_senders = 1\nmax_replication_slots = 1");
        let sources = SettingSources {
            file: Some(file.clone()),
            store: Some(Arc::new(Mutex::new(Altered::new()))),
            command_line: vec![("max_connections".into(), "3".into())],
            ..SettingSources::default()
        };
        let shared = SharedSettings::load(sources.clone()).unwrap();
        let limits = || {
            let s = shared.get();
            (
                s.max_connections,
                s.max_wal_senders,
                s.max_replication_slots,
            )
        };
        let alter = |name, value| shared.alter_system(name, value);
        assert!(alter("max_connections", Some("2")).unwrap().is_some());
        assert!(alter("max_wal_senders", Some("2")).unwrap().is_none());
        assert!(alter("max_wal_senders", Some("x")).is_err());
        alter("wal_buffers", Some("1MB")).unwrap();
        assert_eq!(limits(), (3, 1, 1));
        shared.reload(|_| Ok(())).unwrap();
        assert_eq!(limits(), (3, 2, 1));
        assert_eq!(shared.get().wal_buffers, 16 << 20);
        let restarted = SharedSettings::load(sources).unwrap();
        assert_eq!(restarted.get().wal_buffers, 1 << 20);

        write("max_replication_slots = 7\nnonsense = 1");
        assert!(shared.reload(|_| Ok(())).is_err());
        assert_eq!(limits(), (3, 2, 1));

        write("");
        alter("max_wal_senders", None).unwrap();
        shared.reload(|_| Ok(())).unwrap();
        assert_eq!(limits(), (3, 5000, 5000));
    }
}
