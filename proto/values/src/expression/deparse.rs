//! Turns the stored tree of a default into [`Piece`]s. A default has no columns or subqueries.

mod json;
mod xml;

use std::sync::Arc;

use super::{ColumnDefault, Piece, Qualified, syntax, unsupported};
use crate::filter::tree::{self, Node, Tree};
use crate::{Encoding, Kind, Name, OutputSettings, Put, Type, quote_identifier};
use walrelay_wal::heap::Datum;
use walrelay_wire::{Oid, PgError, PgResult, PgVersion};

/// The catalogs, as they were where the default is wanted. `None` if they lack the object.
pub trait Names {
    /// The type with all that it takes to print its name, and the value if there is one.
    fn ty(&mut self, oid: Oid, stored: Option<&[u8]>) -> Option<Arc<Type>>;
    /// The name of a composite type's field, counted from 1.
    fn field(&mut self, ty: Oid, number: u32) -> Option<Name>;
    fn function(&mut self, oid: Oid) -> Option<Qualified>;
    fn operator(&mut self, oid: Oid) -> Option<Qualified>;
    fn collation(&mut self, oid: Oid) -> Option<Qualified>;
}

// The values of `CoercionForm`, besides that of a plain call.
const EXPLICIT_CAST: u8 = 1;
const IMPLICIT_CAST: u8 = 2;
const SQL_SYNTAX: u8 = 3;

const BOOL: u32 = 16;
const INT4: u32 = 23;
const UNKNOWN: u32 = 705;
const NUMERIC: u32 = 1700;

/// Keeps the recursion well inside a thread's stack.
const MAX_DEPTH: usize = 100;
const INDENT: usize = 4;
/// From here on PostgreSQL starts again at the margin, in steps a quarter as wide.
const MAX_INDENT: usize = 40;

/// Whether the casts that the parser added are printed. It depends on what the operand is of.
#[derive(Clone, Copy, PartialEq)]
enum Casts {
    Shown,
    Hidden,
}

/// `tree` is `pg_attrdef.adbin`.
pub fn deparse(tree: &[u8], version: PgVersion, names: &mut dyn Names) -> ColumnDefault {
    let mut writer = Writer {
        names,
        version,
        pieces: Vec::new(),
        text: Vec::new(),
        indent: 0,
        depth: 0,
    };
    match Tree::parse(tree).and_then(|tree| writer.node(tree.root(), Casts::Hidden)) {
        Ok(()) => {
            writer.end_text();
            ColumnDefault::Expression(writer.pieces.into())
        }
        Err(error) => ColumnDefault::Unknown(error.message.as_str().into()),
    }
}

struct Writer<'a> {
    names: &'a mut dyn Names,
    version: PgVersion,
    pieces: Vec<Piece>,
    /// What follows the last piece.
    text: Vec<u8>,
    indent: usize,
    depth: usize,
}

fn lacking() -> PgError {
    unsupported("it names an object that is gone or too large")
}

fn odd(node: Node<'_>) -> PgError {
    unsupported(format!(
        "it has a form of {} that walrelay does not know",
        node.kind()
    ))
}

/// The word for the value of a field that is an enum.
fn word(node: Node<'_>, field: &str, words: &[&'static str]) -> PgResult<&'static str> {
    let word = words.get(node.get::<usize>(field)?);
    word.copied().ok_or_else(|| odd(node))
}

/// A constant's stored value, or `None` for NULL.
fn stored(constant: Node<'_>) -> PgResult<Option<Vec<u8>>> {
    if constant.get("constisnull")? {
        return Ok(None);
    }
    let bytes = constant.datum("constvalue")?;
    let value = match (constant.get::<i16>("constlen")?, Datum::varlena(&bytes)) {
        (-1, Ok((Datum::Inline(payload), _))) => Some(payload),
        (-1, _) => None,
        (-2, _) => bytes.strip_suffix(&[0]),
        (len, _) => bytes.get(..len as usize),
    };
    value
        .map(|value| Some(value.into()))
        .ok_or_else(|| odd(constant))
}

