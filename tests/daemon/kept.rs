//! Images that `[keep]` names outlive their deletion from the registry.

use nearpull_testkit::{Call, Daemon, Fault, Finish, Image, KIB, MIB, Registry, Setup, When, eventually};

use crate::{
    cluster::Cluster,
    commands::{command, json, started},
    scene::*,
};

const IMAGE: &str = "registry.test/team/app:v1";

/// Every request asks the registry, so no test waits for an earlier answer to lapse.
pub fn keeping(setup: Setup) -> Setup {
    setup
        .set("keep.images", ["registry.test/team/*"])
        .set("access.public_ttl", "1ms")
        .set("access.credential_ttl", "1ms")
}

#[test]
fn a_kept_image_is_served_after_its_tag_its_manifest_or_its_repository_is_deleted() {
    for (what, status) in [
        (When::manifests().naming("v1"), 404),
        (When::manifests(), 404),
        (When::any(), 404),
        (When::any(), 401),
    ] {
        let (registry, image) = (Registry::start(), Image::new(&[KIB]).multi_platform());
        for repository in [APP, "other/app"] {
            registry.push(repository, "v1", &image);
        }
        let mut daemon = keeping(nearpull(&registry)).start();
        warm_image(&daemon, &image);
        daemon.client(HOST, "other/app").pull("v1", &image).unwrap();
        registry.always(what, Fault::status(status));

        for _ in ["at once", "after a restart"] {
            app(&daemon).pull("v1", &image).unwrap();
            app(&daemon).pull(image.digest(), &image).unwrap();
            assert_eq!(app(&daemon).manifest("v1").head().cache_status(), STALE);
            daemon.client(HOST, "other/app").manifest("v1").get().assert_status(status);
            daemon = daemon.restart();
        }
    }
}

#[test]
fn the_log_the_metric_and_ls_say_that_the_registry_has_lost_it_until_it_is_back() {
    let (registry, image) = registry_with_image(&[KIB]);
    let daemon = started(&keeping(nearpull(&registry)));
    let says_deleted = || {
        let metrics = Call::new(daemon.address(), "/metrics").get().text();
        (
            metrics.contains("nearpull_kept_images_deleted 1\n"),
            json(&daemon, "ls")[0]["deleted_upstream"] == true,
        )
    };
    warm_image(&daemon, &image);
    assert_eq!(says_deleted(), (false, false));

    registry.always(When::any(), Fault::status(404));
    app(&daemon).pull("v1", &image).unwrap();
    daemon.wait_for_log("the registry no longer has this image");
    eventually("both say so", || says_deleted() == (true, true));

    registry.behave();
    app(&daemon).pull("v1", &image).unwrap();
    eventually("neither says so", || says_deleted() == (false, false));
}

#[test]
fn a_policy_block_is_final_and_stays_so_through_a_deletion_and_an_outage() {
    for status in [403, 412, 451] {
        let (registry, image) = registry_with_image(&[KIB]);
        let daemon = keeping(nearpull(&registry)).start();
        warm_image(&daemon, &image);
        let is_refused =
            || ["v1", image.digest()].iter().all(|it| app(&daemon).manifest(it).get().status != 200);

        registry.always(When::manifests(), Fault::status(status));
        app(&daemon).manifest("v1").get().assert_status(status);
        registry.behave();
        registry.always(When::any(), Fault::status(404));
        assert!(is_refused(), "{status}, then deleted");
        registry.stop();
        assert!(is_refused(), "{status}, then down");
    }
}

#[test]
fn warming_a_deleted_image_reports_it_too() {
    let (registry, image) = registry_with_image(&[KIB]);
    let daemon = started(&keeping(nearpull(&registry)));
    warm_image(&daemon, &image);
    registry.always(When::any(), Fault::status(404));

    assert!(command(&daemon.setup, &["warm", IMAGE]).finish().status.success());

    daemon.wait_for_log("the registry no longer has this image");
}

#[test]
fn a_new_node_gets_a_deleted_image_from_its_peer() {
    let ((registry, image), cluster) = (registry_with_image(&[64 * KIB]), Cluster::of(3));
    let mut nodes = cluster.start_with(&registry, |setup| keeping(setup).set("peers.tags_in_outage", true));
    warm_image(&nodes[0], &image);
    registry.always(When::any(), Fault::status(404));

    warm_image(&nodes[1], &image);
    // It outlives the one node that heard the registry, too.
    nodes[0].kill();
    app(&nodes[2]).pull("v1", &image).unwrap();
}

#[test]
fn a_kept_image_is_completed_and_is_evicted_last() {
    let (registry, kept) = registry_with_image(&[MIB, MIB]);
    let daemon = keeping(nearpull(&registry)).set("cache.max_size", "8MiB").start();

    app(&daemon).manifest("v1").get().assert_is(&kept.manifest.content);
    daemon.wait_until_stored(HOST, kept.blobs());

    let others = [(); 6].map(|()| Image::new(&[2 * MIB]));
    for other in &others {
        registry.push("other/app", "v1", other);
        daemon.client(HOST, "other/app").pull("v1", other).unwrap();
        daemon.wait_until_stored(HOST, other.blobs());
    }
    assert!(!daemon.blob_file(HOST, &others[0].layers[0]).exists());
    registry.stop();
    app(&daemon).pull("v1", &kept).unwrap();
}

#[test]
fn of_a_repository_that_turns_private_only_what_was_cached_while_it_was_public_stays_readable() {
    let registry = hub();
    let public = push_image(&registry, &[KIB]);
    let daemon = keeping(nearpull(&registry)).start();
    warm_image(&daemon, &public);
    let private = push_private_image(&registry);
    app(&daemon).pull("v1", &public).unwrap();
    app(&daemon).presenting(&registry.bearer(Some("alice"), APP)).pull("v1", &private).unwrap();

    app(&daemon).pull(public.digest(), &public).unwrap();
    for call in [app(&daemon).manifest("v1"), app(&daemon).manifest(private.digest())] {
        assert_ne!(call.get().body, private.manifest.content.bytes());
    }
    app(&daemon).blob(&private.layers[0]).get().assert_status(401);
}

#[test]
fn rm_everywhere_gets_rid_of_a_kept_image_and_names_the_nodes_that_it_missed() {
    let ((registry, image), cluster) = (registry_with_image(&[64 * KIB]), Cluster::of(3));
    let mut nodes = cluster.start_with(&registry, |setup| keeping(setup).set("peers.tags_in_outage", true));
    warm_image(&nodes[1], &image);
    app(&nodes[2]).pull(image.digest(), &image).unwrap();
    nodes[2].wait_until_stored(HOST, image.blobs());
    registry.always(When::any(), Fault::status(404));
    let remove = |node: &Daemon| command(&node.setup, &["rm", "--everywhere", IMAGE]).finish();

    let removed = remove(&nodes[0]);

    assert!(removed.status.success(), "{removed:?}");
    for node in &nodes {
        assert!(!node.blob_file(HOST, &image.layers[0]).exists());
        app(node).manifest("v1").get().assert_status(404);
        app(node).manifest(image.digest()).get().assert_status(404);
    }
    nodes[2].kill();
    let partly = remove(&nodes[0]);
    let said = String::from_utf8_lossy(&partly.stderr);
    assert!(!partly.status.success() && said.contains(&cluster.members()[2].to_string()), "{said}");
}
