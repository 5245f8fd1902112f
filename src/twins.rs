//! Twins: relays of one upstream that mirror each other's permanent slots.
//!
//! Each twin receives and decodes the WAL for itself, so they exchange only the states of their
//! slots. This module has the connections for that. `slots::merge` has the rules, and
//! `logical::mirrors` makes a mirror ready. A link carries slots both ways, so one `--peer` between
//! two relays is enough.

mod ledger;
mod link;
mod protocol;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use walrelay_wire::{Frame, PgError, PgResult, Request, Severity, SqlState, reply};

pub use self::ledger::Heard;
use self::link::{LINK_TIMEOUT, Socket, converse, hello, silent};
use self::protocol::{COMMAND, MAX_MESSAGE_BYTES};
pub use self::protocol::{Hello, Update};
use crate::audit::audit;
use crate::auth::Identity;
use crate::backend::{Backend, ConnectionKind};
use crate::capture::catalog::ADMIN_DATABASE;
use crate::net::Connection;
use crate::node::{Node, Phase};
use crate::pgclient::{Client, ConnectOptions, Conninfo, unexpected};
use crate::slots::{Link, LinkId, refusal};

/// The pauses before a twin is called again, if it was away and if it refused.
const RETRY: Duration = Duration::from_millis(500);
const RETRY_REFUSED: Duration = Duration::from_secs(5);

/// Reads each `--peer`. An empty one, as from an empty variable or line, names no peer.
pub fn parse_peers(texts: &[String], upstream: &Conninfo) -> PgResult<Vec<Conninfo>> {
    let texts = texts
        .iter()
        .map(|text| text.trim())
        .filter(|text| !text.is_empty());
    texts.map(|text| parse_peer(text, upstream)).collect()
}

/// The relay logs in there as it does upstream, unless `text` names a user.
fn parse_peer(text: &str, upstream: &Conninfo) -> PgResult<Conninfo> {
    let defaults = [
        ("port", "7432"),
        ("user", &upstream.user),
        ("fallback_application_name", "walrelay twin"),
        ("connect_timeout", "5"),
    ];
    let conninfo = Conninfo::of_another_server(text, &defaults)?;
    match conninfo.hosts.len() {
        1 => Ok(conninfo),
        _ => Err(refusal(
            "it names several hosts: give each twin a --peer of its own",
        )),
    }
}

/// Keeps a link to each of `peers`, and the mirrors ready, for as long as the process runs.
pub async fn start(node: &Arc<Node>, peers: Vec<Conninfo>, port: u16) {
    let twins = node.slots.twins();
    twins.port.get_or_init(|| port);
    for peer in peers {
        let id = twins.add(peer.hosts[0].to_string(), false);
        tokio::spawn(keep_calling(node.clone(), peer, id));
    }
    tokio::spawn(node.logical.clone().keep_mirrors());
    // Before it follows a failover, it must know which of its slots a twin can vouch for.
    if node.gate.is_restored() {
        twins.await_introduction().await;
    }
}

async fn keep_calling(node: Arc<Node>, peer: Conninfo, id: LinkId) {
    let (twins, mut complaint) = (node.slots.twins(), None);
    let name = peer.hosts[0].to_string();
    loop {
        let call = timeout(LINK_TIMEOUT, call(&node, &peer)).await;
        let error = match call.unwrap_or_else(|_| Err(silent())) {
            // So that all twins can have the same list of peers.
            Ok((_, twin)) if twin.instance == twins.instance => {
                tracing::info!(peer = name, "this peer is the relay itself");
                return twins.remove(id);
            }
            Ok((mut client, twin)) => {
                complaint = None;
                begin(&node, id, &twin, None);
                converse(&node, Socket::Dialed(&mut client), id).await
            }
            Err(error) => error,
        };
        if complaint.as_ref() != Some(&error) {
            tracing::warn!(peer = name, "no link to the twin: {error}");
        }
        end(&node, id, &error);
        let is_away = error.code.0.starts_with(b"08") || error.code.0.starts_with(b"57");
        complaint = Some(error);
        sleep(if is_away { RETRY } else { RETRY_REFUSED }).await;
    }
}

