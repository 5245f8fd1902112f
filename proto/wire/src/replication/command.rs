//! Replication commands, in the syntax of every version from 14 on.

use super::lexer::{Lexer, Token, syntax_error};
use super::limits::{MAX_OPTIONS, check_command, check_options, too_many_options};
use crate::{Lsn, PgError, PgResult, SqlState, TimelineId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    IdentifySystem,
    Show(String),
    TimelineHistory(TimelineId),
    CreateSlot(CreateSlot),
    ReadSlot(String),
    AlterSlot {
        name: String,
        failover: Option<bool>,
        two_phase: Option<bool>,
    },
    DropSlot {
        name: String,
        wait: bool,
    },
    StartPhysical {
        slot: Option<String>,
        start: Lsn,
        timeline: Option<TimelineId>,
    },
    StartLogical {
        slot: String,
        start: Lsn,
        options: Vec<PluginOption>,
    },
    /// The whole command, whose options are left to the server that makes the backup.
    BaseBackup(String),
    UploadManifest,
}

/// An option's name, and its value if it has one.
pub type PluginOption = (String, Option<String>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CreateSlot {
    pub name: String,
    pub temporary: bool,
    pub request: SlotRequest,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SlotRequest {
    Physical {
        reserve_wal: bool,
    },
    Logical {
        plugin: String,
        snapshot: SnapshotAction,
        two_phase: bool,
        failover: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SnapshotAction {
    Export,
    Use,
    Nothing,
}

impl Command {
    /// `None` if `text` does not begin like a replication command, and so is SQL. Notices for the
    /// client are added to `notices`.
    pub fn parse(text: &str, notices: &mut Vec<PgError>) -> Option<PgResult<Command>> {
        let mut lexer = Lexer::new(text);
        let Ok(Token::Keyword(keyword)) = lexer.next() else {
            return None;
        };
        let rule: fn(&mut Parser<'_>) -> PgResult<Command> = match keyword {
            "BASE_BACKUP" => {
                return Some(check_command(text).map(|()| Command::BaseBackup(text.to_owned())));
            }
            "UPLOAD_MANIFEST" => |_| Ok(Command::UploadManifest),
            "IDENTIFY_SYSTEM" => |_| Ok(Command::IdentifySystem),
            "SHOW" => |p| p.setting_name().map(Command::Show),
            "TIMELINE_HISTORY" => |p| p.timeline().map(Command::TimelineHistory),
            "READ_REPLICATION_SLOT" => |p| p.identifier().map(Command::ReadSlot),
            "CREATE_REPLICATION_SLOT" => |p| p.create_slot(),
            "ALTER_REPLICATION_SLOT" => |p| p.alter_slot(),
            "DROP_REPLICATION_SLOT" => |p| p.drop_slot(),
            "START_REPLICATION" => |p| p.start(),
            _ => return None,
        };
        let token = Token::End;
        let mut parser = Parser { lexer, token };
        let command = check_command(text).and_then(|()| parser.whole(rule));
        notices.append(&mut parser.lexer.notices);
        Some(command)
    }

    /// The tag of the CommandComplete that ends it.
    pub fn tag(&self) -> &'static str {
        match self {
            Command::IdentifySystem => "IDENTIFY_SYSTEM",
            Command::Show(_) => "SHOW",
            Command::TimelineHistory(_) => "TIMELINE_HISTORY",
            Command::CreateSlot(_) => "CREATE_REPLICATION_SLOT",
            Command::ReadSlot(_) => "READ_REPLICATION_SLOT",
            Command::AlterSlot { .. } => "ALTER_REPLICATION_SLOT",
            Command::DropSlot { .. } => "DROP_REPLICATION_SLOT",
            Command::StartPhysical { .. } | Command::StartLogical { .. } => "START_REPLICATION",
            Command::BaseBackup(_) => "BASE_BACKUP",
            Command::UploadManifest => "UPLOAD_MANIFEST",
        }
    }
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    token: Token,
}

fn unexpected(token: &Token) -> PgError {
    let found = match token {
        Token::Keyword(word) => (*word).to_owned(),
        Token::Identifier(text) | Token::String(text) => format!("\"{text}\""),
        Token::Number(number) => number.to_string(),
        Token::Lsn(lsn) => lsn.to_string(),
        Token::Symbol(symbol) => format!("\"{symbol}\""),
        Token::End => "end of command".to_owned(),
    };
    syntax_error("syntax error").with_detail(format!("Unexpected {found}."))
}

impl Parser<'_> {
    fn whole(&mut self, rule: fn(&mut Parser<'_>) -> PgResult<Command>) -> PgResult<Command> {
        self.advance()?;
        let command = rule(self)?;
        self.accept(Token::Symbol(';'))?;
        self.expect(Token::End)?;
        Ok(command)
    }

    fn advance(&mut self) -> PgResult<Token> {
        Ok(std::mem::replace(&mut self.token, self.lexer.next()?))
    }

    fn accept(&mut self, token: Token) -> PgResult<bool> {
        Ok(self.token == token && self.advance().map(|_| true)?)
    }

    fn keyword(&mut self, keyword: &'static str) -> PgResult<bool> {
        self.accept(Token::Keyword(keyword))
    }

    fn expect(&mut self, token: Token) -> PgResult<()> {
        self.accept(token)?
            .then_some(())
            .ok_or_else(|| unexpected(&self.token))
    }

    fn identifier(&mut self) -> PgResult<String> {
        match self.advance()? {
            Token::Identifier(name) => Ok(name),
            other => Err(unexpected(&other)),
        }
    }

    fn setting_name(&mut self) -> PgResult<String> {
        let mut name = self.identifier()?;
        while self.accept(Token::Symbol('.'))? {
            name.push('.');
            name.push_str(&self.identifier()?);
        }
        Ok(name)
    }

    fn timeline(&mut self) -> PgResult<TimelineId> {
        match self.advance()? {
            Token::Number(0) => Err(syntax_error("invalid timeline 0")),
            Token::Number(timeline) => Ok(TimelineId(timeline)),
            other => Err(unexpected(&other)),
        }
    }

    fn lsn(&mut self) -> PgResult<Lsn> {
        match self.advance()? {
            Token::Lsn(lsn) => Ok(lsn),
            other => Err(unexpected(&other)),
        }
    }

    /// `(name [value], ...)`
    fn option_list(&mut self) -> PgResult<Vec<PluginOption>> {
        self.expect(Token::Symbol('('))?;
        let mut options = Vec::new();
        while options.len() < MAX_OPTIONS {
            let name = match self.advance()? {
                Token::Identifier(name) => name,
                Token::Keyword(word) => word.to_ascii_lowercase(),
                other => return Err(unexpected(&other)),
            };
            let value = match &self.token {
                Token::Identifier(text) | Token::String(text) => Some(text.clone()),
                Token::Number(number) => Some(number.to_string()),
                _ => None,
            };
            if value.is_some() {
                self.advance()?;
            }
            options.push((name, value));
            if !self.accept(Token::Symbol(','))? {
                self.expect(Token::Symbol(')'))?;
                return check_options(&options).map(|()| options);
            }
        }
        Err(too_many_options())
    }

    /// A list, or the bare keywords that stood in for one before version 15.
    fn slot_options(&mut self) -> PgResult<Options> {
        if self.token == Token::Symbol('(') {
            return self.option_list().map(Options);
        }
        let mut options = Vec::new();
        while options.len() <= MAX_OPTIONS {
            let (name, value) = match self.token {
                Token::Keyword("EXPORT_SNAPSHOT") => ("snapshot", "export"),
                Token::Keyword("NOEXPORT_SNAPSHOT") => ("snapshot", "nothing"),
                Token::Keyword("USE_SNAPSHOT") => ("snapshot", "use"),
                Token::Keyword("RESERVE_WAL") => ("reserve_wal", "true"),
                Token::Keyword("TWO_PHASE") => ("two_phase", "true"),
                _ => return Ok(Options(options)),
            };
            options.push((name.to_owned(), Some(value.to_owned())));
            self.advance()?;
        }
        Err(too_many_options())
    }

    fn create_slot(&mut self) -> PgResult<Command> {
        let name = self.identifier()?;
        let temporary = self.keyword("TEMPORARY")?;
        let plugin = if self.keyword("PHYSICAL")? {
            None
        } else {
            self.expect(Token::Keyword("LOGICAL"))?;
            Some(self.identifier()?)
        };
        let mut options = self.slot_options()?;
        let request = match plugin {
            None => SlotRequest::Physical {
                reserve_wal: options.boolean("reserve_wal")?.unwrap_or(false),
            },
            Some(plugin) => SlotRequest::Logical {
                plugin,
                snapshot: options.snapshot()?,
                two_phase: options.boolean("two_phase")?.unwrap_or(false),
                failover: options.boolean("failover")?.unwrap_or(false),
            },
        };
        options.finish(&["reserve_wal", "snapshot", "two_phase", "failover"])?;
        Ok(Command::CreateSlot(CreateSlot {
            name,
            temporary,
            request,
        }))
    }

    fn alter_slot(&mut self) -> PgResult<Command> {
        let name = self.identifier()?;
        let mut options = Options(self.option_list()?);
        let command = Command::AlterSlot {
            name,
            failover: options.boolean("failover")?,
            two_phase: options.boolean("two_phase")?,
        };
        options.finish(&["failover", "two_phase"])?;
        Ok(command)
    }

    fn drop_slot(&mut self) -> PgResult<Command> {
        Ok(Command::DropSlot {
            name: self.identifier()?,
            wait: self.keyword("WAIT")?,
        })
    }

    fn start(&mut self) -> PgResult<Command> {
        let slot = self
            .keyword("SLOT")?
            .then(|| self.identifier())
            .transpose()?;
        match slot {
            Some(slot) if self.keyword("LOGICAL")? => Ok(Command::StartLogical {
                slot,
                start: self.lsn()?,
                options: match self.token {
                    Token::Symbol('(') => self.option_list()?,
                    _ => Vec::new(),
                },
            }),
            slot => {
                self.keyword("PHYSICAL")?;
                Ok(Command::StartPhysical {
                    slot,
                    start: self.lsn()?,
                    timeline: self
                        .keyword("TIMELINE")?
                        .then(|| self.timeline())
                        .transpose()?,
                })
            }
        }
    }
}

/// A command's options, which are taken out as they are understood.
struct Options(Vec<PluginOption>);

impl Options {
    fn take(&mut self, name: &str) -> Option<Option<String>> {
        let index = self.0.iter().position(|(given, _)| given == name)?;
        Some(self.0.remove(index).1)
    }

    fn boolean(&mut self, name: &str) -> PgResult<Option<bool>> {
        let Some(value) = self.take(name) else {
            return Ok(None);
        };
        match value.map(|value| value.to_ascii_lowercase()).as_deref() {
            None | Some("true" | "on" | "1") => Ok(Some(true)),
            Some("false" | "off" | "0") => Ok(Some(false)),
            Some(_) => Err(syntax_error(format!("{name} requires a Boolean value"))),
        }
    }

    fn snapshot(&mut self) -> PgResult<SnapshotAction> {
        match self.take("snapshot").as_ref().map(Option::as_deref) {
            None | Some(Some("export")) => Ok(SnapshotAction::Export),
            Some(Some("use")) => Ok(SnapshotAction::Use),
            Some(Some("nothing")) => Ok(SnapshotAction::Nothing),
            Some(None) => Err(syntax_error("snapshot requires a parameter")),
            Some(Some(other)) => Err(PgError::new(
                SqlState::INVALID_PARAMETER_VALUE,
                format!(
                    "unrecognized value for CREATE_REPLICATION_SLOT option \"snapshot\": \"{other}\""
                ),
            )),
        }
    }

    /// Fails on an option that nobody took out: it was repeated, is for the other kind of slot, or
    /// is not among the `known`.
    fn finish(self, known: &[&str]) -> PgResult<()> {
        match self.0.first() {
            None => Ok(()),
            Some((name, _)) if known.contains(&name.as_str()) => {
                Err(syntax_error("conflicting or redundant options"))
            }
            Some((name, _)) => Err(PgError::new(
                SqlState::INTERNAL_ERROR,
                format!("unrecognized option: {name}"),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> PgResult<Command> {
        Command::parse(text, &mut Vec::new()).expect("a replication command")
    }

    #[test]
    fn old_and_new_option_syntax_agree() {
        for (old, new) in [
            (
                "s LOGICAL p NOEXPORT_SNAPSHOT TWO_PHASE",
                "\"s\" LOGICAL \"p\" ( TWO_PHASE, SNAPSHOT 'nothing');",
            ),
            (
                "S TEMPORARY PHYSICAL RESERVE_WAL",
                "s TEMPORARY PHYSICAL (reserve_wal on)",
            ),
        ] {
            let [old, new] =
                [old, new].map(|rest| parse(&format!("CREATE_REPLICATION_SLOT {rest}")));
            assert_eq!(old.unwrap(), new.unwrap());
        }
    }

    #[test]
    fn plugin_options_keep_their_text() {
        assert_eq!(
            parse(r#"START_REPLICATION SLOT "a""b" LOGICAL A/0000000F ("x-y" 'it''s', flag)"#),
            Ok(Command::StartLogical {
                slot: "a\"b".into(),
                start: Lsn(0xA_0000_000F),
                options: vec![("x-y".into(), Some("it's".into())), ("flag".into(), None)],
            })
        );
    }

    #[test]
    fn sql_is_not_a_command() {
        for sql in ["", "identify_system", "SELECT 1", "show x", "'", "WAIT"] {
            assert_eq!(Command::parse(sql, &mut Vec::new()), None, "{sql}");
        }
    }

    #[test]
    fn mistakes_are_syntax_errors() {
        for text in [
            "IDENTIFY_SYSTEM; IDENTIFY_SYSTEM",
            "START_REPLICATION",
            "START_REPLICATION LOGICAL 0/0",
            "START_REPLICATION 0/0 TIMELINE 0",
            "DROP_REPLICATION_SLOT \"a",
            "CREATE_REPLICATION_SLOT a PHYSICAL TWO_PHASE",
            "CREATE_REPLICATION_SLOT a LOGICAL p (failover, failover)",
        ] {
            assert_eq!(
                parse(text).unwrap_err().code,
                SqlState::SYNTAX_ERROR,
                "{text}"
            );
        }
    }
}
