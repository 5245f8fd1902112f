//! Functions and operators on strings and bytes.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use walrelay_values::{Put, quote_identifier};
use walrelay_wire::{PgError, PgResult, SqlState};

use crate::lexer::utf8;
use crate::sql::context::Context;
use crate::sql::types::Type;
use crate::sql::value::Value;
use crate::sql::{input, unsupported};

const TEXTS: Type = Type::TEXTS;
const ANYTHING: Type = Type::Array(&Type::Unknown);
/// A LIKE cannot be canceled, so it may take only this many steps, plus two for each byte of text.
const MAX_LIKE_STEPS: usize = 1_000_000;

functions! {
    "||"(left: Text, right: Text) -> Text = Immediate(join);
    "||"(left: Bytea, right: Bytea) -> Bytea = Immediate(join);
    "~~"(text: Text, pattern: Text) -> Bool = Immediate(|c, a| like(c, a[0].text()?, a[1].text()?));
    "~~*"(text: Text, pattern: Text) -> Bool =
        Immediate(|c, a| like(c, &a[0].text()?.to_lowercase(), &a[1].text()?.to_lowercase()));
    #[takes_nulls] "concat"(#[variadic] values: ANYTHING) -> Text =
        Immediate(|c, a| join(c, a[0].present().map_or(&[], Value::list)));
    "repeat"(text: Text, count: Int4) -> Text = Immediate(repeat);
    "length"(text: Text) -> Int4 = Immediate(|_, a| Ok(count(a[0].text()?.chars().count())));
    "length"(bytes: Bytea) -> Int4 = Immediate(|_, a| Ok(count(a[0].bytes().len())));
    "octet_length"(text: Text) -> Int4 = Immediate(|_, a| Ok(count(a[0].bytes().len())));
    "octet_length"(bytes: Bytea) -> Int4 = Immediate(|_, a| Ok(count(a[0].bytes().len())));
    "lower"(text: Text) -> Text = Immediate(|_, a| Ok(a[0].text()?.to_lowercase().into()));
    "upper"(text: Text) -> Text = Immediate(|_, a| Ok(a[0].text()?.to_uppercase().into()));
    "starts_with"(text: Text, prefix: Text) -> Bool =
        Immediate(|_, a| Ok(a[0].bytes().starts_with(a[1].bytes()).into()));
    "strpos"(text: Text, part: Text) -> Int4 = Immediate(strpos);
    "left"(text: Text, count: Int4) -> Text = Immediate(|_, a| end(a, true));
    "right"(text: Text, count: Int4) -> Text = Immediate(|_, a| end(a, false));
    "substr"(text: Text, start: Int4, count: Int4 = "2147483647") -> Text = Immediate(substring);
    "substring"(text: Text, start: Int4, count: Int4 = "2147483647") -> Text = Immediate(substring);
    "split_part"(text: Text, separator: Text, position: Int4) -> Text = Immediate(split_part);
    "replace"(text: Text, from: Text, to: Text) -> Text = Immediate(replace);
    "lpad"(text: Text, length: Int4, fill: Text = " ") -> Text = Immediate(lpad);
    "quote_ident"(name: Text) -> Text = Immediate(quote_ident);
    "array_length"(texts: TEXTS, dimension: Int4) -> Int4 = Immediate(array_length);
    "array_to_string"(texts: TEXTS, separator: Text) -> Text = Immediate(array_to_string);
    "encode"(bytes: Bytea, format: Text) -> Text = Immediate(encode);
    "decode"(text: Text, format: Text) -> Bytea = Immediate(decode);
    "convert_to"(text: Text, encoding: Name) -> Bytea = Immediate(convert);
    "convert_from"(bytes: Bytea, encoding: Name) -> Text = Immediate(convert);
}

fn count(count: usize) -> Value {
    Value::Int(count as i64)
}

