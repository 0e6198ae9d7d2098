//! Whose pulls are unpacked, and on which nodes.

use nearpull_testkit::{
    Auth, Fault, Gate, PATIENCE, Registry, When, eventually,
    real::{CriNode, Release, Sandbox},
};

use super::{RELEASES, Scene, layer, name};
use crate::{APP, HOST};

const LOGIN: (&str, &str) = ("alice", "secret-of-alice");

fn private_scene(sandbox: &Sandbox, release: Release) -> Scene {
    let registry = Registry::with().auth(Auth::Bearer).cdn().start();
    registry.set_user(LOGIN.0, LOGIN.1);
    registry.make_private(APP, &[LOGIN.0]);
    Scene::new(CriNode::start(sandbox, release, &std::env::temp_dir(), ""), registry, |setup| setup)
}

#[test]
fn a_private_image_is_unpacked_with_the_pods_login_and_not_without() {
    let sandbox = Sandbox::enter();
    for release in RELEASES {
        let scene = private_scene(&sandbox, release);
        let image = scene.push("v1", &[layer("secret")]);
        scene.daemon.client(HOST, APP).with_login(LOGIN.0, LOGIN.1).pull("v1", &image).unwrap();
        assert_eq!(scene.record(&image)["declined"]["reason"], "other_client");

        scene.node.pull(&name("v1")).unwrap_err();
        scene.assert_only_snapshots_of(&[]);

        scene.node.start_pull(&name("v1"), Some(LOGIN), PATIENCE).wait().unwrap();
        assert_eq!(scene.downloaded(&image), [false], "{release:?}");
        scene.assert_only_snapshots_of(&["secret"]);
    }
}

#[test]
fn in_an_outage_a_kept_private_image_starts_only_with_the_login_that_pulled_it() {
    let sandbox = Sandbox::enter();
    for (release, auth) in
        [(Release::V1_6, Auth::Bearer), (Release::V1_7, Auth::Basic), (Release::V2, Auth::Bearer)]
    {
        let (node, registry) = (
            CriNode::start(&sandbox, release, &std::env::temp_dir(), ""),
            Registry::with().auth(auth).start(),
        );
        registry.set_user(LOGIN.0, LOGIN.1);
        registry.make_private(APP, &[LOGIN.0]);
        let mut scene =
            Scene::new(node, registry, |setup| setup.set("keep.images", [HOST]).set("keep.private", true));
        let image = scene.push("v1", &[layer("secret")]);
        scene.node.start_pull(&name("v1"), Some(LOGIN), PATIENCE).wait().unwrap();
        scene.wait_until_whole(&image);
        scene.node.remove(&name("v1"));
        scene.registry.stop();
        scene.daemon = scene.daemon.restart();

        for wrong in [None, Some((LOGIN.0, "wrong"))] {
            scene.node.start_pull(&name("v1"), wrong, PATIENCE).wait().unwrap_err();
        }
        scene.node.start_pull(&name("v1"), Some(LOGIN), PATIENCE).wait().unwrap();
    }
}

#[test]
fn a_cancelled_pull_leaves_no_layer() {
    let sandbox = Sandbox::enter();
    for release in RELEASES {
        let scene = Scene::start(&sandbox, release);
        let halfway = scene.pull_halfway("v1");

        drop(halfway.pull);

        assert_eq!(scene.record(&halfway.image)["declined"]["reason"], "cancelled", "{release:?}");
        scene.assert_only_snapshots_of(&[]);
    }
}

#[test]
fn another_client_does_not_pass_for_containerd_after_containerd_was_killed_in_the_same_pull() {
    let sandbox = Sandbox::enter();
    for release in RELEASES {
        let mut scene = Scene::start(&sandbox, release);
        let (image, gate) = (scene.push("v1", &[layer("a")]), Gate::closed());
        scene.registry.once(When::blob(&image.config), Fault::Hold(gate.clone()));
        scene.node.route(HOST, None, &scene.registry.url());
        let _pull = scene.start_pull("v1");
        gate.wait_for(1);
        scene.node.restart();
        assert!(scene.node.ctr(&["content", "active"]).contains(image.config.digest()), "{release:?}");
        // A download that began this recently is taken to be running.
        std::thread::sleep(std::time::Duration::from_secs(3));

        eventually("the agent is back, and sees a pull", || {
            scene.daemon.client(HOST, APP).pull("v1", &image).unwrap();
            scene.status()["declined"]["other_client"].is_number()
        });

        assert_eq!(scene.status()["layers"], 0, "{release:?}");
    }
}

#[test]
fn a_node_with_another_default_snapshotter_or_a_lazy_one_pulls_as_before_and_doctor_says_why() {
    let sandbox = Sandbox::enter();
    // The second setting keeps containerd 2.1 from its transfer service, which needs more settings for that snapshotter.
    let default = "containerd.snapshotter = 'native'\nmax_concurrent_downloads = 4";
    let handler =
        "containerd.runtimes.vm = { runtime_type = 'io.containerd.runc.v2', snapshotter = 'stargz' }";
    for (release, settings) in
        [(Release::V1_6, default), (Release::V2, default), (Release::V1_7, handler), (Release::V2, handler)]
    {
        let settings = format!("containerd.runtimes.runc.runtime_type = 'io.containerd.runc.v2'\n{settings}");
        let node = CriNode::start(&sandbox, release, &std::env::temp_dir(), &settings);
        let scene = Scene::unready(node, Registry::start(), |setup| setup);
        let image = scene.push("v1", &[layer("a")]);
        eventually("doctor names the snapshotter", || scene.text("doctor").contains("uses the snapshotter"));

        scene.node.pull(&name("v1")).unwrap();

        assert_eq!(scene.downloaded(&image), [true], "{release:?}, {settings}");
        assert_eq!(scene.status()["active"], false);
    }
}
