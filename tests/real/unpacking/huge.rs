//! A huge layer is written once, and is still shared. Here a layer is huge from 4 MiB on, which is half the cache.

use std::{fs, os::unix::fs::FileExt};

use nearpull_testkit::{
    Authority, Compression, Fault, Gate, Layer, MIB, PATIENCE, Port, Registry, Setup, TarEntry, When,
    real::{CriNode, Release, Sandbox},
    tar,
};

use super::{Scene, layer_of, name};
use crate::HOST;

const DISCARDS: &str = "containerd.discard_unpacked_layers = true";

fn weights(compression: Compression) -> Layer {
    layer_of("weights", 24 * MIB, compression)
}

/// With one connection a blob, the registry's bytes can be counted exactly.
fn small_cache(setup: Setup) -> Setup {
    setup.set("cache.max_size", "8MiB").set("upstream.connections_per_blob", 1)
}

/// Nodes that discard layers, and are each other's peers. They all pull from the first one's registry.
fn cluster<const N: usize>(sandbox: &Sandbox) -> [Scene; N] {
    let (authority, ports) = (Authority::generate(), [(); N].map(|()| Port::reserve()));
    let (members, registries) = (ports.each_ref().map(Port::address), [(); N].map(|()| Registry::start()));
    let (url, mut own) = (registries[0].url(), members.into_iter());
    let scenes = registries.map(|registry| {
        let node = CriNode::start(sandbox, Release::V1_7, &std::env::temp_dir(), DISCARDS);
        Scene::new(node, registry, |setup| {
            let setup = small_cache(setup).listen(&["127.0.0.1:0"]).set_for(HOST, "url", &url);
            setup.peer(&authority, own.next().unwrap(), &members).set("peers.timeout", "10m")
        })
    });
    scenes.iter().for_each(|scene| scene.daemon.wait_for_peers(N));
    scenes
}

/// The file `weights` of the node's only snapshot.
fn unpacked(scene: &Scene) -> std::path::PathBuf {
    scene.node.snapshot_directories().iter().map(|it| it.join("weights")).find(|it| it.exists()).unwrap()
}

#[track_caller]
fn assert_has(scene: &Scene, layer: &Layer) {
    let archive = tar(&[TarEntry::file("weights", fs::read(unpacked(scene)).unwrap())]);
    assert_eq!(Layer::new(archive, Compression::None).diff_id, layer.diff_id);
}

#[test]
fn it_goes_into_its_snapshot_alone_and_reaches_later_nodes_from_there() {
    let sandbox = Sandbox::enter();
    for compression in [Compression::Gzip, Compression::None] {
        let ([mut first, second, third], layer) = (cluster(&sandbox), weights(compression));
        let image = first.push("v1", std::slice::from_ref(&layer));

        first.node.pull(&name("v1")).unwrap();
        assert!(first.daemon.bytes_written() + first.node.process.bytes_written() < 4 * MIB);
        first.agent.kill();
        first.agent = first.daemon.setup.start_agent();
        first.agent.wait_for_log("ready to unpack");
        first.wait_until_active();
        second.node.pull(&name("v1")).unwrap();
        assert_eq!(first.registry.bytes_sent_of(&layer.blob), layer.blob.size(), "{compression:?}");
        first.agent.kill();
        third.node.pull(&name("v1")).unwrap();

        assert_eq!(first.registry.bytes_sent_of(&layer.blob), layer.blob.size(), "{compression:?}");
        for scene in [&second, &third] {
            assert_eq!(scene.record(&image)["layers"], 1);
            assert_has(scene, &layer);
        }
    }
}

#[test]
fn nodes_that_pull_together_follow_the_one_that_downloads() {
    let (scenes, layer, gate) = (cluster::<3>(&Sandbox::enter()), weights(Compression::Gzip), Gate::closed());
    let registry = &scenes[0].registry;
    scenes[0].push("v1", std::slice::from_ref(&layer));
    registry.always(When::blob(&layer.blob), Fault::HoldAt(2 * MIB, gate.clone()));

    let pulls = scenes.each_ref().map(|scene| scene.node.start_pull(&name("v1"), None, PATIENCE));
    gate.wait_for(1);
    gate.open();

    pulls.into_iter().for_each(|pull| drop(pull.wait().unwrap()));
    scenes.iter().for_each(|scene| assert_has(scene, &layer));
    assert!(registry.bytes_sent_of(&layer.blob) < layer.blob.size() * 6 / 5);
}

#[test]
fn a_snapshot_that_has_changed_or_gone_costs_no_pull() {
    let sandbox = Sandbox::enter();
    for is_gone in [false, true] {
        let ([first, second], layer) = (cluster(&sandbox), weights(Compression::Gzip));
        first.push("v1", std::slice::from_ref(&layer));
        first.node.pull(&name("v1")).unwrap();
        match is_gone {
            true => fs::remove_file(unpacked(&first)).unwrap(),
            false => fs::File::options()
                .write(true)
                .open(unpacked(&first))
                .unwrap()
                .write_all_at(b"changed", 20 * MIB)
                .unwrap(),
        }

        second.node.pull(&name("v1")).unwrap();

        assert_has(&second, &layer);
    }
}

#[test]
fn a_repository_that_lacks_the_blob_gets_no_archive_by_its_diff_id() {
    let ([first, second], layer) = (cluster(&Sandbox::enter()), weights(Compression::Gzip));
    first.push("v1", std::slice::from_ref(&layer));
    first.node.pull(&name("v1")).unwrap();
    let claim = nearpull_testkit::Image::of_layers(std::slice::from_ref(&layer), &["claim"]);
    first.registry.push_blob("team/other", &claim.config);
    first.registry.push_manifest("team/other", Some("v1"), &claim.manifest);

    assert!(second.node.pull(&format!("{HOST}/team/other:v1")).is_err());

    second.assert_only_snapshots_of(&[]);
}

#[test]
fn a_pinned_layer_stays_in_the_cache_and_another_does_not() {
    let node = CriNode::start(&Sandbox::enter(), Release::V1_7, &std::env::temp_dir(), DISCARDS);
    let scene =
        Scene::new(node, Registry::start(), |setup| small_cache(setup).set("cache.max_size", "44MiB"));
    let (pinned, other) = (weights(Compression::None), weights(Compression::None));
    scene.push("pinned", std::slice::from_ref(&pinned));
    scene.push("other", std::slice::from_ref(&other));

    scene.node.pull(&name("other")).unwrap();
    assert!(!scene.daemon.blob_file(HOST, &other.blob).exists());
    assert!(scene.run(&["pin", &name("pinned")]).status.success());
    scene.node.pull(&name("pinned")).unwrap();

    assert!(scene.daemon.blob_file(HOST, &pinned.blob).exists());
    assert_eq!(scene.registry.bytes_sent_of(&pinned.blob), pinned.blob.size());
}

#[test]
fn a_runtime_that_keeps_layers_gets_the_downloaded_file_however_small_the_cache() {
    let (node, registry) =
        (CriNode::start(&Sandbox::enter(), Release::V2, &std::env::temp_dir(), ""), Registry::start());
    let (scene, layer) = (Scene::new(node, registry, small_cache), weights(Compression::Gzip));
    let image = scene.push("v1", std::slice::from_ref(&layer));

    scene.node.pull(&name("v1")).unwrap();

    scene.wait_until_whole(&image);
    assert_eq!(scene.registry.bytes_sent_of(&layer.blob), layer.blob.size());
    assert!(scene.node.process.bytes_written() < 4 * MIB, "containerd has copied it");
}
