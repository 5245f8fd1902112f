//! A blocking protocol client that hides nothing: any bytes can be sent, and every message seen.

use std::collections::BTreeMap;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use bytes::{Buf, Bytes};
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};

use crate::{DEADLINE, Endpoint, Lsn};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub tag: u8,
    pub body: Bytes,
}

/// An ErrorResponse or a NoticeResponse. Absent fields are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServerError {
    pub severity: String,
    pub code: String,
    pub message: String,
    pub detail: String,
    pub hint: String,
}

fn cstring(bytes: &mut Bytes) -> String {
    let end = bytes
        .iter()
        .position(|&b| b == 0)
        .expect("a terminated string");
    String::from_utf8_lossy(&bytes.split_to(end + 1)[..end]).into_owned()
}

impl ServerError {
    pub fn parse(mut body: Bytes) -> ServerError {
        let mut error = ServerError::default();
        loop {
            match body.get_u8() {
                0 => return error,
                b'V' => error.severity = cstring(&mut body),
                b'C' => error.code = cstring(&mut body),
                b'M' => error.message = cstring(&mut body),
                b'D' => error.detail = cstring(&mut body),
                b'H' => error.hint = cstring(&mut body),
                _ => drop(cstring(&mut body)),
            }
        }
    }

    /// Asserts the SQLSTATE and a part of the message.
    #[track_caller]
    pub fn is(&self, code: &str, part: &str) {
        let matches = self.code == code && self.message.contains(part);
        assert!(matches, "expected {code} with {part:?}, got {self:?}");
    }
}

/// All that a server said up to ReadyForQuery, the start of a stream, or the connection's end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reply {
    /// The messages' type bytes in order, such as `TDCZ`, without CopyData and ParameterStatus.
    pub shape: String,
    /// Names and type OIDs, from the last RowDescription.
    pub columns: Vec<(String, u32)>,
    /// The rows since the last RowDescription.
    pub rows: Vec<Vec<Option<String>>>,
    pub tags: Vec<String>,
    pub notices: Vec<ServerError>,
    pub error: Option<ServerError>,
    /// `I`, `T` or `E` from ReadyForQuery.
    pub status: Option<char>,
}

impl Reply {
    /// Asserts that the command was answered, and without an error.
    #[track_caller]
    pub fn ok(self) -> Reply {
        let answered = self.shape.ends_with(['Z', 'W', 'G']);
        assert!(
            answered && self.error.is_none(),
            "got {:?}: {:?}",
            self.shape,
            self.error
        );
        self
    }

    /// The rows as `psql -At` prints them: `a|b`, with nothing for NULL.
    pub fn lines(&self) -> Vec<String> {
        let line = |row: &Vec<Option<String>>| {
            let cells = row.iter().map(|cell| cell.as_deref().unwrap_or(""));
            cells.collect::<Vec<_>>().join("|")
        };
        self.rows.iter().map(line).collect()
    }

    fn add(&mut self, Message { tag, mut body }: Message) {
        if tag != b'd' {
            self.shape.push(tag as char);
        }
        match tag {
            b'T' => {
                let count = body.get_u16();
                let column = |_| (cstring(&mut body), body.split_to(18).slice(6..).get_u32());
                self.columns = (0..count).map(column).collect();
                self.rows.clear();
            }
            b'D' => {
                let row = (0..body.get_u16()).map(|_| {
                    let length = usize::try_from(body.get_i32()).ok()?;
                    Some(String::from_utf8_lossy(&body.split_to(length)).into_owned())
                });
                self.rows.push(row.collect());
            }
            b'C' => self.tags.push(cstring(&mut body)),
            b'N' => self.notices.push(ServerError::parse(body)),
            b'E' => self.error = Some(ServerError::parse(body)),
            b'Z' => self.status = Some(body[0] as char),
            _ => {}
        }
    }
}

#[derive(Debug)]
pub struct Conn {
    socket: BufReader<TcpStream>,
    /// The latest ParameterStatus values.
    pub parameters: BTreeMap<String, String>,
    pub pid: i32,
    pub cancel_key: Bytes,
}

