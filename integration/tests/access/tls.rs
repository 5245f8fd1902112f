//! TLS between clients and walrelay.

use walrelay_integration::*;

use crate::certificates::{content, path};
use crate::{Users, as_user, refusal};

pub fn serving(certificate: &str, key: &str) -> WalrelayBuilder {
    Walrelay::primary()
        .set("ssl_cert_file", &path(certificate))
        .set("ssl_key_file", &path(key))
}

/// psql that checks the server's certificate against `root`, and binds its login to it.
fn strict_psql(pg: Pg, to: &Endpoint, root: &str) -> std::process::Command {
    let mut psql = to.psql(pg, "SELECT 1");
    psql.env("PGHOST", "localhost")
        .env("PGHOSTADDR", "127.0.0.1")
        .env("PGSSLMODE", "verify-full")
        .env("PGSSLROOTCERT", path(root))
        .env("PGCHANNELBINDING", "require");
    psql
}

#[test]
fn required_tls_admits_only_encrypted_clients() {
    let users = Users::with(&[&["ann", "--all-databases", "--physical", "--write"]]);
    let builder = serving("modern.crt", "modern.key").set("ssl_required", "on");
    let server = users.guard(builder.set("wal_segment_size", "1MB")).start();
    let ann = as_user(&server, "ann");
    for pg in [Pg::V15, Pg::V18] {
        assert_eq!(strict_psql(pg, &ann, "ca.crt").ok(), "1\n");
        let said = ann.psql(pg, "").env("PGSSLMODE", "disable").fails();
        assert!(said.contains("accepts only SSL connections"), "{said}");
    }
    refusal(&ann).is("28000", "only SSL");

    let mut archiver = ReceiveWal::start(Pg::V18, &ann, "archiver", &[]);
    let fill = "SELECT pg_logical_emit_message(true, 'p', repeat('x', 1100000))";
    ann.psql(Pg::V18, fill).ok();
    archiver.wait_for_segment("000000010000000000000001");
}

#[test]
fn rsa_and_ed25519_keys_serve_both_versions_of_tls() {
    let users = Users::with(&[&["ann", "--all-databases"]]);
    // An Ed25519 signature names no hash to bind a login with.
    for (name, binding) in [
        ("rsa", "require"),
        ("pkcs1", "require"),
        ("ed25519", "prefer"),
    ] {
        let certificate = format!("{name}.crt");
        let server = users
            .guard(serving(&certificate, &format!("{name}.key")))
            .start();
        for version in ["TLSv1.2", "TLSv1.3"] {
            let mut psql = strict_psql(Pg::V18, &as_user(&server, "ann"), &certificate);
            psql.env("PGCHANNELBINDING", binding)
                .env("PGSSLMINPROTOCOLVERSION", version)
                .env("PGSSLMAXPROTOCOLVERSION", version);
            assert_eq!(psql.ok(), "1\n", "{name} {version}");
        }
    }
}

#[test]
fn a_reload_takes_up_a_new_certificate() {
    let users = Users::with(&[&["ann", "--all-databases"]]);
    let file = |name: &str| users.path.with_file_name(name);
    let install = |name: &str| {
        for kind in ["crt", "key"] {
            std::fs::write(file(kind), content(&format!("{name}.{kind}"))).unwrap();
        }
    };
    install("old");
    let builder = serving(file("crt").to_str().unwrap(), file("key").to_str().unwrap());
    let mut server = users.guard(builder).start();
    let ann = as_user(&server, "ann");
    strict_psql(Pg::V18, &ann, "ca.crt").ok();
    install("stranger");
    server.process().signal(Signal::HUP);
    wait_until("the new certificate is served", || {
        strict_psql(Pg::V18, &ann, "stranger.crt")
            .run()
            .status
            .success()
    });
}

#[test]
fn unusable_tls_settings_stop_the_start() {
    for (builder, expected) in [
        (
            Walrelay::primary().set("ssl_required", "on"),
            "ssl_cert_file",
        ),
        (serving("modern.crt", "old.key"), "does not belong"),
        (serving("rsa.crt", "ed25519.key"), "does not belong"),
        (serving("modern.key", "modern.key"), "no certificate"),
        (serving("modern.crt", "absent.key"), "absent.key"),
    ] {
        let said = builder.create().serve_command().fails();
        assert!(said.contains(expected), "{said}");
    }
}
