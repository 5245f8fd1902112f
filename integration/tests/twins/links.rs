//! Who may be a twin, and what a twin that misbehaves can do to the other.

use crate::*;

#[track_caller]
fn await_complaint(relay: &Walrelay, text: &str) {
    wait_until(text, || status(relay)["twins"].to_string().contains(text));
    assert!(relay.log().contains(text), "{}", relay.log());
}

#[test]
fn a_peer_that_is_no_twin_is_refused_by_name() {
    let (db, other_db) = (database(Pg::V18), database(Pg::V17));
    let (stranger, primary) = (relay_of(&[&other_db]).start(), Walrelay::primary().start());
    stranger.exec("SELECT pg_create_physical_replication_slot('foreign')");
    let mut relay = relay_of(&[&db]).create();
    let itself = Endpoint::new(relay.port);
    for peer in [&*stranger, &*primary, &*db, &itself] {
        name_peer(&mut relay, peer);
    }
    relay.start();
    let id = other_db.value("SELECT system_identifier FROM pg_control_system()");
    await_complaint(
        &relay,
        &format!("another cluster: its system identifier is {id}"),
    );
    await_complaint(&relay, "only relays have twins");
    await_complaint(&relay, "not walrelay");
    wait_eq(3, || status(&relay)["twins"].as_array().unwrap().len());
    let address = format!("127.0.0.1:{}", stranger.port);
    let reachable = relay
        .metrics()
        .get("walrelay_twin_reachable", &[("twin", &address)]);
    assert_eq!(reachable, Some(0.0));
    assert!(relay.rows("SELECT * FROM pg_replication_slots").is_empty());

    let refusal = |options: WalrelayBuilder, peer| {
        options
            .args(&["--peer", peer])
            .create()
            .serve_command()
            .fails()
    };
    assert!(refusal(relay_of(&[&db]), "host=127.0.0.1,127.0.0.1").contains("several hosts"));
    assert!(refusal(Walrelay::primary(), "host=127.0.0.1").contains("--upstream"));
}

#[test]
fn a_peer_logs_in_like_any_client_and_needs_the_admin_right() {
    let (db, files) = (database(Pg::V18), scratch_dir());
    let path = |name: &str| files.path().join(name).display().to_string();
    for (user, right) in [("twin", "--admin"), ("reader", "--all-databases")] {
        let add = format!(
            "echo secret | \"$0\" user add {user} {right} --users-file {}",
            path("users")
        );
        Walrelay::shell(&add).ok();
    }
    let mut certify = std::process::Command::new("openssl");
    certify.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes".split(' '));
    certify.args([
        "-subj",
        "/CN=relay",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]);
    certify
        .args(["-keyout", &path("key"), "-out", &path("crt")])
        .ok();
    let one = Walrelay::primary()
        .args(&["--upstream", &db.conninfo()])
        .set("users_file", &path("users"))
        .set("ssl_cert_file", &path("crt"))
        .set("ssl_key_file", &path("key"))
        .start();
    let tls = format!(
        "sslmode=verify-full sslrootcert={} channel_binding=require",
        path("crt")
    );
    let peer = |user, password| format!("{} {tls}", one.login(user, Some(password)).conninfo());

    let refused = relay_of(&[&db])
        .args(&[
            "--peer",
            &peer("twin", "mistaken"),
            "--peer",
            &peer("reader", "secret"),
        ])
        .start();
    wait_until("both refusals", || {
        let log = refused.log();
        log.contains("password authentication failed")
            && log.contains("permission denied to mirror")
    });
    assert!(!has_twin(&refused));
    let shown = format!("{}{}", refused.log(), status(&refused));
    assert!(
        !shown.contains("mistaken") && !shown.contains("secret"),
        "{shown}"
    );

    let two = relay_of(&[&db])
        .env("WALRELAY_PEER", &peer("twin", "secret"))
        .start();
    two.exec("SELECT pg_create_physical_replication_slot('p')");
    await_cover(&two, "p");
    let log = one.log();
    let linked = log
        .lines()
        .find(|line| line.contains("audit: linked to a twin"));
    assert!(
        linked.unwrap().contains("user=\"twin\" client=127.0.0.1:"),
        "{log}"
    );
}

