//! What has been done for an image so far. It is kept apart so that it outlives an unpacking that is cancelled.

use std::{
    collections::HashMap,
    fs::File,
    time::{Duration, Instant},
};

use nearpull_admin::UnpackWork;
use nearpull_oci::Digest;
use parking_lot::Mutex;

#[derive(Default)]
pub struct Stats {
    work: Mutex<UnpackWork>,
    /// Of the blobs that the cache did not keep, as they were written while their layers were extracted.
    copies: Mutex<HashMap<Digest, File>>,
}

impl Stats {
    pub fn add_unpacked(&self, files: u64, bytes: u64) {
        self.work.lock().add(&UnpackWork { layers: 1, files, bytes, ..Default::default() });
    }

    pub fn add_reused(&self, layers: u64) {
        self.work.lock().reused_layers += layers;
    }

    pub fn add_time(&self, stage: &str, time: Duration) {
        *self.work.lock().stages.entry(stage.into()).or_default() += time.as_secs_f64();
    }

    pub async fn timed<T>(&self, stage: &str, work: impl Future<Output = T>) -> T {
        let start = Instant::now();
        let result = work.await;
        self.add_time(stage, start.elapsed());
        result
    }

    pub fn keep_copy(&self, blob: &Digest, copy: File) {
        self.copies.lock().insert(blob.clone(), copy);
    }

    pub fn take_copy(&self, blob: &Digest) -> Option<File> {
        self.copies.lock().remove(blob)
    }

    pub fn work(&self) -> UnpackWork {
        self.work.lock().clone()
    }
}
