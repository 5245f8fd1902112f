//! Recognizes the statements that change state which a relay and its upstream both keep for a
//! session: settings, the transaction and prepared statements.

use super::ast::{Expr, Node, Select, Statement, Utility};
use super::parser;
use crate::passthrough::route::{self, Route};

/// A setting's name, and its values or `None` for the default.
pub type Assignment = (String, Option<Vec<String>>);

pub enum StateChange {
    /// A statement that both sides can run, with the settings that it assigns, if any.
    Shared(Vec<Assignment>),
    /// DEALLOCATE, which must run on the side that has the named statement.
    Deallocate(String),
}

/// What a [`Route::Stateful`] statement changes. `None` if only the upstream can run it.
pub fn state_change(text: &str) -> Option<StateChange> {
    Some(StateChange::Shared(
        match parser::parse(text).ok()?.pop()?.0 {
            Statement::Select(select) => constant_set_configs(&select)?,
            Statement::Utility(Utility::Set { name, values, .. }) => vec![(name, values)],
            Statement::Utility(Utility::Reset(Some(name))) => vec![(name, None)],
            Statement::Utility(Utility::Deallocate(Some(name))) => {
                return Some(StateChange::Deallocate(name));
            }
            Statement::Utility(_) | Statement::Transaction(_) => Vec::new(),
            Statement::Show(_) => return None,
        },
    ))
}

/// Whether a relay that runs the statement `text` must run it upstream too.
pub fn is_shared(text: &str) -> bool {
    matches!(route::statements(text, true)[..], [(_, Route::Stateful)])
        && matches!(state_change(text), Some(StateChange::Shared(_)))
}

/// The assignments of a SELECT that does nothing but call `set_config` with constants.
fn constant_set_configs(select: &Select) -> Option<Vec<Assignment>> {
    let clauses = [
        &select.filter,
        &select.having,
        &select.limit,
        &select.offset,
    ];
    let keys = select.group_by.len() + select.order_by.len();
    if select.from.is_some() || keys > 0 || clauses.iter().any(|clause| clause.is_some()) {
        return None;
    }
    let assignment = |expr: &Expr| match (
        &expr.node,
        &expr.args.iter().map(|arg| &arg.node).collect::<Vec<_>>()[..],
    ) {
        (Node::Call(call), [Node::String(name), Node::String(value), Node::Bool(_)])
            if call.name == "set_config" =>
        {
            Some((name.clone(), Some(vec![value.clone()])))
        }
        _ => None,
    };
    select
        .items
        .iter()
        .map(|item| assignment(&item.expr))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_relay_can_repeat_is_shared() {
        for (sql, shared) in [
            ("begin", true),
            ("set a = 1", true),
            ("select set_config('a', 'b', true)", true),
            ("commit", true),
            ("end", true),
            ("set role a", false),
            ("select set_config('a', $1, true)", false),
            ("commit prepared 'a'", false),
        ] {
            assert_eq!(is_shared(sql), shared, "{sql}");
        }
    }
}
