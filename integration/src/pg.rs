//! Installed versions of PostgreSQL.

use std::env;
use std::path::PathBuf;
use std::process::Command;

/// One major version's programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pg {
    pub major: u32,
}

impl Pg {
    /// Debian's build, which has wal2json.
    pub const V15: Pg = Pg { major: 15 };
    pub const V16: Pg = Pg { major: 16 };
    pub const V17: Pg = Pg { major: 17 };
    /// Has pgvector. Its clients accept every server.
    pub const V18: Pg = Pg { major: 18 };
    pub const ALL: [Pg; 4] = [Pg::V15, Pg::V16, Pg::V17, Pg::V18];

    /// Looks where `integration/install` looks.
    pub fn bin(self) -> PathBuf {
        let major = self.major;
        let packaged = [
            format!("/usr/lib/postgresql/{major}/bin"),
            format!("/usr/pgsql-{major}/bin"),
        ];
        let named = env::var(format!("WALRELAY_PG{major}"));
        (named.into_iter().map(PathBuf::from))
            .chain(installed(&format!("pg{major}/bin")))
            .chain(packaged.map(PathBuf::from))
            .find(|bin| bin.join("initdb").exists())
            .unwrap_or_else(|| panic!("PostgreSQL {major} is missing: run integration/install"))
    }

    /// One of its programs, speaking English and deaf to the user's `PG*` variables.
    pub fn command(self, program: &str) -> Command {
        let mut command = Command::new(self.bin().join(program));
        without_pg_variables(&mut command).env("LC_ALL", "C");
        command
    }
}

/// The places where `integration/install` puts `name`: for this user, and for root.
pub fn installed(name: &str) -> [PathBuf; 2] {
    let home_cache = || format!("{}/.cache", env::var("HOME").unwrap_or_default());
    let cache = env::var("XDG_CACHE_HOME").unwrap_or_else(|_| home_cache());
    [&cache, "/opt"].map(|parent| format!("{parent}/walrelay/{name}").into())
}

pub(crate) fn without_pg_variables(command: &mut Command) -> &mut Command {
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"PG") {
            command.env_remove(name);
        }
    }
    command
}
