//! The node's memory, against which a file counts as too large for the page cache.

use std::fs;

/// No node that pulls images has less to spare.
const ALWAYS_AVAILABLE: u64 = 256 << 20;

/// Whether writing that much through the page cache would push everything else out of it.
pub fn exceeds_memory(size: u64) -> bool {
    size > ALWAYS_AVAILABLE && available().is_some_and(|available| size > available)
}

fn available() -> Option<u64> {
    let all = fs::read_to_string("/proc/meminfo").ok()?;
    let kib = all.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<u64>().ok()? << 10)
}
