//! Where settings come from, reloading them, and the log.

use std::fs;

use crate::*;

/// A server that has not started, with a settings file.
fn with_file(builder: WalrelayBuilder, text: &str) -> (Walrelay, PathBuf) {
    let mut server = builder.create();
    let file = server.scratch().join("walrelay.toml");
    fs::write(&file, text).unwrap();
    server.reconfigure(|builder| builder.env("WALRELAY_CONFIG", file.to_str().unwrap()));
    (server, file)
}

#[test]
fn sighup_reloads_the_file_and_a_bad_one_changes_nothing() {
    let text = "\u{feff}WAL_Keep_Size = '1 gb'\r\nmax_connections = 10\r\n";
    let (mut server, file) = with_file(Walrelay::primary(), text);
    server.start();
    assert_eq!(server.value("SHOW wal_keep_size"), "1GB");

    fs::write(&file, "wal_keep_size = '2GB'\nwal_buffers = '1MB'").unwrap();
    server.process().signal(Signal::HUP);
    server.wait_value("SHOW wal_keep_size", "2GB");
    assert_eq!(server.value("SHOW max_connections"), "2000");
    assert_eq!(server.value("SHOW wal_buffers"), "16MB");
    assert!(server.log().contains("only at the next start"));

    fs::write(&file, "wal_keep_size = '3GB'\nmax_wal_sise = '1GB'").unwrap();
    server.process().signal(Signal::HUP);
    let complaint = "line 2: unrecognized configuration parameter \"max_wal_sise\". Did you mean \"max_wal_size\"?";
    server.process().wait_for_output(complaint);
    assert_eq!(server.value("SHOW wal_keep_size"), "2GB");
    server.stop();
    assert!(server.serve_command().fails().contains(complaint));
}

#[test]
fn each_source_overrides_the_one_before() {
    let names = [
        "max_connections",
        "max_wal_senders",
        "max_replication_slots",
        "worker_threads",
    ];
    let mut builder = Walrelay::primary().set(names[3], "4");
    for name in names {
        builder = builder.env(&format!("WALRELAY_{}", name.to_uppercase()), "11");
    }
    let file = names[1..].iter().map(|name| format!("{name} = 2\n"));
    let (mut server, _) = with_file(builder, &file.collect::<String>());
    server.start();
    let alter = |name| {
        server
            .connect()
            .query(&format!("ALTER SYSTEM SET {name} = 3"))
            .ok()
    };
    assert_eq!(alter(names[2]).notices, []);
    alter(names[3]).notices[0].is("01000", "overridden on the command line");
    server.restart();
    let shown = names.map(|name| server.value(&format!("SHOW {name}")));
    assert_eq!(shown, ["11", "2", "3", "4"]);
}

#[test]
fn the_file_holds_every_flag_and_shows_no_client_the_password() {
    let (upstream, dir) = (Pg::V15.cluster().start(), disk_dir());
    let (file, [port, metrics_port, other]) =
        (dir.path().join("conf"), [(); 3].map(|()| free_port()));
    let text = format!(
        "data_dir = 'data'
         listen = '127.0.0.1:{port}'
         Metrics-Listen = '127.0.0.1:{metrics_port}'
         upstream = '{} password=hush'
         peer = ['host=127.0.0.1 port={}']
         auth = 'trust'\n",
        upstream.conninfo(),
        free_port()
    );
    let serve = |text: &str| {
        fs::write(&file, text).unwrap();
        let mut command = Walrelay::command();
        command.env("WALRELAY_LISTEN", format!("127.0.0.1:{other}"));
        command.env("WALRELAY_DATA_DIR", dir.path().join("unused"));
        command.args(["serve", "--config"]).arg(&file);
        command
    };
    for (from, to, expected) in [
        (
            "'data'",
            "''",
            "line 1: invalid value for \"data_dir\": it cannot be empty",
        ),
        (
            "listen = '127.0.0.1:",
            "listen = '",
            "line 2: invalid value for \"listen\"",
        ),
        (
            "=hush",
            "=hush sslmode=x",
            "line 4: invalid value for \"upstream\"",
        ),
        ("['host=", "['hots=", "line 5: invalid value for \"peer\""),
        ("'trust'", "'md5'", "line 6: invalid value for \"auth\""),
        ("auth = 'trust'", "pg_version = 14", "use 15, 16, 17 or 18"),
        (
            "auth = 'trust'",
            "pg_version = 16",
            "cannot be used with an upstream",
        ),
        ("upstream =", "#", "--peer needs --upstream"),
    ] {
        let said = serve(&text.replace(from, to)).fails();
        assert!(said.contains(expected) && !said.contains("hush"), "{said}");
    }
    assert_eq!(files_under(dir.path()), std::slice::from_ref(&file));

    let mistyped = text
        .replace("password=hush", "passfile=absent")
        .replace("auth =", "#");
    let said = serve(&mistyped.replace("'data'", "'other'")).fails();
    assert!(
        said.contains("could not open password file \"absent\""),
        "{said}"
    );

    let mut relay = serve(&text).start();
    relay.wait_for_output(&format!("metrics on 127.0.0.1:{metrics_port}"));
    let console = Endpoint::new(port).db("walrelay");
    console.wait_value("SELECT status FROM pg_stat_wal_receiver", "streaming");
    assert!(dir.path().join("data").is_dir() && !dir.path().join("unused").exists());
    assert!(!console.rows("SHOW ALL").concat().contains("hush"));
    (console.error("ALTER SYSTEM SET upstream = 'host=db'")).is("42704", "upstream");

    let reload = |text: String| {
        fs::write(&file, text + "wal_keep_size = '1GB'").unwrap();
        console.exec("SELECT pg_reload_conf()");
        console.value("SHOW wal_keep_size")
    };
    assert_eq!(reload(text.replace("'trust'", "'md5'")), "0");
    assert_eq!(reload(format!("pg_version = 18\n{text}")), "0");
    assert_eq!(
        reload(text.replace("upstream =", "#").replace("peer =", "#")),
        "0"
    );
    assert_eq!(reload(text.replace("hush", "hushed")), "1GB");
    let log = relay.stop(Signal::TERM).stderr;
    assert!(
        log.contains("only at the next start name=\"upstream\""),
        "{log}"
    );
    assert!(!log.contains("hush"), "{log}");

    let mut relay = serve(&text)
        .arg(format!("--listen=127.0.0.1:{other}"))
        .start();
    relay.wait_for_output(&format!("listening on 127.0.0.1:{other}"));
}

