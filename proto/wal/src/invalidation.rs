//! Cache invalidation messages: how a transaction tells other backends which catalog rows it has
//! changed. Only those that make pgoutput describe a table again are told apart.

use walrelay_wire::{Oid, PgVersion, Reader, Truncated};

pub(crate) const MESSAGE_LEN: usize = 16;

/// A message's first byte is one of these, or else the number of a catalog cache.
const RELATION: i8 = -2;
/// From version 18, a relation's publications alone.
const RELATION_SYNC: i8 = -6;
/// The one kind whose second word is not a database.
const STORAGE: i8 = -3;

/// What an invalidation makes pgoutput forget, so that it sends the consumer a description again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stale {
    /// Which of the reader's publications exist.
    Publications,
    AllTables,
    Table(Oid),
}

/// The messages of one record.
#[derive(Clone, Copy, Debug, Default)]
pub struct Invalidations<'a>(pub(crate) &'a [u8]);

impl<'a> Invalidations<'a> {
    /// Reads the main data of an [`super::body::xact::INVALIDATIONS`] record.
    pub fn read(main: &'a [u8]) -> Result<Invalidations<'a>, Truncated> {
        let mut fields = Reader::new(main);
        let count = fields.u32()? as usize;
        fields.take(count * MESSAGE_LEN).map(Invalidations)
    }

    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// Each message's kind, database and relation.
    fn messages(self) -> impl Iterator<Item = (i8, Oid, Oid)> + use<'a> {
        self.0.as_chunks::<MESSAGE_LEN>().0.iter().map(|message| {
            let word = |nth: usize| Oid(u32::from_le_bytes(message.as_chunks().0[nth]));
            (message[0] as i8, word(1), word(2))
        })
    }

    /// The database of the transaction, unless it changed only shared catalogs.
    pub fn database(self) -> Option<Oid> {
        self.messages()
            .find(|&(kind, database, _)| kind != STORAGE && database.0 != 0)
            .map(|(_, database, _)| database)
    }

    /// What pgoutput of this version forgets on seeing these messages.
    pub fn stale(self, version: PgVersion) -> impl Iterator<Item = Stale> + use<'a> {
        use PgVersion::{V16, V17, V18};
        use Stale::{AllTables, Publications};
        self.messages().flat_map(move |(kind, _, relation)| {
            match (kind, version) {
                (RELATION | RELATION_SYNC, _) if relation.0 == 0 => [Some(AllTables), None],
                (RELATION | RELATION_SYNC, _) => [Some(Stale::Table(relation)), None],
                // The cache NAMESPACEOID.
                (36, V16 | V17) | (38, V18) => [Some(AllTables), None],
                // PUBLICATIONOID.
                (51, V18) => [Some(Publications), None],
                (_, V18) => [None, None],
                (49, _) => [Some(Publications), Some(AllTables)],
                // PUBLICATIONNAMESPACEMAP and PUBLICATIONRELMAP.
                (48 | 51, _) => [Some(AllTables), None],
                _ => [None, None],
            }
            .into_iter()
            .flatten()
        })
    }
}
