//! Nodes share what they download, and a cluster's troubles cost a pull little.

use std::{fs, os::unix::fs::FileExt};

use nearpull_testkit::{
    Authority, Call, Daemon, Fault, Gate, Image, KIB, MIB, Port, Registry, Signal, When, eventually,
    in_parallel,
};

use crate::{cluster::*, scene::*};

const FROM_PEER: &str = "nearpull; fwd=miss; stored; detail=peer";

#[test]
fn nodes_that_pull_at_once_download_one_copy() {
    let registry = hub();
    let image = push_image(&registry, &[12 * MIB, 3 * MIB, KIB]);
    let cluster = Cluster::of(6);
    let nodes = cluster.start(&registry);

    in_parallel(nodes.len(), |index| app(&nodes[index]).pull("v1", &image).unwrap());

    assert_eq!(registry.bytes_sent(), image.size());
    assert_eq!(registry.count(When::manifests().method("GET")), 1);
    assert!(registry.count(When::manifests().method("HEAD")) >= nodes.len(), "no peer decides a tag");
}

#[test]
fn a_blob_is_relayed_while_it_is_still_arriving() {
    let (registry, blob) = registry_with_blob(4 * MIB);
    let (gate, cluster) = (Gate::closed(), Cluster::of(2));
    registry.always(When::blob(&blob), Fault::HoldAt(2 * MIB, gate.clone()));
    let nodes = cluster.start(&registry);

    let first = app(&nodes[0]).blob(&blob).open();
    let mut second = app(&nodes[1]).blob(&blob).open();
    assert_eq!(second.cache_status(), FROM_PEER);
    second.verify_to(&blob, 2 * MIB).unwrap();

    gate.open();
    second.verify(&blob).and(first.verify(&blob)).unwrap();
}

#[test]
fn a_private_image_is_shared_and_each_node_keeps_its_own_gate() {
    let registry = hub();
    let (image, cluster) = (push_private_image(&registry), Cluster::of(2));
    let nodes = cluster.start(&registry);
    app_as(&nodes[0], "alice").pull("v1", &image).unwrap();

    for stranger in [app(&nodes[1]), app_as(&nodes[1], "mallory")] {
        assert!([401, 403].contains(&stranger.blob(&image.config).get().error().0));
    }
    app_as(&nodes[1], "bob").pull("v1", &image).unwrap();
    assert_eq!(registry.bytes_sent(), image.size());
}

#[test]
fn a_peers_copy_does_not_put_a_blob_in_another_repository() {
    let (registry, cluster) = (hub(), Cluster::of(2));
    let image = push_private_image(&registry);
    let open = Image::new(&[KIB]);
    registry.push("open/app", "v1", &open);
    let nodes = cluster.start(&registry);
    app_as(&nodes[0], "alice").pull("v1", &image).unwrap();

    let stranger = nodes[1].client(HOST, "open/app");
    stranger.pull("v1", &open).unwrap();
    stranger.blob(&image.config).get().assert_status(404);
    stranger.manifest(image.digest()).get().assert_status(404);
}

#[test]
fn private_images_stay_on_their_node_if_so_configured() {
    let registry = hub();
    let (image, cluster) = (push_private_image(&registry), Cluster::of(2));
    // The node that has the image refuses, whatever the asker's setting.
    let nodes =
        [cluster.node(0, &registry).set("peers.private", false).start(), cluster.node(1, &registry).start()];
    nodes.iter().for_each(|node| wait_for_peers(node, 2));

    nodes.iter().for_each(|node| app_as(node, "alice").pull("v1", &image).unwrap());
    assert_eq!(registry.bytes_sent(), 2 * image.size());
}

#[test]
fn new_nodes_find_what_restarted_ones_hold() {
    let (registry, image) = registry_with_image(&[3 * MIB, KIB, KIB, KIB]);
    let cluster = Cluster::of(4);
    let old = cluster.node(0, &registry).start();
    warm_image(&old, &image);
    registry.forget();

    let old = old.restart();
    let new: Vec<Daemon> = (1..4).map(|index| cluster.node(index, &registry).start()).collect();
    new.iter().chain([&old]).for_each(|node| wait_for_peers(node, 4));
    in_parallel(new.len(), |index| app(&new[index]).pull("v1", &image).unwrap());

    assert_eq!(registry.count(When::blobs()) + registry.count(When::manifests().method("GET")), 0);
}

