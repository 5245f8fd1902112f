//! SQL, from its tokens to its rows, against a primary in this process.

use std::cell::RefCell;

use tempfile::TempDir;
use tokio::runtime::Runtime;
use walrelay::backend::ConnectionKind;
use walrelay::pgclient::{Client, ConnectOptions, Conninfo};
use walrelay::server::{ServeOptions, serve};

/// These rightly take for ever, fill the disk or end the connection.
const AVOIDED: [&str; 8] = [
    "generate_series",
    "repeat",
    "sleep",
    "switch",
    "terminate",
    "system",
    "database",
    "create_",
];

struct Fixture {
    runtime: &'static Runtime,
    client: Client,
    _dir: TempDir,
}

thread_local! {
    static FIXTURE: RefCell<Fixture> = RefCell::new(start());
}

fn start() -> Fixture {
    let (runtime, dir) = (
        &*Box::leak(Box::new(Runtime::new().unwrap())),
        TempDir::new().unwrap(),
    );
    let any_port = ([127, 0, 0, 1], 0).into();
    let options = ServeOptions {
        data_dir: dir.path().join("data"),
        listen: any_port,
        metrics_listen: any_port,
        upstream: None,
        peers: Vec::new(),
        pg_version: None,
        trust: false,
        settings: Default::default(),
    };
    let (listening, port) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        runtime.block_on(serve(options, |ready| {
            listening.send(ready.listen.port()).unwrap()
        }))
    });
    let conninfo = format!(
        "host=127.0.0.1 port={} user=postgres sslmode=disable",
        port.recv().unwrap()
    );
    let (conninfo, options) = (
        Conninfo::parse(&conninfo).unwrap(),
        ConnectOptions::new(ConnectionKind::Sql),
    );
    let client = runtime
        .block_on(Client::connect(&conninfo, &options))
        .unwrap();
    Fixture {
        runtime,
        client,
        _dir: dir,
    }
}

pub fn run(input: &[u8]) {
    let sql = String::from_utf8_lossy(input).replace('\0', " ");
    if AVOIDED
        .iter()
        .any(|word| sql.to_ascii_lowercase().contains(word))
    {
        return;
    }
    FIXTURE.with_borrow_mut(
        |Fixture {
             runtime, client, ..
         }| {
            runtime.block_on(async {
                let _ = client.query_each(&sql, |_| Ok(())).await;
                client
                    .query("ROLLBACK; RESET ALL")
                    .await
                    .expect("the connection survives");
            });
        },
    );
}
