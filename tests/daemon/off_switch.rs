//! The proxy's side of the off switch, which is all there is where the platform owns the runtime's config.

use nearpull_testkit::{Client, Daemon, Fault, Gate, KIB, MIB, When, eventually};

use crate::scene::*;

fn set_bypass(daemon: &Daemon, on: bool) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let admin = nearpull_admin::Client::new(daemon.setup.cache_dir());
    eventually("the admin socket takes the switch", || runtime.block_on(admin.set_bypass(on)).is_ok());
}

#[test]
fn pulls_get_404_across_a_restart_until_it_is_switched_back() {
    let (registry, image) = registry_with_image(&[KIB]);
    let daemon = nearpull(&registry).start();
    warm_image(&daemon, &image);
    set_bypass(&daemon, true);
    let daemon = daemon.restart();
    app(&daemon).manifest("v1").get().assert_status(404);
    app(&daemon).blob(&image.layers[0]).get().assert_status(404);

    set_bypass(&daemon, false);
    registry.forget();
    app(&daemon).pull("v1", &image).unwrap();
    assert_eq!(registry.count(When::blobs()), 0);
}

#[test]
fn a_running_transfer_finishes() {
    let ((registry, blob), gate) = (registry_with_blob(2 * MIB), Gate::closed());
    registry.always(When::blobs(), Fault::HoldAt(MIB, gate.clone()));
    let daemon = nearpull(&registry).start();
    let response = app(&daemon).blob(&blob).open();
    set_bypass(&daemon, true);
    gate.open();
    response.verify(&blob).unwrap();
}

#[test]
fn what_has_no_fallback_is_still_served() {
    let (registry, image) = registry_with_image(&[KIB]);
    let daemon = nearpull(&registry).start();
    set_bypass(&daemon, true);
    let by_prefix = || Client::new(daemon.address(), &format!("{HOST}/{APP}"));
    // CRI-O falls back from a manifest, but not from a blob.
    by_prefix().manifest("v1").get().assert_status(404);
    by_prefix().blob(&image.layers[0]).get().assert_is(&image.layers[0]);
    // An image name that points at nearpull, with the runtime's mirror entry and without it.
    let own = format!("localhost:{}", daemon.address().port());
    by_prefix().ns(&own).pull("v1", &image).unwrap();
    by_prefix().manifest("v1").header("host", &own).get().assert_status(200);
}

#[test]
fn a_registry_that_goes_direct_gets_404_and_is_never_asked() {
    let (registry, image) = registry_with_image(&[KIB]);
    let daemon = nearpull(&registry).registry("other.test", &registry).set("runtime.direct", [HOST]).start();
    app(&daemon).manifest("v1").get().assert_status(404);
    assert_eq!(registry.count(When::any()), 0);
    daemon.client("other.test", APP).pull("v1", &image).unwrap();
}
