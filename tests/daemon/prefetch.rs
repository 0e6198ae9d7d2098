//! What the proxy lets a prefetch read, with which credentials, on whose quota, and how a pull joins it.

use std::{fs::File, io::Read, thread};

use nearpull_admin::{
    Client, Error, Failure, FailureKind, ImageDescription, LayerReader, PrefetchAccess,
    PrefetchKind::{self, Bound, Guess},
    PrefetchLayersRequest, PrefetchRequest, Warmed,
};
use nearpull_testkit::{Blob, Daemon, Fault, Gate, Image, KIB, MIB, Registry, When, eventually};

use crate::scene::*;

/// The agent's calls for one image.
pub struct Prefetch {
    daemon: Client,
    pub request: PrefetchRequest,
}

fn call<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Failure> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(call)?)
}

impl Prefetch {
    pub fn new(daemon: &Daemon, kind: PrefetchKind, tag: &str) -> Self {
        let daemon = Client::new(daemon.setup.cache_dir());
        eventually("the admin socket opens", || call(daemon.hello()).is_ok());
        Self {
            daemon,
            request: PrefetchRequest {
                image: format!("{HOST}/{APP}:{tag}").parse().unwrap(),
                kind,
                access: PrefetchAccess::Node,
            },
        }
    }

    pub fn describe(&self) -> Result<ImageDescription, Failure> {
        call(self.daemon.prefetch_describe(&self.request))
    }

    /// As the agent goes about it: by the digest that the tag has, or that a hint gives.
    pub fn with(mut self, access: PrefetchAccess) -> Result<Self, Failure> {
        self.request.access = access;
        self.request.image.reference =
            nearpull_oci::Reference::Digest(call(self.daemon.prefetch_resolve(&self.request))?);
        Ok(self)
    }

    fn layers(&self, skip: usize) -> Result<Warmed, Failure> {
        let request = PrefetchLayersRequest { of: self.request.clone(), skip, except: Vec::new() };
        call(async { self.daemon.prefetch_layers(&request).await?.finish(|_| {}).await })
    }

    pub fn all(&self) -> Result<Warmed, Failure> {
        self.describe().and_then(|_| self.layers(0))
    }

    pub fn stream(&self, reader: fn(PrefetchRequest) -> LayerReader, layer: &Blob) -> Result<usize, Failure> {
        let reader = reader(self.request.clone());
        let request = nearpull_admin::LayerRequest {
            reader,
            digest: layer.digest().parse().unwrap(),
            size: None,
            blob: Default::default(),
        };
        let socket = call(self.daemon.open_layer(&request))?.bytes;
        Ok(File::from(socket).read_to_end(&mut Vec::new()).unwrap())
    }
}

fn manifest_downloads(registry: &Registry) -> Vec<Option<String>> {
    let gets = registry.requests(When::manifests().method("GET"));
    gets.into_iter().filter(|get| get.status == 200).map(|get| get.user).collect()
}

fn state_a_quota(registry: &Registry) {
    let headers = Fault::edit(|_, reply| {
        reply.header("ratelimit-limit", "100;w=21600").header("ratelimit-remaining", "50;w=21600")
    });
    registry.always(When::manifests(), headers);
}

#[test]
fn a_prefetch_and_its_pull_together_cost_what_the_pull_alone_would() {
    let (registry, image) = (hub(), Image::new(&[MIB, KIB]).multi_platform());
    registry.push(APP, "v1", &image);
    state_a_quota(&registry);
    let daemon = nearpull(&registry).start();
    let prefetch = Prefetch::new(&daemon, Bound, "v1");

    assert_eq!(
        call(prefetch.daemon.prefetch_resolve(&prefetch.request)).unwrap().to_string(),
        image.digest()
    );
    assert_eq!(manifest_downloads(&registry).len(), 0);
    prefetch.all().unwrap();
    app(&daemon).pull("v1", &image).unwrap();

    assert_eq!(manifest_downloads(&registry).len(), 2, "the index and one manifest");
    assert_eq!(registry.bytes_sent_of(&image.layers[0]), MIB);
}

#[test]
fn layers_that_the_runtime_has_are_not_fetched() {
    let (registry, image) = registry_with_image(&[KIB, 2 * KIB]);
    let daemon = nearpull(&registry).start();
    assert_eq!(Prefetch::new(&daemon, Bound, "v1").layers(1).unwrap().size, 2 * KIB);
    assert_eq!(registry.count(When::blob(&image.layers[0])), 0);
}

