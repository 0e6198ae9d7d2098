//! Redirects to CDNs and signed URLs.

use nearpull_testkit::{Fault, Gate, KIB, Kind, MIB, Reply, When};

use crate::scene::*;

#[test]
fn a_relative_redirect_keeps_the_token_and_one_to_another_origin_drops_it() {
    let registry = hub();
    let blob = push_blob(&registry, 100 * KIB);
    let relative = Fault::edit(|request, reply| match request.parameter("moved") {
        None if reply.status == 307 => {
            Reply::redirect(&format!("../blobs/{}?moved=1", request.path().rsplit('/').next().unwrap()))
                .status(302)
        }
        _ => reply,
    });
    registry.always(When::kind(Kind::Blob), relative);
    let daemon = nearpull(&registry).start();

    app(&daemon).blob(&blob).get().assert_is(&blob);

    assert!(registry.requests(When::blobs().naming("moved"))[0].authorization().is_some());
    for request in registry.requests(When::kind(Kind::Cdn)) {
        assert_eq!((request.authorization(), request.status), (None, 200), "the signed query must be exact");
    }
}

/// As registry.k8s.io does.
#[test]
fn manifests_and_tag_lists_may_be_redirected_too() {
    let ((front, _), (back, image)) = (registry_with_blob(0), registry_with_image(&[KIB]));
    let daemon = nearpull(&front).start();

    for status in [301, 302, 303, 307, 308] {
        let url = back.url();
        front.behave();
        front.always(
            When::any(),
            Fault::edit(move |to, _| Reply::redirect(&(url.clone() + &to.target)).status(status)),
        );
        app(&daemon).pull("v1", &image).unwrap();
        assert_eq!(app(&daemon).path("tags/list").get().json()["tags"][0], "v1");
    }
}

#[test]
fn a_redirect_that_leads_nowhere_is_a_502() {
    let (registry, blob) = registry_with_blob(KIB);
    let daemon = nearpull(&registry).start();

    for fault in [
        Fault::edit(|request, _| Reply::redirect(&request.target)),
        Fault::status(307),
        Fault::reply(Reply::redirect("ftp://127.0.0.1/blob")),
        Fault::reply(Reply::redirect("http://[")),
    ] {
        registry.forget();
        registry.always(When::blobs(), fault);
        assert_eq!(app(&daemon).blob(&blob).get().error().0, 502);
        assert!(registry.count(When::blobs()) < 60);
    }
}

#[test]
fn the_ranges_of_a_fill_reuse_the_signed_url() {
    let registry = distant_hub();
    let blob = push_blob(&registry, 16 * MIB);
    let daemon = with_ranges(&registry).start();

    warm_blob(&daemon, &blob);

    assert!(registry.count(When::kind(Kind::Cdn)) > 2);
    assert_eq!(
        registry.requests(When::kind(Kind::Blob)).iter().filter(|request| request.status == 307).count(),
        1
    );
}

#[test]
fn a_signed_url_and_a_token_that_expire_mid_blob_are_renewed() {
    let (registry, gate) = (hub(), Gate::closed());
    let blob = push_blob(&registry, 16 * MIB);
    registry.once(When::blobs(), Fault::HoldAt(KIB, gate.clone()));
    registry.once(When::blobs(), Fault::CutAt(2 * KIB));
    let daemon = nearpull(&registry).start();
    let response = app(&daemon).blob(&blob).open();

    registry.expire_signed_urls();
    registry.expire_tokens();
    gate.open();

    response.verify(&blob).unwrap();
    assert_eq!(registry.bytes_sent(), blob.size());
}

/// ECR Public refuses HEAD at the registry, and GHCR's signed URLs refuse it at the CDN.
#[test]
fn nothing_depends_on_a_blob_head_upstream() {
    let registry = hub();
    let blob = push_blob(&registry, MIB);
    registry.if_asked(When::blobs().method("HEAD"), Fault::status(401));
    let daemon = nearpull(&registry).start();

    assert_eq!(app(&daemon).blob(&blob).head().assert_status(200).header("content-length"), MIB.to_string());
    app(&daemon).blob(&blob).get().assert_is(&blob);
}

#[test]
fn a_cdn_that_refuses_does_not_make_a_repository_private() {
    let registry = hub();
    let (image, refused) = (push_image(&registry, &[KIB]), push_blob(&registry, KIB));
    let daemon = nearpull(&registry).start();
    warm_image(&daemon, &image);
    registry.always(When::kind(Kind::Cdn), Fault::status(403));

    assert_eq!(app(&daemon).blob(&refused).get().error().0, 502);

    registry.stop();
    app(&daemon).pull(image.digest(), &image).unwrap();
}
