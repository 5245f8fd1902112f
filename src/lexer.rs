//! Cuts SQL into tokens by PostgreSQL's lexical rules.
//!
//! The lexer also handles statements that walrelay cannot parse, because a relay routes every
//! statement by its tokens, and must not mistake text in a string or a comment for a name.

use std::borrow::Cow;

use walrelay_wire::{MAX_NAME_BYTES, PgError, PgResult, SqlState};

const OPERATOR_BYTES: &[u8] = b"+-*/<>=~!@#%^&|`?";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A keyword or a bare identifier.
    Word,
    QuotedName,
    String,
    /// A string in which a backslash escapes.
    EscapeString,
    DollarString,
    Number,
    Parameter,
    /// An operator or a punctuation mark.
    Symbol,
}

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub kind: Kind,
    /// As written, quotes included.
    pub text: &'a str,
    /// The offset in bytes.
    pub at: usize,
}

/// An error at a byte offset. [`count_characters`] converts it to what clients expect.
pub fn error_at(code: SqlState, message: impl Into<String>, at: usize) -> PgError {
    PgError::new(code, message).with_position(at + 1)
}

/// Turns the position of an error in `sql` from bytes into characters.
pub fn count_characters(mut error: PgError, sql: &str) -> PgError {
    let before = |position: usize| {
        sql.char_indices()
            .take_while(|c| c.0 + 1 < position)
            .count()
    };
    error.position = error.position.map(|position| before(position) + 1);
    error
}

/// Checks that a client's `bytes` are valid text: UTF-8, with no NUL.
pub fn utf8(bytes: &[u8]) -> PgResult<&str> {
    let bad = match str::from_utf8(bytes) {
        Ok(text) if !bytes.contains(&0) => return Ok(text),
        Ok(_) => 0,
        Err(error) => bytes[error.valid_up_to()],
    };
    let message = format!("invalid byte sequence for encoding \"UTF8\": 0x{bad:02x}");
    Err(PgError::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message))
}

/// Whether `token` is one of the keywords in `words`, which spaces separate.
pub fn is_among(token: &Token<'_>, words: &str) -> bool {
    token.kind == Kind::Word && words.split(' ').any(|word| token.is(word))
}

/// The first word of `sql`, as written. Empty if `sql` does not start with a word.
pub fn first_keyword(sql: &str) -> &str {
    let mut tokens = Lexer::new(sql).map_while(Result::ok);
    let first = tokens.find(|token| !token.is(";") && !token.is("("));
    first
        .filter(|token| matches!(token.kind, Kind::Word))
        .map_or("", |token| token.text)
}

/// Truncates an identifier to 63 bytes, as PostgreSQL does.
pub fn clip_name(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

impl<'a> Token<'a> {
    /// Whether this is the symbol, or the keyword, `text`.
    pub fn is(&self, text: &str) -> bool {
        matches!(self.kind, Kind::Word | Kind::Symbol) && self.text.eq_ignore_ascii_case(text)
    }

    /// The identifier, folded to lower case unless it is quoted.
    pub fn name(&self) -> Option<Cow<'a, str>> {
        match self.kind {
            Kind::Word if self.text.bytes().any(|b| b.is_ascii_uppercase()) => {
                Some(clip_name(self.text).to_ascii_lowercase().into())
            }
            Kind::Word => Some(clip_name(self.text).into()),
            Kind::QuotedName => {
                let (prefix, rest) = self.text.split_once('"')?;
                let name = match prefix {
                    "" => rest[..rest.len() - 1].replace("\"\"", "\""),
                    _ => unicode_name(&self.text[prefix.len()..])?,
                };
                Some(clip_name(&name).to_owned().into())
            }
            _ => None,
        }
    }

    pub fn is_string(&self) -> bool {
        matches!(
            self.kind,
            Kind::String | Kind::EscapeString | Kind::DollarString
        )
    }

    /// The value of a string.
    pub fn string(&self) -> PgResult<String> {
        let opening = self.text.find('\'').map_or(0, |quote| quote + 1);
        match self.kind {
            Kind::DollarString => {
                let tag = self.text[1..].find('$').map_or(0, |end| end + 2);
                Ok(self.text[tag..self.text.len() - tag].to_owned())
            }
            Kind::EscapeString => unescape(&self.text[opening..self.text.len() - 1], self.at),
            _ => Ok(self.text[opening..self.text.len() - 1].replace("''", "'")),
        }
    }

    pub fn syntax_error(&self) -> PgError {
        near("syntax error", self.text, self.at)
    }
}

