//! pgoutput's messages and options.

use walrelay_integration::differential::{Rig, Workload};
use walrelay_integration::{Pg, env_or};

use crate::{TABLES, make_changes, reading, shape};

#[test]
fn every_message_matches_under_every_protocol() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        rig.upstream.exec(TABLES);
        rig.upstream.exec("CREATE PUBLICATION p FOR ALL TABLES");
        if pg == Pg::V18 {
            // It refuses to leave a generated column out of a replica identity, but not this one.
            rig.upstream
                .exec("ALTER TABLE keyed ADD computed int GENERATED ALWAYS AS (id + 1)");
        }
        let pair = rig.pair("pgoutput");
        make_changes(&rig);
        let all = pair.compare(&format!("{}, messages 'true'", reading("p")));
        assert_eq!(shape(&all), "MBYYRIIUUUDCBYRIUUDDCBRIUUDCBRIMCBRICBTTCBOIC");
        pair.compare(&format!("{}, binary 'true'", reading("\"p\"")));
        pair.compare("proto_version '2', publication_names 'P', streaming 'on'");
        pair.compare("proto_version '3', publication_names 'p, p', streaming 'off'");
        if pg != Pg::V15 {
            let options = "proto_version '4', publication_names 'p', streaming 'parallel', origin";
            pair.compare(&format!("{options} 'any'"))
                .shows(&["from afar"]);
            assert!(
                !pair
                    .compare(&format!("{options} 'none'"))
                    .text()
                    .contains("from afar")
            );
        }
    }
}

#[test]
fn prepared_transactions_are_sent_at_prepare_only_on_request() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        rig.upstream.exec(
            "CREATE TABLE t (a int); CREATE TABLE u (a int); CREATE PUBLICATION p FOR TABLE t",
        );
        let [late, early] = [false, true].map(|on| rig.pair_in("postgres", "pgoutput", on));
        let mut conn = rig.upstream.connect();
        for (table, outcome) in [("t", "COMMIT"), ("t", "ROLLBACK"), ("u", "COMMIT")] {
            conn.exec(&format!(
                "BEGIN; INSERT INTO {table} VALUES (1); PREPARE TRANSACTION 'g'"
            ));
            if outcome == "ROLLBACK" {
                // PostgreSQL leaves out the changes of a transaction that it finds rolled back.
                assert_eq!(shape(&early.compare(&reading("p"))), "bRIPKbIP");
            }
            conn.exec(&format!("{outcome} PREPARED 'g'"));
        }
        assert_eq!(shape(&late.compare(&reading("p"))), "BRIC");
        let options = "proto_version '3', publication_names 'p', two_phase 'on'";
        assert_eq!(shape(&early.compare(options)), "bRIPKbIPrbPK");
    }
}

#[test]
fn a_transaction_that_postgresql_streams_is_sent_whole() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream
        .exec("CREATE TABLE t (a int); CREATE PUBLICATION p FOR TABLE t");
    let pair = rig.pair("pgoutput");
    rig.upstream
        .exec("INSERT INTO t SELECT generate_series(1, 2000)");
    let options = "proto_version '2', publication_names 'p', streaming 'on'";
    let (native, relay) = pair.read(options, &[("logical_decoding_work_mem", "64kB")]);
    assert!(shape(&native).starts_with('S'));
    pair.compare(&reading("p")).assert_same(&relay);
}

/// `WALRELAY_SEEDS` is how many seeds each version gets.
#[test]
fn random_workloads_match() {
    for pg in Pg::ALL {
        for seed in 0..env_or("WALRELAY_SEEDS", 1) {
            let rig = Rig::shared(pg);
            if rig
                .upstream
                .rows("SELECT FROM pg_tablespace WHERE spcname = 'other'")
                .is_empty()
            {
                rig.upstream.exec("CREATE TABLESPACE other LOCATION ''");
            }
            let mut workload = Workload::new(pg, &rig.upstream, 7000 + seed);
            rig.upstream.exec("CREATE PUBLICATION p FOR ALL TABLES");
            let pair = rig.pair("pgoutput");
            workload.run(80);
            workload.finish();
            println!("seed {seed}");
            assert!(shape(&pair.compare(&reading("p"))).contains('I'));
            pair.compare(&format!("{}, binary 'on', messages 'on'", reading("p")));
        }
    }
}
