//! The messages of a running stream, in both directions. Each `write` appends a whole CopyData
//! message, and each `parse` takes the body of one.

use bytes::{BufMut, BytesMut};

use crate::reply::message;
use crate::{FullXid, Lsn, PgError, PgResult, Reader, SqlState, Timestamp, Truncated, Xid};

/// From CopyData's tag to the first byte of WAL or plugin output.
pub const XLOG_DATA_HEADER_LEN: usize = 30;

/// The CopyData and XLogData headers for `len` bytes of data at `start`. `wal_end` is the sender's
/// end of WAL.
#[inline]
pub fn xlog_data_header(
    start: Lsn,
    wal_end: Lsn,
    sent: Timestamp,
    len: usize,
) -> [u8; XLOG_DATA_HEADER_LEN] {
    let mut header = [0; XLOG_DATA_HEADER_LEN];
    let mut out = &mut header[..];
    out.put_u8(b'd');
    out.put_u32((XLOG_DATA_HEADER_LEN - 1 + len) as u32);
    out.put_u8(b'w');
    out.put_u64(start.0);
    out.put_u64(wal_end.0);
    out.put_i64(sent.0);
    header
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keepalive {
    pub position: Lsn,
    pub sent: Timestamp,
    pub reply_requested: bool,
}

impl Keepalive {
    pub fn write(&self, out: &mut BytesMut) {
        message(out, b'd', |out| {
            out.put_u8(b'k');
            out.put_u64(self.position.0);
            out.put_i64(self.sent.0);
            out.put_u8(self.reply_requested.into());
        });
    }
}

/// A message from a sender to its consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Streamed<'a> {
    Data {
        start: Lsn,
        wal_end: Lsn,
        sent: Timestamp,
        data: &'a [u8],
    },
    Keepalive(Keepalive),
}

impl<'a> Streamed<'a> {
    pub fn parse(body: &'a [u8]) -> PgResult<Streamed<'a>> {
        parse(body, |tag, fields| {
            Ok(Some(match tag {
                b'w' => Streamed::Data {
                    start: Lsn(fields.be_u64()?),
                    wal_end: Lsn(fields.be_u64()?),
                    sent: Timestamp(fields.be_i64()?),
                    data: fields.rest(),
                },
                b'k' => Streamed::Keepalive(Keepalive {
                    position: Lsn(fields.be_u64()?),
                    sent: Timestamp(fields.be_i64()?),
                    reply_requested: fields.u8()? != 0,
                }),
                _ => return Ok(None),
            }))
        })
    }
}

/// How far a consumer has come. A position that it does not report is `0/0`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StatusUpdate {
    pub write: Lsn,
    pub flush: Lsn,
    pub apply: Lsn,
    /// By the consumer's clock, which for some drivers is not the time of day.
    pub sent: Timestamp,
    pub reply_requested: bool,
}

impl StatusUpdate {
    pub fn write(&self, out: &mut BytesMut) {
        message(out, b'd', |out| {
            out.put_u8(b'r');
            out.put_u64(self.write.0);
            out.put_u64(self.flush.0);
            out.put_u64(self.apply.0);
            out.put_i64(self.sent.0);
            out.put_u8(self.reply_requested.into());
        });
    }
}

/// The oldest transactions whose rows a standby still needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HotStandbyFeedback {
    pub sent: Timestamp,
    pub xmin: Option<FullXid>,
    pub catalog_xmin: Option<FullXid>,
}

impl HotStandbyFeedback {
    pub fn write(&self, out: &mut BytesMut) {
        message(out, b'd', |out| {
            out.put_u8(b'h');
            out.put_i64(self.sent.0);
            for xmin in [self.xmin, self.catalog_xmin].map(Option::unwrap_or_default) {
                out.put_u32(xmin.xid().0);
                out.put_u32(xmin.epoch());
            }
        });
    }
}

/// A message from a consumer to its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feedback {
    Status(StatusUpdate),
    HotStandby(HotStandbyFeedback),
}

impl Feedback {
    pub fn parse(body: &[u8]) -> PgResult<Feedback> {
        parse(body, |tag, fields| {
            Ok(Some(match tag {
                b'r' => Feedback::Status(StatusUpdate {
                    write: Lsn(fields.be_u64()?),
                    flush: Lsn(fields.be_u64()?),
                    apply: Lsn(fields.be_u64()?),
                    sent: Timestamp(fields.be_i64()?),
                    reply_requested: fields.u8()? != 0,
                }),
                b'h' => Feedback::HotStandby(HotStandbyFeedback {
                    sent: Timestamp(fields.be_i64()?),
                    xmin: xmin(fields)?,
                    catalog_xmin: xmin(fields)?,
                }),
                _ => return Ok(None),
            }))
        })
    }
}

fn xmin(fields: &mut Reader<'_>) -> Result<Option<FullXid>, Truncated> {
    let (xid, epoch) = (Xid(fields.be_u32()?), fields.be_u32()?);
    Ok(xid.is_normal().then(|| FullXid::new(epoch, xid)))
}

/// `read` gives `None` for a tag that it does not know.
fn parse<'a, T>(
    body: &'a [u8],
    read: impl FnOnce(u8, &mut Reader<'a>) -> Result<Option<T>, Truncated>,
) -> PgResult<T> {
    let mut fields = Reader::new(body);
    let short = |_| {
        PgError::new(
            SqlState::PROTOCOL_VIOLATION,
            "insufficient data left in message",
        )
    };
    let tag = fields.u8().map_err(short)?;
    read(tag, &mut fields).map_err(short)?.ok_or_else(|| {
        let message = format!("unexpected message type \"{}\"", tag.escape_ascii());
        PgError::fatal(SqlState::PROTOCOL_VIOLATION, message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn feedback_reads_back() {
        let status = StatusUpdate {
            write: Lsn(3),
            flush: Lsn(2),
            apply: Lsn(1),
            sent: Timestamp(9),
            reply_requested: true,
        };
        let mut out = BytesMut::new();
        status.write(&mut out);
        assert_eq!(Feedback::parse(&out[5..]), Ok(Feedback::Status(status)));
        assert!(Feedback::parse(&out[5..out.len() - 1]).is_err());

        let standby = HotStandbyFeedback {
            xmin: Some(FullXid::new(2, Xid(700))),
            ..Default::default()
        };
        out.clear();
        standby.write(&mut out);
        assert_eq!(
            Feedback::parse(&out[5..]),
            Ok(Feedback::HotStandby(standby))
        );
    }
}
