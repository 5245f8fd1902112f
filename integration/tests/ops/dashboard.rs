//! The files under `grafana/`, judged by a real Prometheus.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;

use crate::*;

fn dashboard() -> Value {
    serde_json::from_str(&read("grafana/dashboards/walrelay.json")).unwrap()
}

fn items<'a>(value: &'a Value, key: &str) -> &'a [Value] {
    value[key].as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

struct Prometheus {
    port: u16,
    _process: Process,
}

impl Prometheus {
    fn scrape(servers: &[&Walrelay]) -> Prometheus {
        let target = |server: &&Walrelay| format!("127.0.0.1:{}", server.metrics_port);
        let config = serde_json::json!({
            "global": {"scrape_interval": "1s"},
            "scrape_configs": [{
                "job_name": "walrelay",
                "static_configs": [{"targets": servers.iter().map(target).collect::<Vec<_>>()}],
            }],
        });
        let (dir, port) = (servers[0].scratch(), free_port());
        std::fs::write(dir.join("prometheus.yml"), config.to_string()).unwrap();
        let mut command = Command::new("prometheus");
        command
            .current_dir(dir)
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]);
        let mut process = command
            .arg(format!("--web.listen-address=127.0.0.1:{port}"))
            .start();
        process.wait_for_output("Server is ready");
        Prometheus {
            port,
            _process: process,
        }
    }

    /// The labels of each series that has a number, with Grafana's variables set to "All".
    fn query(&self, expression: &str) -> Vec<Value> {
        let expression = expression.replace("$__rate_interval", "1m");
        let expression = expression
            .replace("$instance", ".*")
            .replace("$sender", ".*");
        let encoded: String = expression.bytes().map(|b| format!("%{b:02x}")).collect();
        let (status, body) =
            http_get(self.port, &format!("/api/v1/query?query={encoded}")).unwrap();
        assert_eq!(status, 200, "{expression}: {body}");
        let answer: Value = serde_json::from_str(&body).unwrap();
        let series = items(&answer["data"], "result").iter();
        let numbers = series.filter(|series| series["value"][1] != "NaN");
        numbers.map(|series| series["metric"].clone()).collect()
    }
}

#[test]
fn every_query_finds_data_on_a_loaded_primary_and_relay() {
    let bucket = Bucket::start();
    let primary = (bucket.archive("primary").of(Walrelay::primary()))
        .set("synchronous_standby_names", "archive")
        .set("max_slot_wal_keep_size", "1GB")
        .start();
    let postgres = Pg::V18.start();
    let relay = Walrelay::relay(&postgres)
        .set("synchronized_standby_slots", "standby")
        .start();
    let twin = Walrelay::relay(&postgres)
        .args(&["--peer", &relay.conninfo()])
        .start();
    postgres.exec("CREATE TABLE skipped ()");
    twin.exec("SELECT pg_create_logical_replication_slot('mirrored', 'pgoutput')");
    twin.exec("SELECT walrelay_skip_table('mirrored', 'skipped')");
    let prometheus = Prometheus::scrape(&[&primary, &relay, &twin]);
    primary.exec("SELECT pg_create_physical_replication_slot('archive', true)");
    let _archive = ReceiveWal::start(
        Pg::V18,
        &primary,
        "archive",
        &["--synchronous", "-Sarchive"],
    );
    let _changes = subscriber(&primary, "changes");
    let _load =
        [&*primary, &*postgres].map(|to| Pgbench::start(Pg::V18, to, COMMIT, &["-R20", "-T600"]));

    let dashboard = dashboard();
    for target in items(&dashboard, "panels")
        .iter()
        .flat_map(|panel| items(panel, "targets"))
    {
        let expression = text(&target["expr"]);
        let series = wait_for(expression, || prometheus.query(expression).pop());
        for rest in text(&target["legendFormat"]).split("{{").skip(1) {
            let (label, _) = rest.split_once("}}").unwrap();
            assert!(
                series[label].is_string(),
                "{expression} has no {label} for its legend"
            );
        }
    }
    for variable in items(&dashboard["templating"], "list") {
        if let Some(arguments) = text(&variable["query"]).strip_prefix("label_values(") {
            let (selector, label) = arguments.trim_end_matches(')').rsplit_once(", ").unwrap();
            assert!(
                prometheus.query(selector)[0][label].is_string(),
                "{arguments}"
            );
        }
    }
    let alerts = read("grafana/prometheus/alerts.yml");
    let words = alerts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for metric in words.filter(|word| word.starts_with("walrelay_")) {
        wait_for(metric, || prometheus.query(metric).pop());
    }
}

