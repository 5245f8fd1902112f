//! Fills a gap, which is WAL that the upstream has removed and the relay lacks, from an archive.
//!
//! Stored WAL never changes, so one damaged byte from an archive would end the relay for good. A
//! byte is therefore stored only after the record that it belongs to has passed its checks. Where
//! the archive ends inside a record, the upstream supplies the rest of that record first.

use walrelay_wal::{History, Parser};
use walrelay_wire::replication::Streamed;
use walrelay_wire::{Lsn, PgError, PgResult, SqlState, TimelineId};

use super::Receiver;
use super::attempt::in_time;
use super::candidate::Candidate;
use super::fetch::fetch;
use super::own_slot::WHO_DROPS_SLOTS;
use super::plan::Obstacle;
use crate::blocking::blocking;
use crate::node::Node;
use crate::pgclient::{LinkState, unexpected};
use crate::storage::disk::OpenFile;
use crate::storage::wal::Log;

const CHUNK_BYTES: u64 = 256 << 10;
/// Room for some ten thousand promotions.
const MAX_HISTORY_BYTES: u64 = 1 << 20;

/// What to tell the operator when the upstream answered `removed`. `archive` is why
/// `restore_command` got no further, if it has been tried.
pub fn obstacle(node: &Node, removed: &PgError, archive: Option<&PgError>) -> Obstacle {
    let mut message = format!("there is a gap in the WAL: {}", removed.message);
    match archive {
        Some(error) => message = format!("{message}; {}", error.message),
        None if node.settings.get().restore_command.is_some() => {
            return Obstacle::Passing(PgError::new(removed.code, message));
        }
        None => {}
    }
    let remedy = format!(
        "Copy the missing segments to where restore_command finds them, or start the relay with an \
         empty data directory. The relay's slot upstream passed max_slot_wal_keep_size, or was \
         dropped. {WHO_DROPS_SLOTS}"
    );
    Obstacle::refusal(message, remedy)
}

fn unusable(name: &str, reason: &str) -> PgError {
    let message = format!("the file {name} from restore_command cannot be used: {reason}");
    PgError::new(SqlState::DATA_CORRUPTED, message)
}

/// The history file of `timeline`, an ancestor in `newest`, from the archive.
pub async fn history_file(
    node: &Node,
    timeline: TimelineId,
    newest: &History,
) -> PgResult<Vec<u8>> {
    let name = History::file_name(timeline);
    let file = fetch(node, &name).await?;
    let sized = file.clone();
    let size = blocking(move || sized.size()).await?;
    if size > MAX_HISTORY_BYTES {
        return Err(unusable(&name, "it is too large for a history file"));
    }
    let content = read(&file, 0, size).await?;
    let history = History::parse(timeline, &content).map_err(|e| unusable(&name, &e.message))?;
    if history.divergence(newest) != newest.end_of(timeline).map(|fork| fork.at) {
        return Err(unusable(&name, "it is not the upstream's history"));
    }
    Ok(content)
}

async fn read(file: &OpenFile, offset: u64, len: u64) -> PgResult<Vec<u8>> {
    let (file, mut bytes) = (file.clone(), vec![0; len as usize]);
    Ok(blocking(move || file.read_exact_at(&mut bytes, offset).map(|()| bytes)).await?)
}

/// WAL that continues the log, on its way through the checks.
struct Quarantine {
    parser: Parser,
    /// From the end of the log up to the parser's position.
    held: Vec<u8>,
}

impl Quarantine {
    /// Reads enough of the log, which is flushed, to check the record that its end lies in.
    async fn after(log: &Log) -> PgResult<Quarantine> {
        let (flushed, layout, mut reader) = (log.flushed(), log.layout(), log.reader());
        let from = layout.segment_size.start(flushed.record_end);
        let mut parser = Parser::new(layout, from.max(log.oldest()));
        while parser.position() < flushed.lsn {
            let chunk = reader.read(parser.position(), flushed.lsn, CHUNK_BYTES as usize);
            let mut input = &chunk.await?.bytes[..];
            while parser.next(&mut input)?.is_some() {}
        }
        let held = Vec::new();
        Ok(Quarantine { parser, held })
    }

    /// Takes the next bytes, and returns those that have now passed.
    fn pass(&mut self, mut bytes: &[u8]) -> PgResult<Vec<u8>> {
        self.held.extend_from_slice(bytes);
        let mut checked = None;
        while let Some(record) = self.parser.next(&mut bytes)? {
            checked = Some(record.end);
        }
        let Some(checked) = checked else {
            return Ok(Vec::new());
        };
        let unchecked = self.parser.position().since(checked) as usize;
        let rest = self.held.split_off(self.held.len() - unchecked);
        Ok(std::mem::replace(&mut self.held, rest))
    }
}

