//! Runs `restore_command` for one file.
//!
//! As in PostgreSQL the command runs in the data directory, and `%p` is relative to that. So no
//! placeholder needs quoting. The command and its children end when the caller stops waiting.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use walrelay_wire::{PgError, PgResult, SqlState};

use crate::blocking::blocking;
use crate::node::Node;
use crate::storage::disk::{Dir, DiskResult, Open, OpenFile};

/// Where the command writes. It exists only while one runs, or after a crash during one.
const DIRECTORY: &str = "fetching";
const ERRORS_FILE: &str = "stderr";
/// How much of the end of the command's standard error is quoted.
const QUOTED_BYTES: u64 = 400;

/// A process group that is killed when this is dropped, unless its leader has ended.
struct Running(Option<Pid>);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

/// The archive's file `name`, open and already unlinked.
pub async fn fetch(node: &Node, name: &str) -> PgResult<OpenFile> {
    let settings = node.settings.get();
    let failed = |how: &str| {
        let message = format!("restore_command did not fetch {name}: {how}");
        PgError::new(SqlState::UNDEFINED_FILE, message)
    };
    let command = settings.restore_command.as_ref();
    let command = command.ok_or_else(|| failed("it is not set"))?;
    let (log, dir) = (&node.log, node.dir.clone());
    let (size, oldest) = (log.layout().segment_size, log.oldest());
    let oldest = size.file_name(log.history().timeline_at(oldest), oldest);
    let command = command.expand(name, &format!("{DIRECTORY}/{name}"), &oldest);

    let errors = blocking(move || {
        dir.remove_sub(DIRECTORY)?;
        dir.ensure_sub(DIRECTORY)?.open(ERRORS_FILE, Open::Create)
    });
    let errors = errors.await?;
    // A file, because a pipe would stay open in any daemon that the command starts.
    let stderr = errors.fd().map(|fd| fd.try_clone_to_owned()).transpose();
    let spawned = stderr.and_then(|stderr| {
        Command::new("/bin/sh")
            .args(["-c", &command])
            .current_dir(node.dir.path())
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(stderr.map_or_else(Stdio::null, Stdio::from))
            .spawn()
    });
    let mut child = spawned.map_err(|error| failed(&format!("could not run /bin/sh: {error}")))?;
    let mut running = Running(Some(Pid::from_child(&child)));
    let ending = blocking(move || child.wait());
    let status = match settings.wal_receiver_timeout {
        Some(limit) => tokio::time::timeout(limit, ending).await.ok(),
        None => Some(ending.await),
    };
    running.0.take_if(|_| status.is_some());
    drop(running);

    let (dir, file) = (node.dir.clone(), name.to_owned());
    let (file, said) = blocking(move || collect(&dir, &file, &errors)).await?;
    let how = match (status, file) {
        (Some(Ok(status)), Some(file)) if status.success() => return Ok(file),
        (Some(Ok(status)), _) => describe(status),
        (Some(Err(error)), _) => error.to_string(),
        (None, _) => "it did not end within wal_receiver_timeout".to_owned(),
    };
    Err(match said.is_empty() {
        true => failed(&how),
        false => failed(&format!("{how}, and said {said:?}")),
    })
}

fn describe(status: ExitStatus) -> String {
    match status.success() {
        true => "it succeeded without writing to %p".to_owned(),
        false => format!("it ended with {status}"),
    }
}

/// Opens what the command wrote, reads the end of what it said, and removes both.
fn collect(dir: &Dir, name: &str, errors: &OpenFile) -> DiskResult<(Option<OpenFile>, String)> {
    let file = match dir.sub(DIRECTORY).open(name, Open::Read) {
        Err(error) if error.is_not_found() => None,
        opened => Some(opened?),
    };
    let mut said = [0; QUOTED_BYTES as usize];
    let len = errors.read_at(&mut said, errors.size()?.saturating_sub(QUOTED_BYTES))?;
    dir.remove_sub(DIRECTORY)?;
    let said = String::from_utf8_lossy(&said[..len]);
    Ok((file, said.trim().to_owned()))
}
