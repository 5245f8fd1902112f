//! One scrape's text, in Prometheus's exposition format.
//!
//! The exporter's recorder can neither forget a series nor take a histogram that is already
//! counted into buckets, so a page is written afresh each time with the exporter's formatting.

use std::fmt::Display;
use std::ops::RangeInclusive;

use metrics::{Key, Label};
use metrics_exporter_prometheus::LabelSet;
use metrics_exporter_prometheus::formatting::{
    write_help_line, write_metric_line, write_type_line,
};

use crate::stats::Histogram;

#[derive(Default)]
pub struct Page {
    text: String,
}

/// The series of one metric.
pub struct Family<'a> {
    text: &'a mut String,
    name: &'static str,
}

pub fn labels(pairs: &[(&'static str, &str)]) -> LabelSet {
    // The exporter takes a lone backslash for an escape and a pair for one backslash.
    let label = |&(key, value): &(&'static str, &str)| Label::new(key, value.replace('\\', "\\\\"));
    let key = Key::from_parts("", pairs.iter().map(label).collect::<Vec<_>>());
    LabelSet::from_key_and_global(&key, &Default::default())
}

impl Page {
    /// Starts a counter if `name` ends in `_total`, and a gauge otherwise.
    pub fn metric(&mut self, name: &'static str, help: &str) -> Family<'_> {
        let is_counter = name.ends_with("_total");
        self.family(name, if is_counter { "counter" } else { "gauge" }, help)
    }

    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> Family<'_> {
        let text = &mut self.text;
        write_help_line(text, name, None, None, help);
        write_type_line(text, name, None, None, kind);
        Family { text, name }
    }

    /// A histogram of times, with bounds from 16 microseconds to 17 seconds.
    pub fn seconds(&mut self, name: &'static str, help: &str, histogram: &Histogram) {
        let mut family = self.family(name, "histogram", help);
        family.buckets(histogram, 4..=24, 1e6);
    }

    /// A histogram of sizes, with bounds from 64 bytes to 64 MB.
    pub fn bytes(&mut self, name: &'static str, help: &str, histogram: &Histogram) {
        let mut family = self.family(name, "histogram", help);
        family.buckets(histogram, 6..=26, 1.0);
    }

    pub fn finish(self) -> String {
        self.text
    }
}

impl Family<'_> {
    /// The only series.
    pub fn value(mut self, value: impl Display) {
        self.series(&labels(&[]), value);
    }

    /// The only series, if there is one.
    pub fn optional(self, value: Option<impl Display>) {
        if let Some(value) = value {
            self.value(value);
        }
    }

    pub fn series(&mut self, labels: &LabelSet, value: impl Display) {
        write_metric_line::<&str, _>(self.text, self.name, None, labels, None, value, None);
    }

    /// A series with one more label, whose value needs no escaping.
    pub fn series_by(
        &mut self,
        labels: &LabelSet,
        by: (&'static str, &'static str),
        value: impl Display,
    ) {
        write_metric_line(self.text, self.name, None, labels, Some(by), value, None);
    }

    /// A series for each item that has a value.
    pub fn each<T, V: Display>(mut self, items: &[(LabelSet, T)], value: impl Fn(&T) -> Option<V>) {
        for (labels, item) in items {
            if let Some(value) = value(item) {
                self.series(labels, value);
            }
        }
    }

    fn buckets(&mut self, histogram: &Histogram, powers: RangeInclusive<usize>, per_unit: f64) {
        let (snapshot, none) = (histogram.snapshot(), labels(&[]));
        let mut line = |suffix, bound: Option<&dyn Display>, value: &dyn Display| {
            let bound = bound.map(|bound| ("le", bound));
            write_metric_line(
                self.text,
                self.name,
                Some(suffix),
                &none,
                bound,
                value,
                None,
            );
        };
        for power in powers {
            let bound = (1u64 << power) as f64 / per_unit;
            line("bucket", Some(&bound), &snapshot.cumulative[power]);
        }
        let [.., count] = snapshot.cumulative;
        line("bucket", Some(&"+Inf"), &count);
        line("sum", None, &(snapshot.sum as f64 / per_unit));
        line("count", None, &count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_label_stays_text() {
        let mut page = Page::default();
        let hostile = labels(&[("name", "a\\\"} 1\nb\\\\n\\")]);
        page.metric("x_total", "X.").series(&hostile, 7);
        let line = r#"x_total{name="a\\\"} 1\nb\\\\n\\"} 7"#;
        let expected = format!("# HELP x_total X.\n# TYPE x_total counter\n{line}\n");
        assert_eq!(page.finish(), expected);
    }
}
