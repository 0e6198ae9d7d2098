//! Sends a huge layer's files to the disk as they are written, instead of leaving gigabytes of dirty pages behind.
//!
//! A runtime syncs each blob that it downloads. So waiting for as many bytes as have been downloaded makes no pull slower
//! than the runtime's own, and the rest of a layer that inflates is left to the kernel as the runtime would leave it.

use std::{collections::VecDeque, fs::File, num::NonZeroU64, ops::Range, os::fd::AsRawFd, sync::Arc};

use rustix::fs::Advice;

use crate::MIB;

pub const STEP: u64 = 8 * MIB;
/// Steps that are on their way at once. Another writer's sync queues behind no more than these.
const IN_FLIGHT: usize = 3;
/// Steps that stay in memory in any case, for peers that follow the layer.
pub const KEPT: usize = 32;
/// Pages are dropped while less than this share of the memory is free, since they would then push out others.
const SHORT_BELOW: u64 = 8;

pub struct WriteBack {
    /// The latest last.
    steps: VecDeque<(Arc<File>, Range<u64>)>,
    sent: u64,
    blob_size: u64,
}

impl WriteBack {
    pub fn new(blob_size: u64) -> Self {
        Self { steps: VecDeque::new(), sent: 0, blob_size }
    }

    /// `span` of `file` has been written, and `read` bytes of the layer's stream have come.
    pub fn add(&mut self, file: &Arc<File>, span: Range<u64>, read: u64) {
        if self.sent >= read.min(self.blob_size) {
            return;
        }
        self.sent += span.end - span.start;
        sync_range(file, &span, libc::SYNC_FILE_RANGE_WRITE);
        self.steps.push_back((file.clone(), span));
        if let Some((file, span)) = self.steps.iter().nth_back(IN_FLIGHT) {
            sync_range(file, span, libc::SYNC_FILE_RANGE_WAIT_BEFORE);
        }
        if self.steps.len() > KEPT
            && let Some((file, span)) = self.steps.pop_front().filter(|_| is_memory_short())
        {
            let _ = rustix::fs::fadvise(
                &file,
                span.start,
                NonZeroU64::new(span.end - span.start),
                Advice::DontNeed,
            );
        }
    }
}

fn is_memory_short() -> bool {
    let memory = rustix::system::sysinfo();
    memory.freeram < memory.totalram / SHORT_BELOW
}

/// It promises nothing about durability, so a failure only costs the pacing.
#[allow(unsafe_code, reason = "sync_file_range has no safe form")]
fn sync_range(file: &File, span: &Range<u64>, flags: u32) {
    // SAFETY: the call takes only numbers, and the descriptor is open.
    unsafe {
        libc::sync_file_range(file.as_raw_fd(), span.start as i64, (span.end - span.start) as i64, flags)
    };
}
