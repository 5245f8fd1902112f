//! Prepared transactions that outlast a crash, for slots that differ in when they send them.

use walrelay_integration::differential::Rig;
use walrelay_integration::*;

use crate::start;

const OPTIONS: &str = "proto_version '3', publication_names 'p'";

#[test]
fn two_phase_turned_on_after_a_prepare_sends_it_at_the_commit() {
    let small = |relay: WalrelayBuilder| relay.set("logical_decoding_work_mem", "64kB");
    let mut rig = Rig::with(Pg::V18.cluster(), small);
    rig.upstream
        .exec("CREATE TABLE t (k int, v text); CREATE PUBLICATION p FOR TABLE t");
    let [mut early, mut late, mut never] =
        [true, false, false].map(|on| rig.pair_in("postgres", "pgoutput", on));
    let insert = |rows| {
        format!("INSERT INTO t SELECT i, repeat('x', 500) FROM generate_series(1, {rows}) i")
    };
    for (gid, rows) in [("large", 1500), ("small", 1), ("undone", 1)] {
        rig.upstream.exec(&format!(
            "BEGIN; {}; PREPARE TRANSACTION '{gid}'",
            insert(rows)
        ));
    }
    for pair in [&mut early, &mut late, &mut never] {
        let (native, relay) = pair.consume(OPTIONS);
        native.assert_same(&relay);
    }
    let two_phase = format!("{OPTIONS}, two_phase 'on'");
    assert!(late.compare(&two_phase).sent.is_empty());
    rig.relay.db("walrelay").exec("CHECKPOINT");
    rig.relay.kill();
    rig.relay.start();

    // These two have the same format, and must not be sent the same.
    let options = format!("({two_phase})");
    let mut streams = [&early, &late].map(|pair| start(&pair.relay, &pair.slot, &options));
    rig.upstream.exec(&insert(1));
    for end in [
        "COMMIT PREPARED 'small'",
        "ROLLBACK PREPARED 'undone'",
        "COMMIT PREPARED 'large'",
    ] {
        rig.upstream.exec(end);
    }
    let end = rig.upstream.flush_lsn();
    let tags = streams.each_mut().map(|conn| {
        let mut tags: Vec<_> = conn
            .read_logical(end)
            .iter()
            .map(|message| char::from(message[0]))
            .collect();
        conn.end_stream().ok();
        tags.dedup();
        String::from_iter(tags)
    });
    assert_eq!(tags, ["BRICKrK", "BRICbIPKrbIPK"]);
    early.compare(&two_phase);
    assert_eq!(late.compare(&two_phase).sent.len(), 4 + 4 + 1 + 1503);
    assert_eq!(never.compare(OPTIONS).sent.len(), 4 + 3 + 1502);
}
