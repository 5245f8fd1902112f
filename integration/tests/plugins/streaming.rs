//! Large transactions that are sent before their end. The two servers cut them into blocks at
//! different points, so what is compared is what a consumer makes of the blocks.

use std::collections::{HashMap, HashSet};

use bytes::{Buf, Bytes};
use walrelay_integration::differential::{Pair, Rig};
use walrelay_integration::{Conn, Endpoint, Event, Pg, Signal};

const SCHEMA: &str = "CREATE TABLE t (id int, v text); CREATE TABLE small (id int);
                      CREATE PUBLICATION p FOR TABLE t, small";

/// Several times `logical_decoding_work_mem`. Each row has the text `mark`.
fn bulk(mark: &str) -> String {
    format!("INSERT INTO t SELECT g, rpad('{mark}', 200) FROM generate_series(1, 3000) g")
}

fn start(side: &Endpoint, pair: &Pair, options: &str) -> Conn {
    let mut parameters = vec![("replication", "database")];
    if side.port == pair.native.port {
        parameters.push(("logical_decoding_work_mem", "64kB"));
    }
    let mut conn = side.connect_with(&parameters);
    conn.start_stream(&format!(
        "START_REPLICATION SLOT {} LOGICAL 0/0 ({options})",
        pair.slot
    ));
    conn
}

/// Has the upstream flush what open transactions have logged.
fn flush(upstream: &Endpoint) {
    upstream.exec("SELECT pg_logical_emit_message(true, 'flush', '')");
}

fn contains(bytes: &[u8], text: &str) -> bool {
    bytes
        .windows(text.len())
        .any(|part| part == text.as_bytes())
}

/// A streamed transaction's changes, and the tables that it has described, each with its
/// subtransaction.
type Streamed = (Vec<(u32, Bytes)>, HashSet<(u32, u32)>);

/// A reader of pgoutput that checks the protocol's rules, and keeps what takes effect.
struct Consumer {
    conn: Conn,
    open: HashMap<u32, Streamed>,
    block: Option<u32>,
    /// All but Relation messages and blocks, with streamed changes ahead of their transaction's end.
    settled: Vec<Bytes>,
}

impl Consumer {
    fn start(side: &Endpoint, pair: &Pair, options: &str) -> Consumer {
        Consumer {
            conn: start(side, pair, &format!("publication_names 'p', {options}")),
            open: HashMap::new(),
            block: None,
            settled: Vec::new(),
        }
    }

    /// Reads up to a message that `is_last`.
    #[track_caller]
    fn read_until(&mut self, is_last: impl Fn(&[u8]) -> bool) {
        loop {
            let message = self.conn.next_data().1;
            self.take(message.clone());
            if is_last(&message) {
                return;
            }
        }
    }

    fn take(&mut self, message: Bytes) {
        let mut body = message.slice(1..);
        match (message[0], self.block) {
            (b'S', None) => {
                let (xid, is_first) = (body.get_u32(), body.get_u8() == 1);
                assert_eq!(is_first, !self.open.contains_key(&xid));
                self.open.entry(*self.block.insert(xid)).or_default();
            }
            (b'E', Some(_)) => self.block = None,
            (b'O', Some(_)) => self.settled.push(message),
            (tag @ (b'R' | b'I' | b'U' | b'D' | b'T' | b'M'), Some(xid)) => {
                let (subxact, (changes, described)) =
                    (body.get_u32(), self.open.get_mut(&xid).unwrap());
                let table = body.get_u32();
                if tag == b'R' {
                    described.insert((subxact, table));
                    return;
                }
                assert!(b"TM".contains(&tag) || described.iter().any(|known| known.1 == table));
                changes.push((subxact, message));
            }
            (b'A', None) => {
                let (xid, aborted) = (body.get_u32(), body.get_u32());
                let (changes, described) = self.open.get_mut(&xid).unwrap();
                changes.retain(|(subxact, _)| *subxact != aborted);
                described.retain(|(subxact, _)| *subxact != aborted);
                if xid == aborted {
                    self.open.remove(&xid);
                    self.settled.push(message);
                }
            }
            (tag @ (b'c' | b'p'), None) => {
                let xid = body.slice(if tag == b'c' { 0 } else { 25 }..).get_u32();
                let (changes, _) = self.open.remove(&xid).unwrap();
                self.settled
                    .extend(changes.into_iter().map(|(_, change)| change));
                self.settled.push(message);
            }
            (b'R', None) => {}
            (_, None) => self.settled.push(message),
            (tag, Some(_)) => panic!("'{}' inside a block", char::from(tag)),
        }
    }
}

