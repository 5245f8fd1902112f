//! Simple queries.

use walrelay_integration::*;

use crate::transcript::{assert_alike, query, script};
use crate::{POSTGRES, PRIMARY, RELAY, new_database};

const TRANSACTIONS: &str = include_str!("scripts/transactions.sql");

#[test]
fn expressions_and_queries_equal_postgresql() {
    assert_alike(
        &POSTGRES,
        &PRIMARY,
        script(include_str!("scripts/expressions.sql")),
    );
}

#[test]
fn transactions_and_settings_equal_postgresql() {
    assert_alike(&POSTGRES, &PRIMARY, script(TRANSACTIONS));
}

#[test]
fn transactions_and_settings_are_the_same_through_a_relay() {
    assert_alike(&POSTGRES, &RELAY, script(TRANSACTIONS));
}

#[test]
fn databases_slots_and_messages_equal_postgresql() {
    let [theirs, ours] =
        [&**POSTGRES, &**PRIMARY].map(|server| new_database(server, "administration"));
    assert_alike(
        &theirs,
        &ours,
        script(include_str!("scripts/administration.sql")),
    );
}

#[test]
fn views_have_the_columns_of_their_version() {
    let views = "pg_stat_replication pg_replication_slots pg_stat_replication_slots pg_stat_wal_receiver pg_stat_wal pg_stat_activity";
    for pg in Pg::ALL {
        let mut sources: Vec<_> = views.split(' ').collect();
        if pg == Pg::V18 {
            sources.extend(["pg_stat_io", "pg_stat_get_backend_io(0)"]);
        }
        let selects = sources
            .iter()
            .map(|source| format!("select * from {source} where false"));
        let selects = selects.chain(["select pg_walfile_name_offset('0/2000000')".to_owned()]);
        let ours = Walrelay::primary()
            .args(&["--pg-version", &pg.major.to_string()])
            .start();
        assert_alike(&pg.start(), &ours, selects.map(|sql| vec![query(&sql)]));
    }
}

#[test]
fn every_psql_lists_the_databases_of_every_version() {
    for version in Pg::ALL {
        let server = Walrelay::primary()
            .args(&["--pg-version", &version.major.to_string()])
            .start();
        for pg in Pg::ALL {
            let listed = server.psql(pg, "\\l").ok();
            let starts: Vec<_> = listed
                .lines()
                .filter_map(|line| line.split_once("|UTF8|"))
                .map(|parts| parts.0)
                .collect();
            assert_eq!(
                starts,
                ["postgres|", "walrelay|"],
                "{pg:?} on {version:?}: {listed}"
            );
        }
    }
}

#[test]
fn what_is_unsupported_is_named() {
    let mut connection = PRIMARY.connect();
    for (sql, what) in [
        ("create table t (a int)", "CREATE TABLE"),
        ("insert into t values (1)", "INSERT"),
        ("with a as (select 1) select 1", "WITH"),
        ("select 1 union select 2", "UNION"),
        ("select count(*) over ()", "OVER"),
        ("select * from pg_class", "relation \"pg_class\""),
        ("select md5('a')", "function md5"),
        ("select '1'::jsonb", "type \"jsonb\""),
        ("select 'a' ~ 'b'", "operator ~"),
        ("select 1 operator(pg_catalog.+) 1", "OPERATOR"),
        (
            "select 1 from pg_settings full join pg_database on true",
            "FULL JOIN",
        ),
        ("prepare transaction 'a'", "PREPARE TRANSACTION"),
        ("set role a", "SET ROLE"),
    ] {
        connection
            .error(sql)
            .is("0A000", &format!("{what} is not supported"));
    }
}

#[test]
fn concat_refuses_a_variadic_array() {
    PRIMARY
        .error("select concat(variadic '{a}')")
        .is("42883", "does not exist");
}

#[test]
fn an_error_points_at_its_place() {
    let position = |server: &Endpoint, sql| {
        let error = server.client().simple_query(sql).unwrap_err();
        error.as_db_error().unwrap().position().cloned()
    };
    for sql in [
        "select 'é'; select 'é', nope",
        "select 'é' 'é",
        "select 1 +",
        "select 'é', 1 + true",
    ] {
        assert_eq!(position(&PRIMARY, sql), position(&POSTGRES, sql), "{sql}");
    }
}
