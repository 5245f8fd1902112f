//! SIGTERM and SIGINT deliver what remains, wait a bounded time and exit 0.

use super::*;

/// Acknowledges whatever comes until the stream ends. Returns the data and the ending.
fn follow_to_the_end(conn: &mut Conn) -> (Vec<u8>, Vec<Message>) {
    let (mut data, mut ending) = (Vec::new(), Vec::new());
    loop {
        match conn.event() {
            Event::Data { bytes, .. } => data.extend_from_slice(&bytes),
            Event::Keepalive { end, .. } => conn.acknowledge(end),
            Event::Other(message) => ending.push(message),
            Event::Error(error) => panic!("{error:?}"),
            Event::Closed => return (data, ending),
        }
    }
}

fn contains(data: &[u8], text: &str) -> bool {
    data.windows(text.len())
        .any(|window| window == text.as_bytes())
}

#[test]
fn a_signal_delivers_even_unflushed_commits_and_ends_streams_as_postgresql_does() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut server = primary()
            .set("wal_writer_delay", "10s")
            .set("shutdown_timeout", "80s")
            .start();
        let streams = streams::both_kinds(&server, "s", &[]);
        let mut idle = server.connect();
        idle.exec("SET synchronous_commit = off");
        let last = idle.lsn("SELECT pg_logical_emit_message(true, 'test', 'last words')");
        server.process().signal(signal);

        let farewell = idle.reply().error.unwrap();
        farewell.is(
            "57P01",
            "terminating connection due to administrator command",
        );
        assert_eq!(farewell.severity, "FATAL");
        let refusal = Conn::open(&server, &[]).unwrap_err();
        refusal.is("57P03", "the database system is shutting down");
        for mut conn in streams {
            let (data, ending) = follow_to_the_end(&mut conn);
            assert!(contains(&data, "last words"));
            assert_eq!(
                ending,
                [Message {
                    tag: b'C',
                    body: "COPY 0\0".into()
                }]
            );
        }
        server.wait().ok();
        server.start();
        assert!(server.lsn(&slot_column("s", "confirmed_flush_lsn")) > last);
    }
}

#[test]
fn clients_that_are_silent_or_do_not_read_hold_shutdown_only_for_its_time_out() {
    let mut server = primary()
        .set("wal_sender_timeout", "0")
        .set("shutdown_timeout", "1s")
        .start();
    let _silent = streams::both_kinds(&server, "s", &[]);
    let _unborn = Conn::tcp(server.port).unwrap();
    let mut not_reading = server.connect();
    not_reading.send_query("SELECT repeat('x', 100000) FROM generate_series(1, 300)");
    let end = commit(&mut server.connect(), "test", 12 * SEGMENT);
    server.stop();
    assert!(server.log().contains("shutdown_timeout passed"));
    server.start();
    assert!(server.flush_lsn() >= end);
}

#[test]
fn real_clients_get_everything_before_the_server_goes() {
    for pg in [Pg::V15, Pg::V18] {
        let mut server = primary().set("shutdown_timeout", "80s").start();
        let mut logical = RecvLogical::new(pg, &server, "s")
            .create("test_decoding")
            .start(&[]);
        let mut physical = ReceiveWal::start(pg, &server, "archive", &[]);
        server.wait_value(
            "SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming'",
            "2",
        );
        server.exec("SET synchronous_commit = off; SELECT pg_logical_emit_message(true, 'test', 'last words')");
        server.stop();
        assert!(logical.wait().stdout.contains("last words"));
        physical.process.wait();
        assert!(contains(
            &std::fs::read(&files_under(physical.dir())[0]).unwrap(),
            "last words"
        ));
    }
}
