//! A spare upstream connection: one that has run only queries which the relay can answer alone.
//!
//! Monitoring sends such queries, and matters most when the upstream is in trouble. So the session
//! outlives a spare connection, with its prepared statements and its transaction.

use std::time::Duration;

use bytes::BytesMut;
use walrelay_wire::{Cause, Frame, PgResult, Request};

use crate::lexer::Lexer;
use crate::net::Connection;
use crate::sql::session::Session;

/// How long a query that the relay can answer alone waits for a sign of life from the upstream.
pub const PATIENCE: Duration = Duration::from_secs(3);
/// The relay's own functions that leave something behind where they run.
const LEAVING_STATE: &str = "set_config pg_logical_emit_message pg_current_xact_id txid_current";

/// Whether a query that the relay can run leaves something upstream that the client would miss.
pub fn leaves_state(sql: &str) -> bool {
    let mut names = Lexer::new(sql).flatten().flat_map(|token| token.name());
    names.any(|name| LEAVING_STATE.split(' ').any(|known| known == name))
}

impl Session {
    pub fn has_spare_link(&mut self) -> bool {
        self.mixed.link_is_optional
            && self.link().is_some_and(|link| !link.has_own_state)
            && !self.holds_upstream_lock()
    }

    /// Gives a spare connection up if it does not answer, before `frame` starts an exchange on it.
    pub async fn probe_spare_link(
        &mut self,
        frame: &Frame,
        connection: &mut Connection,
    ) -> PgResult<()> {
        let is_probed = b"QPB".contains(&frame.tag)
            && self.has_spare_link()
            && self.link().is_some_and(|link| link.probe());
        if !is_probed {
            return Ok(());
        }
        let cause = match tokio::time::timeout(PATIENCE, self.await_answers(None, connection)).await
        {
            Ok(Ok(_)) => return Ok(()),
            Ok(Err(error)) if error.is(Cause::ClientGone) => return Err(error),
            Ok(Err(error)) => error.message.clone(),
            Err(_) => "the upstream does not answer".to_owned(),
        };
        self.context.backend.check_interrupts()?;
        if let Some(passthrough) = &mut self.passthrough {
            passthrough.give_up(cause);
        }
        self.go_on_without_link()
    }

    /// Prepares on the relay what the lost connection had prepared, as far as the relay can.
    pub fn go_on_without_link(&mut self) -> PgResult<()> {
        *self.context.backend.upstream_pid.lock() = None;
        self.mixed.open.clear();
        for (name, plan) in std::mem::take(&mut self.mixed.prepared) {
            if let Some((parse, warning)) = &plan.fallback
                && let Request::Parse { sql, types, .. } = Request::parse(parse)?
            {
                // The client has had its answer to this message.
                self.parse(&name, sql, &types, &mut BytesMut::new())?;
                self.mixed.caveats.insert(name, warning.clone());
            }
        }
        Ok(())
    }
}