fn near(problem: &str, text: &str, at: usize) -> PgError {
    let text = &text[..text.floor_char_boundary(1000)];
    error_at(
        SqlState::SYNTAX_ERROR,
        format!("{problem} at or near \"{text}\""),
        at,
    )
}

/// Takes up to `most` digits off `rest`, and says how many there were.
fn take_digits(rest: &mut &[u8], radix: u32, most: usize) -> (u32, usize) {
    let digits = rest
        .iter()
        .take(most)
        .map_while(|&b| char::from(b).to_digit(radix));
    let (value, count) = digits.fold((0, 0), |(value, count), digit| {
        (value * radix + digit, count + 1)
    });
    *rest = &rest[count..];
    (value, count)
}

fn unescape(text: &str, at: usize) -> PgResult<String> {
    let mut out = Vec::with_capacity(text.len());
    let mut rest = text.as_bytes();
    while let Some(&byte) = rest.split_off_first() {
        if byte != b'\\' {
            if byte == b'\'' {
                rest.split_off_first();
            }
            out.push(byte);
        } else if matches!(rest.first(), Some(b'0'..=b'7')) {
            out.push(take_digits(&mut rest, 8, 3).0 as u8);
        } else {
            match rest.split_off_first().copied().unwrap_or(b'\\') {
                b'b' => out.push(8),
                b'f' => out.push(12),
                b'n' => out.push(b'\n'),
                b'r' => out.push(b'\r'),
                b't' => out.push(b'\t'),
                b'x' if rest.first().is_some_and(u8::is_ascii_hexdigit) => {
                    out.push(take_digits(&mut rest, 16, 2).0 as u8);
                }
                letter @ (b'u' | b'U') => {
                    let character = code_point(&mut rest, letter).ok_or_else(|| {
                        error_at(
                            SqlState::INVALID_ESCAPE_SEQUENCE,
                            "invalid Unicode escape",
                            at,
                        )
                    })?;
                    out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
                }
                other => out.push(other),
            }
        }
    }
    utf8(&out).map(str::to_owned)
}

fn code_point(rest: &mut &[u8], letter: u8) -> Option<char> {
    let wanted = if letter == b'u' { 4 } else { 8 };
    let (high, count) = take_digits(rest, 16, wanted);
    if count < wanted {
        return None;
    }
    if !(0xD800..0xDC00).contains(&high) {
        return char::from_u32(high);
    }
    *rest = rest.strip_prefix(b"\\u")?;
    let (low, _) = take_digits(rest, 16, 4);
    char::decode_utf16([high as u16, low as u16]).next()?.ok()
}

/// The value of what follows the `U&` of a name, or `None` if an escape in it is wrong.
fn unicode_name(text: &str) -> Option<String> {
    let mut tokens = Lexer::new(text).flatten();
    let quoted = tokens.next()?.text;
    let escape = match tokens.nth(1) {
        Some(string) => *string.string().ok()?.as_bytes().first()?,
        None => b'\\',
    };
    let name = quoted[1..quoted.len() - 1].replace("\"\"", "\"");
    let (mut rest, mut units) = (name.as_str(), Vec::new());
    while let Some((before, after)) = rest.split_once(char::from(escape)) {
        units.extend(before.encode_utf16());
        let (skipped, wanted) = match after.as_bytes().first()? {
            b'+' => (1, 6),
            &first if first == escape => (1, 0),
            _ => (0, 4),
        };
        let (value, count) = take_digits(&mut &after.as_bytes()[skipped..], 16, wanted);
        match (count, u16::try_from(value)) {
            _ if count < wanted => return None,
            (0, _) => units.push(escape.into()),
            (_, Ok(unit)) => units.push(unit),
            _ => units.extend(&*char::from_u32(value)?.encode_utf16(&mut [0; 2])),
        }
        rest = after.get(skipped + wanted..)?;
    }
    units.extend(rest.encode_utf16());
    String::from_utf16(&units).ok()
}

fn starts_word(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || !byte.is_ascii()
}

fn run(bytes: &[u8], from: usize, belongs: impl Fn(u8) -> bool) -> usize {
    from + bytes[from..].iter().take_while(|&&b| belongs(b)).count()
}

