//! A shared mirror is tried before the registry, and is trusted with nothing.

use nearpull_testkit::{Authority, Fault, Image, KIB, MIB, Port, Registry, When};

use crate::scene::*;

const FROM_MIRROR: &str = "nearpull; fwd=miss; stored; detail=mirror";
const SHORT_TIMEOUT: &str = "timeout = '1s'";

fn mirror_of(image: &Image) -> Registry {
    let mirror = Registry::start();
    mirror.push(APP, "v1", image);
    mirror
}

#[test]
fn bytes_come_from_the_mirror_and_tags_from_the_registry() {
    let (registry, image) = registry_with_image(&[6 * MIB, KIB]);
    let mirror = mirror_of(&image);
    mirror.push(APP, "v1", &Image::new(&[KIB]));
    let daemon = with_mirror(nearpull(&registry), &mirror.url(), "").start();

    assert_eq!(app(&daemon).blob(&image.config).get().cache_status(), FROM_MIRROR);
    app(&daemon).pull("v1", &image).unwrap();

    assert_eq!(mirror.bytes_sent(), image.size());
    assert!(registry.bytes_sent() <= 3, "a byte a blob shows that the repository has it");
    assert_eq!(registry.count(When::manifests().method("GET")), 0);
    assert_eq!(mirror.count(When::manifests().naming("/v1")), 0);
}

#[test]
fn a_mirror_for_all_registries_takes_a_prefix_ns_headers_tokens_and_a_ca() {
    let ((registry, image), authority) = (registry_with_image(&[KIB]), Authority::generate());
    let mirror = Registry::with().auth(nearpull_testkit::Auth::Bearer).tls(&authority).start();
    mirror.push(&format!("proxy/{APP}"), "v1", &image);
    let entry = format!(
        "[[upstream.mirror]]\nurl = \"{}/proxy\"\nns = true\ntimeout = {NEVER:?}\nheaders = {{ X-Token = \"t\" }}\nca_files = [{:?}]",
        mirror.url(),
        authority.file(),
    );
    let daemon = nearpull(&registry).tables(&entry).start();

    app(&daemon).pull("v1", &image).unwrap();

    assert_eq!(mirror.bytes_sent(), image.size());
    for request in mirror.requests(When::blobs()) {
        assert_eq!(
            (request.parameter("ns").as_deref(), request.headers.get("x-token")),
            (Some(HOST), Some("t"))
        );
    }
    assert!(registry.requests(When::any()).iter().all(|request| request.headers.get("x-token").is_none()));
}

#[test]
fn a_mirror_gets_no_credential_and_opens_no_private_image() {
    for resolve in [false, true] {
        let registry = hub();
        let image = push_private_image(&registry);
        let mirror = if resolve { Registry::start() } else { mirror_of(&image) };
        let setup = with_node_login(nearpull(&registry));
        let daemon = with_mirror(setup, &mirror.url(), &format!("resolve = {resolve}")).start();

        for _ in ["cold", "warm"] {
            for call in [app(&daemon).manifest(image.digest()), app(&daemon).blob(&image.config)] {
                call.get().assert_status(401);
            }
            app_as(&daemon, "alice").pull("v1", &image).unwrap();
        }

        assert!(mirror.requests(When::any()).iter().all(|request| request.authorization().is_none()));
    }
}

#[test]
fn a_mirror_does_not_vouch_for_a_blob_that_the_repository_lacks() {
    let (registry, image) = registry_with_image(&[KIB]);
    let mirror = mirror_of(&image);
    let foreign = push_blob(&mirror, KIB);
    let daemon = with_mirror(nearpull(&registry), &mirror.url(), "").start();
    app(&daemon).pull("v1", &image).unwrap();

    app(&daemon).blob(&foreign).get().assert_status(404);
}

