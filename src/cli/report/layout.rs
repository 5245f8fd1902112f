//! Lays out labelled lines and tables. Whatever the text, it stays within the width, and cannot
//! drive the terminal.

use textwrap::core::display_width;
use textwrap::{Options, WordSplitter};

use crate::cli::printable;

const COLUMNS: usize = 80;
const LABEL_WIDTH: usize = 13;
const GAP: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Width {
    /// Fits an ordinary terminal.
    Narrow,
    /// Leaves nothing out, and wraps nothing.
    Wide,
}

/// A label, which may be empty, and its text.
pub type Line = (&'static str, String);

impl Width {
    pub fn lines(self, lines: impl IntoIterator<Item = Line>) -> String {
        let line = |(label, text): Line| {
            let (first, rest) = (format!("{label:<LABEL_WIDTH$}"), " ".repeat(LABEL_WIDTH));
            self.wrap(&first, &rest, &text)
        };
        lines.into_iter().map(line).collect()
    }

    /// A remark below a table.
    pub fn note(self, text: &str) -> String {
        self.wrap("", "  ", text)
    }

    fn wrap(self, first: &str, rest: &str, text: &str) -> String {
        if self == Width::Wide {
            return format!("{first}{}\n", printable(text));
        }
        let options = (Options::new(COLUMNS).word_splitter(WordSplitter::NoHyphenation))
            .initial_indent(first)
            .subsequent_indent(rest);
        textwrap::fill(&printable(text), options) + "\n"
    }

    /// A narrow table leaves out the `extra` columns, and then cuts the longest names short.
    pub fn table<const N: usize>(
        self,
        header: [&str; N],
        extra: &[&str],
        rows: impl Iterator<Item = [Option<String>; N]>,
    ) -> String {
        let cells =
            |row: [Option<String>; N]| row.map(|cell| printable(cell.as_deref().unwrap_or("-")));
        let mut lines = vec![header.map(String::from)];
        lines.extend(rows.map(cells));
        let measured = |column: usize| {
            let widths = lines.iter().map(|line| display_width(&line[column]));
            (column, widths.max().unwrap_or(0))
        };
        let shown = (0..N).filter(|&at| self == Width::Wide || !extra.contains(&header[at]));
        let mut columns: Vec<_> = shown.map(measured).collect();
        if self == Width::Narrow {
            let total: usize = columns.iter().map(|(_, width)| width + GAP).sum();
            for _ in COLUMNS + GAP..total {
                let widest = columns.iter_mut().max_by_key(|(_, width)| *width);
                widest.into_iter().for_each(|(_, width)| *width -= 1);
            }
        }
        let render = |line: &[String; N]| {
            let cell = |&(at, width): &(usize, usize)| fit(&line[at], width) + &" ".repeat(GAP);
            let text: String = columns.iter().map(cell).collect();
            format!("{}\n", text.trim_end())
        };
        lines.iter().map(render).collect()
    }
}

/// `text`, padded or cut to take exactly `width` columns.
fn fit(text: &str, width: usize) -> String {
    let mut text = text.to_owned();
    if display_width(&text) > width {
        while display_width(&text) >= width && text.pop().is_some() {}
        text.push('…');
    }
    let padding = " ".repeat(width.saturating_sub(display_width(&text)));
    text + &padding
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_aligns_and_cannot_drive_the_terminal() {
        let rows = [[Some("é\x1b".into()), None], [None, Some("x".into())]];
        let expected = "A        B\né\\u{1b}  -\n-        x\n";
        assert_eq!(
            Width::Narrow.table(["A", "B"], &[], rows.into_iter()),
            expected
        );
    }

    #[test]
    fn narrow_text_fits_and_wide_text_is_whole() {
        for name in ["n".repeat(63), "表".repeat(21), "a b-c ".repeat(40)] {
            let name = name.trim_end();
            let text = |width: Width| {
                let row = [name, name, "extra", "1.5 kB"].map(|cell| Some(cell.to_owned()));
                width.table(["A", "B", "C", "D"], &["C"], [row].into_iter())
                    + &width.lines([("NOT DECODING", name.repeat(3))])
                    + &width.note(&name.repeat(3))
            };
            let (narrow, wide) = (text(Width::Narrow), text(Width::Wide));
            assert!(narrow.lines().all(|line| display_width(line) <= COLUMNS));
            assert!(narrow.contains("…") && narrow.contains("  1.5 kB\n"));
            assert!(!narrow.contains("extra") && wide.contains("extra"));
            assert_eq!(wide.matches(name).count(), 8);
        }
    }
}
