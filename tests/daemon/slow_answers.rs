//! A registry that is slow, as opposed to one that is silent.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use nearpull_testkit::{Fault, KIB, MIB, Registry, Reply, Setup, When, in_parallel};

use crate::scene::*;

/// Leaves `answer_timeout` at its default of 20 s, which is not the same as setting it to that.
fn with_default_timeouts(registry: &Registry) -> Setup {
    nearpull(registry).unset("upstream.answer_timeout").unset("upstream.stall_timeout")
}

#[test]
fn a_range_that_trickles_is_raced() {
    let registry = Registry::with().connection_rate(4 * MIB).start();
    let blob = push_blob(&registry, 32 * MIB);
    let later_ranges = Arc::new(Mutex::new(Vec::new()));
    let ranges = later_ranges.clone();
    let trickle_the_first = move |_: &_, reply: &Reply| {
        let mut ranges = ranges.lock().unwrap();
        ranges.extend((reply.range.start > 0).then(|| reply.range.clone()));
        (ranges[..] == [reply.range.clone()]).then(|| Fault::TrickleAt(reply.range.start + KIB))
    };
    registry.always(When::blobs(), Fault::choose(trickle_the_first));
    let daemon = with_ranges(&registry).start();

    warm_blob(&daemon, &blob);

    let ranges = later_ranges.lock().unwrap();
    let never_sent = ranges[0].start + 64 * KIB;
    assert!(ranges[1..].iter().any(|it| it.contains(&never_sent)), "{ranges:?}");
}

/// The three cases share a test because each sits out the default timeout.
#[test]
fn layers_are_waited_for_once_the_registry_has_answered_and_only_then() {
    let as_from_a_cold_pull_through_cache = || {
        let (registry, image) = registry_with_image(&[KIB]);
        registry.always(When::blob(&image.layers[0]), Fault::Delay(Duration::from_secs(22)));
        app(&with_default_timeouts(&registry).start()).pull("v1", &image).unwrap();
    };
    let a_second_request_overtakes_one_that_hangs = || {
        let (registry, image) = registry_with_image(&[KIB]);
        registry.once(When::blob(&image.layers[0]), Fault::Hang);
        app(&with_default_timeouts(&registry).start()).pull("v1", &image).unwrap();
    };
    let a_silent_registry_is_a_504 = || {
        let (registry, blob) = registry_with_blob(KIB);
        registry.always(When::any(), Fault::Hang);
        assert_eq!(app(&with_default_timeouts(&registry).start()).blob(&blob).get().error().0, 504);
    };
    let cases: [&(dyn Fn() + Sync); 3] = [
        &as_from_a_cold_pull_through_cache,
        &a_second_request_overtakes_one_that_hangs,
        &a_silent_registry_is_a_504,
    ];
    in_parallel(cases.len(), |index| cases[index]());
}

#[test]
fn an_answer_timeout_that_the_operator_set_holds_for_layers_too() {
    let (registry, image) = registry_with_image(&[KIB]);
    registry.always(When::blob(&image.layers[0]), Fault::Hang);
    let daemon = with_ranges(&registry).set("upstream.answer_timeout", "3s").start();
    app(&daemon).manifest("v1").get().assert_status(200);

    assert_eq!(app(&daemon).blob(&image.layers[0]).get().error().0, 504);
}