impl Receiver {
    /// Stores what the archive has of the present timeline. Returns why it got no further, unless
    /// it reached the timeline's end. If it stored anything, `candidate` is of no further use.
    /// Cancel-safe.
    pub(super) async fn fill_gap(
        &mut self,
        candidate: &mut Candidate,
    ) -> Result<Option<PgError>, Obstacle> {
        let (node, history) = (self.node.clone(), candidate.remote.history.clone());
        let ((timeline, start), size) = (self.position(), node.log.layout().segment_size);
        let fork = history.end_of(timeline).map_or(Lsn::MAX, |fork| fork.at);
        (self.upstream).update(|link| link.upstream_end = candidate.remote.end);
        let mut quarantine = Quarantine::after(&node.log).await?;
        let mut at = start;
        while at < fork {
            // A segment with a fork is archived whole under the new timeline, and perhaps only so.
            let newest = history.timeline_at(size.end(at).saturating_sub(1));
            let mut name = size.file_name(newest, at);
            let mut fetched = fetch(&node, &name).await;
            if fetched.is_err() && newest != timeline {
                name = size.file_name(timeline, at);
                fetched = fetch(&node, &name).await.or(fetched);
            }
            let file = match fetched {
                Ok(file) => file,
                Err(error) => {
                    let rest = self.complete_record(candidate, &mut quarantine);
                    in_time(&node.settings.get(), rest).await?;
                    return Ok(Some(error));
                }
            };
            let (before, upto) = (self.ingest.end(), size.end(at).min(fork));
            if let Err(error) = self.take_file(&file, &mut quarantine, upto).await {
                return Ok(Some(unusable(&name, &error.message)));
            }
            if self.ingest.end() > before {
                tracing::info!("restored {name} from the archive");
            }
            at = upto;
        }
        // A timeline can end in a record that was never finished.
        self.store_restored(&quarantine.held).await?;
        Ok(None)
    }

    /// Passes a segment through `quarantine`, from that one's position to `upto`.
    async fn take_file(
        &mut self,
        file: &OpenFile,
        quarantine: &mut Quarantine,
        upto: Lsn,
    ) -> PgResult<()> {
        let (size, sized) = (self.node.log.layout().segment_size, file.clone());
        let found = blocking(move || sized.size()).await?;
        if found != size.bytes() {
            let message = format!("it has {found} bytes, and a segment has {}", size.bytes());
            return Err(PgError::new(SqlState::DATA_CORRUPTED, message));
        }
        let (mut reader, resume) = (self.node.log.reader(), quarantine.parser.position());
        let mut at = size.start(resume);
        while at < resume {
            let ours = reader.read(at, resume, CHUNK_BYTES as usize).await?.bytes;
            if ours != read(file, size.offset(at), ours.len() as u64).await? {
                let message = format!("its WAL before {resume} is not the relay's");
                return Err(PgError::new(SqlState::DATA_CORRUPTED, message));
            }
            at += ours.len() as u64;
        }
        while at < upto {
            let bytes = read(file, size.offset(at), upto.since(at).min(CHUNK_BYTES)).await?;
            self.store_restored(&quarantine.pass(&bytes)?).await?;
            at += bytes.len() as u64;
        }
        Ok(())
    }

    /// Streams until what `quarantine` holds has passed, unless the upstream lacks that WAL too.
    async fn complete_record(
        &mut self,
        candidate: &mut Candidate,
        quarantine: &mut Quarantine,
    ) -> Result<(), Obstacle> {
        let (from, timeline) = (quarantine.parser.position(), self.position().0);
        if quarantine.held.is_empty() || !candidate.start(None, from, timeline).await? {
            return Ok(());
        }
        while self.ingest.end() < from {
            let frame = match candidate.client.reply().await {
                Ok(frame) if frame.tag == b'd' => frame,
                Ok(frame) => return Err(unexpected(&frame).into()),
                Err(error) if error.code == SqlState::UNDEFINED_FILE => {
                    candidate.recover(error).await;
                    return Ok(());
                }
                Err(error) => return Err(error.into()),
            };
            if let Streamed::Data { data, .. } = Streamed::parse(&frame.body)? {
                let passed = quarantine.pass(data).map_err(|error| {
                    let message = format!(
                        "its WAL does not continue what restore_command fetched: {}",
                        error.message
                    );
                    Obstacle::refusal(message, "Check the archive's last segment before there.")
                })?;
                self.store_restored(&passed).await?;
            }
        }
        Ok(())
    }

    async fn store_restored(&mut self, bytes: &[u8]) -> PgResult<()> {
        for chunk in bytes.chunks(CHUNK_BYTES as usize) {
            self.ingest.append(self.ingest.end(), chunk).await?;
            self.ingest.flush_in_background();
            self.upstream.update(|link| {
                link.received = self.ingest.end();
                if link.state != LinkState::Restoring {
                    let message = "filling a gap in the WAL with restore_command";
                    link.error = Some(PgError::new(SqlState::CANNOT_CONNECT_NOW, message));
                    (link.state, link.streams) = (LinkState::Restoring, link.streams + 1);
                }
            });
        }
        Ok(())
    }
}
