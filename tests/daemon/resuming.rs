//! A transfer that breaks is resumed inside the same response, or ended so that the runtime can resume it.

use std::io::{ErrorKind, Write};

use nearpull_testkit::{Connection, Fault, Gate, KIB, MIB, Reply, When};

use crate::{commands::json, scene::*};

#[test]
fn a_cut_transfer_resumes_where_it_stopped() {
    for at in [0, 1, 4 * MIB, 8 * MIB - 1] {
        let (registry, blob) = registry_with_blob(8 * MIB);
        registry.once(When::blobs(), Fault::CutAt(at));
        let daemon = nearpull(&registry).start();

        warm_blob(&daemon, &blob);

        assert_eq!(registry.bytes_sent(), blob.size(), "cut at {at}");
    }
}

#[test]
fn a_stalled_transfer_resumes() {
    let (registry, blob) = registry_with_blob(8 * MIB);
    registry.once(When::blobs(), Fault::StallAt(4 * MIB));
    let daemon = nearpull(&registry).set_for(HOST, "stall_timeout", SOON).start();

    warm_blob(&daemon, &blob);
}

#[test]
fn a_later_range_that_is_never_answered_holds_nothing_up() {
    let registry = distant_registry();
    let blob = push_blob(&registry, 8 * MIB);
    let gate = Gate::closed();
    let hold = Fault::Hold(gate.clone());
    registry
        .once(When::blobs(), Fault::choose(move |_, reply| (reply.range.start > 0).then(|| hold.clone())));
    let daemon = with_ranges(&registry).start();

    warm_blob(&daemon, &blob);

    assert_eq!(gate.arrivals(), 1, "the blob is whole, and that request is still waiting");
    assert_eq!(json(&daemon, "status")["traffic"]["resumes"], 0, "no timeout has helped");
}

#[test]
fn any_number_of_cuts_is_survived_while_each_try_makes_progress() {
    let (registry, blob) = registry_with_blob(MIB);
    registry.always(When::blobs(), Fault::CutAfter(32 * KIB));
    let daemon = nearpull(&registry).start();

    warm_blob(&daemon, &blob);

    assert_eq!(registry.bytes_sent(), blob.size());
}

#[test]
fn a_registry_that_ignores_range_is_resumed_by_skipping() {
    let (registry, blob) = registry_with_blob(8 * MIB);
    registry.always(When::blobs(), Fault::IgnoreRange);
    for at in [5 * MIB, 3 * MIB, 7 * MIB] {
        registry.once(When::blobs(), Fault::CutAt(at));
    }
    let daemon = nearpull(&registry).start();

    warm_blob(&daemon, &blob);
}

/// Artifactory has done both.
#[test]
fn a_range_answered_from_the_wrong_offset_is_not_trusted() {
    for wrong in
        [Fault::IgnoreRange, Fault::edit(|_, reply| Reply::ranged(&reply.body, Some("bytes=0-99999")))]
    {
        let registry = distant_registry();
        let blob = push_blob(&registry, 8 * MIB);
        registry.once(
            When::blobs(),
            Fault::choose(move |_, reply| (reply.range.start > 0).then(|| wrong.clone())),
        );
        let daemon = with_ranges(&registry).start();

        warm_blob(&daemon, &blob);
    }
}

#[test]
fn later_ranges_survive_throttling_and_server_errors() {
    for status in [429, 503] {
        let registry = distant_registry();
        let blob = push_blob(&registry, 8 * MIB);
        let refuse = Fault::choose(move |_, reply| (reply.range.start > 0).then(|| Fault::status(status)));
        registry.always(When::blobs(), refuse);
        let daemon = with_ranges(&registry).start();

        warm_blob(&daemon, &blob);
    }
}

#[test]
fn a_range_or_a_blob_that_passes_through_is_resumed_too() {
    let (registry, blob) = registry_with_blob(4 * MIB);
    let daemon = nearpull(&registry).set("cache.max_size", "1MiB").start();

    registry.once(When::blobs(), Fault::CutAt(3 * MIB));
    assert_eq!(app(&daemon).blob(&blob).get().assert_is(&blob).cache_status(), PASSED);
    registry.once(When::blobs(), Fault::CutAt(3 * MIB));
    assert!(app(&daemon).blob(&blob).range("1-").get().body == blob.slice(1..blob.size()));
}

#[test]
fn a_cut_manifest_is_fetched_again() {
    let (registry, image) = registry_with_image(&[KIB]);
    registry.once(When::manifests(), Fault::CutAt(20));
    let daemon = nearpull(&registry).start();

    app(&daemon).pull("v1", &image).unwrap();
}

/// containerd resumes after a FIN, and fails the pull after an RST.
#[test]
fn a_transfer_that_makes_no_progress_ends_with_fin() {
    for fault in [Fault::CutAt(2 * MIB), Fault::StallAt(2 * MIB)] {
        let (registry, blob) = registry_with_blob(4 * MIB);
        registry.always(When::blobs(), fault);
        let daemon = nearpull(&registry)
            .set("upstream.stall_timeout", SOON)
            .set("upstream.answer_timeout", "5s")
            .start();

        let error = app(&daemon).blob(&blob).open().verify(&blob).err().unwrap();

        assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
        assert!(registry.count(When::blobs()) < 40);
        assert!(!daemon.blob_file(HOST, &blob).exists());
    }
}

/// Closing a socket that has unread input is what makes the kernel send an RST.
#[test]
fn it_is_a_fin_even_if_the_client_has_sent_more() {
    let ((registry, blob), gate) = (registry_with_blob(4 * MIB), Gate::closed());
    registry.always(When::blobs(), Fault::HoldAt(2 * MIB, gate.clone()));
    let daemon = nearpull(&registry).set("upstream.answer_timeout", "5s").start();
    let connection = Connection::open(daemon.address()).unwrap();
    let mut socket = connection.socket().try_clone().unwrap();
    let mut response = connection.send("GET", &app(&daemon).blob(&blob)).unwrap();
    response.verify_to(&blob, MIB).unwrap();

    socket.write_all(&b"GET /v2/ HTTP/1.1\r\nhost: a\r\n\r\n".repeat(1000)).unwrap();
    registry.stop();

    assert_eq!(response.verify(&blob).err().unwrap().kind(), ErrorKind::UnexpectedEof);
}
