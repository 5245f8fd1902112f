//! Statements that are too deep, too long or too hungry fail alone.

use walrelay_integration::*;

use crate::PRIMARY;
use crate::transcript::*;

#[test]
fn nesting_is_bounded_and_the_deepest_allowed_runs() {
    let mut connection = PRIMARY.connect();
    let shapes = [
        ("(", ")"),
        ("abs(", ")"),
        ("- ", "::int"),
        ("", " + 1"),
        ("", "::int"),
        ("case when true then ", " end"),
        ("coalesce(null, ", ")"),
        ("(select ", ")"),
        (
            "(select abs(abs(max(g))) from generate_series(1, ",
            ") g order by 1)",
        ),
        ("* from (select ", ") t"),
    ];
    for (before, after) in shapes {
        let nested = |depth| format!("select {}1{}", before.repeat(depth), after.repeat(depth));
        let error = (1..200).find_map(|depth| {
            connection
                .query(&nested(depth))
                .error
                .map(|error| (depth, error))
        });
        let (depth, error) = error.unwrap();
        assert!(depth > 10, "{before} fails at {depth}: {error:?}");
        error.is("54001", "too complex");
        connection.error(&nested(10_000)).is("54001", "too complex");
    }
    let long = format!(
        "select {}true, 1 in ({}1)",
        "false or ".repeat(1000),
        "0, ".repeat(1000)
    );
    assert_eq!(connection.value(&long), "t|t");
}

#[test]
fn a_short_statement_cannot_make_a_huge_plan() {
    let mut connection = PRIMARY.connect();
    let keys = |count| vec!["1"; count].join(", ");
    for sql in [
        format!(
            "select {}1{}",
            "(select ".repeat(30),
            " group by 1)".repeat(30)
        ),
        format!("select 1 in ({}) group by {}", keys(1000), keys(1000)),
        format!("select 1 order by {}", keys(1665)),
    ] {
        connection.error(&sql).is("54001", "too complex");
    }
    let repeated = format!("select '{}' group by {}", "a".repeat(10_000), keys(1000));
    assert_eq!(
        errors(
            &mut connection,
            ["a", "b"].map(|name| parse(name, &repeated, &[]))
        ),
        ["E ERROR 54000 a connection's prepared statements may take 16 MB"]
    );
}

#[test]
fn values_that_multiply_are_bounded() {
    let mut connection = PRIMARY.connect();
    let copies = vec!["t"; 200].join(", ");
    let array = format!("select array[{copies}] from repeat('a', 10000000) t");
    connection.error(&array).is("54000", "more than 1 GB");
    let padded = format!(
        "select 1 from generate_series(1, 10000) g left join (select {} where false) n on true",
        vec!["1"; 1600].join(", ")
    );
    connection.error(&padded).is("54000", "more than 256 MB");
    connection
        .error("select ('{' || repeat('1,', 1000000) || '1}')::int[]")
        .is("54000", "array size exceeds");
    let header = [1, 1, 23, 1_000_001, 1].map(u32::to_be_bytes).concat();
    let nulls = [header, vec![0xFF; 4_000_004]].concat();
    let messages = [
        parse("", "select $1::int[]", &[]),
        bind_as("", "", &[Some(&nulls)], [&[1], &[]]),
    ];
    assert_eq!(
        errors(&mut connection, messages),
        ["E ERROR 54000 array size exceeds the maximum allowed (1000000)"]
    );
}

#[test]
fn memory_is_bounded() {
    let server = Walrelay::primary().set("max_message_size", "2MB").start();
    let mut connection = server.connect();
    connection
        .error("select repeat('ab', 2000000)")
        .is("54000", "requested length too large");
    connection
        .error("select repeat('a', 2000000) || repeat('a', 2000000)")
        .is("54000", "requested length too large");
    let like = "select repeat('a', 20000) like '%' || repeat('a', 400) || 'b'";
    connection.error(like).is("54000", "takes too long");
    for kept in [
        "t {} order by g",
        "g {} group by g",
        "max(repeat('a', 1000000)) from generate_series(1, 1000) g group by g",
        "array_agg(t) {}",
    ] {
        let rows = kept.replace(
            "{}",
            "from (select g, repeat('a', 1000000) t from generate_series(1, 1000) g) s",
        );
        connection
            .error(&format!("select {rows}"))
            .is("54000", "more than 256 MB");
    }
    connection
        .error("select 1e30 * 1e30")
        .is("22003", "overflows numeric format");

    let portals = (0..=100).map(|n| bind(&n.to_string(), "", &[]));
    let messages = [parse("", "select 1", &[])].into_iter().chain(portals);
    assert_eq!(
        errors(&mut connection, messages),
        ["E ERROR 54000 a connection can have at most 100 portals"]
    );
    let long = format!("select '{}'", "a".repeat(1 << 20));
    let messages = (0..16).map(|n| parse(&n.to_string(), &long, &[]));
    assert_eq!(
        errors(&mut connection, messages),
        ["E ERROR 54000 a connection's prepared statements may take 16 MB"]
    );
    assert_eq!(connection.value("select 1"), "1");
}

