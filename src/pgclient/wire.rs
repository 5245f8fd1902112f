//! A socket to a server, with its buffers. Every future here is cancel-safe.

use std::fmt::Display;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::poll_read_buf;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use walrelay_wire::{Cause, Frame, PgError, PgResult, SqlState, reply};

/// Reads start small, for the many idle connections, and grow while they come back full.
const MIN_READ_BYTES: usize = 8 * 1024;
const MAX_READ_BYTES: usize = 1024 * 1024;
const LOGIN_MESSAGE_BYTES: usize = 64 * 1024;
/// PostgreSQL cannot build a longer one.
const MAX_MESSAGE_BYTES: usize = 1 << 30;

pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

pub struct Wire {
    socket: Box<dyn Socket>,
    input: BytesMut,
    read_bytes: usize,
    max_message_bytes: usize,
    out: BytesMut,
    unflushed: bool,
    deposal: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
}

pub(super) fn lost(cause: impl Display) -> PgError {
    let message = format!("connection to the server was lost: {cause}");
    PgError::fatal(SqlState::CONNECTION_FAILURE, message).caused_by(Cause::ServerGone)
}

pub(super) fn deposed() -> PgError {
    lost("the relay has left it for a host on a newer timeline")
}

impl Wire {
    pub(super) fn new(socket: Box<dyn Socket>) -> Wire {
        Wire {
            socket,
            input: BytesMut::new(),
            read_bytes: MIN_READ_BYTES,
            max_message_bytes: LOGIN_MESSAGE_BYTES,
            out: BytesMut::new(),
            unflushed: false,
            deposal: None,
        }
    }

    /// Makes reads and writes fail once `tenure` is cancelled.
    pub(super) fn end_with(&mut self, tenure: CancellationToken) {
        self.deposal = Some(Box::pin(tenure.cancelled_owned()));
    }

    fn check_tenure(&mut self, cx: &mut Context<'_>) -> PgResult<()> {
        match (self.deposal.as_mut()).is_some_and(|deposal| deposal.as_mut().poll(cx).is_ready()) {
            true => Err(deposed()),
            false => Ok(()),
        }
    }

    pub(super) fn lift_login_limit(&mut self) {
        self.max_message_bytes = MAX_MESSAGE_BYTES;
    }

    /// The buffer for outgoing messages. [`Wire::read`] also flushes it.
    pub fn out(&mut self) -> &mut BytesMut {
        &mut self.out
    }

    /// How many bytes wait to be written. Callers use it for back-pressure.
    pub fn backlog(&self) -> usize {
        self.out.len()
    }

    pub fn send(&mut self, tag: u8, body: &[u8]) {
        reply::message(&mut self.out, tag, |out| out.put_slice(body));
    }

    /// The next message, if it has arrived whole.
    pub fn try_read(&mut self) -> PgResult<Option<Frame>> {
        Frame::split(&mut self.input, self.max_message_bytes).map_err(|_| {
            let message = "the server's answer is not in PostgreSQL's protocol";
            PgError::fatal(SqlState::PROTOCOL_VIOLATION, message)
        })
    }

    /// The next message. Writes the output meanwhile, so neither side can block the other.
    pub async fn read(&mut self) -> PgResult<Frame> {
        poll_fn(|cx| self.poll_read(cx)).await
    }

    pub fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<PgResult<Frame>> {
        // A server that has closed may have said why, so a failed write is left to the read.
        let _ = self.poll_flush(cx);
        loop {
            if let Some(frame) = self.try_read()? {
                return Poll::Ready(Ok(frame));
            }
            self.check_tenure(cx)?;
            if self.input.capacity() - self.input.len() < self.read_bytes / 2 {
                self.input.reserve(self.read_bytes);
            }
            let read = ready!(poll_read_buf(
                Pin::new(&mut self.socket),
                cx,
                &mut self.input
            ));
            match read.map_err(lost)? {
                0 => return Poll::Ready(Err(lost("it was closed"))),
                n if n >= self.read_bytes / 2 => {
                    self.read_bytes = (self.read_bytes * 2).min(MAX_READ_BYTES);
                }
                _ => {}
            }
        }
    }

    pub async fn flush(&mut self) -> PgResult<()> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<PgResult<()>> {
        while !self.out.is_empty() {
            self.check_tenure(cx)?;
            match ready!(Pin::new(&mut self.socket).poll_write(cx, &self.out)).map_err(lost)? {
                0 => return Poll::Ready(Err(lost("it takes no more data"))),
                written => self.out.advance(written),
            }
            self.unflushed = true;
        }
        if self.unflushed {
            ready!(Pin::new(&mut self.socket).poll_flush(cx)).map_err(lost)?;
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }
}