#[test]
fn a_twin_that_hangs_delays_nobody() {
    let db = database(Pg::V18);
    let mut twins = Twins::of(&db);
    create_slot(&twins.one, "s");
    let held = stream(&twins.two, "s");
    twins.one.wait_value(&column("s", "active"), "t");
    twins.two.process().signal(Signal::STOP);

    // Its consumer no longer counts. If each of these waited for it, they would outlast the deadline.
    assert_eq!(consume(&twins.one, "s", insert(&db, 1)), [1]);
    let (mut conn, began) = (twins.one.connect(), std::time::Instant::now());
    for _ in 0..DEADLINE.as_secs() / 2 {
        conn.exec("SELECT pg_create_physical_replication_slot('p')");
        conn.exec("SELECT pg_drop_replication_slot('p')");
    }
    assert!(began.elapsed() < DEADLINE);
    twins
        .one
        .exec("SELECT pg_create_logical_replication_slot('new', 'pgoutput')");

    drop(held);
    twins.two.process().signal(Signal::CONT);
    twins.two.wait_value(
        "SELECT slot_name FROM pg_replication_slots ORDER BY 1",
        "new\ns",
    );
}

#[test]
fn a_peer_of_another_release_or_with_bad_messages_loses_only_its_link() {
    let db = database(Pg::V15);
    let relay = relay_of(&[&db]).start();
    relay.exec("SELECT pg_create_physical_replication_slot('p', true)");
    let id = db.value("SELECT system_identifier FROM pg_control_system()");
    let call = |oldest: u32| {
        let mut conn = relay.db("walrelay").connect();
        conn.start_stream("START_MIRRORING");
        let versions = format!(r#""oldest_version":{oldest},"newest_version":9,"novelty":1"#);
        let hello = format!(r#"{{{versions},"system_id":{id},"instance":1,"port":1}}"#);
        conn.send(b'd', hello.as_bytes());
        conn
    };
    let last_word = |mut conn: Conn| {
        let error = std::iter::from_fn(|| conn.read()).find(|message| message.tag == b'E');
        ServerError::parse(error.expect("an error").body)
    };
    last_word(call(8)).is("55000", "versions 8 to 9");
    for bad in [
        "[",
        r#"{"asks":true}"#,
        r#"{"history":[1,[]],"moves":[["p",1,1]]}"#,
    ] {
        let mut conn = call(1);
        conn.send(b'd', bad.as_bytes());
        last_word(conn).is("08P01", "the peer sent an invalid message");
    }

    // A newer release that still speaks this version is a twin.
    let mut newer = call(1);
    newer.send(b'd', br#"{"asks":true,"history":[1,[]],"novelty":{}}"#);
    let mut said = std::iter::from_fn(|| newer.read());
    assert!(
        said.any(|message| String::from_utf8_lossy(&message.body).contains(r#""answers":true"#))
    );
    assert_eq!(
        relay.rows("SELECT slot_name FROM pg_replication_slots"),
        ["p"]
    );
}

#[test]
fn the_variables_that_name_the_upstream_do_not_apply_to_a_peer() {
    let db = database(Pg::V18);
    let twin = relay_of(&[&db]).set("log_connections", "on").start();
    let peer = format!("host=127.0.0.1 port={}", twin.port);
    let upstream = db.conninfo() + " target_session_attrs=any";
    let relay = Walrelay::primary()
        .args(&["--upstream", &upstream, "--auth", "trust", "--peer", &peer])
        .env("PGUSER", "somebody_else")
        .env("PGTARGETSESSIONATTRS", "standby")
        .start();
    wait_until("the twins are in touch", || has_twin(&relay));
    let log = twin.log();
    assert!(
        log.contains("walrelay twin") && !log.contains("somebody_else"),
        "{log}"
    );
}
