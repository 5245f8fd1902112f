//! The users file: one user a line, as `NAME VERIFIER RIGHT...`.
//!
//! Editing keeps every other line as it is. Errors name the line and never quote a word that could
//! be a password.

use std::path::Path;

use walrelay_wire::{MAX_NAME_BYTES, PgError, PgResult, SqlState};

use super::scram::Verifier;
use super::{Databases, Rights};
use crate::settings::read_text;

const HEADER: &str = "# walrelay users: NAME VERIFIER RIGHT...\n\
    # Rights: physical, write, admin, all-databases, database=NAME\n";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub verifier: Verifier,
    pub rights: Rights,
}

#[derive(Clone, Debug)]
pub struct UsersFile {
    lines: Vec<(String, Option<User>)>,
}

impl Default for UsersFile {
    fn default() -> UsersFile {
        let lines = HEADER.lines().map(|line| (line.to_owned(), None)).collect();
        UsersFile { lines }
    }
}

impl UsersFile {
    pub fn load(path: &Path) -> PgResult<UsersFile> {
        let fail = |message| PgError::new(SqlState::CONFIG_FILE_ERROR, message);
        let name = path.display();
        let text = read_text(path)
            .map_err(|error| fail(format!("could not read users file \"{name}\": {error}")))?;
        UsersFile::parse(&text)
            .map_err(|(line, fault)| fail(format!("users file \"{name}\", line {line}: {fault}")))
    }

    /// An error is a line number and what is wrong there.
    fn parse(text: &str) -> Result<UsersFile, (usize, String)> {
        let mut file = UsersFile { lines: Vec::new() };
        let mut names = std::collections::HashMap::new();
        for (number, line) in (1..).zip(text.lines()) {
            let user = parse_line(line).map_err(|fault| (number, fault))?;
            if let Some(User { name, .. }) = &user
                && let Some(first) = names.insert(name.clone(), number)
            {
                let fault = format!("user \"{name}\" is already defined on line {first}");
                return Err((number, fault));
            }
            file.lines.push((line.to_owned(), user));
        }
        Ok(file)
    }

    pub fn users(&self) -> impl Iterator<Item = &User> {
        self.lines.iter().filter_map(|(_, user)| user.as_ref())
    }

    fn position(&self, name: &str) -> Option<usize> {
        let named = |user: &Option<User>| user.as_ref().is_some_and(|user| user.name == name);
        self.lines.iter().position(|(_, user)| named(user))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.position(name).is_some()
    }

    /// Adds a user, or replaces the one of that name.
    pub fn insert(&mut self, user: User) -> Result<(), String> {
        check_name(&user.name)?;
        if let Databases::Named(names) = &user.rights.databases {
            names.iter().try_for_each(|name| check_name(name))?;
        }
        let (name, verifier) = (quote(&user.name), user.verifier.encode());
        let text = format!("{name} {verifier} {}", describe(&user.rights));
        let position = self.position(&user.name);
        let line = (text.trim_end().to_owned(), Some(user));
        match position {
            Some(position) => self.lines[position] = line,
            None => self.lines.push(line),
        }
        Ok(())
    }

    /// Whether there was such a user.
    pub fn remove(&mut self, name: &str) -> bool {
        let position = self.position(name);
        position.map(|at| self.lines.remove(at)).is_some()
    }

    pub fn text(&self) -> String {
        let lines = self.lines.iter().flat_map(|(text, _)| [text, "\n"]);
        lines.collect()
    }
}

/// Rights in the words of the file.
pub fn describe(rights: &Rights) -> String {
    let flags = [
        (rights.physical, "physical"),
        (rights.write, "write"),
        (rights.admin, "admin"),
        (rights.databases == Databases::All, "all-databases"),
    ];
    let held = flags.iter().filter(|(held, _)| *held);
    let mut words: Vec<String> = held.map(|(_, word)| word.to_string()).collect();
    if let Databases::Named(names) = &rights.databases {
        words.extend(names.iter().map(|name| format!("database={}", quote(name))));
    }
    words.join(" ")
}

fn check_name(name: &str) -> Result<(), String> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        let rule = format!("1 to {MAX_NAME_BYTES} bytes and no control characters");
        Err(format!("a name must have {rule}"))
    } else {
        Ok(())
    }
}

/// Quotes that an editor may put in place of straight ones.
const CURLY_QUOTES: [char; 4] = ['\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}'];

fn ends_word(c: char) -> bool {
    c.is_whitespace() || matches!(c, '#' | ',' | '=' | '"' | '\'') || CURLY_QUOTES.contains(&c)
}

fn quote(name: &str) -> String {
    if name.contains(ends_word) {
        format!("\"{}\"", name.replace('"', "\"\""))
    } else {
        name.to_owned()
    }
}

/// What is left of a line.
struct Words<'a>(&'a str);

