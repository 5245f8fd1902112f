//! `walrelay verify`: checks a stopped server's files, or an archive, and changes nothing.
//!
//! Each part is checked even if an earlier one is damaged, so one run shows how far the harm goes.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};

use super::archive::{Credentials, describe, show_progress};
use super::report::size;
use crate::capture::catalog::{Databases, Defaults, Learned};
use crate::failover::stored_limit;
use crate::server::{inventory, roles};
use crate::settings::{SettingSources, SharedSettings};
use crate::slots::{SlotState, stored_slots};
use crate::source::receiver::stored_parameters;
use crate::storage::archive::{self, Store};
use crate::storage::disk::{Dir, DirLock};
use crate::storage::wal::{self, Log, Mode};

#[derive(Args)]
pub struct Verify {
    /// The data directory [default: walrelay-data, unless an archive is given]
    #[arg(env = "WALRELAY_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// An archive to check, as s3://BUCKET/PREFIX. Its server may be running
    #[arg(
        long,
        env = "WALRELAY_ARCHIVE_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    archive_url: Option<String>,
    #[command(flatten)]
    credentials: Credentials,
}

/// Checks one part and returns a short summary. It may report its progress on the bar.
type Check = fn(&Dir, &ProgressBar) -> anyhow::Result<String>;

const CHECKS: &[(&str, Check)] = &[
    ("files", check_files),
    ("WAL", check_wal),
    ("slots", check_slots),
    ("change logs", check_change_logs),
    ("other state", check_other_state),
    ("caches", check_caches),
];

/// Opens a stopped server's data directory, and locks it so that no server starts meanwhile.
/// Files that are only in its archive are read from there.
pub(super) fn claim_stopped(
    path: &Path,
    instance_credentials: bool,
) -> anyhow::Result<(Dir, DirLock)> {
    let (dir, name) = (Dir::os(path), path.display());
    let lock = DirLock::try_acquire(path)?
        .with_context(|| format!("\"{name}\" is in use: stop its server, or work on a copy"))?;
    let dir = archive::open(path, None, instance_credentials)?.map_or(dir, |tier| tier.dir());
    if let Ok(None) = Log::identify(&dir) {
        bail!(
            "\"{name}\" is not a walrelay data directory: it has no control file. If it had one, put that back, or restore the whole directory"
        );
    }
    Ok((dir, lock))
}

impl Verify {
    pub fn run(self) -> anyhow::Result<()> {
        let Some(url) = &self.archive_url else {
            return self
                .check_directory(self.data_dir.as_deref().unwrap_or(super::DATA_DIR.as_ref()));
        };
        let store = self.credentials.store(url)?;
        let is_whole = report("archive", |bar| check_archive(&*store, bar));
        // A container names its data directory in the environment, also while its server runs.
        let is_in_use = |path: &&Path| matches!(DirLock::try_acquire(path), Ok(None));
        match self.data_dir.as_deref() {
            Some(path) if !path.exists() || is_in_use(&path) => {
                let _ = writeln!(
                    io::stdout(),
                    "{:<12} not checked: {path:?} is in use or absent",
                    "directory"
                );
            }
            Some(path) => self.check_directory(path)?,
            None => {}
        }
        ensure!(
            is_whole,
            "the archive at {} could not be verified",
            store.url()
        );
        Ok(())
    }

    fn check_directory(&self, path: &Path) -> anyhow::Result<()> {
        let (dir, _lock) = claim_stopped(path, self.credentials.archive_instance_credentials)?;
        let failed = CHECKS
            .iter()
            .filter(|(part, check)| !report(part, |bar| check(&dir, bar)));
        let failed = Vec::from_iter(failed.map(|(part, _)| *part)).join(", ");
        ensure!(
            failed.is_empty(),
            "\"{}\" has faults in: {failed}",
            path.display()
        );
        Ok(())
    }
}

