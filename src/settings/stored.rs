//! The stored form of what `ALTER SYSTEM` has set. A released version is frozen.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::disk::{Format, from_json, to_json};

/// Values by the settings' names.
type Altered = BTreeMap<String, String>;

pub(super) const ALTERED: Format<Altered> = Format {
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
