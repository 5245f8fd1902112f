//! Operators on `jsonb`, and the fields of `json`.

use std::cell::Cell;

use super::array::{Elements, MAX_PAIRS};
use super::function::Partial;
use super::value::Value;
use crate::Numeric;
use crate::jsonb::{
    self, CONTAINER, Container, FALSE, IS_OBJECT, IS_SCALAR, NULL, NUMBER, STRING, TRUE,
};
use crate::nested::varlena;

/// Comparing documents recurses, so deeper ones are left to the upstream.
const MAX_DEPTH: usize = 50;

pub(super) fn find(oid: u32) -> Option<Partial> {
    Some(match oid {
        // ->, ->>, #> and #>>
        3478 | 3215 => Partial::Two(|json, step| Some(as_jsonb(Document::of(json)?.get(step)?))),
        3214 | 3216 => Partial::Two(|json, step| as_text(Document::of(json)?.get(step)?)),
        3217 => Partial::Two(|json, path| Some(as_jsonb(follow(json, path)?))),
        3940 => Partial::Two(|json, path| as_text(follow(json, path)?)),
        3947 => Partial::Two(|json, key| plain_field(json, key, false)),
        3948 => Partial::Two(|json, key| plain_field(json, key, true)),
        // ?, ?| and ?&
        4047 => Partial::Two(|json, key| Some(Document::of(json)?.has(key.bytes()?).into())),
        4048 => Partial::Two(|json, keys| has_keys(json, keys, false)),
        4049 => Partial::Two(|json, keys| has_keys(json, keys, true)),
        // @>, <@, = and <>
        4046 => Partial::Two(|a, b| Comparison::run(a, b, false).map(Value::from)),
        4050 => Partial::Two(|a, b| Comparison::run(b, a, false).map(Value::from)),
        4043 => Partial::Two(|a, b| Comparison::run(a, b, true).map(Value::from)),
        4038 => Partial::Two(|a, b| Comparison::run(a, b, true).map(|equal| Value::from(!equal))),
        // Casts to boolean and numeric.
        3556 => Partial::One(|json| match Document::of(json)?.scalar()? {
            (kind @ (FALSE | TRUE), _) => Some((kind == TRUE).into()),
            _ => None,
        }),
        3449 => Partial::One(|json| match Document::of(json)?.scalar()? {
            (NUMBER, bytes) => Some(Value::Bytes(varlena(bytes).ok()?.into_owned().into())),
            _ => None,
        }),
        _ => return None,
    })
}

/// The kind and the bytes of a container's child.
type Item<'a> = (u32, &'a [u8]);

/// One level of a `jsonb`. A lone scalar is stored as an array of one.
struct Document<'a> {
    /// [`IS_OBJECT`], [`IS_SCALAR`], or zero for an array.
    shape: u32,
    /// The shorter come first, and those of one length are in the order of their bytes.
    keys: Vec<Item<'a>>,
    values: Vec<Item<'a>>,
}

impl<'a> Document<'a> {
    fn of(json: &'a Value<'_>) -> Option<Document<'a>> {
        Document::parse(json.bytes()?)
    }

    fn parse(stored: &'a [u8]) -> Option<Document<'a>> {
        let container = Container::parse(stored).ok()?;
        let [keys, values] = [container.keys, container.values].map(|mut entries| {
            std::iter::from_fn(|| entries.next().transpose()).collect::<Result<Vec<_>, _>>()
        });
        Some(Document {
            shape: container.shape,
            keys: keys.ok()?,
            values: values.ok()?,
        })
    }

    fn scalar(&self) -> Option<Item<'a>> {
        self.values
            .first()
            .copied()
            .filter(|_| self.shape == IS_SCALAR)
    }

    fn field(&self, key: &[u8]) -> Option<Item<'a>> {
        let found =
            (self.keys).binary_search_by_key(&(key.len(), key), |&(_, key)| (key.len(), key));
        self.values.get(found.ok()?).copied()
    }

    /// A negative index counts from the end.
    fn element(&self, index: i64) -> Option<Item<'a>> {
        let from = if index < 0 {
            self.values.len() as i64
        } else {
            0
        };
        let element = self.values.get(usize::try_from(from + index).ok()?);
        element.copied().filter(|_| self.shape != IS_OBJECT)
    }

    fn get(&self, step: &Value<'_>) -> Option<Option<Item<'a>>> {
        Some(match step {
            Value::Integer(index) => self.element(*index),
            key => self.field(key.bytes()?),
        })
    }

    fn has(&self, key: &[u8]) -> bool {
        match self.shape {
            IS_OBJECT => self.field(key).is_some(),
            _ => self.values.contains(&(STRING, key)),
        }
    }
}

fn as_jsonb(item: Option<Item<'_>>) -> Value<'static> {
    Value::Bytes(match item {
        None => return Value::Null,
        Some((CONTAINER, bytes)) => bytes.to_vec().into(),
        Some((kind, bytes)) => {
            let header = [IS_SCALAR | 1, kind << 28 | bytes.len() as u32].map(u32::to_le_bytes);
            [header.as_flattened(), bytes].concat().into()
        }
    })
}

fn as_text(item: Option<Item<'_>>) -> Option<Value<'static>> {
    let mut text = Vec::new();
    match item {
        None | Some((NULL, _)) => return Some(Value::Null),
        Some((STRING, bytes)) => text.extend(bytes),
        _ => jsonb::text(as_jsonb(item).bytes()?, &mut text).ok()?,
    }
    Some(Value::Bytes(text.into()))
}

fn follow<'a>(json: &'a Value<'_>, path: &Value<'_>) -> Option<Option<Item<'a>>> {
    let mut item = Document::of(json)?
        .scalar()
        .or(Some((CONTAINER, json.bytes()?)));
    for step in Elements::of(path)?.values {
        let (Some((CONTAINER, bytes)), Some(step)) = (item, step.bytes()) else {
            return Some(None);
        };
        let document = Document::parse(bytes)?;
        item = match document.shape {
            IS_OBJECT => document.field(step),
            _ if !step.iter().any(u8::is_ascii_digit) => None,
            _ => document.element(str::from_utf8(step).ok()?.parse::<i32>().ok()?.into()),
        };
    }
    Some(item)
}

