//! A registry that is slow, as opposed to one that is silent.

use std::time::Duration;

use nearpull_testkit::{Fault, KIB, MIB, Registry, Setup, When, in_parallel};

use crate::scene::*;

/// Leaves `answer_timeout` at its default of 20 s, which is not the same as setting it to that.
fn with_default_timeouts(registry: &Registry) -> Setup {
    nearpull(registry).unset("upstream.answer_timeout").unset("upstream.stall_timeout")
}

#[test]
fn a_range_that_trickles_is_raced() {
    let registry = Registry::with().connection_rate(4 * MIB).start();
    let blob = push_blob(&registry, 32 * MIB);
    let was_raced = spoil_a_later_range(&registry, KIB, Fault::TrickleAt);
    let daemon = with_ranges(&registry).start();

    warm_blob(&daemon, &blob);

    assert!(was_raced());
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
