//! The keys, signatures and chains that a relay takes from its upstream, with libpq as the judge.

use std::fs;

use walrelay_integration::*;

use crate::as_user;
use crate::certificates::{Authority, content, path};
use crate::upstream::{conninfo, is_refused, relay_of, streams, upstream_of};

const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";
const P384: &str = "ec -pkeyopt ec_paramgen_curve:P-384";
const P521: &str = "ec -pkeyopt ec_paramgen_curve:P-521";
const RSA_PSS: &str = "rsa-pss -pkeyopt rsa_keygen_bits:2048";
const CA: &str = "basicConstraints=critical,CA:true";
const LOCALHOST: &str = "subjectAltName=DNS:localhost";

/// Restarts the server with the key of the first name, and the certificates of all.
fn present(server: &mut Postgres, files: &Authority, names: &[&str], newest_tls: &str) {
    let read = |name: &str, kind: &str| fs::read(files.path(name, kind)).unwrap();
    let chain: Vec<u8> = names.iter().flat_map(|name| read(name, "crt")).collect();
    server.write_file("server.crt", chain);
    server.write_file("server.key", read(names[0], "key"));
    server.set("ssl_max_protocol_version", newest_tls);
    server.restart();
}

fn verifying(files: &Authority, root: &str) -> String {
    let root = files.path(root, "crt");
    format!("sslmode=verify-full sslrootcert={root} host=localhost hostaddr=127.0.0.1")
}

/// Whether libpq encrypts with these options, or `None` if it does not connect.
fn libpq_encrypts(server: &Postgres, role: &str, options: &str) -> Option<bool> {
    let sql = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    let mut psql = as_user(server, role).psql(server.pg, sql);
    let output = psql.args(["-d", options]).run();
    output.status.success().then(|| output.stdout == "t\n")
}

#[track_caller]
fn both_encrypt(server: &Postgres, role: &str, options: &str) {
    assert_eq!(
        libpq_encrypts(server, role, options),
        Some(true),
        "{options}"
    );
    let relay = relay_of(&conninfo(server, role, options));
    assert!(streams(server, relay), "{options}");
}

#[test]
fn every_key_that_libpq_takes_encrypts_and_verifies() {
    let (mut server, files) = (upstream_of(Pg::V18), Authority::new());
    // Five primes make a large key quick to find.
    let large = "rsa:8200 -pkeyopt rsa_keygen_primes:5";
    files.root("issuer", P256);
    for (name, key, versions) in [
        ("p384", P384, &["TLSv1.3"][..]),
        ("p521", P521, &["TLSv1.2", "TLSv1.3"]),
        ("ed448", "ed448", &["TLSv1.2", "TLSv1.3"]),
        ("pss", RSA_PSS, &["TLSv1.3"]),
        ("large", large, &["TLSv1.3"]),
    ] {
        files.issue(name, key, "issuer", "", "");
        for version in versions {
            present(&mut server, &files, &[name], version);
            both_encrypt(&server, "relay", "sslmode=prefer");
            let strict = verifying(&files, "issuer") + " channel_binding=require";
            both_encrypt(&server, "relay", &strict);
        }
    }
    server.set("ssl_groups", "secp521r1");
    present(&mut server, &files, &["p521"], "TLSv1.3");
    both_encrypt(&server, "encrypted", "sslmode=allow");
    both_encrypt(&server, "relay", "sslmode=require");
}

#[test]
fn every_signature_that_libpq_takes_verifies_and_binds_the_login() {
    let (mut server, files) = (upstream_of(Pg::V18), Authority::new());
    let long_salt = "-sha384 -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:300";
    for (name, key, signing, binding) in [
        ("p256", P256, "-sha512", "require"),
        ("p521", P521, "-sha256", "require"),
        ("pss", RSA_PSS, "-sha512", "require"),
        ("salted", "rsa:3072", long_salt, "require"),
        ("sha224", "rsa:2048", "-sha224", "require"),
        // These name no hash to bind with.
        ("ed25519", "ed25519", "", "disable"),
        ("ed448", "ed448", "", "disable"),
    ] {
        files.root(name, key);
        files.issue("server", P256, name, LOCALHOST, signing);
        present(&mut server, &files, &["server"], "TLSv1.3");
        let options = format!("{} channel_binding={binding}", verifying(&files, name));
        both_encrypt(&server, "relay", &options);
        // The same name with another key.
        files.root(name, key);
        is_refused(&conninfo(&server, "relay", &options), "UnknownIssuer");
    }

    // Whether libpq takes this depends on how its OpenSSL was built.
    files.root("small", "rsa:1024");
    files.issue("server", P256, "small", LOCALHOST, "");
    present(&mut server, &files, &["server"], "TLSv1.3");
    let options = verifying(&files, "small");
    assert!(streams(
        &server,
        relay_of(&conninfo(&server, "relay", &options))
    ));
}

