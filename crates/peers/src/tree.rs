//! What a coordinator knows of one object, and the choice of whom to send an asker to. No I/O and no clock.

use std::{collections::HashMap, net::SocketAddr};

use crate::wire::{Holder, Referral, ReferralRequest, Standing, Time};

/// How many nodes are sent to one at a time.
pub const FANOUT: usize = 3;
/// Nodes that have the object whole, kept for each zone. More would only be more to go stale.
const COMPLETE_PER_ZONE: usize = 32;
/// A download that has not been reported on for this long no longer counts.
const SILENT_FOR: Time = 30 * 60 * 1_000_000;

struct Node {
    holder: Holder,
    /// Peers between it and a root or a whole copy, when it was placed.
    depth: usize,
    heard: Time,
}

#[derive(Default)]
pub struct Tree {
    nodes: Vec<Node>,
    last_ticket: Time,
}

impl Tree {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn holders(&self) -> impl Iterator<Item = &Holder> {
        self.nodes.iter().map(|node| &node.holder)
    }

    /// Whether [`Self::refer`] would send this asker to a peer.
    pub fn has_source_for(&self, ask: &ReferralRequest) -> bool {
        self.holders().any(|holder| may_serve(holder, ask, ask.ticket.unwrap_or(Time::MAX)))
    }

    /// Takes in what other members know. What this coordinator has heard itself is newer.
    pub fn adopt(&mut self, holders: impl IntoIterator<Item = Holder>, now: Time) {
        for holder in holders {
            if let Standing::Queued(ticket) = holder.standing {
                self.last_ticket = self.last_ticket.max(ticket);
            }
            if self.holders().all(|known| known.address != holder.address) {
                let depth = self
                    .depth_under(holder.parent)
                    .max(usize::from(matches!(holder.standing, Standing::Queued(_))));
                self.nodes.push(Node { holder, depth, heard: now });
            }
        }
    }

    pub fn refer(&mut self, ask: &ReferralRequest, now: Time) -> Referral {
        let is_current = |node: &Node| {
            node.holder.standing == Standing::Complete || now.saturating_sub(node.heard) < SILENT_FOR
        };
        self.nodes.retain(|node| {
            is_current(node) && ![Some(ask.from), ask.failed].contains(&Some(node.holder.address))
        });
        let ticket = ask.ticket.unwrap_or(now.max(self.last_ticket.saturating_add(1)));
        self.last_ticket = self.last_ticket.max(ticket);

        let mut loads = HashMap::<SocketAddr, usize>::new();
        self.holders()
            .filter_map(|holder| holder.parent)
            .for_each(|parent| *loads.entry(parent).or_default() += 1);
        // Traffic between zones is billed, so a longer way within the zone comes first.
        let cost = |node: &&Node| {
            let load = loads.get(&node.holder.address).copied().unwrap_or(0);
            (load >= FANOUT, node.holder.zone != ask.zone, node.depth, load)
        };
        // Among equals the latest, which is the least likely to have gone or to have evicted it.
        let candidates = self.nodes.iter().rev().filter(|node| may_serve(&node.holder, ask, ticket));
        let source = candidates.min_by_key(cost).map(|node| node.holder.address);

        let standing = if source.is_some() { Standing::Queued(ticket) } else { Standing::Root };
        let holder = Holder { address: ask.from, zone: ask.zone.clone(), standing, parent: source };
        self.nodes.push(Node { holder, depth: self.depth_under(source), heard: now });
        Referral { source, ticket }
    }

    pub fn finish(&mut self, address: SocketAddr, has_it: bool, now: Time) {
        let Some(index) = self.holders().position(|holder| holder.address == address) else { return };
        let Node { holder, .. } = self.nodes.remove(index);
        if !has_it {
            return;
        }
        let is_alike = |other: &Holder| other.standing == Standing::Complete && other.zone == holder.zone;
        if self.holders().filter(|other| is_alike(other)).count() >= COMPLETE_PER_ZONE {
            let oldest = self.holders().position(is_alike);
            self.nodes.drain(oldest.map_or(0..0, |index| index..index + 1));
        }
        self.nodes.push(Node {
            holder: Holder { standing: Standing::Complete, parent: None, ..holder },
            depth: 0,
            heard: now,
        });
    }

