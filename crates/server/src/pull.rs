//! The pull API: from a request to the cache, and from its answer to a response.

mod lists;

use std::{
    borrow::Cow,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use http::{HeaderName, HeaderValue, Method, StatusCode, header, request::Parts};
use nearpull_admin::Puller;
use nearpull_cache::{BlobAnswer, Caller, Error, Origin, Outcome, Query, SourceKind, Unasked};
use nearpull_history::{Client, Entry, Refusal, RequestKind};
use nearpull_oci::{Accept, ByteRange, Digest, ErrorCode, Name, Reference, Resource, Route};
use nearpull_upstream::{Credential, Side};
use tokio::time::Instant;
use tracing::{debug, info, warn};

use crate::{
    body::{self, JSON, Response, respond, set, whole},
    content::{blob_headers, blob_response, manifest_response, ranges_of},
    failure, hold, login,
    socket::Files,
    state::State,
};

const API_VERSION: HeaderName = HeaderName::from_static("docker-distribution-api-version");
const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
const NAMESPACE: HeaderName = HeaderName::from_static("oci-namespace");

/// RFC 9211.
fn cache_status(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Hit => "nearpull; hit",
        Outcome::Revalidated => "nearpull; hit; detail=revalidated",
        Outcome::Stale => "nearpull; hit; detail=stale",
        Outcome::Stored(SourceKind::Registry) => "nearpull; fwd=miss; stored",
        Outcome::Stored(SourceKind::Mirror) => "nearpull; fwd=miss; stored; detail=mirror",
        Outcome::Stored(SourceKind::Peer) => "nearpull; fwd=miss; stored; detail=peer",
        Outcome::Stored(SourceKind::Bucket) => "nearpull; fwd=miss; stored; detail=bucket",
        Outcome::Collapsed => "nearpull; fwd=miss; collapsed",
        Outcome::Passed => "nearpull; fwd=miss",
        Outcome::Bypassed => "nearpull; fwd=bypass",
    }
}

fn is_whole(ranges: &[ByteRange]) -> bool {
    matches!(ranges, [] | [ByteRange::From(0)])
}

pub async fn handle(
    state: &Arc<State>,
    (origin, address): (Origin, SocketAddr),
    files: Option<Files>,
    request: &Parts,
) -> Response {
    let mut response = match state.naming.route(request.uri.path(), request.uri.query()) {
        _ if !matches!(request.method, Method::GET | Method::HEAD) => {
            let message = "nearpull only serves pulls; push to the registry itself";
            let mut response =
                failure::error(StatusCode::METHOD_NOT_ALLOWED, ErrorCode::Unsupported, message);
            set(&mut response, header::ALLOW, "GET, HEAD");
            response
        }
        Ok(Route::Ping) => respond(StatusCode::OK, JSON, whole("{}")),
        Ok(Route::Pull(name, resource)) => {
            let query = request.uri.query();
            let authorization = request.headers.get(header::AUTHORIZATION);
            let is_containerd = request
                .headers
                .get(header::USER_AGENT)
                .is_some_and(|it| it.as_bytes().starts_with(b"containerd/"));
            let client = if is_containerd { Unasked::Containerd } else { Unasked::OtherClient };
            let credential = authorization.and_then(Credential::new);
            let keeps_logins =
                origin == Origin::Node && credential.is_some() && state.cache.records().keeps_private(&name);
            let caller = Caller {
                origin,
                credential: if keeps_logins { credential.map(Credential::into_login) } else { credential },
                unasked: (origin == Origin::Node && authorization.is_none()).then_some(client),
                has_fallback: origin != Origin::Pod
                    && query.is_some_and(|query| query.split('&').any(|pair| pair.starts_with("ns=")))
                    && !state.naming.names_nearpull(query),
            };
            Pull { state, request, client: address, caller, name, resource, files, started: Instant::now() }
                .answer()
                .await
        }
        Err(mistake) => failure::of_route(&mistake),
    };
    response.headers_mut().insert(API_VERSION, HeaderValue::from_static("registry/2.0"));
    response
}

