//! `walrelay verify`: checks a stopped server's files, and changes none.
//!
//! Each part is checked even if an earlier one is damaged, so one run shows how far the harm goes.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};

use super::report::size;
use crate::catalog::Databases;
use crate::disk::{Dir, DirLock};
use crate::settings::{SharedSettings, Sources};
use crate::slots::stored_slots;
use crate::wal::{self, Log};

#[derive(Args)]
pub struct Verify {
    /// The data directory
    #[arg(env = "WALRELAY_DATA_DIR", value_name = "DIR", default_value = super::DATA_DIR)]
    data_dir: PathBuf,
}

/// Returns a few words on what it found.
type Check = fn(&Dir) -> anyhow::Result<String>;

const CHECKS: &[(&str, Check)] = &[
    ("WAL", check_wal),
    ("slots", |dir| Ok(stored_slots(dir)?.len().to_string())),
    ("change logs", check_change_logs),
    ("databases", |dir| {
        Ok(Databases::open(dir).map(|_| String::new())?)
    }),
    ("settings", check_settings),
];

impl Verify {
    pub fn run(self) -> anyhow::Result<()> {
        let (dir, name) = (Dir::os(&self.data_dir), self.data_dir.display());
        let _lock = DirLock::try_acquire(&self.data_dir)?
            .with_context(|| format!("\"{name}\" is in use: stop its server, or verify a copy"))?;
        if let Ok(None) = Log::identify(&dir) {
            bail!("\"{name}\" is not a walrelay data directory: it has no control file");
        }
        let mut failed = Vec::new();
        for (part, check) in CHECKS {
            let verdict = match check(&dir) {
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

/// Runs `work` under a bar that it tells the bytes done and due. Only a terminal shows it.
fn with_progress<T>(part: &'static str, work: impl FnOnce(&mut dyn FnMut(u64, u64)) -> T) -> T {
    let template = "{prefix:12} {wide_bar} {bytes} of {total_bytes}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::new(0).with_style(style).with_prefix(part);
    let result = work(&mut |done, due| {
        bar.set_length(due);
        bar.set_position(done);
    });
    bar.finish_and_clear();
    result
}

fn check_wal(dir: &Dir) -> anyhow::Result<String> {
    let wal::Verified {
        start,
        end,
        records,
        ..
    } = with_progress("WAL", |tell| wal::verify(dir, tell))?;
    Ok(format!(
        "{start} to {end}, {}, {records} records",
        size(end.since(start))
    ))
}

fn check_change_logs(dir: &Dir) -> anyhow::Result<String> {
    let mut entries = 0;
    for (database, checked) in crate::decode::verify(dir)? {
        entries += checked.with_context(|| format!("database {database}"))?;
    }
    Ok(format!("{entries} entries"))
}

fn check_settings(dir: &Dir) -> anyhow::Result<String> {
    SharedSettings::load(Sources {
        data_dir: Some(dir.clone()),
        ..Sources::default()
    })?;
    Ok(String::new())
}