/// Yields tokens until the text ends or an error was yielded.
pub struct Lexer<'a> {
    sql: &'a str,
    at: usize,
    /// The opposite of `standard_conforming_strings`.
    backslashes: bool,
}

impl<'a> Lexer<'a> {
    pub fn new(sql: &'a str) -> Lexer<'a> {
        Lexer {
            sql,
            at: 0,
            backslashes: false,
        }
    }

    pub fn with_standard_strings(self, standard: bool) -> Lexer<'a> {
        Lexer {
            backslashes: !standard,
            ..self
        }
    }

    fn unterminated(&self, what: &str) -> PgError {
        near(
            &format!("unterminated {what}"),
            &self.sql[self.at..],
            self.at,
        )
    }

    fn skip_blanks(&mut self) -> PgResult<()> {
        let bytes = self.sql.as_bytes();
        loop {
            match bytes[self.at..] {
                [b' ' | b'\t'..=b'\r', ..] => self.at += 1,
                [b'-', b'-', ..] => self.at = run(bytes, self.at, |b| b != b'\n' && b != b'\r'),
                [b'/', b'*', ..] => {
                    let (mut end, mut depth) = (self.at + 2, 1usize);
                    while depth > 0 {
                        (end, depth) = match bytes[end..] {
                            [] => return Err(self.unterminated("/* comment")),
                            [b'/', b'*', ..] => (end + 2, depth + 1),
                            [b'*', b'/', ..] => (end + 2, depth - 1),
                            _ => (end + 1, depth),
                        };
                    }
                    self.at = end;
                }
                _ => return Ok(()),
            }
        }
    }

    /// The length of what `rest[opening]` quotes.
    fn quoted(&self, rest: &[u8], opening: usize, backslashes: bool) -> PgResult<usize> {
        let quote = rest[opening];
        let escape = if backslashes { b'\\' } else { quote };
        let mut end = opening + 1;
        while let Some(found) = rest
            .get(end..)
            .and_then(|s| memchr::memchr2(quote, escape, s))
        {
            end += found;
            if rest[end] == quote && rest.get(end + 1) != Some(&quote) {
                return Ok(end + 1);
            }
            end += 2;
        }
        Err(self.unterminated(if quote == b'"' {
            "quoted identifier"
        } else {
            "quoted string"
        }))
    }

    /// The length of a `U&"..."` name, with its UESCAPE clause if it has one.
    fn unicode_quoted(&self, rest: &[u8]) -> PgResult<usize> {
        let length = self.quoted(rest, 2, false)?;
        let mut after = Lexer {
            at: self.at + length,
            ..*self
        };
        after.skip_blanks()?;
        let word = self.sql.get(after.at..after.at + 7);
        if !word.is_some_and(|word| word.eq_ignore_ascii_case("uescape")) {
            return Ok(length);
        }
        after.at += 7;
        after.skip_blanks()?;
        Ok(match self.sql.as_bytes()[after.at..] {
            [b'\'', _, b'\'', ..] => after.at + 3 - self.at,
            _ => length,
        })
    }

    fn dollar(&self, rest: &[u8]) -> PgResult<(Kind, usize)> {
        let tag = run(rest, 1, |b| starts_word(b) || b.is_ascii_digit());
        if rest.get(tag) != Some(&b'$') {
            return Ok((Kind::Symbol, 1));
        }
        let (tag, body) = rest.split_at(tag + 1);
        let length = memchr::memmem::find(body, tag);
        let length = length.ok_or_else(|| self.unterminated("dollar-quoted string"))?;
        Ok((Kind::DollarString, length + 2 * tag.len()))
    }

