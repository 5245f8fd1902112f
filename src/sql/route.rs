//! Decides where a statement runs: in the sender or as SQL, and on a relay here, upstream or both.
//!
//! A relay goes by tokens, since most statements are beyond the parser. This is no guard: SQL that
//! reaches the upstream's slots by another way runs with the client's own rights there.

use walrelay_wire::replication::Command;
use walrelay_wire::{PgError, PgResult, SqlState};

use super::ast::{Expr, Node, Select, Statement, Utility};
use super::lexer::{Kind, Lexer, Token};
use super::parser::{self, is_among};
use crate::backend::{ConnectionKind, Pid};

const LOCAL_VIEWS: [&str; 4] = [
    "pg_replication_slots",
    "pg_stat_replication",
    "pg_stat_replication_slots",
    "pg_stat_wal_receiver",
];
/// What streaming clients ask before they start. A relay answers these itself, or each consumer
/// would need the upstream to be up, and would keep a connection to it.
const STREAMING_FACTS: [&str; 2] = ["data_directory_mode", "wal_segment_size"];
/// The statements that run what they name. Others, such as GRANT, only mention it.
const QUERIES: &str =
    "select with values table insert update delete merge copy explain declare prepare call";
/// The statements that can change the connection's settings or transaction.
const STATEFUL: &str =
    "abort begin commit deallocate discard end release reset rollback savepoint set start";
/// How the query of [`is_slot_sync`] begins and ends. The columns in between differ by version.
const SLOT_SYNC: (&str, &str) = (
    "SELECT slot_name, plugin, confirmed_flush_lsn, restart_lsn, catalog_xmin, two_phase, ",
    " FROM pg_catalog.pg_replication_slots WHERE failover and NOT temporary",
);

#[derive(Clone, Debug, PartialEq)]
pub enum Route {
    /// Because it uses the named view or function.
    Local(String),
    Upstream,
    /// A change to the state that both sides keep. These are the settings that it assigns.
    Both(Vec<Assignment>),
    /// DEALLOCATE, which goes where the named statement is.
    Deallocate(String),
    AlterSystem,
}

/// A setting's name, and its values or `None` for the default.
pub type Assignment = (String, Option<Vec<String>>);

/// What is known of a statement so far.
#[derive(Default)]
struct Scan<'a> {
    first: Option<Token<'a>>,
    /// The latest tokens, the last one first.
    behind: [Option<Token<'a>>; 3],
    /// Of parentheses, and of the blocks in a function's body.
    depth: usize,
    atomic: bool,
    local: Option<String>,
    sets_config: bool,
}

impl<'a> Scan<'a> {
    fn add(&mut self, token: Token<'a>) {
        let first = *self.first.get_or_insert(token);
        let follows = |back: usize, word| self.behind[back].is_some_and(|t| t.is(word));
        if token.is("(") || (self.atomic && token.is("case")) {
            self.depth += 1;
        } else if token.is(")") || (self.atomic && token.is("end")) {
            self.depth = self.depth.saturating_sub(1);
        } else if token.is("atomic") && follows(0, "begin") && first.is("create") {
            (self.depth, self.atomic) = (self.depth + 1, true);
        }
        self.sets_config |= token.is("set_config");
        if self.local.is_none()
            && let Some(name) = self.local_name(&token)
            && (first.is("(") || is_among(&first, QUERIES))
        {
            self.local = Some(name);
        }
        self.behind = [Some(token), self.behind[0], self.behind[1]];
    }

