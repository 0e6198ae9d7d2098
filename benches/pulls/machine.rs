//! The hardware, and how busy it is.

use std::{fs, io::Write};

use nearpull_testkit::{GIB, MIB};

fn cores() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

pub fn describe() -> String {
    let field = |file: &str, key: &str| {
        let text = fs::read_to_string(file).unwrap();
        text.lines()
            .find_map(|line| Some(line.strip_prefix(key)?.split_once(':')?.1.trim().to_owned()))
            .unwrap_or_default()
    };
    let sha = field("/proc/cpuinfo", "flags").contains("sha_ni")
        || field("/proc/cpuinfo", "Features").contains("sha2");
    format!(
        "{} cores of {} ({} SHA instructions), {} GiB of memory, Linux {}.",
        cores(),
        field("/proc/cpuinfo", "model name"),
        if sha { "with" } else { "without" },
        (field("/proc/meminfo", "MemTotal").trim_end_matches(" kB").parse::<u64>().unwrap() * 1024)
            .div_ceil(GIB),
        fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().split('-').next().unwrap().trim(),
    )
}

/// The seconds that all cores together have had nothing to do.
pub fn idle_seconds() -> f64 {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    let idle_and_waiting = stat.split_whitespace().skip(4).take(2);
    idle_and_waiting.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>()
        / rustix::param::clock_ticks_per_second() as f64
}

/// Touches `bytes` of free memory. A virtual machine may lend what has lain free for a few seconds back to its
/// host, and whoever then writes a file first takes up to six times as long over it.
pub fn reclaim_memory(bytes: u64) {
    let (mut file, block) = (tempfile::tempfile().unwrap(), vec![1; MIB as usize]);
    (0..bytes / MIB).for_each(|_| file.write_all(&block).unwrap());
}

/// Keeps all but `bytes` of the memory from every other use, for as long as the result lives.
pub fn take_memory_down_to(bytes: u64) -> Vec<u8> {
    let text = fs::read_to_string("/proc/meminfo").unwrap();
    let available =
        text.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.split_whitespace().next());
    vec![1; (available.unwrap().parse::<u64>().unwrap() * 1024).saturating_sub(bytes) as usize]
}

pub fn mib(bytes: u64) -> f64 {
    bytes as f64 / MIB as f64
}
