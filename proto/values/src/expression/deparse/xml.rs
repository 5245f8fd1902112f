//! The XML constructs that have syntax of their own.

use super::Casts::{Hidden, Shown};
use super::{Writer, odd, stored, word};
use crate::filter::tree::Node;
use crate::{Put, quote_identifier};
use walrelay_wire::PgResult;

impl Writer<'_> {
    pub(super) fn xml(&mut self, node: Node<'_>) -> PgResult<()> {
        let args = node.children("args")?;
        let kind = || word(node, "xmloption", &["DOCUMENT", "CONTENT"]);
        match (node.get::<u8>("op")?, &args[..]) {
            (0, _) => self.list(["XMLCONCAT(", ", ", ""], &args, Shown)?,
            (op @ (1 | 4), _) => {
                let function = if op == 1 { "XMLELEMENT" } else { "XMLPI" };
                self.text.put(format!("{function}(NAME "));
                self.xml_name(node, &node.string("name")?)?;
                self.xml_named(node, ", XMLATTRIBUTES(", ")")?;
                for &arg in &args {
                    self.wrap(", ", arg, Shown, "")?;
                }
            }
            (2, _) => self.xml_named(node, "XMLFOREST(", "")?,
            (3, &[text, keeps_space]) => {
                let space = match stored(keeps_space)?.as_deref() {
                    Some([0]) => " STRIP WHITESPACE",
                    _ => " PRESERVE WHITESPACE",
                };
                self.wrap(&format!("XMLPARSE({} ", kind()?), text, Shown, space)?;
            }
            (5, &[document, version, standalone]) => {
                self.wrap("XMLROOT(", document, Shown, ", VERSION ")?;
                match version.kind() == "CONST" && stored(version)?.is_none() {
                    true => self.text.put("NO VALUE"),
                    false => self.node(version, Hidden)?,
                }
                self.text.put(match stored(standalone)?.as_deref() {
                    Some([0, ..]) => ", STANDALONE YES",
                    Some([1, ..]) => ", STANDALONE NO",
                    Some([2, ..]) => ", STANDALONE NO VALUE",
                    _ => "",
                });
            }
            (6, &[value]) => {
                self.wrap(&format!("XMLSERIALIZE({} ", kind()?), value, Shown, " AS ")?;
                self.type_name(node.get("type")?, node.get("typmod")?)?;
                // Version 15 has no such field.
                self.text.put(match node.get("indent") {
                    Ok(true) => " INDENT",
                    Ok(false) => " NO INDENT",
                    Err(_) => "",
                });
            }
            (7, &[value]) => return self.wrap("", value, Hidden, " IS DOCUMENT"),
            _ => return Err(odd(node)),
        }
        self.text.put(")");
        Ok(())
    }

    /// The values that have names, between `open` and `close` if there are any.
    fn xml_named(&mut self, node: Node<'_>, open: &str, close: &str) -> PgResult<()> {
        let (values, names) = (node.children("named_args")?, node.strings("arg_names")?);
        for (index, (&value, name)) in values.iter().zip(names).enumerate() {
            self.wrap(if index == 0 { open } else { ", " }, value, Shown, " AS ")?;
            self.xml_name(node, &name)?;
        }
        self.text.put(if values.is_empty() { "" } else { close });
        Ok(())
    }

    /// In a stored name, `_xHHHH_` stands for a character that XML does not allow there.
    fn xml_name(&mut self, node: Node<'_>, mut name: &[u8]) -> PgResult<()> {
        const ESCAPE_LEN: usize = "_xHHHH_".len();
        let escaped = |name: &[u8]| {
            let escape = name.get(..ESCAPE_LEN)?;
            let digits = escape.strip_prefix(b"_x")?.strip_suffix(b"_")?;
            let push = |code: u32, &digit: &u8| Some(code << 4 | char::from(digit).to_digit(16)?);
            digits.iter().try_fold(0, push)
        };
        let mut identifier = Vec::new();
        while let Some(&byte) = name.first() {
            let (byte, len) = match escaped(name) {
                None => (byte, 1),
                Some(code @ 1..0x80) => (code as u8, ESCAPE_LEN),
                // Its bytes depend on the database's encoding.
                Some(_) => return Err(odd(node)),
            };
            identifier.push(byte);
            name = &name[len..];
        }
        quote_identifier(&identifier, self.version, &mut self.text);
        Ok(())
    }
}
