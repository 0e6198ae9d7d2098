//! Large blobs: streamed, split into ranges, and held in no memory.

use std::collections::HashSet;

use nearpull_testkit::{Fault, Gate, KIB, Kind, MIB, Registry, When};

use crate::scene::*;

#[test]
fn a_miss_reaches_the_client_while_the_rest_is_still_at_the_registry() {
    let ((registry, image), gate) = (registry_with_image(&[8 * MIB]), Gate::closed());
    registry.always(When::blobs(), Fault::HoldAt(4 * MIB, gate.clone()));
    let (daemon, layer) = (nearpull(&registry).start(), &image.layers[0]);

    let mut response = app(&daemon).blob(layer).open();
    response.verify_to(layer, 4 * MIB).unwrap();

    app(&daemon).manifest("v1").get().assert_is(&image.manifest.content);
    assert!(!daemon.blob_file(HOST, layer).exists());
    gate.open();
    response.verify(layer).unwrap();
}

#[test]
fn a_download_that_is_nearly_done_outlives_its_client_who_can_come_back_for_the_rest() {
    let ((registry, blob), gate) = (registry_with_blob(8 * MIB), Gate::closed());
    registry.always(When::blobs(), Fault::HoldAt(4 * MIB, gate.clone()));
    let daemon = nearpull(&registry).start();
    app(&daemon).blob(&blob).open().verify_to(&blob, MIB).unwrap();

    gate.open();
    daemon.wait_until_stored(HOST, [&blob]);

    let rest = app(&daemon).blob(&blob).range(&format!("{MIB}-")).get();
    assert!(rest.assert_status(206).body == blob.slice(MIB..blob.size()));
    assert_eq!(registry.bytes_sent(), blob.size());
}

#[test]
fn a_download_that_has_far_to_go_waits_for_its_client_and_keeps_what_it_has() {
    let registry = Registry::with().total_rate(16 * MIB).start();
    let blob = push_blob(&registry, 48 * MIB);
    let daemon = nearpull(&registry).start();
    app(&daemon).blob(&blob).open().verify_to(&blob, MIB).unwrap();
    assert!(registry.wait_until_quiet(std::time::Duration::from_secs(1)) < blob.size());

    let rest = app(&daemon).blob(&blob).range(&format!("{MIB}-")).get();

    assert!(rest.assert_status(206).body == blob.slice(MIB..blob.size()));
    assert_eq!(rest.cache_status(), COLLAPSED);
    daemon.wait_until_stored(HOST, [&blob]);
}

#[test]
fn no_total_deadline_applies_while_bytes_flow() {
    let registry = Registry::with().total_rate(MIB).start();
    let blob = push_blob(&registry, 7 * MIB);
    let daemon = nearpull(&registry)
        .set("upstream.answer_timeout", "5s")
        .set("upstream.stall_timeout", "5s")
        .set("limits.idle_timeout", "5s")
        .start();

    warm_blob(&daemon, &blob);
}

#[test]
fn a_large_blob_from_a_distant_registry_comes_as_parallel_ranges_after_one_plain_get() {
    let registry = distant_hub();
    let blob = push_blob(&registry, 32 * MIB);
    let daemon = with_ranges(&registry).start();

    warm_blob(&daemon, &blob);

    let requests = registry.requests(When::kind(Kind::Cdn));
    assert_eq!(requests[0].headers.get("range"), None);
    assert!(requests.iter().map(|request| request.connection).collect::<HashSet<_>>().len() > 4);
}

#[test]
fn with_one_connection_for_a_blob_even_a_distant_registry_gets_one_request() {
    let registry = distant_registry();
    let blob = push_blob(&registry, 8 * MIB);
    let daemon = with_ranges(&registry).set_for(HOST, "connections_per_blob", 1).start();

    warm_blob(&daemon, &blob);

    assert_eq!(registry.count(When::blobs()), 1);
}

#[test]
fn a_registry_that_ignores_range_is_left_to_its_one_stream() {
    let registry = distant_registry();
    let blob = push_blob(&registry, 8 * MIB);
    registry.always(When::blobs(), Fault::IgnoreRange);
    let daemon = with_ranges(&registry).start();

    warm_blob(&daemon, &blob);

    assert!(registry.count(When::blobs()) <= 2, "{} requests", registry.count(When::blobs()));
}

#[test]
fn a_blob_of_unstated_length_is_served() {
    let (registry, blob) = registry_with_blob(3 * MIB);
    registry.always(When::blobs(), Fault::IgnoreRange);
    registry.always(When::blobs(), Fault::edit(|_, reply| reply.header("transfer-encoding", "chunked")));
    let daemon = nearpull(&registry).start();

    for _ in 0..2 {
        app(&daemon).blob(&blob).get().assert_is(&blob);
    }
}

#[test]
fn a_registry_may_send_less_than_the_range_asked_for() {
    let (registry, blob) = registry_with_blob(6 * MIB);
    let capped = Fault::edit(|_, reply| {
        let last = reply.range.end.min(reply.range.start + 100 * KIB) - 1;
        nearpull_testkit::Reply::ranged(&reply.body, Some(&format!("bytes={}-{last}", reply.range.start)))
    });
    registry.always(When::blobs(), capped);
    let daemon = nearpull(&registry).start();

    warm_blob(&daemon, &blob);
}

#[test]
fn memory_does_not_grow_with_the_blob_however_far_the_client_lags() {
    let (registry, blob) = registry_with_blob(512 * MIB);
    let daemon = nearpull(&registry).start();
    let before = daemon.peak_memory();

    let lagging = app(&daemon).blob(&blob).open();
    daemon.wait_until_stored(HOST, [&blob]);
    lagging.verify(&blob).unwrap();
    app(&daemon).blob(&blob).open().verify(&blob).unwrap();

    assert!(daemon.peak_memory() < before + blob.size() / 4, "{} bytes", daemon.peak_memory());
}
