//! Bad input gets an error that names the cause, loses nothing and disturbs nobody else.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::*;

#[track_caller]
fn refusal(server: &Walrelay, parts: &[&str]) {
    let complaint = server.serve_command().fails();
    let named = parts.iter().all(|part| complaint.contains(part));
    assert!(
        named && !complaint.contains("panicked"),
        "expected {parts:?} in: {complaint}"
    );
}

#[test]
fn malformed_messages_are_answered_with_a_protocol_error() {
    let server = primary().start();
    let mut bystander = server.connect();
    let cases: [(u8, &[u8]); 9] = [
        (b'?', b""),
        (b'Q', b"no terminator"),
        (b'Q', b"SELECT 1\0trailing"),
        (b'P', b"\0SELECT 1\0\xff\xff"),
        (b'B', b"\0\0\0\0\0\x01\x7f\xff\xff\xff"),
        (b'B', b"\0"),
        (b'D', b"?\0"),
        (b'C', b"?\0"),
        (b'E', b"\0"),
    ];
    for (tag, body) in cases {
        let mut conn = server.connect();
        conn.send(tag, body);
        conn.send(b'S', b"");
        let error = conn
            .reply()
            .error
            .unwrap_or_else(|| panic!("no error for {body:?}"));
        assert_eq!(error.code, "08P01", "{body:?}: {error:?}");
        bystander.exec(EMIT);
    }
    bystander.send(b'Q', b"SELECT '\xff'\0");
    bystander
        .reply()
        .error
        .unwrap()
        .is("22021", "invalid byte sequence");
}

#[test]
fn impossible_lengths_are_refused_before_any_body_arrives() {
    let server = primary().set("max_message_size", "1MB").start();
    for length in [0, 3, (1 << 20) + 100, i32::MAX as u32, u32::MAX] {
        let mut conn = server.connect();
        conn.send_bytes(&[&b"Q"[..], &length.to_be_bytes()].concat());
        let error = conn
            .reply()
            .error
            .unwrap_or_else(|| panic!("no error for length {length}"));
        assert!(
            error.severity == "FATAL" && error.message.contains("message"),
            "{error:?}"
        );

        let mut conn = Conn::tcp(server.port).unwrap();
        conn.send_bytes(&length.to_be_bytes());
        conn.reply().error.unwrap().is("08P01", "startup packet");
    }
    server.exec(&format!(
        "SELECT pg_logical_emit_message(true, 'fits', '{}')",
        "x".repeat(1_000_000)
    ));
}

#[test]
fn an_announced_length_costs_no_memory() {
    let mut server = primary().set("max_message_size", "512MB").start();
    let pid = server.process().pid();
    let mapped_kb = || Usage::field(pid, "status", "VmPeak:") as u64;
    let mut liars: Vec<_> = (0..40).map(|_| server.connect()).collect();
    let before = mapped_kb();
    for conn in &mut liars {
        conn.send_bytes(&[&b"Q"[..], &(500u32 << 20).to_be_bytes(), b"SELECT"].concat());
        conn.socket().shutdown(std::net::Shutdown::Write).unwrap();
        conn.reply();
    }
    assert!(before > 0 && mapped_kb() - before < 400 << 10);
}

#[test]
fn short_feedback_ends_only_its_own_stream() {
    let server = primary().start();
    streams::assert_others_go_on(&server, || {
        for (index, body) in [&b""[..], b"r", b"r\0\0\0", b"h\0"].into_iter().enumerate() {
            for mut conn in streams::both_kinds(&server, &format!("s{index}"), &[]) {
                conn.send(b'd', body);
                assert!(conn.reply().error.is_none_or(|error| error.code == "08P01"));
            }
        }
    });
    server.wait_value(
        "SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming'",
        "0",
    );
}

#[test]
fn random_bytes_at_any_stage_harm_nobody() {
    let server = primary().start();
    let mut random = fastrand::Rng::with_seed(1);
    streams::assert_others_go_on(&server, || {
        for round in 0..300 {
            let mut conn = match round % 3 {
                0 => Conn::tcp(server.port).unwrap(),
                1 => server.connect(),
                _ => server.logical(),
            };
            for _ in 0..4 {
                let body: Vec<_> = (0..random.usize(..24))
                    .map(|_| random.u8(..) >> random.u8(..8))
                    .collect();
                conn.send(*random.choice(b"QPBDECHSFdcfp").unwrap(), &body);
            }
            let _ = conn.socket().shutdown(std::net::Shutdown::Write);
            while conn.read().is_some() {}
        }
    });
    server.exec(EMIT);
}

#[test]
fn a_connection_that_never_logs_in_is_closed() {
    let server = primary().set("authentication_timeout", "1s").start();
    let mut conn = Conn::tcp(server.port).unwrap();
    conn.send_bytes(&[0, 0, 0, 20, 0, 3]);
    assert_eq!(conn.reply().status, None);
}

