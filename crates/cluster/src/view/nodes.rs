//! Asking every node at once.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use futures_util::{Stream, stream::FuturesUnordered};
use k8s_openapi::api::core::v1::Secret;
use nearpull_admin::inspect::{Attention, Reason};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};

use super::{
    dial::Dialer,
    inventory::{self, Member, NodePod},
};
use crate::{
    Cluster, ObjectName,
    api::call,
    follow::{Filter, follow},
    node::NODE_PODS,
};

/// How many nodes are asked at a time. One that has not answered after [`SLOW`] no longer counts towards this, so
/// that silent nodes do not hold up the others.
const PARALLEL: usize = 256;
const SLOW: Duration = Duration::from_millis(200);
const LISTING_WAIT: Duration = Duration::from_secs(10);

/// The cluster's nodes, as the guard's watches show them.
pub struct Nodes {
    cluster: Cluster,
    peer_secret: Option<ObjectName>,
    peer_port: u16,
    listed: watch::Sender<Listed>,
}

/// Each is absent until the API server has answered.
#[derive(Clone, Default)]
struct Listed {
    nodes: Option<Vec<Member>>,
    pods: Option<Vec<NodePod>>,
}

impl Nodes {
    pub fn new(cluster: Cluster, peer_secret: Option<ObjectName>, peer_port: u16) -> Self {
        Self { cluster, peer_secret, peer_port, listed: watch::Sender::default() }
    }

    pub async fn watch(&self) -> Infallible {
        let nodes = follow(
            self.cluster.nodes(),
            Filter::default(),
            |node| Some(node.into()),
            |nodes| self.listed.send_modify(|listed| listed.nodes = Some(nodes)),
        );
        let pods = follow(
            self.cluster.in_own_namespace(),
            Filter::default().labels(NODE_PODS),
            NodePod::of,
            |pods| {
                self.listed.send_modify(|listed| listed.pods = Some(pods));
            },
        );
        tokio::select! {
            never = nodes => never,
            never = pods => never,
        }
    }

    pub async fn members(&self) -> Result<Vec<Member>, String> {
        let mut listed = self.listed.subscribe();
        let known =
            timeout(LISTING_WAIT, listed.wait_for(|it| it.nodes.is_some() && it.pods.is_some())).await;
        match known.ok().and_then(Result::ok).map(|listed| listed.clone()) {
            Some(Listed { nodes: Some(nodes), pods: Some(pods) }) => Ok(inventory::join(nodes, pods)),
            _ => Err("the guard has not been able to list the nodes and pods; read its log".into()),
        }
    }

    /// Prepares to ask the nodes, each with `time_limit` to answer. The error says why they cannot be asked.
    pub async fn survey(&self, time_limit: Duration) -> Result<Survey, String> {
        let name = self.peer_secret.as_ref().ok_or(
            "nodes are asked on the port that they open for their peers; set the chart's peers.enabled=true",
        )?;
        let secrets = self.cluster.in_own_namespace::<Secret>();
        let secret = call("read the peers' Secret", secrets.get(name)).await.map_err(|it| it.to_string())?;
        let dialer = Dialer::new(secret).map_err(|error| format!("cannot use the Secret {name}: {error}"))?;
        Ok(Survey { dialer, port: self.peer_port, time_limit, slots: Semaphore::new(PARALLEL) })
    }
}

pub struct Survey {
    dialer: Dialer,
    port: u16,
    time_limit: Duration,
    slots: Semaphore,
}

impl Survey {
    /// Yields each node's answer as it arrives, so that the caller can fold it and let it go.
    pub fn ask_each<'a, Q: Serialize + 'a, T: DeserializeOwned + 'a>(
        &'a self,
        route: &'static str,
        questions: impl IntoIterator<Item = (&'a Member, Q)>,
    ) -> impl Stream<Item = (&'a Member, Result<T, Attention>)> + Unpin + 'a {
        let mut answers = FuturesUnordered::new();
        answers.extend(questions.into_iter().map(|(member, question)| self.ask(member, route, question)));
        answers
    }

    async fn ask<'a, T: DeserializeOwned>(
        &self,
        member: &'a Member,
        route: &str,
        question: impl Serialize,
    ) -> (&'a Member, Result<T, Attention>) {
        let address = match member.ip() {
            Ok(ip) => SocketAddr::new(ip, self.port),
            Err(why) => return (member, Err(why)),
        };
        // A node that Kubernetes has given up on is seldom worth the whole wait.
        let (time_limit, silent) = match member.is_ready {
            true => (self.time_limit, "it did not answer in time"),
            false => (self.time_limit / 3, "it did not answer in time, and its Node is not Ready"),
        };
        let slot = self.slots.acquire().await;
        let mut answer = Box::pin(timeout(time_limit, self.dialer.ask(address, route, &question)));
        let answer = tokio::select! {
            answer = &mut answer => answer,
            () = sleep(SLOW) => {
                drop(slot);
                answer.await
            }
        };
        (member, answer.unwrap_or_else(|_| Err(Reason::NoAnswer.because(silent))))
    }
}
