//! The right to write an archive, which one process has at a time. This is the whole protocol.
//!
//! The manifest is only ever replaced on condition that it is the version last seen. A process
//! first *claims* the archive, by a swap that raises the epoch and changes no content. Its objects
//! have that epoch in their keys, so they collide with nobody's, and whoever wrote before fails
//! its next swap and stops.
//!
//! A server may claim only what its own data directory has written. The directory stores the
//! process's identifier before the first swap, so a manifest is recognised although the reply to
//! it was lost, or the process crashed. A restore claims whatever is there.

use super::manifest::{MANIFEST_KEY, Manifest};
use super::stored::{self, MANIFEST};
use super::tier::Record;
use super::{ArchiveError, ArchiveResult, Condition, Store, StoreError, Tier};

/// How many claims of unknown outcome are remembered. An older one can no longer arrive.
const MAX_WRITERS: usize = 16;
/// How often a swap is tried against a manifest that keeps changing.
const SWAP_ATTEMPTS: usize = 20;

pub(super) struct Lease {
    pub writer: u64,
    pub epoch: u64,
    pub attempt: u64,
    version: Option<String>,
}

fn contended() -> ArchiveError {
    StoreError("the archive's manifest keeps changing".to_owned()).into()
}

/// Why the directory that has `record` must not write where `found` is the manifest, if so.
fn objection(record: &Record, system_id: u64, found: &Manifest) -> Option<String> {
    let known = &record.manifest;
    if found.system_id != system_id {
        Some(format!(
            "belongs to another cluster: its system identifier is {}, and this one's is \
             {system_id}. Give each its own prefix in archive_url",
            found.system_id
        ))
    } else if record.writers.is_empty() {
        let advice = "Give each server its own prefix in archive_url, or run \"walrelay restore\" \
                      to go on from that archive";
        Some(format!("was written from another data directory. {advice}"))
    } else if found.epoch >= known.epoch && !record.writers.contains(&found.writer) {
        Some(format!(
            "has been taken over by another server, in epoch {}, as \"walrelay restore\" does. \
             Stop this one, or give it another prefix in archive_url",
            found.epoch
        ))
    } else if found.epoch < known.epoch || found.counter < known.counter {
        let advice = "Put the newest objects back, or give another prefix in archive_url";
        Some(format!(
            "is older than what this server has archived. {advice}"
        ))
    } else if found.counter > known.counter + 1 {
        let advice = "Run \"walrelay restore\", or give it another prefix in archive_url";
        Some(format!(
            "is newer than this data directory, which must be an old copy. {advice}"
        ))
    } else {
        None
    }
}

impl Lease {
    /// `writer` is a random number. Nothing may be uploaded before a claim has succeeded.
    pub fn new(writer: u64) -> Lease {
        Lease {
            writer,
            epoch: 0,
            attempt: 0,
            version: None,
        }
    }

    /// Claims the archive of a server's directory, or starts one.
    pub fn claim(&mut self, tier: &Tier, system_id: u64) -> ArchiveResult<()> {
        let (store, url) = (tier.store(), tier.store().url());
        for _ in 0..SWAP_ATTEMPTS {
            let (found, record) = (Manifest::get(store)?, tier.record());
            let (manifest, version) = match found {
                Some((manifest, version)) => {
                    if let Some(why) = objection(&record, system_id, &manifest) {
                        return Err(ArchiveError::Refused(format!("the archive at {url} {why}")));
                    }
                    (manifest, Some(version))
                }
                None if tier.away_bytes() > 0 => {
                    return Err(StoreError(format!(
                        "there is no manifest at {url}, but files of this server are only in its \
                         archive, which was at {}. Put that back, or correct archive_url",
                        record.url
                    ))
                    .into());
                }
                None => {
                    // The epoch goes on, so that no key stands for two objects.
                    let empty = Manifest {
                        epoch: record.manifest.epoch,
                        system_id,
                        ..Manifest::default()
                    };
                    tier.update(|record| {
                        record.manifest = empty.clone();
                        tier.table().install(&Default::default());
                    })?;
                    (empty, None)
                }
            };
            tier.update(|record| {
                let writers = &mut record.writers;
                writers.retain(|&writer| writer != manifest.writer && writer != self.writer);
                writers.drain(..writers.len().saturating_sub(MAX_WRITERS));
                writers.extend([manifest.writer, self.writer]);
                (record.url, record.trails) = (url.clone(), true);
            })?;
            if self.take_over(store, manifest, version)?.is_some() {
                return Ok(());
            }
        }
        Err(contended())
    }

    /// Claims an archive whoever has written it, and returns its manifest.
    pub fn seize(&mut self, store: &dyn Store) -> ArchiveResult<Manifest> {
        for _ in 0..SWAP_ATTEMPTS {
            let (manifest, _, version) = Manifest::require(store)?;
            if let Some(manifest) = self.take_over(store, manifest, Some(version))? {
                return Ok(manifest);
            }
        }
        Err(contended())
    }

    /// Raises the epoch, unless the manifest is no longer at `version`.
    fn take_over(
        &mut self,
        store: &dyn Store,
        mut manifest: Manifest,
        version: Option<String>,
    ) -> ArchiveResult<Option<Manifest>> {
        (self.epoch, self.version) = (manifest.epoch + 1, version);
        if !self.put(store, &mut manifest)? {
            return Ok(None);
        }
        // The same content again, so that a store which takes it has lost nothing.
        let bytes = stored::encode(MANIFEST, &manifest)?;
        for stale in [
            Condition::Absent,
            Condition::Version("\"0123456789abcdef0123456789abcdef\""),
        ] {
            if store.put(MANIFEST_KEY, bytes.clone(), stale)?.is_some() {
                return Err(ArchiveError::Refused(format!(
                    "the store of {} ignores If-Match or If-None-Match, so it could not keep two \
                     servers from overwriting each other's archive. Use one with conditional writes",
                    store.url()
                )));
            }
        }
        Ok(Some(manifest))
    }

    /// Whether the manifest was still the version last seen, and is now this one.
    fn put(&mut self, store: &dyn Store, manifest: &mut Manifest) -> ArchiveResult<bool> {
        self.attempt += 1;
        (manifest.epoch, manifest.writer, manifest.attempt) =
            (self.epoch, self.writer, self.attempt);
        let condition = (self.version.as_deref()).map_or(Condition::Absent, Condition::Version);
        let version = store.put(MANIFEST_KEY, stored::encode(MANIFEST, manifest)?, condition)?;
        Ok(version
            .map(|version| self.version = Some(version))
            .is_some())
    }

    /// Swaps `manifest` in. Returns false if the archive is no longer this process's, after which
    /// [`Lease::claim`] says why.
    pub fn swap(&mut self, store: &dyn Store, manifest: &mut Manifest) -> ArchiveResult<bool> {
        for _ in 0..SWAP_ATTEMPTS {
            if self.put(store, manifest)? {
                return Ok(true);
            }
            // The conflict can be with this very swap, which the client has sent twice, or with
            // an earlier one whose reply was lost.
            match Manifest::get(store)? {
                Some((found, version))
                    if (found.writer, found.epoch) == (self.writer, self.epoch) =>
                {
                    self.version = Some(version);
                    if found == *manifest {
                        return Ok(true);
                    }
                }
                _ => return Ok(false),
            }
        }
        Err(contended())
    }
}
