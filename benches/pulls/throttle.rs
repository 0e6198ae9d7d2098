//! A limit on the rate at which one of the benchmark's own disks is written.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nearpull_testkit::real::Disk;

const VERSION_1: &str = "/sys/fs/cgroup/blkio";

/// Version 1 of control groups charges all write-back to the root group, so there the rule for the device goes.
pub struct Throttle {
    group: PathBuf,
    device: String,
}

impl Throttle {
    pub fn new(disk: &Disk, rate: u64) -> Self {
        let device = disk.path().metadata().unwrap().dev();
        let device = format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
        let own = format!("/sys/fs/cgroup/nearpull-bench-{}", std::process::id());
        let throttle =
            Self { group: if Path::new(VERSION_1).exists() { VERSION_1.into() } else { own.into() }, device };
        fs::create_dir_all(&throttle.group)
            .and_then(|()| throttle.limit(Some(rate)))
            .expect("the disk cannot be throttled");
        throttle
    }

    fn limit(&self, rate: Option<u64>) -> std::io::Result<()> {
        let (file, value) = match self.group == Path::new(VERSION_1) {
            true => ("blkio.throttle.write_bps_device", rate.unwrap_or(0).to_string()),
            false => ("io.max", rate.map_or("wbps=max".into(), |rate| format!("wbps={rate}"))),
        };
        fs::write(self.group.join(file), format!("{} {value}", self.device))
    }

    pub fn hold(&self, process: u32) {
        fs::write(self.group.join("cgroup.procs"), process.to_string()).unwrap();
    }
}

impl Drop for Throttle {
    fn drop(&mut self) {
        let _ = self.limit(None);
        if self.group != Path::new(VERSION_1) {
            let _ = fs::write("/sys/fs/cgroup/cgroup.procs", std::process::id().to_string());
            let _ = fs::remove_dir(&self.group);
        }
    }
}
