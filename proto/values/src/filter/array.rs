//! Operators and functions on arrays.

use super::builtin;
use super::function::{Order, Partial, compare};
use super::value::Value;
use crate::{Array, Base};
use walrelay_wire::Oid;

/// Containment compares every pair of elements. More pairs than this are left to the upstream, so
/// that one row cannot hold up a thread that other slots need.
pub(super) const MAX_PAIRS: usize = 1 << 20;

pub(super) struct Elements<'a> {
    ty: Oid,
    /// Each dimension's length and lower bound.
    dimensions: Vec<(u32, i32)>,
    pub values: Vec<Value<'a>>,
}

impl<'a> Elements<'a> {
    pub fn of(array: &'a Value<'_>) -> Option<Elements<'a>> {
        Some(match array {
            Value::List(ty, values) => Elements {
                ty: *ty,
                dimensions: Vec::from_iter(
                    (!values.is_empty()).then_some((values.len() as u32, 1)),
                ),
                values: values.iter().map(Value::borrowed).collect(),
            },
            Value::Bytes(stored) => {
                let ty = builtin::element_of(stored)?;
                let (array, base) = (Array::parse(&ty, stored).ok()?, Base::builtin(ty.oid));
                let dimensions = array.dimensions().collect();
                let values = array.map(|element| match element.ok()? {
                    Some(stored) => Value::load(base, stored).ok().map(Value::into_owned),
                    None => Some(Value::Null),
                });
                Elements {
                    ty: ty.oid,
                    dimensions,
                    // A damaged header cannot make this long: each element takes a bit at least.
                    values: values.take(8 * stored.len()).collect::<Option<_>>()?,
                }
            }
            _ => return None,
        })
    }

    pub fn into_list(self) -> Value<'static> {
        Value::List(
            self.ty,
            self.values.into_iter().map(Value::into_owned).collect(),
        )
    }

    /// The equality of its elements, by which a null equals nothing.
    fn equality(&self) -> Option<impl Fn(&Value<'_>, &Value<'_>) -> bool + use<>> {
        let order = match self.ty.0 {
            1042 => Order::Padded,
            1700 => Order::Numeric,
            16..=18 | 20 | 21 | 23 | 25 | 700 | 701 | 1043 | 1082 | 1083 | 1114 | 1184 | 2950 => {
                Order::Plain
            }
            _ => return None,
        };
        Some(move |a: &Value<'_>, b: &Value<'_>| {
            !a.is_null() && !b.is_null() && compare(order, a, b).is_ok_and(|found| found.is_eq())
        })
    }
}

pub(super) fn find(oid: u32) -> Option<Partial> {
    Some(match oid {
        744 => Partial::Two(|a, b| equal(a, b).map(Value::from)),
        390 => Partial::Two(|a, b| equal(a, b).map(|equal| Value::from(!equal))),
        2747 => Partial::Two(|a, b| holds(a, b, false)),
        2748 => Partial::Two(|a, b| holds(a, b, true)),
        2749 => Partial::Two(|a, b| holds(b, a, true)),
        3179 => {
            Partial::One(|array| Some(Value::Integer(Elements::of(array)?.values.len() as i64)))
        }
        2176 => Partial::Two(|array, dimension| {
            let dimensions = Elements::of(array)?.dimensions;
            let index = usize::try_from(dimension.integer()? - 1).ok();
            let found = index.and_then(|index| dimensions.get(index));
            Some(found.map_or(Value::Null, |&(len, _)| Value::Integer(len.into())))
        }),
        _ => return None,
    })
}

fn equal(a: &Value<'_>, b: &Value<'_>) -> Option<bool> {
    let (a, b) = (Elements::of(a)?, Elements::of(b)?);
    let (equal, mut pairs) = (a.equality()?, a.values.iter().zip(&b.values));
    Some(
        a.dimensions == b.dimensions
            && pairs.all(|(a, b)| a.is_null() && b.is_null() || equal(a, b)),
    )
}

/// Whether `array` holds `all` of the elements of `wanted`, or else any.
fn holds(array: &Value<'_>, wanted: &Value<'_>, all: bool) -> Option<Value<'static>> {
    let (array, wanted) = (Elements::of(array)?, Elements::of(wanted)?.values);
    let equal = array.equality()?;
    let is_held = |wanted| array.values.iter().any(|value| equal(value, wanted));
    (array.values.len().saturating_mul(wanted.len()) <= MAX_PAIRS).then(|| match all {
        true => wanted.iter().all(is_held).into(),
        false => wanted.iter().any(is_held).into(),
    })
}
