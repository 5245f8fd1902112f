//! The process: start-up, the listeners, periodic upkeep and shutdown.
//!
//! Shutdown goes in this order, so that all that was committed reaches the consumers: refuse new
//! connections and end those that write, flush the log, let senders deliver and be acknowledged
//! within `shutdown_timeout`, tell the twins, then save the slots and the durable mark, and archive
//! them.

pub mod archive;
mod connection;
mod data_dir;
mod http;
pub mod inventory;
mod listener;
mod login;
mod metrics;
pub mod roles;
mod socket_file;
mod space;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout_at};
use walrelay_wal::Layout;
use walrelay_wire::PgVersion;

use self::archive::Archiving;
pub use self::data_dir::lock as lock_data_dir;
use self::listener::Connections;
use self::roles::Roles;
use crate::audit::audit;
use crate::auth::{self, Access};
use crate::backend::Backends;
use crate::blocking::blocking;
use crate::capture::catalog::Databases;
use crate::capture::decode::Decoder;
use crate::failover::Gate;
use crate::logical::{Logical, Parts};
use crate::node::{CONCURRENT_SNAPSHOTS, Node, Phase, WalSource};
use crate::pgclient::{Conninfo, Upstream};
use crate::settings::SharedSettings;
use crate::slots::Slots;
use crate::source::receiver::Following;
use crate::source::trailing::Trailing;
use crate::stats::Stats;
use crate::storage::archive::{Archiver, Tier};
use crate::storage::disk::{Dir, DiskError};
use crate::storage::wal::{Health, Log, Primary};
use crate::syncrep::SyncRep;
use crate::twins;

/// How often slots are saved and old WAL is removed.
const TIDY_INTERVAL: Duration = Duration::from_secs(1);
/// How long connections get to send their last message, once they have been told to end.
const GOODBYE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct ServeOptions {
    pub data_dir: PathBuf,
    pub listen: SocketAddr,
    pub metrics_listen: SocketAddr,
    pub upstream: Option<String>,
    pub peers: Vec<String>,
    pub pg_version: Option<PgVersion>,
    pub trust: bool,
    pub settings: SharedSettings,
}

