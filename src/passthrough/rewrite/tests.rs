use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn attempt(sql: &str) -> PgResult<Option<Rewritten>> {
    let (scope, notes) = ("w.s".to_owned(), "w.notes".to_owned());
    rewrite(sql, true, &Settings { scope, notes })
}

/// How many views and calls the rewriter finds.
fn uses(sql: &str) -> usize {
    let rewritten = attempt(sql).unwrap_or_else(|error| panic!("{sql}: {error}"));
    rewritten.map_or(0, |found| {
        found.sql.matches("json_populate_recordset").count() + found.calls.len()
    })
}

#[test]
fn only_tables_and_calls_are_replaced() {
    for (sql, expected) in [
        (
            "select * from a, @ join (@ x cross join b) on true, only @",
            3,
        ),
        ("table @", 1),
        ("create table t as select * from @", 1),
        ("delete from t using @ where a in (select b from @)", 2),
        ("update t set a = 1, @ = 2 from @", 1),
        (
            "with @ as (select * from @) select * from @, pg_catalog.@",
            2,
        ),
        ("select * from (with @ as (select 1) table @) a, @", 1),
        ("with recursive @ as (select * from @) table @", 0),
        (
            "select a, @, f(@), @.b, 1 as from, @ from t @ order by a, @",
            0,
        ),
        ("select a is distinct from @, extract(day from @) from t", 0),
        (
            "select * from t as @, mine.@ join b using (@) for update of a, @",
            0,
        ),
        ("create view v as select * from @", 0),
        ("create temp table @ (a int)", 0),
        ("insert into @ select 1", 0),
        ("delete from @", 0),
        ("create function f() begin atomic select 1; table @; end", 0),
        ("do $$ begin n := count(*) from @; end $$", 1),
        ("do $$ begin if a is distinct from @ then end if; end $$", 0),
        ("grant select on t, @ to a", 0),
        ("select mine.pg_drop_replication_slot('s')", 0),
        (
            "do $$ begin for r in select * from @ loop null; end loop; end $$",
            1,
        ),
        ("do $$ begin create view v as select * from @; end $$", 0),
    ] {
        assert_eq!(
            uses(&sql.replace('@', "pg_replication_slots")),
            expected,
            "{sql}"
        );
    }
}

#[test]
fn what_could_act_wrongly_is_refused_with_a_hint() {
    for sql in [
        "select case when a then # end from t",
        "select # from t limit 1",
        "select (#).* from t",
        "select 1 from t where exists (select #)",
        "with w as (delete from t returning a) select # from w",
        "do $$ begin execute 'select ' || $q$ # $q$; end $$",
        "do $$ begin perform #; exception when others then null; end $$",
        "do $$ begin perform #; commit; end $$",
        "do $$ begin select lsn into x from #; end $$",
        "do $$ begin perform #; select count(*) into n from pg_replication_slots; end $$",
        "do $$ begin while exists (table pg_replication_slots) loop null; end loop; end $$",
        "do language plperl $$ spi_exec_query(q{select #}) $$",
    ] {
        let error = attempt(&sql.replace('#', "pg_create_physical_replication_slot('s')"));
        assert!(error.is_err_and(|error| error.hint.is_some()), "{sql}");
    }
}

#[test]
fn a_statement_past_the_limits_is_refused() {
    let slots = |count| format!("select from t{}", ", pg_replication_slots".repeat(count));
    assert_eq!(uses(&slots(MAX_USES)), MAX_USES);
    assert!(attempt(&slots(MAX_USES + 1)).is_err());
}

/// Text that names the relay's views and functions, inside each kind of quotes and comments.
fn decoy() -> impl Strategy<Value = String> {
    let part = r#"( from pg_replication_slots | pg_drop_replication_slot\(|['"\\;,()é]|\$\$|--)"#;
    let text = prop::collection::vec(part, 1..6).prop_map(|parts| parts.concat());
    (text, 0..6).prop_map(|(text, kind)| match kind {
        0 => format!("'{}'", text.replace('\'', "''")),
        1 => format!("E'{}'", text.replace('\\', r"\\").replace('\'', r"\'")),
        2 => format!("\"x{}\"", text.replace('"', "\"\"")),
        3 => format!("$q$ {text} $q$"),
        4 => format!("/* /* {text} */ {text} */ 1"),
        _ => format!("1 -- {text}\n"),
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(16), ..ProptestConfig::default() })]

    #[test]
    fn quoted_text_is_neither_a_use_nor_changed(
        before in decoy(),
        after in decoy(),
        view in r#"((pg_catalog|"pg_catalog")( /\*,\*/ )?\.)?(pg_stat_replication|PG_Stat_Replication|"pg_stat_replication")"#,
    ) {
        prop_assert_eq!(uses(&format!("select {before} from t where {after}")), 0);
        let sql = format!("select {before} from {view} where {after} and nope");
        prop_assert_eq!(uses(&sql), 1);
        let rewritten = attempt(&sql).unwrap().unwrap();
        let (start, end) = (format!("select {before} from "), format!(" where {after} and nope"));
        prop_assert!(rewritten.sql.starts_with(&start) && rewritten.sql.ends_with(&end));
        let nope = |text: &str| text.chars().count() - 3;
        prop_assert_eq!(rewritten.original_position(&sql, nope(&rewritten.sql)), nope(&sql));
    }

    #[test]
    fn a_block_keeps_its_quoted_text(text in decoy()) {
        let sql = format!("do $body$ begin perform pg_drop_replication_slot({text}); end $body$");
        let rewritten = attempt(&sql).unwrap().unwrap();
        let tokens = tokenize(&rewritten.sql, true).unwrap().unwrap();
        prop_assert_eq!((tokens.len(), rewritten.calls.len()), (2, 1));
        prop_assert!(tokens[1].string().unwrap().contains(&text));
    }

    #[test]
    fn any_order_of_words_gives_whole_tokens(
        words in prop::collection::vec(
            r"select|from|with|table|where|as|only|lateral|rows|variadic|=>|[(),.*;\[\]a]|\(|\)|pg_catalog \.|pg_stat_activity|pg_(logical_slot_get_changes|terminate_backend|replication_slot_advance) \(",
            0..24,
        ),
    ) {
        if let Ok(Some(rewritten)) = attempt(&format!("select {}", words.join(" "))) {
            prop_assert!(Lexer::new(&rewritten.sql).all(|token| token.is_ok()));
        }
    }
}
