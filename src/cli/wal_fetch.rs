//! `walrelay wal-fetch`: a `restore_command` that takes WAL from a server's archive.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow};
use clap::Args;

use super::archive::Archive;
use crate::storage::archive::read_wal;

/// PostgreSQL ends recovery with an error at an exit status above 125, and otherwise takes the file
/// to be absent.
const ABORT_RECOVERY: u8 = 255;

#[derive(Args)]
pub struct WalFetch {
    #[command(flatten)]
    archive: Archive,
    /// Also fetch the segment that was still growing, filled up with zeros
    #[arg(long, env = "WALRELAY_PARTIAL")]
    partial: bool,
    /// If the archive cannot be read, have PostgreSQL stop rather than end recovery early
    #[arg(long, env = "WALRELAY_ABORT_ON_ERROR")]
    abort_on_error: bool,
    /// The segment or history file: %f
    name: String,
    /// Where to write it: %p
    path: PathBuf,
}

impl WalFetch {
    pub fn run(self) -> ExitCode {
        match self.fetch() {
            Ok(true) => ExitCode::SUCCESS,
            Ok(false) => super::failure(&anyhow!("{:?} is not in the archive", self.name)),
            Err(error) => {
                let status = super::failure(&error);
                if self.abort_on_error {
                    ABORT_RECOVERY.into()
                } else {
                    status
                }
            }
        }
    }

    /// The file gets its name only when it is whole.
    fn fetch(&self) -> anyhow::Result<bool> {
        let (store, temporary) = (
            self.archive.store()?,
            self.path.with_added_extension("walrelay"),
        );
        let create = |path: &Path| {
            let mut options = OpenOptions::new();
            options
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(path)
        };
        let place = || {
            let Some(_) = read_wal(&*store, &self.name, self.partial, &temporary, create)? else {
                return Ok(false);
            };
            let renamed = fs::rename(&temporary, &self.path);
            renamed.with_context(|| format!("could not write {:?}", self.path))?;
            Ok(true)
        };
        let placed = place();
        let _ = fs::remove_file(&temporary);
        placed
    }
}
