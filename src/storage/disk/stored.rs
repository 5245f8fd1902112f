//! Small state files: one header line, `walrelay KIND VERSION CRC`, then JSON.
//!
//! A file is replaced as a whole, so a crash leaves the old content or the new. Each version of a
//! file has a frozen type that describes its JSON and serves nothing else, so the live type can
//! change without changing what is stored. Loading picks the frozen type by the header's version.

use std::fmt::Display;
use std::path::Path;

use serde::Serialize;
use serde::de::{DeserializeOwned, Error as _};

use super::dir::if_found;
use super::{Dir, DiskError, DiskResult};

/// How the live type `T` is stored. With two versions:
///
/// ```text
/// Format {
///     kind: "example",
///     read: &[from_json::<ExampleV1, _>, from_json::<ExampleV2, _>],
///     write: to_json::<ExampleV2, _>,
/// }
/// ```
pub struct Format<T: 'static> {
    pub kind: &'static str,
    /// A reader for each version, from version 1 on.
    pub read: &'static [Reader<T>],
    /// Writes the last version in `read`.
    pub write: fn(&T) -> serde_json::Result<Vec<u8>>,
}

type Reader<T> = fn(&[u8]) -> serde_json::Result<T>;

/// Parses JSON as the frozen type `V`, and converts that. A refused conversion counts as damage.
pub fn from_json<V, T>(json: &[u8]) -> serde_json::Result<T>
where
    V: DeserializeOwned + TryInto<T, Error: Display>,
{
    let frozen: V = serde_json::from_slice(json)?;
    frozen.try_into().map_err(serde_json::Error::custom)
}

/// Converts a live value to the frozen type `V`, and prints that as JSON.
pub fn to_json<V, T>(value: &T) -> serde_json::Result<Vec<u8>>
where
    V: Serialize + for<'a> From<&'a T>,
{
    serde_json::to_vec(&V::from(value))
}

struct Header<'a> {
    /// All but the checksum.
    title: &'a str,
    kind: &'a str,
    version: u32,
    crc: u32,
}

impl Header<'_> {
    /// The first line, and what follows it.
    fn split(bytes: &[u8]) -> Option<(Header<'_>, &[u8])> {
        let (line, rest) = bytes.split_at(memchr::memchr(b'\n', bytes)? + 1);
        let (title, crc) = str::from_utf8(line).ok()?.trim_end().rsplit_once(' ')?;
        let (kind, version) = title.strip_prefix("walrelay ")?.split_once(' ')?;
        let header = Header {
            title,
            kind,
            version: version.parse().ok().filter(|version| *version > 0)?,
            crc: u32::from_str_radix(crc, 16).ok()?,
        };
        Some((header, rest))
    }
}

/// Whether a file that begins with `start` is a state file, of any kind and version.
pub fn has_state_header(start: &[u8]) -> bool {
    Header::split(start).is_some()
}

impl<T> Format<T> {
    /// The version that this program writes, and the newest that it reads.
    fn version(&self) -> u32 {
        self.read.len() as u32
    }

    /// The whole content of a file that holds `value`.
    pub fn encode(&self, value: &T) -> serde_json::Result<Vec<u8>> {
        let mut json = (self.write)(value)?;
        json.push(b'\n');
        let title = format!("walrelay {} {}", self.kind, self.version());
        let header = format!("{title} {:08x}\n", checksum(&title, &json));
        Ok([header.as_bytes(), &json].concat())
    }

    /// Checks and reads the content of the file at `path`.
    pub fn decode(&self, path: &Path, bytes: &[u8]) -> DiskResult<T> {
        let Some((header, json)) = Header::split(bytes).filter(|(h, _)| h.kind == self.kind) else {
            let reason = format!("it is not a walrelay {} file", self.kind);
            return Err(DiskError::damaged(path, reason));
        };
        let version = header.version;
        if header.crc != checksum(header.title, json) {
            return Err(DiskError::damaged(path, "its checksum does not match"));
        }
        let Some(read) = self.read.get(version as usize - 1) else {
            return Err(DiskError::TooNew {
                path: path.to_owned(),
                found: version,
                known: self.version(),
            });
        };
        read(json).map_err(|error| DiskError::damaged(path, error))
    }
}

/// For the tests that pin a released version to literal bytes.
#[cfg(test)]
impl<T> Format<T> {
    /// Reads the two lines of a file that a release wrote.
    pub fn pinned(&self, header: &str, json: &str) -> T {
        let file = format!("{header}\n{json}\n");
        self.decode(Path::new("pinned"), file.as_bytes()).unwrap();
        self.pinned_json(header.split(' ').nth(2).unwrap().parse().unwrap(), json)
    }

    /// Reads JSON of `version`. If that is the version written, the same JSON must come back.
    pub fn pinned_json(&self, version: u32, json: &str) -> T {
        let value = self.read[version as usize - 1](json.as_bytes()).unwrap();
        if version == self.version() {
            assert_eq!(str::from_utf8(&(self.write)(&value).unwrap()), Ok(json));
        }
        value
    }
}

