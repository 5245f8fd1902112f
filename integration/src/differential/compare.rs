//! What a slot sent, and where two such transcripts differ.

use std::collections::HashMap;

use bytes::Bytes;

use crate::{Lsn, ServerError};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sent {
    pub lsn: Lsn,
    pub bytes: Bytes,
}

#[derive(Clone, Debug)]
pub struct Transcript {
    pub sent: Vec<Sent>,
    /// Each with the number of messages that came before it.
    pub warnings: Vec<(usize, ServerError)>,
    /// What ended the stream early.
    pub error: Option<ServerError>,
}

impl Transcript {
    /// The messages, one a line.
    pub fn text(&self) -> String {
        let lines = self
            .sent
            .iter()
            .map(|sent| String::from_utf8_lossy(&sent.bytes) + "\n");
        lines.collect()
    }

    /// Asserts that the messages show all of `parts`, so that equality has proved something.
    #[track_caller]
    pub fn shows(&self, parts: &[&str]) -> &Transcript {
        let text = self.text();
        for part in parts {
            assert!(text.contains(part), "{part:?} is not in:\n{text:.4000}");
        }
        self
    }

    /// Asserts that the relay sent what this, the native slot, did, and fails where it failed.
    #[track_caller]
    pub fn assert_same(&self, relay: &Transcript) {
        if let Some(difference) = self.difference(relay) {
            panic!("{difference}");
        }
    }

    pub fn difference(&self, relay: &Transcript) -> Option<String> {
        let both = self.sent.iter().zip(&relay.sent);
        let same = both.take_while(|(native, relay)| native == relay).count();
        if same == self.sent.len().max(relay.sent.len())
            && self.error.is_some() == relay.error.is_some()
        {
            return None;
        }
        let (ours, theirs) = (relay.sent.get(same), self.sent.get(same));
        let common = ours.zip(theirs).map_or(0, |(ours, theirs)| {
            ours.bytes
                .iter()
                .zip(&theirs.bytes)
                .take_while(|(a, b)| a == b)
                .count()
        });
        let mut report = format!("the slots differ at message {same}, byte {common}\n");
        for sent in &self.sent[same.saturating_sub(3)..same] {
            report += &format!("    both: {}\n", excerpt(sent, 0));
        }
        for (side, transcript) in [("native", self), (" relay", relay)] {
            for (nth, sent) in transcript.sent.iter().skip(same).take(3).enumerate() {
                let from = if nth == 0 {
                    common.saturating_sub(200)
                } else {
                    0
                };
                report += &format!("  {side}: {}\n", excerpt(sent, from));
            }
            if let Some(error) = &transcript.error {
                report += &format!("  {side} ended with {error:?}\n");
            }
        }
        Some(report)
    }

    /// PostgreSQL repeats a Relation message, with the Type messages before it, whenever its
    /// caches were invalidated. Keeps only those that say something new.
    pub(super) fn drop_repeated_definitions(&mut self) {
        let mut known: HashMap<Bytes, Vec<Bytes>> = HashMap::new();
        let (mut kept, mut definition) = (Vec::new(), Vec::new());
        for sent in self.sent.drain(..) {
            match sent.bytes.first() {
                Some(b'Y') => definition.push(sent),
                Some(b'R') => {
                    let table = sent.bytes.slice(1..5);
                    definition.push(sent);
                    let content: Vec<_> =
                        definition.iter().map(|sent| sent.bytes.clone()).collect();
                    if known.insert(table, content.clone()) != Some(content) {
                        kept.append(&mut definition);
                    }
                    definition.clear();
                }
                _ => kept.push(sent),
            }
        }
        self.sent = kept;
    }
}

fn excerpt(sent: &Sent, from: usize) -> String {
    let shown = &sent.bytes[from..sent.bytes.len().min(from + 400)];
    format!("{} {}", sent.lsn, shown.escape_ascii()).replace("\\'", "'")
}
