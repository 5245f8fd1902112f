//! The journal across loads, forks, pruning and power loss.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use parking_lot::Mutex;
use serde_json::{Value, json};

use walrelay_wal::heap::Tuples;

use super::*;
use crate::capture::catalog::history::tests::{name, rename};
use crate::capture::catalog::shelf::Shelf;
use crate::storage::disk::{Disk, File, Open, OsDisk, Space};

/// The real disk, on which a removed file comes back at power loss unless its directory was synced.
#[derive(Default)]
struct Undeleting(Mutex<Vec<(PathBuf, Vec<u8>)>>);

impl Undeleting {
    fn lose_power(&self) {
        for (path, content) in self.0.lock().drain(..) {
            fs::write(path, content).unwrap();
        }
    }
}

impl Disk for Undeleting {
    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.0.lock().push((path.into(), fs::read(path)?));
        OsDisk.remove_file(path)
    }

    fn sync_dir(&self, _: &Path) -> io::Result<()> {
        self.0.lock().clear();
        Ok(())
    }

    fn open(&self, path: &Path, mode: Open) -> io::Result<Arc<dyn File>> {
        OsDisk.open(path, mode)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        OsDisk.rename(from, to)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        OsDisk.create_dir(path)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        OsDisk.remove_dir(path)
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        OsDisk.list(path)
    }

    fn space(&self, path: &Path) -> io::Result<Space> {
        OsDisk.space(path)
    }
}

/// A history in which transaction `n` writes the name `n` at `10n` and commits at `10n + 5`.
fn filled(dir: &Dir, transactions: u32) -> Store {
    let base = Base::new(Facts::default(), Lsn::INVALID, CatalogState::default());
    let mut store = Store::create(dir.clone(), &base).unwrap();
    for n in 1..=transactions {
        let lsn = u64::from(n) * 10;
        store.push(Lsn(lsn), rename(lsn, n, n, Some(&n.to_string())));
        if n % 300 == 0 {
            store.save().unwrap();
        }
        store.push(Lsn(lsn + 5), Step::Commit(vec![Xid(n)]));
    }
    store.save().unwrap();
    store
}

fn name_at(dir: &Dir, at: u64, top: u32) -> String {
    let (_, restored) = Store::load(dir.clone(), Lsn(at)).unwrap();
    name(&restored.state, top).unwrap()
}

#[test]
fn loading_at_a_position_forgets_what_came_later() {
    let temporary = tempfile::tempdir().unwrap();
    let dir = Dir::os(temporary.path());
    filled(&dir, 1500);
    assert_eq!(name_at(&dir, u64::MAX, 0), "1500");
    assert_eq!(name_at(&dir, 7005, 0), "699");
    assert_eq!(name_at(&dir, 7005, 700), "700");
    assert_eq!(name_at(&dir, u64::MAX, 0), "699");
}

#[test]
fn pruning_frees_files_and_refuses_earlier_positions() {
    let temporary = tempfile::tempdir().unwrap();
    let dir = Dir::os(temporary.path());
    filled(&dir, 3500).prune(Lsn(30_005)).unwrap();
    assert_eq!(present(&dir).unwrap().len(), 1);
    assert_eq!(name_at(&dir, 30_005, 3000), "3000");
    assert_eq!(name_at(&dir, 30_005, 0), "2999");
    let error = Store::load(dir, Lsn(20_000)).err().unwrap();
    assert!(error.message.contains("no longer reaches back"), "{error}");
}

#[test]
fn steps_that_a_fork_undid_stay_gone_after_power_loss() {
    let (temporary, disk) = (tempfile::tempdir().unwrap(), Arc::<Undeleting>::default());
    let dir = Dir::new(disk.clone(), temporary.path());
    let fork = filled(&dir, 1500).files[1];
    let before = name_at(&dir, fork.0, 0);
    assert_ne!(before, "1500");
    disk.lose_power();
    assert_eq!(present(&dir).unwrap().len(), 1);
    assert_eq!(name_at(&dir, u64::MAX, 0), before);
}

#[test]
fn pruned_files_that_power_loss_brings_back_do_no_harm() {
    let (temporary, disk) = (tempfile::tempdir().unwrap(), Arc::<Undeleting>::default());
    let dir = Dir::new(disk.clone(), temporary.path());
    filled(&dir, 3500).prune(Lsn(30_005)).unwrap();
    disk.lose_power();
    let (mut store, restored) = Store::load(dir.clone(), Lsn::MAX).unwrap();
    assert_eq!(name(&restored.state, 0).unwrap(), "3500");
    // WAL that was removed can be back as well, and with it an earlier horizon.
    store.prune(Lsn(25_000)).unwrap();
    assert_eq!(present(&dir).unwrap().len(), 1);
}

