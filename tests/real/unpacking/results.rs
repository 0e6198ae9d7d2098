//! Pulls that go well.

use std::{thread, time::Duration};

use nearpull_testkit::{
    Auth, Call, Compression, Fault, Gate, Image, KIB, MIB, PATIENCE, Registry, When, eventually,
    real::{CriNode, Release, Sandbox},
};

use super::{RELEASES, Scene, layer, layer_of, name};
use crate::{APP, HOST};

#[test]
fn an_image_is_unpacked_survives_a_restart_and_is_freed_when_it_is_removed() {
    let sandbox = Sandbox::enter();
    for release in RELEASES {
        let mut scene = Scene::start(&sandbox, release);
        let formats = [("gzip", Compression::Gzip), ("zstd", Compression::Zstd), ("tar", Compression::None)];
        let image =
            scene.push("v1", &formats.map(|(file, format)| layer_of(file, 2 * MIB, format))).multi_platform();
        scene.registry.push(APP, "v1", &image);

        scene.node.pull(&name("v1")).unwrap();

        let record = scene.record(&image);
        assert!(record["layers"] == 3 && record["declined"].is_null(), "{release:?}: {record}");
        assert_eq!(scene.downloaded(&image), [false; 3], "{release:?}");
        assert_eq!(scene.registry.bytes_sent(), image.size());
        scene.assert_only_snapshots_of(&["gzip", "zstd", "tar"]);
        scene.node.restart();
        assert!(scene.node.has_image(&name("v1")), "{release:?}");
        scene.assert_only_snapshots_of(&["gzip", "zstd", "tar"]);
        scene.node.remove(&name("v1"));
        scene.assert_only_snapshots_of(&[]);
    }
}

#[test]
fn status_doctor_the_metrics_and_the_log_show_what_was_unpacked() {
    let scene = Scene::start(&Sandbox::enter(), Release::V2);
    let image = scene.push("v1", &[layer("a"), layer("b")]);
    scene.node.pull(&name("v1")).unwrap();
    scene.record(&image);

    let metrics = Call::new(scene.daemon.address(), "/metrics").get().text();
    for (text, words) in [
        (scene.text("status"), &["on; 1 image", "2 new, 0 reused", "inflate "][..]),
        (scene.text("doctor"), &["pulls are unpacked as they download; 1 image"]),
        (
            metrics,
            &["unpack_images_total 1", "unpack_layers_total{outcome=\"unpacked\"} 2", "{stage=\"commit\"}"],
        ),
    ] {
        words.iter().for_each(|word| assert!(text.contains(word), "{word:?} is not in:\n{text}"));
    }
    scene.agent.wait_for_log("unpacked an image");
}

#[test]
fn layers_that_containerd_has_are_not_fetched_and_stay_though_their_image_is_removed_meanwhile() {
    let sandbox = Sandbox::enter();
    for release in RELEASES {
        let scene = Scene::start(&sandbox, release);
        let (base, top) = (layer("base"), layer("top"));
        scene.push("old", &[base.clone(), layer("old")]);
        let (image, gate) = (scene.push("new", &[base.clone(), top.clone()]), scene.stall(&top));
        scene.node.route(crate::HOST, None, &scene.registry.url());
        scene.node.pull(&name("old")).unwrap();
        scene.node.route(crate::HOST, Some(scene.daemon.address()), crate::NOWHERE);
        scene.registry.forget();

        let pull = scene.start_pull("new");
        gate.wait_for(1);
        scene.node.remove(&name("old"));
        eventually("the old layer is collected", || {
            !scene.node.snapshot_directories().iter().any(|it| it.join("old").exists())
        });
        gate.open();
        pull.wait().unwrap();

        let record = scene.record(&image);
        assert!(record["layers"] == 1 && record["reused_layers"] == 1, "{release:?}: {record}");
        assert_eq!(scene.registry.count(When::blob(&base.blob)), 0, "{release:?}");
        scene.assert_only_snapshots_of(&["base", "top"]);
    }
}

#[test]
fn two_pulls_unpack_a_shared_layer_once_even_if_the_first_is_cancelled() {
    let sandbox = Sandbox::enter();
    for cancels_first in [false, true] {
        let scene = Scene::start(&sandbox, Release::V2);
        let (base, own) = (layer("base"), layer("two"));
        scene.push("one", &[base.clone(), layer("one")]);
        let (second, gate) = (scene.push("two", &[base.clone(), own.clone()]), scene.stall(&base));
        let mut pulls = vec![scene.start_pull("one")];
        gate.wait_for(1);
        pulls.push(scene.start_pull("two"));
        eventually("both are held", || scene.status()["running"].as_array().unwrap().len() == 2);
        eventually("both are staged", || {
            scene.node.ctr(&["snapshots", "list"]).matches("-staging").count() == 2
        });

        if cancels_first {
            drop(pulls.remove(0));
            eventually("the first has ended", || scene.status()["declined"]["cancelled"] == 1);
        }
        gate.open();
        pulls.into_iter().for_each(|pull| drop(pull.wait().unwrap()));

        assert_eq!(scene.record(&second)["reused_layers"], u64::from(!cancels_first));
        assert_eq!(scene.downloaded(&second), [false; 2]);
        scene.assert_only_snapshots_of(&["base", "two", "one"][..if cancels_first { 2 } else { 3 }]);
    }
}

