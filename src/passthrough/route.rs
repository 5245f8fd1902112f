//! Decides where a relay runs a statement: here, upstream or on both sides.
//!
//! It looks at tokens only, since walrelay cannot parse most statements. Routing is not access
//! control: SQL that reaches the upstream's slots by another way, such as a function's body, runs
//! there with the client's own rights.

use walrelay_wire::{PgError, PgResult, SqlState};

use super::{Link, names};
use crate::backend::Pid;
use crate::lexer::{Kind, Lexer, Token, is_among};

/// The statements that run the functions and read the views that they name.
/// Others, such as GRANT, only mention them.
pub(super) const QUERIES: &str =
    "select with values table insert update delete merge copy explain declare prepare call";
/// The statements that can refer to a prepared statement or a cursor by its name.
const REFERRING: &str = "prepare execute explain create deallocate declare fetch move close";
/// The statements that can change the connection's settings or transaction.
const STATEFUL: &str =
    "abort begin commit deallocate discard end release reset rollback savepoint set start";
/// How the query of [`is_slot_sync`] begins and ends. The columns in between differ by version.
const SLOT_SYNC: (&str, &str) = (
    "SELECT slot_name, plugin, confirmed_flush_lsn, restart_lsn, catalog_xmin, two_phase, ",
    " FROM pg_catalog.pg_replication_slots WHERE failover and NOT temporary",
);

/// What the tokens of one statement say about where it belongs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// It seems to use a view or function of the relay's alone, so the relay may be able to run it.
    Local,
    /// It runs upstream, but names something for which it may have to be rewritten.
    Mentions,
    Upstream,
    /// It may change the session's settings, transaction or prepared statements. The caller of
    /// [`destination`] parses it and chooses a [`Side`].
    Stateful,
    AlterSystem,
}

/// Where a [`Route::Stateful`] statement runs.
pub enum Side {
    Here,
    Upstream,
    Both,
}

/// Where a whole message goes.
pub enum Destination {
    Here,
    /// For each statement of a simple query, its text if the relay must repeat it afterwards.
    Upstream(Vec<Option<String>>),
    /// It may need both sides, which takes a closer look. The list is as for `Upstream`.
    Mixed(Vec<Option<String>>),
}

/// Where the text of a Query message, or of a Parse message if not `simple`, goes. `link` is the
/// session's upstream connection, if one is open. `tracking` says that the upstream holds a
/// rewritten statement or cursor, to which the text may refer.
pub fn destination(
    sql: &[u8],
    simple: bool,
    link: Option<&Link>,
    tracking: bool,
    mut side_of: impl FnMut(&str) -> Side,
) -> PgResult<Destination> {
    let text = String::from_utf8_lossy(sql);
    let standard_strings = link.is_none_or(|link| link.standard_strings);
    let (mut mixed, mut local, mut remote, mut shared) = (false, false, false, Vec::new());
    for (statement, route) in statements(&text, standard_strings) {
        let mut both = false;
        match route {
            Route::Local | Route::Mentions => mixed = true,
            Route::Stateful => match side_of(statement) {
                Side::Here => local = true,
                // The relay cannot repeat a statement that is not UTF-8.
                Side::Both if text.as_bytes() == sql => both = true,
                _ => remote = true,
            },
            Route::Upstream => remote = true,
            Route::AlterSystem => return Err(alter_system_refused()),
        }
        let mut words = Lexer::new(statement).flatten();
        mixed |= tracking
            && words
                .next()
                .is_some_and(|first| is_among(&first, REFERRING));
        shared.push(both.then(|| statement.to_owned()));
    }
    if mixed || (local && remote) {
        return Ok(Destination::Mixed(shared));
    }
    // With a link, one round trip serves a simple query that only changes shared state.
    let forward = remote || (simple && !local && !shared.is_empty() && link.is_some());
    Ok(if forward {
        Destination::Upstream(shared)
    } else {
        Destination::Here
    })
}

fn alter_system_refused() -> PgError {
    let message = "ALTER SYSTEM is not passed through a relay";
    PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message).with_hint(
        "Connect to the database \"walrelay\" to change the relay's settings, \
         or to the upstream itself to change its.",
    )
}

/// What is known of a statement so far.
#[derive(Default)]
struct Scan<'a> {
    first: Option<Token<'a>>,
    /// The latest tokens, the last one first.
    behind: [Option<Token<'a>>; 3],
    /// How many parentheses, and blocks of a `BEGIN ATOMIC` body, are open.
    depth: usize,
    atomic: bool,
    local: bool,
    mentions: bool,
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
        let is_query = || first.is("(") || is_among(&first, QUERIES);
        self.local = self.local || (self.completes_use(&token) && is_query());
        self.mentions = self.mentions
            || match token.name() {
                Some(name) => names::view(&name).is_some() || names::function(&name).is_some(),
                None if token.is_string() && first.is("create") => {
                    names::mentioned_in(token.text).is_some()
                }
                None => first.is("do"),
            };
        self.behind = [Some(token), self.behind[0], self.behind[1]];
    }

    /// Whether `token` completes a use of a view or function of the relay's alone.
    fn completes_use(&self, token: &Token<'_>) -> bool {
        let is = |back: usize, word| self.behind[back].is_some_and(|t| t.is(word));
        let name_at = |back: usize| self.behind.get(back).copied().flatten()?.name();
        let in_catalog = |back| name_at(back).is_some_and(|schema| schema == "pg_catalog");
        let name = match token.kind {
            Kind::Symbol if token.is("(") && (!is(1, ".") || in_catalog(2)) => {
                name_at(0).filter(|name| names::relay_functions().any(|known| known == name))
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
                token.name().filter(|name| names::VIEWS.contains(&&**name))
            }
            _ => None,
        };
        name.is_some()
    }

    /// `None` for an empty statement.
    fn finish(self, sql: &'a str, end: usize) -> Option<(&'a str, Route)> {
        let first = self.first?;
        let text = &sql[first.at..end];
        let mut words = Lexer::new(text).flatten().skip(1);
        let route = if is_slot_sync(text.as_bytes()) {
            Route::Upstream
        } else if self.local {
            Route::Local
        } else if first.is("alter") && words.next().is_some_and(|t| t.is("system")) {
            Route::AlterSystem
        } else if is_among(&first, STATEFUL) || (self.sets_config && !self.mentions) {
            Route::Stateful
        } else if self.mentions {
            Route::Mentions
        } else {
            Route::Upstream
        };
        Some((text, route))
    }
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

/// Whether a standby is asking for the failover slots to copy. It drops its copy of each slot that
/// the answer lacks, so only the primary may answer. The query's text is checked, and not
/// `application_name`, from which a long `cluster_name` pushes out the worker's name.
pub fn is_slot_sync(sql: &[u8]) -> bool {
    sql.starts_with(SLOT_SYNC.0.as_bytes()) && sql.ends_with(SLOT_SYNC.1.as_bytes())
}

/// Whether `sql` is a COPY statement.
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
            Route::Local => 'L',
            Route::Upstream | Route::Mentions => 'U',
            Route::Stateful => 'S',
            Route::AlterSystem => '?',
        };
        statements(sql, true).into_iter().map(letter).collect()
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
                "SSSS",
            ),
            (
                "set role a; select set_config('a', $1, true); commit prepared 'a'",
                "SSS",
            ),
            (
                "create function f() begin atomic select case when a then 1 end; end; end",
                "US",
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
