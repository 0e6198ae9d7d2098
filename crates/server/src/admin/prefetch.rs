//! The agent's calls about images that the runtime has yet to pull. None keeps any state.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use nearpull_admin::{
    Failure, FailureKind, ImageDescription, PrefetchKind, PrefetchLayersRequest, PrefetchRequest,
    PrefetchStreamRequest, Warmed,
};
use nearpull_cache::{Prefetch, Prefetcher, WarmProgress};
use nearpull_oci::{Digest, Name, Resource};

use super::{
    invalid, upstream_name,
    warm::{failure_of, report_progress},
};
use crate::{
    body::Response,
    content::blob_response,
    hold::{LARGEST_CONFIG, LARGEST_MANIFEST},
    state::State,
};

pub async fn resolve(state: &State, request: PrefetchRequest) -> Result<Digest, Failure> {
    let name = admit(state, &request).await?;
    fetching(state, &name, request.kind)?.resolve(&request.image.reference).await.map_err(failure_of)
}

pub async fn describe(state: &State, request: PrefetchRequest) -> Result<ImageDescription, Failure> {
    let name = admit(state, &request).await?;
    let prefetcher = fetching(state, &name, request.kind)?;
    let manifest = prefetcher.manifest(&request.image.reference).await.map_err(failure_of)?;
    let config =
        manifest.contents().config.as_ref().ok_or_else(|| invalid("its manifest names no config"))?;
    if manifest.bytes().len() > LARGEST_MANIFEST || config.size > LARGEST_CONFIG {
        let message = "its manifest or its config is larger than any ordinary image's".into();
        return Err(Failure { kind: FailureKind::NoRoom, message });
    }
    let config = prefetcher.read(config).await.map_err(failure_of)?;
    let usage = state.cache.store().usage();
    Ok(ImageDescription {
        manifest: String::from_utf8_lossy(manifest.bytes()).into(),
        config: String::from_utf8_lossy(&config).into(),
        layer_sizes: manifest
            .contents()
            .layers
            .iter()
            .map(|it| if it.foreign { 0 } else { it.size })
            .collect(),
        anonymous: prefetcher.is_open_to_unpacking().await,
        cache_room: usage.limit.saturating_sub(usage.pinned),
    })
}

pub fn layers(state: Arc<State>, PrefetchLayersRequest { of, skip }: PrefetchLayersRequest) -> Response {
    let progress = Arc::new(WarmProgress::default());
    report_progress(progress.clone(), async move {
        let name = admit(&state, &of).await?;
        let prefetcher = fetching(&state, &name, of.kind)?;
        let manifest = prefetcher.manifest(&of.image.reference).await.map_err(failure_of)?;
        let layers = manifest.contents().layers.iter().skip(skip).filter(|layer| !layer.foreign);
        prefetcher.store(&Vec::from_iter(layers.cloned()), &progress).await.map_err(failure_of)?;
        Ok(Warmed {
            digest: manifest.digest().clone(),
            size: progress.read().1,
            public: prefetcher.is_public().await,
            anonymous: prefetcher.is_open_to_unpacking().await,
        })
    })
}

/// These bytes go into the runtime, where any pod can use them. So the node's credentials alone do not open them.
pub async fn stream(state: &State, request: PrefetchStreamRequest) -> Result<Response, Failure> {
    let name = admit(state, &request.of).await?;
    let reading = match request.of.kind {
        PrefetchKind::Bound => Prefetch::Unpack,
        PrefetchKind::Guess => Prefetch::Guess,
    };
    let prefetcher = state.cache.prefetcher(&name, reading).map_err(failure_of)?;
    let answer = prefetcher.open(&request.layer).await.map_err(failure_of)?;
    // The pull will not ask for this layer, so this is what the cache has served in its place.
    let (outcome, counters) = (answer.outcome, state.cache.stats().of(&name.registry));
    counters.add_served(outcome, 1, 0);
    Ok(blob_response(&request.layer, answer, None, move |length| {
        counters.add_served(outcome, 0, length as u64)
    }))
}

fn fetching<'a>(state: &'a State, name: &'a Name, kind: PrefetchKind) -> Result<Prefetcher<'a>, Failure> {
    let prefetch = match kind {
        PrefetchKind::Bound => Prefetch::Cache,
        PrefetchKind::Guess => Prefetch::Guess,
    };
    state.cache.prefetcher(name, prefetch).map_err(failure_of)
}

/// Returns the image's name at its registry, unless the runtime would not get the image from nearpull.
async fn admit(state: &State, PrefetchRequest { image, .. }: &PrefetchRequest) -> Result<Name, Failure> {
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
