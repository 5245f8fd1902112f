//! The limits on the options of plugins and replication commands.

use walrelay_integration::differential::Rig;
use walrelay_integration::{Pg, Walrelay};

use crate::{reading, shape};

const MAX_BYTES: usize = 4 << 20;
const MAX_ITEMS: usize = 100_000;

/// `count` different items, of which the last is `last`.
fn list(count: usize, prefix: &str, last: &str) -> String {
    let others = (1..count).map(|n| format!("{prefix}{n},"));
    others.collect::<String>() + last
}

#[test]
fn options_past_a_limit_are_refused_by_command_and_by_function() {
    let server = Walrelay::primary().start();
    let mut conn = server.logical();
    for (plugin, option) in [
        ("pgoutput", "publication_names"),
        ("test_decoding", "include-xids"),
        ("wal2json", "filter-tables"),
    ] {
        conn.exec(&format!(
            "CREATE_REPLICATION_SLOT {plugin} LOGICAL {plugin}"
        ));
        let half = list(MAX_ITEMS / 2 + 1, "s.t", "s.t");
        for (values, limit) in [
            (vec!["x".repeat(MAX_BYTES)], "4194304 bytes"),
            (vec!["x".repeat(MAX_BYTES / 2); 2], "4194304 bytes"),
            (vec![list(MAX_ITEMS + 1, "p", "p")], "100000 list items"),
            (vec![half; 2], "100000 list items"),
            (vec!["1".into(); 1001], "1000 options"),
        ] {
            let pairs = |write: &dyn Fn(&String) -> String| {
                Vec::from_iter(values.iter().map(write)).join(", ")
            };
            let options = pairs(&|value| format!("\"{option}\" '{value}'"));
            let start = format!("START_REPLICATION SLOT {plugin} LOGICAL 0/0 ({options})");
            conn.error(&start).is("54000", limit);
            let options = pairs(&|value| format!("{option}, \"{value}\""));
            let peek = format!(
                "SELECT FROM pg_logical_slot_peek_binary_changes('{plugin}', NULL, NULL, \
                 VARIADIC '{{{options}}}'::text[])"
            );
            conn.error(&peek).is("54000", limit);
        }
    }
}

#[test]
fn other_commands_have_the_same_limits() {
    let server = Walrelay::primary().start();
    let mut conn = server.physical();
    let (long, bytes) = ("x".repeat(MAX_BYTES), "4194304 bytes");
    let create = "CREATE_REPLICATION_SLOT s PHYSICAL";
    for (command, limit) in [
        (format!("BASE_BACKUP (LABEL '{long}')"), bytes),
        (format!("DROP_REPLICATION_SLOT {long}"), bytes),
        (format!("SHOW {}a", "a.".repeat(MAX_BYTES / 2)), bytes),
        (
            format!("{create}{}", " RESERVE_WAL".repeat(1001)),
            "1000 options",
        ),
        (
            format!("ALTER_REPLICATION_SLOT s ({})", list(1001, "o", "o")),
            "1000 options",
        ),
    ] {
        conn.error(&command).is("54000", limit);
    }
    conn.exec(create);
}

#[test]
fn lists_at_the_limit_select_what_short_ones_do() {
    let rig = Rig::shared(Pg::V15);
    rig.upstream.exec(
        "CREATE TABLE wanted (k int); CREATE TABLE other (k int);
         CREATE PUBLICATION p FOR TABLE wanted",
    );
    let (pgoutput, wal2json) = (rig.pair("pgoutput"), rig.pair("wal2json"));
    rig.upstream.exec(
        "INSERT INTO wanted VALUES (1); INSERT INTO other VALUES (2);
         SELECT pg_logical_emit_message(true, p, 'm') FROM unnest('{wanted,other}'::text[]) p",
    );
    let repeated = "p,".repeat(MAX_ITEMS - 1) + "p";
    assert_eq!(shape(&pgoutput.read_relay(&reading(&repeated))), "BRIC");

    for (option, prefix, last) in [
        ("add-tables", "public.t", "*.wanted"),
        ("filter-tables", "*.t", "public.other"),
        ("add-msg-prefixes", "p", "wanted"),
        ("filter-msg-prefixes", "p", "other"),
    ] {
        let short = wal2json.compare(&format!("\"{option}\" '{last}'"));
        let long = format!("\"{option}\" '{}'", list(MAX_ITEMS, prefix, last));
        short.assert_same(&wal2json.read_relay(&long));
    }
}