/// Whether it has `all` the keys that are not null, or else any.
fn has_keys(json: &Value<'_>, keys: &Value<'_>, all: bool) -> Option<Value<'static>> {
    let (document, keys) = (Document::of(json)?, Elements::of(keys)?.values);
    let mut found = keys
        .iter()
        .filter_map(Value::bytes)
        .map(|key| document.has(key));
    (keys.len().saturating_mul(document.values.len()) <= MAX_PAIRS).then(|| match all {
        true => found.all(|found| found).into(),
        false => found.any(|found| found).into(),
    })
}

/// A test of whether one document contains another, or equals it.
struct Comparison {
    exact: bool,
    /// How many more children it may look at.
    budget: Cell<usize>,
}

impl Comparison {
    fn run(a: &Value<'_>, b: &Value<'_>, exact: bool) -> Option<bool> {
        let budget = MAX_PAIRS.into();
        Comparison { exact, budget }.items((CONTAINER, a.bytes()?), (CONTAINER, b.bytes()?), 0)
    }

    fn spend(&self, steps: usize) -> Option<()> {
        let left = self.budget.get().checked_sub(steps);
        left.map(|left| self.budget.set(left))
    }

    fn items(&self, a: Item<'_>, b: Item<'_>, depth: usize) -> Option<bool> {
        self.spend(1)?;
        Some(match (a, b) {
            ((NUMBER, a), (NUMBER, b)) => {
                let (a, b) = (varlena(a).ok()?, varlena(b).ok()?);
                (Numeric::parse(&a).ok()?)
                    .compare(&Numeric::parse(&b).ok()?)
                    .is_eq()
            }
            ((CONTAINER, _), (CONTAINER, _)) if depth == MAX_DEPTH => return None,
            ((CONTAINER, a), (CONTAINER, b)) => {
                self.documents(&Document::parse(a)?, &Document::parse(b)?, depth + 1)?
            }
            _ => a == b,
        })
    }

    fn documents(&self, a: &Document<'_>, b: &Document<'_>, depth: usize) -> Option<bool> {
        self.spend(a.values.len() + b.values.len())?;
        // An array contains a lone scalar that is among its elements.
        let is_comparable = match self.exact {
            true => a.shape == b.shape && a.values.len() == b.values.len(),
            false => a.shape == b.shape || (a.shape, b.shape) == (0, IS_SCALAR),
        };
        if !is_comparable {
            return Some(false);
        }
        for (index, &wanted) in b.values.iter().enumerate() {
            let field = b.keys.get(index).and_then(|(_, key)| a.field(key));
            let candidates = match a.shape {
                IS_OBJECT => field.as_slice(),
                _ if self.exact => &a.values[index..=index],
                _ => &a.values,
            };
            let mut outcomes = candidates.iter().map(|&own| self.items(own, wanted, depth));
            if !outcomes
                .find(|outcome| *outcome != Some(false))
                .unwrap_or(Some(false))?
            {
                return Some(false);
            }
        }
        Some(true)
    }
}

/// A field of a `json`, which is valid text. Of fields with the same key, the last counts.
fn plain_field(json: &Value<'_>, key: &Value<'_>, as_text: bool) -> Option<Value<'static>> {
    let json = json.bytes()?.trim_ascii();
    // What such an escape gives depends on the encoding, and it can fail anywhere in the document.
    if memchr::memmem::find(json, b"\\u").is_some() {
        return None;
    }
    let (mut rest, mut found) = (json.strip_prefix(b"{").unwrap_or_default(), None);
    while rest.trim_ascii_start().starts_with(b"\"") {
        let (name, value) = (plain_part(&mut rest)?, plain_part(&mut rest)?);
        if unquote(name)? == key.bytes()? {
            found = Some(value);
        }
    }
    Some(match found {
        Some(b"null") if as_text => Value::Null,
        Some(string @ [b'"', ..]) if as_text => Value::Bytes(unquote(string)?.into()),
        Some(value) => Value::Bytes(value.to_vec().into()),
        None => Value::Null,
    })
}

/// Takes a key or a value off the inside of an object, with the punctuation that ends it.
fn plain_part<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (mut end, mut depth, mut in_string) = (0, 0, false);
    loop {
        match rest.get(end)? {
            b'\\' => end += 1,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b':' | b',' | b'}' if depth == 0 => break,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        end += 1;
    }
    Some(rest.split_off(..=end)?[..end].trim_ascii())
}

fn unquote(string: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = string.strip_prefix(b"\"")?.strip_suffix(b"\"")?.iter();
    let mut text = Vec::new();
    while let Some(&byte) = bytes.next() {
        text.push(match byte {
            b'\\' => match *bytes.next()? {
                b'b' => 0x08,
                b'f' => 0x0C,
                b'n' => b'\n',
                b'r' => b'\r',
                b't' => b'\t',
                other => other,
            },
            _ => byte,
        });
    }
    Some(text)
}
