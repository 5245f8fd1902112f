//! The hardware, and what the disk can do with nothing in its way.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Instant;

use walrelay_integration::{Pg, Run, disk_dir};

pub const DISK: &str = "the disk alone";

pub fn describe() -> String {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let version = Pg::V18.command("pg_config").arg("--version").ok();
    format!(
        "{cores} cores of {}, {}",
        model.map_or("an unknown CPU", |(_, name)| name),
        version.trim()
    )
}

/// The seconds that each of `count` consecutive writes took with its fdatasync, in a file that
/// was written before, as a recycled segment was.
fn synced_writes(bytes: usize, count: usize) -> Vec<f64> {
    let dir = disk_dir();
    let file = File::create(dir.path().join("probe")).expect("create a file");
    let block = vec![0x5A; bytes];
    let write = |index: usize| {
        let started = Instant::now();
        let written = file.write_all_at(&block, (index * bytes) as u64);
        written
            .and_then(|()| file.sync_data())
            .expect("write to the disk");
        started.elapsed().as_secs_f64()
    };
    (0..count)
        .chain(0..count)
        .map(write)
        .collect::<Vec<_>>()
        .split_off(count)
}

pub fn disk_megabytes_per_second() -> f64 {
    let (bytes, count) = (8 << 20, 32);
    (bytes * count) as f64 / 1e6 / synced_writes(bytes, count).iter().sum::<f64>()
}

pub fn fdatasync_seconds() -> Vec<f64> {
    synced_writes(8192, 1000)
}
