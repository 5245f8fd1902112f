//! Clients' certificates and direct TLS, beside a PostgreSQL server with the same files.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use walrelay_integration::*;

use crate::certificates::{content, path};
use crate::pair::Pair;
use crate::upstream::relay_of;

/// All clients have the key `client.key`. `NAME.crt` has each one's chain.
const CERTIFICATES: &str = r#"
set -e
issue() { # NAME ISSUER KEY SUBJECT DAYS EXTENSIONS
  openssl req -new -utf8 -key "$3.key" -subj "$4" -out request
  openssl x509 -req -in request -CA "$2.crt" -CAkey "$2.key" -CAcreateserial -days "$5" \
    ${6:+-extfile <(echo "$6")} -out "$1.crt"
}
for name in middle plain self web; do
  openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out $name.key
done
openssl req -x509 -key self.key -subj /CN=self -addext basicConstraints=CA:FALSE -out self.crt
issue middle ca middle /CN=middle 9 basicConstraints=critical,CA:TRUE
issue plain ca plain /CN=plain 9 basicConstraints=CA:FALSE
issue old ca client /CN=ann 9
issue modern ca client /CN=ann 9 extendedKeyUsage=clientAuth
issue chained middle client /CN=ann 9 extendedKeyUsage=clientAuth
issue bob ca client /CN=bob 9
issue nameless ca client /O=ann 9
issue long ca client '/C=DE/O=Müller, Söhne/OU=cdc/CN=ann@corp/emailAddress=a@corp.test' 9
issue expired ca client /CN=ann -1
issue for_servers ca client /CN=ann 9 extendedKeyUsage=serverAuth
issue foreign stranger client /CN=ann 9
issue by_no_authority plain client /CN=ann 9
issue by_listed_client self client /CN=ann 9
issue web ca web /CN=web 9 $'basicConstraints=critical,CA:TRUE\nextendedKeyUsage=serverAuth'
issue by_authority_for_servers web client /CN=ann 9
issue for_encryption ca client /CN=ann 9 keyUsage=critical,keyEncipherment
issue listed_for_servers ca client /CN=ann 9 extendedKeyUsage=serverAuth
cat ca.crt self.crt web.crt listed_for_servers.crt >authorities
cat middle.crt >>chained.crt
cat plain.crt >>by_no_authority.crt
chmod 600 ./*.key
"#;

#[test]
fn certificates_admit_whom_postgresql_admits() {
    let dir = scratch_dir();
    for name in [
        "ca.crt",
        "ca.key",
        "stranger.crt",
        "stranger.key",
        "client.key",
    ] {
        fs::write(dir.path().join(name), content(name)).unwrap();
    }
    let mut make = Command::new("bash");
    make.args(["-c", CERTIFICATES]).current_dir(&dir).ok();
    let authorities = fs::read(dir.path().join("authorities")).unwrap();
    let mut pair = Pair::start(&["ann"], &authorities);
    let dir = dir.path().display();
    let attempt = |name: &str, more: &str| {
        format!(
            "host=127.0.0.1 sslmode=require user=ann dbname=postgres sslcert={dir}/{name}.crt \
             sslkey={dir}/client.key {more}"
        )
    };

    let refused = "certificate authentication failed for user \"ann\"";
    let expected = [
        ("old", "in"),
        ("modern", "in"),
        ("chained", "in"),
        ("bob", refused),
        ("nameless", refused),
        ("long", refused),
        ("absent", "connection requires a valid client certificate"),
        ("expired", "no handshake"),
        ("for_servers", "no handshake"),
        ("foreign", "no handshake"),
        ("by_no_authority", "no handshake"),
        ("by_listed_client", "no handshake"),
        ("by_authority_for_servers", "no handshake"),
        ("for_encryption", "no handshake"),
        ("listed_for_servers", "no handshake"),
    ];
    pair.reload("hostssl all all all cert");
    let attempts = expected.map(|(name, _)| attempt(name, "ssl_max_protocol_version=TLSv1.2"));
    assert_eq!(pair.agree(&attempts), expected.map(|(_, outcome)| outcome));
    assert!(pair.ours.log().contains("no authority in ssl_ca_file"));

    // In TLS 1.3 a refused client may see the connection close before it reads the alert.
    let valid = expected[..7].iter().map(|(name, _)| name);
    let ways = ["password=pw-ann", "password=wrong sslnegotiation=direct"];
    let attempts = Vec::from_iter(valid.flat_map(|name| ways.map(|more| attempt(name, more))));
    pair.write(
        "ident",
        r#"corp /^(.*)@corp$ \1
           corp bob /^a
           dn "emailAddress=a@corp.test,CN=ann@corp,OU=cdc,O=M\C3\BCller\, S\C3\B6hne,C=DE" ann"#,
    );
    for (method, admitted) in [
        ("cert", 6),
        ("cert map=corp", 4),
        ("cert clientname=DN map=dn", 2),
        ("trust clientcert=verify-ca", 12),
        ("trust clientcert=verify-full", 6),
        ("scram-sha-256 clientcert=verify-ca", 6),
        ("scram-sha-256 clientcert=verify-full", 3),
        ("scram-sha-256", 7),
    ] {
        pair.reload(format!("hostssl all all all {method}"));
        let outcomes = pair.agree(&attempts);
        let count = outcomes.iter().filter(|&outcome| outcome == "in").count();
        assert_eq!(count, admitted, "{method}: {outcomes:#?}");
    }
}

#[test]
fn a_certificate_is_judged_by_the_authorities_in_force_at_the_login() {
    let dir = scratch_dir();
    let (rules, authority) = (dir.path().join("hba"), dir.path().join("ca.crt"));
    fs::write(&rules, "hostssl all all all cert\nhost all all all trust").unwrap();
    fs::write(&authority, content("ca.crt")).unwrap();
    let server = (Walrelay::primary().set("hba_file", rules.to_str().unwrap()))
        .set("ssl_cert_file", &path("modern.crt"))
        .set("ssl_key_file", &path("modern.key"))
        .set("ssl_ca_file", authority.to_str().unwrap())
        .start();
    for (next, expected) in [
        ("ca.crt", "server_version"),
        ("stranger.crt", "requires a valid client certificate"),
    ] {
        // In TLS 1.2 the server has checked the certificate when the client's handshake ends.
        let mut client = Command::new("openssl")
            .args(["s_client", "-tls1_2", "-ign_eof", "-starttls", "postgres"])
            .args(["-connect", &format!("127.0.0.1:{}", server.port)])
            .args(["-cert", &path("client.crt"), "-key", &path("client.key")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut output = BufReader::new(client.stdout.take().unwrap());
        assert!((output.by_ref().lines()).any(|line| line.unwrap().contains("Verify return code")));

        fs::write(&authority, content(next)).unwrap();
        server.exec("SELECT pg_reload_conf()");
        let startup = b"\0\x03\0\0user\0certified\0database\0postgres\0\0";
        let length = (startup.len() as u32 + 4).to_be_bytes();
        let input = [&length[..], startup, b"X\0\0\0\x04"].concat();
        client.stdin.take().unwrap().write_all(&input).unwrap();
        let mut answer = Vec::new();
        output.read_to_end(&mut answer).unwrap();
        client.wait().unwrap();
        let answer = String::from_utf8_lossy(&answer);
        assert!(answer.contains(expected), "{next}: {answer}");
    }
}

#[test]
fn direct_tls_works_in_both_directions_and_needs_the_protocols_name() {
    let upstream = (Pg::V18.cluster().set("ssl", "on"))
        .file("server.crt", content("modern.crt"))
        .file("server.key", content("modern.key"))
        .start();
    let direct = |to: &Endpoint| format!("{} sslmode=require sslnegotiation=direct", to.conninfo());
    let mut relay = (relay_of(&direct(&upstream)).args(&["--auth", "trust"]))
        .set("ssl_cert_file", &path("modern.crt"))
        .set("ssl_key_file", &path("modern.key"))
        .start();
    let mut psql = relay.psql(Pg::V18, "SELECT bool_and(ssl) FROM pg_stat_ssl");
    assert_eq!(psql.arg(direct(&relay)).ok(), "t\n");
    let status = |to: &str| {
        let mut command = Walrelay::command();
        command.args(["status", "--server", to]).run()
    };
    status(&direct(&relay)).ok();
    let weak = status(&format!("{} sslnegotiation=direct", relay.conninfo()));
    assert!(weak.stderr.contains("needs sslmode=require"), "{weak:?}");

    let address = format!("127.0.0.1:{}", relay.port);
    Command::new("openssl")
        .args(["s_client", "-ign_eof", "-connect", &address])
        .run();
    relay.process().wait_for_output("without ALPN");

    let mut plain = Walrelay::primary().start();
    plain.psql(Pg::V18, "").arg(direct(&plain)).fails();
    plain.process().wait_for_output("ssl_cert_file is not set");
    assert_eq!(
        plain.metrics().sum("walrelay_connections_refused_total"),
        1.0
    );
    let unpaired = Walrelay::primary();
    let unpaired = unpaired.set("ssl_ca_file", &path("ca.crt")).create();
    assert!(unpaired.serve_command().fails().contains("SSL needs both"));
}
