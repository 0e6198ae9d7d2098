//! Where nearpull writes the runtime's configuration, nothing else that holds its port is trusted.

use std::fs;

use nearpull_testkit::{
    Auth, Finish, Image, KIB, PATIENCE, Registry, Setup, eventually,
    real::{CriNode, Release, Sandbox},
};

use crate::{APP, HOST, IMAGE, nearpull};

fn for_node(node: &CriNode, registry: &Registry) -> Setup {
    let setup = nearpull(&registry.url())
        .listen(&["127.0.0.1:7439"])
        .set("runtime.kind", "containerd")
        .set("runtime.hosts_dir", node.hosts_dir());
    setup.set("runtime.containerd_config", node.hosts_dir().with_file_name("config.toml"))
}

#[test]
fn another_holder_of_the_port_gets_no_request_and_the_pull_goes_to_the_registry() {
    let sandbox = Sandbox::enter();
    for release in [Release::V1_6, Release::V1_7, Release::V2] {
        let (node, registry) = (
            CriNode::start(&sandbox, release, &std::env::temp_dir(), ""),
            Registry::with().auth(Auth::Basic).start(),
        );
        let image = Image::unpackable(&[64 * KIB]);
        registry.push(APP, "v1", &image);
        registry.set_user("alice", "secret");
        registry.make_private(APP, &["alice"]);
        node.route(HOST, None, &registry.url());
        let setup = for_node(&node, &registry);
        let pull = || {
            node.start_pull(IMAGE, Some(("alice", "secret")), PATIENCE).wait().unwrap();
            node.remove(IMAGE);
        };
        let mut install = setup.program();
        assert!(
            install
                .args(["install", "--config"])
                .arg(setup.config_file())
                .arg("--cache-dir")
                .arg(setup.cache_dir())
                .finish()
                .status
                .success()
        );

        // This one speaks both HTTP and TLS, with a certificate of its own.
        let impostor = nearpull(&registry.url()).listen(&["127.0.0.1:7439"]).start();
        pull();
        assert!(impostor.files("v1/manifests").is_empty() && impostor.files("v1/blobs").is_empty());
        drop(impostor);

        let daemon = setup.start();
        eventually("a pull goes through nearpull", || {
            pull();
            daemon.blob_file(HOST, &image.layers[0]).exists()
        });
    }
}

#[test]
fn a_wiped_cache_fails_no_pull_and_the_agent_has_the_runtime_trust_the_new_certificate() {
    let (node, registry) =
        (CriNode::start(&Sandbox::enter(), Release::V2, &std::env::temp_dir(), ""), Registry::start());
    node.route(HOST, None, &registry.url());
    let setup = for_node(&node, &registry);
    let _agent = setup.start_agent();
    for _ in 0..2 {
        let daemon = setup.start();
        eventually("a pull goes through nearpull", || {
            let image = Image::unpackable(&[KIB]);
            registry.push(APP, "v1", &image);
            node.pull(IMAGE).unwrap();
            !daemon.files("v1/blobs").is_empty()
        });
        drop(daemon);
        eventually("the cache is wiped", || fs::remove_dir_all(setup.cache_dir()).is_ok());
    }
}
