//! A real subscriber that applies large transactions while they are open.

use walrelay_integration::*;

use crate::{Pair, hold_for, set_on_relay};

fn subscriber_ends_equal(pg: Pg, streaming: &str) {
    let mut pair = Pair::start(pg);
    pair.old
        .exec("CREATE PUBLICATION p FOR TABLE t; GRANT SELECT ON t TO relay");
    let mut relay = pair.relay("postgres");
    set_on_relay(&relay, "logical_decoding_work_mem", "64kB");
    hold_for(&relay, "standby");
    let subscriber = pg
        .cluster()
        .set("wal_retrieve_retry_interval", "100ms")
        .start();
    subscriber.exec("CREATE TABLE t (id int PRIMARY KEY)");
    subscriber.exec(&format!(
        "CREATE SUBSCRIPTION s CONNECTION '{}' PUBLICATION p WITH (streaming = {streaming}, copy_data = false)",
        relay.conninfo()
    ));

    // Adds rows in an open transaction, and waits until the subscriber has been sent some of them.
    let mut next = 0;
    let mut stream = |writer: &mut Conn, primary: &Endpoint, relay: &Walrelay| {
        let streamed = || relay.metrics().sum("walrelay_output_streamed_bytes_total");
        let before = streamed();
        next += 20_000;
        writer.exec(&format!(
            "INSERT INTO t SELECT generate_series({next} + 1, {next} + 19000)"
        ));
        primary.exec(&format!("INSERT INTO t VALUES ({next})"));
        wait_until("rows are streamed", || streamed() > before + 500_000.0);
    };
    let digest = "SELECT count(*), sum(id) FROM t";
    let mut writer = pair.old.connect();

    for (begin, end) in [
        ("BEGIN", "SAVEPOINT a"),
        ("SAVEPOINT b", "RELEASE b"),
        ("", "ROLLBACK TO a"),
        ("", "COMMIT"),
        ("BEGIN", "ROLLBACK"),
    ] {
        writer.exec(begin);
        stream(&mut writer, &pair.old, &relay);
        writer.exec(end);
    }
    subscriber.wait_value(digest, &pair.old.value(digest));
    assert_eq!(
        subscriber.value("SELECT apply_error_count FROM pg_stat_subscription_stats"),
        "0"
    );

    writer.exec("BEGIN");
    stream(&mut writer, &pair.old, &relay);
    relay.exec(
        "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = 's'",
    );
    stream(&mut writer, &pair.old, &relay);
    relay.kill();
    relay.start();
    stream(&mut writer, &pair.old, &relay);
    writer.exec("COMMIT");
    subscriber.wait_value(digest, &pair.old.value(digest));

    // The commit reaches the relay but not the standby, so the failover takes it back.
    writer.exec("BEGIN");
    stream(&mut writer, &pair.old, &relay);
    pair.isolate_standby();
    writer.exec("INSERT INTO t SELECT generate_series(-19000, -1); COMMIT");
    catch_up(&relay, &pair.old);
    pair.fail_over(&relay);
    set_on_relay(&relay, "synchronized_standby_slots", "");
    let mut writer = pair.new.connect();
    writer.exec("BEGIN");
    stream(&mut writer, &pair.new, &relay);
    writer.exec("COMMIT");
    subscriber.wait_value(digest, &pair.new.value(digest));
    assert_eq!(pair.new.value("SELECT count(*) FROM t WHERE id < 0"), "0");
}

#[test]
fn with_parallel_apply_through_rollbacks_a_reconnect_a_kill_and_a_failover() {
    subscriber_ends_equal(Pg::V18, "parallel");
}

#[test]
fn with_spooled_apply_through_the_same() {
    subscriber_ends_equal(Pg::V15, "on");
}
