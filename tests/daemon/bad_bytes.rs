//! Wrong bytes never complete a response and are never kept.

use std::io::ErrorKind;

use nearpull_testkit::{
    Blob, Call, Fault, Gate, KIB, MIB, Manifest, Registry, Reply, When, eventually, media,
};

use crate::scene::*;

/// Either a 502, or a body that a FIN cuts short.
#[track_caller]
fn assert_never_completes(call: &Call) {
    match call.try_send("GET") {
        Ok(answer) => assert_eq!(answer.error().0, 502),
        Err(error) => assert_eq!(error.kind(), ErrorKind::UnexpectedEof),
    }
}

#[test]
fn a_flipped_byte_never_completes_a_response_and_the_next_try_is_clean() {
    for (size, at) in [(1, 0), (KIB, 5), (8 * MIB, 0), (8 * MIB, 4 * MIB), (8 * MIB, 8 * MIB - 1)] {
        let (registry, blob) = registry_with_blob(size);
        registry.always(When::blobs(), Fault::FlipAt(at));
        let daemon = nearpull(&registry).start();

        assert_never_completes(&app(&daemon).blob(&blob));
        assert!(!daemon.blob_file(HOST, &blob).exists());

        registry.behave();
        warm_blob(&daemon, &blob);
    }
}

#[test]
fn a_blob_that_has_since_arrived_right_is_fetched_in_ranges_again() {
    let registry = distant_registry();
    let blob = push_blob(&registry, 8 * MIB);
    registry.always(When::blobs(), Fault::FlipAt(5));
    let daemon = with_ranges(&registry).start();
    assert_never_completes(&app(&daemon).blob(&blob));
    registry.behave();

    let metrics = Call::new(daemon.address(), "/metrics");
    let requests = || {
        registry.forget();
        warm_blob(&daemon, &blob);
        eventually("the fill has ended", || metrics.get().text().contains("nearpull_fills 0"));
        std::fs::remove_file(daemon.blob_file(HOST, &blob)).unwrap();
        registry.count(When::blobs())
    };

    assert_eq!(requests(), 1);
    // On a busy machine the scheduler may have measured no gain from ranges, and tries them again only later.
    eventually("it is fetched in ranges", || requests() > 1);
}

#[test]
fn no_reader_of_a_spoiled_fill_completes() {
    let ((registry, blob), gate) = (registry_with_blob(4 * MIB), Gate::closed());
    registry.always(When::blobs(), Fault::HoldAt(MIB, gate.clone()));
    registry.always(When::blobs(), Fault::FlipAt(3 * MIB));
    let daemon = nearpull(&registry).start();
    let call = app(&daemon).blob(&blob);
    let whole_blob_ranges = ["0-".into(), format!("0-{}", blob.size() - 1), format!("-{}", blob.size())];
    let mut readers = vec![call.open()];
    readers.extend(whole_blob_ranges.map(|range| call.clone().range(&range).open()));

    gate.open();

    for mut reader in readers {
        assert_eq!(reader.drain().unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}

#[test]
fn a_blob_that_passes_through_is_verified_too() {
    for chunked in [false, true] {
        let (registry, blob) = registry_with_blob(4 * MIB);
        if chunked {
            registry.always(When::blobs(), Fault::IgnoreRange);
            registry
                .always(When::blobs(), Fault::edit(|_, reply| reply.header("transfer-encoding", "chunked")));
        }
        registry.always(When::blobs(), Fault::FlipAt(MIB));
        let daemon = nearpull(&registry).set("cache.max_size", "1MiB").start();

        assert_never_completes(&app(&daemon).blob(&blob));
    }
}

#[test]
fn a_whole_response_of_the_wrong_length_is_not_the_blob() {
    let (registry, blob) = registry_with_blob(MIB);
    let daemon = nearpull(&registry).start();

    for wrong in [Vec::new(), blob.slice(0..KIB), [blob.bytes(), vec![0]].concat()] {
        registry.always(When::blobs(), Fault::reply(Reply::of(&Blob::of(wrong))));
        assert_never_completes(&app(&daemon).blob(&blob));
        assert!(!daemon.blob_file(HOST, &blob).exists());
    }
}

#[test]
fn a_spoiled_manifest_is_a_502_and_is_not_kept() {
    let (registry, image) = registry_with_image(&[KIB]);
    let impostor = nearpull_testkit::Image::new(&[KIB]).manifest.content;
    let daemon = nearpull(&registry).start();

    for fault in [
        Fault::FlipAt(30),
        Fault::edit(move |_, reply| Reply { headers: reply.headers, ..Reply::of(&impostor) }),
    ] {
        registry.always(When::manifests().method("GET"), fault);
        for reference in ["v1", image.digest()] {
            assert_eq!(app(&daemon).manifest(reference).get().error().0, 502, "{reference}");
        }
        registry.behave();
    }
    app(&daemon).pull("v1", &image).unwrap();
}

#[test]
fn a_body_that_is_no_manifest_is_a_502() {
    let registry = Registry::start();
    let daemon = nearpull(&registry).start();
    let too_large = format!(r#"{{"schemaVersion":2,"manifests":[]}}{}"#, " ".repeat(8 << 20));
    let too_deep =
        format!(r#"{{"schemaVersion":2,"manifests":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));

    for (media_type, body) in [
        ("text/html", "<html>Sign in to the hotel's network</html>"),
        (media::OCI_MANIFEST, ""),
        (media::OCI_MANIFEST, "[]"),
        (media::OCI_MANIFEST, r#"{"schemaVersion":2,"#),
        ("application/json", r#"{"errors":[{"code":"UNAVAILABLE"}]}"#),
        (media::OCI_INDEX, &too_large),
        (media::OCI_INDEX, &too_deep),
    ] {
        registry.push_manifest(APP, Some("v1"), &Manifest::new(media_type, body));
        assert_eq!(app(&daemon).manifest("v1").get().error().0, 502, "{:.40}", body);
    }
}
