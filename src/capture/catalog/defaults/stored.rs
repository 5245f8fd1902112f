//! The stored form of one database's reader settings. A released version is frozen.

use serde::{Deserialize, Serialize};

use super::Setting;
use crate::storage::disk::{Format, from_json, to_json};

pub(super) const DEFAULTS: Format<Vec<Setting>> = Format {
    kind: "defaults",
    read: &[from_json::<DefaultsV1, _>],
    write: to_json::<DefaultsV1, _>,
};

#[derive(Serialize, Deserialize)]
struct DefaultsV1(Vec<SettingV1>);

#[derive(Serialize, Deserialize)]
struct SettingV1 {
    role: String,
    name: String,
    value: String,
}

impl From<DefaultsV1> for Vec<Setting> {
    fn from(stored: DefaultsV1) -> Vec<Setting> {
        let setting = |SettingV1 { role, name, value }| Setting { role, name, value };
        stored.0.into_iter().map(setting).collect()
    }
}

impl From<&Vec<Setting>> for DefaultsV1 {
    fn from(live: &Vec<Setting>) -> DefaultsV1 {
        let setting = |Setting { role, name, value }| SettingV1 { role, name, value };
        DefaultsV1(live.iter().cloned().map(setting).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_version_1() {
        let settings = DEFAULTS.pinned(
            "walrelay defaults 1 1f99ec40",
            r#"[{"role":"","name":"DateStyle","value":"ISO, MDY"},{"role":"","name":"IntervalStyle","value":"postgres"},{"role":"","name":"TimeZone","value":"UTC"},{"role":"","name":"bytea_output","value":"hex"},{"role":"","name":"extra_float_digits","value":"1"},{"role":"","name":"lc_monetary","value":"C"},{"role":"","name":"search_path","value":"\"$user\", public"}]"#,
        );
        let Setting { role, name, value } = &settings[2];
        assert_eq!([role, name, value], ["", "TimeZone", "UTC"]);
        assert_eq!(settings.len(), 7);
    }
}
