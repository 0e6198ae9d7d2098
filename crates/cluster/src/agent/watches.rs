//! What the agent follows in the API server.

use std::{collections::BTreeSet, convert::Infallible};

use futures_util::{FutureExt, future::select_all};
use k8s_openapi::api::discovery::v1::EndpointSlice;

use super::{
    OwnNode, Policy,
    facts::{Endpoint, SharedFacts},
};
use crate::{
    bypass,
    follow::{Filter, follow},
    list::{self, WarmList},
};

pub async fn run(node: &OwnNode, policy: &Policy, shared: &SharedFacts) -> Infallible {
    let cluster = &node.cluster;
    // Lists come from the server's cache, so that a thousand new nodes do not reach etcd.
    let filter = || Filter::default().any_semantic();
    let named = |name: &str| filter().fields(&format!("metadata.name={name}"));

    let own = follow(
        cluster.nodes(),
        named(&node.name),
        |node| Some((super::arrivals::listed_by(&node), node.into())),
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
        watches
            .push(follow(api, filter().labels(list::LABEL), read, move |lists| publish(Some(lists))).boxed());
    }

    if let Some(service) = &policy.peer_service {
        let filter = filter().labels(&format!("kubernetes.io/service-name={service}"));
        let slices = follow(
            cluster.in_own_namespace(),
            filter,
            |slice| Some(endpoints(slice, &node.name)),
            |slices| {
                shared.set(|facts| &mut facts.endpoints, Some(slices.concat()));
            },
        );
        watches.push(slices.boxed());
    }
    select_all(watches).await.0
}

fn endpoints(slice: EndpointSlice, own_node: &str) -> Vec<Endpoint> {
    let endpoints = slice.endpoints.into_iter();
    // The API leaves `ready` out when it does not know, and asks that this be read as ready.
    let ready =
        endpoints.filter(|it| it.conditions.as_ref().and_then(|conditions| conditions.ready) != Some(false));
    ready
        .filter_map(|endpoint| {
            let is_own = endpoint.node_name.as_deref() == Some(own_node);
            Some(Endpoint { ip: endpoint.addresses.first()?.parse().ok()?, is_own })
        })
        .collect()
}
