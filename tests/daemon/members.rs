//! In a large cluster the members are a sample, and most nodes are not among them.

use std::net::SocketAddr;

use nearpull_admin::{Client, Membership};
use nearpull_oci::Digest;
use nearpull_peers::{placement, wire};
use nearpull_testkit::{Daemon, KIB, MIB, eventually, in_parallel};
use nearpull_upstream::{PeerFiles, PeerLink, Tuning};
use tokio::runtime::Runtime;

use crate::{cluster::*, scene::*};

/// Does the agent's part.
fn tell(node: &Daemon, members: &[SocketAddr], others: &[SocketAddr]) {
    let membership = Membership { members: members.into(), others: others.into(), ..Membership::default() };
    let (runtime, admin) = (Runtime::new().unwrap(), Client::new(node.setup.cache_dir()));
    eventually("the daemon takes the members", || runtime.block_on(admin.set_members(&membership)).is_ok());
    wait_for_peers(node, members.len());
}

/// Probes a node as 0.1.0 does, with no protocol number.
fn ping_as_first_release(node: &Daemon, address: SocketAddr) {
    let files = PeerFiles::read(&node.setup.dir().join("peer")).unwrap();
    let ping = serde_json::json!({"from": address}).to_string();
    Runtime::new().unwrap().block_on(async {
        let link = PeerLink::new(&files, Tuning::default()).unwrap();
        link.post(address, wire::PING, Default::default(), ping.into()).await.unwrap();
    });
}

#[test]
fn nodes_that_are_not_members_download_one_copy_between_them() {
    let registry = hub();
    let image = push_image(&registry, &[3 * MIB, KIB]);
    let cluster = Cluster::of(5);
    let nodes = Vec::from_iter((0..5).map(|n| cluster.node(n, &registry).unset("peers.members").start()));
    nodes.iter().for_each(|node| tell(node, &cluster.members()[..2], &[]));

    in_parallel(3, |index| app(&nodes[2 + index]).pull("v1", &image).unwrap());

    assert_eq!(registry.bytes_sent(), image.size());
}

#[test]
fn a_node_that_knows_a_sample_shares_both_ways_with_one_that_chooses_among_all() {
    for new_pulls_first in [true, false] {
        let (registry, blob) = registry_with_blob(MIB);
        let digest: Digest = blob.digest().to_string().parse().unwrap();
        let cluster = Cluster::of(4);
        let (addresses, mut ranked) = (cluster.members(), Vec::new());
        while let Some(next) =
            placement::coordinator(&digest, addresses.iter().copied().filter(|it| !ranked.contains(it)))
        {
            ranked.push(next);
        }
        let start = |rank: usize| {
            let index = addresses.iter().position(|address| *address == ranked[rank]).unwrap();
            cluster.node(index, &registry).unset("peers.members").start()
        };
        // Neither coordinator knows another node, so only the new node's second question can join their trees.
        let [top, member, old, new] = [0, 1, 2, 3].map(start);
        tell(&top, &ranked[..1], &[]);
        tell(&member, &ranked[1..2], &[]);
        tell(&old, &ranked, &[]);
        tell(&new, &ranked[1..2], &[ranked[0], ranked[2], ranked[3]]);
        ping_as_first_release(&new, ranked[3]);

        for node in if new_pulls_first { [&new, &old] } else { [&old, &new] } {
            app(node).blob(&blob).open().verify(&blob).unwrap();
        }
        // A node may also read one byte, to confirm that the repository has the blob.
        assert_eq!(registry.bytes_sent() / MIB, 1, "{new_pulls_first}");
    }
}

#[test]
fn in_an_outage_the_members_refer_a_new_node_to_another_that_is_no_member() {
    let ((registry, image), cluster) = (registry_with_image(&[KIB]), Cluster::of(3));
    let start =
        |n| cluster.node(n, &registry).unset("peers.members").set("peers.tags_in_outage", true).start();
    let [member, holder, new] = [0, 1, 2].map(start);
    warm_image(&holder, &image);
    [&member, &holder, &new].into_iter().for_each(|node| tell(node, &cluster.members()[..1], &[]));
    registry.stop();

    eventually("the holder has announced its tag", || app(&new).manifest("v1").head().status == 200);

    app(&new).pull("v1", &image).unwrap();
}
