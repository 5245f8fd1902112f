//! Statements that need both a relay and its upstream.

use walrelay_integration::*;

use crate::transcript::*;
use crate::{POSTGRES, RELAY, new_database};

fn create_slot(server: &Endpoint, name: &str) {
    server.exec(&format!(
        "SELECT pg_create_logical_replication_slot('{name}', 'test_decoding')"
    ));
}

fn extended_exchanges(end: &str) -> Vec<Messages> {
    let peek = "SELECT xid, data, $3::jsonb FROM pg_logical_slot_peek_changes($1, NULL, $2)";
    let values = [&b"mix_b"[..], b"\0\0\0\x01", b"{}"].map(Some);
    let slots = "SELECT slot_name FROM pg_catalog.pg_replication_slots WHERE slot_name ~ $1";
    let list = || vec![bind("", "slots", &["^mix_x"]), execute("", 0), SYNC];
    vec![
        vec![parse("peek", peek, &[]), describe("Speek"), SYNC],
        vec![
            bind_as("p", "peek", &values, [&[0, 1, 0], &[1]]),
            describe("Pp"),
            execute("p", 1),
            parse("slots", slots, &[]),
            execute("p", 0),
            close("Speek"),
            SYNC,
        ],
        list(),
        [
            run(
                "SELECT slot_name ~ 'x' FROM pg_create_physical_replication_slot($1)",
                &["mix_x"],
            ),
            list(),
        ]
        .concat(),
        [
            run("SELECT pg_drop_replication_slot($1), 'a' ~ 'a'", &["mix_x"]),
            list(),
        ]
        .concat(),
        pipeline(&["SELECT nope FROM pg_replication_slots, known", "SELECT 1"]),
        pipeline(&[
            "BEGIN",
            "DECLARE e CURSOR FOR SELECT data FROM pg_logical_slot_get_changes('mix_b', NULL, 1)",
            "FETCH ALL FROM e",
            "COMMIT",
            &format!("SELECT md5(data) FROM pg_logical_slot_peek_changes('mix_b', {end}, NULL)"),
        ]),
    ]
}

#[test]
fn slot_queries_answer_as_on_postgresql() {
    for version in [Pg::V15, Pg::V18] {
        let postgres = version
            .cluster()
            .set("autovacuum", "off")
            .set("max_replication_slots", "20")
            .start();
        let relay = Walrelay::relay(&postgres).start();
        postgres.exec(
            "CREATE TABLE known AS SELECT 'mix_a'::name AS slot_name, 'me' AS owner;
             CREATE SCHEMA mine; CREATE TABLE mine.pg_replication_slots AS SELECT 'own' AS mine;
             CREATE TABLE t (a text)",
        );
        let servers: [&Endpoint; 2] = [&postgres, &relay];
        for server in servers {
            create_slot(server, "mix_a");
            create_slot(server, "mix_b");
            server.exec("SELECT pg_create_physical_replication_slot('mix_p', true)");
        }
        for value in [
            r"E'''); DROP TABLE t; --\\\n\x01'",
            "'é\"'",
            "NULL",
            "'d'",
            "'e'",
        ] {
            postgres.exec(&format!("INSERT INTO t VALUES ({value})"));
        }
        let end = format!("'{}'", postgres.flush_lsn());
        let lines = include_str!("scripts/mixed.sql").replace(":end", &end);
        let exchanges = Vec::from_iter(extended_exchanges(&end).into_iter().chain(script(&lines)));
        let answers = |server: &Endpoint| {
            let mut connection = server.connect();
            Vec::from_iter(exchanges.iter().map(|sent| exchange(&mut connection, sent)))
        };
        let expected = answers(&postgres);
        // Without slots of its own, the upstream cannot give the right answer by mistake.
        postgres.exec(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots
             WHERE slot_name ~ '^mix_'",
        );
        for ((sent, expected), actual) in exchanges.iter().zip(expected).zip(answers(&relay)) {
            assert_eq!(actual, expected, "{}", sent[0].1.escape_ascii());
        }
    }
}

