//! Builds self-contained type descriptions from catalog rows.

use std::sync::Arc;

use walrelay_values::{Base, Field, Kind, Modifier, Name, Naming, SendFunction, Symbol, Type};
use walrelay_wal::heap::Align;
use walrelay_wire::Oid;

use super::define::missing_value;
use super::objects::{self, is_array, schema_name};
use super::resolver::Builder;
use super::rows::{self, Attribute, Enum, Function, Range, Space};
use super::view::View;

/// Types nested deeper count as unknown, which bounds the recursion of all that reads them.
const MAX_DEPTH: usize = 20;
/// So do types made of more than this many others. A definition stores each use of a type on its
/// own, so composites of composites grow exponentially.
const MAX_PARTS: usize = 100_000;
/// The same for all the columns of one definition together, which is then about 30 MB.
const MAX_DEFINITION_PARTS: usize = 200_000;
/// So many of the things that a type lists, such as labels or objects, count as one part.
const LISTED_PER_PART: usize = 8;

/// How many more parts the columns of one definition may have.
pub struct Allowance(usize);

impl Default for Allowance {
    fn default() -> Allowance {
        Allowance(MAX_DEFINITION_PARTS)
    }
}

impl Allowance {
    /// Takes `parts` if that many are left.
    pub fn spend(&mut self, parts: usize) -> bool {
        self.0
            .checked_sub(parts)
            .map(|rest| self.0 = rest)
            .is_some()
    }

    pub fn spent(&self) -> usize {
        MAX_DEFINITION_PARTS - self.0
    }
}

impl Builder<'_> {
    /// `None` for a dropped column. A type that is past the `allowance` counts as unknown.
    pub fn column_type(
        &mut self,
        column: &Attribute,
        allowance: &mut Allowance,
    ) -> Option<Arc<Type>> {
        if column.attisdropped {
            return None;
        }
        let (mut ty, parts) = self.type_at(column.atttypid, 0);
        if !allowance.spend(parts) {
            Arc::make_mut(&mut ty).kind = Kind::Unknown;
        }
        Some(ty)
    }

    /// A type that is nested `depth` deep, and its number of parts.
    pub fn type_at(&mut self, oid: Oid, depth: usize) -> (Arc<Type>, usize) {
        self.cached(
            |kinds| &mut kinds.types,
            (oid, depth),
            |builder| builder.build_type(oid, depth),
        )
    }

    fn build_type(&mut self, oid: Oid, depth: usize) -> (Arc<Type>, usize) {
        let view = self.view;
        let Some(row) = view.get::<rows::Type>(oid) else {
            return (Arc::new(absent(oid)), 0);
        };
        let homonyms = homonyms(view, row);
        let (kind, below) = (depth < MAX_DEPTH)
            .then(|| self.kind(row, depth))
            .filter(|(_, parts)| *parts <= MAX_PARTS)
            .unwrap_or((Kind::Unknown, 0));
        let parts = below + homonyms.len() / LISTED_PER_PART;
        let ty = Arc::new(Type {
            oid,
            namespace: schema_name(view, row.typnamespace),
            name: row.typname.clone(),
            len: row.typlen,
            align: rows::align(row.typalign),
            delimiter: row.typdelim,
            homonyms,
            send: send_function(view, row, &kind),
            modifier: modifier(view, row, &kind),
            kind,
        });
        (ty, parts)
    }

    fn kind(&mut self, row: &rows::Type, depth: usize) -> (Kind, usize) {
        let (view, mut parts) = (self.view, 0);
        let mut inner = |oid| {
            let (ty, below) = self.type_at(oid, depth + 1);
            parts += below + 1;
            ty
        };
        let kind = match row.typtype {
            b'b' if let Some(naming) = Naming::of_type(row.oid) => {
                Some(Kind::Named(objects::list(view, naming)))
            }
            b'b' => match Base::builtin(row.oid) {
                Some(base) => Some(Kind::Base(base)),
                None if is_array(view, row) => Some(Kind::Array(inner(row.typelem))),
                None => symbol(view, row.typoutput).and_then(|output| {
                    let named = |naming| Kind::Named(objects::list(view, naming));
                    (output.prints(row.typlen).map(Kind::Base))
                        .or_else(|| output.names(row.typlen).map(named))
                }),
            },
            b'e' => {
                let labels = view.under::<Enum>(row.oid);
                Some(Kind::Enum(
                    labels
                        .map(|label| (label.oid, label.enumlabel.clone()))
                        .collect(),
                ))
            }
            b'd' => Some(Kind::Domain {
                base: inner(row.typbasetype),
                typmod: row.typtypmod,
            }),
            b'r' => view
                .get::<Range>(row.oid)
                .map(|range| Kind::Range(inner(range.rngsubtype))),
            b'm' => view
                .linked::<Range>(Space::RangeByMultirange, row.oid.0)
                .next()
                .map(|range| Kind::Multirange(inner(range.rngtypid))),
            b'c' => {
                let fields = view
                    .under::<Attribute>(row.typrelid)
                    .map(|attribute| Field {
                        ty: (!attribute.attisdropped).then(|| inner(attribute.atttypid)),
                        len: attribute.attlen,
                        align: rows::align(attribute.attalign),
                        missing: missing_value(attribute),
                    });
                Some(Kind::Composite(fields.collect()))
            }
            _ => None,
        };
        let kind = kind.unwrap_or(Kind::Unknown);
        let listed = match &kind {
            Kind::Enum(labels) => labels.len(),
            Kind::Named(objects) => objects.count(),
            Kind::Composite(fields) => fields.iter().filter(|field| field.ty.is_none()).count(),
            _ => 0,
        };
        (kind, parts + listed / LISTED_PER_PART)
    }
}

