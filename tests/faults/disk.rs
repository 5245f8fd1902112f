//! A disk in memory that keeps only the promises of POSIX, and breaks everything else by seed.
//!
//! - At power loss each unsynced 512-byte sector, change of length and change of name is kept or
//!   lost on its own. Changes to one name keep their order, and a rename is atomic.
//! - Syncing a file says nothing about its name.
//! - A failed sync loses some of the unsynced sectors for good: they still read back, and a later
//!   sync succeeds without them, as on Linux.
//! - A failed write may have written a part.
//! - When only the process dies, what it wrote stays readable and stays unsynced.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};
use walrelay::storage::disk::{Dir, Disk, File, Open, Space};

const ROOT: &str = "/data";
const SECTOR: usize = 512;

/// A place in the source that syncs.
pub type Site = &'static Location<'static>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// This and every later operation fails, as if the process had ended before it.
    Death,
    /// This operation fails with EIO.
    Io,
    /// Whatever needs new space fails with ENOSPC, until [`FaultyDisk::heal`].
    Full,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Any,
    /// One that needs new space.
    Growth,
    Sync,
}

impl Operation {
    fn growing(grows: bool) -> Operation {
        if grows {
            Operation::Growth
        } else {
            Operation::Any
        }
    }
}

enum Change {
    Write(usize, Vec<u8>),
    Length(usize),
}

fn write_into(bytes: &mut Vec<u8>, offset: usize, data: &[u8]) {
    set_length(bytes, bytes.len().max(offset + data.len()));
    bytes[offset..][..data.len()].copy_from_slice(data);
}

/// `Vec::resize`, which is slow without optimisation.
fn set_length(bytes: &mut Vec<u8>, length: usize) {
    bytes.truncate(length);
    bytes.extend_from_slice(&vec![0; length - bytes.len()]);
}

impl Change {
    fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Change::Write(offset, data) => write_into(bytes, *offset, data),
            Change::Length(length) => set_length(bytes, *length),
        }
    }
}

#[derive(Default)]
struct Inode {
    visible: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Change>,
}

impl Inode {
    fn change(&mut self, change: Change) {
        change.apply(&mut self.visible);
        self.unsynced.push(change);
    }

    fn persist_all(&mut self) {
        for change in self.unsynced.drain(..) {
            change.apply(&mut self.durable);
        }
    }

    fn persist_some(&mut self, random: &mut Rng) {
        let share = [0.0, 0.5, 0.9, 1.0][random.usize(..4)];
        for change in self.unsynced.drain(..) {
            match &change {
                Change::Write(start, data) if random.bool() => {
                    let (mut at, end) = (*start, start + data.len());
                    while at < end {
                        let next = (at + 1).next_multiple_of(SECTOR).min(end);
                        if random.f64() < share {
                            write_into(&mut self.durable, at, &data[at - start..next - start]);
                        }
                        at = next;
                    }
                }
                _ if random.f64() < share => change.apply(&mut self.durable),
                _ => {}
            }
        }
    }
}

#[derive(Clone)]
enum Node {
    Dir,
    File(Arc<Mutex<Inode>>),
}

type Names = BTreeMap<PathBuf, Node>;
/// Names that change together.
type Relink = Vec<(PathBuf, Option<Node>)>;

fn relink(names: &mut Names, change: Relink) {
    for (path, node) in change {
        match node {
            Some(node) => names.insert(path, node),
            None => names.remove(&path),
        };
    }
}

struct State {
    random: Rng,
    visible: Names,
    durable: Names,
    unsynced: Vec<Relink>,
    planned: Option<(Fault, u32, Operation)>,
    dead: bool,
    full: bool,
    failures: u64,
    omitted: Option<Site>,
    /// Shared with the disks that replace this one.
    sites: Arc<Mutex<BTreeSet<Site>>>,
}

impl State {
    /// Counts one operation, and fails it if its time has come.
    fn attempt(&mut self, operation: Operation) -> io::Result<()> {
        let mut due = None;
        if let Some((fault, left, counted)) = self.planned
            && [Operation::Any, operation].contains(&counted)
        {
            self.planned = left.checked_sub(1).map(|left| (fault, left, counted));
            due = (left == 0).then_some(fault);
        }
        self.dead |= due == Some(Fault::Death);
        self.full |= due == Some(Fault::Full);
        let errno = match due {
            _ if self.dead => rustix::io::Errno::IO,
            Some(Fault::Io) => rustix::io::Errno::IO,
            _ if self.full && operation == Operation::Growth => rustix::io::Errno::NOSPC,
            _ => return Ok(()),
        };
        self.failures += 1;
        Err(errno.into())
    }

