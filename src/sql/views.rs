//! The views, with the columns that the server's PostgreSQL version gives them.

use std::ops::RangeInclusive;

use walrelay_wire::{PgResult, PgVersion};

use super::context::Context;
use super::types::Type;
use super::value::Row;

/// Columns, each written as `name: Type`, followed by `in versions` unless all have it.
macro_rules! columns {
    ($($name:ident: $ty:ident $(in $versions:expr)?),* $(,)?) => {
        &[$(super::ViewColumn::new(stringify!($name), crate::sql::types::Type::$ty)$(.only($versions))?),*]
    };
}

pub mod io;
mod replication;
mod server;

pub struct View {
    pub name: &'static str,
    columns: &'static [ViewColumn],
    /// Makes the rows, with the columns of all versions.
    pub rows: fn(&Context) -> PgResult<Vec<Row>>,
}

struct ViewColumn {
    name: &'static str,
    ty: Type,
    versions: RangeInclusive<u32>,
}

impl ViewColumn {
    const fn new(name: &'static str, ty: Type) -> ViewColumn {
        ViewColumn {
            name,
            ty,
            versions: 0..=u32::MAX,
        }
    }

    const fn only(self, versions: RangeInclusive<u32>) -> ViewColumn {
        ViewColumn { versions, ..self }
    }
}

impl View {
    /// The name and type of each column that `version` has, with its position in a row.
    pub fn columns_in(
        &self,
        version: PgVersion,
    ) -> impl Iterator<Item = (usize, (&'static str, Type))> {
        let columns = self.columns.iter().enumerate();
        let present = columns.filter(move |(_, column)| column.versions.contains(&version.major()));
        present.map(|(index, column)| (index, (column.name, column.ty)))
    }
}

pub fn find(name: &str) -> Option<&'static View> {
    all().find(|view| view.name == name)
}

fn all() -> impl Iterator<Item = &'static View> {
    let views = [
        &replication::SENDERS,
        &replication::SLOTS,
        &replication::SLOT_STATISTICS,
        &replication::RECEIVER,
        &io::STAT_IO,
        &io::STAT_WAL,
        &server::ACTIVITY,
        &server::SETTINGS,
        &server::DATABASES,
        &server::COLUMNS,
    ];
    views.into_iter()
}
