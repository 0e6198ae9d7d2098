//! The user's end: asking the guard through the API server.

use std::time::Duration;

use http::{HeaderValue, Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::{Pod, Service, ServiceAccount},
};
use kube::{
    ResourceExt,
    api::{ListParams, PostParams},
    core::Status,
};
use nearpull_admin::{ImageFilter, PullQuery};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Prerequisites,
    inventory::{self, Member, NodePod},
    report::*,
    token,
};
use crate::{Cluster, Error, api::call, node::NODE_PODS};

/// Selects the guard's Service. The service account for tokens has the same name.
const VIEW_SERVICE: &str = "app.kubernetes.io/name=nearpull,app.kubernetes.io/component=view";
const MAX_ANSWER: usize = 256 << 20;
/// What the API server and the guard get, on top of the nodes' time.
const MARGIN: Duration = Duration::from_secs(15);
/// During an upgrade the API server may pick a guard that is not listening.
const RETRY_FOR: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum ViewerError {
    #[error("nearpull is not installed in the namespace {0}; if it is in another, give --namespace")]
    NotInstalled(String),
    /// nearpull is installed, and the API server may still know something.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}. Ask for the chart's viewer role: see clusterView.viewers")]
    Forbidden(Error),
    #[error(transparent)]
    Api(Error),
}

impl From<Error> for ViewerError {
    fn from(error: Error) -> Self {
        if matches!(error, Error::Refused { code: 403, .. }) {
            Self::Forbidden(error)
        } else {
            Self::Api(error)
        }
    }
}

pub struct Viewer {
    cluster: Cluster,
    /// How long each node has to answer.
    time_limit: Duration,
}

impl Viewer {
    pub fn new(cluster: Cluster, time_limit: Duration) -> Self {
        Self { cluster, time_limit }
    }

    /// Where the nodes cannot be asked, it says so, with what the API server knows of them.
    pub async fn status(&self) -> Result<ClusterStatus, ViewerError> {
        match self.ask(route::STATUS, PullQuery::default()).await {
            Err(error @ (ViewerError::Unavailable(_) | ViewerError::Forbidden(_))) => {
                match self.members().await {
                    Ok(members) => Ok(ClusterStatus::limited(&members, error.to_string())),
                    Err(_) => Err(error),
                }
            }
            answer => answer,
        }
    }

    pub async fn findings(&self) -> Result<ClusterFindings, ViewerError> {
        self.ask(route::DOCTOR, PullQuery::default()).await
    }

    pub async fn images(&self, image: Option<ImageFilter>) -> Result<ClusterImages, ViewerError> {
        self.ask(route::IMAGES, PullQuery { image, ..PullQuery::default() }).await
    }

    pub async fn pulls(&self, query: PullQuery) -> Result<ClusterPulls, ViewerError> {
        self.ask(route::PULLS, query).await
    }

    pub async fn prerequisites(&self) -> Result<Prerequisites, Error> {
        Prerequisites::read(&self.cluster).await
    }

    /// What the API server knows of the nodes, with `why` as the reason that they were not asked.
    pub async fn limited_status(&self, why: String) -> Result<ClusterStatus, Error> {
        Ok(ClusterStatus::limited(&self.members().await?, why))
    }

    async fn members(&self) -> Result<Vec<Member>, Error> {
        let (nodes, pods) = (self.cluster.nodes(), self.cluster.in_own_namespace::<Pod>());
        let all = ListParams::default().match_any();
        let ours = all.clone().labels(NODE_PODS);
        let (nodes, pods) = tokio::try_join!(
            call("list the nodes", nodes.list(&all)),
            call("list the pods", pods.list(&ours))
        )?;
        let (nodes, pods) = (nodes.into_iter().map(Member::from), pods.into_iter().filter_map(NodePod::of));
        Ok(inventory::join(nodes.collect(), pods.collect()))
    }