    fn depth_under(&self, parent: Option<SocketAddr>) -> usize {
        self.nodes.iter().find(|node| Some(node.holder.address) == parent).map_or(0, |node| node.depth + 1)
    }
}

fn may_serve(holder: &Holder, ask: &ReferralRequest, ticket: Time) -> bool {
    holder.address != ask.from && !ask.avoid.contains(&holder.address) && holder.standing.is_ahead_of(ticket)
}

#[cfg(test)]
mod tests {
    use nearpull_oci::{Digest, Registry};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::wire::Subject;

    fn node(id: u8) -> SocketAddr {
        ([198, 51, 100, id], 7440).into()
    }

    fn ask(id: u8) -> ReferralRequest {
        let subject =
            Subject { registry: Registry::docker_hub(), digest: Digest::sha256(b""), is_manifest: false };
        ReferralRequest { subject, from: node(id), zone: None, ticket: None, avoid: Vec::new(), failed: None }
    }

    #[test]
    fn the_first_goes_to_the_registry_and_the_rest_a_few_to_each() {
        let mut tree = Tree::default();
        let sources: Vec<_> = (0..8).map(|id| tree.refer(&ask(id), 0).source).collect();
        let expected = [None, Some(0), Some(0), Some(0), Some(3), Some(2), Some(1), Some(3)];
        assert_eq!(sources, expected.map(|id| id.map(node)));
    }

    #[test]
    fn each_zone_is_entered_once() {
        let mut tree = Tree::default();
        let zone = |address: SocketAddr| (0..60).position(|id| node(id) == address).unwrap() % 3;
        let crossings = (0..60).filter(|id| {
            let source = tree
                .refer(&ReferralRequest { zone: Some(zone(node(*id)).to_string()), ..ask(*id) }, 0)
                .source;
            source.is_some_and(|source| zone(source) != zone(node(*id)))
        });
        assert_eq!(crossings.count(), 2);
    }

    #[test]
    fn one_orphan_replaces_a_dead_root_and_the_others_follow_it() {
        let mut tree = Tree::default();
        let tickets: Vec<_> = (0..4).map(|id| tree.refer(&ask(id), 0).ticket).collect();
        let mut again = |id: u8| {
            tree.refer(
                &ReferralRequest {
                    ticket: Some(tickets[id as usize]),
                    failed: Some(node(0)),
                    avoid: vec![node(0)],
                    ..ask(id)
                },
                0,
            )
            .source
        };
        assert_eq!([again(2), again(1), again(3)], [Some(node(1)), None, Some(node(1))]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7439), failure_persistence: None, ..Default::default() })]

        /// Nodes ask three coordinators with skewed clocks, in any order and any number of times.
        #[test]
        fn coordinators_that_disagree_make_no_cycle(asks in prop::collection::vec((0..8u8, 0..3usize), 1..40)) {
            let mut trees = [(); 3].map(|()| Tree::default());
            let mut placed = HashMap::<SocketAddr, Referral>::new();
            for (step, (id, coordinator)) in (0..).zip(asks) {
                let before = placed.get(&node(id)).copied();
                // A node that has gone to the registry asks no more.
                if before.is_none_or(|referral| referral.source.is_some()) {
                    let ask = ReferralRequest { ticket: before.map(|referral| referral.ticket), ..ask(id) };
                    placed.insert(node(id), trees[coordinator].refer(&ask, step + 10 * coordinator as u64));
                }
                let mut way = std::iter::successors(Some(node(id)), |at| placed[at].source);
                prop_assert!(way.nth(8).is_none());
            }
        }
    }
}
