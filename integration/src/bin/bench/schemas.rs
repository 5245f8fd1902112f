//! Large schemas and frequent DDL, on PostgreSQL itself and on a relay of it.

use std::time::Instant;

use walrelay_integration::*;

use crate::backlog::{
    MEMORY, backlog, delivered, delivered_of, mark_end, relay_of, repeat, upstream,
};
use crate::consumers;
use crate::results::Results;
use crate::server::{POSTGRES, WALRELAY};
use crate::{Options, Workload};

pub const WORKLOADS: &[Workload] = &[
    Workload {
        name: "many-tables",
        title: "30,000 transactions over 2,000 tables of 30 columns",
        run: many_tables,
    },
    Workload {
        name: "publications",
        title: "30,000 transactions over 700 tables, each with a publication",
        run: publications,
    },
    Workload {
        name: "wide",
        title: "One transaction over 3,000 tables of 200 columns",
        run: wide_transaction,
    },
    Workload {
        name: "one-of-many",
        title: "A slot that publishes one table of 1,000 busy ones",
        run: one_of_many,
    },
    Workload {
        name: "temporary",
        title: "2,000 transactions, each with a temporary table",
        run: temporary_tables,
    },
    Workload {
        name: "partitions",
        title: "100,000 rows in 2,000 partitions",
        run: partitions,
    },
    Workload {
        name: "later-slot",
        title: "A later slot, with 1,200 tables and publications",
        run: later_slot,
    },
    Workload {
        name: "first-slot",
        title: "A first slot, with 10,000 tables of 10 columns",
        run: first_slot,
    },
];

/// Stops the benchmark unless slot `index` delivers the same row on both sides.
fn assert_same_row(upstream: &Endpoint, relay: &Endpoint, index: usize) {
    upstream.exec("INSERT INTO t1 VALUES (1)");
    mark_end(upstream);
    let expected = delivered(upstream, index);
    assert_eq!((delivered(relay, index), expected.0), (expected, 1));
}

/// Creates `t1`, `t2` and so on, each with `width` integer columns.
fn create_tables(upstream: &Endpoint, count: u64, width: u32) {
    let columns = String::from_iter((2..=width).map(|column| format!(", c{column} int")));
    let create = format!("EXECUTE format('CREATE TABLE t%s (id int{columns})', i)");
    repeat(upstream, count, 200, &create);
}

/// A statement for [`repeat`] that inserts `rows` rows into each of `tables` tables in turn.
fn insert_in_turn(tables: u64, rows: u64) -> String {
    format!(
        "EXECUTE format('INSERT INTO t%s SELECT generate_series(%s, %2$s + {rows} - 1)', \
         1 + i::int8 * 7919 % {tables}, i)"
    )
}

fn many_tables(options: &Options, results: &mut Results) {
    let (tables, transactions) = (options.scaled(2000), options.scaled(30_000));
    let setup = |upstream: &Endpoint| create_tables(upstream, tables, 30);
    let load = |upstream: &Endpoint| repeat(upstream, transactions, 1, &insert_in_turn(tables, 1));
    backlog(options, results, transactions, setup, load);
}

fn publications(options: &Options, results: &mut Results) {
    let (tables, transactions) = (options.scaled(700), options.scaled(30_000));
    let setup = |upstream: &Endpoint| {
        create_tables(upstream, tables, 3);
        let publish = "EXECUTE format('CREATE PUBLICATION tenant_%s FOR TABLE t%1$s', i)";
        repeat(upstream, tables, 100, publish);
    };
    let load = |upstream: &Endpoint| repeat(upstream, transactions, 1, &insert_in_turn(tables, 1));
    backlog(options, results, transactions, setup, load);
}

fn wide_transaction(options: &Options, results: &mut Results) {
    const ROWS: u64 = 100;
    let tables = options.scaled(3000);
    let setup = |upstream: &Endpoint| create_tables(upstream, tables, 200);
    let load = |upstream: &Endpoint| {
        let mut conn = upstream.connect();
        conn.exec("BEGIN");
        for table in 1..=tables {
            conn.exec(&format!(
                "INSERT INTO t{table} SELECT generate_series(1, {ROWS})"
            ));
        }
        conn.exec("COMMIT");
    };
    backlog(options, results, ROWS * tables, setup, load);
}

