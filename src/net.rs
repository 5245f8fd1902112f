//! A client's socket, which is TCP, TLS or a Unix socket, with its read and write buffers.
//!
//! Every future here is cancel-safe: what was read stays in the input buffer, and what was not
//! written stays queued. Buffers grow only as bytes arrive, and shrink again after a large message.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tokio_util::io::poll_read_buf;
use walrelay_wire::{Cause, Frame, PgError, PgResult, SqlState};

use crate::backend::Address;

/// The size of both buffers at rest.
const BUFFER_BYTES: usize = 4096;
/// A buffer that grew past this is freed once it is empty.
const MAX_IDLE_BUFFER_BYTES: usize = 256 * 1024;
/// The largest message before login. Any SASL message fits.
const LOGIN_MESSAGE_BYTES: usize = 16 * 1024;
const MAX_SLICES_PER_WRITE: usize = 64;
/// The first byte of a TLS handshake. No start-up packet is long enough to begin with it.
const TLS_HANDSHAKE: u8 = 0x16;

/// A socket without TLS.
pub type Socket = Either<TcpStream, UnixStream>;

/// The outcome of [`Connection::progress`].
pub enum Progress {
    Received(Frame),
    /// All output has been written.
    Flushed,
}

pub struct Connection {
    stream: Either<Socket, Box<TlsStream<TcpStream>>>,
    peer: Address,
    input: BytesMut,
    input_grew: bool,
    out_grew: bool,
    max_message_bytes: usize,
    /// Output that is shared with other connections, and all that preceded it.
    queue: VecDeque<Bytes>,
    /// Output that follows `queue`.
    out: BytesMut,
    /// TLS may hold written bytes back until it is flushed.
    unflushed: bool,
}

/// The error for a client that has left.
pub fn lost(cause: impl std::fmt::Display) -> PgError {
    let message = format!("connection to client lost: {cause}");
    PgError::fatal(SqlState::CONNECTION_FAILURE, message).caused_by(Cause::ClientGone)
}

impl Connection {
    pub fn new(stream: Socket, peer: Address) -> Connection {
        Connection {
            stream: Either::Left(stream),
            peer,
            input: BytesMut::new(),
            input_grew: false,
            out_grew: false,
            max_message_bytes: LOGIN_MESSAGE_BYTES,
            queue: VecDeque::new(),
            out: BytesMut::new(),
            unflushed: false,
        }
    }

    pub fn peer(&self) -> Address {
        self.peer
    }

    pub fn is_tls(&self) -> bool {
        matches!(self.stream, Either::Right(_))
    }

    fn tls(&self) -> Option<&rustls::ServerConnection> {
        match &self.stream {
            Either::Left(_) => None,
            Either::Right(tls) => Some(tls.get_ref().1),
        }
    }

    /// The client's certificate and the issuers that it sent, which the handshake has verified.
    pub fn certificates(&self) -> Option<&[CertificateDer<'static>]> {
        self.tls()?.peer_certificates()
    }

    /// Whether the handshake agreed on an application protocol.
    pub fn has_alpn(&self) -> bool {
        self.tls().is_some_and(|tls| tls.alpn_protocol().is_some())
    }

    /// The version and the cipher of TLS, for the log.
    pub fn encryption(&self) -> Option<String> {
        let tls = self.tls()?;
        let (version, cipher) = (tls.protocol_version()?, tls.negotiated_cipher_suite()?);
        Some(format!("{version:?} {:?}", cipher.suite()))
    }

    /// The system user at the other end of a Unix socket.
    pub fn peer_uid(&self) -> Option<u32> {
        match &self.stream {
            Either::Left(Either::Right(unix)) => Some(unix.peer_cred().ok()?.uid()),
            _ => None,
        }
    }

