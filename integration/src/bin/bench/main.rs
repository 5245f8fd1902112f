//! Measures walrelay beside PostgreSQL 18. docs/benchmarks.md describes the method.

mod archive;
mod backlog;
mod chart;
mod consumers;
mod filters;
mod large;
mod live;
mod machine;
mod polling;
mod primary;
mod relay;
mod results;
mod schemas;
mod server;
mod twins;

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use results::Results;

pub struct Options {
    pub runs: u64,
    /// The length of one timed load.
    pub seconds: u64,
    /// Multiplies the data of the workloads that have a size.
    pub scale: f64,
    /// The sides that a relay is not compared with.
    left_out: Vec<&'static str>,
    chart: PathBuf,
}

impl Options {
    pub fn scaled(&self, size: u64) -> u64 {
        ((size as f64 * self.scale) as u64).max(1)
    }

    pub fn runs_side(&self, side: &str) -> bool {
        !self.left_out.contains(&side)
    }
}

pub struct Workload {
    pub name: &'static str,
    pub title: &'static str,
    pub run: fn(&Options, &mut Results),
}

const GROUPS: [(&str, &[Workload]); 7] = [
    ("primary", primary::WORKLOADS),
    ("relay", relay::WORKLOADS),
    ("schemas", schemas::WORKLOADS),
    ("large", large::WORKLOADS),
    ("filters", filters::WORKLOADS),
    ("archive", archive::WORKLOADS),
    ("twins", twins::WORKLOADS),
];

const USAGE: &str = "\
Usage: integration/bench [OPTION]... [GROUP | WORKLOAD]...     (default: all workloads)

  --runs N       runs of each side, of which the median counts (3)
  --seconds N    length of one timed load (4)
  --scale X      multiplies the size of stored data (1)
  --no-standby   leaves the standby out of the relay's workloads
  --no-direct    the same for PostgreSQL's own senders, except in latency
  --chart FILE   where to draw the results (target/bench.svg)

The table goes to standard output, as Markdown. Data lives under TMPDIR.";

fn help() {
    println!("{USAGE}");
    for (group, workloads) in GROUPS {
        println!("\n{group}");
        for Workload { name, title, .. } in workloads {
            println!("  {name:<14} {title}");
        }
    }
}

fn named(name: &str) -> impl Iterator<Item = &'static Workload> {
    GROUPS.into_iter().flat_map(move |(group, workloads)| {
        workloads
            .iter()
            .filter(move |workload| [group, workload.name].contains(&name))
    })
}

fn main() -> anyhow::Result<()> {
    let mut options = Options {
        runs: 3,
        seconds: 4,
        scale: 1.0,
        left_out: Vec::new(),
        chart: "target/bench.svg".into(),
    };
    let mut chosen = Vec::new();
    let mut args = std::env::args().skip(1);
    while let Some(arg) = args.next() {
        let mut value = || args.next().with_context(|| format!("{arg} needs a value"));
        match arg.as_str() {
            "--runs" => options.runs = value()?.parse().context("--runs")?,
            "--seconds" => options.seconds = value()?.parse().context("--seconds")?,
            "--scale" => options.scale = value()?.parse().context("--scale")?,
            "--no-standby" => options.left_out.push(server::STANDBY),
            "--no-direct" => options.left_out.push(server::POSTGRES),
            "--chart" => options.chart = value()?.into(),
            "--help" | "-h" => {
                help();
                return Ok(());
            }
            name if named(name).count() > 0 => chosen.extend(named(name)),
            _ => bail!("{arg} is neither an option nor a workload: see --help"),
        }
    }
    let positive = options.runs > 0 && options.seconds > 0 && options.scale > 0.0;
    ensure!(positive, "--runs, --seconds and --scale must be above zero");
    if chosen.is_empty() {
        chosen.extend(GROUPS.iter().flat_map(|(_, workloads)| *workloads));
    }
    walrelay_integration::raise_file_limit();

    let Options {
        runs,
        seconds,
        scale,
        ..
    } = options;
    let caption = format!(
        "{}. Median (least to most) of {runs} runs; {seconds} s loads, scale {scale}.",
        machine::describe()
    );
    println!("{caption}\n\n{}", results::TABLE_HEAD);
    let mut all = Vec::new();
    for workload in chosen {
        eprintln!("{}: {}", workload.name, workload.title);
        let mut results = Results::new(workload);
        (workload.run)(&options, &mut results);
        print!("{}", results.table());
        all.push(results);
    }
    let chart = &options.chart;
    std::fs::create_dir_all(chart.parent().unwrap_or(chart))
        .and_then(|()| std::fs::write(chart, chart::draw(&caption, &all)))
        .with_context(|| format!("could not write {}", chart.display()))?;
    eprintln!("chart: {}", chart.display());
    Ok(())
}
