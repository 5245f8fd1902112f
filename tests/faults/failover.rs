//! Forks and the output limit under faults: by chance, and at every disk operation in turn.
//!
//! [`Relay`] checks the promises after each step and each recovery.

use anyhow::{Result, ensure};
use fastrand::Rng;

use crate::disk::{Fault, FaultyDisk, Operation};
use crate::relay::Relay;
use crate::relay::Step::{self, *};
use crate::run_seeds;

const RUNS: usize = 4;
const FAULTS: [Fault; 3] = [Fault::Death, Fault::Io, Fault::Full];
const WRITE: Step = Write(100);

/// A few steps that belong together.
fn random_steps(random: &mut Rng) -> Vec<Step> {
    let (slot, length) = (random.usize(..2), [100, 100, 9000][random.usize(..3)]);
    let behind = [0, 8, 200, 5000][random.usize(..4)];
    match random.u8(..24) {
        0..5 => vec![Write(length), Decode],
        5..9 => vec![Connect(slot), Render(slot), Send(slot)],
        9 => vec![Send(slot), Confirm(slot)],
        10 => vec![Connect(slot), Render(slot), FailDecoder],
        11 => vec![Disconnect(slot), Save],
        12 => vec![Create],
        13 => vec![Checkpoint],
        14 => vec![Open],
        15..17 => vec![Close, Hold],
        17..20 => vec![Report(behind), Raise, Decode],
        20 => vec![PromoteStandby, Fork],
        21 => vec![Promote(random.usize(..3)), Fork],
        22 => vec![Close, Report(behind), Fork],
        _ => vec![Hold, Raise],
    }
}

/// Ends a life with a healthy disk, and with a fork that shows what the relay has forgotten.
fn finish(relay: &mut Relay<'_>, lacking: usize) -> Result<()> {
    let steps = [Fork, WRITE, Promote(lacking), Fork, WRITE, Promote(0), Fork];
    relay.run(true, steps)?;
    ensure!(relay.forks() > 0, "the relay never changed timeline");
    Ok(())
}

#[test]
fn no_fault_lets_a_slot_pass_a_fork_or_invalidates_one_without_need() {
    run_seeds(200, |seed, disk| {
        let (mut random, mut relay) = (Rng::with_seed(!seed), Relay::new(disk)?);
        relay.run(random.bool(), [Create, Create, WRITE])?;
        for _ in 0..RUNS {
            let groups = (0..random.usize(..25)).map(|_| random_steps(&mut random));
            let mut steps = groups.collect::<Vec<_>>().concat();
            steps.retain(|_| random.u8(..8) > 0);
            let (fault, count, of) = match random.bool() {
                true => (random.usize(..3), random.u32(..250), Operation::Any),
                false => (random.usize(..2), random.u32(..50), Operation::Sync),
            };
            (relay.story).push(format!("{:?} after {count} {of:?}", FAULTS[fault]));
            disk.plan(FAULTS[fault], count, of);
            relay.run(random.u8(..4) > 0, steps)?;
            if random.bool() {
                relay.story.push("POWER LOSS".into());
                disk.lose_power();
            }
        }
        finish(&mut relay, random.usize(..4))
    });
}

/// Two slots that are streaming, and have been sent the first record.
const STREAMING: &[Step] = &[Create, Create, Connect(0), Connect(1), WRITE, Decode];
const SEND_BOTH: &[Step] = &[Render(0), Send(0), Render(1), Send(1)];

/// Takes the steps `before`, and then brings each kind of fault at each disk operation of `during`.
/// Unless the fault is the process's death, the relay goes on with the remaining steps.
fn fail_at_every_operation(is_held: bool, before: &[&[Step]], during: &[&[Step]]) {
    for fault in FAULTS {
        // Running out of space starts at the next operation that needs some.
        let of = match fault {
            Fault::Full => Operation::Growth,
            Fault::Death | Fault::Io => Operation::Any,
        };
        let reaches = |&count: &u32| {
            let disk = FaultyDisk::new(count.into(), None);
            let mut relay = Relay::new(&disk).unwrap();
            let plan = std::iter::from_fn(|| {
                disk.plan(fault, count, of);
                None
            });
            let steps = (before.concat().into_iter().chain(plan)).chain(during.concat());
            let lived = relay.run(is_held, steps).and_then(|()| {
                if fault != Fault::Io || count % 2 == 0 {
                    disk.lose_power();
                }
                finish(&mut relay, 2)
            });
            lived.unwrap_or_else(|broken| panic!("{fault:?} at operation {count}: {broken:#}"));
            disk.failures() > 0
        };
        let reached = (0..).take_while(reaches).count();
        assert!(reached > 0, "no step met {fault:?}");
    }
}

