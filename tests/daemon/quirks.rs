//! Whatever containerd or skopeo pulls from an odd registry is pulled, and cached, through nearpull.

use nearpull_testkit::{
    Auth, Daemon, Fault, Image, KIB, MIB, Quirk, Registry, Reply, Runtime, Setup, When, basic, eventually,
};

use crate::scene::*;

/// Pulls as both runtimes do, and then again with the registry down.
#[track_caller]
fn assert_pulled_and_cached(daemon: &Daemon, registry: &Registry, image: &Image) {
    for runtime in [Runtime::Crio, Runtime::Containerd] {
        app(daemon).pull_like(runtime, image).run("v1").unwrap();
    }
    daemon.wait_until_stored(HOST, image.blobs());
    registry.stop();
    app(daemon).pull("v1", image).unwrap();
}

fn sharing_the_nodes_login(registry: &Registry) -> Setup {
    with_node_login(nearpull(registry)).set_for(HOST, "share_private", true)
}

#[test]
fn a_name_that_redirects_to_a_registry_with_tokens_is_followed() {
    let (front, back) = (Registry::start(), hub());
    let image = push_image(&back, &[3 * MIB, KIB]);
    front.adopt(Quirk::RedirectsTo(back.url()));

    assert_pulled_and_cached(&nearpull(&front).start(), &front, &image);
}

#[test]
fn no_credential_follows_such_a_redirect() {
    let (front, back) = (Registry::start(), hub());
    let (private, public) = (push_private_image(&back), Image::new(&[KIB]));
    back.push("public", "v1", &public);
    front.adopt(Quirk::RedirectsTo(back.url()));
    let daemon = sharing_the_nodes_login(&front).start();
    let alice = basic("alice", &password("alice"));

    daemon.client(HOST, "public").presenting(&alice).manifest("v1").get().assert_is(&public.manifest.content);
    for caller in [app(&daemon), app(&daemon).presenting(&alice)] {
        assert_ne!(caller.manifest(private.digest()).get().status, 200);
    }

    for request in back.requests(When::any()) {
        let is_anonymous =
            request.authorization().is_none_or(|it| it.starts_with("Bearer secret-token-anonymous"));
        assert!(is_anonymous && request.user.is_none(), "{request:?}");
    }
}

#[test]
fn a_manifest_whose_head_is_404_is_fetched_by_get() {
    let (registry, image) = (Registry::start(), Image::new(&[KIB]).multi_platform());
    registry.push(APP, "v1", &image);
    registry.adopt(Quirk::NoManifestHead);
    let daemon = nearpull(&registry).start();
    app(&daemon).manifest("absent").get().assert_status(404);
    app(&daemon).manifest(image.foreign[0].digest()).get().assert_is(&image.foreign[0].manifest.content);

    assert_pulled_and_cached(&daemon, &registry, &image);
}

#[test]
fn a_blob_with_the_right_digest_may_be_labelled_as_a_web_page() {
    for registry in [Registry::start(), hub()] {
        let image = push_image(&registry, &[3 * MIB, KIB]);
        registry.adopt(Quirk::HtmlBlobs);

        assert_pulled_and_cached(&nearpull(&registry).start(), &registry, &image);
    }
}

#[test]
fn a_registry_may_refuse_every_range() {
    let registry = Registry::with().connection_rate(8 * MIB).start();
    let image = push_image(&registry, &[12 * MIB, KIB]);
    registry.push("team/other", "v1", &image);
    registry.adopt(Quirk::RefusesRanges);
    let daemon = with_ranges(&registry).start();
    app(&daemon).pull("v1", &image).unwrap();

    // The blobs are cached by now, and the registry is asked only whether this repository has them too.
    daemon.client(HOST, "team/other").pull("v1", &image).unwrap();

    assert_pulled_and_cached(&daemon, &registry, &image);
}

#[test]
fn a_challenge_may_leave_its_realm_unquoted() {
    let registry = Registry::with().auth(Auth::Basic).start();
    let image = push_private_image(&registry);
    registry.adopt(Quirk::UnquotedRealm);

    app_as(&nearpull(&registry).start(), "alice").pull("v1", &image).unwrap();
    let daemon = sharing_the_nodes_login(&registry).start();
    app(&daemon).pull("v1", &image).unwrap();
    daemon.wait_until_stored(HOST, image.blobs());
}

