//! Where a log's WAL comes from, and what has been promised about it.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::BytesMut;
use fastrand::Rng;
use walrelay::failover::Switch;
use walrelay::storage::wal::{Ingest, Log, Mode, Primary, Running};
use walrelay_wal::body::{LogicalMessage, XactKind, XactRecord};
use walrelay_wal::{Batch, Encoder, Layout, Message, Outcome, Parser, Rmgr, SegmentSize};
use walrelay_wire::{Lsn, PgResult, PgVersion, TimelineId, Timestamp, Xid};

use crate::consumer::{DATABASE, Delivery};
use crate::server::Server;

pub const LAYOUT: Layout = Layout {
    version: PgVersion::V18,
    system_id: 7,
    segment_size: SegmentSize::MIN,
};

fn message(batch: &mut Batch, xid: Xid, random: &mut Rng) {
    let length = match random.u8(..20) {
        0 => random.usize(..1_300_000),
        1..4 => random.usize(..300_000),
        4..8 => random.usize(..30_000),
        _ => random.usize(..600),
    };
    let content = &vec![random.u8(1..); length];
    batch.message(&Message {
        database: DATABASE,
        xid,
        top_xid: None,
        transactional: true,
        prefix: b"p",
        content,
    });
}

fn outcome(xid: Xid) -> Outcome<'static> {
    Outcome {
        database: DATABASE,
        xid,
        subxacts: &[],
        time: Timestamp(0),
    }
}

/// One timeline's WAL, and what a logical consumer must get from it.
#[derive(Clone)]
pub struct Timeline {
    pub id: TimelineId,
    pub history: String,
    pub fork: Lsn,
    pub start: Lsn,
    pub wal: BytesMut,
    pub deliveries: Vec<Delivery>,
}

impl Timeline {
    pub fn first(start: Lsn) -> Timeline {
        let (history, wal, deliveries) = Default::default();
        Timeline {
            id: TimelineId(1),
            history,
            fork: start,
            start,
            wal,
            deliveries,
        }
    }

    pub fn end(&self) -> Lsn {
        self.start + self.wal.len() as u64
    }

    pub fn between(&self, from: Lsn, upto: Lsn) -> &[u8] {
        &self.wal[from.since(self.start) as usize..upto.since(self.start) as usize]
    }

    /// The change to this timeline from the one before.
    pub fn switch(&self) -> Switch {
        Switch {
            timeline: self.id,
            fork: self.fork,
            history: self.history.clone().into(),
        }
    }

    pub fn fork_at(&self, fork: Lsn) -> Timeline {
        Timeline {
            id: TimelineId(self.id.0 + 1),
            history: format!("{}{}\t{fork}\tpromoted\n", self.history, self.id),
            fork,
            start: self.start,
            wal: self.between(self.start, fork).into(),
            deliveries: Vec::new(),
        }
    }
}

/// The writing side of a running log.
pub enum Writer {
    Primary {
        primary: Primary,
        open: Vec<Running>,
    },
    Relay(Ingest),
}

#[derive(Clone)]
enum Kind {
    /// The timeline is what the log has published, learned by reading it.
    Primary {
        parser: Box<Parser>,
        open: HashMap<Xid, u32>,
        highest: Xid,
    },
    /// A made-up upstream that forks often. It has the start and end of some of its records.
    Invented { records: Vec<(Lsn, Lsn)> },
    /// A real upstream's WAL, and the timeline to which it fails over.
    Recorded { failover: Option<Arc<Timeline>> },
}

#[derive(Clone)]
pub struct Producer {
    kind: Kind,
    current: Timeline,
    /// The timeline to which the upstream has moved, until the relay has too.
    next: Option<Timeline>,
    /// Recovery must reach this far.
    promised: Lsn,
}

impl Producer {
    pub fn new(mode: Mode) -> Producer {
        let start = Lsn(1 << 20);
        let kind = match mode {
            Mode::Primary => Kind::Primary {
                parser: Parser::new(LAYOUT, start).into(),
                open: HashMap::new(),
                highest: Xid(2),
            },
            Mode::Relay => Kind::Invented {
                records: vec![(Lsn::INVALID, start)],
            },
        };
        let current = Timeline::first(start);
        Producer {
            kind,
            current,
            next: None,
            promised: start,
        }
    }

