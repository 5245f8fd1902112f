//! Scraping and reading Prometheus's text format.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use crate::DEADLINE;

/// The status and body of a GET on a loopback port.
pub fn http_get(port: u16, path: &str) -> io::Result<(u16, String)> {
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    socket.set_read_timeout(Some(DEADLINE))?;
    socket.write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes())?;
    let mut answer = String::new();
    socket.read_to_string(&mut answer)?;
    let parsed = answer
        .split_once("\r\n\r\n")
        .and_then(|(head, body)| Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned())));
    parsed.ok_or_else(|| io::Error::other(format!("not an HTTP answer: {answer:?}")))
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

impl Sample {
    fn parse(line: &str) -> Option<Sample> {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, mut rest) = series.split_once('{').unwrap_or((series, "}"));
        let mut labels = BTreeMap::new();
        while rest != "}" {
            let (label, quoted) = rest.split_once("=\"")?;
            let (mut text, mut chars) = (String::new(), quoted.chars());
            loop {
                match chars.next()? {
                    '"' => break,
                    '\\' => text.push(chars.next().map(|c| if c == 'n' { '\n' } else { c })?),
                    c => text.push(c),
                }
            }
            labels.insert(label.to_owned(), text);
            rest = chars.as_str().trim_start_matches(',');
        }
        Some(Sample {
            name: name.into(),
            labels,
            value: value.parse().ok()?,
        })
    }
}

#[derive(Clone, Debug)]
pub struct Metrics {
    pub text: String,
    pub samples: Vec<Sample>,
}

impl Metrics {
    pub fn parse(text: String) -> Metrics {
        let samples = (text.lines())
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .map(|line| Sample::parse(line).unwrap_or_else(|| panic!("not a sample: {line:?}")))
            .collect();
        Metrics { text, samples }
    }

    /// The sum of the series of `name` that have these labels, or `None` if there are none.
    pub fn get(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let has = |sample: &Sample, &(label, value): &(&str, &str)| {
            sample.labels.get(label).is_some_and(|found| found == value)
        };
        (self.samples.iter())
            .filter(|sample| sample.name == name && labels.iter().all(|label| has(sample, label)))
            .map(|sample| sample.value)
            .reduce(|a, b| a + b)
    }

    /// The sum of all series of `name`, of which there must be one.
    #[track_caller]
    pub fn sum(&self, name: &str) -> f64 {
        let Some(sum) = self.get(name, &[]) else {
            panic!("no series is named {name}");
        };
        sum
    }
}