#[test]
fn a_registry_that_hides_private_images_behind_404_is_shown_the_login() {
    for (auth, quirk) in [
        (Auth::Basic, Quirk::NeverChallenges),
        (Auth::Basic, Quirk::ChallengesOnlyAtRoot),
        (Auth::Bearer, Quirk::ChallengesOnlyAtRoot),
    ] {
        let (registry, case) = (Registry::with().auth(auth).start(), format!("{auth:?}, {quirk:?}"));
        let image = push_private_image(&registry);
        registry.adopt(quirk);
        let credential = match auth {
            Auth::Bearer => registry.bearer(Some("alice"), APP),
            _ => basic("alice", &password("alice")),
        };

        let daemon = nearpull(&registry).start();
        let alice = app(&daemon).presenting(&credential);
        alice.pull("v1", &image).unwrap_or_else(|error| panic!("a caller's login, {case}: {error}"));
        daemon.wait_until_stored(HOST, image.blobs());
        assert!(matches!(app(&daemon).blob(&image.config).get().status, 401 | 404), "{case}");

        let daemon = sharing_the_nodes_login(&registry).start();
        app(&daemon).pull("v1", &image).unwrap_or_else(|error| panic!("the node's login, {case}: {error}"));
        daemon.wait_until_stored(HOST, image.blobs());
        app(&daemon).manifest("absent").get().assert_status(404);
    }
}

#[test]
fn a_repository_that_goes_behind_404_stops_being_served() {
    let registry = Registry::with().auth(Auth::Basic).start();
    let image = push_image(&registry, &[KIB]);
    registry.adopt(Quirk::NeverChallenges);
    let daemon = nearpull(&registry).set("access.public_ttl", "200ms").start();
    warm_image(&daemon, &image);

    registry.make_private(APP, &[]);

    for call in [app(&daemon).manifest(image.digest()), app(&daemon).blob(&image.layers[0])] {
        eventually("its TTL has passed", || call.get().status == 404);
    }
}

#[test]
fn a_user_agent_can_be_set_and_is_no_login() {
    let registry = hub();
    let image = push_image(&registry, &[KIB]);
    registry.adopt(Quirk::WantsUserAgent("containerd/"));
    let daemon = nearpull(&registry).set_for(HOST, "headers.User-Agent", "containerd/2.1").start();

    assert_pulled_and_cached(&daemon, &registry, &image);

    assert!(
        registry.requests(When::any()).iter().all(|it| it.headers.all("user-agent") == ["containerd/2.1"])
    );
}

/// ECR answers 403 to a valid login that the repository's policy leaves out.
#[test]
fn a_403_for_one_repository_does_not_pause_the_nodes_login_for_the_others() {
    let registry = Registry::with().auth(Auth::Basic).start();
    let image = push_private_image(&registry);
    registry.push("team/denied", "v1", &image);
    registry.make_private("team/denied", &["alice"]);
    let daemon = sharing_the_nodes_login(&registry).start();

    for _ in 0..3 {
        assert!(matches!(daemon.client(HOST, "team/denied").manifest("v1").get().status, 401 | 403));
    }

    app(&daemon).pull("v1", &image).unwrap();
}

/// Harbor blocks an image that fails its vulnerability policy, and goes on serving the rest of the repository.
#[test]
fn a_manifest_that_the_registry_blocks_is_refused_within_public_ttl() {
    let (registry, allowed) = registry_with_image(&[KIB]);
    let blocked = Image::new(&[KIB]);
    registry.push(APP, "blocked", &blocked);
    let daemon = nearpull(&registry).set("access.public_ttl", "1s").start();
    app(&daemon).pull("blocked", &blocked).unwrap();
    warm_image(&daemon, &allowed);
    let policy = Fault::reply(Reply::error(412, "PROJECTPOLICYVIOLATION"));
    registry.always(When::manifests().naming(blocked.digest()), policy);

    eventually("its TTL has passed", || {
        // This shows once more that the repository is public.
        app(&daemon).pull("v1", &allowed).unwrap();
        app(&daemon).manifest(blocked.digest()).head().status == 412
    });

    for method in ["HEAD", "GET", "GET"] {
        let answer = app(&daemon).manifest(blocked.digest()).send(method);
        assert!(matches!(answer.status, 403 | 412), "{answer:?}");
    }
    registry.stop();
    assert_ne!(app(&daemon).manifest(blocked.digest()).get().status, 200);
    app(&daemon).pull("v1", &allowed).unwrap();
}
