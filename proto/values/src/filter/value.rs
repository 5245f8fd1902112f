//! The values that a filter computes with.

use std::borrow::Cow;
use std::sync::Arc;

use super::malformed;
use crate::Base;
use walrelay_wire::{Oid, PgResult, Reader, Truncated};

/// The array types whose constants the upstream can supply, and the types of their elements.
const LISTS: [[u32; 2]; 4] = [[1005, 21], [1007, 23], [1009, 25], [1016, 20]];

#[derive(Clone, Debug)]
pub(super) enum Value<'a> {
    Null,
    /// Integers, and also booleans, dates and times.
    Integer(i64),
    Float(f64),
    /// Any other value, as stored.
    Bytes(Cow<'a, [u8]>),
    /// An array of one dimension that was never stored, and the type of its elements.
    List(Oid, Arc<[Value<'static>]>),
}

impl<'a> Value<'a> {
    #[inline]
    pub fn load(base: Option<Base>, stored: Cow<'a, [u8]>) -> PgResult<Value<'a>> {
        let mut reader = Reader::new(&stored);
        let value = match base {
            Some(Base::Bool) => reader.u8().map(|n| Value::Integer(n.into())),
            Some(Base::Int2) => reader.i16().map(|n| Value::Integer(n.into())),
            Some(Base::Int4 | Base::Date) => reader.i32().map(|n| Value::Integer(n.into())),
            Some(Base::Int8 | Base::Time | Base::Timestamp | Base::TimestampTz) => {
                reader.i64().map(Value::Integer)
            }
            Some(Base::Float4) => reader.u32().map(|n| Value::Float(f32::from_bits(n).into())),
            Some(Base::Float8) => reader.u64().map(|n| Value::Float(f64::from_bits(n))),
            _ => return Ok(Value::Bytes(stored)),
        };
        value.map_err(|Truncated| malformed())
    }

    #[inline]
    pub fn borrowed(&self) -> Value<'_> {
        match self {
            Value::Bytes(bytes) => Value::Bytes(Cow::Borrowed(bytes)),
            other => other.clone(),
        }
    }

    pub fn into_owned(self) -> Value<'static> {
        match self {
            Value::Null => Value::Null,
            Value::Integer(n) => Value::Integer(n),
            Value::Float(n) => Value::Float(n),
            Value::Bytes(bytes) => Value::Bytes(bytes.into_owned().into()),
            Value::List(ty, values) => Value::List(ty, values),
        }
    }

    /// What reads the binary form of a type, if that is known.
    pub fn binary_reader(ty: Oid) -> Option<impl Fn(&[u8]) -> Option<Value<'static>>> {
        let list = LISTS.iter().find(|[list, _]| *list == ty.0);
        let element = list.map(|[_, element]| Oid(*element));
        let base = Base::builtin(element.unwrap_or(ty))?;
        let store = storer(base)?;
        let read = move |binary: &[u8]| Value::load(Some(base), store(binary)?.into()).ok();
        Some(move |binary: &[u8]| match element {
            Some(element) => Some(Value::List(element, read_list(binary, read)?)),
            None => read(binary),
        })
    }

    pub fn integer(&self) -> Option<i64> {
        match self {
            Value::Integer(n) => Some(*n),
            _ => None,
        }
    }

    pub fn bytes(&self) -> Option<&[u8]> {
        match self {
            Value::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Value::Null)
    }

    pub fn truth(&self) -> Option<bool> {
        self.integer().map(|n| n != 0)
    }
}

impl From<bool> for Value<'_> {
    fn from(truth: bool) -> Self {
        Value::Integer(truth.into())
    }
}

impl From<Option<bool>> for Value<'_> {
    fn from(truth: Option<bool>) -> Self {
        truth.map_or(Value::Null, Value::from)
    }
}

type Store = fn(&[u8]) -> Option<Vec<u8>>;

/// What turns a type's binary form into its stored one.
fn storer(base: Base) -> Option<Store> {
    use Base::*;
    fn swapped(parts: &[&[u8]]) -> Option<Vec<u8>> {
        Some(
            parts
                .iter()
                .flat_map(|part| part.iter().rev().copied())
                .collect(),
        )
    }
    Some(match base {
        Bool | Char | Bytea | Text | Uuid => |binary| Some(binary.to_vec()),
        Int2 | Int4 | Int8 | Float4 | Float8 | Date | Time | Timestamp | TimestampTz => {
            |binary| swapped(&[binary])
        }
        Interval => |binary| swapped(&[binary.get(..8)?, binary.get(8..12)?, binary.get(12..)?]),
        Numeric => |binary| {
            let (&[_, weight, sign, scale], digits) =
                binary.as_chunks::<2>().0.split_first_chunk()?;
            let header = [sign[0] | scale[0], sign[1] | scale[1]];
            let words = [header, weight].into_iter().chain(digits.iter().copied());
            Some(words.flat_map(|[high, low]| [low, high]).collect())
        },
        _ => return None,
    })
}

/// The elements of a binary array, if it is empty or has one dimension that starts at 1.
fn read_list(
    binary: &[u8],
    read: impl Fn(&[u8]) -> Option<Value<'static>>,
) -> Option<Arc<[Value<'static>]>> {
    let mut reader = Reader::new(binary);
    let mut next = || reader.be_i32().ok();
    let count = match [next()?, next()?, next()?] {
        [0, ..] => 0,
        [1, ..] => next().filter(|_| next() == Some(1))?,
        _ => return None,
    };
    let element = |_| match usize::try_from(reader.be_i32().ok()?) {
        Ok(len) => read(reader.take(len).ok()?),
        Err(_) => Some(Value::Null),
    };
    (0..count).map(element).collect()
}
