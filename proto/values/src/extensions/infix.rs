//! The Boolean queries of `intarray` and `ltree`, which are stored as a list of operators and
//! operands, and printed alike.

use crate::{Fault, Put, Written};

/// What is left to print, kept on the heap because queries can nest deeply.
enum Step {
    /// The next subquery. An `|` needs parentheses unless it is all that they would hold.
    Query {
        is_alone: bool,
    },
    Text(&'static str),
}

/// The operator of a stored item, which starts with its kind, a link and its value. `None` for an
/// operand.
fn operator(item: &[u8]) -> Option<u8> {
    const OPERAND: u8 = 2;
    (item[0] != OPERAND).then_some(item[4])
}

/// Appends a query. Among its `items` an operator comes first, then its right side, then its left.
/// That is the text's order from the end, so the text is written backwards and then turned around.
pub(super) fn text<'a, const N: usize>(
    items: impl Iterator<Item = &'a [u8; N]>,
    put_operand: impl Fn(&[u8; N], &mut Vec<u8>) -> Written,
    out: &mut Vec<u8>,
) -> Written {
    let (start, mut items) = (out.len(), items.peekable());
    let mut steps = vec![Step::Query { is_alone: true }];
    while let Some(step) = steps.pop() {
        let piece = out.len();
        match step {
            Step::Text(text) => out.put(text),
            Step::Query { is_alone } => {
                let item = items.next().ok_or(Fault::Malformed)?;
                let side = || Step::Query { is_alone: false };
                match operator(item) {
                    None => put_operand(item, out)?,
                    Some(b'!') if items.peek().is_some_and(|next| operator(*next).is_some()) => {
                        let inner = Step::Query { is_alone: true };
                        steps.extend([Step::Text("!( "), inner, Step::Text(" )")]);
                    }
                    Some(b'!') => steps.extend([Step::Text("!"), side()]),
                    Some(b'&') => steps.extend([side(), Step::Text(" & "), side()]),
                    Some(b'|') => {
                        let (open, close) = if is_alone { ("", "") } else { ("( ", " )") };
                        steps.extend([Step::Text(open), side(), Step::Text(" | "), side()]);
                        out.put(close);
                    }
                    Some(_) => return Err(Fault::Malformed),
                }
            }
        }
        out[piece..].reverse();
    }
    out[start..].reverse();
    Ok(())
}
