//! A real upstream's WAL, with DDL and a failover, and a relay's data directory from before it.
//!
//! What a consumer must get is what the relay decodes from that WAL when nothing goes wrong.

use std::path::PathBuf;
use std::sync::Arc;

use walrelay::storage::wal::Ingest;
use walrelay_integration::{self as real, Endpoint, Pg, Proxy, RecvLogical, Walrelay};
use walrelay_wire::{Lsn, TimelineId};

use crate::consumer::{self, SLOT};
use crate::disk::FaultyDisk;
use crate::producer::{Producer, Timeline};
use crate::server::Server;
use crate::world::World;

pub struct Recording {
    /// Stopped, and kept for its data directory.
    relay: Walrelay,
    slot: Lsn,
    first: Timeline,
    second: Arc<Timeline>,
}

/// Rows and DDL on a table of its own, with a transaction open across a checkpoint.
fn work(server: &Endpoint, table: &str) {
    let (mut conn, mut long) = (server.connect(), server.connect());
    let insert = |rows| {
        format!(
            "INSERT INTO {table} (note) SELECT repeat(md5(i::text), 8) FROM generate_series(1, {rows}) i"
        )
    };
    long.exec(&format!(
        "BEGIN; CREATE TABLE {table}_late (i int); INSERT INTO {table}_late VALUES (1)"
    ));
    for sql in [
        format!("CREATE TABLE {table} (id serial PRIMARY KEY, note text)"),
        insert(300),
        format!("ALTER TABLE {table} ADD COLUMN added int DEFAULT 7"),
        insert(3),
        "CHECKPOINT".into(),
        format!(
            "BEGIN; ALTER TABLE {table} DROP COLUMN added; {}; ROLLBACK",
            insert(3)
        ),
        format!(
            "ALTER TABLE shared RENAME COLUMN note TO {table}; INSERT INTO shared VALUES ('x')"
        ),
        format!("ALTER TABLE shared RENAME COLUMN {table} TO note"),
        format!("UPDATE {table} SET added = id WHERE id % 50 = 0"),
    ] {
        conn.exec(&sql);
    }
    long.exec(&format!("ALTER TABLE {table}_late ADD COLUMN j text; INSERT INTO {table}_late VALUES (2, 'x'); COMMIT"));
}

fn fetch(server: &Endpoint, onto: &mut Timeline) {
    let (mut conn, from) = (server.physical(), real::Lsn(onto.end().0));
    let end = conn.flush_lsn();
    conn.start_stream(&format!("START_REPLICATION {from}"));
    onto.wal
        .extend_from_slice(&conn.read_wal(from, end)[..(end.0 - from.0) as usize]);
}

impl Recording {
    pub fn make() -> Recording {
        let cluster = Pg::V18
            .cluster()
            .initdb("--wal-segsize=1")
            .set("wal_keep_size", "1GB");
        let primary = cluster.clone().start();
        primary.exec("CREATE TABLE shared (note text)");
        let link = Proxy::to(&primary);
        let standby = cluster.standby_of(&link);
        let mut relay = Walrelay::relay(&primary).start();
        RecvLogical::new(Pg::V18, &relay, SLOT).create("test_decoding");
        relay.stop();

        work(&primary, "one");
        work(&primary, "two");
        standby.wait_value(
            &format!(
                "SELECT pg_last_wal_replay_lsn() >= '{}'",
                primary.flush_lsn()
            ),
            "t",
        );
        link.cut();
        work(&primary, "lost");
        standby.promote();
        work(&standby, "kept");

        let server = Server::open(&disk_with(relay.data_dir()).dir()).unwrap();
        let mut first = Timeline::first(server.log.oldest());
        fetch(&primary, &mut first);
        let history = standby.physical().value("TIMELINE_HISTORY 2");
        let mut second = first.fork_at(history.split('\t').nth(1).unwrap().parse().unwrap());
        fetch(&standby, &mut second);

        let slot = server.slot_positions()[SLOT].unwrap();
        for timeline in [&mut first, &mut second] {
            decode(relay.data_dir(), timeline, slot);
        }
        Recording {
            relay,
            slot,
            first,
            second: second.into(),
        }
    }

    pub fn world(&self, seed: u64, disk: &FaultyDisk) -> World {
        disk.load(&self.relay.data_dir());
        let producer = Producer::recorded(self.first.clone(), self.second.clone());
        World::new(seed, disk, producer, Some(self.slot))
    }
}

fn disk_with(directory: PathBuf) -> FaultyDisk {
    let disk = FaultyDisk::new(0, None);
    disk.load(&directory);
    disk
}

/// Fills in a timeline's deliveries, from a relay that sees no other WAL and no fault.
fn decode(directory: PathBuf, timeline: &mut Timeline, slot: Lsn) {
    let mut server = Server::open(&disk_with(directory).dir()).unwrap();
    let (log, mut ingest) = (server.log.clone(), Ingest::new(server.log.clone()));
    let append = |ingest: &mut Ingest, upto| {
        ingest
            .append_now(ingest.end(), timeline.between(ingest.end(), upto))
            .unwrap();
        log.flush_now().unwrap();
    };
    if timeline.id > TimelineId(1) {
        append(&mut ingest, timeline.fork);
        ingest
            .switch_timeline(timeline.id, timeline.history.as_bytes())
            .unwrap();
    }
    append(&mut ingest, timeline.end());
    server.decoder(consumer::catch_up).unwrap();
    timeline.deliveries = server
        .decoder(|engine| consumer::deliveries(engine, slot))
        .unwrap();
    let with_rows = timeline
        .deliveries
        .iter()
        .filter(|delivery| delivery.checksum != 0);
    assert_eq!(with_rows.count(), 3 * 5);
}
