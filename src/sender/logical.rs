//! Logical streaming: a slot's changes, as its plugin renders them.

use std::time::Duration;

use walrelay_wire::replication::{PluginOption, SnapshotAction};
use walrelay_wire::{Lsn, PgResult, reply};

use super::stream::{Ending, Feed, Filled};
use super::{Next, Sender, snapshot};
use crate::logical::{Consumer, Delivered, NewSlot, Reading};
use crate::net::Connection;
use crate::node::outage::{Wait, attend};
use crate::output::{Framing, Part};
use crate::stats::{ReadSource, SenderKind, SenderStats};

/// Chunks are put together up to this size, so that small ones share a write.
const FILL_BYTES: u64 = 128 << 10;
/// The most chunks in one fill, which bounds its time when the plugin filters out most changes.
const FILL_CHUNKS: usize = 16;

impl Sender<'_> {
    pub(super) async fn create_logical(
        &mut self,
        new: NewSlot,
        action: SnapshotAction,
    ) -> PgResult<()> {
        let (name, plugin) = (new.name.clone(), new.plugin.clone());
        let (node, backend, settings) = (self.node, self.backend, self.settings);
        let transaction =
            (self.upstream_transaction.as_deref_mut()).filter(|_| action == SnapshotAction::Use);
        let create = async {
            if transaction.is_some() {
                // No retry after an outage: it would have ended the client's transaction upstream
                // too.
                return snapshot::create(node, new, action, transaction, backend).await;
            }
            let again = || NewSlot {
                name: name.clone(),
                plugin: plugin.clone(),
                database: new.database.clone(),
                ..new
            };
            let create = || snapshot::create(node, again(), action, None, backend);
            Wait::new(node, backend, settings)
                .complete(&new.database, create)
                .await
        };
        // Creation waits for running transactions, and should stop waiting if the client
        // disconnects.
        backend.announce_wait(None);
        let (created, exported) = attend(backend, self.client, create).await?;
        for warning in &created.warnings {
            reply::report(self.client.out(), warning);
        }
        let snapshot = exported.as_ref().map(|exported| exported.name.as_str());
        self.slot_row(&name, created.position, snapshot, Some(&plugin));
        *self.exported = exported;
        Ok(())
    }

    pub(super) async fn start_logical(
        &mut self,
        slot: &str,
        from: Lsn,
        options: Vec<PluginOption>,
    ) -> PgResult<Next> {
        // Everyone may log in to the admin console, and the upstream can have a database of the
        // same name, so the right to decode it is checked here.
        let (node, backend, settings) = (self.node, self.backend, self.settings);
        let database = backend.client.database.as_deref();
        if let Some(database) = database {
            self.identity.require_database(database)?;
        }
        let reading = || Reading {
            slot,
            options: options.clone(),
            framing: Framing::Stream,
            from,
            before: Lsn::MAX,
        };
        let read = || async {
            // The consumer may have left a twin just now.
            node.slots.twins().exchange().await;
            node.logical.admit(slot, from, backend).await?;
            node.logical.read(reading(), backend, settings).await
        };
        let read = Wait::new(node, backend, settings).complete(database.unwrap_or_default(), read);
        let mut consumer =
            Box::pin(attend(backend, self.client, backend.interruptible(read))).await?;
        self.begin_copy(SenderKind::Logical, Some(slot));
        if self.stream(&mut consumer).await? == Ending::Close {
            return Ok(Next::Close);
        }
        reply::command_complete(self.client.out(), "COPY 0");
        Ok(Next::Ready)
    }
}

impl Feed for Consumer {
    const KIND: SenderKind = SenderKind::Logical;

    async fn fill(&mut self, client: &mut Connection, stats: &mut SenderStats) -> PgResult<Filled> {
        let (mut bytes, mut messages, mut filled) = (0, 0, Filled::More);
        for _ in 0..FILL_CHUNKS {
            let delivered = self.deliver(|part| match part {
                Part::Messages(framed) => {
                    bytes += framed.len() as u64;
                    client.send(framed);
                }
                Part::Warning(warning) => reply::report(client.out(), warning),
            });
            match delivered.await? {
                Delivered::Messages(count) => messages += count,
                Delivered::CaughtUp | Delivered::AtLimit => filled = Filled::CaughtUp,
                Delivered::Waiting => filled = Filled::Waiting,
            }
            if filled != Filled::More || bytes >= FILL_BYTES || client.is_congested() {
                break;
            }
        }
        let reads = self.take_reads();
        if reads.memory_bytes > 0 {
            stats.read(ReadSource::Memory, reads.memory_bytes, Duration::ZERO);
        }
        if reads.disk_bytes > 0 {
            stats.read(ReadSource::Disk, reads.disk_bytes, reads.disk_time);
        }
        if messages > 0 {
            stats.sent(bytes, messages);
        }
        Ok(filled)
    }

    async fn changed(&mut self, eager: bool) {
        Consumer::changed(self, eager).await;
    }

    fn position(&self) -> Lsn {
        Consumer::position(self)
    }

    fn holds_memory(&self) -> bool {
        Consumer::holds_memory(self)
    }

    fn is_memory_wanted(&self) -> bool {
        Consumer::is_memory_wanted(self)
    }

    fn refresh(&mut self) {
        Consumer::refresh(self);
    }

    fn confirm(&mut self, lsn: Lsn) {
        Consumer::confirm(self, lsn);
    }
}