async fn call(node: &Node, peer: &Conninfo) -> PgResult<(Client, Hello)> {
    let options = ConnectOptions {
        database: Some(ADMIN_DATABASE.to_owned()),
        ..ConnectOptions::new(ConnectionKind::Sql)
    };
    let started = async {
        let mut client = Client::connect(peer, &options).await?;
        client.send_query(COMMAND)?;
        match client.reply().await? {
            frame if frame.tag == b'W' => Ok(client),
            frame => Err(unexpected(&frame)),
        }
    };
    let mut client = started.await.map_err(|error| match error.code {
        SqlState::INVALID_CATALOG_NAME
        | SqlState::SYNTAX_ERROR
        | SqlState::FEATURE_NOT_SUPPORTED => {
            refusal("the peer is not walrelay, or is a release that has no twins")
                .with_detail(format!("It answered: {}.", error.message))
        }
        _ => error,
    })?;
    let own = hello(node);
    let twin = Socket::Dialed(&mut client).greet(&own).await?;
    own.agree(&twin)?;
    Ok((client, twin))
}

/// `caller` is the twin's connection, unless this relay made the call.
fn begin(node: &Node, id: LinkId, twin: &Hello, caller: Option<&Backend>) {
    node.slots.twins().update(id, |link| {
        audit!(caller, "linked to a twin", peer = link.name);
        link.instance = Some(twin.instance);
    });
}

fn end(node: &Node, id: LinkId, error: &PgError) {
    node.slots.twins().update(id, |link| {
        *link = Link {
            name: std::mem::take(&mut link.name),
            is_caller: link.is_caller,
            instance: link.instance,
            error: Some(error.to_string()),
            ..Link::default()
        };
    });
}

/// Whether a client's message asks to make its connection a link.
pub fn is_call(frame: &Frame, backend: &Backend) -> bool {
    backend.client.database.as_deref() == Some(ADMIN_DATABASE)
        && matches!(Request::parse(frame), Ok(Request::Query(text)) if text == COMMAND.as_bytes())
}

/// Serves a twin that has called, until its connection ends.
pub async fn answer(
    node: &Node,
    client: &mut Connection,
    backend: &Backend,
    identity: &Identity,
) -> PgError {
    let greeted = async {
        identity.require_admin("mirror replication slots")?;
        if node.upstream().is_none() {
            return Err(refusal(
                "this walrelay is a primary, and only relays have twins",
            ));
        }
        client.set_max_message_bytes(MAX_MESSAGE_BYTES);
        reply::copy_both_response(client.out());
        let own = hello(node);
        let twin = Socket::Accepted(client).greet(&own).await?;
        own.agree(&twin).map(|_| twin)
    };
    let (twins, twin) = match greeted.await {
        Ok(twin) => (node.slots.twins(), twin),
        Err(error) => return error.with_severity(Severity::Fatal),
    };
    if twin.instance == twins.instance {
        return client
            .flush()
            .await
            .err()
            .unwrap_or(crate::net::lost("it is the relay itself"));
    }
    // A twin that calls on a Unix socket is on this machine.
    let host = client.peer().ip().unwrap_or([127, 0, 0, 1].into());
    let id = twins.add(SocketAddr::new(host, twin.port).to_string(), true);
    begin(node, id, &twin, Some(backend));
    let ended = async {
        let error = backend.terminated().await;
        if *node.phase.borrow() != Phase::Running {
            twins.handed_over().await;
        }
        error
    };
    let error = tokio::select! {
        error = ended => error,
        error = converse(node, Socket::Accepted(client), id) => error,
    };
    end(node, id, &error);
    error.with_severity(Severity::Fatal)
}
