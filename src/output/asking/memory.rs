//! The upstream's recent answers, for all readers, within a bound.
//!
//! There are two generations. When the young one is full it becomes the old one, and an answer that
//! is used moves back into the young one.

use foldhash::HashMap;
use parking_lot::Mutex;
use walrelay_values::filter::{Answer, Key};
use walrelay_wire::{Oid, PgResult};

const GENERATION_BYTES: usize = 8 << 20;
/// What an answer takes in a hash table that is as full as it gets, besides its own bytes.
const ENTRY_BYTES: usize = 80;

#[derive(Default)]
pub struct Memory(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    young: HashMap<(Oid, Key), Answer>,
    young_bytes: usize,
    old: HashMap<(Oid, Key), Answer>,
}

impl Generations {
    fn insert(&mut self, key: (Oid, Key), answer: Answer) {
        let bytes = ENTRY_BYTES + answer.bytes().map_or(0, <[u8]>::len);
        if bytes > GENERATION_BYTES {
            return;
        }
        if self.young_bytes + bytes > GENERATION_BYTES {
            (self.old, self.young_bytes) = (std::mem::take(&mut self.young), 0);
        }
        self.young.insert(key, answer);
        self.young_bytes += bytes;
    }
}

impl Memory {
    pub fn get(&self, database: Oid, key: &Key) -> Option<Answer> {
        let (mut all, key) = (self.0.lock(), (database, *key));
        all.young.get(&key).cloned().or_else(|| {
            let answer = all.old.remove(&key)?;
            all.insert(key, answer.clone());
            Some(answer)
        })
    }

    /// Errors are left out. Some can be put right, such as a missing privilege.
    pub fn remember(&self, database: Oid, answers: &[(Key, PgResult<Answer>)]) {
        let mut all = self.0.lock();
        for (key, answer) in answers {
            if let Ok(answer) = answer {
                all.insert((database, *key), answer.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_in_use_outlast_a_flood_of_others() {
        let (memory, database) = (Memory::default(), Oid(1));
        let large = Answer::new(Some(&vec![0; GENERATION_BYTES / 10]));
        memory.remember(database, &[([0; 32], Ok(Answer::Byte(1)))]);
        for n in 1..100 {
            memory.remember(database, &[([n; 32], Ok(large.clone()))]);
            assert_eq!(memory.get(database, &[0; 32]), Some(Answer::Byte(1)));
            let all = memory.0.lock();
            assert!(all.young.len() + all.old.len() <= 20);
        }
        assert_eq!(memory.get(database, &[1; 32]), None);
        assert_eq!(memory.get(Oid(2), &[0; 32]), None);
    }
}