#[test]
fn a_private_pull_that_began_without_nearpull_is_overtaken_from_containerds_own_downloads() {
    let sandbox = Sandbox::enter();
    for release in RELEASES {
        let (files, registry) = (tempfile::tempdir().unwrap(), Registry::with().auth(Auth::Basic).start());
        let (calls, go) = (files.path().join("calls"), files.path().join("go"));
        let inflate = format!(
            "echo >>{}; until [ -e {} ]; do sleep 0.05; done; exec gzip -d",
            calls.display(),
            go.display()
        );
        let slow_inflater = format!(
            "[stream_processors.slow]\naccepts = ['{}']\nreturns = '{}'\npath = '/bin/sh'\nargs = ['-c', '{inflate}']",
            Compression::Gzip.media_type(),
            Compression::None.media_type()
        );
        let node = CriNode::start(&sandbox, release, &std::env::temp_dir(), &slow_inflater);
        let layers = [layer("low"), layer("middle"), layer("high")];
        let image = Image::of_layers(&layers, &["v1"]);
        registry.push(APP, "v1", &image);
        registry.set_user("alice", "secret");
        registry.make_private(APP, &["alice"]);
        let gate = Gate::closed();
        registry.always(When::blob(&layers[2].blob), Fault::HoldAt(64 * KIB, gate.clone()));
        node.route(HOST, None, &registry.url());
        let pull = node.start_pull(&name("v1"), Some(("alice", "secret")), PATIENCE);
        eventually("containerd is at the first layer", || calls.exists());
        gate.wait_for(1);

        let scene = Scene::new(node, registry, |setup| setup);

        let committed = || scene.node.ctr(&["snapshots", "list"]).matches("Committed").count();
        eventually("the layers that have arrived are committed", || committed() == 2);
        gate.open();
        eventually("the last is too", || committed() == 3);
        std::fs::write(&go, "").unwrap();
        pull.wait().unwrap();
        assert_eq!((std::fs::read(&calls).unwrap().len(), scene.registry.bytes_sent()), (1, image.size()));
        scene.assert_only_snapshots_of(&["low", "middle", "high"]);
    }
}

#[test]
fn a_layer_that_the_cache_has_no_room_for_is_unpacked_all_the_same() {
    let node = CriNode::start(&Sandbox::enter(), Release::V2, &std::env::temp_dir(), "");
    let scene = Scene::new(node, Registry::start(), |setup| setup.set("cache.max_size", "2MiB"));
    let image = scene.push("v1", &[layer_of("large", 8 * MIB, Compression::Gzip)]);

    scene.node.pull(&name("v1")).unwrap();

    assert_eq!(scene.downloaded(&image), [false]);
    eventually("it takes none of the cache's room", || {
        let status: serde_json::Value =
            serde_json::from_slice(&scene.run(&["status", "--json"]).stdout).unwrap();
        status["disk"]["stored"].as_u64().unwrap() < MIB
    });
}

/// containerd 2.1 has three download slots for all its pulls together.
#[test]
fn small_pulls_pass_more_held_ones_than_containerd_has_download_slots() {
    let scene = Scene::start(&Sandbox::enter(), Release::V2);
    let held = ["a", "b", "c", "d"].map(|tag| scene.pull_halfway(tag));
    let small = scene.push("small", &[layer_of("small", KIB, Compression::Gzip)]);
    scene.push("direct", &[layer("direct")]);
    scene.node.route("direct.test", None, &scene.registry.url());

    scene.node.pull(&name("small")).unwrap();
    scene.node.pull(&format!("direct.test/{APP}:direct")).unwrap();

    assert_eq!(scene.downloaded(&small), [false]);
    for mut halfway in held {
        assert!(halfway.pull.is_running());
        halfway.gate.open();
        halfway.pull.wait().unwrap();
        assert_eq!(scene.downloaded(&halfway.image), [false; 2]);
    }
}

#[test]
fn a_hold_outlasts_containerds_timeout_for_a_pull_without_progress() {
    thread::scope(|scope| {
        for (release, settings) in
            [(Release::V1_7, ""), (Release::V2, ""), (Release::V2, "discard_unpacked_layers = true")]
        {
            scope.spawn(move || {
                let settings = format!("image_pull_progress_timeout = '6s'\ncontainerd = {{ {settings} }}");
                let node = CriNode::start(&Sandbox::enter(), release, &std::env::temp_dir(), &settings);
                let scene = Scene::new(node, Registry::start(), |setup| setup);
                let halfway = scene.pull_halfway("v1");

                thread::sleep(Duration::from_secs(13));
                halfway.gate.open();

                halfway.pull.wait().unwrap();
                assert_eq!(scene.downloaded(&halfway.image), [false; 2], "{release:?}");
            });
        }
    });
}

#[test]
fn layers_are_synced_where_containerd_would_sync_them() {
    let sandbox = Sandbox::enter();
    for (release, settings) in [
        (Release::V1_7, "image_pull_with_sync_fs = true"),
        (Release::V2, "image_pull_with_sync_fs = true"),
        (Release::V2, "[plugins.'io.containerd.service.v1.diff-service']\nsync_fs = true"),
    ] {
        let disk = sandbox.disk(256 * MIB);
        let node = CriNode::start(&sandbox, release, disk.path(), settings);
        let scene = Scene::new(node, Registry::start(), |setup| setup);
        let image = scene.push("v1", &[layer_of("file", 16 * MIB, Compression::None)]);
        let device = nearpull_testkit::real::run(&format!("findmnt -n -o SOURCE {}", disk.path().display()));
        let written = || {
            let stat =
                std::fs::read_to_string(format!("/sys/block/{}/stat", &device.trim()["/dev/".len()..]));
            stat.unwrap().split_whitespace().nth(6).unwrap().parse::<u64>().unwrap() * 512
        };
        let before = written();

        scene.node.pull(&name("v1")).unwrap();

        assert!(written() - before >= 16 * MIB, "{release:?}, {settings}");
        assert_eq!(scene.downloaded(&image), [false]);
        assert_eq!(scene.status()["readiness"]["syncs"], true);
    }
}
