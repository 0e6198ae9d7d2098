//! The loop that turns warm lists, pods and rollouts into a [`Plan`]: which images this node should have, and in what order.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    time::Duration,
};

use nearpull_admin::{PodName, PrefetchKind};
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
use nearpull_cluster::{
    pod::{PodView, PullPolicy},
    rollout::{self, Announcement, Rollout},
    workload::{Workload, WorkloadKind},
};

/// The rest enter the plan as these leave it.
const MOST_BOUND: usize = 256;
const MOST_GUESSES: usize = 16;
const MOST_FOR_ROLLOUTS: usize = 64;
/// Of one image's pods and of their secrets.
const MOST_NAMED: usize = 3;
const MOST_SECRETS: usize = 16;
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
    /// The first few that wait for it.
    pub pods: Vec<PodName>,
    /// The pull secrets that its pods refer to, by namespace and name.
    pub secrets: BTreeSet<(String, String)>,
    /// Present if no pod names it yet. `pods` are then the old ones.
    pub rollout: Option<ForRollout>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForRollout {
    pub workload: Workload,
    /// A new pod has run somewhere, so the image exists.
    pub is_proven: bool,
    /// This node is among the few that ask the registry before that is known.
    pub is_scout: bool,
}

pub async fn run(
    node: &OwnNode,
    settings: &Settings,
    shared: &SharedFacts,
    pods: &BoundPods,
    published: &watch::Sender<Plan>,
) -> Infallible {
    let (admitted, announced) = (watch::Sender::default(), watch::Sender::<Announcement>::default());
    let follow_pods = async {
        let Some(prefetch) = &settings.prefetch else { return std::future::pending().await };
        let startup_taints =
            [&prefetch.startup_taints[..], std::slice::from_ref(&settings.policy.taint_key)].concat();
        let unscheduled = Unscheduled { cluster: &node.cluster, shared, startup_taints, pods: &admitted };
        let rollouts = rollout::watch(&node.cluster, |it| drop(announced.send_replace(it)));
        tokio::select! {
            never = rollouts, if prefetch.rollouts => never,
            never = pods.follow(node) => never,
            never = unscheduled.follow(prefetch.guess_for) => never,
        }
    };
    let keep_plan = async {
        let (mut facts, mut bound, mut admitted) = (shared.changes(), pods.subscribe(), admitted.subscribe());
        let mut announced = announced.subscribe();
        loop {
            let listed = shared.read().images.keys().cloned().collect();
            let next = plan_for_pods(
                &shared.read(),
                &settings.runtime,
                &bound.borrow_and_update(),
                &admitted.borrow_and_update(),
                announced.borrow_and_update().current(),
            );
            published.send_if_modified(|plan| std::mem::replace(plan, Plan { listed, ..next }) != *plan);
            tokio::select! {
                () = facts.next_or(PERIOD) => {}
                _ = bound.changed() => {}
                _ = admitted.changed() => {}
                _ = announced.changed() => {}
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
    rollouts: &[Rollout],
) -> Plan {
    // An image is fetched twice if the runtime does not get it from nearpull.
    let is_serving = facts.is_active && !facts.host.bypass && !facts.host.mirror_ignored;
    let Some(node) = facts.node.as_ref().filter(|_| is_serving) else { return Plan::default() };
    let has_catch_all =
        !matches!(runtime.runtime, Runtime::Crio | Runtime::External) && !node.runtime.starts_with("cri-o");
    let is_mirrored = |registry: &Registry| {
        !runtime.direct.contains(registry) && (has_catch_all || runtime.registries.contains(registry))
    };

    let (unscheduled, rollouts) =
        if node.disk_pressure { Default::default() } else { (unscheduled, rollouts) };
    let (mut for_bound, mut guesses) =
        (demands(bound, PrefetchKind::Bound), demands(unscheduled, PrefetchKind::Guess));
    // Every pod's kubelet worker asks for its first image before any asks for a second.
    for_bound.sort_by_key(|it| (it.position, Reverse(it.pods)));
    guesses.sort_by_key(|it| (Reverse(it.pods), it.position));
    let (likely, guessed): (Vec<_>, Vec<_>) = rollouts
        .iter()
        .flat_map(|rollout| rollout_demands(rollout, bound))
        .partition(|it| it.wanted.kind == PrefetchKind::Rollout);

    let (mut wanted, mut seen) = (Vec::new(), BTreeSet::new());
    let groups = [
        (for_bound, MOST_BOUND),
        (likely, MOST_FOR_ROLLOUTS),
        (guesses, MOST_GUESSES),
        (guessed, MOST_FOR_ROLLOUTS),
    ];
    for (demands, most) in groups {
        let mut group = Vec::from_iter(demands.into_iter().map(|it| it.wanted));
        group.retain(|it| is_mirrored(&it.image.name.registry) && seen.insert(it.image.clone()));
        wanted.extend(group.into_iter().take(most));
    }

    let started =
        bound.iter().flat_map(|pod| &pod.images).filter_map(|it| Some((it, it.started_from.as_ref()?)));
    let in_use = started
        .flat_map(|(it, by_digest)| (!it.is_pending).then_some(&it.image).into_iter().chain([by_digest]));
    Plan {
        listed: BTreeSet::new(),
        wanted,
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
            let wanted = || Wanted {
                image: it.image.clone(),
                kind,
                pulls_always: false,
                pods: Vec::new(),
                secrets: BTreeSet::new(),
                rollout: None,
            };
            let demand =
                by_image.entry(&it.image).or_insert_with(|| Demand { wanted: wanted(), pods: 0, position });
            demand.wanted.pulls_always |= it.policy == PullPolicy::Always;
            if counted.insert(&it.image) {
                demand.pods += 1;
                let Wanted { pods, secrets, .. } = &mut demand.wanted;
                pods.extend(
                    (pods.len() < MOST_NAMED)
                        .then(|| PodName { namespace: pod.namespace.clone(), name: pod.name.clone() }),
                );
                let own = pod.pull_secrets.iter().map(|name| (pod.namespace.clone(), name.clone()));
                secrets.extend(own.take(MOST_SECRETS - secrets.len()));
            }
            demand.position = demand.position.min(position);
        }
    }
    by_image.into_values().collect()
}

/// What the pods that will replace the workload's `bound` pods need.
fn rollout_demands(rollout: &Rollout, bound: &[PodView]) -> Vec<Demand> {
    let Rollout { workload, is_proven, .. } = rollout;
    let old = bound.iter().filter(|pod| pod.owner.as_ref() == Some(workload));
    let successors = Vec::from_iter(old.map(|pod| rollout.successor(pod)));
    let kind =
        if workload.kind == WorkloadKind::Deployment { PrefetchKind::Guess } else { PrefetchKind::Rollout };
    let is_scout = successors.iter().any(|pod| rollout.is_scout(&pod.name));
    let mut demands = demands(&successors, kind);
    demands.sort_by_key(|it| it.position);
    for it in &mut demands {
        it.wanted.rollout = Some(ForRollout { workload: workload.clone(), is_proven: *is_proven, is_scout });
    }
    demands
}
