//! The layout of `docs/production.md`, with the configuration that is printed there: three hosts
//! under Patroni, twin relays, a subscription, Debezium and a standby.
//!
//! Faults come in an order that `WALRELAY_SEED` decides, and `WALRELAY_FAULTS` says how many. Nobody
//! touches a consumer, a slot or a setting, and each consumer must end equal to the database.

mod balancer;
#[allow(dead_code)]
#[path = "../subscribers/connector.rs"]
mod connector;
mod consumers;
mod faults;
#[path = "../subscribers/java.rs"]
mod java;
mod patroni;
mod pauses;
mod relays;
mod workload;

use std::time::Instant;

use consumers::Consumers;
use faults::{Fault, Layout};
use patroni::Cluster;
use pauses::Pauses;
use relays::Relays;
use walrelay_integration::*;
use workload::Workload;

const PG: Pg = Pg::V18;
/// What the manual has in the place of every password.
const PASSWORD: &str = "change-me";
/// The slots on a database host that are not Patroni's.
const RELAY_SLOTS: &str =
    "SELECT slot_name FROM pg_replication_slots WHERE slot_name !~ '^db' ORDER BY 1";

/// The manual's first block of code in this language.
fn from_manual(language: &str) -> &'static str {
    let manual = include_str!("../../../docs/production.md");
    let (_, rest) = manual.split_once(&format!("```{language}\n")).unwrap();
    rest.split_once("```").unwrap().0
}

/// A connection string that lists all of `hosts`, for the first one's role.
fn host_list(hosts: &[Endpoint]) -> String {
    let list = conninfo_of(&hosts.iter().collect::<Vec<_>>());
    let user = &hosts[0].user;
    format!("{list} user={user} password={PASSWORD} dbname=postgres")
}

#[test]
fn every_consumer_ends_equal_to_the_database_with_no_operator() {
    let (seed, count) = (
        env_or("WALRELAY_SEED", 1),
        env_or("WALRELAY_FAULTS", 4) as usize,
    );
    let mut random = fastrand::Rng::with_seed(seed);
    let cluster = Cluster::start(3);
    cluster
        .primary()
        .exec(&[workload::TABLES, workload::SCHEMA].concat());
    let relays = Relays::start(&cluster);
    let transactions = Workload::transactions(cluster.primary());
    let consumers = Consumers::start(&cluster, &relays);
    let mut layout = Layout {
        // Debezium's first snapshot fails if a table is dropped under it.
        workloads: [transactions, Workload::ddl(cluster.primary())],
        cluster,
        relays,
        consumers,
    };
    layout.wait_until_whole();

    let (mut pauses, mut deck, began) = (Pauses::default(), Vec::new(), Instant::now());
    for number in 1..=count {
        if deck.is_empty() {
            deck = Fault::ALL.into_iter().take(count).collect();
            random.shuffle(&mut deck);
        }
        let fault = deck.pop().unwrap();
        let at = began.elapsed().as_secs();
        println!("seed {seed}, fault {number} at {at} s: {}", fault.name());
        layout.consumers.take_pauses();
        layout.suffer(fault, &mut random);
        layout.wait_until_whole();
        let longest = layout.consumers.take_pauses();
        println!("  pauses: {longest:.1?}");
        pauses.add(fault, longest);
    }

    Workload::stop_all(layout.workloads, &layout.cluster.primary());
    layout.consumers.assert_equal_to(&layout.cluster.primary());
    layout.relays.assert_no_slot_is_lost();
    for host in layout.cluster.endpoints() {
        host.wait_value(RELAY_SLOTS, "relay1\nrelay2");
    }
    println!("\n{pauses}");
}

#[test]
fn the_relay_names_patroni_when_that_drops_its_slot() {
    let cluster = Cluster::start(1);
    let primary = cluster.primary();
    let [mut ignored, mut unknown] = ["relay1", ""].map(|slot| {
        let relay = Walrelay::relay(&primary.login("relay", Some(PASSWORD)));
        relay.set("primary_slot_name", slot).start()
    });
    ignored.stop();
    unknown.stop();
    // Patroni looks for slots that it does not know only now and then, as after a restart.
    cluster.restart();
    primary.wait_value(RELAY_SLOTS, "relay1");
    unknown.start();
    let complaint = "Patroni drops the slots that it does not know";
    unknown.process().wait_for_output(complaint);
    ignored.start();
    ignored.process().wait_for_output("streaming from");
    assert!(!ignored.log().contains(complaint));
}