/// Checks one part, prints the verdict, and returns whether it is whole.
fn report(part: &'static str, check: impl FnOnce(&ProgressBar) -> anyhow::Result<String>) -> bool {
    let bar = spinner(part);
    let outcome = check(&bar);
    bar.finish_and_clear();
    let verdict = match &outcome {
        Ok(found) if found.is_empty() => "ok".to_owned(),
        Ok(found) => format!("ok: {found}"),
        Err(error) => format!("FAILED: {error:#}"),
    };
    // The exit status must tell the truth even if nobody reads this.
    let _ = writeln!(io::stdout(), "{part:<12} {verdict}");
    outcome.is_ok()
}

fn check_archive(store: &dyn Store, bar: &ProgressBar) -> anyhow::Result<String> {
    const MAX_LISTED: usize = 20;
    let found = archive::verify(store, |done, due| show_progress(bar, done, due))?;
    let mut faults = Vec::from_iter(
        found
            .faults
            .iter()
            .take(MAX_LISTED)
            .map(ToString::to_string),
    );
    let unlisted = found.faults.len() - faults.len();
    faults.extend((unlisted > 0).then(|| format!("and {unlisted} more")));
    ensure!(faults.is_empty(), "{}", faults.join("; "));
    let files = count(found.files, "file", "files");
    Ok(format!(
        "{files}, {}, {}",
        size(found.bytes),
        describe(found.extent)
    ))
}

/// A progress indicator, which is drawn only on a terminal.
pub(super) fn spinner(part: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix:12} {spinner}");
    let bar = ProgressBar::new_spinner().with_style(style.expect("the template is valid"));
    bar.set_prefix(part);
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}

fn check_files(dir: &Dir, _: &ProgressBar) -> anyhow::Result<String> {
    inventory::check(dir)?;
    Ok(String::new())
}

fn check_wal(dir: &Dir, bar: &ProgressBar) -> anyhow::Result<String> {
    let wal = wal::verify(dir, |done, due| show_progress(bar, done, due))?;
    let (start, end) = (wal.start, wal.end);
    let records = count(wal.records, "record", "records");
    Ok(format!(
        "{start} to {end}, {}, {records}",
        size(end.since(start))
    ))
}

fn check_slots(dir: &Dir, _: &ProgressBar) -> anyhow::Result<String> {
    Ok(count(stored_slots(dir)?.len() as u64, "slot", "slots"))
}

fn check_change_logs(dir: &Dir, _: &ProgressBar) -> anyhow::Result<String> {
    let mut entries = 0;
    for (database, checked) in crate::capture::decode::verify(dir)? {
        entries += checked.with_context(|| format!("database {database}"))?;
    }
    Ok(count(entries, "entry", "entries"))
}

pub(super) fn count(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

fn check_other_state(dir: &Dir, _: &ProgressBar) -> anyhow::Result<String> {
    stored_parameters(dir)?;
    stored_limit(dir)?;
    crate::slots::stored_tombstones(dir)?;
    roles::load(dir)?;
    Databases::open(dir)?;
    SharedSettings::load(SettingSources {
        store: Some(std::sync::Arc::new(dir.clone())),
        ..SettingSources::default()
    })?;
    Ok(String::new())
}

/// A relay's copies of what it can ask its upstream for again. One that is absent is no fault, as
/// it may never have been fetched.
fn check_caches(dir: &Dir, _: &ProgressBar) -> anyhow::Result<String> {
    if !matches!(Log::identify(dir)?, Some((Mode::Relay, _))) {
        return Ok(String::new());
    }
    let remedy = |error| anyhow!("{error}. A relay starts all the same, and fetches it again");
    Defaults::verify(dir).map_err(remedy)?;
    Learned::verify(dir).map_err(remedy)?;
    let mut absent = BTreeSet::new();
    for slot in stored_slots(dir)?.iter().filter_map(SlotState::logical) {
        let path = Defaults::path(&slot.database_name);
        if !dir.has(&path)? {
            absent.insert(path);
        }
    }
    absent.extend(wal::verify_older_histories(dir)?);
    Ok(match Vec::from_iter(absent).join(", ") {
        names if names.is_empty() => names,
        names => format!("to be fetched from the upstream: {names}"),
    })
}
