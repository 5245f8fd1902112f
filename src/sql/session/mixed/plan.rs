//! A statement as the upstream will get it, with what the session must know to follow it.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use walrelay_wire::{Frame, PgError, PgResult, reply};

use super::message;
use crate::lexer::{Lexer, Token, is_among};
use crate::passthrough::names;
use crate::passthrough::rewrite::{self, Call, Rewritten, Settings, refuse};
use crate::sql::session::Session;

/// Enough tokens to hold the options of an EXPLAIN or a DECLARE.
const HEAD_TOKENS: usize = 200;
const MIN_PLAN_BYTES: usize = 1 << 10;

/// A client's SQL. Text that is not UTF-8 is read as Latin-1, which gives the same bytes back.
#[derive(Clone)]
pub struct Text {
    pub sql: String,
    pub is_utf8: bool,
}

impl Text {
    pub fn decode(bytes: &[u8]) -> Text {
        match str::from_utf8(bytes) {
            Ok(sql) => Text {
                sql: sql.to_owned(),
                is_utf8: true,
            },
            Err(_) => Text {
                sql: bytes.iter().copied().map(char::from).collect(),
                is_utf8: false,
            },
        }
    }

    /// The bytes of `sql`, which was made from this text.
    pub fn encode(&self, sql: &str) -> Vec<u8> {
        match self.is_utf8 {
            true => sql.into(),
            false => sql
                .chars()
                .map(|c| u8::try_from(c).unwrap_or(b'?'))
                .collect(),
        }
    }

    pub fn part(&self, sql: &str) -> Text {
        Text {
            sql: sql.to_owned(),
            is_utf8: self.is_utf8,
        }
    }
}

/// What a statement does to the session's prepared statements and cursors, which it names.
#[derive(PartialEq)]
pub enum Verb {
    Other,
    Prepare(Vec<u8>),
    Execute(Vec<u8>),
    Deallocate(Vec<u8>),
    Declare(Vec<u8>),
    /// FETCH or MOVE.
    Fetch,
    /// `None` for all cursors.
    Close(Option<Vec<u8>>),
}

pub struct Plan {
    pub text: Text,
    /// How many characters of the client's message come before the statement.
    offset: usize,
    pub rewritten: Option<Arc<Rewritten>>,
    pub verb: Verb,
    /// False if it only plans or stores its query.
    pub evaluates: bool,
    /// The number in the names of its settings.
    pub scope: usize,
    /// If the relay can answer it alone, its Parse message and the warning for such an answer.
    pub fallback: Option<(Frame, PgError)>,
}

impl Plan {
    pub fn calls(&self) -> &[Call] {
        self.rewritten
            .as_ref()
            .map_or(&[], |rewritten| &rewritten.calls)
    }

    pub fn needs_the_relay(&self) -> bool {
        self.rewritten.is_some() || self.verb != Verb::Other
    }

    pub fn size_bytes(&self) -> usize {
        (self.text.sql.len() + self.upstream_sql().len()).max(MIN_PLAN_BYTES)
    }

    fn upstream_sql(&self) -> &str {
        (self.rewritten.as_ref()).map_or(&self.text.sql, |rewritten| &rewritten.sql)
    }

    /// `types` is the end of a Parse message: the number of parameter types, and their OIDs.
    pub fn parse_message(&self, name: &[u8], types: &[u8]) -> Frame {
        let sql = self.text.encode(self.upstream_sql());
        message(b'P', &[name, b"\0", &sql, b"\0", types])
    }

    /// The statement that this PREPARE has stored.
    pub fn as_prepared(&self) -> Arc<Plan> {
        Arc::new(Plan {
            text: self.text.clone(),
            rewritten: self.rewritten.clone(),
            verb: Verb::Other,
            evaluates: true,
            fallback: None,
            ..*self
        })
    }

    /// Appends the upstream's ErrorResponse, with its position moved into the client's own text.
    pub fn relay_error(&self, body: &[u8], out: &mut BytesMut) {
        let moved = |field: &[u8]| {
            let position: usize = str::from_utf8(field.strip_prefix(b"P")?)
                .ok()?
                .strip_suffix('\0')?
                .parse()
                .ok()?;
            let position = (self.rewritten.as_ref()).map_or(position, |rewritten| {
                rewritten.original_position(&self.text.sql, position)
            });
            Some(format!("P{}\0", self.offset + position))
        };
        reply::message(out, b'E', |out| {
            for field in body.split_inclusive(|&byte| byte == 0) {
                out.put_slice(moved(field).as_ref().map_or(field, |text| text.as_bytes()));
            }
        });
    }
}

