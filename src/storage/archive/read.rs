//! Reads an archive without a data directory, and without disturbing the server that writes it.
//!
//! That server deletes the objects which a new manifest no longer names. So an object counts as
//! missing only if the manifest still names it afterwards.

use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashSet;

use super::manifest::{Extent, Index, Manifest, Part};
use super::{ArchiveError, ArchiveResult, Store, in_parallel};
use crate::storage::disk::DiskError;
use crate::storage::wal;

/// How many manifests are tried, of a server that swaps them faster than they can be read.
const ATTEMPTS: usize = 10;

/// Runs `read` on the manifest, and again on a newer one if it misses an object.
fn on_manifest<T>(
    store: &dyn Store,
    mut read: impl FnMut(&Manifest, Extent) -> ArchiveResult<T>,
) -> ArchiveResult<T> {
    let (mut manifest, mut extent, mut version) = Manifest::require(store)?;
    for _ in 1..ATTEMPTS {
        let error = match read(&manifest, extent) {
            Err(error @ ArchiveError::Missing { .. }) => error,
            result => return result,
        };
        let before = version;
        (manifest, extent, version) = Manifest::require(store)?;
        if version == before {
            return Err(error);
        }
    }
    read(&manifest, extent)
}

fn index(store: &dyn Store, manifest: &Manifest) -> ArchiveResult<Index> {
    let pages = manifest.get_pages(store)?.into_iter();
    Ok(pages.flat_map(|(_, files)| files).collect())
}

/// The archived state's WAL and files. Fails unless this version can read its control file too.
pub(super) fn survey(store: &dyn Store) -> ArchiveResult<(Extent, Index)> {
    on_manifest(store, |manifest, extent| {
        wal::check_control(manifest.control.as_bytes())?;
        Ok((extent, index(store, manifest)?))
    })
}

#[derive(Debug)]
pub struct Verified {
    pub extent: Extent,
    pub files: u64,
    pub bytes: u64,
    /// The objects that are missing or damaged.
    pub faults: Vec<ArchiveError>,
}

/// Fetches and checks every object that the manifest names. `progress` is told the bytes done and
/// due.
pub fn verify(store: &dyn Store, progress: impl Fn(u64, u64) + Sync) -> ArchiveResult<Verified> {
    let (extent, files) = survey(store)?;
    let mut parts: Vec<(&str, &Part)> = Vec::new();
    // The files that are not sealed come first, since they are replaced soonest.
    for is_sealed in [false, true] {
        let chosen = files
            .iter()
            .filter(|(_, entry)| entry.sealed.is_some() == is_sealed);
        parts.extend(
            chosen.flat_map(|(path, entry)| entry.parts.iter().map(|part| (&**path, part))),
        );
    }
    let (bytes, done) = (
        parts.iter().map(|(_, part)| part.len).sum(),
        AtomicU64::new(0),
    );
    let checked = in_parallel(store.concurrency(), &parts, |(path, part)| {
        let fault = match part.get(store, path) {
            Err(error @ ArchiveError::Store(_)) => return Err(error),
            fetched => fetched.err().map(|error| (part.id, error)),
        };
        progress(done.fetch_add(part.len, Relaxed) + part.len, bytes);
        Ok(fault)
    })?;
    let mut faults: Vec<_> = checked.into_iter().flatten().collect();
    if !faults.is_empty() {
        let now = on_manifest(store, |manifest, _| index(store, manifest))?;
        let named: HashSet<_> = (now.values().flat_map(|entry| &entry.parts))
            .map(|part| part.id)
            .collect();
        faults.retain(|(id, _)| named.contains(id));
    }
    Ok(Verified {
        extent,
        files: files.len() as u64,
        bytes,
        faults: faults.into_iter().map(|(_, error)| error).collect(),
    })
}

/// Writes the WAL segment or timeline history that PostgreSQL calls `name` to what `create` gives
/// for `path`. Returns that, or `None` if the archive lacks the file. The segment that was still
/// growing counts only with `partial`, and is filled up with zeros.
pub fn read_wal<W: Write>(
    store: &dyn Store,
    name: &str,
    partial: bool,
    path: &Path,
    create: impl Fn(&Path) -> std::io::Result<W>,
) -> ArchiveResult<Option<W>> {
    let (file, failed) = (format!("{}/{name}", wal::DIRECTORY), |error| {
        DiskError::io("write file", path, error)
    });
    on_manifest(store, |manifest, _| {
        let page = manifest
            .page_of(&file)
            .map(|page| page.get(store))
            .transpose()?;
        let is_history = name.ends_with(".history");
        let entry = page.and_then(|(_, mut files)| files.remove(&file));
        let Some(entry) = entry.filter(|entry| entry.sealed.is_some() || is_history || partial)
        else {
            return Ok(None);
        };
        let mut out = create(path).map_err(failed)?;
        let get = |parts| {
            in_parallel(store.concurrency(), parts, |part: &Part| {
                part.get(store, &file)
            })
        };
        if is_history {
            let content = wal::history_content(name, &get(&entry.parts)?.concat())?;
            out.write_all(&content).map_err(failed)?;
            return Ok(Some(out));
        }
        for parts in entry.parts.chunks(2 * store.concurrency()) {
            (get(parts)?
                .iter()
                .try_for_each(|bytes| out.write_all(bytes)))
            .map_err(failed)?;
        }
        // So a standby's binary goes on working when a later release changes the control file.
        if entry.sealed.is_some() {
            return Ok(Some(out));
        }
        let size = wal::check_control(manifest.control.as_bytes())?
            .segment_size
            .bytes();
        let mut zeros = std::io::Read::take(std::io::repeat(0), size.saturating_sub(entry.len()));
        std::io::copy(&mut zeros, &mut out).map_err(failed)?;
        Ok(Some(out))
    })
}
