//! The tokens of replication commands, which are not SQL's: keywords are upper case only, and
//! there are no comments or escapes.

use crate::{Lsn, MAX_NAME_BYTES, PgError, PgResult, SqlState};

const KEYWORDS: &[&str] = &[
    "ALTER_REPLICATION_SLOT",
    "BASE_BACKUP",
    "CREATE_REPLICATION_SLOT",
    "DROP_REPLICATION_SLOT",
    "EXPORT_SNAPSHOT",
    "IDENTIFY_SYSTEM",
    "LOGICAL",
    "NOEXPORT_SNAPSHOT",
    "PHYSICAL",
    "READ_REPLICATION_SLOT",
    "RESERVE_WAL",
    "SHOW",
    "SLOT",
    "START_REPLICATION",
    "TEMPORARY",
    "TIMELINE",
    "TIMELINE_HISTORY",
    "TWO_PHASE",
    "UPLOAD_MANIFEST",
    "USE_SNAPSHOT",
    "WAIT",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Token {
    Keyword(&'static str),
    Identifier(String),
    String(String),
    Number(u32),
    Lsn(Lsn),
    Symbol(char),
    End,
}

pub(super) fn syntax_error(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::SYNTAX_ERROR, message)
}

pub(super) struct Lexer<'a> {
    rest: &'a str,
    /// For identifiers that were cut short.
    pub notices: Vec<PgError>,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Lexer<'a> {
        Lexer {
            rest: text,
            notices: Vec::new(),
        }
    }

    pub fn next(&mut self) -> PgResult<Token> {
        self.take_while(|c| c.is_ascii_whitespace() || c == '\x0b');
        let Some(first) = self.rest.chars().next() else {
            return Ok(Token::End);
        };
        if let Some(lsn) = self.lsn() {
            return lsn.map(Token::Lsn);
        }
        let starts_word = |c: char| c.is_ascii_alphabetic() || c == '_' || !c.is_ascii();
        Ok(match first {
            '\'' => Token::String(self.quoted('\'')?),
            '"' => {
                let name = self.quoted('"')?;
                self.identifier(name)
            }
            '0'..='9' => {
                let digits = self.take_while(|c| c.is_ascii_digit());
                Token::Number(
                    digits
                        .parse()
                        .map_err(|_| syntax_error("number is out of range"))?,
                )
            }
            _ if starts_word(first) => {
                let word = self.take_while(|c| starts_word(c) || c.is_ascii_digit() || c == '$');
                match KEYWORDS.iter().find(|&&keyword| keyword == word) {
                    Some(keyword) => Token::Keyword(keyword),
                    None => self.identifier(word.to_ascii_lowercase()),
                }
            }
            _ => {
                self.rest = &self.rest[first.len_utf8()..];
                Token::Symbol(first)
            }
        })
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let end = self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len());
        let (taken, rest) = self.rest.split_at(end);
        self.rest = rest;
        taken
    }

    fn lsn(&mut self) -> Option<PgResult<Lsn>> {
        let mut ahead = Lexer::new(self.rest);
        let high = ahead.take_while(|c| c.is_ascii_hexdigit());
        ahead.rest = ahead.rest.strip_prefix('/')?;
        let low = ahead.take_while(|c| c.is_ascii_hexdigit());
        if high.is_empty() || low.is_empty() {
            return None;
        }
        self.rest = ahead.rest;
        Some(
            match [high, low].map(|half| u32::from_str_radix(half, 16)) {
                [Ok(high), Ok(low)] => Ok(Lsn(u64::from(high) << 32 | u64::from(low))),
                _ => Err(syntax_error("invalid streaming start location")),
            },
        )
    }

    /// The text between two `quote`s, inside which a doubled one stands for itself.
    fn quoted(&mut self, quote: char) -> PgResult<String> {
        let mut text = String::new();
        loop {
            let Some((part, rest)) = self.rest[1..].split_once(quote) else {
                return Err(syntax_error("unterminated quoted string"));
            };
            text.push_str(part);
            self.rest = rest;
            if !rest.starts_with(quote) {
                return Ok(text);
            }
            text.push(quote);
        }
    }

    fn identifier(&mut self, mut name: String) -> Token {
        if name.len() > MAX_NAME_BYTES {
            let cut = name.floor_char_boundary(MAX_NAME_BYTES);
            let message = format!(
                "identifier \"{name}\" will be truncated to \"{}\"",
                &name[..cut]
            );
            let notice = PgError::new(SqlState::NAME_TOO_LONG, message);
            self.notices
                .push(notice.with_severity(crate::Severity::Notice));
            name.truncate(cut);
        }
        Token::Identifier(name)
    }
}
