//! Removing an image from this node, and from its peers and the bucket.

use std::io;

use nearpull_admin::{Failure, RemoveRequest, Removed};
use nearpull_cache::Removal;
use nearpull_oci::{Digest, ImageRef};
use tracing::info;

use super::{unavailable, upstream_name};
use crate::state::State;

pub async fn on_this_node(state: &State, request: RemoveRequest) -> Result<Removed, Failure> {
    let image = upstream_name(state, &request.image)?;
    let Removal { copies, freed, .. } = here(state, &image, &[]).await.map_err(unavailable)?;
    Ok(Removed { found: copies > 0, freed })
}

pub async fn everywhere(
    state: &State,
    request: RemoveRequest,
) -> Result<nearpull_admin::RemovedEverywhere, Failure> {
    let image = upstream_name(state, &request.image)?;
    let mut all = here(state, &image, &[]).await.map_err(unavailable)?;
    all.add(state.cache.records().remove_elsewhere(&image, all.digests.clone()).await);
    // This node may hold by its digest what only another knew by its tag.
    let rest = here(state, &image, &all.digests).await.map_err(unavailable)?;
    all.add(rest);
    Ok(nearpull_admin::RemovedEverywhere { found: all.copies > 0, freed: all.freed, problems: all.problems })
}

/// Drops the image's pins, whichever way they spell its name, and then its files.
pub async fn here(state: &State, image: &ImageRef, digests: &[Digest]) -> io::Result<Removal> {
    let mut pins = state.cache.store().pins().await?;
    pins.retain(|pin| upstream_name(state, &pin.image).is_ok_and(|pinned| pinned == *image));
    let was_pinned = !pins.is_empty();
    for pin in pins {
        state.cache.store().unpin(pin).await?;
    }
    let removal = state.images.inventory().remove(image, digests).await?;
    state.images.retention().forget(image);
    if removal.copies > 0 {
        info!(%image, freed = removal.freed, "removed an image");
    }
    Ok(Removal { copies: removal.copies.max(was_pinned.into()), ..removal })
}
