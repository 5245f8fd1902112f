//! How a rule names databases and users: `all`, a name, or a regular expression after a slash.

use regex_lite::{Regex, RegexBuilder};
use walrelay_wire::{PgError, PgResult};

use super::tokens::{Place, Token};

/// Bounds the memory and the time that one expression takes.
const MAX_REGEX_BYTES: usize = 128 * 1024;

pub enum Name {
    All,
    Exactly(String),
    Like(Regex),
}

impl Name {
    pub fn parse(token: Token, place: &Place) -> PgResult<Name> {
        Ok(match regex(&token, place)? {
            Some(regex) => Name::Like(regex),
            None if token.keyword() == Some("all") => Name::All,
            None => Name::Exactly(token.text),
        })
    }

    pub fn parse_role(token: Token, place: &Place) -> PgResult<Name> {
        match token.keyword() {
            Some(word) if word.starts_with('+') => Err(needs_membership(word, place)),
            _ => Name::parse(token, place),
        }
    }

    pub fn matches(&self, name: &str) -> bool {
        match self {
            Name::All => true,
            Name::Exactly(exactly) => exactly == name,
            Name::Like(regex) => regex.is_match(name),
        }
    }
}

pub fn needs_membership(word: &str, place: &Place) -> PgError {
    let message = format!("\"{word}\" needs the members of a role, which walrelay does not know");
    (place.fault(message)).with_hint("List the names, or put them in a file and write @FILE.")
}

/// The expression, if the token is one. As in PostgreSQL, quotes do not stop it from being one.
pub fn regex(token: &Token, place: &Place) -> PgResult<Option<Regex>> {
    let Some(pattern) = token.text.strip_prefix('/') else {
        return Ok(None);
    };
    let invalid =
        |cause: String| place.fault(format!("invalid regular expression \"{pattern}\": {cause}"));
    // PostgreSQL reads these as characters, and the library as the edges of a word.
    let mut rest = pattern.chars();
    while rest.any(|c| c == '\\') {
        if let Some(c @ ('b' | 'B' | '<' | '>')) = rest.next() {
            return Err(invalid(format!("\\{c} is not supported")));
        }
    }
    let built = RegexBuilder::new(pattern)
        .dot_matches_new_line(true)
        .size_limit(MAX_REGEX_BYTES)
        .build();
    built.map(Some).map_err(|error| invalid(error.to_string()))
}