impl Words<'_> {
    fn take(&mut self, symbol: char) -> bool {
        let rest = self.0.trim_start().strip_prefix(symbol);
        rest.map(|rest| self.0 = rest).is_some()
    }

    fn is_done(&self) -> bool {
        matches!(self.0.trim_start().chars().next(), None | Some('#'))
    }

    /// A quoted word, or a bare one that stops where `ends` says.
    fn word(&mut self, ends: fn(char) -> bool) -> Result<String, String> {
        if !self.take('"') {
            let rest = self.0.trim_start();
            let word;
            (word, self.0) = rest.split_at(rest.find(ends).unwrap_or(rest.len()));
            if self.0.starts_with(['"', '\'']) || self.0.starts_with(CURLY_QUOTES) {
                return Err("a name is quoted as a whole, with straight double quotes".into());
            }
            return Ok(word.to_owned());
        }
        let mut word = String::new();
        loop {
            let (part, rest) = self.0.split_once('"').ok_or("a quote is not closed")?;
            word.push_str(part);
            self.0 = rest.strip_prefix('"').unwrap_or(rest);
            if !rest.starts_with('"') {
                return Ok(word);
            }
            word.push('"');
        }
    }

    fn name(&mut self) -> Result<String, String> {
        let name = self.word(ends_word)?;
        check_name(&name).map(|()| name)
    }
}

fn parse_line(line: &str) -> Result<Option<User>, String> {
    let mut words = Words(line);
    if words.is_done() {
        return Ok(None);
    }
    let name = words.name()?;
    let verifier = words.word(char::is_whitespace)?.parse().map_err(|()| {
        "the name must be followed by a SCRAM-SHA-256 verifier, such as \"walrelay user add\" writes"
    })?;
    let mut rights = Rights::default();
    while !words.is_done() {
        let word = words.word(ends_word)?;
        match word.to_ascii_lowercase().replace('_', "-").as_str() {
            "physical" => rights.physical = true,
            "write" => rights.write = true,
            "admin" => rights.admin = true,
            "all-databases" => rights.databases = Databases::All,
            "database" if words.take('=') => {
                let name = words.name()?;
                if let Databases::Named(names) = &mut rights.databases {
                    names.insert(name);
                }
            }
            _ => {
                // A second user on the line would have its verifier quoted otherwise.
                let word = word.split('$').next().unwrap_or_default();
                return Err(format!(
                    "unknown right \"{word}\": use physical, write, admin, all-databases or \
                     database=NAME, once for each database"
                ));
            }
        }
        words.take(',');
    }
    Ok(Some(User {
        name,
        verifier,
        rights,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERIFIER: &str = "SCRAM-SHA-256$4096:c2FsdA==$\
        AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";

    fn read(text: &str) -> Vec<(String, String)> {
        let file = UsersFile::parse(text).unwrap();
        let summary = |user: &User| (user.name.clone(), describe(&user.rights));
        file.users().map(summary).collect()
    }

    #[test]
    fn case_and_spacing_do_not_change_the_meaning() {
        let plain = format!("Zoë {VERIFIER} physical database=App\n\"a b\" {VERIFIER}\n");
        let expected = [
            ("Zoë".to_owned(), "physical database=App".to_owned()),
            ("a b".to_owned(), String::new()),
        ];
        let variants = [
            plain.replace("physical database=", "\tPHYSICAL,\u{a0}Database = "),
            format!("# note\n\n  {}", plain.replace('\n', " # why\n")),
            plain,
        ];
        for variant in variants {
            assert_eq!(read(&variant), expected);
        }
    }

    #[test]
    fn a_fault_names_its_line_and_no_password() {
        let cases = [
            ("bob hunter2 write".to_owned(), "verifier"),
            (format!("bob {VERIFIER} wirte"), "unknown right \"wirte\""),
            (
                format!("bob {VERIFIER} database=a,b"),
                "unknown right \"b\"",
            ),
            (format!("bob {VERIFIER} database="), "1 to 63 bytes"),
            (format!("bob {VERIFIER} {VERIFIER}"), "\"SCRAM-SHA-256\""),
            (format!("\"bob {VERIFIER}"), "not closed"),
            (format!("\u{201c}bob\u{201d} {VERIFIER}"), "straight"),
            (format!("ann {VERIFIER}"), "already defined on line 1"),
        ];
        for (line, expected) in cases {
            let text = format!("ann {VERIFIER}\n\n{line}\n");
            let (number, fault) = UsersFile::parse(&text).unwrap_err();
            assert_eq!(number, 3);
            assert!(fault.contains(expected), "{fault}");
            assert!(!fault.contains("hunter2") && !fault.contains("AAAA"));
        }
    }

    #[test]
    fn edits_keep_other_lines_and_any_name_reads_back() {
        let original = format!("# ours\nann   {VERIFIER}  admin # boss\n");
        let mut file = UsersFile::parse(&original).unwrap();
        let odd = "o'\"d #,=";
        let user = User {
            name: odd.into(),
            verifier: VERIFIER.parse().unwrap(),
            rights: Rights {
                databases: Databases::Named([odd.into(), "*".into()].into()),
                ..Rights::ALL
            },
        };
        file.insert(user.clone()).unwrap();
        let mut file = UsersFile::parse(&file.text()).unwrap();
        assert_eq!(file.users().last(), Some(&user));
        let name = format!("x\nroot {VERIFIER}");
        assert!(file.insert(User { name, ..user }).is_err());
        assert!(file.remove(odd) && !file.remove(odd));
        assert_eq!(file.text(), original);
    }
}
