//! Child processes: their output is kept, shown when a test fails, and they end when dropped.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tempfile::TempDir;

use crate::scratch::{process_group, scratch_dir};
use crate::wait::{DEADLINE, poll};

/// Ways to run a [`Command`]. Standard input is empty.
pub trait Run {
    fn start(&mut self) -> Process;

    /// Waits for the end, whatever the exit status.
    #[track_caller]
    fn run(&mut self) -> Output {
        self.start().wait()
    }

    /// Standard output of a command that must succeed.
    #[track_caller]
    fn ok(&mut self) -> String {
        self.run().ok()
    }

    /// Standard error of a command that must fail.
    #[track_caller]
    fn fails(&mut self) -> String {
        let output = self.run();
        assert!(!output.status.success(), "should have failed: {output:#?}");
        output.stderr
    }
}

impl Run for Command {
    fn start(&mut self) -> Process {
        let dir = scratch_dir();
        let capture = |name| File::create(dir.path().join(name)).expect("create an output file");
        let child = self
            .process_group(process_group())
            .stdin(Stdio::null())
            .stdout(capture("stdout"))
            .stderr(capture("stderr"))
            .spawn()
            .unwrap_or_else(|error| panic!("could not start {self:?}: {error}"));
        let program = Path::new(self.get_program())
            .file_name()
            .unwrap_or_default();
        let name = format!("{} [{}]", program.display(), child.id());
        Process { name, child, dir }
    }
}

#[derive(Debug)]
pub struct Output {
    pub name: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Standard output, if the process succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        let Output {
            name,
            status,
            stdout,
            stderr,
        } = self;
        assert!(
            status.success(),
            "{name}: {status}\n{}\n{}",
            tail(&stdout),
            tail(&stderr)
        );
        stdout
    }
}

pub struct Process {
    name: String,
    child: Child,
    dir: TempDir,
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    fn captured(&self, name: &str) -> String {
        let bytes = fs::read(self.dir.path().join(name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn stdout(&self) -> String {
        self.captured("stdout")
    }

    pub fn stderr(&self) -> String {
        self.captured("stderr")
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("ask for a child's status")
    }

    pub fn is_running(&mut self) -> bool {
        self.status().is_none()
    }

    /// Does nothing once the process has ended.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), signal).expect("signal a child");
        }
    }

    #[track_caller]
    pub fn wait(&mut self) -> Output {
        self.wait_within(DEADLINE)
    }

    #[track_caller]
    pub fn wait_within(&mut self, limit: Duration) -> Output {
        let Some(status) = poll(limit, || self.status()) else {
            panic!("gave up waiting for {} to end", self.name);
        };
        Output {
            name: self.name.clone(),
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    /// Sends a signal and waits for the end.
    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> Output {
        self.signal(signal);
        self.wait()
    }

    /// Like [`crate::wait_until`], but fails at once if the process ends first.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut holds: impl FnMut(&Process) -> bool) {
        let held = poll(DEADLINE, || {
            let ended = !self.is_running();
            let held = holds(self);
            (held || ended).then_some(held)
        });
        match held {
            Some(true) => {}
            Some(false) => panic!("{} ended before {what}", self.name),
            None => panic!("gave up waiting for {what} from {}", self.name),
        }
    }

    /// Waits for `text` on standard output or standard error.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        self.wait_until(&format!("{text:?}"), |process| {
            process.stdout().contains(text) || process.stderr().contains(text)
        });
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let (out, err) = (tail(&self.stdout()), tail(&self.stderr()));
            eprintln!("---- last output of {} ----\n{out}{err}", self.name);
        }
    }
}

fn tail(text: &str) -> String {
    let skipped = text.lines().count().saturating_sub(25);
    let lines = text.lines().skip(skipped);
    lines.map(|line| format!("{line:.400}\n")).collect()
}
