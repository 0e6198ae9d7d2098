//! In a large cluster the members are a sample, and most nodes are not among them.

use std::net::SocketAddr;

use nearpull_admin::{Client, Membership};
use nearpull_testkit::{Daemon, KIB, MIB, eventually, in_parallel};
use tokio::runtime::Runtime;

use crate::{cluster::*, scene::*};

/// Does the agent's part.
fn tell(node: &Daemon, members: &[SocketAddr]) {
    let membership = Membership { members: members.into(), ..Membership::default() };
    let (runtime, admin) = (Runtime::new().unwrap(), Client::new(node.setup.cache_dir()));
    eventually("the proxy takes the members", || runtime.block_on(admin.set_members(&membership)).is_ok());
    wait_for_peers(node, members.len());
}

#[test]
fn nodes_that_are_not_members_download_one_copy_between_them() {
    let registry = hub();
    let image = push_image(&registry, &[3 * MIB, KIB]);
    let cluster = Cluster::of(5);
    let nodes = Vec::from_iter((0..5).map(|n| cluster.node(n, &registry).unset("peers.members").start()));
    nodes.iter().for_each(|node| tell(node, &cluster.members()[..2]));

    in_parallel(3, |index| app(&nodes[2 + index]).pull("v1", &image).unwrap());

    assert_eq!(registry.bytes_sent(), image.size());
}

#[test]
fn in_an_outage_the_members_refer_a_new_node_to_another_that_is_no_member() {
    let ((registry, image), cluster) = (registry_with_image(&[KIB]), Cluster::of(3));
    let start =
        |n| cluster.node(n, &registry).unset("peers.members").set("peers.tags_in_outage", true).start();
    let [member, holder, new] = [0, 1, 2].map(start);
    warm_image(&holder, &image);
    [&member, &holder, &new].into_iter().for_each(|node| tell(node, &cluster.members()[..1]));
    registry.stop();

    eventually("the holder has announced its tag", || app(&new).manifest("v1").head().status == 200);

    app(&new).pull("v1", &image).unwrap();
}
