//! The stored forms of a manifest, of a page of its index, and of what a data directory knows of
//! its archive. A released version is frozen.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use walrelay_wire::{Lsn, TimelineId};

use super::manifest::{
    Entry, Extent, Index, MAX_INDEX_BYTES, Manifest, ObjectId, PART_BYTES, Page, Part, Sealed,
};
use super::tier::{DIRECTORY, Record};
use super::{ArchiveError, ArchiveResult};
use crate::storage::disk::{DiskError, Format, from_json, to_json};

pub(super) const MANIFEST: Format<Manifest> = Format {
    kind: "manifest",
    read: &[from_json::<ManifestV1, _>],
    write: to_json::<ManifestV1, _>,
};
pub(super) const PAGE: Format<Index> = Format {
    kind: "archive-index",
    read: &[from_json::<IndexV1, _>],
    write: to_json::<IndexV1, _>,
};
pub(super) const RECORD: Format<Record> = Format {
    kind: "archive",
    read: &[from_json::<RecordV1, _>],
    write: to_json::<RecordV1, _>,
};

/// Counts stay below this, so that raising one cannot overflow.
const MAX_COUNT: u64 = 1 << 62;

pub(super) fn encode<T>(format: Format<T>, value: &T) -> ArchiveResult<Bytes> {
    let failed =
        |error: serde_json::Error| DiskError::io("encode", Path::new(format.kind), error.into());
    Ok(format.encode(value).map_err(failed)?.into())
}

/// Reads the object at `key`.
pub(super) fn decode<T>(format: Format<T>, key: &str, bytes: &[u8]) -> ArchiveResult<T> {
    let key = key.to_owned();
    format
        .decode(Path::new(&key), bytes)
        .map_err(|error| match error {
            DiskError::Damaged { reason, .. } => ArchiveError::Damaged { key, reason },
            too_new => ArchiveError::Refused(format!("the archive's {too_new}")),
        })
}

/// Reads `bytes` as each of the archive's formats, and returns whether one fits. For the fuzzer.
pub fn parse_any(bytes: &[u8]) -> bool {
    let page =
        decode(PAGE, "page", bytes).map(|index| index.values().map(|entry| entry.len()).max());
    let manifest =
        decode(MANIFEST, "manifest", bytes).map(|found| found.page_of("slots").is_some());
    page.is_ok() | manifest.is_ok() | decode(RECORD, "record", bytes).is_ok()
}

#[derive(Serialize, Deserialize)]
struct ManifestV1 {
    epoch: u64,
    writer: u64,
    counter: u64,
    attempt: u64,
    system_id: u64,
    extent: Option<ExtentV1>,
    control: String,
    pages: Vec<(String, PartV1)>,
}

#[derive(Serialize, Deserialize)]
struct ExtentV1 {
    timeline: TimelineId,
    oldest: Lsn,
    end: Lsn,
    time: u64,
}

/// Epoch, number, length and CRC.
#[derive(Serialize, Deserialize)]
struct PartV1(u64, u64, u64, u32);

#[derive(Serialize, Deserialize)]
struct IndexV1(BTreeMap<String, EntryV1>);

#[derive(Serialize, Deserialize)]
struct EntryV1 {
    parts: Vec<PartV1>,
    /// The time and the note.
    sealed: Option<(u64, Vec<u64>)>,
}

#[derive(Serialize, Deserialize)]
struct RecordV1 {
    url: String,
    manifest: ManifestV1,
    writers: Vec<u64>,
    gone: BTreeSet<String>,
    trails: bool,
}

impl From<PartV1> for Part {
    fn from(PartV1(epoch, number, len, crc): PartV1) -> Part {
        let id = ObjectId { epoch, number };
        Part { id, len, crc }
    }
}

impl From<&Part> for PartV1 {
    fn from(part: &Part) -> PartV1 {
        PartV1(part.id.epoch, part.id.number, part.len, part.crc)
    }
}

impl TryFrom<ManifestV1> for Manifest {
    type Error = &'static str;

    fn try_from(stored: ManifestV1) -> Result<Manifest, &'static str> {
        let page = |(first, part): (String, PartV1)| Page {
            first,
            part: part.into(),
        };
        let pages: Vec<_> = stored.pages.into_iter().map(page).collect();
        if !pages.is_sorted_by(|a, b| a.first < b.first) {
            return Err("its pages are out of order");
        }
        if stored.epoch.max(stored.counter) > MAX_COUNT
            || pages.iter().any(|page| page.part.len > MAX_INDEX_BYTES)
        {
            return Err("a number in it is too large");
        }
        Ok(Manifest {
            epoch: stored.epoch,
            writer: stored.writer,
            counter: stored.counter,
            attempt: stored.attempt,
            system_id: stored.system_id,
            extent: stored.extent.map(|extent| Extent {
                timeline: extent.timeline,
                oldest: extent.oldest,
                end: extent.end,
                time: extent.time,
            }),
            control: stored.control,
            pages,
        })
    }
}

