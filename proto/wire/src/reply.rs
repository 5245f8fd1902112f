//! What a server sends. Each function appends one message to the caller's buffer.

use bytes::{BufMut, BytesMut};

use crate::{Format, Oid, PgError, ProtocolVersion, Severity};

/// Appends a message whose body `write` appends. Callers keep bodies under 2 GiB.
#[inline]
pub fn message<T>(out: &mut BytesMut, tag: u8, write: impl FnOnce(&mut BytesMut) -> T) -> T {
    out.put_slice(&[tag, 0, 0, 0, 0]);
    let start = out.len() - 4;
    let result = write(out);
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
    result
}

/// A NUL in `text` would end the field early and shift all others, so the text stops there.
fn put_cstr(out: &mut BytesMut, text: &str) {
    let end = memchr::memchr(0, text.as_bytes()).unwrap_or(text.len());
    out.put_slice(&text.as_bytes()[..end]);
    out.put_u8(0);
}

macro_rules! empty_messages {
    ($($name:ident = $tag:literal;)*) => {$(
        #[inline]
        pub fn $name(out: &mut BytesMut) {
            out.put_slice(&[$tag, 0, 0, 0, 4]);
        }
    )*};
}

empty_messages! {
    parse_complete = b'1';
    bind_complete = b'2';
    close_complete = b'3';
    no_data = b'n';
    portal_suspended = b's';
    empty_query_response = b'I';
    copy_done = b'c';
}

/// An authentication request: `code` 0 is success, and 10 to 12 are the steps of SASL.
pub fn authentication(out: &mut BytesMut, code: u32, data: &[u8]) {
    message(out, b'R', |out| {
        out.put_u32(code);
        out.put_slice(data);
    });
}

pub fn negotiate_protocol_version(out: &mut BytesMut, newest: ProtocolVersion, unknown: &[String]) {
    message(out, b'v', |out| {
        out.put_u16(3);
        out.put_u16(newest.minor);
        out.put_u32(unknown.len() as u32);
        unknown.iter().for_each(|option| put_cstr(out, option));
    });
}

pub fn parameter_status(out: &mut BytesMut, name: &str, value: &str) {
    message(out, b'S', |out| {
        put_cstr(out, name);
        put_cstr(out, value);
    });
}

pub fn backend_key_data(out: &mut BytesMut, pid: i32, key: &[u8]) {
    message(out, b'K', |out| {
        out.put_i32(pid);
        out.put_slice(key);
    });
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum TransactionStatus {
    Idle = b'I',
    InTransaction = b'T',
    Failed = b'E',
}

#[inline]
pub fn ready_for_query(out: &mut BytesMut, status: TransactionStatus) {
    out.put_slice(&[b'Z', 0, 0, 0, 5, status as u8]);
}

pub fn command_complete(out: &mut BytesMut, tag: &str) {
    message(out, b'C', |out| put_cstr(out, tag));
}

/// An ErrorResponse or, below the severity of an error, a NoticeResponse.
pub fn report(out: &mut BytesMut, error: &PgError) {
    let tag = if error.severity >= Severity::Error {
        b'E'
    } else {
        b'N'
    };
    let position = error.position.map(|position| position.to_string());
    let fields = [
        (b'S', Some(error.severity.as_str())),
        (b'V', Some(error.severity.as_str())),
        (b'C', Some(error.code.as_str())),
        (b'M', Some(error.message.as_str())),
        (b'D', error.detail.as_deref()),
        (b'H', error.hint.as_deref()),
        (b'P', position.as_deref()),
    ];
    message(out, tag, |out| {
        for (code, text) in fields {
            if let Some(text) = text {
                out.put_u8(code);
                put_cstr(out, text);
            }
        }
        out.put_u8(0);
    });
}

/// A column of a result.
#[derive(Clone, Copy, Debug)]
pub struct Column<'a> {
    pub name: &'a str,
    pub type_oid: Oid,
    /// -1 for a type of varying size.
    pub type_len: i16,
    pub format: Format,
}

impl<'a> Column<'a> {
    const fn new(name: &'a str, type_oid: u32, type_len: i16) -> Column<'a> {
        Column {
            name,
            type_oid: Oid(type_oid),
            type_len,
            format: Format::Text,
        }
    }

    pub const fn text(name: &'a str) -> Column<'a> {
        Column::new(name, 25, -1)
    }

    pub const fn int4(name: &'a str) -> Column<'a> {
        Column::new(name, 23, 4)
    }

    pub const fn int8(name: &'a str) -> Column<'a> {
        Column::new(name, 20, 8)
    }
}

pub fn row_description(out: &mut BytesMut, columns: &[Column<'_>]) {
    message(out, b'T', |out| {
        out.put_u16(columns.len() as u16);
        for column in columns {
            put_cstr(out, column.name);
            out.put_u32(0); // no table
            out.put_u16(0);
            out.put_u32(column.type_oid.0);
            out.put_i16(column.type_len);
            out.put_i32(-1); // no type modifier
            out.put_u16(column.format as u16);
        }
    });
}

pub fn parameter_description(out: &mut BytesMut, types: &[Oid]) {
    message(out, b't', |out| {
        out.put_u16(types.len() as u16);
        types.iter().for_each(|oid| out.put_u32(oid.0));
    });
}

pub fn data_row(out: &mut BytesMut, values: &[Option<impl AsRef<[u8]>>]) {
    message(out, b'D', |out| {
        out.put_u16(values.len() as u16);
        for value in values {
            match value {
                None => out.put_i32(-1),
                Some(value) => {
                    out.put_u32(value.as_ref().len() as u32);
                    out.put_slice(value.as_ref());
                }
            }
        }
    });
}

pub fn copy_both_response(out: &mut BytesMut) {
    message(out, b'W', |out| out.put_slice(&[0, 0, 0]));
}
