//! The agent unpacks pulls that real containerd makes over CRI.

mod access;
mod blobs;
mod builders;
mod faults;
mod huge;
mod results;

use std::{fs, path::Path, process::Output};

use nearpull_testkit::{
    Blob, Compression, Daemon, Fault, Finish, Gate, Image, KIB, Layer, PATIENCE, Process, Registry, Setup,
    TarEntry, When, eventually,
    real::{CriCall, CriNode, Release, Sandbox},
    tar,
};
use serde_json::Value;

use crate::{APP, HOST, NOWHERE, nearpull};

const RELEASES: [Release; 3] = [Release::V1_6, Release::V1_7, Release::V2];

/// A layer with one file, `name`, of noise.
fn layer(name: &str) -> Layer {
    layer_of(name, 256 * KIB, Compression::Gzip)
}

fn layer_of(name: &str, size: u64, compression: Compression) -> Layer {
    Layer::new(tar(&[TarEntry::file(name, Blob::generate(size).bytes())]), compression)
}

fn name(tag: &str) -> String {
    format!("{HOST}/{APP}:{tag}")
}

/// containerd, the proxy and the agent. Unless a test gives it one, containerd has no registry to fall back to.
struct Scene {
    agent: Process,
    daemon: Daemon,
    node: CriNode,
    registry: Registry,
}

impl Scene {
    fn start(sandbox: &Sandbox, release: Release) -> Self {
        Self::new(CriNode::start(sandbox, release, &std::env::temp_dir(), ""), Registry::start(), |setup| {
            setup
        })
    }

    fn new(node: CriNode, registry: Registry, adjust: impl FnOnce(Setup) -> Setup) -> Self {
        let scene = Self::unready(node, registry, adjust);
        scene.wait_until_active();
        scene
    }

    fn unready(node: CriNode, registry: Registry, adjust: impl FnOnce(Setup) -> Setup) -> Self {
        let setup = node.with_unpacking(nearpull(&registry.url())).listen(&["127.0.0.1:7439"]);
        let setup = adjust(setup.set("unpack.min_free", "1MiB").set("upstream.stall_timeout", "10m"));
        let daemon = setup.start();
        node.route(HOST, Some(daemon.address()), NOWHERE);
        Self { agent: setup.start_agent(), daemon, node, registry }
    }

    fn allow_fallback(&self) {
        self.node.route(HOST, Some(self.daemon.address()), &self.registry.url());
    }

    fn run(&self, arguments: &[&str]) -> Output {
        let setup = &self.daemon.setup;
        let mut command = setup.program();
        command.args(arguments).arg("--config").arg(setup.config_file());
        command.arg("--cache-dir").arg(setup.cache_dir()).finish()
    }

    fn text(&self, command: &str) -> String {
        String::from_utf8(self.run(&[command]).stdout).unwrap()
    }

    fn status(&self) -> Value {
        serde_json::from_slice::<Value>(&self.run(&["status", "--json"]).stdout).unwrap_or_default()["unpacking"].take()
    }

    #[track_caller]
    fn wait_until_active(&self) {
        eventually("the agent watches pulls", || self.status()["active"] == true);
    }

    /// The record of the image's latest pull.
    #[track_caller]
    fn record(&self, image: &Image) -> Value {
        let find = || {
            let recent = self.status()["recent"].as_array().cloned().unwrap_or_default();
            recent.into_iter().rfind(|record| record["manifest"] == image.manifest.digest())
        };
        eventually("the pull is recorded", || find().is_some());
        find().unwrap()
    }

    fn push(&self, tag: &str, layers: &[Layer]) -> Image {
        let image = Image::of_layers(layers, &[tag]);
        self.registry.push(APP, tag, &image);
        image
    }

    /// Has the registry stop a little way into the layer until the gate opens.
    fn stall(&self, layer: &Layer) -> Gate {
        let gate = Gate::closed();
        self.registry.always(When::blob(&layer.blob), Fault::HoldAt(64 * KIB, gate.clone()));
        gate
    }

    fn start_pull(&self, tag: &str) -> CriCall {
        self.node.start_pull(&name(tag), None, PATIENCE)
    }

    /// Starts a pull of two layers, and returns once the first is committed and the second is half extracted.
    fn pull_halfway(&self, tag: &str) -> Halfway {
        let layers = [layer(&format!("{tag}-low")), layer(&format!("{tag}-high"))];
        let (image, gate) = (self.push(tag, &layers), self.stall(&layers[1]));
        let pull = self.start_pull(tag);
        gate.wait_for(1);
        self.wait_for_snapshot(&layers[0]);
        Halfway { pull, gate, image }
    }

    #[track_caller]
    fn wait_for_snapshot(&self, bottom: &Layer) {
        let is_committed = |line: &str| line.starts_with(&bottom.diff_id) && line.contains("Committed");
        eventually("the layer is committed", || {
            self.node.ctr(&["snapshots", "list"]).lines().any(is_committed)
        });
    }

    /// For each layer, whether containerd has downloaded and unpacked it itself.
    fn downloaded(&self, image: &Image) -> Vec<bool> {
        let (content, list) =
            (self.node.ctr(&["content", "list", "--quiet"]), self.node.ctr(&["snapshots", "list"]));
        let names =
            list.lines().filter_map(|line| line.split(' ').next()).filter(|name| name.starts_with("sha256:"));
        let labels: String = names.map(|name| self.node.ctr(&["snapshots", "info", name])).collect();
        let is_ours = |digest: &str| labels.contains(&format!("\"nearpull/blob\": \"{digest}\""));
        image
            .layers
            .iter()
            .map(|layer| content.contains(layer.digest()) && !is_ours(layer.digest()))
            .collect()
    }

    #[track_caller]
    fn wait_until_whole(&self, image: &Image) {
        eventually("containerd has every blob", || {
            let content = self.node.ctr(&["content", "list", "--quiet"]);
            image.layers.iter().all(|layer| content.contains(layer.digest()))
        });
    }

    /// Waits until nearpull's leases are gone and the disk has one snapshot for each of these files, and no other.
    #[track_caller]
    fn assert_only_snapshots_of(&self, files: &[&str]) {
        let names = |directory: &Path| {
            let entries = fs::read_dir(directory).into_iter().flatten().flatten();
            entries.map(|entry| entry.file_name().into_string().unwrap()).collect::<Vec<_>>().join(" ")
        };
        let mut expected = files.to_vec();
        expected.sort_unstable();
        eventually(&format!("the snapshots are those of {files:?}"), || {
            let mut found: Vec<_> =
                self.node.snapshot_directories().iter().map(|directory| names(directory)).collect();
            found.sort();
            found == expected && self.node.nearpull_leases() == 0
        });
    }
}

struct Halfway {
    pull: CriCall,
    gate: Gate,
    image: Image,
}
