//! What the decoder asks of a [`Catalog`]. Each answer holds at the last record that it was shown.

use std::sync::Arc;

use walrelay_values::{Encoding, Name, OutputSettings};
use walrelay_wal::RelFile;
use walrelay_wire::{Oid, PgError, PgResult, SqlState, Xid};

use super::Catalog;
use crate::capture::catalog::checks::{self, Warnings};
use crate::capture::catalog::define::{self, Target};
use crate::capture::catalog::rows::{Class, Origin};

impl Catalog {
    /// Whether a transaction that has changed a catalog is open. It may be another database's, so
    /// the catalog must then be shown the ends of all transactions.
    pub fn has_open_changes(&self) -> bool {
        self.state.has_open_writes()
    }

    pub fn database_name(&self) -> &Name {
        &self.database.datname
    }

    /// Whether [`Catalog::database_name`] has changed since the last call.
    #[inline]
    pub fn take_renamed(&mut self) -> bool {
        std::mem::take(&mut self.renamed)
    }

    /// Whether [`Catalog::add_warnings`] may find something else than it would have at the last call.
    pub fn take_redefined(&mut self) -> bool {
        std::mem::take(&mut self.redefined)
    }

    pub fn encoding(&self) -> PgResult<Encoding> {
        Encoding::from_id(self.database.encoding)
    }

    pub fn origin_name(&self, origin: u16) -> Option<Name> {
        let view = self.state.view(Xid::INVALID);
        view.get::<Origin>(Oid(origin.into()))?.roname.clone()
    }

    /// Adds what would stop a slot from here on: `full_page_writes` being off, and columns and row
    /// filters that cannot be decoded. Call it again while [`Warnings::next`] is set.
    pub fn add_warnings(&mut self, warnings: &mut Warnings) {
        if warnings.with_settings && warnings.next.is_none() && self.state.images_off_at().is_some()
        {
            warnings.found.push(checks::images_at_risk());
        }
        let encoding = self.encoding().unwrap_or(Encoding::SQL_ASCII);
        let settings = OutputSettings::new(self.version, encoding);
        self.resolver.build(&self.state, Xid::INVALID, |builder| {
            warnings.check_more(builder, &settings)
        });
    }

    /// The relation that has this file, as the top-level transaction `top` sees it.
    #[inline]
    pub fn resolve(&mut self, mut file: RelFile, top: Xid) -> PgResult<&Target> {
        self.check_exact()?;
        // `pg_class` has zero for the database's default tablespace.
        if file.tablespace == self.database.dattablespace {
            file.tablespace = Oid(0);
        }
        self.resolver.by_file(&self.state, top, file)
    }

    /// [`Catalog::resolve`] for a record that names a relation by its OID.
    pub fn resolve_oid(&mut self, oid: Oid, top: Xid) -> PgResult<Target> {
        self.check_exact()?;
        self.resolver.build(&self.state, top, |builder| {
            builder.target(builder.view.get(oid))
        })
    }

    /// The names of all publications, as transaction `top` sees them. It is the same `Arc` for as
    /// long as they are the same.
    #[inline]
    pub fn publication_names(&mut self, top: Xid) -> Arc<[Name]> {
        self.resolver.publication_names(&self.state, top)
    }

    /// Whether a publication can carry this relation's changes, as transaction `top` sees it.
    pub fn is_publishable(&self, oid: Oid, top: Xid) -> bool {
        let class = self.state.view(top).get(oid);
        class.is_some_and(define::is_publishable)
    }

    /// The tables that have an extension's access method, as transaction `top` sees them.
    pub fn tables_outside_heap(&self, top: Xid) -> Vec<Oid> {
        let classes = self.state.view(top).all::<Class>();
        let outside = classes.filter(|class| define::is_outside_heap(class));
        outside.map(|class| class.oid).collect()
    }

    /// Fails while the rows may be newer than the last record shown.
    #[inline]
    fn check_exact(&self) -> PgResult<()> {
        if self.observed >= self.facts.exact_from.max(self.applied_until) {
            return Ok(());
        }
        let message = format!(
            "the change at {} is older than the catalog history",
            self.observed
        );
        Err(PgError::new(
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            message,
        ))
    }
}
