//! Replaces a call of one of the relay's functions, and builds the query for its arguments.

use std::ops::Range;

use walrelay_wire::PgResult;

use super::scan::{Clause, Select, Site, What, follows, is_at};
use super::{Call, Rewriter, refuse};
use crate::backend::LAST_SYSTEM_PID;
use crate::lexer::{Kind, is_among};
use crate::passthrough::names::{Function, FunctionKind};

/// Words in an argument that are not columns.
const CONSTANT_WORDS: &str = "null true false variadic array cast as pg_catalog";
const JOIN_WORDS: &str = ", lateral join cross inner left outer";

/// What takes a call's place: `before`, an array of the arguments as text, and `after`.
struct Replacement {
    before: String,
    after: String,
    /// The columns, if it is a function that returns rows. Otherwise it is a scalar subquery.
    columns: Option<String>,
}

impl Rewriter<'_> {
    /// Makes the edits for a call. Its [`Call::arguments`] are filled in once all edits are made.
    pub(super) fn call(&mut self, site: &Site, function: &'static Function) -> PgResult<Call> {
        let (open, close) = self.parentheses(site);
        let is = |offset: usize, symbol| is_at(self.tokens, close + offset, symbol);
        if is(1, ")") && is(2, ".") && is(3, "*") {
            let what = format!("({}(...)).* in this statement", function.name);
            return Err(refuse(&what, "Call the function in FROM."));
        }
        let setting = format!("{}_{}", self.settings.scope, site.name.start);
        let (names, local_arguments) = self.gather_arguments(function, open, close);
        // A subscript for the array. One past its end gives NULL.
        let place = |name: &str| 1 + names.iter().take_while(|given| **given != name).count();
        let Replacement {
            before,
            after,
            columns,
        } = self.replacement(site, function, &setting, place);

        let (tokens, name) = (self.tokens, function.name);
        let mut last = close;
        let (prefix, suffix) = match columns {
            Some(columns) if site.is_table => {
                if is_at(tokens, close + 1, "with") && is_at(tokens, close + 2, "ordinality") {
                    last += 2;
                }
                ("ROWS FROM (".to_owned(), format!("AS ({columns}))"))
            }
            // The call is an item of the client's own ROWS FROM.
            Some(columns) if site.clause == Clause::From && self.in_rows_from(site) => {
                (String::new(), format!("AS ({columns})"))
            }
            Some(columns) => self.in_expression(site, function, &columns),
            None if site.is_table && !follows(tokens, site.name.start, "lateral") => {
                ("LATERAL".to_owned(), String::new())
            }
            None => Default::default(),
        };
        self.edits
            .replace(site.name.clone(), &format!("{prefix} {before}"));
        self.edits.append(close, &format!("{after} {suffix}"));
        if site.is_table && !self.has_alias(last + 1) {
            self.edits.append(last, &format!("AS {name}"));
        }
        Ok(Call {
            function,
            setting,
            local_sql: format!("SELECT * FROM {name}({})", local_arguments.join(", ")),
            parameters: names,
            arguments: None,
        })
    }

    pub(super) fn parentheses(&self, site: &Site) -> (usize, usize) {
        (site.name.end, self.scan.partners[site.name.end])
    }

    fn in_rows_from(&self, site: &Site) -> bool {
        let start = site.name.start;
        follows(self.tokens, start, "(")
            && follows(self.tokens, start - 1, "from")
            && follows(self.tokens, start - 2, "rows")
    }

    /// Turns the arguments into the elements of an array of text. Each is first cast to its
    /// parameter's type, so that the upstream infers the same type for a `$1` as in a real call.
    /// Returns the parameters' names, and the arguments of the relay's own call.
    fn gather_arguments(
        &mut self,
        function: &Function,
        open: usize,
        close: usize,
    ) -> (Vec<&'static str>, Vec<String>) {
        let (tokens, mut names, mut local) = (self.tokens, Vec::new(), Vec::new());
        let mut separator = (open, "ARRAY[".to_owned());
        for (position, argument) in self.scan.split(tokens, open).into_iter().enumerate() {
            let variadic = is_at(tokens, argument.start, "variadic");
            let mut value = argument.start + usize::from(variadic);
            let mut parameter = function.parameters.get(position);
            let mut label = String::from(if variadic { "VARIADIC " } else { "" });
            if value + 1 < argument.end && is_at(tokens, value + 1, "=> :=") {
                let name = tokens[value].name().unwrap_or_default();
                parameter = function.parameters.iter().find(|known| known.0 == name);
                label += &format!("\"{}\" => ", name.replace('"', "\"\""));
                value += 2;
            }
            let (name, ty) = parameter.copied().unwrap_or(("", "text"));
            let ty = if variadic { "text[]" } else { ty };
            self.edits
                .replace(separator.0..value, &format!("{}(", separator.1));
            let comma = if argument.end < close { "," } else { "" };
            separator = (
                argument.end,
                format!(")::pg_catalog.{ty}::pg_catalog.text{comma}"),
            );
            names.push(name);
            local.push(format!("{label}${}", position + 1));
        }
        if names.is_empty() {
            self.edits.replace(open..close, "ARRAY[");
            separator.1.clear();
        }
        self.edits.replace(close..close + 1, &separator.1);
        self.edits.append(close, "]::pg_catalog.text[]");
        (names, local)
    }

    fn replacement(
        &self,
        site: &Site,
        function: &Function,
        setting: &str,
        place: impl Fn(&str) -> usize,
    ) -> Replacement {
        let (name, notes) = (function.name, &self.settings.notes);
        let supplied = format!("pg_catalog.current_setting('{setting}')");
        // True, after adding the call to the notes. The arguments go between the two halves.
        let note = (
            format!(
                "pg_catalog.set_config('{notes}', pg_catalog.concat(pg_catalog.current_setting(\
                 '{notes}', true), pg_catalog.json_build_array('{setting}',"
            ),
            ")), true) IS NOT NULL",
        );
        let noted = format!("{} walrelay_call.arguments {}", note.0, note.1);
        let scalar = |value: String| Replacement {
            before: format!("(SELECT {value} AS {name} FROM (SELECT"),
            after: "AS arguments OFFSET 0) walrelay_call)".to_owned(),
            columns: None,
        };
        match function.kind {
            FunctionKind::Reads { data, .. } => Replacement {
                before: format!("pg_catalog.json_to_recordset(CASE WHEN {}", note.0),
                after: format!("{} THEN {supplied}::pg_catalog.json END)", note.1),
                columns: Some(format!(
                    "lsn pg_catalog.pg_lsn, xid pg_catalog.xid, data pg_catalog.{data}"
                )),
            },
            // The results are stored by slot name. A single one is stored under the empty name,
            // which serves also when the argument gives another name each time it is computed.
            FunctionKind::Acts { slot, lsn } if !self.acts_afterwards(site) => Replacement {
                before: format!(
                    "pg_catalog.json_to_record(COALESCE({supplied}::pg_catalog.json -> ("
                ),
                after: format!(")[{}], {supplied}::pg_catalog.json -> ''))", place(slot)),
                columns: Some(format!(
                    "slot_name pg_catalog.name, {lsn} pg_catalog.pg_lsn"
                )),
            },
            FunctionKind::Acts { .. } | FunctionKind::Void => {
                scalar(format!("CASE WHEN {noted} THEN ''::pg_catalog.void END"))
            }
            FunctionKind::Signals => {
                let pid = format!("walrelay_call.arguments[{}]::pg_catalog.int4", place("pid"));
                let timeout = match function.parameters.len() {
                    1 => String::new(),
                    _ => format!(
                        ", COALESCE(walrelay_call.arguments[{}]::pg_catalog.int8, 0)",
                        place("timeout")
                    ),
                };
                scalar(format!(
                    "CASE WHEN {pid} IS NULL THEN NULL \
                     WHEN {pid} > {LAST_SYSTEM_PID} \
                     THEN {noted} AND {pid} = ANY ({supplied}::pg_catalog.int4[]) \
                     WHEN pg_catalog.{name}({pid}{timeout}) THEN {noted} ELSE false END"
                ))
            }
            FunctionKind::Reports => scalar(supplied),
        }
    }

    /// What goes around a function with `columns` that is called in an expression.
    fn in_expression(
        &mut self,
        site: &Site,
        function: &Function,
        columns: &str,
    ) -> (String, String) {
        let (tokens, close) = (self.tokens, self.parentheses(site).1);
        let selects_field = follows(tokens, site.name.start, "(")
            && is_at(tokens, close + 1, ")")
            && is_at(tokens, close + 2, ".");
        let field = (tokens.get(close + 3)).filter(|field| selects_field && field.name().is_some());
        let (value, label, last) = match field {
            Some(field) => {
                self.edits.replace(close + 2..close + 4, "");
                (
                    format!("walrelay_row.{}", field.text),
                    field.text,
                    close + 3,
                )
            }
            None => ("walrelay_row".to_owned(), function.name, close),
        };
        let select = format!("SELECT {value} AS {label} FROM ROWS FROM (");
        let rest = format!("AS ({columns})) walrelay_row");
        if !matches!(function.kind, FunctionKind::Reads { .. }) {
            return (format!("({select}"), format!("{rest})"));
        }
        let first = site.name.start - usize::from(field.is_some());
        let is_whole_item = follows(tokens, first, "select ,")
            && (last + 1 == tokens.len() || is_at(tokens, last + 1, "from where union limit"));
        let alias = format!("AS {label}");
        let alias = if is_whole_item { &*alias } else { "" };
        if field.is_some() {
            self.edits.append(last, alias);
        }
        (
            format!("pg_catalog.unnest(ARRAY({select}"),
            format!("{rest})) {}", if field.is_some() { "" } else { alias }),
        )
    }

    /// Whether the call's result is discarded, so that the relay can act after the statement.
    pub(super) fn acts_afterwards(&self, site: &Site) -> bool {
        let keyword = site.select.map(|select| self.scan.selects[select].keyword);
        self.in_block
            && keyword.is_some_and(|keyword| {
                self.tokens[keyword].is("perform") && (site.clause == Clause::List || site.is_table)
            })
    }

    /// The query that gives the arguments of each call that the statement will make at `site`.
    /// `None` if the relay needs them only afterwards.
    pub(super) fn argument_query(
        &self,
        site: &Site,
        function: &Function,
    ) -> PgResult<Option<String>> {
        let acts = match function.kind {
            FunctionKind::Reads { .. } => false,
            FunctionKind::Acts { .. } if !self.acts_afterwards(site) => true,
            _ => return Ok(None),
        };
        let (name, tokens) = (function.name, self.tokens);
        let select = site.select.map(|select| &self.scan.selects[select]);
        if acts && self.in_block {
            let what = format!("a DO block that uses the result of {name}");
            return Err(refuse(&what, "Call the function with PERFORM."));
        }
        let unconditional = (site.is_table || site.clause == Clause::List)
            && select.is_some_and(|select| !select.conditional && !self.may_skip(site, select));
        if acts && !unconditional {
            return Err(refuse(
                &format!("a call of {name} in this place"),
                "Call it in the outermost SELECT, or in a WITH query that is read whole, with any \
                 condition in the WHERE of that SELECT.",
            ));
        }
        let (open, close) = self.parentheses(site);
        let (mut from, mut filter) = (0..0, 0..0);
        if let Some(select) = select.filter(|_| !self.in_block) {
            let end = select.end.unwrap_or(tokens.len());
            if let Some(start) = select.from {
                if site.clause == Clause::List && (acts || self.has_columns(open..close)) {
                    from = start..select.filter.unwrap_or(end);
                } else if site.is_table && self.has_columns(open..close) {
                    let mut before = (start..site.name.start).rev();
                    let last = before.find(|&index| !is_at(tokens, index, JOIN_WORDS));
                    from = (last.filter(|&last| last > start)).map_or(0..0, |last| start..last + 1);
                }
            }
            if acts || (site.clause == Clause::List && !from.is_empty()) {
                filter = select.filter.map_or(0..0, |start| start..end);
            }
        }
        let has_subquery = (open..close).any(|index| tokens[index].is("select"));
        let needs_with = has_subquery || !from.is_empty() || !filter.is_empty();
        let with = if needs_with { site.with.clone() } else { 0..0 };
        // These parts run twice: here, and in the statement.
        for part in [&with, &from, &filter, &(open..close)] {
            let calls = |other: &Site| {
                matches!(other.what, What::Call(_)) && part.contains(&other.name.start)
            };
            let writes = |index| {
                is_at(tokens, index, "insert update delete merge") && follows(tokens, index, "(")
            };
            if self.scan.sites.iter().any(calls) || part.clone().any(writes) {
                return Err(refuse(
                    &format!(
                        "a call of {name} that depends on a write or on another slot function"
                    ),
                    "Use two statements.",
                ));
            }
        }
        let [with, from, filter] = [with, from, filter].map(|part| self.edits.part(part));
        // The text that was appended to the closing parenthesis goes on past the array.
        let array = self.edits.part_before_appended(open..close + 1);
        Ok(Some(format!(
            "{with} SELECT pg_catalog.convert_to(pg_catalog.to_json({array}]::pg_catalog.text[])\
             ::pg_catalog.text, 'UTF8') {from} {filter}"
        )))
    }

    /// Whether PostgreSQL might not make the call at `site` for every row that passes the WHERE of
    /// `select`. The relay acts before the statement runs, and must not act on more slots than it.
    fn may_skip(&self, site: &Site, select: &Select) -> bool {
        let (tokens, selects) = (self.tokens, &self.scan.selects);
        let (close, end) = (self.parentheses(site).1, select.end.unwrap_or(tokens.len()));
        let has_condition = (close..select.filter.unwrap_or(end)).any(|at| match site.is_table {
            true if is_at(tokens, at, "on") => {
                !is_at(tokens, at + 1, "true") || is_at(tokens, at + 2, "and or is = <> !=")
            }
            true => is_at(tokens, at, "using natural"),
            false => is_at(tokens, at, "filter") && is_at(tokens, at + 1, "("),
        });
        // A WITH query is computed only as far as it is read.
        let is_read_in_part = follows(tokens, select.keyword, "(") && {
            let mut readers = selects.iter().filter(|other| other.keyword > end);
            let name = (0..select.keyword)
                .rev()
                .find(|&at| is_at(tokens, at, "as"));
            let name = name.filter(|&at| at > 1).and_then(|at| {
                let columns = (0..at).rfind(|&open| self.scan.partners[open] == at - 1);
                tokens[columns.unwrap_or(at).checked_sub(1)?].name()
            });
            let is_read = (end..tokens.len()).any(|at| name.is_some() && tokens[at].name() == name);
            !is_read || readers.any(|reader| reader.conditional || reader.filter.is_some())
        };
        let has_no_data =
            follows(tokens, tokens.len(), "data") && follows(tokens, tokens.len() - 1, "no");
        has_condition || is_read_in_part || has_no_data
    }

    /// Whether a column may be named among these tokens.
    fn has_columns(&self, mut range: Range<usize>) -> bool {
        let tokens = self.tokens;
        range.any(|index| {
            matches!(tokens[index].kind, Kind::Word | Kind::QuotedName)
                && !is_among(&tokens[index], CONSTANT_WORDS)
                && !is_at(tokens, index + 1, "( => :=")
                && !follows(tokens, index, ":: as")
        })
    }
}