#[test]
fn each_lost_file_is_named_and_nothing_is_removed() {
    let temporary = tempfile::tempdir().unwrap();
    let dir = Dir::os(temporary.path());
    filled(&dir, 2000);
    let names = dir.list().unwrap();
    assert_eq!(names.len(), 4 + 2);
    for name in &names {
        let content = dir.read(name).unwrap().unwrap();
        dir.remove(name).unwrap();
        let errors = [
            Store::check_files(dir.clone()).unwrap_err().into(),
            Store::verify(dir.clone()).unwrap_err(),
            Store::load(dir.clone(), Lsn(100)).err().unwrap(),
        ];
        for error in errors {
            let expected = format!("/{name}\" is missing");
            assert!(error.message.contains(&expected), "{error}");
        }
        dir.replace(name, &content).unwrap();
        assert_eq!(dir.list().unwrap(), names);
    }
    assert_eq!(name_at(&dir, u64::MAX, 0), "2000");
}

/// Steps of every kind and rows of every catalog, as the release of version 1 wrote them.
const BASE_1: &str = include_str!("samples/base-1.json");
const JOURNAL_1: &str = include_str!("samples/journal-1.json");

#[test]
fn a_history_of_version_1_gets_a_list_at_its_first_load() {
    let temporary = tempfile::tempdir().unwrap();
    let dir = Dir::os(temporary.path());
    let journal = file_name(Lsn(24_534_520));
    for (name, title, json) in [
        (BASE_FILE, "walrelay catalog 1", BASE_1),
        (&journal, "walrelay catalog-journal 1", JOURNAL_1),
    ] {
        let crc = crc32c::crc32c(format!("{title}{json}").as_bytes());
        let content = format!("{title} {crc:08x}\n{json}");
        dir.replace(name, content.as_bytes()).unwrap();
    }
    let (_, restored) = Store::load(dir.clone(), Lsn::MAX).unwrap();
    assert_eq!(restored.state.redo(), Lsn(24_978_976));
    dir.remove(&journal).unwrap();
    let error = Store::verify(dir).unwrap_err();
    assert!(error.message.contains(&journal), "{error}");
}

/// Turns a step of version 1 into what version 2 has for it.
fn upgrade(step: &mut Value) {
    for (row, column) in [
        ("Attribute", "has_default"),
        ("Class", "access_method"),
        ("Type", "send"),
        ("Type", "modifier_output"),
    ] {
        if let Some(row) = step.pointer_mut(&format!("/Write/write/row/{row}")) {
            row[column] = Value::Null;
        }
    }
    *step = json!({ "Catalog": step.take() });
}

/// Asserts that version 1's `json` is written as `expected`, and that this reads back the same.
fn assert_upgrades<T>(format: Format<T>, json: &str, expected: &Value) {
    let written = (format.write)(&format.read[0](json.as_bytes()).unwrap()).unwrap();
    assert_eq!(
        &serde_json::from_slice::<Value>(&written).unwrap(),
        expected
    );
    let again = (format.write)(&format.read[1](&written).unwrap()).unwrap();
    assert_eq!(again, written);
}

#[test]
fn version_2_keeps_all_of_version_1() {
    let old = BASE.read[0](BASE_1.as_bytes()).unwrap();
    let new = BASE.read[1](&(BASE.write)(&old).unwrap()).unwrap();
    let steps =
        |base: &Base| BTreeSet::from_iter(base.state.steps().map(|step| format!("{step:?}")));
    assert!(old.state.committed_rows() > 0);
    assert_eq!(
        (&new.facts, new.until, steps(&new)),
        (&old.facts, old.until, steps(&old))
    );

    let mut journal: Vec<Value> = serde_json::from_str(JOURNAL_1).unwrap();
    journal.iter_mut().for_each(|pair| upgrade(&mut pair[1]));
    assert_upgrades(JOURNAL, JOURNAL_1, &journal.into());
}

#[test]
fn what_version_2_added_keeps_its_form() {
    let json = r#"[[1,{"Shelve":[{"shared":true,"number":4181},3,8,"CAAAAIAHAAIAAABoaQ=="]}],
        [2,{"ShelvedFrom":3}],[2,{"ImagesOff":2}],[2,{"Unfollowed":{"shared":true,"number":9}}],
        [3,{"Catalog":{"Seed":[[{"Rows":"OriginChunk"},9,0],
            {"OriginChunk":{"chunk_id":9,"chunk_seq":0,"chunk_data":[1]}}]}}]]"#;
    let journal = JOURNAL.read[1](json.as_bytes()).unwrap();
    let compact = String::from_iter(json.split_whitespace());
    assert_eq!((JOURNAL.write)(&journal).unwrap(), compact.as_bytes());
    let Step::Shelve(page, changed, packed) = journal[0].1.clone() else {
        panic!("{journal:?}");
    };
    let mut shelf = Shelf::default();
    shelf.put(page, changed, packed);
    assert_eq!(
        shelf.get(page).unwrap(),
        Tuples::from([(7, (*b"hi").into())])
    );
    let block = zstd::bulk::compress(br#"[{"ShelvedFrom":3}]"#, 0).unwrap();
    let block = BASE64_STANDARD.encode(block);
    let facts = json!({"database": 5, "files_from": 1, "exact_from": 2});
    let base = json!({"facts": facts, "until": 0, "blocks": [block]}).to_string();
    let base = BASE.read[1](base.as_bytes()).unwrap();
    assert_eq!(base.state.shelved_from(), Some(Lsn(3)));
    assert_eq!((LIST.write)(&vec![Lsn(1), Lsn(2)]).unwrap(), b"[1,2]");
}
