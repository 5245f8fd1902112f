//! The file that holds the output limit while there is one. A released version is frozen.

use serde::{Deserialize, Serialize};
use walrelay_wire::Lsn;

use super::Gate;
use crate::storage::disk::{Dir, DiskResult, Format, from_json, to_json};

pub const LIMIT_FILE: &str = "released";

const LIMIT: Format<Lsn> = Format {
    kind: "released",
    read: &[from_json::<ReleasedV1, _>],
    write: to_json::<ReleasedV1, _>,
};

/// Reads the stored output limit. Does blocking I/O.
pub fn stored_limit(dir: &Dir) -> DiskResult<Option<Lsn>> {
    dir.load(LIMIT_FILE, LIMIT)
}

impl Gate {
    pub(super) fn store(&self, limit: Lsn) -> DiskResult<()> {
        self.0.dir.store(LIMIT_FILE, LIMIT, &limit)?;
        self.0.log.expect_files(&[LIMIT_FILE])
    }

    pub(super) fn remove_stored(&self) -> DiskResult<()> {
        self.0.log.forget_file(LIMIT_FILE)?;
        self.0.dir.remove(LIMIT_FILE)?;
        self.0.dir.sync()
    }
}

#[derive(Serialize, Deserialize)]
struct ReleasedV1(u64);

impl From<ReleasedV1> for Lsn {
    fn from(stored: ReleasedV1) -> Lsn {
        Lsn(stored.0)
    }
}

impl From<&Lsn> for ReleasedV1 {
    fn from(limit: &Lsn) -> ReleasedV1 {
        ReleasedV1(limit.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn released_version_1() {
        let limit = LIMIT.pinned("walrelay released 1 21124c53", "0");
        assert_eq!(limit, Lsn(0));
    }
}