    /// The relay's own view or function whose use `token` completes.
    fn local_name(&self, token: &Token<'_>) -> Option<String> {
        let is = |back: usize, word| self.behind[back].is_some_and(|t| t.is(word));
        let name_at = |back: usize| self.behind.get(back).copied().flatten()?.name();
        let in_catalog = |back| name_at(back).is_some_and(|schema| schema == "pg_catalog");
        let name = match token.kind {
            Kind::Symbol if token.is("(") && (!is(1, ".") || in_catalog(2)) => {
                name_at(0).filter(|name| super::functions::is_local(name))
            }
            Kind::Number
                if is(0, "(") && token.text.parse().is_ok_and(|pid| Pid(pid).is_ours()) =>
            {
                name_at(1)
                    .filter(|name| name == "pg_terminate_backend" || name == "pg_cancel_backend")
            }
            Kind::Word | Kind::QuotedName
                if ["from", "join", "table", "only", ",", "("]
                    .iter()
                    .any(|word| is(0, word))
                    || (is(0, ".") && in_catalog(1)) =>
            {
                token.name().filter(|name| LOCAL_VIEWS.contains(&&**name))
            }
            _ => None,
        };
        name.map(String::from)
    }

    /// `None` for an empty statement.
    fn finish(self, sql: &'a str, end: usize) -> Option<(&'a str, Route)> {
        let first = self.first?;
        let text = &sql[first.at..end];
        let mut words = Lexer::new(text).flatten().skip(1);
        let route = match self.local {
            Some(_) if is_slot_sync(text.as_bytes()) => Route::Upstream,
            Some(name) => Route::Local(name),
            None if first.is("alter") && words.next().is_some_and(|t| t.is("system")) => {
                Route::AlterSystem
            }
            None if self.sets_config || is_among(&first, STATEFUL) => {
                stateful(text).unwrap_or(Route::Upstream)
            }
            None => Route::Upstream,
        };
        Some((text, route))
    }
}

fn stateful(text: &str) -> Option<Route> {
    Some(Route::Both(match parser::parse(text).ok()?.pop()?.0 {
        Statement::Select(select) => constant_set_configs(&select)?,
        Statement::Utility(Utility::Set { name, values, .. }) => vec![(name, values)],
        Statement::Utility(Utility::Reset(Some(name))) => vec![(name, None)],
        Statement::Utility(Utility::Deallocate(Some(name))) => {
            return Some(Route::Deallocate(name));
        }
        Statement::Utility(_) | Statement::Transaction(_) => Vec::new(),
        Statement::Show(_) => return None,
    }))
}

/// The assignments of a SELECT that does nothing but call `set_config` with constants.
fn constant_set_configs(select: &Select) -> Option<Vec<Assignment>> {
    let clauses = [
        &select.filter,
        &select.having,
        &select.limit,
        &select.offset,
    ];
    let keys = select.group_by.len() + select.order_by.len();
    if select.from.is_some() || keys > 0 || clauses.iter().any(|clause| clause.is_some()) {
        return None;
    }
    let assignment = |expr: &Expr| match (
        &expr.node,
        &expr.args.iter().map(|arg| &arg.node).collect::<Vec<_>>()[..],
    ) {
        (Node::Call(call), [Node::String(name), Node::String(value), Node::Bool(_)])
            if call.name == "set_config" =>
        {
            Some((name.clone(), Some(vec![value.clone()])))
        }
        _ => None,
    };
    select
        .items
        .iter()
        .map(|item| assignment(&item.expr))
        .collect()
}

/// Each statement of `sql`, and where it belongs. Text that cannot be cut into tokens is left for
/// the upstream to refuse.
pub fn statements(sql: &str, standard_strings: bool) -> Vec<(&str, Route)> {
    let (mut routes, mut scan) = (Vec::new(), Scan::default());
    for token in Lexer::new(sql).with_standard_strings(standard_strings) {
        match token {
            Ok(token) if token.is(";") && scan.depth == 0 => {
                routes.extend(std::mem::take(&mut scan).finish(sql, token.at))
            }
            Ok(token) => scan.add(token),
            Err(_) => return vec![(sql, Route::Upstream)],
        }
    }
    routes.extend(scan.finish(sql, sql.len()));
    routes
}