#[test]
fn chains_and_names_are_judged_as_libpq_judges_them() {
    let (mut server, files) = (upstream_of(Pg::V18), Authority::new());
    files.root("root", P256);
    let options = verifying(&files, "root");
    let constrained = format!("{CA}\nnameConstraints=critical,permitted;DNS:example.org");
    let no_signing = format!("{CA}\nkeyUsage=digitalSignature");
    let no_deeper = format!("{CA},pathlen:0");
    // The extensions of two intermediates and of the server's certificate. None make version 1.
    for (upper, lower, leaf, refusal) in [
        (CA, CA, "", None),
        (CA, CA, CA, None),
        (CA, CA, "subjectAltName=IP:127.0.0.2", None),
        (
            CA,
            CA,
            "subjectAltName=DNS:other",
            Some("not valid for name"),
        ),
        (
            CA,
            CA,
            "extendedKeyUsage=clientAuth",
            Some("InvalidPurpose"),
        ),
        (
            CA,
            CA,
            "1.2.3.4=critical,ASN1:NULL",
            Some("critical extension"),
        ),
        (CA, "", "", Some("InvalidPurpose")),
        (CA, "basicConstraints=CA:false", "", Some("InvalidPurpose")),
        (CA, &no_signing, "", Some("InvalidPurpose")),
        (&no_deeper, CA, "", Some("InvalidPurpose")),
        (&constrained, CA, LOCALHOST, Some("name constraints")),
    ] {
        files.issue("upper", P256, "root", upper, "");
        files.issue("lower", P256, "upper", lower, "");
        files.issue("server", P256, "lower", leaf, "");
        present(
            &mut server,
            &files,
            &["server", "lower", "upper"],
            "TLSv1.3",
        );
        match refusal {
            None => both_encrypt(&server, "relay", &options),
            Some(cause) => {
                assert_eq!(libpq_encrypts(&server, "relay", &options), None, "{cause}");
                is_refused(&conninfo(&server, "relay", &options), cause);
            }
        }
    }
}

#[test]
fn name_constraints_apply_to_a_common_name_as_in_libpq() {
    let (mut server, files) = (upstream_of(Pg::V18), Authority::new());
    files.root("root", P256);
    let (plain, address) = ("basicConstraints=CA:false", "subjectAltName=IP:127.0.0.2");
    let named = "subjectAltName=DNS:db.team.test";
    // The issuer's constraint, the server's common name and extension, and the host to ask for.
    let (team, prod) = ("db.team.test", "db.prod.test");
    for (constraint, name, extension, host, accepted) in [
        ("permitted;DNS:.team.test", prod, plain, prod, false),
        ("permitted;DNS:.team.test", prod, address, prod, false),
        (
            "permitted;DNS:.team.test",
            "db.prod.test.",
            plain,
            prod,
            false,
        ),
        (
            "permitted;DNS:.team.test",
            "team.test",
            plain,
            "team.test",
            false,
        ),
        ("permitted;DNS:eam.test", team, plain, team, false),
        ("excluded;DNS:PROD.test", prod, plain, prod, false),
        (
            "permitted;DNS:.team.test",
            "DB.Team.test",
            plain,
            team,
            true,
        ),
        ("permitted;DNS:db.team.test", team, plain, team, true),
        ("excluded;DNS:prod.test", team, plain, team, true),
        ("permitted;IP:127.0.0.0/255.0.0.0", prod, plain, prod, true),
        ("permitted;DNS:.team.test", prod, named, team, true),
        (
            "permitted;DNS:.team.test",
            "localhost",
            plain,
            "localhost",
            true,
        ),
    ] {
        let constrained = format!("{CA}\nnameConstraints=critical,{constraint}");
        files.issue("issuer", P256, "root", &constrained, "");
        files.issue(
            "server",
            P256,
            "issuer",
            extension,
            &format!("-subj /CN={name}"),
        );
        present(&mut server, &files, &["server", "issuer"], "TLSv1.3");
        let options = format!("{} host={host}", verifying(&files, "root"));
        if accepted {
            both_encrypt(&server, "relay", &options);
            continue;
        }
        assert_eq!(libpq_encrypts(&server, "relay", &options), None, "{name}");
        is_refused(&conninfo(&server, "relay", &options), "name constraints");
        // A root's own constraints count too.
        let options = format!("{} host={host}", verifying(&files, "issuer"));
        is_refused(&conninfo(&server, "relay", &options), "name constraints");
    }
}

#[test]
fn prefer_falls_back_only_where_libpq_does_and_says_so() {
    let (mut server, files) = (upstream_of(Pg::V18), Authority::new());
    let distrusting = format!("sslrootcert={}", path("stranger.crt"));
    assert_eq!(libpq_encrypts(&server, "relay", &distrusting), Some(false));
    let relay = relay_of(&conninfo(&server, "relay", &distrusting)).start();
    assert!(
        relay.log().contains("without encryption"),
        "{}",
        relay.log()
    );
    drop(relay);

    // rustls has no CBC ciphers, and takes an RSA-PSS key in TLS 1.3 only.
    files.root("pss", RSA_PSS);
    files.root("p256", P256);
    for (name, ciphers) in [("pss", "HIGH"), ("p256", "ECDHE-ECDSA-AES128-SHA256")] {
        server.set("ssl_ciphers", ciphers);
        present(&mut server, &files, &[name], "TLSv1.2");
        assert_eq!(
            libpq_encrypts(&server, "relay", "sslmode=prefer"),
            Some(true)
        );
        is_refused(&conninfo(&server, "relay", ""), "sslmode=disable");
    }
}

#[test]
fn walrelay_signs_with_those_keys_as_a_client_and_as_a_server() {
    let (mut server, files) = (upstream_of(Pg::V18), Authority::new());
    files.root("issuer", P256);
    let issuer = fs::read(files.path("issuer", "crt")).unwrap();
    server.write_file("ca.crt", [content("ca.crt"), issuer].concat());
    server.restart();
    for key in [P521, "ed448", RSA_PSS] {
        files.issue("client", key, "issuer", "", "-subj /CN=certified");
        let (certificate, key) = (files.path("client", "crt"), files.path("client", "key"));
        let options = format!("sslcert={certificate} sslkey={key}");
        both_encrypt(&server, "certified", &options);

        let primary = (Walrelay::primary().set("ssl_cert_file", &certificate))
            .set("ssl_key_file", &key)
            .start();
        let mut psql = primary.psql(Pg::V18, "SELECT 1");
        assert_eq!(psql.env("PGSSLMODE", "require").ok(), "1\n");
    }
}
