//! The node's memory, against which a file counts as too large for the page cache, or to stay there unwritten.

use std::fs;

/// No node that pulls images has less to spare.
const ALWAYS_AVAILABLE: u64 = 256 << 20;

/// Whether writing that much through the page cache would push everything else out of it.
pub fn exceeds_memory(size: u64) -> bool {
    let available = || Some(figure("/proc/meminfo", "MemAvailable:")? << 10);
    size > ALWAYS_AVAILABLE && available().is_some_and(|available| size > available)
}

/// Whether the kernel would start to write back at once if that much more were written, and not half a minute later.
pub fn exceeds_dirty_allowance(size: u64) -> bool {
    let pages = size / rustix::param::page_size() as u64;
    let [dirty, allowed] = ["nr_dirty", "nr_dirty_background_threshold"].map(|it| figure("/proc/vmstat", it));
    dirty.zip(allowed).is_some_and(|(dirty, allowed)| dirty + pages > allowed)
}

fn figure(file: &str, name: &str) -> Option<u64> {
    fs::read_to_string(file).ok()?.split_whitespace().skip_while(|word| *word != name).nth(1)?.parse().ok()
}