impl From<&Manifest> for ManifestV1 {
    fn from(live: &Manifest) -> ManifestV1 {
        let page = |page: &Page| (page.first.clone(), (&page.part).into());
        ManifestV1 {
            epoch: live.epoch,
            writer: live.writer,
            counter: live.counter,
            attempt: live.attempt,
            system_id: live.system_id,
            extent: live.extent.map(|extent| ExtentV1 {
                timeline: extent.timeline,
                oldest: extent.oldest,
                end: extent.end,
                time: extent.time,
            }),
            control: live.control.clone(),
            pages: live.pages.iter().map(page).collect(),
        }
    }
}

/// Whether a restore may write to `path`: it leads into the data directory, and not to the
/// archive's own files there.
pub(super) fn is_plain_path(path: &str) -> bool {
    let is_plain = |name: &str| {
        let allowed = |b: u8| b.is_ascii_alphanumeric() || b"._-".contains(&b);
        (1..=250).contains(&name.len()) && !name.starts_with('.') && name.bytes().all(allowed)
    };
    let mut names = path.split('/');
    names.clone().count() <= 3 && names.clone().all(is_plain) && names.next() != Some(DIRECTORY)
}

impl TryFrom<IndexV1> for Index {
    type Error = String;

    fn try_from(stored: IndexV1) -> Result<Index, String> {
        let entry = |(path, entry): (String, EntryV1)| {
            let parts: Vec<Part> = entry.parts.into_iter().map(Part::from).collect();
            let are_whole = parts.split_last().is_none_or(|(last, others)| {
                (1..=PART_BYTES).contains(&last.len) && others.iter().all(|p| p.len == PART_BYTES)
            });
            if !is_plain_path(&path) {
                return Err(format!("{path:.80?} is no path in a data directory"));
            } else if !are_whole {
                return Err(format!("a part of \"{path}\" has the wrong length"));
            }
            let sealed = entry.sealed.map(|(time, note)| Sealed { time, note });
            Ok((path, Arc::new(Entry { parts, sealed })))
        };
        stored.0.into_iter().map(entry).collect()
    }
}

impl From<&Index> for IndexV1 {
    fn from(live: &Index) -> IndexV1 {
        let entry = |entry: &Entry| EntryV1 {
            parts: entry.parts.iter().map(PartV1::from).collect(),
            sealed: (entry.sealed.as_ref()).map(|sealed| (sealed.time, sealed.note.clone())),
        };
        IndexV1((live.iter().map(|(path, live)| (path.clone(), entry(live)))).collect())
    }
}

impl TryFrom<RecordV1> for Record {
    type Error = &'static str;

    fn try_from(stored: RecordV1) -> Result<Record, &'static str> {
        Ok(Record {
            url: stored.url,
            manifest: stored.manifest.try_into()?,
            writers: stored.writers,
            gone: stored.gone,
            trails: stored.trails,
        })
    }
}

impl From<&Record> for RecordV1 {
    fn from(live: &Record) -> RecordV1 {
        RecordV1 {
            url: live.url.clone(),
            manifest: (&live.manifest).into(),
            writers: live.writers.clone(),
            gone: live.gone.clone(),
            trails: live.trails,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MANIFEST_JSON: &str = r#"{"epoch":2,"writer":9,"counter":5,"attempt":3,"system_id":7,"extent":{"timeline":1,"oldest":16,"end":99,"time":1000},"control":"c","pages":[["slots",[2,4,80,77]]]}"#;

    #[test]
    fn version_1() {
        let manifest = MANIFEST.pinned_json(1, MANIFEST_JSON);
        let page = manifest.page_of("wal/A").unwrap();
        assert_eq!(page.part.id.key("index"), "data/00000002-00000004-index");
        assert_eq!(manifest.page_of("roles"), None);
        let json = r#"{"slots":{"parts":[[2,1,9,1]],"sealed":null},"wal/A":{"parts":[[1,1,4194304,1],[1,2,5,1]],"sealed":[900,[3]]}}"#;
        assert_eq!(PAGE.pinned_json(1, json)["wal/A"].len(), PART_BYTES + 5);
        let json = format!(
            r#"{{"url":"s3://b/p","manifest":{MANIFEST_JSON},"writers":[9],"gone":["wal/A"],"trails":true}}"#
        );
        assert_eq!(RECORD.pinned_json(1, &json).manifest, manifest);
    }

    #[test]
    fn an_index_cannot_lead_a_restore_out_of_its_directory() {
        for path in [
            "../x",
            "/etc/x",
            "wal/../../x",
            "",
            "wal//x",
            "archive/state",
        ] {
            let json = format!(r#"{{"{path}":{{"parts":[],"sealed":null}}}}"#);
            assert!(PAGE.read[0](json.as_bytes()).is_err(), "{path}");
        }
    }
}
