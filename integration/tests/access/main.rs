//! Logins, rights and TLS, towards walrelay's clients and towards its upstream.

mod algorithms;
mod audit;
mod certificates;
mod client_certificates;
mod local;
mod logins;
mod pair;
mod roles;
mod rules;
mod tls;
mod upstream;
mod user_command;

use std::path::{Path, PathBuf};
use std::process::Command;

use walrelay_integration::*;

/// `walrelay user ARGS` on `file`, with `password` on standard input.
fn user_command(file: &Path, password: &str, args: &[&str]) -> Command {
    let mut command = Walrelay::shell(r#"printf '%s\n' "$1" | "$0" "${@:2}""#);
    command.arg(password);
    command.arg("user").args(args).arg("--users-file").arg(file);
    command
}

/// A users file. Each user's password is `pw-` and the name.
struct Users {
    path: PathBuf,
    _dir: tempfile::TempDir,
}

impl Users {
    /// Each entry is a name followed by the flags of `walrelay user add`.
    fn with(entries: &[&[&str]]) -> Users {
        let dir = scratch_dir();
        let path = dir.path().join("users");
        let users = Users { path, _dir: dir };
        entries.iter().for_each(|entry| users.add(entry));
        users
    }

    fn add(&self, entry: &[&str]) {
        let password = format!("pw-{}", entry[0]);
        user_command(&self.path, &password, &[&["add"], entry].concat()).ok();
    }

    fn guard(&self, server: WalrelayBuilder) -> WalrelayBuilder {
        server.set("users_file", self.path.to_str().unwrap())
    }
}

fn as_user(server: &Endpoint, name: &str) -> Endpoint {
    server.login(name, Some(&format!("pw-{name}")))
}

#[track_caller]
fn refusal(to: &Endpoint) -> ServerError {
    *Conn::open(to, &[]).expect_err("a refused login")
}
