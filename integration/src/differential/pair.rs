//! A native slot and a relay slot of the same name, made at the same point.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use super::{Sent, Transcript};
use crate::{Conn, DEADLINE, Endpoint, Event, Lsn, Message, ServerError, catch_up};

/// Reading consumes nothing, so the same changes can be read with other options. Dropping the
/// pair drops the slots.
pub struct Pair {
    pub native: Endpoint,
    pub relay: Endpoint,
    pub slot: String,
    /// Whether to leave out pgoutput's Relation messages that say nothing new.
    drops_repeats: bool,
    /// Where reading starts.
    position: Lsn,
}

impl Pair {
    #[track_caller]
    pub(super) fn create(native: Endpoint, relay: Endpoint, plugin: &str, two_phase: bool) -> Pair {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let slot = format!("pair_{}", COUNT.fetch_add(1, Ordering::Relaxed));
        catch_up(&relay, &native);
        for side in [&relay, &native] {
            side.logical().exec(&format!(
                "CREATE_REPLICATION_SLOT {slot} LOGICAL {plugin} (SNAPSHOT 'nothing', TWO_PHASE {two_phase})"
            ));
        }
        Pair {
            native,
            relay,
            slot,
            drops_repeats: plugin == "pgoutput",
            position: Lsn(0),
        }
    }

    /// Compares repeated Relation messages too. PostgreSQL's sender also repeats them for DDL that
    /// runs while it reads, autovacuum's included, so the upstream has to be quiet by then.
    pub fn with_repeats(mut self) -> Pair {
        self.drops_repeats = false;
        self
    }

    /// Asserts that both slots send the same, to the present end of the WAL and without an error.
    /// `options` are as START_REPLICATION lists them: `"include-xids" '0', "skip-empty-xacts" '1'`.
    #[track_caller]
    pub fn compare(&self, options: &str) -> Transcript {
        self.compare_with(options, &[])
    }

    /// [`Pair::compare`] for readers with start-up parameters, such as `TimeZone`.
    #[track_caller]
    pub fn compare_with(&self, options: &str, parameters: &[(&str, &str)]) -> Transcript {
        let (native, relay) = self.read(options, parameters);
        assert_eq!(native.error, None, "PostgreSQL failed to decode");
        native.assert_same(&relay);
        native
    }

    /// What the native slot and the relay's send, each until the present end or an error.
    #[track_caller]
    pub fn read(&self, options: &str, parameters: &[(&str, &str)]) -> (Transcript, Transcript) {
        let end = self.end();
        let [native, relay] =
            [&self.native, &self.relay].map(|side| self.start(side, options, parameters));
        (
            self.finish(native, end, false),
            self.finish(relay, end, false),
        )
    }

    /// What the relay's slot alone sends.
    #[track_caller]
    pub fn read_relay(&self, options: &str) -> Transcript {
        let end = self.end();
        self.finish(self.start(&self.relay, options, &[]), end, false)
    }

    /// Like [`Pair::read`], but confirms all that was read. Later reading resumes from there.
    #[track_caller]
    pub fn consume(&mut self, options: &str) -> (Transcript, Transcript) {
        let end = self.end();
        let [native, relay] =
            [&self.native, &self.relay].map(|side| self.start(side, options, &[]));
        let transcripts = (
            self.finish(native, end, true),
            self.finish(relay, end, true),
        );
        self.position = end;
        transcripts
    }

    /// The upstream's insert position. The commit that follows has it flushed.
    fn end(&self) -> Lsn {
        self.native
            .lsn("SELECT pg_current_wal_insert_lsn() WHERE pg_current_xact_id() IS NOT NULL")
    }

    fn start(&self, side: &Endpoint, options: &str, parameters: &[(&str, &str)]) -> Conn {
        let mut conn = side.connect_with(&[&[("replication", "database")], parameters].concat());
        let options = if options.is_empty() {
            String::new()
        } else {
            format!("({options})")
        };
        conn.send_query(&format!(
            "START_REPLICATION SLOT {} LOGICAL {} {options}",
            self.slot, self.position
        ));
        conn
    }

    #[track_caller]
    fn finish(&self, mut conn: Conn, end: Lsn, confirm: bool) -> Transcript {
        let mut transcript = Transcript {
            sent: Vec::new(),
            warnings: Vec::new(),
            error: conn.reply().error,
        };
        let started = Instant::now();
        while transcript.error.is_none() {
            match conn.event() {
                Event::Data { start, bytes, .. } => {
                    transcript.sent.push(Sent { lsn: start, bytes })
                }
                Event::Keepalive { end: reached, .. } if reached >= end => {
                    if confirm {
                        conn.acknowledge(end);
                    }
                    conn.end_stream().ok();
                    break;
                }
                Event::Keepalive { end: reached, .. } => {
                    assert!(
                        started.elapsed() < DEADLINE,
                        "the stream stays at {reached}, before {end}"
                    );
                    if !conn.has_input() {
                        std::thread::sleep(Duration::from_millis(3));
                        conn.feedback(Lsn(0), Lsn(0), Lsn(0), true);
                    }
                }
                Event::Error(error) => {
                    transcript.error = Some(*error);
                    // The slot is free once the server is ready again, or has gone.
                    while conn.read().is_some_and(|message| message.tag != b'Z') {}
                }
                Event::Other(Message { tag: b'N', body }) => {
                    let before = transcript.sent.len();
                    transcript.warnings.push((before, ServerError::parse(body)));
                }
                other => panic!("the stream ended before {end}: {other:?}"),
            }
        }
        if self.drops_repeats {
            transcript.drop_repeated_definitions();
        }
        transcript
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        for side in [&self.native, &self.relay] {
            if !std::thread::panicking()
                && let Ok(mut conn) = Conn::open(side, &[("replication", "database")])
            {
                conn.query(&format!("DROP_REPLICATION_SLOT {} WAIT", self.slot));
            }
        }
    }
}
