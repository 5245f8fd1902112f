//! What no client on loopback can show. The integration tests compare the rest with PostgreSQL.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use super::*;
use crate::backend::ConnectionKind;

/// Every file has this text.
struct Text<'a>(&'a str);

impl Files for Text<'_> {
    fn read(&self, _: &Path) -> io::Result<String> {
        Ok(self.0.to_owned())
    }

    fn list(&self, _: &Path) -> io::Result<Vec<PathBuf>> {
        Ok(Vec::new())
    }
}

fn fault(text: &str) -> String {
    let loaded = Hba::load(&Text(text), Path::new("hba"));
    loaded.err().expect("a faulty file").to_string()
}

#[tokio::test]
async fn a_network_holds_the_addresses_of_its_family_under_its_mask() {
    for (hosts, address, expected) in [
        ("10.1.0.0/16", "10.1.255.255", true),
        ("10.1.0.0/16", "10.2.0.0", false),
        ("10.1.2.3/8", "10.9.9.9", true),
        ("10.1.0.0/16", "::ffff:10.1.0.1", true),
        ("0.0.0.0/0", "192.0.2.1", true),
        ("0.0.0.0/0", "2001:db8::1", false),
        ("::/0", "2001:db8::1", true),
        ("::/0", "192.0.2.1", false),
        ("2001:db8::/33", "2001:db8:7fff::1", true),
        ("2001:db8::/33", "2001:db8:8000::1", false),
        ("::1/128", "::1", true),
        ("10.0.0.7 255.0.0.255", "10.3.4.7", true),
        ("10.0.0.7 255.0.0.255", "10.0.0.8", false),
        ("2001:db8:: ffff:ffff::", "2001:db8:1::", true),
    ] {
        let text = format!("host all all {hosts} trust");
        let hba = Hba::load(&Text(&text), Path::new("hba")).unwrap();
        let client = ClientInfo {
            kind: ConnectionKind::Sql,
            user: "u".into(),
            database: Some("d".into()),
            database_oid: None,
            address: Address::Tcp(SocketAddr::new(address.parse().unwrap(), 1)),
        };
        let found = hba.find(&client, false).await;
        assert_eq!(found.is_ok(), expected, "{address} in {hosts}");
    }
}

#[test]
fn what_cannot_be_checked_is_refused() {
    for (line, expected) in [
        ("host all +staff all reject", "\"+staff\" needs the members"),
        ("host samerole all all reject", "\"samerole\" needs"),
        ("host all all all ident", "not supported by walrelay"),
        (r"local all /\bx reject", r"\b is not supported"),
        ("local all /(?!x) reject", "invalid regular expression"),
        ("local all /(x{999}){999} reject", "size limit"),
        ("local all caf\u{fffd} reject", "not valid UTF-8"),
        ("local\u{a0}all all trust", r"local\u{a0}all"),
    ] {
        let fault = fault(&format!("# caf\u{fffd}\n{line}"));
        assert!(fault.contains("hba, line 2: "), "{fault}");
        assert!(fault.contains(expected), "{fault}");
    }
    let secret = fault("host all all all ldap ldapbindpasswd=secret");
    assert!(!secret.contains("secret"), "{secret}");
}

#[test]
fn includes_are_bounded() {
    assert!(fault("include hba").contains("maximum nesting depth"));
    assert!(fault("local @hba all trust").contains("maximum nesting depth"));
    assert!(fault(&"include_dir d\n".repeat(20_000)).contains("exceed 4 MB"));
}
