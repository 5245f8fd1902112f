//! Runs statements that use a relay's views or functions: on the relay if it gives PostgreSQL's
//! answer, and otherwise upstream, [rewritten](crate::passthrough::rewrite).
//!
//! A rewritten statement goes through three steps, all in one upstream transaction. The relay
//! supplies its rows, the upstream runs it, and the relay does what the statement's calls asked
//! for. The client gets the completion only after the last step, so an error of the relay's still
//! fails the statement. To keep the transaction open meanwhile, a simple query is sent one statement
//! at a time in the extended protocol.

mod calls;
mod local;
mod plan;
mod query;
mod rows;
mod spare;

use std::sync::Arc;

use bytes::{BufMut, Bytes};
use foldhash::HashMap;
use walrelay_wire::{Frame, PgError, PgResult, Request, SqlState, Target};

use self::calls::Reading;
use self::plan::{Plan, Text, Verb};
use super::{Session, send_notices};
use crate::net::Connection;
use crate::passthrough::rewrite::{definition_warning, refuse};
use crate::passthrough::{Hold, route};
use crate::sql::functions::logical;

/// The size that a connection's rewritten statements, portals and cursors may add up to.
const MAX_KEPT_BYTES: usize = 16 << 20;

/// What a session remembers of the rewritten statements that the upstream holds for it.
#[derive(Default)]
pub struct Mixed {
    /// By name, whether they came from Parse or from PREPARE.
    prepared: HashMap<Vec<u8>, Arc<Plan>>,
    /// Portals and cursors, by name.
    open: HashMap<Vec<u8>, Execution>,
    /// The warnings of statements that were prepared on the relay because the upstream was away.
    caveats: HashMap<Vec<u8>, PgError>,
    /// Whether the client has made a temporary table with a view's name.
    hides_view: bool,
    /// Whether the upstream connection was opened for a statement that the relay can answer alone.
    link_is_optional: bool,
}

/// One run of a rewritten statement.
struct Execution {
    plan: Arc<Plan>,
    /// The Bind message, if the client sent one.
    bind: Option<Frame>,
    started: bool,
    /// The prepared statement that it runs, if it is an EXECUTE.
    target: Option<Arc<Plan>>,
    /// The changes that were supplied for each `get`, until the statement is known to have called it.
    readings: Vec<Reading>,
    /// Those that a suspended portal has called. Their slots move once it has run to its end.
    called: Vec<Reading>,
}

impl Execution {
    fn new(plan: Arc<Plan>, bind: Option<Frame>) -> Execution {
        Execution {
            plan,
            bind,
            started: false,
            target: None,
            readings: Vec::new(),
            called: Vec::new(),
        }
    }

    /// The statement whose views and calls it evaluates.
    fn evaluated(&self) -> &Arc<Plan> {
        self.target.as_ref().unwrap_or(&self.plan)
    }
}

/// A statement that has succeeded, of which the client has not been told yet.
struct Completed {
    /// CommandComplete, or what stands for it.
    completion: Frame,
    readings: Vec<Reading>,
}

impl Mixed {
    /// Whether statements such as EXECUTE and FETCH may refer to a rewritten one.
    pub fn is_tracking(&self) -> bool {
        !self.open.is_empty() || self.prepared.keys().any(|name| !name.is_empty())
    }

    #[inline]
    pub fn end_transaction(&mut self) {
        if !self.open.is_empty() {
            self.open.clear();
        }
    }

    pub fn forget_statements(&mut self) {
        self.prepared.retain(|name, _| name.is_empty());
    }

    fn plans(&self) -> impl Iterator<Item = &Arc<Plan>> {
        let open = self.open.values().map(|execution| &execution.plan);
        self.prepared.values().chain(open)
    }

    fn require_room(&self) -> PgResult<()> {
        if self.plans().map(|plan| plan.size_bytes()).sum::<usize>() < MAX_KEPT_BYTES {
            return Ok(());
        }
        let message = format!(
            "a connection's prepared statements and cursors that use the relay's views or \
             functions may take {} MB",
            MAX_KEPT_BYTES >> 20
        );
        Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message))
    }
}

