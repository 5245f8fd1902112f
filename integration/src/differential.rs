//! Judges a relay's logical output by PostgreSQL's: a slot on each reads the same WAL, and the
//! messages and their positions must be equal byte for byte.

mod compare;
mod pair;
mod workload;

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard};

pub use compare::{Sent, Transcript};
pub use pair::Pair;
pub use workload::Workload;

use crate::{Endpoint, Pg, Postgres, PostgresBuilder, Walrelay, WalrelayBuilder};

/// The role that the relay and the readers log in as. It has no privilege but `REPLICATION`.
pub const ROLE: &str = "relay";

/// An upstream and its relay.
pub struct Rig {
    pub relay: Walrelay,
    pub upstream: Postgres,
}

impl Rig {
    pub fn start(pg: Pg) -> Rig {
        Rig::with(pg.cluster(), |relay| relay)
    }

    pub fn with(
        cluster: PostgresBuilder,
        relay: impl FnOnce(WalrelayBuilder) -> WalrelayBuilder,
    ) -> Rig {
        let cluster = cluster
            .set("wal_writer_delay", "5ms")
            .set("allow_in_place_tablespaces", "on");
        Rig::over(cluster.start(), relay)
    }

    /// A relay for an upstream that is running already.
    pub fn over(upstream: Postgres, relay: impl FnOnce(WalrelayBuilder) -> WalrelayBuilder) -> Rig {
        upstream.exec(&format!("CREATE ROLE {ROLE} LOGIN REPLICATION"));
        // Recent minor releases load only the output plugins that are listed.
        let listed =
            upstream.rows("SELECT setting FROM pg_settings WHERE name = 'output_plugin_libraries'");
        if let [plugins] = &listed[..] {
            upstream.exec(&format!(
                "ALTER ROLE {ROLE} SET output_plugin_libraries = {plugins}, wal2json"
            ));
        }
        let builder =
            Walrelay::relay(&upstream.login(ROLE, None)).set("wal_retrieve_retry_interval", "50ms");
        Rig {
            relay: relay(builder).start(),
            upstream,
        }
    }

    /// One version's rig, which the tests of a binary take turns to use. Database `postgres` is
    /// emptied of schemas and publications, and its catalog history already exists.
    pub fn shared(pg: Pg) -> Turn {
        static RIGS: [Mutex<Option<Rig>>; Pg::ALL.len()] =
            [const { Mutex::new(None) }; Pg::ALL.len()];
        let shared = &RIGS[(pg.major - Pg::V15.major) as usize];
        let mut turn = shared.lock().unwrap_or_else(|failed| {
            shared.clear_poison();
            let mut turn = failed.into_inner();
            *turn = None;
            turn
        });
        let rig = turn.get_or_insert_with(|| {
            let rig = Rig::with(pg.cluster(), |relay| {
                relay.set("logical_decoding_work_mem", "64kB")
            });
            let keeper =
                "CREATE_REPLICATION_SLOT keeper LOGICAL test_decoding (SNAPSHOT 'nothing')";
            rig.reader("postgres").logical().exec(keeper);
            rig
        });
        rig.upstream.exec(
            "DO $$ DECLARE command text; BEGIN
                FOR command IN
                    SELECT format('DROP PUBLICATION %I', pubname) FROM pg_publication
                    UNION ALL SELECT format('DROP SCHEMA %I CASCADE', nspname) FROM pg_namespace
                    WHERE nspname !~ '^(pg_|information_schema)'
                LOOP EXECUTE command; END LOOP;
            END $$;
            CREATE SCHEMA public; GRANT USAGE ON SCHEMA public TO PUBLIC",
        );
        Turn(turn)
    }

    /// The relay, as a reader of `database` connects to it.
    pub fn reader(&self, database: &str) -> Endpoint {
        self.relay.login(ROLE, None).db(database)
    }

    /// A new slot on each side, in database `postgres`.
    #[track_caller]
    pub fn pair(&self, plugin: &str) -> Pair {
        self.pair_in("postgres", plugin, false)
    }

    #[track_caller]
    pub fn pair_in(&self, database: &str, plugin: &str, two_phase: bool) -> Pair {
        let native = self.upstream.login(ROLE, None).db(database);
        Pair::create(native, self.reader(database), plugin, two_phase)
    }
}

/// The use of a shared [`Rig`]. After a failure the next test gets a new one.
pub struct Turn(MutexGuard<'static, Option<Rig>>);

impl Deref for Turn {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        self.0.as_ref().expect("a turn has a rig")
    }
}

impl DerefMut for Turn {
    fn deref_mut(&mut self) -> &mut Rig {
        self.0.as_mut().expect("a turn has a rig")
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.relay.log();
            let last: Vec<_> = log.lines().rev().take(12).collect();
            eprintln!(
                "on PostgreSQL {}, with this in the relay's log:",
                self.upstream.pg.major
            );
            last.iter().rev().for_each(|line| eprintln!("  {line}"));
        }
    }
}
