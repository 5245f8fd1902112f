//! Which archived files still equal their local ones, and which of them are away.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::storage::archive::manifest::{Entry, Index};
use crate::storage::disk::{Dir, DiskResult};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// On the disk, where an earlier process may have changed it.
    Unchecked,
    /// On the disk, and equal to the archived copy, or longer if it grows.
    Local,
    Away,
}

#[derive(Clone)]
pub(in crate::storage::archive) struct Known {
    pub entry: Arc<Entry>,
    pub place: Place,
}

#[derive(Default)]
pub(in crate::storage::archive) struct Table {
    /// The files of the index that have not been changed or removed.
    pub files: BTreeMap<String, Known>,
    /// The sealed ones that have.
    gone: BTreeSet<String>,
    /// The directories in which that may not be durable, with the number of the last such change.
    unsaved: HashMap<String, u64>,
    changes: u64,
    /// What has been changed since the snapshot that is being archived, while there is one.
    pub touched: Option<HashSet<String>>,
    /// Sealed files that have been uploaded for a manifest that has yet to be swapped in.
    pub staged: HashMap<String, Arc<Entry>>,
    /// Files that were archived at this time or later are kept, and so are those that are not
    /// archived. `None` while nothing is being archived.
    pub keeps_since: Option<u64>,
}

pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

impl Table {
    /// Finds out which of the sealed files in `index` are on the disk.
    pub fn load(local: &Dir, index: Index, gone: &BTreeSet<String>) -> DiskResult<Table> {
        let (mut table, mut listings) = (Table::default(), HashMap::default());
        for (path, entry) in index
            .into_iter()
            .filter(|(_, entry)| entry.sealed.is_some())
        {
            let directory = parent(&path);
            if !listings.contains_key(directory) {
                let names = match local.sub(directory).list() {
                    Err(error) if error.is_not_found() => None,
                    names => Some(names?),
                };
                listings.insert(directory.to_owned(), names);
                // The record that was read may be only in the page cache.
                table.unsaved.insert(directory.to_owned(), 0);
            }
            let name = path.rsplit('/').next().unwrap_or_default();
            let find = |names: &Vec<String>| names.binary_search_by(|n| (**n).cmp(name)).is_ok();
            match listings[directory].as_ref().map(find) {
                Some(is_local) if !gone.contains(&path) => {
                    let place = if is_local {
                        Place::Unchecked
                    } else {
                        Place::Away
                    };
                    table.files.insert(path, Known { entry, place });
                }
                _ => drop(table.gone.insert(path)),
            }
        }
        Ok(table)
    }

    pub fn away(&self, path: &str) -> Option<&Arc<Entry>> {
        let known = self.files.get(path)?;
        (known.place == Place::Away).then_some(&known.entry)
    }

    /// The files in `directory` whose paths sort after `path`.
    pub fn after<'a>(
        &'a self,
        directory: &'a str,
        path: &str,
    ) -> impl Iterator<Item = (&'a String, &'a Known)> + use<'a> {
        let later = self
            .files
            .range::<str, _>((Bound::Excluded(path), Bound::Unbounded));
        let inside = later.take_while(move |(path, _)| path.starts_with(directory));
        inside.filter(move |(path, _)| parent(path) == directory)
    }

    pub fn away_bytes(&self) -> u64 {
        let away = self
            .files
            .values()
            .filter(|known| known.place == Place::Away);
        away.map(|known| known.entry.len()).sum()
    }

    /// Notes that the file at `path` is being changed or removed.
    pub fn touch(&mut self, path: &str) {
        self.staged.remove(path);
        if let Some(touched) = &mut self.touched {
            touched.insert(path.to_owned());
        }
        if (self.files.remove(path)).is_some_and(|known| known.entry.sealed.is_some()) {
            self.note_gone(path);
        }
    }

    fn note_gone(&mut self, path: &str) {
        self.gone.insert(path.to_owned());
        self.changes += 1;
        self.unsaved.insert(parent(path).to_owned(), self.changes);
    }

    pub fn is_touched(&self, path: &str) -> bool {
        self.touched
            .as_ref()
            .is_none_or(|paths| paths.contains(path))
    }

    pub fn is_kept(&self, path: &str) -> bool {
        let sealed = (self.files.get(path)).and_then(|known| known.entry.sealed.as_ref());
        (self.keeps_since).is_some_and(|since| sealed.is_none_or(|sealed| sealed.time >= since))
    }

    /// What is gone, and a number to give to [`Table::note_saved`] once that is durable.
    pub fn gone(&self) -> (BTreeSet<String>, u64) {
        (self.gone.clone(), self.changes)
    }

    pub fn note_saved(&mut self, changes: u64) {
        self.unsaved.retain(|_, last| *last > changes);
    }

    pub fn is_saved(&self, directory: &str) -> bool {
        !self.unsaved.contains_key(directory)
    }

    /// Takes the index of the snapshot that has just been archived.
    pub fn install(&mut self, index: &Index) {
        let before = std::mem::take(&mut self.files);
        self.gone.clear();
        self.staged.clear();
        for (path, entry) in index {
            if !self.is_touched(path) {
                let is_away = before
                    .get(path)
                    .is_some_and(|known| known.place == Place::Away);
                let place = if is_away { Place::Away } else { Place::Local };
                let entry = entry.clone();
                self.files.insert(path.clone(), Known { entry, place });
            } else if entry.sealed.is_some() {
                self.note_gone(path);
            }
        }
    }
}