/// The sender's command in a query on a replication connection, or `None` if the query is SQL.
/// Notices for the client are added to `notices`.
pub fn replication_command(
    text: &str,
    kind: ConnectionKind,
    notices: &mut Vec<PgError>,
) -> PgResult<Option<Command>> {
    let physical = kind == ConnectionKind::Physical;
    match Command::parse(text, notices) {
        None if physical => {
            let message = "cannot execute SQL commands in WAL sender for physical replication";
            Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message))
        }
        command if physical => command.transpose(),
        // SQL's SHOW does all that the replication command does, and in a relay more.
        Some(Ok(Command::Show(name))) if !STREAMING_FACTS.contains(&name.as_str()) => Ok(None),
        Some(Err(_)) if first_keyword(text) == "SHOW" => Ok(None),
        command => command.transpose(),
    }
}

/// Empty if there is none.
pub fn first_keyword(sql: &str) -> &str {
    let mut tokens = Lexer::new(sql).map_while(Result::ok);
    let first = tokens.find(|token| !token.is(";") && !token.is("("));
    first
        .filter(|token| matches!(token.kind, Kind::Word))
        .map_or("", |token| token.text)
}

/// Whether a standby is asking for the failover slots to copy. It drops its copy of each slot that
/// the answer lacks, so only the primary may answer. The text tells this better than the
/// `application_name`, which a long `cluster_name` fills up.
pub fn is_slot_sync(sql: &[u8]) -> bool {
    sql.starts_with(SLOT_SYNC.0.as_bytes()) && sql.ends_with(SLOT_SYNC.1.as_bytes())
}

pub fn is_copy(sql: &[u8]) -> bool {
    let text = String::from_utf8_lossy(sql);
    Lexer::new(&text)
        .flatten()
        .find(|token| !token.is(";"))
        .is_some_and(|token| token.is("copy"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn letters(sql: &str) -> String {
        let letter = |(_, route)| match route {
            Route::Local(_) => 'L',
            Route::Upstream => 'U',
            Route::Both(_) => 'B',
            Route::Deallocate(_) | Route::AlterSystem => '?',
        };
        statements(sql, true).into_iter().map(letter).collect()
    }

    #[test]
    fn the_sender_shows_only_what_streaming_clients_ask() {
        let command = |text, kind| replication_command(text, kind, &mut Vec::new());
        for (text, for_sender) in [
            ("IDENTIFY_SYSTEM", true),
            ("SHOW wal_segment_size", true),
            ("SHOW work_mem", false),
            (" SHOW TIME ZONE", false),
            ("SELECT 1", false),
        ] {
            let found = command(text, ConnectionKind::Logical).unwrap();
            assert_eq!(found.is_some(), for_sender, "{text}");
        }
        let physical = |text| command(text, ConnectionKind::Physical);
        assert!(physical("SHOW work_mem").unwrap().is_some());
        assert!(physical("SELECT 1").is_err());
    }

    #[test]
    fn only_a_use_makes_a_statement_local() {
        for (sql, expected) in [
            ("select * from PG_CATALOG.\"pg_replication_slots\"", "L"),
            ("select * from t, pg_stat_replication", "L"),
            ("(select pg_catalog.pg_drop_replication_slot('s'))", "L"),
            (
                "select pg_terminate_backend(4194305); select pg_terminate_backend(42)",
                "LU",
            ),
            (
                "select 'pg_replication_slots' as pg_stat_replication -- from pg_stat_replication",
                "U",
            ),
            (
                "select * from mine.pg_replication_slots; select mine.pg_drop_replication_slot()",
                "UU",
            ),
            (
                "grant execute on function pg_drop_replication_slot(name) to a",
                "U",
            ),
            (
                ";; begin; set a = 1; select set_config('a', 'b', true); commit;",
                "BBBB",
            ),
            (
                "set role a; select set_config('a', $1, true); commit prepared 'a'",
                "UUU",
            ),
            (
                "create function f() begin atomic select case when a then 1 end; end; end",
                "UB",
            ),
            (
                "create rule r as on insert to t do (notify a; notify b); select 'x",
                "U",
            ),
        ] {
            assert_eq!(letters(sql), expected, "{sql}");
        }
    }
}
