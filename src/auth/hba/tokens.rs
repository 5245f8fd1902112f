//! Splits `hba_file` and `ident_file` into lines of fields, and follows their includes.
//!
//! Spaces separate fields, and commas the values within a field. Double quotes protect both, and
//! take a keyword's meaning away. A backslash at the end of a line continues it, even in a comment.

use std::fmt;
use std::io;
use std::iter::Peekable;
use std::path::{Path, PathBuf};
use std::str::Chars;
use std::sync::Arc;

use walrelay_wire::{PgError, PgResult, SqlState};

use crate::settings::read_text_lossy;

/// As in PostgreSQL. It ends a file that includes itself.
const MAX_DEPTH: usize = 10;
/// For a file with all its includes, since ten levels of those can multiply a short text.
const MAX_BYTES: usize = 4 << 20;
/// What each include counts towards that, besides its text.
const BYTES_PER_INCLUDE: usize = 256;

/// Where the text comes from. Tests and fuzzing keep theirs in memory.
pub trait Files {
    fn read(&self, path: &Path) -> io::Result<String>;
    /// The files in a directory, in any order.
    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>>;
}

/// The real file system. Does blocking I/O.
pub struct OsFiles;

impl Files for OsFiles {
    fn read(&self, path: &Path) -> io::Result<String> {
        read_text_lossy(path, MAX_BYTES)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        let paths = directory.read_dir()?.map(|entry| Ok(entry?.path()));
        let is_directory = |path: &io::Result<PathBuf>| path.as_ref().is_ok_and(|it| it.is_dir());
        paths.filter(|path| !is_directory(path)).collect()
    }
}

/// Where a line starts.
#[derive(Clone, Debug)]
pub struct Place {
    file: Arc<Path>,
    line: usize,
}

impl Place {
    pub fn fault(&self, message: impl fmt::Display) -> PgError {
        PgError::new(SqlState::CONFIG_FILE_ERROR, format!("{self}: {message}"))
    }

    /// A relative path starts at the directory of the file that has it.
    fn resolve(&self, path: &str) -> PathBuf {
        self.file.parent().unwrap_or(Path::new("")).join(path)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", self.file.display(), self.line)
    }
}

#[derive(Debug, Default)]
pub struct Token {
    pub text: String,
    /// Whether it begins with a quote.
    pub quoted: bool,
}

impl Token {
    pub fn keyword(&self) -> Option<&str> {
        (!self.quoted).then_some(&self.text)
    }
}

/// A line that is not blank. No field is empty.
pub struct Line {
    pub place: Place,
    pub fields: Vec<Vec<Token>>,
}

pub fn read(files: &dyn Files, path: &Path) -> PgResult<Vec<Line>> {
    let mut reader = Reader {
        files,
        bytes_left: MAX_BYTES,
    };
    let text = reader.open(path, 0);
    let text =
        text.map_err(|error| PgError::new(SqlState::CONFIG_FILE_ERROR, unopened(path, &error)))?;
    reader.lines(path, &text, 0)
}

fn unopened(path: &Path, cause: &io::Error) -> String {
    format!("could not open file \"{}\": {cause}", path.display())
}

struct Reader<'a> {
    files: &'a dyn Files,
    bytes_left: usize,
}

