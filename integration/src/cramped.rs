//! A server on a small file system of its own.

use std::fs;
use std::io::Write;
use std::ops::Deref;
use std::process::Command;

use crate::{Process, Run, Signal, Walrelay, WalrelayBuilder, wait_eq};

/// A server whose data directory is on a small file system, which outlasts its restarts.
pub struct Cramped {
    pub process: Process,
    pub server: Walrelay,
    /// Keeps the mount's namespace alive.
    mounter: Process,
}

impl Cramped {
    pub fn start(builder: WalrelayBuilder, megabytes: u32) -> Cramped {
        let server = builder.create();
        let script = format!(
            r#"mount -t tmpfs -o size={megabytes}m none "$0" && echo mounted && exec sleep 900"#
        );
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", &script]);
        let mut mounter = command.arg(server.scratch()).start();
        mounter.wait_for_output("mounted");
        Cramped {
            process: Cramped::serve(&server, &mounter),
            server,
            mounter,
        }
    }

    fn serve(server: &Walrelay, mounter: &Process) -> Process {
        let (serve, mut command) = (server.serve_command(), Command::new("nsenter"));
        command
            .args(["--user", "--mount", "--preserve-credentials"])
            .arg(format!("--target={}", mounter.pid()))
            .arg(serve.get_program());
        for (name, value) in serve.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let mut process = command.args(serve.get_args()).start();
        process.wait_for_output("metrics on");
        process
    }

    pub fn kill(&mut self) {
        self.process.stop(Signal::KILL);
    }

    pub fn start_again(&mut self) {
        self.process = Cramped::serve(&self.server, &self.mounter);
    }

    pub fn path(&self, name: &str) -> String {
        let (pid, mount) = (self.mounter.pid(), self.scratch().display());
        format!("/proc/{pid}/root{mount}/{name}")
    }

    /// Takes all the free space but `leave` bytes, as another program might.
    pub fn fill(&self, leave: u64) {
        let mut options = fs::OpenOptions::new();
        let path = self.path("ballast");
        let mut file = options.create(true).append(true).open(path).unwrap();
        while file.write_all(&[0; 4096]).is_ok() {}
        file.set_len(file.metadata().unwrap().len() - leave)
            .unwrap();
    }

    /// Waits until the metric, `walrelay status` and the log all say why the server waits.
    #[track_caller]
    pub fn waits_for(&mut self, cause: &str, reason: &str) {
        let labels = [("cause", cause)];
        wait_eq(Some(1.0), || {
            self.metrics().get("walrelay_disk_wait", &labels)
        });
        let status = self.report();
        assert!(status.contains(reason), "{status}");
        self.process.wait_for_output(reason);
    }
}

impl Deref for Cramped {
    type Target = Walrelay;

    fn deref(&self) -> &Walrelay {
        &self.server
    }
}
