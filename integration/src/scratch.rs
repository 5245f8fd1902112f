//! Directories, ports and the process group that belong to this test binary.
//!
//! A watchdog shell leads the group. It waits for this process to end, even by `kill -9`, then
//! ends the group and removes the directories. So a server may live in a `static`.

use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex};

use tempfile::TempDir;

const WATCHDOG: &str =
    r#"trap '' QUIT; read _; kill -s QUIT 0; sleep 1; rm -rf "$1" "$2"; kill -s KILL 0"#;

struct Roots {
    memory: PathBuf,
    disk: PathBuf,
    watchdog: Child,
}

static ROOTS: LazyLock<Roots> = LazyLock::new(|| {
    let memory = dir_in(&memory_parent()).keep();
    let disk = dir_in(&std::env::temp_dir()).keep();
    let watchdog = Command::new("sh")
        .args(["-c", WATCHDOG, "watchdog"])
        .args([&memory, &disk])
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .expect("start the watchdog");
    Roots {
        memory,
        disk,
        watchdog,
    }
});

/// A file system in memory if there is a roomy one.
pub(crate) fn memory_parent() -> PathBuf {
    match rustix::fs::statvfs("/dev/shm") {
        Ok(space) if space.f_bavail * space.f_frsize > 4 << 30 => "/dev/shm".into(),
        _ => std::env::temp_dir(),
    }
}

/// Others may enter it, since PostgreSQL runs as another user when the tests run as root.
fn dir_in(parent: &Path) -> TempDir {
    let dir = TempDir::with_prefix_in("walrelay-", parent).expect("create a directory");
    fs::set_permissions(&dir, Permissions::from_mode(0o755)).expect("open up a directory");
    dir
}

pub(crate) fn process_group() -> i32 {
    ROOTS.watchdog.id() as i32
}

/// An empty directory, in memory where possible.
pub fn scratch_dir() -> TempDir {
    dir_in(&ROOTS.memory)
}

/// An empty directory under `TMPDIR`, where an fsync is real.
pub fn disk_dir() -> TempDir {
    dir_in(&ROOTS.disk)
}

/// A loopback port that stays this process's, so that a server can restart on it.
///
/// It lies below the ports that the kernel hands out, and other test binaries keep off it because
/// the UDP port of the same number stays bound.
pub fn free_port() -> u16 {
    static CLAIMS: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());
    for _ in 0..10_000 {
        let address = (Ipv4Addr::LOCALHOST, fastrand::u16(12_000..32_000));
        if let Ok(claim) = UdpSocket::bind(address)
            && TcpListener::bind(address).is_ok()
        {
            CLAIMS.lock().unwrap().push(claim);
            return address.1;
        }
    }
    panic!("no loopback port is free");
}

/// Every file below `dir`, sorted.
pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let below = |path: PathBuf| {
        if path.is_dir() {
            files_under(&path)
        } else {
            vec![path]
        }
    };
    let mut files: Vec<_> = entries.flat_map(|entry| below(entry.path())).collect();
    files.sort();
    files
}