#[test]
fn every_metric_is_on_a_panel() {
    let dashboard = dashboard();
    let panels = items(&dashboard, "panels").iter();
    let targets = panels.flat_map(|panel| items(panel, "targets"));
    let queries: String = targets.map(|target| text(&target["expr"])).collect();
    let is_shown = |name: &&String| {
        let mut selectors = ["{", "_bucket{"].iter().map(|rest| format!("{name}{rest}"));
        selectors.any(|selector| queries.contains(&selector))
    };
    let rows = table_rows("docs/metrics.md", 3);
    let names: Vec<_> = rows.iter().map(|row| row[0].clone()).collect();
    let shown: Vec<_> = names.iter().filter(is_shown).cloned().collect();
    assert_same("the dashboard", &names, &shown);
}

#[test]
fn panels_have_units_and_legends_and_do_not_overlap() {
    let dashboard = dashboard();
    let (mut ids, mut cells) = (BTreeSet::new(), BTreeSet::new());
    for panel in items(&dashboard, "panels") {
        let title = text(&panel["title"]);
        assert!(ids.insert(panel["id"].as_u64().unwrap()), "{title}");
        let [x, y, w, h] = ["x", "y", "w", "h"].map(|key| panel["gridPos"][key].as_u64().unwrap());
        for cell in (x..x + w).flat_map(|x| (y..y + h).map(move |y| (x, y))) {
            assert!(cell.0 < 24 && cells.insert(cell), "{title} is out of place");
        }
        if panel["type"] == "row" {
            continue;
        }
        assert!(
            ["stat", "timeseries"].contains(&text(&panel["type"])),
            "{title}"
        );
        let unit = text(&panel["fieldConfig"]["defaults"]["unit"]);
        assert!(
            ["none", "s", "bytes", "Bps", "ops", "percentunit"].contains(&unit),
            "{title}"
        );
        assert_eq!(panel["datasource"]["uid"], "${datasource}");
        assert!(!text(&panel["description"]).is_empty() && !items(panel, "targets").is_empty());
        for target in items(panel, "targets") {
            assert!(text(&target["expr"]).contains("$instance"), "{title}");
            assert!(
                text(&target["legendFormat"]).contains("{{instance}}"),
                "{title}"
            );
        }
    }
}

#[test]
fn every_alert_passes_its_test_and_is_in_the_manual() {
    let promtool = || {
        let mut command = Command::new("promtool");
        command.current_dir(project("grafana/prometheus"));
        command
    };
    promtool().args(["check", "config", "prometheus.yml"]).ok();
    promtool().args(["test", "rules", "alerts.test.yml"]).ok();
    let (tests, manual) = (
        read("grafana/prometheus/alerts.test.yml"),
        read("docs/metrics.md"),
    );
    let rules = read("grafana/prometheus/alerts.yml");
    let names = (rules.split("- alert: ").skip(1)).map(|rule| rule.lines().next().unwrap());
    let listed = (manual.lines()).filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let listed = listed.filter(|name| name.starts_with("Walrelay"));
    assert_eq!(Vec::from_iter(names.clone()), Vec::from_iter(listed));
    for name in names {
        assert!(tests.contains(name), "{name} has no test");
    }
}
