//! Decides whether the relay answers a statement itself.
//!
//! It does if its answer is PostgreSQL's. A query that it can run but that reads something of the
//! upstream's, such as a setting, goes upstream. If the upstream cannot be reached, the relay
//! answers that query too, with a warning.

use walrelay_wire::{Cause, Frame, PgError, PgResult, Request, Severity, SqlState};

use super::plan::Text;
use crate::backend::Pid;
use crate::lexer::{Lexer, Token};
use crate::net::Connection;
use crate::passthrough::IfAway;
use crate::passthrough::names::FunctionKind;
use crate::passthrough::rewrite::{self, Call, Settings};
use crate::passthrough::route::{Route, Side};
use crate::pgclient::LinkState;
use crate::sql::session::Session;
use crate::sql::session::forward::side_of;
use crate::sql::types::Type;
use crate::sql::{ast, binder, functions, parser};

/// What the relay evaluates with its own state or rules, where the client means the upstream's.
const UPSTREAM_NAMES: &str = "current_setting set_config pg_settings pg_database pg_stat_activity \
    pg_stat_io pg_stat_wal pg_stat_reset_shared pg_reload_conf version pg_postmaster_start_time \
    pg_control_system pg_get_userbyid pg_last_wal_receive_lsn pg_last_wal_replay_lsn \
    pg_current_xact_id pg_current_xact_id_if_assigned txid_current pg_logical_emit_message \
    pg_switch_wal pg_create_restore_point lower upper ilike";
/// The same, except beside a slot function, before which the relay learns these from the upstream.
/// `pg_current_wal_lsn` is not among them: a query for lag must work whatever the upstream's state.
const UPSTREAM_NAMES_BESIDE_VIEWS: &str = "pg_is_in_recovery current_user current_role user";

/// How well the relay can answer a statement.
pub enum Fit {
    Exact,
    /// It can, but its answer may differ in what is named.
    Approximate(String),
    /// The same, but the statement has a form that cannot be rewritten for the upstream.
    OnlyHere(String),
    /// It finds an error, which PostgreSQL may not find.
    Doubtful,
    Unable,
}

impl Fit {
    pub fn can_be_local(&self) -> bool {
        !matches!(self, Fit::Unable)
    }

    /// What the client is told if the relay does answer.
    pub fn warning(&self) -> Option<PgError> {
        let (what, why) = match self {
            Fit::Approximate(what) => (what, "the upstream could not be reached"),
            Fit::OnlyHere(what) => (what, "the upstream cannot run it with the relay's slots"),
            _ => return None,
        };
        let message = format!("{why}, so the relay answers this statement alone");
        let warning = PgError::new(SqlState::WARNING, message).with_severity(Severity::Warning);
        Some(warning.with_detail(format!("The upstream's answer may differ in {what}.")))
    }
}

impl Session {
    /// `sql` is one statement of `text`. `parse` is the Parse message that it came in, if any.
    pub(super) fn fit(
        &mut self,
        sql: &str,
        route: Route,
        text: &Text,
        parse: Option<&Frame>,
    ) -> Fit {
        match route {
            _ if !text.is_utf8 => return Fit::Unable,
            Route::Local => {}
            Route::Stateful
                if !matches!(
                    side_of(sql, &self.statements, &mut self.context),
                    Side::Upstream
                ) =>
            {
                return Fit::Exact;
            }
            _ => return Fit::Unable,
        }
        let declared: Option<Vec<Type>> = match parse.map(Request::parse) {
            Some(Ok(Request::Parse { types, .. })) => {
                match types.into_iter().map(Type::from_oid).collect() {
                    None => return Fit::Unable,
                    types => types,
                }
            }
            _ => None,
        };
        let standard_strings = self.standard_strings();
        let (version, settings) = (self.context.version(), &self.context.settings);
        let bound = parser::parse(sql).and_then(|mut parsed| match parsed.pop() {
            Some((ast::Statement::Select(select), _)) => {
                binder::bind(&select, declared.as_deref(), version, settings).map(Some)
            }
            _ => Ok(None),
        });
        let approximate = |what| match Self::can_rewrite(sql, standard_strings) {
            true => Fit::Approximate(what),
            false => Fit::OnlyHere(what),
        };
        match bound {
            Ok(Some(bound)) if bound.orders_text => approximate("the order of text".into()),
            Ok(Some(_)) => self.difference(sql).map_or(Fit::Exact, approximate),
            Err(error) if !error.is(Cause::UnsupportedSql) => Fit::Doubtful,
            _ => Fit::Unable,
        }
    }