impl Conn {
    /// A socket on which nothing has been sent.
    pub fn tcp(port: u16) -> io::Result<Conn> {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(DEADLINE))?;
        socket.set_write_timeout(Some(DEADLINE))?;
        Ok(Conn {
            socket: BufReader::new(socket),
            parameters: BTreeMap::new(),
            pid: 0,
            cancel_key: Bytes::new(),
        })
    }

    /// Logs in, by trust or SCRAM. A refused or lost connection is SQLSTATE 08006.
    pub fn open(to: &Endpoint, parameters: &[(&str, &str)]) -> Result<Conn, Box<ServerError>> {
        let lost = |message: String| ServerError {
            code: "08006".into(),
            message,
            ..ServerError::default()
        };
        let mut conn = Conn::tcp(to.port).map_err(|error| lost(error.to_string()))?;
        let who = [("user", &*to.user), ("database", &*to.database)];
        conn.send_startup(3 << 16, &[&who, parameters].concat());
        let mut scram = None;
        loop {
            let closed = || lost("the server closed the connection".into());
            let Message { tag, mut body } = conn.read().ok_or_else(closed)?;
            match tag {
                b'Z' => return Ok(conn),
                b'E' => return Err(ServerError::parse(body).into()),
                b'R' => match (body.get_u32(), &mut scram) {
                    (0, _) => {}
                    (10, _) => {
                        let password = to.password.as_deref().unwrap_or("").as_bytes();
                        let first = scram
                            .insert(ScramSha256::new(password, ChannelBinding::unsupported()))
                            .message();
                        let length = (first.len() as u32).to_be_bytes();
                        conn.send(
                            b'p',
                            &[SCRAM_SHA_256.as_bytes(), b"\0", &length, first].concat(),
                        );
                    }
                    (11, Some(scram)) => {
                        scram.update(&body).expect("the server's SCRAM challenge");
                        conn.send(b'p', scram.message());
                    }
                    (12, Some(scram)) => scram.finish(&body).expect("the server's SCRAM proof"),
                    (other, _) => panic!("unexpected authentication request {other}"),
                },
                _ => {}
            }
        }
    }

    pub fn socket(&self) -> &TcpStream {
        self.socket.get_ref()
    }

    /// Sends any bytes. If the server has gone, the next read shows it.
    pub fn send_bytes(&mut self, bytes: &[u8]) {
        let _ = self.socket.get_mut().write_all(bytes);
    }

    pub fn send(&mut self, tag: u8, body: &[u8]) {
        let length = (body.len() as u32 + 4).to_be_bytes();
        self.send_bytes(&[&[tag][..], &length, body].concat());
    }

    /// Sends a message of the kind that opens a connection, which has no type byte.
    pub fn send_untyped(&mut self, code: u32, body: &[u8]) {
        let length = (body.len() as u32 + 8).to_be_bytes();
        self.send_bytes(&[&length, &code.to_be_bytes(), body].concat());
    }

    pub fn send_startup(&mut self, version: u32, parameters: &[(&str, &str)]) {
        let pairs = parameters
            .iter()
            .map(|(name, value)| format!("{name}\0{value}\0"));
        self.send_untyped(version, (pairs.collect::<String>() + "\0").as_bytes());
    }

    /// Sends a simple query and does not wait: [`Conn::reply`] does.
    pub fn send_query(&mut self, sql: &str) {
        self.send(b'Q', &[sql.as_bytes(), b"\0"].concat());
    }

    /// Cancels this connection's command, and waits until the server has taken the request.
    pub fn cancel(&self) {
        let port = self
            .socket()
            .peer_addr()
            .expect("the server's address")
            .port();
        let mut side = Conn::tcp(port).expect("connect to cancel");
        side.send_untyped(
            80_877_102,
            &[&self.pid.to_be_bytes()[..], &self.cancel_key].concat(),
        );
        assert_eq!(side.read(), None, "a cancel request has no answer");
    }

    /// Exactly `count` bytes, or `None` if the connection ends first.
    #[track_caller]
    pub fn read_bytes(&mut self, count: usize) -> Option<Bytes> {
        let mut bytes = vec![0; count];
        match self
            .socket
            .read_exact(&mut bytes)
            .map_err(|error| error.kind())
        {
            Ok(()) => Some(bytes.into()),
            Err(ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                panic!("gave up waiting for the server")
            }
            Err(_) => None,
        }
    }

    /// The next message, or `None` at the connection's end.
    #[track_caller]
    pub fn read(&mut self) -> Option<Message> {
        let mut header = self.read_bytes(5)?;
        let tag = header.get_u8();
        let body = self.read_bytes(header.get_u32() as usize - 4)?;
        let mut rest = body.clone();
        match tag {
            b'S' => drop(
                self.parameters
                    .insert(cstring(&mut rest), cstring(&mut rest)),
            ),
            b'K' => (self.pid, self.cancel_key) = (rest.get_i32(), rest),
            _ => {}
        }
        Some(Message { tag, body })
    }

    /// Whether the server has said something, or closed, that is not read yet. Never waits.
    pub fn has_input(&self) -> bool {
        use rustix::net::{RecvFlags, recv};
        let peeked = || {
            recv(
                self.socket(),
                &mut [0u8; 1],
                RecvFlags::PEEK | RecvFlags::DONTWAIT,
            )
        };
        !self.socket.buffer().is_empty() || peeked() != Err(rustix::io::Errno::AGAIN)
    }

    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        let mut reply = Reply::default();
        while !reply.shape.ends_with(['Z', 'W', 'G']) {
            match self.read() {
                Some(message) if message.tag == b'S' => {}
                Some(message) => reply.add(message),
                None => break,
            }
        }
        reply
    }

    #[track_caller]
    pub fn query(&mut self, sql: &str) -> Reply {
        self.send_query(sql);
        self.reply()
    }

    /// Runs SQL or a replication command that must succeed.
    #[track_caller]
    pub fn exec(&mut self, sql: &str) {
        self.rows(sql);
    }

    /// The last statement's rows, as [`Reply::lines`].
    #[track_caller]
    pub fn rows(&mut self, sql: &str) -> Vec<String> {
        let reply = self.query(sql);
        assert_eq!(reply.error, None, "from {sql:.500}");
        reply.ok().lines()
    }

    /// The only row.
    #[track_caller]
    pub fn value(&mut self, sql: &str) -> String {
        let mut rows = self.rows(sql);
        assert_eq!(rows.len(), 1, "rows of {sql:.500}: {rows:?}");
        rows.remove(0)
    }

    #[track_caller]
    pub fn lsn(&mut self, sql: &str) -> Lsn {
        Lsn::parse(&self.value(sql))
    }

    /// The error of a command that must fail.
    #[track_caller]
    pub fn error(&mut self, sql: &str) -> ServerError {
        let reply = self.query(sql);
        let Some(error) = reply.error else {
            panic!("{sql:.500} should have failed, but gave {reply:?}");
        };
        error
    }
}
