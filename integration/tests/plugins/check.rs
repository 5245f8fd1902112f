//! `walrelay check`.

use std::process::Command;

use walrelay_integration::{Endpoint, Pg, Run, Walrelay};

fn check(upstream: &Endpoint) -> Command {
    let mut command = Walrelay::command();
    command.args(["check", "--upstream", &upstream.conninfo()]);
    command
}

/// Asserts that the check fails, and that its report has all of `parts`.
#[track_caller]
fn finds(upstream: &Endpoint, parts: &[&str]) -> String {
    let output = check(upstream).start().wait();
    let report = output.stdout + &output.stderr;
    assert_eq!(output.status.code(), Some(1), "{report}");
    for part in parts {
        assert!(report.contains(part), "{part:?} is not in:\n{report}");
    }
    report
}

#[test]
fn a_fit_database_passes_and_is_left_as_it_was() {
    let upstream = Pg::V18.start();
    upstream.exec(
        "CREATE ROLE relay LOGIN REPLICATION; CREATE TABLE t (id int, doc jsonb);
         CREATE PUBLICATION p FOR TABLE t WHERE (id > 0)",
    );
    let next_xid = || upstream.value("SELECT pg_snapshot_xmax(pg_current_snapshot())");
    let before = next_xid();
    let report = check(&upstream.login("relay", Some("hunter2"))).ok();
    assert!(
        report.contains("can be relayed") && report.contains("1 table"),
        "{report}"
    );
    assert!(
        !report.contains("hunter2") && !report.contains("WARNING"),
        "{report}"
    );
    assert_eq!(
        upstream.value("SELECT count(*) FROM pg_replication_slots"),
        "0"
    );
    assert_eq!(next_xid(), before);
    assert!(
        check(&upstream.login("relay", None))
            .ok()
            .contains("users_file")
    );

    upstream.exec(walrelay_integration::OPAQUE_TYPE);
    upstream.exec(
        "CREATE TABLE \"odd\x1b\" (shape opaque, shapes opaque[], name text);
         CREATE UNLOGGED TABLE scratch (shape opaque);
         CREATE PUBLICATION loud FOR TABLE \"odd\x1b\" WHERE (length(name) > hash_aclitem('relay=r/relay'))",
    );
    let report = finds(
        &upstream.login("relay", None),
        &[
            "column \"shape\"",
            "column \"shapes\"",
            "public.opaque",
            "\"loud\"",
            "aclitem",
            "ALTER PUBLICATION",
        ],
    );
    assert!(
        !report.contains("scratch") && !report.contains('\x1b'),
        "{report}"
    );
}

#[test]
fn a_filter_that_the_upstream_would_not_evaluate_fails() {
    let upstream = Pg::V16.start();
    upstream.exec(
        "CREATE ROLE relay LOGIN REPLICATION; CREATE TABLE t (v text, tags text[]);
         CREATE PUBLICATION constant FOR TABLE t WHERE (true);
         CREATE PUBLICATION hashed FOR TABLE t WHERE (md5(v) = ANY (tags));
         CREATE PUBLICATION broken FOR TABLE t WHERE (length(v) > 1 / 0);
         REVOKE EXECUTE ON FUNCTION md5(text) FROM PUBLIC",
    );
    let relay = upstream.login("relay", None);
    finds(
        &relay,
        &[
            r#""hashed" on table "public.t" cannot be evaluated: permission denied for function md5"#,
            r#""broken" on table "public.t" cannot be evaluated: division by zero"#,
            "2 to fix",
        ],
    );
    upstream.exec("GRANT EXECUTE ON FUNCTION md5(text) TO relay; DROP PUBLICATION broken");
    check(&relay).ok();
}

#[test]
fn every_fault_is_reported_at_once_with_its_remedy() {
    let upstream = (Pg::V15.cluster())
        .set("wal_level", "replica")
        .set("full_page_writes", "off")
        .set("max_replication_slots", "0")
        .start();
    upstream.exec("CREATE ROLE plain LOGIN");
    finds(
        &upstream.login("plain", None),
        &[
            "ALTER ROLE",
            "wal_level = logical",
            "full_page_writes on",
            "max_replication_slots",
        ],
    );
    upstream.exec(
        "CREATE ROLE relay LOGIN REPLICATION; REVOKE CONNECT ON DATABASE postgres FROM PUBLIC",
    );
    finds(&upstream.login("relay", None), &["GRANT CONNECT"]);
    finds(&upstream.db("absent"), &["\"absent\" does not exist"]);
}

