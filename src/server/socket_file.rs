//! The Unix sockets of `unix_socket_directories`, named as PostgreSQL's clients expect.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::Context;
use tokio::net::{UnixListener, UnixSocket, UnixStream};

use super::listener::BACKLOG;
use crate::settings::Settings;

/// Removes the socket's file when it is dropped.
pub(super) struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

pub(super) async fn bind_all(
    settings: &Settings,
    port: u16,
) -> anyhow::Result<(Vec<UnixListener>, Vec<SocketFile>)> {
    let mut bound = (Vec::new(), Vec::new());
    for directory in &settings.unix_socket_directories {
        let path = directory.join(format!(".s.PGSQL.{port}"));
        bound.extend([bind(&path, settings).await.with_context(|| {
            let path = path.display();
            format!("could not listen on {path} (unix_socket_directories)")
        })?]);
    }
    Ok(bound)
}

async fn bind(path: &Path, settings: &Settings) -> anyhow::Result<(UnixListener, SocketFile)> {
    remove_if_stale(path).await?;
    let socket = UnixSocket::new_stream()?;
    socket.bind(path)?;
    let file = SocketFile(path.to_owned());
    // Nobody can connect before `listen`, so nobody gets in under the default mode.
    if let Some(group) = &settings.unix_socket_group {
        let named = || Some(uzers::get_group_by_name(group)?.gid());
        let id = (group.parse().ok().or_else(named))
            .with_context(|| format!("group \"{group}\" does not exist"))?;
        chown(path, None, Some(id)).context("could not apply unix_socket_group")?;
    }
    fs::set_permissions(
        path,
        Permissions::from_mode(settings.unix_socket_permissions),
    )?;
    Ok((socket.listen(BACKLOG)?, file))
}

/// Removes the socket that a killed server left, but not a running server's, nor any other file.
async fn remove_if_stale(path: &Path) -> anyhow::Result<()> {
    let Ok(found) = path.symlink_metadata() else {
        return Ok(());
    };
    anyhow::ensure!(
        found.file_type().is_socket(),
        "a file that is not a socket has that name"
    );
    match UnixStream::connect(path).await {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
            Ok(fs::remove_file(path)?)
        }
        Err(error) => Err(error).context("another server may be listening there"),
        Ok(_) => anyhow::bail!("another server is listening there"),
    }
}
