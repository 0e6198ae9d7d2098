//! What real builders make is unpacked, and what containerd would refuse is left to it.

use nearpull_testkit::{
    Auth, Blob, Compression, Image, KIB, Layer, MIB, Manifest, PATIENCE, Registry, TarEntry, basic,
    in_parallel, media,
    real::{CriNode, Release, Sandbox},
    tar,
};
use serde_json::{Value, json};

use super::{RELEASES, Scene, layer, layer_of, name};
use crate::{APP, HOST};

fn push_edited(scene: &Scene, tag: &str, layer: &Layer, edit: impl Fn(&mut Value, &Image)) -> Image {
    let image = Image::of_layers(std::slice::from_ref(layer), &[tag]);
    let mut manifest = serde_json::from_slice(&image.manifest.content.bytes()).unwrap();
    edit(&mut manifest, &image);
    let image = Image { manifest: Manifest::new(media::OCI_MANIFEST, manifest), ..image };
    scene.registry.push(APP, tag, &image);
    image
}

#[track_caller]
fn assert_unpacked(scene: &Scene, tag: &str, image: &Image) {
    scene.node.pull(&name(tag)).unwrap();
    assert_eq!(scene.downloaded(image), [false], "{tag}: {}", scene.status());
    scene.wait_until_whole(image);
}

#[test]
fn a_manifest_that_embeds_its_config() {
    let sandbox = Sandbox::enter();
    for release in RELEASES {
        let scene = Scene::start(&sandbox, release);
        let layer = layer("only");
        let image = push_edited(&scene, "v1", &layer, |manifest, image| {
            // A Basic login is base64 of its two parts with a colon between them.
            let config = String::from_utf8(image.config.bytes()).unwrap();
            let (before, after) = config.split_once(':').unwrap();
            manifest["config"]["data"] = json!(basic(before, after).strip_prefix("Basic "));
        });
        let gate = scene.stall(&layer);
        let pull = scene.start_pull("v1");
        gate.wait_for(1);
        // Long enough for the held response to be cut and taken up again.
        std::thread::sleep(std::time::Duration::from_millis(2500));
        gate.open();
        pull.wait().unwrap();

        assert_unpacked(&scene, "v1", &image);
    }
}

#[test]
fn zstd_in_frames_of_any_window_and_under_dockers_media_type() {
    let scene = Scene::start(&Sandbox::enter(), Release::V2);
    let archive = tar(&[TarEntry::file("file", Blob::generate(64 * KIB).bytes())]);
    // A frame of one raw block, with a window of 2 to this power.
    let frame = |power: u8, bytes: &[u8]| {
        [
            &[0x28, 0xb5, 0x2f, 0xfd, 0, (power - 10) << 3],
            &((bytes.len() as u32) << 3 | 1).to_le_bytes()[..3],
            bytes,
        ]
        .concat()
    };
    let blob = Blob::of([frame(10, &archive[..512]), frame(25, &archive[512..])].concat());
    let chunked = Layer { blob, ..Layer::new(archive, Compression::Zstd) };
    assert_unpacked(&scene, "chunked", &scene.push("chunked", &[chunked]));

    let image = push_edited(&scene, "docker", &layer_of("file", KIB, Compression::Zstd), |manifest, _| {
        manifest["layers"][0]["mediaType"] = json!("application/vnd.docker.image.rootfs.diff.tar.zstd");
    });
    assert_unpacked(&scene, "docker", &image);
}

#[test]
fn a_layer_that_starts_with_a_long_run_of_zeros() {
    let scene = Scene::start(&Sandbox::enter(), Release::V2);
    let entries = [
        TarEntry::file("lastlog", vec![0; 300 * MIB as usize]),
        TarEntry::file("noise", Blob::generate(4 * MIB).bytes()),
    ];
    assert_unpacked(&scene, "v1", &scene.push("v1", &[Layer::new(tar(&entries), Compression::Gzip)]));
}

#[test]
fn a_pull_that_outlives_its_token() {
    let node = CriNode::start(&Sandbox::enter(), Release::V2, &std::env::temp_dir(), "");
    let scene = Scene::new(node, Registry::with().auth(Auth::Bearer).start(), |setup| setup);
    scene.registry.set_user("alice", "secret");
    scene.registry.make_private(APP, &["alice"]);
    // More layers than are opened at once.
    let layers = Vec::from_iter((0..14).map(|index| layer(&format!("file{index}"))));
    let (image, gates) =
        (scene.push("v1", &layers), Vec::from_iter(layers[..3].iter().map(|it| scene.stall(it))));
    let pull = scene.node.start_pull(&name("v1"), Some(("alice", "secret")), PATIENCE);
    gates.iter().for_each(|gate| gate.wait_for(1));

    scene.registry.expire_tokens();
    gates.iter().for_each(|gate| gate.open());

    pull.wait().unwrap();
    assert_eq!(scene.record(&image)["declined"], Value::Null);
}

#[test]
fn pulls_that_only_wait_for_bytes_do_not_keep_others_from_the_extractors() {
    let scene = Scene::start(&Sandbox::enter(), Release::V2);
    let layers = Vec::from_iter((0..8).map(|index| layer(&format!("file{index}"))));
    let gates = Vec::from_iter(layers.iter().map(|it| scene.stall(it)));
    layers
        .iter()
        .enumerate()
        .for_each(|(index, layer)| drop(scene.push(&format!("v{index}"), std::slice::from_ref(layer))));
    let pulls = in_parallel(layers.len(), |index| scene.start_pull(&format!("v{index}")));
    gates.iter().for_each(|gate| gate.wait_for(1));

    assert_unpacked(&scene, "quick", &scene.push("quick", &[layer("quick")]));

    for (gate, pull) in gates.iter().zip(pulls) {
        gate.open();
        pull.wait().unwrap();
    }
    assert_eq!(scene.status()["declined"], json!({}));
}

#[test]
fn odd_headers_and_descriptors_fare_as_they_do_direct() {
    let sandbox = Sandbox::enter();
    let (scene, direct) = (
        Scene::start(&sandbox, Release::V2),
        CriNode::start(&sandbox, Release::V2, &std::env::temp_dir(), ""),
    );
    direct.route(HOST, None, &scene.registry.url());
    type Spoil = fn(Vec<u8>) -> Vec<u8>;
    let cases: [(&str, Spoil, i64); 7] = [
        ("long-name", |gzip| [&gzip[..3], &[8], &gzip[4..10], &[b'n'; 600], &[0], &gzip[10..]].concat(), 0),
        ("wrong-header-crc", |gzip| [&gzip[..3], &[2], &gzip[4..10], &[0, 0], &gzip[10..]].concat(), 0),
        ("reserved-flag", |gzip| [&gzip[..3], &[0x80], &gzip[4..]].concat(), 0),
        ("trailing-zeros", |gzip| [&gzip[..], &[0; 64]].concat(), 0),
        ("wrong-length", |gzip| [&gzip[..gzip.len() - 1], &[9]].concat(), 0),
        ("size-too-small", |gzip| [&gzip[..], &[0; 64]].concat(), -64),
        ("size-too-large", |gzip| gzip, 1),
    ];
    for (tag, spoil, size_error) in cases {
        let whole = layer(tag);
        let odd = Layer { blob: Blob::of(spoil(whole.blob.bytes())), ..whole };
        push_edited(&scene, tag, &odd, |manifest, _| {
            manifest["layers"][0]["size"] = json!(odd.blob.size() as i64 + size_error)
        });

        assert_eq!(scene.node.pull(&name(tag)).is_ok(), direct.pull(&name(tag)).is_ok(), "{tag}");
    }
}
