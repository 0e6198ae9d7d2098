//! The account of pulls that real containerd makes over CRI, and what it reports in an outage.

use nearpull_testkit::{
    Blob, Compression, Daemon, Fault, Finish, Image, Layer, MIB, Process, Registry, Setup, TarEntry, When,
    eventually,
    real::{CriNode, Release, Sandbox},
    tar,
};
use serde_json::{Value, json};

use crate::{APP, HOST, IMAGE, NOWHERE, nearpull};

const RELEASES: [Release; 3] = [Release::V1_6, Release::V1_7, Release::V2];

struct Scene {
    _agent: Process,
    daemon: Daemon,
    node: CriNode,
    registry: Registry,
}

fn layer(name: &str) -> Layer {
    Layer::new(tar(&[TarEntry::file(name, Blob::generate(MIB).bytes())]), Compression::Gzip)
}

impl Scene {
    /// The agent has containerd's socket either way: for unpacking, or for warming.
    fn start(sandbox: &Sandbox, release: Release, unpacks: bool) -> Self {
        let (node, registry) =
            (CriNode::start(sandbox, release, &std::env::temp_dir(), ""), Registry::start());
        let setup = node.with_unpacking(nearpull(&registry.url())).listen(&["127.0.0.1:7439"]);
        let setup: Setup = match unpacks {
            true => setup.set("unpack.min_free", "1MiB"),
            false => {
                let setup = setup.set("unpack.enabled", false).set("agent.warm_runtime", true);
                setup.set("agent.runtime_socket", node.socket())
            }
        };
        let daemon = setup.start();
        node.route(HOST, Some(daemon.address()), NOWHERE);
        let scene = Self { _agent: setup.start_agent(), daemon, node, registry };
        eventually("the agent is at work", || {
            let status = scene.json("status");
            status["agent"].is_object() && (!unpacks || status["unpacking"]["active"] == true)
        });
        scene
    }

    fn json(&self, name: &str) -> Value {
        let setup = &self.daemon.setup;
        let output = setup.program().args([name, "--json", "--cache-dir"]).arg(setup.cache_dir()).finish();
        serde_json::from_slice(&output.stdout).unwrap_or_default()
    }

    /// Pulls an image of these layers, and returns its record.
    #[track_caller]
    fn pull(&self, tag: &str, layers: &[Layer]) -> Value {
        let image = Image::of_layers(layers, &[tag]).multi_platform();
        self.registry.push(APP, tag, &image);
        self.node.pull(&format!("{HOST}/{APP}:{tag}")).unwrap();
        self.daemon.wait_for_log(&format!("image pull image={HOST}/{APP}:{tag} "));
        let pulls = self.json("pulls").as_array().unwrap().clone();
        let pull = pulls.into_iter().rfind(|pull| pull["tag"] == tag).unwrap();
        assert_eq!(pull["digest"], image.digest());
        pull
    }
}

fn kinds(pull: &Value) -> Vec<&str> {
    pull["steps"].as_array().unwrap().iter().map(|step| step["kind"].as_str().unwrap()).collect()
}

fn each_pull_is_one_record(release: Release, unpacks: bool) {
    let sandbox = Sandbox::enter();
    let scene = Scene::start(&sandbox, release, unpacks);
    let layers = ["base", "app", "patch"].map(layer);
    let unpack = if unpacks { &["unpack"][..] } else { &[] };

    let first = scene.pull("v1", &layers[..2]);
    let expected =
        [&["tag", "manifest", "manifest", "config"], unpack, &["layer", "layer", "runtime"]].concat();
    assert_eq!((kinds(&first), &first["result"]), (expected, &json!("complete")), "{first:#}");
    let present = layers[0].blob.size() + layers[1].blob.size();
    assert!(first["bytes"]["registry"].as_u64() > Some(present) && first["bytes"]["cache"] == 0, "{first:#}");
    assert!(first["time"]["unpacking"].as_f64() > Some(0.0), "{first:#}");

    let second = scene.pull("v2", &layers);
    let counts = ["layers", "layers_present", "bytes_present"].map(|name| second[name].as_u64().unwrap());
    assert_eq!(counts, [3, 2, present], "{second:#}");
    assert_eq!(scene.json("pulls").as_array().unwrap().len(), 2);
}

#[test]
fn each_pull_is_one_record_when_containerd_unpacks() {
    std::thread::scope(|scope| {
        RELEASES.map(|it| scope.spawn(move || each_pull_is_one_record(it, false))).len()
    });
}

#[test]
fn each_pull_is_one_record_when_nearpull_unpacks() {
    std::thread::scope(|scope| {
        RELEASES.map(|it| scope.spawn(move || each_pull_is_one_record(it, true))).len()
    });
}

#[test]
fn only_the_images_that_went_around_nearpull_are_counted_as_bypassed() {
    let sandbox = Sandbox::enter();
    let scene = Scene::start(&sandbox, Release::V2, false);
    scene.pull("through", &[layer("through")]);
    let direct = Registry::start();
    for tag in ["fallback", "unrouted"] {
        direct.push(APP, tag, &Image::of_layers(&[layer(tag)], &[tag]));
    }

    scene.registry.stop();
    scene.node.route(HOST, Some(scene.daemon.address()), &direct.url());
    scene.node.pull(&format!("{HOST}/{APP}:fallback")).unwrap();
    scene.node.route(HOST, None, &direct.url());
    scene.node.pull(&format!("{HOST}/{APP}:unrouted")).unwrap();

    eventually("both are counted", || scene.json("status")["pulls"]["hour"]["bypassed"].as_u64() >= Some(2));
    let pulls = scene.json("pulls");
    let bypassed = pulls.as_array().unwrap().iter().filter(|pull| pull["result"] == "bypassed");
    let mut causes: Vec<_> = bypassed.map(|pull| format!("{}: {}", pull["tag"], pull["cause"])).collect();
    causes.sort();
    assert!(
        causes.len() == 2 && causes[0].starts_with(r#""fallback": "the runtime fell back"#),
        "{causes:?}"
    );
    assert!(causes[1].starts_with(r#""unrouted": "nearpull saw no pull"#), "{causes:?}");
}

/// The kubelet copies this error into the pod's event.
#[test]
fn in_an_outage_containerds_error_names_the_registry_and_the_cause() {
    let sandbox = Sandbox::enter();
    let (registry, image) = (Registry::start(), Image::unpackable(&[MIB]));
    registry.push(APP, "v1", &image);
    for release in RELEASES {
        let node = CriNode::start(&sandbox, release, &std::env::temp_dir(), "");
        let error_with = |url: &str, cause: &str| {
            let daemon = nearpull(url).start();
            node.route(HOST, Some(daemon.address()), url);
            let error = node.pull(IMAGE).unwrap_err();
            let (_, shown) =
                error.split_once("the registry registry.test is unavailable: ").unwrap_or_default();
            assert!(shown.contains(cause), "{release:?}: {error}");
        };
        error_with(NOWHERE, "refused");
        registry.always(When::blob(&image.layers[0]), Fault::status(501));
        error_with(&registry.url(), "answered 501");
        registry.behave();
    }
}
