//! The replication interfaces of psycopg2 and pgjdbc. The programs beside this file do the checking.

use std::process::Command;

use walrelay_integration::*;

use crate::{PROGRAMS, await_only_the_relay, compile_java};

fn from_environment(name: &str, debian: &str) -> String {
    std::env::var(name).unwrap_or(debian.to_owned())
}

#[test]
fn psycopg2_streams_acknowledges_and_resumes() {
    let postgres = Pg::V15.start();
    let relay = Walrelay::relay(&postgres).start();
    let mut python = Command::new(from_environment("WALRELAY_PYTHON", "/usr/bin/python3"));
    assert_eq!(
        python
            .arg(format!("{PROGRAMS}/consume.py"))
            .arg(relay.conninfo())
            .ok(),
        "resumed\n"
    );
    await_only_the_relay(&postgres);
}

#[test]
fn pgjdbc_runs_debeziums_sequence() {
    let postgres = Pg::V18.start();
    let relay = Walrelay::relay(&postgres).start();
    let driver = from_environment("WALRELAY_PGJDBC", "/usr/share/java/postgresql.jar");
    let (_classes, path) = compile_java("Capture", &driver);
    // PostgreSQL itself shows that the program expects nothing but what it does.
    for server in [&*postgres, &*relay] {
        let url = format!("jdbc:postgresql://127.0.0.1:{}/postgres", server.port);
        assert_eq!(
            Command::new("java")
                .args(["-XX:TieredStopAtLevel=1", "-cp", &path, "Capture", &url])
                .ok(),
            "resumed\n"
        );
        await_only_the_relay(&postgres);
    }
}

#[test]
fn pgjdbc_reads_a_win1252_database() {
    let postgres = Pg::V18.cluster().initdb("--encoding=WIN1252").start();
    let relay = Walrelay::relay(&postgres).start();
    let driver = from_environment("WALRELAY_PGJDBC", "/usr/share/java/postgresql.jar");
    let (_classes, path) = compile_java("Euros", &driver);
    for server in [&*postgres, &*relay] {
        let url = format!("jdbc:postgresql://127.0.0.1:{}/postgres", server.port);
        let mut java = Command::new("java");
        java.args(["-XX:TieredStopAtLevel=1", "-cp", &path, "Euros", &url]);
        assert_eq!(java.ok(), "streamed true, polled true\n");
    }
}
