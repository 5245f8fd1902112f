//! A reader passes over the parts of a change log that hold nothing for it.

use walrelay_integration::Pg;
use walrelay_integration::differential::Rig;

use crate::{reading, shape};

#[test]
fn it_reads_little_of_other_tables_and_misses_nothing_of_its_own() {
    let mut rig = Rig::start(Pg::V18);
    rig.upstream.exec(
        "CREATE TABLE busy (v text); CREATE TABLE t (id int); CREATE PUBLICATION p FOR TABLE t",
    );
    let pair = rig.pair("pgoutput").with_repeats();
    let busy = "DO $$ BEGIN FOR i IN 1..60 LOOP
        INSERT INTO busy SELECT md5(random()::text) || md5(random()::text) FROM generate_series(1, 500); COMMIT;
    END LOOP; END $$";
    for rare in [
        "INSERT INTO t VALUES (1)",
        "ALTER TABLE t ALTER id SET NOT NULL",
        "INSERT INTO t VALUES (2)",
        "SELECT pg_logical_emit_message(true, 'p', 'm')",
    ] {
        rig.upstream.exec(busy);
        rig.upstream.exec(rare);
    }
    let options = reading("p") + ", messages 'true'";
    assert_eq!(shape(&pair.compare(&options)), "BRICBRICBMC");

    rig.relay.restart();
    assert_eq!(shape(&pair.compare(&options)), "BRICBRICBMC");
    let total = |name| rig.relay.metrics().sum(name);
    let stored = total("walrelay_changelog_retained_bytes");
    walrelay_integration::wait_until("the sender's reads are counted", || {
        total("walrelay_all_senders_read_bytes_total") > 0.0
    });
    let read = total("walrelay_all_senders_read_bytes_total");
    assert!(stored > 3e6 && read < stored / 5.0, "{read} of {stored}");
}
