//! While a registry gives no answer, a new node takes its last ones from a peer.

use std::fs;

use nearpull_testkit::{Daemon, Fault, Image, KIB, Reply, Setup, When, eventually};
use serde_json::Value;

use crate::{
    cluster::{Cluster, wait_for_peers},
    scene::*,
};

fn with_tags(setup: Setup) -> Setup {
    setup.set("peers.tags_in_outage", true)
}

/// Stops a node, changes its records of one kind, and starts it again.
fn edit_records(nodes: &mut [Daemon], index: usize, kind: &str, edit: impl Fn(&mut Value)) {
    assert!(nodes[index].stop().success());
    let files = nodes[index].files(&format!("v1/{kind}"));
    assert!(!files.is_empty());
    for file in files {
        let mut record = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        edit(&mut record);
        fs::write(file, record.to_string()).unwrap();
    }
    nodes[index] = nodes[index].setup.start();
    nodes.iter().for_each(|node| wait_for_peers(node, nodes.len()));
}

#[test]
fn a_new_node_pulls_by_digest_however_the_registry_fails_and_by_tag_only_when_asked_to() {
    let throttled = Fault::reply(Reply::error(429, "TOOMANYREQUESTS").header("retry-after", 3600));
    for fault in [Some(throttled), Some(Fault::status(503)), Some(Fault::Hang), None] {
        let (registry, image, cluster) =
            (hub(), Image::new(&[64 * KIB, KIB]).multi_platform(), Cluster::of(3));
        registry.push(APP, "v1", &image);
        let node = |index| cluster.node(index, &registry).set("upstream.stale_after", "200ms");
        let nodes = [cluster.node(0, &registry).start(), node(1).start(), with_tags(node(2)).start()];
        nodes.iter().for_each(|node| wait_for_peers(node, 3));
        warm_image(&nodes[0], &image);
        let hangs = matches!(fault, Some(Fault::Hang));
        match fault {
            Some(fault) => registry.always(When::any(), fault),
            None => registry.stop(),
        }

        app(&nodes[1]).pull(image.digest(), &image).unwrap();
        app(&nodes[2]).pull("v1", &image).unwrap();

        assert_eq!(app(&nodes[2]).manifest("v1").head().cache_status(), STALE);
        assert!(hangs || app(&nodes[1]).manifest("v1").head().status != 200);
    }
}

#[test]
fn a_peer_vouches_only_for_the_repository_that_has_the_object() {
    let (registry, cluster) = (hub(), Cluster::of(2));
    let (private, public) = (push_private_image(&registry), Image::new(&[KIB]));
    registry.push("team/open", "v1", &public);
    let nodes = cluster.start_with(&registry, with_tags);
    app_as(&nodes[0], "alice").pull("v1", &private).unwrap();
    nodes[0].client(HOST, "team/open").pull("v1", &public).unwrap();
    registry.stop();

    nodes[1].client(HOST, "team/open").pull("v1", &public).unwrap();
    for client in [app(&nodes[1]), app_as(&nodes[1], "alice"), nodes[1].client(HOST, "team/open")] {
        client.manifest(private.digest()).get().assert_status(502);
        client.blob(&private.layers[0]).get().assert_status(502);
    }
}

#[test]
fn the_newest_confirmation_wins_and_one_from_the_future_counts_for_nothing() {
    for is_postdated in [false, true] {
        let ((registry, old), cluster) = (registry_with_image(&[KIB]), Cluster::of(3));
        let mut nodes = cluster.start_with(&registry, with_tags);
        warm_image(&nodes[0], &old);
        let new = push_image(&registry, &[KIB]);
        warm_image(&nodes[1], &new);
        if is_postdated {
            edit_records(&mut nodes, 1, "tags", |record| {
                record["checked"]["secs_since_epoch"] = (1_u64 << 34).into()
            });
        }
        registry.stop();

        for node in [&nodes[2], &nodes[0]] {
            app(node).pull("v1", if is_postdated { &old } else { &new }).unwrap();
        }
    }
}

#[test]
fn a_peers_word_does_not_undo_a_refusal_that_the_node_has_had_itself() {
    for status in [401, 403, 404] {
        let ((registry, image), cluster) = (registry_with_image(&[KIB]), Cluster::of(2));
        let nodes = cluster.start_with(&registry, with_tags);
        registry.always(When::any(), Fault::status(status));
        for reference in ["v1", image.digest()] {
            app(&nodes[1]).manifest(reference).get().assert_status(status);
        }
        // The peer's word is even the newer.
        registry.behave();
        warm_image(&nodes[0], &image);
        registry.stop();

        for reference in ["v1", image.digest()] {
            assert_ne!(app(&nodes[1]).manifest(reference).get().status, 200, "{reference} after {status}");
        }
    }
}

#[test]
fn second_hand_word_goes_no_further() {
    let ((registry, image), cluster) = (registry_with_image(&[KIB]), Cluster::of(3));
    let mut nodes = cluster.start_with(&registry, with_tags);
    warm_image(&nodes[0], &image);
    registry.stop();
    warm_image(&nodes[1], &image);
    nodes[0].kill();

    app(&nodes[1]).pull("v1", &image).unwrap();
    for reference in ["v1", image.digest()] {
        app(&nodes[2]).manifest(reference).get().assert_status(502);
    }
}

#[test]
fn second_hand_word_is_checked_once_the_registry_is_back_though_nobody_pulls() {
    let ((registry, image), cluster) = (registry_with_image(&[KIB]), Cluster::of(2));
    let nodes = cluster.start_with(&registry, with_tags);
    warm_image(&nodes[0], &image);
    registry.stop();
    warm_image(&nodes[1], &image);

    registry.always(When::any(), Fault::status(404));
    registry.resume();
    eventually("the node has noted the registry's no", || {
        let records =
            nodes[1].files("v1/statements").into_iter().filter_map(|file| fs::read_to_string(file).ok());
        records.filter(|record| record.contains("\"v1\"")).any(|record| record.contains("missing"))
    });
    registry.stop();

    assert_ne!(app(&nodes[1]).manifest("v1").get().status, 200);
}

#[test]
fn records_of_the_first_release_count_only_once_they_are_checked_again() {
    let ((registry, image), cluster) = (registry_with_image(&[KIB]), Cluster::of(2));
    let mut nodes = cluster.start_with(&registry, with_tags);
    warm_image(&nodes[0], &image);
    for (kind, field) in
        [("public", "proof"), ("manifest-links", "seen"), ("blob-links", "seen"), ("tags", "checked")]
    {
        edit_records(&mut nodes, 0, kind, |record| {
            drop(record.as_object_mut().unwrap().remove(field).unwrap())
        });
    }
    registry.stop();
    for node in &nodes {
        for reference in ["v1", image.digest()] {
            app(node).manifest(reference).get().assert_status(502);
        }
    }

    registry.resume();
    eventually("it asks the registry again", || app(&nodes[0]).manifest("v1").head().status == 200);
    app(&nodes[0]).pull("v1", &image).unwrap();
    registry.stop();
    eventually("the new node pulls", || app(&nodes[1]).pull("v1", &image).is_ok());
}
