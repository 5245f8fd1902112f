//! The results as an SVG: a panel of bars for each workload, with whiskers for the spread.

use crate::results::{Results, number};

const WIDTH: f64 = 880.0;
const MARGIN: f64 = 20.0;
const BARS_LEFT: f64 = 250.0;
const BARS_WIDTH: f64 = 530.0;
const ROW: f64 = 22.0;

fn text(x: f64, y: f64, style: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x=\"{x:.1}\" y=\"{y}\" {style}>{content}</text>\n")
}

pub fn draw(caption: &str, all: &[Results]) -> String {
    let muted = "fill=\"#57606a\"";
    let (mut body, mut y) = (String::new(), 8.0);
    for results in all {
        let figure = results.headline();
        y += ROW;
        body += &text(MARGIN, y, "font-weight=\"600\"", results.workload.title);
        body += &text(
            WIDTH - MARGIN,
            y,
            &format!("{muted} text-anchor=\"end\""),
            &figure.name,
        );
        y += 8.0;
        let longest = figure
            .series
            .iter()
            .map(|series| series.range().1)
            .fold(f64::MIN_POSITIVE, f64::max);
        let length = |value: f64| value.max(0.0) / longest * BARS_WIDTH;
        for series in &figure.series {
            let colour = if series.side.starts_with("walrelay") {
                "#e8710a"
            } else {
                "#7a93ab"
            };
            let (least, most) = series.range();
            let (from, to) = (BARS_LEFT + length(least), BARS_LEFT + length(most));
            let bar = length(series.median()).max(1.0);
            body += &text(
                BARS_LEFT - 10.0,
                y + 13.0,
                "text-anchor=\"end\"",
                series.side,
            );
            body += &format!(
                "<rect x=\"{BARS_LEFT}\" y=\"{y}\" width=\"{bar:.1}\" height=\"17\" fill=\"{colour}\"/>\n"
            );
            body += &format!(
                "<path d=\"M{from:.1} {}v7m0 -3.5H{to:.1}m0 -3.5v7\" stroke=\"#1f2328\" fill=\"none\"/>\n",
                y + 5.0
            );
            body += &text(to + 8.0, y + 13.0, "", &number(series.median()));
            y += ROW;
        }
        y += 6.0;
    }
    body += &text(
        MARGIN,
        y + ROW,
        &format!("{muted} font-size=\"11\""),
        caption,
    );
    let height = y + ROW + MARGIN;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" \
         viewBox=\"0 0 {WIDTH} {height}\" font-family=\"sans-serif\" font-size=\"13\" fill=\"#1f2328\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{body}</svg>\n"
    )
}
