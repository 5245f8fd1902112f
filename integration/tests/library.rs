//! The test library against PostgreSQL alone, so that a fault in it is not taken for walrelay's.

use walrelay_integration::*;

#[test]
fn reads_what_pg_recvlogical_reads_on_every_version() {
    for pg in Pg::ALL {
        let server = pg.start();
        assert!(
            server
                .value("SHOW server_version")
                .starts_with(&pg.major.to_string())
        );
        let slot = RecvLogical::new(pg, &server, "s").create("test_decoding");
        let script = "SELECT pg_logical_emit_message(true, 'p', 'm')";
        assert_eq!(Pgbench::start(pg, &server, script, &["-t2"]).finish().0, 2);
        let end = server.flush_lsn();

        let mut conn = server.logical();
        conn.start_stream("START_REPLICATION SLOT s LOGICAL 0/0");
        let payloads = conn.read_logical(end);
        assert_eq!(conn.end_stream().shape, "cCCZ");
        let lines: Vec<_> = payloads
            .iter()
            .map(|line| String::from_utf8_lossy(line))
            .collect();
        assert_eq!(lines.len(), 6);
        assert_eq!(slot.until(end, &[]), lines.join("\n") + "\n");
    }
}

#[test]
fn a_standby_follows_through_a_proxy_and_is_promoted() {
    let hba = "host all app all scram-sha-256\nhost all,replication all all trust\n";
    let mut primary = Pg::V18.cluster().file("pg_hba.conf", hba).start();
    primary.exec("CREATE ROLE app LOGIN PASSWORD 'it''s'; CREATE TABLE t (i int)");
    let app = primary.login("app", Some("it's"));
    assert_eq!(app.value("SELECT user"), "app");
    assert_eq!(app.psql(Pg::V15, "SELECT user").ok(), "app\n");
    Conn::open(&primary.login("app", None), &[])
        .unwrap_err()
        .is("28P01", "app");

    let proxy = Proxy::to(&primary);
    let standby = Pg::V18.cluster().standby_of(&proxy);
    proxy.cut();
    primary.crash();
    primary.start();
    primary.exec("INSERT INTO t VALUES (1)");
    assert_eq!(standby.value("SELECT count(*) FROM t"), "0");
    proxy.restore();
    standby.wait_value("SELECT i FROM t", "1");
    standby.promote();
    standby.exec("INSERT INTO t VALUES (2)");
}
