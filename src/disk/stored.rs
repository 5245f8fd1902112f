//! Small state files: one header line, `walrelay KIND VERSION CRC`, then JSON.
//!
//! A file is replaced as a whole, so a crash leaves the old content or the new.

use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Dir, DiskError, DiskResult};

/// What a state file holds, and the newest version of it that this program knows.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub kind: &'static str,
    pub version: u32,
}

impl Format {
    fn encode(self, json: &[u8]) -> Vec<u8> {
        let title = format!("walrelay {} {}", self.kind, self.version);
        let header = format!("{title} {:08x}\n", checksum(&title, json));
        [header.as_bytes(), json].concat()
    }

    /// Checks and reads the content of the file at `path`.
    pub fn decode<T: DeserializeOwned>(self, path: &Path, bytes: &[u8]) -> DiskResult<T> {
        let parts = || {
            let (header, json) = bytes.split_at(memchr::memchr(b'\n', bytes)? + 1);
            let (title, crc) = str::from_utf8(header).ok()?.trim_end().rsplit_once(' ')?;
            let version = title.strip_prefix("walrelay ")?.strip_prefix(self.kind)?;
            let version: u32 = version.strip_prefix(' ')?.parse().ok()?;
            Some((title, version, u32::from_str_radix(crc, 16).ok()?, json))
        };
        let Some((title, version, crc, json)) = parts() else {
            let reason = format!("it is not a walrelay {} file", self.kind);
            return Err(DiskError::damaged(path, reason));
        };
        if crc != checksum(title, json) {
            return Err(DiskError::damaged(path, "its checksum does not match"));
        }
        if version > self.version {
            return Err(DiskError::TooNew {
                path: path.to_owned(),
                found: version,
                known: self.version,
            });
        }
        serde_json::from_slice(json).map_err(|error| DiskError::damaged(path, error))
    }
}

fn checksum(title: &str, json: &[u8]) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c(title.as_bytes()), json)
}

impl Dir {
    /// Writes a state file atomically and durably. Callers take turns for one name.
    pub fn store(&self, name: &str, format: Format, value: &impl Serialize) -> DiskResult<()> {
        let mut json = serde_json::to_vec(value)
            .map_err(|error| DiskError::io("encode", &self.join(name), error.into()))?;
        json.push(b'\n');
        self.replace(name, &format.encode(&json))
    }

    /// Reads a state file, or `None` if it does not exist.
    pub fn load<T: DeserializeOwned>(&self, name: &str, format: Format) -> DiskResult<Option<T>> {
        self.read(name)?
            .map(|bytes| format.decode(&self.join(name), &bytes))
            .transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT: Format = Format {
        kind: "example",
        version: 1,
    };

    #[test]
    fn a_stored_value_loads() {
        let temporary = tempfile::tempdir().unwrap();
        let dir = Dir::os(temporary.path());
        assert_eq!(dir.load::<u32>("a", FORMAT).unwrap(), None);
        dir.store("a", FORMAT, &7).unwrap();
        assert_eq!(dir.load::<u32>("a", FORMAT).unwrap(), Some(7));
        assert_eq!(dir.list().unwrap(), ["a"]);
    }

    #[test]
    fn damage_never_reads_as_another_value() {
        let good = FORMAT.encode(b"[1234, 5]\n");
        for at in 0..good.len() {
            assert!(
                FORMAT
                    .decode::<Vec<u32>>(Path::new("f"), &good[..at])
                    .is_err()
            );
            let mut bad = good.clone();
            bad[at] ^= 1;
            let error = FORMAT.decode::<Vec<u32>>(Path::new("f"), &bad).unwrap_err();
            assert!(matches!(error, DiskError::Damaged { .. }), "{at}: {error}");
        }
    }

    #[test]
    fn a_newer_version_is_refused_as_such() {
        let newer = Format {
            version: 2,
            ..FORMAT
        };
        let result = FORMAT.decode::<u32>(Path::new("f"), &newer.encode(b"1"));
        assert!(matches!(result, Err(DiskError::TooNew { found: 2, .. })));
    }
}
