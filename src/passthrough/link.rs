//! A client's connection to the upstream, and the carrying of messages over it.
//!
//! Messages pass unchanged. The link only counts which answers are due, and each direction waits
//! for the slower side, so that neither a large result nor a large COPY gathers in the relay.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;

use bytes::{BufMut, Bytes};
use walrelay_wire::reply::{self, TransactionStatus};
use walrelay_wire::{Frame, PgError, PgResult, Reader, SqlState};

use crate::backend::Backend;
use crate::net::Connection;
use crate::pgclient::{Client, Row, parse_error};

/// How far the client may run ahead of the upstream.
const MAX_BACKLOG_BYTES: usize = 256 << 10;
const MAX_DUE: usize = 4096;
/// How much the upstream may answer to a query of the relay's own. Each row counts 1 kB at least.
const MAX_ANSWER_BYTES: usize = 16 << 20;
/// The statement and portal in which the relay runs what the client has sent to both sides.
const OWN_NAME: &[u8] = b"walrelay: shared statement\0";

/// A deliberate syntax error. It fails the upstream's transaction, and says why in the upstream's log.
pub(super) const FAILURE: &str = "\"a statement of this transaction failed on the relay\"";

pub struct Link {
    pub client: Client,
    /// The upstream's transaction status, as of its last ReadyForQuery.
    pub status: TransactionStatus,
    pub standard_strings: bool,
    /// Whether a COPY has been prepared. The upstream ignores a Sync that comes during one.
    pub(super) may_copy: bool,
    /// Whether a statement ran only upstream. It can leave settings, a role, locks or temporary
    /// tables behind, which the relay neither sees nor could give to another connection.
    pub has_own_state: bool,
    /// The tags of the messages that await their last answer.
    due: VecDeque<u8>,
    /// For each statement left of a simple query, its text if it runs here too.
    shared: VecDeque<Option<String>>,
    unsynced: bool,
    copying: bool,
    /// Whether the upstream is answering the relay's own messages, which the client must not see.
    /// ReadyForQuery or [`Link::take_error`] clears it.
    quiet: bool,
    error: Option<PgError>,
    /// The rows, or the parameter types, that the upstream gave to the relay's own messages.
    answers: Vec<Frame>,
    answer_bytes: usize,
    hold: Option<Hold>,
    held: Option<Frame>,
    /// Whether anything was sent since [`Link::mark_unchanged`].
    used: bool,
}

/// Keeps a statement's completion or error from the client, until [`Link::take_held`].
#[derive(Clone, Copy, PartialEq)]
pub enum Hold {
    Extended,
    /// The client sent a simple query, so the answers that only the extended protocol has are
    /// dropped.
    Simple,
}

/// What the local session must do about an upstream answer, to stay in step with the upstream.
pub enum Effect {
    /// A client's statement failed upstream. In the `extended` protocol, the client's messages
    /// are now ignored until Sync.
    Failed { extended: bool },
    /// The upstream has completed this shared statement, which must now run here too.
    Repeat(String),
    /// The upstream has reported a setting's new value.
    Parameter { name: String, value: String },
}

pub(super) enum Event {
    Upstream(PgResult<Frame>),
    Client(Frame),
}

impl Link {
    pub(super) fn new(client: Client, status: TransactionStatus) -> Link {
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
            answers: Vec::new(),
            answer_bytes: 0,
            hold: None,
            held: None,
            used: true,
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
        self.used |= tag != b'S';
        self.due.push_back(tag);
        self.unsynced = true;
    }

    /// Queues a client's message. See [`super::route::Destination::Upstream`] for `shared`.
    pub(super) fn forward(&mut self, frame: &Frame, shared: Vec<Option<String>>) {
        self.send(frame.tag, &[&frame.body]);
        self.has_own_state |= matches!(frame.tag, b'P' | b'F') || shared.contains(&None);
        if frame.tag == b'Q' {
            self.shared = shared.into();
        }
    }

    /// Runs `sql` without ending an implicit transaction or touching the unnamed statement.
    pub(super) fn run_quietly(&mut self, sql: &str) {
        self.run_own(sql.as_bytes(), &[0; 2], &[0; 4], &[0; 2]);
    }

    /// `types` is the end of the Parse message. `values` and `formats` are the end of the Bind.
    fn run_own(&mut self, sql: &[u8], types: &[u8], values: &[u8], formats: &[u8]) {
        self.forget_answers();
        let close = |link: &mut Link| {
            [b"P", b"S"]
                .into_iter()
                .for_each(|kind| link.send(b'C', &[kind, OWN_NAME]))
        };
        // An earlier error may have left the statement and the portal open.
        close(self);
        self.send(b'P', &[OWN_NAME, sql, &[0], types]);
        self.send(b'B', &[OWN_NAME, OWN_NAME, values, formats]);
        self.send(b'E', &[OWN_NAME, &[0; 4]]);
        close(self);
        self.quiet = true;
    }

