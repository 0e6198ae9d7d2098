//! The agent's calls about images that the runtime has yet to pull. None keeps any state.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use nearpull_admin::{
    Failure, FailureKind, ImageDescription, PrefetchAccess, PrefetchKind, PrefetchLayersRequest,
    PrefetchRequest, Warmed,
};
use nearpull_cache::{Caller, Error, Need, Origin, Prefetch, Rights};
use nearpull_images::{FetchError, Prefetcher, Progress};
use nearpull_oci::{Digest, Name, Resource};
use nearpull_upstream::{Credential, Login};

use super::{
    invalid, upstream_name,
    warm::{failure_of, report_progress},
};
use crate::{
    body::Response,
    hold::{LARGEST_CONFIG, LARGEST_MANIFEST},
    state::State,
};

pub async fn resolve(state: &State, request: PrefetchRequest) -> Result<Digest, Failure> {
    let name = admit(state, &request).await?;
    fetching(state, &name, &request)?
        .resolve(&request.image.reference)
        .await
        .map_err(|error| refusal(state, &request, error.into()))
}

pub async fn describe(state: &State, request: PrefetchRequest) -> Result<ImageDescription, Failure> {
    let name = admit(state, &request).await?;
    let prefetcher = fetching(state, &name, &request)?;
    let manifest = prefetcher
        .manifest(&request.image.reference)
        .await
        .map_err(|error| refusal(state, &request, error))?;
    let config =
        manifest.contents().config.as_ref().ok_or_else(|| invalid("its manifest names no config"))?;
    if manifest.bytes().len() > LARGEST_MANIFEST || config.size > LARGEST_CONFIG {
        let message = "its manifest or its config is larger than any ordinary image's".into();
        return Err(Failure { kind: FailureKind::NoRoom, message });
    }
    let config = prefetcher.read(config).await.map_err(failure_of)?;
    let usage = state.cache.store().usage();
    Ok(ImageDescription {
        name: name.clone(),
        manifest: String::from_utf8_lossy(manifest.bytes()).into(),
        config: String::from_utf8_lossy(&config).into(),
        layer_sizes: manifest
            .contents()
            .layers
            .iter()
            .map(|it| if it.foreign { 0 } else { it.size })
            .collect(),
        anonymous: prefetcher.is_open_to_unpacking().await,
        huge: Some(state.huge_layer()),
        cache_room: usage.limit.saturating_sub(usage.pinned),
    })
}

pub fn layers(
    state: Arc<State>,
    PrefetchLayersRequest { of, skip, except }: PrefetchLayersRequest,
) -> Response {
    let progress = Arc::new(Progress::default());
    report_progress(progress.clone(), async move {
        let name = admit(&state, &of).await?;
        let prefetcher = fetching(&state, &name, &of)?;
        let manifest = prefetcher.manifest(&of.image.reference).await.map_err(failure_of)?;
        let layers = manifest
            .contents()
            .layers
            .iter()
            .skip(skip)
            .filter(|layer| !layer.foreign && !except.contains(&layer.digest));
        prefetcher.store(&Vec::from_iter(layers.cloned()), &progress).await.map_err(failure_of)?;
        Ok(Warmed {
            digest: manifest.digest().clone(),
            size: progress.read().1,
            public: prefetcher.is_public().await,
            anonymous: prefetcher.is_open_to_unpacking().await,
        })
    })
}

fn fetching<'a>(
    state: &'a State,
    name: &'a Name,
    request: &PrefetchRequest,
) -> Result<Prefetcher<'a>, Failure> {
    state.images.prefetcher(name, caller_of(request)).map_err(failure_of)
}

/// Whom a prefetch asks as, for the cache and for staging.
pub fn caller_of(request: &PrefetchRequest) -> Caller {
    let (rights, login) = match &request.access {
        PrefetchAccess::Node => (Rights::Identity, None),
        PrefetchAccess::Secret(token) => (Rights::Identity, Login::unwrap(token.as_bytes()).flatten()),
        PrefetchAccess::Hint => (Rights::Hint, None),
    };
    let origin = Origin::Prefetch(Prefetch { need: need_of(request.kind), rights });
    Caller { credential: login.map(|login| Credential::Login(login.into())), ..Caller::anonymous(origin) }
}

pub fn need_of(kind: PrefetchKind) -> Need {
    match kind {
        PrefetchKind::Bound => Need::Bound,
        PrefetchKind::Rollout => Need::Rollout,
        PrefetchKind::Guess => Need::Guess,
    }
}

/// Tells the agent whether another way may open the image, and whether a hint failed for want of sharing.
fn refusal(state: &State, request: &PrefetchRequest, error: FetchError) -> Failure {
    let kind = match &error {
        FetchError::Upstream(Error::Refused(_) | Error::LoginWanted(_)) => FailureKind::NeedsLogin,
        FetchError::Upstream(Error::Forbidden(_))
            if request.access == PrefetchAccess::Hint && state.cache.records().shares_private() =>
        {
            FailureKind::NotFound
        }
        _ => return failure_of(error),
    };
    Failure { kind, message: error.to_string() }
}

/// Returns the image's name at its registry, unless the runtime would not get the image from nearpull.
pub async fn admit(state: &State, PrefetchRequest { image, .. }: &PrefetchRequest) -> Result<Name, Failure> {
    let name = upstream_name(state, image)?.name;
    let manifest = Resource::Manifest(image.reference.clone());
    let message = if state.bypass.load(Relaxed) || state.settings.direct.contains(&name.registry) {
        format!("nearpull is switched off for {}", name.registry)
    } else if image.name == name
        && let Some(step_aside) = state.cache.upstreams().step_aside(name.registry.as_str()).await
        && step_aside.covers(&manifest)
    {
        step_aside.to_string()
    } else {
        return Ok(name);
    };
    Err(Failure { kind: FailureKind::Denied, message })
}
