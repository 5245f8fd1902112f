//! What is read on the way to a login: settings, connection strings, rules, SCRAM messages and certificates.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use walrelay::auth::certificate::Certificate;
use walrelay::auth::hba::{Files, Hba, IdentMaps};
use walrelay::auth::scram::{Binding, Client, Salt, Server, Verifier};
use walrelay::backend::{Address, ClientInfo, ConnectionKind};
use walrelay::pgclient::Conninfo;
use walrelay::settings::{Settings, apply_text};

static VERIFIER: LazyLock<Verifier> =
    LazyLock::new(|| Verifier::new(b"secret", Salt::random().unwrap()));

/// Files in memory, with a form feed between them. A digit at the end of a path picks one.
struct Parts<'a>(&'a str);

impl Files for Parts<'_> {
    fn read(&self, path: &Path) -> io::Result<String> {
        let last = path
            .to_string_lossy()
            .trim_end_matches(".conf")
            .chars()
            .next_back();
        let part = last.and_then(|last| self.0.split('\x0c').nth(last.to_digit(10)? as usize));
        Ok(part.ok_or(io::ErrorKind::NotFound)?.to_owned())
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        Ok(vec![directory.join("2.conf"), directory.join("1")])
    }
}

fn read_rules(text: &str) {
    let (files, first) = (Parts(text), Path::new("0"));
    let client = ClientInfo {
        kind: ConnectionKind::Logical,
        user: "ann".into(),
        database: Some("shop".into()),
        database_oid: None,
        address: Address::Local,
    };
    match Hba::load(&files, first) {
        // Matching the host too would send the input to a name server.
        Ok(hba) => (hba.rules().iter()).for_each(|rule| _ = rule.concerns(&client, false)),
        Err(error) => assert!(
            error.message.contains(", line ") || error.message.contains("no entries"),
            "a fault without its line: {error}"
        ),
    }
    let _ = IdentMaps::load(&files, first).map(|maps| maps.allow(Some("m"), "ann@é", "ann"));
}

pub fn run(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = Conninfo::parse(&text).map(|conninfo| conninfo.to_string());
    read_rules(&text);
    if let Err(error) = apply_text(&text, Path::new("conf"), &mut Settings::default()) {
        assert!(error.message.starts_with("conf, line "), "{error}");
    }
    let _ = text.parse::<Verifier>();
    if let Some(certificate) = Certificate::parse(input) {
        let _ = (certificate.end_point_hash(), certificate.names("localhost"));
        let _ = (certificate.subject(), certificate.common_name());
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
