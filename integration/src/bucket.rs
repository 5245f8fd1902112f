//! A real object store: SeaweedFS with one bucket, on loopback.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::{Process, Run, Walrelay, WalrelayBuilder, disk_dir, free_port, installed, wait_until};

pub struct Bucket {
    pub port: u16,
    /// Where it speaks HTTPS, with [`Bucket::certificate`].
    pub tls_port: u16,
    _process: Process,
    dir: TempDir,
}

impl Bucket {
    pub const KEY_ID: &str = "AKIDONLYFORTESTS";
    pub const SECRET: &str = "secret-only-for-tests";

    pub fn start() -> Bucket {
        let named = std::env::var_os("WALRELAY_WEED").map(Into::into);
        let mut places = named.into_iter().chain(installed("seaweedfs/bin/weed"));
        let weed = places.find(|path| path.exists());
        let weed = weed.expect("SeaweedFS is missing: run integration/install");
        let (dir, port) = (disk_dir(), free_port());
        let keys = serde_json::json!({"identities": [{
            "name": "tests",
            "credentials": [{"accessKey": Bucket::KEY_ID, "secretKey": Bucket::SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }]});
        std::fs::write(dir.path().join("keys.json"), keys.to_string()).expect("write the keys");
        let request = "req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=store \
                       -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
        let (mut openssl, tls_port) = (Command::new("openssl"), free_port());
        openssl.current_dir(&dir).args(request.split(' ')).ok();
        let (mut command, path) = (Command::new(weed), dir.path().display());
        command.env_clear().current_dir(&dir).arg("server");
        // It talks to nothing but itself.
        command.args(["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.peers=none"]);
        command.args([
            "-master.telemetry=false",
            "-s3",
            "-s3.iam=false",
            "-s3.port.iceberg=0",
        ]);
        command.args([
            "-master.volumeSizeLimitMB=1024",
            "-volume.max=40",
            "-volume.minFreeSpace=0",
        ]);
        command.args([
            format!("-dir={path}"),
            format!("-s3.config={path}/keys.json"),
            format!("-s3.localSocket={path}/s3.sock"),
            format!("-filer.localSocket={path}/filer.sock"),
            format!("-s3.port={port}"),
            format!("-s3.port.https={tls_port}"),
            format!("-s3.cert.file={path}/tls.crt"),
            format!("-s3.key.file={path}/tls.key"),
            format!("-s3.port.grpc={}", free_port()),
        ]);
        for part in ["master", "volume", "filer"] {
            command.args(["", ".grpc"].map(|kind| format!("-{part}.port{kind}={}", free_port())));
        }
        let bucket = Bucket {
            port,
            tls_port,
            _process: command.start(),
            dir,
        };
        let put = |key| bucket.request("PUT", key).run().status.success();
        wait_until("the bucket", || put("") | put("/ready") && put("/ready"));
        bucket
    }

    pub fn certificate(&self) -> PathBuf {
        self.dir.path().join("tls.crt")
    }

    fn request(&self, method: &str, path: &str) -> Command {
        let (mut command, port) = (Command::new("curl"), self.port);
        command.args(["-q", "-sSf", "-m", "60", "--noproxy", "*", "-X", method]);
        command.args(["--aws-sigv4", "aws:amz:us-east-1:s3"]);
        command.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "-u"]);
        command.arg(format!("{}:{}", Bucket::KEY_ID, Bucket::SECRET));
        command.arg(format!("http://127.0.0.1:{port}/bucket{path}"));
        command
    }

    /// The keys of the first thousand objects whose keys start with `prefix`, sorted.
    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let listing = self
            .request("GET", &format!("?list-type=2&prefix={prefix}"))
            .ok();
        let key = |rest: &str| rest.split_once("</Key>").map(|(key, _)| key.to_owned());
        listing.split("<Key>").skip(1).filter_map(key).collect()
    }

    pub fn get(&self, key: &str) -> Vec<u8> {
        let file = tempfile::NamedTempFile::new_in(&self.dir).expect("a temporary file");
        self.request("GET", &format!("/{key}"))
            .arg("-o")
            .arg(file.path())
            .ok();
        std::fs::read(file).expect("read an object")
    }

    pub fn put(&self, key: &str, bytes: &[u8]) {
        let file = tempfile::NamedTempFile::new_in(&self.dir).expect("a temporary file");
        std::fs::write(&file, bytes).expect("write an object");
        self.request("PUT", &format!("/{key}"))
            .arg("-T")
            .arg(file.path())
            .ok();
    }

    pub fn delete(&self, key: &str) {
        self.request("DELETE", &format!("/{key}")).ok();
    }

    pub fn archive(&self, prefix: &str) -> Archive {
        let (url, port) = (format!("s3://bucket/{prefix}"), self.port);
        Archive { url, port }
    }
}

/// What walrelay is told in order to use a prefix.
#[derive(Clone)]
pub struct Archive {
    pub url: String,
    /// The store's port, or that of a proxy in front of it.
    pub port: u16,
}

impl Archive {
    pub fn variables(&self) -> [(&'static str, String); 4] {
        [
            (
                "AWS_ENDPOINT_URL",
                format!("http://127.0.0.1:{}", self.port),
            ),
            ("AWS_ALLOW_HTTP", "true".to_owned()),
            ("AWS_ACCESS_KEY_ID", Bucket::KEY_ID.to_owned()),
            ("AWS_SECRET_ACCESS_KEY", Bucket::SECRET.to_owned()),
        ]
    }

    /// Has a server archive here.
    pub fn of(&self, server: WalrelayBuilder) -> WalrelayBuilder {
        let server = server.set("archive_url", &self.url);
        (self.variables().iter()).fold(server, |server, (name, value)| server.env(name, value))
    }

    /// `walrelay SUBCOMMAND --archive-url URL`.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = Walrelay::command();
        command
            .envs(self.variables())
            .args([subcommand, "--archive-url", &self.url]);
        command
    }
}

impl Walrelay {
    /// Waits until the archive has all that is durable now.
    #[track_caller]
    pub fn wait_archived(&self) {
        let since = std::time::Instant::now();
        wait_until("the archive", || {
            let waited = since.elapsed().as_secs_f64();
            self.metrics().sum("walrelay_archive_lag_seconds") < waited
                && self
                    .metrics()
                    .get("walrelay_archive_state", &[("state", "archiving")])
                    == Some(1.0)
        });
    }
}
