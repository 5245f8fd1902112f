//! Makes a data directory from an archive.
//!
//! Only the index and the files that are not sealed are fetched. All others are away from the start.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use super::lease::Lease;
use super::manifest::{Extent, INDEX, Index};
use super::tier::DIRECTORY;
use super::{ArchiveError, ArchiveResult, Store, Tier, read};
use crate::storage::disk::{Dir, Disk, DiskResult};
use crate::storage::wal;

/// Marks a directory whose restore has not finished. No server starts from it, and the next restore
/// may empty it.
pub const RESTORING_FILE: &str = "restoring";
/// What a new file system has, and what writing the mark can leave.
const HARMLESS: [&str; 2] = ["lost+found", "restoring.tmp"];

/// Takes the archive over, and fills the directory at `path`, which must be empty. The caller
/// removes [`RESTORING_FILE`] when it has finished too. `writer` is a random number, and
/// `progress` is told the bytes done and due.
pub fn restore(
    disk: Arc<dyn Disk>,
    path: &Path,
    store: Arc<dyn Store>,
    writer: u64,
    progress: impl Fn(u64, u64),
) -> ArchiveResult<(Tier, Extent)> {
    let local = Dir::new(disk.clone(), path);
    let mut names = local.list()?;
    names.retain(|name| !HARMLESS.contains(&&**name));
    let is_unfinished = names.iter().any(|name| name == RESTORING_FILE);
    if let Some(name) = names.first().filter(|_| !is_unfinished) {
        return Err(ArchiveError::Refused(format!(
            "\"{}\" is not empty: it holds {name:?}. Give a new or empty directory",
            path.display()
        )));
    }
    // A server that still runs must not lose its archive to a restore that cannot read the index.
    read::survey(&*store)?;
    let manifest = Lease::new(writer).seize(&*store)?;
    let pages = manifest.get_pages(&*store)?;
    local.replace(RESTORING_FILE, b"")?;
    names.retain(|name| name != RESTORING_FILE);
    names
        .iter()
        .try_for_each(|name| remove_tree(&local, name))?;
    local.sync()?;

    let (own, mut index) = (local.ensure_sub(DIRECTORY)?, Index::new());
    for (page, (bytes, files)) in manifest.pages.iter().zip(pages) {
        own.replace(&page.part.id.name(INDEX), &bytes)?;
        index.extend(files);
    }
    let parents = index
        .keys()
        .filter_map(|path| Some(path.rsplit_once('/')?.0));
    for directory in BTreeSet::from_iter(parents.chain([wal::DIRECTORY])) {
        (directory.split('/')).try_fold(local.clone(), |dir, name| dir.ensure_sub(name))?;
    }
    let tier = Tier::open(disk.clone(), path, store.clone())?;
    index.retain(|_, entry| entry.sealed.is_none());
    let due = index.values().map(|entry| entry.len()).sum();
    let done = std::cell::Cell::new(0);
    for (path, entry) in &index {
        tier.download(path, entry, &|bytes| {
            done.update(|done| done + bytes);
            progress(done.get(), due);
        })?;
    }
    tier.update(|record| {
        (record.manifest, record.writers) = (manifest.clone(), vec![writer]);
        (record.url, record.trails) = (store.url(), true);
    })?;
    let tier = Tier::open(disk, path, store)?;
    wal::restore_control(&tier.dir(), manifest.control.as_bytes())?;
    Ok((
        tier,
        manifest.extent.expect("only an archived state is seized"),
    ))
}

fn remove_tree(dir: &Dir, name: &str) -> DiskResult<()> {
    let sub = dir.sub(name);
    let Ok(names) = sub.list() else {
        return dir.remove(name);
    };
    names.iter().try_for_each(|name| remove_tree(&sub, name))?;
    dir.remove_sub(name)
}
