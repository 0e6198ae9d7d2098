//! What the extractor does as root, and on disks that run out.

use std::{fs, io::Write, os::unix::net::UnixStream, path::PathBuf};

use nearpull_layer::{Job, Reason};
use nearpull_testkit::{
    Compression, Layer, MIB, TarEntry, eventually,
    real::{Sandbox, run},
    tar,
};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use tempfile::TempDir;

use super::{extract, extractor, job};
use crate::stacks::tree::children;

fn files(count: usize, size: u64) -> Layer {
    let files: Vec<_> =
        (0..count).map(|index| TarEntry::file(index.to_string(), vec![1; size as usize])).collect();
    Layer::new(tar(&files), Compression::Zstd)
}

#[tokio::test]
async fn the_child_is_rooted_in_its_directory_and_keeps_few_capabilities() {
    let (staging, layer) = (TempDir::new().unwrap(), files(1, 1));
    let (mut stream, theirs) = UnixStream::pair().unwrap();
    let extraction = extractor().permit(1).await.start(job(&layer, staging.path(), true), theirs).unwrap();
    let mut progress = extraction.progress();
    let _task = tokio::spawn(extraction.wait());
    stream.write_all(b"x").unwrap();
    progress.wait_for(|progress| progress.read == 1).await.unwrap();

    let child = PathBuf::from("/proc").join(fs::read_to_string("/proc/thread-self/children").unwrap().trim());
    assert_eq!(fs::read_link(child.join("root")).unwrap(), children(staging.path())[0].join("fs"));
    for thread in children(&child.join("task")) {
        let status = fs::read_to_string(thread.join("status")).unwrap();
        // CHOWN, DAC_OVERRIDE, FOWNER, FSETID, SYS_ADMIN, MKNOD and SETFCAP.
        assert!(status.contains("CapPrm:\t000000008820001b") && status.contains("Seccomp:\t2"), "{status}");
    }
}

#[tokio::test]
async fn the_check_names_missing_capabilities() {
    let staging = TempDir::new().unwrap();
    extractor().check(staging.path()).await.unwrap();
    // This affects only the test's thread, and what it starts.
    for capability in [CapabilitySet::MKNOD, CapabilitySet::SYS_CHROOT] {
        remove_capability_from_bounding_set(capability).unwrap();
    }
    let declined = extractor().check(staging.path()).await.unwrap_err();
    assert_eq!(declined.detail, "unpacking needs the capabilities SYS_CHROOT, MKNOD");
    let layer = files(1, 1);
    let unconfined = extract(&extractor(), job(&layer, staging.path(), true), &layer, &[]).await;
    assert_eq!(unconfined.unwrap_err().reason, Reason::Failed);
}

#[tokio::test]
async fn a_layer_stops_at_the_floor_or_at_a_full_disk_and_gives_the_space_back() {
    let disk = Sandbox::enter().disk(64 * MIB);
    let (free, layer) = (disk.free(), files(80, MIB));
    for min_free in [30 * MIB, 0] {
        let job = Job { min_free, ..job(&layer, disk.path(), true) };
        let declined = extract(&extractor(), job, &layer, &[]).await.unwrap_err();
        assert_eq!(declined.reason, Reason::DiskFull, "{declined}");
        assert!(min_free == 0 || declined.detail.contains("30.0 MiB must stay free"), "{declined}");
        eventually("the space is free again", || disk.free() + MIB > free);
    }
}

#[tokio::test]
async fn a_layer_leaves_the_kubelet_its_share_of_inodes() {
    let (_sandbox, staging) = (Sandbox::enter(), PathBuf::from("/run/staging"));
    run("mkdir /run/staging");
    run("mount -t tmpfs -o nr_inodes=30000 tmpfs /run/staging");
    let layer = files(30_000, 0);
    let declined = extract(&extractor(), job(&layer, &staging, true), &layer, &[]).await.unwrap_err();
    assert!(declined.reason == Reason::DiskFull && declined.detail.contains("inodes"), "{declined}");
}

#[tokio::test]
async fn a_synced_layer_is_on_the_disk() {
    let (disk, layer) = (Sandbox::enter().disk(64 * MIB), files(1, 8 * MIB));
    let device = std::os::unix::fs::MetadataExt::dev(&disk.path().metadata().unwrap());
    let written = || {
        let path = format!("/sys/dev/block/{}:{}/stat", rustix::fs::major(device), rustix::fs::minor(device));
        fs::read_to_string(path).unwrap().split_whitespace().nth(6).unwrap().parse::<u64>().unwrap() * 512
    };
    let (before, (mut stream, theirs)) = (written(), UnixStream::pair().unwrap());
    stream.write_all(&layer.blob.bytes()).unwrap();
    let extraction = extractor().permit(1).await.start(job(&layer, disk.path(), true), theirs).unwrap();
    let _finished = extraction.wait().await.unwrap().finish(&[], true).await.unwrap();
    assert!(written() - before >= 8 * MIB);
}
