//! PostgreSQL's logical replication protocol, versions 1 to 4.

mod options;

use bytes::BufMut;
use walrelay_proto::relation::Relation;
use walrelay_proto::values::OutputSettings;
use walrelay_proto::{PgError, PgResult, SqlState, Xid};

use super::Request;
use super::chunk::Out;
use super::plugin::{Message, Outcome, Plugin, RowChange, Transaction, Truncate, TwoPhase};
use crate::changelog::{Action, Stamp};
use options::Options;

/// No message defines any flag yet.
const NO_FLAGS: u8 = 0;

pub struct PgOutput {
    options: Options,
    settings: OutputSettings,
}

fn put_stamp(at: &Stamp, out: &mut Vec<u8>) {
    out.put_u64(at.start.0);
    out.put_u64(at.end.0);
    out.put_i64(at.time.0);
}

impl PgOutput {
    fn put_string(&self, text: &[u8], out: &mut Vec<u8>) -> PgResult<()> {
        let start = out.len();
        out.put_slice(text);
        self.settings.to_client(out, start)?;
        out.push(0);
        Ok(())
    }

    fn put_prepared(&self, xid: Xid, gid: &[u8], out: &mut Vec<u8>) -> PgResult<()> {
        out.put_u32(xid.0);
        self.put_string(gid, out)
    }

    /// Sends Begin or Begin Prepare, and Origin, unless that has been done. A transaction with
    /// nothing for this reader is left out, unless it is prepared.
    #[inline]
    fn ensure_begun(&self, transaction: &mut Transaction<'_>, out: &mut Out) -> PgResult<()> {
        if std::mem::replace(&mut transaction.progress.begun, true) {
            return Ok(());
        }
        let (at, message) = (transaction.at, out.message());
        if let Some(gid) = transaction.gid {
            message.push(b'b');
            put_stamp(at, message);
            self.put_prepared(transaction.xid, gid, message)?;
        } else {
            message.push(b'B');
            message.put_u64(at.start.0);
            message.put_i64(at.time.0);
            message.put_u32(transaction.xid.0);
        }
        let Some(origin) = &at.origin else {
            return out.send();
        };
        out.send_leading()?;
        if !origin.name.is_empty() {
            let message = out.message();
            message.push(b'O');
            message.put_u64(origin.lsn.0);
            self.put_string(&origin.name, message)?;
        }
        out.send()
    }
}

impl Plugin for PgOutput {
    type Table = std::convert::Infallible;

    fn start(request: &Request) -> PgResult<PgOutput> {
        Ok(PgOutput {
            options: Options::parse(&request.options)?,
            settings: request.settings.clone(),
        })
    }

    fn is_binary(&self) -> bool {
        true
    }

    fn two_phase(&self) -> TwoPhase {
        if self.options.two_phase {
            TwoPhase::Requested
        } else {
            TwoPhase::AsSlot
        }
    }

    fn skips_origin(&self, origin: u16) -> bool {
        self.options.only_local && origin != 0
    }

    fn table(&self, relation: Relation) -> PgResult<Self::Table> {
        let message = format!(
            "pgoutput cannot send table \"{}.{}\"",
            relation.namespace, relation.name
        );
        Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message))
    }

    fn check(&self, table: &Self::Table, _: Action) -> PgResult<()> {
        match *table {}
    }

    fn begin(&self, transaction: &mut Transaction<'_>, out: &mut Out) -> PgResult<()> {
        match transaction.gid {
            Some(_) => self.ensure_begun(transaction, out),
            None => Ok(()),
        }
    }

    fn row(
        &self,
        _: &mut Transaction<'_>,
        table: &Self::Table,
        _: &RowChange<'_>,
        _: &mut Out,
    ) -> PgResult<()> {
        match *table {}
    }

    fn truncate(
        &self,
        _: &mut Transaction<'_>,
        _: &Truncate<Self::Table>,
        _: &mut Out,
    ) -> PgResult<()> {
        Ok(())
    }

    fn message(
        &self,
        transaction: Option<&mut Transaction<'_>>,
        message: &Message<'_>,
        out: &mut Out,
    ) -> PgResult<()> {
        if !self.options.messages {
            return Ok(());
        }
        let transactional = transaction.is_some();
        if let Some(transaction) = transaction {
            self.ensure_begun(transaction, out)?;
        }
        let bytes = out.message();
        bytes.put_slice(&[b'M', transactional.into()]);
        bytes.put_u64(message.lsn.0);
        self.put_string(message.prefix, bytes)?;
        bytes.put_u32(message.content.len() as u32);
        bytes.put_slice(message.content);
        out.send()
    }

    fn end(&self, transaction: &mut Transaction<'_>, out: &mut Out) -> PgResult<()> {
        if let Some(gid) = transaction.gid {
            let message = out.message();
            message.put_slice(&[b'P', NO_FLAGS]);
            put_stamp(transaction.at, message);
            self.put_prepared(transaction.xid, gid, message)?;
        } else if transaction.progress.begun {
            let message = out.message();
            message.put_slice(&[b'C', NO_FLAGS]);
            put_stamp(transaction.at, message);
        }
        out.send()
    }

    fn outcome(&self, outcome: &Outcome<'_>, out: &mut Out) -> PgResult<()> {
        let (at, prepare, message) = (outcome.at, &outcome.prepared.at, out.message());
        if outcome.committed {
            message.put_slice(&[b'K', NO_FLAGS]);
            put_stamp(at, message);
        } else {
            message.put_slice(&[b'r', NO_FLAGS]);
            message.put_u64(prepare.end.0);
            message.put_u64(at.end.0);
            message.put_i64(prepare.time.0);
            message.put_i64(at.time.0);
        }
        self.put_prepared(outcome.xid, &outcome.prepared.gid, message)?;
        out.send()
    }
}
