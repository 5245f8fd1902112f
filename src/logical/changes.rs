//! `pg_logical_slot_get_changes` and its kin.

use std::sync::Arc;

use std::time::Duration;

use bytes::Bytes;
use walrelay_values::{CharMap, Encoding};
use walrelay_wire::replication::{PluginOption, check_options};
use walrelay_wire::{Lsn, PgError, PgResult, SqlState, Xid};

use super::{Consumer, Delivered, Logical, Reading, require_database};
use crate::backend::Backend;
use crate::output::{Framing, Part};
use crate::settings::SessionSettings;

pub struct ChangesRequest {
    pub slot: String,
    /// Only transactions whose commit records start before this.
    pub upto_lsn: Option<Lsn>,
    /// No transaction is begun once there are this many rows.
    pub upto_nchanges: Option<u64>,
    pub options: Vec<PluginOption>,
    /// Whether the function returns `bytea`.
    pub binary: bool,
    /// Whether the caller is a `get` function, which goes on to [`Changes::consume`].
    pub consume: bool,
}

pub struct Changes {
    consumer: Consumer,
    /// For rows of text, the encoding that the client was told it has, and the maps to that.
    text: Option<(Encoding, Vec<Arc<CharMap>>)>,
    before: Lsn,
    /// Where the rows end, once all have been returned.
    end: Option<Lsn>,
    /// How many more rows are wanted.
    wanted: u64,
    /// `upstream_wait_timeout`
    patience: Duration,
    /// The plugin's warnings so far, for the caller to take.
    pub warnings: Vec<PgError>,
}

impl Logical {
    pub async fn changes(
        &self,
        request: ChangesRequest,
        backend: &Backend,
        session: &SessionSettings,
    ) -> PgResult<Changes> {
        let database = require_database(backend.client.database.as_deref())?;
        check_options(&request.options)?;
        self.admit(&request.slot, Lsn::INVALID, backend).await?;
        // A missing slot is reported before the upstream is asked anything.
        drop(self.acquire(&request.slot, Some(database), backend.pid)?);
        let before = match request.upto_lsn.and_then(Lsn::valid) {
            Some(upto) if upto <= self.0.log.flushed().record_end => upto,
            upto => (self.catch_up_with_upstream(database).await).min(upto.unwrap_or(Lsn::MAX)),
        };
        let reading = Reading {
            slot: &request.slot,
            options: request.options,
            framing: Framing::Rows,
            from: Lsn::INVALID,
            before,
        };
        let consumer = self.read(reading, backend, session).await?;
        if consumer.binary && !request.binary {
            let (verb, plugin) = (
                if request.consume { "get" } else { "peek" },
                &consumer.plugin,
            );
            let message = format!(
                "logical decoding output plugin \"{plugin}\" produces binary output, but function \
                 \"pg_logical_slot_{verb}_changes(name,pg_lsn,integer,text[])\" expects textual data"
            );
            return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        let mut text = None;
        if !request.binary {
            let client = Encoding::from_name(&session.show("client_encoding")?.1)?;
            let encodings = (consumer.settings.server_encoding(), client);
            text = Some(match &self.0.learned {
                Some(learned) => (client, learned.maps(database, encodings).await?),
                None => (client, Vec::new()),
            });
        }
        self.0.decoder.catch_up(before).await?;
        if request.consume {
            consumer.slot.note_consumer();
        }
        Ok(Changes {
            consumer,
            text,
            before,
            end: None,
            patience: self.0.settings.get().upstream_wait_timeout,
            warnings: Vec::new(),
            wanted: request
                .upto_nchanges
                .filter(|&rows| rows > 0)
                .unwrap_or(u64::MAX),
        })
    }
}

impl Changes {
    /// A bounded batch of rows, or `None` at the end.
    pub async fn next(&mut self) -> PgResult<Option<Vec<(Lsn, Xid, Bytes)>>> {
        if self.end.is_some() {
            return Ok(None);
        }
        self.consumer.stream.limit_messages(self.wanted);
        let mut rows = Vec::new();
        let delivered = loop {
            let delivered = self.consumer.deliver(|part| match part {
                Part::Messages(mut framed) => {
                    rows.extend(std::iter::from_fn(|| Framing::split_row(&mut framed)));
                }
                Part::Warning(warning) => self.warnings.push(warning.clone()),
            });
            match delivered.await? {
                Delivered::Waiting => self.wait().await?,
                delivered => break delivered,
            }
        };
        if let Delivered::Messages(count) = delivered {
            self.wanted = self.wanted.saturating_sub(count);
            rows.iter_mut()
                .try_for_each(|(.., text)| self.to_client(text))?;
            return Ok(Some(rows));
        }
        let finished = self.consumer.stream.passed();
        let passed = match delivered {
            _ if self.wanted == 0 => finished,
            Delivered::AtLimit => self.before,
            _ => self.before.min(self.consumer.position()),
        };
        self.end = Some(passed.max(finished));
        Ok(None)
    }

    /// Unlike a stream, a statement waits only so long for an upstream that is away.
    async fn wait(&mut self) -> PgResult<()> {
        let Some(delay) = self.consumer.delay.clone().filter(|delay| delay.has_failed) else {
            self.consumer.changed(false).await;
            return Ok(());
        };
        let hint = "The upstream stayed away for longer than \"upstream_wait_timeout\".";
        let deadline = delay.since + self.patience;
        let changed = tokio::time::timeout_at(deadline.into(), self.consumer.changed(false));
        changed.await.map_err(|_| delay.error().with_hint(hint))
    }

    /// Moves the slot past the rows, if all have been returned.
    pub fn consume(&mut self) {
        if let Some(end) = self.end {
            self.consumer.confirm(end);
        }
    }

    /// A plugin's text is in the database's encoding.
    fn to_client(&self, text: &mut Bytes) -> PgResult<()> {
        let server = self.consumer.settings.server_encoding();
        if let Some((client, maps)) = &self.text
            && *client != server
            && !text.is_ascii()
        {
            let mut converted = text.to_vec();
            server.convert(*client, maps, &mut converted, 0)?;
            *text = converted.into();
        }
        Ok(())
    }
}
