//! The agent's calls about images that the runtime has yet to pull. None keeps any state.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use nearpull_admin::{
    Failure, FailureKind, ImageDescription, PrefetchKind, PrefetchLayersRequest, PrefetchRequest, Warmed,
};
use nearpull_cache::Prefetch;
use nearpull_images::{Prefetcher, Progress};
use nearpull_oci::{Digest, Name, Resource};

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
    let progress = Arc::new(Progress::default());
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

fn fetching<'a>(state: &'a State, name: &'a Name, kind: PrefetchKind) -> Result<Prefetcher<'a>, Failure> {
    let prefetch = match kind {
        PrefetchKind::Bound => Prefetch::Cache,
        PrefetchKind::Guess => Prefetch::Guess,
    };
    state.images.prefetcher(name, prefetch).map_err(failure_of)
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
