//! Whatever goes wrong, containerd finishes the pull from the committed layers, and nothing is left behind.

use nearpull_testkit::{
    Compression, Fault, Layer, MIB, Registry, Signal, TarEntry, When, eventually,
    real::{CriNode, Release, Sandbox},
    tar,
};

use super::{Halfway, RELEASES, Scene, layer, layer_of, name};

/// Lets the pull go on once nearpull has let go of it.
#[track_caller]
fn assert_containerd_finishes(scene: &Scene, Halfway { pull, gate, image }: Halfway) {
    eventually("containerd asks for the second layer", || {
        scene.node.ctr(&["content", "active"]).contains(image.layers[1].digest())
    });
    gate.open();
    pull.wait().unwrap();
    assert_eq!(scene.downloaded(&image), [false, true]);
}

#[test]
fn the_agent_is_killed() {
    let sandbox = Sandbox::enter();
    for release in RELEASES {
        let mut scene = Scene::start(&sandbox, release);
        let halfway = scene.pull_halfway("v1");

        scene.agent.kill();

        assert_containerd_finishes(&scene, halfway);
        assert_eq!(scene.status()["declined"]["agent"], 1);
        assert!(scene.node.ctr(&["leases", "list"]).contains("gc.expire"), "no agent need come back");
        scene.agent = scene.daemon.setup.start_agent();
        scene.assert_only_snapshots_of(&["v1-low", "v1-high"]);
    }
}

#[test]
fn the_agent_freezes_and_later_wakes() {
    let scene = Scene::start(&Sandbox::enter(), Release::V2);
    let halfway = scene.pull_halfway("v1");

    scene.agent.signal(Signal::STOP);

    assert_containerd_finishes(&scene, halfway);
    scene.agent.signal(Signal::CONT);
    scene.assert_only_snapshots_of(&["v1-low", "v1-high"]);
    scene.wait_until_active();
}

#[test]
fn a_pod_that_is_deleted_gracefully_finishes_the_pull_first() {
    let mut scene = Scene::start(&Sandbox::enter(), Release::V2);
    let Halfway { pull, gate, image } = scene.pull_halfway("v1");

    scene.agent.signal(Signal::TERM);
    scene.daemon.signal(Signal::TERM);
    // A further turn of the held config shows that both have gone on.
    std::thread::sleep(std::time::Duration::from_secs(3));
    gate.open();

    pull.wait().unwrap();
    assert!(scene.agent.wait().success() && scene.daemon.wait().success());
    assert_eq!(scene.registry.bytes_sent(), image.size());
    scene.assert_only_snapshots_of(&["v1-low", "v1-high"]);
}

#[test]
fn the_agent_is_stopped_and_cleans_up_when_its_grace_is_over() {
    let node = CriNode::start(&Sandbox::enter(), Release::V2, &std::env::temp_dir(), "");
    let mut scene = Scene::new(node, Registry::start(), |setup| setup.set("shutdown_grace", "1s"));
    let halfway = scene.pull_halfway("v1");

    assert!(scene.agent.stop().success());

    assert_containerd_finishes(&scene, halfway);
    scene.assert_only_snapshots_of(&["v1-low", "v1-high"]);
}

#[test]
fn a_damaged_cache_costs_no_unpacking() {
    let scene = Scene::start(&Sandbox::enter(), Release::V2);
    let layers = [layer_of("large", 6 * MIB, Compression::Gzip), layer("small")];
    let image = scene.push("v1", &layers);
    scene.daemon.client(crate::HOST, crate::APP).pull("v1", &image).unwrap();
    scene.daemon.wait_until_stored(crate::HOST, image.blobs());
    image.layers.iter().for_each(|blob| scene.daemon.rot(crate::HOST, blob, blob.size() - 100));

    scene.node.pull(&name("v1")).unwrap();

    eventually("both layers are unpacked", || scene.status()["layers"] == 2);
}

