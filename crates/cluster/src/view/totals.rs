//! The cluster's totals of pulls, which go on counting the nodes that have left.
//!
//! Each node keeps its own totals. The guard remembers the last that it saw of each, and adds those of a node that
//! has left to one sum. Only that sum is stored, so a restart or a second guard counts no node twice.

use std::collections::{BTreeMap, HashSet};

use nearpull_admin::{PullPeriods, PullTimeline};
use serde::{Deserialize, Serialize};

use super::{Totals, inventory::Member};

/// In seconds. A Node that is deleted and registers again within this time is still the same node.
const RETURN_WAIT: u64 = 600;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gone {
    pulls: PullTimeline,
    nodes: u64,
    /// When counting began.
    since: u64,
}

impl Gone {
    pub fn nodes(&self) -> u64 {
        self.nodes
    }

    fn add(&mut self, node: &Seen, now: u64) {
        self.pulls.add(&node.pulls, now);
        self.nodes = self.nodes.saturating_add(1);
    }
}

struct Seen {
    uid: Option<String>,
    pulls: PullTimeline,
    left: Option<u64>,
}

pub struct RunningTotals {
    seen: BTreeMap<String, Seen>,
    gone: Gone,
    /// Whether `gone` includes what earlier guards stored.
    is_restored: bool,
}

impl RunningTotals {
    pub fn new(now: u64) -> Self {
        Self { seen: BTreeMap::new(), gone: Gone { since: now, ..Gone::default() }, is_restored: false }
    }

    pub fn is_restored(&self) -> bool {
        self.is_restored
    }

    pub fn restore(&mut self, stored: Option<Gone>, now: u64) {
        if let Some(stored) = stored {
            self.gone.pulls.add(&stored.pulls, now);
            (self.gone.nodes, self.gone.since) = (self.gone.nodes.saturating_add(stored.nodes), stored.since);
        }
        self.is_restored = true;
    }

    pub fn of_node(&self, name: &str, now: u64) -> Option<PullPeriods> {
        Some(self.seen.get(name)?.pulls.periods(now))
    }

    pub fn record(&mut self, member: &Member, pulls: PullTimeline, now: u64) {
        let served = pulls.periods(now).all.served;
        let old = self.seen.insert(member.name.clone(), Seen { uid: member.uid.clone(), pulls, left: None });
        // Clouds reuse names. A new Node that has served less than the old one is another machine.
        if let Some(old) =
            old.filter(|old| old.uid != member.uid && old.pulls.periods(now).all.served > served)
        {
            self.gone.add(&old, now);
        }
    }

    /// Notes which nodes have left.
    pub fn set_members(&mut self, members: &[Member], now: u64) {
        let present: HashSet<_> = members.iter().map(|member| &member.name).collect();
        self.seen.retain(|name, seen| {
            seen.left = (!present.contains(name)).then(|| seen.left.unwrap_or(now));
            let is_gone = seen.left.is_some_and(|left| now.saturating_sub(left) >= RETURN_WAIT);
            if is_gone {
                self.gone.add(seen, now);
            }
            !is_gone
        });
    }

    /// What the next guard cannot learn from the nodes.
    pub fn gone(&self, now: u64) -> Gone {
        let mut gone = self.gone.clone();
        self.seen.values().filter(|seen| seen.left.is_some()).for_each(|seen| gone.add(seen, now));
        gone
    }

    pub fn totals(&self, now: u64) -> Totals {
        let gone = self.gone(now);
        let mut pulls = gone.pulls.periods(now);
        self.seen
            .values()
            .filter(|seen| seen.left.is_none())
            .for_each(|seen| pulls.add(&seen.pulls.periods(now)));
        Totals { pulls, gone_nodes: gone.nodes, gone_since: gone.since, persistent: self.is_restored }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: u64 = 1_800_000_000;

    fn member(name: &str, uid: &str) -> Member {
        let node = serde_json::json!({"metadata": {"name": name, "uid": uid}});
        serde_json::from_value::<k8s_openapi::api::core::v1::Node>(node).unwrap().into()
    }

    fn served(bytes: u64) -> PullTimeline {
        let mut pulls = PullTimeline::default();
        pulls.at(NOW).served = bytes;
        pulls
    }

    fn sum(running_totals: &RunningTotals, now: u64) -> (u64, u64) {
        let totals = running_totals.totals(now);
        (totals.pulls.day.served, totals.gone_nodes)
    }

    #[test]
    fn a_node_that_has_left_counts_once_and_only_in_its_period() {
        let (mut running_totals, stays) = (RunningTotals::new(NOW), [member("a", "1")]);
        running_totals.record(&stays[0], served(1), NOW);
        running_totals.record(&member("b", "2"), served(5), NOW);
        running_totals.record(&member("b", "2"), served(10), NOW);
        for now in [NOW, NOW + RETURN_WAIT, NOW + 2 * RETURN_WAIT] {
            running_totals.set_members(&stays, now);
            assert_eq!(sum(&running_totals, now), (11, 1));

            let mut next = RunningTotals::new(now);
            next.restore(Some(running_totals.gone(now)), now);
            next.record(&stays[0], served(1), now);
            assert_eq!((sum(&next, now), next.totals(now).gone_since), ((11, 1), NOW));
        }
        let later = running_totals.totals(NOW + 2 * 86_400).pulls;
        assert_eq!((later.day.served, later.week.served), (0, 11));
    }

    #[test]
    fn a_name_that_returns_is_the_same_node_only_if_it_still_has_its_totals() {
        let mut running_totals = RunningTotals::new(NOW);
        running_totals.record(&member("a", "1"), served(10), NOW);
        running_totals.set_members(&[], NOW);
        running_totals.record(&member("a", "2"), served(12), NOW);
        assert_eq!(sum(&running_totals, NOW), (12, 0));
        running_totals.record(&member("a", "3"), served(3), NOW);
        assert_eq!(sum(&running_totals, NOW), (15, 1));
    }
}
