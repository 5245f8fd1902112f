//! The WAL sender: what a replication connection does for each replication command.
//!
//! A command runs on its connection's task. `START_REPLICATION` hands a [`stream::Feed`] to the
//! one streaming loop, which owns feedback, keepalives, time-outs and shutdown for both kinds.

mod backup;
mod commands;
mod liveness;
mod logical;
mod physical;
mod restraint;
mod sendfile;
mod snapshot;
mod stream;

use std::sync::Arc;

pub use backup::Manifest;
pub use snapshot::{Exported, check_transaction};
use walrelay_wire::replication::Command;
use walrelay_wire::{PgError, PgResult, SqlState, reply};

use crate::auth::Identity;
use crate::backend::Backend;
use crate::net::Connection;
use crate::node::Node;
use crate::pgclient::Client;
use crate::settings::SessionSettings;
use crate::stats::SenderStats;

/// A replication connection, for the length of one command.
pub struct Sender<'a> {
    pub node: &'a Arc<Node>,
    pub client: &'a mut Connection,
    pub backend: &'a Arc<Backend>,
    pub identity: &'a Identity,
    pub settings: &'a SessionSettings,
    pub stats: &'a mut SenderStats,
    /// In a relay, the connection that this one's SQL passes through, if it is open.
    pub upstream_transaction: Option<&'a mut Client>,
    /// The snapshot that the last command exported. It lasts until the next command.
    pub exported: &'a mut Option<Exported>,
    pub manifest: &'a mut Manifest,
}

/// What the connection does after a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Ready,
    /// Sends what is buffered and closes, with no ReadyForQuery.
    Close,
}

impl Sender<'_> {
    /// Runs a command, up to and including its CommandComplete.
    pub async fn execute(&mut self, command: Command) -> PgResult<Next> {
        let tag = command.tag();
        // The large futures are boxed, or each idle stream would keep room for them.
        match command {
            Command::IdentifySystem => self.identify_system(),
            Command::Show(name) => self.show(&name)?,
            Command::TimelineHistory(timeline) => self.timeline_history(timeline).await?,
            Command::CreateSlot(request) => Box::pin(self.create_slot(request)).await?,
            Command::ReadSlot(name) => Box::pin(self.read_slot(&name)).await?,
            Command::AlterSlot {
                name,
                failover,
                two_phase,
            } => Box::pin(self.alter_slot(&name, failover, two_phase)).await?,
            Command::DropSlot { name, wait } => Box::pin(self.drop_slot(&name, wait)).await?,
            Command::StartPhysical {
                slot,
                start,
                timeline,
            } => {
                if self
                    .start_physical(slot.as_deref(), start, timeline)
                    .await?
                    == Next::Close
                {
                    return Ok(Next::Close);
                }
            }
            Command::StartLogical {
                slot,
                start,
                options,
            } => {
                if self.start_logical(&slot, start, options).await? == Next::Close {
                    return Ok(Next::Close);
                }
            }
            Command::BaseBackup(text) => Box::pin(self.base_backup(&text)).await?,
            Command::UploadManifest => Box::pin(self.upload_manifest()).await?,
        }
        reply::command_complete(self.client.out(), tag);
        Ok(Next::Ready)
    }
}

fn unsupported(what: &str) -> PgError {
    PgError::new(
        SqlState::FEATURE_NOT_SUPPORTED,
        format!("{what} is not supported"),
    )
}