    /// The error, if the shared statement that the relay ran upstream has failed there.
    pub fn take_error(&mut self) -> Option<PgError> {
        self.quiet = false;
        self.error.take()
    }

    /// Queues a query of the relay's own, which the client does not see. The caller awaits the
    /// answers that are due, and then calls [`Link::take_answer`].
    pub fn ask(&mut self, sql: &str) {
        self.run_quietly(sql);
    }

    /// Like [`Link::ask`], with parameters and binary results, for [`Link::take_values`]. `types`
    /// are as in a Parse message, and `values` are the formats and values of a Bind message.
    pub fn ask_with(&mut self, sql: &[u8], types: &[u8], values: &[u8]) {
        self.run_own(sql, types, values, &[0, 1, 0, 1]);
    }

    /// The first value of each row. NULL is empty.
    pub fn take_values(&mut self) -> PgResult<Vec<Bytes>> {
        let first = |row: &Frame| {
            let value = Client::values(row)?.first().copied().flatten();
            Ok(value.map_or(Bytes::new(), |value| row.body.slice_ref(value)))
        };
        self.take_answers()?.iter().map(first).collect()
    }

    /// Asks about a client's prepared statement, for [`Link::take_parameter_types`].
    pub fn ask_parameter_types(&mut self, statement: &[u8]) {
        self.forget_answers();
        self.send(b'D', &[b"S", statement, &[0]]);
        self.quiet = true;
    }

    /// The types, as a Parse message takes them.
    pub fn take_parameter_types(&mut self) -> PgResult<Bytes> {
        let description = self.take_answers()?.pop();
        Ok(description.map_or(Bytes::from_static(&[0; 2]), |frame| frame.body))
    }

    fn forget_answers(&mut self) {
        (self.answers, self.answer_bytes) = (Vec::new(), 0);
    }

    fn take_answers(&mut self) -> PgResult<Vec<Frame>> {
        let answers = std::mem::take(&mut self.answers);
        self.take_error().map_or(Ok(answers), Err)
    }

