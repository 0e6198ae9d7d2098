//! The members, and which of them answer.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use tokio::time::Instant;

use crate::wire::Time;

/// A node makes, and gets, at most about this many probes a second in a settled cluster, however large.
const PROBES_A_SECOND: u32 = 4;
const RECHECK_UP: Duration = Duration::from_secs(5);
const RECHECK_DOWN: Duration = Duration::from_secs(1);
const SHUNNED_FOR: Duration = Duration::from_secs(600);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MemberState {
    Unprobed,
    Up,
    Down,
    /// It has sent wrong bytes.
    Shunned,
}

#[derive(Debug, Clone)]
pub struct Member {
    pub address: SocketAddr,
    pub state: MemberState,
    /// Why its last probe failed.
    pub problem: Option<String>,
}

struct Entry {
    /// When it started, or why it is down.
    probed: Option<Result<Time, String>>,
    failures: u32,
    /// Absent while a probe is under way.
    due: Option<Instant>,
}

#[derive(Default)]
pub struct MemberList {
    members: BTreeMap<SocketAddr, Entry>,
    /// Apart from the members, since a node can be a source before it is listed.
    shunned: BTreeMap<SocketAddr, Instant>,
    /// About how many nodes are not members. They probe the members too.
    pub non_members: usize,
}

impl MemberList {
    pub fn set(&mut self, addresses: impl IntoIterator<Item = SocketAddr>) {
        let mut before = std::mem::take(&mut self.members);
        let new = || Entry { probed: None, failures: 0, due: Some(Instant::now()) };
        self.members = addresses
            .into_iter()
            .map(|address| (address, before.remove(&address).unwrap_or_else(new)))
            .collect();
    }

    /// Up to `count` members to probe now.
    pub fn take_due(&mut self, count: usize) -> Vec<SocketAddr> {
        let now = Instant::now();
        let due =
            self.members.iter_mut().filter(|(_, entry)| entry.due.is_some_and(|due| due <= now)).take(count);
        due.map(|(address, entry)| {
            entry.due = None;
            *address
        })
        .collect()
    }

    /// Records a probe. Returns whether a member that was up has gone down.
    pub fn note(&mut self, address: SocketAddr, result: Result<Time, String>) -> bool {
        let nodes = u16::try_from(self.members.len().saturating_add(self.non_members)).unwrap_or(u16::MAX);
        let round = Duration::from_secs(nodes.into()) / PROBES_A_SECOND;
        let Some(entry) = self.members.get_mut(&address) else { return false };
        let has_fallen = matches!((&entry.probed, &result), (Some(Ok(_)), Err(_)));
        entry.failures = if result.is_ok() { 0 } else { entry.failures.saturating_add(1) };
        let settled = RECHECK_UP.max(round);
        let pause = entry
            .failures
            .checked_sub(1)
            .map_or(settled, |n| settled.min(RECHECK_DOWN * 2u32.pow(n.min(10))));
        (entry.probed, entry.due) = (Some(result), Some(Instant::now() + pause));
        has_fallen
    }

    /// Has the members that are down probed now, or just the one given.
    pub fn recheck_down(&mut self, only: Option<SocketAddr>) {
        let chosen = self.members.iter_mut().filter(|(address, _)| only.is_none_or(|only| only == **address));
        chosen.filter(|(_, entry)| matches!(entry.probed, Some(Err(_)))).for_each(|(_, entry)| entry.hurry());
    }

    /// Has the `count` members that have gone longest without a probe probed now.
    pub fn recheck_some(&mut self, count: usize) {
        let mut entries: Vec<&mut Entry> = self.members.values_mut().collect();
        entries.sort_by_key(|entry| entry.due);
        entries.into_iter().take(count).for_each(Entry::hurry);
    }

    pub fn shun(&mut self, address: SocketAddr) {
        self.shunned.retain(|_, end| Instant::now() < *end);
        self.shunned.insert(address, Instant::now() + SHUNNED_FOR);
    }

    pub fn state(&self, address: SocketAddr) -> MemberState {
        match self.members.get(&address).and_then(|entry| entry.probed.as_ref()) {
            _ if self.shunned.get(&address).is_some_and(|end| Instant::now() < *end) => MemberState::Shunned,
            None => MemberState::Unprobed,
            Some(Ok(_)) => MemberState::Up,
            Some(Err(_)) => MemberState::Down,
        }
    }

    pub fn is_settled(&self) -> bool {
        self.members.values().all(|entry| entry.probed.is_some())
    }

    /// Those that may coordinate, with when they started. None, unless a node other than `own` is known to be
    /// reachable; if one is, the unprobed count too, so that nodes agree while they are still probing.
    pub fn usable(&self, own: SocketAddr) -> Vec<(SocketAddr, Time)> {
        if !self.members.iter().any(|(address, entry)| *address != own && matches!(entry.probed, Some(Ok(_))))
        {
            return Vec::new();
        }
        let started = |entry: &Entry| {
            entry.probed.as_ref().map_or(Some(Time::MAX), |probed| probed.as_ref().ok().copied())
        };
        self.members.iter().filter_map(|(address, entry)| Some((*address, started(entry)?))).collect()
    }

    pub fn members(&self) -> Vec<Member> {
        let member = |(&address, entry): (&SocketAddr, &Entry)| Member {
            address,
            state: self.state(address),
            problem: entry.probed.clone().and_then(Result::err),
        };
        self.members.iter().map(member).collect()
    }
}

impl Entry {
    fn hurry(&mut self) {
        self.due = self.due.map(|_| Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(id: u16) -> SocketAddr {
        ([198, 51, 100, 1], id).into()
    }

    #[tokio::test]
    async fn nobody_is_usable_until_another_node_has_answered() {
        let mut member_list = MemberList::default();
        member_list.set((1..=4).map(node));
        member_list.note(node(1), Ok(1));
        member_list.note(node(2), Err("dropped".into()));
        assert!(member_list.usable(node(1)).is_empty());
        member_list.note(node(3), Ok(3));
        assert_eq!(member_list.usable(node(1)), [(node(1), 1), (node(3), 3), (node(4), Time::MAX)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_large_cluster_is_probed_at_a_steady_rate() {
        let mut member_list = MemberList::default();
        member_list.set((1..=1000).map(node));
        let mut probes = 0;
        for _ in 0..1000 {
            for member in member_list.take_due(32) {
                member_list.note(member, Ok(0));
                probes += 1;
            }
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        assert_eq!(probes, 1000 * PROBES_A_SECOND);
    }
}
