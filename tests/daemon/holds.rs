//! The proxy's side of unpacking: it holds a pull at its config while an agent, played here by the test, works.

use std::{fs::File, io::Read};

use nearpull_admin::{Error, FailureKind, HeldPull, Pulls};
use nearpull_testkit::{Blob, Client, Daemon, Image, KIB, When, eventually};
use tokio::runtime::Runtime;

use crate::scene::*;

struct Agent {
    pulls: Pulls,
    admin: nearpull_admin::Client,
    runtime: Runtime,
}

impl Agent {
    fn watch(daemon: &Daemon) -> Self {
        let (runtime, admin) =
            (Runtime::new().unwrap(), nearpull_admin::Client::new(daemon.setup.cache_dir()));
        let mut pulls = None;
        eventually("the proxy lets the agent watch", || {
            pulls = runtime.block_on(admin.watch_pulls()).ok();
            pulls.is_some()
        });
        Self { pulls: pulls.unwrap(), admin, runtime }
    }

    fn next(&mut self) -> HeldPull {
        loop {
            if let nearpull_admin::PullEvent::Held(pull) = self.runtime.block_on(self.pulls.next()).unwrap() {
                return pull;
            }
        }
    }

    fn renew(&self, pull: &HeldPull) -> Result<(), Error> {
        self.runtime.block_on(self.admin.renew_hold(&pull.id, false))
    }

    fn release(&self, pull: &HeldPull) {
        self.runtime.block_on(self.admin.release_hold(&pull.id)).unwrap();
    }

    fn read(&self, pull: &HeldPull, layer: &Blob) -> Result<Vec<u8>, Error> {
        let request = nearpull_admin::LayerRequest {
            reader: nearpull_admin::LayerReader::Hold(pull.id.clone()),
            digest: layer.digest().parse().unwrap(),
            size: None,
            blob: Default::default(),
        };
        let stream = self.runtime.block_on(self.admin.open_layer(&request))?;
        let mut bytes = Vec::new();
        File::from(stream.bytes).read_to_end(&mut bytes).unwrap();
        Ok(bytes)
    }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, Error>, kind: FailureKind) {
    assert!(matches!(&result, Err(Error::Failed(failure)) if failure.kind == kind), "{result:?}");
}

fn open_config(client: &Client, image: &Image) -> nearpull_testkit::Response {
    client.manifest("v1").get().assert_status(200);
    client.blob(&image.config).open()
}

#[test]
fn the_agent_reads_the_layers_as_the_client_and_only_while_the_pull_is_held() {
    let registry = hub();
    let (image, other) = (push_private_image(&registry), push_blob(&registry, KIB));
    let daemon = nearpull(&registry).start();
    let mut agent = Agent::watch(&daemon);

    let response = open_config(&app(&daemon).presenting(&registry.bearer(Some("alice"), APP)), &image);
    let pull = agent.next();

    assert_eq!(pull.config.as_bytes(), image.config.bytes());
    assert_eq!(agent.read(&pull, &image.layers[0]).unwrap(), image.layers[0].bytes());
    assert_fails(agent.read(&pull, &other), FailureKind::Invalid);
    agent.release(&pull);
    response.verify(&image.config).unwrap();
    assert_fails(agent.read(&pull, &image.layers[0]), FailureKind::NotFound);
    assert_eq!(registry.count(When::blob(&other)), 0);
}

#[test]
fn a_confirmed_pull_gets_one_byte_a_response_until_it_is_released() {
    let (registry, image) = registry_with_image(&[KIB]);
    let daemon = nearpull(&registry).start();
    let mut agent = Agent::watch(&daemon);
    let first = open_config(&app(&daemon), &image);
    let pull = agent.next();
    let resume = |offset| app(&daemon).blob(&image.config).range(&format!("{offset}-")).open();

    for mut response in [first].into_iter().chain((1..2).map(resume)) {
        agent.renew(&pull).unwrap();
        assert!(response.drain().is_err());
        assert_eq!(response.received, 1);
    }

    let last = resume(2);
    agent.release(&pull);
    assert_eq!(last.answer().unwrap().assert_status(206).body, image.config.bytes()[2..]);
}

#[test]
fn a_pull_goes_on_when_the_agent_hangs_up_or_never_answers() {
    let (registry, image) = registry_with_image(&[KIB]);
    let daemon = nearpull(&registry).start();

    let mut agent = Agent::watch(&daemon);
    let response = open_config(&app(&daemon), &image);
    agent.next();
    drop(agent);
    response.verify(&image.config).unwrap();

    let mut silent = Agent::watch(&daemon);
    open_config(&app(&daemon), &image).verify(&image.config).unwrap();
    silent.next();
    eventually("the proxy drops the agent, for which later pulls would wait too", || {
        silent.runtime.block_on(silent.pulls.next()).is_err()
    });
}

#[test]
fn a_hold_ends_when_its_client_leaves_or_the_off_switch_is_turned_on() {
    let (registry, image) = registry_with_image(&[KIB]);
    let daemon = nearpull(&registry).start();
    let mut agent = Agent::watch(&daemon);

    let response = open_config(&app(&daemon), &image);
    let pull = agent.next();
    drop(response);
    eventually("the hold ends", || agent.read(&pull, &image.layers[0]).is_err());

    let response = open_config(&app(&daemon), &image);
    let pull = agent.next();
    agent.runtime.block_on(agent.admin.set_bypass(true)).unwrap();
    assert_fails(agent.renew(&pull), FailureKind::NotFound);
    response.verify(&image.config).unwrap();
}

#[test]
fn a_pods_pull_is_never_held_and_a_second_agent_is_refused() {
    let (registry, image) = registry_with_image(&[KIB]);
    let own = Image::new(&[KIB]);
    registry.push("team/own", "v1", &own);
    let daemon = nearpull(&registry).set("pods.listen", "127.0.0.1:0").set("pods.registries", [HOST]).start();
    eventually("both listen", || daemon.addresses().len() == 2);
    let mut agent = Agent::watch(&daemon);

    app(&daemon).manifest("v1").get().assert_status(200);
    Client::new(daemon.addresses()[1], APP).ns(HOST).pull("v1", &image).unwrap();

    let _response = open_config(&daemon.client(HOST, "team/own"), &own);
    assert_eq!(agent.next().manifest_digest.to_string(), own.digest());
    assert_fails(agent.runtime.block_on(agent.admin.watch_pulls()).map(drop), FailureKind::Unavailable);
}