/// Runs each step, and has both sides read what it streams before the next. Returns the first
/// letters of what took effect, without repeats.
#[track_caller]
fn compare(rig: &Rig, pair: &Pair, options: &str, steps: &[(&str, &str)]) -> String {
    let mut sides = [&pair.native, &pair.relay].map(|side| Consumer::start(side, pair, options));
    let mut conn = rig.upstream.connect();
    for (sql, mark) in steps {
        conn.exec(&sql.replace("BULK", &bulk(mark)));
        flush(&rig.upstream);
        if !mark.is_empty() {
            (sides.iter_mut()).for_each(|side| side.read_until(|message| contains(message, mark)));
        }
    }
    rig.upstream.exec("INSERT INTO small VALUES (424242)");
    let [native, relay] = sides.map(|mut side| {
        side.read_until(|message| message[0] == b'I' && contains(message, "424242"));
        assert!(side.open.is_empty());
        side.settled
    });
    let differing = native
        .iter()
        .zip(&relay)
        .find(|(theirs, ours)| theirs != ours);
    assert_eq!((differing, native.len()), (None, relay.len()));
    let mut shape: Vec<_> = relay.iter().map(|message| char::from(message[0])).collect();
    shape.dedup();
    shape.into_iter().collect()
}

#[test]
fn changes_are_sent_before_the_commit_and_rollbacks_take_them_back() {
    for (pg, options) in [
        (Pg::V15, "proto_version '2', streaming 'on'"),
        (Pg::V18, "proto_version '4', streaming 'parallel'"),
    ] {
        let rig = Rig::shared(pg);
        rig.upstream.exec(SCHEMA);
        let pair = rig.pair("pgoutput");
        let steps = [
            ("BEGIN; BULK", "kept"),
            ("SAVEPOINT a; INSERT INTO small VALUES (1); BULK", "outer"),
            ("SAVEPOINT b; BULK; RELEASE b; SAVEPOINT c; BULK", "inner"),
            ("ROLLBACK TO a; ALTER TABLE t ADD late int; BULK", "again"),
            ("TRUNCATE small; INSERT INTO small VALUES (2); COMMIT", ""),
            ("BEGIN; BULK", "undone"),
            ("ROLLBACK", ""),
        ];
        assert_eq!(compare(&rig, &pair, options, &steps), "ITIcABI");
        let counts = format!(
            "SELECT stream_txns, stream_count > 2, stream_bytes > 600000, total_txns >= 2
             FROM pg_stat_replication_slots WHERE slot_name = '{}'",
            pair.slot
        );
        assert_eq!(pair.relay.value(&counts), "2|t|t|t");
        assert!(
            rig.relay
                .metrics()
                .sum("walrelay_output_streamed_transactions_total")
                >= 2.0
        );
    }
}

#[test]
fn a_prepared_transaction_ends_its_stream_at_its_prepare_or_at_its_outcome() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(SCHEMA);
    let steps = [
        ("BEGIN; BULK", "first"),
        ("PREPARE TRANSACTION 'one'", ""),
        ("BEGIN; BULK", "second"),
        ("PREPARE TRANSACTION 'two'", ""),
        ("COMMIT PREPARED 'one'", ""),
        ("ROLLBACK PREPARED 'two'", ""),
    ];
    for (two_phase, shape) in [(true, "IpIpKrBI"), (false, "IcABI")] {
        let pair = rig.pair_in("postgres", "pgoutput", two_phase);
        let options = format!("proto_version '4', streaming 'parallel', two_phase '{two_phase}'");
        assert_eq!(compare(&rig, &pair, &options, &steps), shape);
    }
}

#[test]
fn a_replayed_transaction_names_its_origin_or_is_left_out() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(SCHEMA);
    for (origin, mark, shape) in [("any", "far", "OIcBI"), ("none", "", "BI")] {
        let pair = rig.pair("pgoutput");
        let setup = format!(
            "SELECT pg_replication_origin_create('{0}'); SELECT pg_replication_origin_session_setup('{0}')",
            pair.slot
        );
        let steps = [(&setup[..], ""), ("BEGIN; BULK", mark), ("COMMIT", "")];
        let options = format!("proto_version '2', streaming 'on', origin '{origin}'");
        assert_eq!(compare(&rig, &pair, &options, &steps), shape);
    }
}

