//! The stored form of a primary's databases. A released version is frozen.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use walrelay_wire::Oid;

use super::List;
use crate::storage::disk::{Format, from_json, to_json};

pub(super) const DATABASES: Format<List> = Format {
    kind: "databases",
    read: &[from_json::<DatabasesV1, _>],
    write: to_json::<DatabasesV1, _>,
};

#[derive(Serialize, Deserialize)]
struct DatabasesV1 {
    oids: BTreeMap<String, Oid>,
    next: Oid,
}

impl From<DatabasesV1> for List {
    fn from(DatabasesV1 { oids, next }: DatabasesV1) -> List {
        List { oids, next }
    }
}

impl From<&List> for DatabasesV1 {
    fn from(live: &List) -> DatabasesV1 {
        let List { oids, next } = live.clone();
        DatabasesV1 { oids, next }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn databases_version_1() {
        let list = DATABASES.pinned(
            "walrelay databases 1 ac005ac0",
            r#"{"oids":{"postgres":5,"shop":16384,"walrelay":6},"next":16385}"#,
        );
        assert_eq!(list.oids.len(), 3);
        assert_eq!((list.oids["shop"], list.next), (Oid(16384), Oid(16385)));
    }
}
