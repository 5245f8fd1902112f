//! `jsonpath`: a tree of items. Each has a kind, the offset of the accessor that follows it, and
//! operands that depend on the kind. Offsets count from the item's own start.

use std::borrow::Cow;

use crate::nested::varlena;
use crate::{Fault, Numeric, Put, Written, json_string};
use walrelay_wire::Reader;

const IS_LAX: u32 = 0x8000_0000;

#[derive(Clone, Copy)]
enum Shape {
    Word(&'static str),
    /// A string after a prefix.
    Quoted(&'static str),
    Number,
    Bool,
    /// An operator between two operands, and how tightly it binds.
    Infix(&'static str, u8),
    Sign(&'static str),
    /// Up to so many arguments, between two texts.
    Call(&'static str, usize, &'static str),
    Subscripts,
    Descent,
    LikeRegex,
}

const SIGN_BINDING: u8 = 5;
const TIGHTEST: u8 = 6;

impl Shape {
    /// `within` is how tightly the operator around it binds.
    fn needs_parentheses(self, within: Option<u8>, has_accessor: bool) -> bool {
        let looser = |binding| within.is_some_and(|within| binding <= within);
        match self {
            Shape::Infix(_, binding) => looser(binding),
            Shape::Sign(_) => looser(SIGN_BINDING),
            Shape::LikeRegex => looser(TIGHTEST),
            Shape::Number => has_accessor,
            _ => false,
        }
    }
}

/// By the number of the item's kind. Versions only add to the end.
const SHAPES: [Shape; 54] = [
    Shape::Word("null"),
    Shape::Quoted(""),
    Shape::Number,
    Shape::Bool,
    Shape::Infix(" && ", 1),
    Shape::Infix(" || ", 0),
    Shape::Call("!(", 1, ")"),
    Shape::Call("(", 1, ") is unknown"),
    Shape::Infix(" == ", 2),
    Shape::Infix(" != ", 2),
    Shape::Infix(" < ", 2),
    Shape::Infix(" > ", 2),
    Shape::Infix(" <= ", 2),
    Shape::Infix(" >= ", 2),
    Shape::Infix(" + ", 3),
    Shape::Infix(" - ", 3),
    Shape::Infix(" * ", 4),
    Shape::Infix(" / ", 4),
    Shape::Infix(" % ", 4),
    Shape::Sign("+"),
    Shape::Sign("-"),
    Shape::Word("[*]"),
    Shape::Word(".*"),
    Shape::Subscripts,
    Shape::Descent,
    Shape::Quoted("."),
    Shape::Word("@"),
    Shape::Word("$"),
    Shape::Quoted("$"),
    Shape::Call("?(", 1, ")"),
    Shape::Call("exists (", 1, ")"),
    Shape::Word(".type()"),
    Shape::Word(".size()"),
    Shape::Word(".abs()"),
    Shape::Word(".floor()"),
    Shape::Word(".ceiling()"),
    Shape::Word(".double()"),
    Shape::Call(".datetime(", 1, ")"),
    Shape::Word(".keyvalue()"),
    // A single subscript, which only the parser uses.
    Shape::Word(""),
    Shape::Word("last"),
    Shape::Infix(" starts with ", 2),
    Shape::LikeRegex,
    Shape::Word(".bigint()"),
    Shape::Word(".boolean()"),
    Shape::Word(".date()"),
    Shape::Call(".decimal(", 2, ")"),
    Shape::Word(".integer()"),
    Shape::Word(".number()"),
    Shape::Word(".string()"),
    Shape::Call(".time(", 1, ")"),
    Shape::Call(".time_tz(", 1, ")"),
    Shape::Call(".timestamp(", 1, ")"),
    Shape::Call(".timestamp_tz(", 1, ")"),
];

/// What is left to print, kept on the heap because paths can nest deeply.
enum Step {
    /// An item, in parentheses if it is an operator that binds no tighter than `within`.
    Item {
        at: usize,
        within: Option<u8>,
    },
    Text(Cow<'static, [u8]>),
}

fn literal(text: &'static str) -> Step {
    Step::Text(text.as_bytes().into())
}

pub(crate) fn text(stored: &[u8], out: &mut Vec<u8>) -> Written {
    let mut reader = Reader::new(stored);
    if reader.u32()? & IS_LAX == 0 {
        out.put("strict ");
    }
    let items = reader.rest();
    let mut steps = vec![Step::Item {
        at: 0,
        within: Some(TIGHTEST),
    }];
    let mut budget = items.len();
    while let Some(step) = steps.pop() {
        match step {
            Step::Text(text) => out.put(text),
            Step::Item { at, within } => {
                budget = budget.checked_sub(1).ok_or(Fault::Malformed)?;
                steps.extend(item(items, at, within, out)?.into_iter().rev());
            }
        }
    }
    Ok(())
}

/// Prints the start of an item, and returns the rest of it in order.
fn item(
    items: &[u8],
    at: usize,
    within: Option<u8>,
    out: &mut Vec<u8>,
) -> Result<Vec<Step>, Fault> {
    let mut reader = Reader::new(items.get(at..).ok_or(Fault::Malformed)?);
    let shape = *SHAPES
        .get(usize::from(reader.u8()?))
        .ok_or(Fault::Malformed)?;
    reader.take(3 - at % 4)?;
    let next = reader.u32()?;
    let child = |offset: u32, within| Step::Item {
        at: at + offset as usize,
        within,
    };
    let parentheses = shape.needs_parentheses(within, next != 0);
    if parentheses {
        out.push(b'(');
    }
    let mut rest = Vec::new();
    match shape {
        Shape::Word(word) => out.put(word),
        Shape::Quoted(prefix) => {
            out.put(prefix);
            put_string(&mut reader, out)?;
        }
        Shape::Number => Numeric::parse(&varlena(reader.rest())?)?.text(out),
        Shape::Bool => out.put(if reader.u8()? == 0 { "false" } else { "true" }),
        Shape::Infix(operator, binding) => {
            let [left, right] = [reader.u32()?, reader.u32()?].map(|o| child(o, Some(binding)));
            rest.extend([left, literal(operator), right]);
        }
        Shape::Sign(sign) => rest.extend([literal(sign), child(reader.u32()?, Some(SIGN_BINDING))]),
        Shape::Call(open, arguments, close) => {
            out.put(open);
            for separator in &["", ","][..arguments] {
                if let offset @ 1.. = reader.u32()? {
                    rest.extend([literal(separator), child(offset, None)]);
                }
            }
            rest.push(literal(close));
        }
        Shape::Subscripts => {
            for index in 0..reader.u32()? {
                rest.push(literal(if index == 0 { "[" } else { "," }));
                rest.push(child(reader.u32()?, None));
                if let to @ 1.. = reader.u32()? {
                    rest.extend([literal(" to "), child(to, None)]);
                }
            }
            rest.push(literal("]"));
        }
        Shape::Descent => put_descent(reader.u32()?, reader.u32()?, out),
        Shape::LikeRegex => {
            let (flags, subject) = (reader.u32()?, reader.u32()?);
            let tail = regex_clause(&mut reader, flags)?;
            rest.extend([child(subject, Some(TIGHTEST)), Step::Text(tail.into())]);
        }
    }
    rest.extend(parentheses.then(|| literal(")")));
    rest.extend((next != 0).then(|| child(next, Some(TIGHTEST))));
    Ok(rest)
}

/// What follows the subject of `like_regex`.
fn regex_clause(pattern: &mut Reader<'_>, flags: u32) -> Result<Vec<u8>, Fault> {
    let mut clause = b" like_regex ".to_vec();
    put_string(pattern, &mut clause)?;
    if flags != 0 {
        clause.put(" flag \"");
        let set = (0..5).filter(|bit| flags >> bit & 1 == 1);
        clause.extend(set.map(|bit| b"ismxq"[bit]));
        clause.push(b'"');
    }
    Ok(clause)
}

fn put_string(reader: &mut Reader<'_>, out: &mut Vec<u8>) -> Written {
    let len = reader.u32()?;
    json_string(reader.take(len as usize)?, out);
    Ok(())
}

/// `.**`, with its levels unless it takes them all.
fn put_descent(first: u32, last: u32, out: &mut Vec<u8>) {
    let put_level = |level, out: &mut Vec<u8>| match level {
        u32::MAX => out.put("last"),
        _ => out.put_decimal(level),
    };
    out.put(".**");
    if (first, last) != (0, u32::MAX) {
        out.push(b'{');
        put_level(first, out);
        if last != first {
            out.put(" to ");
            put_level(last, out);
        }
        out.push(b'}');
    }
}
