//! One running Debezium connector for PostgreSQL, and the events that it has emitted.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use walrelay_integration::*;

use crate::java::compile_java;

/// Debezium's defaults but for these, most of which only shorten its pauses.
const PROPERTIES: &str = "
    connector.class=io.debezium.connector.postgresql.PostgresConnector
    database.hostname=127.0.0.1 database.user=postgres database.dbname=postgres
    plugin.name=pgoutput slot.failover=true topic.prefix=shop
    offset.storage=org.apache.kafka.connect.storage.FileOffsetBackingStore
    signal.data.collection=public.signals incremental.snapshot.chunk.size=10
    heartbeat.interval.ms=500 offset.flush.interval.ms=200 poll.interval.ms=50
    status.update.interval.ms=500 retriable.restart.connector.wait.ms=1000
    slot.retry.delay.ms=1000 slot.max.retries=60 task.management.timeout.ms=300000";

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    /// The table's name, or for a heartbeat the topic's prefix.
    pub table: String,
    /// Both with their schemas, which show nullability and defaults.
    pub key: Value,
    pub value: Value,
}

impl Change {
    fn parse(line: &str) -> Change {
        let (topic, key, mut value): (String, Value, Value) = serde_json::from_str(line).unwrap();
        // When the connector handled it, and the last commit that it saw since it last started.
        for own in ["ts_ms", "ts_us", "ts_ns", "source/sequence"] {
            value
                .pointer_mut(&format!("/payload/{own}"))
                .map(Value::take);
        }
        let table = topic.rsplit('.').next().unwrap().to_owned();
        Change { table, key, value }
    }

    /// `r` for a row of a snapshot, or `c`, `u` or `d`. Empty for a heartbeat or a tombstone.
    pub fn operation(&self) -> &str {
        self.value["payload"]["op"].as_str().unwrap_or_default()
    }

    pub fn after(&self) -> &Value {
        &self.value["payload"]["after"]
    }
}

/// Debezium's jars, and the program that runs them.
pub struct Debezium {
    class_path: String,
    _classes: TempDir,
}

impl Debezium {
    pub fn compile() -> Debezium {
        let named = std::env::var_os("WALRELAY_DEBEZIUM").map(PathBuf::from);
        let mut places = named.into_iter().chain(installed("debezium-3.6.3"));
        let jars = places.find(|dir| dir.is_dir());
        let jars = jars.expect("Debezium is missing: run integration/install");
        let (classes, class_path) = compile_java("RunDebezium", &format!("{}/*", jars.display()));
        Debezium {
            class_path,
            _classes: classes,
        }
    }

    /// `name` is also that of its slot, its publication and its row in the table `beats`.
    pub fn start(&self, name: &'static str, server: &Endpoint) -> Connector {
        self.start_with(name, server, &[])
    }

    pub fn start_with(&self, name: &'static str, server: &Endpoint, more: &[&str]) -> Connector {
        let port = format!("database.port={}", server.port);
        let beat = format!("heartbeat.action.query=UPDATE beats SET n = n + 1 WHERE id = '{name}'");
        self.launch(
            name,
            [&*port, &*beat].into_iter().chain(more.iter().copied()),
        )
    }

    /// A connector with these properties, each as `name=value`, over the usual ones.
    pub fn launch<'p>(
        &self,
        name: &'static str,
        properties: impl IntoIterator<Item = &'p str>,
    ) -> Connector {
        let dir = scratch_dir();
        let events = dir.path().join("events");
        File::create(&events).unwrap();
        let offsets = dir.path().join("offsets");
        let process = Command::new("java")
            .args(["-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"])
            .args([
                "-Dlog4j2.level=INFO",
                "-cp",
                &self.class_path,
                "RunDebezium",
            ])
            .arg(&events)
            .args(PROPERTIES.split_whitespace())
            .args(["name", "slot.name", "publication.name"].map(|key| format!("{key}={name}")))
            .arg(format!(
                "offset.storage.file.filename={}",
                offsets.display()
            ))
            .args(properties)
            .start();
        Connector {
            name,
            changes: Vec::new(),
            process,
            events: BufReader::new(File::open(events).unwrap()),
            line: Vec::new(),
            _dir: dir,
        }
    }
}

pub struct Connector {
    pub name: &'static str,
    /// As of the last [`Connector::wait_for`] or [`Connector::read`].
    pub changes: Vec<Change>,
    process: Process,
    events: BufReader<File>,
    /// What has been written so far of the next event.
    line: Vec<u8>,
    _dir: TempDir,
}

impl Connector {
    pub fn is_running(&mut self) -> bool {
        self.process.is_running()
    }

    /// Kills it, and returns all that it has emitted.
    pub fn kill(mut self) -> Vec<Change> {
        self.process.stop(Signal::KILL);
        self.read();
        self.changes
    }

    /// Adds the events that have been emitted to `changes`.
    pub fn read(&mut self) {
        while self.events.read_until(b'\n', &mut self.line).unwrap() > 0
            && self.line.ends_with(b"\n")
        {
            let line = String::from_utf8(std::mem::take(&mut self.line)).unwrap();
            self.changes.push(Change::parse(&line));
        }
    }

    /// Returns the index of the first event from `from` on that is `wanted`. Fails if the
    /// connector gives up first.
    #[track_caller]
    pub fn wait_for(&mut self, what: &str, from: usize, wanted: impl Fn(&Change) -> bool) -> usize {
        let (what, mut found) = (format!("{what} at {}", self.name), None);
        wait_until(&what, || {
            let is_running = self.is_running();
            self.read();
            found = self.changes[from..].iter().position(&wanted);
            assert!(is_running || found.is_some(), "it gave up before {what}");
            found.is_some()
        });
        from + found.unwrap()
    }

    /// Waits for a line of its log.
    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) {
        self.process.wait_for_output(text);
    }
}
