//! Cuts the objects that a type's description lists down to those that some values name.
//!
//! Those values print under the narrowed type as under the whole one. Ranges are left whole.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::{Array, Field, Kind, Naming, Type, Written, record};
use walrelay_wire::{Oid, PgResult, Reader};

impl Type {
    /// How many objects it lists that [`Type::narrowed`] could leave out.
    pub fn listed_objects(&self) -> usize {
        match &self.kind {
            Kind::Named(objects) => objects.count(),
            Kind::Array(inner) | Kind::Domain { base: inner, .. } => inner.listed_objects(),
            Kind::Composite(fields) => {
                let types = fields.iter().filter_map(|field| field.ty.as_ref());
                types.map(|ty| ty.listed_objects()).sum()
            }
            _ => 0,
        }
    }

    /// Adds the objects that a stored value names to `oids`.
    pub fn named_by(&self, stored: &[u8], oids: &mut BTreeSet<Oid>) -> PgResult<()> {
        collect(self, stored, oids).map_err(|fault| fault.explain(self))
    }

    /// A copy of this type that lists only the objects needed to print values that name `oids`.
    pub fn narrowed(self: &Arc<Type>, oids: &BTreeSet<Oid>) -> Arc<Type> {
        let kind = match &self.kind {
            Kind::Named(objects) => Kind::Named(objects.narrowed(oids)),
            Kind::Array(element) => Kind::Array(element.narrowed(oids)),
            Kind::Domain { base, typmod } => Kind::Domain {
                base: base.narrowed(oids),
                typmod: *typmod,
            },
            Kind::Composite(fields) => {
                let narrow = |field: &Field| Field {
                    ty: field.ty.as_ref().map(|ty| ty.narrowed(oids)),
                    missing: field.missing.clone(),
                    ..*field
                };
                Kind::Composite(fields.iter().map(narrow).collect())
            }
            _ => return self.clone(),
        };
        Arc::new(Type {
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            homonyms: self.homonyms.clone(),
            kind,
            ..**self
        })
    }
}

fn collect(ty: &Type, stored: &[u8], oids: &mut BTreeSet<Oid>) -> Written {
    match &ty.kind {
        Kind::Named(objects) => {
            let mut fields = Reader::new(stored);
            oids.insert(Oid(fields.u32()?));
            if objects.naming == Naming::Grant {
                oids.insert(Oid(fields.u32()?));
            }
            Ok(())
        }
        Kind::Array(element) => Array::parse(element, stored)?
            .try_for_each(|value| value?.map_or(Ok(()), |value| collect(element, &value, oids))),
        Kind::Domain { base, .. } => collect(base, stored, oids),
        Kind::Composite(fields) => record::each_field(fields, stored, |ty, value| {
            value.map_or(Ok(()), |value| collect(ty, value, oids))
        }),
        _ => Ok(()),
    }
}
