//! The stored form of what the upstream last reported. A released version is frozen.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::bootstrap::Parameters;
use crate::storage::disk::{Format, from_json, to_json};

pub(super) const UPSTREAM: Format<Parameters> = Format {
    kind: "upstream",
    read: &[from_json::<UpstreamV1, _>],
    write: to_json::<UpstreamV1, _>,
};

#[derive(Serialize, Deserialize)]
struct UpstreamV1(BTreeMap<String, String>);

impl From<UpstreamV1> for Parameters {
    fn from(stored: UpstreamV1) -> Parameters {
        stored.0
    }
}

impl From<&Parameters> for UpstreamV1 {
    fn from(live: &Parameters) -> UpstreamV1 {
        UpstreamV1(live.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn upstream_version_1() {
        let parameters = UPSTREAM.pinned(
            "walrelay upstream 1 3b53df4d",
            r#"{"DateStyle":"ISO, MDY","IntervalStyle":"postgres","TimeZone":"UTC","data_directory_mode":"0700","server_version":"18.6","server_version_num":"180006","wal_level":"logical"}"#,
        );
        assert_eq!(parameters.len(), 7);
        assert_eq!(parameters["server_version"], "18.6");
    }
}
