//! DO blocks. A PL/pgSQL body is rewritten as a statement is.
//!
//! The relay supplies rows before the block and acts after it. A block that could tell the
//! difference is refused, and so is one that may reach a slot function in a way that is not seen.

use walrelay_wire::PgResult;

use super::scan::{Site, What, follows, is_at};
use super::{Rewriter, Rewritten, Settings, refuse, tokenize};
use crate::lexer::{Token, first_keyword};
use crate::passthrough::names::{self, ACTIVITY, FunctionKind};

const OUTSIDE: &str = "Use it in a statement of its own, outside the block.";

pub fn rewrite(
    tokens: &[Token<'_>],
    standard_strings: bool,
    settings: &Settings,
) -> PgResult<Option<Rewritten>> {
    let is_language = |index: usize| follows(tokens, index, "language");
    let mut bodies = (1..tokens.len()).filter(|&i| tokens[i].is_string() && !is_language(i));
    let Some(Ok(body)) = bodies.next().map(|index| tokens[index].string()) else {
        return Ok(None);
    };
    let language = (1..tokens.len()).find(|&index| is_language(index));
    let is_plpgsql = language.is_none_or(|index| {
        let name = tokens[index].text.trim_matches(['\'', '"']);
        name.eq_ignore_ascii_case("plpgsql")
    });
    // A string may go on in another after a line break.
    let is_whole = tokens.len() == 2 + 2 * usize::from(language.is_some());
    if !is_plpgsql || !is_whole {
        return match tokens.iter().find_map(|t| names::mentioned_in(t.text)) {
            Some(name) => Err(refuse(&format!("{name} in this kind of DO block"), OUTSIDE)),
            None => Ok(None),
        };
    }
    let Some(tokens) = tokenize(&body, standard_strings)? else {
        return Ok(None);
    };
    refuse_dynamic_sql(&tokens)?;
    let rewriter = Rewriter::new(&body, &tokens, settings, true)?;
    if let Err(error) = check_order(&rewriter) {
        // Signals and `pg_stat_activity` are the upstream's too, so such a block can run unchanged.
        let only_upstream = rewriter.scan.sites.iter().all(|site| match site.what {
            What::View(view) | What::WholeView(view) => view == ACTIVITY,
            What::Call(function) => function.kind == FunctionKind::Signals,
            What::Column => true,
        });
        return if only_upstream { Ok(None) } else { Err(error) };
    }
    Ok(rewriter.finish()?.map(|rewritten| Rewritten {
        sql: format!(
            "DO E'{}'",
            rewritten.sql.replace('\\', "\\\\").replace('\'', "''")
        ),
        origins: Default::default(),
        ..rewritten
    }))
}

fn refuse_dynamic_sql(tokens: &[Token<'_>]) -> PgResult<()> {
    let runs_text = |index: usize| match index {
        _ if tokens[index].is("execute") => !is_at(tokens, index + 1, "on function procedure"),
        _ => tokens[index].is("do") && tokens.get(index + 1).is_some_and(Token::is_string),
    };
    if !(0..tokens.len()).any(runs_text) {
        return Ok(());
    }
    let strings = tokens.iter().filter(|token| token.is_string());
    for text in strings.flat_map(Token::string) {
        let verb = first_keyword(&text).to_ascii_lowercase();
        if let Some(name) = names::mentioned_in(&text)
            && !["grant", "revoke", "comment"].contains(&&*verb)
        {
            return Err(refuse(
                &format!("dynamic SQL that names {name}"),
                "Write it without EXECUTE, or use it in a statement of its own.",
            ));
        }
    }
    Ok(())
}

/// Fails if the block depends on seeing the relay's state change while it runs.
fn check_order(rewriter: &Rewriter<'_>) -> PgResult<()> {
    let (tokens, sites) = (rewriter.tokens, &rewriter.scan.sites);
    let first = |words: &str| (0..tokens.len()).find(|&index| is_at(tokens, index, words));
    let first_loop = first("loop").unwrap_or(usize::MAX);
    let repeats = first("while exit").is_some() && first_loop != usize::MAX;
    let ends_transaction = (0..tokens.len())
        .any(|index| is_at(tokens, index, "commit rollback") && is_at(tokens, index + 1, "; and"));
    let catches = (0..tokens.len())
        .any(|index| tokens[index].is("exception") && is_at(tokens, index + 1, "when"));
    let sets_role = (0..tokens.len()).find(|&index| {
        is_at(tokens, index, "role authorization") && follows(tokens, index, "set local session")
    });
    for site in sites {
        let (name, function) = match site.what {
            What::View(view) | What::WholeView(view) => (view, None),
            What::Call(function) => (function.name, Some(function)),
            What::Column => continue,
        };
        let reads = function.is_none_or(|f| matches!(f.kind, FunctionKind::Reads { .. }));
        let problem = if ends_transaction {
            "ends its transaction"
        } else if function.is_some() && sets_role.is_some_and(|index| index < site.name.start) {
            "changes its role"
        } else if catches && function.is_some() {
            "catches errors"
        } else if reads && (repeats || (function.is_some() && first_loop < site.name.start)) {
            "would read it again in a loop"
        } else if reads && sites.iter().any(|act| outdates(rewriter, act, site)) {
            "has changed a slot or ended a connection before"
        } else {
            continue;
        };
        let what = format!("{name} in a DO block that {problem}");
        return Err(refuse(&what, OUTSIDE));
    }
    Ok(())
}

/// Whether `act` is in an earlier statement than `read`, and changes what that should see.
fn outdates(rewriter: &Rewriter<'_>, act: &Site, read: &Site) -> bool {
    let (tokens, What::Call(function)) = (rewriter.tokens, &act.what) else {
        return false;
    };
    let Some(select) = read.select.map(|index| &rewriter.scan.selects[index]) else {
        return false;
    };
    // A script may create several slots, each unless it exists.
    let guards_another = function.name.starts_with("pg_create_")
        && select.keyword >= 3
        && follows(tokens, select.keyword - 1, "exists")
        && follows(tokens, select.keyword - 2, "not");
    !function.is_harmless()
        && !guards_another
        && (act.name.start..read.name.start).any(|index| tokens[index].is(";"))
}
