//! The base types of extensions. Each extension has a file, whose `TYPES` say how to recognise and
//! print its types.
//!
//! A type is recognised by the library and symbol of its output function. Its OID differs in every
//! database, and anyone can reuse its name.

mod cube;
mod hstore;
mod infix;
mod intarray;
mod isn;
mod ltree;
mod postgis;
mod seg;
mod vector;

use std::fmt;

use crate::{OutputSettings, Written};

const EXTENSIONS: &[&[Extension]] = &[
    cube::TYPES,
    hstore::TYPES,
    intarray::TYPES,
    isn::TYPES,
    ltree::TYPES,
    postgis::TYPES,
    seg::TYPES,
    vector::TYPES,
];

/// Appends one form of a stored value.
type Printer = fn(&[u8], &OutputSettings, &mut Vec<u8>) -> Written;
/// Appends a column's modifier, as it follows the type's name.
type ModifierPrinter = fn(i32, &mut Vec<u8>);

/// A stored format that an extension defines. Functions are named by their symbols.
pub struct Extension {
    word: &'static str,
    library: &'static str,
    pub(crate) output: (&'static str, Printer),
    pub(crate) send: Option<(&'static str, Printer)>,
    pub(crate) modifier: Option<(&'static str, ModifierPrinter)>,
}

impl Extension {
    pub(crate) const fn new(
        word: &'static str,
        library: &'static str,
        output: &'static str,
        text: Printer,
    ) -> Extension {
        Extension {
            word,
            library,
            output: (output, text),
            send: None,
            modifier: None,
        }
    }

    const fn sent_by(mut self, symbol: &'static str, binary: Printer) -> Extension {
        self.send = Some((symbol, binary));
        self
    }

    const fn modified_by(mut self, symbol: &'static str, print: ModifierPrinter) -> Extension {
        self.modifier = Some((symbol, print));
        self
    }

    pub fn all() -> impl Iterator<Item = &'static Extension> {
        EXTENSIONS.iter().copied().flatten()
    }

    /// The name under which stored definitions hold it, and which therefore never changes.
    pub fn word(&self) -> &'static str {
        self.word
    }

    /// Whether a function's `probin` is this extension's library, in any directory and version.
    pub(crate) fn is_in(&self, probin: &[u8]) -> bool {
        let file = probin.rsplit(|&byte| byte == b'/').next();
        let rest = file.and_then(|file| file.strip_prefix(self.library.as_bytes()));
        matches!(rest, Some([] | b".so" | [b'-', b'0'..=b'9', ..]))
    }
}

impl PartialEq for Extension {
    fn eq(&self, other: &Extension) -> bool {
        self.word == other.word
    }
}

impl Eq for Extension {}

impl fmt::Debug for Extension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.word)
    }
}
