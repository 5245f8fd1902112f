//! A recursive-descent parser for the statements that walrelay runs.
//!
//! Valid SQL beyond them is refused with 0A000 and the name of the construct. Nesting and length
//! are bounded, so no text can exhaust the stack here or in a later stage.

mod expression;
mod query;

use walrelay_wire::{PgError, PgResult, SqlState};

use super::ast::{Control, Modes, Statement, Utility};
use crate::lexer::{Kind, Lexer, Token, error_at, is_among};

/// How deep expressions may nest.
pub const MAX_DEPTH: usize = 100;
/// How many SELECTs and FROM items one statement may hold.
const MAX_RELATIONS: usize = 32;
const MAX_TOKENS: usize = 1_000_000;

/// The first words of PostgreSQL's other statements.
const OTHER_STATEMENTS: &str = "alter analyse analyze call close cluster comment copy create \
    declare delete discard do drop execute explain fetch grant import insert listen load lock \
    merge move notify prepare reassign refresh reindex revoke security table truncate unlisten \
    update vacuum values with";

/// Words that cannot be a bare name or alias.
const RESERVED: &str = "all and any array as asc between both case cast collate create cross \
    default desc distinct else end except false fetch filter for from full group having ilike in \
    inner intersect into is isnull join lateral left like limit natural not notnull null offset on \
    only or order outer over right select similar some table then to true union using variadic \
    when where window with";

pub fn too_complex(detail: String) -> PgError {
    PgError::new(SqlState::STATEMENT_TOO_COMPLEX, "statement is too complex").with_detail(detail)
}

pub fn too_deep() -> PgError {
    too_complex(format!("Expressions may nest {MAX_DEPTH} levels deep."))
}

/// All statements of `sql`, each with its text. Positions in errors count bytes.
pub fn parse(sql: &str) -> PgResult<Vec<(Statement, &str)>> {
    let tokens: Vec<_> = Lexer::new(sql)
        .take(MAX_TOKENS + 1)
        .collect::<PgResult<_>>()?;
    if tokens.len() > MAX_TOKENS {
        return Err(too_complex(format!(
            "A query may have {MAX_TOKENS} tokens."
        )));
    }
    let mut parser = Parser {
        rest: &tokens,
        end: sql.len(),
        depth: 0,
        relations: 0,
    };
    let mut statements = Vec::new();
    while !parser.rest.is_empty() {
        if !parser.eat(";") {
            parser.relations = 0;
            let start = parser.at();
            statements.push((parser.statement()?, &sql[start..parser.at()]));
            if !parser.at_end() {
                return Err(parser.unexpected());
            }
        }
    }
    Ok(statements)
}

struct Parser<'a> {
    rest: &'a [Token<'a>],
    end: usize,
    depth: usize,
    relations: usize,
}

impl<'a> Parser<'a> {
    fn at(&self) -> usize {
        self.rest.first().map_or(self.end, |token| token.at)
    }

    fn at_end(&self) -> bool {
        self.rest.is_empty() || self.sees(";")
    }

    /// Whether the keywords or symbols in `words`, which spaces separate, come next.
    fn sees(&self, words: &str) -> bool {
        let mut tokens = self.rest.iter();
        words.as_bytes().split(|&b| b == b' ').all(|word| {
            tokens
                .next()
                .is_some_and(|token| token.text.as_bytes().eq_ignore_ascii_case(word))
        })
    }

    fn eat(&mut self, words: &str) -> bool {
        let seen = self.sees(words);
        if seen {
            self.rest = &self.rest[words.split(' ').count()..];
        }
        seen
    }

    fn expect(&mut self, words: &str) -> PgResult<()> {
        match words.split(' ').all(|word| self.eat(word)) {
            true => Ok(()),
            false => Err(self.unexpected()),
        }
    }

