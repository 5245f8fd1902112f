//! The real storage code on a disk that loses power, fails and fills up.
//!
//! Each seed is one data directory's life: random work, a random fault, a crash, and a recovery
//! that must keep every promise made before it. `WALRELAY_SEEDS` sets how many seeds run, and
//! `WALRELAY_SEED` the first, so a failure is replayed with its seed and a count of one.

mod disk;
mod promises;
mod source;
mod world;

use std::collections::BTreeSet;

use disk::{FaultyDisk, Site};

fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

#[test]
fn no_fault_breaks_a_promise() {
    let first = variable("WALRELAY_SEED", 0);
    for seed in first..first + variable("WALRELAY_SEEDS", 300) {
        if let Err(violation) = world::live(seed, &FaultyDisk::new(seed, None)) {
            panic!("seed {seed}: {violation:#}");
        }
    }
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
        world::live(seed, &disk).unwrap();
        sites.extend(disk.sites());
    }
    assert!(sites.len() >= 9, "too few syncs were reached: {sites:?}");
    sites.retain(|site| !serves_speed_alone(site));
    sites.retain(|&site| {
        let breaks = |seed| {
            Some((
                seed,
                world::live(seed, &FaultyDisk::new(seed, Some(site))).err()?,
            ))
        };
        let found = (0..1000).find_map(breaks);
        found
            .inspect(|(seed, violation)| {
                println!("without {site}, seed {seed}: {}", violation.root_cause())
            })
            .is_none()
    });
    assert!(sites.is_empty(), "nothing breaks without {sites:?}");
}
