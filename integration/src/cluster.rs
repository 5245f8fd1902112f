//! Real PostgreSQL servers. A new cluster is a copy of a cached `initdb`, so it is cheap.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::ops::Deref;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::scratch::memory_parent;
use crate::wait::{DEADLINE, poll};
use crate::{Endpoint, Pg, Process, Run, Signal, disk_dir, free_port, scratch_dir};

const DEFAULTS: &str = "
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
wal_level = logical
max_wal_senders = 30
max_replication_slots = 30
max_prepared_transactions = 10
max_logical_replication_workers = 8
max_worker_processes = 16
shared_buffers = 16MB
wal_retrieve_retry_interval = 100ms
fsync = off
autovacuum = off
jit = off
timezone = UTC
";

/// The user and group that servers run as, if this process is root: PostgreSQL refuses to be.
static ACCOUNT: LazyLock<Option<(u32, u32)>> = LazyLock::new(|| {
    let id = |flag, user| {
        let output = Command::new("id").args([flag, user]).run();
        output.stdout.trim().parse().ok()
    };
    rustix::process::geteuid().is_root().then(|| {
        let mut users = ["postgres", "nobody"].into_iter();
        let account = users.find_map(|user| id("-u", user).zip(id("-g", user)));
        account.expect("a user named postgres or nobody")
    })
});

fn hand_over(path: &Path) {
    if let Some((user, group)) = *ACCOUNT {
        chown(path, Some(user), Some(group)).expect("hand a file to the server's user");
    }
}

impl Pg {
    /// [`Pg::command`], run as the user who owns the clusters.
    pub fn server_command(self, program: &str) -> Command {
        let mut command = self.command(program);
        if let Some((user, group)) = *ACCOUNT {
            command
                .uid(user)
                .gid(group)
                .current_dir("/")
                .env("HOME", "/nonexistent");
        }
        command
    }

    pub fn cluster(self) -> PostgresBuilder {
        PostgresBuilder {
            pg: self,
            initdb: Vec::new(),
            settings: String::new(),
            files: Vec::new(),
            on_disk: false,
        }
    }

    /// A running cluster: UTF8, `wal_level = logical`, no fsync, no autovacuum, trusting everyone.
    pub fn start(self) -> Postgres {
        self.cluster().start()
    }
}

#[derive(Clone)]
pub struct PostgresBuilder {
    pg: Pg,
    initdb: Vec<String>,
    settings: String,
    files: Vec<(String, Vec<u8>)>,
    on_disk: bool,
}

impl PostgresBuilder {
    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.settings += &setting_line(name, value);
        self
    }

    /// One more argument for `initdb`, such as `--wal-segsize=1` or `--encoding=LATIN1`.
    pub fn initdb(mut self, argument: &str) -> Self {
        self.initdb.push(argument.into());
        self
    }

    /// A private file in the data directory, such as `pg_hba.conf` or `server.key`.
    pub fn file(mut self, name: &str, content: impl AsRef<[u8]>) -> Self {
        self.files.push((name.into(), content.as_ref().into()));
        self
    }

    /// Keeps the data on a real disk instead of in memory.
    pub fn on_disk(mut self) -> Self {
        self.on_disk = true;
        self
    }

    pub fn start(self) -> Postgres {
        let template = self.template();
        let mut server = self.create(|data| {
            Command::new("cp").arg("-a").args([&template, data]).ok();
        });
        server.start();
        server
    }

    /// A running standby, copied by `pg_basebackup` from `source` and following it. To follow
    /// something else, set `primary_conninfo`.
    pub fn standby_of(mut self, source: &Endpoint) -> Postgres {
        let follow = setting_line("primary_conninfo", &source.conninfo());
        let inherited = "primary_slot_name = ''\nsynchronous_standby_names = ''\n";
        self.settings = format!("{follow}{inherited}{}", self.settings);
        let mut backup = self.pg.server_command("pg_basebackup");
        backup.args([
            "-d",
            &source.conninfo(),
            "-w",
            "--checkpoint=fast",
            "--no-sync",
        ]);
        let mut server = self.file("standby.signal", "").create(|data| {
            backup.arg("-D").arg(data).ok();
        });
        server.start();
        server
    }

    /// A stopped cluster whose data directory `fill` creates at the given path.
    pub fn create(self, fill: impl FnOnce(&Path)) -> Postgres {
        let dir = if self.on_disk {
            disk_dir()
        } else {
            scratch_dir()
        };
        hand_over(dir.path());
        let server = Postgres {
            pg: self.pg,
            endpoint: Endpoint::new(free_port()),
            process: None,
            earlier_log: String::new(),
            environment: Vec::new(),
            dir,
        };
        fill(&server.data_dir());
        server.append_config(&self.settings);
        for (name, content) in &self.files {
            server.write_file(name, content);
        }
        server
    }

    /// The cached result of `initdb` with these programs and arguments.
    fn template(&self) -> PathBuf {
        let built = fs::metadata(self.pg.bin().join("postgres")).and_then(|file| file.modified());
        let mut key = DefaultHasher::new();
        (self.pg.bin(), built.ok(), &self.initdb, DEFAULTS).hash(&mut key);
        let user = rustix::process::geteuid().as_raw();
        let cache = memory_parent().join(format!("walrelay-initdb-{user}"));
        let template = cache.join(format!("{}-{:x}", self.pg.major, key.finish()));
        fs::create_dir_all(&cache).expect("create the initdb cache");
        hand_over(&cache);
        let turn = File::create(template.with_extension("lock")).expect("create a lock file");
        turn.lock().expect("lock the initdb cache");
        if !template.exists() {
            let unfinished = template.with_extension("new");
            let _ = fs::remove_dir_all(&unfinished);
            (self.pg.server_command("initdb"))
                .args([
                    "-U",
                    "postgres",
                    "-A",
                    "trust",
                    "-E",
                    "UTF8",
                    "--locale=C",
                    "--no-sync",
                ])
                .args(&self.initdb)
                .arg(&unfinished)
                .ok();
            append(&unfinished.join("postgresql.conf"), DEFAULTS);
            fs::rename(&unfinished, &template).expect("keep the initdb result");
        }
        template
    }
}