    /// Waits for the client's first byte, and tells whether it begins TLS without asking first. The
    /// byte is left for the next read.
    pub async fn begins_with_tls(&self) -> PgResult<bool> {
        let mut first = [0];
        if let Either::Left(Either::Left(tcp)) = &self.stream {
            tcp.peek(&mut first).await.map_err(lost)?;
        }
        Ok(first == [TLS_HANDSHAKE])
    }

    /// Replaces the small limit on messages that applies until login.
    pub fn set_max_message_bytes(&mut self, bytes: usize) {
        self.max_message_bytes = bytes;
    }

    /// Whether bytes have arrived that no read has returned yet.
    pub fn has_input(&self) -> bool {
        !self.input.is_empty()
    }

    /// Runs the TLS handshake. The caller has made sure that there is no input, which would have
    /// come unencrypted.
    pub async fn start_tls(&mut self, acceptor: &TlsAcceptor) -> io::Result<()> {
        let Either::Left(Either::Left(plain)) = &self.stream else {
            return Err(io::Error::other("only plain TCP can go on to TLS"));
        };
        // The handshake takes its stream for good, so it is given a second handle.
        let second = TcpStream::from_std(plain.as_fd().try_clone_to_owned()?.into())?;
        self.stream = Either::Right(Box::new(acceptor.accept(second).await?));
        Ok(())
    }

    /// The body of a start-up packet.
    pub async fn read_startup(&mut self) -> PgResult<Bytes> {
        loop {
            if let Some(body) = Frame::split_startup(&mut self.input)? {
                return Ok(body);
            }
            poll_fn(|cx| self.poll_fill(cx)).await?;
        }
    }

    /// The next message, if it has arrived whole.
    #[inline]
    pub fn try_read(&mut self) -> PgResult<Option<Frame>> {
        Frame::split(&mut self.input, self.max_message_bytes)
    }

    /// The next message. Writes nothing.
    pub async fn read(&mut self) -> PgResult<Frame> {
        poll_fn(|cx| self.poll_read(cx)).await
    }

    pub fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<PgResult<Frame>> {
        loop {
            if let Some(frame) = self.try_read()? {
                return Poll::Ready(Ok(frame));
            }
            ready!(self.poll_fill(cx))?;
        }
    }

