//! Asking for one layer fetches the later ones.

use nearpull_testkit::{Fault, Image, KIB, Kind, MIB, Registry, When};

use crate::scene::*;

#[test]
fn the_layers_after_the_one_asked_for_are_fetched_and_no_others() {
    let (registry, image) = (hub(), Image::new(&[KIB, KIB, MIB, KIB, 3 * MIB]).multi_platform());
    registry.push(APP, "v1", &image);
    let daemon = nearpull(&registry).start();
    for reference in ["v1", image.foreign[0].digest(), image.manifest.digest()] {
        app(&daemon).manifest(reference).get().assert_status(200);
    }

    warm_blob(&daemon, &image.layers[1]);

    daemon.wait_until_stored(HOST, &image.layers[2..]);
    assert_eq!(registry.bytes_sent(), image.layers[1..].iter().map(|layer| layer.size()).sum::<u64>());
}

#[test]
fn a_tool_that_inspects_an_image_triggers_no_download() {
    let (registry, image) = registry_with_image(&[KIB, KIB]);
    let mut daemon = nearpull(&registry).start();

    app(&daemon).manifest("v1").get().assert_status(200);
    warm_blob(&daemon, &image.config);
    app(&daemon).blob(&image.layers[0]).head().assert_status(200);
    daemon.stop();

    assert_eq!(registry.count(When::blob(&image.layers[1])), 0);
    assert!(registry.bytes_sent() <= image.config.size() + 1);
}

#[test]
fn it_can_be_turned_off() {
    let (registry, image) = registry_with_image(&[KIB, KIB]);
    let mut daemon = nearpull(&registry).set("cache.read_ahead", false).start();

    app(&daemon).manifest("v1").get().assert_status(200);
    warm_blob(&daemon, &image.layers[0]);
    daemon.stop();

    assert_eq!(registry.count(When::blob(&image.layers[1])), 0);
}

#[test]
fn it_skips_what_the_disk_has_no_room_for() {
    let (registry, image) = registry_with_image(&[KIB, 20 * MIB, KIB]);
    let daemon = nearpull(&registry).set("cache.max_size", "10MiB").start();

    app(&daemon).manifest("v1").get().assert_status(200);
    warm_blob(&daemon, &image.layers[0]);

    daemon.wait_until_stored(HOST, [&image.layers[2]]);
    assert_eq!(registry.count(When::blob(&image.layers[1])), 0);
}

#[test]
fn demand_does_not_queue_behind_it() {
    let (registry, image) = registry_with_image(&[KIB; 12]);
    let (other, last) = (push_blob(&registry, 8 * MIB), &image.layers[11]);
    for layer in &image.layers[1..11] {
        registry.if_asked(When::blob(layer), Fault::Hang);
    }
    let daemon = nearpull(&registry).set("upstream.connections", 2).set("limits.fills", 8).start();
    app(&daemon).manifest("v1").get().assert_status(200);
    warm_blob(&daemon, &image.layers[0]);
    registry.wait_for(When::blob(&image.layers[1]));

    warm_blob(&daemon, &other);
    warm_blob(&daemon, last);
}

#[test]
fn a_layer_that_failed_ahead_of_time_is_tried_again_on_demand() {
    let (registry, image) = registry_with_image(&[KIB, KIB, KIB]);
    registry.once(When::blob(&image.layers[1]), Fault::status(404));
    let mut daemon = nearpull(&registry).set("upstream.connections", 1).start();
    app(&daemon).manifest("v1").get().assert_status(200);
    warm_blob(&daemon, &image.layers[0]);
    registry.wait_for(When::blob(&image.layers[1]));
    daemon.wait_until_stored(HOST, [&image.layers[2]]);

    nearpull_testkit::eventually("the layer is served", || {
        app(&daemon).blob(&image.layers[1]).get().status == 200
    });
    assert!(daemon.is_running());
}

#[test]
fn a_private_image_is_read_ahead_with_the_callers_token() {
    let registry = Registry::with().auth(nearpull_testkit::Auth::Bearer).start();
    push_private_image(&registry);
    let image = push_image(&registry, &[KIB, KIB, KIB]);
    let daemon = nearpull(&registry).start();
    let alice = app(&daemon).presenting(&registry.bearer(Some("alice"), APP));

    alice.manifest("v1").get().assert_status(200);
    alice.blob(&image.layers[0]).get().assert_status(200);

    daemon.wait_until_stored(HOST, &image.layers);
    let served = registry.requests(When::kind(Kind::Blob)).into_iter().filter(|request| request.status < 300);
    assert!(served.into_iter().all(|request| request.user.as_deref() == Some("alice")));
    app(&daemon).blob(&image.layers[2]).get().assert_status(401);
}
