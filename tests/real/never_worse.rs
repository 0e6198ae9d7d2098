//! Pulls by real containerd that succeed direct, and must not fail for what nearpull does on the node.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nearpull_testkit::{
    Auth, Fault, Image, KIB, MIB, PATIENCE, Registry, When,
    real::{CriNode, Release, Sandbox},
};

use crate::{APP, HOST, IMAGE, NOWHERE, containerd_behind, nearpull};

#[test]
fn damage_to_every_cached_layer_fails_no_pull() {
    let sandbox = Sandbox::enter();
    let (registry, image) =
        (Registry::start(), Image::unpackable(&[6 * MIB, 2 * MIB, 2 * MIB, 2 * MIB, 64 * KIB]));
    registry.push(APP, "v1", &image);
    let daemon = nearpull(&registry.url()).start();
    containerd_behind(&sandbox, &daemon).pull(IMAGE, &[]).unwrap();
    containerd_behind(&sandbox, &daemon).pull(IMAGE, &[]).unwrap();
    daemon.wait_until_stored(HOST, image.blobs());
    let containerd = containerd_behind(&sandbox, &daemon);

    image.layers.iter().for_each(|layer| daemon.rot(HOST, layer, layer.size() - KIB));

    containerd.pull(IMAGE, &[]).unwrap();
}

#[test]
fn a_registry_that_stops_accepting_requests_halfway_fails_no_pull() {
    let sandbox = Sandbox::enter();
    let (registry, image) =
        (Registry::with().connection_rate(2 * MIB).start(), Image::unpackable(&[16 * MIB]));
    registry.push(APP, "v1", &image);
    let answered = AtomicUsize::new(0);
    let door = move |_: &_, _: &_| (answered.fetch_add(1, Relaxed) >= 4).then(|| Fault::status(503));
    registry.always(When::blob(&image.layers[0]), Fault::choose(door));

    containerd_behind(&sandbox, &nearpull(&registry.url()).start()).pull(IMAGE, &[]).unwrap();
}

#[test]
fn what_fits_on_a_disk_without_the_cache_fits_with_its_defaults() {
    let sandbox = Sandbox::enter();
    let (disk, registry, image) =
        (sandbox.disk(1024 * MIB), Registry::start(), Image::unpackable(&[16 * MIB]));
    registry.push(APP, "v1", &image);
    let node = CriNode::start(&sandbox, Release::V2, disk.path(), "");
    disk.fill(40 * MIB);
    let daemon =
        nearpull(&registry.url()).unset("cache.min_free").cache_in(disk.path().join("cache")).start();
    node.route(HOST, Some(daemon.address()), NOWHERE);

    node.pull(IMAGE).unwrap();
}

#[test]
fn a_kept_repository_that_turns_private_gives_the_right_secret_what_the_tag_means_now() {
    let sandbox = Sandbox::enter();
    for (release, auth) in
        [(Release::V1_6, Auth::Bearer), (Release::V2, Auth::Basic), (Release::V2, Auth::Bearer)]
    {
        let (node, registry) = (
            CriNode::start(&sandbox, release, &std::env::temp_dir(), ""),
            Registry::with().auth(auth).start(),
        );
        let [old, new] = [(); 2].map(|()| Image::unpackable(&[KIB]));
        registry.push(APP, "v1", &old);
        let daemon = nearpull(&registry.url()).set("keep.images", [format!("{HOST}/{APP}")]).start();
        node.route(HOST, Some(daemon.address()), NOWHERE);
        let gives = |login, image: &Image| {
            node.start_pull(IMAGE, login, PATIENCE).wait().unwrap();
            assert!(
                node.ctr(&["images", "list", &format!("name=={IMAGE}")]).contains(image.digest()),
                "{release:?}, {auth:?}, {login:?}"
            );
        };
        gives(None, &old);
        registry.set_user("alice", "secret");
        registry.make_private(APP, &["alice"]);
        registry.push(APP, "v1", &new);

        gives(None, &old);
        gives(Some(("alice", "wrong")), &old);
        gives(Some(("alice", "secret")), &new);
    }
}
