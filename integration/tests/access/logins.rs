//! Who gets in, the users file, and each right.

use std::fs;
use std::net::TcpListener;

use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};
use walrelay_integration::*;

use crate::{Users, as_user, refusal, user_command};

/// What a server tells somebody who tries to log in as `user`: the salt and iteration count.
fn challenge(server: &Endpoint, user: &str) -> String {
    let mut conn = Conn::tcp(server.port).unwrap();
    conn.send_startup(3 << 16, &[("user", user)]);
    assert_eq!(
        &conn.read().unwrap().body[..],
        b"\0\0\0\x0aSCRAM-SHA-256\0\0"
    );
    conn.send(b'p', b"SCRAM-SHA-256\0\0\0\0\x0bn,,n=,r=abc");
    let message = String::from_utf8(conn.read().unwrap().body[4..].to_vec()).unwrap();
    message.split_once(',').unwrap().1.to_owned()
}

/// The test holds both ports, so the server never listens and a bind shows as "in use".
#[test]
fn a_primary_refuses_other_addresses_than_loopback_before_it_binds_any() {
    let held = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [port, metrics_port] = held.each_ref().map(|it| it.local_addr().unwrap().port());
    let users = Users::with(&[&["ann", "--all-databases"]]);
    let data_dir = users.path.with_file_name("data");
    let complaint = |more: &[&str]| {
        let mut serve = Walrelay::command();
        serve.args(["serve", "-D"]).arg(&data_dir);
        serve.arg(format!("--listen=0.0.0.0:{port}"));
        serve.arg(format!("--metrics-listen=127.0.0.1:{metrics_port}"));
        serve.args(more).fails()
    };
    let said = complaint(&[]);
    let refusal = format!("cannot listen on 0.0.0.0:{port} without a users file");
    assert!(
        said.contains(&refusal) && said.contains("--auth trust"),
        "{said}"
    );
    assert!(!data_dir.exists());

    let users_file = format!("users_file={}", users.path.display());
    for remedy in [["--auth", "trust"], ["-c", &users_file]] {
        let said = complaint(&remedy);
        assert!(said.contains("in use"), "{said}");
    }
}

#[test]
fn an_unknown_user_and_a_wrong_password_look_alike() {
    let users = Users::with(&[&["ann", "--all-databases"]]);
    let mut server = users.guard(Walrelay::primary()).start();
    for pg in [Pg::V15, Pg::V18] {
        assert_eq!(as_user(&server, "ann").psql(pg, "SELECT 1").ok(), "1\n");
        let said = |name| server.login(name, Some("hunter2")).psql(pg, "").fails();
        assert!(said("ann").contains("password authentication failed for user \"ann\""));
        assert_eq!(said("ann").replace("\"ann\"", "\"bob\""), said("bob"));
    }
    refusal(&server.login("bob", Some("pw-ann"))).is("28P01", "\"bob\"");

    let challenges = |server: &Endpoint| ["ann", "bob", "eve"].map(|name| challenge(server, name));
    let [ann, bob, eve] = challenges(&server);
    assert!(ann.len() == bob.len() && bob.ends_with(",i=4096") && bob != eve);
    server.restart();
    assert_eq!(challenges(&server), [ann, bob, eve]);
    assert!(!server.log().contains("hunter2") && !server.log().contains("pw-ann"));
}

#[test]
fn each_right_is_needed() {
    let users = Users::with(&[
        &["reader", "--database", "postgres"],
        &["writer", "--database", "postgres", "--write"],
        &["archiver", "--physical"],
        &["boss", "--all-databases", "--admin"],
    ]);
    let server = users.guard(Walrelay::primary()).start();
    let [reader, writer, archiver, boss] =
        ["reader", "writer", "archiver", "boss"].map(|name| as_user(&server, name));
    let denied = |who: &Endpoint, sql: &str| who.error(sql).is("42501", "permission denied");

    let emit = "SELECT pg_logical_emit_message(true, 'p', 'm')";
    for (allowed, sql) in [
        (&writer, emit),
        (&boss, "CREATE DATABASE other"),
        (&boss, "ALTER SYSTEM SET wal_keep_size = '1GB'"),
        (&boss, "SELECT pg_reload_conf()"),
    ] {
        denied(&reader, sql);
        allowed.exec(sql);
    }
    reader.exec("SELECT pg_create_logical_replication_slot('own', 'test_decoding')");
    for call in [
        "rewind_slot('own', 'oldest')",
        "create_slot_at('past', 'pgoutput', 'oldest', true)",
        "read_history(NULL, NULL)",
    ] {
        denied(&reader, &format!("SELECT walrelay_{call}"));
        boss.exec(&format!("SELECT walrelay_{call}"));
    }
    denied(&reader, "SELECT walrelay_skip_table('own', 't')");
    denied(&reader, "SELECT walrelay_unskip_table('own', 't')");
    reader.exec("SELECT pg_drop_replication_slot('own')");
    denied(&boss, emit);
    let victim = boss.connect();
    denied(
        &reader,
        &format!("SELECT pg_terminate_backend({})", victim.pid),
    );

    refusal(&reader.db("other")).is("42501", "database \"other\"");
    refusal(&reader.db("absent")).is("42501", "database \"absent\"");
    refusal(&archiver).is("42501", "database \"postgres\"");
    RecvLogical::new(Pg::V18, &reader, "mine").create("test_decoding");
    RecvLogical::new(Pg::V18, &boss.db("other"), "theirs").create("test_decoding");
    assert!(
        reader
            .logical()
            .query("DROP_REPLICATION_SLOT theirs")
            .error
            .is_some()
    );
    assert!(
        archiver
            .physical()
            .query("DROP_REPLICATION_SLOT theirs")
            .error
            .is_some()
    );
    assert!(
        reader
            .connect()
            .query("SELECT pg_drop_replication_slot('theirs')")
            .error
            .is_some()
    );

    // The WAL holds every database, so no kind of connection gives it to a reader of one.
    let create = |who: &Endpoint| {
        let mut command = who.command(Pg::V18, "pg_receivewal");
        command.args(["-w", "--create-slot", "-S", "archive"]);
        command
    };
    assert!(create(&reader).fails().contains("permission denied"));
    create(&archiver).ok();
    for command in [
        &format!("START_REPLICATION PHYSICAL {}", archiver.flush_lsn()),
        "CREATE_REPLICATION_SLOT more PHYSICAL",
        "DROP_REPLICATION_SLOT archive",
        "BASE_BACKUP",
    ] {
        reader
            .logical()
            .error(command)
            .is("42501", "permission denied");
    }
    denied(
        &reader,
        "SELECT pg_create_physical_replication_slot('more')",
    );
    denied(&reader, "SELECT pg_drop_replication_slot('archive')");
    let slots = boss.rows("SELECT slot_name FROM pg_replication_slots ORDER BY 1");
    assert_eq!(slots, ["archive", "mine", "theirs"]);
}