#[test]
fn a_name_does_not_keep_the_text_that_it_was_cut_from() {
    let mut server = Walrelay::primary().start();
    let names =
        "select (repeat('a', 1000000) || g)::name from generate_series(1, 300) g order by g";
    assert_eq!(server.rows(names).len(), 300);
    let peak_kib = Usage::field(server.process().pid(), "status", "VmHWM:");
    assert!(peak_kib < 150e3, "{peak_kib} KiB");
}

#[test]
fn savepoints_keep_a_bounded_amount_of_parameters() {
    let mut connection = PRIMARY.connect();
    let long = "a".repeat(60_000);
    for n in 0..100 {
        connection.exec(&format!("set app.p{n} = '{long}'"));
    }
    connection.exec(&format!("begin; {}", "savepoint plain; ".repeat(1000)));
    let round = "set app.p0 = 'changed'; savepoint s; ";
    connection
        .error(&round.repeat(50))
        .is("54000", "256 MB of parameters");
    connection.exec(&format!("rollback to plain; {}", round.repeat(40)));
    assert_eq!(connection.value("show app.p0"), "changed");
}

/// The errors among the answers to `messages` and a Sync.
fn errors(connection: &mut Conn, messages: impl IntoIterator<Item = (u8, Vec<u8>)>) -> Vec<String> {
    let mut lines = exchange(connection, &messages.into_iter().chain([SYNC]).collect());
    lines.retain(|line| line.starts_with("E "));
    lines
}

#[test]
fn a_connections_portals_share_one_bound() {
    const FULL: [&str; 1] =
        ["E ERROR 54000 statement and open portals need more than 256 MB of memory"];
    const NONE: [&str; 0] = [];
    let mut connection = PRIMARY.connect();
    // A portal that is suspended after one row holds 99 MB.
    let sorted = "select length(t) from (select repeat('a', 1000000) t from generate_series(1, 100) g order by g) s";
    let suspend = |name| [bind(name, "sorted", &[]), execute(name, 1)];
    connection.exec("begin");
    assert_eq!(
        errors(&mut connection, [parse("sorted", sorted, &[])]),
        NONE
    );
    assert_eq!(
        errors(&mut connection, ["a", "b"].map(suspend).concat()),
        NONE
    );
    for (release, next) in [
        (close("Pa"), "c"),
        (execute("b", 0), "d"),
        (execute("c", 90), "e"),
    ] {
        assert_eq!(errors(&mut connection, [release]), NONE);
        assert_eq!(errors(&mut connection, suspend(next)), NONE);
    }
    assert_eq!(errors(&mut connection, suspend("f")), FULL);
    connection.exec("rollback");
    assert_eq!(connection.rows(sorted).len(), 100);

    let long = "a".repeat(3 << 20);
    for (sql, values) in [
        ("select $1".to_owned(), &[&*long][..]),
        (format!("select '{long}'"), &[]),
    ] {
        let portals = (0..100).map(|n| bind(&n.to_string(), "", values));
        let messages = [parse("", &sql, &[])].into_iter().chain(portals);
        assert_eq!(errors(&mut connection, messages), FULL);
    }
}

#[test]
fn damaged_statements_get_errors() {
    let script = include_str!("scripts/expressions.sql");
    let statements: Vec<Vec<_>> = script
        .lines()
        .map(|line| line.split_inclusive([' ', '(', ',', ':']).collect())
        .collect();
    let pieces: Vec<_> = statements
        .concat()
        .into_iter()
        .filter(|piece| !piece.contains("sleep"))
        .collect();
    let (mut random, mut connection) = (
        fastrand::Rng::with_seed(env_or("WALRELAY_SEED", 1)),
        PRIMARY.connect(),
    );
    for _ in 0..env_or("WALRELAY_SQL_MUTATIONS", 2000) {
        let mut statement = random.choice(&statements).unwrap().clone();
        // A large number in the wrong place would be a long series, or a long sleep.
        let piece = random
            .choice(&pieces)
            .filter(|piece| piece.matches(char::is_numeric).count() < 4 && !piece.contains("1e"));
        let at = random.usize(..=statement.len());
        statement.splice(
            at..(at + random.usize(..3)).min(statement.len()),
            piece.copied(),
        );
        let sql = statement.concat();
        if !sql.contains("sleep") && !sql.contains("series(9") {
            assert_eq!(connection.query(&sql).status, Some('I'), "{sql}");
        }
    }
}
