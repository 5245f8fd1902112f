//! A connection to the upstream that answers questions, each by a prepared statement.
//!
//! An `Err` from here means that another attempt may do better. An error that a row causes is that
//! row's answer.

use bytes::BufMut;
use foldhash::HashMap;
use walrelay_values::escape;
use walrelay_values::filter::{Answer, Key, Question};
use walrelay_wire::{Oid, PgError, PgResult, SqlState};

use super::{Batch, away};
use crate::backend::ConnectionKind;
use crate::pgclient::{Client, Upstream, field, parse_error, unexpected};

/// Each statement is planned once, and never compiled, which would take longer than a batch does.
const SETUP: &str = "SET plan_cache_mode = force_generic_plan; SET jit = off;
    SELECT oid FROM pg_database WHERE datname = current_database()";
/// A session is closed once it has prepared this many, since each takes memory upstream.
const MAX_STATEMENTS: usize = 1000;
/// PostgreSQL takes no message of a gigabyte.
const MAX_BIND_BYTES: usize = (1 << 30) - 16;
const BINARY: u16 = 1;

pub struct Session {
    client: Client,
    /// The names of the prepared statements, with their terminators.
    statements: HashMap<Key, String>,
}

/// What the upstream sent up to ReadyForQuery.
#[derive(Default)]
struct Reply {
    answers: Vec<PgResult<Answer>>,
    /// Whether it had accepted the parameters and made its plan.
    is_bound: bool,
    error: Option<PgError>,
}

/// Whether an error comes from the server's state, and not from a row: a lost connection, a conflict
/// with recovery, a lack of resources, a lock, a cancellation or failed I/O.
fn is_passing(error: &PgError) -> bool {
    let classes = [b"08", b"40", b"53", b"55", b"57", b"58"];
    error.is_fatal() || classes.iter().any(|class| error.code.0.starts_with(*class))
}

impl Session {
    pub async fn open(upstream: &Upstream, name: &str, database: Oid) -> PgResult<Session> {
        let mut client = upstream.connect(name, ConnectionKind::Sql).await?;
        let setup = format!("{}; {SETUP}", Question::SESSION);
        // Another database can have taken the name, and can have another default collation.
        if Oid(field(&client.query_one(&setup).await?, 0)?) != database {
            return Err(away(format!("its database \"{name}\" is not the slot's")));
        }
        let statements = HashMap::default();
        Ok(Session { client, statements })
    }

    pub fn is_worn(&self) -> bool {
        self.statements.len() >= MAX_STATEMENTS
    }

    /// The answers for one or more of the batch's first rows. They end at an error.
    pub(super) async fn ask(&mut self, batch: &Batch) -> PgResult<Vec<PgResult<Answer>>> {
        let question = &batch.question;
        let name = match self.prepare(question).await {
            Err(error) if !is_passing(&error) => return Ok(vec![Err(unprepared(error))]),
            name => name?,
        };
        let mut rows = Vec::from_iter(batch.rows.iter().map(|(_, row)| row.as_slice()));
        loop {
            let mut reply = self.execute(&name, question, &rows).await?;
            match reply.error {
                // Any of the rows can have caused this.
                Some(_) if !reply.is_bound && rows.len() > 1 => rows.truncate(rows.len() / 2),
                // The server has sent the answers for all the rows before the one that failed.
                Some(error) => {
                    reply.answers.push(Err(error));
                    return Ok(reply.answers);
                }
                None if reply.answers.len() == rows.len() => return Ok(reply.answers),
                None => return Err(away("it answered for another number of rows")),
            }
        }
    }

    /// Runs a question for no rows. Gives the error that would meet every row, such as a missing
    /// privilege.
    pub async fn rehearse(&mut self, question: &Question) -> PgResult<Option<PgError>> {
        match self.prepare(question).await {
            Err(error) if !is_passing(&error) => Ok(Some(error)),
            name => Ok(self.execute(&name?, question, &[]).await?.error),
        }
    }

    async fn prepare(&mut self, question: &Question) -> PgResult<String> {
        if let Some(name) = self.statements.get(&question.key()) {
            return Ok(name.clone());
        }
        let (mut names, query) = (Vec::new(), question.names_query());
        let named = self.client.query_each(&query, |fields| {
            names.extend(fields.iter().flatten().map(|name| name.to_vec()));
            Ok(())
        });
        named.await?;
        let name = format!("filter_{}\0", self.statements.len());
        // After the statement's terminator comes the number of declared types, which is zero.
        let parse = [name.as_bytes(), &question.statement(&names)?, &[0; 3]].concat();
        self.client.send(b'P', &parse);
        if let Some(error) = self.sync().await?.error {
            return Err(error);
        }
        self.statements.insert(question.key(), name.clone());
        Ok(name)
    }

    async fn execute(
        &mut self,
        name: &str,
        question: &Question,
        rows: &[&[u8]],
    ) -> PgResult<Reply> {
        let (parameters, mut bind) = (question.bind(rows), vec![0]);
        let all_binary = [1, BINARY].map(u16::to_be_bytes).concat();
        bind.extend([name.as_bytes(), &all_binary].concat());
        bind.put_u16(parameters.len() as u16);
        for parameter in parameters {
            bind.put_u32(parameter.len() as u32);
            bind.extend(parameter);
        }
        bind.extend(all_binary);
        if bind.len() > MAX_BIND_BYTES {
            let message = "the values that a row filter needs are longer than 1 GB";
            let error = Some(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
            return Ok(Reply {
                error,
                ..Reply::default()
            });
        }
        self.client.send(b'B', &bind);
        // The unnamed portal, and all its rows.
        self.client.send(b'E', &[0; 5]);
        self.sync().await
    }

    async fn sync(&mut self) -> PgResult<Reply> {
        self.client.send(b'S', &[]);
        let mut reply = Reply::default();
        loop {
            let frame = self.client.read().await?;
            match frame.tag {
                b'D' => match Client::values(&frame)?[..] {
                    [value] => reply.answers.push(Ok(Answer::new(value))),
                    _ => return Err(unexpected(&frame)),
                },
                b'2' => reply.is_bound = true,
                b'E' => match decode_error(&frame.body) {
                    error if is_passing(&error) => return Err(error),
                    error => reply.error = Some(error),
                },
                b'Z' => return Ok(reply),
                b'1' | b'C' | b'N' | b'S' => {}
                _ => return Err(unexpected(&frame)),
            }
        }
    }
}

/// An error can quote a value. That stays in the database's encoding, like the names in every other
/// error that stops a reader.
fn decode_error(body: &[u8]) -> PgError {
    let mut error = parse_error(escape(body).as_bytes());
    error.position = None;
    error
}

fn unprepared(cause: PgError) -> PgError {
    let message = format!(
        "the upstream cannot evaluate a row filter: {}",
        cause.message
    );
    let mut error = PgError::new(cause.code, message);
    error.detail.clone_from(&cause.detail);
    error
}
