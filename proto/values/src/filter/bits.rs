//! Bit operators, on integers and on bit strings.

use super::function::Partial;
use super::value::Value;

/// A stored bit string starts with its length in bits, and is filled up with zeros.
const HEADER: usize = 4;

pub(super) fn find(oid: u32) -> Option<Partial> {
    Some(match oid {
        1673 | 1892 | 1898 | 1904 => Partial::Two(|a, b| combine(a, b, |a, b| a & b)),
        1674 | 1893 | 1899 | 1905 => Partial::Two(|a, b| combine(a, b, |a, b| a | b)),
        1675 | 1894 | 1900 | 1906 => Partial::Two(|a, b| combine(a, b, |a, b| a ^ b)),
        1895 | 1901 | 1907 => Partial::One(|n| Some(Value::Integer(!n.integer()?))),
        1676 => Partial::One(|bits| invert(bits.bytes()?)),
        1896 => Partial::Two(shift_left::<16>),
        1902 => Partial::Two(shift_left::<32>),
        1908 => Partial::Two(shift_left::<64>),
        1897 => Partial::Two(shift_right::<16>),
        1903 => Partial::Two(shift_right::<32>),
        1909 => Partial::Two(shift_right::<64>),
        1581 | 1666 => Partial::Two(|a, b| Some((a.bytes()? == b.bytes()?).into())),
        1582 | 1667 => Partial::Two(|a, b| Some((a.bytes()? != b.bytes()?).into())),
        _ => return None,
    })
}

fn combine(a: &Value<'_>, b: &Value<'_>, operator: fn(i64, i64) -> i64) -> Option<Value<'static>> {
    if let (Value::Integer(a), Value::Integer(b)) = (a, b) {
        return Some(Value::Integer(operator(*a, *b)));
    }
    let (len, a) = a.bytes()?.split_at_checked(HEADER)?;
    let pairs = a.iter().zip(b.bytes()?.strip_prefix(len)?);
    let bytes = pairs.map(|(&a, &b)| operator(a.into(), b.into()) as u8);
    Some(Value::Bytes(len.iter().copied().chain(bytes).collect()))
}

fn invert(stored: &[u8]) -> Option<Value<'static>> {
    let unused = u32::from_le_bytes(*stored.first_chunk()?).wrapping_neg() % 8;
    let mut inverted = stored.to_vec();
    let bytes = &mut inverted[HEADER..];
    bytes.iter_mut().for_each(|byte| *byte = !*byte);
    if let Some(last) = bytes.last_mut() {
        *last &= 0xFF << unused;
    }
    Some(Value::Bytes(inverted.into()))
}

/// What a shift by the type's width or more gives depends on the upstream's processor.
fn distance<const BITS: i64>(by: &Value<'_>) -> Option<i64> {
    by.integer().filter(|by| (0..BITS).contains(by))
}

fn shift_left<const BITS: i64>(n: &Value<'_>, by: &Value<'_>) -> Option<Value<'static>> {
    let at_top = n.integer()? << (64 - BITS) << distance::<BITS>(by)?;
    Some(Value::Integer(at_top >> (64 - BITS)))
}

fn shift_right<const BITS: i64>(n: &Value<'_>, by: &Value<'_>) -> Option<Value<'static>> {
    Some(Value::Integer(n.integer()? >> distance::<BITS>(by)?))
}
