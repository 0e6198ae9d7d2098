//! The cap and the free-space floor.

use std::os::unix::fs::MetadataExt;

use nearpull_testkit::{Blob, Daemon, Fault, Finish, Gate, KIB, MIB, Registry, When, eventually};

use crate::{
    commands::{command, json, started},
    scene::*,
};

/// Blobs, manifests and staging files.
fn bytes_held(daemon: &Daemon) -> u64 {
    // A file that is committed meanwhile can be missed in this order, but not counted twice.
    let files = ["v1/blobs", "v1/manifests", "v1/staging"].into_iter().flat_map(|dir| daemon.files(dir));
    files.filter_map(|file| file.metadata().ok()).map(|file| file.size()).sum()
}

fn push_blobs(registry: &Registry, count: usize, size: u64) -> Vec<Blob> {
    (0..count).map(|_| push_blob(registry, size)).collect()
}

#[test]
fn fifty_mib_pass_through_a_cap_of_ten_before_and_after_a_restart() {
    let (registry, oversize) = registry_with_blob(14 * MIB);
    let blobs = push_blobs(&registry, 12, 3 * MIB);
    let mut daemon = nearpull(&registry).set("cache.max_size", "10MiB").start();

    for _ in 0..2 {
        for blob in blobs.iter().chain([&oversize]) {
            app(&daemon).blob(blob).get().assert_is(blob);
        }
        assert_eq!(app(&daemon).blob(&oversize).open().cache_status(), PASSED);
        assert!(daemon.stop().success());
        assert!((3 * MIB..=10 * MIB).contains(&bytes_held(&daemon)), "{} bytes", bytes_held(&daemon));
        daemon = daemon.setup.start();
    }
}

#[test]
fn downloads_in_progress_count_toward_the_cap() {
    let (registry, gate) = (Registry::start(), Gate::closed());
    let blobs = push_blobs(&registry, 6, 4 * MIB);
    registry.always(When::blobs(), Fault::HoldAt(4 * MIB - KIB, gate.clone()));
    let daemon = nearpull(&registry).set("cache.max_size", "10MiB").start();

    let mut responses: Vec<_> = blobs.iter().map(|blob| (app(&daemon).blob(blob).open(), blob)).collect();
    for (response, blob) in &mut responses {
        response.verify_to(blob, 3 * MIB).unwrap();
    }

    assert!(bytes_held(&daemon) <= 10 * MIB, "{} bytes", bytes_held(&daemon));
    gate.open();
    for (response, blob) in responses {
        response.verify(blob).unwrap();
    }
}

#[test]
fn the_least_recently_used_goes_first() {
    let registry = Registry::start();
    let blobs = push_blobs(&registry, 4, 3 * MIB);
    let daemon = nearpull(&registry).set("cache.max_size", "10MiB").start();

    for index in [0, 1, 2, 0, 3] {
        warm_blob(&daemon, &blobs[index]);
    }

    let kept: Vec<_> = blobs.iter().map(|blob| daemon.blob_file(HOST, blob).exists()).collect();
    assert_eq!(kept, [true, false, true, true]);
}

#[test]
fn a_reader_finishes_though_its_blob_is_evicted() {
    let registry = Registry::start();
    let blobs = push_blobs(&registry, 2, 32 * MIB);
    registry.push_blob("team/other", &blobs[0]);
    let daemon = nearpull(&registry).set("cache.max_size", "40MiB").start();
    warm_blob(&daemon, &blobs[0]);
    let mut reader = daemon.client(HOST, "team/other").blob(&blobs[0]).open();
    reader.verify_to(&blobs[0], KIB).unwrap();

    warm_blob(&daemon, &blobs[1]);
    assert!(!daemon.blob_file(HOST, &blobs[0]).exists());

    reader.verify(&blobs[0]).unwrap();
    for name in [APP, "team/other"] {
        daemon.client(HOST, name).blob(&blobs[0]).open().verify(&blobs[0]).unwrap();
    }
}

#[test]
fn a_lowered_cap_applies_to_what_is_already_there() {
    let registry = Registry::start();
    let mut daemon = nearpull(&registry).start();
    push_blobs(&registry, 8, MIB).iter().for_each(|blob| warm_blob(&daemon, blob));
    daemon.stop();

    let daemon = daemon.setup.clone().set("cache.max_size", "4MiB").start();

    eventually("the cache shrinks", || bytes_held(&daemon) <= 4 * MIB);
    assert!(bytes_held(&daemon) >= 2 * MIB);
}

#[test]
fn a_disk_that_is_short_of_space_is_left_all_but_a_tenth_of_the_cap() {
    let registry = Registry::start();
    let mut daemon = nearpull(&registry).set("cache.max_size", "50MiB").start();
    push_blobs(&registry, 12, MIB).iter().for_each(|blob| warm_blob(&daemon, blob));
    daemon.stop();

    let daemon = daemon.setup.clone().set("cache.min_free", "1000TiB").start();

    eventually("the cache shrinks", || bytes_held(&daemon) <= 5 * MIB);
    push_blobs(&registry, 8, MIB).iter().for_each(|blob| warm_blob(&daemon, blob));
    assert!(bytes_held(&daemon) <= 5 * MIB);
}

#[test]
fn a_pin_that_is_evicted_to_keep_the_disk_free_is_no_longer_counted() {
    let (registry, _) = registry_with_image(&[3 * MIB]);
    let mut daemon = started(&nearpull(&registry).set("cache.max_size", "10MiB"));
    assert!(command(&daemon.setup, &["pin", "registry.test/team/app:v1"]).finish().status.success());
    assert!(json(&daemon, "status")["disk"]["pinned"].as_u64() > Some(3 * MIB));

    daemon.stop();
    let daemon = started(&daemon.setup.clone().set("cache.min_free", "100%"));

    eventually("the pin is evicted", || json(&daemon, "status")["disk"]["pinned"].as_u64() < Some(MIB));
    let status = command(&daemon.setup, &["status"]).finish().stdout;
    assert!(String::from_utf8(status).unwrap().contains("NOT STORED WHOLE\nregistry.test/team/app:v1"));
}