fn symbol(view: View<'_>, function: Oid) -> Option<Symbol<'_>> {
    view.get::<Function>(function).map(|function| Symbol {
        library: &function.probin,
        name: &function.prosrc,
    })
}

/// Whether it is a base type of an extension or a user, which may name any functions as its own.
fn is_user_defined(row: &rows::Type, kind: &Kind) -> bool {
    row.typtype == b'b'
        && !matches!(kind, Kind::Array(_))
        && Base::builtin(row.oid).is_none()
        && Naming::of_type(row.oid).is_none()
}

fn send_function(view: View<'_>, row: &rows::Type, kind: &Kind) -> SendFunction {
    match (row.send, kind) {
        (Some(Oid(0)), _) => SendFunction::Absent,
        (Some(_), _) if !is_user_defined(row, kind) => SendFunction::Usual,
        (Some(send), _) => match symbol(view, send).and_then(|send| send.sends(row.typlen)) {
            Some(base) if *kind == Kind::Base(base) => SendFunction::Usual,
            Some(base) => SendFunction::Of(base),
            None => SendFunction::Unknown,
        },
        // The row does not say. An extension's type has the extension's function, and `citext` has
        // that of `text`, but one that borrows any other output function may well have none.
        (None, Kind::Base(Base::Text | Base::Extension(_))) => SendFunction::presumed(kind),
        (None, _) if is_user_defined(row, kind) => SendFunction::Unknown,
        (None, _) => SendFunction::presumed(kind),
    }
}

fn modifier(view: View<'_>, row: &rows::Type, kind: &Kind) -> Modifier {
    let base = match kind {
        Kind::Base(base) => Some(*base),
        _ => None,
    };
    match row.modifier_output.filter(|_| is_user_defined(row, kind)) {
        None => Modifier::Usual,
        Some(Oid(0)) => Modifier::Number,
        Some(output) => symbol(view, output).map_or(Modifier::Unknown, |own| own.modifier(base)),
    }
}

/// The other schemas that have a type of this one's name.
pub fn homonyms(view: View<'_>, row: &rows::Type) -> Vec<Name> {
    let alike = view.linked::<rows::Type>(Space::TypeByName, rows::name_hash(&row.typname));
    alike
        .filter(|other| other.oid != row.oid && other.typname == row.typname)
        .map(|other| schema_name(view, other.typnamespace))
        .collect()
}

fn absent(oid: Oid) -> Type {
    Type {
        oid,
        namespace: Name::default(),
        name: oid.to_string().as_str().into(),
        len: -1,
        align: Align::Int,
        delimiter: b',',
        homonyms: Vec::new(),
        send: SendFunction::Unknown,
        modifier: Modifier::Unknown,
        kind: Kind::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use walrelay_values::{self as values, Encoding, Format, OutputSettings};
    use walrelay_wire::{PgVersion, Xid};

    use super::*;
    use crate::capture::catalog::history::CatalogState;
    use crate::capture::catalog::resolver::Resolver;
    use crate::capture::catalog::rows::Row;

    /// Composites of `width` fields each, nested `depth` deep around an integer.
    fn nested(width: i16, depth: u32) -> Arc<Type> {
        let mut state = CatalogState::default();
        let mut inner = Oid(23);
        state.seed(Row::Type(rows::Type {
            oid: inner,
            typtype: b'b',
            ..Default::default()
        }));
        for oid in (20_000..20_000 + depth).map(Oid) {
            state.seed(Row::Type(rows::Type {
                oid,
                typtype: b'c',
                typrelid: oid,
                ..Default::default()
            }));
            for attnum in 1..=width {
                state.seed(Row::Attribute(Attribute {
                    attrelid: oid,
                    attnum,
                    atttypid: inner,
                    ..Default::default()
                }));
            }
            inner = oid;
        }
        Resolver::new(PgVersion::V18)
            .build(&state, Xid::INVALID, |builder| builder.type_at(inner, 0).0)
    }

    #[test]
    fn types_that_are_too_deep_or_too_large_are_unsupported() {
        let settings = OutputSettings::new(PgVersion::V18, Encoding::UTF8);
        for (width, depth, is_supported) in [
            (1, 19, true),
            (1, 20, false),
            (300, 2, true),
            (400, 2, false),
            (4, 19, false),
            (4, 30, false),
        ] {
            let ty = nested(width, depth);
            let support = values::supported(&ty, Format::Text, &settings);
            assert_eq!(support.is_ok(), is_supported, "{width} by {depth}");
        }
    }

    #[test]
    fn the_columns_of_a_definition_share_an_allowance_that_all_lists_count_towards() {
        const OWN: Oid = Oid(20_000);
        const REGPROC: Oid = Oid(24);
        let label = |oid| {
            Row::Enum(Enum {
                oid,
                enumtypid: OWN,
                ..Default::default()
            })
        };
        let function = |oid| {
            Row::Function(Function {
                oid,
                ..Default::default()
            })
        };
        let dropped_field = |oid: Oid| {
            Row::Attribute(Attribute {
                attrelid: OWN,
                attnum: (oid.0 - OWN.0) as i16,
                attisdropped: true,
                ..Default::default()
            })
        };
        let homonym = |oid| {
            Row::Type(rows::Type {
                oid,
                ..Default::default()
            })
        };
        let cases = [
            (OWN, b'e', label as fn(Oid) -> Row),
            (REGPROC, b'b', function),
            (OWN, b'c', dropped_field),
            (OWN, b'e', homonym),
        ];
        for (oid, typtype, listed) in cases {
            let mut state = CatalogState::default();
            state.seed(Row::Type(rows::Type {
                oid,
                typtype,
                typrelid: oid,
                ..Default::default()
            }));
            (1..=8000).for_each(|n| state.seed(listed(Oid(OWN.0 + n))));
            let column = Attribute {
                atttypid: oid,
                ..Default::default()
            };
            let mut resolver = Resolver::new(PgVersion::V18);
            for _definition in 0..2 {
                let mut allowance = Allowance::default();
                let columns = (0..300).flat_map(|_| {
                    resolver.build(&state, Xid::INVALID, |builder| {
                        builder.column_type(&column, &mut allowance)
                    })
                });
                assert_eq!(columns.filter(|ty| ty.kind != Kind::Unknown).count(), 200);
            }
        }
    }
}
