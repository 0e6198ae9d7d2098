//! Follows the proxy as it stores an image.

use std::time::Duration;

use nearpull_admin::{Error, Progress, Warmed, Warming};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// A download that has not moved for this long goes on, but may have to give its permit to the next.
pub const YIELD_AFTER: Duration = Duration::from_secs(3);

pub struct Download {
    moved: Mutex<Instant>,
}

impl Download {
    pub fn start() -> Self {
        Self { moved: Mutex::new(Instant::now()) }
    }

    pub async fn follow(
        &self,
        warming: Warming,
        mut on_progress: impl FnMut(Progress),
    ) -> Result<Warmed, Error> {
        let mut bytes = 0;
        let note = |progress: Progress| {
            if std::mem::replace(&mut bytes, progress.bytes) < progress.bytes {
                *self.moved.lock() = Instant::now();
            }
            on_progress(progress);
        };
        warming.finish(note).await
    }

    pub fn last_moved(&self) -> Instant {
        *self.moved.lock()
    }

    pub async fn until_stalled_for(&self, length: Duration) {
        while self.last_moved().elapsed() < length {
            sleep_until(self.last_moved() + length).await;
        }
    }
}
