//! SQL and the query protocol, on a primary and through a relay, judged by real PostgreSQL.

mod barman;
mod caller;
mod functions;
mod limits;
mod mixed;
mod outages;
mod polling;
mod protocol;
mod psql;
mod relay;
mod rights;
mod slot_sync;
mod slot_views;
mod statements;
mod tools;
mod transcript;
mod zones;

use std::sync::LazyLock;

use walrelay_integration::*;

/// Shared by the tests that change nothing beyond their own connection, database or slots.
static POSTGRES: LazyLock<Postgres> = LazyLock::new(|| {
    Pg::V18
        .cluster()
        .set("timezone", "UTC")
        .set("max_prepared_transactions", "2")
        .start()
});
static PRIMARY: LazyLock<Walrelay> =
    LazyLock::new(|| Walrelay::primary().args(&["--pg-version", "18"]).start());
static RELAY: LazyLock<Walrelay> = LazyLock::new(|| Walrelay::relay(&POSTGRES).start());

fn new_database(server: &Endpoint, name: &str) -> Endpoint {
    server.exec(&format!("CREATE DATABASE {name}"));
    server.db(name)
}

/// Cancels `sql` once the server that runs it shows that it does.
fn assert_cancellable(connection: &mut Conn, sql: &str, runner: &Endpoint) {
    let pid = connection.value("SELECT pg_backend_pid()");
    connection.send_query(sql);
    await_active(runner, &pid);
    connection.cancel();
    connection
        .reply()
        .error
        .unwrap()
        .is("57014", "due to user request");
}

/// Waits until a connection runs a statement, as the server at `observer` sees it.
fn await_active(observer: &Endpoint, pid: &str) {
    observer.wait_value(
        &format!("SELECT state FROM pg_stat_activity WHERE pid = {pid}"),
        "active",
    );
}
