//! Going back into change log that only the archive has.

use crate::*;

#[test]
fn a_listing_and_a_rewind_reach_into_the_archive_also_after_a_restore() {
    let (archive, server) = (BUCKET.archive("history"), cluster().start());
    server.exec("CREATE TABLE t (id int PRIMARY KEY, v text)");
    let builder = archiving(&archive, Walrelay::relay(&server));
    let mut relay = builder.set("changelog_keep_time", "0").start();
    relay.exec(CREATE);
    let (began, mut times) = (server.value("SELECT now()"), Vec::new());
    for round in 0..4 {
        times.push(server.value("SELECT now()"));
        server.exec(&format!("INSERT INTO t VALUES ({round}, 'old')"));
        server.exec(&format!("ALTER TABLE t ADD c{round} int DEFAULT {round}"));
        write(&server, 30 * round + 1..=30 * round + 30);
    }
    server.exec("DROP TABLE t");
    let (end, expected) = (catch_up(&relay, &server), relay.rows(PEEK));
    let confirm = format!("SELECT pg_replication_slot_advance('s', '{end}')");
    relay.exec(&confirm);
    wait_away(&relay, 35.0);
    relay.wait_archived();
    lose_disk(&mut relay);
    restore(&archive, &relay).ok();
    relay.start();

    let run = |arguments: &[&str]| {
        let mut command = Walrelay::command();
        (command
            .args(arguments)
            .args(["--server", &relay.conninfo()]))
        .ok()
    };
    let listed = |from: &str| run(&["changes", "--table", "public.t", "--from", from]);
    let last = listed(&times[3]);
    assert!(
        last.lines().count() == 1 && last.contains("id=3 v='old' c0=0 c1=1 c2=2"),
        "{last}"
    );
    // The start is found by the index, so the three rounds before it stay where they are.
    relay.wait_archived();
    let metrics = relay.metrics();
    let fetched = metrics.sum("walrelay_archive_fetched_bytes_total");
    let all = metrics.sum("walrelay_changelog_retained_bytes");
    assert!(fetched > 0.0 && fetched < all / 2.0, "{fetched} of {all}");
    assert_eq!(listed("oldest").lines().count(), 4);

    run(&["slots", "rewind", "s", "--to", &began]);
    assert!(relay.rows(PEEK) == expected);
    relay.exec(&confirm);
    run(&[
        "slots",
        "create",
        "late",
        "-P",
        "test_decoding",
        "--at",
        &times[2],
    ]);
    let late = relay.rows(&PEEK.replace("'s'", "'late'"));
    assert!(expected.ends_with(&late) && late[1].contains("INSERT: id[integer]:2"));

    relay.exec("SELECT pg_drop_replication_slot('late')");
    relay
        .db("walrelay")
        .exec("ALTER SYSTEM SET archive_keep_time = 0");
    relay.db("walrelay").exec("SELECT pg_reload_conf()");
    wait_until("the history to expire", || {
        relay.exec("CHECKPOINT");
        relay.metrics().sum("walrelay_changelog_retained_bytes") < 2.0 * MB
    });
    let rewind = format!("SELECT walrelay_rewind_slot('s', '{began}')");
    relay.error(&rewind).is("22023", "is out of reach");
}
