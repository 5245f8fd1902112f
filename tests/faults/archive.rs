//! The archive, with faults of the disk and of the store.

use walrelay::storage::wal::Mode;

use crate::disk::{Fault, FaultyDisk};
use crate::producer::Producer;
use crate::run_seeds;
use crate::store::Mishap;
use crate::world::{Trouble, World};

/// Its first rounds write several segments of WAL and of change log.
const SCRIPTED_SEED: u64 = 1;

fn world(seed: u64, disk: &FaultyDisk, mode: Mode) -> World {
    World::new(seed, disk, Producer::new(mode), None).with_archive()
}

fn scripted(count: u32) -> World {
    let disk = FaultyDisk::new(count.into(), None);
    world(SCRIPTED_SEED, &disk, Mode::Primary)
}

pub fn live(seed: u64, disk: &FaultyDisk) -> anyhow::Result<()> {
    let mode = [Mode::Primary, Mode::Relay][seed as usize % 2];
    world(seed, disk, mode).live_archived()
}

#[test]
fn no_fault_of_disk_or_store_loses_what_was_archived() {
    run_seeds(40, live);
}

/// Brings each trouble at each operation, until `run` says that there are no more.
fn at_every_step(mut run: impl FnMut(Trouble, u32) -> anyhow::Result<bool>) {
    let disk = [Fault::Death, Fault::Io].map(Trouble::Disk);
    for trouble in disk.into_iter().chain(Mishap::ALL.map(Trouble::Store)) {
        let is_met = |count: &u32| run(trouble, *count).unwrap_or_else(|error| panic!("{error:#}"));
        let steps = (0..).take_while(is_met).count();
        println!("{trouble:?} at {steps} steps");
        assert!(steps >= 10, "{trouble:?} came at only {steps} steps");
    }
}

#[test]
fn archiving_survives_a_crash_and_each_mishap_at_every_step() {
    at_every_step(|trouble, count| scripted(count).archive_with(trouble, count));
}

#[test]
fn a_restore_survives_a_crash_and_each_mishap_at_every_step() {
    let mut lost = scripted(0);
    at_every_step(|trouble, count| lost.restore_with(trouble, count));
}

#[test]
fn a_file_that_changes_during_an_upload_is_archived_again() {
    let has_more = |count: &usize| scripted(0).work_while_archiving(*count).unwrap();
    assert!((0..).take_while(has_more).count() > 10);
}

#[test]
fn the_archive_keeps_the_segments_that_a_full_disk_could_not_give_up() {
    scripted(0).archive_after_failed_trim().unwrap();
}

#[test]
fn of_two_relays_that_start_on_one_prefix_exactly_one_gets_it() {
    let race = |count| world(count, &FaultyDisk::new(0, None), Mode::Relay).race(count as u32);
    let second_wins = [0, 1, 2, 3, 4, 5].map(|count| race(count).unwrap());
    assert_eq!(second_wins, [true, true, false, false, false, false]);
}
