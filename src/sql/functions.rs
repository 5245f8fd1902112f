//! The built-in functions and operators. Each child module holds a table of them.

use std::sync::LazyLock;

use foldhash::HashMap;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use walrelay_wire::PgResult;

use super::context::Context;
use super::types::Type;
use super::value::{Row, Value};

/// A table of functions, each written as `"name"(parameter: Type = "default") -> Type = Body;`.
macro_rules! functions {
    ($($(#[$flag:ident])? $name:literal
        ($($(#[$mark:ident])? $parameter:ident: $ty:ident $(= $default:literal)?),*)
        -> $returns:ident = $body:expr;)*) => {
        pub(super) static FUNCTIONS: &[super::Function] = {
            use super::Body::*;
            use crate::sql::types::Type::*;
            &[$(super::Function {
                name: $name,
                parameters: &[$(
                    super::Parameter::new(stringify!($parameter), $ty)$(.or($default))?$(.$mark())?
                ),*],
                returns: $returns,
                strict: true,
                body: $body,
            }$(.$flag())?),*]
        };
    };
}

mod history;
pub mod logical;
mod numbers;
mod server;
mod slots;
mod text;
pub mod wal;

/// The rows of a function, a bounded number at a time.
pub type Batches = BoxStream<'static, PgResult<(Vec<Row>, Warnings)>>;
/// The warnings that arose while a batch was made.
pub type Warnings = Vec<walrelay_wire::PgError>;

type Waiting<T> = for<'a> fn(&'a mut Context, &'a [Value]) -> BoxFuture<'a, PgResult<T>>;

#[derive(Clone, Copy)]
pub enum Body {
    Immediate(fn(&mut Context, &[Value]) -> PgResult<Value>),
    Waits(Waiting<Value>),
    Rows(Waiting<Batches>),
    /// `generate_series`, whose rows a cursor makes as they are needed.
    Series,
    /// `pg_logical_emit_message`. It is tried without a future first, since it is called often and
    /// seldom waits.
    Emit,
}

pub struct Function {
    pub name: &'static str,
    pub parameters: &'static [Parameter],
    pub returns: Type,
    /// Whether a NULL argument makes the result NULL, without a call.
    pub strict: bool,
    pub body: Body,
}

pub struct Parameter {
    pub name: &'static str,
    /// [`Type::Unknown`] takes any type, and passes the value's text.
    pub ty: Type,
    /// The text of its default, or `NULL`.
    pub default: Option<&'static str>,
    /// Whether the remaining arguments are gathered into this array.
    pub variadic: bool,
}

impl Parameter {
    const fn new(name: &'static str, ty: Type) -> Parameter {
        Parameter {
            name,
            ty,
            default: None,
            variadic: false,
        }
    }

    const fn or(self, default: &'static str) -> Parameter {
        Parameter {
            default: Some(default),
            ..self
        }
    }

    const fn variadic(self) -> Parameter {
        Parameter {
            variadic: true,
            ..self
        }
    }
}

impl Function {
    const fn takes_nulls(self) -> Function {
        Function {
            strict: false,
            ..self
        }
    }

    pub fn is_variadic(&self) -> bool {
        self.parameters.last().is_some_and(|last| last.variadic)
    }

    pub fn returns_rows(&self) -> bool {
        matches!(self.body, Body::Rows(_) | Body::Series)
    }
}

/// The overloads of `name`, in order of preference.
pub fn named(name: &str) -> impl Iterator<Item = &'static Function> + use<> {
    static BY_NAME: LazyLock<HashMap<&str, Vec<&Function>>> = LazyLock::new(|| {
        let tables = [
            text::FUNCTIONS,
            numbers::FUNCTIONS,
            wal::FUNCTIONS,
            slots::FUNCTIONS,
            logical::FUNCTIONS,
            history::FUNCTIONS,
            server::FUNCTIONS,
        ];
        let mut by_name = HashMap::<_, Vec<_>>::default();
        for function in tables.into_iter().flatten() {
            by_name.entry(function.name).or_default().push(function);
        }
        by_name
    });
    BY_NAME
        .get(name)
        .map_or(&[][..], Vec::as_slice)
        .iter()
        .copied()
}

pub fn is_slot_function(name: &str) -> bool {
    on_slots().any(|function| function.name == name)
}

fn on_slots() -> impl Iterator<Item = &'static Function> {
    [slots::FUNCTIONS, logical::FUNCTIONS, history::FUNCTIONS]
        .into_iter()
        .flatten()
}

pub fn returns_rows(name: &str) -> bool {
    named(name).any(Function::returns_rows)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::passthrough::names::{FUNCTIONS, relay_functions};

    #[test]
    fn the_rewriter_knows_each_parameter() {
        for function in &FUNCTIONS {
            let ours = named(function.name).next().unwrap().parameters.iter();
            let ours = ours.filter(|parameter| !parameter.variadic);
            let ours: Vec<_> = ours.map(|p| (p.name, p.ty.column_name())).collect();
            assert_eq!(ours, function.parameters);
        }
    }

    #[test]
    fn a_relay_keeps_its_slot_functions_and_its_own() {
        let own = (server::FUNCTIONS.iter()).filter(|f| f.name.starts_with("walrelay_"));
        let local = on_slots().chain(own);
        let names: BTreeSet<_> = local.map(|function| function.name).collect();
        assert_eq!(names, relay_functions().collect());
    }
}
