//! Writes a node tree back as SQL, for a [`Question`].
//!
//! Every argument has exactly the type and the collation that it has in the tree, so PostgreSQL
//! chooses the same functions again. A list of steps takes the place of recursion, since filters
//! can nest thousands of levels deep.

use std::collections::BTreeMap;

use super::question::{Builtin, Parameter, Question, Template};
use super::tree::{self, Node};
use super::{Context, builtin, malformed, unsupported};
use crate::Put;
use walrelay_wire::{Oid, PgResult};

enum Step<'a> {
    Sql(&'static str),
    Bytes(Vec<u8>),
    Name(Builtin),
    Expression(Node<'a>),
    /// Expressions with a separator between them.
    List(Vec<Node<'a>>, &'static str),
}

use Step::{Bytes, Expression, List, Name, Sql};

/// The question for the value of `terms`, joined by `separator` if there are several.
pub(super) fn question(
    terms: Vec<Node<'_>>,
    separator: &'static str,
    context: &Context,
) -> PgResult<Question> {
    let mut writer = Writer {
        context,
        sql: Template::default(),
        columns: BTreeMap::new(),
        numbers: BTreeMap::new(),
    };
    writer.write(vec![Sql("SELECT "), List(terms, separator)])?;
    let (mut parameters, mut steps) = (Vec::new(), Vec::new());
    for (name, (column, var)) in std::mem::take(&mut writer.columns) {
        let ty = builtin::portable(&*context.type_of(var)?);
        let (number, own) = (parameters.len() + 1, || Name(Builtin::Type(ty.oid)));
        steps.push(Sql(if number == 1 { " FROM (SELECT " } else { ", " }));
        steps.push(Bytes(format!("unnest(${number}::").into()));
        steps.extend(match builtin::is_sent_in_binary(&ty) {
            true => [own(), Sql("[])")],
            false => [Sql("text[])::"), own()],
        });
        // Outside the subquery this counts as the column's own collation, which others override.
        if let collation @ Oid(1..) = var.oid("varcollid")? {
            steps.extend([Sql(" COLLATE "), Name(Builtin::Collation(collation))]);
        }
        steps.extend([Sql(" AS "), Bytes(name)]);
        parameters.push(Parameter { column, ty });
    }
    steps.extend((!parameters.is_empty()).then_some(Sql(") AS r")));
    writer.write(steps)?;
    let settings = context.settings.clone();
    Ok(Question::new(writer.sql, parameters, settings))
}

struct Writer<'a> {
    context: &'a Context,
    sql: Template,
    /// By their names in the statement, the columns' indexes in the table, and a `VAR` of each.
    columns: BTreeMap<Vec<u8>, (usize, Node<'a>)>,
    /// Columns are numbered as they appear, so that equal filters on different tables are one question.
    numbers: BTreeMap<usize, usize>,
}

fn cast<'a>(value: impl IntoIterator<Item = Step<'a>>, ty: Oid) -> Vec<Step<'a>> {
    let end = [Sql(" AS "), Name(Builtin::Type(ty)), Sql(")")];
    [Sql("CAST(")].into_iter().chain(value).chain(end).collect()
}

fn call<'a>(opening: &'static str, arguments: Vec<Node<'a>>) -> Vec<Step<'a>> {
    vec![Sql(opening), List(arguments, ", "), Sql(")")]
}

fn choice(node: Node<'_>, field: &str, among: &[&'static str]) -> PgResult<&'static str> {
    let chosen = among.get(node.get::<usize>(field)?);
    chosen.copied().ok_or_else(malformed)
}

impl<'a> Writer<'a> {
    fn write(&mut self, mut steps: Vec<Step<'a>>) -> PgResult<()> {
        steps.reverse();
        while let Some(step) = steps.pop() {
            match step {
                Sql(sql) => self.sql.text.put(sql),
                Bytes(sql) => self.sql.text.put(sql),
                Name(object) => self.sql.gaps.push((self.sql.text.len(), object)),
                Expression(node) => {
                    steps.push(Sql(")"));
                    steps.extend(self.expression(node)?.into_iter().rev());
                    steps.push(Sql("("));
                }
                List(nodes, separator) => {
                    let separated = |node| [Sql(separator), Expression(node)];
                    steps.extend(nodes.into_iter().rev().flat_map(separated).skip(1));
                }
            }
        }
        Ok(())
    }

