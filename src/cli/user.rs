//! `walrelay user`: edits a users file. It needs no running server.

use std::fs::{self, File};
use std::io::{BufRead, IsTerminal, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, Subcommand};
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};

use crate::auth::scram::{Salt, Verifier};
use crate::auth::users::{User, UsersFile, describe};
use crate::auth::{Databases, Rights};
use crate::pgclient::{Conninfo, Password, learn_verifier};

const RELOAD: &str = "A running server takes this up on SIGHUP or SELECT pg_reload_conf().";

#[derive(Subcommand)]
pub enum Command {
    /// Add a user. The password is asked for, or read from standard input
    Add(Add),
    /// List the users and their rights
    List(Location),
    /// Remove a user
    Remove {
        name: String,
        #[command(flatten)]
        location: Location,
    },
}

#[derive(Args)]
pub struct Location {
    /// The file that the server's users_file setting names
    #[arg(long, value_name = "FILE", env = "WALRELAY_USERS_FILE")]
    users_file: PathBuf,
}

#[derive(Args)]
pub struct Add {
    name: String,
    #[command(flatten)]
    location: Location,
    /// Allow streaming the WAL, which holds every database, and base backups
    #[arg(long, env = "WALRELAY_PHYSICAL")]
    physical: bool,
    /// Allow connecting to this database and streaming its changes; can be repeated
    #[arg(long, value_name = "NAME", env = "WALRELAY_DATABASE")]
    database: Vec<String>,
    /// Allow that for every database
    #[arg(long, conflicts_with = "database", env = "WALRELAY_ALL_DATABASES")]
    all_databases: bool,
    /// Allow writing to a primary
    #[arg(long, env = "WALRELAY_WRITE")]
    write: bool,
    /// Allow changing settings and databases, and ending others' connections
    #[arg(long, env = "WALRELAY_ADMIN")]
    admin: bool,
    /// Check the password against this server's role of the same name and keep its salt, so that
    /// a relay can pass the user's SQL through
    #[arg(
        long,
        value_name = "CONNINFO",
        env = "WALRELAY_UPSTREAM",
        hide_env_values = true
    )]
    upstream: Option<String>,
    /// Replace the password and rights of a user who exists
    #[arg(long, env = "WALRELAY_REPLACE")]
    replace: bool,
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Add(add) => add.run().await,
        Command::List(location) => {
            let file = UsersFile::load(&location.users_file)?;
            let width = file.users().map(|user| user.name.chars().count()).max();
            let mut out = std::io::stdout().lock();
            for User { name, rights, .. } in file.users() {
                let line = format!("{name:0$}  {1}", width.unwrap_or(0), describe(rights));
                writeln!(out, "{}", line.trim_end())?;
            }
            Ok(())
        }
        Command::Remove { name, location } => {
            edit(&location.users_file, |file| {
                ensure!(file.remove(&name), "user \"{name}\" does not exist");
                Ok(())
            })?;
            println!("Removed user \"{name}\". {RELOAD}");
            Ok(())
        }
    }
}

impl Add {
    async fn run(self) -> Result<()> {
        let rights = Rights {
            physical: self.physical,
            databases: match self.all_databases {
                true => Databases::All,
                false => Databases::Named(self.database.into_iter().collect()),
            },
            write: self.write,
            admin: self.admin,
        };
        ensure!(
            rights != Rights::default(),
            "give the user a right: --physical, --database, --all-databases, --write or --admin"
        );
        let name = self.name;
        let upstream = self.upstream.as_deref().map(Conninfo::parse).transpose()?;
        let password = read_password(&name)?;
        let verifier = match upstream {
            Some(conninfo) => learn_verifier(&conninfo, &name, password).await?,
            None => Verifier::new(&password.0, Salt::random()?),
        };
        let summary = describe(&rights);
        edit(&self.location.users_file, |file| {
            ensure!(
                self.replace || !file.contains(&name),
                "user \"{name}\" already exists: pass --replace to change its password and rights"
            );
            let user = User {
                name: name.clone(),
                verifier,
                rights,
            };
            file.insert(user).map_err(|fault| anyhow!(fault))
        })?;
        println!("User \"{name}\" has the rights: {summary}. {RELOAD}");
        Ok(())
    }
}

fn read_password(name: &str) -> Result<Password> {
    let stdin = std::io::stdin();
    let read = || -> std::io::Result<Vec<u8>> {
        let mut line = Vec::new();
        stdin.lock().read_until(b'\n', &mut line)?;
        while line.pop_if(|byte| matches!(byte, b'\r' | b'\n')).is_some() {}
        Ok(line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&line).to_vec())
    };
    let password = if stdin.is_terminal() {
        let normal = tcgetattr(&stdin)?;
        let mut hidden = normal.clone();
        hidden.local_modes.remove(LocalModes::ECHO);
        hidden.local_modes.insert(LocalModes::ECHONL);
        tcsetattr(&stdin, OptionalActions::Now, &hidden)?;
        let answers = [&format!("Password for {name}"), "Again"].map(|prompt| {
            eprint!("{prompt}: ");
            read()
        });
        tcsetattr(&stdin, OptionalActions::Now, &normal)?;
        let [first, second] = answers;
        let first = first?;
        ensure!(first == second?, "the passwords differ");
        first
    } else {
        read()?
    };
    match &password[..] {
        [] => bail!("the password is empty: type one, or pipe it to standard input"),
        bytes if bytes.contains(&0) => bail!("the password holds a NUL byte: is it in UTF-16?"),
        _ => Ok(Password(password)),
    }
}

/// Replaces the file as a whole, keeping its owner and mode. A new one is private.
fn edit(path: &Path, change: impl FnOnce(&mut UsersFile) -> Result<()>) -> Result<()> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let failed = || format!("could not write users file \"{}\"", path.display());
    let directory = File::open(path.parent().unwrap_or(&path)).with_context(failed)?;
    directory.lock().with_context(failed)?;
    let old = path.metadata().ok();
    let mut users = match old {
        Some(_) => UsersFile::load(&path)?,
        None => UsersFile::default(),
    };
    change(&mut users)?;

    let temporary = path.with_added_extension("new");
    let write = || {
        let _ = fs::remove_file(&temporary);
        let mut options = File::options();
        let mut file = (options.write(true).create_new(true).mode(0o600)).open(&temporary)?;
        if let Some(old) = &old {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
            file.set_permissions(old.permissions())?;
        }
        file.write_all(users.text().as_bytes())?;
        file.sync_all()?;
        fs::rename(&temporary, &path)?;
        directory.sync_all()
    };
    write().with_context(failed)
}
