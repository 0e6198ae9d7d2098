//! Several ranges in one request, as stargz, SOCI and zstd:chunked send them.

use std::time::Duration;

use nearpull_testkit::{Blob, Daemon, Fault, Gate, KIB, MIB, Registry, When};

use crate::scene::*;

const SIZE: u64 = 24 * MIB;

#[track_caller]
fn assert_serves_two_parts(daemon: &Daemon, blob: &Blob) {
    let ranges = [MIB..2 * MIB, SIZE - MIB..SIZE];
    let specs = ranges.clone().map(|range| format!("{}-{}", range.start, range.end - 1));

    let parts = app(daemon).blob(blob).range(&specs.join(",")).get().parts();

    assert_eq!(parts.len(), 2);
    for (((content_range, bytes), spec), range) in parts.into_iter().zip(specs).zip(ranges) {
        assert_eq!(content_range, format!("bytes {spec}/{SIZE}"));
        assert!(bytes == blob.slice(range), "wrong bytes for {spec}");
    }
}

#[test]
fn cold_they_pass_through_and_start_no_download_or_read_ahead() {
    let registry = Registry::with().multipart().start();
    let image = push_image(&registry, &[SIZE, MIB]);
    let daemon = nearpull(&registry).start();
    app(&daemon).manifest("v1").get().assert_status(200);

    assert_serves_two_parts(&daemon, &image.layers[0]);
    app(&daemon).blob(&image.layers[0]).range("5-9").get().assert_status(206);

    let sent = registry.wait_until_quiet(Duration::from_millis(500));
    assert!(sent <= 2 * MIB + 4 * KIB, "{sent} bytes");
    assert_eq!(registry.count(When::blob(&image.layers[1])), 0);
}

#[test]
fn warm_they_come_from_disk() {
    let (registry, blob) = registry_with_blob(SIZE);
    let daemon = nearpull(&registry).start();
    warm_blob(&daemon, &blob);
    registry.stop();

    assert_serves_two_parts(&daemon, &blob);

    let call = app(&daemon).blob(&blob);
    let parts = call.clone().range(&format!("0-0, {SIZE}-, -2")).get().parts();
    let bytes: Vec<_> = parts.into_iter().map(|(_, bytes)| bytes).collect();
    assert_eq!(bytes, [blob.slice(0..1), blob.slice(SIZE - 2..SIZE)], "a range past the end is left out");
    call.range(&format!("{SIZE}-,{}-", SIZE + 1)).get().assert_status(416);
}

#[test]
fn they_do_not_wait_for_a_download_that_is_far_behind_them() {
    let (registry, gate) = (Registry::with().multipart().start(), Gate::closed());
    let blob = push_blob(&registry, SIZE);
    registry.once(When::blobs(), Fault::HoldAt(KIB, gate.clone()));
    let daemon = nearpull(&registry).start();
    let _whole = app(&daemon).blob(&blob).open();

    let parts = app(&daemon).blob(&blob).range(&format!("{}-{},-10", SIZE - 100, SIZE - 91)).get().parts();

    let bytes: Vec<_> = parts.into_iter().map(|(_, bytes)| bytes).collect();
    assert_eq!(bytes, [blob.slice(SIZE - 100..SIZE - 90), blob.slice(SIZE - 10..SIZE)]);
}