#[test]
fn bad_options_are_named_and_leave_no_data_directory() {
    let cases = [
        (primary().set("wal_writer_dely", "1s"), "wal_writer_dely"),
        (
            primary().set("wal_writer_delay", "soon"),
            "wal_writer_delay",
        ),
        (primary().set("wal_segment_size", "3MB"), "wal_segment_size"),
        (
            primary().set("synchronous_standby_names", "ANY 2 (a"),
            "synchronous_standby_names",
        ),
        (primary().args(&["--pg-version", "14"]), "14"),
    ];
    for (options, named) in cases {
        let server = options.create();
        refusal(&server, &[named]);
        assert!(!server.data_dir().exists(), "{named}");
    }
}

#[test]
fn a_busy_port_is_named() {
    let server = primary().create();
    for port in [server.port, server.metrics_port] {
        let _occupant = wait_for("the port", || {
            std::net::TcpListener::bind(("127.0.0.1", port)).ok()
        });
        refusal(&server, &[&format!("127.0.0.1:{port}"), "in use"]);
    }
}

#[test]
fn a_locked_data_directory_is_refused_and_its_owner_goes_on() {
    let server = primary().start();
    let mut second = Walrelay::command();
    second.args([
        "serve",
        "--listen=127.0.0.1:0",
        "--metrics-listen=127.0.0.1:0",
        "--data-dir",
    ]);
    let complaint = second.arg(server.data_dir()).fails();
    assert!(
        complaint.contains(server.data_dir().to_str().unwrap()),
        "{complaint}"
    );
    assert!(complaint.contains("another"), "{complaint}");
    server.exec(EMIT);
}

#[test]
fn a_foreign_directory_is_refused_and_left_as_it_was() {
    let server = primary().create();
    let dir = server.data_dir();
    fs::write(&dir, "a file").unwrap();
    refusal(&server, &[dir.to_str().unwrap()]);
    fs::remove_file(&dir).unwrap();
    fs::create_dir(&dir).unwrap();
    fs::write(dir.join("PG_VERSION"), "18\n").unwrap();
    refusal(&server, &[dir.to_str().unwrap(), "not"]);
    assert_eq!(files_under(&dir), [dir.join("PG_VERSION")]);
}

#[test]
fn missing_directories_are_created_private() {
    let dir = scratch_dir();
    let mut serve = Walrelay::command();
    serve.args([
        "serve",
        "--listen=127.0.0.1:0",
        "--metrics-listen=127.0.0.1:0",
    ]);
    let mut server = serve.args(["-D", "a/b/data/"]).current_dir(&dir).start();
    server.wait_for_output("listening on");
    for created in ["a", "a/b", "a/b/data"] {
        let mode = fs::metadata(dir.path().join(created)).unwrap().mode();
        assert_eq!(mode & 0o777, 0o700, "{created}");
    }
}

#[test]
fn a_directory_keeps_its_version() {
    let mut server = primary_as(Pg::V17).start();
    server.stop();
    server.reconfigure(|_| primary_as(Pg::V18));
    refusal(&server, &["17", "--pg-version"]);
    server.reconfigure(|_| Walrelay::primary());
    server.start();
    assert!(server.value("SHOW server_version").starts_with("17."));
    assert_eq!(server.value("SHOW wal_segment_size"), "1MB");
}

/// Whichever file is damaged, the server either names it or serves what it served before.
#[test]
fn a_flipped_bit_in_any_stored_file_is_never_believed() {
    let mut server = primary().start();
    server.exec("CREATE DATABASE other");
    keep_wal(&server);
    RecvLogical::new(Pg::V18, &server, "s").create("test_decoding");
    server.exec(EMIT);
    let state = |server: &Endpoint| {
        let slots = server.rows(
            "SELECT slot_name, database, confirmed_flush_lsn FROM pg_replication_slots ORDER BY 1",
        );
        let changes = server
            .connect()
            .query("SELECT data FROM pg_logical_slot_peek_changes('s', NULL, NULL)");
        (slots, server.db("other").value("SELECT 1"), changes)
    };
    let before = state(&server);
    server.stop();
    let saved = server.scratch().join("saved");
    let copy = |from: &Path, to: &Path| {
        std::process::Command::new("cp")
            .arg("-a")
            .args([from, to])
            .ok()
    };
    copy(&server.data_dir(), &saved);

    for path in files_under(&server.data_dir()) {
        let mut bytes = fs::read(&path).unwrap();
        let Some(last) = bytes.iter().rposition(|&byte| byte != 0) else {
            continue;
        };
        bytes[last * 2 / 3] ^= 4;
        fs::write(&path, bytes).unwrap();
        let name = path.file_name().unwrap().to_str().unwrap();
        let process = server.spawn();
        wait_until("it listens or ends", || {
            !process.is_running() || process.stdout().contains("listening")
        });
        if process.is_running() {
            let after = state(&server);
            let named = after
                .2
                .error
                .as_ref()
                .is_some_and(|error| error.message.contains(name));
            assert!(after == before || named, "damage in {name} gave {after:?}");
            server.kill();
        } else {
            let complaint = server.wait().stderr;
            assert!(complaint.contains(name), "damage in {name}: {complaint}");
        }
        fs::remove_dir_all(server.data_dir()).unwrap();
        copy(&saved, &server.data_dir());
    }
}