    /// Notes a sync at `site`, and says whether to carry it out.
    fn syncs_at(&mut self, site: Site) -> bool {
        self.sites.lock().insert(site);
        self.omitted != Some(site)
    }

    fn node(&self, path: &Path) -> io::Result<Node> {
        self.visible
            .get(path)
            .cloned()
            .ok_or(ErrorKind::NotFound.into())
    }

    fn relink(&mut self, change: Relink) -> io::Result<()> {
        for (path, _) in &change {
            self.node(path.parent().unwrap())?;
        }
        relink(&mut self.visible, change.clone());
        self.unsynced.push(change);
        Ok(())
    }

    /// Persists the chosen changes of name, and the earlier changes to the same names.
    fn persist_names(&mut self, mut chosen: impl FnMut(&Relink) -> bool) {
        let (mut names, mut kept, mut rest) = (BTreeSet::new(), Vec::new(), Vec::new());
        for change in self.unsynced.drain(..).rev() {
            if chosen(&change) || change.iter().any(|(path, _)| names.contains(path)) {
                names.extend(change.iter().map(|(path, _)| path.clone()));
                kept.push(change);
            } else {
                rest.push(change);
            }
        }
        self.unsynced.extend(rest.into_iter().rev());
        kept.into_iter()
            .rev()
            .for_each(|change| relink(&mut self.durable, change));
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.node(dir)?;
        let inside = self
            .visible
            .keys()
            .filter(|path| path.parent() == Some(dir));
        Ok(inside
            .map(|path| path.file_name().unwrap().to_string_lossy().into_owned())
            .collect())
    }
}

#[derive(Clone)]
pub struct FaultyDisk(Arc<Mutex<State>>);

impl FaultyDisk {
    /// An empty data directory, on which the sync at `omitted` does nothing.
    pub fn new(seed: u64, omitted: Option<Site>) -> FaultyDisk {
        let root = Names::from([(ROOT.into(), Node::Dir)]);
        FaultyDisk(Arc::new(Mutex::new(State {
            random: Rng::with_seed(seed),
            visible: root.clone(),
            durable: root,
            unsynced: Vec::new(),
            planned: None,
            dead: false,
            full: false,
            failures: 0,
            omitted,
            sites: Arc::default(),
        })))
    }

    /// An empty disk on which the same sync does nothing.
    pub fn another(&self, seed: u64) -> FaultyDisk {
        let (disk, state) = (FaultyDisk::new(seed, None), self.0.lock());
        let mut new = disk.0.lock();
        (new.omitted, new.sites) = (state.omitted, state.sites.clone());
        drop(new);
        disk
    }

    /// Copies a real directory in, as if it had been synced.
    pub fn load(&self, real: &Path) {
        let state = &mut *self.0.lock();
        let mut dirs = vec![real.to_owned()];
        while let Some(dir) = dirs.pop() {
            for path in dir.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
                let node = if path.is_dir() {
                    dirs.push(path.clone());
                    Node::Dir
                } else {
                    let durable = std::fs::read(&path).unwrap();
                    Node::File(Arc::new(Mutex::new(Inode {
                        visible: durable.clone(),
                        durable,
                        unsynced: Vec::new(),
                    })))
                };
                state
                    .durable
                    .insert(Path::new(ROOT).join(path.strip_prefix(real).unwrap()), node);
            }
        }
        state.visible = state.durable.clone();
    }

    pub fn dir(&self) -> Dir {
        Dir::new(Arc::new(self.clone()), ROOT)
    }

    /// Lets `count` more operations of a kind succeed, and brings `fault` at the next.
    pub fn plan(&self, fault: Fault, count: u32, of: Operation) {
        self.0.lock().planned = Some((fault, count, of));
    }

    /// Ends all faults, present and planned.
    pub fn heal(&self) {
        let mut state = self.0.lock();
        (state.planned, state.dead, state.full) = (None, false, false);
    }

    /// Brings [`Fault::Death`] now.
    pub fn kill(&self) {
        self.0.lock().dead = true;
    }

    pub fn is_dead(&self) -> bool {
        self.0.lock().dead
    }

    /// How many operations have been made to fail.
    pub fn failures(&self) -> u64 {
        self.0.lock().failures
    }

    pub fn sites(&self) -> BTreeSet<Site> {
        self.0.lock().sites.lock().clone()
    }

    /// Files that are open now must not be used afterwards.
    pub fn lose_power(&self) {
        let state = &mut *self.0.lock();
        let (mut random, share) = (
            state.random.fork(),
            [0.0, 0.5, 1.0][state.random.usize(..3)],
        );
        state.persist_names(|_| random.f64() < share);
        state.unsynced.clear();
        // Parents sort before their children.
        for (path, node) in std::mem::take(&mut state.durable) {
            if path != Path::new(ROOT) && !state.durable.contains_key(path.parent().unwrap()) {
                continue;
            }
            if let Node::File(inode) = &node {
                let inode = &mut *inode.lock();
                inode.persist_some(&mut random);
                inode.visible.clone_from(&inode.durable);
            }
            state.durable.insert(path, node);
        }
        state.visible = state.durable.clone();
    }

    fn attempt(&self, operation: Operation) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.0.lock();
        state.attempt(operation).map(|()| state)
    }
}

