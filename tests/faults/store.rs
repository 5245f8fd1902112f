//! An object store in memory, behind a network that fails, delays requests and loses replies.
//!
//! It is also a judge: after each change the manifest must name only objects that are there, no
//! other object is ever replaced, and a server that has been taken over changes no manifest.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use parking_lot::Mutex;
use walrelay::storage::archive::{self, Condition, Manifest, Object, Store, StoreError};

use crate::disk::FaultyDisk;

const MANIFEST: &str = "manifest";

/// What can happen to one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    /// It fails, and has no effect.
    Fails,
    /// It has its effect, and fails.
    ReplyLost,
    /// It fails, and has its effect at some later time, perhaps after its process has gone.
    Delayed,
    /// The client sends it twice, and returns the second answer.
    Repeated,
    /// It fails, and so does every later one until [`Client::heal`].
    Away,
    /// It has its effect, and the process dies.
    Death,
}

impl Mishap {
    pub const ALL: [Mishap; 6] = [
        Mishap::Fails,
        Mishap::ReplyLost,
        Mishap::Delayed,
        Mishap::Repeated,
        Mishap::Away,
        Mishap::Death,
    ];
}

#[derive(Clone)]
enum Write {
    /// The key, the content, and the version that must be there, if there is a condition.
    Put(String, Bytes, Option<Option<String>>),
    Delete(Vec<String>),
}

/// The objects at one moment, as a store that can only be read.
#[derive(Clone, Default)]
struct Objects(BTreeMap<String, Bytes>);

/// As in S3, equal content has an equal ETag.
fn version(bytes: &[u8]) -> String {
    format!("\"{:08x}-{}\"", crc32c::crc32c(bytes), bytes.len())
}

impl Store for Objects {
    fn url(&self) -> String {
        "s3://bucket/prefix".to_owned()
    }

    fn get(&self, key: &str, _: u64) -> Result<Option<Object>, StoreError> {
        Ok(self.0.get(key).map(|bytes| Object {
            version: version(bytes),
            bytes: bytes.clone(),
        }))
    }

    fn put(&self, _: &str, _: Bytes, _: Condition<'_>) -> Result<Option<String>, StoreError> {
        panic!("a reader writes")
    }

    fn delete(&self, _: &[String]) -> Result<(), StoreError> {
        panic!("a reader deletes")
    }

    fn list(&self, directory: &str) -> Result<Vec<String>, StoreError> {
        let (keys, prefix) = (self.0.keys(), format!("{directory}/"));
        Ok(Vec::from_iter(
            keys.filter(|key| key.starts_with(&prefix)).cloned(),
        ))
    }

    /// Requests then come in an order that the seed decides.
    fn concurrency(&self) -> usize {
        1
    }
}

struct Contents {
    objects: Objects,
    delayed: Vec<Write>,
    random: Rng,
    violations: Vec<String>,
}

impl Contents {
    /// Returns the version of what was put, unless its condition does not hold.
    fn apply(&mut self, write: Write) -> Option<String> {
        let objects = &mut self.objects.0;
        match write {
            Write::Put(key, bytes, condition) => {
                let present = objects.get(&key).map(|old| version(old));
                if condition.is_some_and(|wanted| wanted != present) {
                    return None;
                }
                let new = version(&bytes);
                objects.insert(key.clone(), bytes);
                if key == MANIFEST {
                    self.check();
                } else if present.is_some_and(|old| old != new) {
                    self.violations.push(format!("{key} was replaced"));
                }
                Some(new)
            }
            Write::Delete(keys) => {
                keys.iter().for_each(|key| drop(objects.remove(key)));
                self.check();
                None
            }
        }
    }

    fn check(&mut self) {
        let manifest = Manifest::get(&self.objects).unwrap();
        if manifest.is_some_and(|(manifest, _)| manifest.extent.is_some()) {
            let verified = archive::verify(&self.objects, |_, _| {});
            let faults = verified.map_or_else(|error| vec![error], |found| found.faults);
            (self.violations).extend(faults.iter().map(ToString::to_string));
        }
    }

    fn deliver_a_delayed_write(&mut self) {
        if !self.delayed.is_empty() && self.random.u8(..4) == 0 {
            let write = self.delayed.remove(self.random.usize(..self.delayed.len()));
            self.apply(write);
        }
    }
}

#[derive(Clone)]
pub struct Bucket(Arc<Mutex<Contents>>);

impl Bucket {
    pub fn new(seed: u64) -> Bucket {
        Bucket(Arc::new(Mutex::new(Contents {
            objects: Objects::default(),
            delayed: Vec::new(),
            random: Rng::with_seed(seed),
            violations: Vec::new(),
        })))
    }

    /// The client of the processes that run on `disk`.
    pub fn client(&self, disk: &FaultyDisk) -> Arc<Client> {
        Arc::new(Client {
            bucket: self.clone(),
            disk: disk.clone(),
            link: Mutex::default(),
        })
    }

