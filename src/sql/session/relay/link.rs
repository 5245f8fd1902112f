//! A client's connection to the upstream, and the carrying of messages over it.
//!
//! Messages pass unchanged. The link only counts which answers are due, and each direction waits
//! for the slower side, so that neither a large result nor a large COPY gathers in the relay.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;

use bytes::BufMut;
use walrelay_wire::reply::{self, TransactionStatus};
use walrelay_wire::{Frame, PgError, PgResult, Reader};

use crate::net::Connection;
use crate::pgclient::{Client, parse_error};
use crate::sql::parser;
use crate::sql::session::Session;
use crate::sql::statement::Statement;

/// How far the client may run ahead of the upstream.
const MAX_BACKLOG_BYTES: usize = 256 << 10;
const MAX_DUE: usize = 4096;
/// The statement and portal in which the relay runs what the client has sent to both sides.
const OWN_NAME: &[u8] = b"walrelay: shared statement\0";

/// No SQL, so it fails the upstream's transaction, and says why in its log.
pub const FAILURE: &str = "\"a statement of this transaction failed on the relay\"";

pub struct Link {
    pub client: Client,
    /// As of the last ReadyForQuery.
    pub status: TransactionStatus,
    pub standard_strings: bool,
    /// Whether a COPY has been prepared. The upstream ignores a Sync that comes during one.
    pub may_copy: bool,
    /// Whether a statement ran there alone. Any can leave settings, a role, locks or temporary
    /// tables behind, which the relay neither sees nor could give to another connection.
    pub has_own_state: bool,
    /// The tags of the messages that await their last answer.
    due: VecDeque<u8>,
    /// For each statement left of a simple query, its text if it runs here too.
    shared: VecDeque<Option<String>>,
    unsynced: bool,
    copying: bool,
    /// Whether answers are the relay's own to read, until ReadyForQuery or [`Link::take_error`].
    quiet: bool,
    error: Option<PgError>,
}

enum Event {
    Upstream(PgResult<Frame>),
    Client(Frame),
}

impl Link {
    pub fn new(client: Client, status: TransactionStatus) -> Link {
        Link {
            standard_strings: client.parameter("standard_conforming_strings") != Some("off"),
            client,
            status,
            may_copy: false,
            has_own_state: false,
            due: VecDeque::new(),
            shared: VecDeque::new(),
            unsynced: false,
            copying: false,
            quiet: false,
            error: None,
        }
    }

    /// Whether another message can follow without waiting for the answers that are due.
    pub fn takes_more(&self) -> bool {
        let copy_may_start = self.may_copy && self.due.contains(&b'E');
        !copy_may_start && self.due.len() < MAX_DUE && self.client.backlog() < MAX_BACKLOG_BYTES
    }

    fn send(&mut self, tag: u8, parts: &[&[u8]]) {
        reply::message(self.client.out(), tag, |out| {
            parts.iter().for_each(|part| out.put_slice(part))
        });
        self.due.push_back(tag);
        self.unsynced = true;
    }

    pub fn forward(&mut self, frame: &Frame, shared: Vec<Option<String>>) {
        self.send(frame.tag, &[&frame.body]);
        self.has_own_state |= frame.tag != b'Q' || shared.contains(&None);
        if frame.tag == b'Q' {
            self.shared = shared.into();
        }
    }

    /// Runs `sql` without ending an implicit transaction or touching the unnamed statement.
    pub fn run_quietly(&mut self, sql: &str) {
        let close = |link: &mut Link| {
            [b"P", b"S"]
                .into_iter()
                .for_each(|kind| link.send(b'C', &[kind, OWN_NAME]))
        };
        // An error may have left them behind.
        close(self);
        self.send(b'P', &[OWN_NAME, sql.as_bytes(), &[0; 3]]);
        self.send(b'B', &[OWN_NAME, OWN_NAME, &[0; 6]]);
        self.send(b'E', &[OWN_NAME, &[0; 4]]);
        close(self);
        self.quiet = true;
    }

    /// How the statement of [`Link::run_quietly`] failed.
    pub fn take_error(&mut self) -> Option<PgError> {
        self.quiet = false;
        self.error.take()
    }

