//! Finds the function or aggregate that a call means, and fits its arguments to it.

use walrelay_wire::{PgError, PgResult, SqlState};

use super::expression::{no_operator, with_exits};
use super::{Binder, Origin, Typed};
use crate::lexer::error_at;
use crate::sql::aggregate::{self, Aggregate};
use crate::sql::ast::{Call, Expr, Node};
use crate::sql::functions::{self, Function};
use crate::sql::plan::{AggregateCall, Op};
use crate::sql::types::Type;
use crate::sql::unsupported;
use crate::sql::value::Value;

/// PostgreSQL's limit.
const MAX_ARGUMENTS: usize = 100;
/// Stands for a clause while an aggregate's arguments are bound.
const AGGREGATE: &str = "an aggregate";

fn types_of(values: &[Typed]) -> Vec<Type> {
    values.iter().map(|value| value.ty).collect()
}

fn no_function(name: &str, types: &[Type], at: usize) -> PgError {
    let types: Vec<_> = types.iter().map(Type::to_string).collect();
    let message = format!("function {name}({}) does not exist", types.join(", "));
    error_at(SqlState::UNDEFINED_FUNCTION, message, at).with_hint(
        "No function matches the given name and argument types. You might need to add explicit type casts.",
    )
}

/// For each argument, the position of its parameter and the type that it must take.
fn fit(function: &Function, call: &Call, types: &[Type]) -> Option<Vec<(usize, Type)>> {
    let parameters = function.parameters;
    let positional = types.len().checked_sub(call.named.len())?;
    let mut places: Vec<(usize, Type)> = Vec::new();
    for (index, given) in types.iter().enumerate() {
        let position = match index.checked_sub(positional) {
            Some(nth) => parameters.iter().position(|p| p.name == call.named[nth])?,
            None if function.is_variadic() => index.min(parameters.len() - 1),
            None => index,
        };
        let parameter = parameters.get(position)?;
        let ty = match parameter.ty {
            // Its elements would have to be printed one by one.
            Type::Array(Type::Unknown) if call.variadic => return None,
            Type::Array(element) if parameter.variadic && !call.variadic => *element,
            _ if places.iter().any(|place| place.0 == position) => return None,
            ty => ty,
        };
        // A parameter of unknown type takes anything.
        let ty = if ty == Type::Unknown {
            given.or_text()
        } else {
            ty
        };
        given
            .converts_implicitly(ty)
            .then(|| places.push((position, ty)))?;
    }
    let given = |position| places.iter().any(|place| place.0 == position);
    let mut parameters = parameters.iter().enumerate();
    parameters
        .all(|(position, p)| given(position) || p.default.is_some())
        .then_some(places)
}

/// The overload that needs the fewest conversions, and the first of equals.
fn choose(call: &Call, types: &[Type]) -> Option<(&'static Function, Vec<(usize, Type)>)> {
    let fits = functions::named(&call.name).filter_map(|f| Some((f, fit(f, call, types)?)));
    fits.min_by_key(|(_, places)| {
        places
            .iter()
            .zip(types)
            .filter(|(place, ty)| place.1 != **ty)
            .count()
    })
}

impl<'a> Binder<'a> {
    pub(super) fn call(&mut self, call: &'a Call, expr: &'a Expr) -> PgResult<Typed> {
        let (name, at) = (call.name.as_str(), expr.at);
        if aggregate::NAMES.contains(&name) {
            return self.aggregate(call, expr);
        }
        if expr.args.len() > MAX_ARGUMENTS {
            let message = format!("cannot pass more than {MAX_ARGUMENTS} arguments to a function");
            return Err(error_at(SqlState::TOO_MANY_ARGUMENTS, message, at));
        }
        let conditional = ["coalesce", "nullif", "greatest", "least"].contains(&name);
        if !conditional && functions::named(name).next().is_none() {
            return Err(unsupported(&format!("function {name}")).with_position(at + 1));
        }
        if call.distinct || call.filtered || !call.order_by.is_empty() {
            return Err(error_at(
                SqlState::WRONG_OBJECT_TYPE,
                format!("{name} is not an aggregate function"),
                at,
            ));
        }
        let args = self.exprs(&expr.args)?;
        if conditional {
            return self.conditional(name, args, at);
        }
        let types = types_of(&args);
        let (function, places) =
            choose(call, &types).ok_or_else(|| no_function(name, &types, at))?;
        self.apply(function, &places, args, call.variadic, at)
    }

