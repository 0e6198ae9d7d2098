//! An upgrade: a second `serve` takes over the first one's listeners.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use nearpull_testkit::{
    Call, Daemon, Fault, Gate, KIB, MIB, Process, Setup, Signal, When, eventually, in_parallel,
};

use crate::scene::*;

/// Starts a proxy, and waits until it offers its listeners to a successor.
fn start(setup: &Setup) -> Daemon {
    let daemon = setup.start();
    Call::new(daemon.address(), "/readyz").get().assert_status(200);
    daemon
}

#[test]
fn three_upgrades_under_load_refuse_no_connection_and_cut_no_transfer() {
    let (registry, image) = registry_with_image(&[2 * MIB, KIB]);
    let setup = nearpull(&registry);
    let first = start(&setup);
    let (client, pulls, done) = (app(&first), AtomicUsize::new(0), AtomicBool::new(false));

    let (failures, _last) = std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            let (started, mut failures) = (std::time::Instant::now(), Vec::new());
            while !done.load(SeqCst) && started.elapsed() < nearpull_testkit::PATIENCE {
                failures.extend(
                    in_parallel(3, |_| client.pull("v1", &image)).into_iter().filter_map(Result::err),
                );
                pulls.fetch_add(1, SeqCst);
            }
            failures
        });
        let last = (0..3).fold(first, |mut old, _| {
            let new = start(&setup);
            assert_eq!(new.address(), old.address());
            assert!(old.stop().success());
            let so_far = pulls.load(SeqCst);
            eventually("the new process has served", || pulls.load(SeqCst) > so_far + 1);
            new
        });
        done.store(true, SeqCst);
        (load.join().unwrap(), last)
    });

    assert!(failures.is_empty(), "{failures:?}");
}

#[test]
fn the_old_process_finishes_its_fill_and_the_new_one_serves_it() {
    let ((registry, blob), gate) = (registry_with_blob(8 * MIB), Gate::closed());
    let other = push_image(&registry, &[]).config;
    registry.always(When::blob(&blob), Fault::HoldAt(4 * MIB, gate.clone()));
    let mut old = start(&nearpull(&registry));
    app(&old).manifest("v1").get().assert_status(200);
    let mut response = app(&old).blob(&blob).open();
    response.verify_to(&blob, 4 * MIB).unwrap();

    let new = start(&old.setup);
    old.signal(Signal::TERM);
    app(&new).manifest("v1").get().assert_status(200);
    warm_blob(&new, &other);
    gate.open();

    response.verify(&blob).unwrap();
    assert!(old.wait().success());
    registry.stop();
    assert_eq!(app(&new).blob(&blob).get().assert_is(&blob).cache_status(), HIT);
}

#[test]
fn the_old_process_carries_on_if_the_new_one_fails_and_can_still_be_replaced() {
    let (registry, image) = registry_with_image(&[KIB]);
    let mut old = start(&nearpull(&registry));

    assert!(!Process::spawn(&mut old.setup.clone().set("cache.max_size", "lots").command()).wait().success());
    start(&old.setup).kill();
    app(&old).pull("v1", &image).unwrap();
    assert!(start(&old.setup).stop().success());
    app(&old).pull("v1", &image).unwrap();

    let new = start(&old.setup);
    assert_eq!(new.address(), old.address());
    old.stop();
    app(&new).pull("v1", &image).unwrap();
}

#[test]
fn the_new_process_outlives_an_old_one_that_is_killed() {
    let (registry, image) = registry_with_image(&[KIB]);
    let mut old = start(&nearpull(&registry));
    let new = start(&old.setup);

    old.kill();

    app(&new).pull("v1", &image).unwrap();
    assert_eq!(start(&new.setup).address(), new.address());
}

#[test]
fn a_frozen_old_process_does_not_hang_the_new_one() {
    let port = nearpull_testkit::Port::reserve();
    let old = start(&unconfigured().listen(&[port.address()]));
    old.signal(Signal::STOP);

    let mut new = Process::spawn(&mut old.setup.command());

    assert!(!new.wait().success());
    assert!(new.log().contains(&port.address().to_string()), "{}", new.log());
}

#[test]
fn a_daemon_with_another_cache_is_a_stranger() {
    let first = start(&unconfigured());

    assert!(!Process::spawn(&mut unconfigured().listen(&[first.address()]).command()).wait().success());

    Call::new(first.address(), "/v2/").get().assert_status(200);
}
