//! A subscription, Debezium and a standby, each of which can reach both relays, and how far each is.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tempfile::TempDir;
use walrelay_integration::*;

use crate::balancer::Balancer;
use crate::connector::{Connector, Debezium};
use crate::patroni::Cluster;
use crate::pauses::Watch;
use crate::relays::Relays;
use crate::workload::PROGRESS;
use crate::{PG, from_manual, host_list, workload};

/// Also the names of their slots.
pub const CONSUMERS: [&str; 3] = ["subscription", "debezium", "standby"];

/// Each table, with the columns that DDL leaves alone.
const COMPARED: [(&str, &[&str]); 2] = [
    ("accounts", &["id", "balance"]),
    ("ledger", &["id", "account", "note"]),
];

/// How soon a subscription or a standby connects again.
const RETRY: &str = "500ms";

/// The tables as Debezium's events rebuild them.
struct Replica {
    connector: Connector,
    /// By table and key, the values of the compared columns.
    rows: BTreeMap<(String, String), Vec<String>>,
}

impl Replica {
    fn catch_up(&mut self) {
        self.connector.read();
        for change in self.connector.changes.drain(..) {
            let Some((_, columns)) = COMPARED.iter().find(|(table, _)| *table == change.table)
            else {
                continue;
            };
            let key = (change.table.clone(), change.key["payload"].to_string());
            let text = |column: &&str| change.after()[column].to_string().replace('"', "");
            match change.operation() {
                "" => {}
                "d" => drop(self.rows.remove(&key)),
                _ => drop(self.rows.insert(key, columns.iter().map(text).collect())),
            }
        }
    }

    fn table(&self, name: &str) -> impl Iterator<Item = &Vec<String>> {
        let rows = self.rows.range((name.to_owned(), String::new())..);
        (rows.take_while(move |((table, _), _)| table == name)).map(|(_, row)| row)
    }
}

/// Asks `server` for [`PROGRESS`].
fn progress_of(server: Endpoint) -> impl FnMut() -> Option<u64> {
    let conninfo = host_list(&[server]);
    let mut client = None;
    move || {
        let connect = || postgres::Client::connect(&conninfo, postgres::NoTls).ok();
        let mut open = client.take().or_else(connect)?;
        let sum: i64 = open.query_one(PROGRESS, &[]).ok()?.get(0);
        client = Some(open);
        Some(sum as u64)
    }
}

pub struct Consumers {
    /// The database, then [`CONSUMERS`].
    watches: [Watch; 4],
    subscriber: Postgres,
    replica: Arc<Mutex<Replica>>,
    standby: Postgres,
    _rest: (Balancer, Debezium, TempDir),
}

impl Consumers {
    /// Returns once each has its first copy, and streams.
    pub fn start(cluster: &Cluster, pair: &Relays) -> Consumers {
        let balancer = Balancer::start(&pair.twins);
        let relays = pair.endpoints();
        let both = host_list(&relays);

        let debezium = Debezium::compile();
        let properties = from_manual("properties").replace("=7432", &format!("={}", balancer.port));
        let replica = Arc::new(Mutex::new(Replica {
            connector: debezium.launch("debezium", properties.lines()),
            rows: BTreeMap::new(),
        }));

        let server = PG.cluster().set("wal_retrieve_retry_interval", RETRY);
        let subscriber = server.clone().start();
        subscriber.exec(workload::TABLES);
        subscriber.exec(&format!(
            "CREATE SUBSCRIPTION subscription CONNECTION '{both}' PUBLICATION shop"
        ));
        let copying = "SELECT count(*) FROM pg_subscription_rel WHERE srsubstate <> 'r'";
        subscriber.wait_value(copying, "0");

        // The copy's settings name these files by their paths on the host that it came from.
        let files = scratch_dir();
        let file = |name: &str, content: &str| {
            fs::write(files.path().join(name), content).unwrap();
            files.path().join(name).display().to_string()
        };
        (relays[0].physical()).exec("CREATE_REPLICATION_SLOT standby PHYSICAL (RESERVE_WAL)");
        let standby = server
            .set("hba_file", &file("hba", "host all all 127.0.0.1/32 trust"))
            .set("ident_file", &file("ident", ""))
            .set("unix_socket_directories", "")
            .set("primary_conninfo", &both)
            .set("primary_slot_name", "standby")
            .standby_of(&relays[0]);

        let events = replica.clone();
        let watches = [
            Watch::start(cluster.endpoints().into_iter().map(progress_of)),
            Watch::start([progress_of((*subscriber).clone())]),
            Watch::start([move || {
                let mut replica = events.lock().unwrap();
                replica.catch_up();
                let balance = |row: &Vec<String>| row[1].parse::<u64>().unwrap();
                Some(replica.table("accounts").map(balance).sum())
            }]),
            Watch::start([progress_of((*standby).clone())]),
        ];
        for slot in CONSUMERS {
            pair.serving(slot);
        }
        Consumers {
            watches,
            subscriber,
            replica,
            standby,
            _rest: (balancer, debezium, files),
        }
    }

    /// Waits until each consumer has a transaction that has yet to commit now.
    pub fn wait_for_progress(&self) {
        let [database, consumers @ ..] = &self.watches;
        // More than can have committed since the database was last looked at.
        let wanted = database.furthest() + 20;
        for (watch, name) in consumers.iter().zip(CONSUMERS) {
            wait_until(&format!("{name} goes on"), || {
                let is_running = self.replica.lock().unwrap().connector.is_running();
                assert!(is_running, "Debezium gave up");
                watch.furthest() >= wanted
            });
        }
    }

    /// The longest that the database and each consumer stood still, since the last call.
    pub fn take_pauses(&self) -> [Duration; 4] {
        self.watches.each_ref().map(Watch::take_pause)
    }

    pub fn assert_equal_to(&self, primary: &Endpoint) {
        for (table, columns) in COMPARED {
            let select = format!("SELECT {} FROM {table}", columns.join(", "));
            let expected = sorted(primary.rows(&select));
            assert!(expected.len() >= 100);
            let of_debezium = || {
                let replica = self.replica.lock().unwrap();
                replica.table(table).map(|row| row.join("|")).collect()
            };
            let readers: [&dyn Fn() -> Vec<String>; 3] =
                [&|| self.subscriber.rows(&select), &of_debezium, &|| {
                    self.standby.rows(&select)
                }];
            for (rows, name) in readers.into_iter().zip(CONSUMERS) {
                let none = Vec::<String>::new();
                wait_eq((name, table, none.clone(), none), || {
                    let found = sorted(rows());
                    (
                        name,
                        table,
                        only(&found, &expected),
                        only(&expected, &found),
                    )
                });
            }
        }
    }
}

fn sorted(mut rows: Vec<String>) -> Vec<String> {
    rows.sort();
    rows
}

/// The first few of `rows` that `others` lacks.
fn only(rows: &[String], others: &[String]) -> Vec<String> {
    let lacking = rows.iter().filter(|row| others.binary_search(row).is_err());
    lacking.take(5).cloned().collect()
}