    /// Fails the upstream's transaction, if it has one.
    pub fn fail(&mut self) {
        if self.unsynced || self.status == TransactionStatus::InTransaction {
            self.send(b'P', &[OWN_NAME, FAILURE.as_bytes(), &[0; 3]]);
            self.quiet = true;
        }
    }

    /// Sends a Sync if the upstream awaits one, and says so.
    pub fn sync(&mut self) -> bool {
        if self.unsynced {
            self.send(b'S', &[]);
        }
        self.unsynced
    }

    /// Counts an answer.
    fn note(&mut self, frame: &Frame) {
        let ends_exchange = |tag: &u8| matches!(tag, b'Q' | b'S' | b'F');
        match (frame.tag, self.due.front()) {
            (b'G', _) => self.copying = true,
            (b'Z', _) => {
                self.status = match frame.body[..] {
                    [b'T'] => TransactionStatus::InTransaction,
                    [b'E'] => TransactionStatus::Failed,
                    _ => TransactionStatus::Idle,
                };
                self.due.clear();
                self.shared.clear();
                (self.unsynced, self.quiet, self.error) = (false, false, None);
            }
            (b'E', front) => {
                self.copying = false;
                // After an error in the extended protocol, only Sync is answered.
                if !front.is_some_and(ends_exchange) {
                    self.due.retain(|&tag| tag == b'S');
                }
            }
            (b'1' | b'2' | b'3', _)
            | (b'T' | b'n', Some(b'D'))
            | (b'C' | b'I' | b's', Some(b'E')) => {
                self.due.pop_front();
            }
            _ => {}
        }
    }

    /// During COPY FROM STDIN.
    fn take_from_client(&mut self, frame: &Frame) {
        if !matches!(frame.tag, b'H' | b'S') {
            self.client.send(frame.tag, &frame.body);
            self.copying = frame.tag == b'd';
            if !self.copying {
                self.client.send(b'H', &[]);
            }
        }
    }

    /// Writes to both sides meanwhile. The client is read only if `listen`.
    async fn next_event(&mut self, connection: &mut Connection, listen: bool) -> PgResult<Event> {
        poll_fn(|cx| {
            if connection.is_congested() {
                std::task::ready!(connection.poll_flush(cx))?;
            }
            if let Some(frame) = self.client.try_read().transpose() {
                return Poll::Ready(Ok(Event::Upstream(frame)));
            }
            let has_room = |link: &Link| listen && link.client.backlog() < MAX_BACKLOG_BYTES;
            if has_room(self)
                && let Some(frame) = connection.try_read()?
            {
                return Poll::Ready(Ok(Event::Client(frame)));
            }
            if let Poll::Ready(frame) = self.client.poll_read(cx) {
                return Poll::Ready(Ok(Event::Upstream(frame)));
            }
            let _ = connection.poll_flush(cx)?;
            if has_room(self) {
                connection.poll_read(cx).map_ok(Event::Client)
            } else {
                Poll::Pending
            }
        })
        .await
    }
}

impl Session {
    /// The client's next message, while what the upstream says unasked is passed on. `None` if there
    /// is no upstream connection to watch.
    pub async fn read_beside_upstream(
        &mut self,
        connection: &mut Connection,
    ) -> PgResult<Option<Frame>> {
        // Streaming needs nothing of the upstream, so a consumer outlives a connection it is done with.
        let expendable =
            self.context.backend.client.kind.is_replication() && !self.context.in_block();
        while let Some(link) = self.link() {
            let cause = match link.next_event(connection, true).await? {
                Event::Client(frame) => return Ok(Some(frame)),
                Event::Upstream(Err(error)) if expendable => error,
                Event::Upstream(Ok(Frame { tag: b'E', body })) if expendable => parse_error(&body),
                Event::Upstream(frame) => {
                    self.answer(frame, connection).await?;
                    continue;
                }
            };
            if let Some(relay) = &mut self.relay {
                relay.drop_link(cause);
            }
        }
        Ok(None)
    }

