//! The settings file: TOML, with one `name = value` for each setting.
//!
//! It can also hold the flags of `serve`. Those are no settings: no client can see or alter them,
//! since they have the upstream's password and say where the data is.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::Path;

use toml::de::{DeTable, DeValue};
use walrelay_wire::{PgError, PgResult, SqlState};

use super::{SETTINGS, Setting, Settings, unrecognized};

/// The flags of `serve`, as the file names them.
pub const FLAGS: [&str; 7] = [
    "data_dir",
    "listen",
    "metrics_listen",
    "upstream",
    "peer",
    "pg_version",
    "auth",
];

/// One of [`FLAGS`], as the file gives it.
#[derive(Clone)]
pub struct Flag {
    pub name: &'static str,
    /// None of them is blank, and only `peer` can have several.
    pub values: Vec<String>,
    /// The file and the line.
    place: String,
}

impl Flag {
    pub fn is_like(&self, other: &Flag) -> bool {
        (self.name, &self.values) == (other.name, &other.values)
    }

    pub fn fault(&self, cause: &str) -> PgError {
        let Flag { place, name, .. } = self;
        fault(format!("{place}: invalid value for \"{name}\": {cause}"))
    }
}

/// Reads a file that a person edits, whichever of the encodings on Windows it was saved in.
pub fn read_text(path: &Path) -> io::Result<String> {
    let bytes = std::fs::read(path)?;
    let (text, first_fault) = decode(&bytes);
    first_fault.map_or(Ok(text), |line| {
        let message = format!("line {line} is not valid UTF-8");
        Err(io::Error::new(io::ErrorKind::InvalidData, message))
    })
}

/// Like [`read_text`], with U+FFFD for what is not UTF-8, and for a file of at most `max_bytes`.
pub fn read_text_lossy(path: &Path, max_bytes: usize) -> io::Result<String> {
    let (file, mut bytes) = (std::fs::File::open(path)?, Vec::new());
    if file.take(max_bytes as u64 + 1).read_to_end(&mut bytes)? > max_bytes {
        let message = format!("it is longer than {max_bytes} bytes");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    Ok(decode(&bytes).0)
}

/// The text with plain line ends and no byte order mark, and the first line that is not UTF-8.
fn decode(bytes: &[u8]) -> (String, Option<usize>) {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = bytes.as_chunks().0.iter().map(|pair| unit(*pair));
        String::from_utf16_lossy(&units.collect::<Vec<_>>())
    };
    let (text, first_fault) = match bytes {
        [0xFF, 0xFE, rest @ ..] => (utf16(rest, u16::from_le_bytes), None),
        [0xFE, 0xFF, rest @ ..] => (utf16(rest, u16::from_be_bytes), None),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => (
            String::from_utf8_lossy(rest).into_owned(),
            (str::from_utf8(rest).err()).map(|error| line_at(rest, error.valid_up_to())),
        ),
    };
    (text.replace("\r\n", "\n").replace('\r', "\n"), first_fault)
}

fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|b| **b == b'\n').count()
}

/// Checks the file at `path`, and returns its flags. Does blocking I/O.
pub fn read_flags(path: &Path) -> PgResult<Vec<Flag>> {
    apply(path, &mut Settings::default())
}

/// Applies the settings in the file at `path`, and returns its flags. Relative paths in it start at
/// its directory.
pub(super) fn apply(path: &Path, settings: &mut Settings) -> PgResult<Vec<Flag>> {
    let text = read_text(path).map_err(|error| {
        fault(format!(
            "could not read settings file \"{}\": {error}",
            path.display()
        ))
    })?;
    apply_text(&text, path, settings)
}

pub fn fault(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::CONFIG_FILE_ERROR, message)
}

