//! psql's `\l` and `\d` on a primary and in a relay's console.

use walrelay_integration::*;

use crate::*;

fn first_columns(listing: &str) -> Vec<&str> {
    let names = listing.lines().filter_map(|line| line.split('|').next());
    names.collect()
}

#[test]
fn psql_describes_the_views_as_postgresql_does() {
    for pg in Pg::ALL {
        let expected = POSTGRES.psql(pg, "\\d pg_stat_replication").ok();
        for server in [PRIMARY.db("walrelay"), RELAY.db("walrelay")] {
            let run = |command| server.psql(pg, command).ok();
            assert_eq!(run("\\d pg_stat_replication"), expected);
            assert!(run("\\d+ pg_catalog.pg_settings").starts_with("name|text|"));
            assert!(run("\\d").contains("pg_catalog|pg_replication_slots|view\n"));
            assert_eq!(
                run("\\dv+ *_wal_*"),
                "pg_catalog|pg_stat_wal_receiver|view\n"
            );
            assert_eq!(run("\\dt"), "");
            server.psql(pg, "\\d public.pg_settings").fails();
        }
    }
}

#[test]
fn the_console_lists_itself_and_the_databases_that_have_slots() {
    let listed = new_database(&RELAY, "listed");
    listed.exec("SELECT pg_create_logical_replication_slot('listed', 'pgoutput')");
    new_database(&PRIMARY, "listed");
    for pg in Pg::ALL {
        for server in [PRIMARY.db("walrelay"), RELAY.db("walrelay")] {
            for command in ["\\l", "\\l+"] {
                let all = server.psql(pg, command).ok();
                let all = first_columns(&all);
                assert!(
                    all.contains(&"listed") && all.contains(&"walrelay"),
                    "{all:?}"
                );
            }
            assert_eq!(
                first_columns(&server.psql(pg, "\\l l?st*").ok()),
                ["listed"]
            );
        }
    }
    listed.exec("SELECT pg_drop_replication_slot('listed')");
}
