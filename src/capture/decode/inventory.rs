//! The decoder's files while no decoder runs: whether they are all there, and whole.
//!
//! Each function takes the data directory, and blocks.

use std::path::PathBuf;

use walrelay_wire::{Lsn, Oid, PgResult};

use super::state::{self, Coverage, DIRECTORY, State, catalog_name, log_name};
use super::stored::STATE;
use crate::capture::catalog::Catalog;
use crate::storage::archive::Snapshot;
use crate::storage::changelog::{self, Bounds, Hole, Mark};
use crate::storage::disk::{Dir, DiskError, DiskResult};
use crate::storage::wal::{Log, Mode};

/// Makes the state file exist durably.
pub fn ensure_stored(data: &Dir) -> DiskResult<()> {
    (data.ensure_sub(DIRECTORY)?).ensure(state::FILE, STATE, &State::default())
}

/// Gives a database whose change log is lost a directory to go on in.
pub fn ensure_log_directory(data: &Dir, database: Oid) -> DiskResult<()> {
    data.sub(DIRECTORY).ensure_sub(&log_name(database))?;
    Ok(())
}

pub fn has_change_logs(data: &Dir) -> DiskResult<bool> {
    state::has_databases(&data.sub(DIRECTORY))
}

/// How far the WAL had been decoded at the last checkpoint.
pub fn decoded(data: &Dir) -> DiskResult<Lsn> {
    Ok(State::load(&data.sub(DIRECTORY))?.decoded())
}

/// What each database's change log has lost, from the position that is `needed` of it on.
pub fn holes(data: &Dir, needed: impl Fn(Oid) -> Option<Lsn>) -> DiskResult<Vec<(Oid, Hole)>> {
    let dir = data.sub(DIRECTORY);
    let state = State::load(&dir)?;
    let decoded = state.decoded();
    let mut holes = Vec::new();
    for &(Coverage { database, from, .. }, mark) in &state.databases {
        let bounds = Bounds {
            oldest: state.oldest.get(&database).copied().unwrap_or(from),
            mark,
            decoded,
        };
        let found = changelog::holes(&dir.sub(&log_name(database)), bounds, needed(database))?;
        holes.extend(found.into_iter().map(|hole| (database, hole)));
    }
    Ok(holes)
}

/// For each database whose catalog history has lost files, the first of them.
pub fn lost_catalog_files(data: &Dir) -> DiskResult<Vec<(Oid, PathBuf)>> {
    let (dir, is_relay) = (data.sub(DIRECTORY), is_relay(data)?);
    let mut lost = Vec::new();
    for (coverage, _) in State::load(&dir)?.databases {
        if is_relay && !coverage.is_lost() {
            let path = lost_catalog_file(dir.sub(&catalog_name(coverage.database)))?;
            lost.extend(path.map(|path| (coverage.database, path)));
        }
    }
    Ok(lost)
}

fn lost_catalog_file(history: Dir) -> DiskResult<Option<PathBuf>> {
    match Catalog::check_files(history) {
        Err(DiskError::Missing { path, .. }) => Ok(Some(path)),
        checked => checked.map(|()| None),
    }
}

/// Puts an empty file in the place of each that a catalog history has lost. The decoder finds it
/// damaged, which stops only that database's slots.
pub fn give_up_catalog(data: &Dir, database: Oid) -> DiskResult<()> {
    let history = data.sub(DIRECTORY).ensure_sub(&catalog_name(database))?;
    while let Some(path) = lost_catalog_file(history.clone())? {
        history.replace(&path.file_name().unwrap_or_default().to_string_lossy(), &[])?;
    }
    Ok(())
}

/// Adds the last checkpoint's files to `snapshot`. The decoder must be between two steps, with no
/// checkpoint under way.
pub fn add_to(snapshot: &mut Snapshot, data: &Dir) -> DiskResult<()> {
    let (dir, is_relay) = (data.sub(DIRECTORY), is_relay(data)?);
    let state = State::load(&dir)?;
    for (coverage, mark) in &state.databases {
        let name = log_name(coverage.database);
        let log = (&dir.sub(&name), &*format!("{DIRECTORY}/{name}"));
        changelog::add_to(snapshot, log, *mark, state.decoded())?;
        if is_relay && !coverage.is_lost() {
            let name = catalog_name(coverage.database);
            for file in dir
                .sub(&name)
                .list()?
                .iter()
                .filter(|file| !file.ends_with(".tmp"))
            {
                snapshot.add_file(&format!("{DIRECTORY}/{name}/{file}"))?;
            }
        }
    }
    Ok(())
}

fn is_relay(data: &Dir) -> DiskResult<bool> {
    Ok(matches!(Log::identify(data)?, Some((Mode::Relay, _))))
}

/// Reads all the files, and changes nothing. For each database it gives the number of entries in
/// its change log, or what is wrong with that or with its catalog history.
pub fn verify(data: &Dir) -> PgResult<Vec<(Oid, PgResult<u64>)>> {
    let dir = data.sub(DIRECTORY);
    let has_catalogs = is_relay(data)?;
    let check = |(coverage, mark): (Coverage, Mark)| {
        let database = coverage.database;
        let mut checked = changelog::verify(&dir.sub(&log_name(database)), mark);
        if has_catalogs && !coverage.is_lost() {
            checked = Catalog::verify(dir.sub(&catalog_name(database))).and(checked);
        }
        (database, checked)
    };
    let databases = State::load(&dir)?.databases;
    Ok(databases.into_iter().map(check).collect())
}
