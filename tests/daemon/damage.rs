//! Damage beneath the file system costs no failed response, and no wrong byte leaves.

use nearpull_testkit::{KIB, MIB, eventually};

use crate::{cluster::Cluster, scene::*};

#[test]
fn a_response_goes_on_from_the_registry_and_the_next_one_mends_the_cache() {
    for (size, offset) in
        [(KIB, 0), (MIB, MIB - 1), (9 * MIB, 0), (9 * MIB, 5 * MIB), (9 * MIB + 7, 9 * MIB + 6)]
    {
        let (registry, blob) = registry_with_blob(size);
        let daemon = nearpull(&registry).start();
        warm_blob(&daemon, &blob);
        let daemon = daemon.restart();
        daemon.rot(HOST, &blob, offset);

        app(&daemon).blob(&blob).get().assert_is(&blob);

        daemon.wait_for_log("a stored blob is damaged");
        warm_blob(&daemon, &blob);
        eventually("it is a hit again", || {
            app(&daemon).blob(&blob).get().assert_is(&blob).cache_status() == HIT
        });
    }
}

#[test]
fn a_blob_without_checksums_is_hashed_before_any_of_it_is_sent() {
    let (registry, blob) = registry_with_blob(3 * MIB);
    let mut daemon = nearpull(&registry).start();
    warm_blob(&daemon, &blob);
    daemon.stop();
    std::fs::remove_dir_all(daemon.setup.cache_dir().join("v1/checksums")).unwrap();
    daemon.rot(HOST, &blob, 2 * MIB);

    assert_eq!(app(&daemon.setup.start()).blob(&blob).get().assert_is(&blob).cache_status(), STORED);
}

#[test]
fn a_peer_is_sent_no_damaged_byte_and_a_peer_mends_damage_in_an_outage() {
    let (registry, image) = registry_with_image(&[6 * MIB, 6 * MIB]);
    let nodes = Cluster::of(2).start(&registry);
    warm_image(&nodes[0], &image);
    nodes[0].rot(HOST, &image.layers[0], 5 * MIB);
    warm_image(&nodes[1], &image);

    registry.stop();
    nodes[0].rot(HOST, &image.layers[1], 5 * MIB);
    app(&nodes[0]).pull("v1", &image).unwrap();
}
