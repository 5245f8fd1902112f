//! The stored form of what a relay remembers of its upstream. A released version is frozen.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::bootstrap::Remembered;
use crate::storage::disk::{Format, from_json, to_json};

pub(super) const UPSTREAM: Format<Remembered> = Format {
    kind: "upstream",
    read: &[from_json::<UpstreamV1, _>, from_json::<UpstreamV2, _>],
    write: to_json::<UpstreamV2, _>,
};

#[derive(Deserialize)]
struct UpstreamV1(BTreeMap<String, String>);

impl From<UpstreamV1> for Remembered {
    fn from(stored: UpstreamV1) -> Remembered {
        Remembered {
            // Every relay that wrote this version had that name, unless it was told another.
            slot: Some("walrelay".to_owned()),
            parameters: stored.0,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct UpstreamV2 {
    slot: Option<String>,
    parameters: BTreeMap<String, String>,
}

impl From<UpstreamV2> for Remembered {
    fn from(UpstreamV2 { slot, parameters }: UpstreamV2) -> Remembered {
        Remembered { slot, parameters }
    }
}

impl From<&Remembered> for UpstreamV2 {
    fn from(live: &Remembered) -> UpstreamV2 {
        let Remembered { slot, parameters } = live.clone();
        UpstreamV2 { slot, parameters }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn upstream_version_1() {
        let Remembered { slot, parameters } = UPSTREAM.pinned(
            "walrelay upstream 1 3b53df4d",
            r#"{"DateStyle":"ISO, MDY","IntervalStyle":"postgres","TimeZone":"UTC","data_directory_mode":"0700","server_version":"18.6","server_version_num":"180006","wal_level":"logical"}"#,
        );
        assert_eq!(parameters.len(), 7);
        assert_eq!(parameters["server_version"], "18.6");
        assert_eq!(slot.as_deref(), Some("walrelay"));
    }

    #[test]
    fn upstream_version_2() {
        let json = r#"{"slot":"walrelay_0badcafe","parameters":{"wal_level":"logical"}}"#;
        let Remembered { slot, parameters } = UPSTREAM.pinned_json(2, json);
        assert_eq!(slot.as_deref(), Some("walrelay_0badcafe"));
        assert_eq!(parameters["wal_level"], "logical");
    }
}
