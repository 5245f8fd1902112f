//! SQL/JSON: the constructors, `IS JSON`, and the functions that take a path.

use super::Casts::{self, Hidden, Shown};
use super::{BOOL, Writer, odd, word};
use crate::filter::tree::Node;
use crate::{Put, quote_identifier};
use walrelay_wire::PgResult;

const JSONB: u32 = 3802;

/// By `JsonFormatType`.
const FORMATS: [&str; 3] = ["", " FORMAT JSON", " FORMAT JSONB"];

/// By `JsonBehaviorType`.
#[rustfmt::skip]
const BEHAVIORS: [&str; 9] =
    ["NULL", "ERROR", "EMPTY", "TRUE", "FALSE", "UNKNOWN", "EMPTY ARRAY", "EMPTY OBJECT", "DEFAULT"];

impl Writer<'_> {
    pub(super) fn json_value(&mut self, node: Node<'_>) -> PgResult<()> {
        self.node(node.child("raw_expr")?, Hidden)?;
        self.json_format(node.child("format")?, "")
    }

    /// Writes nothing for the format that is `implied`.
    fn json_format(&mut self, format: Node<'_>, implied: &str) -> PgResult<()> {
        let name = word(format, "format_type", &FORMATS)?;
        if !name.is_empty() && name != implied {
            let encodings = ["", " ENCODING UTF8", " ENCODING UTF16", " ENCODING UTF32"];
            self.text.put(name);
            self.text.put(word(format, "encoding", &encodings)?);
        }
        Ok(())
    }

    /// `is_json` says that the result is JSON without a format that says so.
    fn json_returning(&mut self, node: Node<'_>, is_json: bool) -> PgResult<()> {
        let returning = node.child("returning")?;
        let ty = returning.get("typid")?;
        self.text.put(" RETURNING ");
        self.type_name(ty, returning.get("typmod")?)?;
        let implied = match (is_json, ty) {
            (false, _) => "",
            (true, JSONB) => FORMATS[2],
            (true, _) => FORMATS[1],
        };
        self.json_format(returning.child("format")?, implied)
    }

    pub(super) fn json_constructor(&mut self, node: Node<'_>) -> PgResult<()> {
        let (name, nulls) = match (node.get::<u8>("type")?, node.get("absent_on_null")?) {
            (1, true) => ("JSON_OBJECT", " ABSENT ON NULL"),
            (1, false) => ("JSON_OBJECT", ""),
            (2, true) => ("JSON_ARRAY", ""),
            (2, false) => ("JSON_ARRAY", " NULL ON NULL"),
            (5, _) => ("JSON", ""),
            (6, _) => ("JSON_SCALAR", ""),
            (7, _) => ("JSON_SERIALIZE", ""),
            _ => return Err(odd(node)),
        };
        self.text.put(format!("{name}("));
        for (index, arg) in node.children("args")?.into_iter().enumerate() {
            let before = match index {
                0 => "",
                _ if name == "JSON_OBJECT" && index % 2 == 1 => " : ",
                _ => ", ",
            };
            self.wrap(before, arg, Shown, "")?;
        }
        self.text.put(nulls);
        self.text.put(unique_keys(node.get("unique")?));
        if !matches!(name, "JSON" | "JSON_SCALAR") {
            self.json_returning(node, true)?;
        }
        self.text.put(")");
        Ok(())
    }

    pub(super) fn json_test(&mut self, node: Node<'_>) -> PgResult<()> {
        let kind = word(node, "item_type", &["", " OBJECT", " ARRAY", " SCALAR"])?;
        let test = format!(" IS JSON{kind}{})", unique_keys(node.get("unique_keys")?));
        self.wrap("(", node.child("expr")?, Shown, &test)
    }

    pub(super) fn json_query(&mut self, node: Node<'_>, casts: Casts) -> PgResult<()> {
        let name = word(node, "op", &["JSON_EXISTS", "JSON_QUERY", "JSON_VALUE"])?;
        let (is_test, is_query) = (name == "JSON_EXISTS", name == "JSON_QUERY");
        let (document, path) = (node.child("formatted_expr")?, node.child("path_spec")?);
        self.wrap(&format!("{name}("), document, casts, ", ")?;
        match path.kind() {
            "CONST" => self.constant(path, false)?,
            _ => self.node(path, casts)?,
        }
        let values = node.children("passing_values")?.into_iter();
        for (index, (value, name)) in values.zip(node.strings("passing_names")?).enumerate() {
            let before = if index == 0 { " PASSING " } else { ", " };
            self.wrap(before, value, casts, " AS ")?;
            quote_identifier(&name, self.version, &mut self.text);
        }
        if !is_test || node.child("returning")?.get::<u32>("typid")? != BOOL {
            self.json_returning(node, is_query)?;
        }
        if is_query {
            let wrappers = [
                "WITHOUT",
                "WITHOUT",
                "WITH CONDITIONAL",
                "WITH UNCONDITIONAL",
            ];
            let wrapper = word(node, "wrapper", &wrappers)?;
            let omits_quotes = node.get("omit_quotes")?;
            let quotes = if omits_quotes { "OMIT" } else { "KEEP" };
            self.text.put(format!(" {wrapper} WRAPPER {quotes} QUOTES"));
        }
        let implied = if is_test { "FALSE" } else { "NULL" };
        for (field, event) in [("on_empty", " ON EMPTY"), ("on_error", " ON ERROR")] {
            for behavior in node.children(field)? {
                match word(behavior, "btype", &BEHAVIORS)? {
                    "DEFAULT" => self.wrap(" DEFAULT ", behavior.child("expr")?, Hidden, event)?,
                    name if name == implied => {}
                    name => self.text.put(format!(" {name}{event}")),
                }
            }
        }
        self.text.put(")");
        Ok(())
    }
}

fn unique_keys(is_wanted: bool) -> &'static str {
    if is_wanted { " WITH UNIQUE KEYS" } else { "" }
}
