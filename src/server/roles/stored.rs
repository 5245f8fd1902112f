//! The file `roles`: what the upstream last said about each account. It holds no secret.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::auth::standing::{Bar, Standing};
use crate::storage::disk::{Dir, DiskResult, Format, from_json, to_json};

pub type Standings = BTreeMap<String, Standing>;

pub const FILE: &str = "roles";
const FORMAT: Format<Standings> = Format {
    kind: "roles",
    read: &[from_json::<RolesV1, _>],
    write: to_json::<RolesV1, _>,
};

/// Does blocking I/O.
pub fn load(dir: &Dir) -> DiskResult<Standings> {
    Ok(dir.load(FILE, FORMAT)?.unwrap_or_default())
}

/// Makes the file durable as it is, or creates it empty.
pub fn ensure_stored(dir: &Dir) -> DiskResult<()> {
    store(dir, &load(dir)?)
}

pub fn store(dir: &Dir, standings: &Standings) -> DiskResult<()> {
    dir.store(FILE, FORMAT, standings)
}

#[derive(Serialize, Deserialize)]
struct RolesV1(BTreeMap<String, StandingV1>);

#[derive(Serialize, Deserialize)]
struct StandingV1 {
    entry: String,
    role_existed: bool,
    password_was_same: bool,
    password_retired: bool,
    bar: Option<BarV1>,
    valid_until: Option<i64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum BarV1 {
    NoLogin,
    Dropped,
    Password,
}

impl From<RolesV1> for Standings {
    fn from(frozen: RolesV1) -> Standings {
        let thaw = |one: StandingV1| Standing {
            entry: one.entry,
            role_existed: one.role_existed,
            password_was_same: one.password_was_same,
            password_retired: one.password_retired,
            bar: one.bar.map(|bar| match bar {
                BarV1::NoLogin => Bar::NoLogin,
                BarV1::Dropped => Bar::Dropped,
                BarV1::Password => Bar::Password,
            }),
            valid_until: one.valid_until,
        };
        (frozen.0.into_iter().map(|(name, one)| (name, thaw(one)))).collect()
    }
}

impl From<&Standings> for RolesV1 {
    fn from(live: &Standings) -> RolesV1 {
        let freeze = |one: &Standing| StandingV1 {
            entry: one.entry.clone(),
            role_existed: one.role_existed,
            password_was_same: one.password_was_same,
            password_retired: one.password_retired,
            bar: one.bar.map(|bar| match bar {
                Bar::NoLogin => BarV1::NoLogin,
                Bar::Dropped => BarV1::Dropped,
                Bar::Password => BarV1::Password,
            }),
            valid_until: one.valid_until,
        };
        RolesV1((live.iter().map(|(name, one)| (name.clone(), freeze(one)))).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1() {
        for (word, bar) in [
            ("\"nologin\"", Some(Bar::NoLogin)),
            ("\"dropped\"", Some(Bar::Dropped)),
            ("\"password\"", Some(Bar::Password)),
            ("null", None),
        ] {
            let json = format!(
                r#"{{"a":{{"entry":"salt","role_existed":true,"password_was_same":false,"password_retired":true,"bar":{word},"valid_until":9}}}}"#
            );
            assert_eq!(FORMAT.pinned_json(1, &json)["a"].bar, bar);
        }
    }
}
