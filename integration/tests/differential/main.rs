//! A relay's test_decoding output against PostgreSQL's own, on every version.

mod changes;
mod crashes;
mod ddl;
mod elsewhere;
mod limits;
mod mixes;
mod names;
mod seeding;
mod upserts;
mod upstream_settings;
mod visibility;
mod wraparound;

use walrelay_integration::differential::{Rig, Transcript};
use walrelay_integration::*;

const CREATE_SLOT: &str =
    "CREATE_REPLICATION_SLOT first LOGICAL test_decoding (SNAPSHOT 'nothing')";

/// Defines `noise(n)`, which is `32n` characters that do not compress.
const NOISE: &str = "CREATE FUNCTION noise(int) RETURNS text IMMUTABLE LANGUAGE sql AS
    'SELECT string_agg(md5(g::text), '''') FROM generate_series(1, $1) g'";

/// Runs each line of `script` as a statement. A line that starts with `2:` runs in a second
/// session, and one that starts with `!` must fail.
fn play(upstream: &Endpoint, script: &str) {
    let mut sessions = [upstream.connect(), upstream.connect()];
    for line in script
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty())
    {
        let (session, sql) = line.strip_prefix("2:").map_or((0, line), |sql| (1, sql));
        let reply = sessions[session].query(sql.trim_start_matches('!'));
        assert_eq!(
            reply.error.is_some(),
            sql.starts_with('!'),
            "{line}: {:?}",
            reply.error
        );
    }
}

/// Compares the output for `script` on one version.
fn compare_on(pg: Pg, script: &str) -> Transcript {
    let rig = Rig::shared(pg);
    rig.upstream.exec(NOISE);
    let pair = rig.pair("test_decoding");
    play(&rig.upstream, script);
    pair.compare("\"include-timestamp\" '1'")
}

/// Compares the output for `script` on every version. It must show all of `parts`.
fn compare(script: &str, parts: &[&str]) {
    for pg in Pg::ALL {
        compare_on(pg, script).shows(parts);
    }
}

fn ensure_tablespace(upstream: &Endpoint) {
    if upstream
        .rows("SELECT FROM pg_tablespace WHERE spcname = 'other'")
        .is_empty()
    {
        upstream.exec("CREATE TABLESPACE other LOCATION ''");
    }
}

/// Waits until the relay polls for the end of older transactions.
fn await_polling(upstream: &Endpoint) {
    upstream.wait_value("SELECT count(*) FROM pg_stat_activity WHERE usename = 'relay' AND query ~ 'pg_snapshot_xmin'", "1");
}
