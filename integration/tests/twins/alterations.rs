//! Rewinds and skipped tables.

use crate::*;

fn rewind(to: Lsn) -> String {
    format!("SELECT walrelay_rewind_slot('s', '{to}')")
}

fn position(relay: &Endpoint) -> Lsn {
    relay.lsn(&column("s", "confirmed_flush_lsn"))
}

#[test]
fn a_rewind_holds_on_the_twin_and_beats_its_later_position() {
    let db = database(Pg::V18);
    let mut twins = Twins::of(&db);
    create_slot(&twins.one, "s");
    let (middle, end) = (insert(&db, 1), insert(&db, 2));
    let first = position(&twins.one);
    assert_eq!(consume(&twins.two, "s", end), [1, 2]);
    await_idle(&twins.one, "s");
    twins.one.exec(&rewind(middle));
    await_position(&twins.two, "s", middle);
    assert_eq!(consume(&twins.two, "s", end), [2]);

    // A twin that is cut off learns of it later, and ends the stream that would ignore it.
    await_position(&twins.one, "s", end);
    twins.cut();
    let mut stale = stream(&twins.two, "s");
    let mut command = Walrelay::command();
    command.args(["slots", "rewind", "s", "--to", &first.to_string()]);
    let said = command.args(["--server", &twins.one.conninfo()]).run();
    assert!(
        said.stderr.contains("no twin has this change"),
        "{}",
        said.stderr
    );
    twins.join();
    wait_until("the stream ends", || {
        matches!(stale.event(), Event::Error(_))
    });
    await_position(&twins.two, "s", first);
    await_cover(&twins.one, "s");
    twins.one.kill();
    twins.two.restart();
    assert_eq!(consume(&twins.two, "s", end), [1, 2]);
}

#[test]
fn a_rewind_starts_from_what_was_confirmed_on_the_twin_a_moment_ago() {
    let db = database(Pg::V18);
    let twins = Twins::of(&db);
    create_slot(&twins.one, "s");
    let mut admin = twins.one.db("walrelay").connect();
    for id in [1, 3, 5] {
        let (middle, end) = (insert(&db, id), insert(&db, id + 1));
        assert_eq!(consume(&twins.two, "s", end), [id, id + 1]);
        admin.exec(&rewind(middle));
        await_position(&twins.two, "s", middle);
        assert_eq!(consume(&twins.two, "s", end), [id + 1]);
    }
}

#[test]
fn a_rewind_past_the_history_of_a_twin_is_refused_there() {
    let db = database(Pg::V16);
    let mut twins = Twins::of(&db);
    create_slot(&twins.one, "s");
    let first = position(&twins.one);
    insert(&db, 1);
    wipe(&mut twins.two);
    await_decoding(&twins.two, "s");
    let end = insert(&db, 2);
    assert_eq!(consume(&twins.one, "s", end), [1, 2]);
    await_cover(&twins.one, "s");

    twins.one.exec(&rewind(first));
    await_position(&twins.two, "s", first);
    for refused in [
        "walrelay_skip_table('s', 't')",
        "pg_logical_slot_get_changes('s', NULL, NULL)",
    ] {
        twins
            .two
            .error(&format!("SELECT {refused}"))
            .is("57P03", "is not ready");
    }
    twins
        .two
        .logical()
        .error(&start("s", Lsn(0)))
        .is("57P03", "is not ready");
    assert_eq!(consume(&twins.one, "s", end), [1, 2]);
    await_cover(&twins.one, "s");
}

#[test]
fn a_skipped_table_is_skipped_on_the_twin_even_by_a_running_stream() {
    let db = database(Pg::V17);
    db.exec("CREATE TABLE u (id int PRIMARY KEY)");
    let mut twins = Twins::of(&db);
    create_slot(&twins.one, "s");
    let both = |id: i32| {
        db.exec(&format!("INSERT INTO u VALUES (-{id})"));
        insert(&db, id)
    };
    let skipped = |relay: &Endpoint| slot(relay, "s")["skipped_tables"].to_string();
    let mut reader = stream(&twins.two, "s");
    assert_eq!(inserts(&mut reader, both(1)), [-1, 1]);
    twins.one.exec("SELECT walrelay_skip_table('s', 'u')");
    wait_eq(r#"["public.u"]"#, || skipped(&twins.two));
    let end = both(2);
    assert_eq!(inserts(&mut reader, end), [2]);
    reader.acknowledge(end);
    await_position(&twins.one, "s", end);
    drop(reader);

    twins.two.exec("SELECT walrelay_unskip_table('s', 'u')");
    wait_eq("[]", || skipped(&twins.one));
    assert_eq!(consume(&twins.one, "s", both(3)), [-3, 3]);

    // A new twin learns the list with the slot.
    twins.one.exec("SELECT walrelay_skip_table('s', 'u')");
    wipe(&mut twins.two);
    await_decoding(&twins.two, "s");
    assert_eq!(consume(&twins.one, "s", both(4)), [4]);
    await_cover(&twins.one, "s");
    twins.one.kill();
    assert_eq!(consume(&twins.two, "s", both(5)), [5]);
}

#[test]
fn of_two_slots_with_one_name_only_the_one_further_back_is_served() {
    let db = database(Pg::V15);
    let twins = Twins::of(&db);
    twins.cut();
    let create = "SELECT pg_create_logical_replication_slot('s', 'test_decoding')";
    twins.one.exec(create);
    let end = insert(&db, 1);
    twins.two.exec(create);
    twins.join();
    let refusal = twins.two.logical().error(&start("s", Lsn(0)));
    refusal.is("57P03", "is not ready");
    assert!(
        refusal.detail.contains("another slot of this name"),
        "{refusal:?}"
    );
    assert_eq!(consume(&twins.one, "s", end), [1]);
}
