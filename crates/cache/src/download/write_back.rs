//! Sparing the node a huge blob's file.
//!
//! - A file that is too large for the page cache is written no faster than the disk takes it, or it would stall the node's
//!   other writes.
//! - The runtime writes a copy of its own, and on a slow disk it would wait for both. So a few syncs of the file are timed,
//!   and if the pod would start later than with a direct pull, the rest passes through a window.

use std::{io, sync::Arc};

use nearpull_store::{exceeds_dirty_allowance, exceeds_memory};
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};
use tracing::{debug, info};

use super::{Download, sink::Sink, window::Memory, writer::BLOCK};
use crate::fetch::{Allowance, Job};

/// A file is synced in steps of the first, and is meanwhile written no further ahead than the second.
const STEP: u64 = 64 << 20;
const AHEAD_OF_DISK: u64 = 128 << 20;
/// This much of it stays in memory behind that, for its readers.
const STAYS_IN_MEMORY: u64 = 128 << 20;
/// With less to go, the timing would cost as much as it could save.
const WORTH_TIMING: u64 = 256 << 20;
/// A disk with a limit on its rate lets a first burst through.
const TIMINGS: usize = 4;
/// On a disk that writes more than this in a second, a second copy costs a pull little.
const FAST_DISK: f64 = (450 << 20) as f64;

/// One sync of the file. Rates are in bytes a second.
#[derive(Debug)]
struct Timing {
    bytes: u64,
    disk_rate: f64,
    /// At most a step.
    arrived_meanwhile: u64,
    /// What a direct pull would get.
    connection_rate: f64,
}

impl Timing {
    /// Each copy gets half of the disk. That must hold this download back, and be less than a direct pull's rate. It is
    /// taken as a third, since a short sync makes a disk seem faster than it is.
    fn copy_delays_the_pod(&self) -> bool {
        self.disk_rate < FAST_DISK
            && self.arrived_meanwhile > self.bytes.min(STEP) / 2
            && self.connection_rate > self.disk_rate / 3.0
    }
}

/// Returns once the disk needs no more watching.
pub async fn write_back(
    (download, sink): (&Download, &Sink<'_>),
    job: &Job,
    windows: &Arc<Semaphore>,
    mut hashed: watch::Receiver<u64>,
) -> io::Result<()> {
    let Some(staging) = &sink.file else { return Ok(()) };
    let size = staging.blob().size();
    let is_paced = exceeds_memory(size);
    let (mut front, mut synced, mut unneeded) = (0, 0, 0..0);
    let (mut timings, mut connection_rate) = (0, 0.0);
    loop {
        let paced = Allowance { end: front + AHEAD_OF_DISK, capacity: AHEAD_OF_DISK };
        sink.allowance.send_replace(if is_paced { paced } else { Allowance::ALL });
        if size - front <= AHEAD_OF_DISK {
            return Ok(());
        }
        front = hashed.wait_for(|end| *end >= front + STEP).await.map_or(size, |end| *end);
        let (left, written) = (size - front, download.written());
        let is_timed = timings < TIMINGS
            && left >= WORTH_TIMING
            && download.can_do_without_copy()
            && exceeds_dirty_allowance(left.saturating_mul(2));
        if is_timed {
            timings += 1;
            // A connection that has been held back seems slow.
            connection_rate = job.connection_rate().unwrap_or_default().max(connection_rate);
            sink.allowance.send_replace(Allowance { end: written + STEP, capacity: STEP });
        }
        if is_paced {
            unneeded = unneeded.end..front.saturating_sub(STAYS_IN_MEMORY);
        } else if !is_timed {
            continue;
        }

        let (began, bytes) = (Instant::now(), written - std::mem::replace(&mut synced, written));
        staging.write_back(unneeded.clone()).await?;
        if is_timed {
            let disk_rate = bytes as f64 / began.elapsed().as_secs_f64();
            let timing =
                Timing { bytes, disk_rate, arrived_meanwhile: download.written() - written, connection_rate };
            debug!(digest = %download.query.digest(), ?timing, "timed the disk");
            if timing.copy_delays_the_pod() && give_up_file(download, sink, size, windows) {
                return Ok(());
            }
        }
    }
}

/// Returns whether it could.
fn give_up_file(download: &Download, sink: &Sink<'_>, size: u64, windows: &Arc<Semaphore>) -> bool {
    let (first, memory) = (sink.furthest().next_multiple_of(BLOCK), Memory::take(size, windows));
    // Someone may have joined during the sync. A blob that has been split into ranges would crawl through a narrow window.
    let is_possible = download.can_do_without_copy() && memory.is_full() && first < size;
    if is_possible {
        let (query, reason) = (&download.query, "the disk is too slow to take it beside the runtime's copy");
        info!(image = %query.name, digest = %query.digest(), size, reason, "passing a blob through uncached");
        sink.open_window(first, memory);
    }
    is_possible
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From the rates in MiB/s of the disk, of the whole download and of one connection.
    fn delays(disk: u64, download: u64, connection: u64) -> bool {
        let [disk_rate, connection_rate] = [disk, connection].map(|rate| (rate << 20) as f64);
        let arrived_meanwhile = (STEP * download / disk).min(STEP);
        Timing { bytes: STEP, disk_rate, arrived_meanwhile, connection_rate }.copy_delays_the_pod()
    }

    #[test]
    fn a_copy_delays_the_pod_where_one_connection_outruns_half_of_a_slow_disk() {
        assert!(delays(125, 500, 70) && delays(125, 70, 70) && delays(250, 1000, 1000));
    }

    #[test]
    fn it_does_not_with_slow_connections_a_thin_link_or_a_fast_disk() {
        assert!(!delays(125, 500, 30) && !delays(125, 55, 55) && !delays(500, 2000, 2000));
    }
}
