//! The cache directory, and the room in it.

use std::{fs, io::ErrorKind, os::unix::fs::MetadataExt, path::Path};

use nearpull_admin::{Disk, Status};
use nearpull_store::FORMAT;
use rustix::fs::{Access, access};

use super::{Check, Finding};
use crate::{
    commands::table::{count, size},
    config::Config,
};

const DISK: Check = Check("disk");

pub async fn examine(config: &Config, status: Option<&Status>) -> Vec<Finding> {
    let dir = std::path::absolute(&config.cache_dir).unwrap_or_else(|_| config.cache_dir.clone());
    let mut findings = DISK.on_disk(move || vec![of_directory(&dir)]).await;
    findings.extend(status.into_iter().flat_map(|status| of_room(&status.disk)));
    findings
}

fn of_directory(dir: &Path) -> Finding {
    let shown = dir.display();
    let unusable = |problem: &dyn std::fmt::Display| {
        DISK.fail(
            format_args!("{shown} cannot hold the cache, so pulls pass through uncached: {problem}"),
            "make it a directory that the proxy's user can write to, or set cache.dir to one",
        )
    };
    let is_missing =
        |path: &&Path| fs::metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let nearest = dir.ancestors().find(|path| !is_missing(path)).unwrap_or(dir);
    let directory = match fs::metadata(nearest) {
        Ok(directory) if directory.is_dir() => directory,
        Ok(_) => return unusable(&"it is not a directory"),
        Err(error) => return unusable(&error),
    };
    if let Err(error) = access(nearest, Access::WRITE_OK | Access::EXEC_OK) {
        return unusable(&error);
    }
    let format = fs::read_to_string(dir.join("format")).unwrap_or_default();
    if nearest != dir {
        DISK.ok(format_args!("{shown} can be created"))
    } else if !matches!(format.trim(), "" | FORMAT) {
        DISK.fail(
            format_args!("{shown} has the newer format {:?}, so pulls pass through uncached", format.trim()),
            "upgrade nearpull, or stop it and empty the directory",
        )
    } else {
        DISK.ok(format_args!("{shown} is writable, with mode {:04o}", directory.mode() & 0o7777))
    }
}

fn of_room(disk: &Disk) -> Vec<Finding> {
    let [used, limit, max_size, free] =
        [disk.stored + disk.staged, disk.limit, disk.max_size, disk.free].map(size);
    let room = if disk.limit < disk.max_size / 2 {
        DISK.warn(
            format_args!("with {free} free, cache.min_free leaves the cache {limit} of its {max_size}"),
            "free space on that disk, lower cache.min_free, or move the cache to a larger disk",
        )
    } else {
        DISK.ok(format_args!("{used} of {limit} used, {free} free on the disk"))
    };
    let unkept = (disk.unkept_blobs > 0).then(|| {
        DISK.warn(
            format_args!("{} passed through uncached", count(disk.unkept_blobs, "blob")),
            "the proxy's log says why; if they did not fit, raise cache.max_size or unpin images",
        )
    });
    let damaged = (disk.damaged_blobs > 0).then(|| {
        DISK.warn(
            format_args!("{} found damaged and dropped", count(disk.damaged_blobs, "stored blob")),
            "after a power cut this is expected; otherwise check the disk, and what else writes there",
        )
    });
    [room].into_iter().chain(unkept).chain(damaged).collect()
}
