//! A relay with logical consumers, driven one step at a time, and a model of what it promises at
//! a fork.
//!
//! The gate, the fork, the slots, the log and the decoder are the real ones. What their tasks do in
//! two steps is two steps here, so that anything can come between: a sender renders output and then
//! sends it, and the limit's task asks for a position and then applies it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use tokio::runtime::{Builder, Runtime};
use walrelay::capture::decode::{self, Engine, Frontier};
use walrelay::failover::OutputLimit;
use walrelay::slots::{AcquiredSlot, LogicalSlot, SlotKind, SlotState};
use walrelay::storage::wal::{Ingest, Log, Mode, Origin};
use walrelay_wal::{Batch, Encoder, Message};
use walrelay_wire::{Lsn, Oid, PgResult, TimelineId, Xid};

use crate::consumer::DATABASE;
use crate::disk::FaultyDisk;
use crate::producer::{LAYOUT, Timeline};
use crate::server::{OWNER, Server};

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().build().unwrap());

/// A `usize` picks one of the valid slots, unless it says otherwise.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// The upstream logs a message of this length, and the relay flushes it.
    Write(usize),
    Decode,
    Checkpoint,
    /// The decoder fails, and recovers from its checkpoint.
    FailDecoder,
    Create,
    Connect(usize),
    Render(usize),
    Send(usize),
    Confirm(usize),
    Disconnect(usize),
    Save,
    Open,
    /// Closes the gate, and asks the decoder for its frontier.
    Close,
    Hold,
    /// The standby reports a position this many bytes before the end of the log.
    Report(u64),
    Raise,
    /// The standby that has reported is promoted.
    PromoteStandby,
    /// Another is promoted, which lacks this many of the relay's records.
    Promote(usize),
    Fork,
}

/// What is true of a slot's consumer, whatever the relay remembers.
#[derive(Default)]
struct Consumer {
    sent: Lsn,
    /// The most that the relay may take it to have been sent, after the crashes so far.
    presumed: Lsn,
    /// Whether the slots' file may say that it is streaming.
    may_stream: bool,
    is_invalid: bool,
}

struct Sender {
    slot: AcquiredSlot,
    rendered: Option<(TimelineId, Lsn)>,
    sent: Option<(TimelineId, Lsn)>,
}

/// What a crash ends.
struct Process {
    server: Server,
    ingest: Ingest,
    senders: BTreeMap<String, Sender>,
    frontier: Option<Frontier>,
    reported: Option<(TimelineId, Lsn)>,
    /// How often the disk had failed before the start.
    failures: u64,
}

pub struct Relay<'a> {
    disk: &'a FaultyDisk,
    upstream: Timeline,
    /// The start and end of each of its records.
    records: Vec<(Lsn, Lsn)>,
    /// The timeline of a promoted server, until the relay is on it.
    promoted: Option<Timeline>,
    /// Where the relay left each timeline.
    forks: Vec<(TimelineId, Lsn)>,
    standby: Lsn,
    /// The end of the WAL when the gate was last open.
    unheld: Lsn,
    /// Whether a limit is sure to be stored, and the highest that it can be.
    is_limit_stored: bool,
    highest_limit: Lsn,
    consumers: BTreeMap<String, Consumer>,
    pub story: Vec<String>,
}

