//! A column's default in version 2 of a stored definition.

use walrelay_values::expression::{ColumnDefault, Piece, Qualified};

use super::{In, Out, TypeList};

impl Out {
    /// Writes nothing if there is none, which a flag of the column says.
    pub(super) fn column_default(&mut self, default: &ColumnDefault, types: &mut TypeList) {
        match default {
            ColumnDefault::None => {}
            ColumnDefault::Expression(pieces) => {
                self.0.push(b'e');
                self.list(pieces, |out, piece| out.piece(piece, types));
            }
            ColumnDefault::Unknown(reason) => {
                self.0.push(b'?');
                self.bytes(reason.as_bytes());
            }
        }
    }

    fn piece(&mut self, piece: &Piece, types: &mut TypeList) {
        match piece {
            Piece::Text(text) => {
                self.0.push(b'x');
                self.name(text);
            }
            Piece::Literal(ty, stored) => {
                self.0.push(b'l');
                self.reference(Some(ty), types);
                self.name(stored);
            }
            Piece::Type(ty, typmod) => {
                self.0.push(b't');
                self.reference(Some(ty), types);
                self.signed(*typmod);
            }
            Piece::Object(object) => self.qualified(b'n', object),
            Piece::Operator(operator) => self.qualified(b'o', operator),
        }
    }

    fn qualified(&mut self, tag: u8, object: &Qualified) {
        self.0.push(tag);
        self.name(&object.schema);
        self.name(&object.name);
        self.list(&object.homonyms, Out::name);
    }
}

impl In<'_> {
    pub(super) fn column_default(&mut self) -> Option<ColumnDefault> {
        match self.byte()? {
            b'e' => Some(ColumnDefault::Expression(self.list(In::piece)?.into())),
            b'?' => Some(ColumnDefault::Unknown(
                str::from_utf8(self.bytes()?).ok()?.into(),
            )),
            _ => None,
        }
    }

    fn piece(&mut self) -> Option<Piece> {
        Some(match self.byte()? {
            b'x' => Piece::Text(self.name()?),
            b'l' => Piece::Literal(self.reference()??, self.name()?),
            b't' => Piece::Type(self.reference()??, self.signed()?),
            b'n' => Piece::Object(self.qualified()?),
            b'o' => Piece::Operator(self.qualified()?),
            _ => return None,
        })
    }

    fn qualified(&mut self) -> Option<Qualified> {
        Some(Qualified {
            schema: self.name()?,
            name: self.name()?,
            homonyms: self.list(In::name)?,
        })
    }
}