    /// Whether the upstream is sure to be able to run a query with the relay's rows. It is not if the
    /// query may read changes once for each row of a view.
    fn can_rewrite(sql: &str, standard_strings: bool) -> bool {
        let settings = Settings {
            scope: String::new(),
            notes: String::new(),
        };
        let reads = |call: &Call| matches!(call.function.kind, FunctionKind::Reads { .. });
        match rewrite::rewrite(sql, standard_strings, &settings) {
            Ok(Some(rewritten)) => rewritten.views.is_empty() || !rewritten.calls.iter().any(reads),
            Ok(None) => true,
            Err(_) => false,
        }
    }

    /// What in a query the relay may answer differently from the upstream.
    fn difference(&self, sql: &str) -> Option<String> {
        let tokens: Vec<_> = Lexer::new(sql).flatten().collect();
        let names = || tokens.iter().flat_map(Token::name);
        let among = |list: &str| names().find(|name| list.split(' ').any(|known| known == name));
        let setting = |name| self.context.settings.show(name).map(|shown| shown.1);
        if let Some(name) = among(UPSTREAM_NAMES) {
            return Some(name.into_owned());
        }
        if !names().any(|name| functions::is_slot_function(&name)) {
            if let Some(name) = among(UPSTREAM_NAMES_BESIDE_VIEWS) {
                return Some(name.into_owned());
            }
            let chosen = self.context.settings.explicit("client_encoding");
            if chosen.is_some_and(|name| name != "UTF8" && name != "SQL_ASCII") {
                return Some("the encoding of text".into());
            }
        }
        let puts_catalog_late = setting("search_path").is_ok_and(|path| {
            path.split(',')
                .skip(1)
                .any(|schema| schema.contains("pg_catalog"))
        });
        if self.mixed.hides_view || puts_catalog_late {
            return Some("which table a name means".into());
        }
        let signals = |token: &Token<'_>| {
            (token.name())
                .is_some_and(|name| name == "pg_terminate_backend" || name == "pg_cancel_backend")
        };
        let mut signals = (0..tokens.len()).filter(|&index| signals(&tokens[index]));
        (signals.any(|index| !is_relay_pid(tokens.get(index + 2..).unwrap_or_default())))
            .then(|| "the connections that it signals".into())
    }

    /// Whether the relay answers a statement of this `fit`. It may open the upstream connection.
    pub(super) async fn stays_local(
        &mut self,
        fit: &Fit,
        connection: &mut Connection,
    ) -> PgResult<bool> {
        match fit {
            Fit::Exact | Fit::OnlyHere(_) => return Ok(true),
            Fit::Unable => return Ok(false),
            _ if self.has_upstream_connection() => return Ok(false),
            _ => {}
        }
        let is_away = (self.context.upstream())
            .is_none_or(|upstream| upstream.link().state == LinkState::Connecting);
        let Some(passthrough) = self.passthrough.as_mut().filter(|_| !is_away) else {
            return Ok(true);
        };
        let open = passthrough.open(IfAway::Fail, self.context.local_session(), connection);
        match tokio::time::timeout(super::spare::PATIENCE, open).await {
            Ok(Ok(_)) => self.mixed.link_is_optional = true,
            Ok(Err(error))
                if error.is(Cause::ClientGone) || error.code == SqlState::QUERY_CANCELED =>
            {
                return Err(error);
            }
            _ => self.context.backend.check_interrupts()?,
        }
        Ok(!self.has_upstream_connection())
    }
}

/// Whether the argument that begins with these tokens can only be the pid of a relay's connection.
fn is_relay_pid(argument: &[Token<'_>]) -> bool {
    let is_column = |token: &Token<'_>| token.is("pid") || token.is("active_pid");
    let ends = |token: &Token<'_>| token.is(")") || token.is(",");
    match argument {
        [_, dot, column, end, ..] if dot.is(".") => is_column(column) && ends(end),
        [value, end, ..] => {
            ends(end)
                && (is_column(value) || value.text.parse().is_ok_and(|pid| Pid(pid).is_ours()))
        }
        _ => false,
    }
}
