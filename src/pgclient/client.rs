//! A connection that is logged in: simple queries, and raw messages for everything else.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::str::FromStr;
use std::sync::Arc;

use bytes::{BufMut, Bytes};
use futures::FutureExt;
use postgres_protocol::message::frontend;
use walrelay_wire::{Frame, PgError, PgResult, Reader, Severity, SqlState, Truncated};

use super::conninfo::{Conninfo, Host, SslMode};
use super::socket::{self, Encryption, Endpoint};
use super::wire::Wire;
use crate::backend::Pid;

const CANCEL_REQUEST_CODE: u32 = 1234 << 16 | 5678;

/// Values in text format, `None` for NULL.
pub type Row = Vec<Option<String>>;

/// A logged-in connection, which dereferences to its [`Wire`]. Dropping it sends Terminate, but
/// cancels no running command.
pub struct Client {
    wire: Wire,
    parameters: BTreeMap<String, String>,
    cancel: CancelToken,
    on_notice: fn(&PgError),
}

impl Client {
    /// Reads what follows the login.
    pub(super) async fn start(
        mut wire: Wire,
        host: &Host,
        endpoint: Endpoint,
        conninfo: &Conninfo,
    ) -> PgResult<Client> {
        wire.lift_login_limit();
        let cancel = CancelToken {
            route: Arc::new((conninfo.clone(), host.clone(), endpoint)),
            key: Bytes::new(),
        };
        let mut client = Client {
            wire,
            parameters: BTreeMap::new(),
            cancel,
            on_notice: |notice| tracing::debug!("notice from the server: {notice}"),
        };
        loop {
            let frame = client.reply().await?;
            match frame.tag {
                b'K' => client.cancel.key = Bytes::copy_from_slice(&frame.body),
                b'Z' => return Ok(client),
                _ => return Err(unexpected(&frame)),
            }
        }
    }

    pub fn host(&self) -> &Host {
        &self.cancel.route.1
    }