impl Session {
    /// Whether `request` refers to a rewritten statement or to its portal. Forgets the unnamed ones
    /// that the request replaces.
    pub(super) fn refers_to_rewritten(&mut self, request: &Request<'_>) -> bool {
        let mixed = &mut self.mixed;
        match *request {
            Request::Query(_) => {
                mixed.prepared.remove(&b""[..]);
                mixed.open.remove(&b""[..]);
                false
            }
            Request::Parse { statement, .. } => {
                mixed.caveats.remove(statement);
                if statement.is_empty() {
                    mixed.prepared.remove(statement);
                }
                mixed.prepared.contains_key(statement)
            }
            Request::Bind(ref bind) => {
                if bind.portal.is_empty() {
                    mixed.open.remove(bind.portal);
                }
                if let Some(warning) = mixed.caveats.get(bind.statement) {
                    self.context.notify(warning.clone());
                }
                mixed.prepared.contains_key(bind.statement)
            }
            Request::Execute { portal, .. } | Request::Close(Target::Portal(portal)) => {
                mixed.open.contains_key(portal)
            }
            Request::Close(Target::Statement(name)) => mixed.prepared.contains_key(name),
            _ => false,
        }
    }

    /// Handles a message whose destination is [`route::Destination::Mixed`]. No answers are due.
    pub(super) async fn mixed_message(
        &mut self,
        frame: &Frame,
        shared: Vec<Option<String>>,
        connection: &mut Connection,
    ) -> PgResult<()> {
        match Request::parse(frame)? {
            Request::Query(sql) => return self.mixed_query(frame, sql, shared, connection).await,
            Request::Parse { statement, sql, .. } => {
                return self.mixed_parse(frame, statement, sql, connection).await;
            }
            Request::Execute { portal, .. } => {
                return self.mixed_execute(frame, portal, connection).await;
            }
            Request::Bind(bind) => {
                self.mixed.require_room()?;
                self.take_portal(bind.portal);
                if let Some(plan) = self.mixed.prepared.get(bind.statement) {
                    let execution = Execution::new(plan.clone(), Some(frame.clone()));
                    self.mixed.open.insert(bind.portal.to_vec(), execution);
                }
            }
            Request::Close(Target::Statement(name)) => _ = self.mixed.prepared.remove(name),
            Request::Close(Target::Portal(name)) => _ = self.mixed.open.remove(name),
            _ => {}
        }
        self.forward(frame, Vec::new(), connection).await
    }

    async fn mixed_parse(
        &mut self,
        frame: &Frame,
        name: &[u8],
        sql: &[u8],
        connection: &mut Connection,
    ) -> PgResult<()> {
        let text = Text::decode(sql);
        let fit = match route::statements(&text.sql, self.standard_strings())[..] {
            [(statement, route)] => self.fit(statement, route, &text, Some(frame)),
            // The upstream refuses several statements.
            _ => return self.forward(frame, Vec::new(), connection).await,
        };
        if !self.mixed.prepared.contains_key(name) && self.stays_local(&fit, connection).await? {
            self.dispatch(frame, connection).await?;
            let statements = &self.statements;
            (self.mixed.caveats).retain(|name, _| statements.get(name).is_some());
            (self.mixed.caveats).extend(fit.warning().map(|warning| (name.to_vec(), warning)));
            return Ok(());
        }
        self.mixed.require_room()?;
        if let Some(warning) = definition_warning(&text.sql, self.standard_strings()) {
            self.context.notify(warning);
        }
        let mut plan = self.plan(text, 0)?;
        plan.fallback = fit.warning().map(|warning| (frame.clone(), warning));
        let plan = Arc::new(plan);
        let types = &frame.body[name.len() + sql.len() + 2..];
        let stateless = plan.fallback.is_some() || (name.is_empty() && fit.can_be_local());
        let parse = plan.parse_message(name, types);
        if (self.parse_upstream(&parse, &plan, Hold::Extended, stateless, connection)).await? {
            self.mixed.prepared.remove(name);
            if plan.needs_the_relay() {
                self.mixed.prepared.insert(name.to_vec(), plan);
            }
        }
        Ok(())
    }

    async fn mixed_execute(
        &mut self,
        frame: &Frame,
        portal: &[u8],
        connection: &mut Connection,
    ) -> PgResult<()> {
        let Some(execution) = self.mixed.open.remove(portal) else {
            return self.forward(frame, Vec::new(), connection).await;
        };
        let messages = std::slice::from_ref(frame);
        let run = self.run_upstream(execution, portal, messages, Hold::Extended, connection);
        match run.await? {
            Some(completed) => self.announce(completed, connection).await,
            None => Ok(()),
        }
    }

