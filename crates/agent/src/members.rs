//! Reading the members from the peers' EndpointSlices, within the limits of [`nearpull_cluster::membership`].
//!
//! A watch on the slices would send each change to every node. So a node reads, pauses, and then watches only
//! metadata, and only until the first change.

use std::{collections::BTreeSet, convert::Infallible, net::IpAddr, time::Duration};

use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{ResourceExt, api::ListParams, core::PartialObjectMeta};
use tokio::time::sleep;
use tracing::warn;

use crate::facts::{Members, SharedFacts};
use nearpull_cluster::{
    Cluster, Error,
    api::call,
    api::{jitter, retry_delays},
    follow::{self, Filter},
    membership::{Coverage, ENOUGH},
};

const ACTION: &str = "read the peers' EndpointSlices";
const LONGEST_RETRY: Duration = Duration::from_secs(10);

/// A slice's name and resource version.
type Revision = (String, Option<String>);

#[derive(Default)]
struct Reading {
    members: Members,
    coverage: Coverage,
    /// Of every slice, the oldest first.
    revisions: Vec<Revision>,
}

/// Selects the EndpointSlices of a Service.
pub fn slices_of(service: &str) -> String {
    format!("kubernetes.io/service-name={service}")
}

pub async fn run(cluster: &Cluster, service: &str, shared: &SharedFacts) -> Infallible {
    let selector = slices_of(service);
    let mut backoff = retry_delays(LONGEST_RETRY);
    let mut complaint = String::new();
    loop {
        let wants_everyone = shared.read().host.wants_everyone;
        let Reading { members, coverage, revisions } = match read(cluster, &selector, wants_everyone).await {
            Ok(reading) => reading,
            Err(error) => {
                if std::mem::replace(&mut complaint, error.to_string()) != complaint {
                    warn!("{complaint}; trying again");
                }
                sleep(backoff.next().unwrap_or(LONGEST_RETRY)).await;
                continue;
            }
        };
        backoff = retry_delays(LONGEST_RETRY);
        complaint.clear();
        shared.set(|facts| &mut facts.members, Some(members));

        let outdated = async {
            sleep(jitter(coverage.pause())).await;
            until_changed(cluster, &selector, coverage, revisions).await;
        };
        tokio::select! {
            () = outdated => {}
            () = shared.until(|facts| facts.host.wants_everyone != wants_everyone) => {}
        }
    }
}

async fn read(cluster: &Cluster, selector: &str, wants_everyone: bool) -> Result<Reading, Error> {
    let api = cluster.in_own_namespace::<EndpointSlice>();
    // Lists come from the server's cache, so that a thousand new nodes do not reach etcd.
    let all = ListParams::default().labels(selector).match_any();
    let mut slices = call(ACTION, api.list_metadata(&all)).await?.items;
    slices.sort_by_key(|slice| (slice.creation_timestamp().map(|time| time.0), slice.name_any()));

    let mut reading = Reading { revisions: slices.into_iter().map(revision).collect(), ..Reading::default() };
    let Reading { members: Members { oldest, others, unlisted }, coverage, revisions } = &mut reading;
    for (name, _) in revisions.iter() {
        let is_enough = oldest.len() >= ENOUGH;
        if is_enough && !wants_everyone {
            coverage.slices_unread += 1;
            continue;
        }
        // The agent's role has `list` and no `get`.
        let one = all.clone().fields(&format!("metadata.name={name}"));
        let found = call(ACTION, api.list(&one)).await?.into_iter().flat_map(addresses);
        if is_enough {
            others.extend(found)
        } else {
            oldest.extend(found)
        }
        coverage.slices_read += 1;
    }
    // During an upgrade a node has two pods, which may be in two slices.
    others.retain(|address| !oldest.contains(address));
    (coverage.nodes, *unlisted) = (oldest.len() + others.len(), coverage.unlisted());
    Ok(reading)
}

async fn until_changed(cluster: &Cluster, selector: &str, coverage: Coverage, mut revisions: Vec<Revision>) {
    let mut filter = Filter::default().labels(selector);
    if let Some((oldest, _)) = revisions.first().filter(|_| coverage.needs_only_oldest()) {
        filter = filter.fields(&format!("metadata.name={oldest}"));
        revisions.truncate(1);
    }
    let known = BTreeSet::from_iter(revisions);
    let differs = |now: Vec<Revision>| BTreeSet::from_iter(now) != known;
    follow::until(cluster.in_own_namespace(), filter, |slice| Some(revision(slice)), differs).await;
}

fn revision(slice: PartialObjectMeta<EndpointSlice>) -> Revision {
    (slice.name_any(), slice.metadata.resource_version)
}

/// Pods that are not ready yet count. They are listed before their image has been pulled, so nodes that join together
/// know each other from the start. The proxy's own probes tell which of them answer.
fn addresses(slice: EndpointSlice) -> impl Iterator<Item = IpAddr> {
    let endpoints = slice.endpoints.into_iter();
    endpoints
        .filter(|it| it.conditions.as_ref().and_then(|conditions| conditions.terminating) != Some(true))
        .filter_map(|endpoint| endpoint.addresses.first()?.parse().ok())
}
