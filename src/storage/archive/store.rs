//! What the archive needs of an object store. This is the seam at which tests put a faulty one.

use bytes::Bytes;

/// The objects under one prefix. Every call blocks, for a bounded time.
///
/// A write that fails may still have happened, or may happen later.
pub trait Store: Send + Sync {
    /// Where it is, for messages. It holds no keys.
    fn url(&self) -> String;
    /// `None` if there is no such object. One that is longer than `max_bytes` is an error.
    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Object>, StoreError>;
    /// Returns the object's new version, or `None` if the condition does not hold.
    fn put(
        &self,
        key: &str,
        bytes: Bytes,
        condition: Condition<'_>,
    ) -> Result<Option<String>, StoreError>;
    /// Deletes those of `keys` that exist.
    fn delete(&self, keys: &[String]) -> Result<(), StoreError>;
    /// The keys that start with `directory` and a slash.
    fn list(&self, directory: &str) -> Result<Vec<String>, StoreError>;
    /// How many calls are worth making at once.
    fn concurrency(&self) -> usize;
}

pub struct Object {
    pub bytes: Bytes,
    /// Its ETag.
    pub version: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition<'a> {
    Always,
    Absent,
    Version(&'a str),
}

/// Why a call failed, in words that are fit for a log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub String);
