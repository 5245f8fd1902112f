//! Base backups, which a relay passes through to its upstream as the client's own role.
//!
//! The client then streams the backup's WAL from the relay. So the relay pins its WAL before it
//! asks, and lets the client learn the start position only once it can serve from there.

use bytes::BufMut;
use walrelay_wire::{Frame, Lsn, PgError, PgResult, SqlState, TimelineId};

use super::{Sender, unsupported};
use crate::backend::ConnectionKind;
use crate::net::Connection;
use crate::node::Node;
use crate::node::outage::{UpstreamFailure, Wait, attend};
use crate::pgclient::{Client, LinkState, Row, field, parse_error, unexpected};
use crate::slots::refusal;
use crate::storage::wal::Holder;

/// The upstream connection that took a manifest, on which the incremental backup must follow.
#[derive(Default)]
pub struct Manifest(Option<Box<Client>>);

impl Sender<'_> {
    pub(super) async fn base_backup(&mut self, command: &str) -> PgResult<()> {
        let mut server = self.backup_connection("BASE_BACKUP").await?;
        let (node, client) = (self.node, &mut *self.client);
        let backup = self.backend.interruptible(async {
            let pin = node.log.pin_at_least(Lsn::INVALID, Holder::Backup);
            server.send_query(command)?;
            let description = next(&mut server, client).await?;
            let position = next(&mut server, client).await?;
            let (start, timeline) = start_position(&position)?;
            let first = node.log.layout().segment_size.start(start);
            if first < pin.lsn() {
                let oldest = pin.lsn();
                return Err(refusal(format!(
                    "the backup would start at {start}, before the relay's oldest WAL at {oldest}"
                ))
                .with_hint("Run CHECKPOINT on the primary and try again."));
            }
            pin.advance(first);
            tokio::select! {
                reached = reach(node, timeline, start) => reached?,
                error = client.closed() => return Err(error),
            }
            forward(client, description);
            forward(client, position);
            pass_answer(&mut server, client).await
        });
        let outcome = backup.await;
        if outcome.is_err() {
            // The upstream may be waiting for a checkpoint, and would not notice that we left.
            let token = server.cancel_token();
            tokio::spawn(async move { token.cancel().await });
        }
        outcome
    }

    pub(super) async fn upload_manifest(&mut self) -> PgResult<()> {
        let mut server = self.backup_connection("UPLOAD_MANIFEST").await?;
        let client = &mut *self.client;
        let upload = async {
            server.send_query("UPLOAD_MANIFEST")?;
            let invitation = next(&mut server, client).await?;
            forward(client, invitation);
            client.flush().await?;
            loop {
                let frame = client.read().await?;
                if !matches!(frame.tag, b'd' | b'c' | b'f' | b'H' | b'S') {
                    let message = "unexpected message during UPLOAD_MANIFEST";
                    return Err(PgError::fatal(SqlState::PROTOCOL_VIOLATION, message));
                }
                server.send(frame.tag, &frame.body);
                server.flush().await?;
                if matches!(frame.tag, b'c' | b'f') {
                    return pass_answer(&mut server, client).await;
                }
            }
        };
        self.backend.interruptible(upload).await?;
        self.manifest.0 = Some(server);
        Ok(())
    }

    async fn backup_connection(&mut self, command: &str) -> PgResult<Box<Client>> {
        self.identity.require_physical("take a base backup")?;
        let Some(upstream) = self.node.upstream() else {
            let detail = "A walrelay primary has WAL, but no data files.";
            return Err(unsupported(command).with_detail(detail));
        };
        if let Some(server) = self.manifest.0.take() {
            return Ok(server);
        }
        let (identity, name) = (self.identity, self.settings.application_name());
        let connect = || async {
            // Only a host that is being followed is known to have the relay's WAL.
            let mut link = upstream.subscribe();
            let settled = link.wait_for(|link| link.state.is_connected() || link.error.is_some());
            let obstacle =
                (settled.await.ok()).and_then(|link| Some((link.state, link.error.clone()?)));
            if let Some((state, cause)) = obstacle {
                let message = "cannot take a backup while the relay is not following its upstream";
                let error = refusal(message).with_detail(cause.to_string());
                return Err(match state {
                    LinkState::Connecting => UpstreamFailure::Away(error),
                    _ => UpstreamFailure::Final(error),
                });
            }
            let parameters = vec![("application_name".into(), name.into())];
            let opened =
                upstream.connect_as(identity, "", ConnectionKind::Physical, parameters, false);
            opened
                .await
                .map_err(|error| UpstreamFailure::of(error, upstream))
        };
        let wait = Wait::new(self.node, self.backend, self.settings);
        attend(self.backend, self.client, wait.connect(connect))
            .await
            .map(Box::new)
    }
}

fn start_position(frame: &Frame) -> PgResult<(Lsn, TimelineId)> {
    if frame.tag != b'D' {
        return Err(unexpected(frame));
    }
    let text = |value: Option<&[u8]>| Some(String::from_utf8_lossy(value?).into_owned());
    let row: Row = Client::values(frame)?.into_iter().map(text).collect();
    Ok((field(&row, 0)?, TimelineId(field(&row, 1)?)))
}

/// Waits until the log reaches `lsn`. Fails if the log stops advancing.
async fn reach(node: &Node, timeline: TimelineId, lsn: Lsn) -> PgResult<()> {
    let mut flushed = node.log.subscribe();
    loop {
        let now = *flushed.borrow_and_update();
        if now.timeline >= timeline && now.lsn >= lsn {
            return Ok(());
        }
        let patience = node.settings.get().wal_receiver_timeout;
        let patience = patience.unwrap_or(std::time::Duration::MAX);
        if (tokio::time::timeout(patience, flushed.changed()).await).is_err() {
            return Err(refusal(format!(
                "the backup would start at {lsn}, but the relay has received no WAL past {}",
                now.lsn
            )));
        }
    }
}

fn forward(client: &mut Connection, frame: Frame) {
    client.out().put_u8(frame.tag);
    client.out().put_u32(frame.body.len() as u32 + 4);
    client.send(frame.body);
}

/// The upstream's next message, with notices passed on meanwhile. At most one read's worth of
/// messages waits for the client.
async fn next(server: &mut Client, client: &mut Connection) -> PgResult<Frame> {
    loop {
        let frame = match server.try_read()? {
            Some(frame) => frame,
            None => {
                client.flush().await?;
                tokio::select! {
                    frame = server.read() => frame?,
                    error = client.closed() => return Err(error),
                }
            }
        };
        match frame.tag {
            b'E' => return Err(parse_error(&frame.body)),
            b'N' => forward(client, frame),
            b'S' => {}
            _ => return Ok(frame),
        }
    }
}

/// Forwards the rest of the upstream's answer, except the last CommandComplete, which the caller
/// sends.
async fn pass_answer(server: &mut Client, client: &mut Connection) -> PgResult<()> {
    let mut completion = None;
    loop {
        let frame = next(server, client).await?;
        if frame.tag == b'Z' {
            return Ok(());
        }
        if let Some(earlier) = completion.take() {
            forward(client, earlier);
        }
        match frame.tag {
            b'C' => completion = Some(frame),
            _ => forward(client, frame),
        }
    }
}
