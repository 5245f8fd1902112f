//! Sends stored WAL to a socket without copying it through this process.
//!
//! It runs on a blocking thread, because the file's pages may have to be read, but never waits for
//! the socket. When the socket is full, the caller gets the rest of the current message to send in
//! the ordinary way.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use rustix::net::SendFlags;
use walrelay_wire::replication::xlog_data_header;
use walrelay_wire::{Lsn, PgResult};

use crate::net;
use crate::storage::disk::OpenFile;
use crate::storage::wal::LogReader;

/// The most WAL in one message, as in PostgreSQL.
pub(super) const MESSAGE_BYTES: usize = 128 * 1024;
/// The most that one call sends, so that the stream gets back to its feedback.
const MAX_BYTES: u64 = 8 << 20;

#[derive(Default)]
pub(super) struct Sent {
    /// The bytes of WAL, including those in `unsent`.
    pub bytes: u64,
    pub messages: u64,
    pub time: Duration,
    /// The end of the last message, which the socket did not take.
    pub unsent: Bytes,
}

/// Sends at least one message of the WAL from `from` to `limit`, or none if it fails.
pub(super) fn send(
    socket: &OwnedFd,
    reader: &mut LogReader,
    from: Lsn,
    limit: Lsn,
) -> PgResult<Sent> {
    let (started, mut sent) = (Instant::now(), Sent::default());
    while sent.unsent.is_empty() && sent.bytes < MAX_BYTES.min(limit.since(from)) {
        let at = from + sent.bytes;
        let (file, offset, len) = match reader.locate(at, limit, MESSAGE_BYTES) {
            // The next call fails in the same way, once the caller has counted what was sent.
            Err(_) if sent.messages > 0 => break,
            located => located?,
        };
        let header = xlog_data_header(at, limit, SystemTime::now().into(), len);
        sent.unsent = match send_message(socket, &header, &file, offset, len) {
            Err(_) if sent.messages > 0 && file.fd().is_none() => break,
            unsent => unsent?,
        };
        sent.bytes += len as u64;
        sent.messages += 1;
    }
    sent.time = started.elapsed();
    Ok(sent)
}

/// Returns the bytes that the socket did not take. A socket error is left for the next ordinary
/// write to report.
fn send_message(
    socket: &OwnedFd,
    header: &[u8],
    file: &OpenFile,
    mut offset: u64,
    len: usize,
) -> PgResult<Bytes> {
    let Some(fd) = file.fd() else {
        return copy_message(socket, header, file, offset, len);
    };
    let end = offset + len as u64;
    let taken =
        rustix::net::send(socket, header, SendFlags::MORE | SendFlags::NOSIGNAL).unwrap_or(0);
    if taken == header.len() {
        let _ = rustix::fs::sendfile(socket, fd, Some(&mut offset), len);
    }
    let mut unsent = header[taken..].to_vec();
    let start = unsent.len();
    unsent.resize(start + (end - offset) as usize, 0);
    if let Err(error) = file.read_exact_at(&mut unsent[start..], offset) {
        // Part of a message is out, so the client could not read an error.
        tracing::error!("could not send WAL: {error}");
        return Err(net::lost(error));
    }
    Ok(unsent.into())
}

/// [`send_message`] for a file in the archive. It is read first, so that the client can be told if
/// the store fails.
fn copy_message(
    socket: &OwnedFd,
    header: &[u8],
    file: &OpenFile,
    offset: u64,
    len: usize,
) -> PgResult<Bytes> {
    let mut message = header.to_vec();
    message.resize(header.len() + len, 0);
    file.read_exact_at(&mut message[header.len()..], offset)?;
    let taken = rustix::net::send(socket, &message, SendFlags::NOSIGNAL).unwrap_or(0);
    Ok(Bytes::from(message).slice(taken..))
}