fn checksum(title: &str, json: &[u8]) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c(title.as_bytes()), json)
}

impl Dir {
    /// Writes a state file atomically and durably. Calls for one name must not overlap.
    pub fn store<T>(&self, name: &str, format: Format<T>, value: &T) -> DiskResult<()> {
        let bytes = format
            .encode(value)
            .map_err(|error| DiskError::io("encode", &self.join(name), error.into()))?;
        self.replace(name, &bytes)
    }

    /// Rewrites a file unchanged, because after a crash its content may exist only in the page
    /// cache. Returns whether it exists.
    pub fn store_again(&self, name: &str) -> DiskResult<bool> {
        let stored = self.read(name)?.map(|bytes| self.replace(name, &bytes));
        Ok(stored.transpose()?.is_some())
    }

    /// Makes a state file exist durably: as it is, or else with the `initial` value.
    pub fn ensure<T>(&self, name: &str, format: Format<T>, initial: &T) -> DiskResult<()> {
        match self.store_again(name)? {
            true => Ok(()),
            false => self.store(name, format, initial),
        }
    }

    /// Whether a file or directory exists, here or further down.
    pub fn has(&self, path: &str) -> DiskResult<bool> {
        let (parent, name) = match path.rsplit_once('/') {
            Some((parent, name)) => (&self.sub(parent), name),
            None => (self, path),
        };
        let names = if_found(parent.list())?.unwrap_or_default();
        Ok(names.iter().any(|found| found == name))
    }

    /// Reads a state file, or `None` if it does not exist.
    pub fn load<T>(&self, name: &str, format: Format<T>) -> DiskResult<Option<T>> {
        self.read(name)?
            .map(|bytes| format.decode(&self.join(name), &bytes))
            .transpose()
    }

    /// Reads a state file that must exist.
    pub fn require<T>(&self, name: &str, format: Format<T>) -> DiskResult<T> {
        self.load(name, format)?
            .ok_or_else(|| DiskError::missing(&self.join(name)))
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq)]
    struct Millis(u32);

    #[derive(Serialize, Deserialize)]
    struct V1 {
        seconds: u32,
    }

    #[derive(Serialize, Deserialize)]
    struct V2 {
        millis: u32,
    }

    impl TryFrom<V1> for Millis {
        type Error = &'static str;
        fn try_from(V1 { seconds }: V1) -> Result<Millis, &'static str> {
            seconds.checked_mul(1000).map(Millis).ok_or("too long")
        }
    }

    impl From<&Millis> for V1 {
        fn from(live: &Millis) -> V1 {
            let seconds = live.0 / 1000;
            V1 { seconds }
        }
    }

    impl From<V2> for Millis {
        fn from(frozen: V2) -> Millis {
            Millis(frozen.millis)
        }
    }

    impl From<&Millis> for V2 {
        fn from(live: &Millis) -> V2 {
            V2 { millis: live.0 }
        }
    }

    const OLD: Format<Millis> = Format {
        kind: "example",
        read: &[from_json::<V1, _>],
        write: to_json::<V1, _>,
    };
    const NEW: Format<Millis> = Format {
        kind: "example",
        read: &[from_json::<V1, _>, from_json::<V2, _>],
        write: to_json::<V2, _>,
    };

    #[test]
    fn each_version_loads_through_its_own_reader() {
        let temporary = tempfile::tempdir().unwrap();
        let dir = Dir::os(temporary.path());
        assert_eq!(dir.load("a", NEW).unwrap(), None);
        let absent = dir.require("a", NEW);
        assert!(matches!(absent, Err(DiskError::Missing { .. })));
        dir.store("a", OLD, &Millis(7000)).unwrap();
        assert_eq!(dir.load("a", NEW).unwrap(), Some(Millis(7000)));
        dir.store("a", NEW, &Millis(7001)).unwrap();
        assert_eq!(dir.load("a", NEW).unwrap(), Some(Millis(7001)));
        assert_eq!(dir.list().unwrap(), ["a"]);
    }

    #[test]
    fn damage_never_reads_as_another_value() {
        let good = NEW.encode(&Millis(1234)).unwrap();
        for at in 0..good.len() {
            assert!(NEW.decode(Path::new("f"), &good[..at]).is_err());
            let mut bad = good.clone();
            bad[at] ^= 1;
            let error = NEW.decode(Path::new("f"), &bad).unwrap_err();
            assert!(matches!(error, DiskError::Damaged { .. }), "{at}: {error}");
        }
    }

    #[test]
    fn a_newer_version_is_refused_as_such() {
        let result = OLD.decode(Path::new("f"), &NEW.encode(&Millis(1)).unwrap());
        assert!(matches!(result, Err(DiskError::TooNew { found: 2, .. })));
    }
}
