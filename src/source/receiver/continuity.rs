//! Whether a server's WAL is the relay's, by comparing bytes that both have.

use walrelay_wire::SqlState;
use walrelay_wire::replication::Streamed;

use super::candidate::Candidate;
use super::plan::{Local, Obstacle, START_OVER, Span};
use crate::pgclient::unexpected;
use crate::storage::wal::Log;

pub fn local(log: &Log) -> Local {
    Local {
        layout: log.layout(),
        history: (*log.history()).clone(),
        oldest: log.oldest(),
        end: log.flushed().lsn,
    }
}

/// Refuses a server whose WAL in `span` is not ours. Returns whether that proved anything: the
/// server may have removed it, and the zeros after a segment switch are alike in every history.
pub async fn compare(log: &Log, candidate: &mut Candidate, span: Span) -> Result<bool, Obstacle> {
    let (mut at, mut telling) = (span.from, false);
    let mut reader = log.reader();
    if !candidate.start(None, span.from, span.timeline).await? {
        return Ok(false);
    }
    while at < span.to {
        let frame = match candidate.client.reply().await {
            Ok(frame) if frame.tag == b'd' => frame,
            Ok(frame) => return Err(unexpected(&frame).into()),
            Err(error) => {
                // Then the back link of the next record is the only check there is.
                let error = candidate.recover(error).await;
                let removed = error.code == SqlState::UNDEFINED_FILE;
                return if removed {
                    Ok(false)
                } else {
                    Err(error.into())
                };
            }
        };
        let Streamed::Data { mut data, .. } = Streamed::parse(&frame.body)? else {
            continue;
        };
        while !data.is_empty() && at < span.to {
            let upto = span.to.min(at + data.len() as u64);
            let ours = reader.read(at, upto, data.len()).await?.bytes;
            if let Some(offset) = ours.iter().zip(data).position(|(a, b)| a != b) {
                let message = format!(
                    "the server has a different history: its WAL at {} is not the relay's, \
                     as happens when a copy is restored without a new timeline",
                    at + offset as u64
                );
                return Err(Obstacle::refusal(message, START_OVER));
            }
            telling |= ours.iter().any(|&byte| byte != 0);
            (at, data) = (at + ours.len() as u64, &data[ours.len()..]);
        }
    }
    candidate.stop().await?;
    Ok(telling)
}