#[test]
fn small_transactions_pass_an_open_one_and_a_new_reader_gets_it_from_its_start() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(SCHEMA);
    let (pair, mut writer) = (rig.pair("pgoutput"), rig.upstream.connect());
    writer.exec(&format!("BEGIN; {}", bulk("early")));
    let options = "proto_version '2', streaming 'on'";
    let mut first = Consumer::start(&pair.relay, &pair, options);
    flush(&rig.upstream);
    first.read_until(|message| contains(message, "early"));
    rig.upstream.exec("INSERT INTO small VALUES (1)");
    first.read_until(|message| message[0] == b'C');
    first.conn.end_stream().ok();

    let mut second = Consumer::start(&pair.relay, &pair, options);
    second.read_until(|message| contains(message, "early"));
    writer.exec("COMMIT");
    second.read_until(|message| message[0] == b'c');
    assert_eq!(
        second
            .settled
            .iter()
            .filter(|message| contains(message, "early"))
            .count(),
        3000
    );
}

/// A subscriber that got the abort early would skip the first commit after a reconnect, and one that
/// got it late would wait in the second for the aborted rows' locks.
#[test]
fn an_abort_keeps_its_place_among_commits_that_are_decoded_with_it() {
    let mut rig = Rig::with(Pg::V18.cluster(), |relay| {
        relay.set("logical_decoding_work_mem", "64kB")
    });
    rig.upstream.exec(SCHEMA);
    let options = "proto_version '4', streaming 'parallel'";
    let (pair, mut writer) = (rig.pair("pgoutput"), rig.upstream.connect());
    let mut sides = [&pair.native, &pair.relay].map(|side| Consumer::start(side, &pair, options));
    writer.exec("BEGIN");
    for (mark, rollback) in [("part", "ROLLBACK TO s"), ("whole", "ROLLBACK")] {
        writer.exec("INSERT INTO small VALUES (0); SAVEPOINT s");
        writer.exec(&bulk(mark));
        flush(&rig.upstream);
        (sides.iter_mut()).for_each(|side| side.read_until(|message| contains(message, mark)));
        rig.relay.process().signal(Signal::STOP);
        rig.upstream.exec("INSERT INTO small VALUES (1)");
        writer.exec(rollback);
        rig.upstream.exec("INSERT INTO small VALUES (2)");
        rig.relay.process().signal(Signal::CONT);
        let [native, relay] = sides.each_mut().map(|side| {
            let mut ends = Vec::new();
            while ends.iter().filter(|end: &&Bytes| end[0] == b'C').count() < 2 {
                let message = side.conn.next_data().1;
                side.take(message.clone());
                ends.extend(b"AC".contains(&message[0]).then_some(message));
            }
            ends
        });
        assert_eq!((relay[0][0], relay[1][0]), (b'C', b'A'));
        assert_eq!(relay, native);
    }
}

#[test]
fn calls_with_a_row_limit_get_past_an_open_transaction() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(SCHEMA);
    let (pair, mut writer) = (rig.pair("test_decoding"), rig.upstream.connect());
    writer.exec(&format!("BEGIN; {0}; {0}; {0}", bulk("")));
    flush(&rig.upstream);
    let get = format!(
        "SELECT count(*) FROM pg_logical_slot_get_changes('{}', NULL, 10, 'stream-changes', '1')",
        pair.slot
    );
    let rows: u32 = pair.relay.value(&get).parse().unwrap();
    assert!(rows > 7000, "{rows}");
    assert_eq!(pair.relay.value(&get), "0");
    writer.exec("COMMIT");
    assert_eq!(pair.relay.value(&get), "9002");
}