    pub fn recorded(first: Timeline, second: Arc<Timeline>) -> Producer {
        Producer {
            kind: Kind::Recorded {
                failover: Some(second),
            },
            promised: first.start,
            current: first,
            next: None,
        }
    }

    pub fn mode(&self) -> Mode {
        if matches!(self.kind, Kind::Primary { .. }) {
            Mode::Primary
        } else {
            Mode::Relay
        }
    }

    pub fn deliveries(&self) -> &[Delivery] {
        &self.current.deliveries
    }

    /// No failover will take back what lies before this.
    pub fn lasting(&self) -> Lsn {
        match (&self.next, &self.kind) {
            (Some(next), _) => next.fork,
            (
                _,
                Kind::Recorded {
                    failover: Some(next),
                },
            ) => next.fork,
            _ => Lsn::MAX,
        }
    }

    /// Where the next [`Producer::write`] will have the relay change timeline, if it will.
    pub fn due_fork(&self, writer: &Writer) -> Option<Lsn> {
        let Writer::Relay(ingest) = writer else {
            return None;
        };
        Some(self.next.as_ref()?.fork).filter(|&fork| ingest.end() >= fork)
    }

    /// Checks a log that has just been opened, and takes it over.
    pub fn recovered(&mut self, log: &Log) -> Result<Writer> {
        let flushed = log.flushed();
        if self
            .next
            .as_ref()
            .is_some_and(|next| next.id == flushed.timeline)
        {
            self.move_on();
        }
        ensure!(
            flushed.timeline == self.current.id,
            "the log is on timeline {}, not {}",
            flushed.timeline,
            self.current.id
        );
        ensure!(
            flushed.lsn >= self.promised,
            "the log ends at {}, but {} was promised",
            flushed.lsn,
            self.promised
        );
        self.observe(log)?;
        let stored = read(log, log.oldest())?;
        let known = flushed.lsn <= self.current.end();
        ensure!(
            known && stored == self.current.between(log.oldest(), flushed.lsn),
            "published WAL has changed"
        );

        let Kind::Primary { highest, .. } = self.kind else {
            return Ok(Writer::Relay(Ingest::new(log.clone())));
        };
        let primary = Primary::new(log.clone());
        ensure!(
            flushed.lsn == flushed.record_end,
            "a primary published part of a record"
        );
        ensure!(
            primary.next_xid().xid().0 > highest.0,
            "transaction {highest} would be reused"
        );
        Ok(Writer::Primary {
            primary,
            open: Vec::new(),
        })
    }

    /// Takes note of a restore of the WAL up to `end`, where a primary begins a timeline.
    pub fn restored(&mut self, end: Lsn) {
        if self.mode() == Mode::Primary {
            let deliveries = std::mem::take(&mut self.current.deliveries);
            self.current = Timeline {
                deliveries,
                ..self.current.fork_at(end)
            };
        }
    }

    fn move_on(&mut self) {
        self.current = self.next.take().unwrap();
        self.promised = self.promised.min(self.current.fork);
        if let Kind::Invented { records } = &mut self.kind {
            records.retain(|(_, end)| *end <= self.current.fork);
        }
    }

    /// Takes what the log has published as promised. A primary's new bytes come from memory.
    pub fn observe(&mut self, log: &Log) -> Result<()> {
        let Kind::Primary {
            parser,
            open,
            highest,
        } = &mut self.kind
        else {
            self.promised = self.promised.max(log.acknowledgeable());
            return Ok(());
        };
        ensure!(
            log.flushed().lsn >= self.promised,
            "the flush position moved back"
        );
        self.promised = log.flushed().lsn;
        let fresh = read(log, self.current.end())?;
        self.current.wal.extend_from_slice(&fresh);
        let mut input = &fresh[..];
        while let Some(record) = parser.next(&mut input)? {
            let (xid, main) = (record.xid, record.contents()?.main);
            highest.0 = highest.0.max(xid.0);
            if record.rmgr == Rmgr::LOGICAL_MESSAGE {
                let checksum = open.entry(xid).or_default();
                *checksum = crc32c::crc32c_append(*checksum, LogicalMessage::read(main)?.content);
            } else if record.rmgr == Rmgr::XACT
                && XactRecord::read(LAYOUT.version, record.info, main)?
                    .is_some_and(|end| end.kind == XactKind::Commit)
            {
                self.current.deliveries.push(Delivery {
                    start: record.start,
                    end: record.end,
                    xid,
                    checksum: open[&xid],
                });
            }
        }
        Ok(())
    }

