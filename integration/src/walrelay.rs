//! The walrelay binary, run as a user would run it.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::pg::without_pg_variables;
use crate::{Endpoint, Metrics, Output, Process, Run, Signal, disk_dir, free_port, http_get};

#[derive(Clone, Default)]
pub struct WalrelayBuilder {
    program: Option<PathBuf>,
    args: Vec<String>,
    settings: Vec<(String, String)>,
    env: Vec<(String, String)>,
}

impl WalrelayBuilder {
    /// Serves with another binary, such as an earlier release's. `None` is the usual one.
    pub fn program(self, program: Option<PathBuf>) -> Self {
        WalrelayBuilder { program, ..self }
    }

    /// More arguments for `walrelay serve`.
    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|arg| arg.to_string()));
        self
    }

    /// `-c name=value`.
    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.settings.retain(|(earlier, _)| earlier != name);
        self.settings.push((name.into(), value.into()));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// A server that has not run yet, and whose data directory does not exist yet.
    pub fn create(self) -> Walrelay {
        Walrelay {
            options: self,
            endpoint: Endpoint::new(free_port()),
            metrics_port: free_port(),
            process: None,
            earlier_log: String::new(),
            dir: disk_dir(),
        }
    }

    #[track_caller]
    pub fn start(self) -> Walrelay {
        let mut server = self.create();
        server.start();
        server
    }
}

/// A server that keeps its ports and data directory across restarts. It dereferences to its
/// [`Endpoint`], as user `postgres` in database `postgres`. A panic in it fails the test.
pub struct Walrelay {
    options: WalrelayBuilder,
    endpoint: Endpoint,
    pub metrics_port: u16,
    process: Option<Process>,
    earlier_log: String,
    dir: TempDir,
}

impl Walrelay {
    /// A primary, unless arguments make it something else.
    pub fn primary() -> WalrelayBuilder {
        WalrelayBuilder::default()
    }

    /// A relay of `upstream` that trusts its clients.
    pub fn relay(upstream: &Endpoint) -> WalrelayBuilder {
        Walrelay::primary().args(&["--upstream", &upstream.conninfo(), "--auth", "trust"])
    }

    /// `WALRELAY_BIN`, or the binary that cargo built beside this one, with no arguments.
    pub fn command() -> Command {
        let beside = || {
            let this = std::env::current_exe().expect("this executable's path");
            let mut near = this
                .ancestors()
                .skip(1)
                .take(2)
                .map(|dir| dir.join("walrelay"));
            near.find(|path| path.is_file())
                .expect("no walrelay binary: run cargo build --workspace")
        };
        let binary = std::env::var_os("WALRELAY_BIN").map_or_else(beside, PathBuf::from);
        let mut command = Command::new(binary);
        isolate(&mut command);
        command
    }

    /// `bash -c script`, in which `"$0"` is that binary.
    pub fn shell(script: &str) -> Command {
        let mut command = Command::new("bash");
        isolate(&mut command);
        command.args(["-c", script]);
        command.arg(Walrelay::command().get_program());
        command
    }

    /// The command that [`Walrelay::start`] runs. For a start that must fail, add `.fails()`.
    pub fn serve_command(&self) -> Command {
        let program = self.options.program.as_ref();
        let mut command = program.map_or_else(Walrelay::command, Command::new);
        isolate(&mut command);
        command
            .args(["serve", "--data-dir"])
            .arg(self.data_dir())
            .arg(format!("--listen=127.0.0.1:{}", self.port))
            .arg(format!("--metrics-listen=127.0.0.1:{}", self.metrics_port))
            .args(&self.options.args)
            .envs(self.options.env.iter().cloned());
        for (name, value) in &self.options.settings {
            command.args(["-c", &format!("{name}={value}")]);
        }
        command
    }

    /// Changes the command line of later starts.
    pub fn reconfigure(&mut self, change: impl FnOnce(WalrelayBuilder) -> WalrelayBuilder) {
        self.options = change(std::mem::take(&mut self.options));
    }

    /// A directory for the test's own files, which also holds the data directory.
    pub fn scratch(&self) -> &Path {
        self.dir.path()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.scratch().join("data")
    }

    /// Starts the server without waiting for it to listen.
    #[track_caller]
    pub fn spawn(&mut self) -> &mut Process {
        assert!(self.process.is_none(), "walrelay is already running");
        self.process.insert(self.serve_command().start())
    }

    #[track_caller]
    pub fn start(&mut self) {
        self.spawn().wait_until("it listened", |process| {
            let said = process.stdout();
            said.contains("listening on") && said.contains("metrics on")
        });
    }

    #[track_caller]
    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("walrelay is stopped")
    }

    /// Waits for the server to end, after a signal or on its own.
    #[track_caller]
    pub fn wait(&mut self) -> Output {
        let output = self.process().wait();
        self.earlier_log += &output.stderr;
        self.process = None;
        output
    }

    /// SIGTERM, which must end in exit status 0.
    #[track_caller]
    pub fn stop(&mut self) {
        self.process().signal(Signal::TERM);
        self.wait().ok();
    }

    /// `kill -9`.
    #[track_caller]
    pub fn kill(&mut self) {
        self.process().signal(Signal::KILL);
        self.wait();
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.start();
    }

    /// Standard error, over all runs.
    pub fn log(&self) -> String {
        let current = self.process.as_ref().map(Process::stderr);
        self.earlier_log.clone() + &current.unwrap_or_default()
    }

    /// The status and body of a GET on the metrics port.
    #[track_caller]
    pub fn http(&self, path: &str) -> (u16, String) {
        http_get(self.metrics_port, path).expect("an HTTP answer from walrelay")
    }

    #[track_caller]
    /// What `walrelay status --wide` prints.
    pub fn report(&self) -> String {
        let server = self.db("walrelay").conninfo();
        (Walrelay::command().args(["status", "--wide", "--server", &server])).ok()
    }

    pub fn metrics(&self) -> Metrics {
        let (status, body) = self.http("/metrics");
        assert_eq!(status, 200, "{body}");
        Metrics::parse(body)
    }
}

/// Keeps the user's own servers, passwords, certificates and buckets out of a test.
fn isolate(command: &mut Command) {
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if upper.starts_with("AWS_")
            || upper.starts_with("WALRELAY_ARCHIVE")
            || upper.ends_with("_PROXY")
        {
            command.env_remove(name);
        }
    }
    without_pg_variables(command)
        .env_remove("WALRELAY_UPSTREAM")
        .env_remove("WALRELAY_PEER")
        .env_remove("WALRELAY_SERVER")
        .env_remove("WALRELAY_USERS_FILE")
        .env("HOME", "/nonexistent");
}

impl Deref for Walrelay {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Drop for Walrelay {
    fn drop(&mut self) {
        let log = self.log();
        if let Some(at) = log.find("panicked at") {
            eprintln!("walrelay {:.2000}", &log[at..]);
            assert!(std::thread::panicking(), "walrelay panicked");
        }
    }
}