impl Session {
    pub(super) fn standard_strings(&mut self) -> bool {
        self.link().is_none_or(|link| link.standard_strings)
    }

    /// How the names of this relay's settings upstream begin. The upstream may be another relay,
    /// which rewrites the statement again.
    pub(super) fn setting_prefix(&self) -> String {
        format!("walrelay.r{:x}", self.context.node.started.0)
    }

    pub(super) fn notes_setting(&self) -> String {
        format!("{}_calls", self.setting_prefix())
    }

    /// Rewrites one statement. `offset` is where it starts in the client's message, in characters.
    pub(super) fn plan(&mut self, text: Text, offset: usize) -> PgResult<Plan> {
        // PostgreSQL never forgets a setting's name, so the lowest free number is used again.
        let taken: BTreeSet<_> = self.mixed.plans().map(|plan| plan.scope).collect();
        let scope = (0..taken.len())
            .find(|n| !taken.contains(n))
            .unwrap_or(taken.len());
        let settings = Settings {
            scope: format!("{}_{scope}", self.setting_prefix()),
            notes: self.notes_setting(),
        };
        let standard_strings = self.standard_strings();
        let rewritten = rewrite::rewrite(&text.sql, standard_strings, &settings)?;
        let lexer = Lexer::new(&text.sql).with_standard_strings(standard_strings);
        let head: Vec<_> = lexer.flatten().take(HEAD_TOKENS).collect();
        let verb = verb(&head, &text);

        let outlives_transaction = matches!(verb, Verb::Declare(_))
            && (head.windows(2)).any(|pair| pair[0].is("with") && pair[1].is("hold"));
        let mut calls = rewritten.iter().flat_map(|rewritten| &rewritten.calls);
        if let Some(call) = calls.find(|call| outlives_transaction && !call.function.is_harmless())
        {
            let what = format!("{} in a cursor WITH HOLD", call.function.name);
            return Err(refuse(&what, "Declare the cursor without WITH HOLD."));
        }
        self.mixed.hides_view |= hides_view(&head);
        Ok(Plan {
            evaluates: !matches!(verb, Verb::Prepare(_)) && !only_explains(&head),
            rewritten: rewritten.map(Arc::new),
            verb,
            text,
            offset,
            scope,
            fallback: None,
        })
    }
}

fn verb(head: &[Token<'_>], text: &Text) -> Verb {
    let name = |index: usize| Some(text.encode(&head.get(index)?.name()?));
    let is = |index: usize, words| head.get(index).is_some_and(|token| is_among(token, words));
    let verb = if is(0, "prepare") {
        name(1).map(Verb::Prepare)
    } else if is(0, "declare") {
        name(1).map(Verb::Declare)
    } else if is(0, "deallocate") {
        name(2).or(name(1)).map(Verb::Deallocate)
    } else if is(0, "fetch move") {
        Some(Verb::Fetch)
    } else if is(0, "close") {
        Some(Verb::Close(name(1).filter(|_| !is(1, "all"))))
    } else if is(0, "execute explain create") {
        let keyword = (0..head.len()).find(|&index| is(index, "execute select function"));
        (keyword.filter(|&index| is(index, "execute")))
            .and_then(|index| name(index + 1))
            .map(Verb::Execute)
    } else {
        None
    };
    verb.unwrap_or(Verb::Other)
}

/// Whether the statement is an EXPLAIN without ANALYZE.
fn only_explains(head: &[Token<'_>]) -> bool {
    let analyzes = |pair: &[Token<'_>]| {
        let value = pair[1].text.trim_matches('\'').to_ascii_lowercase();
        is_among(&pair[0], "analyze analyse") && !["false", "off", "0"].contains(&&*value)
    };
    head.first().is_some_and(|first| first.is("explain")) && !head.windows(2).any(analyzes)
}

/// Whether the statement makes a temporary table or view with the name of one of the relay's views.
fn hides_view(head: &[Token<'_>]) -> bool {
    head.windows(3).any(|tokens| {
        is_among(&tokens[0], "temp temporary pg_temp")
            && (tokens[1..].iter().flat_map(Token::name)).any(|name| names::view(&name).is_some())
    }) || head.windows(6).any(|tokens| {
        is_among(&tokens[0], "temp temporary")
            && tokens[4].is("exists")
            && tokens[5]
                .name()
                .is_some_and(|name| names::view(&name).is_some())
    })
}
