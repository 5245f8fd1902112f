//! What a recovery is allowed to find of values that are stored by name.

use std::collections::BTreeMap;
use std::fmt::Debug;

use anyhow::{Result, ensure};

/// For each name, the last value that was promised and all that were attempted since. `None` is
/// the name's absence.
#[derive(Clone)]
pub struct Promises<T>(BTreeMap<String, Vec<Option<T>>>);

impl<T> Default for Promises<T> {
    fn default() -> Self {
        Promises(BTreeMap::new())
    }
}

impl<T: PartialEq + Debug> Promises<T> {
    /// From now on `name` may also be found with this value.
    pub fn attempt(&mut self, name: &str, value: Option<T>) {
        self.0
            .entry(name.to_owned())
            .or_insert_with(|| vec![None])
            .push(value);
    }

    /// These values are said to be durable, and no other names.
    pub fn promise(&mut self, values: BTreeMap<String, T>) {
        self.0 = values
            .into_iter()
            .map(|(name, value)| (name, vec![Some(value)]))
            .collect();
    }

    /// Checks what a recovery found. Clients now see it, so it becomes the promise.
    pub fn recovered(&mut self, found: BTreeMap<String, T>) -> Result<()> {
        for name in self.0.keys().chain(found.keys()) {
            let (value, allowed) = (
                found.get(name),
                self.0.get(name).map_or(&[None][..], Vec::as_slice),
            );
            ensure!(
                allowed.iter().any(|allowed| allowed.as_ref() == value),
                "{name} came back as {value:?}, which is none of {allowed:?}"
            );
        }
        self.promise(found);
        Ok(())
    }
}
