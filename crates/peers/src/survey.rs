//! Putting one question to many nodes, and remembering who had an answer.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderValue, header};
use nearpull_oci::{Digest, Name};
use nearpull_upstream::Error;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, timeout_at};

use crate::{MemberState, Peers, placement};

const AT_ONCE: usize = 64;
const REPRESENTATIVES: usize = 2;
const LIKELY_HOLDERS: usize = 4;
const HOLDERS_LAST: Duration = Duration::from_secs(600);

impl Peers {
    pub fn address(&self) -> SocketAddr {
        self.settings.address
    }

    /// Whether a peer's word is taken for what a tag meant.
    pub fn decides_tags(&self) -> bool {
        self.settings.tags_in_outage
    }

    /// Whether this is another node, and not known to be down or to have sent wrong bytes.
    pub fn is_trusted(&self, node: SocketAddr) -> bool {
        node != self.address()
            && matches!(self.member_list.borrow().state(node), MemberState::Up | MemberState::Unprobed)
    }

    pub fn trusted_members(&self) -> Vec<SocketAddr> {
        self.usable()
            .into_iter()
            .map(|(member, _)| member)
            .filter(|member| self.is_trusted(*member))
            .collect()
    }

    /// The members that speak for this node. There are none if it is a member itself.
    pub fn representatives(&self) -> Vec<SocketAddr> {
        if self.usable().iter().any(|(member, _)| *member == self.address()) {
            return Vec::new();
        }
        let (own, members) = (Digest::sha256(self.address().to_string().as_bytes()), self.trusted_members());
        let mut chosen = Vec::new();
        for _ in 0..REPRESENTATIVES {
            let next =
                placement::coordinator(&own, members.iter().copied().filter(|it| !chosen.contains(it)));
            chosen.extend(next);
        }
        chosen
    }

    /// Every node's reply, or why there is none. `limit` is for all of them together, and follows from the peers'
    /// timeout by default.
    pub async fn ask_each<T: DeserializeOwned>(
        self: &Arc<Self>,
        nodes: Vec<SocketAddr>,
        route: &str,
        message: &impl Serialize,
        limit: Option<Duration>,
    ) -> Vec<(SocketAddr, Result<T, Error>)> {
        let limit = limit.unwrap_or(self.settings.timeout * 2);
        let deadline = Instant::now() + limit;
        let ask = |node| async move {
            let close = HeaderMap::from_iter([(header::CONNECTION, HeaderValue::from_static("close"))]);
            let reply =
                timeout_at(deadline, self.watching(node, self.post(node, route, close, message))).await;
            (node, reply.unwrap_or_else(|_| Err(Error::timeout(node, limit))))
        };
        stream::iter(nodes).map(ask).buffer_unordered(AT_ONCE).collect().await
    }

    /// These nodes know something of a repository, so a download from it tries them if its coordinator knows nobody.
    pub fn note_likely_holders(&self, name: &Name, nodes: impl IntoIterator<Item = SocketAddr>) {
        let mut holders = Vec::new();
        for node in nodes.into_iter().chain(self.likely_holders(name)) {
            if holders.len() < LIKELY_HOLDERS && !holders.contains(&node) {
                holders.push(node);
            }
        }
        if !holders.is_empty() {
            self.likely_holders.insert(name.clone(), holders, HOLDERS_LAST);
        }
    }

    pub(crate) fn likely_holders(&self, name: &Name) -> Vec<SocketAddr> {
        self.likely_holders.get(name).unwrap_or_default()
    }
}
