//! The loop that turns warm lists and pods into a [`Plan`]: which images this node should have, and in what order.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    time::Duration,
};

use nearpull_admin::PrefetchKind;
use nearpull_node::Runtime;
use nearpull_oci::{ImageRef, Registry};
use tokio::sync::watch;

use crate::{
    facts::{Facts, SharedFacts},
    pods::BoundPods,
    settings::OwnNode,
    settings::Settings,
    unscheduled::Unscheduled,
};
use nearpull_cluster::pod::{PodView, PullPolicy};

/// The rest enter the plan as these leave it.
const MOST_BOUND: usize = 256;
const MOST_GUESSES: usize = 16;
const PERIOD: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// The images on the warm lists. They are pinned, and kept up to date.
    pub listed: BTreeSet<ImageRef>,
    /// The images that pods wait for. The most urgent first, each image once.
    pub wanted: Vec<Wanted>,
    /// The instance of the proxy, while it is fit to begin a prefetch.
    pub proxy: Option<String>,
    /// What the API server says that the runtime has, by tag and by digest. It lags, and may leave images out.
    pub in_runtime: BTreeSet<ImageRef>,
    pub disk_pressure: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub image: ImageRef,
    pub kind: PrefetchKind,
    /// The kubelet will ask the registry what the tag means, even if the runtime has it.
    pub pulls_always: bool,
}

pub async fn run(
    node: &OwnNode,
    settings: &Settings,
    shared: &SharedFacts,
    pods: &BoundPods,
    published: &watch::Sender<Plan>,
) -> Infallible {
    let admitted = watch::Sender::default();
    let follow_pods = async {
        let Some(prefetch) = &settings.prefetch else { return std::future::pending().await };
        let startup_taints =
            [&prefetch.startup_taints[..], std::slice::from_ref(&settings.policy.taint_key)].concat();
        let unscheduled = Unscheduled { cluster: &node.cluster, shared, startup_taints, pods: &admitted };
        tokio::select! {
            never = pods.follow(node) => never,
            never = unscheduled.follow(prefetch.guess_for) => never,
        }
    };
    let keep_plan = async {
        let (mut facts, mut bound, mut admitted) = (shared.changes(), pods.subscribe(), admitted.subscribe());
        loop {
            let listed = shared.read().images.keys().cloned().collect();
            let next = plan_for_pods(
                &shared.read(),
                &settings.runtime,
                &bound.borrow_and_update(),
                &admitted.borrow_and_update(),
            );
            published.send_if_modified(|plan| std::mem::replace(plan, Plan { listed, ..next }) != *plan);
            tokio::select! {
                () = facts.next_or(PERIOD) => {}
                _ = bound.changed() => {}
                _ = admitted.changed() => {}
            }
        }
    };
    tokio::select! {
        never = follow_pods => never,
        never = keep_plan => never,
    }
}

fn plan_for_pods(
    facts: &Facts,
    runtime: &nearpull_node::Settings,
    bound: &[PodView],
    unscheduled: &[PodView],
) -> Plan {
    // An image is fetched twice if the runtime does not get it from nearpull.
    let is_serving = facts.is_active && !facts.host.bypass && !facts.host.mirror_ignored;
    let Some(node) = facts.node.as_ref().filter(|_| is_serving) else { return Plan::default() };
    let has_catch_all =
        !matches!(runtime.runtime, Runtime::Crio | Runtime::External) && !node.runtime.starts_with("cri-o");
    let is_mirrored = |registry: &Registry| {
        !runtime.direct.contains(registry) && (has_catch_all || runtime.registries.contains(registry))
    };

    let mut for_bound = demands(bound, PrefetchKind::Bound);
    let mut guesses = if node.disk_pressure { Vec::new() } else { demands(unscheduled, PrefetchKind::Guess) };
    for_bound.retain(|it| is_mirrored(&it.wanted.image.name.registry));
    let is_bound = |image: &ImageRef| for_bound.iter().any(|it| it.wanted.image == *image);
    guesses.retain(|it| is_mirrored(&it.wanted.image.name.registry) && !is_bound(&it.wanted.image));
    // Every pod's kubelet worker asks for its first image before any asks for a second.
    for_bound.sort_by_key(|it| (it.position, Reverse(it.pods)));
    guesses.sort_by_key(|it| (Reverse(it.pods), it.position));
    let wanted = for_bound.into_iter().take(MOST_BOUND).chain(guesses.into_iter().take(MOST_GUESSES));

    let started =
        bound.iter().flat_map(|pod| &pod.images).filter_map(|it| Some((it, it.started_from.as_ref()?)));
    let in_use = started
        .flat_map(|(it, by_digest)| (!it.is_pending).then_some(&it.image).into_iter().chain([by_digest]));
    Plan {
        listed: BTreeSet::new(),
        wanted: wanted.map(|it| it.wanted).collect(),
        proxy: facts.host.proxy.clone().filter(|_| facts.host.can_warm()),
        in_runtime: facts
            .node_images
            .iter()
            .flatten()
            .flat_map(|it| &it.names)
            .chain(in_use)
            .cloned()
            .collect(),
        disk_pressure: node.disk_pressure,
    }
}

struct Demand {
    wanted: Wanted,
    /// How many pods wait for the image.
    pods: usize,
    /// The fewest images that any of them needs before it.
    position: usize,
}

fn demands(pods: &[PodView], kind: PrefetchKind) -> Vec<Demand> {
    let mut by_image = BTreeMap::new();
    for pod in pods {
        let mut counted = BTreeSet::new();
        for (position, it) in pod.awaited().enumerate() {
            let wanted = || Wanted { image: it.image.clone(), kind, pulls_always: false };
            let demand =
                by_image.entry(&it.image).or_insert_with(|| Demand { wanted: wanted(), pods: 0, position });
            demand.wanted.pulls_always |= it.policy == PullPolicy::Always;
            demand.pods += usize::from(counted.insert(&it.image));
            demand.position = demand.position.min(position);
        }
    }
    by_image.into_values().collect()
}