    /// What the server reported at login, or since then during [`Client::reply`].
    pub fn parameters(&self) -> &BTreeMap<String, String> {
        &self.parameters
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    pub fn is_standby(&self) -> bool {
        self.parameter("in_hot_standby") == Some("on")
    }

    /// Has `handle` take the server's notices and warnings, which are otherwise only logged.
    pub fn on_notice(&mut self, handle: fn(&PgError)) {
        self.on_notice = handle;
    }

    /// The server's process for this connection.
    pub fn pid(&self) -> Option<Pid> {
        Some(Pid(i32::from_be_bytes(*self.cancel.key.first_chunk()?)))
    }

    pub fn cancel_token(&self) -> CancelToken {
        self.cancel.clone()
    }

    /// The buffer for outgoing messages. [`Client::reply`] writes it.
    pub fn out(&mut self) -> &mut bytes::BytesMut {
        self.wire.out()
    }

    pub fn send_query(&mut self, sql: &str) -> PgResult<()> {
        if sql.contains('\0') {
            let message = "a statement cannot contain a NUL character";
            return Err(PgError::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message));
        }
        frontend::query(sql, self.wire.out())
            .map_err(|error| PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, error.to_string()))
    }

    /// The next message that is not a notice or a parameter. An ErrorResponse is an `Err`.
    pub async fn reply(&mut self) -> PgResult<Frame> {
        loop {
            let frame = self.wire.read().await?;
            match frame.tag {
                b'E' => return Err(parse_error(&frame.body)),
                b'N' => (self.on_notice)(&parse_error(&frame.body)),
                b'A' => {}
                b'S' => {
                    let mut fields = Reader::new(&frame.body);
                    if let (Ok(name), Ok(value)) = (fields.cstr(), fields.cstr()) {
                        self.parameters.insert(lossy(name), lossy(value));
                    }
                }
                _ => return Ok(frame),
            }
        }
    }

    /// Runs one or more statements and returns the rows of all. After an error that is not fatal,
    /// the connection is ready for the next. A dropped call leaves it unusable.
    pub async fn query(&mut self, sql: &str) -> PgResult<Vec<Row>> {
        let mut rows = Vec::new();
        self.query_each(sql, |values| {
            rows.push(values.iter().map(|value| value.map(lossy)).collect());
            Ok(())
        })
        .await?;
        Ok(rows)
    }

    /// The first row of a statement that must give one.
    pub async fn query_one(&mut self, sql: &str) -> PgResult<Row> {
        let first = self.query(sql).await?.into_iter().next();
        let missing = || PgError::new(SqlState::PROTOCOL_VIOLATION, "the server returned no row");
        first.ok_or_else(missing)
    }

    /// Like [`Client::query`], but hands over each row as it arrives, as bytes.
    pub async fn query_each(
        &mut self,
        sql: &str,
        each: impl FnMut(&[Option<&[u8]>]) -> PgResult<()>,
    ) -> PgResult<()> {
        self.send_query(sql)?;
        self.finish(each).await
    }

    /// Reads the rest of a command's answer, up to ReadyForQuery.
    pub async fn finish(
        &mut self,
        mut each: impl FnMut(&[Option<&[u8]>]) -> PgResult<()>,
    ) -> PgResult<()> {
        let mut outcome = Ok(());
        loop {
            match self.reply().await {
                Ok(frame) => match frame.tag {
                    b'Z' => return outcome,
                    b'D' if outcome.is_ok() => outcome = each(&Client::values(&frame)?),
                    b'D' | b'T' | b'C' | b'I' => {}
                    _ => return Err(unexpected(&frame)),
                },
                Err(error) if error.is_fatal() => return Err(error),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
    }

    /// The values of a DataRow.
    pub fn values(frame: &Frame) -> PgResult<Vec<Option<&[u8]>>> {
        let mut fields = Reader::new(&frame.body);
        let mut read = || -> Result<Vec<_>, Truncated> {
            let mut values = Vec::new();
            for _ in 0..fields.be_u16()? {
                let len = usize::try_from(fields.be_i32()?).ok();
                values.push(len.map(|len| fields.take(len)).transpose()?);
            }
            Ok(values)
        };
        read().map_err(|_| unexpected(frame))
    }
}

impl Deref for Client {
    type Target = Wire;

    fn deref(&self) -> &Wire {
        &self.wire
    }
}

impl DerefMut for Client {
    fn deref_mut(&mut self) -> &mut Wire {
        &mut self.wire
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // Terminate keeps a complaint out of the server's log. It is not worth waiting for the
        // socket.
        if self.wire.backlog() == 0 {
            frontend::terminate(self.wire.out());
            let _ = self.wire.flush().now_or_never();
        }
    }
}

/// Cancels what a connection is running, from anywhere.
#[derive(Clone)]
pub struct CancelToken {
    route: Arc<(Conninfo, Host, Endpoint)>,
    /// The process and its secret, as BackendKeyData gave them.
    key: Bytes,
}

impl CancelToken {
    /// Returns once the server has taken the request, so it cannot hit a later command.
    pub async fn cancel(&self) -> PgResult<()> {
        let (conninfo, host, endpoint) = &*self.route;
        let request = async {
            let encryption = match conninfo.sslmode >= SslMode::Require {
                true => Encryption::WithCertificate,
                false => Encryption::Off,
            };
            let (mut wire, _) = socket::open(conninfo, host, endpoint, encryption).await?;
            wire.out().put_u32(8 + self.key.len() as u32);
            wire.out().put_u32(CANCEL_REQUEST_CODE);
            wire.out().put_slice(&self.key);
            wire.flush().await?;
            // The only answer is that the server closes.
            let _ = wire.read().await;
            Ok(())
        };
        socket::within_timeout(conninfo, request).await
    }
}

fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn unexpected(frame: &Frame) -> PgError {
    let tag = frame.tag.escape_ascii();
    let message = format!("the server sent an unexpected or malformed message of type \"{tag}\"");
    PgError::fatal(SqlState::PROTOCOL_VIOLATION, message)
}

/// Reads the body of an ErrorResponse or a NoticeResponse, as far as it makes sense.
pub fn parse_error(body: &[u8]) -> PgError {
    let mut error = PgError::new(SqlState::INTERNAL_ERROR, "the server gave no message");
    let mut fields = Reader::new(body);
    while let (Ok(code @ 1..), Ok(value)) = (fields.u8(), fields.cstr()) {
        match (code, value) {
            (b'V', b"FATAL" | b"PANIC") => error.severity = Severity::Fatal,
            (b'V', b"ERROR") => error.severity = Severity::Error,
            (b'V', b"WARNING") => error.severity = Severity::Warning,
            (b'V', _) => error.severity = Severity::Notice,
            (b'C', _) => error.code = value.try_into().map_or(error.code, SqlState),
            (b'M', _) => error.message = lossy(value),
            (b'D', _) => error.detail = Some(lossy(value)),
            (b'H', _) => error.hint = Some(lossy(value)),
            (b'P', _) => error.position = lossy(value).parse().ok(),
            _ => {}
        }
    }
    error
}

/// Column `index` of `row`, which must not be NULL.
pub fn field<T: FromStr>(row: &Row, index: usize) -> PgResult<T> {
    let text = row.get(index).and_then(Option::as_deref);
    text.and_then(|text| text.parse().ok()).ok_or_else(|| {
        let (text, column) = (text.unwrap_or("NULL"), index + 1);
        let message = format!("the server returned an unexpected \"{text}\" in column {column}");
        PgError::new(SqlState::PROTOCOL_VIOLATION, message)
    })
}

/// An SQL string constant, whatever `standard_conforming_strings` is.
pub fn quote_literal(text: &str) -> String {
    postgres_protocol::escape::escape_literal(text)
}

/// An identifier for SQL or a replication command.
pub fn quote_ident(name: &str) -> String {
    postgres_protocol::escape::escape_identifier(name)
}
