//! Certificates of each kind that people make with openssl.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;
use walrelay_integration::*;

/// `NAME.crt` and `NAME.key` for each of:
///
/// - `ca` and `stranger`: self-signed, and naming `localhost` in the subject only;
/// - `modern`: from `ca`, with `localhost` as an alternative name;
/// - `old`: the same in version 1, as PostgreSQL's manual makes it, and `expired` likewise;
/// - `client`: from `ca`, for the role `certified`;
/// - `rsa`, `ed25519`: like `ca` but for the key, and `pkcs1`: `rsa` with its key in the older form.
static DIR: LazyLock<TempDir> = LazyLock::new(|| {
    let dir = scratch_dir();
    let openssl = |line: String| {
        let mut command = Command::new("openssl");
        command.args(line.split(' ')).current_dir(&dir).ok();
    };
    let request = |name: &str, subject: &str, output: &str| {
        let key = format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key");
        openssl(format!("req -new {key} -subj {subject} {output}"));
    };
    for name in ["ca", "stranger"] {
        let subject = format!("/O={name}/CN=localhost");
        request(name, &subject, &format!("-x509 -sha384 -out {name}.crt"));
    }
    fs::write(dir.path().join("names"), "subjectAltName=DNS:localhost").unwrap();
    for (name, subject, more) in [
        ("modern", "/CN=unused", "-days 9 -extfile names"),
        ("old", "/CN=localhost", "-days 9"),
        ("expired", "/CN=localhost", "-days -1"),
        ("client", "/CN=certified", "-days 9"),
    ] {
        request(name, subject, "-out request");
        let issuer = "-CA ca.crt -CAkey ca.key -CAcreateserial";
        openssl(format!(
            "x509 -req -in request {issuer} {more} -out {name}.crt"
        ));
    }
    for name in ["rsa", "ed25519"] {
        let files = format!("-nodes -keyout {name}.key -out {name}.crt");
        openssl(format!(
            "req -x509 -newkey {name} {files} -subj /CN=localhost"
        ));
    }
    openssl("rsa -traditional -in rsa.key -out pkcs1.key".into());
    fs::copy(dir.path().join("rsa.crt"), dir.path().join("pkcs1.crt")).unwrap();
    dir
});

pub fn path(file: &str) -> String {
    DIR.path().join(file).to_str().unwrap().to_owned()
}

pub fn content(file: &str) -> Vec<u8> {
    fs::read(path(file)).unwrap()
}

/// A folder in which a test makes certificates of its own. A key is given as to `openssl -newkey`.
pub struct Authority(TempDir);

impl Authority {
    pub fn new() -> Authority {
        Authority(scratch_dir())
    }

    /// `kind` is `crt` or `key`.
    pub fn path(&self, name: &str, kind: &str) -> String {
        format!("{}/{name}.{kind}", self.0.path().display())
    }

    fn openssl(&self, line: String) {
        let mut command = Command::new("openssl");
        (command.args(line.split_whitespace()).current_dir(&self.0)).ok();
    }

    pub fn root(&self, name: &str, key: &str) {
        self.openssl(format!(
            "req -x509 -newkey {key} -nodes -keyout {name}.key -out {name}.crt -subj /CN={name}"
        ));
    }

    /// A certificate for `localhost`. With no `extensions` it is of version 1. `signing` is more
    /// arguments for `openssl x509`.
    pub fn issue(&self, name: &str, key: &str, issuer: &str, extensions: &str, signing: &str) {
        self.openssl(format!(
            "req -new -newkey {key} -nodes -keyout {name}.key -out request \
             -subj /O={name}/CN=localhost"
        ));
        fs::write(self.0.path().join("extensions"), extensions).unwrap();
        let extensions = match extensions {
            "" => "",
            _ => "-extfile extensions",
        };
        self.openssl(format!(
            "x509 -req -in request -CA {issuer}.crt -CAkey {issuer}.key -CAcreateserial \
             -out {name}.crt {extensions} {signing}"
        ));
    }
}
