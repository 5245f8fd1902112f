//! Opens a real data directory together with its archive.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::tier::last_url;
use super::{
    ArchiveError, ArchiveResult, Condition, Object, RESTORING_FILE, S3, Store, StoreError, Tier,
};
use crate::settings::ArchiveUrl;
use crate::storage::disk::{Dir, OsDisk};

/// Opens the directory at `path` with the archive at `url`, or else with the one that it has used
/// before, which may have its only copy of some files. `None` if there is neither.
pub fn open(
    path: &Path,
    url: Option<&ArchiveUrl>,
    instance_credentials: bool,
) -> ArchiveResult<Option<Tier>> {
    let local = Dir::os(path);
    if local.has(RESTORING_FILE)? {
        return Err(ArchiveError::Refused(format!(
            "the restore into \"{}\" did not finish: run \"walrelay restore\" again",
            path.display()
        )));
    }
    let store: Arc<dyn Store> = match (url, last_url(&local)?) {
        (Some(url), _) => Arc::new(S3::new(url, instance_credentials)?),
        (None, None) => return Ok(None),
        (None, Some(url)) => {
            let parsed = url.parse().map_err(|why: &str| StoreError(why.to_owned()));
            match parsed.and_then(|url| S3::new(&url, instance_credentials)) {
                Ok(store) => Arc::new(store),
                Err(error) => Arc::new(Unusable { url, error }),
            }
        }
    };
    Ok(Some(Tier::open(Arc::new(OsDisk), path, store)?))
}

/// A former archive for which there are no keys. That matters only to those who read from it.
struct Unusable {
    url: String,
    error: StoreError,
}

impl Store for Unusable {
    fn url(&self) -> String {
        self.url.clone()
    }

    fn get(&self, _: &str, _: u64) -> Result<Option<Object>, StoreError> {
        Err(self.error.clone())
    }

    fn put(&self, _: &str, _: Bytes, _: Condition<'_>) -> Result<Option<String>, StoreError> {
        Err(self.error.clone())
    }

    fn delete(&self, _: &[String]) -> Result<(), StoreError> {
        Err(self.error.clone())
    }

    fn list(&self, _: &str) -> Result<Vec<String>, StoreError> {
        Err(self.error.clone())
    }

    fn concurrency(&self) -> usize {
        1
    }
}
