//! With `keep.private`, the right login opens a kept image when its registry cannot, and nothing else does.

use std::fs;

use nearpull_testkit::{
    Auth, Bucket, Client, Daemon, Fault, Image, KIB, Registry, Reply, Setup, When, basic, eventually,
    in_parallel,
};

use crate::{
    cluster::Cluster,
    commands::{json, started},
    kept::keeping,
    scene::*,
};

fn keeping_private(registry: &Registry) -> Setup {
    let setup = keeping(nearpull(registry)).set("keep.private", true);
    setup.set("pods.listen", "127.0.0.1:0").set("pods.registries", [HOST])
}

/// Those who may read the repository find nothing of that kind in it. The others are refused as before.
fn delete(registry: &Registry, what: When) {
    let missing =
        |_: &_, reply: Reply| if reply.status < 400 { Reply::error(404, "MANIFEST_UNKNOWN") } else { reply };
    registry.if_asked(what, Fault::edit(missing));
}

fn as_pod(daemon: &Daemon) -> Client {
    eventually("both listeners are open", || daemon.addresses().len() == 2);
    Client::new(daemon.addresses()[1], APP).ns(HOST)
}

fn private(setup: Setup) -> Setup {
    keeping(setup).set("keep.private", true)
}

/// Alice pulls it, and the node writes her verifier down.
#[track_caller]
fn pull_as_alice(daemon: &Daemon, image: &Image) {
    app_as(daemon, "alice").pull("v1", image).unwrap();
    daemon.wait_until_stored(HOST, image.blobs());
    eventually("the verifier is stored", || !daemon.files("v1/verifiers").is_empty());
}

#[track_caller]
fn assert_only_alice_gets(daemon: &Daemon, image: &Image) {
    for reference in ["v1", image.digest()] {
        app_as(daemon, "alice").pull(reference, image).unwrap();
    }
    for client in [app(daemon), app_as(daemon, "mallory"), app(daemon).with_login("alice", "wrong")] {
        assert!(client.pull("v1", image).is_err() && client.pull(image.digest(), image).is_err());
    }
    for client in [
        app(daemon),
        app(daemon).presenting(&basic("mallory", &password("mallory"))),
        app(daemon).presenting("Bearer made-up"),
    ] {
        assert_ne!(client.blob(&image.layers[0]).get().status, 200);
    }
}

#[test]
fn in_an_outage_only_a_login_that_the_registry_has_accepted_opens_it_also_after_a_restart() {
    for auth in [Auth::Bearer, Auth::Basic] {
        let registry = Registry::with().auth(auth).start();
        let image = push_private_image(&registry);
        let daemon = keeping_private(&registry).start();
        pull_as_alice(&daemon, &image);
        registry.stop();

        let daemon = daemon.restart();

        assert_only_alice_gets(&daemon, &image);
        assert!(app_as(&daemon, "bob").pull("v1", &image).is_err(), "he may read it, but nobody can tell");
        assert!(as_pod(&daemon).presenting(&basic("alice", &password("alice"))).pull("v1", &image).is_err());
        let stored = fs::read_to_string(&daemon.files("v1/verifiers")[0]).unwrap();
        assert!(!(stored + &daemon.log()).contains("alice"));
    }
}

#[test]
fn without_keep_private_nobody_gets_it_and_ls_does_not_call_it_kept() {
    for keeps_private in [false, true] {
        let registry = hub();
        let image = push_private_image(&registry);
        let daemon = started(&keeping(nearpull(&registry)).set("keep.private", keeps_private));
        app_as(&daemon, "alice").pull("v1", &image).unwrap();
        daemon.wait_until_stored(HOST, image.blobs());
        registry.stop();

        eventually("it is listed", || json(&daemon, "ls")[0]["kept"] == keeps_private);
        assert_eq!(app_as(&daemon, "alice").pull("v1", &image).is_ok(), keeps_private);
    }
}

#[test]
fn a_refusal_lasts_through_a_restart_and_no_peer_overrides_it() {
    let (registry, cluster) = (hub(), Cluster::of(2));
    let image = push_private_image(&registry);
    let mut nodes = cluster.start_with(&registry, private);
    nodes.iter().for_each(|node| pull_as_alice(node, &image));
    registry.make_private(APP, &["bob"]);
    app_as(&nodes[0], "alice").pull("v1", &image).unwrap_err();
    let refused = nodes.remove(0).restart();
    // The peer's acceptance is the later one.
    registry.make_private(APP, &["alice"]);
    let peer = nodes.remove(0).restart();
    pull_as_alice(&peer, &image);
    let peer = peer.restart();
    registry.stop();

    app_as(&peer, "alice").pull("v1", &image).unwrap();
    app_as(&refused, "alice").pull("v1", &image).unwrap_err();
}

#[test]
fn a_new_node_knows_the_login_from_a_peer_or_the_bucket_in_an_outage_and_after_a_deletion() {
    for (from_bucket, is_deleted) in [(false, false), (false, true), (true, false), (true, true)] {
        let (registry, cluster, bucket) = (hub(), Cluster::of(2), Bucket::start());
        let image = push_private_image(&registry);
        let mut nodes = match from_bucket {
            true => {
                Vec::from([(); 2].map(|()| {
                    private(nearpull(&registry)).bucket(&bucket).set("bucket.private", true).start()
                }))
            }
            false => cluster.start_with(&registry, |setup| private(setup).set("peers.tags_in_outage", true)),
        };
        pull_as_alice(&nodes[0], &image);
        if from_bucket {
            nodes[0].stop();
        }
        match is_deleted {
            true => [When::manifests(), When::blobs()].into_iter().for_each(|what| delete(&registry, what)),
            false => registry.stop(),
        }

        assert_only_alice_gets(&nodes[1], &image);
    }
}

