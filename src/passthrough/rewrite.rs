//! Rewrites a statement that uses the relay's views or functions, so that the upstream can run it.
//!
//! Each view, and each function's result, becomes an expression that reads a setting. The session
//! stores the relay's rows in that setting as a bound value, so they are never SQL text. A function
//! that acts becomes an expression that notes its arguments in another setting, from which the
//! session learns what to do. All other text stays as the client wrote it.
//!
//! This module is pure. What it cannot rewrite faithfully it refuses, with a hint.

mod block;
mod call;
mod edits;
mod scan;
#[cfg(test)]
mod tests;

use walrelay_wire::{PgError, PgResult, Severity, SqlState};

use self::edits::{Edits, Origins};
use self::scan::{Scan, Site, What, follows, is_at};
use super::names::{self, ACTIVITY, Function};
use super::route::QUERIES;
use crate::lexer::{Kind, Lexer, Token, is_among};

const MAX_TOKENS: usize = 1_000_000;
const MAX_USES: usize = 100;
/// The keywords that can follow an item of FROM, and so are not its alias.
const AFTER_A_TABLE: &str = "where group having window order limit offset fetch for union \
    intersect except join inner left right full cross natural on using returning into with \
    tablesample when";

/// The names of the settings that a rewritten statement uses.
pub struct Settings {
    /// The start of the names that it reads. Statements that are open together need different ones.
    pub scope: String,
    /// Where it notes each call that it makes, as a JSON array of [`Call::setting`] and an array of
    /// the arguments.
    pub notes: String,
}

#[derive(Debug)]
pub struct Rewritten {
    pub sql: String,
    /// Each view that it reads, and the setting that must hold the rows as a JSON array of objects.
    pub views: Vec<(&'static str, String)>,
    pub calls: Vec<Call>,
    origins: Origins,
}

#[derive(Debug)]
pub struct Call {
    pub function: &'static Function,
    /// The setting that must hold the function's result.
    pub setting: String,
    /// The same call for the relay to run, with a parameter for each argument.
    pub local_sql: String,
    /// For each argument, the name of its parameter.
    pub parameters: Vec<&'static str>,
    /// A query for the upstream, if the relay must make the call before the statement runs. Each
    /// row has the arguments of one call, as a JSON array in UTF-8. It may use the statement's
    /// parameters and views.
    pub arguments: Option<String>,
}

impl Rewritten {
    /// Where in `original` an error lies that the upstream found at `position`. Both count
    /// characters from 1.
    pub fn original_position(&self, original: &str, position: usize) -> usize {
        let offset = self.sql.char_indices().nth(position.saturating_sub(1));
        let offset = self.origins.of(offset.map_or(self.sql.len(), |at| at.0));
        1 + original
            .char_indices()
            .take_while(|at| at.0 < offset)
            .count()
    }
}

/// Rewrites one statement. `None` if the upstream can run it as it is.
pub fn rewrite(
    sql: &str,
    standard_strings: bool,
    settings: &Settings,
) -> PgResult<Option<Rewritten>> {
    let Some(tokens) = tokenize(sql, standard_strings)? else {
        return Ok(None);
    };
    // PostgreSQL reads `(value).name` as a call of the function `name`.
    let fields = (2..tokens.len()).filter(|&at| tokens[at - 2].is(")") && tokens[at - 1].is("."));
    let mut fields = fields.filter_map(|at| tokens[at].name());
    if let Some(name) = fields.find(|name| names::relay_functions().any(|known| known == name)) {
        let what = format!("{name} written as a field");
        return Err(refuse(&what, "Call it with its arguments in parentheses."));
    }
    if is_at(&tokens, 0, "do") {
        block::rewrite(&tokens, standard_strings, settings)
    } else if is_at(&tokens, 0, "( create execute") || is_at(&tokens, 0, QUERIES) {
        Rewriter::new(sql, &tokens, settings, false)?.finish()
    } else {
        Ok(None)
    }
}

/// A warning, if `sql` stores a query that names one of the relay's views or functions. The
/// upstream runs such a query later without the relay.
pub fn definition_warning(sql: &str, standard_strings: bool) -> Option<PgError> {
    let tokens = || {
        Lexer::new(sql)
            .with_standard_strings(standard_strings)
            .flatten()
    };
    let mut start = tokens().take(5);
    let defines = start.next()?.is("create")
        && start.any(|token| is_among(&token, "view function procedure rule"));
    let mut body = tokens().skip_while(|token| !is_among(token, "as return begin"));
    let name = defines.then(|| body.find_map(|token| names::mentioned_in(token.text)))??;
    let message = format!("{name} in this definition will be the upstream's, not the relay's");
    let warning = PgError::new(SqlState::WARNING, message).with_severity(Severity::Warning);
    Some(
        warning.with_hint("Use it directly in a statement to reach the relay's slots and senders."),
    )
}

/// Puts the arguments of the EXECUTE statement `execute` in place of the parameters of `query`.
pub fn with_arguments_of(execute: &str, query: &str, standard_strings: bool) -> PgResult<String> {
    let tokens = tokenize(execute, standard_strings)?.unwrap_or_default();
    let scan = Scan::of(&tokens, false);
    let given = Edits::new(execute, &tokens);
    let keyword = tokens.iter().position(|token| token.is("execute"));
    let open = keyword
        .map(|at| at + 2)
        .filter(|&at| is_at(&tokens, at, "("));
    let arguments = open.map_or(Vec::new(), |open| scan.split(&tokens, open));
    let tokens = tokenize(query, standard_strings)?.unwrap_or_default();
    let mut edits = Edits::new(query, &tokens);
    for (index, token) in tokens.iter().enumerate() {
        if token.kind == Kind::Parameter
            && let Ok(number @ 1..) = token.text[1..].parse::<usize>()
            && let Some(argument) = arguments.get(number - 1)
        {
            let value = format!("({})", given.part(argument.clone()));
            edits.replace(index..index + 1, &value);
        }
    }
    Ok(edits.whole().0)
}

/// `None` for text that cannot be cut into tokens, which the upstream will refuse.
fn tokenize(sql: &str, standard_strings: bool) -> PgResult<Option<Vec<Token<'_>>>> {
    let lexer = Lexer::new(sql).with_standard_strings(standard_strings);
    match lexer.take(MAX_TOKENS + 1).collect::<PgResult<Vec<_>>>() {
        Ok(tokens) if tokens.len() > MAX_TOKENS => Err(too_complex(MAX_TOKENS, "tokens")),
        tokens => Ok(tokens.ok()),
    }
}

