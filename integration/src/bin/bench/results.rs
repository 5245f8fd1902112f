//! One workload's measurements, the check that its sides did the same work, and its table.

use crate::Workload;

pub const TABLE_HEAD: &str =
    "| Workload | Figure | Side | Median | Spread | To the first |\n|---|---|---|--:|--:|--:|";

/// One side's values of a figure, sorted.
pub struct Series {
    pub side: &'static str,
    values: Vec<f64>,
}

impl Series {
    pub fn median(&self) -> f64 {
        let count = self.values.len();
        (self.values[(count - 1) / 2] + self.values[count / 2]) / 2.0
    }

    pub fn range(&self) -> (f64, f64) {
        (self.values[0], self.values[self.values.len() - 1])
    }
}

pub struct Figure {
    pub name: String,
    pub series: Vec<Series>,
}

pub struct Results {
    pub workload: &'static Workload,
    pub figures: Vec<Figure>,
    /// Which figure the chart shows.
    headline: Option<usize>,
    work: Vec<(&'static str, f64)>,
}

/// The index of the item that `is` picks out, after adding it if there is none.
fn index_or_add<T>(items: &mut Vec<T>, is: impl Fn(&T) -> bool, new: T) -> usize {
    items.iter().position(is).unwrap_or_else(|| {
        items.push(new);
        items.len() - 1
    })
}

impl Results {
    pub fn new(workload: &'static Workload) -> Results {
        Results {
            workload,
            figures: Vec::new(),
            headline: None,
            work: Vec::new(),
        }
    }

    pub fn record(&mut self, side: &'static str, name: &str, value: f64) {
        eprintln!("  {side}: {} {name}", number(value));
        let new = Figure {
            name: name.into(),
            series: Vec::new(),
        };
        let figure = index_or_add(&mut self.figures, |figure| figure.name == name, new);
        let all = &mut self.figures[figure].series;
        let series = index_or_add(
            all,
            |series| series.side == side,
            Series {
                side,
                values: Vec::new(),
            },
        );
        all[series].values.push(value);
        all[series].values.sort_by(f64::total_cmp);
    }

    /// Has the chart show this figure instead of the first.
    pub fn feature(&mut self, name: &str) {
        self.headline = self.figures.iter().position(|figure| figure.name == name);
    }

    pub fn headline(&self) -> &Figure {
        &self.figures[self.headline.unwrap_or(0)]
    }

    /// Stops the benchmark unless every side and run gives this measure of work, within 3%.
    pub fn same_work(&mut self, side: &str, measure: &'static str, value: f64) {
        let first = index_or_add(
            &mut self.work,
            |(name, _)| *name == measure,
            (measure, value),
        );
        let expected = self.work[first].1;
        assert!(
            expected > 0.0 && (value / expected - 1.0).abs() <= 0.03,
            "{side} did other work: {value} {measure}, against {expected}"
        );
    }

    pub fn table(&self) -> String {
        let mut table = String::new();
        let mut title = format!("{} (`{}`)", self.workload.title, self.workload.name);
        for figure in &self.figures {
            let (mut name, first) = (figure.name.as_str(), figure.series[0].median());
            for (index, series) in figure.series.iter().enumerate() {
                let (least, most) = series.range();
                let ratio =
                    (index > 0 && first > 0.0).then(|| number(series.median() / first) + "×");
                table += &format!(
                    "| {} | {} | {} | {} | {} to {} | {} |\n",
                    std::mem::take(&mut title),
                    std::mem::take(&mut name),
                    series.side,
                    number(series.median()),
                    number(least),
                    number(most),
                    ratio.unwrap_or_default()
                );
            }
        }
        table
    }
}

/// Three significant digits, with commas between thousands.
pub fn number(value: f64) -> String {
    if value == 0.0 {
        return "0".into();
    }
    let excess = value.abs().log10().floor() as i32 - 2;
    if excess <= 0 {
        return format!("{value:.*}", -excess as usize);
    }
    let unit = 10f64.powi(excess);
    let mut digits = format!("{:.0}", (value.abs() / unit).round() * unit);
    for at in (1..=digits.len() - 3).rev().step_by(3) {
        digits.insert(at, ',');
    }
    if value < 0.0 {
        format!("-{digits}")
    } else {
        digits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_to_three_digits() {
        let shown = [0.0, 0.06666, 1.234, 999.4, 1234.0, 123_456.0, 2_345_678.0].map(number);
        assert_eq!(
            shown,
            [
                "0",
                "0.0667",
                "1.23",
                "999",
                "1,230",
                "123,000",
                "2,350,000"
            ]
        );
    }

    #[test]
    fn prints_medians_with_their_spread() {
        let mut results = Results::new(&crate::primary::WORKLOADS[0]);
        for (ours, theirs) in [(90.0, 10.0), (30.0, 20.0), (40.0, 50.0)] {
            results.record("theirs", "rate", theirs);
            results.record("ours", "rate", ours);
        }
        assert!(
            results
                .table()
                .ends_with("| ours | 40.0 | 30.0 to 90.0 | 2.00× |\n")
        );
    }

    #[test]
    #[should_panic(expected = "did other work")]
    fn refuses_sides_that_did_different_work() {
        let mut results = Results::new(&crate::primary::WORKLOADS[0]);
        results.same_work("theirs", "bytes", 100.0);
        results.same_work("ours", "bytes", 90.0);
    }
}
