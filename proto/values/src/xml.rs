//! `xml`: stored as it was given, and printed with its declaration rewritten.

use crate::{Encoding, Put};

#[derive(Default)]
struct Declaration<'a> {
    version: Option<&'a [u8]>,
    standalone: Option<&'a [u8]>,
}

/// Splits a document into its declaration, which may be absent, and the rest. `None` if the
/// declaration is malformed.
fn split(document: &[u8]) -> Option<(Declaration<'_>, &[u8])> {
    let mut declaration = Declaration::default();
    let opened = document.strip_prefix(b"<?xml");
    let Some(mut rest) = opened.filter(|rest| rest.first().is_some_and(u8::is_ascii_whitespace))
    else {
        // A processing instruction such as `<?xml-stylesheet` is content.
        return Some((declaration, document));
    };
    for name in ["version", "encoding", "standalone"] {
        let Some(after) = rest.trim_ascii_start().strip_prefix(name.as_bytes()) else {
            continue;
        };
        let quoted = after
            .trim_ascii_start()
            .strip_prefix(b"=")?
            .trim_ascii_start();
        let (&quote, quoted) = quoted.split_first()?;
        let (value, after) = quoted.split_at(memchr::memchr(quote, quoted)?);
        match name {
            "version" => declaration.version = Some(value),
            "standalone" => declaration.standalone = Some(value),
            _ => {}
        }
        rest = &after[1..];
    }
    Some((declaration, rest.trim_ascii_start().strip_prefix(b"?>")?))
}

/// A declaration is printed only if it says more than the defaults. `encoding` is the one to
/// declare.
pub(crate) fn text(stored: &[u8], encoding: Option<Encoding>, out: &mut Vec<u8>) {
    let Some((declaration, content)) = split(stored) else {
        return out.put(stored);
    };
    let version = declaration.version.unwrap_or(b"1.0");
    let encoding = encoding.filter(|e| ![Encoding::UTF8, Encoding::SQL_ASCII].contains(e));
    if version == b"1.0" && encoding.is_none() && declaration.standalone.is_none() {
        return out.put(content.strip_prefix(b"\n").unwrap_or(content));
    }
    out.put("<?xml");
    for (name, value) in [
        (" version=\"", Some(version)),
        (
            " encoding=\"",
            encoding.map(|encoding| encoding.name().as_bytes()),
        ),
        (" standalone=\"", declaration.standalone),
    ] {
        if let Some(value) = value {
            out.put(name);
            out.put(value);
            out.push(b'"');
        }
    }
    out.put("?>");
    out.put(content);
}
