//! One connection between two twins. Both ends run the same loop, whichever of them called.
//!
//! Each end sends its changes as a question, and the other stores them and answers with its own.
//! An end has one question open at a time, so a slow twin gets fewer and larger updates, and
//! nothing queues up for it.

use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, BytesMut};
use serde::Serialize;
use tokio::time::{Instant, sleep_until, timeout};
use walrelay_wire::{Frame, Oid, PgError, PgResult, SqlState, Timestamp, reply};

use super::ledger::{Heard, Told};
use super::protocol::{Hello, MAX_MESSAGE_BYTES, Update, VERSIONS, violation};
use crate::blocking::blocking;
use crate::net::{Connection, Progress};
use crate::node::Node;
use crate::pgclient::Client;
use crate::slots::{LinkId, PATIENCE, SlotId, SlotState};

/// How old a twin's positions can be, and so about how much a consumer repeats there.
const HEARTBEAT: Duration = Duration::from_millis(500);
/// News that no command waits for is sent no more often than this.
const NEWS_SPACING: Duration = Duration::from_millis(50);
/// A connection on which nothing has arrived for so long is replaced.
pub const LINK_TIMEOUT: Duration = Duration::from_secs(15);

pub enum Socket<'a> {
    Dialed(&'a mut Client),
    Accepted(&'a mut Connection),
}

impl Socket<'_> {
    fn out(&mut self) -> &mut BytesMut {
        match self {
            Socket::Dialed(client) => client.out(),
            Socket::Accepted(connection) => connection.out(),
        }
    }

    /// Returns the message's size.
    fn send(&mut self, message: &impl Serialize) -> PgResult<u64> {
        let out = self.out();
        let before = out.len();
        if before > MAX_MESSAGE_BYTES {
            return Err(violation("it asks, and reads no answers"));
        }
        let written = reply::message(out, b'd', |out| {
            serde_json::to_writer(out.writer(), message)
        });
        written.map_err(|error| PgError::fatal(SqlState::INTERNAL_ERROR, error.to_string()))?;
        Ok((out.len() - before) as u64)
    }

    /// The next CopyData. Writes the output meanwhile. Cancel-safe.
    async fn receive(&mut self) -> PgResult<Frame> {
        let frame = match self {
            Socket::Dialed(client) => client.reply().await?,
            Socket::Accepted(connection) => loop {
                if let Progress::Received(frame) = connection.progress().await? {
                    break frame;
                }
            },
        };
        match frame.tag {
            b'd' if frame.body.len() <= MAX_MESSAGE_BYTES => Ok(frame),
            b'd' => Err(violation(format!("more than {MAX_MESSAGE_BYTES} bytes"))),
            b'X' => Err(crate::net::lost("the peer has left")),
            tag => Err(violation(format!("type \"{}\"", tag.escape_ascii()))),
        }
    }

    /// Exchanges greetings, and returns the peer's for the caller to judge.
    pub async fn greet(&mut self, own: &Hello) -> PgResult<Hello> {
        self.send(own)?;
        let frame = timeout(LINK_TIMEOUT, self.receive()).await;
        Hello::parse(&frame.map_err(|_| silent())??.body)
    }
}

pub fn silent() -> PgError {
    PgError::fatal(SqlState::CONNECTION_FAILURE, "the peer does not answer")
}

pub fn hello(node: &Node) -> Hello {
    Hello {
        oldest_version: *VERSIONS.start(),
        newest_version: *VERSIONS.end(),
        system_id: node.log.layout().system_id,
        instance: node.slots.twins().instance,
        port: node.slots.twins().port.get().copied().unwrap_or_default(),
    }
}

struct Conversation<'a> {
    node: &'a Node,
    socket: Socket<'a>,
    id: LinkId,
    told: Told,
    heard: Heard,
    /// The open question's round, and when it was sent.
    question: Option<(u64, Instant)>,
}

/// Mirrors slots until the connection fails.
pub async fn converse<'a>(node: &'a Node, socket: Socket<'a>, id: LinkId) -> PgError {
    let mut conversation = Conversation {
        node,
        socket,
        id,
        told: Told::default(),
        heard: Heard::default(),
        question: None,
    };
    match conversation.run().await {
        Err(error) => error,
    }
}

