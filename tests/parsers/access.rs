//! What is read on the way to a login: connection strings, SCRAM messages and certificates.

use std::sync::LazyLock;

use walrelay::auth::certificate::Certificate;
use walrelay::auth::scram::{Binding, Client, Salt, Server, Verifier};
use walrelay::pgclient::Conninfo;

static VERIFIER: LazyLock<Verifier> =
    LazyLock::new(|| Verifier::new(b"secret", Salt::random().unwrap()));

pub fn run(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = Conninfo::parse(&text).map(|conninfo| conninfo.to_string());
    let _ = text.parse::<Verifier>();
    if let Some(certificate) = Certificate::parse(input) {
        let _ = (certificate.end_point_hash(), certificate.names("localhost"));
        let _ = certificate.verify_issuer(&certificate);
    }
    let _ = Client::new(Binding::Unused, "a".into()).challenge(input);

    let (first, last) = text.split_once('\n').unwrap_or((&text, ""));
    for (mechanism, hash) in [
        ("SCRAM-SHA-256", None),
        ("SCRAM-SHA-256-PLUS", Some(&b"hash"[..])),
    ] {
        if let Ok(server) = Server::start(
            VERIFIER.clone(),
            mechanism.as_bytes(),
            first.as_bytes(),
            hash,
            "b",
        ) {
            assert!(
                !matches!(server.finish(last.as_bytes()), Ok(Some(_))),
                "let in without the password"
            );
        }
    }
}