    /// Passes answers on until none is due. Returns whether a COPY took `held`, the client's
    /// message that is being handled.
    pub(in crate::sql::session) async fn await_answers(
        &mut self,
        mut held: Option<&Frame>,
        connection: &mut Connection,
    ) -> PgResult<bool> {
        let (backend, was_held) = (self.context.backend.clone(), held.is_some());
        if let Some(link) = self.link()
            && link
                .due
                .back()
                .is_some_and(|tag| !matches!(tag, b'Q' | b'S' | b'F'))
        {
            link.client.send(b'H', &[]);
        }
        let mut interrupted = Box::pin(backend.interrupted());
        while let Some(link) = self.link().filter(|link| !link.due.is_empty()) {
            if let Some(frame) = held.take_if(|_| link.copying) {
                link.take_from_client(frame);
            }
            let event = tokio::select! {
                biased;
                interrupt = &mut interrupted => Err(interrupt),
                event = link.next_event(connection, link.copying) => event,
            };
            match event {
                Ok(Event::Upstream(frame)) => self.answer(frame, connection).await?,
                Ok(Event::Client(frame)) => link.take_from_client(&frame),
                Err(error) => {
                    if let Err(failure) = link.client.cancel_token().cancel().await {
                        tracing::warn!("could not cancel a statement upstream: {failure}");
                    }
                    if error.is_fatal() {
                        return Err(error);
                    }
                    interrupted.set(backend.interrupted());
                }
            }
        }
        Ok(was_held && held.is_none())
    }

    async fn answer(
        &mut self,
        frame: PgResult<Frame>,
        connection: &mut Connection,
    ) -> PgResult<()> {
        let frame = frame.map_err(|mut error| {
            error.message = error.message.replace("the server", "the upstream");
            error
        })?;
        let Some(link) = self.link() else {
            return Ok(());
        };
        let (quiet, extended) = (link.quiet, !matches!(link.due.front(), Some(b'Q' | b'F')));
        link.note(&frame);
        match frame.tag {
            b'E' => {
                let mut error = parse_error(&frame.body);
                if error.is_fatal() {
                    return Err(error);
                } else if quiet {
                    error.position = None;
                    link.error = Some(error);
                } else {
                    self.skipping = extended;
                    self.portals.clear();
                    self.context.fail();
                }
            }
            b'C' => {
                if let Some(sql) = link.shared.pop_front().flatten() {
                    self.repeat_here(&sql).await;
                }
            }
            b'S' => self.adopt_parameter(&frame),
            _ => {}
        }
        if frame.tag != b'Z' && (!quiet || matches!(frame.tag, b'S' | b'A')) {
            connection.out().put_u8(frame.tag);
            connection.out().put_u32(frame.body.len() as u32 + 4);
            connection.out().put_slice(&frame.body);
        }
        Ok(())
    }

    /// Follows a setting that the upstream changed by some statement that is not run here.
    fn adopt_parameter(&mut self, frame: &Frame) {
        let mut fields = Reader::new(&frame.body);
        let mut text = || {
            fields
                .cstr()
                .ok()
                .and_then(|text| str::from_utf8(text).ok())
        };
        let (Some(name), Some(value), Some(link)) = (text(), text(), self.link()) else {
            return;
        };
        if name == "standard_conforming_strings" {
            link.standard_strings = value == "on";
        }
        if !link.quiet
            && self
                .context
                .settings
                .show(name)
                .is_ok_and(|shown| shown.1 != value)
        {
            // One that cannot be set here, such as is_superuser, has no effect here either.
            let _ = self.context.set(name, Some(value), false);
        }
    }

    /// Runs a statement that the upstream has completed, and whose answer the client has from there.
    async fn repeat_here(&mut self, sql: &str) {
        let repeated = async {
            let parsed = parser::parse(sql)?.pop().map(|parsed| parsed.0);
            let statement = Statement::new(parsed, sql, None, &self.context)?;
            self.act(&statement.action, true).await
        };
        if let Err(error) = repeated.await {
            tracing::debug!("a statement that ran upstream failed on the relay: {error}");
        }
        self.context.notices.clear();
    }
}
