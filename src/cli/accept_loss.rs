//! `walrelay accept-loss`: lets a server start again without the files that it has lost.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;

use super::verify::claim_stopped;
use crate::server::inventory;

#[derive(Args)]
pub struct AcceptLoss {
    /// The data directory
    #[arg(env = "WALRELAY_DATA_DIR", value_name = "DIR", default_value = super::DATA_DIR)]
    data_dir: PathBuf,
}

impl AcceptLoss {
    pub fn run(self) -> anyhow::Result<()> {
        let (dir, _lock) = claim_stopped(&self.data_dir, false)?;
        let losses = inventory::accept_losses(&dir)?;
        let mut out = io::stdout();
        for loss in &losses {
            writeln!(out, "gave up \"{}\": {}", loss.path.display(), loss.cost)?;
        }
        if losses.is_empty() {
            writeln!(out, "found no lost file that can be given up")?;
        }
        Ok(())
    }
}
