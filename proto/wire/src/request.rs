//! What a client sends once it is logged in. Fields borrow from the message.

use crate::{Frame, Oid, PgError, PgResult, Reader, SqlState, Truncated, violation};

/// Strings are bytes, since they are in the client's encoding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request<'a> {
    Query(&'a [u8]),
    Parse {
        statement: &'a [u8],
        sql: &'a [u8],
        /// Zero where the server is to infer the type.
        types: Vec<Oid>,
    },
    Bind(Bind<'a>),
    Describe(Target<'a>),
    Execute {
        portal: &'a [u8],
        /// `None` for all rows.
        max_rows: Option<u32>,
    },
    Close(Target<'a>),
    Sync,
    Flush,
    FunctionCall,
    CopyData(&'a [u8]),
    CopyDone,
    CopyFail(&'a [u8]),
    Terminate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target<'a> {
    Statement(&'a [u8]),
    Portal(&'a [u8]),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bind<'a> {
    pub portal: &'a [u8],
    pub statement: &'a [u8],
    pub parameter_formats: Formats<'a>,
    pub parameters: Parameters<'a>,
    pub result_formats: Formats<'a>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Format {
    #[default]
    Text = 0,
    Binary = 1,
}

/// Format codes: none (all text), one (for all) or one for each value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Formats<'a>(&'a [[u8; 2]]);

impl Formats<'_> {
    /// How many codes the client gave.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, index: usize) -> Format {
        match self.0.get(if self.0.len() == 1 { 0 } else { index }) {
            Some([0, 1]) => Format::Binary,
            _ => Format::Text,
        }
    }
}

/// The values of a Bind message, `None` for NULL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameters<'a> {
    remaining: u16,
    values: &'a [u8],
}

impl<'a> Iterator for Parameters<'a> {
    type Item = Option<&'a [u8]>;

    fn next(&mut self) -> Option<Self::Item> {
        self.remaining = self.remaining.checked_sub(1)?;
        let mut fields = Reader::new(self.values);
        let value = value(&mut fields).ok()?;
        self.values = fields.rest();
        Some(value)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining.into(), Some(self.remaining.into()))
    }
}

impl ExactSizeIterator for Parameters<'_> {}

/// A message with a valid length and an invalid body. The connection can go on after it.
struct Malformed(PgError);

impl From<Truncated> for Malformed {
    fn from(_: Truncated) -> Malformed {
        malformed("insufficient data left in message")
    }
}

fn malformed(message: impl Into<String>) -> Malformed {
    Malformed(PgError::new(SqlState::PROTOCOL_VIOLATION, message))
}

impl<'a> Request<'a> {
    /// An unknown tag is fatal, a bad layout an ordinary error.
    #[inline]
    pub fn parse(frame: &'a Frame) -> PgResult<Request<'a>> {
        let mut fields = Reader::new(&frame.body);
        match Self::fields(frame.tag, &mut fields) {
            Ok(request) if fields.is_empty() => Ok(request),
            Ok(_) => Err(malformed("invalid message format").0),
            Err(Malformed(error)) => Err(error),
        }
    }

    #[inline]
    fn fields(tag: u8, fields: &mut Reader<'a>) -> Result<Request<'a>, Malformed> {
        Ok(match tag {
            b'Q' => Request::Query(string(fields)?),
            b'P' => Request::Parse {
                statement: string(fields)?,
                sql: string(fields)?,
                types: (0..fields.be_u16()?)
                    .map(|_| fields.be_u32().map(Oid))
                    .collect::<Result<_, _>>()?,
            },
            b'B' => Request::Bind(Bind {
                portal: string(fields)?,
                statement: string(fields)?,
                parameter_formats: formats(fields)?,
                parameters: parameters(fields)?,
                result_formats: formats(fields)?,
            }),
            b'D' => Request::Describe(target("DESCRIBE", fields)?),
            b'E' => Request::Execute {
                portal: string(fields)?,
                max_rows: u32::try_from(fields.be_i32()?).ok().filter(|&n| n > 0),
            },
            b'C' => Request::Close(target("CLOSE", fields)?),
            b'S' => Request::Sync,
            b'H' => Request::Flush,
            b'F' => fields
                .take(fields.rest().len())
                .map(|_| Request::FunctionCall)?,
            b'd' => Request::CopyData(fields.take(fields.rest().len())?),
            b'c' => Request::CopyDone,
            b'f' => Request::CopyFail(string(fields)?),
            b'X' => Request::Terminate,
            _ => {
                let message = format!("invalid frontend message type {tag}");
                return Err(Malformed(violation(message)));
            }
        })
    }
}

fn string<'a>(fields: &mut Reader<'a>) -> Result<&'a [u8], Malformed> {
    fields
        .cstr()
        .map_err(|_| malformed("invalid string in message"))
}

fn target<'a>(message: &str, fields: &mut Reader<'a>) -> Result<Target<'a>, Malformed> {
    match fields.u8()? {
        b'S' => Ok(Target::Statement(string(fields)?)),
        b'P' => Ok(Target::Portal(string(fields)?)),
        other => Err(malformed(format!(
            "invalid {message} message subtype {other}"
        ))),
    }
}

fn formats<'a>(fields: &mut Reader<'a>) -> Result<Formats<'a>, Malformed> {
    let count = usize::from(fields.be_u16()?);
    let (codes, _) = fields.take(2 * count)?.as_chunks();
    match codes
        .iter()
        .map(|&code| i16::from_be_bytes(code))
        .find(|code| !matches!(code, 0 | 1))
    {
        None => Ok(Formats(codes)),
        Some(code) => Err(Malformed(PgError::new(
            SqlState::INVALID_PARAMETER_VALUE,
            format!("unsupported format code: {code}"),
        ))),
    }
}

