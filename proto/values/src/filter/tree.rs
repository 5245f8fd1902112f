//! Reads the text of a `pg_node_tree`. Fields are found by name, since versions add and reorder them.
//!
//! Nodes lie in one list, so that neither reading nor dropping a deep tree recurses.

use std::str::FromStr;

use super::malformed;
use walrelay_wire::{Oid, PgResult};

pub(super) const BOOL: Oid = Oid(16);

pub(crate) struct Tree<'a>(Vec<Entry<'a>>);

struct Entry<'a> {
    kind: &'a str,
    fields: Vec<Field<'a>>,
    /// Whether it is, or has below it, a column or the subject of a `CASE`.
    varies: bool,
}

/// A field's words and nodes, without the parentheses of a list.
#[derive(Default)]
struct Field<'a> {
    name: &'a [u8],
    is_list: bool,
    words: Vec<&'a [u8]>,
    /// `None` for a list's null pointer.
    nodes: Vec<Option<usize>>,
}

impl Field<'_> {
    fn lacks_value(&self) -> bool {
        !self.is_list && self.words.is_empty() && self.nodes.is_empty()
    }
}

/// `{KIND :field value ...}`
#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    tree: &'a Tree<'a>,
    entry: &'a Entry<'a>,
}

/// Takes the next token off `rest`. A backslash makes the byte after it an ordinary one.
fn token<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    *rest = &rest[rest.iter().position(|byte| !b" )".contains(byte))?..];
    let mut end = 0;
    while let Some(byte) = rest.get(end).filter(|byte| !b" (){}".contains(byte)) {
        end += 1 + usize::from(*byte == b'\\');
    }
    rest.split_off(..end.max(1))
}

impl<'a> Tree<'a> {
    pub fn parse(text: &'a [u8]) -> PgResult<Tree<'a>> {
        Tree::read(text).ok_or_else(malformed)
    }

    fn read(mut text: &'a [u8]) -> Option<Tree<'a>> {
        let (mut entries, mut open) = (Vec::<Entry<'a>>::new(), Vec::<usize>::new());
        loop {
            match token(&mut text)? {
                b"{" => {
                    let index = entries.len();
                    if let Some(&parent) = open.last() {
                        entries[parent].fields.last_mut()?.nodes.push(Some(index));
                    }
                    open.push(index);
                    let kind = str::from_utf8(token(&mut text)?).ok()?;
                    entries.push(Entry {
                        kind,
                        fields: Vec::new(),
                        varies: matches!(kind, "VAR" | "CASETESTEXPR"),
                    });
                }
                b"}" => {
                    let varies = entries[open.pop()?].varies;
                    match open.last() {
                        Some(&parent) => entries[parent].varies |= varies,
                        None => return Some(Tree(entries)),
                    }
                }
                word => {
                    let fields = &mut entries[*open.last()?].fields;
                    match (word, fields.last_mut()) {
                        (b"(", Some(field)) => field.is_list = true,
                        (b"<>", Some(field)) if field.is_list => field.nodes.push(None),
                        // A user's name can start with a colon too.
                        (_, Some(field)) if field.lacks_value() || !word.starts_with(b":") => {
                            field.words.push(word)
                        }
                        _ => fields.push(Field {
                            name: word.strip_prefix(b":")?,
                            ..Field::default()
                        }),
                    }
                }
            }
        }
    }

    pub fn root(&self) -> Node<'_> {
        self.node(0)
    }

    pub fn nodes(&self) -> impl Iterator<Item = Node<'_>> {
        (0..self.0.len()).map(|index| self.node(index))
    }

    fn node(&self, index: usize) -> Node<'_> {
        Node {
            tree: self,
            entry: &self.0[index],
        }
    }
}