    fn scan(&mut self) -> PgResult<Option<Token<'a>>> {
        self.skip_blanks()?;
        let rest = &self.sql.as_bytes()[self.at..];
        let (kind, length) = match *rest {
            [] => return Ok(None),
            [b'\'', ..] if self.backslashes => (Kind::EscapeString, self.quoted(rest, 0, true)?),
            [b'\'', ..] => (Kind::String, self.quoted(rest, 0, false)?),
            [b'e' | b'E', b'\'', ..] => (Kind::EscapeString, self.quoted(rest, 1, true)?),
            [b'u' | b'U', b'&', b'"', ..] => (Kind::QuotedName, self.unicode_quoted(rest)?),
            [b'"', ..] => match self.quoted(rest, 0, false)? {
                2 => return Err(near("zero-length delimited identifier", "\"\"", self.at)),
                length => (Kind::QuotedName, length),
            },
            [b'$', b'0'..=b'9', ..] => (Kind::Parameter, run(rest, 1, |b| b.is_ascii_digit())),
            [b'$', ..] => self.dollar(rest)?,
            [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => (Kind::Number, number(rest)),
            [b':', b':' | b'=', ..] => (Kind::Symbol, 2),
            [first, ..] if starts_word(first) => (
                Kind::Word,
                run(rest, 1, |b| {
                    starts_word(b) || b.is_ascii_digit() || b == b'$'
                }),
            ),
            [first, ..] if OPERATOR_BYTES.contains(&first) => (Kind::Symbol, operator(rest)),
            _ => (Kind::Symbol, 1),
        };
        let at = self.at;
        self.at += length;
        Ok(Some(Token {
            kind,
            text: &self.sql[at..self.at],
            at,
        }))
    }
}

/// Letters that follow digits stay in the token, for the parser to refuse.
fn number(rest: &[u8]) -> usize {
    let mut end = run(rest, 0, |b| b.is_ascii_digit());
    if rest.get(end) == Some(&b'.') {
        end = run(rest, end + 1, |b| b.is_ascii_digit());
    }
    if let [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] = rest[end..] {
        end += 2;
    }
    run(rest, end, |b| starts_word(b) || b.is_ascii_digit())
}

fn operator(rest: &[u8]) -> usize {
    let belongs = |&end: &usize| match rest[end..] {
        [b'-', b'-', ..] | [b'/', b'*', ..] | [] => false,
        [byte, ..] => OPERATOR_BYTES.contains(&byte),
    };
    let mut end = 1 + (1..MAX_NAME_BYTES).take_while(belongs).count();
    // `a<-1` holds two operators, as the SQL standard wants.
    if rest[..end].iter().all(|b| b"+-*/<>=".contains(b)) {
        while end > 1 && matches!(rest[end - 1], b'+' | b'-') {
            end -= 1;
        }
    }
    end
}

impl<'a> Iterator for Lexer<'a> {
    type Item = PgResult<Token<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.scan()
            .inspect_err(|_| self.at = self.sql.len())
            .transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(sql: &str) -> Vec<&str> {
        Lexer::new(sql).map(|token| token.unwrap().text).collect()
    }

    #[test]
    fn quotes_and_comments_hide_what_is_in_them() {
        assert_eq!(
            texts("a/* /* ; */ */'';'b'';' -- ;\n$x$ $$; $x$\"c\"\";\"E'\\';'"),
            [
                "a",
                "''",
                ";",
                "'b'';'",
                "$x$ $$; $x$",
                "\"c\"\";\"",
                "E'\\';'"
            ]
        );
    }

    #[test]
    fn a_name_may_have_unicode_escapes() {
        for (sql, expected) in [
            (r#"U&"d\0061t\+000061""""#, Some("data\"")),
            (r#"u&"!D83D!DE00!!\" /**/ UESCAPE '!'"#, Some("😀!\\")),
            (r#"U&"\00""#, None),
        ] {
            let tokens: Vec<_> = Lexer::new(sql).flatten().collect();
            assert_eq!(tokens.len(), 1, "{sql}");
            assert_eq!(tokens[0].name().as_deref(), expected);
        }
    }

    #[test]
    fn signs_leave_standard_operators() {
        assert_eq!(texts("a<-1.5e-3::b"), ["a", "<", "-", "1.5e-3", "::", "b"]);
        assert_eq!(texts("a@-$1*/**/b"), ["a", "@-", "$1", "*", "b"]);
    }

    #[test]
    fn positions_count_characters() {
        let error = Lexer::new("éé 'x").find_map(Result::err).unwrap();
        assert_eq!(count_characters(error, "éé 'x").position, Some(4));
    }

    proptest::proptest! {
        #[test]
        fn any_text_is_cut_without_panic(sql in r#"(U&")?[a-eEuUx0-9é$'"\\/*+<. -]{0,24}"#) {
            for token in Lexer::new(&sql).flatten() {
                proptest::prop_assert_eq!(&sql[token.at..][..token.text.len()], token.text);
                token.name();
                let _ = token.is_string().then(|| token.string());
            }
        }
    }
}
