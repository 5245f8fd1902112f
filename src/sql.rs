//! A connection's SQL session.

use std::sync::Arc;

use walrelay_proto::wire::Frame;
use walrelay_proto::wire::reply::{self, TransactionStatus};
use walrelay_proto::{PgError, PgResult, SqlState};

use crate::auth::Identity;
use crate::backend::Backend;
use crate::net::Connection;
use crate::node::Node;
use crate::settings::SessionSettings;

pub struct Session {
    identity: Identity,
    settings: SessionSettings,
}

impl Session {
    pub fn new(
        _: Arc<Node>,
        _: Arc<Backend>,
        identity: Identity,
        settings: SessionSettings,
    ) -> Session {
        Session { identity, settings }
    }

    pub async fn handle(&mut self, frame: Frame, client: &mut Connection) -> PgResult<()> {
        if matches!(frame.tag, b'Q' | b'S') {
            reply::report(
                client.out(),
                &PgError::new(SqlState::FEATURE_NOT_SUPPORTED, "SQL is not supported"),
            );
            reply::ready_for_query(client.out(), self.transaction_status());
        }
        Ok(())
    }

    pub async fn close(&mut self) {}

    pub fn command_failed(&mut self) {}

    pub fn transaction_status(&self) -> TransactionStatus {
        TransactionStatus::Idle
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn settings(&self) -> &SessionSettings {
        &self.settings
    }
}