    pub fn manifest(&self) -> Option<Manifest> {
        let found = Manifest::get(&self.0.lock().objects).unwrap();
        found.map(|(manifest, _)| manifest)
    }

    pub fn note_violation(&self, what: String) {
        self.0.lock().violations.push(what);
    }

    pub fn check(&self) -> anyhow::Result<()> {
        let violations = &self.0.lock().violations;
        anyhow::ensure!(violations.is_empty(), "{}", violations.join("; "));
        Ok(())
    }
}

type Intruder = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Link {
    planned: Option<(Mishap, u32)>,
    intruder: Option<(Intruder, u32)>,
    is_away: bool,
    is_fenced: bool,
    mishaps: u64,
    failures: u64,
}

/// Counts a request, and takes what is planned for it.
fn due<T>(plan: &mut Option<(T, u32)>) -> Option<T> {
    let due = plan.take_if(|(_, left)| *left == 0);
    plan.iter_mut().for_each(|(_, left)| *left -= 1);
    due.map(|(what, _)| what)
}

pub struct Client {
    bucket: Bucket,
    disk: FaultyDisk,
    link: Mutex<Link>,
}

impl Client {
    /// Lets `count` more requests succeed, and brings `mishap` at the next.
    pub fn plan(&self, mishap: Mishap, count: u32) {
        self.link.lock().planned = Some((mishap, count));
    }

    /// Lets `count` more requests pass, and holds the next while `intruder` takes the archive.
    pub fn intrude(&self, count: u32, intruder: impl FnOnce() + Send + 'static) {
        self.link.lock().intruder = Some((Box::new(intruder), count));
    }

    pub fn heal(&self) {
        let mut link = self.link.lock();
        (link.planned, link.is_away) = (None, false);
    }

    /// How many requests have met a mishap, and how many of them have failed.
    pub fn troubles(&self) -> (u64, u64) {
        let link = self.link.lock();
        (link.mishaps, link.failures)
    }

    /// Makes a request, which is a read if there is no `write`.
    fn request(&self, write: Option<Write>) -> Result<Option<String>, StoreError> {
        let intruder = due(&mut self.link.lock().intruder);
        if let Some(intruder) = intruder {
            let before = self.bucket.manifest().map(|manifest| manifest.epoch);
            intruder();
            let after = self.bucket.manifest().map(|manifest| manifest.epoch);
            self.link.lock().is_fenced = after != before;
        }
        let (mut link, mut contents) = (self.link.lock(), self.bucket.0.lock());
        contents.deliver_a_delayed_write();
        let mut mishap = due(&mut link.planned);
        link.is_away |= mishap == Some(Mishap::Away);
        if link.is_away || self.disk.is_dead() {
            mishap = Some(Mishap::Fails);
        }
        let mut answer = None;
        if let Some(write) = write {
            let is_manifest = matches!(&write, Write::Put(key, ..) if key == MANIFEST);
            match mishap {
                Some(Mishap::Fails | Mishap::Away) => {}
                Some(Mishap::Delayed) => contents.delayed.push(write),
                Some(Mishap::Repeated) => {
                    contents.apply(write.clone());
                    answer = contents.apply(write);
                }
                None | Some(Mishap::ReplyLost | Mishap::Death) => answer = contents.apply(write),
            }
            if link.is_fenced && is_manifest && answer.is_some() {
                let what = "a server that was taken over has replaced the manifest";
                contents.violations.push(what.to_owned());
            }
        }
        link.mishaps += u64::from(mishap.is_some());
        match mishap {
            None | Some(Mishap::Repeated) => return Ok(answer),
            Some(Mishap::Death) => self.disk.kill(),
            Some(_) => {}
        }
        link.failures += 1;
        Err(StoreError(format!("the store: {mishap:?}")))
    }
}

impl Store for Client {
    fn url(&self) -> String {
        Objects::default().url()
    }

    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Object>, StoreError> {
        self.request(None)?;
        self.bucket.0.lock().objects.get(key, max_bytes)
    }

    fn put(
        &self,
        key: &str,
        bytes: Bytes,
        condition: Condition<'_>,
    ) -> Result<Option<String>, StoreError> {
        let condition = match condition {
            Condition::Always => None,
            Condition::Absent => Some(None),
            Condition::Version(version) => Some(Some(version.to_owned())),
        };
        self.request(Some(Write::Put(key.to_owned(), bytes, condition)))
    }

    fn delete(&self, keys: &[String]) -> Result<(), StoreError> {
        self.request(Some(Write::Delete(keys.to_vec()))).map(drop)
    }

    fn list(&self, directory: &str) -> Result<Vec<String>, StoreError> {
        self.request(None)?;
        self.bucket.0.lock().objects.list(directory)
    }

    fn concurrency(&self) -> usize {
        1
    }
}
