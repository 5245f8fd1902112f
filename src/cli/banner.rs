//! What `serve` prints on standard output once it takes connections. Scripts wait for its
//! `listening on` and `metrics on`.

use std::net::SocketAddr;

use super::printable;
use crate::server::Ready;

/// An address that this machine can connect to.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip([127, 0, 0, 1].into());
    }
    address
}

/// What [`text`] begins with, for a collector that takes standard output and error together.
pub fn json(ready: &Ready) -> String {
    let line = |message| {
        let timestamp = jiff::Timestamp::now().to_string();
        let event =
            serde_json::json!({"timestamp": timestamp, "level": "INFO", "message": message});
        format!("{event}\n")
    };
    line(format!("listening on {}", ready.listen))
        + &line(format!("metrics on {}", ready.metrics_listen))
}

/// `role` is the only one that may log in, where that is known.
pub fn text(ready: &Ready, role: Option<&str>) -> String {
    let Ready {
        listen,
        metrics_listen,
        ..
    } = ready;
    let (at, metrics) = (reachable(*listen), reachable(*metrics_listen));
    let mut at = format!("-h {} -p {}", at.ip(), at.port());
    at.extend(role.map(|role| format!(" -U {}", shell_word(role))));
    let (mode, sql) = match ready.relay {
        true => ("relay", "SELECT * FROM pg_stat_wal_receiver"),
        false => (
            "primary",
            "SELECT pg_logical_emit_message(true, 'orders', 'hello')",
        ),
    };
    format!(
        "walrelay {version}, a {mode} with PostgreSQL {pg_version}'s WAL
listening on {listen}
metrics on {metrics_listen}

Try, each in a terminal of its own:
  pg_recvlogical {at} -d postgres -S demo --create-slot --start -f -
  mkdir wal && pg_receivewal {at} -D wal
  psql {at} postgres -c \"{sql}\"
  curl {metrics}/metrics

",
        version = env!("CARGO_PKG_VERSION"),
        pg_version = ready.layout.version,
    )
}

fn shell_word(text: &str) -> String {
    match text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        true => text.to_owned(),
        false => format!("'{}'", printable(text).replace('\'', r"'\''")),
    }
}
