//! What the store then holds. `LAYER_SEEDS=100..2000` tries other stacks than the usual ones.

use std::{fs, io::Read, os::unix::fs::MetadataExt};

use base64::{Engine, prelude::BASE64_STANDARD};
use nearpull_testkit::{
    Auth, Compression, Registry, When,
    real::{Sandbox, StorageNode},
};
use serde_json::{Value, json};

use super::{Scene, layer, name};
use crate::{
    APP, HOST, PULLERS,
    stacks::{ORDINARY, Stack, seeds, tree},
};

fn id(record: &Value) -> &str {
    record["id"].as_str().unwrap()
}

/// All that the store knows of a layer besides its files and its random short name.
fn description(node: &StorageNode, record: &Value) -> Value {
    let (mut record, home) = (record.clone(), node.root().join("overlay").join(id(record)));
    record["created"].take();
    let (packed, mut lines) =
        (node.root().join(format!("overlay-layers/{}.tar-split.gz", id(&record))), String::new());
    Compression::Gzip.undo(&fs::read(packed).unwrap()).read_to_string(&mut lines).unwrap();
    let mut tar_split = Vec::from_iter(lines.lines().map(|line| line.parse::<Value>().unwrap()));
    // What follows the last file may be cut into stretches anywhere.
    let end =
        tar_split.split_off(tar_split.iter().rposition(|line| line["type"] == 1).map_or(0, |last| last + 1));
    tar_split.push(
        end.iter()
            .flat_map(|line| BASE64_STANDARD.decode(line["payload"].as_str().unwrap_or("")).unwrap())
            .collect(),
    );
    let resolve = |link: &str| fs::read_link(node.root().join("overlay").join(link)).unwrap();
    let lower =
        fs::read_to_string(home.join("lower")).map(|links| Vec::from_iter(links.split(':').map(resolve)));
    let own = resolve(&format!("l/{}", fs::read_to_string(home.join("link")).unwrap()));
    let beside = tree::children(&home).into_iter().chain([home.clone()]).map(|path| {
        let stat = path.metadata().unwrap();
        json!([path.strip_prefix(&home).unwrap(), stat.mode(), stat.uid(), stat.gid()])
    });
    json!({ "record": record, "tar-split": tar_split, "lower": lower.ok(), "link": own, "beside": Value::from_iter(beside) })
}

#[test]
fn layers_and_their_records_are_as_the_library_makes_them() {
    let sandbox = Sandbox::enter();
    for &puller in PULLERS {
        let scene = Scene::start(&sandbox, puller);
        let alone =
            StorageNode::start(&sandbox, puller, &std::env::temp_dir(), HOST, None, scene.registry.address());
        let mut unpacked = 0;
        for seed in seeds(40) {
            let (stack, tag) = (
                if seed % 4 == 3 { Stack::generate(seed) } else { Stack::of(seed, ORDINARY, false) },
                seed.to_string(),
            );
            let (image, before) = (scene.push(&tag, &stack.layers), scene.node.layers().len());
            let (ours, theirs) = (scene.node.pull(&name(&tag)), alone.pull(&name(&tag)));
            assert_eq!(ours.is_ok(), theirs.is_ok(), "{puller:?}, seed {seed}: {ours:?} {theirs:?}");
            let count = scene.record(&image)["layers"].as_u64().unwrap() as usize;
            for ours in &scene.node.layers()[before..][..count] {
                // After a refusal the library may not have come to every layer that it would take.
                let Some(own) = alone.layers().into_iter().find(|it| id(it) == id(ours)) else {
                    assert!(theirs.is_err(), "{puller:?}, seed {seed}: {ours}");
                    continue;
                };
                let (left, right) = (description(&scene.node, ours), description(&alone, &own));
                for part in ["record", "tar-split", "lower", "link", "beside"] {
                    assert_eq!(left[part], right[part], "{puller:?}, seed {seed}: {part}");
                }
                let files = |node: &StorageNode| node.root().join("overlay").join(id(ours)).join("diff");
                let differences = tree::differences(&files(&scene.node), &files(&alone));
                assert!(differences.is_empty(), "{puller:?}, seed {seed}:\n{}", differences.join("\n"));
                unpacked += 1;
            }
        }
        assert!(unpacked >= 60, "only {unpacked} layers were compared");
    }
}

#[test]
fn the_runtime_fetches_no_layer_and_podman_saves_checks_and_removes_them() {
    let sandbox = Sandbox::enter();
    for &puller in PULLERS {
        let (scene, layers) = (Scene::start(&sandbox, puller), [layer("low"), layer("high"), layer("other")]);
        let (first, second) = (scene.push("v1", &layers[..2]), scene.push("v2", &layers));

        scene.node.pull(&name("v1")).unwrap();
        scene.node.pull(&name("v2")).unwrap();

        let counts =
            |image| ["layers", "reused_layers"].map(|key| scene.record(image)[key].as_u64().unwrap());
        assert_eq!([counts(&first), counts(&second)], [[2, 0], [1, 2]], "{puller:?}");
        let saved = scene.node.path("saved");
        scene
            .node
            .podman(&[
                "save",
                "--format=oci-dir",
                "--uncompressed",
                "--output",
                saved.to_str().unwrap(),
                &name("v2"),
            ])
            .unwrap();
        for layer in &layers {
            assert!(saved.join("blobs").join(layer.diff_id.replace(':', "/")).exists());
            assert_eq!(scene.registry.count(When::blob(&layer.blob)), 1);
            assert!(
                !scene
                    .daemon
                    .log()
                    .lines()
                    .any(|line| line.contains(layer.blob.digest()) && line.contains("method=GET"))
            );
        }
        scene.node.assert_sound();
        ["v1", "v2"].into_iter().for_each(|tag| scene.node.remove(&name(tag)));
        assert!(
            scene.node.layers().is_empty() && tree::children(&scene.node.root().join("overlay/l")).is_empty()
        );
    }
}

#[test]
fn another_clients_pull_has_nothing_written_for_it() {
    let scene = Scene::start(&Sandbox::enter(), PULLERS[0]);
    let image = scene.push("v1", &[layer("only")]);

    scene.node.pull_as_stranger(&format!("{HOST}/{APP}:v1")).unwrap();

    assert!(
        !scene.node.root().join("nearpull-unclaimed").exists()
            && !scene.agent.log().contains("unpacked an image")
    );
    assert_eq!(scene.registry.bytes_sent(), image.size());
}

#[test]
fn a_private_image_is_unpacked_with_the_nodes_login() {
    let (sandbox, registry) = (Sandbox::enter(), Registry::with().auth(Auth::Bearer).start());
    registry.set_user("node", "secret");
    registry.make_private(APP, &["node"]);
    let scene = Scene::new(&sandbox, PULLERS[0], &std::env::temp_dir(), registry, |setup| {
        let password = setup.write("password", "secret");
        setup.set_for(HOST, "username", "node").set_for(HOST, "password_file", password).set_for(
            HOST,
            "share_private",
            true,
        )
    });
    let image = scene.push("v1", &[layer("low"), layer("high")]);

    scene.node.pull(&name("v1")).unwrap();

    assert_eq!(scene.record(&image)["layers"], 2);
}