/// [`apply`] for the `text` of the file at `path`.
pub fn apply_text(text: &str, path: &Path, settings: &mut Settings) -> PgResult<Vec<Flag>> {
    let place = |offset| {
        let line = line_at(text.as_bytes(), offset);
        format!("{}, line {line}", path.display())
    };
    let locate = |offset, mut error: PgError| {
        error.message = format!("{}: {}", place(offset), error.message);
        error
    };
    let table = DeTable::parse(text).map_err(|error| {
        let hint = "The file is TOML: write name = \"value\", with quotes around words and units.";
        let offset = error.span().map_or(0, |span| span.start);
        locate(offset, fault(error.message()).with_hint(hint))
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(name, _)| name.span().start);
    let directory = path.parent().unwrap_or(Path::new(""));
    let (mut seen, mut flags) = (BTreeSet::new(), Vec::new());
    for (key, value) in entries {
        let offset = key.span().start;
        let mut assign = || {
            let name = key.get_ref().trim().to_ascii_lowercase().replace('-', "_");
            let mut values = match value.get_ref() {
                DeValue::Array(list) if name == "peer" => {
                    (list.iter().map(|item| scalar(item.get_ref()))).collect::<PgResult<_>>()?
                }
                single => vec![scalar(single)?],
            };
            values.retain(|text| !text.trim().is_empty());
            let name = known(&name).ok_or_else(|| unknown(key.get_ref().trim()))?;
            if !seen.insert(name) {
                return Err(fault(format!("\"{name}\" is set twice")));
            }
            if name.ends_with("_file") || name == "data_dir" {
                for text in &mut values {
                    *text = directory.join(&*text).display().to_string();
                }
            }
            match Setting::find(name) {
                Some(setting) => setting.assign(settings, &values.concat()),
                None => {
                    let place = place(offset);
                    flags.push(Flag {
                        name,
                        values,
                        place,
                    });
                    Ok(())
                }
            }
        };
        assign().map_err(|error| locate(offset, error))?;
    }
    Ok(flags)
}

fn names() -> impl Iterator<Item = &'static str> {
    SETTINGS.iter().map(|setting| setting.name).chain(FLAGS)
}

fn known(name: &str) -> Option<&'static str> {
    names().find(|known| *known == name)
}

fn unknown(name: &str) -> PgError {
    let error = unrecognized(name, names());
    // What someone who knows postgresql.conf will try.
    match &*name.to_ascii_lowercase() {
        "listen_addresses" | "port" => error.with_hint("Write listen = \"HOST:PORT\"."),
        "primary_conninfo" => error.with_hint("Did you mean \"upstream\"?"),
        "data_directory" => error.with_hint("Did you mean \"data_dir\"?"),
        _ => error,
    }
}

fn scalar(value: &DeValue<'_>) -> PgResult<String> {
    Ok(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Boolean(value) => value.to_string(),
        DeValue::Float(number) => number.as_str().to_owned(),
        DeValue::Integer(number) if number.radix() == 8 => format!("0{}", number.as_str()),
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| number.to_string(), |number| number.to_string()),
        DeValue::Table(_) => return Err(fault("the settings file has no sections")),
        _ => return Err(fault("a value must be a string, a number or a Boolean")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(bytes: &[u8]) -> Result<Settings, String> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("walrelay.toml");
        std::fs::write(&path, bytes).unwrap();
        let mut settings = Settings::default();
        apply(&path, &mut settings).map_err(|error| error.to_string())?;
        Ok(settings)
    }

    #[test]
    fn other_encodings_cases_and_spacings_read_the_same() {
        let plain = "# é\nwal_keep_size = \"2GB\"\nmax_connections = 1_000\nssl_required = true\n";
        let expected = load(plain.as_bytes()).unwrap();
        assert_eq!(expected.wal_keep_size, 2 << 30);
        assert_eq!(expected.max_connections, 1000);
        let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
        let utf16 = |unit: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(unit).collect();
        let loose = "\tWAL_Keep_Size=' 2 gb'  \n\nMAX_CONNECTIONS = '1000'\nssl_required='ON'";
        for bytes in [
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
            windows.clone().into_bytes(),
            loose.as_bytes().to_vec(),
        ] {
            assert_eq!(load(&bytes).as_ref(), Ok(&expected));
        }
    }

    #[test]
    fn a_fault_names_its_line() {
        for (second_line, expected) in [
            (&b"wal_keep_size = 1GB"[..], "with quotes"),
            (b"wal_kep_size = 1", "Did you mean \"wal_keep_size\"?"),
            (b"wal_keep_size = 'much'", "invalid value"),
            (b"MAX_CONNECTIONS = 2", "set twice"),
            (b"[server]", "no sections"),
            (b"users_file = ['a']", "must be a string"),
            (b"upstream = ['a', 'b']", "must be a string"),
            (b"upstraem = 'host=db'", "Did you mean \"upstream\"?"),
            (b"port = 7432", "listen = "),
            (b"# caf\xE9", "not valid UTF-8"),
        ] {
            let error = load(&[b"max_connections = 1\r\n", second_line].concat()).unwrap_err();
            assert!(error.contains("line 2"), "{error}");
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn relative_paths_start_at_the_file() {
        let mut settings = Settings::default();
        let text = "users_file = 'users'\nData-Dir = 'data'";
        let flags = apply_text(text, Path::new("/etc/w/conf"), &mut settings).unwrap();
        assert_eq!(flags[0].values, ["/etc/w/data"]);
        assert_eq!(settings.users_file, Some("/etc/w/users".into()));
    }
}
