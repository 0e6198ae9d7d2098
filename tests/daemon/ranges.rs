//! A range gives the same answer cold, mid-fill and warm.

use std::ops::Range;

use nearpull_testkit::{Answer, Blob, Daemon, Fault, Gate, MIB, When};

use crate::scene::*;

const SIZE: u64 = 3 * MIB;

/// Each with the bytes that it selects, if any.
fn ranges() -> Vec<(String, Option<Range<u64>>)> {
    vec![
        ("0-0".into(), Some(0..1)),
        ("10-19".into(), Some(10..20)),
        (format!("{}-{}", MIB - 5, 2 * MIB), Some(MIB - 5..2 * MIB + 1)),
        ("1-".into(), Some(1..SIZE)),
        (format!("{}-", SIZE - 1), Some(SIZE - 1..SIZE)),
        (format!("{}-{}", SIZE - 10, SIZE + 10), Some(SIZE - 10..SIZE)),
        ("-100".into(), Some(SIZE - 100..SIZE)),
        (format!("{SIZE}-"), None),
        (format!("{}-{}", SIZE + 1, SIZE + 2), None),
        ("-0".into(), None),
    ]
}

#[track_caller]
fn assert_selects(answer: &Answer, blob: &Blob, spec: &str, selected: Option<Range<u64>>) {
    let (status, content_range) = match &selected {
        Some(range) => (206, format!("bytes {}-{}/{SIZE}", range.start, range.end - 1)),
        None => (416, format!("bytes */{SIZE}")),
    };
    assert_eq!(
        (answer.status, answer.header("content-range")),
        (status, &*content_range),
        "{spec}: {answer:?}"
    );
    assert!(selected.is_none_or(|range| answer.body == blob.slice(range)), "{spec}: {answer:?}");
}

fn check_every_range(daemon: &Daemon, blob: &Blob) {
    for (spec, selected) in ranges() {
        assert_selects(&app(daemon).blob(blob).range(&spec).get(), blob, &spec, selected);
    }
}

#[test]
fn cold_ranges_pass_through_and_are_never_stored() {
    for honours_ranges in [true, false] {
        let (registry, blob) = registry_with_blob(SIZE);
        if !honours_ranges {
            registry.always(When::blobs(), Fault::IgnoreRange);
        }
        let daemon = nearpull(&registry).start();

        check_every_range(&daemon, &blob);

        assert_eq!(app(&daemon).blob(&blob).range("5-9").get().cache_status(), PASSED);
        assert_eq!(app(&daemon).blob(&blob).get().assert_is(&blob).cache_status(), STORED);
    }
}

#[test]
fn ranges_follow_a_running_fill() {
    for honours_ranges in [true, false] {
        let ((registry, blob), gate) = (registry_with_blob(SIZE), Gate::closed());
        if !honours_ranges {
            registry.always(When::blobs(), Fault::IgnoreRange);
        }
        registry.always(When::blobs(), Fault::HoldAt(MIB, gate.clone()));
        let daemon = nearpull(&registry).start();
        let mut whole = app(&daemon).blob(&blob).open();
        whole.verify_to(&blob, MIB / 2).unwrap();
        assert_eq!(app(&daemon).blob(&blob).range("5-9").get().cache_status(), COLLAPSED);

        let pending = ranges()
            .into_iter()
            .map(|(spec, selected)| (app(&daemon).blob(&blob).range(&spec).open(), spec, selected));
        let pending: Vec<_> = pending.collect();
        gate.open();

        for (response, spec, selected) in pending {
            assert_selects(&response.answer().unwrap(), &blob, &spec, selected);
        }
        whole.verify(&blob).unwrap();
    }
}

#[test]
fn warm_ranges_need_no_registry() {
    let (registry, blob) = registry_with_blob(SIZE);
    let daemon = nearpull(&registry).start();
    warm_blob(&daemon, &blob);
    registry.stop();

    check_every_range(&daemon, &blob);
}

/// A 206 would start containerd's chunked fetch, which cannot fall back.
#[test]
fn the_range_from_zero_is_a_whole_blob_and_fills_the_cache() {
    let (registry, image) = registry_with_image(&[SIZE]);
    let (daemon, blob) = (nearpull(&registry).start(), &image.layers[0]);

    app(&daemon).manifest(image.digest()).range("0-").get().assert_is(&image.manifest.content);
    assert_eq!(app(&daemon).blob(blob).range("0-").get().assert_is(blob).cache_status(), STORED);
    daemon.wait_until_stored(HOST, [blob]);
    assert_eq!(app(&daemon).blob(blob).range("0-").get().assert_is(blob).cache_status(), HIT);
}

#[test]
fn a_malformed_range_gets_the_whole_blob() {
    let (registry, blob) = registry_with_blob(SIZE);
    let daemon = nearpull(&registry).start();

    for header in ["bytes=9-0", "bytes=a-b", "lines=1-2", "bytes=0-9,x"] {
        app(&daemon).blob(&blob).header("range", header).get().assert_is(&blob);
    }
}

#[test]
fn a_range_far_ahead_of_a_fill_does_not_wait_for_it() {
    let ((registry, blob), gate) = (registry_with_blob(256 * MIB), Gate::closed());
    let (held, tail) = (Fault::HoldAt(MIB, gate.clone()), blob.size() - 100);
    let all_but_the_tail = Fault::choose(move |_, reply| (reply.range.start < tail).then(|| held.clone()));
    registry.always(When::blobs(), all_but_the_tail);
    let daemon = nearpull(&registry).start();
    let _whole = app(&daemon).blob(&blob).open();
    gate.wait_for(1);

    let answer = app(&daemon).blob(&blob).range("-100").get();

    assert!(answer.assert_status(206).body == blob.slice(tail..blob.size()));
}
