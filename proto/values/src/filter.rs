//! Row filters of publications, from the node trees in `pg_publication_rel.prqual`.
//!
//! What can be evaluated here exactly as PostgreSQL would, errors included, is. The rest becomes a
//! [`Question`] for the upstream. A filter may use only immutable built-in functions, so the upstream
//! answers as it would have at the change. The caller does the asking, through [`Answers`].

mod array;
mod bits;
mod builtin;
mod compile;
mod eval;
mod function;
mod json;
mod number;
mod question;
mod sql;
#[cfg(test)]
mod tests;
mod time;
pub(crate) mod tree;
mod value;

use std::fmt::Display;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

pub use question::{Answer, Answers, Arguments, Key, Question};

use crate::relation::{Column, Coverage, PAST_A_STOP, Relation};
use crate::{OutputSettings, Type};
use eval::{Expr, Halt, Scope};
use tree::{Node, Tree};
use walrelay_wal::heap::Datum;
use walrelay_wire::{PgError, PgResult, SqlState};

#[derive(Debug)]
pub struct Filter {
    prqual: Box<[u8]>,
    context: Context,
    /// All of the filter, for the rows that `condition` declines.
    whole: Arc<Question>,
    /// Compiled at the first row, since that can take answers from the upstream.
    condition: OnceLock<Expr>,
    /// Those that the last attempt to compile it lacked.
    unanswered: Mutex<Vec<Arc<Question>>>,
}

/// What a filter's tree does not say of its table and its database.
#[derive(Debug)]
struct Context {
    types: Vec<Option<Arc<Type>>>,
    /// PostgreSQL's defaults, whatever the reader has set.
    settings: Arc<OutputSettings>,
}

impl Context {
    /// The type of a `VAR`.
    fn type_of(&self, var: Node<'_>) -> PgResult<Arc<Type>> {
        let (column, oid) = (self.types.get(var.column()?), var.result_type()?);
        let listed = column.cloned().flatten().filter(|ty| ty.oid == oid);
        (listed.or_else(|| builtin::scalar(oid).map(Arc::new))).ok_or_else(malformed)
    }
}

impl Filter {
    /// The filter of a publication's terms for `table`, if they have one. The error names the
    /// publication, the table and the fault.
    pub fn of(
        terms: &Coverage,
        table: &Relation,
        settings: &OutputSettings,
    ) -> Option<PgResult<Filter>> {
        let prqual = terms.filter.as_ref()?;
        if terms.backdated && !fits(prqual, &table.columns) {
            let fault =
                "Its row filter reads a column that the table lacked, or had with another type.";
            return Some(Err(terms.misfit(table, fault)));
        }
        let filter = Filter::parse(prqual, &table.columns, settings);
        Some(filter.map_err(|cause| Filter::refusal(terms, table, &cause)))
    }

    /// The error for a filter that fails whatever the row.
    pub fn refusal(terms: &Coverage, table: &Relation, cause: &PgError) -> PgError {
        let message = format!(
            "the row filter of publication \"{}\" on table \"{}.{}\" cannot be evaluated: {}",
            terms.publication, table.namespace, table.name, cause.message
        );
        let mut error = PgError::new(cause.code, message).with_hint(format!(
            "Rewrite the filter with ALTER PUBLICATION, which helps later changes only. \
             {PAST_A_STOP}"
        ));
        error.detail.clone_from(&cause.detail);
        error
    }

    /// Of `settings`, only the version and the database's encoding count.
    pub fn parse(prqual: &[u8], columns: &[Column], settings: &OutputSettings) -> PgResult<Filter> {
        let context = Context {
            types: columns.iter().map(|column| column.ty.clone()).collect(),
            settings: OutputSettings::new(settings.version, settings.server_encoding()).into(),
        };
        Ok(Filter {
            whole: sql::question(vec![Tree::parse(prqual)?.root()], "", &context)?.into(),
            prqual: prqual.into(),
            context,
            condition: OnceLock::new(),
            unanswered: Mutex::default(),
        })
    }

    /// The question for all of it, which any row may come to need.
    pub fn question(&self) -> &Question {
        &self.whole
    }

    /// Whether it looks at the column of this index.
    pub fn reads(&self, column: usize) -> bool {
        self.whole
            .parameters
            .iter()
            .any(|each| each.column == column)
    }

    /// Whether a row passes, or `None` if `answers` lacks something that this takes. `row` has a
    /// datum for each of the table's columns.
    #[inline]
    pub fn matches(&self, row: &[Datum<'_>], answers: &dyn Answers) -> PgResult<Option<bool>> {
        let condition = match self.condition.get() {
            Some(condition) => Some(condition),
            None => self.compile(answers)?,
        };
        let scope = Scope::new(row, answers);
        let value = match condition.map_or(Err(Halt::Unanswered), |all| scope.eval(all)) {
            Err(Halt::Declined) => scope.ask(&self.whole),
            value => value,
        };
        match value {
            Ok(value) => Ok(Some(value.truth() == Some(true))),
            Err(Halt::Failed(error)) => Err(error),
            Err(Halt::Declined | Halt::Unanswered) => Ok(None),
        }
    }

    #[cold]
    fn compile(&self, answers: &dyn Answers) -> PgResult<Option<&Expr>> {
        let mut unanswered = self
            .unanswered
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        // Each is looked up, so that all of them are asked together.
        unanswered.retain(|question| answers.get(question, &[]) == Ok(None));
        if unanswered.is_empty() && self.condition.get().is_none() {
            match compile::compile(Tree::parse(&self.prqual)?.root(), &self.context, answers) {
                Ok(condition) => drop(self.condition.set(condition)),
                Err(lacking) => *unanswered = lacking,
            }
        }
        Ok(self.condition.get())
    }
}

/// Whether each column that a filter reads is there, with the type that the filter was made for.
/// A malformed filter is left for the parser to report.
fn fits(prqual: &[u8], columns: &[Column]) -> bool {
    let is_there = |var: Node<'_>| {
        let ty = (var.column().ok()).and_then(|index| columns.get(index)?.ty.as_ref());
        ty.is_some_and(|ty| var.result_type() == Ok(ty.oid))
    };
    Tree::parse(prqual).map_or(true, |tree| {
        tree.nodes()
            .filter(|node| node.kind() == "VAR")
            .all(is_there)
    })
}

fn unsupported(what: impl Display) -> PgError {
    PgError::new(
        SqlState::FEATURE_NOT_SUPPORTED,
        format!("{what} is not supported"),
    )
}

fn malformed() -> PgError {
    PgError::new(SqlState::DATA_CORRUPTED, "the stored filter is malformed")
}
