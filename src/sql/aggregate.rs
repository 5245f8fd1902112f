//! Aggregate functions: the types that they take, and how they fold rows.

use walrelay_wire::PgResult;

use super::operators::arithmetic;
use super::types::Type;
use super::value::{Row, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Aggregate {
    Count,
    Sum,
    Average,
    Min,
    Max,
    Strings,
    Array,
}

pub const NAMES: [&str; 10] = [
    "count",
    "sum",
    "avg",
    "min",
    "max",
    "bool_and",
    "every",
    "bool_or",
    "string_agg",
    "array_agg",
];

impl Aggregate {
    /// The aggregate for these arguments, the type that they are converted to, and its result's.
    pub fn resolve(name: &str, args: &[Type]) -> Option<(Aggregate, Type, Type)> {
        use Type::*;
        let first = args.first()?.or_text();
        let (aggregate, ty) = match (name, first, args.len()) {
            ("count", _, 1) => return Some((Aggregate::Count, first, Int8)),
            ("array_agg", _, 1) => return Some((Aggregate::Array, first, first.array()?)),
            ("sum", Int2 | Int4, 1) => (Aggregate::Sum, Int8),
            ("sum", Int8 | Numeric, 1) => (Aggregate::Sum, Numeric),
            ("sum", Float4 | Float8, 1) => (Aggregate::Sum, first),
            ("avg", Int2 | Int4 | Int8 | Numeric, 1) => (Aggregate::Average, Numeric),
            ("avg", Float4 | Float8, 1) => (Aggregate::Average, Float8),
            ("bool_and" | "every", Bool, 1) => (Aggregate::Min, Bool),
            ("bool_or", Bool, 1) => (Aggregate::Max, Bool),
            ("min", _, 1) => (Aggregate::Min, if first.is_string() { Text } else { first }),
            ("max", _, 1) => (Aggregate::Max, if first.is_string() { Text } else { first }),
            ("string_agg", Bytea, 2) => (Aggregate::Strings, Bytea),
            ("string_agg", _, 2) => (Aggregate::Strings, Text),
            _ => return None,
        };
        args.iter()
            .all(|arg| arg.converts_implicitly(ty))
            .then_some((aggregate, ty, ty))
    }

    /// Whether it keeps every input, so that memory grows with them.
    pub fn collects(self) -> bool {
        matches!(self, Aggregate::Strings | Aggregate::Array)
    }
}

/// One aggregate of one group.
#[derive(Default)]
pub struct Accumulator {
    count: i64,
    value: Value,
    text: Vec<u8>,
    elements: Row,
}

impl Accumulator {
    pub fn add(&mut self, aggregate: Aggregate, ty: Type, args: &[Value]) -> PgResult<()> {
        let input = &args[0];
        match aggregate {
            Aggregate::Array => self.elements.push(input.clone()),
            _ if input.is_null() => return Ok(()),
            Aggregate::Count => {}
            Aggregate::Strings => {
                let separator = args[1].present().filter(|_| self.count > 0);
                self.text
                    .extend_from_slice(separator.map_or(b"", Value::bytes));
                self.text.extend_from_slice(input.bytes());
            }
            _ if self.count == 0 => self.value = input.clone(),
            Aggregate::Sum | Aggregate::Average => {
                self.value = arithmetic(b'+', &self.value, input, ty)?
            }
            Aggregate::Min => self.value = input.min(&self.value).clone(),
            Aggregate::Max => self.value = input.max(&self.value).clone(),
        }
        self.count += 1;
        Ok(())
    }

    /// The memory of a running minimum or maximum.
    pub fn heap_bytes(&self) -> usize {
        self.value.heap_bytes()
    }

    pub fn finish(self, aggregate: Aggregate, ty: Type) -> PgResult<Value> {
        Ok(match aggregate {
            Aggregate::Count => self.count.into(),
            _ if self.count == 0 => Value::Null,
            Aggregate::Average if ty == Type::Float8 => {
                (self.value.float() / self.count as f64).into()
            }
            Aggregate::Average => {
                arithmetic(b'/', &self.value, &Value::big(self.count as u64), ty)?
            }
            Aggregate::Strings => self.text.into(),
            Aggregate::Array => self.elements.into(),
            _ => self.value,
        })
    }
}
