//! An unpacked image is a whole image, and its blobs lie on the disk once.

use std::{fs, os::unix::fs::MetadataExt};

use nearpull_testkit::{
    Blob, Compression, Image, KIB, Layer, MIB, Registry, When, eventually,
    real::{CriNode, Release, Sandbox},
};

use super::{RELEASES, Scene, layer, layer_of, name};
use crate::{APP, HOST};

fn is_shared(scene: &Scene, blob: &Blob) -> bool {
    let inode = |path| fs::metadata(path).ok().map(|file| file.ino());
    inode(scene.node.content_file(blob.digest()))
        .is_some_and(|own| Some(own) == inode(scene.daemon.blob_file(HOST, blob)))
}

/// As 0.2.0 left every image that it unpacked, and as a kill can.
fn drop_blobs(scene: &mut Scene, image: &Image) {
    scene.agent.kill();
    image.layers.iter().for_each(|layer| drop(scene.node.ctr(&["content", "delete", layer.digest()])));
    let list = scene.node.ctr(&["snapshots", "list"]);
    for snapshot in
        list.lines().filter_map(|line| line.split(' ').next()).filter(|name| name.starts_with("sha256:"))
    {
        scene.node.ctr(&["snapshots", "label", snapshot, "nearpull/blob="]);
    }
    eventually("their files are collected", || {
        image.layers.iter().all(|it| !scene.node.content_file(it.digest()).exists())
    });
}

fn pulled(scene: &Scene) -> Image {
    let image = scene.push("v1", &[layer_of("large", 3 * MIB, Compression::Gzip), layer("small")]);
    scene.node.pull(&name("v1")).unwrap();
    scene.wait_until_whole(&image);
    image
}

#[test]
fn containerd_shares_the_caches_files_exports_the_image_and_collects_it() {
    let sandbox = Sandbox::enter();
    for release in RELEASES {
        let scene = Scene::start(&sandbox, release);
        let image = pulled(&scene);

        assert_eq!(scene.downloaded(&image), [false; 2]);
        assert!(image.layers.iter().all(|blob| is_shared(&scene, blob)), "{release:?}");
        assert!(!scene.node.ctr(&["images", "check"]).contains("incomplete"));
        scene.node.ctr(&[
            "images",
            "export",
            scene.daemon.setup.dir().join("image.tar").to_str().unwrap(),
            &name("v1"),
        ]);
        assert_eq!(scene.registry.bytes_sent(), image.size());

        scene.node.remove(&name("v1"));
        eventually("the cache alone has the blobs", || {
            image.layers.iter().all(|it| scene.daemon.blob_file(HOST, it).metadata().unwrap().nlink() == 1)
        });
    }
}

#[test]
fn a_cache_on_another_disk_or_with_no_room_costs_no_second_download() {
    let sandbox = Sandbox::enter();
    let disk = sandbox.disk(64 * MIB);
    for max_size in ["32MiB", "1MiB"] {
        let node = CriNode::start(&sandbox, Release::V2, &std::env::temp_dir(), "");
        let scene = Scene::new(node, Registry::start(), |setup| {
            setup.cache_in(disk.path().join(max_size)).set("cache.max_size", max_size)
        });

        let image = pulled(&scene);

        assert_eq!(
            fs::read(scene.node.content_file(image.layers[0].digest())).unwrap(),
            image.layers[0].bytes()
        );
        assert_eq!(scene.registry.count(When::blob(&image.layers[0])), 1, "{max_size}");
    }
}

#[test]
fn a_removed_images_blobs_leave_a_disk_that_is_short() {
    let sandbox = Sandbox::enter();
    let disk = sandbox.disk(128 * MIB);
    let node = CriNode::start(&sandbox, Release::V2, disk.path(), "");
    let scene = Scene::new(node, Registry::start(), |setup| {
        setup
            .cache_in(disk.path().join("cache"))
            .set("cache.max_size", "20MiB")
            .set("cache.min_free", "40MiB")
    });
    let image = scene.push("v1", &[layer_of("large", 8 * MIB, Compression::Gzip)]);
    scene.node.pull(&name("v1")).unwrap();
    let disk_status = || {
        serde_json::from_slice::<serde_json::Value>(&scene.run(&["status", "--json"]).stdout).unwrap()["disk"]
            .take()
    };
    eventually("the blob counts as shared", || disk_status()["shared"].as_u64() > Some(7 * MIB));
    assert!(disk_status()["stored"].as_u64() < Some(MIB));
    disk.fill(10 * MIB);

    scene.node.remove(&name("v1"));

    eventually("both of its forms are freed", || {
        disk.free() > 25 * MIB && !scene.daemon.blob_file(HOST, &image.layers[0]).exists()
    });
}