impl Relay<'_> {
    /// Makes a data directory in which a database is decoded. It has no catalogs, so the decoder
    /// writes no changes, but its position moves as ever and slots are sent that.
    pub fn new(disk: &FaultyDisk) -> Result<Relay<'_>> {
        let origin = Origin {
            mode: Mode::Relay,
            ..Origin::primary(LAYOUT)
        };
        Log::create(&disk.dir(), &origin)?;
        let mut server = Server::open(&disk.dir())?;
        decode::give_up_catalog(&disk.dir(), DATABASE)?;
        server.decoder(|engine| engine.capture(DATABASE))?;
        let start = server.log.flushed().lsn;
        Ok(Relay {
            disk,
            upstream: Timeline::first(start),
            records: vec![(Lsn::INVALID, start)],
            promoted: None,
            forks: Vec::new(),
            standby: start,
            unheld: start,
            is_limit_stored: false,
            highest_limit: start,
            consumers: BTreeMap::new(),
            story: Vec::new(),
        })
    }

    pub fn forks(&self) -> usize {
        self.forks.len()
    }

    /// Whether each slot is valid, in the order of their creation.
    pub fn validity(&self) -> Vec<bool> {
        let consumers = self.consumers.values();
        consumers.map(|consumer| !consumer.is_invalid).collect()
    }

    /// Starts the relay, takes the steps until the disk is dead, and crashes. `is_held` says
    /// whether `synchronized_standby_slots` is set at the start.
    pub fn run(&mut self, is_held: bool, steps: impl IntoIterator<Item = Step>) -> Result<()> {
        self.story.push(format!("\nstart, held: {is_held}"));
        let lived = self.start(is_held).and_then(|process| match process {
            Some(process) => self.take_steps(process, steps),
            None => Ok(()),
        });
        let bound = match self.is_limit_stored {
            true => self.record_end_by(self.highest_limit),
            false => self.upstream.end(),
        };
        for consumer in self.consumers.values_mut().filter(|c| c.may_stream) {
            consumer.presumed = consumer.presumed.max(bound);
        }
        self.disk.heal();
        lived.with_context(|| self.story.join(", "))
    }

    fn start(&mut self, is_held: bool) -> Result<Option<Process>> {
        let failures = self.disk.failures();
        self.is_limit_stored &= is_held;
        let opened = Server::open_with(&self.disk.dir(), is_held);
        let Some(server) = self.excuse(opened, failures)? else {
            return Ok(None);
        };
        for consumer in self.consumers.values_mut().filter(|c| c.may_stream) {
            consumer.may_stream = self.disk.failures() > failures;
            // A start that cannot read the WAL at the limit takes the limit for a record's end.
            if consumer.may_stream {
                consumer.presumed = consumer.presumed.max(self.highest_limit);
            }
        }
        let is_kept = matches!(server.gate.limit(), OutputLimit::UpTo(_));
        ensure!(is_kept || !self.is_limit_stored, "the stored limit is gone");
        self.check(&server)?;
        Ok(Some(Process {
            ingest: Ingest::new(server.log.clone()),
            senders: BTreeMap::new(),
            frontier: None,
            reported: None,
            server,
            failures,
        }))
    }

    fn take_steps(
        &mut self,
        mut process: Process,
        steps: impl IntoIterator<Item = Step>,
    ) -> Result<()> {
        for step in steps {
            self.story.push(format!("{step:?}"));
            let stepped = self.step(&mut process, step);
            self.excuse(stepped, process.failures)?;
            self.check(&process.server)?;
            (process.senders).retain(|name, _| !self.consumers[name].is_invalid);
            for (timeline, lsn) in process.senders.values().filter_map(|sender| sender.sent) {
                let fork = self.forks.iter().find(|(left, _)| *left == timeline);
                ensure!(
                    fork.is_none_or(|&(_, fork)| lsn <= fork),
                    "{lsn} of timeline {timeline} was sent after the fork"
                );
            }
            if self.disk.is_dead() {
                break;
            }
        }
        Ok(())
    }

    /// Only a fault of the disk excuses an error.
    fn excuse<T>(&mut self, result: PgResult<T>, failures_before: u64) -> Result<Option<T>> {
        if let Err(error) = &result {
            let has_failed = self.disk.failures() > failures_before;
            ensure!(has_failed, "with a healthy disk: {error}");
            self.story.push("failed".into());
        }
        Ok(result.ok())
    }

    /// Checks the promises, and follows the relay if it has changed timeline.
    fn check(&mut self, server: &Server) -> Result<()> {
        let fork = self.promoted.as_ref().map_or(Lsn::MAX, |next| next.fork);
        let has_forked = server.log.flushed().timeline != self.upstream.id;
        for (name, consumer) in &mut self.consumers {
            let slot = server.slots.get(name);
            let is_invalid = (slot.as_ref()).is_none_or(|slot| slot.state.invalidated.is_some());
            let (sent, presumed) = (consumer.sent, consumer.presumed);
            ensure!(
                is_invalid || !has_forked || sent <= fork,
                "{name} was sent {sent}, and is valid after a fork at {fork}"
            );
            ensure!(
                !is_invalid || consumer.is_invalid || slot.is_none() || presumed > fork,
                "{name} was sent {presumed} at most, and is invalidated by a fork at {fork}"
            );
            consumer.is_invalid = is_invalid;
        }
        if has_forked {
            self.forks.push((self.upstream.id, fork));
            self.upstream = self.promoted.take().context("a fork without a promotion")?;
            self.records.retain(|(_, end)| *end <= fork);
            let presumed = self.consumers.values_mut().map(|c| &mut c.presumed);
            let own = [&mut self.standby, &mut self.unheld, &mut self.highest_limit];
            presumed.chain(own).for_each(|lsn| *lsn = fork.min(*lsn));
        }
        match server.gate.limit() {
            OutputLimit::Open => self.unheld = self.upstream.end(),
            OutputLimit::Closed => {}
            OutputLimit::UpTo(limit) => ensure!(
                limit <= self.standby.max(self.unheld),
                "the limit {limit} lets WAL through that the standby lacks"
            ),
        }
        Ok(())
    }

    fn record_end_by(&self, lsn: Lsn) -> Lsn {
        let mut ends = self.records.iter().map(|(_, end)| *end);
        ends.rfind(|end| *end <= lsn).unwrap_or(lsn)
    }

    fn step(&mut self, process: &mut Process, step: Step) -> PgResult<()> {
        let server = &mut process.server;
        let (gate, flushed) = (server.gate.clone(), server.log.flushed());
        match step {
            Step::Write(length) => {
                self.log_message(length);
                self.receive(process)?;
            }
            Step::Decode => drop(server.decoder(|engine| engine.step(gate.limit()))?),
            Step::Checkpoint => server.decoder(Engine::checkpoint)?,
            Step::FailDecoder => server.fail_decoder(),
            Step::Create => self.create_slot(server)?,
            Step::Connect(index)
            | Step::Render(index)
            | Step::Send(index)
            | Step::Confirm(index)
            | Step::Disconnect(index) => self.step_sender(process, step, index)?,
            Step::Save => {
                server.slots.save_now()?;
                for (name, consumer) in &mut self.consumers {
                    consumer.may_stream = process.senders.contains_key(name);
                }
            }
            Step::Open => {
                (self.is_limit_stored, process.frontier) = (false, None);
                gate.open()?;
            }
            Step::Close => {
                gate.close();
                process.frontier = None;
                if gate.limit() == OutputLimit::Closed {
                    process.frontier = Some(server.decoder(|engine| Ok(engine.frontier()))?);
                }
            }
            Step::Hold => {
                if let Some(frontier) = process.frontier.take() {
                    self.highest_limit = self.highest_limit.max(frontier.lsn);
                    match gate.hold_at(&frontier) {
                        Err(_) if frontier.history.timeline() != flushed.timeline => return Ok(()),
                        held => held?,
                    }
                    (self.is_limit_stored, self.highest_limit) = (true, frontier.lsn);
                }
            }
            Step::Report(behind) => {
                self.standby = self.standby.max(flushed.record_end.saturating_sub(behind));
                process.reported = Some((flushed.timeline, self.standby));
            }
            Step::Raise => {
                if let Some((timeline, lsn)) = process.reported.take() {
                    if timeline == flushed.timeline {
                        self.highest_limit = self.highest_limit.max(lsn);
                    }
                    gate.raise(timeline, lsn)?;
                }
            }
            Step::PromoteStandby => self.promote(self.record_end_by(self.standby)),
            Step::Promote(lacking) => {
                let ends = self.records.iter().rev().map(|(_, end)| *end);
                let fork = ends.filter(|end| *end <= flushed.record_end).nth(lacking);
                self.promote(fork.unwrap_or_default());
            }
            Step::Fork => self.fork(process)?,
        }
        Ok(())
    }

    fn log_message(&mut self, length: usize) {
        let ((last, end), mut batch) = (*self.records.last().unwrap(), Batch::default());
        batch.message(&Message {
            database: Oid(DATABASE.0 + 1),
            xid: Xid::INVALID,
            top_xid: None,
            transactional: false,
            prefix: b"p",
            content: &vec![1; length],
        });
        let mut encoder = Encoder::new(LAYOUT, self.upstream.id, last, end);
        encoder.append(&mut batch, &mut self.upstream.wal);
        self.records.push((encoder.last_record(), encoder.end()));
    }

    fn receive(&self, Process { server, ingest, .. }: &mut Process) -> PgResult<()> {
        let from = ingest.end();
        if from < self.upstream.end() {
            ingest.append_now(from, self.upstream.between(from, self.upstream.end()))?;
        }
        Ok(server.log.flush_now().map_err(|error| error.into_inner())?)
    }

    fn promote(&mut self, fork: Lsn) {
        if self.promoted.is_none() && fork > self.upstream.fork {
            self.promoted = Some(self.upstream.fork_at(fork));
        }
    }

    fn fork(&mut self, process: &mut Process) -> PgResult<()> {
        let Some(switch) = self.promoted.as_ref().map(Timeline::switch) else {
            return Ok(());
        };
        self.receive(process)?;
        let gate = &process.server.gate;
        let is_limit_past = matches!(gate.limit(), OutputLimit::UpTo(lsn) if lsn > switch.fork);
        self.is_limit_stored &= self.record_end_by(self.highest_limit) <= switch.fork;
        gate.fork(&mut process.ingest, &switch)?;
        self.is_limit_stored |= is_limit_past;
        Ok(())
    }

    /// Creates a slot at the decoder's position.
    fn create_slot(&mut self, server: &mut Server) -> PgResult<()> {
        let (timeline, lsn) =
            server.decoder(|engine| Ok((engine.timeline(), engine.position())))?;
        let name = format!("slot_{:03}", self.consumers.len());
        let kind = SlotKind::Logical(LogicalSlot {
            database: DATABASE,
            confirmed: Some(lsn),
            ..LogicalSlot::default()
        });
        let slot = (server.slots).create(SlotState::new(&name, false, kind), OWNER)?;
        if slot.record_sent(timeline, lsn).is_ok() {
            let consumer = self.consumers.entry(name).or_default();
            (consumer.sent, consumer.presumed) = (lsn, lsn);
            slot.persist_now()?;
        }
        Ok(())
    }

    fn step_sender(&mut self, process: &mut Process, step: Step, index: usize) -> PgResult<()> {
        let mut valid = self.consumers.iter_mut().filter(|(_, c)| !c.is_invalid);
        let Some((name, consumer)) = valid.nth(index) else {
            return Ok(());
        };
        let (server, senders) = (&mut process.server, &mut process.senders);
        match (step, senders.get_mut(name)) {
            (Step::Connect(_), None) => {
                let slot = server.slots.acquire(name, OWNER)?;
                consumer.may_stream = true;
                RUNTIME.block_on(slot.begin_streaming())?;
                let (rendered, sent) = (None, None);
                let sender = Sender {
                    slot,
                    rendered,
                    sent,
                };
                senders.insert(name.clone(), sender);
            }
            (Step::Render(_), Some(sender)) => {
                let decoded = server.decoder(|engine| Ok((engine.timeline(), engine.position())));
                sender.rendered = Some(decoded?);
            }
            (Step::Send(_), Some(sender)) => match sender.rendered.take() {
                Some((timeline, lsn)) if sender.slot.record_sent(timeline, lsn).is_ok() => {
                    sender.sent = Some((timeline, lsn));
                    consumer.sent = consumer.sent.max(lsn);
                    consumer.presumed = consumer.presumed.max(lsn);
                }
                Some(_) => drop(senders.remove(name)),
                None => {}
            },
            (Step::Confirm(_), Some(Sender { slot, sent, .. })) => {
                (sent.iter()).for_each(|&(timeline, lsn)| slot.confirm(timeline, lsn));
            }
            (Step::Disconnect(_), _) => drop(senders.remove(name)),
            _ => {}
        }
        Ok(())
    }
}