#[test]
fn verifiers_stay_on_the_node_unless_private_images_are_shared() {
    let (registry, cluster, bucket) = (hub(), Cluster::of(2), Bucket::start());
    let image = push_private_image(&registry);
    let setup = |node| private(cluster.node(node, &registry)).bucket(&bucket).set("peers.private", node == 1);
    let mut nodes = [0, 1].map(|node| setup(node).start());
    crate::cluster::wait_for_peers(&nodes[1], 2);
    pull_as_alice(&nodes[0], &image);
    app_as(&nodes[1], "bob").pull("v1", &image).unwrap();
    nodes[1].wait_until_stored(HOST, image.blobs());
    registry.stop();

    app_as(&nodes[1], "alice").pull("v1", &image).unwrap_err();
    nodes.iter_mut().for_each(|node| assert!(node.stop().success()));
    assert_eq!(bucket.keys(""), [""; 0]);
}

#[test]
fn share_private_opens_it_to_every_pod_only_if_the_nodes_credentials_have_read_it() {
    for has_login in [false, true] {
        let registry = hub();
        let image = push_private_image(&registry);
        let setup = keeping_private(&registry).set_for(HOST, "share_private", true);
        let daemon = if has_login { with_node_login(setup) } else { setup }.start();
        app_as(&daemon, "alice").pull("v1", &image).unwrap();
        daemon.wait_until_stored(HOST, image.blobs());
        registry.stop();

        assert_eq!(app(&daemon.restart()).pull("v1", &image).is_ok(), has_login);
    }
}

#[test]
fn only_loopback_is_asked_for_a_login_and_only_for_a_kept_repository_that_is_private() {
    let (registry, public) = (hub(), Image::new(&[KIB]));
    let image = push_private_image(&registry);
    registry.push("team/open", "v1", &public);
    registry.push("other/app", "v1", &image);
    registry.make_private("other/app", &["alice"]);
    let daemon = keeping_private(&registry).start();
    let is_asked = |client: Client| {
        let answer = client.manifest("v1").header("user-agent", "containerd/2.1.9").get();
        answer.status == 401 && answer.header("www-authenticate").contains("service=\"nearpull\"")
    };

    let clients =
        [app(&daemon), as_pod(&daemon), daemon.client(HOST, "team/open"), daemon.client(HOST, "other/app")];

    assert_eq!(clients.map(is_asked), [true, false, false, false]);
}

#[test]
fn guessing_holds_up_no_pull_whose_login_is_known() {
    let registry = hub();
    let image = push_private_image(&registry);
    let daemon = keeping_private(&registry).start();
    pull_as_alice(&daemon, &image);
    registry.stop();

    let opened = in_parallel(5, |guess| match guess {
        0 => app_as(&daemon, "alice").pull("v1", &image).is_ok(),
        _ => app(&daemon).with_login("alice", &format!("guess-{guess}")).pull("v1", &image).is_ok(),
    });

    assert_eq!(opened, [true, false, false, false, false]);
}

#[test]
fn a_policy_block_of_a_private_image_counts_though_the_credential_is_new_to_the_node() {
    let registry = hub();
    let image = push_private_image(&registry);
    let daemon = keeping_private(&registry).start();
    app_as(&daemon, "alice").pull("v1", &image).unwrap();
    daemon.wait_until_stored(HOST, image.blobs());
    let block = |_: &_, reply: Reply| if reply.status < 400 { Reply::error(412, "DENIED") } else { reply };
    registry.always(When::manifests(), Fault::edit(block));

    app(&daemon).presenting(&registry.bearer(Some("bob"), APP)).manifest("v1").get().assert_status(412);
    registry.stop();

    assert!(
        app_as(&daemon, "alice").pull("v1", &image).is_err()
            && app_as(&daemon, "alice").pull(image.digest(), &image).is_err()
    );
}

#[test]
fn a_private_image_counts_as_deleted_only_on_a_404_to_someone_who_could_read_it() {
    let registry = hub();
    let image = push_private_image(&registry);
    let daemon = keeping_private(&registry).start();
    app_as(&daemon, "alice").pull("v1", &image).unwrap();
    daemon.wait_until_stored(HOST, image.blobs());

    // This registry hides private repositories behind 404.
    let hide =
        |_: &_, reply: Reply| if reply.status >= 400 { Reply::error(404, "NAME_UNKNOWN") } else { reply };
    for when in [When::manifests(), When::blobs()] {
        registry.if_asked(when, Fault::edit(hide));
    }
    let mallory = app(&daemon).presenting(&registry.bearer(Some("mallory"), APP));
    for client in [&app(&daemon), &mallory] {
        assert!(client.pull("v1", &image).is_err() && client.pull(image.digest(), &image).is_err());
    }

    registry.behave();
    delete(&registry, When::manifests());
    app_as(&daemon, "alice").pull("v1", &image).unwrap();
    // The registry refuses her own credential.
    assert!(mallory.pull("v1", &image).is_err());
    assert!(as_pod(&daemon).with_login("alice", &password("alice")).pull("v1", &image).is_err());
}
