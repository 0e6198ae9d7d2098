//! The rest of a large cluster. The members are only some of its nodes, and the others are listed on demand.

use std::{net::SocketAddr, time::Duration};

use tokio::time::timeout;

use super::Peers;

const LISTING_DEADLINE: Duration = Duration::from_secs(10);

/// The nodes that are not members.
#[derive(Debug, Clone, Default)]
pub struct NonMembers {
    pub addresses: Vec<SocketAddr>,
    /// How many more there may be.
    pub unlisted: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AllNodes {
    pub addresses: Vec<SocketAddr>,
    /// It is false if the rest of the cluster was not listed in time.
    pub is_complete: bool,
}

impl Peers {
    /// Whether the next call of [`Self::set_members`] should list all the others.
    pub fn wants_everyone(&self) -> bool {
        self.non_members.receiver_count() > 0
    }

    /// Every node of the cluster, whether it answers or not. In a large cluster this waits for them to be listed.
    pub async fn all_nodes(&self) -> AllNodes {
        let mut others = self.non_members.subscribe();
        let _ = timeout(LISTING_DEADLINE, others.wait_for(|others| others.unlisted == 0)).await;
        let NonMembers { mut addresses, unlisted } = others.borrow().clone();
        addresses.extend(self.member_list.borrow().members().into_iter().map(|member| member.address));
        addresses.sort_unstable();
        addresses.dedup();
        AllNodes { addresses, is_complete: unlisted == 0 }
    }
}

#[cfg(test)]
mod tests {
    use nearpull_upstream::Tuning;

    use super::*;
    use crate::Settings;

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
        peers.set_members(None, vec![node(2)], NonMembers { addresses: Vec::new(), unlisted: 100 }).await;
        assert!(!peers.wants_everyone());
        assert_eq!(peers.all_nodes().await, AllNodes { addresses: vec![node(2)], is_complete: false });

        let agent = async {
            assert!(peers.wants_everyone());
            peers
                .set_members(None, vec![node(2)], NonMembers { addresses: vec![node(3)], unlisted: 0 })
                .await;
        };
        let (everyone, ()) = tokio::join!(peers.all_nodes(), agent);
        assert_eq!(everyone, AllNodes { addresses: vec![node(2), node(3)], is_complete: true });
        assert!(!peers.wants_everyone());
    }
}
