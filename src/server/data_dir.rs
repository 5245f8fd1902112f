//! Claims a data directory: creates it if need be, and refuses one that is in use or not ours.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use walrelay_wal::Layout;
use walrelay_wire::PgVersion;

use crate::pgclient::Upstream;
use crate::settings::{Settings, SharedSettings};
use crate::source::receiver;
use crate::storage::disk::{Dir, DirLock, Disk, OsDisk};
use crate::storage::wal::{Log, Mode, Origin};

/// What a directory may hold although it has no log yet: what a file system or an interrupted
/// first start puts there.
const HARMLESS: [&str; 5] = [
    "lost+found",
    "control.tmp",
    "upstream",
    "upstream.tmp",
    "wal",
];

/// Creates the directory if need be, and holds it for this process.
pub fn lock(path: &Path) -> anyhow::Result<DirLock> {
    create(&OsDisk, path)
        .with_context(|| format!("could not create the data directory {path:?}"))?;
    DirLock::try_acquire(path)?.with_context(|| {
        format!("the data directory {path:?} is locked: another walrelay is using it")
    })
}

/// Makes `path` and its missing ancestors exist durably.
fn create(disk: &dyn Disk, path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| *parent != Path::new(""));
    let created = match (disk.create_dir(path), parent) {
        (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => {
            create(disk, parent)?;
            disk.create_dir(path)
        }
        (created, _) => created,
    };
    let sync = || disk.sync_dir(parent.unwrap_or(Path::new(".")));
    match created {
        // Its creator may not have synced it. A failure is ignored, since we may lack the right to
        // open its parent.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => sync().or(Ok(())),
        created => created.and_then(|()| sync()),
    }
}

/// The layout of the log in `dir`, which must be of this mode, or `None` if one may be created.
fn inspect(dir: &Dir, mode: Mode, settings: &Settings) -> anyhow::Result<Option<Layout>> {
    let path = dir.path();
    match Log::identify(dir)? {
        Some((found, layout)) if found == mode => return Ok(Some(layout)),
        Some((Mode::Primary, _)) => bail!(
            "the data directory {path:?} is a primary's: give a relay one of its own with --data-dir"
        ),
        Some((Mode::Relay, _)) => bail!(
            "the data directory {path:?} is a relay's: start it with --upstream, or give another --data-dir"
        ),
        None => {}
    }
    let configured = [
        &settings.users_file,
        &settings.ssl_cert_file,
        &settings.ssl_key_file,
    ];
    let configured: Vec<_> = configured
        .into_iter()
        .flatten()
        .filter_map(|file| file.canonicalize().ok())
        .collect();
    for name in dir.list()? {
        let is_configured = dir
            .join(&name)
            .canonicalize()
            .is_ok_and(|file| configured.contains(&file));
        ensure!(
            HARMLESS.contains(&name.as_str()) || is_configured,
            "{path:?} is not a walrelay data directory: it holds {name:?} and no control file; give a new or empty directory with --data-dir, or if the control file was lost, put it back"
        );
        ensure!(
            name != "wal"
                || dir
                    .sub("wal")
                    .list()?
                    .iter()
                    .all(|file| file.contains(".history")),
            "{path:?} is not a walrelay data directory, or has lost its control file: it holds WAL, which is left as it is; put the control file back, or give another --data-dir"
        );
    }
    Ok(None)
}

/// Creates a relay's log unless there is one. Only that needs the upstream, and waits for it.
pub(super) async fn prepare_relay(
    dir: &Dir,
    upstream: &Upstream,
    settings: &SharedSettings,
) -> anyhow::Result<()> {
    if inspect(dir, Mode::Relay, &settings.get())?.is_some() {
        return Ok(receiver::recall(dir, upstream, settings)?);
    }
    receiver::create(dir, upstream, settings).await?;
    tracing::info!(path = ?dir.path(), "created a data directory");
    Ok(())
}

/// Creates a primary's log, unless there is one.
pub(super) fn prepare_primary(
    dir: &Dir,
    version: Option<PgVersion>,
    settings: &Settings,
) -> anyhow::Result<()> {
    if let Some(layout) = inspect(dir, Mode::Primary, settings)? {
        let (path, found) = (dir.path(), layout.version);
        ensure!(
            version.is_none_or(|version| version == found),
            "the data directory {path:?} holds PostgreSQL {found}'s WAL, and --pg-version cannot change that"
        );
        return Ok(());
    }
    // As in PostgreSQL the identifier begins with the time of creation, which tools display.
    let seconds = SystemTime::now()
        .duration_since(SystemTime::UNIX_EPOCH)?
        .as_secs();
    let layout = Layout {
        version: version.unwrap_or(PgVersion::V15),
        system_id: seconds << 32 | u64::from(getrandom::u32()?),
        segment_size: settings
            .wal_segment_size
            .try_into()
            .map_err(anyhow::Error::msg)?,
    };
    Log::create(dir, &Origin::primary(layout))?;
    tracing::info!(path = ?dir.path(), version = %layout.version, "created a data directory");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;
    use std::sync::Arc;

    use parking_lot::Mutex;

    use super::*;
    use crate::storage::disk::{File, Open, Space};

    /// Knows only directories, and for each whether its name is durable.
    struct Directories(Mutex<Vec<(PathBuf, bool)>>);

    impl Disk for Directories {
        fn create_dir(&self, path: &Path) -> io::Result<()> {
            let mut all = self.0.lock();
            let exists = |path: &Path| all.iter().any(|(known, _)| known == path);
            if exists(path) {
                return Err(ErrorKind::AlreadyExists.into());
            }
            if !path.parent().is_some_and(exists) {
                return Err(ErrorKind::NotFound.into());
            }
            all.push((path.into(), false));
            Ok(())
        }

        fn sync_dir(&self, path: &Path) -> io::Result<()> {
            for (known, durable) in self.0.lock().iter_mut() {
                *durable |= known.parent() == Some(path);
            }
            Ok(())
        }

        fn open(&self, _: &Path, _: Open) -> io::Result<Arc<dyn File>> {
            Err(ErrorKind::Unsupported.into())
        }

        fn rename(&self, _: &Path, _: &Path) -> io::Result<()> {
            Err(ErrorKind::Unsupported.into())
        }

        fn remove_file(&self, _: &Path) -> io::Result<()> {
            Err(ErrorKind::Unsupported.into())
        }

        fn remove_dir(&self, _: &Path) -> io::Result<()> {
            Err(ErrorKind::Unsupported.into())
        }

        fn list(&self, _: &Path) -> io::Result<Vec<String>> {
            Err(ErrorKind::Unsupported.into())
        }

        fn space(&self, _: &Path) -> io::Result<Space> {
            Err(ErrorKind::Unsupported.into())
        }
    }

    #[test]
    fn every_directory_on_the_way_becomes_durable_whoever_made_it() {
        let disk = Directories(Mutex::new(vec![
            ("/".into(), true),
            ("/made".into(), false),
        ]));
        let durable = || -> Vec<bool> { disk.0.lock().iter().map(|dir| dir.1).collect() };
        create(&disk, Path::new("/made")).unwrap();
        assert_eq!(durable(), [true; 2]);
        create(&disk, Path::new("/made/a/b/data")).unwrap();
        assert_eq!(durable(), [true; 5]);
    }
}
