//! Turns a node tree into an expression, or names the part of it that is not supported.

use super::function::{Function, Value};
use super::tree::Node;
use super::{Elements, Expr, malformed, unsupported};
use crate::heap::Datum;
use crate::values::{Base, Encoding, Type};
use crate::{Oid, PgResult};

pub(super) fn expression(node: &Node<'_>, encoding: Encoding) -> PgResult<Expr> {
    let compile = |node| expression(node, encoding);
    let one = |node: &Node<'_>, name| expression(node.child(name)?, encoding).map(Box::new);
    let all = |node: &Node<'_>, name| -> PgResult<Vec<Expr>> {
        node.children(name)?
            .iter()
            .map(|node| expression(node, encoding))
            .collect()
    };
    let pair = || all(node, "args")?.try_into().map_err(|_| malformed());
    let function = |name| Function::find(node.get(name)?, node.get("inputcollid")?, encoding);
    let negated = |negate: bool, expr| {
        if negate {
            Expr::Not(Box::new(expr))
        } else {
            expr
        }
    };
    Ok(match node.kind {
        "CONST" => Expr::Constant(constant(node)?),
        "VAR" => {
            let index = node.get::<usize>("varattno")?.checked_sub(1);
            let index = index.ok_or_else(|| unsupported("a reference to the whole row"))?;
            Expr::Column(index, Base::builtin(Oid(node.get("vartype")?)))
        }
        "OPEXPR" => Expr::Call(function("opfuncid")?, all(node, "args")?),
        "FUNCEXPR" => Expr::Call(function("funcid")?, all(node, "args")?),
        "DISTINCTEXPR" => Expr::Distinct(function("opfuncid")?, pair()?),
        "NULLIFEXPR" => Expr::NullIf(function("opfuncid")?, pair()?),
        "COALESCEEXPR" => Expr::Coalesce(all(node, "args")?),
        "BOOLEXPR" => match node.get::<String>("boolop")?.as_str() {
            "not" => Expr::Not(one(node, "args")?),
            operator => Expr::Junction {
                decisive: operator == "or",
                terms: all(node, "args")?,
            },
        },
        "NULLTEST" if node.get("argisrow")? => return Err(unsupported("a null test of a row")),
        "NULLTEST" => negated(
            node.get::<u8>("nulltesttype")? == 1,
            Expr::IsNull(one(node, "arg")?),
        ),
        "BOOLEANTEST" => {
            // TRUE, FALSE and UNKNOWN, each followed by its negation.
            let (test, term) = (node.get::<u8>("booltesttype")?, one(node, "arg")?);
            let expr = if test < 4 {
                Expr::Is(term, test < 2)
            } else {
                Expr::IsNull(term)
            };
            negated(test % 2 == 1, expr)
        }
        "SCALARARRAYOPEXPR" => {
            let [left, right] = node.children("args")? else {
                return Err(malformed());
            };
            let right = match right.kind {
                "ARRAYEXPR" if !right.get::<bool>("multidims")? => {
                    Elements::Listed(all(right, "elements")?)
                }
                _ => Elements::Stored(compile(right)?.into(), element_type(right)?.into()),
            };
            let (decisive, function) = (node.get("useOr")?, function("opfuncid")?);
            Expr::Quantified {
                decisive,
                function,
                left: compile(left)?.into(),
                right,
            }
        }
        "CASEEXPR" => {
            let arm = |arm| Ok([*one(arm, "expr")?, *one(arm, "result")?]);
            Expr::Case {
                subject: all(node, "arg")?.pop().map(Box::new),
                arms: node
                    .children("args")?
                    .iter()
                    .map(arm)
                    .collect::<PgResult<_>>()?,
                otherwise: one(node, "defresult")?,
            }
        }
        "CASETESTEXPR" => Expr::Subject,
        "COLLATEEXPR" => *one(node, "arg")?,
        "RELABELTYPE" => match Type::builtin(Oid(node.get("resulttype")?)) {
            Some(ty)
                if ["text", "varchar", "bpchar"]
                    .iter()
                    .any(|name| ty.name == *name) =>
            {
                *one(node, "arg")?
            }
            Some(ty) => return Err(unsupported(format!("a cast to {}", ty.name))),
            None => return Err(unsupported("a cast of an array")),
        },
        "ARRAYEXPR" => return Err(unsupported("ARRAY outside a flat ANY or ALL")),
        "MINMAXEXPR" => return Err(unsupported("GREATEST or LEAST")),
        "ROWEXPR" | "ROWCOMPAREEXPR" => return Err(unsupported("a row constructor")),
        kind => return Err(unsupported(format!("an expression of kind {kind}"))),
    })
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
