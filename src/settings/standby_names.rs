//! The grammar of `synchronous_standby_names`:
//!
//! ```text
//! [FIRST] n (name, ...)  |  ANY n (name, ...)  |  name, ...
//! ```

use std::fmt;

use walrelay_wire::SqlState;

use super::invalid::Invalid;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StandbyNames {
    pub method: Method,
    /// How many standbys must acknowledge. At least one.
    pub count: usize,
    names: Vec<String>,
    text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// The connected standbys that are listed earliest.
    First,
    /// Whichever listed standbys are furthest.
    Any,
}

impl StandbyNames {
    /// The priority of a standby with this `application_name`: 1 is the best, 0 is not listed.
    pub fn priority(&self, application_name: &str) -> usize {
        let matches = |name: &String| name == "*" || name.eq_ignore_ascii_case(application_name);
        match (self.names.iter().position(matches), self.method) {
            (None, _) => 0,
            (Some(index), Method::First) => index + 1,
            (Some(_), Method::Any) => 1,
        }
    }

    pub fn parse(text: &str) -> Result<StandbyNames, Invalid> {
        let mut tokens = Tokens(text);
        let mut ahead = tokens;
        let method = match (ahead.next()?.0, ahead.next()?.0) {
            (Token::Method(method), _) => tokens.next().map(|_| Some(method))?,
            (Token::Number(_), Token::Sign('(')) => Some(Method::First),
            _ => None,
        };
        let (count, names) = match method {
            Some(_) => (tokens.count()?, tokens.names(Token::Sign(')'))?),
            None => (1, tokens.names(Token::End)?),
        };
        tokens.expect(Token::End)?;
        if count == 0 {
            let detail = "The number of synchronous standbys (0) must be greater than zero.";
            return Err(Invalid::detail(detail));
        }
        Ok(StandbyNames {
            method: method.unwrap_or(Method::First),
            count,
            names,
            text: text.to_owned(),
        })
    }
}

/// The setting as it was written.
impl fmt::Display for StandbyNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[derive(PartialEq)]
enum Token<'a> {
    Method(Method),
    Number(&'a str),
    Name(String),
    Sign(char),
    End,
}

/// The text that is left to read.
#[derive(Clone, Copy)]
struct Tokens<'a>(&'a str);

impl<'a> Tokens<'a> {
    /// The next token and its spelling.
    fn next(&mut self) -> Result<(Token<'a>, &'a str), Invalid> {
        let text = self.0.trim_ascii_start();
        let run = |part: fn(char) -> bool| &text[..text.find(|c| !part(c)).unwrap_or(text.len())];
        let (token, len) = match text.chars().next() {
            None => (Token::End, 0),
            Some('*') => (Token::Name("*".into()), 1),
            Some('"') => quoted(text)?,
            Some('0'..='9') => {
                let digits = run(|c| c.is_ascii_digit());
                (Token::Number(digits), digits.len())
            }
            Some(c) if is_letter(c) => {
                let word = run(|c| is_letter(c) || c.is_ascii_digit() || c == '$');
                let token = match word.to_ascii_lowercase().as_str() {
                    "first" => Token::Method(Method::First),
                    "any" => Token::Method(Method::Any),
                    _ => Token::Name(word.into()),
                };
                (token, word.len())
            }
            Some(c) => (Token::Sign(c), 1),
        };
        self.0 = &text[len..];
        Ok((token, &text[..len]))
    }

    fn expect(&mut self, expected: Token<'_>) -> Result<(), Invalid> {
        match self.next()? {
            (token, _) if token == expected => Ok(()),
            (_, spelling) => Err(unexpected(spelling)),
        }
    }

    /// Reads `n (`.
    fn count(&mut self) -> Result<usize, Invalid> {
        let count = match self.next()? {
            (Token::Number(digits), _) => digits.parse().map_err(|_| unexpected(digits))?,
            (_, spelling) => return Err(unexpected(spelling)),
        };
        self.expect(Token::Sign('(')).map(|()| count)
    }

    fn names(&mut self, end: Token<'_>) -> Result<Vec<String>, Invalid> {
        let mut names = Vec::new();
        loop {
            names.push(match self.next()? {
                (Token::Name(name), _) => name,
                (Token::Number(digits), _) => digits.into(),
                (_, spelling) => return Err(unexpected(spelling)),
            });
            match self.next()? {
                (Token::Sign(','), _) => {}
                (token, _) if token == end => return Ok(names),
                (_, spelling) => return Err(unexpected(spelling)),
            }
        }
    }
}

fn is_letter(c: char) -> bool {
    c.is_ascii_alphabetic() || c == '_' || !c.is_ascii()
}

/// The quoted name that `text` starts with, and the length of its spelling.
fn quoted(text: &str) -> Result<(Token<'_>, usize), Invalid> {
    let mut end = 0;
    while text[end..].starts_with('"') {
        let unterminated = || syntax("unterminated quoted identifier at end of input".into());
        end += 2 + text[end + 1..].find('"').ok_or_else(unterminated)?;
    }
    Ok((Token::Name(text[1..end - 1].replace("\"\"", "\"")), end))
}

fn unexpected(spelling: &str) -> Invalid {
    syntax(match spelling {
        "" => "syntax error at end of input".into(),
        _ => format!("syntax error at or near \"{spelling}\""),
    })
}

fn syntax(detail: String) -> Invalid {
    Invalid::Detail(SqlState::SYNTAX_ERROR, detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_form() {
        for (text, method, count, names) in [
            ("a", Method::First, 1, vec!["a"]),
            ("a, 2 ,*", Method::First, 1, vec!["a", "2", "*"]),
            ("2", Method::First, 1, vec!["2"]),
            ("2(a,b)", Method::First, 2, vec!["a", "b"]),
            ("first 3 (é$1)", Method::First, 3, vec!["é$1"]),
            (
                r#" ANY 2 ("any", "a-""b", "") "#,
                Method::Any,
                2,
                vec!["any", "a-\"b", ""],
            ),
        ] {
            let parsed = StandbyNames::parse(text).unwrap();
            assert_eq!((parsed.method, parsed.count), (method, count), "{text}");
            assert_eq!(parsed.names, names);
        }
    }

    #[test]
    fn errors_point_at_the_token() {
        for (text, near) in [
            ("a-b", "-"),
            ("a b", "b"),
            ("any (a)", "("),
            ("1 (a))", ")"),
            ("1 ()", ")"),
            ("a, first", "first"),
            ("2 (a", ""),
            ("a,", ""),
        ] {
            assert_eq!(StandbyNames::parse(text), Err(unexpected(near)), "{text}");
        }
        assert!(StandbyNames::parse("0 (a)").is_err());
        assert!(StandbyNames::parse("\"a\"\"").is_err());
    }

    #[test]
    fn priority_is_the_first_match_in_any_case() {
        let first = StandbyNames::parse("a, \"B\", *").unwrap();
        assert_eq!(["A", "b", "c"].map(|name| first.priority(name)), [1, 2, 3]);
        let any = StandbyNames::parse("ANY 1 (a, b)").unwrap();
        assert_eq!(["a", "b", "c"].map(|name| any.priority(name)), [1, 1, 0]);
    }
}
