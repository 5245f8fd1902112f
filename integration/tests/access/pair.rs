//! A PostgreSQL server and a walrelay with the same users, databases, certificates and rules.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;
use walrelay_integration::*;

use crate::Users;
use crate::certificates::{content, path};

pub const TRUSTING: &str = "local all all trust\nhost all all all trust\n";
pub const DATABASES: [&str; 5] = ["shop", "ann", "my db", "replication", "all"];

pub struct Pair {
    pub theirs: Postgres,
    pub ours: Walrelay,
    /// Holds the rules and the Unix sockets of both.
    pub dir: TempDir,
    /// Logged in before any rule could forbid it.
    their_admin: Conn,
    our_admin: Conn,
    _users: Users,
}

/// The system's name for whoever runs the tests.
pub fn system_user() -> String {
    Command::new("id").arg("-un").ok().trim().to_owned()
}

impl Pair {
    /// `authorities` is the content of `ssl_ca_file`.
    pub fn start(roles: &[&str], authorities: &[u8]) -> Pair {
        let dir = scratch_dir();
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o777)).unwrap();
        let file = |name: &str, content: &[u8]| {
            fs::write(dir.path().join(name), content).unwrap();
            dir.path().join(name).to_str().unwrap().to_owned()
        };
        let settings = [
            ("hba_file", file("hba", TRUSTING.as_bytes())),
            ("ident_file", file("ident", b"")),
            ("ssl_ca_file", file("authorities", authorities)),
            ("unix_socket_directories", dir.path().display().to_string()),
        ];
        let users = Users::with(&[&["postgres", "--admin", "--write", "--all-databases"]]);
        let mut theirs = (Pg::V18.cluster().set("ssl", "on"))
            .file("server.crt", content("modern.crt"))
            .file("server.key", content("modern.key"));
        let mut ours = (users.guard(Walrelay::primary()))
            .set("ssl_cert_file", &path("modern.crt"))
            .set("ssl_key_file", &path("modern.key"));
        for (name, value) in &settings {
            (theirs, ours) = (theirs.set(name, value), ours.set(name, value));
        }
        let theirs = theirs.start();
        for role in roles.iter().filter(|&&role| role != "postgres") {
            users.add(&[role, "--physical", "--all-databases"]);
            theirs.exec(&format!(
                "CREATE ROLE \"{role}\" LOGIN REPLICATION PASSWORD 'pw-{role}'"
            ));
        }
        let ours = ours.start();
        Pair {
            their_admin: theirs.connect(),
            our_admin: ours.connect(),
            theirs,
            ours,
            dir,
            _users: users,
        }
    }

    pub fn exec(&mut self, sql: &str) {
        self.their_admin.exec(sql);
        self.our_admin.exec(sql);
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Gives both these rules, and returns what each logs about them.
    pub fn reload(&mut self, rules: impl AsRef<[u8]>) -> [String; 2] {
        self.write("hba", rules);
        let logged = [self.theirs.log().len(), self.ours.log().len()];
        let loaded = "SELECT pg_conf_load_time()";
        let before = self.their_admin.value(loaded);
        self.exec("SELECT pg_reload_conf()");
        wait_until("PostgreSQL reloads", || {
            self.their_admin.value(loaded) != before
        });
        // PostgreSQL reads its rules after it tells its sessions, but before it takes a connection.
        let _ = Conn::open(&self.theirs, &[]);
        [
            self.theirs.log().split_off(logged[0]),
            self.ours.log().split_off(logged[1]),
        ]
    }

    pub fn local(&self) -> String {
        format!("host={}", self.dir.path().display())
    }

    /// Tries each connection string on both servers, which must answer alike. Returns the answers.
    #[track_caller]
    pub fn agree(&self, attempts: &[String]) -> Vec<String> {
        let rules = fs::read(self.dir.path().join("hba")).unwrap();
        let rules = String::from_utf8_lossy(&rules);
        let agreed = |attempt: &String| {
            let ours = outcome(&self.ours, attempt);
            assert_eq!(ours, outcome(&self.theirs, attempt), "{attempt}\n{rules}");
            ours
        };
        attempts.iter().map(agreed).collect()
    }
}

/// What libpq makes of a connection string: `in`, `password?`, `no handshake` or the server's error.
fn outcome(server: &Endpoint, attempt: &str) -> String {
    let mut psql = server.command(Pg::V18, "psql");
    psql.args(["-Xqwf", "/dev/null", attempt]);
    let said = psql.env_remove("PGPASSWORD").run().stderr;
    match said.split_once("FATAL:  ") {
        Some((_, error)) => error.lines().next().unwrap().to_owned(),
        None if said.is_empty() => "in".into(),
        None if said.contains("no password supplied") => "password?".into(),
        None if said.contains("alert") => "no handshake".into(),
        None => panic!("{said}"),
    }
}