fn parameters<'a>(fields: &mut Reader<'a>) -> Result<Parameters<'a>, Truncated> {
    let remaining = fields.be_u16()?;
    let values = fields.rest();
    for _ in 0..remaining {
        value(fields)?;
    }
    Ok(Parameters { remaining, values })
}

fn value<'a>(fields: &mut Reader<'a>) -> Result<Option<&'a [u8]>, Truncated> {
    match fields.be_i32()? {
        -1 => Ok(None),
        length => fields
            .take(usize::try_from(length).map_err(|_| Truncated)?)
            .map(Some),
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    const BIND: &[u8] = b"p\0s\0\0\x01\0\x01\0\x02\0\0\0\x02hi\xff\xff\xff\xff\0\0";

    fn frame(tag: u8, body: &'static [u8]) -> Frame {
        let body = Bytes::from_static(body);
        Frame { tag, body }
    }

    #[test]
    fn bind_gives_its_values_and_formats() {
        let frame = frame(b'B', BIND);
        let Ok(Request::Bind(bind)) = Request::parse(&frame) else {
            panic!("not a Bind");
        };
        assert_eq!((bind.portal, bind.statement), (&b"p"[..], &b"s"[..]));
        assert_eq!(bind.parameter_formats.get(1), Format::Binary);
        assert_eq!(bind.result_formats.get(0), Format::Text);
        assert_eq!(
            bind.parameters.collect::<Vec<_>>(),
            [Some(&b"hi"[..]), None]
        );
    }

    #[test]
    fn a_bad_layout_is_an_error_and_an_unknown_tag_is_fatal() {
        for cut in 0..BIND.len() {
            assert!(
                !Request::parse(&frame(b'B', &BIND[..cut]))
                    .unwrap_err()
                    .is_fatal()
            );
        }
        assert!(!Request::parse(&frame(b'S', b"x")).unwrap_err().is_fatal());
        assert!(Request::parse(&frame(b'?', b"")).unwrap_err().is_fatal());
    }
}
