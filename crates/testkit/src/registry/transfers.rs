//! The blob responses in progress, and the registry's limit on them.

use std::collections::HashMap;

use parking_lot::{Condvar, Mutex};

use crate::PATIENCE;

/// What a registry does with a blob request past its limit of transfers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excess {
    /// Answers with this status and no `Retry-After`.
    Status(u16),
    /// Answers 429 with a `Retry-After` of this many seconds.
    RetryAfter(u64),
    /// Closes the connection with no answer.
    Close,
    /// Keeps the request waiting until a transfer ends.
    Queue,
}

#[derive(Default)]
pub(super) struct Transfers {
    counts: Mutex<Counts>,
    ended: Condvar,
}

#[derive(Default)]
pub(super) struct Counts {
    pub(super) running: usize,
    pub(super) most_running: usize,
    pub(super) refused: usize,
    /// By digest.
    pub(super) bytes: HashMap<String, u64>,
}

/// Counts as a running transfer until it is dropped.
pub(super) struct Transfer<'a>(&'a Transfers);

impl Transfers {
    pub(super) fn begin(&self, limit: Option<(usize, Excess)>) -> Result<Transfer<'_>, Excess> {
        let mut counts = self.counts.lock();
        match limit {
            Some((most, Excess::Queue)) => {
                self.ended.wait_while_for(&mut counts, |counts| counts.running >= most, 2 * PATIENCE);
            }
            Some((most, excess)) if counts.running >= most => {
                counts.refused += 1;
                return Err(excess);
            }
            _ => {}
        }
        counts.running += 1;
        counts.most_running = counts.most_running.max(counts.running);
        Ok(Transfer(self))
    }

    pub(super) fn note_sent(&self, digest: &str, bytes: usize) {
        *self.counts.lock().bytes.entry(digest.into()).or_default() += bytes as u64;
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&Counts) -> T) -> T {
        read(&self.counts.lock())
    }

    pub(super) fn forget(&self) {
        let mut counts = self.counts.lock();
        *counts = Counts { running: counts.running, most_running: counts.running, ..Counts::default() };
    }
}

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        self.0.counts.lock().running -= 1;
        self.0.ended.notify_one();
    }
}
