//! Values at run time. The binder knows each value's SQL type, so several types share a variant.

use std::cmp::Ordering;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use walrelay_values::Interval;
use walrelay_wire::{Lsn, Oid, PgResult, Timestamp, Xid};

use super::decimal::Decimal;
use super::time;
use crate::backend::Pid;
use crate::lexer::utf8;

pub type Row = Vec<Value>;

#[derive(Clone, Debug, Default)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    /// The integers, `oid`, `xid` and `xid8`.
    Int(i64),
    Float(f64),
    Numeric(Decimal),
    /// The strings, `bytea`, an `inet` as text, and the empty `void`.
    Bytes(Bytes),
    Lsn(Lsn),
    Timestamp(Timestamp),
    Interval(Interval),
    /// An array or a record.
    List(Arc<[Value]>),
}

/// Roughly the memory that keeping a row takes.
pub fn row_bytes(row: &[Value]) -> usize {
    size_of::<Row>() + row.iter().map(Value::footprint).sum::<usize>()
}

/// Accessors that panic on another variant. Callers rely on the binder's types, and rule out NULL
/// first.
macro_rules! accessors {
    ($($name:ident: $variant:ident($value:ident) -> $ty:ty = $result:expr;)*) => {$(
        #[inline]
        pub fn $name(&self) -> $ty {
            match self {
                Value::$variant($value) => $result,
                other => unreachable!("{other:?} was bound as {}", stringify!($variant)),
            }
        }
    )*};
}

impl Value {
    pub const VOID: Value = Value::Bytes(Bytes::new());

    accessors! {
        int: Int(value) -> i64 = *value;
        float: Float(value) -> f64 = *value;
        numeric: Numeric(value) -> Decimal = *value;
        bytes: Bytes(value) -> &[u8] = value;
        text: Bytes(value) -> PgResult<&str> = utf8(value);
        lsn: Lsn(value) -> Lsn = *value;
        timestamp: Timestamp(value) -> Timestamp = *value;
        interval: Interval(value) -> Interval = *value;
        list: List(value) -> &[Value] = value;
    }

    #[inline]
    pub fn is_null(&self) -> bool {
        matches!(self, Value::Null)
    }

    #[inline]
    pub fn is_true(&self) -> bool {
        matches!(self, Value::Bool(true))
    }

    /// `None` for NULL.
    pub fn present(&self) -> Option<&Value> {
        (!self.is_null()).then_some(self)
    }

    /// A counter, as a `numeric`.
    pub fn big(count: u64) -> Value {
        Value::Numeric(i128::from(count).into())
    }

    /// Roughly the memory that keeping this value takes.
    pub fn footprint(&self) -> usize {
        size_of::<Value>() + self.heap_bytes()
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        match self {
            Value::Bytes(bytes) => bytes.len(),
            Value::List(values) => values.iter().map(Value::footprint).sum(),
            _ => 0,
        }
    }
}

/// Orders values of one type. NULL equals itself and comes last, and text is ordered by bytes.
impl Ord for Value {
    fn cmp(&self, other: &Value) -> Ordering {
        match (self, other) {
            (Value::Bool(a), Value::Bool(b)) => a.cmp(b),
            (Value::Int(a), Value::Int(b)) => a.cmp(b),
            (Value::Float(a), Value::Float(b)) => a
                .partial_cmp(b)
                .unwrap_or_else(|| a.is_nan().cmp(&b.is_nan())),
            (Value::Numeric(a), Value::Numeric(b)) => a.compare(*b),
            (Value::Bytes(a), Value::Bytes(b)) => a.cmp(b),
            (Value::Lsn(a), Value::Lsn(b)) => a.cmp(b),
            (Value::Timestamp(a), Value::Timestamp(b)) => a.cmp(b),
            (Value::Interval(a), Value::Interval(b)) => {
                time::total_micros(*a).cmp(&time::total_micros(*b))
            }
            (Value::List(a), Value::List(b)) => a.cmp(b),
            _ => self.is_null().cmp(&other.is_null()),
        }
    }
}

impl PartialOrd for Value {
    fn partial_cmp(&self, other: &Value) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Value) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Value {}

macro_rules! conversions {
    ($($from:ty => $variant:ident = $convert:expr;)*) => {$(
        impl From<$from> for Value {
            fn from(value: $from) -> Value {
                let convert: fn($from) -> _ = $convert;
                Value::$variant(convert(value))
            }
        }
    )*};
}

conversions! {
    bool => Bool = |value| value;
    i64 => Int = |value| value;
    u64 => Int = |count| i64::try_from(count).unwrap_or(i64::MAX);
    Oid => Int = |oid| oid.0.into();
    Xid => Int = |xid| xid.0.into();
    Pid => Int = |pid| pid.0.into();
    f64 => Float = |value| value;
    Decimal => Numeric = |value| value;
    &str => Bytes = |text| Bytes::copy_from_slice(text.as_bytes());
    String => Bytes = Bytes::from;
    Vec<u8> => Bytes = Bytes::from;
    Lsn => Lsn = |lsn| lsn;
    Timestamp => Timestamp = |time| time;
    Interval => Interval = |interval| interval;
    Duration => Interval = |duration| time::span(0, duration.as_micros() as i64);
    Row => List = Arc::from;
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Value {
        value.map_or(Value::Null, Into::into)
    }
}

/// A row of anything that converts to values.
macro_rules! row {
    ($($value:expr),* $(,)?) => {
        vec![$($crate::sql::value::Value::from($value)),*]
    };
}
pub(super) use row;
