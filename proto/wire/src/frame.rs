//! Message framing: a tag, a length that counts itself, and a body.

use bytes::{Buf, Bytes, BytesMut};

use crate::{PgError, PgResult, Reader, SqlState, violation};

/// PostgreSQL's bound on a start-up packet.
const MAX_STARTUP_BYTES: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub tag: u8,
    pub body: Bytes,
}

impl Frame {
    /// Takes the first message off `input`, or nothing if it is incomplete.
    #[inline]
    pub fn split(input: &mut BytesMut, max_bytes: usize) -> PgResult<Option<Frame>> {
        let mut header = Reader::new(input);
        let (Ok(tag), Ok(length)) = (header.u8(), header.be_i32()) else {
            return Ok(None);
        };
        let Ok(length) = usize::try_from(length.saturating_sub(4)) else {
            return Err(violation("invalid message length"));
        };
        if length > max_bytes {
            return Err(too_long(length, max_bytes));
        }
        if header.rest().len() < length {
            return Ok(None);
        }
        input.advance(5);
        let body = input.split_to(length).freeze();
        Ok(Some(Frame { tag, body }))
    }

    /// Takes the body of a start-up packet, which has no tag, off `input`.
    pub fn split_startup(input: &mut BytesMut) -> PgResult<Option<Bytes>> {
        let Ok(length) = Reader::new(input).be_u32() else {
            return Ok(None);
        };
        let length = length as usize;
        if !(8..=MAX_STARTUP_BYTES).contains(&length) {
            return Err(violation("invalid length of startup packet"));
        }
        Ok((input.len() >= length).then(|| input.split_to(length).freeze().slice(4..)))
    }
}

fn too_long(length: usize, max_bytes: usize) -> PgError {
    PgError::fatal(
        SqlState::PROTOCOL_VIOLATION,
        format!("invalid message length: {length} bytes exceeds the limit of {max_bytes}"),
    )
    .with_hint("After login, the limit is the setting max_message_size.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_taken_only_when_whole() {
        let stream = b"Q\0\0\0\x06;\0S";
        for cut in 0..7 {
            let mut input = BytesMut::from(&stream[..cut]);
            assert_eq!(Frame::split(&mut input, 100), Ok(None));
            assert_eq!(input.len(), cut);
        }
        let mut input = BytesMut::from(&stream[..]);
        let frame = Frame::split(&mut input, 100).unwrap().unwrap();
        assert_eq!(
            (frame.tag, &frame.body[..], &input[..]),
            (b'Q', &b";\0"[..], &b"S"[..])
        );
    }

    #[test]
    fn impossible_lengths_are_fatal_at_once() {
        for length in [0, 3, 105, i32::MAX, -1, i32::MIN] {
            let mut input = BytesMut::from(&[b"Q", &length.to_be_bytes()[..]].concat()[..]);
            assert!(
                Frame::split(&mut input, 100).unwrap_err().is_fatal(),
                "{length}"
            );
        }
    }
}