/// The relay has decoded the load before its slots read, so this is the cost of a reader alone.
fn one_of_many(options: &Options, results: &mut Results) {
    /// A narrow slot costs less than one tick of the CPU clock, so several are read.
    const NARROW_SLOTS: usize = 20;
    const CPU: &str = "seconds of its own CPU a slot";
    let (tables, transactions) = (options.scaled(1000), options.scaled(10_000));
    for _ in 0..options.runs {
        let mut upstream = upstream();
        create_tables(&upstream, tables, 5);
        upstream.exec("CREATE PUBLICATION narrow FOR TABLE t1");
        let mut relay = relay_of(&upstream);
        consumers::create_slots(&relay, 0..NARROW_SLOTS + 1);
        consumers::create_slots(&upstream, 0..1);
        repeat(&upstream, transactions, 1, &insert_in_turn(tables, 100));
        mark_end(&upstream);
        catch_up(&relay, &upstream);
        relay.wait_value(
            "SELECT count(*) > 0 FROM pg_logical_slot_peek_binary_changes('consumer_0', NULL, NULL, \
             'proto_version', '1', 'publication_names', 'narrow')",
            "t",
        );

        let before = upstream.usage().cpu_seconds;
        let expected = delivered_of(&upstream, 0, "narrow");
        results.record(POSTGRES, CPU, upstream.usage().cpu_seconds - before);
        assert_eq!(expected.0, 100 * (transactions / tables));
        let before = relay.usage().cpu_seconds;
        for index in 0..NARROW_SLOTS {
            // Readers whose options differ share no output, so each pays in full.
            assert_eq!(
                delivered_of(
                    &relay,
                    index,
                    &format!("narrow{}", ", narrow".repeat(index))
                ),
                expected
            );
        }
        let between = relay.usage().cpu_seconds;
        results.record(WALRELAY, CPU, (between - before) / NARROW_SLOTS as f64);
        assert_eq!(delivered(&relay, NARROW_SLOTS).0, 100 * transactions);
        let wide = relay.usage().cpu_seconds - between;
        results.record("walrelay, a slot of all tables", CPU, wide);
    }
}

fn temporary_tables(options: &Options, results: &mut Results) {
    let transactions = options.scaled(2000);
    let setup = |upstream: &Endpoint| {
        create_tables(upstream, 20, 1);
        let publish = "EXECUTE format('CREATE PUBLICATION p%s FOR TABLE t1 WHERE (id = %s)', i, i)";
        repeat(upstream, 500, 100, publish);
    };
    let inserts =
        String::from_iter((1..=20).map(|table| format!("; INSERT INTO t{table} VALUES (i)")));
    let body = format!("CREATE TEMPORARY TABLE x (a int) ON COMMIT DROP{inserts}");
    let load = |upstream: &Endpoint| repeat(upstream, transactions, 1, &body);
    backlog(options, results, 20 * transactions, setup, load);
}

fn partitions(options: &Options, results: &mut Results) {
    let (partitions, transactions) = (options.scaled(2000), options.scaled(1000));
    let setup = |upstream: &Endpoint| {
        upstream.exec("CREATE TABLE parent (id int, part int, note text) PARTITION BY LIST (part)");
        let create =
            "EXECUTE format('CREATE TABLE t%s PARTITION OF parent FOR VALUES IN (%s)', i, i)";
        repeat(upstream, partitions, 100, create);
    };
    let body = format!(
        "INSERT INTO parent SELECT n, 1 + n::int8 * 7919 % {partitions}, md5(n::text) \
         FROM generate_series(100 * i, 100 * i + 99) n"
    );
    let load = |upstream: &Endpoint| repeat(upstream, transactions, 1, &body);
    backlog(options, results, 100 * transactions, setup, load);
}

fn later_slot(options: &Options, results: &mut Results) {
    const SLOTS: usize = 10;
    let create =
        "EXECUTE format('CREATE TABLE t%s (id int); CREATE PUBLICATION p%1$s FOR TABLE t%1$s', i)";
    for _ in 0..options.runs {
        let mut upstream = upstream();
        repeat(&upstream, options.scaled(1200), 100, create);
        let mut relay = relay_of(&upstream);
        consumers::create_slots(&relay, 0..1);
        for (side, server) in [(POSTGRES, &mut upstream), (WALRELAY, &mut relay)] {
            let (started, before) = (Instant::now(), server.usage().cpu_seconds);
            consumers::create_slots(server, 1..1 + SLOTS);
            let seconds = started.elapsed().as_secs_f64();
            let cpu = server.usage().cpu_seconds - before;
            results.record(side, "seconds a slot", seconds / SLOTS as f64);
            results.record(side, "seconds of its own CPU a slot", cpu / SLOTS as f64);
        }
        assert_same_row(&upstream, &relay, SLOTS);
    }
}

fn first_slot(options: &Options, results: &mut Results) {
    let upstream = upstream();
    create_tables(&upstream, options.scaled(10_000), 10);
    for index in 0..options.runs as usize {
        let mut relay = relay_of(&upstream);
        let started = Instant::now();
        consumers::create_slots(&relay, index..index + 1);
        let (seconds, usage) = (started.elapsed().as_secs_f64(), relay.usage());
        results.record(WALRELAY, MEMORY, usage.peak_bytes / f64::from(1 << 20));
        results.record(WALRELAY, "seconds of its own CPU", usage.cpu_seconds);
        results.record(WALRELAY, "seconds", seconds);
        consumers::create_slots(&upstream, index..index + 1);
        assert_same_row(&upstream, &relay, index);
        drop(relay);
        let relays = "FROM pg_replication_slots WHERE slot_type = 'physical'";
        upstream.wait_value(&format!("SELECT count(*) {relays} AND active"), "0");
        upstream.exec(&format!(
            "SELECT pg_drop_replication_slot(slot_name) {relays}"
        ));
    }
}
