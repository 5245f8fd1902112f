//! Answers psql's `\d` and `\l` on a primary and in a relay's console.
//!
//! Their queries join catalogs that walrelay does not have. Each is recognized by how it begins,
//! and replaced with a query of walrelay's own views. A view's name serves as its OID, which psql
//! only hands back.

use crate::lexer::Lexer;
use crate::pgclient::quote_literal;

/// The query to run in place of `sql`, if that is one of psql's.
pub fn translate(sql: &str) -> Option<String> {
    let begins = |start| sql.starts_with(start);
    let after = |marker| Some(quote_literal(&string_after(sql, marker)?));
    let views = || {
        let (name, schema) = (like(sql, "c.relname"), like(sql, "n.nspname"));
        format!("FROM walrelay_columns WHERE view_name LIKE {name} AND 'pg_catalog' LIKE {schema}")
    };
    Some(
        if begins("SELECT n.nspname as \"Schema\",\n  c.relname as \"Name\",") {
            // `\dt` and `\di` ask for other kinds of relation.
            let (kinds, _) = sql.split_once("c.relkind IN (")?.1.split_once(')')?;
            format!(
                "SELECT DISTINCT 'pg_catalog' AS \"Schema\", view_name AS \"Name\", 'view' AS \"Type\" \
             {} AND {} ORDER BY 2",
                views(),
                kinds.contains("'v'")
            )
        } else if begins("SELECT c.oid,\n  n.nspname,\n  c.relname\nFROM pg_catalog.pg_class c\n") {
            let views = views();
            format!("SELECT DISTINCT view_name AS oid, 'pg_catalog', view_name {views} ORDER BY 1")
        } else if begins("SELECT c.relchecks, c.relkind, c.relhasindex, c.relhasrules, ") {
            "SELECT 0, 'v', false, false, false, false, false, false, false, '', 0, '', 'p', 'n', NULL"
            .to_owned()
        } else if begins("SELECT a.attname,\n  pg_catalog.format_type(a.atttypid, a.atttypmod),") {
            // After the type: default, NOT NULL, collation, identity, generated, storage, description.
            format!(
                "SELECT column_name, data_type, NULL, false, NULL, '', '', 'p', NULL \
             FROM walrelay_columns WHERE view_name = {} ORDER BY ordinal_position",
                after("a.attrelid = ")?
            )
        } else if begins("SELECT pg_catalog.pg_get_viewdef('") {
            "SELECT '' WHERE false".to_owned()
        } else if let Some((columns, _)) = sql.split_once("\nFROM pg_catalog.pg_database d\n")
            && columns.contains("d.datname as \"Name\",")
        {
            // `\l+` adds sizes and tablespaces, from this CASE on.
            let sizes = columns.split_once("CASE WHEN pg_catalog.has_database_privilege(");
            let plain = sizes.map_or(columns, |(before, _)| {
                before.trim_end().trim_end_matches(',')
            });
            if plain == columns && !sql.contains(MATCHES) {
                return None;
            }
            let name = like(sql, "d.datname");
            format!("{plain} FROM pg_database d WHERE d.datname LIKE {name} ORDER BY 1")
        } else {
            return None;
        },
    )
}

const MATCHES: &str = " OPERATOR(pg_catalog.~) ";

fn string_after(sql: &str, marker: &str) -> Option<String> {
    let token = Lexer::new(sql.split_once(marker)?.1).next()?.ok()?;
    token.is_string().then(|| token.string().ok())?
}

/// A LIKE pattern, as SQL, for the regular expression that psql matches `column` with. psql makes
/// that from the wildcards `*` and `?`. Other syntax of regular expressions stands for itself.
fn like(sql: &str, column: &str) -> String {
    let regex = string_after(sql, &format!("{column}{MATCHES}"));
    let inner = (regex.as_deref()).and_then(|regex| regex.strip_prefix("^(")?.strip_suffix(")$"));
    let (mut pattern, mut rest) = (String::new(), inner.unwrap_or(".*").chars().peekable());
    while let Some(character) = rest.next() {
        match character {
            '.' if rest.next_if_eq(&'*').is_some() => pattern.push('%'),
            '.' => pattern.push('_'),
            '\\' => pattern.extend(['\\', rest.next().unwrap_or('\\')]),
            '%' | '_' => pattern.extend(['\\', character]),
            _ => pattern.push(character),
        }
    }
    quote_literal(&pattern)
}