#[test]
fn a_fork_without_a_limit_survives_a_fault_at_every_step() {
    let past = &[WRITE, Decode, Render(0), Render(1), Send(1), Promote(1)];
    fail_at_every_operation(false, &[STREAMING, SEND_BOTH, past], &[&[Fork, Send(0)]]);
}

#[test]
fn a_fork_to_the_standby_survives_a_fault_at_every_step() {
    // The standby's position lies inside the last record.
    let held = &[Close, Hold, WRITE, Report(8), Raise, Decode, PromoteStandby];
    let during = [&[Fork, Report(0), Close, Hold, Raise], SEND_BOTH];
    fail_at_every_operation(true, &[STREAMING, held, SEND_BOTH], &during);
}

#[test]
fn a_fork_before_the_limit_survives_a_fault_at_every_step() {
    let held = &[Close, Hold, WRITE, WRITE, Report(0), Raise, Decode];
    let past = &[Render(0), Render(1), Send(1), Promote(1)];
    let during = &[Fork, Send(0), Close, Hold];
    fail_at_every_operation(true, &[STREAMING, held, past], &[during]);
}

#[test]
fn setting_and_lifting_the_limit_survives_a_fault_at_every_step() {
    let hold = &[Close, Hold, WRITE, Report(0), Raise, Decode];
    let during = [hold, SEND_BOTH, &[Open, WRITE, Decode], SEND_BOTH];
    fail_at_every_operation(false, &[STREAMING, SEND_BOTH], &during);
}

#[test]
fn no_output_passes_a_limit_that_could_not_be_stored() {
    let held = &[Close, Hold, WRITE, Report(0)];
    fail_at_every_operation(true, &[STREAMING, held], &[&[Raise, Decode], SEND_BOTH]);
}

/// Runs the relay once for each list of steps, with a power loss after each. Returns whether each
/// slot is valid in the end.
fn validity_after(runs: &[(bool, &[&[Step]])]) -> Vec<bool> {
    let disk = FaultyDisk::new(0, None);
    let mut relay = Relay::new(&disk).unwrap();
    for (is_held, steps) in runs {
        relay.run(*is_held, steps.concat()).unwrap();
        disk.lose_power();
    }
    assert_eq!(relay.forks(), 1);
    relay.validity()
}

#[test]
fn the_first_limit_covers_output_that_was_rendered_before_the_decoder_failed() {
    let late = &[WRITE, Decode, Render(0), Disconnect(1), FailDecoder];
    let first: &[&[Step]] = &[STREAMING, late, &[Close, Hold, Send(0)]];
    let runs = [(false, first), (true, &[&[Promote(1), Fork]])];
    assert_eq!(validity_after(&runs), [false, true]);
}

#[test]
fn a_crash_costs_streaming_slots_their_validity_only_without_a_limit() {
    let more = &[Close, Hold, Report(0), Raise, Decode, WRITE, Decode];
    let fork: &[&[Step]] = &[&[PromoteStandby, Fork]];
    let held = validity_after(&[(true, &[STREAMING, more, SEND_BOTH]), (true, fork)]);
    assert_eq!(held, [true, true]);
    let open = validity_after(&[(false, &[STREAMING, &[Report(0), WRITE]]), (false, fork)]);
    assert_eq!(open, [false, false]);
}

#[test]
fn a_position_from_before_a_fork_sets_no_limit_after_it() {
    let stale = &[WRITE, Decode, Close, Report(0), Promote(1), Fork, WRITE];
    let steps: &[&[Step]] = &[STREAMING, stale, &[Hold, Close, Hold, Raise]];
    assert_eq!(validity_after(&[(false, steps)]), [true, true]);
}
