//! Odd registries that real clients pull from: first direct, to show that they do, and then through nearpull.

use std::time::Duration;

use nearpull_testkit::{
    Auth, Fault, Image, KIB, Kind, MIB, Quirk, Registry, Reply, When,
    real::{Containerd, Sandbox, Skopeo},
};

use crate::{APP, HOST, IMAGE, containerd_behind, nearpull};

fn with_image(registry: Registry) -> (Registry, Image) {
    let image = Image::unpackable(&[3 * MIB, KIB]);
    registry.push(APP, "v1", &image);
    (registry, image)
}

#[track_caller]
fn assert_containerd_pulls(sandbox: &Sandbox, registry: &Registry, image: &Image, flags: &[&str]) {
    let direct = Containerd::start(sandbox);
    direct.route(HOST, None, &registry.url());
    direct.pull(IMAGE, flags).expect("direct");

    let daemon = nearpull(&registry.url()).start();
    containerd_behind(sandbox, &daemon).pull(IMAGE, flags).expect("through nearpull");
    daemon.wait_until_stored(HOST, image.blobs());
}

#[track_caller]
fn assert_skopeo_pulls(sandbox: &Sandbox, registry: &Registry, image: &Image) {
    let skopeo = Skopeo::new(sandbox);
    skopeo.pull(&format!("{}/{APP}:v1", registry.address()), image).expect("direct");

    let daemon = nearpull(&registry.url()).start();
    skopeo.pull(&format!("{}/{IMAGE}", daemon.address()), image).expect("through nearpull");
    daemon.wait_until_stored(HOST, image.blobs());
}

#[test]
fn containerd_follows_a_name_to_another_registrys_tokens() {
    let sandbox = Sandbox::enter();
    let (front, (back, image)) = (Registry::start(), with_image(Registry::with().auth(Auth::Bearer).start()));
    front.adopt(Quirk::RedirectsTo(back.url()));

    assert_containerd_pulls(&sandbox, &front, &image, &[]);
}

#[test]
fn skopeo_needs_no_manifest_head() {
    let sandbox = Sandbox::enter();
    let (registry, image) = with_image(Registry::start());
    registry.adopt(Quirk::NoManifestHead);

    assert_skopeo_pulls(&sandbox, &registry, &image);
}

#[test]
fn both_take_blobs_that_are_labelled_as_web_pages() {
    let sandbox = Sandbox::enter();
    let (registry, image) = with_image(Registry::start());
    registry.adopt(Quirk::HtmlBlobs);

    assert_containerd_pulls(&sandbox, &registry, &image, &[]);
    assert_skopeo_pulls(&sandbox, &registry, &image);
}

#[test]
fn both_need_no_ranges() {
    let sandbox = Sandbox::enter();
    let (registry, image) = with_image(Registry::start());
    registry.adopt(Quirk::RefusesRanges);

    assert_containerd_pulls(&sandbox, &registry, &image, &[]);
    assert_skopeo_pulls(&sandbox, &registry, &image);
}

#[test]
fn containerd_answers_a_challenge_whose_realm_is_unquoted() {
    let sandbox = Sandbox::enter();
    let (registry, image) = with_image(Registry::with().auth(Auth::Basic).start());
    registry.set_user("alice", "right");
    registry.make_private(APP, &["alice"]);
    registry.adopt(Quirk::UnquotedRealm);

    assert_containerd_pulls(&sandbox, &registry, &image, &["--user", "alice:right"]);
}

#[test]
fn skopeo_does_not_notice_that_every_manifest_head_is_forbidden() {
    let sandbox = Sandbox::enter();
    let (registry, image) = with_image(Registry::start());
    registry.always(When::manifests().method("HEAD"), Fault::reply(Reply::error(403, "DENIED")));
    assert_skopeo_pulls(&sandbox, &registry, &image);
}

#[test]
fn containerd_follows_a_redirect_that_is_not_escaped() {
    let sandbox = Sandbox::enter();
    let (registry, image) = with_image(Registry::with().cdn().start());
    let add_quotes = |_: &_, reply: Reply| {
        let location = reply.headers.get("location").unwrap().replace('?', "?disposition=\"<é>\"&");
        reply.header("location", location)
    };
    registry.always(When::kind(Kind::Blob), Fault::edit(add_quotes));
    assert_containerd_pulls(&sandbox, &registry, &image, &[]);
}

#[test]
fn containerd_waits_for_a_body_that_starts_late() {
    let sandbox = Sandbox::enter();
    let (registry, image) = with_image(Registry::start());
    registry.always(When::blob(&image.layers[0]), Fault::LateBody(Duration::from_secs(12)));
    assert_containerd_pulls(&sandbox, &registry, &image, &[]);
}