#[test]
fn incomplete_images_are_completed_from_any_source_or_named() {
    let mut scene = Scene::start(&Sandbox::enter(), Release::V2);
    let image = pulled(&scene);
    drop_blobs(&mut scene, &image);
    fs::remove_file(scene.daemon.blob_file(HOST, &image.layers[0])).unwrap();
    scene.registry.stop();

    scene.agent = scene.daemon.setup.start_agent();

    eventually("doctor names the image", || {
        scene.text("doctor").contains(&format!("{} runs, but", name("v1")))
    });
    scene.registry.resume();
    scene.wait_until_whole(&image);
}

#[test]
fn an_uninstall_completes_images_before_it_empties_the_cache() {
    let mut scene = Scene::start(&Sandbox::enter(), Release::V1_7);
    let image = pulled(&scene);
    drop_blobs(&mut scene, &image);
    scene.daemon.stop();

    assert!(scene.run(&["uninstall", "--purge"]).status.success());

    assert!(
        scene.daemon.files("v1/blobs").is_empty()
            && !scene.node.ctr(&["images", "check"]).contains("incomplete")
    );
}

#[test]
fn damage_to_a_shared_file_is_mended_in_both_places() {
    let scene = Scene::start(&Sandbox::enter(), Release::V2);
    let blob = pulled(&scene).layers.remove(0);
    scene.daemon.rot(HOST, &blob, 2 * MIB);

    scene.daemon.client(HOST, APP).blob(&blob).get().assert_is(&blob);

    eventually("containerd's file is right again", || {
        fs::read(scene.node.content_file(blob.digest())).is_ok_and(|file| file == blob.bytes())
    });
}

#[test]
fn a_blob_that_is_paired_with_another_layers_diff_id_is_not_handed_over() {
    let scene = Scene::start(&Sandbox::enter(), Release::V2);
    let (public, other, foreign) = (layer("public"), layer("other"), layer("foreign"));
    scene.push("public", std::slice::from_ref(&public));
    scene.node.pull(&name("public")).unwrap();
    scene.registry.push_blob("team/secret", &foreign.blob);
    scene.daemon.client(HOST, "team/secret").blob(&foreign.blob).get().assert_is(&foreign.blob);
    // The repository has the first blob, and only another has the second.
    for (tag, blob) in [("other", &other.blob), ("foreign", &foreign.blob)] {
        let image = Image::of_layers(&[Layer { blob: blob.clone(), ..public.clone() }], &[tag]);
        scene.registry.push_blob(APP, &other.blob);
        scene.registry.push_blob(APP, &image.config);
        scene.registry.push_manifest(APP, Some(tag), &image.manifest);

        scene.node.pull(&name(tag)).unwrap();

        eventually("it is reported", || scene.status()["incomplete"].to_string().contains(blob.digest()));
        assert!(!scene.node.content_file(blob.digest()).exists());
    }
}

#[test]
fn a_handler_on_another_snapshotter_finds_the_blobs_as_soon_as_the_pull_ends() {
    let settings = "containerd.default_runtime_name = 'runc'\ncontainerd.runtimes.runc.runtime_type = 'io.containerd.runc.v2'\n\
        containerd.runtimes.other = {runtime_type = 'io.containerd.runc.v2', snapshotter = 'native'}";
    let node = CriNode::start(&Sandbox::enter(), Release::V1_7, &std::env::temp_dir(), settings);
    let scene = Scene::new(node, Registry::start(), |setup| setup);
    let image = scene.push("v1", &[layer("only")]);

    scene.node.pull(&name("v1")).unwrap();

    scene.node.ctr(&["snapshots", "--snapshotter=native", "unpack", image.digest()]);
    assert_eq!(scene.downloaded(&image), [false]);
}

#[test]
fn a_runtime_that_discards_layers_is_given_none() {
    let node = CriNode::start(
        &Sandbox::enter(),
        Release::V1_7,
        &std::env::temp_dir(),
        "containerd.discard_unpacked_layers = true",
    );
    let mut scene = Scene::new(node, Registry::start(), |setup| setup);
    let image = scene.push("v1", &[layer("only")]);

    scene.node.pull(&name("v1")).unwrap();

    assert!(scene.record(&image)["declined"].is_null() && scene.agent.stop().success());
    assert!(!scene.node.content_file(image.layers[0].digest()).exists());
}

#[test]
fn a_rebased_image_takes_its_layers_from_containerds_own_store() {
    let scene = Scene::start(&Sandbox::enter(), Release::V2);
    let app = layer_of("app", 512 * KIB, Compression::Gzip);
    scene.push("old", &[layer("old-base"), app.clone()]);
    scene.node.route(HOST, None, &scene.registry.url());
    scene.node.pull(&name("old")).unwrap();
    scene.allow_fallback();
    scene.registry.forget();
    let image = scene.push("new", &[layer("new-base"), app.clone()]);

    scene.node.pull(&name("new")).unwrap();

    assert_eq!(scene.record(&image)["layers"], 2);
    assert!(
        scene.registry.bytes_sent_of(&app.blob) == 0 && !scene.daemon.blob_file(HOST, &app.blob).exists()
    );
}