    pub(super) fn operator_function(
        &mut self,
        operator: &str,
        args: Vec<Typed>,
        at: usize,
    ) -> PgResult<Typed> {
        if functions::named(operator).next().is_none() && operator != "%" {
            return Err(unsupported(&format!("operator {operator}")).with_position(at + 1));
        }
        let (call, types) = (
            Call {
                name: operator.to_owned(),
                ..Call::default()
            },
            types_of(&args),
        );
        let (function, places) =
            choose(&call, &types).ok_or_else(|| no_operator(operator, &types, at))?;
        self.apply(function, &places, args, false, at)
    }

    fn apply(
        &mut self,
        function: &'static Function,
        places: &[(usize, Type)],
        args: Vec<Typed>,
        given_as_array: bool,
        at: usize,
    ) -> PgResult<Typed> {
        let mut args: Vec<_> = places.iter().copied().zip(args).collect();
        let mut code = Vec::new();
        for (position, parameter) in function.parameters.iter().enumerate() {
            let mut count = 0;
            for ((_, ty), arg) in args.extract_if(.., |(place, _)| place.0 == position) {
                code.extend(self.convert(arg, ty)?);
                if matches!(parameter.ty, Type::Unknown | Type::Array(Type::Unknown)) {
                    code.push(Op::Print(ty));
                }
                count += 1;
            }
            if count == 0 {
                let default = parameter.default.filter(|&text| text != "NULL");
                code.extend(self.convert(
                    Typed::constant(default.into(), Type::Unknown, at),
                    parameter.ty,
                )?);
            } else if parameter.variadic && !given_as_array {
                code.push(Op::List(count));
            }
        }
        Ok(Typed::new(
            code,
            Op::Call(function, function.parameters.len()),
            function.returns,
            at,
        ))
    }

    fn conditional(&mut self, name: &str, args: Vec<Typed>, at: usize) -> PgResult<Typed> {
        if args.is_empty() || (name == "nullif" && args.len() != 2) {
            return Err(no_function(name, &types_of(&args), at));
        }
        let (mut parts, ty) = self.alike(&name.to_ascii_uppercase(), args)?;
        if name == "coalesce" {
            return Ok(Typed {
                code: with_exits(parts, Op::JumpIfPresent),
                ty,
                at,
            });
        }
        if name != "nullif" {
            self.orders(ty);
        }
        for part in &mut parts[1..] {
            part.push(if name == "nullif" {
                Op::NullIf
            } else {
                Op::Extreme(name == "greatest")
            });
        }
        Ok(Typed {
            code: parts.into_iter().flatten().collect(),
            ty,
            at,
        })
    }

    fn aggregate(&mut self, call: &'a Call, expr: &'a Expr) -> PgResult<Typed> {
        if let Some(clause) = self.level().clause {
            let message = match clause {
                AGGREGATE => "aggregate function calls cannot be nested".to_owned(),
                _ => format!("aggregate functions are not allowed in {clause}"),
            };
            return Err(error_at(SqlState::GROUPING_ERROR, message, expr.at));
        }
        let loose = self.level().loose;
        let (call, ty) = self.within(AGGREGATE, |binder| binder.aggregate_call(call, expr))?;
        let width = self.columns.len();
        let level = self.level();
        level.loose = loose;
        level.aggregates.push(call);
        Ok(Typed::new(
            Vec::new(),
            Op::Column(width + level.aggregates.len() - 1),
            ty,
            expr.at,
        ))
    }

    fn aggregate_call(
        &mut self,
        call: &'a Call,
        expr: &'a Expr,
    ) -> PgResult<(AggregateCall, Type)> {
        let (rest, filter) = expr
            .args
            .split_at(expr.args.len() - usize::from(call.filtered));
        let (args, keys) = rest.split_at(rest.len() - call.order_by.len());
        let args = match args {
            [star] if star.node == Node::Star(None) && call.name == "count" => {
                vec![Typed::constant(Value::Bool(true), Type::Bool, expr.at)]
            }
            _ => self.exprs(args)?,
        };
        let types = types_of(&args);
        let (aggregate, ty, result) = Aggregate::resolve(&call.name, &types)
            .ok_or_else(|| no_function(&call.name, &types, expr.at))?;
        if matches!(&*call.name, "min" | "max") || (call.distinct && call.name.ends_with("_agg")) {
            self.orders(ty);
        }
        let mut inputs = self.convert_all(args, ty)?;
        let order = (inputs.len()..)
            .zip(call.order_by.iter().copied())
            .collect();
        for key in keys {
            let key = self.output(Origin::Expr(key))?;
            self.orders(key.ty);
            inputs.push(key.code);
        }
        let filter = filter
            .first()
            .map(|e| self.argument(e, "FILTER", Type::Bool))
            .transpose()?;
        Ok((
            AggregateCall {
                aggregate,
                ty,
                inputs,
                order,
                distinct: call.distinct,
                filter,
            },
            result,
        ))
    }
}
