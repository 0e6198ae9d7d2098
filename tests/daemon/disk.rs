//! A disk that fails or is tampered with costs no pull.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use nearpull_testkit::{Call, Fault, Gate, KIB, MIB, Random, When, eventually};

use crate::scene::*;

#[test]
fn the_directory_is_private_and_states_its_format() {
    let (registry, blob) = registry_with_blob(KIB);
    let daemon = nearpull(&registry).start();
    warm_blob(&daemon, &blob);
    let dir = daemon.setup.cache_dir();

    assert_eq!(dir.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert_eq!(fs::read_to_string(dir.join("format")).unwrap().trim(), "1");
    assert_eq!(fs::read(daemon.blob_file(HOST, &blob)).unwrap(), blob.bytes());
}

#[test]
fn a_newer_format_is_left_untouched_and_pulls_pass_through() {
    let (registry, image) = registry_with_image(&[MIB, KIB]);
    let setup = nearpull(&registry);
    let mut theirs = vec![setup.write("cache/format", "2\n"), setup.write("cache/v1/staging/theirs", "")];
    let mut daemon = setup.start();

    app(&daemon).pull("v1", &image).unwrap();

    assert_eq!(app(&daemon).blob(&image.config).get().cache_status(), PASSED);
    daemon.wait_for_log("format");
    daemon.stop();
    let mut files = daemon.files("");
    files.retain(|file| !file.starts_with(setup.cache_dir().join("run")));
    files.sort();
    theirs.sort();
    assert_eq!(files, theirs);
    assert_eq!(fs::read_to_string(&files[0]).unwrap(), "2\n");
}

#[test]
fn a_deleted_or_resized_file_is_a_miss() {
    let (registry, blob) = registry_with_blob(2 * MIB);
    registry.push_blob("team/other", &blob);
    let mut daemon = nearpull(&registry).start();
    let file = daemon.blob_file(HOST, &blob);

    for restart in [false, true] {
        for size in [None, Some(0), Some(MIB), Some(3 * MIB)] {
            warm_blob(&daemon, &blob);
            eventually("it is a hit", || app(&daemon).blob(&blob).get().cache_status() == HIT);
            if restart {
                daemon.stop();
            }
            match size {
                None => fs::remove_file(&file).unwrap(),
                Some(size) => daemon.tamper_with(HOST, &blob).set_len(size).unwrap(),
            }
            if restart {
                daemon = daemon.setup.start();
            }
            for name in [APP, "team/other"] {
                daemon.client(HOST, name).blob(&blob).get().assert_is(&blob);
            }
            eventually("the file is whole", || file.metadata().is_ok_and(|file| file.len() == blob.size()));
        }
    }
}

#[test]
fn a_file_shortened_under_a_reader_does_not_end_its_response() {
    let (registry, blob) = registry_with_blob(64 * MIB);
    let daemon = nearpull(&registry).start();
    warm_blob(&daemon, &blob);
    let daemon = daemon.restart();
    let mut reader = app(&daemon).blob(&blob).open();
    reader.verify_to(&blob, KIB).unwrap();

    daemon.tamper_with(HOST, &blob).set_len(48 * MIB).unwrap();

    reader.verify(&blob).unwrap();
    app(&daemon).blob(&blob).open().verify(&blob).unwrap();
}

#[test]
fn damaged_manifests_and_records_are_fetched_again() {
    let damages: [fn(&mut Vec<u8>); 3] = [
        Vec::clear,
        |bytes| bytes.truncate(bytes.len() / 2),
        |bytes| bytes.iter_mut().rev().take(9).for_each(|b| *b ^= 1),
    ];
    let (registry, image) = registry_with_image(&[KIB]);
    let mut daemon = nearpull(&registry).start();

    for damage in damages {
        warm_image(&daemon, &image);
        daemon.stop();
        for file in daemon.files("v1").iter().filter(|file| !daemon.files("v1/blobs").contains(file)) {
            let mut bytes = fs::read(file).unwrap();
            damage(&mut bytes);
            fs::write(file, bytes).unwrap();
        }
        daemon = daemon.setup.start();
        app(&daemon).pull(image.digest(), &image).unwrap();
    }
}

#[test]
fn a_cache_directory_deleted_under_the_daemon_comes_back() {
    let (registry, image) = registry_with_image(&[MIB]);
    let daemon = nearpull(&registry).start();
    warm_image(&daemon, &image);

    eventually("the directory is gone", || fs::remove_dir_all(daemon.setup.cache_dir()).is_ok());

    eventually("blobs are kept again", || {
        app(&daemon).pull("v1", &image).unwrap();
        daemon.blob_file(HOST, &image.layers[0]).exists()
    });
    assert_eq!(daemon.setup.cache_dir().metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn a_write_that_fails_midway_costs_no_client_its_bytes() {
    let ((registry, blob), gate) = (registry_with_blob(12 * MIB), Gate::closed());
    registry.always(When::blobs(), Fault::HoldAt(MIB, gate.clone()));
    let daemon = nearpull(&registry).start();
    let mut readers = [(); 3].map(|()| app(&daemon).blob(&blob).open());
    readers[0].verify_to(&blob, MIB).unwrap();

    daemon.limit_file_size(3 * MIB);
    gate.open();

    for reader in readers {
        reader.verify(&blob).unwrap();
    }
    eventually("the partial file is dropped", || daemon.files("v1/staging").is_empty());
    assert!(!daemon.blob_file(HOST, &blob).exists());
    let metrics = Call::new(daemon.address(), "/metrics").get().text();
    let counted = |line: &str| line.starts_with("nearpull_disk_errors_total") && !line.ends_with(" 0");
    assert!(metrics.lines().any(counted), "{metrics}");
}

/// A file in a directory's place stops root too, which permissions would not.
#[test]
fn a_directory_that_cannot_be_written_costs_no_pull() {
    for obstacle in
        ["cache", "cache/v1", "cache/v1/staging", "cache/v1/blobs", "cache/v1/manifests", "cache/run"]
    {
        let (registry, image) = registry_with_image(&[2 * MIB, KIB]);
        let setup = nearpull(&registry);
        setup.write(obstacle, "");
        let daemon = setup.start();

        for _ in 0..2 {
            app(&daemon).pull("v1", &image).unwrap_or_else(|error| panic!("{obstacle}: {error}"));
        }
    }
}

/// Opening a FIFO blocks, as a read from a stalled disk does.
#[test]
fn a_file_that_never_opens_costs_no_pull() {
    let (registry, blob) = registry_with_blob(MIB);
    let mut daemon = nearpull(&registry).start();
    warm_blob(&daemon, &blob);
    daemon.stop();
    let file = daemon.blob_file(HOST, &blob);
    fs::remove_file(&file).unwrap();
    assert!(Command::new("mkfifo").arg(file).status().unwrap().success());
    let daemon = daemon.setup.start();

    app(&daemon).blob(&blob).get().assert_is(&blob);
    Call::new(daemon.address(), "/healthz").get().assert_status(200);
}

#[test]
fn a_kill_mid_fill_leaves_nothing_that_blocks_or_lingers() {
    let ((registry, blob), gate) = (registry_with_blob(8 * MIB), Gate::closed());
    let unrelated = push_image(&registry, &[KIB]);
    registry.always(When::blob(&blob), Fault::HoldAt(4 * MIB, gate.clone()));
    let mut daemon = nearpull(&registry).start();
    app(&daemon).blob(&blob).open().verify_to(&blob, 4 * MIB).unwrap();

    daemon.kill();
    assert_eq!(daemon.files("v1/staging").len(), 1);
    gate.open();
    let daemon = daemon.setup.start();

    warm_blob(&daemon, &blob);
    warm_image(&daemon, &unrelated);
    eventually("the leftovers go", || daemon.files("v1/staging").is_empty());
}

#[test]
fn nothing_wrong_is_served_after_a_kill_at_any_instant() {
    let (registry, _) = registry_with_blob(0);
    let (setup, mut random) = (nearpull(&registry).set("cache.max_size", "20MiB"), Random::new(1));
    let mut daemon = setup.start();

    for _ in 0..15 {
        let image = push_image(&registry, &[3 * MIB, KIB, MIB, 100 * KIB]);
        let (client, threshold) = (app(&daemon), registry.bytes_sent() + random.below(image.size() + 1));
        std::thread::scope(|scope| {
            scope.spawn(|| drop(client.pull("v1", &image)));
            eventually("the moment comes", || registry.bytes_sent() >= threshold);
            daemon.kill();
        });
        daemon = setup.start();
        app(&daemon).pull("v1", &image).unwrap();
    }
}