#[test]
fn the_daemon_is_killed_or_upgraded() {
    let sandbox = Sandbox::enter();
    for is_upgrade in [false, true] {
        let mut scene = Scene::start(&sandbox, Release::V2);
        scene.allow_fallback();
        let halfway = scene.pull_halfway("v1");

        let setup = scene.daemon.setup.clone();
        let _old = if is_upgrade { Some(std::mem::replace(&mut scene.daemon, setup.start())) } else { None };
        if !is_upgrade {
            scene.daemon.kill();
        }

        assert_containerd_finishes(&scene, halfway);
        if !is_upgrade {
            scene.daemon = setup.start();
        }
        scene.assert_only_snapshots_of(&["v1-low", "v1-high"]);
        scene.wait_until_active();
    }
}

#[test]
fn containerd_is_restarted_and_the_kubelets_next_attempt_succeeds() {
    let sandbox = Sandbox::enter();
    for release in RELEASES {
        let mut scene = Scene::start(&sandbox, release);
        let halfway = scene.pull_halfway("v1");

        scene.node.restart();

        halfway.pull.wait().unwrap_err();
        scene.record(&halfway.image);
        eventually("the history says what ended it", || {
            let pulls = scene.text("pulls");
            pulls.contains("the runtime restarted") && pulls.contains(" >") && !pulls.contains("complete")
        });
        halfway.gate.open();
        scene.node.pull(&name("v1")).unwrap();
        scene.assert_only_snapshots_of(&["v1-low", "v1-high"]);
    }
}

#[test]
fn the_off_switch_is_turned_on() {
    let scene = Scene::start(&Sandbox::enter(), Release::V2);
    scene.allow_fallback();
    let halfway = scene.pull_halfway("v1");

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(nearpull_admin::Client::new(scene.daemon.setup.cache_dir()).set_bypass(true)).unwrap();

    assert_containerd_finishes(&scene, halfway);
    scene.assert_only_snapshots_of(&["v1-low", "v1-high"]);
}

#[test]
fn the_disk_reaches_its_floor() {
    let sandbox = Sandbox::enter();
    let disk = sandbox.disk(256 * MIB);
    let node = CriNode::start(&sandbox, Release::V2, disk.path(), "");
    let scene = Scene::new(node, Registry::start(), |setup| setup.set("unpack.min_free", "100MiB"));
    let zeros = Layer::new(tar(&[TarEntry::file("large", vec![0; 80 * MIB as usize])]), Compression::Zstd);
    let image = scene.push("v1", &[zeros]);
    disk.fill(120 * MIB);

    scene.node.pull(&name("v1")).unwrap();

    assert_eq!(scene.record(&image)["declined"]["reason"], "disk");
    scene.assert_only_snapshots_of(&["large"]);
}

#[test]
fn a_download_fails_for_nearpull_alone() {
    let scene = Scene::start(&Sandbox::enter(), Release::V2);
    scene.allow_fallback();
    let image = scene.push("v1", &[layer("a")]);
    let is_ours = |agent: &str| agent.starts_with("nearpull");
    let refuse = Fault::choose(move |request, _| {
        request.headers.get("user-agent").is_some_and(is_ours).then(|| Fault::status(404))
    });
    scene.registry.always(When::blob(&image.layers[0]), refuse);

    scene.node.pull(&name("v1")).unwrap();

    assert_eq!(scene.record(&image)["declined"]["reason"], "download");
    scene.assert_only_snapshots_of(&["a"]);
}

/// Such an image would otherwise put its files in place of another image's.
#[test]
fn a_layer_that_claims_another_layers_diff_id_is_never_committed() {
    let scene = Scene::start(&Sandbox::enter(), Release::V2);
    let (base, honest) = (layer_of("base", 4 * MIB, Compression::Gzip), layer("honest"));
    let forged = Layer { diff_id: honest.diff_id.clone(), ..layer("forged") };
    let image = scene.push("forged", &[base.clone(), forged, layer("above")]);
    scene.push("honest", &[base, honest]);

    let error = scene.node.pull(&name("forged")).unwrap_err();

    assert!(error.contains("wrong diff id"), "{error}");
    let record = scene.record(&image);
    assert!(record["declined"]["reason"] == "layer" && record["layers"] == 1, "{record}");
    scene.node.pull(&name("honest")).unwrap();
    scene.assert_only_snapshots_of(&["base", "honest"]);
}