    fn expression(&mut self, node: Node<'a>) -> PgResult<Vec<Step<'a>>> {
        let (arguments, argument) = (
            || node.children("args"),
            || node.child("arg").map(Expression),
        );
        let operator = || node.oid("opno").map(Builtin::Operator).map(Name);
        Ok(match node.kind() {
            "CONST" => self.constant(node)?,
            "VAR" => {
                let next = self.numbers.len() + 1;
                let number = self.numbers.entry(node.column()?).or_insert(next);
                let name = format!("c{number}").into();
                vec![self.column(node, name)?]
            }
            "OPEXPR" => match arguments()?[..] {
                [only] => vec![operator()?, Expression(only)],
                [left, right] => vec![Expression(left), operator()?, Expression(right)],
                _ => return Err(malformed()),
            },
            "FUNCEXPR" => function(node)?,
            "DISTINCTEXPR" => vec![List(arguments()?, " IS DISTINCT FROM ")],
            "NULLIFEXPR" => call("NULLIF(", arguments()?),
            "COALESCEEXPR" => call("COALESCE(", arguments()?),
            "MINMAXEXPR" => call(choice(node, "op", &["GREATEST(", "LEAST("])?, arguments()?),
            "BOOLEXPR" => match node.get::<String>("boolop")?.as_str() {
                "not" => call("NOT (", arguments()?),
                "and" => vec![List(arguments()?, " AND ")],
                _ => vec![List(arguments()?, " OR ")],
            },
            "NULLTEST" => {
                // Only IS NULL looks at the fields of a row.
                let tests = match node.get("argisrow")? {
                    true => [" IS NULL", " IS NOT NULL"],
                    false => [" IS NOT DISTINCT FROM NULL", " IS DISTINCT FROM NULL"],
                };
                vec![argument()?, Sql(choice(node, "nulltesttype", &tests)?)]
            }
            "BOOLEANTEST" => {
                let tests = [
                    "TRUE",
                    "NOT TRUE",
                    "FALSE",
                    "NOT FALSE",
                    "UNKNOWN",
                    "NOT UNKNOWN",
                ];
                let test = choice(node, "booltesttype", &tests)?;
                vec![argument()?, Sql(" IS "), Sql(test)]
            }
            "SCALARARRAYOPEXPR" => {
                let [left, right] = node.pair()?.map(Expression);
                let quantifier = if node.get("useOr")? { " ANY " } else { " ALL " };
                vec![left, operator()?, Sql(quantifier), right]
            }
            "ROWCOMPAREEXPR" => {
                // The list's first word says that it holds OIDs.
                let first = node.words("opnos")?.get(1).ok_or_else(malformed)?;
                let mut steps = call("ROW(", node.children("largs")?);
                steps.push(Name(Builtin::Operator(Oid(tree::parse(first)?))));
                steps.extend(call("ROW(", node.children("rargs")?));
                steps
            }
            "CASEEXPR" => case(node)?,
            "COLLATEEXPR" => {
                let collation = Name(Builtin::Collation(node.oid("collOid")?));
                vec![argument()?, Sql(" COLLATE "), collation]
            }
            "RELABELTYPE" => cast([argument()?], node.result_type()?),
            "ARRAYEXPR" => {
                let elements = List(node.children("elements")?, ", ");
                cast([Sql("ARRAY["), elements, Sql("]")], node.result_type()?)
            }
            // Without the cast, an operator between two of them would compare field by field.
            "ROWEXPR" => cast(call("ROW(", arguments()?), node.result_type()?),
            "XMLEXPR" => self.xml(node)?,
            kind => return Err(unsupported(format!("an expression of kind {kind}"))),
        })
    }

    fn column(&mut self, var: Node<'a>, name: Vec<u8>) -> PgResult<Step<'a>> {
        self.columns.insert(name.clone(), (var.column()?, var));
        Ok(Bytes(name))
    }

    /// A literal, so that the upstream folds constants once, as its own senders do.
    fn constant(&self, node: Node<'_>) -> PgResult<Vec<Step<'a>>> {
        const UNKNOWN: Oid = Oid(705);
        let oid = node.result_type()?;
        let literal = match builtin::stored(node)? {
            None => Sql("NULL"),
            Some(stored) => {
                let (ty, mut text) = (builtin::of_constant(oid, &stored)?, Vec::new());
                crate::text(&ty, &stored, &self.context.settings, &mut text)?;
                Bytes(literal(&text))
            }
        };
        Ok(match oid {
            UNKNOWN => vec![literal],
            _ => cast([literal], oid),
        })
    }

    fn xml(&mut self, node: Node<'a>) -> PgResult<Vec<Step<'a>>> {
        let arguments = node.children("args")?;
        let argument = |index: usize| arguments.get(index).copied().ok_or_else(malformed);
        let kind = || choice(node, "xmloption", &["DOCUMENT ", "CONTENT "]).map(Sql);
        let name = || {
            PgResult::Ok(Bytes(xml_name(
                node.words("name")?.first().ok_or_else(malformed)?,
            )))
        };
        let mut steps = match node.get::<u8>("op")? {
            0 => return Ok(call("XMLCONCAT(", arguments)),
            operation @ (1 | 4) => {
                let opening = if operation == 1 {
                    "XMLELEMENT(NAME "
                } else {
                    "XMLPI(NAME "
                };
                let (mut steps, attributes) = (vec![Sql(opening), name()?], self.xml_named(node)?);
                if !attributes.is_empty() {
                    steps.push(Sql(", XMLATTRIBUTES("));
                    steps.extend(attributes.into_iter().chain([Sql(")")]));
                }
                steps.extend((arguments.iter()).flat_map(|&each| [Sql(", "), Expression(each)]));
                steps
            }
            2 => Vec::from_iter([Sql("XMLFOREST(")].into_iter().chain(self.xml_named(node)?)),
            3 => vec![Sql("XMLPARSE("), kind()?, Expression(argument(0)?)],
            5 => {
                let standalone = match builtin::stored(argument(2)?)?.as_deref() {
                    Some([0, ..]) => ", STANDALONE YES",
                    Some([1, ..]) => ", STANDALONE NO",
                    Some([2, ..]) => ", STANDALONE NO VALUE",
                    _ => "",
                };
                let parts = List(vec![argument(0)?, argument(1)?], ", VERSION ");
                vec![Sql("XMLROOT("), parts, Sql(standalone)]
            }
            6 => {
                // Version 15 has no such field.
                let indents = node.get("indent").unwrap_or(false);
                let ty = Sql(if indents {
                    " AS text INDENT"
                } else {
                    " AS text"
                });
                vec![Sql("XMLSERIALIZE("), kind()?, Expression(argument(0)?), ty]
            }
            7 => return Ok(vec![Expression(argument(0)?), Sql(" IS DOCUMENT")]),
            _ => return Err(malformed()),
        };
        steps.push(Sql(")"));
        Ok(steps)
    }

    /// The list of `XMLATTRIBUTES` or `XMLFOREST`.
    fn xml_named(&mut self, node: Node<'a>) -> PgResult<Vec<Step<'a>>> {
        let mut steps = Vec::new();
        for (value, name) in node
            .children("named_args")?
            .into_iter()
            .zip(node.words("arg_names")?)
        {
            let name = name.get(1..name.len() - 1).ok_or_else(malformed)?;
            steps.extend((!steps.is_empty()).then_some(Sql(", ")));
            // A leading "xml" and a colon are escaped only in a name that was taken from a column.
            let is_columns = [b"_x0078_", b"_x0058_"]
                .iter()
                .any(|x| name.starts_with(*x))
                || memchr::memmem::rfind(name, b"_x003A_") > Some(0);
            if is_columns && value.kind() == "VAR" {
                steps.push(self.column(value, xml_name(name))?);
            } else {
                steps.extend([Expression(value), Sql(" AS "), Bytes(xml_name(name))]);
            }
        }
        Ok(steps)
    }
}

fn function(node: Node<'_>) -> PgResult<Vec<Step<'_>>> {
    let mut arguments = node.children("args")?;
    // A cast's function may take a type that its argument only converts to.
    if let (1 | 2, &[only]) = (node.get::<u8>("funcformat")?, &arguments[..]) {
        return Ok(cast([Expression(only)], node.result_type()?));
    }
    let mut steps = vec![Name(Builtin::Function(node.oid("funcid")?)), Sql("(")];
    if node.get("funcvariadic")? {
        let last = arguments.pop().ok_or_else(malformed)?;
        steps.extend((arguments.into_iter()).flat_map(|each| [Expression(each), Sql(", ")]));
        steps.extend([Sql("VARIADIC "), Expression(last), Sql(")")]);
    } else {
        steps.extend([List(arguments, ", "), Sql(")")]);
    }
    Ok(steps)
}

fn case(node: Node<'_>) -> PgResult<Vec<Step<'_>>> {
    let subject = node.children("arg")?.pop();
    let mut steps = Vec::from_iter([Sql("CASE ")].into_iter().chain(subject.map(Expression)));
    for arm in node.children("args")? {
        let mut condition = arm.child("expr")?;
        if subject.is_some() {
            // The tree has it as `subject = value`.
            [_, condition] = condition.pair()?;
        }
        let halves = List(vec![condition, arm.child("result")?], " THEN ");
        steps.extend([Sql(" WHEN "), halves]);
    }
    steps.extend([
        Sql(" ELSE "),
        Expression(node.child("defresult")?),
        Sql(" END"),
    ]);
    Ok(steps)
}

/// A string constant in which no byte of `text` can mean anything to SQL.
fn literal(text: &[u8]) -> Vec<u8> {
    let mut sql = b"E'".to_vec();
    for &byte in text {
        if byte.is_ascii_alphanumeric() || b" .,:-".contains(&byte) {
            sql.push(byte);
        } else {
            sql.put("\\x");
            sql.put_hex(&[byte]);
        }
    }
    sql.push(b'\'');
    sql
}

/// The identifier that PostgreSQL made this XML name of, in which `_xHHHH_` stands for a character.
fn xml_name(mut name: &[u8]) -> Vec<u8> {
    let escaped = |name: &[u8]| {
        let rest = name.strip_prefix(b"_x")?;
        let digits = rest.iter().take(7).position(|&byte| byte == b'_')?;
        let code = u32::from_str_radix(str::from_utf8(&rest[..digits]).ok()?, 16).ok()?;
        Some((code, digits + 3))
    };
    let mut sql = b"U&\"".to_vec();
    while let Some(&byte) = name.first() {
        let (code, len) = escaped(name).unwrap_or((byte.into(), 1));
        if len == 1 && (byte.is_ascii_alphanumeric() || !byte.is_ascii()) {
            sql.push(byte);
        } else {
            sql.put(format!("\\+{code:06X}"));
        }
        name = &name[len..];
    }
    sql.push(b'"');
    sql
}