impl Conversation<'_> {
    async fn run(&mut self) -> PgResult<std::convert::Infallible> {
        self.node.slots.begin_mirroring().await?;
        let twins = self.node.slots.twins();
        let (mut round, mut news) = twins.subscribe();
        let (mut asked, mut heard) = (Instant::now(), Instant::now());
        let mut due = asked;
        loop {
            let may_ask = self.question.is_none();
            // `twins` holds the sending sides, so those waits cannot fail.
            tokio::select! {
                biased;
                () = sleep_until(due), if may_ask => {
                    news.mark_unchanged();
                    asked = Instant::now();
                    self.question = Some((*round.borrow_and_update(), asked));
                    twins.update(self.id, |link| link.asked = Some(asked));
                    self.send(true, false)?;
                    due = asked + HEARTBEAT;
                }
                frame = self.socket.receive() => {
                    self.receive(&frame?).await?;
                    heard = Instant::now();
                }
                _ = round.changed() => due = asked,
                _ = news.changed(), if may_ask => due = due.min(asked + NEWS_SPACING),
                () = sleep_until(heard + LINK_TIMEOUT) => return Err(silent()),
            }
        }
    }

    fn send(&mut self, asks: bool, answers: bool) -> PgResult<()> {
        let Node {
            log,
            slots,
            logical,
            ..
        } = self.node;
        let mut update = loop {
            let (history, mut update) = (log.history(), Update::default());
            let readiness = logical.readiness();
            slots.each_permanent(|slot, user, is_finished| match is_finished {
                true => (self.told).list(slot, user, readiness.is_ready(slot), &mut update),
                false => update.wanted.extend(unplaced(slot)),
            });
            // Across a fork the positions would belong to neither history.
            if log.history() == history {
                update.decoded = readiness.decoded();
                self.told.finish(history, slots.tombstones(), &mut update);
                break update;
            }
            self.told.forget_slots();
        };
        update.wanted.sort();
        update.wanted.dedup();
        (update.following, update.restored) =
            (self.node.is_following(), self.node.gate.is_restored());
        (update.asks, update.answers, update.flushed) = (asks, answers, log.flushed().lsn);
        let bytes = self.socket.send(&update)?;
        slots.twins().sent_bytes.add(bytes);
        Ok(())
    }

    async fn receive(&mut self, frame: &Frame) -> PgResult<()> {
        let mut update = Update::parse(&frame.body)?;
        let news = self.heard.take(&mut update)?;
        let answered = self.question.take_if(|_| update.answers);
        let is_slow = answered.map(|(_, asked)| asked.elapsed() >= PATIENCE);
        if !(news.slots.is_empty() && update.dropped.is_empty()) {
            let dropped = update.dropped.iter();
            let dropped = dropped
                .map(|&(id, at)| (SlotId(id), Timestamp(at)))
                .collect();
            let (slots, history) = (self.node.slots.clone(), Arc::clone(&news.history));
            // The changes hold in memory, and the periodic save tries again and logs a failure.
            let _ = blocking(move || slots.merge(dropped, &history, news.slots)).await;
        }
        // Only now, so that a database is wanted until its new slot has a mirror.
        self.node.slots.twins().update(self.id, |link| {
            let report = &mut link.report;
            for (name, mirror) in news.mirrors {
                match mirror {
                    Some(mirror) => report.slots.insert(name, mirror),
                    None => report.slots.remove(&name),
                };
            }
            (report.is_following, report.flushed) = (update.following, update.flushed);
            report.is_restored = update.restored;
            (report.decoded, report.wanted) = (update.decoded, update.wanted);
            (link.heard, link.error) = (Some(Instant::now()), None);
            if let Some(((round, _), is_slow)) = answered.zip(is_slow) {
                (link.answered, link.asked, link.is_slow) = (round, None, is_slow);
            }
        });
        match update.asks {
            true => self.send(false, true),
            false => Ok(()),
        }
    }
}

/// The database of a logical slot that is being created.
fn unplaced(slot: &SlotState) -> Option<(Oid, String)> {
    (slot.logical()).map(|slot| (slot.database, slot.database_name.clone()))
}
