//! A blob that is larger than the cache passes through memory, with all that another download has.

use nearpull_testkit::{Fault, Gate, MIB, Registry, When, in_parallel};

use crate::scene::*;

#[test]
fn it_is_split_into_ranges_and_resumed_and_never_touches_the_disk() {
    let registry = distant_registry();
    let (blob, daemon) =
        (push_blob(&registry, 40 * MIB), with_ranges(&registry).set("cache.max_size", "4MiB").start());
    registry.once(When::blob(&blob), Fault::CutAt(30 * MIB));

    app(&daemon).blob(&blob).open().verify(&blob).unwrap();

    assert!(registry.most_transfers() > 2 && registry.bytes_sent() < blob.size() * 115 / 100);
    assert!(daemon.bytes_written() < 4 * MIB);
}

#[test]
fn clients_that_come_together_share_it_in_bounded_memory() {
    let (registry, gate) = (Registry::start(), Gate::closed());
    let (blob, daemon) =
        (push_blob(&registry, 256 * MIB), nearpull(&registry).set("cache.max_size", "4MiB").start());
    registry.always(When::blob(&blob), Fault::HoldAt(MIB, gate.clone()));
    let responses = [(); 3].map(|()| std::sync::Mutex::new(Some(app(&daemon).blob(&blob).open())));
    let before = daemon.memory();

    gate.open();
    in_parallel(3, |index| responses[index].lock().unwrap().take().unwrap().verify(&blob).unwrap());

    assert!(registry.bytes_sent() < 2 * blob.size());
    assert!(daemon.peak_memory() < before + 200 * MIB);
}

#[test]
fn a_client_that_stops_reading_holds_back_no_other_and_still_gets_it_all() {
    let (registry, gate) = (Registry::start(), Gate::closed());
    let (blob, daemon) =
        (push_blob(&registry, 128 * MIB), nearpull(&registry).set("cache.max_size", "4MiB").start());
    registry.always(When::blob(&blob), Fault::HoldAt(MIB, gate.clone()));
    let [idle, eager] = [(); 2].map(|()| app(&daemon).blob(&blob).open());

    gate.open();

    eager.verify(&blob).unwrap();
    idle.verify(&blob).unwrap();
}

#[test]
fn wrong_bytes_never_make_a_whole_response() {
    let registry = Registry::start();
    let (blob, daemon) =
        (push_blob(&registry, 16 * MIB), nearpull(&registry).set("cache.max_size", "4MiB").start());
    registry.once(When::blob(&blob), Fault::FlipAt(MIB));

    assert!(app(&daemon).blob(&blob).open().drain().is_err());

    app(&daemon).blob(&blob).open().verify(&blob).unwrap();
}