impl Reader<'_> {
    fn open(&mut self, path: &Path, depth: usize) -> io::Result<String> {
        if depth > MAX_DEPTH {
            return Err(io::Error::other("maximum nesting depth exceeded"));
        }
        self.spend(BYTES_PER_INCLUDE)?;
        let text = self.files.read(path)?;
        self.spend(text.len())?;
        Ok(text)
    }

    fn spend(&mut self, bytes: usize) -> io::Result<()> {
        let too_long = || io::Error::other("the rules exceed 4 MB, with all that they include");
        self.bytes_left = self.bytes_left.checked_sub(bytes).ok_or_else(too_long)?;
        Ok(())
    }

    fn lines(&mut self, path: &Path, text: &str, depth: usize) -> PgResult<Vec<Line>> {
        let (file, mut lines) = (Arc::<Path>::from(path), Vec::new());
        for (line, text) in joined_lines(text) {
            let file = file.clone();
            let place = Place { file, line };
            let fields = self.fields(&place, &text, depth)?;
            let directive = match &fields[..] {
                [] => continue,
                [first, second] => (&*first[0].text, place.resolve(&second[0].text)),
                _ => ("", PathBuf::new()),
            };
            match directive {
                ("include", path) => lines.extend(self.include(&place, &path, depth, true)?),
                ("include_if_exists", path) => {
                    lines.extend(self.include(&place, &path, depth, false)?);
                }
                ("include_dir", _) if fields[1][0].text.trim().is_empty() => {
                    return Err(place.fault("empty configuration directory name"));
                }
                ("include_dir", directory) => {
                    for path in self.configuration_files(&place, &directory)? {
                        lines.extend(self.include(&place, &path, depth, true)?);
                    }
                }
                _ => lines.push(Line { place, fields }),
            }
        }
        Ok(lines)
    }

    fn include(
        &mut self,
        from: &Place,
        path: &Path,
        depth: usize,
        is_required: bool,
    ) -> PgResult<Vec<Line>> {
        match self.open(path, depth + 1) {
            Ok(text) => self.lines(path, &text, depth + 1),
            Err(error) if !is_required && error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(from.fault(unopened(path, &error))),
        }
    }

    /// The `*.conf` files of a directory that are not hidden, in the order of their names.
    fn configuration_files(&mut self, from: &Place, directory: &Path) -> PgResult<Vec<PathBuf>> {
        let listed = self.spend(BYTES_PER_INCLUDE);
        let mut paths = (listed.and_then(|()| self.files.list(directory))).map_err(|error| {
            let directory = directory.display();
            from.fault(format!(
                "could not open configuration directory \"{directory}\": {error}"
            ))
        })?;
        paths.retain(|path| {
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            name.ends_with(b".conf") && !name.starts_with(b".")
        });
        paths.sort();
        Ok(paths)
    }

    fn fields(&mut self, place: &Place, text: &str, depth: usize) -> PgResult<Vec<Vec<Token>>> {
        let (mut rest, mut fields) = (text.chars().peekable(), Vec::<Vec<Token>>::new());
        let mut continues_field = false;
        while let Some(token) = next_token(&mut rest) {
            // A comment may be in any encoding.
            if token.text.contains(char::REPLACEMENT_CHARACTER) {
                return Err(place.fault("the line is not valid UTF-8"));
            }
            let values = match token.keyword().and_then(|word| word.strip_prefix('@')) {
                Some(name) if !name.is_empty() => self.list(place, name, depth)?,
                _ => vec![token],
            };
            match fields.last_mut() {
                Some(field) if continues_field => field.extend(values),
                _ => fields.push(values),
            }
            continues_field = rest.peek() == Some(&',');
        }
        // PostgreSQL would drop the field, and read the next one in its place.
        match fields.iter().any(Vec::is_empty) {
            true => Err(place.fault("a file that is named with @ lists nothing")),
            false => Ok(fields),
        }
    }

    /// The values that `@name` stands for.
    fn list(&mut self, from: &Place, name: &str, depth: usize) -> PgResult<Vec<Token>> {
        let lines = self.include(from, &from.resolve(name), depth, true)?;
        let fields = lines.into_iter().flat_map(|line| line.fields);
        Ok(fields.flatten().collect())
    }
}

/// Each line with its continuations, and the number of its first.
fn joined_lines(text: &str) -> impl Iterator<Item = (usize, String)> {
    let mut lines = (1..).zip(text.lines());
    std::iter::from_fn(move || {
        let (number, mut part) = lines.next()?;
        let mut line = String::new();
        while let Some(start) = part.strip_suffix('\\') {
            line.push_str(start);
            part = lines.next().map_or("", |(_, next)| next);
        }
        Some((number, line + part))
    })
}

/// Stops before the character that ends the token. `None` at a comment or the end of the line.
fn next_token(rest: &mut Peekable<Chars<'_>>) -> Option<Token> {
    let separates = |c: &char| matches!(c, ' ' | '\t' | '\r' | ',');
    while rest.next_if(separates).is_some() {}
    let mut token = Token {
        quoted: *rest.peek().filter(|&&first| first != '#')? == '"',
        text: String::new(),
    };
    let mut in_quotes = false;
    while let Some(c) = rest.next_if(|c| in_quotes || !(separates(c) || *c == '#')) {
        match c {
            '"' if in_quotes && rest.next_if_eq(&'"').is_some() => token.text.push('"'),
            '"' => in_quotes = !in_quotes,
            _ => token.text.push(c),
        }
    }
    Some(token)
}