#[test]
fn a_reload_takes_up_changes_and_a_bad_file_changes_nothing() {
    let users = Users::with(&[&["ann", "--all-databases"]]);
    let mut server = users.guard(Walrelay::primary()).start();
    let (ann, bob) = (as_user(&server, "ann"), as_user(&server, "bob"));
    users.add(&["bob", "--all-databases"]);
    user_command(&users.path, "", &["remove", "ann"]).ok();
    let text = fs::read_to_string(&users.path).unwrap();
    let from_notepad = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16: Vec<u8> = from_notepad
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    fs::write(&users.path, utf16).unwrap();
    server.process().signal(Signal::HUP);
    wait_until("bob gets in", || Conn::open(&bob, &[]).is_ok());
    refusal(&ann).is("28P01", "ann");

    fs::write(&users.path, text + "carl hunter2 write\n").unwrap();
    server.process().signal(Signal::HUP);
    server.process().wait_for_output("line 4");
    bob.exec("SELECT 1");
    server.stop();
    let complaint = server.serve_command().fails();
    assert!(complaint.contains("line 4") && !(complaint + &server.log()).contains("hunter2"));
}

#[test]
fn a_protection_that_cannot_be_set_up_is_not_shown_and_keeps_no_user_in() {
    let users = Users::with(&[
        &["ann", "--all-databases"],
        &["boss", "--all-databases", "--admin"],
    ]);
    let mut server = users.guard(Walrelay::primary()).start();
    let (ann, boss) = (as_user(&server, "ann"), as_user(&server, "boss"));
    user_command(&users.path, "", &["remove", "ann"]).ok();
    boss.exec("ALTER SYSTEM SET ssl_required = on");
    boss.exec("SELECT pg_reload_conf()");
    assert_eq!(boss.value("SHOW ssl_required"), "off");
    refusal(&ann).is("28P01", "password authentication failed");

    server.stop();
    let complaint = server.serve_command().fails();
    assert!(
        complaint.contains("ALTER SYSTEM has set ssl_required"),
        "{complaint}"
    );
}

#[test]
fn a_login_that_outlasts_a_reload_fails_if_its_user_has_changed() {
    let names = ["kept", "removed", "demoted"];
    let users = Users::with(&[&["boss", "--all-databases", "--admin"]]);
    for name in names {
        users.add(&[name, "--all-databases", "--write"]);
    }
    let server = users.guard(Walrelay::primary()).start();
    let pending = names.map(|name| {
        let password = format!("pw-{name}");
        let mut scram = ScramSha256::new(password.as_bytes(), ChannelBinding::unsupported());
        let mut conn = Conn::tcp(server.port).unwrap();
        conn.send_startup(3 << 16, &[("user", name), ("database", "postgres")]);
        conn.read().unwrap();
        let length = (scram.message().len() as u32).to_be_bytes();
        let first = [&b"SCRAM-SHA-256\0"[..], &length, scram.message()].concat();
        conn.send(b'p', &first);
        scram.update(&conn.read().unwrap().body[4..]).unwrap();
        (conn, scram)
    });

    user_command(&users.path, "", &["remove", "removed"]).ok();
    users.add(&["demoted", "--all-databases", "--replace"]);
    as_user(&server, "boss").exec("SELECT pg_reload_conf()");
    let endings = pending.map(|(mut conn, scram)| {
        conn.send(b'p', scram.message());
        let mut tags = std::iter::from_fn(|| Some(conn.read()?.tag));
        tags.find(|tag| b"EZ".contains(tag)).unwrap()
    });
    assert_eq!(&endings, b"ZEE");
}