impl Disk for FaultyDisk {
    fn open(&self, path: &Path, mode: Open) -> io::Result<Arc<dyn File>> {
        let mut state = self.attempt(Operation::Any)?;
        let inode = match state.node(path) {
            Ok(Node::Dir) => return Err(ErrorKind::IsADirectory.into()),
            Ok(Node::File(inode)) => inode,
            Err(error) if mode != Open::Create => return Err(error),
            Err(_) => {
                let inode = Arc::<Mutex<Inode>>::default();
                state.relink(vec![(path.into(), Some(Node::File(inode.clone())))])?;
                inode
            }
        };
        if mode == Open::Create {
            inode.lock().change(Change::Length(0));
        }
        Ok(Arc::new(FaultyFile {
            disk: self.clone(),
            inode,
            mode,
        }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.attempt(Operation::Any)?;
        let node = state.node(from)?;
        state.relink(vec![(from.into(), None), (to.into(), Some(node))])
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        let mut state = self.attempt(Operation::Any)?;
        state.node(path)?;
        state.relink(vec![(path.into(), None)])
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        if self.0.lock().node(path).is_ok() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        self.attempt(Operation::Growth)?
            .relink(vec![(path.into(), Some(Node::Dir))])
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        let mut state = self.attempt(Operation::Any)?;
        if !state.list(path)?.is_empty() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        state.relink(vec![(path.into(), None)])
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        self.attempt(Operation::Any)?.list(path)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        let mut state = self.attempt(Operation::Sync)?;
        state.node(dir)?;
        if state.syncs_at(Location::caller()) {
            state.persist_names(|change| change.iter().any(|(path, _)| path.parent() == Some(dir)));
        }
        Ok(())
    }

    fn space(&self, _: &Path) -> io::Result<Space> {
        let total = 1 << 40;
        Ok(Space {
            total,
            available: if self.0.lock().full { 0 } else { total },
        })
    }
}

struct FaultyFile {
    disk: FaultyDisk,
    inode: Arc<Mutex<Inode>>,
    mode: Open,
}

impl FaultyFile {
    fn length(&self) -> usize {
        self.inode.lock().visible.len()
    }

    fn change(&self, change: Change) {
        assert!(
            self.mode != Open::Read,
            "a write to a file that is open for reading"
        );
        self.inode.lock().change(change);
    }
}

impl File for FaultyFile {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        drop(self.disk.attempt(Operation::Any)?);
        let inode = self.inode.lock();
        let rest = inode.visible.get(offset as usize..).unwrap_or_default();
        let count = rest.len().min(buf.len());
        buf[..count].copy_from_slice(&rest[..count]);
        Ok(count)
    }

    fn write_all_at(&self, buf: &[u8], offset: u64) -> io::Result<()> {
        let mut state = self.disk.0.lock();
        let (offset, was_dead) = (offset as usize, state.dead);
        let result = state.attempt(Operation::growing(offset + buf.len() > self.length()));
        let written = match result {
            Ok(()) => buf.len(),
            Err(_) if was_dead => 0,
            Err(_) => {
                let reached = offset + state.random.usize(..=buf.len());
                (reached - reached % SECTOR).saturating_sub(offset)
            }
        };
        if written > 0 {
            self.change(Change::Write(offset, buf[..written].to_vec()));
        }
        result
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.length() as u64)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        drop(self.disk.attempt(Operation::Any)?);
        self.change(Change::Length(len as usize));
        Ok(())
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        let grows = len as usize > self.length();
        drop(self.disk.attempt(Operation::growing(grows))?);
        if grows {
            self.change(Change::Length(len as usize));
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.disk.0.lock();
        let result = state.attempt(Operation::Sync);
        match result {
            Ok(()) if state.syncs_at(Location::caller()) => self.inode.lock().persist_all(),
            Err(_) if !state.dead => self.inode.lock().persist_some(&mut state.random),
            _ => {}
        }
        result
    }
}