#[test]
fn a_get_moves_its_slot_only_when_its_statement_has_succeeded() {
    let postgres = Pg::V18.start();
    let relay = Walrelay::relay(&postgres)
        .set("max_message_size", "64kB")
        .start();
    postgres.exec(
        "CREATE TABLE t (a text); CREATE TABLE got (a text UNIQUE DEFERRABLE INITIALLY DEFERRED)",
    );
    create_slot(&relay, "s");
    for _ in 0..2 {
        postgres.exec("INSERT INTO t VALUES (repeat('x', 40000))");
    }
    let mut connection = relay.connect();
    let insert = |value: &str, count: &str| {
        format!(
            "INSERT INTO got SELECT {value} FROM pg_logical_slot_get_changes('s', NULL, {count})"
        )
    };
    connection
        .error(&insert("data::int", "1"))
        .is("22P02", "BEGIN");
    connection
        .error(&insert("'same'", "1"))
        .is("23505", "got_a_key");
    let too_much = connection.error(&insert("md5(data)", "NULL"));
    too_much.is("54000", "too much");
    assert!(too_much.hint.contains("upto_nchanges"));
    connection
        .error(&format!("{}; SELEC 1", insert("md5(data)", "1")))
        .is("42601", "SELEC");
    connection
        .error("SELECT lsn FROM pg_logical_slot_get_changes('s', NULL, 1); SELEC 1")
        .is("42601", "SELEC");
    connection.exec(r#"SELECT U&"pg_create_physical_replication_sl\006Ft"('escaped')"#);
    connection.exec("SELECT pg_drop_replication_slot('escaped')");
    let some_rows = "SELECT md5(data) FROM pg_logical_slot_get_changes('s', NULL, 1)";
    let suspended = vec![
        query("BEGIN"),
        parse("", some_rows, &[]),
        bind("", "", &[]),
        execute("", 1),
        SYNC,
        query("ROLLBACK"),
    ];
    exchange(&mut connection, &suspended);
    connection.exec("EXPLAIN SELECT * FROM pg_logical_slot_get_changes('s', NULL, NULL)");

    let left = "SELECT count(*) FROM pg_logical_slot_peek_changes('s', NULL, NULL) WHERE data LIKE 'table public.t:%'";
    assert_eq!(connection.value(left), "2");
    connection.exec(&insert("md5(data)", "1"));
    assert_eq!(connection.value(left), "1");
}

#[test]
fn a_slot_is_never_advanced_where_postgresql_might_not_call_the_function() {
    let database = new_database(&RELAY, "narrowed");
    create_slot(&database, "narrowed");
    let mut connection = database.connect();
    connection.exec("CREATE TABLE w AS SELECT 'narrowed'::name AS n");
    let call = "pg_replication_slot_advance(n, pg_current_wal_lsn())";
    for sql in [
        format!("SELECT 1 FROM w JOIN LATERAL {call} ON n = 'other'"),
        format!("SELECT count({call}) FILTER (WHERE n = 'other') FROM w"),
        format!("WITH x AS (SELECT {call} FROM w) SELECT * FROM x LIMIT 0"),
        format!("WITH x AS (SELECT {call} FROM w) SELECT * FROM x WHERE false"),
        format!("WITH x AS (SELECT {call} FROM w) SELECT * FROM w"),
        format!("CREATE TABLE z AS SELECT {call}::text FROM w WITH NO DATA"),
        "SELECT (n).pg_drop_replication_slot FROM w".to_owned(),
        "DO $$ BEGIN SET LOCAL ROLE pg_monitor; PERFORM pg_drop_replication_slot('narrowed'); END $$".to_owned(),
    ] {
        assert_eq!(connection.error(&sql).code, "0A000", "{sql}");
    }

    // The relay runs this itself, since the upstream cannot read changes for each row of a view.
    let waiting = "SELECT (SELECT count(*) FROM pg_logical_slot_peek_changes(s.slot_name, NULL, NULL)
                   WHERE data ILIKE 'table%') FROM pg_replication_slots s WHERE slot_name = 'narrowed'";
    assert_eq!(connection.value(waiting), "1");
    connection.exec(&format!(
        "WITH x (a) AS (SELECT {call} FROM w) SELECT * FROM x"
    ));
    assert_eq!(connection.value(waiting), "0");
    let aliased = "SELECT slot_name FROM w AS set, pg_replication_slots WHERE slot_name = n";
    assert_eq!(connection.value(aliased), "narrowed");
    connection.exec("SELECT pg_drop_replication_slot('narrowed')");
}