    fn next_if(&mut self, wanted: impl FnOnce(&Token<'a>) -> bool) -> Option<&'a Token<'a>> {
        self.rest.first().filter(|token| wanted(token))?;
        self.rest.split_off_first()
    }

    fn unexpected(&self) -> PgError {
        match self.rest.first() {
            Some(token) => token.syntax_error(),
            None => error_at(
                SqlState::SYNTAX_ERROR,
                "syntax error at end of input",
                self.end,
            ),
        }
    }

    fn unsupported(&self, what: &str) -> PgError {
        super::unsupported(what).with_position(self.at() + 1)
    }

    /// Fails if one of the `constructs` comes next.
    fn refuse(&self, constructs: &[&str]) -> PgResult<()> {
        match constructs.iter().find(|words| self.sees(words)) {
            Some(words) => Err(self.unsupported(words)),
            None => Ok(()),
        }
    }

    /// Any word, reserved or not, or a quoted name.
    fn label(&mut self) -> PgResult<String> {
        let token = self.next_if(|token| matches!(token.kind, Kind::Word | Kind::QuotedName));
        token
            .and_then(Token::name)
            .map(String::from)
            .ok_or_else(|| self.unexpected())
    }

    fn sees_name(&self) -> bool {
        self.rest.first().is_some_and(|token| {
            matches!(token.kind, Kind::Word | Kind::QuotedName) && !is_among(token, RESERVED)
        })
    }

    fn name(&mut self) -> PgResult<String> {
        if self.sees_name() {
            self.label()
        } else {
            Err(self.unexpected())
        }
    }

    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> PgResult<T>) -> PgResult<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn statement(&mut self) -> PgResult<Statement> {
        if self.sees("select") || self.sees("(") {
            return self.select().map(Statement::Select);
        }
        if self.eat("show") {
            return self.setting_or_all().map(Statement::Show);
        }
        if let Some(control) = self.control()? {
            return Ok(Statement::Transaction(control));
        }
        self.utility().map(Statement::Utility)
    }

    fn control(&mut self) -> PgResult<Option<Control>> {
        self.refuse(&[
            "COMMIT PREPARED",
            "ROLLBACK PREPARED",
            "PREPARE TRANSACTION",
        ])?;
        if self.eat("start transaction") {
            let (tag, modes) = ("START TRANSACTION", self.modes()?);
            return Ok(Some(Control::Begin { tag, modes }));
        }
        if self.eat("savepoint") {
            return Ok(Some(Control::Savepoint(self.name()?)));
        }
        if self.eat("release") {
            return Ok(Some(Control::Release(self.savepoint_name()?)));
        }
        let Some(verb) = self.next_if(|token| is_among(token, "begin commit end rollback abort"))
        else {
            return Ok(None);
        };
        let _ = self.eat("work") || self.eat("transaction");
        if verb.is("begin") {
            let (tag, modes) = ("BEGIN", self.modes()?);
            return Ok(Some(Control::Begin { tag, modes }));
        }
        if verb.is("rollback") && self.eat("to") {
            return Ok(Some(Control::RollbackTo(self.savepoint_name()?)));
        }
        let chain = !self.eat("and no chain") && self.eat("and chain");
        Ok(Some(match is_among(verb, "commit end") {
            true => Control::Commit { chain },
            false => Control::Rollback { chain },
        }))
    }

    fn savepoint_name(&mut self) -> PgResult<String> {
        match self.eat("savepoint") && self.at_end() {
            true => Ok("savepoint".to_owned()),
            false => self.name(),
        }
    }

    fn modes(&mut self) -> PgResult<Modes> {
        const LEVELS: [&str; 4] = [
            "serializable",
            "repeatable read",
            "read committed",
            "read uncommitted",
        ];
        let mut modes = Modes::default();
        while !self.at_end() {
            if modes != Modes::default() {
                self.eat(",");
            }
            if self.eat("isolation level") {
                let level = LEVELS.into_iter().find(|level| self.eat(level));
                modes.isolation = Some(level.ok_or_else(|| self.unexpected())?);
            } else if self.eat("read only") {
                modes.read_only = Some(true);
            } else if self.eat("read write") {
                modes.read_only = Some(false);
            } else {
                modes.deferrable = Some(!self.eat("not"));
                self.expect("deferrable")?;
            }
        }
        Ok(modes)
    }

    fn utility(&mut self) -> PgResult<Utility> {
        Ok(if self.eat("set") {
            self.set()?
        } else if self.eat("reset") {
            self.refuse(&["ROLE", "SESSION AUTHORIZATION"])?;
            Utility::Reset(self.setting_or_all()?)
        } else if self.eat("alter system") {
            let (name, values) = if self.eat("reset") {
                (self.setting_or_all()?, None)
            } else {
                self.expect("set")?;
                (Some(self.setting()?), self.assigned_values()?)
            };
            Utility::AlterSystem { name, values }
        } else if self.eat("create database") {
            let name = self.name()?;
            if !self.at_end() {
                return Err(self.unsupported("CREATE DATABASE with options"));
            }
            Utility::CreateDatabase(name)
        } else if self.eat("drop database") {
            let (if_exists, name) = (self.eat("if exists"), self.name()?);
            let force = self.eat("with ( force )") || self.eat("( force )");
            Utility::DropDatabase {
                name,
                if_exists,
                force,
            }
        } else if self.eat("checkpoint") {
            Utility::Checkpoint
        } else if self.eat("discard all") {
            Utility::DiscardAll
        } else if self.eat("deallocate") {
            self.eat("prepare");
            Utility::Deallocate(if self.eat("all") {
                None
            } else {
                Some(self.name()?)
            })
        } else {
            return Err(self.other_statement());
        })
    }

