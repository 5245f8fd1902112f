//! The text search types, `tsvector` and `tsquery`.

use crate::{Fault, OutputSettings, Put, Written, quote_tail};
use walrelay_wire::Reader;

fn put_lexeme(lexeme: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    out.put(lexeme);
    quote_tail(out, start, b'\'', |b| {
        matches!(b, b'\'' | b'\\').then_some(b)
    });
}

/// Both types are a count, entries of `N` bytes, and the area that those point into.
fn entries<const N: usize>(stored: &[u8]) -> Result<(&[[u8; N]], &[u8]), Fault> {
    let mut reader = Reader::new(stored);
    let count = reader.u32()? as usize;
    Ok((reader.take(N * count)?.as_chunks().0, reader.rest()))
}

/// A vector's lexeme and its positions.
fn word(entry: [u8; 4], area: &[u8]) -> Result<(&[u8], &[[u8; 2]]), Fault> {
    let entry = u32::from_le_bytes(entry) as usize;
    let (has_positions, len, offset) = (entry & 1 == 1, entry >> 1 & 0x7FF, entry >> 12);
    let mut reader = Reader::new(area);
    reader.take(offset)?;
    let lexeme = reader.take(len)?;
    if !has_positions {
        return Ok((lexeme, &[]));
    }
    reader.take((offset + len) % 2)?;
    let count = usize::from(reader.u16()?);
    Ok((lexeme, reader.take(2 * count)?.as_chunks().0))
}

pub(crate) fn vector_text(stored: &[u8], out: &mut Vec<u8>) -> Written {
    let (entries, area) = entries(stored)?;
    for (index, &entry) in entries.iter().enumerate() {
        let (lexeme, positions) = word(entry, area)?;
        out.put(if index > 0 { " " } else { "" });
        put_lexeme(lexeme, out);
        for (index, &position) in positions.iter().enumerate() {
            let position = u16::from_le_bytes(position);
            out.push(if index > 0 { b',' } else { b':' });
            out.put_decimal(position & 0x3FFF);
            out.put(["", "C", "B", "A"][usize::from(position >> 14)]);
        }
    }
    Ok(())
}

pub(crate) fn vector_binary(
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    let (entries, area) = entries(stored)?;
    out.put((entries.len() as u32).to_be_bytes());
    for &entry in entries {
        let (lexeme, positions) = word(entry, area)?;
        settings.send(lexeme, out)?;
        out.push(0);
        out.put((positions.len() as u16).to_be_bytes());
        out.extend(positions.iter().flat_map(|&[low, high]| [high, low]));
    }
    Ok(())
}

const OPERAND: u8 = 1;
const OPERATOR: u8 = 2;

const NOT: u8 = 1;
const AND: u8 = 2;
const OR: u8 = 3;
const PHRASE: u8 = 4;

/// A query is in prefix order. An operator's right operand follows it, and its left one is `left`
/// items further on.
enum Item<'a> {
    Operand {
        lexeme: &'a [u8],
        weights: u8,
        prefix: bool,
    },
    Operator {
        operator: u8,
        distance: i16,
        left: usize,
    },
}

fn item<'a>(entry: &[u8; 12], area: &'a [u8]) -> Result<Item<'a>, Fault> {
    let mut reader = Reader::new(entry);
    match reader.u8()? {
        OPERAND => {
            let [weights, prefix, _padding, _, _, _, _checksum] = reader.array()?;
            let place = reader.u32()? as usize;
            let lexeme = area.get(place >> 12..(place >> 12) + (place & 0xFFF));
            let lexeme = lexeme.ok_or(Fault::Malformed)?;
            Ok(Item::Operand {
                lexeme,
                weights,
                prefix: prefix != 0,
            })
        }
        OPERATOR => Ok(Item::Operator {
            operator: reader.u8()?,
            distance: reader.i16()?,
            left: reader.u32()? as usize,
        }),
        _ => Err(Fault::Malformed),
    }
}

/// What is left to print, kept on the heap because queries can nest deeply.
enum Step {
    /// An item, in parentheses if it is an operator that binds less tightly than `binding`.
    Item {
        at: usize,
        binding: u8,
    },
    Text(&'static str),
    Distance(i16),
}

fn put_operand(lexeme: &[u8], weights: u8, prefix: bool, out: &mut Vec<u8>) {
    put_lexeme(lexeme, out);
    if prefix || weights != 0 {
        out.put(if prefix { ":*" } else { ":" });
        for (bit, letter) in [8, 4, 2, 1].into_iter().zip(*b"ABCD") {
            out.extend((weights & bit != 0).then_some(letter));
        }
    }
}

pub(crate) fn query_text(stored: &[u8], out: &mut Vec<u8>) -> Written {
    put_query(stored, false, out)
}

/// Text that reads back as the same tree. The usual one turns `a & (b & c)` into `a & b & c`, which
/// is not equal to it.
pub(crate) fn exact_query_text(stored: &[u8], out: &mut Vec<u8>) -> Written {
    put_query(stored, true, out)
}

fn put_query(stored: &[u8], is_exact: bool, out: &mut Vec<u8>) -> Written {
    let (entries, area) = entries(stored)?;
    let mut unvisited = entries.len();
    let mut steps = Vec::from_iter((unvisited > 0).then_some(Step::Item { at: 0, binding: 0 }));
    while let Some(step) = steps.pop() {
        let (at, needed) = match step {
            Step::Item { at, binding } => (at, binding),
            Step::Text(text) => {
                out.put(text);
                continue;
            }
            Step::Distance(distance) => {
                out.put(" <");
                out.put_decimal(distance);
                out.put("> ");
                continue;
            }
        };
        unvisited = unvisited.checked_sub(1).ok_or(Fault::Malformed)?;
        match item(entries.get(at).ok_or(Fault::Malformed)?, area)? {
            Item::Operand {
                lexeme,
                weights,
                prefix,
            } => put_operand(lexeme, weights, prefix, out),
            Item::Operator {
                operator,
                distance,
                left,
            } => {
                let (binding, symbol) = match (operator, distance) {
                    (OR, _) => (1, Step::Text(" | ")),
                    (AND, _) => (2, Step::Text(" & ")),
                    (PHRASE, 1) => (3, Step::Text(" <-> ")),
                    (PHRASE, _) => (3, Step::Distance(distance)),
                    (NOT, _) => (4, Step::Text("!")),
                    _ => return Err(Fault::Malformed),
                };
                if binding < needed {
                    out.put("( ");
                    steps.push(Step::Text(" )"));
                }
                // A phrase is not associative, so another on its right needs parentheses.
                let right = binding + u8::from(is_exact || operator == PHRASE);
                steps.extend([
                    Step::Item {
                        at: at + 1,
                        binding: right,
                    },
                    symbol,
                ]);
                if operator != NOT {
                    steps.push(Step::Item {
                        at: at + left,
                        binding,
                    });
                }
            }
        }
    }
    Ok(())
}

pub(crate) fn query_binary(stored: &[u8], settings: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let (entries, area) = entries(stored)?;
    out.put((entries.len() as u32).to_be_bytes());
    for entry in entries {
        match item(entry, area)? {
            Item::Operand {
                lexeme,
                weights,
                prefix,
            } => {
                out.put([OPERAND, weights, prefix.into()]);
                settings.send(lexeme, out)?;
                out.push(0);
            }
            Item::Operator {
                operator, distance, ..
            } => {
                out.put([OPERATOR, operator]);
                if operator == PHRASE {
                    out.put(distance.to_be_bytes());
                }
            }
        }
    }
    Ok(())
}
