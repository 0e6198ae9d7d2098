//! The listener for pods shares the cache, and none of the node's privileges or limits.

use nearpull_testkit::{Call, Client, Daemon, Fault, Gate, KIB, MIB, Setup, When, eventually};

use crate::scene::*;

fn start(setup: Setup) -> (Daemon, Client) {
    let daemon = setup.set("pods.listen", "127.0.0.1:0").set("pods.registries", [HOST]).start();
    eventually("both listen", || daemon.addresses().len() == 2);
    let pod = Client::new(daemon.addresses()[1], APP).ns(HOST);
    (daemon, pod)
}

#[test]
fn pods_share_the_cache_and_get_nothing_else() {
    let (registry, image) = registry_with_image(&[KIB]);
    let (daemon, pod) = start(nearpull(&registry).registry("other.test", &registry));
    warm_image(&daemon, &image);

    pod.pull("v1", &image).unwrap();
    assert_eq!(registry.bytes_sent(), image.size());
    assert_eq!(pod.clone().ns("other.test").manifest("v1").get().error(), (403, "DENIED".into()));
    for path in ["/metrics", "/healthz", "/readyz", "/v1/hello"] {
        Call::new(daemon.addresses()[1], path).get().assert_status(404);
    }
}

#[test]
fn share_private_never_applies_to_a_pod() {
    let registry = hub();
    let image = push_private_image(&registry);
    let (daemon, pod) = start(with_node_login(nearpull(&registry)).set_for(HOST, "share_private", true));
    warm_image(&daemon, &image);

    for call in [pod.manifest("v1"), pod.manifest(image.digest()), pod.blob(&image.config)] {
        call.get().assert_status(401);
    }
    pod.with_login("alice", &password("alice")).pull("v1", &image).unwrap();
    assert_eq!(registry.bytes_sent(), image.size() + 2, "a byte a blob shows that alice may read it too");
}

#[test]
fn a_source_outside_the_allowed_networks_is_refused() {
    let (registry, _) = registry_with_image(&[KIB]);
    let (_daemon, pod) = start(nearpull(&registry).set("pods.allowed_sources", ["198.51.100.0/24"]));

    assert!(pod.manifest("v1").try_send("GET").ok().is_none_or(|answer| answer.status == 403));
    assert_eq!(registry.count(When::any()), 0);
}

#[test]
fn pods_at_their_limits_hold_up_no_pull_of_the_node() {
    let (registry, image) = registry_with_image(&[MIB]);
    let endless = push_blob(&registry, MIB);
    registry.always(When::blob(&endless), Fault::HoldAt(KIB, Gate::closed()));
    let setup = nearpull(&registry).set("pods.fills", 1).set("pods.connections", 1).set("limits.fills", 1);
    let (daemon, pod) = start(setup);

    let _busy = pod.blob(&endless).open();
    assert!(pod.manifest("v1").try_send("GET").ok().is_none_or(|answer| answer.status == 503));
    app(&daemon).pull("v1", &image).unwrap();
}
