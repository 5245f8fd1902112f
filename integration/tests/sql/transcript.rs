//! Sends the same messages to PostgreSQL and to walrelay, and compares all that they answer.

use bytes::{Buf, BufMut, Bytes};
use walrelay_integration::*;

pub type Messages = Vec<(u8, Vec<u8>)>;

pub const SYNC: (u8, Vec<u8>) = (b'S', Vec::new());
pub const FLUSH: (u8, Vec<u8>) = (b'H', Vec::new());

fn strings(texts: &[&str]) -> Vec<u8> {
    texts
        .iter()
        .flat_map(|text| text.bytes().chain([0]))
        .collect()
}

/// A message as it is on the wire.
pub fn framed((tag, body): (u8, Vec<u8>)) -> Vec<u8> {
    [
        vec![tag],
        (body.len() as u32 + 4).to_be_bytes().into(),
        body,
    ]
    .concat()
}

pub fn query(sql: &str) -> (u8, Vec<u8>) {
    (b'Q', strings(&[sql]))
}

pub fn parse(name: &str, sql: &str, types: &[u32]) -> (u8, Vec<u8>) {
    let mut body = strings(&[name, sql]);
    body.put_u16(types.len() as u16);
    types.iter().for_each(|&oid| body.put_u32(oid));
    (b'P', body)
}

/// `formats` are those of the parameters and of the results.
pub fn bind_as(
    portal: &str,
    statement: &str,
    values: &[Option<&[u8]>],
    formats: [&[u16]; 2],
) -> (u8, Vec<u8>) {
    let codes = |codes: &[u16]| {
        [&[codes.len() as u16], codes]
            .concat()
            .into_iter()
            .flat_map(u16::to_be_bytes)
    };
    let mut body = strings(&[portal, statement]);
    body.extend(codes(formats[0]));
    body.put_u16(values.len() as u16);
    for value in values {
        body.put_i32(value.map_or(-1, |value| value.len() as i32));
        body.put_slice(value.unwrap_or_default());
    }
    body.extend(codes(formats[1]));
    (b'B', body)
}

pub fn bind(portal: &str, statement: &str, values: &[&str]) -> (u8, Vec<u8>) {
    let values: Vec<_> = values.iter().map(|value| Some(value.as_bytes())).collect();
    bind_as(portal, statement, &values, [&[], &[]])
}

/// `target` is `S` or `P`, and then the name.
pub fn describe(target: &str) -> (u8, Vec<u8>) {
    (b'D', strings(&[target]))
}

pub fn close(target: &str) -> (u8, Vec<u8>) {
    (b'C', strings(&[target]))
}

pub fn execute(portal: &str, max_rows: u32) -> (u8, Vec<u8>) {
    (
        b'E',
        [strings(&[portal]), max_rows.to_be_bytes().into()].concat(),
    )
}

/// One unnamed statement, as drivers send it, without the Sync.
pub fn run(sql: &str, values: &[&str]) -> Messages {
    vec![
        parse("", sql, &[]),
        bind("", "", values),
        describe("P"),
        execute("", 0),
    ]
}

/// The statements in one implicit transaction.
pub fn pipeline(statements: &[&str]) -> Messages {
    statements
        .iter()
        .flat_map(|sql| run(sql, &[]))
        .chain([SYNC])
        .collect()
}

/// A message, without what only PostgreSQL can know: tables, source files and advice.
fn line(Message { tag, mut body }: Message) -> String {
    let text = match tag {
        b'E' | b'N' => {
            let ServerError {
                severity,
                code,
                message,
                ..
            } = ServerError::parse(body);
            format!("{severity} {code} {message}")
        }
        b'T' => {
            let count = body.get_u16();
            let column = |_| {
                let name: Bytes = body.split_to(body.iter().position(|&b| b == 0).unwrap());
                let mut rest = body.split_to(19).split_off(7);
                let (oid, length, _, format) = (
                    rest.get_u32(),
                    rest.get_i16(),
                    rest.get_i32(),
                    rest.get_u16(),
                );
                format!("{name:?}:{oid}:{length}:{format}")
            };
            (0..count).map(column).collect::<Vec<_>>().join(" ")
        }
        _ => body.escape_ascii().to_string().replace("\\x00", "."),
    };
    format!("{} {text}", char::from(tag))
}

/// The answers, up to the ReadyForQuery of the last message.
pub fn exchange(connection: &mut Conn, messages: &Messages) -> Vec<String> {
    messages
        .iter()
        .for_each(|(tag, body)| connection.send(*tag, body));
    let mut lines = Vec::new();
    let mut awaited = messages
        .iter()
        .filter(|message| matches!(message.0, b'Q' | b'S'))
        .count();
    while awaited > 0 {
        let message = connection
            .read()
            .unwrap_or_else(|| panic!("the connection ended after {lines:#?}"));
        awaited -= usize::from(message.tag == b'Z');
        lines.extend((message.tag != b'S').then(|| line(message)));
    }
    // Whether a query fails before or after its description depends on PostgreSQL's planner.
    let early = |index: usize| lines[index].starts_with("T ") && lines[index + 1].starts_with("E ");
    (0..lines.len())
        .filter(|&index| !early(index))
        .map(|index| lines[index].clone())
        .collect()
}

/// Runs all exchanges on one connection to each, and reports every difference.
#[track_caller]
pub fn assert_alike(
    postgres: &Endpoint,
    walrelay: &Endpoint,
    exchanges: impl IntoIterator<Item = Messages>,
) {
    let (mut theirs, mut ours) = (postgres.connect(), walrelay.connect());
    let mut differences = String::new();
    for messages in exchanges {
        let (expected, actual) = (
            exchange(&mut theirs, &messages),
            exchange(&mut ours, &messages),
        );
        let settings = |c: &Conn| {
            ["application_name", "DateStyle", "TimeZone"].map(|name| c.parameters[name].clone())
        };
        if expected != actual || settings(&theirs) != settings(&ours) {
            let sent: Vec<_> = messages
                .iter()
                .map(|(tag, body)| format!("{} {}", char::from(*tag), body.escape_ascii()))
                .collect();
            let (theirs, ours) = (settings(&theirs), settings(&ours));
            differences += &format!(
                "\n{sent:?}\n  PostgreSQL: {expected:?} {theirs:?}\n  walrelay:   {actual:?} {ours:?}\n"
            );
        }
    }
    assert!(differences.is_empty(), "{differences}");
}

/// Each line of a script that is not a comment, as a simple query.
pub fn script(text: &str) -> impl Iterator<Item = Messages> {
    let lines = text
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with("--"));
    lines.map(|sql| vec![query(sql)])
}
