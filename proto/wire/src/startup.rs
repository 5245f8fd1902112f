//! The first packet of a connection.

use crate::{PgError, PgResult, Reader, SqlState, Truncated, violation};

const CANCEL: u32 = 1234 << 16 | 5678;
const SSL: u32 = 1234 << 16 | 5679;
const GSS: u32 = 1234 << 16 | 5680;

/// A version 3 protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProtocolVersion {
    pub minor: u16,
}

impl ProtocolVersion {
    /// Adds long cancel keys.
    pub const V3_2: ProtocolVersion = ProtocolVersion { minor: 2 };
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Startup {
    SslRequest,
    GssEncRequest,
    Cancel {
        pid: i32,
        key: Vec<u8>,
    },
    Start {
        version: ProtocolVersion,
        parameters: Vec<(String, String)>,
    },
}

impl Startup {
    pub fn parse(body: &[u8]) -> PgResult<Startup> {
        let layout =
            |_| violation("invalid startup packet layout: expected terminator as last byte");
        let mut fields = Reader::new(body);
        match fields.be_u32().map_err(layout)? {
            SSL => Ok(Startup::SslRequest),
            GSS => Ok(Startup::GssEncRequest),
            CANCEL => Ok(Startup::Cancel {
                pid: fields.be_i32().map_err(layout)?,
                key: fields.rest().to_vec(),
            }),
            code if code >> 16 == 3 => Ok(Startup::Start {
                version: ProtocolVersion { minor: code as u16 },
                parameters: parameters(fields).map_err(layout)?,
            }),
            code => Err(PgError::fatal(
                SqlState::FEATURE_NOT_SUPPORTED,
                format!(
                    "unsupported frontend protocol {}.{}: server supports 3.0 to 3.2",
                    code >> 16,
                    code as u16
                ),
            )),
        }
    }
}

fn parameters(mut fields: Reader<'_>) -> Result<Vec<(String, String)>, Truncated> {
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let mut parameters = Vec::new();
    loop {
        match fields.cstr()? {
            b"" if fields.is_empty() => return Ok(parameters),
            b"" => return Err(Truncated),
            name => parameters.push((text(name), text(fields.cstr()?))),
        }
    }
}
