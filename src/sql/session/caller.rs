//! Makes a relay's slot functions and streams obey the state of the client's session upstream: its
//! role, the writes of its transaction, and its advisory locks.
//!
//! Any statement that passes through can change these, also from inside a function, so the relay
//! asks the upstream and does not guess from the SQL. A client that has passed nothing through is
//! never asked about, and so needs no upstream.

use walrelay_wire::{PgError, PgResult};

use super::Session;
use crate::net::Connection;
use crate::pgclient::{Row, field};
use crate::sql::context::OtherRole;
use crate::sql::statement::SlotUse;

/// These run under the client's `search_path`, so every name and operator has its schema.
const ROLE_AND_WRITES: &str =
    "SELECT current_user, pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL";
const RIGHTS: &str = "\
    SELECT rolsuper OR rolreplication, pg_catalog.has_function_privilege(
        'pg_catalog.pg_stat_reset_replication_slot(pg_catalog.text)', 'EXECUTE')
    FROM pg_catalog.pg_roles WHERE rolname OPERATOR(pg_catalog.=) current_user";
const HOLDS_LOCK: &str = "\
    SELECT EXISTS (SELECT FROM pg_catalog.pg_locks
        WHERE locktype OPERATOR(pg_catalog.=) 'advisory'
          AND pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid())";

fn is_true(row: &Row, index: usize) -> bool {
    field::<char>(row, index).is_ok_and(|value| value == 't')
}

impl Session {
    /// Runs before a statement that calls a slot function on the relay.
    pub(super) async fn prepare_slot_call(
        &mut self,
        slot_use: SlotUse,
        connection: &mut Connection,
    ) -> PgResult<()> {
        self.ask_about_caller(connection).await?;
        if slot_use == SlotUse::CallWithWalPosition {
            // The position must cover the commit that this client has just made upstream.
            let context = &self.context;
            let caught_up = async {
                let logical = &context.node.logical;
                logical.catch_up_with_upstream(context.database()).await;
                Ok(())
            };
            context.backend.interruptible(caught_up).await?;
        }
        Ok(())
    }

    /// Brings [`Context::caller`](crate::sql::context::Context::caller) up to date. No answers may
    /// be due from the upstream.
    pub(super) async fn ask_about_caller(&mut self, connection: &mut Connection) -> PgResult<()> {
        let role_at_login = (self.context.settings.startup_parameters())
            .any(|(name, _)| name.eq_ignore_ascii_case("role"));
        let upstream = self.context.upstream();
        if role_at_login && upstream.is_some_and(|up| up.link().state.is_connected()) {
            self.connect_upstream(connection).await?;
        }
        self.context.caller.has_written = false;
        let Some(link) = (self.link()).filter(|link| link.may_have_changed(role_at_login)) else {
            return Ok(());
        };
        // The end of a transaction undoes SET LOCAL ROLE, so an answer from inside one is not kept.
        let lasting = link.is_between_transactions();
        let state = self.ask(ROLE_AND_WRITES, connection).await?;
        let name: String = field(&state, 0)?;
        self.context.caller.has_written = is_true(&state, 1);
        self.context.caller.other_role = match name == self.context.identity.role {
            true => None,
            false => {
                let rights = self.ask(RIGHTS, connection).await?;
                Some(OtherRole {
                    name,
                    may_use_slots: is_true(&rights, 0),
                    may_reset_statistics: is_true(&rights, 1),
                })
            }
        };
        if self.context.backend.client.kind.is_replication() {
            self.context.caller.holds_lock = is_true(&self.ask(HOLDS_LOCK, connection).await?, 0);
        }
        if let Some(link) = self.link().filter(|_| lasting) {
            link.mark_unchanged();
        }
        Ok(())
    }

    /// [`Session::ask_about_caller`] on a replication connection, between two commands.
    pub async fn update_caller(&mut self, connection: &mut Connection) -> PgResult<()> {
        if !self.has_upstream_connection() {
            return Ok(());
        }
        let asked = self.ask_about_caller(connection).await;
        if asked.as_ref().is_err_and(PgError::is_fatal) {
            return asked;
        }
        // Ending a stream needlessly is safer than two consumers that both think they hold a lock.
        self.context.caller.holds_lock |= asked.is_err();
        if self.link().is_some_and(|link| link.sync()) {
            self.await_answers(None, connection).await?;
        }
        asked
    }

    /// Whether this replication connection must end when its upstream connection does, because the
    /// client believes that it holds an advisory lock there.
    pub fn holds_upstream_lock(&self) -> bool {
        self.context.caller.holds_lock
    }

    pub(super) async fn ask(&mut self, sql: &str, connection: &mut Connection) -> PgResult<Row> {
        self.link().into_iter().for_each(|link| link.ask(sql));
        self.await_answers(None, connection).await?;
        (self.link()).map_or(Ok(Row::new()), |link| link.take_answer())
    }
}