#[test]
fn no_statement_acts_on_the_upstreams_slots_unseen() {
    let mut connection = new_database(&RELAY, "unseen").connect();
    let create = "pg_create_physical_replication_slot('unseen')";
    for body in [
        format!("EXECUTE $q$ SELECT {create} $q$;"),
        format!("PERFORM {create}; EXCEPTION WHEN duplicate_object THEN NULL;"),
    ] {
        let error = connection.error(&format!("DO $$ BEGIN {body} END $$"));
        assert!(error.code == "0A000" && !error.hint.is_empty(), "{error:?}");
    }
    let definition =
        format!("CREATE FUNCTION f() RETURNS void LANGUAGE sql AS $$ SELECT {create} $$");
    connection.query(&definition).ok().notices[0].is("01000", "will be the upstream's");
    let failing = format!("DO $$ BEGIN PERFORM {create}; RAISE 'no'; END $$");
    connection.error(&failing).is("P0001", "no");
    connection.exec(&format!("DO $$ BEGIN PERFORM {create}; END $$"));
    let count = "SELECT count(*) FROM pg_replication_slots WHERE slot_name = 'unseen'";
    assert_eq!([POSTGRES.value(count), connection.value(count)], ["0", "1"]);
    connection.exec("SELECT pg_drop_replication_slot('unseen')");
}

#[test]
fn a_slots_holder_is_ended_in_each_usual_way() {
    create_slot(&RELAY, "held");
    let active_pid = "SELECT active_pid FROM pg_replication_slots WHERE slot_name = 'held'";
    for way in [
        "SELECT pg_terminate_backend($1)",
        "SELECT pg_terminate_backend(':pid')",
        "SELECT pg_terminate_backend(:own)",
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'holder'",
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity JOIN pg_replication_slots ON pid = active_pid WHERE slot_name = 'held'",
        "DO $$ BEGIN PERFORM pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = 'held'; END $$",
    ] {
        let mut holder = RELAY.logical();
        holder.exec("SET application_name = holder");
        let own = way
            .contains(":own")
            .then(|| holder.value("SELECT pg_backend_pid()"));
        holder.start_stream("START_REPLICATION SLOT held LOGICAL 0/0");
        let pid = RELAY.value(active_pid);
        let sql = way
            .replace(":pid", &pid)
            .replace(":own", &own.unwrap_or_default());
        let values = Vec::from_iter(way.contains("$1").then_some(&*pid));
        let answers = exchange(
            &mut RELAY.connect(),
            &[run(&sql, &values), vec![SYNC]].concat(),
        );
        let is_true =
            |line: &String| line.starts_with('D') && line.ends_with('t') || line == "C DO.";
        assert!(answers.iter().any(is_true), "{way}: {answers:?}");
        RELAY.wait_value(&active_pid.replace("active_pid", "active"), "f");
    }
    RELAY.exec("SELECT pg_drop_replication_slot('held')");
}

#[test]
fn a_standby_runs_mixed_statements_and_an_outage_is_not_silent() {
    let primary = Pg::V18.start();
    let mut standby = Pg::V18.cluster().standby_of(&primary);
    let relay = Walrelay::relay(&standby).start();
    let mut monitor = relay.connect();
    relay.exec("DO $$ BEGIN PERFORM pg_create_physical_replication_slot('s', true); END $$");
    assert_eq!(
        relay.value("SELECT json_agg(slot_name) FROM pg_replication_slots"),
        "[\"s\"]"
    );

    let setting = "SELECT slot_name, (SELECT count(*) FROM pg_settings WHERE name = 'max_worker_processes') FROM pg_replication_slots";
    assert_eq!(monitor.value(setting), "s|1");
    standby.stop();
    relay.wait_value("SELECT status FROM pg_stat_wal_receiver", "connecting");
    let alone = monitor.query(setting).ok();
    assert_eq!(alone.lines(), ["s|0"]);
    assert!(alone.notices[0].detail.contains("pg_settings"));
}
