//! What the commands that read an archive share: their flags, and a progress bar.

use std::sync::Arc;

use anyhow::anyhow;
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};

use super::report::size;
use crate::storage::archive::{Extent, S3};

#[derive(Args)]
pub struct Credentials {
    /// Without keys in AWS_* variables, ask the machine's or container's credential service
    #[arg(long, env = "WALRELAY_ARCHIVE_INSTANCE_CREDENTIALS")]
    pub archive_instance_credentials: bool,
}

#[derive(Args)]
pub struct Archive {
    /// The archive, as s3://BUCKET/PREFIX
    #[arg(
        long,
        env = "WALRELAY_ARCHIVE_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    archive_url: String,
    #[command(flatten)]
    credentials: Credentials,
}

impl Credentials {
    /// The URL is parsed here, because clap would repeat a wrong one with any keys in it.
    pub fn store(&self, url: &str) -> anyhow::Result<Arc<S3>> {
        let url = url
            .parse()
            .map_err(|why| anyhow!("invalid --archive-url. {why}"))?;
        Ok(Arc::new(S3::new(&url, self.archive_instance_credentials)?))
    }
}

impl Archive {
    pub fn store(&self) -> anyhow::Result<Arc<S3>> {
        self.credentials.store(&self.archive_url)
    }
}

/// Turns a spinner into a bar, and moves it.
pub fn show_progress(bar: &ProgressBar, done: u64, due: u64) {
    bar.set_message(format!("{} of {}", size(done), size(due)));
    bar.set_position(done);
    if bar.length().is_none() {
        let style = ProgressStyle::with_template("{prefix:12} {wide_bar} {msg:>18}, {eta:>3} left");
        bar.set_length(due);
        bar.set_style(style.expect("the template is valid"));
    }
}

/// Which WAL an archive has, and since when.
pub fn describe(extent: Extent) -> String {
    let seconds = extent.time.try_into().unwrap_or(i64::MAX);
    let time = jiff::Timestamp::from_second(seconds).unwrap_or(jiff::Timestamp::MAX);
    let (oldest, end, timeline) = (extent.oldest, extent.end, extent.timeline);
    format!("WAL from {oldest} to {end} on timeline {timeline}, as of {time}")
}
