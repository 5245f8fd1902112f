//! Where a log's WAL comes from, and what has been promised about it.

use anyhow::{Result, ensure};
use bytes::BytesMut;
use fastrand::Rng;
use walrelay::wal::{Ingest, Log, Mode, Primary};
use walrelay_proto::wal::{Batch, Encoder, Layout, Message, Outcome, SegmentSize};
use walrelay_proto::{Lsn, Oid, PgResult, PgVersion, TimelineId, Timestamp, Xid};

pub const LAYOUT: Layout = Layout {
    version: PgVersion::V18,
    system_id: 7,
    segment_size: SegmentSize::MIN,
};
const START: Lsn = Lsn(1 << 20);

fn offset(lsn: Lsn) -> usize {
    lsn.since(START) as usize
}

fn transaction(xid: Xid, random: &mut Rng) -> Batch {
    let length = match random.u8(..40) {
        0 => random.usize(..1_300_000),
        1..10 => random.usize(..30_000),
        _ => random.usize(..600),
    };
    let (database, content) = (Oid(5), &vec![random.u8(1..); length]);
    let mut batch = Batch::default();
    batch.message(&Message {
        database,
        xid,
        top_xid: None,
        transactional: true,
        prefix: b"p",
        content,
    });
    batch.commit(&Outcome {
        database,
        xid,
        subxacts: &[],
        time: Timestamp(0),
    });
    batch
}

/// One timeline of a relay's upstream, from the start of the WAL.
#[derive(Clone)]
struct Timeline {
    id: TimelineId,
    history: String,
    fork: Lsn,
    wal: BytesMut,
    /// Where it can fork: the start and the end of some records.
    records: Vec<(Lsn, Lsn)>,
}

impl Timeline {
    fn write(&mut self, xid: Xid, random: &mut Rng) {
        let (last, end) = *self.records.last().unwrap();
        let mut encoder = Encoder::new(LAYOUT, self.id, last, end);
        match random.u8(..20) {
            0 => drop(encoder.switch(&mut self.wal)),
            _ => encoder.append(&mut transaction(xid, random), &mut self.wal),
        }
        self.records.push((encoder.last_record(), encoder.end()));
    }

    fn fork(&self, record: usize) -> Timeline {
        let fork = self.records[record].1;
        Timeline {
            id: TimelineId(self.id.0 + 1),
            history: format!("{}{}\t{fork}\tpromoted\n", self.history, self.id),
            fork,
            wal: self.wal[..offset(fork)].into(),
            records: self.records[..=record].to_vec(),
        }
    }
}

/// The writing side of a running log.
pub enum Writer {
    Primary(Primary),
    Relay(Ingest),
}

pub struct Source {
    pub mode: Mode,
    /// All that a primary has published; or the upstream's timeline that a relay is on.
    current: Timeline,
    /// The timeline to which the upstream has moved, until the relay has too.
    next: Option<Timeline>,
    /// Recovery must reach this far.
    promised: Lsn,
    /// The transactions that a primary has appended in this run, and where they end.
    appended: Vec<(Xid, Lsn)>,
    /// The highest that a primary has published, or that an upstream has used.
    xid: Xid,
}

impl Source {
    pub fn new(mode: Mode) -> Source {
        let current = Timeline {
            id: TimelineId(1),
            history: String::new(),
            fork: START,
            wal: BytesMut::new(),
            records: vec![(Lsn::INVALID, START)],
        };
        Source {
            mode,
            current,
            next: None,
            promised: START,
            appended: Vec::new(),
            xid: Xid(2),
        }
    }

    /// Checks a log that has just been opened, and takes it over.
    pub fn recovered(&mut self, log: &Log) -> Result<Writer> {
        let flushed = log.flushed();
        if let Some(next) = self.next.take_if(|next| next.id == flushed.timeline) {
            self.move_to(next);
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
        self.appended.clear();
        Ok(match self.mode {
            Mode::Primary => {
                ensure!(
                    flushed.lsn == flushed.record_end,
                    "a primary published part of a record"
                );
                let primary = Primary::new(log.clone());
                ensure!(
                    primary.next_xid().xid().0 > self.xid.0,
                    "transaction {} would be reused",
                    self.xid
                );
                Writer::Primary(primary)
            }
            Mode::Relay => Writer::Relay(Ingest::new(log.clone())),
        })
    }

    fn move_to(&mut self, next: Timeline) {
        self.promised = self.promised.min(next.fork);
        self.current = next;
    }

    /// Takes what the log has published as promised. A primary's new bytes are read from its tail.
    pub fn observe(&mut self, log: &Log) -> Result<()> {
        let flushed = log.flushed().lsn;
        if self.mode == Mode::Relay {
            self.promised = self.promised.max(log.acknowledgeable());
            return Ok(());
        }
        ensure!(flushed >= self.promised, "the flush position moved back");
        self.promised = flushed;
        if let Some((xid, _)) = self.appended.iter().rfind(|(_, end)| *end <= flushed) {
            self.xid = *xid;
        }
        let known = START + self.current.wal.len() as u64;
        self.current.wal.extend_from_slice(&read(log, known)?);
        Ok(())
    }

    /// Checks that every stored byte is what it was when it was published.
    pub fn compare(&self, log: &Log) -> Result<()> {
        let (stored, expected) = (
            read(log, log.oldest())?,
            &self.current.wal[offset(log.oldest())..],
        );
        ensure!(expected.starts_with(&stored), "published WAL has changed");
        Ok(())
    }

    /// Appends something, or has the upstream fail over, or follows it to its new timeline.
    pub fn write(&mut self, writer: &mut Writer, log: &Log, random: &mut Rng) -> PgResult<()> {
        match writer {
            Writer::Primary(primary) if random.u8(..20) == 0 => drop(primary.switch()),
            Writer::Primary(primary) => {
                let xid = primary.begin().xid().xid();
                self.appended.push((
                    xid,
                    primary.append(&mut transaction(xid, random), random.bool()),
                ));
            }
            Writer::Relay(ingest) => return self.stream(ingest, log, random),
        }
        Ok(())
    }

    fn stream(&mut self, ingest: &mut Ingest, log: &Log, random: &mut Rng) -> PgResult<()> {
        if let Some(next) = self.next.as_ref().filter(|next| ingest.end() >= next.fork) {
            log.flush_now().map_err(|error| error.into_inner())?;
            ingest.switch_timeline_now(next.id, next.history.as_bytes())?;
            let next = self.next.take().unwrap();
            self.move_to(next);
            return Ok(());
        }
        let records = self.current.records.len();
        if self.next.is_none() && random.u8(..10) == 0 {
            let next = self
                .current
                .fork(records - 1 - random.usize(..records.min(4)));
            // Two segments are always kept, so the fork stays within what is stored.
            let near = offset(next.fork) + (1 << 20) >= self.current.wal.len();
            self.next = (near && next.fork > self.current.fork).then_some(next);
        } else if self.next.is_none() {
            self.xid.0 += 1;
            self.current.write(self.xid, random);
        }
        // An upstream cuts a record only at a page boundary.
        let (from, mut upto) = (ingest.end(), START + self.current.wal.len() as u64);
        if random.u8(..4) == 0 {
            upto = Lsn(random.u64(from.0..=upto.0)).align_down(8192).max(from);
        }
        ingest.append_now(from, &self.current.wal[offset(from)..offset(upto)])?;
        Ok(())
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
