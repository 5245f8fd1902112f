//! Matching of LIKE patterns.

use walrelay_wire::{PgError, PgResult, SqlState};

/// Whether `text` matches `pattern`, in which `_` stands for one byte unless the text is `utf8`.
///
/// Backtracking can take quadratic time, so `step` is called before each step and may fail to end it.
pub fn like(
    text: &[u8],
    pattern: &[u8],
    utf8: bool,
    mut step: impl FnMut() -> PgResult<()>,
) -> PgResult<bool> {
    let after = |at: usize| {
        let continuations = text[at + 1..]
            .iter()
            .take_while(|&&byte| utf8 && byte & 0xC0 == 0x80);
        at + 1 + continuations.count()
    };
    let (mut in_text, mut in_pattern) = (0, 0);
    // Where to go on if the last `%` has to take another character.
    let mut retry = None;
    while in_text < text.len() {
        step()?;
        (in_text, in_pattern) = match pattern[in_pattern..] {
            [b'%', ..] => *retry.insert((in_text, in_pattern + 1)),
            [b'_', ..] => (after(in_text), in_pattern + 1),
            [b'\\'] => {
                let message = "LIKE pattern must not end with escape character";
                return Err(PgError::new(SqlState::INVALID_ESCAPE_SEQUENCE, message));
            }
            [b'\\', byte, ..] if byte == text[in_text] => (in_text + 1, in_pattern + 2),
            [byte, ..] if byte != b'\\' && byte == text[in_text] => (in_text + 1, in_pattern + 1),
            _ => match retry {
                Some((from, resume)) => *retry.insert((after(from), resume)),
                None => return Ok(false),
            },
        };
    }
    Ok(pattern[in_pattern..].iter().all(|&byte| byte == b'%'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_count_characters() {
        for (text, pattern, expected) in [
            ("", "%", true),
            ("abcabd", "%ab_", true),
            ("abcab", "%ab_", false),
            ("é", "_", true),
            ("é", "__", false),
            ("a%", r"a\%", true),
            ("ab", r"a\%", false),
        ] {
            let matched = like(text.as_bytes(), pattern.as_bytes(), true, || Ok(()));
            assert_eq!(matched, Ok(expected), "{text} LIKE {pattern}");
        }
    }
}
