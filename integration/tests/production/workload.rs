//! pgbench against whichever host is the primary: transactions, and DDL beside them.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use walrelay_integration::*;

use crate::{PG, host_list};

pub const TABLES: &str = "
    CREATE TABLE accounts (id int PRIMARY KEY, balance int NOT NULL);
    CREATE TABLE ledger (id uuid PRIMARY KEY, account int NOT NULL, note text, extra int);";

/// Random keys, so that a transaction which a failover lost is never written again by chance.
pub const SCHEMA: &str = "
    ALTER TABLE ledger ALTER id SET DEFAULT gen_random_uuid();
    INSERT INTO accounts SELECT g, 0 FROM generate_series(1, 100) g;
    CREATE PUBLICATION shop FOR TABLE accounts, ledger";

/// Rises by one with every transaction.
pub const PROGRESS: &str = "SELECT coalesce(sum(balance), 0) FROM accounts";

const TRANSACTION: &str = r"
\set account random(1, 100)
BEGIN;
UPDATE accounts SET balance = balance + 1 WHERE id = :account;
INSERT INTO ledger (account, note) VALUES (:account, md5(random()::text));
\if :account <= 10
DELETE FROM ledger WHERE id = (SELECT id FROM ledger WHERE account = :account LIMIT 1);
\endif
COMMIT;
";

const DDL: &str = r"
\set step random(1, 7)
\if :step = 1
ALTER TABLE ledger DROP COLUMN IF EXISTS extra;
\elif :step = 2
ALTER TABLE ledger ADD COLUMN IF NOT EXISTS extra int DEFAULT 7;
\elif :step = 3
VACUUM FULL accounts;
\elif :step = 4
CREATE TABLE IF NOT EXISTS scratch AS SELECT g FROM generate_series(1, 100) g;
\elif :step = 5
DROP TABLE IF EXISTS scratch;
\elif :step = 6
ALTER TABLE ledger ALTER note SET DEFAULT 'none';
\else
CREATE INDEX IF NOT EXISTS by_account ON ledger (account);
\endif
";

pub struct Workload {
    primaries: mpsc::Sender<Endpoint>,
    thread: JoinHandle<()>,
}

impl Workload {
    pub fn transactions(primary: Endpoint) -> Workload {
        Workload::start(primary, TRANSACTION, ["-c2", "-R40"])
    }

    pub fn ddl(primary: Endpoint) -> Workload {
        Workload::start(primary, DDL, ["-c1", "-R1"])
    }

    /// pgbench ends when it loses its server, and is then started again, as an application would be.
    fn start(mut primary: Endpoint, script: &'static str, pace: [&'static str; 2]) -> Workload {
        let (primaries, news) = mpsc::channel();
        let thread = thread::spawn(move || {
            let start = |primary: &Endpoint| {
                let conninfo = host_list(std::slice::from_ref(primary));
                Pgbench::start(
                    PG,
                    primary,
                    script,
                    &[pace[0], pace[1], "-T36000", &conninfo],
                )
            };
            let mut pgbench = start(&primary);
            loop {
                let has_moved = match news.recv_timeout(Duration::from_millis(500)) {
                    Ok(new) => std::mem::replace(&mut primary, new).port != primary.port,
                    Err(RecvTimeoutError::Timeout) => false,
                    Err(RecvTimeoutError::Disconnected) => return,
                };
                if has_moved || !pgbench.process.is_running() {
                    pgbench = start(&primary);
                }
            }
        });
        Workload { primaries, thread }
    }

    pub fn move_to(&self, primary: Endpoint) {
        self.primaries.send(primary).unwrap();
    }

    /// Returns once no transaction can still commit.
    pub fn stop_all(workloads: [Workload; 2], primary: &Endpoint) {
        for workload in workloads {
            drop(workload.primaries);
            workload.thread.join().unwrap();
        }
        let clients = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'";
        primary.wait_value(clients, "0");
    }
}