    fn other_statement(&self) -> PgError {
        let words = match self.rest {
            [verb, object, ..] if is_among(verb, "alter create discard drop") => {
                format!("{} {}", verb.text, crate::lexer::clip_name(object.text))
            }
            [verb, ..] if is_among(verb, OTHER_STATEMENTS) => verb.text.to_owned(),
            _ => return self.unexpected(),
        };
        self.unsupported(&words.to_ascii_uppercase())
    }

    fn set(&mut self) -> PgResult<Utility> {
        let session = self.eat("session characteristics as");
        let local = self.eat("local");
        let _ = local || self.sees("session authorization") || self.eat("session");
        for form in [
            "ROLE",
            "SESSION AUTHORIZATION",
            "CONSTRAINTS",
            "TRANSACTION SNAPSHOT",
        ] {
            if self.sees(form) {
                return Err(self.unsupported(&format!("SET {form}")));
            }
        }
        if self.eat("transaction") {
            if self.at_end() {
                return Err(self.unexpected());
            }
            return Ok(Utility::SetModes {
                modes: self.modes()?,
                session,
            });
        }
        let forms = [
            ("time zone", "TimeZone"),
            ("names", "client_encoding"),
            ("schema", "search_path"),
        ];
        let (name, values) = match forms.into_iter().find(|(words, _)| self.eat(words)) {
            Some((_, name)) if self.eat("default") || self.eat("local") => (name.to_owned(), None),
            Some((_, name @ "TimeZone")) if self.eat("interval") => {
                (name.to_owned(), Some(vec![self.zone_interval()?]))
            }
            Some((_, name)) => (name.to_owned(), Some(vec![self.setting_value()?])),
            None => (self.setting()?, self.assigned_values()?),
        };
        Ok(Utility::Set {
            name,
            values,
            local,
        })
    }

    /// What follows `SET TIME ZONE INTERVAL`, as a value of the setting.
    fn zone_interval(&mut self) -> PgResult<String> {
        let text = self.next_if(Token::is_string);
        let text = text.ok_or_else(|| self.unexpected())?.string()?;
        let is_number = text.parse::<f64>().is_ok();
        let unit = match ["hour to minute", "hour"].map(|words| self.eat(words)) {
            [true, _] if is_number => " minutes",
            [_, true] if is_number => " hours",
            _ => "",
        };
        Ok(format!("INTERVAL '{text}{unit}'"))
    }

    fn setting_or_all(&mut self) -> PgResult<Option<String>> {
        let forms = [
            ("time zone", "TimeZone"),
            ("transaction isolation level", "transaction_isolation"),
            ("session authorization", "session_authorization"),
        ];
        match forms.into_iter().find(|(words, _)| self.eat(words)) {
            Some((_, name)) => Ok(Some(name.to_owned())),
            None if self.eat("all") => Ok(None),
            None => self.setting().map(Some),
        }
    }

    fn setting(&mut self) -> PgResult<String> {
        let mut name = self.name()?;
        while self.eat(".") {
            name.push('.');
            name.push_str(&self.label()?);
        }
        Ok(name)
    }

    fn assigned_values(&mut self) -> PgResult<Option<Vec<String>>> {
        if !self.eat("=") {
            self.expect("to")?;
        }
        if self.eat("default") {
            Ok(None)
        } else {
            self.list(Self::setting_value).map(Some)
        }
    }

    fn setting_value(&mut self) -> PgResult<String> {
        if let Some(string) = self.next_if(Token::is_string) {
            return string.string();
        }
        let sign = if !self.eat("+") && self.eat("-") {
            "-"
        } else {
            ""
        };
        match self.number()? {
            Some(digits) => Ok(format!("{sign}{digits}")),
            None if sign.is_empty() => self.label(),
            None => Err(self.unexpected()),
        }
    }

    fn number(&mut self) -> PgResult<Option<&'a str>> {
        match self.next_if(|token| token.kind == Kind::Number) {
            Some(token) if token.text.parse::<f64>().is_err() => {
                let text = crate::lexer::clip_name(token.text);
                let message = format!("trailing junk after numeric literal at or near \"{text}\"");
                Err(error_at(SqlState::SYNTAX_ERROR, message, token.at))
            }
            token => Ok(token.map(|token| token.text)),
        }
    }
}