#[test]
fn too_little_room_for_snapshots_is_a_warning() {
    let upstream = Pg::V17.cluster().set("max_replication_slots", "3").start();
    let take = |name| {
        upstream.exec(&format!(
            "SELECT pg_create_physical_replication_slot('{name}')"
        ))
    };
    assert!(!check(&upstream).ok().contains("no room"));
    for (name, purpose, remedy) in [
        ("a", "no room to cut several snapshots at once", "by 1"),
        ("b", "no room to cut a new slot's snapshot", "by 2"),
    ] {
        take(name);
        let report = check(&upstream).ok();
        assert!(
            report.contains(purpose) && report.contains(remedy),
            "{report}"
        );
    }
    take("c");
    finds(&upstream, &["no room for a relay", "by 3"]);
}

#[test]
fn without_a_name_every_database_that_the_role_may_enter_is_checked() {
    let upstream = Pg::V17.start();
    for sql in [
        "CREATE ROLE relay LOGIN REPLICATION",
        "CREATE DATABASE western TEMPLATE template0 ENCODING 'WIN1252' LOCALE 'C'",
        "CREATE DATABASE closed",
        "REVOKE CONNECT ON DATABASE closed, postgres FROM PUBLIC",
    ] {
        upstream.exec(sql);
    }
    let run = || {
        let conninfo = format!(
            "host=127.0.0.1 port={} user=relay password=x",
            upstream.port
        );
        let mut command = Walrelay::command();
        let output = command
            .args(["check", "--upstream", &conninfo])
            .start()
            .wait();
        (output.status.success(), output.stdout)
    };
    let (passed, report) = run();
    assert!(passed, "{report}");
    for part in [
        r#"Databases "template1", "western" can be relayed"#,
        "not checked: ",
        r#"permission denied for database "closed""#,
        "ok: WIN1252, which can be read as UTF8",
    ] {
        assert!(report.contains(part), "{report}");
    }

    let western = upstream.db("western");
    western
        .exec(r#"CREATE TABLE U&"\20AC" (v gtsvector, x int8 DEFAULT (pg_stat_file('f')).size)"#);
    let (passed, report) = run();
    assert!(
        !passed && report.contains("FAILED: column \"v\" of table \"public.€\""),
        "{report}"
    );
    assert!(
        report.contains("WARNING: the default of column \"x\""),
        "{report}"
    );
    western.exec("REVOKE USAGE ON LANGUAGE plpgsql FROM PUBLIC");
    finds(
        &western.login("relay", None),
        &["WIN1252 to UTF8", "USAGE on language plpgsql"],
    );
    upstream.exec("CREATE DATABASE mule TEMPLATE template0 ENCODING 'MULE_INTERNAL' LOCALE 'C'");
    finds(&upstream.db("mule"), &["between UTF8 and MULE_INTERNAL"]);
    upstream.exec("CREATE DATABASE walrelay");
    finds(&upstream.db("walrelay"), &["console"]);
}

#[test]
fn login_passes_only_if_a_relay_would_let_its_clients_in() {
    let rules = "host all strict 127.0.0.1/32 scram-sha-256\nhost replication strict 127.0.0.1/32 scram-sha-256
                 host all all 127.0.0.1/32 trust\nhost replication all 127.0.0.1/32 trust";
    let upstream = Pg::V16.cluster().file("pg_hba.conf", rules).start();
    upstream.exec(
        "CREATE ROLE strict LOGIN REPLICATION PASSWORD 'right';
         CREATE ROLE expired LOGIN REPLICATION VALID UNTIL '2001-01-01'; CREATE ROLE barred REPLICATION",
    );
    assert!(
        check(&upstream.login("strict", Some("right")))
            .ok()
            .contains("ok: clients can log in")
    );
    for (role, cause) in [
        ("strict", "refuses the role's password"),
        ("expired", "the password has expired"),
        ("barred", "does not let the role log in"),
        ("absent", "\"absent\" does not exist"),
    ] {
        let report = finds(&upstream.login(role, Some("wrong")), &[cause]);
        assert!(!report.contains("ok: clients"), "{report}");
    }
}