    /// Appends something, or has the upstream fail over, or follows it to its new timeline.
    pub fn write(
        &mut self,
        writer: &mut Writer,
        server: &Server,
        random: &mut Rng,
    ) -> PgResult<()> {
        match writer {
            Writer::Relay(ingest) => return self.stream(ingest, server, random),
            Writer::Primary { primary, .. } if random.u8(..20) == 0 => drop(primary.switch()),
            Writer::Primary { primary, open } => {
                let index = random.usize(..=open.len());
                let running = if index < open.len() {
                    open.remove(index)
                } else {
                    primary.begin()
                };
                let (mut batch, xid) = (Batch::default(), running.xid().xid());
                message(&mut batch, xid, random);
                match random.u8(..8) {
                    0 => batch.abort(&outcome(xid)),
                    1 | 2 => open.push(running),
                    _ => batch.commit(&outcome(xid)),
                }
                primary.append(&mut batch, random.bool());
            }
        }
        Ok(())
    }

    fn stream(&mut self, ingest: &mut Ingest, server: &Server, random: &mut Rng) -> PgResult<()> {
        let (from, log) = (ingest.end(), &server.log);
        match &self.next {
            Some(next) if from >= next.fork => {
                log.flush_now().map_err(|error| error.into_inner())?;
                let forked = server.gate.fork(ingest, &next.switch());
                if log.flushed().timeline == next.id {
                    self.move_on();
                }
                return forked;
            }
            Some(_) => {}
            None => self.advance_upstream(from, random),
        }
        // An upstream cuts a record only at a page boundary.
        let most = match self.kind {
            Kind::Recorded { .. } => random.u64(..self.current.wal.len() as u64 / 8),
            _ if random.u8(..4) == 0 => random.u64(..=self.current.end().since(from)),
            _ => u64::MAX,
        };
        let upto = (from + most)
            .align_down(8192)
            .clamp(from, self.current.end());
        ingest
            .append_now(from, self.current.between(from, upto))
            .map(drop)
    }

    fn advance_upstream(&mut self, received: Lsn, random: &mut Rng) {
        let current = &mut self.current;
        match &mut self.kind {
            Kind::Invented { records } if random.u8(..10) == 0 => {
                let (_, fork) = records[records.len() - 1 - random.usize(..records.len().min(4))];
                // Two segments are always kept, so this fork lies within what is stored.
                let possible = current.end().since(fork) <= 1 << 20 && fork > current.fork;
                self.next = possible.then(|| current.fork_at(fork));
            }
            Kind::Invented { records } => {
                let ((last, end), mut batch) = (*records.last().unwrap(), Batch::default());
                let mut encoder = Encoder::new(LAYOUT, current.id, last, end);
                if random.u8(..20) == 0 {
                    encoder.switch(&mut current.wal);
                } else {
                    message(&mut batch, Xid(3), random);
                    encoder.append(&mut batch, &mut current.wal);
                }
                records.push((encoder.last_record(), encoder.end()));
            }
            Kind::Recorded { failover } => {
                let due = failover.take_if(|next| received >= next.fork && random.u8(..3) == 0);
                self.next = due.as_deref().cloned();
            }
            Kind::Primary { .. } => {}
        }
    }
}

fn read(log: &Log, from: Lsn) -> PgResult<Vec<u8>> {
    let (mut reader, end, mut wal) = (log.reader(), log.flushed().lsn, Vec::new());
    while from + (wal.len() as u64) < end {
        wal.extend_from_slice(
            &reader
                .read_blocking(from + wal.len() as u64, end, 1 << 20)?
                .bytes,
        );
    }
    Ok(wal)
}