fn too_complex(limit: usize, what: &str) -> PgError {
    let message =
        format!("a statement that uses the relay's views or functions can have {limit} {what}");
    PgError::new(SqlState::STATEMENT_TOO_COMPLEX, message)
}

/// The error for SQL that cannot be made to see, or to act on, the relay's slots.
pub fn refuse(what: &str, hint: &str) -> PgError {
    let message = format!("{what} is not supported through a relay");
    PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message).with_hint(hint)
}

struct Rewriter<'a> {
    tokens: &'a [Token<'a>],
    scan: Scan,
    edits: Edits<'a>,
    settings: &'a Settings,
    /// Whether the tokens are the body of a DO block.
    in_block: bool,
}

impl<'a> Rewriter<'a> {
    fn new(
        sql: &'a str,
        tokens: &'a [Token<'a>],
        settings: &'a Settings,
        in_block: bool,
    ) -> PgResult<Rewriter<'a>> {
        let mut scan = Scan::of(tokens, in_block);
        // A call whose parenthesis is never closed is a syntax error, so it cannot run.
        let partners = &scan.partners;
        (scan.sites)
            .retain(|site| !matches!(site.what, What::Call(_)) || partners[site.name.end] > 0);
        if scan.sites.len() > MAX_USES {
            return Err(too_complex(MAX_USES, "such uses"));
        }
        Ok(Rewriter {
            tokens,
            scan,
            edits: Edits::new(sql, tokens),
            settings,
            in_block,
        })
    }

    fn finish(mut self) -> PgResult<Option<Rewritten>> {
        let (mut views, mut calls) = (Vec::new(), Vec::new());
        let sites = self.scan.sites.clone();
        for site in &sites {
            match site.what {
                What::View(view) | What::WholeView(view) => {
                    let setting = format!("{}_{view}", self.settings.scope);
                    self.view(site, view, &setting);
                    if views.iter().all(|&(known, _)| known != view) {
                        views.push((view, setting));
                    }
                }
                What::Column => self.edits.replace(site.name.start..site.name.end - 1, ""),
                What::Call(function) => calls.push((site, self.call(site, function)?)),
            }
        }
        if views.is_empty() && calls.is_empty() {
            return Ok(None);
        }
        for (site, call) in &mut calls {
            call.arguments = self.argument_query(site, call.function)?;
        }
        let (sql, origins) = self.edits.whole();
        Ok(Some(Rewritten {
            sql,
            views,
            calls: calls.into_iter().map(|(_, call)| call).collect(),
            origins,
        }))
    }

    fn view(&mut self, site: &Site, view: &str, setting: &str) {
        let (tokens, mut range) = (self.tokens, site.name.clone());
        let rows = format!("pg_catalog.current_setting('{setting}')::pg_catalog.json");
        let select = |row_type: &str, rows: &str| {
            format!("SELECT * FROM pg_catalog.json_populate_recordset(NULL::{row_type}, {rows})")
        };
        let query = if range.len() > 1 {
            let ours = select(&format!("pg_catalog.{view}"), &rows);
            match view {
                ACTIVITY => format!("SELECT * FROM pg_catalog.{view} UNION ALL {ours}"),
                _ => ours,
            }
        } else {
            // A name without a schema may mean a table of the user's, which only the upstream knows.
            let is_view =
                format!("pg_catalog.pg_table_is_visible('pg_catalog.{view}'::pg_catalog.regclass)");
            let ours = select(view, &format!("CASE WHEN {is_view} THEN {rows} END"));
            match view {
                ACTIVITY => format!("SELECT * FROM {view} UNION ALL {ours}"),
                _ => format!("SELECT * FROM {view} WHERE NOT {is_view} UNION ALL {ours}"),
            }
        };
        let is_whole = matches!(site.what, What::WholeView(_));
        range.start -= usize::from(follows(tokens, range.start, "only table"));
        range.end += usize::from(is_at(tokens, range.end, "*"));
        let text = match (is_whole, self.has_alias(range.end)) {
            (true, _) => format!("SELECT * FROM ({query}) AS {view}"),
            (false, true) => format!("({query})"),
            (false, false) => format!("({query}) AS {view}"),
        };
        self.edits.replace(range, &text);
    }

    /// Whether the item of FROM that ends before the token `next` has an alias.
    fn has_alias(&self, next: usize) -> bool {
        self.tokens.get(next).is_some_and(|token| {
            token.name().is_some()
                && !is_among(token, AFTER_A_TABLE)
                && !(self.in_block && is_among(token, "loop then"))
        })
    }
}
