//! Claims a data directory: creates it if need be, and refuses one that is in use or not ours.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use walrelay_proto::PgVersion;
use walrelay_proto::wal::Layout;

use crate::disk::{Dir, DirLock};
use crate::pgclient::Upstream;
use crate::receiver;
use crate::settings::{Settings, SharedSettings};
use crate::wal::{Log, Mode, Origin};

/// What a directory may hold although it has no log yet: what a file system or an interrupted
/// first start puts there.
const HARMLESS: [&str; 5] = [
    "lost+found",
    "control.tmp",
    "upstream",
    "upstream.tmp",
    "wal",
];

pub(super) fn lock(path: &Path) -> anyhow::Result<DirLock> {
    let missing: Vec<_> = path
        .ancestors()
        .take_while(|dir| !dir.as_os_str().is_empty() && !dir.exists())
        .collect();
    let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
    created.with_context(|| format!("could not create the data directory {path:?}"))?;
    for dir in missing {
        Dir::os(dir.join("..")).sync()?;
    }
    DirLock::try_acquire(path)?.with_context(|| {
        format!("the data directory {path:?} is locked: another walrelay is using it")
    })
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
            "{path:?} is not a walrelay data directory: it holds {name:?} and no control file; give a new or empty directory with --data-dir"
        );
        ensure!(
            name != "wal"
                || dir
                    .sub("wal")
                    .list()?
                    .iter()
                    .all(|file| file.contains(".history")),
            "{path:?} is not a walrelay data directory, or has lost its control file: it holds WAL, which is left as it is"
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
        return Ok(receiver::recall(dir, upstream)?);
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
