//! Accepts clients, gives each a task, and ends those tasks at shutdown.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::either::Either;
use tokio_util::task::TaskTracker;

use super::connection;
use super::roles::Roles;
use crate::backend::{Address, ConnectionKind};
use crate::net::{Connection, Socket};
use crate::node::Node;

/// Thousands of consumers come back at once after a restart.
pub(super) const BACKLOG: u32 = 4096;
/// How many connections past the limits are accepted, so that they can be sent an error.
const SPARE_CONNECTIONS: usize = 256;
/// The pause after `accept` fails, as it does when descriptors run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(super) fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().with_context(|| format!("could not listen on {address} ({flag})"))
}

/// Sets TCP options, with keepalives that notice a vanished peer within two minutes. An idle
/// connection can hold a temporary slot or a transaction.
fn configure(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, Duration::from_secs(60))?;
    sockopt::set_tcp_keepintvl(stream, Duration::from_secs(10))?;
    Ok(sockopt::set_tcp_keepcnt(stream, 6)?)
}

type Listener = Either<TcpListener, UnixListener>;

async fn next_client(listener: &Listener) -> io::Result<(Socket, Address)> {
    Ok(match listener {
        Either::Left(tcp) => {
            let (stream, peer) = tcp.accept().await?;
            (Either::Left(stream), Address::Tcp(peer))
        }
        Either::Right(unix) => (Either::Right(unix.accept().await?.0), Address::Local),
    })
}

#[derive(Clone)]
pub(super) struct Connections {
    pub node: Arc<Node>,
    /// Only a relay has them.
    pub roles: Option<Arc<Roles>>,
    all: TaskTracker,
    /// Has a token for each connection that is logged in.
    pub logged_in: TaskTracker,
    /// Has a token for each of those that is an ordinary connection.
    pub writers: TaskTracker,
}

impl Connections {
    pub fn accept(
        listener: TcpListener,
        node: Arc<Node>,
        roles: Option<Arc<Roles>>,
    ) -> Connections {
        let connections = Connections {
            node,
            roles,
            all: TaskTracker::new(),
            logged_in: TaskTracker::new(),
            writers: TaskTracker::new(),
        };
        // A closed tracker still takes tasks. Closing only lets a wait end when there are none.
        connections.all.close();
        connections.logged_in.close();
        connections.writers.close();
        tokio::spawn(connections.clone().run(Either::Left(listener)));
        connections
    }

    pub fn accept_local(&self, listeners: Vec<UnixListener>) {
        for listener in listeners {
            tokio::spawn(self.clone().run(Either::Right(listener)));
        }
    }

    async fn run(self, listener: Listener) {
        let mut failing = false;
        loop {
            match next_client(&listener).await {
                Ok((stream, peer)) => {
                    failing = false;
                    self.admit(stream, peer);
                }
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        tracing::error!("could not accept a connection: {error}");
                    }
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }

    fn admit(&self, stream: Socket, peer: Address) {
        let (settings, stats) = (self.node.settings.get(), &self.node.stats.connections);
        stats.accepted.increment();
        let limit = settings.max_connections + settings.max_wal_senders + SPARE_CONNECTIONS;
        if self.all.len() >= limit
            || matches!(&stream, Either::Left(tcp) if configure(tcp).is_err())
        {
            return stats.refused.increment();
        }
        let client = Connection::new(stream, peer);
        let connection = connection::run(self.clone(), client);
        // A relay's receiver can send what it has just flushed.
        match self.node.upstream() {
            Some(_) => self.all.spawn(crate::inline::Pollable::new(connection)),
            None => self.all.spawn(connection),
        };
    }

    /// Ends the ordinary connections, and waits for them until `deadline`.
    pub async fn end_writers(&self, deadline: Instant) {
        let backends = self.node.backends.list().into_iter();
        backends
            .filter(|backend| backend.client.kind == ConnectionKind::Sql)
            .for_each(|backend| backend.terminate());
        // One that is stuck writing to its client appends nothing more either.
        let _ = timeout_at(deadline, self.writers.wait()).await;
    }

    /// Waits until no client is logged in. One that is still logging in does not delay shutdown.
    pub async fn ended(&self) {
        self.logged_in.wait().await;
    }

    /// Ends every connection, and waits for them until `deadline`.
    pub async fn end_all(&self, deadline: Instant) {
        self.node
            .backends
            .list()
            .iter()
            .for_each(|backend| backend.terminate());
        let _ = timeout_at(deadline, self.all.wait()).await;
    }
}