#[test]
fn a_crash_of_the_upstream_aborts_what_was_streamed() {
    let mut rig = Rig::with(Pg::V18.cluster(), |relay| {
        relay.set("logical_decoding_work_mem", "64kB")
    });
    rig.upstream.exec(SCHEMA);
    let (pair, mut writer) = (rig.pair("pgoutput"), rig.upstream.connect());
    let mut reader = Consumer::start(
        &pair.relay,
        &pair,
        "proto_version '4', streaming 'parallel'",
    );
    writer.exec(&format!("BEGIN; {}", bulk("lost")));
    flush(&rig.upstream);
    reader.read_until(|message| contains(message, "lost"));
    rig.upstream.crash();
    rig.upstream.start();
    rig.upstream.exec("CHECKPOINT");
    reader.read_until(|message| message[0] == b'A');
    assert!(reader.open.is_empty());
}

#[test]
fn a_change_that_would_stop_the_slot_does_so_only_if_it_commits() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(SCHEMA);
    rig.upstream
        .exec("CREATE TABLE odd (n int); ALTER PUBLICATION p ADD TABLE odd WHERE (1 / n > 0)");
    let (pair, mut writer) = (rig.pair("pgoutput"), rig.upstream.connect());
    let mut reader = Consumer::start(&pair.relay, &pair, "proto_version '2', streaming 'on'");
    let mut poison = |reader: &mut Consumer, mark| {
        writer.exec(&format!("BEGIN; {}", bulk(mark)));
        flush(&rig.upstream);
        reader.read_until(|message| contains(message, mark));
        writer.exec(&format!(
            "SAVEPOINT s; INSERT INTO odd VALUES (0); {}",
            bulk("behind")
        ));
        rig.upstream.exec("INSERT INTO small VALUES (1)");
        reader.read_until(|message| message[0] == b'C');
        writer.exec(match mark {
            "aborted" => "ROLLBACK",
            "mended" => "ROLLBACK TO s; COMMIT",
            _ => "COMMIT",
        });
        flush(&rig.upstream);
    };
    poison(&mut reader, "aborted");
    reader.read_until(|message| message[0] == b'A');
    poison(&mut reader, "mended");
    reader.read_until(|message| message[0] == b'c');
    assert_eq!(
        reader
            .settled
            .iter()
            .filter(|message| contains(message, "mended"))
            .count(),
        3000
    );
    poison(&mut reader, "committed");
    let error = loop {
        match reader.conn.event() {
            Event::Error(error) => break error,
            Event::Data { bytes, .. } => assert!(bytes[0] != b'c' && !contains(&bytes, "behind")),
            _ => {}
        }
    };
    assert_eq!(error.message, "division by zero");
}

#[test]
fn test_decoding_says_what_postgresql_says() {
    for (pg, options) in [
        (Pg::V15, "\"stream-changes\" '1'"),
        (
            Pg::V18,
            "\"stream-changes\" '1', \"skip-empty-xacts\" '1', \"include-xids\" '0', \"include-timestamp\" '1'",
        ),
    ] {
        let rig = Rig::shared(pg);
        rig.upstream.exec(SCHEMA);
        let pair = rig.pair_in("postgres", "test_decoding", true);
        let mut sides =
            [&pair.native, &pair.relay].map(|side| (start(side, &pair, options), Vec::new()));
        let (mut writer, rows) = (rig.upstream.connect(), bulk(""));
        for (sql, awaited) in [
            (format!("BEGIN; {rows}"), "streaming change"),
            (
                "TRUNCATE small; SELECT pg_logical_emit_message(true, 'p', 'abc'); COMMIT".into(),
                "committing",
            ),
            (format!("BEGIN; {rows}"), "streaming change"),
            ("ROLLBACK".into(), "aborting"),
            (format!("BEGIN; {rows}"), "streaming change"),
            ("PREPARE TRANSACTION 'it''s'".into(), "preparing"),
            ("COMMIT PREPARED 'it''s'".into(), "COMMIT PREPARED"),
        ] {
            writer.exec(&sql);
            flush(&rig.upstream);
            for (conn, lines) in &mut sides {
                loop {
                    let line = String::from_utf8(conn.next_data().1.to_vec()).unwrap();
                    let is_awaited = line.contains(awaited);
                    lines.extend(line.contains("stream").then_some(line));
                    if is_awaited {
                        break;
                    }
                }
            }
        }
        let [native, relay] = sides.map(|(_, lines)| HashSet::<String>::from_iter(lines));
        assert_eq!(native, relay);
        assert!(relay.len() >= 8, "{relay:?}");
    }
}