#[test]
fn a_prefetch_waits_for_the_manifest_that_a_pull_is_downloading() {
    let (registry, image) = registry_with_image(&[KIB]);
    let gate = Gate::closed();
    registry.always(When::manifests().method("GET"), Fault::HoldAt(1, gate.clone()));
    let daemon = nearpull(&registry).start();
    thread::scope(|scope| {
        scope.spawn(|| app(&daemon).pull("v1", &image).unwrap());
        gate.wait_for(1);
        let heads = registry.count(When::manifests().method("HEAD"));
        scope.spawn(|| Prefetch::new(&daemon, Bound, "v1").all().unwrap());
        eventually("the prefetch has the tag", || registry.count(When::manifests().method("HEAD")) > heads);
        registry.wait_until_quiet(std::time::Duration::from_millis(200));
        gate.open();
    });
    assert_eq!(manifest_downloads(&registry).len(), 1);
}

#[test]
fn a_pull_joins_a_guess_and_takes_the_layers_that_wait_behind_another_guess() {
    let (registry, stuck) = registry_with_image(&[4 * MIB]);
    let (image, gate) = (Image::new(&[MIB, MIB]), Gate::closed());
    registry.push(APP, "v2", &image);
    registry.always(When::blob(&stuck.layers[0]), Fault::HoldAt(KIB, gate.clone()));
    let daemon = nearpull(&registry).set("upstream.connections", 1).start();
    let [first, second] = ["v1", "v2"].map(|tag| Prefetch::new(&daemon, Guess, tag));
    second.describe().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| first.all().unwrap());
        gate.wait_for(1);
        let second = scope.spawn(|| second.layers(0).unwrap());
        eventually("both are under way", || call(first.daemon.status()).unwrap().fills.len() == 3);
        assert_eq!(registry.count(When::blob(&image.layers[0])), 0, "a guess has only spare capacity");

        app(&daemon).pull("v2", &image).unwrap();

        second.join().unwrap();
        gate.open();
    });
    assert_eq!(image.layers.iter().map(|layer| registry.bytes_sent_of(layer)).sum::<u64>(), 2 * MIB);
}

#[test]
fn a_guess_downloads_no_manifest_from_a_registry_that_counts_them() {
    let (registry, image) = registry_with_image(&[KIB]);
    state_a_quota(&registry);
    let daemon = nearpull(&registry).start();
    let guess = Prefetch::new(&daemon, Guess, "v1");

    let refusal = guess.all().unwrap_err();
    assert!(refusal.kind == FailureKind::Denied && refusal.message.contains("quota"), "{refusal}");
    assert_eq!(manifest_downloads(&registry).len(), 0);

    app(&daemon).manifest("v1").get().assert_status(200);
    guess.all().unwrap();
    daemon.wait_until_stored(HOST, image.blobs());
    assert_eq!(manifest_downloads(&registry).len(), 1);
}

#[test]
fn with_challenge_first_the_manifest_is_left_to_the_pods_own_credentials() {
    let registry = hub();
    let image = push_image(&registry, &[KIB]);
    registry.set_user("alice", &password("alice"));
    let daemon = nearpull(&registry).set_for(HOST, "challenge_first", true).start();

    assert_eq!(Prefetch::new(&daemon, Bound, "v1").all().unwrap_err().kind, FailureKind::NeedsLogin);
    app_as(&daemon, "alice").pull("v1", &image).unwrap();
    assert_eq!(manifest_downloads(&registry), [Some("alice".into())]);
}

#[test]
fn nothing_is_asked_of_a_registry_that_the_runtime_would_reach_by_itself() {
    let (registry, _) = registry_with_image(&[KIB]);
    for (key, registries) in [("runtime.direct", [HOST]), ("allowed_registries", ["other.test"])] {
        let daemon = nearpull(&registry).set(key, registries).start();
        assert_eq!(Prefetch::new(&daemon, Bound, "v1").all().unwrap_err().kind, FailureKind::Denied, "{key}");
    }
    let daemon = nearpull(&registry).start();
    let prefetch = Prefetch::new(&daemon, Bound, "v1");
    call(prefetch.daemon.set_bypass(true)).unwrap();
    assert_eq!(prefetch.all().unwrap_err().kind, FailureKind::Denied);
    assert_eq!(registry.count(When::any()), 0);
}
