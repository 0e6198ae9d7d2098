//! The rest of a large cluster. The members are only some of its nodes, and the others are listed on demand.

use std::{net::SocketAddr, time::Duration};

use nearpull_oci::Digest;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use crate::{Peers, placement, wire};

/// A node of 0.1.0 probes each of 2,000 others within this time.
const FIRST_RELEASE_LINGERS: Duration = Duration::from_secs(600);
const LISTING_DEADLINE: Duration = Duration::from_secs(10);

/// The nodes that are not members.
#[derive(Debug, Clone, Default)]
pub struct Others {
    pub addresses: Vec<SocketAddr>,
    /// How many more there may be.
    pub unlisted: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Everyone {
    pub addresses: Vec<SocketAddr>,
    /// It is false if the rest of the cluster was not listed in time.
    pub is_complete: bool,
}

#[derive(Default)]
pub(crate) struct Outsiders {
    /// It has a receiver for each caller that waits for the whole list.
    pub(crate) others: watch::Sender<Others>,
    first_release_seen: Mutex<Option<Instant>>,
}

impl Outsiders {
    pub(crate) fn note_protocol(&self, protocol: u32) {
        if protocol < wire::PROTOCOL {
            *self.first_release_seen.lock() = Some(Instant::now());
        }
    }

    fn has_first_release(&self) -> bool {
        self.first_release_seen.lock().is_some_and(|seen| seen.elapsed() < FIRST_RELEASE_LINGERS)
    }
}

impl Peers {
    /// Whether the next call of [`Self::set_members`] should list all the others.
    pub fn wants_everyone(&self) -> bool {
        self.outsiders.has_first_release() || self.outsiders.others.receiver_count() > 0
    }

    /// Every node of the cluster, whether it answers or not. In a large cluster this waits for them to be listed.
    pub async fn everyone(&self) -> Everyone {
        let mut others = self.outsiders.others.subscribe();
        let _ = timeout(LISTING_DEADLINE, others.wait_for(|others| others.unlisted == 0)).await;
        let Others { mut addresses, unlisted } = others.borrow().clone();
        addresses.extend(self.roster.borrow().members().into_iter().map(|member| member.address));
        addresses.sort();
        addresses.dedup();
        Everyone { addresses, is_complete: unlisted == 0 }
    }

    /// Whom nodes of 0.1.0 ask about `digest`, if there are any. They choose among all nodes, not among `members`.
    pub(crate) fn first_release_coordinator(
        &self,
        digest: &Digest,
        members: &[SocketAddr],
        silent: &[SocketAddr],
    ) -> Option<SocketAddr> {
        let others = self.outsiders.others.borrow();
        let all = members.iter().chain(&others.addresses).filter(|node| !silent.contains(node));
        self.outsiders.has_first_release().then(|| placement::coordinator(digest, all.copied())).flatten()
    }
}

#[cfg(test)]
mod tests {
    use nearpull_upstream::Tuning;

    use super::*;
    use crate::{Settings, wire::Ping};

    fn node(id: u8) -> SocketAddr {
        ([198, 51, 100, id], 7440).into()
    }

    /// It is never run, so it probes nobody.
    fn peers() -> std::sync::Arc<Peers> {
        Peers::new(Settings {
            address: node(1),
            members: Vec::new(),
            zone: None,
            tls_dir: "absent".into(),
            private: true,
            tags_in_outage: false,
            timeout: Duration::from_secs(1),
            tuning: Tuning::default(),
        })
    }

    #[tokio::test(start_paused = true)]
    async fn the_others_are_wanted_only_while_someone_waits_for_them() {
        let peers = peers();
        peers.set_members(None, vec![node(2)], Others { addresses: Vec::new(), unlisted: 100 }).await;
        assert!(!peers.wants_everyone());
        assert_eq!(peers.everyone().await, Everyone { addresses: vec![node(2)], is_complete: false });

        let agent = async {
            assert!(peers.wants_everyone());
            peers.set_members(None, vec![node(2)], Others { addresses: vec![node(3)], unlisted: 0 }).await;
        };
        let (everyone, ()) = tokio::join!(peers.everyone(), agent);
        assert_eq!(everyone, Everyone { addresses: vec![node(2), node(3)], is_complete: true });
        assert!(!peers.wants_everyone());
    }

    #[tokio::test(start_paused = true)]
    async fn a_probe_from_the_first_release_has_everyone_listed_for_a_while() {
        let peers = peers();
        peers.answer_ping(&Ping { from: node(2), protocol: wire::PROTOCOL });
        assert!(!peers.wants_everyone());
        peers.answer_ping(&serde_json::from_str(r#"{"from": "198.51.100.2:7440"}"#).unwrap());
        assert!(peers.wants_everyone());
        tokio::time::advance(FIRST_RELEASE_LINGERS).await;
        assert!(!peers.wants_everyone());
    }
}