impl<'a> Node<'a> {
    pub fn kind(self) -> &'a str {
        self.entry.kind
    }

    /// Whether it has the same value in every row.
    pub fn is_constant(self) -> bool {
        !self.entry.varies
    }

    fn field(self, name: &str) -> PgResult<&'a Field<'a>> {
        let mut fields = self.entry.fields.iter();
        let found = fields.find(|field| field.name == name.as_bytes());
        found.ok_or_else(malformed)
    }

    pub fn words(self, name: &str) -> PgResult<&'a [&'a [u8]]> {
        Ok(&self.field(name)?.words)
    }

    /// A field that is one word.
    pub fn get<T: FromStr>(self, name: &str) -> PgResult<T> {
        parse(self.words(name)?.first().ok_or_else(malformed)?)
    }

    pub fn oid(self, name: &str) -> PgResult<Oid> {
        self.get(name).map(Oid)
    }

    pub fn children(self, name: &str) -> PgResult<Vec<Node<'a>>> {
        Ok(self.places(name)?.flatten().collect())
    }

    /// A list in which a node can be left out.
    pub fn places(self, name: &str) -> PgResult<impl Iterator<Item = Option<Node<'a>>> + use<'a>> {
        let indexes = self.field(name)?.nodes.iter();
        Ok(indexes.map(move |index| index.map(|index| self.tree.node(index))))
    }

    /// A field that is a name.
    pub fn string(self, name: &str) -> PgResult<Vec<u8>> {
        Ok(unescaped(self.words(name)?.first().ok_or_else(malformed)?))
    }

    /// A list of names, each of which is written in quotes.
    pub fn strings(self, name: &str) -> PgResult<Vec<Vec<u8>>> {
        let words = self.words(name)?.iter();
        let quoted = words.filter_map(|word| word.strip_prefix(b"\"")?.strip_suffix(b"\""));
        Ok(quoted.map(unescaped).collect())
    }

    pub fn child(self, name: &str) -> PgResult<Node<'a>> {
        self.children(name)?.pop().ok_or_else(malformed)
    }

    /// The arguments of an operator that has two.
    pub fn pair(self) -> PgResult<[Node<'a>; 2]> {
        self.children("args")?.try_into().map_err(|_| malformed())
    }

    /// The index among the table's columns of a `VAR`.
    pub fn column(self) -> PgResult<usize> {
        let number: usize = self.get("varattno")?;
        number.checked_sub(1).ok_or_else(malformed)
    }

    /// A field that is a length and then bytes in brackets, which have a sign where C's `char` does.
    pub fn datum(self, name: &str) -> PgResult<Vec<u8>> {
        let [_, b"[", bytes @ .., b"]"] = self.words(name)? else {
            return Err(malformed());
        };
        let byte = |word: &&[u8]| Ok(parse::<i16>(word)? as u8);
        bytes.iter().map(byte).collect()
    }

    /// The type of the expression's value.
    pub fn result_type(mut self) -> PgResult<Oid> {
        while self.kind() == "COLLATEEXPR" {
            self = self.child("arg")?;
        }
        self.oid(match self.kind() {
            "CONST" => "consttype",
            "VAR" => "vartype",
            "OPEXPR" | "DISTINCTEXPR" | "NULLIFEXPR" => "opresulttype",
            "FUNCEXPR" => "funcresulttype",
            "RELABELTYPE" | "COERCEVIAIO" | "CONVERTROWTYPEEXPR" | "FIELDSELECT" => "resulttype",
            "SUBSCRIPTINGREF" => "refrestype",
            "JSONEXPR" => return self.child("returning")?.oid("typid"),
            "CASEEXPR" => "casetype",
            "CASETESTEXPR" => "typeId",
            "COALESCEEXPR" => "coalescetype",
            "MINMAXEXPR" => "minmaxtype",
            "ARRAYEXPR" => "array_typeid",
            "ROWEXPR" => "row_typeid",
            "XMLEXPR" => {
                return Ok(match self.get::<u8>("op")? {
                    6 => Oid(25),
                    7 => BOOL,
                    _ => Oid(142),
                });
            }
            _ => return Ok(BOOL),
        })
    }
}

fn unescaped(word: &[u8]) -> Vec<u8> {
    let mut bytes = word.iter().copied();
    let next = || match bytes.next()? {
        b'\\' => bytes.next(),
        byte => Some(byte),
    };
    std::iter::from_fn(next).collect()
}

pub(crate) fn parse<T: FromStr>(word: &[u8]) -> PgResult<T> {
    let parsed = str::from_utf8(word).ok().and_then(|word| word.parse().ok());
    parsed.ok_or_else(malformed)
}
