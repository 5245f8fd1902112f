//! A simple query that may need both sides. Its statements run one by one, each on its own side, in
//! one implicit transaction.

use std::sync::Arc;

use walrelay_wire::{Frame, PgResult};

use super::local::Fit;
use super::plan::{Plan, Text, Verb};
use super::{Completed, Execution, message};
use crate::lexer::{Lexer, first_keyword};
use crate::net::Connection;
use crate::passthrough::Hold;
use crate::passthrough::names::{self, FunctionKind};
use crate::passthrough::rewrite::definition_warning;
use crate::passthrough::route::{self, Route};
use crate::sql::functions::logical;
use crate::sql::parser;
use crate::sql::session::{Session, send_notices};
use crate::sql::statement::Statement;

/// One statement of the query.
struct Step<'a> {
    sql: &'a str,
    route: Route,
    can_be_local: bool,
}

impl Session {
    /// `shared` is as for [`route::Destination::Upstream`], in case the query can pass unchanged.
    pub(super) async fn mixed_query(
        &mut self,
        frame: &Frame,
        sql: &[u8],
        shared: Vec<Option<String>>,
        connection: &mut Connection,
    ) -> PgResult<()> {
        let (text, standard_strings) = (Text::decode(sql), self.standard_strings());
        let (mut steps, mut unchanged, mut exact) = (Vec::new(), true, true);
        let calls_are_open = self
            .mixed
            .open
            .values()
            .any(|open| !open.evaluated().calls().is_empty());
        for (index, (sql, route)) in route::statements(&text.sql, standard_strings)
            .into_iter()
            .enumerate()
        {
            let fit = self.fit(sql, route, &text, None);
            if fit.can_be_local() {
                unchanged &= route == Route::Stateful && matches!(shared.get(index), Some(Some(_)));
            } else {
                // A statement that will be refused is refused before any other has run.
                let plan = self.plan(text.part(sql), 0)?;
                unchanged &=
                    !plan.needs_the_relay() || (plan.verb == Verb::Fetch && !calls_are_open);
                if let Some(warning) = definition_warning(sql, standard_strings) {
                    self.context.notify(warning);
                }
            }
            // A setting can change how well the statements after it fit.
            exact &= matches!(fit, Fit::Exact) && route == Route::Local;
            steps.push(Step {
                sql,
                route,
                can_be_local: fit.can_be_local(),
            });
            tokio::task::consume_budget().await;
        }
        if unchanged {
            send_notices(&mut self.context, connection.out());
            return self.forward(frame, shared, connection).await;
        }
        if exact {
            return self.dispatch(frame, connection).await;
        }
        self.statements.remove(b"");

        let needs_block = !self.in_block() && needs_block(&steps);
        if needs_block {
            self.connect_upstream(connection).await?;
            self.ask("BEGIN", connection).await?;
        }
        let mut last = self.run_steps(&steps, &text, connection).await;
        if needs_block && !last.as_ref().is_err_and(|error| error.is_fatal()) {
            let failed = last.is_err() || self.skipping;
            if failed {
                self.sync_upstream(connection).await?;
            }
            let ended = self
                .ask(if failed { "ROLLBACK" } else { "COMMIT" }, connection)
                .await;
            last = ended.and(last);
        }
        let last = last?;
        // As in PostgreSQL, the last statement is complete only once the transaction has committed.
        self.sync_upstream(connection).await?;
        if !self.has_upstream_connection() {
            self.end_implicit_transaction(connection).await?;
        }
        match last {
            Some(completed) if !self.skipping => self.announce(completed, connection).await,
            _ => Ok(()),
        }
    }

    async fn sync_upstream(&mut self, connection: &mut Connection) -> PgResult<()> {
        if self.link().is_some_and(|link| link.sync()) {
            self.await_answers(None, connection).await?;
        }
        Ok(())
    }

