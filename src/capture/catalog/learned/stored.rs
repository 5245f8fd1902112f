//! The stored forms of what was learned from the upstream. A released version is frozen.

use std::sync::Arc;

use serde::{Deserialize, Serialize, de};
use walrelay_values::{CharMap, Encoding};

use super::{Locale, Maps};
use crate::storage::disk::{Format, from_json, to_json};

pub(super) const CONVERSION: Format<Maps> = Format {
    kind: "conversion",
    read: &[read_conversion_v1],
    write: to_json::<ConversionV1, _>,
};

pub(super) const MONEY: Format<Vec<Locale>> = Format {
    kind: "money",
    read: &[from_json::<MoneyV1, _>],
    write: to_json::<MoneyV1, _>,
};

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Hex(#[serde(with = "hex")] Vec<u8>);

#[derive(Serialize, Deserialize)]
struct ConversionV1([MapV1; 2]);

#[derive(Serialize, Deserialize)]
struct MapV1 {
    from: Encoding,
    to: Encoding,
    characters: Vec<(Hex, Hex)>,
}

fn read_conversion_v1(json: &[u8]) -> serde_json::Result<Maps> {
    let [there, back] = serde_json::from_slice::<ConversionV1>(json)?.0.map(|map| {
        let entries = map.characters.into_iter().map(|(from, to)| (from.0, to.0));
        let map = CharMap::new((map.from, map.to), entries).map(Arc::new);
        map.ok_or_else(|| <serde_json::Error as de::Error>::custom("a character is malformed"))
    });
    Ok([there?, back?])
}

impl From<&Maps> for ConversionV1 {
    fn from(maps: &Maps) -> ConversionV1 {
        ConversionV1(maps.each_ref().map(|map| {
            let (from, to) = map.encodings();
            let mut characters = Vec::from_iter(map.entries().map(|(a, b)| (Hex(a), Hex(b))));
            characters.sort_unstable();
            MapV1 {
                from,
                to,
                characters,
            }
        }))
    }
}

#[derive(Serialize, Deserialize)]
struct MoneyV1(Vec<LocaleV1>);

#[derive(Serialize, Deserialize)]
struct LocaleV1 {
    name: String,
    encoding: Encoding,
    samples: [Hex; 2],
}

impl From<MoneyV1> for Vec<Locale> {
    fn from(stored: MoneyV1) -> Vec<Locale> {
        let locale = |stored: LocaleV1| Locale {
            name: stored.name,
            encoding: stored.encoding,
            samples: stored.samples.map(|sample| sample.0),
            asked: None,
        };
        stored.0.into_iter().map(locale).collect()
    }
}

impl From<&Vec<Locale>> for MoneyV1 {
    fn from(live: &Vec<Locale>) -> MoneyV1 {
        let locale = |live: Locale| LocaleV1 {
            name: live.name,
            encoding: live.encoding,
            samples: live.samples.map(Hex),
        };
        MoneyV1(live.iter().cloned().map(locale).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversion_version_1() {
        let maps = CONVERSION.pinned_json(
            1,
            r#"[{"from":24,"to":6,"characters":[["80","e282ac"]]},{"from":6,"to":24,"characters":[["e282ac","80"]]}]"#,
        );
        let (mut text, (from, to)) = (vec![0x80], maps[0].encodings());
        from.convert(to, &maps, &mut text, 0).unwrap();
        assert_eq!((from.name(), &*text), ("WIN1252", "€".as_bytes()));
    }

    #[test]
    fn money_version_1() {
        let json = r#"[{"name":"de_DE","encoding":6,"samples":["31","2d31"]}]"#;
        assert_eq!(MONEY.pinned_json(1, json)[0].samples[1], b"-1");
    }
}
