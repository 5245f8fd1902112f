//! The decoder's files while no decoder runs: whether they are all there, and whole.
//!
//! Each function takes the data directory, and blocks.

use walrelay_proto::{Lsn, Oid, PgResult};

use super::state::{self, Coverage, DIRECTORY, State, catalog_name, log_name};
use super::stored::STATE;
use crate::catalog::Catalog;
use crate::changelog::{self, Bounds, Hole, Mark};
use crate::disk::{Dir, DiskResult};
use crate::wal::{Log, Mode};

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

/// Reads all the files, and changes nothing. For each database it gives the number of entries in
/// its change log, or what is wrong with that or with its catalog history.
pub fn verify(data: &Dir) -> PgResult<Vec<(Oid, PgResult<u64>)>> {
    let dir = data.sub(DIRECTORY);
    let has_catalogs = matches!(Log::identify(data)?, Some((Mode::Relay, _)));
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