    /// Returns once the client has disconnected, so that a long wait can end then. Messages that
    /// arrive meanwhile are kept for later reads. If they fill the buffer, a disconnect goes
    /// unnoticed.
    pub async fn closed(&mut self) -> PgError {
        while self.input.len() < MAX_IDLE_BUFFER_BYTES {
            if let Err(error) = poll_fn(|cx| self.poll_fill(cx)).await {
                return error;
            }
        }
        std::future::pending().await
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<PgResult<()>> {
        if self.input.is_empty() && std::mem::take(&mut self.input_grew) {
            self.input = BytesMut::new();
        }
        self.input_grew |= self.input.len() > MAX_IDLE_BUFFER_BYTES;
        if self.input.capacity() - self.input.len() < BUFFER_BYTES / 2 {
            self.input.reserve(BUFFER_BYTES);
        }
        poll_read_buf(Pin::new(&mut self.stream), cx, &mut self.input).map(|read| match read {
            Ok(0) => Err(lost("it was closed")),
            Ok(_) => Ok(()),
            Err(error) => Err(lost(error)),
        })
    }

    /// Where messages are appended, to be written by the next flush.
    #[inline]
    pub fn out(&mut self) -> &mut BytesMut {
        &mut self.out
    }

    /// Appends shared bytes to the output, without a copy unless that is cheaper.
    pub fn send(&mut self, bytes: Bytes) {
        if bytes.len() <= BUFFER_BYTES / 4 {
            return self.out.extend_from_slice(&bytes);
        }
        if !self.out.is_empty() {
            self.queue.push_back(self.out.split().freeze());
        }
        self.queue.push_back(bytes);
    }

    /// Whether some output has not reached the kernel yet.
    #[inline]
    pub fn has_output(&self) -> bool {
        !self.out.is_empty() || !self.queue.is_empty() || self.unflushed
    }

    /// How much shared output has not reached the kernel yet.
    pub fn queued_bytes(&self) -> usize {
        self.queue.iter().map(Bytes::len).sum()
    }

    /// Whether so much output of this connection's own is waiting that the caller should add no
    /// more.
    #[inline]
    pub fn is_congested(&self) -> bool {
        self.out.len() >= MAX_IDLE_BUFFER_BYTES / 4
    }

    /// Forgets the output, for a client that will never read it. Only closing may follow.
    pub fn abandon(&mut self) {
        self.queue.clear();
        self.out.clear();
        self.unflushed = false;
    }

    /// A second handle on the socket, for writing past the buffers while they are empty. `None`
    /// with TLS, or if the process has no descriptor to spare.
    pub fn plain_socket(&self) -> Option<OwnedFd> {
        match &self.stream {
            Either::Left(Either::Left(tcp)) => tcp.as_fd().try_clone_to_owned().ok(),
            Either::Left(Either::Right(unix)) => unix.as_fd().try_clone_to_owned().ok(),
            Either::Right(_) => None,
        }
    }

    pub async fn flush(&mut self) -> PgResult<()> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<PgResult<()>> {
        while !self.out.is_empty() || !self.queue.is_empty() {
            match ready!(self.poll_write(cx)).map_err(lost)? {
                0 => return Poll::Ready(Err(lost("it takes no more data"))),
                written => self.consume(written),
            }
        }
        if self.unflushed {
            ready!(Pin::new(&mut self.stream).poll_flush(cx)).map_err(lost)?;
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let stream: Pin<&mut (dyn AsyncWrite + Unpin)> = match &mut self.stream {
            Either::Left(Either::Left(tcp)) => Pin::new(tcp),
            Either::Left(Either::Right(unix)) => Pin::new(unix),
            Either::Right(tls) => Pin::new(&mut **tls),
        };
        if self.queue.is_empty() {
            return stream.poll_write(cx, &self.out);
        }
        let parts = self
            .queue
            .iter()
            .map(|part| &part[..])
            .chain([&self.out[..]]);
        let mut slices = [IoSlice::new(&[]); MAX_SLICES_PER_WRITE];
        let filled = slices
            .iter_mut()
            .zip(parts)
            .map(|(slice, part)| *slice = IoSlice::new(part));
        let count = filled.count();
        stream.poll_write_vectored(cx, &slices[..count])
    }

    fn consume(&mut self, mut written: usize) {
        self.unflushed = self.is_tls();
        while let Some(part) = self.queue.front_mut() {
            if written < part.len() {
                return part.advance(written);
            }
            written -= part.len();
            self.queue.pop_front();
        }
        // Noted now, because advancing hides how large the allocation is.
        self.out_grew |= self.out.capacity() > MAX_IDLE_BUFFER_BYTES;
        if written < self.out.len() {
            self.out.advance(written);
        } else if std::mem::take(&mut self.out_grew) {
            self.out = BytesMut::new();
        } else {
            self.out.clear();
        }
    }

    /// Writes and reads at once, so that neither side can block the other by not reading. With no
    /// output this is a read.
    pub async fn progress(&mut self) -> PgResult<Progress> {
        poll_fn(|cx| self.poll_progress(cx)).await
    }

    fn poll_progress(&mut self, cx: &mut Context<'_>) -> Poll<PgResult<Progress>> {
        let had_output = self.has_output();
        // Reading comes first, so that a stream that never blocks still hears its consumer.
        if let Poll::Ready(frame) = self.poll_read(cx) {
            return Poll::Ready(frame.map(Progress::Received));
        }
        if !had_output {
            return Poll::Pending;
        }
        self.poll_flush(cx).map_ok(|()| Progress::Flushed)
    }

    /// Writes what is left and ends the connection in good order.
    pub async fn close(&mut self) -> PgResult<()> {
        self.flush().await?;
        self.stream.shutdown().await.map_err(lost)
    }
}
