//! Tools that wrap the slot views and functions in SQL of their own.

use std::process::Command;

use walrelay_integration::*;

/// A relay with the slots `idle` and `busy`, and the connection that streams from the second.
fn monitored() -> (Postgres, Walrelay, Conn) {
    let postgres = Pg::V15.start();
    let relay = Walrelay::relay(&postgres).start();
    relay.exec("SELECT pg_create_physical_replication_slot('idle', true)");
    relay.exec("SELECT pg_create_logical_replication_slot('busy', 'test_decoding')");
    let parameters = [("replication", "database"), ("application_name", "orders")];
    let mut consumer = relay.connect_with(&parameters);
    consumer.start_stream("START_REPLICATION SLOT busy LOGICAL 0/0");
    postgres.exec("CREATE TABLE t AS SELECT 1");
    let end = catch_up(&relay, &postgres);
    consumer.read_logical(end);
    consumer.acknowledge(end);
    relay.wait_value(
        "SELECT replay_lsn IS NOT NULL FROM pg_stat_replication",
        "t",
    );
    (postgres, relay, consumer)
}

#[test]
fn postgres_exporter_reports_the_relays_slots_and_senders() {
    let (_postgres, relay, _consumer) = monitored();
    let port = free_port();
    let exporter = Command::new("prometheus-postgres-exporter")
        .env("DATA_SOURCE_NAME", relay.conninfo() + " sslmode=disable")
        .arg(format!("--web.listen-address=127.0.0.1:{port}"))
        .start();
    let (_, page) = wait_for("the exporter", || http_get(port, "/metrics").ok());
    let metrics = Metrics::parse(page);
    assert_eq!(metrics.sum("pg_up"), 1.0);
    assert_eq!(
        metrics.sum("pg_exporter_last_scrape_error"),
        0.0,
        "{}",
        exporter.stderr()
    );
    assert!(
        !exporter.stderr().contains("level=error"),
        "{}",
        exporter.stderr()
    );
    let active = |slot| metrics.get("pg_replication_slots_active", &[("slot_name", slot)]);
    assert_eq!(
        ["busy", "idle", "walrelay"].map(active),
        [Some(1.0), Some(0.0), None]
    );
    let lag = |name| {
        metrics.get(
            "pg_stat_replication_pg_wal_lsn_diff",
            &[("application_name", name)],
        )
    };
    assert_eq!(
        ["orders", "walrelay"].map(|name| lag(name).is_some()),
        [true, false]
    );
}

#[test]
fn check_postgres_reports_the_relays_slots_and_senders() {
    let (_postgres, relay, _consumer) = monitored();
    let check = |args: &[&str]| {
        Command::new("check_postgres")
            .env("PGBINDIR", Pg::V15.bin())
            .args([
                "--no-check_postgresrc",
                "--host=127.0.0.1",
                "--dbuser=postgres",
            ])
            .arg(format!("--port={}", relay.port))
            .args(args)
            .run()
    };
    let slots = check(&["--action=replication_slots", "--warning=1GB"]).ok();
    assert!(
        slots.contains(" OK: ") && !slots.contains("walrelay"),
        "{slots}"
    );
    assert!(
        slots.contains("busy: ") && slots.contains("(logical "),
        "{slots}"
    );
    assert!(
        slots.contains("idle: ") && slots.contains(" inactive)"),
        "{slots}"
    );
    let behind = check(&[
        "--action=replication_slots",
        "--critical=1",
        "--include=idle",
    ]);
    assert!(behind.stdout.contains(" CRITICAL: "), "{behind:?}");
    // It has no action for senders, so its users write the query.
    let query = "--query=WITH senders AS (TABLE pg_stat_replication) \
                 SELECT string_agg(application_name, ',') AS result FROM senders";
    let senders = check(&[
        "--action=custom_query",
        "--valtype=string",
        "--warning=orders",
        query,
    ]);
    assert!(senders.stdout.contains(" WARNING: "), "{senders:?}");
}

#[test]
fn pg_createsubscriber_turns_a_standby_of_the_relay_into_its_subscriber() {
    let postgres = Pg::V18.start();
    postgres.exec("CREATE TABLE t (k int PRIMARY KEY); INSERT INTO t VALUES (1)");
    let relay = Walrelay::relay(&postgres).start();
    relay.exec("SELECT pg_create_physical_replication_slot('standby', true)");
    let cluster = Pg::V18.cluster().set("primary_slot_name", "standby");
    let mut standby = cluster.standby_of(&relay);
    standby.stop();
    postgres.exec("INSERT INTO t VALUES (2)");

    let data = standby.data_dir();
    (Pg::V18
        .server_command("pg_createsubscriber")
        .arg("-D")
        .arg(&data))
    .arg("--socketdir")
    .arg(data.parent().unwrap())
    .args(["--subscriber-port", &standby.port.to_string()])
    .args(["--publisher-server", &relay.conninfo()])
    .args(["--subscriber-username=postgres", "--recovery-timeout=60"])
    .args(["--database=postgres", "--replication-slot=converted"])
    .ok();
    standby.start();
    postgres.exec("INSERT INTO t VALUES (3)");
    standby.wait_value("SELECT sum(k), pg_is_in_recovery() FROM t", "6|f");
    let slots = "SELECT slot_name, active FROM pg_replication_slots";
    assert_eq!(relay.rows(slots), ["converted|t"]);
    assert_eq!(postgres.rows(slots), ["walrelay|t"]);
}

#[test]
fn a_slot_is_adopted_from_another_relay() {
    let postgres = Pg::V17.start();
    postgres.exec("CREATE TABLE t (k int)");
    let [old, new] = ["old", "new"].map(|slot| {
        Walrelay::relay(&postgres)
            .set("primary_slot_name", slot)
            .start()
    });
    old.exec("SELECT pg_create_logical_replication_slot('cdc', 'test_decoding')");
    let insert_and_consume = |k: u32, from: &Endpoint| {
        postgres.exec(&format!("INSERT INTO t VALUES ({k})"));
        let rows = "SELECT data FROM pg_logical_slot_get_changes('cdc', NULL, NULL) WHERE data LIKE 'table%'";
        assert_eq!(
            from.rows(rows),
            [format!("table public.t: INSERT: k[integer]:{k}")]
        );
    };
    postgres.exec("CREATE TABLE unconfirmed ()");
    let mut adoption = Walrelay::command()
        .args(["slots", "adopt", "cdc", "--drop-original"])
        .args(["--server", &new.conninfo(), "--upstream", &old.conninfo()])
        .start();
    adoption.wait_for_output("Waiting for the consumer to confirm");
    insert_and_consume(1, &old);
    adoption.wait_for_output("is ready");
    let position =
        |on: &Endpoint| on.lsn("SELECT max(confirmed_flush_lsn) FROM pg_replication_slots");
    wait_eq(position(&old), || position(&new));
    insert_and_consume(2, &new);
    assert!(adoption.wait().ok().contains("is dropped"));
    assert!(
        old.rows("SELECT slot_name FROM pg_replication_slots")
            .is_empty()
    );
}