fn invalid(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

fn join(context: &mut Context, parts: &[Value]) -> PgResult<Value> {
    let parts: Vec<_> = parts
        .iter()
        .filter_map(Value::present)
        .map(Value::bytes)
        .collect();
    context.check_length(parts.iter().map(|part| part.len()).sum())?;
    Ok(parts.concat().into())
}

fn repeat(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    let (text, times) = (args[0].bytes(), args[1].int().max(0) as usize);
    if times == 1 {
        return Ok(args[0].clone());
    }
    context.check_length(text.len().saturating_mul(times))?;
    Ok(text.repeat(times).into())
}

fn like(context: &mut Context, text: &str, pattern: &str) -> PgResult<Value> {
    let limit = context.work + MAX_LIKE_STEPS + 2 * text.len();
    let step = || {
        context.work += 1;
        if context.work > limit {
            let message = "LIKE pattern takes too long to match";
            return Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        Ok(())
    };
    walrelay_values::like(text.as_bytes(), pattern.as_bytes(), true, step).map(Value::from)
}

fn strpos(_: &mut Context, args: &[Value]) -> PgResult<Value> {
    let text = args[0].text()?;
    Ok(count(
        text.find(args[1].text()?)
            .map_or(0, |at| text[..at].chars().count() + 1),
    ))
}

/// The characters from `start` up to `end`, counted from 0.
fn characters(text: &str, start: i64, end: i64) -> Value {
    let taken = text
        .chars()
        .take(end.max(0) as usize)
        .skip(start.max(0) as usize);
    taken.collect::<String>().into()
}

fn end(args: &[Value], left: bool) -> PgResult<Value> {
    let (text, wanted) = (args[0].text()?, args[1].int());
    let length = text.chars().count() as i64;
    let kept = if wanted < 0 { length + wanted } else { wanted };
    Ok(if left {
        characters(text, 0, kept)
    } else {
        characters(text, length - kept, length)
    })
}

fn substring(_: &mut Context, args: &[Value]) -> PgResult<Value> {
    let (start, length) = (args[1].int() - 1, args[2].int());
    if length < 0 {
        return Err(PgError::new(
            SqlState::SUBSTRING_ERROR,
            "negative substring length not allowed",
        ));
    }
    Ok(characters(args[0].text()?, start, start + length))
}

fn split_part(_: &mut Context, args: &[Value]) -> PgResult<Value> {
    let (text, separator, position) = (args[0].text()?, args[1].text()?, args[2].int());
    let index = position
        .unsigned_abs()
        .checked_sub(1)
        .ok_or_else(|| invalid("field position must not be zero"))?;
    let part = match position {
        _ if separator.is_empty() => (index == 0).then_some(text),
        0.. => text.split(separator).nth(index as usize),
        _ => text.rsplit(separator).nth(index as usize),
    };
    Ok(part.unwrap_or_default().into())
}

fn replace(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    let (text, from, to) = (args[0].text()?, args[1].text()?, args[2].text()?);
    if from.is_empty() {
        return Ok(args[0].clone());
    }
    let times = text.matches(from).count();
    context.check_length(
        (text.len() - times * from.len()).saturating_add(times.saturating_mul(to.len())),
    )?;
    Ok(text.replace(from, to).into())
}

fn lpad(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    let (text, length, fill) = (
        args[0].text()?,
        args[1].int().max(0) as usize,
        args[2].text()?,
    );
    context.check_length(
        length.saturating_mul(if text.is_ascii() && fill.is_ascii() {
            1
        } else {
            4
        }),
    )?;
    let padding = fill
        .chars()
        .cycle()
        .take(length.saturating_sub(text.chars().count()));
    Ok(padding
        .chain(text.chars())
        .take(length)
        .collect::<String>()
        .into())
}

fn quote_ident(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    context.check_length(2 * args[0].bytes().len())?;
    let mut quoted = Vec::new();
    quote_identifier(args[0].bytes(), context.version(), &mut quoted);
    Ok(quoted.into())
}

fn array_length(_: &mut Context, args: &[Value]) -> PgResult<Value> {
    let length = args[0].list().len();
    Ok((length > 0 && args[1].int() == 1)
        .then(|| count(length))
        .into())
}

fn array_to_string(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    let present = args[0].list().iter().filter_map(Value::present);
    let (parts, separator): (Vec<_>, _) = (present.map(Value::bytes).collect(), args[1].bytes());
    context.check_length(parts.iter().map(|part| part.len() + separator.len()).sum())?;
    Ok(parts.join(separator).into())
}

fn unknown_encoding(name: &str) -> PgError {
    invalid(format!("unrecognized encoding: \"{name}\""))
}

fn encode(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    /// Base64 breaks lines after 76 characters.
    const LINE_BYTES: usize = 57;
    let (bytes, format) = (args[0].bytes(), args[1].text()?);
    context.check_length(bytes.len())?;
    let mut text = Vec::new();
    match format.to_ascii_lowercase().as_str() {
        "hex" => text.put_hex(bytes),
        "base64" => bytes.chunks(LINE_BYTES).for_each(|line| {
            text.put(STANDARD.encode(line));
            text.extend((line.len() == LINE_BYTES).then_some(b'\n'));
        }),
        "escape" => bytes.iter().for_each(|&byte| match byte {
            b'\\' => text.put("\\\\"),
            1..=127 => text.push(byte),
            _ => text.put(format!("\\{byte:03o}")),
        }),
        _ => return Err(unknown_encoding(format)),
    }
    Ok(text.into())
}

fn decode(_: &mut Context, args: &[Value]) -> PgResult<Value> {
    let (text, format) = (args[0].bytes(), args[1].text()?);
    let bytes = match format.to_ascii_lowercase().as_str() {
        "hex" => input::unhex(text)?,
        "escape" => input::unescape_bytea(text)?,
        "base64" => {
            let symbols: Vec<u8> = text
                .iter()
                .copied()
                .filter(|b| !b.is_ascii_whitespace())
                .collect();
            STANDARD
                .decode(symbols)
                .map_err(|error| invalid(format!("invalid base64 sequence: {error}")))?
        }
        _ => return Err(unknown_encoding(format)),
    };
    Ok(bytes.into())
}

fn convert(_: &mut Context, args: &[Value]) -> PgResult<Value> {
    let encoding = args[1].text()?;
    if !["utf8", "utf-8"].contains(&encoding.to_ascii_lowercase().as_str()) {
        return Err(unsupported(&format!(
            "conversion to or from encoding \"{encoding}\""
        )));
    }
    utf8(args[0].bytes()).map(|_| args[0].clone())
}
