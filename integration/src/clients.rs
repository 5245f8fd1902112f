//! PostgreSQL's own replication clients and load generator.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::{Endpoint, Lsn, Output, Pg, Process, Run, Signal, scratch_dir};

/// pg_recvlogical on one slot.
#[derive(Clone)]
pub struct RecvLogical {
    pg: Pg,
    from: Endpoint,
    slot: String,
}

impl RecvLogical {
    pub fn new(pg: Pg, from: &Endpoint, slot: &str) -> RecvLogical {
        RecvLogical {
            pg,
            from: from.clone(),
            slot: slot.into(),
        }
    }

    /// The program with its connection and slot, and no action yet.
    pub fn command(&self) -> Command {
        let mut command = self.from.command(self.pg, "pg_recvlogical");
        command.args(["-w", "-d", &self.from.database, "-S", &self.slot]);
        command
    }

    #[track_caller]
    pub fn create(self, plugin: &str) -> RecvLogical {
        self.command().args(["--create-slot", "-P", plugin]).ok();
        self
    }

    /// Streams to standard output, without reconnecting. `args` are such as `-o`, `include-xids=0`.
    pub fn start(&self, args: &[&str]) -> Process {
        self.command()
            .args(["--start", "--no-loop", "-f", "-"])
            .args(args)
            .start()
    }

    /// The output up to `end`, which the slot then confirms.
    #[track_caller]
    pub fn until(&self, end: Lsn, args: &[&str]) -> String {
        self.start(&[&["-E", &end.to_string()], args].concat())
            .wait()
            .ok()
    }
}

/// A running pg_receivewal, which does not reconnect, and its directory.
pub struct ReceiveWal {
    pub process: Process,
    dir: TempDir,
}

impl ReceiveWal {
    /// Returns once it asks to stream. `name` is its `application_name`.
    #[track_caller]
    pub fn start(pg: Pg, from: &Endpoint, name: &str, args: &[&str]) -> ReceiveWal {
        ReceiveWal::start_in(scratch_dir(), pg, from, name, args)
    }

    #[track_caller]
    pub fn start_in(
        dir: TempDir,
        pg: Pg,
        from: &Endpoint,
        name: &str,
        args: &[&str],
    ) -> ReceiveWal {
        let mut command = from.command(pg, "pg_receivewal");
        command
            .env("PGAPPNAME", name)
            .args(["-w", "-v", "--no-loop", "-D"])
            .arg(dir.path());
        let mut process = command.args(args).start();
        process.wait_for_output("starting log streaming");
        ReceiveWal { process, dir }
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// The names of its files, sorted.
    pub fn files(&self) -> Vec<String> {
        let entries = fs::read_dir(self.dir()).expect("list pg_receivewal's directory");
        let mut names: Vec<_> = (entries.flatten())
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .collect();
        names.sort();
        names
    }

    /// Waits until it has a whole segment.
    #[track_caller]
    pub fn wait_for_segment(&mut self, name: &str) {
        let path = self.dir().join(name);
        self.process.wait_until(name, |_| path.exists());
    }

    #[track_caller]
    pub fn stop(&mut self) -> Output {
        self.process.stop(Signal::INT)
    }
}

/// A running pgbench.
pub struct Pgbench {
    pub process: Process,
    _script: Option<TempDir>,
}

impl Pgbench {
    /// Runs `script` without vacuuming. `args` are such as `-c4`, `-t100`, `-Mprepared`.
    pub fn start(pg: Pg, to: &Endpoint, script: &str, args: &[&str]) -> Pgbench {
        let dir = scratch_dir();
        let path = dir.path().join("script.sql");
        fs::write(&path, script).expect("write pgbench's script");
        let process = to
            .command(pg, "pgbench")
            .arg("-nf")
            .arg(path)
            .args(args)
            .start();
        Pgbench {
            process,
            _script: Some(dir),
        }
    }

    /// Runs pgbench's own script, on tables that `pgbench -i` made.
    pub fn tpc_b(pg: Pg, to: &Endpoint, args: &[&str]) -> Pgbench {
        let process = to.command(pg, "pgbench").arg("-n").args(args).start();
        Pgbench {
            process,
            _script: None,
        }
    }

    /// Waits for a successful end. Returns the transactions done, and their rate per second.
    #[track_caller]
    pub fn finish(mut self) -> (u64, f64) {
        let report = self.process.wait_within(10 * crate::DEADLINE).ok();
        let after = |label| {
            let (_, rest) = report.split_once(label).expect("pgbench's report");
            rest.split([' ', '/', '\n']).next().unwrap_or_default()
        };
        let done = after("actually processed: ").parse().expect("a count");
        (done, after("tps = ").parse().expect("a rate"))
    }
}

/// Ends `writer`, and returns once none of its transactions on `server` can still commit.
pub fn stop_writing(server: &Endpoint, writer: Pgbench) {
    drop(writer);
    let clients = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'";
    server.wait_value(clients, "0");
}
