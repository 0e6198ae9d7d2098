//! What an operator asks of the store: listing, pinning, removing. Unlike a pull, it may wait for the disk.

use std::{collections::HashMap, io, time::Duration};

use tokio::sync::oneshot;

use super::{LONGEST_SMALL_FILE, Shared, Store};
use crate::{
    Key, Pin, PinError, key::Kind, record_files::RecordFile, scan, store::janitor::Task, store::sealer,
};

const TIMEOUT: Duration = Duration::from_secs(60);

impl Store {
    /// Every record file of one kind.
    pub(super) async fn record_files<F: RecordFile>(&self) -> io::Result<Vec<F>> {
        self.administer(|shared| {
            let mut all = Vec::new();
            scan::visit(&shared.directory, F::KIND, |key, _| {
                let bytes = shared.directory.read(&key, LONGEST_SMALL_FILE).unwrap_or_default();
                all.extend(F::decode(&key, bytes.into()));
            })?;
            Ok(all)
        })
        .await
    }

    /// Deletes the files that no pin protects, and returns the room freed.
    pub async fn remove(&self, keys: Vec<Key>) -> io::Result<u64> {
        self.administer(move |shared| {
            let pins = shared.space.pins.current()?;
            Ok(keys.iter().filter(|key| !pins.protects(key)).filter_map(|key| shared.space.remove(key)).sum())
        })
        .await
    }

    pub async fn pins(&self) -> io::Result<Vec<Pin>> {
        self.administer(|shared| Ok(shared.space.pins.current()?.pins.clone())).await
    }

    pub async fn is_pinned(&self, key: &Key) -> bool {
        let (shared, key) = (self.0.clone(), key.clone());
        self.0.reads.run(move || Ok(shared.space.pins.current()?.protects(&key))).await.unwrap_or(false)
    }

    /// The pins that lack a blob, because it was evicted or has not arrived yet, and the room that the stored files
    /// of all pins take.
    pub async fn incomplete_pins(&self) -> io::Result<(Vec<Pin>, u64)> {
        let shared = self.0.clone();
        let look = move || {
            let pinned = shared.space.pins.current()?;
            let stored: HashMap<&Key, u64> =
                pinned.keys().filter_map(|key| Some((key, shared.space.stat(key).ok()?.len()))).collect();
            let is_missing = |(key, _): &(Key, u64)| key.kind == Kind::Blob && !stored.contains_key(key);
            let incomplete =
                pinned.pins.iter().filter(|pin| pin.files.iter().any(is_missing)).cloned().collect();
            Ok((incomplete, stored.into_values().map(scan::on_disk).sum()))
        };
        tokio::time::timeout(TIMEOUT, tokio::task::spawn_blocking(look)).await??
    }

    /// Whether the cap has room for `pin` beside the others.
    pub async fn check_pin(&self, pin: Pin) -> Result<(), PinError> {
        self.administer(move |shared| Ok(shared.space.pins.check(&pin, shared.space.measure()?.cap))).await?
    }

    pub async fn pin(&self, pin: Pin) -> Result<(), PinError> {
        self.administer(move |shared| Ok(shared.space.pins.add(&pin, shared.space.measure()?.cap))).await?
    }

    pub async fn unpin(&self, pin: Pin) -> io::Result<()> {
        self.administer(move |shared| {
            shared.space.pins.remove(&pin)?;
            // Its files may now be the least recently used.
            shared.space.scan()
        })
        .await
    }

    /// Writes and syncs what is pending, as before an exit.
    pub async fn flush(&self) -> io::Result<()> {
        self.administer(|shared| {
            sealer::seal_now(shared);
            Ok(())
        })
        .await
    }

    /// Runs slow work once the disk shows all that memory knows.
    async fn administer<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (done, written) = oneshot::channel();
        self.0.tasks.send(Task::Flush(done));
        let shared = self.0.clone();
        let run = async {
            let _ = written.await;
            tokio::task::spawn_blocking(move || {
                shared.space.write_uses();
                work(&shared)
            })
            .await?
        };
        tokio::time::timeout(TIMEOUT, run).await?
    }
}
