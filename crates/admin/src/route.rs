//! The routes. Success is 200 with the body named, or 204 where none is; any other status carries a
//! [`Failure`](crate::Failure).

/// `GET` → [`Hello`](crate::Hello). Cheap: the agent asks every second.
pub const HELLO: &str = "/v1/hello";

/// `GET` → [`Status`](crate::Status). Waits for neither the disk nor a registry.
pub const STATUS: &str = "/v1/status";

/// `GET` → a list of [`CachedImage`](crate::CachedImage), by name. Asking is not a use.
pub const IMAGES: &str = "/v1/images";

/// `POST` [`PullQuery`](crate::PullQuery) → a list of [`PullRecord`](crate::PullRecord), oldest first.
pub const HISTORY: &str = "/v1/history";

/// `GET` → [`PullTimeline`](crate::PullTimeline), of this process and those before it.
pub const TOTALS: &str = "/v1/history/totals";

/// `POST` [`PullNotes`](crate::PullNotes) → a list of [`RuntimePull`](crate::RuntimePull).
///
/// While the list would be empty, the answer waits a few seconds for a pull to begin.
pub const RUNTIME_PULLS: &str = "/v1/history/runtime";

/// `PUT` a list of [`NewImage`](crate::NewImage). Those that no pull explains are recorded as bypassed.
pub const ARRIVALS: &str = "/v1/history/arrivals";

/// `POST` [`WarmRequest`](crate::WarmRequest) → one [`WarmEvent`](crate::WarmEvent) a line.
///
/// Resolves the image with the node's credentials and stores what is missing of it. A `progress` line comes at
/// least every [`PROGRESS_INTERVAL`](crate::PROGRESS_INTERVAL), also when nothing moves, and the last line is
/// `done` or `failed`. With `pin`, the owner's pin of that name and platform moves to the content resolved now;
/// a warm that fails or whose caller hangs up leaves the pins as they were.
pub const WARM: &str = "/v1/warm";

/// `POST` [`PrefetchRequest`](crate::PrefetchRequest) → the digest that the name has now. It spends no quota.
///
/// Like the next three, it fails with `denied` where the runtime would not get the image from nearpull.
pub const PREFETCH_RESOLVE: &str = "/v1/prefetch/resolve";

/// `POST` [`PrefetchRequest`](crate::PrefetchRequest) → [`ImageDescription`](crate::ImageDescription).
///
/// Stores the manifests and the config.
pub const PREFETCH_DESCRIBE: &str = "/v1/prefetch/describe";

/// `POST` [`PrefetchLayersRequest`](crate::PrefetchLayersRequest) → events, as for [`WARM`].
///
/// Stores the layers.
pub const PREFETCH_LAYERS: &str = "/v1/prefetch/layers";

/// `PUT` [`PrefetchRecord`](crate::PrefetchRecord). Counted in memory, for `status` and the metrics.
pub const PREFETCHED: &str = "/v1/prefetch/record";

/// `GET` → a list of [`Pin`](crate::Pin).
pub const PINS: &str = "/v1/pins";

/// `POST` [`UnpinRequest`](crate::UnpinRequest) → [`Unpinned`](crate::Unpinned).
///
/// Drops one owner's pins of the name, on every platform. The content stays until it is evicted.
pub const UNPIN: &str = "/v1/unpin";

/// `POST` [`RemoveRequest`](crate::RemoveRequest) → [`Removed`](crate::Removed).
///
/// Drops every pin of the name and deletes its content, except what another pin holds. Asks no registry.
pub const REMOVE: &str = "/v1/remove";

/// `POST` [`RemoveRequest`](crate::RemoveRequest) → [`RemovedEverywhere`](crate::RemovedEverywhere).
///
/// The same on this node, on every peer and in the bucket.
pub const REMOVE_EVERYWHERE: &str = "/v1/remove-everywhere";

/// `PUT` [`Membership`](crate::Membership). Replaces the peers that were set before.
pub const MEMBERS: &str = "/v1/members";

/// `PUT` [`Bypass`](crate::Bypass). The setting outlives the process.
///
/// While it is on, pulls get 404 at once, so that the runtime goes to the registry. Running transfers finish, and
/// what has no fallback is still served: blobs asked for without `ns`, since CRI-O stays with the mirror that gave
/// it the manifest, and image names that point at nearpull itself.
pub const BYPASS: &str = "/v1/bypass";

/// `PUT` [`AgentReport`](crate::AgentReport). Kept in memory, for `status` and the metrics.
pub const AGENT: &str = "/v1/agent";

/// `GET` → one [`PullEvent`](crate::PullEvent) a line, at least every few seconds.
///
/// While this is open, each pull on loopback is held at its config and announced here. One agent may watch at a
/// time. When it hangs up, or lets a hold run out, every hold ends.
pub const PULLS: &str = "/v1/pulls";

/// `PUT` [`Renewal`](crate::Renewal). Confirms that the client is the runtime, and holds its pull for another
/// [`RENEWAL`](crate::RENEWAL).
///
/// Like the next two, it fails with `not_found` once the hold has ended, and with `invalid` at another proxy.
pub const RENEW: &str = "/v1/pulls/renew";

/// `PUT` [`HoldId`](crate::HoldId). Lets the pull go on.
pub const RELEASE: &str = "/v1/pulls/release";

/// `POST` [`LayerRequest`](crate::LayerRequest) → the layer's bytes.
pub const LAYER: &str = "/v1/layer";

/// `PUT` [`UnpackReadiness`](crate::UnpackReadiness). Kept in memory, for `status` and `doctor`.
pub const UNPACK_READINESS: &str = "/v1/unpacking/readiness";

/// `PUT` [`UnpackRecord`](crate::UnpackRecord). Counted in memory, for `status` and the metrics.
pub const UNPACKED: &str = "/v1/unpacking/record";

/// `POST` [`LayerRequest`](crate::LayerRequest) → the path of the layer's file below the cache directory, once it is there.
///
/// It fails with `no_room` if the cache cannot take it.
pub const LAYER_FILE: &str = "/v1/layer/file";

/// `POST` [`LayerRequest`](crate::LayerRequest) → `null`, if the reader may have that layer. It starts no download.
pub const LAYER_ACCESS: &str = "/v1/layer/access";

/// `GET` → the digests of the blobs that were lately found damaged. The runtime may share their files.
pub const DAMAGED: &str = "/v1/damaged";

/// `PUT` a list of [`IncompleteImage`](crate::IncompleteImage). Kept in memory, for `status` and `doctor`.
pub const INCOMPLETE: &str = "/v1/unpacking/incomplete";

/// `PUT` a list of [`LayerOffer`](crate::LayerOffer). It replaces the last one, and holds while the agent watches pulls.
pub const OFFERS: &str = "/v1/offers";

/// `POST` the bytes that an [`ArchiveRequest`](crate::ArchiveRequest) has asked for, with its number as the query.
pub const ARCHIVE: &str = "/v1/offers/archive";