    async fn ask<T: DeserializeOwned>(&self, route: &str, filter: PullQuery) -> Result<T, ViewerError> {
        let name = self.find_service().await?;
        let token = self.request_token(&name).await?;
        let query =
            serde_json::json!(Query { timeout_ms: self.time_limit.as_millis() as u64, filter }).to_string();
        let path = format!(
            "/api/v1/namespaces/{}/services/https:{name}:view/proxy{route}",
            self.cluster.namespace()
        );
        let (started, deadline) = (Instant::now(), 2 * self.time_limit + MARGIN);
        let (status, body) = loop {
            let request = Request::get(&path).header(TOKEN_HEADER, &token).header(QUERY_HEADER, &query);
            let answer = timeout(deadline, self.send(request)).await;
            match answer.unwrap_or_else(|_| Err(format!("no answer in {} s", deadline.as_secs()).into())) {
                Ok((StatusCode::SERVICE_UNAVAILABLE, _)) if started.elapsed() < RETRY_FOR => {
                    sleep(RETRY_PAUSE).await
                }
                answer => break answer.map_err(unreachable)?,
            }
        };
        if status.is_success() {
            let garbled =
                |error| ViewerError::Unavailable(format!("the guard's answer is not understood: {error}"));
            return serde_json::from_slice(&body).map_err(garbled);
        }
        // The API server explains itself in JSON, and the guard in plain text.
        Err(match serde_json::from_slice::<Status>(&body) {
            Ok(Status { message, .. }) if status == StatusCode::FORBIDDEN => {
                Error::Refused { action: "reach the guard", code: status.as_u16(), message }.into()
            }
            Ok(Status { message, .. }) => unreachable(message),
            Err(_) => ViewerError::Unavailable(String::from_utf8_lossy(&body).trim().into()),
        })
    }

    async fn send(
        &self,
        request: http::request::Builder,
    ) -> Result<(StatusCode, bytes::Bytes), Box<dyn std::error::Error + Send + Sync>> {
        let (head, body) = self.cluster.client().send(request.body(Vec::new().into())?).await?.into_parts();
        Ok((head.status, Limited::new(body, MAX_ANSWER).collect().await?.to_bytes()))
    }

    async fn find_service(&self) -> Result<String, ViewerError> {
        let (services, view) =
            (self.cluster.in_own_namespace::<Service>(), ListParams::default().labels(VIEW_SERVICE));
        if let Some(service) = call("find nearpull's guard", services.list(&view)).await?.items.first() {
            return Ok(service.name_any());
        }
        let (sets, ours) =
            (self.cluster.in_own_namespace::<DaemonSet>(), ListParams::default().labels(NODE_PODS));
        Err(match call("find nearpull's DaemonSet", sets.list(&ours)).await?.items.is_empty() {
            true => ViewerError::NotInstalled(self.cluster.namespace().into()),
            false => ViewerError::Unavailable(
                "asking the nodes needs chart 0.2.0 or later, with clusterView.enabled=true and guard.enabled=true"
                    .into(),
            ),
        })
    }

    async fn request_token(&self, account: &str) -> Result<HeaderValue, Error> {
        const ACTION: &str = "get a token for the guard";
        let spec = TokenRequestSpec {
            audiences: vec![token::AUDIENCE.into()],
            expiration_seconds: Some(token::LIFETIME.cast_signed()),
            bound_object_ref: None,
        };
        let (accounts, request) =
            (self.cluster.in_own_namespace::<ServiceAccount>(), TokenRequest { spec, ..Default::default() });
        let granted =
            call(ACTION, accounts.create_token_request(account, &PostParams::default(), &request)).await?;
        let token = granted.status.and_then(|status| HeaderValue::try_from(status.token).ok());
        let mut token =
            token.ok_or(Error::Failed { action: ACTION, cause: "the answer holds none".into() })?;
        token.set_sensitive(true);
        Ok(token)
    }
}

fn unreachable(cause: impl std::fmt::Display) -> ViewerError {
    ViewerError::Unavailable(format!(
        "the API server cannot reach the guard ({cause}); check that its pod runs, and that no firewall blocks \
         clusterView.port"
    ))
}