#[test]
fn a_peer_that_dies_or_freezes_is_left_inside_the_same_response() {
    for signal in [Signal::KILL, Signal::STOP] {
        let (registry, blob) = registry_with_blob(6 * MIB);
        let (gate, cluster) = (Gate::closed(), Cluster::of(2));
        registry.always(When::blob(&blob), Fault::HoldAt(2 * MIB, gate.clone()));
        let nodes = cluster.start_with(&registry, |setup| setup.set("peers.timeout", "3s"));
        let _first = app(&nodes[0]).blob(&blob).open();
        let mut second = app(&nodes[1]).blob(&blob).open();
        assert_eq!(second.cache_status(), FROM_PEER);
        second.verify_to(&blob, 2 * MIB).unwrap();

        nodes[0].signal(signal);
        gate.open();
        second.verify(&blob).unwrap();
    }
}

#[test]
fn a_firewall_that_drops_the_peer_port_is_never_waited_for() {
    let (registry, image) = registry_with_image(&[KIB]);
    let mut cluster = Cluster::of(3);
    cluster.ports[1..].iter_mut().for_each(Port::black_hole);
    let node = cluster.node(0, &registry).start();
    wait_for_peers(&node, 1);

    app(&node).pull("v1", &image).unwrap();
    assert_eq!(count_peers(&node, "unprobed"), 2, "the probes are still out");
}

#[test]
fn a_damaged_file_does_not_spread() {
    let (registry, blob) = registry_with_blob(3 * MIB);
    let cluster = Cluster::of(2);
    let mut holder = cluster.node(0, &registry).start();
    warm_blob(&holder, &blob);
    holder.stop();
    holder.tamper_with(HOST, &blob).write_all_at(b"rot", 2 * MIB).unwrap();

    let nodes = [holder.setup.start(), cluster.node(1, &registry).start()];
    nodes.iter().for_each(|node| wait_for_peers(node, 2));
    app(&nodes[1]).blob(&blob).get().assert_is(&blob);
    assert!(!holder.blob_file(HOST, &blob).exists());
}

#[test]
fn a_peer_that_withholds_the_end_of_wrong_bytes_is_not_blamed_for_them() {
    let (registry, blob) = registry_with_blob(2 * MIB);
    let (gate, cluster, liar) = (Gate::closed(), Cluster::of(2), Registry::start());
    liar.push_blob(APP, &blob);
    liar.always(When::blob(&blob), Fault::FlipAt(7));
    liar.always(When::blob(&blob), Fault::HoldAt(MIB, gate.clone()));
    let nodes = [cluster.node(0, &liar).start(), cluster.node(1, &registry).start()];
    nodes.iter().for_each(|node| wait_for_peers(node, 2));

    let _first = app(&nodes[0]).blob(&blob).open();
    let second = app(&nodes[1]).blob(&blob).open();
    gate.open();
    assert!(second.answer().is_err(), "wrong bytes complete no response");

    // The end came from the registry, and there is no telling which of the two was wrong.
    assert_eq!(count_peers(&nodes[1], "shunned"), 0);
    app(&nodes[1]).blob(&blob).get().assert_is(&blob);
}

#[test]
fn only_the_clusters_certificate_opens_a_peer_and_a_new_one_needs_no_restart() {
    let (registry, blob) = registry_with_blob(KIB);
    let cluster = Cluster::of(2);
    let member = cluster.node(0, &registry).start();
    warm_blob(&member, &blob);
    let path = format!("/v2/{APP}/blobs/{}?ns={HOST}", blob.digest());
    assert!(Call::new(cluster.members()[0], &path).try_send("GET").is_err());

    // It trusts the member, but has a certificate from elsewhere.
    let outsider = cluster.node(1, &registry);
    certify(&outsider, &Authority::generate());
    outsider.write("peer/ca.crt", fs::read(cluster.authority.file()).unwrap());
    let outsider = outsider.start();
    eventually("both refuse it", || count_peers(&outsider, "down") == 2);

    certify(&outsider.setup, &cluster.authority);
    [&member, &outsider].into_iter().for_each(|node| wait_for_peers(node, 2));
    assert_eq!(app(&outsider).blob(&blob).get().assert_is(&blob).cache_status(), FROM_PEER);
}
