//! This node's answers as the coordinator of some digests. All of it may be forgotten at any time.

use std::sync::Arc;

use futures_util::future::join_all;
use lru::LruCache;
use nearpull_upstream::SingleFlight;
use parking_lot::Mutex;

use crate::{
    MemberState, Peers, Tree,
    peers::now,
    placement,
    wire::{self, Holder, Referral, ReferralRequest, Report, Standing, Subject},
};

/// In all trees together.
const MOST_NODES: usize = 32_768;
const MOST_TREES: usize = 4096;
const MOST_HOLDERS_TOLD: usize = 512;

pub struct Coordinator {
    trees: Mutex<LruCache<Subject, Tree>>,
    inquiries: SingleFlight<Subject, ()>,
}

impl Default for Coordinator {
    fn default() -> Self {
        Self { trees: Mutex::new(LruCache::unbounded()), inquiries: SingleFlight::default() }
    }
}

impl Coordinator {
    fn with_tree<T>(&self, subject: &Subject, work: impl FnOnce(&mut Tree) -> T) -> T {
        let mut trees = self.trees.lock();
        if !trees.contains(subject) {
            let mut nodes: usize = trees.iter().map(|(_, tree)| tree.len()).sum();
            while nodes > MOST_NODES || trees.len() >= MOST_TREES {
                nodes -= trees.pop_lru().map_or(nodes, |(_, tree)| tree.len());
            }
        }
        work(trees.get_or_insert_mut_ref(subject, Tree::default))
    }
}

impl Peers {
    pub async fn answer_referral_request(self: &Arc<Self>, mut ask: ReferralRequest) -> Referral {
        let coordinator = &self.coordinator;
        let subject = ask.subject.clone();
        let has_source = coordinator.with_tree(&subject, |tree| {
            let member_list = self.member_list.borrow();
            ask.avoid.extend(
                tree.holders()
                    .map(|holder| holder.address)
                    .filter(|at| member_list.state(*at) == MemberState::Down),
            );
            tree.has_source_for(&ask)
        });
        if !has_source {
            let (peers, subject) = (self.clone(), subject.clone());
            let inquire = || async move {
                peers.inquire(&subject).await;
                Ok(())
            };
            let _ = coordinator.inquiries.share(ask.subject.clone(), inquire).await;
        }
        coordinator.with_tree(&ask.subject, |tree| tree.refer(&ask, now()))
    }

    async fn inquire(&self, subject: &Subject) {
        let ask = |informant| {
            self.call::<Vec<Holder>>(informant, wire::HOLDERS, subject, self.settings.timeout * 2 / 3)
        };
        let replies =
            join_all(placement::informants(&subject.digest, self.usable()).into_iter().map(ask)).await;
        self.coordinator
            .with_tree(subject, |tree| tree.adopt(replies.into_iter().flatten().flatten(), now()));
    }

    pub fn answer_report(&self, report: &Report) {
        if let Some(tree) = self.coordinator.trees.lock().get_mut(&report.subject) {
            tree.finish(report.from, report.has_it, now());
        }
    }

    /// `is_stored` says whether this node has the object on its own disk.
    pub fn answer_holders(&self, subject: &Subject, is_stored: bool) -> Vec<Holder> {
        let standing = if is_stored {
            Some(Standing::Complete)
        } else {
            self.downloads.lock().get(subject).and_then(|it| *it.borrow())
        };
        let own = standing.map(|standing| Holder {
            address: self.settings.address,
            zone: self.zone(),
            standing,
            parent: None,
        });
        let trees = self.coordinator.trees.lock();
        let known = trees
            .peek(subject)
            .into_iter()
            .flat_map(Tree::holders)
            .filter(|it| it.address != self.settings.address);
        own.into_iter().chain(known.take(MOST_HOLDERS_TOLD).cloned()).collect()
    }
}
