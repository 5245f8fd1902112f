//! Turns a node tree into an expression, or names the part of it that is not supported.

use super::function::{Function, Value};
use super::tree::Node;
use super::{Elements, Expr, malformed, unsupported};
use crate::{Base, Encoding, Type};
use walrelay_wal::heap::Datum;
use walrelay_wire::{Oid, PgResult};

pub(super) fn expression(node: &Node<'_>, encoding: Encoding) -> PgResult<Expr> {
    let source = Source { node, encoding };
    let pair = || source.all("args")?.try_into().map_err(|_| malformed());
    Ok(match node.kind {
        "CONST" => Expr::Constant(constant(node)?),
        "VAR" => {
            let index = node.get::<usize>("varattno")?.checked_sub(1);
            let index = index.ok_or_else(|| unsupported("a reference to the whole row"))?;
            Expr::Column(index, Base::builtin(Oid(node.get("vartype")?)))
        }
        "OPEXPR" => Expr::Call(source.function("opfuncid")?, source.all("args")?),
        "FUNCEXPR" => Expr::Call(source.function("funcid")?, source.all("args")?),
        "DISTINCTEXPR" => Expr::Distinct(source.function("opfuncid")?, pair()?),
        "NULLIFEXPR" => Expr::NullIf(source.function("opfuncid")?, pair()?),
        "COALESCEEXPR" => Expr::Coalesce(source.all("args")?),
        "BOOLEXPR" => match node.get::<String>("boolop")?.as_str() {
            "not" => Expr::Not(source.one("args")?),
            operator => Expr::Junction {
                decisive: operator == "or",
                terms: source.all("args")?,
            },
        },
        "NULLTEST" if node.get("argisrow")? => return Err(unsupported("a null test of a row")),
        "NULLTEST" => negated_if(
            node.get::<u8>("nulltesttype")? == 1,
            Expr::IsNull(source.one("arg")?),
        ),
        "BOOLEANTEST" => source.boolean_test()?,
        "SCALARARRAYOPEXPR" => source.quantified()?,
        "CASEEXPR" => source.case()?,
        "CASETESTEXPR" => Expr::Subject,
        "COLLATEEXPR" => *source.one("arg")?,
        "RELABELTYPE" => source.relabelled()?,
        "ARRAYEXPR" => return Err(unsupported("ARRAY outside a flat ANY or ALL")),
        "MINMAXEXPR" => return Err(unsupported("GREATEST or LEAST")),
        "ROWEXPR" | "ROWCOMPAREEXPR" => return Err(unsupported("a row constructor")),
        kind => return Err(unsupported(format!("an expression of kind {kind}"))),
    })
}

/// A node that is being compiled, and the database's encoding.
#[derive(Clone, Copy)]
struct Source<'a> {
    node: &'a Node<'a>,
    encoding: Encoding,
}

impl Source<'_> {
    fn one(self, field: &str) -> PgResult<Box<Expr>> {
        expression(self.node.child(field)?, self.encoding).map(Box::new)
    }

    fn all(self, field: &str) -> PgResult<Vec<Expr>> {
        let nodes = self.node.children(field)?.iter();
        nodes.map(|node| expression(node, self.encoding)).collect()
    }

    fn function(self, field: &str) -> PgResult<Function> {
        let (oid, collation) = (self.node.get(field)?, self.node.get("inputcollid")?);
        Function::find(oid, collation, self.encoding)
    }

    fn boolean_test(self) -> PgResult<Expr> {
        // TRUE, FALSE and UNKNOWN, each followed by its negation.
        let (test, term) = (self.node.get::<u8>("booltesttype")?, self.one("arg")?);
        let expr = match test {
            0..4 => Expr::Is(term, test < 2),
            _ => Expr::IsNull(term),
        };
        Ok(negated_if(test % 2 == 1, expr))
    }

    fn quantified(self) -> PgResult<Expr> {
        let [left, node] = self.node.children("args")? else {
            return Err(malformed());
        };
        let right = if node.kind == "ARRAYEXPR" && !node.get::<bool>("multidims")? {
            Elements::Listed(Source { node, ..self }.all("elements")?)
        } else {
            let array = expression(node, self.encoding)?;
            Elements::Stored(array.into(), element_type(node)?.into())
        };
        Ok(Expr::Quantified {
            decisive: self.node.get("useOr")?,
            function: self.function("opfuncid")?,
            left: expression(left, self.encoding)?.into(),
            right,
        })
    }

    fn case(self) -> PgResult<Expr> {
        let arms = self.node.children("args")?.iter().map(|node| {
            let arm = Source { node, ..self };
            Ok([*arm.one("expr")?, *arm.one("result")?])
        });
        Ok(Expr::Case {
            subject: self.all("arg")?.pop().map(Box::new),
            arms: arms.collect::<PgResult<_>>()?,
            otherwise: self.one("defresult")?,
        })
    }

    /// A cast that keeps the stored bytes. Only among the text types do they keep their meaning.
    fn relabelled(self) -> PgResult<Expr> {
        let ty = Type::builtin(Oid(self.node.get("resulttype")?));
        let ty = ty.ok_or_else(|| unsupported("a cast of an array"))?;
        match &*ty.name {
            b"text" | b"varchar" | b"bpchar" => Ok(*self.one("arg")?),
            _ => Err(unsupported(format!("a cast to {}", ty.name))),
        }
    }
}

fn negated_if(negate: bool, expr: Expr) -> Expr {
    if negate {
        Expr::Not(Box::new(expr))
    } else {
        expr
    }
}

fn constant(node: &Node<'_>) -> PgResult<Value<'static>> {
    if node.get("constisnull")? {
        return Ok(Value::Null);
    }
    let mut stored = node.datum("constvalue")?;
    match node.get::<i16>("constlen")? {
        len @ 1.. => stored.truncate(len as usize),
        _ => match Datum::varlena(&stored)?.0 {
            Datum::Inline(payload) => stored = payload.to_vec(),
            _ => return Err(malformed()),
        },
    }
    Value::load(Base::builtin(Oid(node.get("consttype")?)), stored.into())
}

/// The built-in array types, by OID, whose elements can be compared.
fn element_type(array: &Node<'_>) -> PgResult<Type> {
    let element = match array
        .get::<u32>("consttype")
        .or_else(|_| array.get("vartype"))
    {
        Ok(1000) => 16,
        Ok(1001) => 17,
        Ok(1005) => 21,
        Ok(1007) => 23,
        Ok(1009) => 25,
        Ok(1014) => 1042,
        Ok(1016) => 20,
        Ok(1021) => 700,
        Ok(1022) => 701,
        Ok(1115) => 1114,
        Ok(1182) => 1082,
        Ok(1183) => 1083,
        Ok(1185) => 1184,
        Ok(1231) => 1700,
        Ok(2951) => 2950,
        _ => return Err(unsupported("ANY or ALL over an array of this kind")),
    };
    Type::builtin(Oid(element)).ok_or_else(malformed)
}
