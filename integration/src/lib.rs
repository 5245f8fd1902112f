//! What the tests and benchmarks stand on: real PostgreSQL servers and clients, the walrelay
//! binary, and a protocol client that shows every message.
//!
//! Everything here panics with the cause when it fails, and waits with a deadline. Servers use
//! free loopback ports, and no process or directory outlives the test binary, however it ends.
//! None of it shares code with walrelay, so that it can judge walrelay.

mod bucket;
mod clients;
mod cluster;
mod conn;
mod cramped;
pub mod differential;
mod endpoint;
mod lsn;
mod metrics;
mod paused;
mod pg;
mod process;
mod proxy;
mod scratch;
mod stream;
mod usage;
mod wait;
mod walrelay;

pub use bucket::{Archive, Bucket};
pub use clients::{Pgbench, ReceiveWal, RecvLogical, stop_writing};
pub use cluster::{Postgres, PostgresBuilder};
pub use conn::{Conn, Message, Reply, ServerError};
pub use cramped::Cramped;
pub use endpoint::{Endpoint, catch_up, conninfo_of};
pub use lsn::Lsn;
pub use metrics::{Metrics, Sample, http_get};
pub use paused::Paused;
pub use pg::{Pg, installed};
pub use process::{Output, Process, Run, Signal};
pub use proxy::Proxy;
pub use scratch::{disk_dir, files_under, free_port, scratch_dir};
pub use stream::Event;
pub use usage::{Usage, raise_file_limit};
pub use wait::{DEADLINE, wait_eq, wait_for, wait_until};
pub use walrelay::{Walrelay, WalrelayBuilder};

/// Creates the type `opaque`, which takes any string and which walrelay cannot print: its output
/// function is meant for the planner's statistics.
pub const OPAQUE_TYPE: &str = "CREATE TYPE opaque;
    CREATE FUNCTION opaque_in(cstring) RETURNS opaque LANGUAGE internal IMMUTABLE STRICT AS 'byteain';
    CREATE FUNCTION opaque_out(opaque) RETURNS cstring LANGUAGE internal IMMUTABLE STRICT AS 'pg_mcv_list_out';
    CREATE FUNCTION opaque_send(opaque) RETURNS bytea LANGUAGE internal IMMUTABLE STRICT AS 'pg_mcv_list_send';
    CREATE TYPE opaque (INPUT = opaque_in, OUTPUT = opaque_out, SEND = opaque_send, LIKE = bytea);";

/// The number in an environment variable, which is how long runs raise a seed count or a size.
pub fn env_or(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| {
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}"))
    })
}

/// An SQL string of this many random characters, which a change log stores without compression.
pub fn noise(len: usize) -> String {
    let mut random = fastrand::Rng::new();
    let letter = |_| match random.u8(b'('..=b'~') {
        b'\\' => '!',
        byte => char::from(byte),
    };
    format!("'{}'", (0..len).map(letter).collect::<String>())
}
