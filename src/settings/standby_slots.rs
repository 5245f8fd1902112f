//! `synchronized_standby_slots`: its grammar, and how far it lets output go.
//!
//! ```text
//! name, ...  |  ANY n (name, ...)
//! ```

use std::collections::BTreeSet;

use walrelay_wire::Lsn;

use super::invalid::Invalid;
use super::kinds::{Kind, SlotNames};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StandbySlots {
    pub names: Vec<String>,
    /// The `n` of `ANY n`. A plain list needs every slot.
    pub any: Option<usize>,
}

impl StandbySlots {
    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    /// The position that enough slots have reached, given that of each slot that counts. Where
    /// fewer than `n` count, all of them are needed, so with none there is no limit.
    pub fn reached(&self, mut positions: Vec<Lsn>) -> Lsn {
        positions.sort_unstable_by(|a, b| b.cmp(a));
        positions.truncate(self.any.unwrap_or(usize::MAX));
        positions.last().copied().unwrap_or(Lsn::MAX)
    }
}

/// The plain list of these names.
impl FromIterator<String> for StandbySlots {
    fn from_iter<I: IntoIterator<Item = String>>(names: I) -> StandbySlots {
        let names = names.into_iter().collect();
        StandbySlots { names, any: None }
    }
}

pub struct SlotQuorum;

impl Kind for SlotQuorum {
    type Value = StandbySlots;

    fn parse(&self, text: &str) -> Result<StandbySlots, Invalid> {
        let Some((head, list)) = text.split_once('(') else {
            return Ok(SlotNames.parse(text)?.into_iter().collect());
        };
        let head = head.to_ascii_lowercase();
        let count = match *head.split_whitespace().collect::<Vec<_>>() {
            ["any", count] => count.parse().ok(),
            _ => None,
        };
        let Some((count, list)) = count.zip(list.trim_end().strip_suffix(')')) else {
            let hint = "Write a list of slots, or ANY n (slot, ...).";
            return Err(Invalid::Hint(hint.into()));
        };
        let names = SlotNames.parse(list)?;
        if BTreeSet::from_iter(&names).len() < names.len() {
            return Err(Invalid::detail("A slot is listed more than once."));
        }
        if !(1..=names.len()).contains(&count) {
            let detail = "The number after ANY must be between 1 and the number of slots listed.";
            return Err(Invalid::detail(detail));
        }
        let any = Some(count);
        Ok(StandbySlots { names, any })
    }

    fn show(&self, value: &StandbySlots) -> String {
        let list = SlotNames.show(&value.names);
        match value.any {
            Some(count) => format!("ANY {count} ({list})"),
            None => list,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_both_forms() {
        for (text, shown) in [
            (" any 2( A ,\"b\",3c ) ", "ANY 2 (a, b, 3c)"),
            ("any", "any"),
            ("ANY, a, a", "any, a, a"),
            (" ", ""),
        ] {
            assert_eq!(SlotQuorum.show(&SlotQuorum.parse(text).unwrap()), shown);
        }
        let bad = "ANY (a)|FIRST 1 (a)|1 (a)|ANY 0 (a)|ANY 2 (a)|ANY 1 ()|ANY 1 (a|ANY 1 (a) b|\
                   ANY 2 (a, A)|ANY 1 (*)|ANY 1 ((a))|ANY -1 (a)|ANY 1 a";
        for text in bad.split('|') {
            assert!(SlotQuorum.parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_nth_furthest_slot_sets_the_limit() {
        let reached = |text, positions: &[u64]| {
            let positions = positions.iter().copied().map(Lsn).collect();
            SlotQuorum.parse(text).unwrap().reached(positions).0
        };
        assert_eq!(reached("a, b, c", &[5, 3, 9]), 3);
        assert_eq!(reached("ANY 1 (a, b, c)", &[5, 0, 9]), 9);
        assert_eq!(reached("ANY 2 (a, b, c)", &[5, 0, 9]), 5);
        assert_eq!(reached("ANY 3 (a, b, c)", &[5, 9]), 5);
        assert_eq!(reached("ANY 1 (a)", &[]), Lsn::MAX.0);
    }
}
