//! Reads the text of a `pg_node_tree`. Fields are found by name, since versions add and reorder them.

use std::iter::Peekable;
use std::str::FromStr;

use super::{malformed, unsupported};
use walrelay_wire::PgResult;

/// Keeps the recursion of parsing and evaluating well inside a thread's stack.
pub(super) const MAX_DEPTH: usize = 100;

/// `{KIND :field value ...}`
pub(super) struct Node<'a> {
    pub kind: &'a str,
    fields: Vec<Field<'a>>,
}

/// A field's words and nodes, without the brackets of lists and datums.
struct Field<'a> {
    name: &'a str,
    words: Vec<&'a str>,
    nodes: Vec<Node<'a>>,
}

pub(super) fn parse(text: &[u8]) -> PgResult<Node<'_>> {
    let mut rest = str::from_utf8(text).map_err(|_| malformed())?;
    let tokens = std::iter::from_fn(|| {
        rest = rest.trim_start_matches([' ', '(', ')', '[', ']']);
        let end = rest.find([' ', '(', ')', '{', '}']).unwrap_or(rest.len());
        let token;
        (token, rest) = rest.split_at_checked(end.max(1))?;
        Some(token)
    });
    let mut tokens = tokens.peekable();
    node(&mut tokens, 0)
}

fn node<'a>(
    tokens: &mut Peekable<impl Iterator<Item = &'a str>>,
    depth: usize,
) -> PgResult<Node<'a>> {
    if depth == MAX_DEPTH {
        return Err(unsupported(format!(
            "nesting deeper than {MAX_DEPTH} levels"
        )));
    }
    let (Some("{"), Some(kind)) = (tokens.next(), tokens.next()) else {
        return Err(malformed());
    };
    let mut fields: Vec<Field<'a>> = Vec::new();
    loop {
        if let (Some(&"{"), Some(field)) = (tokens.peek(), fields.last_mut()) {
            field.nodes.push(node(tokens, depth + 1)?);
            continue;
        }
        let token = tokens.next().ok_or_else(malformed)?;
        match token.strip_prefix(':') {
            Some(name) => fields.push(Field {
                name,
                words: Vec::new(),
                nodes: Vec::new(),
            }),
            None if token == "}" => return Ok(Node { kind, fields }),
            None => fields.last_mut().ok_or_else(malformed)?.words.push(token),
        }
    }
}

impl<'a> Node<'a> {
    fn field(&self, name: &str) -> PgResult<&Field<'a>> {
        self.fields
            .iter()
            .find(|field| field.name == name)
            .ok_or_else(malformed)
    }

    /// Calls `each` with this node and all below it.
    pub fn visit(&self, each: &mut dyn FnMut(&Node<'a>)) {
        each(self);
        self.fields
            .iter()
            .flat_map(|field| &field.nodes)
            .for_each(|node| node.visit(each));
    }

    /// A field that is one word.
    pub fn get<T: FromStr>(&self, name: &str) -> PgResult<T> {
        let word = self.field(name)?.words.first();
        word.and_then(|word| word.parse().ok())
            .ok_or_else(malformed)
    }

    pub fn children(&self, name: &str) -> PgResult<&[Node<'a>]> {
        Ok(&self.field(name)?.nodes)
    }

    pub fn child(&self, name: &str) -> PgResult<&Node<'a>> {
        self.children(name)?.first().ok_or_else(malformed)
    }

    /// A field that is a length and then bytes, which have a sign where C's `char` does.
    pub fn datum(&self, name: &str) -> PgResult<Vec<u8>> {
        let bytes = self.field(name)?.words.iter().skip(1);
        bytes
            .map(|word| {
                word.parse::<i16>()
                    .map(|byte| byte as u8)
                    .map_err(|_| malformed())
            })
            .collect()
    }
}
