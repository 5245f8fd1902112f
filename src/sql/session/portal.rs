//! A statement with its parameters, and the running of it.

use std::sync::Arc;

use walrelay_wire::{Format, PgResult};

use super::{Session, flush, repeated, send_notices, while_connected};
use crate::net::Connection;
use crate::node::outage::attend;
use crate::sql::ast::Utility;
use crate::sql::context::SharedChanges;
use crate::sql::eval::{Cursor, Machine, check_memory};
use crate::sql::functions::logical;
use crate::sql::plan::Query;
use crate::sql::statement::{Action, Statement};
use crate::sql::utility;
use crate::sql::value::Value;

pub type Portal = Box<PortalState>;

#[derive(Default)]
pub struct PortalState {
    pub name: Vec<u8>,
    pub statement: Option<Arc<Statement>>,
    pub parameters: Vec<Value>,
    /// Columns beyond these are text.
    pub formats: Vec<Format>,
    pub started: bool,
    /// The memory of its name, statement and parameters, which counts towards the connection's
    /// limit.
    pub bound_bytes: usize,
    /// The memory of the rows that wait in `cursor`.
    row_bytes: usize,
    cursor: Cursor,
    /// Holds [`Context::readings`](crate::sql::context::Context::readings) while the portal is
    /// suspended.
    readings: Vec<SharedChanges>,
}

/// How an execution ended.
pub enum Outcome {
    Empty,
    Suspended,
    Selected(u64),
    Done(&'static str),
}

impl PortalState {
    #[inline]
    fn held_bytes(&self) -> usize {
        self.bound_bytes + self.row_bytes
    }
}

impl Session {
    /// The memory of the open portals. One that is running is not among them.
    #[inline]
    pub(super) fn portal_bytes(&self) -> usize {
        self.portals.iter().map(|portal| portal.held_bytes()).sum()
    }

    /// An empty portal, in place of any with this name.
    #[inline]
    pub(super) fn new_portal(&mut self, name: &[u8]) -> Portal {
        if let Some(old) = self.take_portal(name) {
            self.recycle(old);
        }
        let mut portal = self.spare.take().unwrap_or_default();
        portal.name.extend_from_slice(name);
        portal
    }

    #[inline]
    pub(super) fn take_portal(&mut self, name: &[u8]) -> Option<Portal> {
        let index = self.portals.iter().position(|portal| portal.name == name)?;
        Some(self.portals.swap_remove(index))
    }

    #[inline]
    pub(super) fn recycle(&mut self, mut portal: Portal) {
        portal.name.clear();
        portal.parameters.clear();
        portal.formats.clear();
        portal.cursor.close();
        portal.readings.clear();
        (portal.statement, portal.started) = (None, false);
        (portal.bound_bytes, portal.row_bytes) = (0, 0);
        self.spare = Some(portal);
    }

    #[inline]
    pub(super) fn close_portals(&mut self) {
        self.mixed.end_transaction();
        while let Some(portal) = self.portals.pop() {
            self.recycle(portal);
        }
    }

    /// Starts or resumes a portal, and sends at most `max_rows` of its rows. `alone` is false for
    /// one of several statements in a simple query.
    pub(super) async fn run(
        &mut self,
        statement: &Statement,
        portal: &mut Portal,
        max_rows: Option<u32>,
        alone: bool,
        connection: &mut Connection,
    ) -> PgResult<Outcome> {
        self.begin(&statement.label);
        self.context.backend.check_interrupts()?;
        if let Some(sql) = statement.shared.as_ref().filter(|_| !portal.started) {
            Box::pin(self.share(sql, connection)).await?;
        }
        if let Some(slot_use) = statement.slot_use.filter(|_| !portal.started) {
            Box::pin(self.prepare_slot_call(slot_use, connection)).await?;
        }
        let outcome = match &statement.action {
            Action::Select(query) | Action::Show(query) => {
                let limit = max_rows.map_or(u64::MAX, u64::from);
                self.send_rows(query, portal, limit, connection)
                    .await
                    .map(|rows| match statement.action {
                        _ if rows == limit => Outcome::Suspended,
                        Action::Show(_) => Outcome::Done("SHOW"),
                        _ => Outcome::Selected(rows),
                    })
            }
            action @ Action::Transaction(_) => {
                let watch = self.context.node.syncrep.is_required();
                while_connected(watch, self.act(action, alone), connection).await
            }
            action => self.act(action, alone).await,
        };
        if outcome.is_err()
            && statement.shared.is_some()
            && let Some(passthrough) = &mut self.passthrough
        {
            passthrough.unshare();
        }
        portal.started = true;
        outcome
    }

