//! The agent unpacks into containers/storage, beside the library itself.

#[path = "crio/faults.rs"]
mod faults;
#[path = "crio/results.rs"]
mod results;
#[path = "crio/signatures.rs"]
mod signatures;

use std::path::Path;

use nearpull_testkit::{
    Blob, Compression, Daemon, Finish, Image, KIB, Layer, Process, Registry, Setup, TarEntry, eventually,
    real::{Puller, Sandbox, StorageNode},
    tar,
};
use serde_json::Value;

use crate::{APP, HOST, nearpull};

fn layer(name: &str) -> Layer {
    Layer::new(tar(&[TarEntry::file(name, Blob::generate(256 * KIB).bytes())]), Compression::Gzip)
}

fn name(tag: &str) -> String {
    format!("{HOST}/{APP}:{tag}")
}

struct Scene {
    agent: Process,
    daemon: Daemon,
    node: StorageNode,
    registry: Registry,
}

impl Scene {
    fn start(sandbox: &Sandbox, puller: Puller) -> Self {
        Self::on(sandbox, puller, &std::env::temp_dir())
    }

    fn on(sandbox: &Sandbox, puller: Puller, disk: &Path) -> Self {
        Self::new(sandbox, puller, disk, Registry::start(), |setup| setup)
    }

    fn new(
        sandbox: &Sandbox,
        puller: Puller,
        disk: &Path,
        registry: Registry,
        adjust: impl FnOnce(Setup) -> Setup,
    ) -> Self {
        let mirror = "127.0.0.1:7439";
        let node = StorageNode::start(sandbox, puller, disk, HOST, mirror.parse().ok(), registry.address());
        let setup = node.with_unpacking(adjust(nearpull(&registry.url()))).listen(&[mirror]);
        let daemon = setup.set("unpack.min_free", "1MiB").set("upstream.stall_timeout", "10m").start();
        let scene = Self { agent: daemon.setup.start_agent(), daemon, node, registry };
        scene.wait_until_active();
        scene
    }

    fn text(&self, arguments: &[&str]) -> String {
        let (setup, mut command) = (&self.daemon.setup, self.daemon.setup.program());
        command.args(arguments).arg("--config").arg(setup.config_file());
        String::from_utf8(command.arg("--cache-dir").arg(setup.cache_dir()).finish().stdout).unwrap()
    }

    fn status(&self) -> Value {
        serde_json::from_str::<Value>(&self.text(&["status", "--json"])).unwrap_or_default()["unpacking"]
            .take()
    }

    #[track_caller]
    fn wait_until_active(&self) {
        self.agent.wait_for_log("ready to unpack");
        eventually("the agent watches pulls", || self.status()["active"] == true);
    }

    fn restart_agent(&mut self) {
        self.agent.kill();
        self.agent = self.daemon.setup.start_agent();
        self.wait_until_active();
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
}
