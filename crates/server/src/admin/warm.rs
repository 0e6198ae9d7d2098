//! A warm, as a stream of events. It lives in its response, so it ends when its caller hangs up.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use nearpull_admin::{Failure, FailureKind, PROGRESS_INTERVAL, WarmEvent, WarmRequest, Warmed};
use nearpull_cache::Error;
use nearpull_images::{FetchError, Progress};
use nearpull_oci::Platform;
use nearpull_store::PinError;
use nearpull_upstream::Scope;

use super::{owner_name, upstream_name};
use crate::{
    body::{Response, respond, streamed},
    state::State,
};

pub fn start(state: Arc<State>, request: WarmRequest) -> Result<Response, Failure> {
    let name = upstream_name(&state, &request.image)?.name;
    let progress = Arc::new(Progress::default());
    Ok(report_progress(progress.clone(), async move {
        let (platform, owner) =
            (request.platform.unwrap_or_else(Platform::host), request.pin.map(owner_name));
        // The runtime would not take this image from the cache, and may mean another one by its name.
        if request.image.name == name
            && let Some(step_aside) = state.cache.upstreams().step_aside(name.registry.as_str()).await
            && step_aside.scope == Scope::All
        {
            return Err(Failure { kind: FailureKind::Denied, message: step_aside.to_string() });
        }
        let is_shared = state.cache.upstreams().settings().of(&name.registry).share_private.contains(&name);
        let it =
            state.images.warm(&request.image, &name, platform, owner, &progress).await.map_err(failure_of)?;
        Ok(Warmed {
            digest: it.root.digest,
            size: it.size,
            public: it.is_public,
            anonymous: it.is_public || is_shared,
        })
    }))
}

/// A response that does `work`, and tells of its progress and its end.
pub fn report_progress(
    progress: Arc<Progress>,
    work: impl Future<Output = Result<Warmed, Failure>> + Send + 'static,
) -> Response {
    let events = stream::unfold(Some(Box::pin(work)), move |warming| {
        let progress = progress.clone();
        async move {
            let mut warming = warming?;
            Some(match tokio::time::timeout(PROGRESS_INTERVAL / 5, &mut warming).await {
                Ok(last) => (last.map_or_else(WarmEvent::Failed, WarmEvent::Done), None),
                Err(_) => {
                    let (bytes, total) = progress.read();
                    (WarmEvent::Progress(nearpull_admin::Progress { bytes, total }), Some(warming))
                }
            })
        }
    });
    let lines = events.map(|event| Ok((serde_json::to_string(&event).map_err(Error::broken)? + "\n").into()));
    respond(StatusCode::OK, "application/x-ndjson", streamed(lines))
}

pub fn failure_of(error: impl Into<FetchError>) -> Failure {
    let error = error.into();
    Failure { kind: kind_of(&error), message: error.to_string() }
}

fn kind_of(error: &FetchError) -> FailureKind {
    match error {
        FetchError::Upstream(Error::Refused(_) | Error::Forbidden(_)) => FailureKind::Denied,
        FetchError::Upstream(error) if error.status() == Some(StatusCode::NOT_FOUND) => FailureKind::NotFound,
        FetchError::Upstream(_) | FetchError::Pin(PinError::Disk(_)) => FailureKind::Unavailable,
        FetchError::NoPlatform { .. } => FailureKind::NoPlatform,
        FetchError::TooDeep => FailureKind::Invalid,
        FetchError::Pin(PinError::OverCap { .. }) | FetchError::NoRoom(_) => FailureKind::NoRoom,
    }
}
