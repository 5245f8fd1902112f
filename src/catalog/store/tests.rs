//! The journal across loads, forks, pruning and power loss.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use parking_lot::Mutex;
use walrelay_proto::Xid;

use super::*;
use crate::catalog::history::tests::{name, rename};
use crate::disk::{Disk, File, Open, OsDisk, Space};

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
    let base = Base {
        facts: Facts::default(),
        until: Lsn::INVALID,
        steps: Vec::new(),
    };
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
    name(&restored.history, top).unwrap()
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
    assert_eq!(dir.list().unwrap().len(), 2);
    assert_eq!(name_at(&dir, 30_005, 3000), "3000");
    assert_eq!(name_at(&dir, 30_005, 0), "2999");
    let error = Store::load(dir, Lsn(20_000)).err().unwrap();
    assert!(error.message.contains("no longer reaches back"), "{error}");
}

#[test]
fn steps_that_a_fork_undid_stay_gone_after_power_loss() {
    let (temporary, disk) = (tempfile::tempdir().unwrap(), Arc::<Undeleting>::default());
    let dir = Dir::new(disk.clone(), temporary.path());
    // At a file's start nothing is left to store, which would sync the directory anyway.
    let fork = filled(&dir, 1500).files[1];
    let before = name_at(&dir, fork.0, 0);
    assert_ne!(before, "1500");
    disk.lose_power();
    assert_eq!(name_at(&dir, u64::MAX, 0), before);
}

#[test]
fn pruned_files_that_power_loss_brings_back_do_no_harm() {
    let (temporary, disk) = (tempfile::tempdir().unwrap(), Arc::<Undeleting>::default());
    let dir = Dir::new(disk.clone(), temporary.path());
    filled(&dir, 3500).prune(Lsn(30_005)).unwrap();
    disk.lose_power();
    let (mut store, restored) = Store::load(dir.clone(), Lsn::MAX).unwrap();
    assert_eq!(name(&restored.history, 0).unwrap(), "3500");
    // WAL that was removed can be back as well, and with it an earlier horizon.
    store.prune(Lsn(25_000)).unwrap();
    assert_eq!(dir.list().unwrap().len(), 2);
}