    /// Runs the steps until one fails. Returns the last one, if it succeeded upstream.
    async fn run_steps(
        &mut self,
        steps: &[Step<'_>],
        text: &Text,
        connection: &mut Connection,
    ) -> PgResult<Option<Completed>> {
        let (mut last, mut bytes, mut characters) = (None::<Completed>, 0, 0);
        // A later statement that fails rolls back what was done with these changes. So their slots
        // move at the end of the query, or before a statement that may use a slot again.
        let mut unconsumed = Vec::new();
        let last_upstream = steps.iter().rposition(|step| !step.can_be_local);
        for (index, &Step { sql, route, .. }) in steps.iter().enumerate() {
            if let Some(mut completed) = last.take() {
                unconsumed.append(&mut completed.readings);
                self.announce(completed, connection).await?;
            }
            if route != Route::Upstream || self.mixed.is_tracking() {
                let changes = unconsumed.drain(..).map(|reading| reading.changes);
                logical::consume(changes.collect(), &self.context.backend).await?;
            }
            let start = sql.as_ptr().addr() - text.sql.as_ptr().addr();
            characters += text.sql[bytes..start].chars().count();
            bytes = start;
            let mut fit = self.fit(sql, route, text, None);
            // On the relay its slot would move at once, before the upstream has seen the rest.
            if last_upstream > Some(index) && !matches!(fit, Fit::OnlyHere(_)) && consumes(sql) {
                fit = Fit::Unable;
            }
            if self.stays_local(&fit, connection).await? {
                fit.warning()
                    .into_iter()
                    .for_each(|warning| self.context.notify(warning));
                let parsed = parser::parse(sql).map(|mut all| all.pop().map(|parsed| parsed.0));
                let statement =
                    parsed.and_then(|parsed| Statement::new(parsed, sql, None, &self.context));
                let statement = statement.map_err(|error| {
                    let mut error = crate::lexer::count_characters(error, sql);
                    error.position = error.position.map(|position| characters + position);
                    error
                })?;
                self.simple_statement(Arc::new(statement), steps.len() == 1, false, connection)
                    .await?;
            } else {
                let plan = Arc::new(self.plan(text.part(sql), characters)?);
                last = self
                    .run_simple(plan, fit.can_be_local(), connection)
                    .await?;
                if last.is_none() {
                    break;
                }
            }
        }
        if let Some(last) = &mut last {
            last.readings.append(&mut unconsumed);
        }
        Ok(last)
    }

    async fn run_simple(
        &mut self,
        plan: Arc<Plan>,
        stateless: bool,
        connection: &mut Connection,
    ) -> PgResult<Option<Completed>> {
        // Parsing comes first, so that the relay does nothing for a statement that is not valid.
        let parse = plan.parse_message(b"", &[0; 2]);
        if !(self.parse_upstream(&parse, &plan, Hold::Simple, stateless, connection)).await? {
            return Ok(None);
        }
        let messages = [
            message(b'B', &[&[0; 8]]),
            message(b'D', &[b"P\0"]),
            message(b'E', &[&[0; 5]]),
        ];
        let execution = Execution::new(plan, None);
        self.run_upstream(execution, b"", &messages, Hold::Simple, connection)
            .await
    }
}

/// Whether a statement names a function that reads changes and moves the slot past them.
fn consumes(sql: &str) -> bool {
    let words = Lexer::new(sql).flatten().flat_map(|token| token.name());
    (words.flat_map(|name| names::function(&name)))
        .any(|function| matches!(function.kind, FunctionKind::Reads { consumes: true, .. }))
}

/// Whether the statements need an explicit transaction block upstream. PostgreSQL allows DECLARE
/// and LOCK among the statements of a simple query, and not among those of a pipeline.
fn needs_block(steps: &[Step<'_>]) -> bool {
    let has = |words: &str| {
        let is_one = |keyword: &str| {
            words
                .split(' ')
                .any(|word| word.eq_ignore_ascii_case(keyword))
        };
        steps.iter().any(|step| is_one(first_keyword(step.sql)))
    };
    steps.len() > 1
        && has("declare lock")
        && !has("begin start commit end rollback abort savepoint")
}