#[test]
fn mistakes_at_start_name_the_cause_and_create_nothing() {
    let builder = Walrelay::primary;
    for (builder, expected) in [
        (
            builder().set("wal_sender_timout", "1s"),
            "Did you mean \"wal_sender_timeout\"?",
        ),
        (builder().set("wal_keep_size", "1 mile"), "Valid units"),
        (builder().args(&["-c", "wal_keep_size"]), "NAME=VALUE"),
        (
            builder().env("WALRELAY_WAL_KEEP_SIZE", "-5"),
            "WALRELAY_WAL_KEEP_SIZE: -5 MB is outside",
        ),
        (
            builder().env("WALRELAY_PG_VERSION", "14"),
            "use 15, 16, 17 or 18",
        ),
        (
            builder().args(&["--config", "absent.toml"]),
            "could not read settings file \"absent.toml\"",
        ),
    ] {
        let server = builder.create();
        let said = server.serve_command().fails();
        assert!(said.contains(expected), "{said}");
        assert!(!server.data_dir().exists());
    }
    let server = builder().env("WALRELAY_UPSTRAEM", "host=db").start();
    assert!(server.log().contains("Did you mean WALRELAY_UPSTREAM?"));
}

#[test]
fn an_empty_variable_is_not_set() {
    let names = ["UPSTREAM", "PG_VERSION", "CONFIG", "AUTH", "WAL_KEEP_SIZE"];
    let empty = |builder: WalrelayBuilder, name| builder.env(&format!("WALRELAY_{name}"), "");
    names
        .into_iter()
        .fold(Walrelay::primary(), empty)
        .start()
        .exec(COMMIT);
}

#[test]
fn ordinary_disconnects_are_not_worth_a_warning() {
    let mut server = Walrelay::primary().set("log_format", "json").start();
    drop((
        Conn::tcp(server.port),
        server.connect(),
        standby(&server, "gone"),
    ));
    let mut changes = subscriber(&server, "changes");
    let mut wal = ReceiveWal::start(Pg::V15, &server, "wal", &[]);
    server.exec(COMMIT);
    changes.wait_for_output("hello");
    changes.stop(Signal::KILL);
    wal.stop();
    server.wait_value("SELECT count(*) FROM pg_stat_replication", "0");
    let banner = server.process().stdout();
    server.stop();
    assert!(!server.log().is_empty());
    for line in server.log().lines().chain(banner.lines()) {
        let event: serde_json::Value = serde_json::from_str(line).expect(line);
        assert_eq!(event["level"], "INFO", "{line}");
        assert!(event["message"].is_string() && event["timestamp"].is_string());
    }
}

#[test]
fn the_log_level_follows_a_reload_and_clients_cannot_forge_lines() {
    let server = Walrelay::primary().start();
    alter(&server, "log_min_messages", "debug");
    wait_until("a debug line", || {
        let _ = Conn::open(&server.db("x\nFORGED"), &[]);
        server.log().contains("DEBUG") && server.log().contains("FORGED")
    });
    assert!(!server.log().contains("\nFORGED"));
}

#[test]
fn the_settings_page_lists_every_setting() {
    let server = Walrelay::primary().start();
    let sql = "SELECT name, current_setting(name), context, short_desc FROM pg_settings WHERE short_desc <> ''";
    let in_words = |row: String| {
        let row = row
            .replace("|postmaster|", "|start|")
            .replace("|sighup|", "|reload|");
        row.replace("|user|", "|reload, SET|")
    };
    let actual: Vec<_> = server.rows(sql).into_iter().map(in_words).collect();
    let listed: Vec<_> = table_rows("docs/settings.md", 4)
        .iter()
        .map(|row| row.join("|"))
        .collect();
    assert_same("docs/settings.md", &actual, &listed);
}
