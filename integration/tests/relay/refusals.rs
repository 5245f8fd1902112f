//! Upstreams that must not be followed, and what the operator is told.

use std::io::{Read, Write};
use std::net::TcpListener;

use walrelay_integration::*;

use crate::*;

/// A primary, and another that runs from a snapshot of its disk.
fn twins(cluster: PostgresBuilder) -> (Postgres, Postgres) {
    let mut original = primary(cluster);
    original.stop();
    let mut copy = original.pg.cluster().create(|data| {
        let mut cp = std::process::Command::new("cp");
        cp.arg("-a").arg(original.data_dir()).arg(data).ok();
    });
    original.start();
    copy.start();
    (original, copy)
}

#[test]
fn a_restored_copy_and_another_cluster_are_refused() {
    let (original, copy) = twins(cluster(Pg::V18).set("wal_keep_size", "1GB"));
    let address = Proxy::to(&original);
    let mut relay = following(&address);
    let start = original.flush_lsn();
    insert(&original, 500);
    catch_up(&relay, &original);
    let mut move_to = |server: &Endpoint, complaint: &str| {
        address.retarget(server);
        address.cut();
        address.restore();
        relay.process().wait_for_output(complaint);
    };
    move_to(&copy, "different history: its WAL ends at");
    insert(&copy, 1000);
    move_to(&copy, "is not the relay's");
    move_to(&cluster(Pg::V15).start(), "another cluster");
    assert!(relay.log().contains("empty data directory"));

    address.retarget(&original);
    insert(&original, 1);
    assert_same_wal(&relay, &original, start);
}

#[test]
fn a_copy_that_no_longer_has_the_overlap_fails_the_back_link() {
    let (original, copy) = twins(cluster(Pg::V15));
    let address = Proxy::to(&original);
    let mut relay = following(&address);
    insert(&original, 5);
    original.exec("SELECT pg_switch_wal()");
    let end = catch_up(&relay, &original);
    address.cut();
    assert_eq!(relay.flush_lsn().0 % SEGMENT, 0, "{end}");
    insert(&copy, 9);
    copy.exec("SELECT pg_switch_wal()");
    copy.exec("CHECKPOINT");
    address.retarget(&copy);
    address.restore();
    relay
        .process()
        .wait_for_output("its WAL does not continue the relay's");
    assert_eq!(relay.flush_lsn(), end);
}

#[test]
fn a_gap_is_refused_until_the_segments_are_back() {
    for pg in [Pg::V15, Pg::V18] {
        let server = primary(cluster(pg).set("max_slot_wal_keep_size", "1MB"));
        let mut relay = following(&server);
        let start = relay.flush_lsn();
        relay.stop();
        insert(&server, 9000);
        let (wal, archive) = (server.data_dir().join("pg_wal"), scratch_dir());
        let copy = |flags, from: &std::path::Path, to: &std::path::Path| {
            let mut command = std::process::Command::new("cp");
            command.arg(flags).arg(from.join(".")).arg(to).run();
        };
        copy("-a", &wal, archive.path());
        server.exec("CHECKPOINT");
        relay.start();
        relay.process().wait_for_output("there is a gap in the WAL");
        assert!(relay.log().contains("Copy the missing segments"));
        assert_eq!(relay.http("/readyz").0, 503);

        // The server remembers what it has removed until it restarts.
        let mut server = server;
        server.set("max_slot_wal_keep_size", "-1");
        server.set("wal_keep_size", "1GB");
        server.stop();
        copy("-an", archive.path(), &wal);
        server.start();
        assert_same_wal(&relay, &server, start);
        assert_eq!(relay.http("/readyz").0, 200);
    }
}

#[test]
fn an_unsupported_version_is_refused() {
    assert_refuses_version("14.9");
    assert_refuses_version("19.1");
}

fn assert_refuses_version(version: &str) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let old = Endpoint::new(listener.local_addr().unwrap().port());
    let mut command = relay(&old)
        .env("PGSSLMODE", "disable")
        .create()
        .serve_command();
    let mut process = command.start();
    listener.set_nonblocking(true).unwrap();
    let (mut socket, _) = wait_for("the relay to connect", || listener.accept().ok());
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    assert!(socket.read(&mut [0; 1024]).unwrap() > 0);
    let greeting = format!("R\0\0\0\x08\0\0\0\0S\0\0\0\x18server_version\0{version}\0Z\0\0\0\x05I");
    socket.write_all(greeting.as_bytes()).unwrap();
    let said = process.wait().stderr;
    assert!(
        said.contains(&format!("version {version} is not supported")) && said.contains("15, 16"),
        "{said}"
    );
}

/// No server here is built with other page sizes, so one is made to show another setting's value.
#[test]
fn another_page_size_is_refused_as_far_as_it_matters() {
    let server = primary(cluster(Pg::V17));
    let address = Proxy::to(&server);
    let check = || {
        let arguments = ["check", "--upstream", &address.conninfo()];
        let output = Walrelay::command().args(arguments).run();
        assert!(!output.status.success());
        output.stdout
    };
    address.rewrite("SHOW wal_block_size", "SHOW port");
    let complaint = format!("WAL pages of {} bytes are not supported", server.port);
    let said = relay(&address).create().serve_command().fails();
    assert!(said.contains(&complaint), "{said}");
    assert!(check().contains(&complaint));

    address.rewrite("'block_size'", "'port'");
    let complaint = format!(
        "\"block_size\" = 8192, and the upstream has {}",
        server.port
    );
    assert!(check().contains(&complaint));
    let relay = following(&address);
    let error = relay.error("SELECT pg_create_logical_replication_slot('s', 'pgoutput')");
    error.is("0A000", &complaint);
    let start = relay.flush_lsn();
    insert(&server, 10);
    assert_same_wal(&relay, &server, start);
}

#[test]
fn a_slot_that_is_not_the_relays_is_left_alone() {
    let server = primary(cluster(Pg::V16));
    server.exec("SELECT pg_create_logical_replication_slot('cdc', 'pgoutput')");
    let cdc = "SELECT * FROM pg_replication_slots WHERE slot_name = 'cdc'";
    let before = server.rows(cdc);
    let said = relay(&server)
        .set("primary_slot_name", "cdc")
        .create()
        .serve_command()
        .fails();
    assert!(
        said.contains("\"cdc\" is logical") && said.contains("primary_slot_name"),
        "{said}"
    );

    let first = following(&server);
    let mut second = relay(&server).set("primary_slot_name", "walrelay").start();
    second
        .process()
        .wait_for_output("give each its own primary_slot_name");
    insert(&server, 1);
    catch_up(&first, &server);
    assert_eq!(server.rows(cdc), before);
}
