//! Waiting until the nodes hold the warm lists as they stand now.

use std::{collections::BTreeSet, fmt, time::Duration};

use futures_util::{FutureExt, future::select_all};
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use crate::{
    Cluster, ListPattern,
    condition::BYPASSED,
    follow::{Filter, follow},
    list::{self, WarmList},
    node::{NODE_PODS, NodeView},
};

const PERIOD: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct Settings {
    /// If empty, every list in the cluster.
    pub lists: Vec<ListPattern>,
    /// After this long, only nodes to which nearpull's pod was scheduled count. `None` waits for all.
    pub scheduling_wait: Option<Duration>,
    pub timeout: Option<Duration>,
}

/// Where the nodes that some list selects stand.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Progress {
    pub warm: Vec<String>,
    /// Not waited for: nearpull's pod is not there, or is bypassed.
    pub skipped: Vec<String>,
    pub behind: Vec<Behind>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Behind {
    pub node: String,
    /// The lists that the node does not hold in their present form, and their images.
    pub lists: Vec<String>,
    pub images: BTreeSet<String>,
    /// What its agent last said.
    pub report: Option<String>,
}

impl fmt::Display for Behind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let images = Vec::from_iter(self.images.iter().map(String::as_str)).join(", ");
        write!(f, "{} is behind on {} ({images}). ", self.node, self.lists.join(", "))?;
        match &self.report {
            Some(report) => write!(f, "It reports: {report}"),
            None => f.write_str("Its agent has not reported."),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no warm list {0}; it must be a ConfigMap labelled {label}", label = list::LABEL)]
    NoSuchList(ListPattern),
    #[error("a warm list is wrong: {}", .0.join("; "))]
    WrongList(Vec<String>),
    #[error("timed out before the API server had listed the nodes, the warm lists and nearpull's pods")]
    NoAnswer,
}

#[derive(Default)]
struct View {
    nodes: Option<Vec<NodeView>>,
    /// One entry for each watch.
    lists: Vec<Option<Vec<WarmList>>>,
    /// The nodes to which nearpull's pods were scheduled.
    scheduled: Option<BTreeSet<String>>,
}

/// Returns when no node is behind, or at the timeout with those that are. `on_change` hears of the way there.
pub async fn run(
    cluster: &Cluster,
    settings: &Settings,
    mut on_change: impl FnMut(&Progress),
) -> Result<Progress, Error> {
    let started = Instant::now();
    let view = &Mutex::new(View { lists: vec![None; settings.lists.len().max(1)], ..View::default() });
    let follow_lists = |index: usize| {
        let pattern = settings.lists.get(index);
        let api = pattern.map_or_else(|| cluster.everywhere(), |pattern| cluster.within(&pattern.namespace));
        let mut filter = Filter::default().labels(list::LABEL);
        filter.field_selector =
            pattern.and_then(|it| it.name.as_ref()).map(|name| format!("metadata.name={name}"));
        follow(
            api,
            filter,
            |map| Some(WarmList::read(map)),
            move |lists| view.lock().lists[index] = Some(lists),
        )
    };
    let lists = select_all((0..settings.lists.len().max(1)).map(|index| follow_lists(index).boxed()));
    let nodes = follow(
        cluster.nodes(),
        Filter::default(),
        |node| Some(node.into()),
        |nodes| {
            view.lock().nodes = Some(nodes);
        },
    );
    let pods = follow(
        cluster.in_own_namespace(),
        Filter::default().labels(NODE_PODS),
        |pod: Pod| pod.spec?.node_name,
        |nodes| {
            view.lock().scheduled = Some(nodes.into_iter().collect());
        },
    );
    let judge = async {
        let mut last = None;
        loop {
            tokio::time::sleep(PERIOD).await;
            let passed = |limit: Option<Duration>| limit.is_some_and(|limit| started.elapsed() >= limit);
            let progress = view.lock().progress(&settings.lists, passed(settings.scheduling_wait))?;
            if passed(settings.timeout) || progress.as_ref().is_some_and(|it| it.behind.is_empty()) {
                return progress.ok_or(Error::NoAnswer);
            }
            if progress != last {
                progress.iter().for_each(&mut on_change);
                last = progress;
            }
        }
    };
    tokio::select! {
        verdict = judge => verdict,
        (never, ..) = lists => match never {},
        never = nodes => match never {},
        never = pods => match never {},
    }
}

impl View {
    /// `None` until everything has been listed.
    fn progress(&self, patterns: &[ListPattern], only_scheduled: bool) -> Result<Option<Progress>, Error> {
        let lists: Option<Vec<_>> = self.lists.iter().map(Option::as_deref).collect();
        let (Some(nodes), Some(scheduled), Some(lists)) = (&self.nodes, &self.scheduled, lists) else {
            return Ok(None);
        };
        if let Some((pattern, _)) = patterns.iter().zip(&lists).find(|(_, lists)| lists.is_empty()) {
            return Err(Error::NoSuchList(pattern.clone()));
        }
        let lists: Vec<_> = lists.into_iter().flatten().map(|list| (list, list.revision())).collect();
        let mistakes: Vec<_> = lists.iter().flat_map(|(list, _)| list.errors.clone()).collect();
        if !mistakes.is_empty() {
            return Err(Error::WrongList(mistakes));
        }
        // No pod anywhere means a wrong namespace or no nearpull, and neither makes the nodes warm.
        let only_scheduled = only_scheduled && !scheduled.is_empty();

        let mut progress = Progress::default();
        for node in nodes {
            let selected: Vec<_> = lists.iter().filter(|(list, _)| list.selects(&node.labels)).collect();
            if selected.is_empty() {
                continue;
            }
            let condition = node.condition.as_ref();
            let holds = |revision| condition.is_some_and(|it| it.warm_lists.contains(revision));
            let missing: Vec<_> =
                selected.iter().filter(|(_, revision)| !holds(revision)).map(|it| it.0).collect();
            if missing.is_empty() {
                progress.warm.push(node.name.clone());
            } else if only_scheduled && !scheduled.contains(&node.name)
                || condition.is_some_and(|it| it.reason == BYPASSED)
            {
                progress.skipped.push(node.name.clone());
            } else {
                progress.behind.push(Behind {
                    node: node.name.clone(),
                    lists: missing.iter().map(|list| list.name.clone()).collect(),
                    images: missing.iter().flat_map(|list| &list.images).map(ToString::to_string).collect(),
                    report: condition.map(|it| it.summary.clone()),
                });
            }
        }
        Ok(Some(progress))
    }
}
