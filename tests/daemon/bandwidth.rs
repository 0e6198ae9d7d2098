//! The caps on bandwidth. A busy machine only makes a transfer slower, so these check that none is too fast.

use std::time::Instant;

use nearpull_admin::PrefetchKind::Guess;
use nearpull_testkit::{Bucket, KIB, MIB, Registry, When, eventually};

use crate::{cluster::*, prefetch::Prefetch, scene::*};

#[track_caller]
fn assert_no_faster_than(rate: u64, bytes: u64, work: impl FnOnce()) {
    let began = Instant::now();
    work();
    let measured = bytes as f64 / began.elapsed().as_secs_f64();
    assert!(measured < 1.1 * rate as f64, "{measured} bytes a second");
}

#[test]
fn all_connections_together_keep_to_the_cap_whether_or_not_the_cache_has_room() {
    for max_size in ["1GiB", "1MiB"] {
        let registry = distant_registry();
        let image = push_image(&registry, &[5 * MIB, 4 * MIB, 3 * MIB]);
        let daemon =
            with_ranges(&registry).set("limits.bandwidth", "4MiB").set("cache.max_size", max_size).start();

        assert_no_faster_than(4 * MIB, 12 * MIB, || app(&daemon).pull("v1", &image).unwrap());
    }
}

#[test]
fn a_low_cap_trips_no_timeout_and_makes_no_source_seem_slow() {
    let (registry, bucket) = (Registry::start(), Bucket::start());
    let image = push_image(&registry, &[600 * KIB]);
    let mut first = nearpull(&registry).bucket(&bucket).start();
    app(&first).pull("v1", &image).unwrap();
    first.stop();

    for setup in [with_ranges(&registry).bucket(&bucket), with_ranges(&registry)] {
        registry.forget();
        let daemon = setup.set("limits.bandwidth", "128KiB").set("upstream.stall_timeout", "2s").start();
        assert_no_faster_than(128 * KIB, 600 * KIB, || app(&daemon).pull("v1", &image).unwrap());

        assert!(!daemon.log().contains("leaving a slow source"));
        assert!(registry.bytes_sent() <= image.size());
    }
}

#[test]
fn a_pull_overtakes_background_work() {
    let registry = Registry::start();
    let (wanted, _guessed) = (push_blob(&registry, 2 * MIB), push_image(&registry, &[MIB, MIB]));
    let daemon = nearpull(&registry).set("limits.bandwidth", "512KiB").start();
    let guess = Prefetch::new(&daemon, Guess, "v1");

    std::thread::scope(|scope| {
        let guessing = scope.spawn(|| guess.all().unwrap());
        eventually("the guess has begun", || registry.count(When::blobs()) > 1);
        app(&daemon).blob(&wanted).get().assert_is(&wanted);
        assert!(!guessing.is_finished());
    });
}

#[test]
fn a_peer_that_keeps_to_a_cap_is_not_left_for_the_registry() {
    let (registry, blob) = registry_with_blob(2 * MIB);
    let cluster = Cluster::of(2);
    let nodes = cluster.start_with(&registry, |setup| setup.set("peers.bandwidth", "512KiB"));
    warm_blob(&nodes[0], &blob);

    assert_no_faster_than(512 * KIB, 2 * MIB, || {
        app(&nodes[1]).blob(&blob).get().assert_is(&blob);
    });
    assert!(registry.bytes_sent() < 2 * MIB + KIB);
}