    /// Runs a statement and discards its rows.
    pub(super) async fn act(&mut self, action: &Action, alone: bool) -> PgResult<Outcome> {
        Ok(match action {
            Action::Empty => Outcome::Empty,
            Action::Select(query) | Action::Show(query) => {
                let (mut cursor, mut rows) = (Box::<Cursor>::default(), 0);
                let held = self.portal_bytes();
                let mut machine = Machine::new(&mut self.context, &[], &mut self.stack, held);
                Box::pin(cursor.open(query, &[], &mut machine)).await?;
                while cursor.next_boxed(query, &mut machine).await?.is_some() {
                    rows += 1;
                }
                Outcome::Selected(rows)
            }
            Action::Transaction(control) => {
                let tag = utility::control(&mut self.context, control).await?;
                if !self.context.in_block() {
                    self.close_portals();
                }
                Outcome::Done(tag)
            }
            Action::Utility(utility) => {
                let tag = Box::pin(utility::run(&mut self.context, utility, alone)).await?;
                match utility {
                    Utility::Deallocate(Some(name)) => {
                        self.statements.deallocate(name.as_bytes())?
                    }
                    Utility::Deallocate(None) | Utility::DiscardAll => {
                        self.statements.clear();
                        self.mixed.forget_statements();
                    }
                    _ => {}
                }
                Outcome::Done(tag)
            }
        })
    }

    async fn send_rows(
        &mut self,
        query: &Query,
        portal: &mut Portal,
        limit: u64,
        connection: &mut Connection,
    ) -> PgResult<u64> {
        let others = self.portal_bytes();
        let held = others + portal.held_bytes();
        let (cursor, formats) = (&mut portal.cursor, &portal.formats);
        let format = |index: usize| formats.get(index).copied().unwrap_or_default();
        self.context.readings.append(&mut portal.readings);
        // On a relay, a slot function may have to wait for the upstream.
        let waiter = (self.context.node.upstream()).map(|_| self.context.backend.clone());
        let mut machine =
            Machine::new(&mut self.context, &portal.parameters, &mut self.stack, held);
        if !portal.started {
            match &waiter {
                Some(backend) => {
                    attend(backend, connection, cursor.open(query, &[], &mut machine)).await?
                }
                None => cursor.open(query, &[], &mut machine).await?,
            }
            if let Some(arguments) = repeated::arguments(query).filter(|_| limit == u64::MAX) {
                let count = cursor.skip_series();
                let run = repeated::run(arguments, count, format(0), &mut machine, connection);
                return Box::pin(run).await;
            }
        }
        let mut sent = 0;
        while sent < limit {
            let next = match &waiter {
                Some(backend) => {
                    attend(backend, connection, cursor.next(query, &mut machine)).await?
                }
                None => cursor.next(query, &mut machine).await?,
            };
            let Some(row) = next else {
                break;
            };
            let columns = query.columns.iter().zip(row).enumerate();
            let fields = columns.map(|(index, (column, value))| (value, column.ty, format(index)));
            let context = &mut *machine.context;
            send_notices(context, connection.out());
            context.printer().data_row(fields, connection.out())?;
            sent += 1;
            if connection.is_congested() {
                flush(context, connection).await?;
            }
        }
        if sent == limit {
            portal.row_bytes = cursor.suspend();
            portal.readings.append(&mut self.context.readings);
            return check_memory(portal.held_bytes(), others).map(|()| sent);
        }
        if !self.context.readings.is_empty() {
            let readings = std::mem::take(&mut self.context.readings);
            Box::pin(logical::consume(readings, &self.context.backend)).await?;
        }
        cursor.close();
        portal.row_bytes = 0;
        Ok(sent)
    }
}
