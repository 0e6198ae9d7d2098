//! What the agent knows. Everything that it decides is a function of this.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use nearpull_admin::{AgentReport, ImageState, ListedImage};
use nearpull_node::cri::StoredImage;
use nearpull_oci::ImageRef;
use tokio::{sync::watch, time::Instant};

use nearpull_cluster::{bypass, list::WarmList, node::NodeView};

/// A burst of changes makes one turn of a loop.
const SETTLE: Duration = Duration::from_millis(5);

/// A fact that comes from the API server is `None` until the server has answered.
#[derive(Debug, Default)]
pub struct Facts {
    pub node: Option<NodeView>,
    /// The images in the Node's status.
    pub node_images: Option<Vec<StoredImage>>,
    /// The off switch of the whole cluster.
    pub cluster_bypass: Option<bool>,
    /// By namespace.
    pub lists: BTreeMap<String, Option<Vec<WarmList>>>,
    pub members: Option<Members>,

    /// It is false while an older agent still runs on this node, as during an upgrade.
    pub is_active: bool,
    pub host: Host,
    /// The API server's reason for denying the latest change to the Node.
    pub denial: Option<String>,

    pub images: BTreeMap<ImageRef, ImageState>,
    /// The images whose registry has been down for longer than a node is held for it.
    pub in_outage: BTreeSet<ImageRef>,
    /// When warming last made progress.
    pub progressed: Option<Instant>,
}

/// The nodes in the peers' EndpointSlices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members {
    /// Those in the oldest slices.
    pub oldest: BTreeSet<IpAddr>,
    /// The rest, while the proxy asks for them.
    pub others: BTreeSet<IpAddr>,
    /// How many more the unread slices can hold.
    pub unlisted: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    /// The instance of the proxy, while it answers.
    pub proxy: Option<String>,
    pub bypass: bool,
    pub mirror_in_place: bool,
    /// The runtime does not read the config. Waiting will not fix that, so it does not keep the taint.
    pub mirror_ignored: bool,
    /// The proxy has been told who its peers are, or has waited long enough.
    pub peers_settled: bool,
    /// The proxy asks for all nodes, not only the members.
    pub wants_everyone: bool,
    pub problems: Vec<String>,
}

impl Host {
    pub fn can_warm(&self) -> bool {
        self.proxy.is_some() && self.peers_settled && !self.bypass
    }
}

impl Facts {
    /// What the off switches say, if that is known.
    pub fn bypass(&self) -> Option<bool> {
        match (self.node.as_ref().map(bypass::is_on_for), self.cluster_bypass) {
            (Some(true), _) | (_, Some(true)) => Some(true),
            (Some(false), Some(false)) => Some(false),
            _ => None,
        }
    }

    /// Whether [`Self::own_lists`] is complete.
    pub fn knows_all_lists(&self) -> bool {
        self.node.is_some() && self.lists.values().all(Option::is_some)
    }

    pub fn own_lists(&self) -> impl Iterator<Item = &WarmList> {
        self.all_lists().filter(|list| self.node.as_ref().is_some_and(|node| list.selects(&node.labels)))
    }

    fn all_lists(&self) -> impl Iterator<Item = &WarmList> {
        self.lists.values().flatten().flatten()
    }

    pub fn wanted(&self) -> BTreeSet<&ImageRef> {
        self.own_lists().flat_map(|list| &list.images).collect()
    }

    pub fn state(&self, image: &ImageRef) -> &ImageState {
        self.images.get(image).unwrap_or(&ImageState::Warming)
    }

    pub fn list_mistakes(&self) -> impl Iterator<Item = &String> {
        self.all_lists().flat_map(|list| &list.errors)
    }

    pub fn problems(&self) -> impl Iterator<Item = &String> {
        self.denial.iter().chain(&self.host.problems).chain(self.list_mistakes())
    }

    pub fn report(&self) -> AgentReport {
        let listed =
            |image: &ImageRef| ListedImage { image: image.clone(), state: self.state(image).clone() };
        AgentReport {
            lists: self.own_lists().map(|list| list.name.clone()).collect(),
            images: self.wanted().into_iter().map(listed).collect(),
            mirror_in_place: self.host.mirror_in_place,
            mirror_ignored: self.host.mirror_ignored,
            problems: self.problems().cloned().collect(),
        }
    }
}

/// The facts, shared between the loops, which are woken when one changes.
#[derive(Clone)]
pub struct SharedFacts(watch::Sender<Facts>);

impl SharedFacts {
    pub fn new(facts: Facts) -> Self {
        Self(watch::Sender::new(facts))
    }

    pub fn read(&self) -> watch::Ref<'_, Facts> {
        self.0.borrow()
    }

    /// Sets one fact, and wakes the loops if its value is new.
    pub fn set<T: PartialEq>(&self, fact: impl FnOnce(&mut Facts) -> &mut T, value: T) {
        self.0.send_if_modified(|facts| {
            let fact = fact(facts);
            let news = *fact != value;
            *fact = value;
            news
        });
    }

    /// `edit` says whether to wake the loops.
    pub fn edit(&self, edit: impl FnOnce(&mut Facts) -> bool) {
        self.0.send_if_modified(edit);
    }

    pub async fn until(&self, holds: impl FnMut(&Facts) -> bool) {
        // It fails only when the sender is gone, and that is `self`.
        let _ = self.0.subscribe().wait_for(holds).await;
    }

    pub fn changes(&self) -> Changes {
        Changes(self.0.subscribe())
    }
}

pub struct Changes(watch::Receiver<Facts>);

impl Changes {
    /// Waits for a change since the last call, but no longer than `period`.
    pub async fn next_or(&mut self, period: Duration) {
        let _ = tokio::time::timeout(period, self.0.changed()).await;
        tokio::time::sleep(SETTLE).await;
        self.0.mark_unchanged();
    }
}