fn setting_line(name: &str, value: &str) -> String {
    format!(
        "{name} = '{}'\n",
        value.replace('\\', "\\\\").replace('\'', "''")
    )
}

fn append(path: &Path, text: &str) {
    let file = File::options().append(true).open(path);
    let written = file.and_then(|mut file| file.write_all(text.as_bytes()));
    written.unwrap_or_else(|error| panic!("could not add to {}: {error}", path.display()));
}

/// A cluster. It dereferences to its [`Endpoint`], as user `postgres` in database `postgres`.
pub struct Postgres {
    pub pg: Pg,
    endpoint: Endpoint,
    process: Option<Process>,
    earlier_log: String,
    /// Variables for the server, from its next start on.
    pub environment: Vec<(&'static str, PathBuf)>,
    dir: TempDir,
}

impl Postgres {
    pub fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    /// Writes a private file in the data directory.
    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.data_dir().join(name);
        fs::write(&path, content).expect("write in the data directory");
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).expect("make a file private");
        hand_over(&path);
    }

    fn append_config(&self, lines: &str) {
        append(&self.data_dir().join("postgresql.conf"), lines);
    }

    /// Changes `postgresql.conf`, and has a running server reload it, which takes a moment.
    pub fn set(&mut self, name: &str, value: &str) {
        self.append_config(&setting_line(name, value));
        self.reload();
    }

    pub fn reload(&mut self) {
        if let Some(process) = &mut self.process {
            process.signal(Signal::HUP);
        }
    }

    /// The postmaster.
    #[track_caller]
    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("PostgreSQL is stopped")
    }

    /// Returns once the server accepts connections.
    #[track_caller]
    pub fn start(&mut self) {
        assert!(self.process.is_none(), "PostgreSQL is already running");
        let mut command = self.pg.server_command("postgres");
        command
            .envs(self.environment.clone())
            .arg("-D")
            .arg(self.data_dir())
            .args(["-p", &self.port.to_string()]);
        let process = self.process.insert(command.start());
        process.wait_for_output("database system is ready to accept");
    }

    #[track_caller]
    fn end(&mut self, signal: Signal) {
        let log = self.process().stop(signal).stderr;
        self.earlier_log += &log;
        self.process = None;
    }

    /// A fast shutdown.
    #[track_caller]
    pub fn stop(&mut self) {
        self.end(Signal::INT);
    }

    /// An immediate shutdown, which the next start recovers from.
    #[track_caller]
    pub fn crash(&mut self) {
        self.end(Signal::QUIT);
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.start();
    }

    #[track_caller]
    pub fn promote(&self) {
        assert_eq!(self.value("SELECT pg_promote(false)"), "t");
        self.wait_value("SELECT pg_is_in_recovery()", "f");
    }

    /// The server's log, over all its runs.
    pub fn log(&self) -> String {
        let current = self.process.as_ref().map(Process::stderr);
        self.earlier_log.clone() + &current.unwrap_or_default()
    }
}

impl Deref for Postgres {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Drop for Postgres {
    /// Killing the postmaster would leak its shared memory.
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            process.signal(Signal::QUIT);
            process.signal(Signal::CONT);
            poll(DEADLINE, || (!process.is_running()).then_some(()));
        }
    }
}