struct Pull<'a> {
    state: &'a Arc<State>,
    request: &'a Parts,
    client: SocketAddr,
    caller: Caller,
    name: Name,
    resource: Resource,
    files: Option<Files>,
    started: Instant,
}

impl Pull<'_> {
    async fn answer(self) -> Response {
        // `nearpull doctor` must not pass for the runtime.
        let agent = self.request.headers.get(header::USER_AGENT);
        if self.caller.origin != Origin::Pod
            && !agent.is_some_and(|it| it.as_bytes().starts_with(b"nearpull/"))
        {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            // A write takes the value out of the other cores' caches, even if it changes nothing.
            if self.state.last_request.load(Relaxed) != now {
                self.state.last_request.store(now, Relaxed);
            }
        }
        if let Some(response) = self.turn_away().await {
            return response;
        }
        let ranges = ranges_of(self.request);
        if let (
            Resource::Blob(digest) | Resource::Manifest(Reference::Digest(digest)),
            &[ByteRange::From(first)],
        ) = (&self.resource, &*ranges)
            && let Some(rest) =
                Box::pin(hold::resume(&self.state.holds, &self.caller, &self.name, digest, first)).await
        {
            return rest;
        }
        let mut entry = self.enter(&ranges);
        let (outcome, mut response) = match self.look_up(&ranges, &mut entry).await {
            Ok((outcome, response)) => {
                self.state.cache.stats().of(&self.name.registry).add_served(outcome, 1, 0);
                self.state.history.requests.note_answer(outcome, self.started.elapsed());
                (outcome, response)
            }
            Err(error) => {
                entry.note_failure(&error);
                (Outcome::Passed, self.fail(&error))
            }
        };
        response.headers_mut().insert(CACHE_STATUS, HeaderValue::from_static(cache_status(outcome)));
        if self.ns().is_some() {
            set(&mut response, NAMESPACE, &self.name.registry);
        }
        response
    }

    /// Enters the request in the history of the image pull that it is part of.
    fn enter(&self, ranges: &[ByteRange]) -> Entry {
        let is_get = self.request.method == Method::GET;
        let ask = match &self.resource {
            Resource::Manifest(reference) => RequestKind::Manifest { reference, with_body: is_get },
            Resource::Blob(digest) if is_get => RequestKind::Blob { digest, is_whole: is_whole(ranges) },
            _ => return Entry::default(),
        };
        let puller = match self.caller.origin {
            Origin::Node => Puller::Node,
            Origin::Pod => Puller::Pod,
            _ => Puller::Remote,
        };
        self.state.history.pulls.enter(Client { puller, is_runtime: self.is_runtime() }, &self.name, ask)
    }

    fn is_runtime(&self) -> bool {
        let agent = self.request.headers.get(header::USER_AGENT).map_or(&[][..], HeaderValue::as_bytes);
        self.caller.origin == Origin::Node
            && (agent.starts_with(b"containerd/") || agent.starts_with(b"cri-o/"))
    }

    fn query(&self) -> impl Iterator<Item = &str> {
        self.request.uri.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty())
    }

    fn ns(&self) -> Option<&str> {
        self.query().find(|pair| pair.starts_with("ns="))
    }

    /// The registry as the image's name spells it.
    fn spelled_registry(&self) -> Cow<'_, str> {
        let ns = self.ns().and_then(|pair| form_urlencoded::parse(pair.as_bytes()).next());
        ns.map(|(_, name)| name).filter(|name| !name.is_empty()).unwrap_or(self.name.registry.as_str().into())
    }

    async fn turn_away(&self) -> Option<Response> {
        let (settings, registry) = (&self.state.settings, &self.name.registry);
        if self.caller.origin == Origin::Pod && !settings.pods.registries.contains(&self.name) {
            let message = format!("{} is not among the registries that nearpull serves to pods", self.name);
            return Some(failure::error(StatusCode::FORBIDDEN, ErrorCode::Denied, &message));
        } else if !self.has_fallback() {
            return None;
        }
        let (refusal, message) = if self.state.bypass.load(Relaxed) || settings.direct.contains(registry) {
            (Refusal::Bypass, format!("nearpull is switched off for {registry}; ask the registry"))
        } else {
            let name = self.spelled_registry();
            let step_aside = self
                .state
                .cache
                .upstreams()
                .step_aside(&name)
                .await
                .filter(|it| it.covers(&self.resource))?;
            (Refusal::SteppedAside, step_aside.to_string())
        };
        self.state.history.requests.note_refusal(refusal);
        Some(failure::not_found(&self.resource, &message))
    }

    /// Whether the client goes on to another host when it is refused. CRI-O stays with the mirror that gave it the
    /// manifest, and an image whose name points at nearpull has no other host.
    fn has_fallback(&self) -> bool {
        if self.ns().is_some() {
            return !self.state.naming.names_nearpull(self.request.uri.query());
        }
        !self.is_by_name() && !matches!(self.resource, Resource::Blob(_))
    }

    /// An image whose name points at nearpull says `localhost`, where a mirror's entry has a literal address.
    fn is_by_name(&self) -> bool {
        self.request.headers.get(header::HOST).is_some_and(|host| host.as_bytes().starts_with(b"localhost:"))
    }

    /// Whether this may be a lazy snapshotter that uses nearpull as a mirror and does not name the registry. It would
    /// answer the default registry's challenge with its login for another registry, so it must not see one. Other
    /// clients ask for a manifest first, and are challenged there.
    fn may_mean_another_registry(&self) -> bool {
        let path = self.request.uri.path().trim_start_matches("/v2/");
        let repository = self.name.repository.as_str();
        let spellings = [repository, repository.trim_start_matches("library/")];
        let is_unnamed = self.ns().is_none()
            && spellings.iter().any(|name| path.strip_prefix(name).is_some_and(|rest| rest.starts_with('/')));
        let agent = self.request.headers.get(header::USER_AGENT);
        let is_soci = agent.is_some_and(|agent| agent.as_bytes().starts_with(b"soci-snapshotter/"));
        let is_first_blob = matches!(self.resource, Resource::Blob(_)) && self.caller.credential.is_none();
        is_unnamed && !self.is_by_name() && (is_soci || is_first_blob)
    }

    fn fail(&self, error: &Error) -> Response {
        let mut response = if matches!(error, Error::Refused(_) | Error::LoginWanted(_))
            && self.may_mean_another_registry()
        {
            let advice = "name the registry in the path, as in /v2/registry.example/team/app/";
            failure::not_found(&self.resource, &format!("{error}; if another registry is meant, {advice}"))
        } else if let Error::LoginWanted(why) = error {
            return login::challenge(self.request, self.files.is_none(), why);
        } else {
            failure::of_cache(error, &self.resource, self.caller.credential.is_some())
        };
        failure::explain(&mut response, &self.name.registry, error);
        let (image, status) = (&self.name, response.status().as_u16());
        self.state.history.requests.note_error(response.status());
        match error {
            Error::Busy => self.state.history.requests.note_refusal(Refusal::Overload),
            Error::SteppedAside(_) => self.state.history.requests.note_refusal(Refusal::SteppedAside),
            _ => {}
        }
        // A missing tag or a challenge is part of many a good pull.
        if error.side() == Side::Caller {
            debug!(%image, status, %error, "refused");
        } else if let Some(left_out) = self.state.failure_log.admit() {
            warn!(%image, status, %error, left_out, "cannot answer");
        }
        response
    }

    fn puller(&self) -> hold::Puller {
        let (caller, name, client) = (self.caller.clone(), self.name.clone(), Some(self.client));
        hold::Puller { caller, name, client, huge: self.state.huge_layer() }
    }

    async fn look_up(&self, ranges: &[ByteRange], entry: &mut Entry) -> Result<(Outcome, Response), Error> {
        let (cache, caller, name, headers) =
            (&self.state.cache, &self.caller, &self.name, &self.request.headers);
        let is_get = self.request.method == Method::GET;
        match &self.resource {
            Resource::Manifest(reference) => {
                let accept = Accept::from_headers(
                    headers.get_all(header::ACCEPT).iter().filter_map(|line| line.to_str().ok()),
                );
                let answer = cache.manifest(caller, name, reference, accept.clone(), is_get).await?;
                self.state.images.note_manifest(caller, (name, reference, &accept), &answer).await;
                cache.stats().of(&name.registry).add_served(
                    answer.outcome,
                    0,
                    if is_get { answer.size } else { 0 },
                );
                entry.note_manifest(&answer, is_get);
                self.state.holds.note_manifest(caller, name, answer.manifest.as_ref());
                let mut response = manifest_response(&answer);
                if let Some(manifest) = answer
                    .manifest
                    .as_ref()
                    .filter(|_| is_get && ranges.is_empty() && matches!(reference, Reference::Digest(_)))
                {
                    hold::begin_at_manifest(&self.state.holds, || self.puller(), manifest, &mut response);
                }
                Ok((answer.outcome, response))
            }
            Resource::Blob(digest) if is_get => {
                let query = Query::blob(caller, name, digest);
                let answer = cache.blob(&query, ranges).await?;
                if ranges.is_empty() {
                    self.state.images.note_blob(&query);
                }
                let is_arriving = matches!(answer.outcome, Outcome::Stored(_) | Outcome::Collapsed);
                if is_arriving && self.is_runtime() && !self.state.images.needs_blob(&query).await {
                    cache.make_copy_optional(&query.key());
                }
                let is_on = !self.state.bypass.load(Relaxed);
                let outcome = answer.outcome;
                entry.note_answer(outcome, answer.size);
                Ok((
                    outcome,
                    match self.state.holds.manifest_of(caller, name, digest, answer.size).filter(|_| is_on) {
                        Some(manifest) => {
                            // The time for which the config is held counts as unpacking, not as its download.
                            entry.note_bytes(answer.size.unwrap_or_default());
                            hold::begin(&self.state.holds, self.puller(), digest, manifest, answer)
                        }
                        None => self.blob(digest, answer, std::mem::take(entry)),
                    },
                ))
            }
            Resource::Blob(digest) => {
                let (outcome, size) = cache.blob_size(&Query::blob(caller, name, digest)).await?;
                Ok((outcome, blob_headers(digest, size, body::streamed(futures_util::stream::empty()))))
            }
            Resource::Tags | Resource::Referrers(_) => Ok((Outcome::Bypassed, Box::pin(self.list()).await?)),
        }
    }

    fn blob(&self, digest: &Digest, answer: BlobAnswer, mut entry: Entry) -> Response {
        let (outcome, counters) = (answer.outcome, self.state.cache.stats().of(&self.name.registry));
        // A download writes its own line.
        let is_logged = matches!(outcome, Outcome::Hit | Outcome::Passed);
        let mut receipt = is_logged.then(|| self.state.hit_log.admit()).flatten().map(|left_out| Receipt {
            name: self.name.clone(),
            digest: digest.clone(),
            outcome,
            started: self.started,
            bytes: 0,
            left_out,
        });
        blob_response(digest, answer, self.files.clone(), move |length| {
            counters.add_served(outcome, 0, length as u64);
            entry.note_bytes(length as u64);
            receipt.iter_mut().for_each(|receipt| receipt.bytes += length as u64);
        })
    }
}

/// Writes a response's line in the log when its body is dropped.
struct Receipt {
    name: Name,
    digest: Digest,
    outcome: Outcome,
    started: Instant,
    bytes: u64,
    left_out: Option<u64>,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        let source = if self.outcome == Outcome::Hit { "cache" } else { "upstream" };
        let seconds = Duration::from_millis(self.started.elapsed().as_millis() as u64).as_secs_f64();
        info!(image = %self.name, digest = %self.digest, size = self.bytes, %source, seconds, left_out = self.left_out, "served a blob");
    }
}