/// What the start-up banner shows once the server accepts connections.
#[derive(Clone, Copy, Debug)]
pub struct Ready {
    pub listen: SocketAddr,
    pub metrics_listen: SocketAddr,
    pub layout: Layout,
    pub relay: bool,
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn new() -> io::Result<StopSignals> {
        Ok(StopSignals {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn requested(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

/// Runs until SIGTERM or SIGINT, or until the log fails.
pub async fn serve(options: ServeOptions, on_ready: impl FnOnce(Ready)) -> anyhow::Result<()> {
    let (mut stop, mut hangup) = (StopSignals::new()?, signal(SignalKind::hangup())?);

    // The command line is checked first, so that a mistake in it leaves no directory behind.
    let conninfo = options.upstream.as_deref().map(Conninfo::parse).transpose();
    let upstream = conninfo.context("--upstream")?.map(Upstream::new);
    let peers = (upstream.as_ref()).map(|own| twins::parse_peers(&options.peers, own.conninfo()));
    let peers = peers.transpose().context("--peer")?;
    let mode = (upstream.as_ref()).map_or(auth::Mode::Primary, Upstream::access_mode);
    let access = Access::new(options.settings.clone(), options.trust, mode)?;
    access.check_listen(options.listen)?;
    let clients = listener::bind(options.listen, "--listen")?;
    let metrics = listener::bind(options.metrics_listen, "--metrics-listen")?;
    let _lock = data_dir::lock(&options.data_dir)?;
    let (metrics_listen, opened) = (metrics.local_addr()?, Arc::new(OnceLock::new()));
    tokio::spawn(http::serve(metrics, opened.clone()));
    let initial = options.settings.get();
    let (local, _sockets) = socket_file::bind_all(&initial, clients.local_addr()?.port()).await?;
    let (url, instance) = (
        initial.archive_url.as_ref(),
        initial.archive_instance_credentials,
    );
    let tier = crate::storage::archive::open(&options.data_dir, url, instance)?;
    let dir = (tier.as_ref()).map_or_else(|| Dir::os(&options.data_dir), Tier::dir);
    match &upstream {
        None => data_dir::prepare_primary(&dir, options.pg_version, &options.settings.get())?,
        Some(upstream) => tokio::select! {
            prepared = data_dir::prepare_relay(&dir, upstream, &options.settings) => prepared?,
            () = stop.requested() => return Ok(()),
        },
    }
    let archived = tier.as_ref().filter(|_| url.is_some());
    let (node, archiver) = open(dir, options.settings, access, upstream.clone(), archived).await?;
    let archiving = (tier.clone()).map(|tier| Archiving::start(node.clone(), tier, archiver));
    let archiving = archiving.transpose()?;
    if let Some((tier, upstream)) = tier.zip(upstream.clone()) {
        let node = node.clone();
        tokio::spawn(
            Trailing {
                node,
                upstream,
                tier,
            }
            .run(),
        );
    }
    let roles = Roles::start(&node)?;
    if let Some(peers) = peers {
        twins::start(&node, peers, clients.local_addr()?.port()).await;
    }
    let following = upstream.map(|upstream| Following::start(node.clone(), upstream));
    let following = following
        .transpose()
        .context("could not start the receiver")?;
    opened.get_or_init(|| node.clone());

    let ready = Ready {
        listen: clients.local_addr()?,
        metrics_listen,
        layout: node.log.layout(),
        relay: node.upstream().is_some(),
    };
    let connections = Connections::accept(clients, node.clone(), roles);
    connections.accept_local(local);
    let upkeep = [
        tokio::spawn(keep_up(node.clone())),
        tokio::spawn(space::keep_room(node.clone())),
    ];
    audit!(None, "started", settings = ?initial.unlike_defaults());
    tracing::info!(
        mode = %node.log.mode(),
        lsn = %node.log.flushed().lsn,
        listen = %ready.listen,
        metrics = %ready.metrics_listen,
        "ready to accept connections"
    );
    on_ready(ready);

    loop {
        tokio::select! {
            () = stop.requested() => break,
            _ = hangup.recv() => {
                audit!(None, "asked for a reload", signal = "SIGHUP");
                node.reload().await;
            }
            error = failure(&node.log) => {
                return Err(error).context("stopping, since the log cannot be trusted until it has been recovered");
            }
        }
    }
    node.phase.send_replace(Phase::Closing);
    tracing::info!("shutting down");
    if let Some(following) = following {
        following.stop().await;
    }
    tokio::select! {
        () = drain(&node, &connections) => {}
        () = stop.requested() => tracing::info!("no longer waiting for consumers"),
    }
    node.slots.twins().hand_over().await;
    connections.end_all(Instant::now() + GOODBYE_TIMEOUT).await;
    upkeep.iter().for_each(|task| task.abort());
    close(&node).await?;
    if let Some(archiving) = archiving {
        archiving.finish(node.settings.get().shutdown_timeout).await;
    }
    tracing::info!(lsn = %node.log.flushed().lsn, "shut down");
    Ok(())
}

async fn open(
    dir: Dir,
    settings: SharedSettings,
    access: Access,
    upstream: Option<Upstream>,
    archived: Option<&Tier>,
) -> anyhow::Result<(Arc<Node>, Option<Archiver>)> {
    let (stats, backends) = (Stats::default(), Backends::default());
    inventory::check(&dir)?;
    let log = Log::open(&dir, settings.clone(), stats.clone())?;
    // Made before anything that removes files, since those must be archived first.
    let archiver = archived.map(|tier| getrandom::u64().map(|id| Archiver::new(tier, &log, id)));
    let archiver = archiver.transpose()?;
    match inventory::complete(&dir, &log) {
        // On a full disk, a directory from an earlier release starts without its new files. A later
        // start adds them.
        Err(error) if error.is_full() && dir.has(crate::capture::decode::STATE_FILE)? => {}
        completed => completed?,
    }
    let slots = Slots::open(
        &dir,
        log.clone(),
        settings.clone(),
        stats.clone(),
        backends.clone(),
    )?;
    let gate = Gate::recover(&dir, &log, &slots, &settings.get())?;
    let source = match upstream.clone() {
        Some(upstream) => WalSource::Relay(upstream),
        None => WalSource::Primary {
            databases: Databases::open(&dir)?,
            primary: Primary::new(log.clone()),
        },
    };
    // A full disk does not stop the start, because consumers must read in order to free room.
    if let Err(crate::storage::wal::FlushError::Failed(error)) = log.flush_now() {
        return Err(error.into());
    }
    log.start().context("could not start the WAL writer")?;
    let syncrep = SyncRep::start(settings.clone(), stats.clone());
    let decoder = Decoder::start(
        &dir,
        log.clone(),
        settings.clone(),
        stats.clone(),
        gate.subscribe(),
        upstream,
    )?;
    let logical = Logical::start(Parts {
        dir: dir.clone(),
        log: log.clone(),
        settings: settings.clone(),
        stats: stats.clone(),
        slots: slots.clone(),
        decoder,
        source: source.clone(),
        quorum: syncrep.subscribe_quorum(),
    });
    let node = Arc::new(Node {
        gate,
        logical,
        syncrep,
        phase: watch::Sender::new(Phase::Running),
        started: SystemTime::now().into(),
        snapshot_turns: Arc::new(Semaphore::new(CONCURRENT_SNAPSHOTS)),
        dir,
        settings,
        stats,
        backends,
        access,
        log,
        source,
        slots,
    });
    Ok((node, archiver))
}

async fn failure(log: &Log) -> DiskError {
    let mut health = log.health();
    loop {
        if let Health::Failed(error) = &*health.borrow_and_update() {
            return error.clone();
        }
        // `log` holds the sending side, so the wait cannot fail.
        let _ = health.changed().await;
    }
}

async fn keep_up(node: Arc<Node>) {
    let (mut checkpointed, mut failing) = (Instant::now(), false);
    loop {
        sleep(TIDY_INTERVAL).await;
        let mut result = node.tidy().await;
        if result.is_ok() && checkpointed.elapsed() >= node.settings.get().checkpoint_timeout {
            checkpointed = Instant::now();
            result = node.save_state().await;
        }
        match &result {
            Err(error) if !failing => {
                tracing::error!("could not save the state or remove old WAL: {error}")
            }
            Ok(()) if failing => tracing::info!("the state is being saved again"),
            _ => {}
        }
        failing = result.is_err();
    }
}

/// Ends the writers, then gives the consumers a bounded time to take the whole log.
async fn drain(node: &Node, connections: &Connections) {
    let deadline = Instant::now() + node.settings.get().shutdown_timeout;
    let delivered = timeout_at(deadline, async {
        connections
            .end_writers(deadline.min(Instant::now() + GOODBYE_TIMEOUT))
            .await;
        node.log.flush(node.log.end()).await;
        node.phase.send_replace(Phase::Draining);
        connections.ended().await;
    });
    if delivered.await.is_err() {
        let waiting = node.stats.senders().len();
        tracing::warn!(
            waiting,
            "shutdown_timeout passed before every consumer had acknowledged the whole log"
        );
    }
}

async fn close(node: &Node) -> anyhow::Result<()> {
    node.logical.decoder().stop().await;
    let (log, slots) = (node.log.clone(), node.slots.clone());
    let closed = blocking(move || match log.stop() {
        // What could not be written was never acknowledged as durable.
        Err(error) if error.is_full() => {
            tracing::warn!("the last WAL could not be flushed: {error}");
            slots.save_now()
        }
        stopped => slots.save_now().and(stopped),
    });
    closed.await.context("could not shut down cleanly")
}
