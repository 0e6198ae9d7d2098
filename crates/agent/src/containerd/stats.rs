//! What has been done for an image so far. It is kept apart so that it outlives an unpacking that is cancelled.

use std::time::{Duration, Instant};

use nearpull_admin::UnpackWork;
use parking_lot::Mutex;

#[derive(Default)]
pub struct Stats(Mutex<UnpackWork>);

impl Stats {
    pub fn add_unpacked(&self, files: u64, bytes: u64) {
        self.0.lock().add(&UnpackWork { layers: 1, files, bytes, ..Default::default() });
    }

    pub fn add_reused(&self, layers: u64) {
        self.0.lock().reused_layers += layers;
    }

    pub fn add_time(&self, stage: &str, time: Duration) {
        *self.0.lock().stages.entry(stage.into()).or_default() += time.as_secs_f64();
    }

    pub async fn timed<T>(&self, stage: &str, work: impl Future<Output = T>) -> T {
        let start = Instant::now();
        let result = work.await;
        self.add_time(stage, start.elapsed());
        result
    }

    pub fn work(&self) -> UnpackWork {
        self.0.lock().clone()
    }
}
