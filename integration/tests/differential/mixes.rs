//! Seeded random workloads, with the relay stopped and killed along the way.
//!
//! `WALRELAY_SEEDS` is the number of seeds for each version, and `WALRELAY_FIRST_SEED` the first.

use walrelay_integration::differential::{Pair, Workload};

use super::*;

const ROUNDS: usize = 4;
const STEPS: usize = 70;
const PLUGINS: [(&str, &str); 2] = [
    ("test_decoding", "\"include-timestamp\" '1'"),
    (
        "pgoutput",
        "proto_version '3', publication_names 'everything', messages 'on'",
    ),
];

/// Consumes what the slots have, and returns how many messages were equal. `None` once
/// PostgreSQL has failed to decode its own WAL, which DDL in rolled-back savepoints can cause.
fn judge(pair: &mut Pair, options: &str, seed: u64, workload: &Workload) -> Option<usize> {
    let (native, mut relay) = pair.consume(options);
    if let Some(error) = &native.error {
        assert_eq!(
            (error.code.as_str(), &relay.error),
            ("XX000", &None),
            "seed {seed}: {error:?}"
        );
        eprintln!(
            "seed {seed} is compared only up to PostgreSQL's own failure: {}",
            error.message
        );
        relay.sent.truncate(native.sent.len());
        relay.error.clone_from(&native.error);
    }
    if let Some(difference) = native.difference(&relay) {
        panic!("{}\nseed {seed}: {difference}", workload.script.join("\n"));
    }
    native.error.is_none().then_some(native.sent.len())
}

/// Has the relay read a database's catalogs while the workload changes them.
fn seed_under_load(relay: &Endpoint, workload: &mut Workload) {
    workload.run(STEPS);
    let mut creator = relay.logical();
    creator.send_query(CREATE_SLOT);
    for _ in 0..10 {
        workload.run(STEPS / 3);
        workload.finish();
    }
    creator.reply().ok();
}

/// Half of the time, stops or kills the relay and goes on working without it.
fn maybe_interrupt(relay: &mut Walrelay, workload: &mut Workload, rng: &mut fastrand::Rng) {
    let outage = rng.u32(..6);
    match outage {
        0 => relay.stop(),
        1 => relay.kill(),
        2 => {
            relay.db("walrelay").exec("CHECKPOINT");
            workload.run(rng.usize(..10));
            relay.kill();
        }
        _ => {}
    }
    if outage <= 2 {
        workload.run(rng.usize(..30));
        relay.start();
    }
}

fn run_seed(pg: Pg, seed: u64) -> usize {
    let mut rig = Rig::shared(pg);
    ensure_tablespace(&rig.upstream);
    let database = if seed % 4 == 1 {
        format!("seed_{seed}")
    } else {
        "postgres".into()
    };
    let is_new = database != "postgres";
    if is_new {
        rig.upstream.exec(&format!("CREATE DATABASE {database}"));
    }
    let upstream = rig.upstream.db(&database);
    let mut workload = Workload::new(pg, &upstream, seed);
    if is_new {
        seed_under_load(&rig.reader(&database), &mut workload);
    }
    let two_phase = seed.is_multiple_of(3);
    workload.commits_prepared = two_phase;
    upstream.exec("CREATE PUBLICATION everything FOR ALL TABLES");
    let mut pairs = Vec::from(
        PLUGINS.map(|(plugin, options)| (rig.pair_in(&database, plugin, two_phase), options)),
    );
    let mut rng = fastrand::Rng::with_seed(!seed);
    let mut compared = 0;
    for round in 1..=ROUNDS {
        workload.run(STEPS);
        maybe_interrupt(&mut rig.relay, &mut workload, &mut rng);
        if round == ROUNDS {
            workload.finish();
        }
        if round == ROUNDS || rng.bool() {
            pairs.retain_mut(|(pair, options)| {
                judge(pair, options, seed, &workload)
                    .map(|count| compared += count)
                    .is_some()
            });
        }
    }
    let failed = workload
        .script
        .iter()
        .filter(|line| line.contains("; -- "))
        .count();
    println!(
        "seed {seed}: {failed} of {} statements failed",
        workload.script.len()
    );
    if is_new {
        drop((pairs, workload));
        rig.reader(&database)
            .logical()
            .exec("DROP_REPLICATION_SLOT first");
        rig.upstream
            .exec(&format!("DROP DATABASE {database} (FORCE)"));
    }
    compared
}

fn run(pg: Pg) {
    let first = env_or("WALRELAY_FIRST_SEED", u64::from(pg.major) * 1000);
    let seeds = first..first + env_or("WALRELAY_SEEDS", 2);
    let compared: usize = seeds.clone().map(|seed| run_seed(pg, seed)).sum();
    println!(
        "PostgreSQL {}, seeds {seeds:?}: {compared} messages equal",
        pg.major
    );
    assert!(compared > 0);
}

#[test]
fn on_15() {
    run(Pg::V15);
}

#[test]
fn on_16() {
    run(Pg::V16);
}

#[test]
fn on_17() {
    run(Pg::V17);
}

#[test]
fn on_18() {
    run(Pg::V18);
}
