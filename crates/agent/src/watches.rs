//! What the agent follows in the API server.

use std::{collections::BTreeSet, convert::Infallible};

use futures_util::{FutureExt, future::select_all};

use crate::{facts::SharedFacts, members, settings::OwnNode, settings::Policy};
use nearpull_cluster::{
    bypass,
    follow::{Filter, follow},
    list::{self, WarmList},
};

pub async fn run(node: &OwnNode, policy: &Policy, shared: &SharedFacts) -> Infallible {
    let cluster = &node.cluster;

    let named = |name: &str| Filter::default().fields(&format!("metadata.name={name}"));

    let own = follow(
        cluster.nodes(),
        named(&node.name),
        |node| Some((crate::arrivals::listed_by(&node), node.into())),
        |mut nodes| {
            let (images, node) = nodes.pop().unzip();
            shared.set(|facts| &mut facts.node, node);
            shared.set(|facts| &mut facts.node_images, images);
        },
    );
    let switch = bypass::watch(cluster, |is_on| shared.set(|facts| &mut facts.cluster_bypass, Some(is_on)));
    let mut watches = vec![own.boxed(), switch.boxed()];

    let others = policy.warm_namespaces.iter().map(|namespace| &**namespace);
    for namespace in others.chain([cluster.namespace()]).collect::<BTreeSet<_>>() {
        let publish =
            move |lists| shared.set(|facts| facts.lists.entry(namespace.into()).or_default(), lists);
        publish(None);
        let (api, read) = (cluster.within(namespace), |map| Some(WarmList::read(map)));
        watches.push(
            follow(api, Filter::default().labels(list::LABEL), read, move |lists| publish(Some(lists)))
                .boxed(),
        );
    }

    if let Some(service) = &policy.peer_service {
        watches.push(members::run(cluster, service, shared).boxed());
    }
    select_all(watches).await.0
}