    fn keep_answer(&mut self, frame: Frame) {
        self.answer_bytes += frame.body.len().max(1 << 10);
        if self.answer_bytes <= MAX_ANSWER_BYTES {
            self.answers.push(frame);
        } else if self.error.is_none() {
            let message = format!(
                "the arguments of a statement's calls to the relay may take {} MB",
                MAX_ANSWER_BYTES >> 20
            );
            self.error = Some(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
    }

    /// Applies to the answers that are due.
    pub fn hold(&mut self, hold: Hold) {
        (self.hold, self.held) = (Some(hold), None);
    }

    pub fn take_held(&mut self) -> Option<Frame> {
        self.hold = None;
        self.held.take()
    }

    /// The row that [`Link::ask`] got, which is empty if there was none.
    pub fn take_answer(&mut self) -> PgResult<Row> {
        let text = |value: Option<&[u8]>| Some(String::from_utf8_lossy(value?).into_owned());
        match self.take_answers()?.pop() {
            Some(row) => Ok(Client::values(&row)?.into_iter().map(text).collect()),
            None => Ok(Row::new()),
        }
    }

    /// Whether the session upstream may have a role, writes or locks that it did not have at the
    /// last [`Link::mark_unchanged`]. `role_at_login` says that it began with another role.
    pub fn may_have_changed(&self, role_at_login: bool) -> bool {
        self.used && (self.has_own_state || role_at_login)
    }

    pub fn mark_unchanged(&mut self) {
        self.used = false;
    }

    /// Whether the upstream has no transaction open, not even an implicit one.
    pub fn is_between_transactions(&self) -> bool {
        !self.unsynced && self.status == TransactionStatus::Idle
    }

    /// Fails the upstream's transaction, if it has one.
    pub fn fail(&mut self) {
        if self.unsynced || self.status == TransactionStatus::InTransaction {
            self.send(b'P', &[OWN_NAME, FAILURE.as_bytes(), &[0; 3]]);
            self.quiet = true;
        }
    }

    /// Sends a Sync if the upstream awaits one. Returns whether it did.
    pub fn sync(&mut self) -> bool {
        if self.unsynced {
            self.send(b'S', &[]);
        }
        self.unsynced
    }

    /// Between two exchanges, sends a Sync, which any live upstream answers. Returns whether it did.
    pub fn probe(&mut self) -> bool {
        let is_idle = !self.unsynced;
        if is_idle {
            self.send(b'S', &[]);
        }
        is_idle
    }

    /// Updates, for an answer of the upstream, which messages still await theirs.
    fn note(&mut self, frame: &Frame) {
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

    /// Forwards a client's message during COPY FROM STDIN.
    fn take_from_client(&mut self, frame: &Frame) {
        if !matches!(frame.tag, b'H' | b'S') {
            self.client.send(frame.tag, &frame.body);
            self.copying = frame.tag == b'd';
            if !self.copying {
                self.client.send(b'H', &[]);
            }
        }
    }

    /// Waits for a message from the upstream, or from the client too if `listen`. Meanwhile it
    /// writes the pending output of both.
    pub(super) async fn next_event(
        &mut self,
        connection: &mut Connection,
        listen: bool,
    ) -> PgResult<Event> {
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

    /// Asks the upstream to send the answers that it holds back until a Sync or a Flush.
    pub fn request_answers(&mut self) {
        if self.due.back().is_some_and(|tag| !ends_exchange(tag)) {
            self.client.send(b'H', &[]);
        }
    }

    /// Passes answers on to the client until one has an [`Effect`], or none is due any more.
    ///
    /// `held` is the client's message that is being handled. If the upstream starts a COPY FROM
    /// STDIN, that message belongs to the COPY and is taken. An interrupt of `backend` cancels the
    /// statement upstream.
    pub async fn next_effect(
        &mut self,
        backend: &Backend,
        held: &mut Option<&Frame>,
        connection: &mut Connection,
    ) -> PgResult<Option<Effect>> {
        let mut interrupted = Box::pin(backend.interrupted());
        while !self.due.is_empty() {
            if let Some(frame) = held.take_if(|_| self.copying) {
                self.take_from_client(frame);
            }
            let event = tokio::select! {
                biased;
                interrupt = &mut interrupted => Err(interrupt),
                event = self.next_event(connection, self.copying) => event,
            };
            match event {
                Ok(Event::Upstream(frame)) => {
                    if let Some(effect) = self.pass_on(frame, connection)? {
                        return Ok(Some(effect));
                    }
                }
                Ok(Event::Client(frame)) => self.take_from_client(&frame),
                Err(error) => {
                    if let Err(failure) = self.client.cancel_token().cancel().await {
                        tracing::warn!("could not cancel a statement upstream: {failure}");
                    }
                    if error.is_fatal() {
                        return Err(error);
                    }
                    interrupted.set(backend.interrupted());
                }
            }
        }
        Ok(None)
    }

    /// Appends an upstream message to the client's output, unless it answers the relay itself.
    pub(super) fn pass_on(
        &mut self,
        frame: PgResult<Frame>,
        connection: &mut Connection,
    ) -> PgResult<Option<Effect>> {
        let frame = frame.map_err(|mut error| {
            error.message = error.message.replace("the server", "the upstream");
            error
        })?;
        let (quiet, extended) = (self.quiet, !matches!(self.due.front(), Some(b'Q' | b'F')));
        self.note(&frame);
        let effect = match frame.tag {
            b'E' => {
                let mut error = parse_error(&frame.body);
                if error.is_fatal() {
                    return Err(error);
                } else if quiet {
                    error.position = None;
                    self.error = Some(error);
                }
                (!quiet).then_some(Effect::Failed { extended })
            }
            b'C' => self.shared.pop_front().flatten().map(Effect::Repeat),
            b'S' => self.note_parameter(&frame).filter(|_| !quiet),
            _ => None,
        };
        match (frame.tag, self.hold) {
            (b'Z', _) => {}
            (b'D' | b't', _) if quiet => self.keep_answer(frame),
            (tag, _) if quiet && !matches!(tag, b'S' | b'A') => {}
            (b'C' | b'I' | b's' | b'E', Some(_)) => self.held = Some(frame),
            (b'1' | b'2' | b'n', Some(Hold::Simple)) => {}
            _ => {
                connection.out().put_u8(frame.tag);
                connection.out().put_u32(frame.body.len() as u32 + 4);
                connection.out().put_slice(&frame.body);
            }
        }
        Ok(effect)
    }

    /// Reads a ParameterStatus. `None` if it is malformed or not UTF-8.
    fn note_parameter(&mut self, frame: &Frame) -> Option<Effect> {
        let mut fields = Reader::new(&frame.body);
        let mut text = || String::from_utf8(fields.cstr().ok()?.into()).ok();
        let (name, value) = (text()?, text()?);
        if name == "standard_conforming_strings" {
            self.standard_strings = value == "on";
        }
        Some(Effect::Parameter { name, value })
    }
}

/// Whether the upstream answers a client's message of this type with ReadyForQuery.
fn ends_exchange(tag: &u8) -> bool {
    matches!(tag, b'Q' | b'S' | b'F')
}
