//! The file that holds what `ALTER SYSTEM` has set. A released version is frozen.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use walrelay_wire::PgResult;

use super::disk::{Dir, DiskError, DiskResult, Format, from_json, to_json};
use crate::settings::{Altered, AlteredStore};

pub const ALTERED_FILE: &str = "settings";

/// Makes the file exist durably. Does blocking I/O.
pub fn ensure_stored(dir: &Dir) -> DiskResult<()> {
    dir.ensure(ALTERED_FILE, ALTERED, &Altered::new())
}

impl AlteredStore for Dir {
    fn read_at_start(&self) -> PgResult<Altered> {
        Ok(self.load(ALTERED_FILE, ALTERED)?.unwrap_or_default())
    }

    fn read(&self) -> PgResult<Altered> {
        let missing = || DiskError::Missing {
            path: self.join(ALTERED_FILE),
            remedy: "put it back, or run ALTER SYSTEM RESET ALL",
        };
        Ok(self.load(ALTERED_FILE, ALTERED)?.ok_or_else(missing)?)
    }

    fn write(&self, altered: &Altered) -> PgResult<()> {
        Ok(self.store(ALTERED_FILE, ALTERED, altered)?)
    }
}

const ALTERED: Format<Altered> = Format {
    kind: "settings",
    read: &[from_json::<AlteredV1, _>],
    write: to_json::<AlteredV1, _>,
};

#[derive(Serialize, Deserialize)]
struct AlteredV1(BTreeMap<String, String>);

impl From<AlteredV1> for Altered {
    fn from(stored: AlteredV1) -> Altered {
        stored.0
    }
}

impl From<&Altered> for AlteredV1 {
    fn from(live: &Altered) -> AlteredV1 {
        AlteredV1(live.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_version_1() {
        let altered = ALTERED.pinned("walrelay settings 1 a8739926", r#"{"wal_keep_size":"3MB"}"#);
        assert_eq!(altered, [("wal_keep_size".into(), "3MB".into())].into());
    }
}
