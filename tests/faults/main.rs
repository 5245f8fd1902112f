//! The real storage code on a disk that loses power, fails and fills up.
//!
//! Each seed is one data directory's life: random work, a random fault, a crash, and a recovery
//! that must keep every promise made before it. `WALRELAY_SEEDS` sets how many seeds run, and
//! `WALRELAY_SEED` the first, so a failure is replayed with its seed and a count of one.

mod archive;
mod consumer;
mod disk;
mod failover;
mod partial;
mod producer;
mod promises;
mod recording;
mod relay;
mod server;
mod store;
mod world;

use std::collections::BTreeSet;

use anyhow::Result;
use disk::{FaultyDisk, Site};
use producer::Producer;
use recording::Recording;
use walrelay::storage::wal::Mode;
use walrelay_integration::env_or;
use world::World;

/// A new data directory's life.
fn live(seed: u64, disk: &FaultyDisk) -> Result<()> {
    let world = |mode| World::new(seed, disk, Producer::new(mode), None);
    match seed % 3 {
        0 => world(Mode::Primary).live(),
        1 => world(Mode::Primary).live_after_interrupted_release(),
        _ => world(Mode::Relay).live(),
    }
}

fn run_seeds(count: u64, live: impl Fn(u64, &FaultyDisk) -> Result<()>) {
    let first = env_or("WALRELAY_SEED", 0);
    for seed in first..first + env_or("WALRELAY_SEEDS", count) {
        if let Err(violation) = live(seed, &FaultyDisk::new(seed, None)) {
            panic!("seed {seed}: {violation:#}");
        }
    }
}

#[test]
fn no_fault_breaks_a_promise() {
    run_seeds(300, live);
}

#[test]
fn no_fault_changes_what_a_relay_decodes_through_ddl_and_a_failover() {
    let recording = Recording::make();
    run_seeds(3, |seed, disk| recording.world(seed, disk).live());
    run_seeds(2, |seed, disk| {
        recording.world(seed, disk).with_archive().live_archived()
    });
}

/// Whether the comment above a sync says that no promise rests on it.
fn serves_speed_alone(site: Site) -> bool {
    let source = std::fs::read_to_string(site.file()).unwrap();
    source
        .lines()
        .nth(site.line() as usize - 2)
        .unwrap()
        .contains("For speed alone")
}

#[test]
fn leaving_out_any_one_sync_breaks_a_promise() {
    let mut sites = BTreeSet::<Site>::new();
    for seed in 0..30 {
        let disk = FaultyDisk::new(seed, None);
        live(seed, &disk).unwrap();
        sites.extend(disk.sites());
    }
    assert!(sites.len() >= 12, "too few syncs were reached: {sites:?}");
    sites.retain(|site| !serves_speed_alone(site));
    sites.retain(|&site| {
        let breaks = |seed| Some((seed, live(seed, &FaultyDisk::new(seed, Some(site))).err()?));
        let found = (0..env_or("WALRELAY_SEARCH", 2000)).find_map(breaks);
        found
            .inspect(|(seed, violation)| {
                println!(
                    "without {site}, seed {seed}: {:.150}",
                    violation.root_cause().to_string()
                )
            })
            .is_none()
    });
    assert!(sites.is_empty(), "nothing breaks without {sites:?}");
}
