//! The servers under test, set up alike.

use std::ops::Deref;

use walrelay_integration::{Endpoint, Pg, Postgres, PostgresBuilder, Usage, Walrelay};

pub const POSTGRES: &str = "PostgreSQL 18";
pub const STANDBY: &str = "PostgreSQL 18 standby";
pub const WALRELAY: &str = "walrelay";

/// PostgreSQL's defaults on a real disk, with room for the clients and WAL segments to recycle.
pub fn cluster(senders: usize) -> PostgresBuilder {
    (Pg::V18.cluster().on_disk())
        .set("fsync", "on")
        .set("shared_buffers", "512MB")
        .set("min_wal_size", "1GB")
        .set("max_wal_senders", &senders.to_string())
        .set("max_replication_slots", &senders.to_string())
}

pub enum Server {
    Postgres(Postgres),
    Walrelay(Walrelay),
}

impl Server {
    /// The primary that `side` names, with room for `senders` if it is PostgreSQL.
    pub fn primary(side: &str, senders: usize, settings: &[(&str, &str)]) -> Server {
        if side == POSTGRES {
            let cluster = settings
                .iter()
                .fold(cluster(senders), |all, (name, value)| all.set(name, value));
            return Server::Postgres(cluster.start());
        }
        let options = Walrelay::primary().args(&["--pg-version", "18"]);
        Server::Walrelay(
            settings
                .iter()
                .fold(options, |all, (name, value)| all.set(name, value))
                .start(),
        )
    }

    pub fn pid(&mut self) -> u32 {
        match self {
            Server::Postgres(server) => server.process().pid(),
            Server::Walrelay(server) => server.process().pid(),
        }
    }

    pub fn usage(&mut self) -> Usage {
        Usage::of(self.pid())
    }

    pub fn stop(&mut self) {
        match self {
            Server::Postgres(server) => server.stop(),
            Server::Walrelay(server) => server.stop(),
        }
    }

    pub fn start(&mut self) {
        match self {
            Server::Postgres(server) => server.start(),
            Server::Walrelay(server) => server.start(),
        }
    }

    /// One of walrelay's metrics.
    pub fn metric(&self, name: &str) -> Option<f64> {
        match self {
            Server::Postgres(_) => None,
            Server::Walrelay(server) => Some(server.metrics().sum(name)),
        }
    }
}

impl Deref for Server {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        match self {
            Server::Postgres(server) => server,
            Server::Walrelay(server) => server,
        }
    }
}
