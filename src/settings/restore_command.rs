//! `restore_command`: a shell command with PostgreSQL's placeholders.

use super::invalid::Invalid;
use super::kinds::Kind;

/// Every `%` in it starts a placeholder that is known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RestoreCommand(String);

impl RestoreCommand {
    /// The command that copies `file` to `path`. `oldest` is the oldest segment still wanted.
    pub fn expand(&self, file: &str, path: &str, oldest: &str) -> String {
        substitute(&self.0, [file, path, oldest]).unwrap_or_default()
    }
}

/// `None` if `text` has an unknown placeholder.
fn substitute(mut text: &str, [file, path, oldest]: [&str; 3]) -> Option<String> {
    let mut command = String::new();
    while let Some((before, after)) = text.split_once('%') {
        command += before;
        command += match after.bytes().next()? {
            b'f' => file,
            b'p' => path,
            b'r' => oldest,
            b'%' => "%",
            _ => return None,
        };
        text = &after[1..];
    }
    Some(command + text)
}

pub struct ShellCommand;

impl Kind for ShellCommand {
    type Value = RestoreCommand;

    fn parse(&self, text: &str) -> Result<RestoreCommand, Invalid> {
        let detail = "The placeholders are %f, %p and %r. Write %% for a percent sign.";
        substitute(text, [""; 3]).ok_or_else(|| Invalid::detail(detail))?;
        Ok(RestoreCommand(text.to_owned()))
    }

    fn show(&self, value: &RestoreCommand) -> String {
        value.0.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_are_replaced_once() {
        let command = ShellCommand.parse("é %%f %f%p %r").unwrap();
        assert_eq!(command.expand("%p", "P", "R"), "é %f %pP R");
        for text in ["cp %", "date +%Y", "%é"] {
            assert!(ShellCommand.parse(text).is_err(), "{text}");
        }
    }
}
