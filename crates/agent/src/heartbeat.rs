//! Liveness: a file that is rewritten only while every loop turns. It is empty once the agent has started.
//!
//! A port would not do: on the host's network, the old pod of an upgrade would answer for the new one.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::error;

const PERIOD: Duration = Duration::from_secs(5);
/// Longer than any turn whose calls all run into their deadlines.
const LONGEST_TURN: Duration = Duration::from_secs(150);
const STALE: Duration = Duration::from_secs(30);

pub struct Heartbeat {
    file: Option<PathBuf>,
    pulses: Mutex<Vec<LoopHeartbeat>>,
}

/// One loop's sign of life.
#[derive(Clone)]
pub struct LoopHeartbeat(Arc<Mutex<Instant>>);

impl LoopHeartbeat {
    pub fn beat(&self) {
        *self.0.lock() = Instant::now();
    }
}

impl Heartbeat {
    pub fn new(file: Option<PathBuf>) -> Self {
        Self { file, pulses: Mutex::default() }
    }

    pub fn for_loop(&self) -> LoopHeartbeat {
        let heartbeat = LoopHeartbeat(Arc::new(Mutex::new(Instant::now())));
        self.pulses.lock().push(heartbeat.clone());
        heartbeat
    }

    /// Makes [`check`] fail with `reason` until the first beat.
    pub async fn hold(&self, reason: &str) {
        if let Some(file) = &self.file {
            // With no file the check fails too.
            let _ = tokio::fs::write(file, reason).await;
        }
    }

    pub async fn run(&self) -> Infallible {
        loop {
            self.beat(Instant::now()).await;
            tokio::time::sleep(PERIOD).await;
        }
    }

    async fn beat(&self, now: Instant) {
        if self.pulses.lock().iter().any(|heartbeat| now - *heartbeat.0.lock() > LONGEST_TURN) {
            error!("one of the agent's loops has stopped turning");
        } else if let Some(file) = &self.file
            // Empty, so that a full disk does not restart the agent.
            && let Err(error) = tokio::fs::write(file, "").await
        {
            error!("cannot write {}: {error}", file.display());
        }
    }
}

/// The startup and liveness probes: whether the agent that writes `file` is at work.
pub fn check(file: &Path) -> Result<(), String> {
    if let Some(reason) = std::fs::read_to_string(file).ok().filter(|reason| !reason.is_empty()) {
        return Err(reason);
    }
    let written = file.metadata().and_then(|metadata| metadata.modified());
    let written =
        written.map_err(|error| format!("cannot read the heartbeat {}: {error}", file.display()))?;
    match written.elapsed() {
        Ok(age) if age > STALE => Err(format!("the agent's last heartbeat was {} s ago", age.as_secs())),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, time::SystemTime};

    use super::*;

    #[tokio::test]
    async fn liveness_fails_while_any_one_loop_stands_still() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("heartbeat");
        let heartbeat = Heartbeat::new(Some(file.clone()));
        let (turning, stuck) = (heartbeat.for_loop(), heartbeat.for_loop());
        assert!(check(&file).is_err());
        heartbeat.beat(Instant::now()).await;
        assert_eq!(check(&file), Ok(()));

        File::open(&file).unwrap().set_modified(SystemTime::now() - 2 * STALE).unwrap();
        let later = Instant::now() + 2 * LONGEST_TURN;
        *turning.0.lock() = later;
        heartbeat.beat(later).await;
        assert!(check(&file).is_err());

        *stuck.0.lock() = later;
        heartbeat.beat(later).await;
        assert_eq!(check(&file), Ok(()));
    }
}