impl Writer<'_> {
    fn end_text(&mut self) {
        if !self.text.is_empty() {
            self.pieces.push(Piece::Text(self.text.as_slice().into()));
            self.text.clear();
        }
    }

    fn push(&mut self, piece: Option<Piece>) -> PgResult<()> {
        self.end_text();
        self.pieces.push(piece.ok_or_else(lacking)?);
        Ok(())
    }

    fn list<'n>(
        &mut self,
        [open, between, close]: [&str; 3],
        nodes: impl AsRef<[Node<'n>]>,
        casts: Casts,
    ) -> PgResult<()> {
        self.text.put(open);
        for (index, &node) in nodes.as_ref().iter().enumerate() {
            self.text.put(if index > 0 { between } else { "" });
            self.node(node, casts)?;
        }
        self.text.put(close);
        Ok(())
    }

    fn wrap(&mut self, open: &str, node: Node<'_>, casts: Casts, close: &str) -> PgResult<()> {
        self.list([open, "", close], [node], casts)
    }

    fn label(&mut self, ty: u32, typmod: i32) -> PgResult<()> {
        self.text.put("::");
        self.type_name(ty, typmod)
    }

    fn type_name(&mut self, ty: u32, typmod: i32) -> PgResult<()> {
        let ty = self.names.ty(Oid(ty), None);
        self.push(ty.map(|ty| Piece::Type(ty, typmod)))
    }

    fn node(&mut self, node: Node<'_>, casts: Casts) -> PgResult<()> {
        if self.depth == MAX_DEPTH {
            return Err(unsupported(format!(
                "it nests deeper than {MAX_DEPTH} levels"
            )));
        }
        self.depth += 1;
        self.by_kind(node, casts)?;
        self.depth -= 1;
        Ok(())
    }

    fn by_kind(&mut self, node: Node<'_>, casts: Casts) -> PgResult<()> {
        use Casts::{Hidden, Shown};
        let (arg, args) = (|| node.child("arg"), || node.children("args"));
        let word = |words: &[&'static str], field| word(node, field, words);
        match node.kind().strip_suffix("EXPR").unwrap_or(node.kind()) {
            "CONST" => self.constant(node, true),
            "FUNC" => self.function(node, casts),
            "OP" => self.operator(node, "", ")"),
            "SCALARARRAYOP" if node.get("useOr")? => self.operator(node, "ANY (", "))"),
            "SCALARARRAYOP" => self.operator(node, "ALL (", "))"),
            "DISTINCT" => self.list(["(", " IS DISTINCT FROM ", ")"], args()?, Shown),
            "NULLIF" => self.list(["NULLIF(", ", ", ")"], args()?, Shown),
            "COALESCE" => self.list(["COALESCE(", ", ", ")"], args()?, Shown),
            "MINMAX" => {
                let open = word(&["GREATEST(", "LEAST("], "op")?;
                self.list([open, ", ", ")"], args()?, Shown)
            }
            "BOOL" => match &*node.get::<String>("boolop")? {
                "and" => self.list(["(", " AND ", ")"], args()?, Hidden),
                "or" => self.list(["(", " OR ", ")"], args()?, Hidden),
                _ => self.list(["(NOT ", "", ")"], args()?, Hidden),
            },
            "NULLTEST" => {
                let test = word(&[" IS NULL)", " IS NOT NULL)"], "nulltesttype")?;
                self.wrap("(", arg()?, Shown, test)
            }
            "BOOLEANTEST" => {
                let test = word(&syntax::TRUTH_TESTS, "booltesttype")?;
                self.wrap("(", arg()?, Hidden, &format!(" IS {test})"))
            }
            "SQLVALUEFUNCTION" => {
                self.text.put(word(&syntax::VALUE_FUNCTIONS, "op")?);
                if let precision @ 0.. = node.get::<i32>("typmod")? {
                    self.text.put(format!("({precision})"));
                }
                Ok(())
            }
            "RELABELTYPE" => self.coercion(node, "relabelformat", casts),
            "COERCEVIAIO" | "ARRAYCOERCE" => self.coercion(node, "coerceformat", casts),
            "CONVERTROWTYPE" => self.coercion(node, "convertformat", casts),
            "COERCETODOMAIN" => self.coercion(node, "coercionformat", casts),
            "COLLATE" => {
                self.wrap("(", arg()?, casts, " COLLATE ")?;
                let collation = self.names.collation(node.oid("collOid")?);
                self.push(collation.map(Piece::Object))?;
                self.text.put(")");
                Ok(())
            }
            "NAMEDARG" => {
                quote_identifier(&node.string("name")?, self.version, &mut self.text);
                self.wrap(" => ", arg()?, casts, "")
            }
            "ARRAY" => match &*node.children("elements")? {
                [] => {
                    self.text.put("ARRAY[]");
                    self.label(node.get("array_typeid")?, -1)
                }
                elements => self.list(["ARRAY[", ", ", "]"], elements, Shown),
            },
            "SUBSCRIPTINGREF" => self.subscripts(node, casts),
            "FIELDSELECT" => self.field(node),
            "ROW" => self.row(node),
            "ROWCOMPARE" => self.row_comparison(node),
            "CASE" => self.case(node),
            "XML" => self.xml(node),
            "JSON" => self.json_query(node, casts),
            "JSONVALUE" => self.json_value(node),
            "JSONCONSTRUCTOR" => self.json_constructor(node),
            "JSONISPREDICATE" => self.json_test(node),
            _ => Err(odd(node)),
        }
    }

    /// Without `labelled`, the caller names the type.
    fn constant(&mut self, node: Node<'_>, labelled: bool) -> PgResult<()> {
        let (oid, typmod): (u32, i32) = (node.get("consttype")?, node.get("consttypmod")?);
        let mut needs_label = true;
        match (stored(node)?, oid) {
            (None, _) => self.text.put("NULL"),
            (Some(value), BOOL) => {
                self.text.put(if value == [0] { "false" } else { "true" });
                needs_label = false;
            }
            (Some(value), INT4 | NUMERIC) => {
                // No setting changes these.
                let settings = OutputSettings::new(self.version, Encoding::UTF8);
                let (ty, mut text) = (Type::builtin(Oid(oid)).ok_or_else(lacking)?, Vec::new());
                crate::text(&ty, &value, &settings, &mut text)?;
                let reads_back = text.first().is_some_and(u8::is_ascii_digit)
                    && (oid == INT4 || text.contains(&b'.'));
                let quote: &[u8] = if reads_back { b"" } else { b"'" };
                self.text.put([quote, &text, quote].concat());
                needs_label = !reads_back || (oid == NUMERIC && typmod >= 0);
            }
            (Some(value), _) => {
                const TEXT: u32 = 25;
                needs_label = oid != UNKNOWN;
                let ty = self
                    .names
                    .ty(Oid(if needs_label { oid } else { TEXT }), Some(&value));
                self.push(ty.map(|ty| Piece::Literal(ty, value.as_slice().into())))?;
            }
        }
        match labelled && needs_label {
            true => self.label(oid, typmod),
            false => Ok(()),
        }
    }

    fn coercion(&mut self, node: Node<'_>, form: &str, casts: Casts) -> PgResult<()> {
        let arg = node.child("arg")?;
        if casts == Casts::Hidden && node.get::<u8>(form)? == IMPLICIT_CAST {
            return self.node(arg, casts);
        }
        self.cast(
            arg,
            node.get("resulttype")?,
            node.get("resulttypmod").unwrap_or(-1),
        )
    }

    fn cast(&mut self, arg: Node<'_>, ty: u32, typmod: i32) -> PgResult<()> {
        // A constant that is only given a length needs no second label.
        if arg.kind() == "CONST" && (arg.get("consttype")?, arg.get("consttypmod")?) == (ty, -1) {
            self.constant(arg, false)?;
        } else {
            self.wrap("(", arg, Casts::Hidden, ")")?;
        }
        self.label(ty, typmod)
    }

    fn function(&mut self, node: Node<'_>, casts: Casts) -> PgResult<()> {
        let (oid, form, args) = (
            node.get("funcid")?,
            node.get("funcformat")?,
            node.children("args")?,
        );
        match (form, &*args) {
            (IMPLICIT_CAST, &[arg, ..]) if casts == Casts::Hidden => return self.node(arg, casts),
            (IMPLICIT_CAST | EXPLICIT_CAST, &[arg, ref rest @ ..]) => {
                let length = rest
                    .first()
                    .copied()
                    .filter(|second| second.kind() == "CONST");
                let length = length.map(stored).transpose()?.flatten();
                let typmod = length.and_then(|bytes| bytes.try_into().ok());
                return self.cast(
                    arg,
                    node.get("funcresulttype")?,
                    typmod.map_or(-1, i32::from_le_bytes),
                );
            }
            _ => {}
        }
        let function = self.names.function(Oid(oid)).ok_or_else(lacking)?;
        if form == SQL_SYNTAX
            && let Some(words) = syntax::of_function(oid, &function.name, args.len())
        {
            return self.fill(words, &args);
        }
        self.push(Some(Piece::Object(function)))?;
        match args.split_last() {
            Some((&last, before)) if node.get("funcvariadic")? => {
                self.list(
                    ["(", ", ", if before.is_empty() { "" } else { ", " }],
                    before,
                    Casts::Shown,
                )?;
                self.wrap("VARIADIC ", last, Casts::Shown, ")")
            }
            _ => self.list(["(", ", ", ")"], args, Casts::Shown),
        }
    }

    /// Writes one of the forms in [`syntax`].
    fn fill(&mut self, form: &str, args: &[Node<'_>]) -> PgResult<()> {
        let mut parts = form.split(['{', '}']);
        while let Some(words) = parts.next() {
            self.text.put(words);
            let Some(place) = parts.next() else { break };
            let arg = args[usize::from(place.as_bytes()[0] - b'0')];
            match place.ends_with('w') {
                true => self.text.put(stored(arg)?.ok_or_else(|| odd(arg))?),
                false => self.node(arg, Casts::Hidden)?,
            }
        }
        Ok(())
    }

    /// `before` goes before the right operand, and `close` ends the whole.
    fn operator(&mut self, node: Node<'_>, before: &str, close: &str) -> PgResult<()> {
        let mut left = node.children("args")?;
        let right = left.pop().ok_or_else(|| odd(node))?;
        self.list(
            ["(", "", if left.is_empty() { "" } else { " " }],
            left,
            Casts::Shown,
        )?;
        let operator = self.names.operator(Oid(node.get("opno")?));
        self.push(operator.map(Piece::Operator))?;
        self.wrap(&format!(" {before}"), right, Casts::Shown, close)
    }

    fn subscripts(&mut self, node: Node<'_>, casts: Casts) -> PgResult<()> {
        let whole = node.child("refexpr")?;
        match whole.kind() {
            "FIELDSELECT" => self.node(whole, casts)?,
            _ => self.wrap("(", whole, casts, ")")?,
        }
        // Without a slice there are no lower bounds at all.
        let mut lows = node.places("reflowerindexpr")?;
        for high in node.places("refupperindexpr")? {
            self.text.put("[");
            if let Some(low) = lows.next() {
                self.list(["", "", ":"], low.as_slice(), Casts::Hidden)?;
            }
            self.list(["", "", "]"], high.as_slice(), Casts::Hidden)?;
        }
        Ok(())
    }

    fn field(&mut self, node: Node<'_>) -> PgResult<()> {
        let row = node.child("arg")?;
        match row.kind() {
            "SUBSCRIPTINGREF" | "FIELDSELECT" => self.node(row, Casts::Shown)?,
            _ => self.wrap("(", row, Casts::Shown, ")")?,
        }
        let number = node.get("fieldnum")?;
        let name = match self.names.field(row.result_type()?, number) {
            Some(name) => name,
            None if row.kind() == "ROWEXPR" => format!("f{number}").as_bytes().into(),
            None => return Err(odd(node)),
        };
        self.text.push(b'.');
        quote_identifier(&name, self.version, &mut self.text);
        Ok(())
    }

    /// The type may have lost and gained fields since the default was set.
    fn row(&mut self, node: Node<'_>) -> PgResult<()> {
        let (oid, args) = (node.get("row_typeid")?, node.children("args")?);
        let ty = self.names.ty(Oid(oid), None).ok_or_else(lacking)?;
        let is_kept: Vec<_> = match &ty.kind {
            Kind::Composite(fields) => fields.iter().map(|field| field.ty.is_some()).collect(),
            _ => vec![true; args.len()],
        };
        self.text.put("ROW(");
        let kept = (0..is_kept.len()).filter(|&index| is_kept[index]);
        for (count, index) in kept.enumerate() {
            self.text.put(if count > 0 { ", " } else { "" });
            match args.get(index) {
                Some(&arg) => self.node(arg, Casts::Shown)?,
                None => self.text.put("NULL"),
            }
        }
        self.text.put(")");
        match node.get("row_format")? {
            EXPLICIT_CAST => self.label(oid, -1),
            _ => Ok(()),
        }
    }

    fn row_comparison(&mut self, node: Node<'_>) -> PgResult<()> {
        // The list's first word says that it holds OIDs.
        let first = node.words("opnos")?.get(1).ok_or_else(|| odd(node))?;
        self.list(["(ROW(", ", ", ") "], node.children("largs")?, Casts::Shown)?;
        let operator = self.names.operator(Oid(tree::parse(first)?));
        self.push(operator.map(Piece::Operator))?;
        self.list([" ROW(", ", ", "))"], node.children("rargs")?, Casts::Shown)
    }

    fn case(&mut self, node: Node<'_>) -> PgResult<()> {
        let subject = node.children("arg")?.pop();
        self.new_line("CASE");
        self.indent += INDENT;
        subject.map_or(Ok(()), |subject| self.wrap(" ", subject, Casts::Shown, ""))?;
        for branch in node.children("args")? {
            let mut condition = branch.child("expr")?;
            if subject.is_some() {
                // It is stored as a comparison with the subject.
                let operands = condition
                    .children("args")
                    .ok()
                    .filter(|_| condition.kind() == "OPEXPR");
                condition = operands
                    .and_then(|mut both| both.pop())
                    .ok_or_else(|| odd(node))?;
            }
            self.new_line("WHEN ");
            self.node(condition, Casts::Hidden)?;
            self.wrap(" THEN ", branch.child("result")?, Casts::Shown, "")?;
        }
        self.new_line("ELSE ");
        self.node(node.child("defresult")?, Casts::Shown)?;
        self.indent -= INDENT;
        self.new_line("END");
        Ok(())
    }

    fn new_line(&mut self, keyword: &str) {
        while self.text.pop_if(|byte| *byte == b' ').is_some() {}
        let width = match self.indent.checked_sub(MAX_INDENT) {
            Some(excess) => excess / 4 % MAX_INDENT,
            None => self.indent,
        };
        self.text.put(format!("\n{:width$}{keyword}", ""));
    }
}
