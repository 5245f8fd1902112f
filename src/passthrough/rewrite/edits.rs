//! Changes to a statement's tokens, and the way back from the changed text to the client's.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::lexer::Token;

pub struct Edits<'a> {
    sql: &'a str,
    tokens: &'a [Token<'a>],
    /// By the index of the token.
    changes: BTreeMap<usize, Change>,
}

#[derive(Default)]
struct Change {
    replacement: Option<String>,
    appended: String,
}

/// For each stretch of the changed text that was copied, its offsets there and in the original,
/// and its length.
#[derive(Debug, Default)]
pub struct Origins(Vec<(usize, usize, usize)>);

impl Origins {
    /// The offset in the original. New text is attributed to the token that it replaced.
    pub fn of(&self, offset: usize) -> usize {
        let stretch = self.0.iter().rfind(|stretch| stretch.0 <= offset);
        stretch.map_or(offset, |&(changed, original, length)| {
            original + (offset - changed).min(length)
        })
    }
}

impl<'a> Edits<'a> {
    pub fn new(sql: &'a str, tokens: &'a [Token<'a>]) -> Edits<'a> {
        Edits {
            sql,
            tokens,
            changes: BTreeMap::new(),
        }
    }

    /// Puts `text` in place of the tokens. Spaces keep it from joining its neighbours.
    pub fn replace(&mut self, tokens: Range<usize>, text: &str) {
        let mut text = Some(format!(" {text} "));
        for index in tokens {
            self.changes.entry(index).or_default().replacement =
                Some(text.take().unwrap_or_default());
        }
    }

    pub fn append(&mut self, token: usize, text: &str) {
        self.changes.entry(token).or_default().appended += &format!(" {text} ");
    }

    /// The changed text of some tokens.
    pub fn part(&self, tokens: Range<usize>) -> String {
        if tokens.is_empty() {
            return String::new();
        }
        let (first, last) = (&self.tokens[tokens.start], &self.tokens[tokens.end - 1]);
        self.render(tokens, first.at..last.at + last.text.len()).0
    }

    /// Like [`Edits::part`], without what was appended to the last token.
    pub fn part_before_appended(&self, tokens: Range<usize>) -> String {
        let last = self.changes.get(&(tokens.end - 1));
        let mut text = self.part(tokens);
        text.truncate(text.len() - last.map_or(0, |change| change.appended.len()));
        text
    }

    pub fn whole(&self) -> (String, Origins) {
        self.render(0..self.tokens.len(), 0..self.sql.len())
    }

    fn render(&self, tokens: Range<usize>, bytes: Range<usize>) -> (String, Origins) {
        let (mut text, mut origins, mut from) = (String::new(), Vec::new(), bytes.start);
        let mut copy = |text: &mut String, range: Range<usize>| {
            origins.push((text.len(), range.start, range.len()));
            text.push_str(&self.sql[range]);
        };
        for (&index, change) in self.changes.range(tokens) {
            let token = &self.tokens[index];
            copy(&mut text, from..token.at);
            text.push_str(change.replacement.as_deref().unwrap_or(token.text));
            text.push_str(&change.appended);
            from = token.at + token.text.len();
        }
        copy(&mut text, from..bytes.end);
        (text, Origins(origins))
    }
}