    /// Sends a Parse, and returns whether it succeeded. A `stateless` statement leaves nothing
    /// upstream that the client would miss.
    async fn parse_upstream(
        &mut self,
        parse: &Frame,
        plan: &Plan,
        hold: Hold,
        stateless: bool,
        connection: &mut Connection,
    ) -> PgResult<bool> {
        let had_state = self.link().is_some_and(|link| link.has_own_state);
        let messages = std::slice::from_ref(parse);
        self.exchange(messages, plan, hold, connection).await?;
        let stateless = stateless && !spare::leaves_state(&plan.text.sql);
        if let Some(link) = self.link().filter(|_| stateless) {
            link.has_own_state = had_state;
        }
        Ok(!self.skipping)
    }

    /// Sends `messages` and passes their answers on, except for the completion, which it returns.
    /// After an error, which the client has then been sent, the session is `skipping`.
    async fn exchange(
        &mut self,
        messages: &[Frame],
        plan: &Plan,
        hold: Hold,
        connection: &mut Connection,
    ) -> PgResult<Option<Frame>> {
        send_notices(&mut self.context, connection.out());
        for message in messages {
            self.forward(message, Vec::new(), connection).await?;
        }
        self.link().into_iter().for_each(|link| link.hold(hold));
        self.await_answers(None, connection).await?;
        match self.link().and_then(|link| link.take_held()) {
            Some(error) if error.tag == b'E' => {
                plan.relay_error(&error.body, connection.out());
                Ok(None)
            }
            completion => Ok(completion),
        }
    }

    /// Takes an execution through its three steps. `messages` make the upstream run `portal`.
    /// `None` if it failed there.
    async fn run_upstream(
        &mut self,
        mut execution: Execution,
        portal: &[u8],
        messages: &[Frame],
        hold: Hold,
        connection: &mut Connection,
    ) -> PgResult<Option<Completed>> {
        let plan = execution.plan.clone();
        if !std::mem::replace(&mut execution.started, true) && plan.evaluates {
            if let Verb::Execute(name) = &plan.verb {
                execution.target = self.mixed.prepared.get(name).cloned();
            }
            self.require_own_rows(&execution)?;
            self.supply(&mut execution, connection).await?;
        }
        let Some(completion) = self.exchange(messages, &plan, hold, connection).await? else {
            return Ok(None);
        };
        let called = self.settle(&mut execution, connection).await?;
        execution.called.extend(called);
        let readings = match completion.tag {
            b's' => Vec::new(),
            _ => std::mem::take(&mut execution.called),
        };
        let mixed = &mut self.mixed;
        match &plan.verb {
            _ if completion.tag == b's' => _ = mixed.open.insert(portal.to_vec(), execution),
            Verb::Declare(name) if plan.rewritten.is_some() => {
                mixed.require_room()?;
                mixed.open.insert(name.clone(), execution);
            }
            Verb::Prepare(name) if plan.rewritten.is_some() => {
                mixed.require_room()?;
                mixed.prepared.insert(name.clone(), plan.as_prepared());
            }
            Verb::Prepare(name) | Verb::Deallocate(name) => _ = mixed.prepared.remove(name),
            Verb::Close(Some(name)) => _ = mixed.open.remove(name),
            Verb::Close(None) => mixed.open.clear(),
            _ => {}
        }
        Ok(Some(Completed {
            completion,
            readings,
        }))
    }

    /// Fails if a suspended portal of the same statement may still need the results that this
    /// execution would overwrite.
    fn require_own_rows(&self, execution: &Execution) -> PgResult<()> {
        let plan = execution.evaluated();
        let shares = |other: &Execution| other.started && other.evaluated().scope == plan.scope;
        if !plan.calls().is_empty() && self.mixed.open.values().any(shares) {
            return Err(refuse(
                "a second open portal of a statement that calls a slot function",
                "Close the first portal, or read it to its end.",
            ));
        }
        Ok(())
    }

    /// Moves the slots that the statement has read, and tells the client that it is complete.
    async fn announce(
        &mut self,
        completed: Completed,
        connection: &mut Connection,
    ) -> PgResult<()> {
        let readings = completed
            .readings
            .into_iter()
            .map(|reading| reading.changes);
        logical::consume(readings.collect(), &self.context.backend).await?;
        send_notices(&mut self.context, connection.out());
        let Frame { tag, body } = completed.completion;
        walrelay_wire::reply::message(connection.out(), tag, |out| out.put_slice(&body));
        Ok(())
    }
}

fn message(tag: u8, parts: &[&[u8]]) -> Frame {
    let body = Bytes::from(parts.concat());
    Frame { tag, body }
}
