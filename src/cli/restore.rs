//! `walrelay restore`: makes a data directory from an archive, and says what it holds.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;

use super::archive::{Archive, describe, show_progress};
use super::report::size;
use super::verify::{count, spinner};
use crate::server::{archive, lock_data_dir};
use crate::storage::archive::Store;
use crate::storage::disk::OsDisk;
use crate::storage::wal::Mode;

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    archive: Archive,
    /// The data directory to make. It must be new or empty
    #[arg(long, env = "WALRELAY_DATA_DIR", value_name = "DIR", default_value = super::DATA_DIR)]
    data_dir: PathBuf,
}

impl Restore {
    pub fn run(self) -> anyhow::Result<()> {
        let (store, path) = (self.archive.store()?, &self.data_dir);
        let (url, _lock) = (store.url(), lock_data_dir(path)?);
        // The restore must go on even if nobody reads this.
        let say = |line: String| drop(writeln!(io::stdout(), "{line}"));
        say(format!("restoring \"{}\" from {url}", path.display()));
        let (bar, fetched) = (spinner("restoring"), std::cell::Cell::new(0));
        let progress = |done, due| {
            show_progress(&bar, done, due);
            // A log gets a line for each quarter.
            if bar.is_hidden() && 4 * done / due > 4 * fetched.get() / due {
                say(format!("fetched {} of {}", size(done), size(due)));
            }
            fetched.set(done);
        };
        let restored = archive::restore(Arc::new(OsDisk), path, store, getrandom::u64()?, progress);
        bar.finish_and_clear();
        let restored = restored?;
        let (mode, end) = (restored.mode, restored.extent.end);
        let slots = count(restored.slots as u64, "slot", "slots");
        say(format!(
            "restored a {mode} with {slots}, and {}",
            describe(restored.extent)
        ));
        let away = size(restored.tier.away_bytes());
        say(format!(
            "{away} stay in the archive, and are fetched when a consumer needs them"
        ));
        say(match mode {
            Mode::Relay => format!("the relay will get the WAL after {end} from its upstream"),
            Mode::Primary => format!(
                "whatever the primary committed after {end} was not archived, and is lost; it goes \
                 on with timeline {}",
                restored.timeline
            ),
        });
        say(format!("start it as before, with archive_url = \"{url}\""));
        Ok(())
    }
}
