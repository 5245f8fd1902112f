//! `walrelay verify`: checks a stopped server's files, and changes none.
//!
//! Each part is checked even if an earlier one is damaged, so one run shows how far the harm goes.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};

use super::report::size;
use crate::capture::catalog::{Databases, Defaults, Learned};
use crate::failover::stored_limit;
use crate::server::{inventory, roles};
use crate::settings::{SettingSources, SharedSettings};
use crate::slots::{SlotState, stored_slots};
use crate::source::receiver::stored_parameters;
use crate::storage::disk::{Dir, DirLock};
use crate::storage::wal::{self, Log, Mode};

#[derive(Args)]
pub struct Verify {
    /// The data directory
    #[arg(env = "WALRELAY_DATA_DIR", value_name = "DIR", default_value = super::DATA_DIR)]
    data_dir: PathBuf,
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
pub(super) fn claim_stopped(path: &Path) -> anyhow::Result<(Dir, DirLock)> {
    let (dir, name) = (Dir::os(path), path.display());
    let lock = DirLock::try_acquire(path)?
        .with_context(|| format!("\"{name}\" is in use: stop its server, or work on a copy"))?;
    if let Ok(None) = Log::identify(&dir) {
        bail!(
            "\"{name}\" is not a walrelay data directory: it has no control file. If it had one, put that back, or restore the whole directory"
        );
    }
    Ok((dir, lock))
}

impl Verify {
    pub fn run(self) -> anyhow::Result<()> {
        let ((dir, _lock), name) = (claim_stopped(&self.data_dir)?, self.data_dir.display());
        let mut failed = Vec::new();
        for (part, check) in CHECKS {
            let bar = spinner(part);
            let outcome = check(&dir, &bar);
            bar.finish_and_clear();
            let verdict = match outcome {
                Ok(found) if found.is_empty() => "ok".to_owned(),
                Ok(found) => format!("ok: {found}"),
                Err(error) => {
                    failed.push(*part);
                    format!("FAILED: {error:#}")
                }
            };
            // The exit status must tell the truth even if nobody reads this.
            let _ = writeln!(io::stdout(), "{part:<12} {verdict}");
        }
        ensure!(
            failed.is_empty(),
            "\"{name}\" has faults in: {}",
            failed.join(", ")
        );
        Ok(())
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid")
}

/// A progress indicator, which is drawn only on a terminal.
fn spinner(part: &'static str) -> ProgressBar {
    let bar = ProgressBar::new_spinner().with_style(style("{prefix:12} {spinner} checking"));
    bar.set_prefix(part);
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}

fn check_files(dir: &Dir, _: &ProgressBar) -> anyhow::Result<String> {
    inventory::check(dir)?;
    Ok(String::new())
}

fn check_wal(dir: &Dir, bar: &ProgressBar) -> anyhow::Result<String> {
    let wal = wal::verify(dir, |done, due| {
        bar.set_message(format!("{} of {}", size(done), size(due)));
        bar.set_position(done);
        if bar.length().is_none() {
            bar.set_length(due);
            bar.set_style(style("{prefix:12} {wide_bar} {msg:>18}, {eta:>3} left"));
        }
    })?;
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

fn count(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

fn check_other_state(dir: &Dir, _: &ProgressBar) -> anyhow::Result<String> {
    stored_parameters(dir)?;
    stored_limit(dir)?;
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
