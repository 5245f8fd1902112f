//! A real subscriber of a database with every extension's types, behind row filters.

use walrelay_integration::{Endpoint, Pg, Walrelay};

use crate::{SAMPLING, extensions};

/// Each table has a column for each sample, but `packed` only for those with a binary form. `write`
/// makes random changes to both, among them updates that carry a row across a filter's edge.
const TABLES: &str = r"
    CREATE VIEW columns AS
        SELECT name, 'c' || id AS col, type, random FROM samples JOIN pg_type ON oid = to_regtype(type),
            unnest('{printed, packed}'::text[]) name WHERE name = 'printed' OR typsend <> 0 ORDER BY id;
    DO $$ DECLARE t record; BEGIN
        FOR t IN SELECT name, string_agg(format('%s %s, %1$s_list %2$s[]', col, type), ',') AS list
            FROM columns GROUP BY name
        LOOP
            EXECUTE format('CREATE TABLE %s (id serial PRIMARY KEY, kind text, doc jsonb, %s)', t.name, t.list);
            EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', t.name);
        END LOOP;
    END $$;
    CREATE PROCEDURE write(count int) LANGUAGE plpgsql AS $$ DECLARE t record; BEGIN
        FOR t IN SELECT name, string_agg(format('(%s)::text::%s, ARRAY[(%1$s)::text::%2$s, NULL]', random, type), ',') AS list
            FROM columns GROUP BY name
        LOOP
            EXECUTE format($x$INSERT INTO %s SELECT nextval('%1$s_id_seq'), pick('Road', 'RIVER', 'rail', 'lake'),
                jsonb_build_object('level', upto(3)), %s FROM generate_series(1, $1)$x$, t.name, t.list) USING count;
            EXECUTE format($x$UPDATE %s SET kind = pick('road', 'River', 'Lake') WHERE upto(2) = 0$x$, t.name);
            EXECUTE format('DELETE FROM %s WHERE upto(9) = 0', t.name);
        END LOOP;
    END $$;";

/// The relay evaluates the first itself, and asks the upstream about the second.
const LOCAL: &str = r#"lower(kind COLLATE "C") <> 'lake' AND doc ->> 'level' <> '0'"#;
const ASKED: &str = "kind ~* '^r(o|i)' AND id::numeric % 5 <> 0";

#[test]
fn a_subscription_through_the_relay_ends_equal_to_a_direct_one() {
    let cluster = || {
        Pg::V18
            .cluster()
            .set("max_logical_replication_workers", "8")
            .set("max_worker_processes", "12")
            .set("wal_retrieve_retry_interval", "100ms")
    };
    let (upstream, subscriber) = (cluster().start(), cluster().start());
    let schema = [SAMPLING, extensions::SAMPLES, TABLES].concat();
    upstream.exec(&schema);
    upstream.exec(&format!(
        "SELECT setseed(0); CALL write(10);
         CREATE PUBLICATION printed FOR TABLE printed WHERE ({LOCAL});
         CREATE PUBLICATION packed FOR TABLE packed WHERE ({ASKED})"
    ));
    let relay = Walrelay::relay(&upstream).start();
    subscriber.exec(&schema);
    subscriber.exec("CREATE DATABASE relayed TEMPLATE postgres");
    let (direct, relayed) = (subscriber.db("postgres"), subscriber.db("relayed"));

    // Subscribes both sides to one table, writes, and waits until both have what the filter passes.
    let follow = |table: &str, filter: &str, options: &str| {
        let sides: [(&Endpoint, &Endpoint); 2] = [(&direct, &upstream), (&relayed, &relay)];
        for (side, source) in sides {
            side.exec(&format!(
                "CREATE SUBSCRIPTION {table} CONNECTION '{}' PUBLICATION {table} {options}",
                source.conninfo()
            ));
        }
        for (side, _) in sides {
            let copied = "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel";
            side.wait_value(copied, "t");
        }
        for round in 1..=3 {
            upstream.exec(&format!("SELECT setseed(0.{round}); CALL write(10)"));
        }
        let keys = format!("SELECT string_agg(id || kind, ' ' ORDER BY id) FROM {table}");
        let passed = upstream.value(&format!("{keys} WHERE {filter}"));
        assert!(passed.split(' ').count() > 10 && passed != upstream.value(&keys));
        direct.wait_value(&keys, &passed);
        relayed.wait_value(&keys, &passed);
        let rows = format!("SELECT t::text FROM {table} t ORDER BY id");
        assert_eq!(relayed.rows(&rows), direct.rows(&rows));
    };
    let questions = || (relay.metrics()).sum("walrelay_upstream_filter_queries_total");
    follow("printed", LOCAL, "");
    assert_eq!(questions(), 0.0);
    follow("packed", ASKED, "WITH (binary)");
    assert!(questions() > 0.0);
    let errors = "SELECT sum(apply_error_count + sync_error_count) FROM pg_stat_subscription_stats";
    assert_eq!(subscriber.value(errors), "0");
}
