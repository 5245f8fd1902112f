//! `walrelay user`: edits a users file. It needs no running server.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, Subcommand};
use rustix::fs::OFlags;

use super::password;
use crate::auth::scram::{Salt, Verifier, nonce};
use crate::auth::users::{User, UsersFile, describe};
use crate::auth::{Databases, Rights};
use crate::pgclient::{Conninfo, learn_verifier};

const RIGHTS: [&str; 5] = ["physical", "database", "all_databases", "write", "admin"];
const RELOAD: &str = "A running server takes this up on SIGHUP or SELECT pg_reload_conf().";

#[derive(Subcommand)]
pub enum Command {
    /// Add a user. The password is asked for, or read from standard input
    Add(Add),
    /// List the users and their rights
    List(Location),
    /// Remove a user
    Remove {
        /// The user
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
    /// The name to log in with
    name: String,
    #[command(flatten)]
    location: Location,
    /// Allow streaming the WAL, which holds every database, and base backups
    #[arg(long, env = "WALRELAY_PHYSICAL")]
    physical: bool,
    /// Allow connecting to this database and streaming its changes; can be repeated
    #[arg(short, long, value_name = "NAME", env = "WALRELAY_DATABASE")]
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
    /// Give no right. Every user can run "status" and read the monitoring views
    #[arg(long, env = "WALRELAY_MONITOR", conflicts_with_all = RIGHTS)]
    monitor: bool,
    /// Set no password, for a user whom hba_file admits by a certificate or as a peer
    #[arg(long, env = "WALRELAY_NO_PASSWORD")]
    no_password: bool,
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
            let mut out = io::stdout().lock();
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
            Ok(writeln!(
                io::stdout(),
                "Removed user \"{name}\".\n{RELOAD}"
            )?)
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
            self.monitor || rights != Rights::default(),
            "give the user a right: --physical, --database, --all-databases, --write or --admin; \
             or pass --monitor for one who only monitors"
        );
        let (name, path) = (self.name, &self.location.users_file);
        let check_vacancy = |file: &UsersFile| {
            ensure!(
                self.replace || !file.contains(&name),
                "user \"{name}\" already exists: pass --replace to change its password and rights"
            );
            Ok(())
        };
        // Also before the prompt, so that nobody types a password in vain.
        check_vacancy(&load_or_new(path)?)?;
        let upstream = self.upstream.as_deref().map(Conninfo::parse).transpose()?;
        let verifier = match upstream {
            // A password that nobody learns keeps the file's format as it is.
            _ if self.no_password => Verifier::new(nonce()?.as_bytes(), Salt::random()?),
            Some(conninfo) => learn_verifier(&conninfo, &name, password::read(&name)?).await?,
            None => Verifier::new(&password::read(&name)?.0, Salt::random()?),
        };
        let summary = match self.monitor {
            true => "has no rights, and can monitor".to_owned(),
            false => format!("has the rights: {}", describe(&rights)),
        };
        edit(path, |file| {
            check_vacancy(file)?;
            let user = User {
                name: name.clone(),
                verifier,
                rights,
            };
            file.insert(user).map_err(|fault| anyhow!(fault))
        })?;
        Ok(writeln!(
            io::stdout(),
            "User \"{name}\" {summary}.\n{RELOAD}"
        )?)
    }
}

fn load_or_new(path: &Path) -> Result<UsersFile> {
    Ok(match path.try_exists() {
        Ok(false) => UsersFile::default(),
        _ => UsersFile::load(path)?,
    })
}

/// Replaces the file as a whole, keeping its owner and mode. A new one is private.
fn edit(path: &Path, change: impl FnOnce(&mut UsersFile) -> Result<()>) -> Result<()> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let failed = || format!("could not write users file \"{}\"", path.display());
    let draft_path = path.with_added_extension("new");
    let draft = claim(&draft_path).with_context(failed)?;
    let replace = || {
        let mut users = load_or_new(&path)?;
        change(&mut users)?;
        fill(&draft, &users.text(), &path).with_context(failed)?;
        fs::rename(&draft_path, &path).with_context(failed)
    };
    replace().inspect_err(|_| drop(fs::remove_file(&draft_path)))?;
    let directory = File::open(path.parent().unwrap_or(&path));
    directory
        .and_then(|dir| dir.sync_all())
        .with_context(failed)
}

/// Opens and locks the file's next version, so that concurrent commands take turns. They cannot
/// lock the directory: if it is a data directory, a running server holds that lock.
fn claim(draft_path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.write(true).create(true).mode(0o600);
    options.custom_flags(OFlags::NOFOLLOW.bits() as i32);
    loop {
        let draft = options.open(draft_path)?;
        draft.lock()?;
        // The editor before may have renamed or removed it meanwhile.
        let ours = draft.metadata()?.ino();
        if draft_path.metadata().is_ok_and(|named| named.ino() == ours) {
            return Ok(draft);
        }
    }
}

/// Writes `text` durably, with the owner and mode of the file at `model` if there is one.
fn fill(mut draft: &File, text: &str, model: &Path) -> io::Result<()> {
    draft.set_len(0)?;
    draft.set_permissions(Permissions::from_mode(0o600))?;
    if let Ok(old) = model.metadata() {
        fchown(draft, Some(old.uid()), Some(old.gid()))?;
        draft.set_permissions(old.permissions())?;
    }
    draft.write_all(text.as_bytes())?;
    draft.sync_all()
}
