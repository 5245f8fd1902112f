//! The client's side of a replication stream.

use bytes::{Buf, Bytes};

use crate::{Conn, Lsn, Message, Reply, ServerError};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Data {
        start: Lsn,
        end: Lsn,
        bytes: Bytes,
    },
    Keepalive {
        end: Lsn,
        reply_requested: bool,
    },
    Error(Box<ServerError>),
    /// Anything else, such as CopyDone or a notice.
    Other(Message),
    Closed,
}

impl Conn {
    /// The end of the durable WAL, as IDENTIFY_SYSTEM gives it.
    #[track_caller]
    pub fn flush_lsn(&mut self) -> Lsn {
        self.position().1
    }

    /// The timeline, and [`Conn::flush_lsn`].
    #[track_caller]
    pub fn position(&mut self) -> (u32, Lsn) {
        let row = self.query("IDENTIFY_SYSTEM").ok().rows.remove(0);
        let text = |column: usize| row[column].as_deref().expect("a value");
        (text(1).parse().expect("a timeline"), Lsn::parse(text(2)))
    }

    /// Sends a START_REPLICATION command, which must open a stream.
    #[track_caller]
    pub fn start_stream(&mut self, command: &str) {
        let reply = self.query(command).ok();
        assert!(reply.shape.ends_with('W'), "{command} gave {reply:?}");
    }

    #[track_caller]
    pub fn event(&mut self) -> Event {
        let Some(message) = self.read() else {
            return Event::Closed;
        };
        let mut body = message.body.clone();
        match (message.tag, body.try_get_u8()) {
            (b'd', Ok(b'w')) => Event::Data {
                start: Lsn(body.get_u64()),
                end: Lsn(body.get_u64()),
                bytes: body.slice(8..),
            },
            (b'd', Ok(b'k')) => Event::Keepalive {
                end: Lsn(body.get_u64()),
                reply_requested: body[8] != 0,
            },
            (b'E', _) => Event::Error(ServerError::parse(message.body).into()),
            _ => Event::Other(message),
        }
    }

    /// A standby status update.
    pub fn feedback(&mut self, write: Lsn, flush: Lsn, apply: Lsn, request_reply: bool) {
        let fields = [write.0, flush.0, apply.0, 0].map(u64::to_be_bytes);
        self.send(
            b'd',
            &[b"r", fields.as_flattened(), &[request_reply.into()]].concat(),
        );
    }

    /// Reports `lsn` as written, flushed and applied.
    pub fn acknowledge(&mut self, lsn: Lsn) {
        self.feedback(lsn, lsn, lsn, false);
    }

    /// The next data message's start and payload. Answers keepalives, acknowledging nothing.
    #[track_caller]
    pub fn next_data(&mut self) -> (Lsn, Bytes) {
        loop {
            match self.event() {
                Event::Data { start, bytes, .. } => return (start, bytes),
                Event::Keepalive {
                    reply_requested: true,
                    ..
                } => self.acknowledge(Lsn(0)),
                Event::Keepalive { .. } => {}
                other => panic!("expected data, got {other:?}"),
            }
        }
    }

    /// A physical stream's bytes from `from`, where it stands, to `upto` or a little beyond.
    #[track_caller]
    pub fn read_wal(&mut self, from: Lsn, upto: Lsn) -> Vec<u8> {
        let mut wal = Vec::new();
        while from.0 + (wal.len() as u64) < upto.0 {
            let (start, bytes) = self.next_data();
            assert_eq!(start, Lsn(from.0 + wal.len() as u64), "a gap in the stream");
            wal.extend_from_slice(&bytes);
        }
        wal
    }

    /// A logical stream's payloads, until a keepalive shows that all before `upto` was sent.
    /// Acknowledges nothing.
    #[track_caller]
    pub fn read_logical(&mut self, upto: Lsn) -> Vec<Bytes> {
        let started = std::time::Instant::now();
        let mut payloads = Vec::new();
        loop {
            match self.event() {
                Event::Data { bytes, .. } => payloads.push(bytes),
                Event::Keepalive { end, .. } if end >= upto => return payloads,
                Event::Keepalive {
                    end,
                    reply_requested,
                } => {
                    assert!(
                        started.elapsed() < crate::DEADLINE,
                        "the stream stays at {end}, before {upto}"
                    );
                    if reply_requested {
                        self.acknowledge(Lsn(0));
                    }
                }
                Event::Other(Message { tag: b'N', .. }) => {}
                other => panic!("the stream ended before {upto}: {other:?}"),
            }
        }
    }

    /// Sends CopyDone and reads the rest.
    #[track_caller]
    pub fn end_stream(&mut self) -> Reply {
        self.send(b'c', &[]);
        self.reply()
    }
}
