//! Text of any encoding inside a `String`, without loss.
//!
//! Commands and error messages are strings, but the names in them are in a client's or a database's
//! encoding. Each byte that is not UTF-8 becomes one of the last 128 code points, which are for
//! private use, until it reaches a place that knows the encoding.

const BASE: u32 = 0x10FF00;

fn byte_of(c: char) -> Option<u8> {
    let byte = u32::from(c).checked_sub(BASE)? as u8;
    (!byte.is_ascii()).then_some(byte)
}

pub fn escape(bytes: &[u8]) -> String {
    let stand_in = |&byte: &u8| char::from_u32(BASE + u32::from(byte));
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match byte_of(c) {
                None => text.push(c),
                Some(_) => text.extend(c.to_string().as_bytes().iter().filter_map(stand_in)),
            }
        }
        text.extend(chunk.invalid().iter().filter_map(stand_in));
    }
    text
}

pub fn unescape(text: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    for c in text.chars() {
        match byte_of(c) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(c.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_come_back() {
        assert_eq!(escape("é€".as_bytes()), "é€");
        for bytes in [&b"a\xe9\xe2\x82"[..], "\u{10FF80}\u{10FF41}".as_bytes()] {
            assert_eq!(unescape(&escape(bytes)), bytes);
        }
    }
}