#[test]
fn with_resolve_it_stands_in_for_the_registry() {
    let (registry, image) = registry_with_image(&[KIB]);
    let mirror = mirror_of(&image);
    let only_upstream = Image::new(&[KIB]);
    registry.push(APP, "v2", &only_upstream);
    let daemon = with_mirror(nearpull(&registry), &mirror.url(), "resolve = true").start();

    app(&daemon).pull("v1", &image).unwrap();
    assert_eq!(registry.count(When::any()), 0);

    app(&daemon).pull("v2", &only_upstream).unwrap();
}

#[test]
fn a_mirror_that_misses_or_refuses_costs_no_pull() {
    for status in [404, 401, 403, 429, 200] {
        let ((registry, image), mirror) = (registry_with_image(&[KIB, KIB]), Registry::start());
        mirror.always(When::any(), Fault::status(status));
        let daemon = with_mirror(nearpull(&registry), &mirror.url(), "").start();

        app(&daemon).pull("v1", &image).unwrap_or_else(|error| panic!("{status}: {error}"));
    }
}

#[test]
fn a_mirror_that_fails_or_hangs_is_skipped_for_a_while() {
    for fault in [Fault::status(500), Fault::Close, Fault::Hang] {
        let ((registry, image), mirror) = (registry_with_image(&[KIB; 20]), Registry::start());
        mirror.always(When::any(), fault);
        let daemon = with_mirror(nearpull(&registry), &mirror.url(), SHORT_TIMEOUT).start();

        app(&daemon).pull("v1", &image).unwrap();

        assert!((1..10).contains(&mirror.count(When::any())), "{} requests", mirror.count(When::any()));
    }
}

#[test]
fn mirrors_that_cannot_be_reached_give_way_to_the_next() {
    let (registry, image) = registry_with_image(&[KIB]);
    let (closed, mut firewalled, mirror) = (Port::reserve(), Port::reserve(), mirror_of(&image));
    firewalled.black_hole();
    let entries = [(closed.url(), ""), (firewalled.url(), SHORT_TIMEOUT), (mirror.url(), "")];
    let daemon =
        entries.iter().fold(nearpull(&registry), |setup, (url, more)| with_mirror(setup, url, more)).start();

    app(&daemon).pull("v1", &image).unwrap();

    assert_eq!(mirror.bytes_sent(), image.size());
}

#[test]
fn a_fill_goes_on_from_the_registry_inside_the_same_response() {
    for fault in [Fault::CutAt(3 * MIB), Fault::StallAt(3 * MIB)] {
        let ((registry, blob), mirror) = (registry_with_blob(4 * MIB), Registry::start());
        mirror.push_blob(APP, &blob);
        mirror.always(When::blobs(), fault);
        let daemon = with_mirror(nearpull(&registry), &mirror.url(), "timeout = '5s'").start();

        warm_blob(&daemon, &blob);

        assert!((1..blob.size()).contains(&registry.bytes_sent()), "{} bytes", registry.bytes_sent());
    }
}

#[test]
fn a_digest_that_a_mirror_spoiled_next_comes_from_the_registry_alone() {
    let (registry, image) = registry_with_image(&[4 * MIB]);
    let (mirror, layer) = (mirror_of(&image), &image.layers[0]);
    mirror.always(When::blobs(), Fault::FlipAt(MIB));
    let daemon = with_mirror(nearpull(&registry), &mirror.url(), "").start();

    assert!(app(&daemon).blob(layer).try_send("GET").is_err());

    mirror.forget();
    warm_blob(&daemon, layer);
    assert_eq!(mirror.count(When::blob(layer)), 0);
}

#[test]
fn a_spoiled_manifest_from_a_mirror_is_replaced_unseen() {
    let (registry, image) = registry_with_image(&[KIB]);
    let mirror = mirror_of(&image);
    mirror.always(When::manifests(), Fault::FlipAt(30));
    let daemon = with_mirror(nearpull(&registry), &mirror.url(), "").start();

    app(&daemon).pull("v1", &image).unwrap();
}
