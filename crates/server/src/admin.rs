//! The admin API, on a Unix socket that only the proxy's user can reach. `nearpull_admin::route` says what each
//! call means.

pub mod bucket;
mod layer;
mod prefetch;
pub mod remove;
pub mod status;
mod unpacking;
mod warm;

use std::{
    io,
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use nearpull_admin::{
    Bypass, Failure, FailureKind, Hello, Membership, Owner, Pin, PrefetchRecord, UnpinRequest, Unpinned,
    route,
};
use nearpull_oci::ImageRef;
use nearpull_peers::NonMembers;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Semaphore;
use tracing::{info, warn};

use crate::{
    body::{self, JSON, Response, respond, whole},
    connection::speak_http,
    listener::Role,
    run_dir::Claim,
    state::State,
};

const CONNECTIONS: usize = 128;
const DISK_TIMEOUT: Duration = Duration::from_secs(5);

/// While this file exists the off switch is on, also for the next process.
pub fn bypass_marker(cache_dir: &std::path::Path) -> PathBuf {
    cache_dir.join("run/bypass")
}

pub async fn serve(state: Arc<State>) {
    let mut socket = Claim::new(&state.settings.cache_dir, &state.instance, "admin.sock").await;
    let places = Arc::new(Semaphore::new(CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let (stream, state) = (socket.accept().await, state.clone());
        tokio::spawn(async move {
            let answer =
                |request| async { call(&state, request).await.unwrap_or_else(|failure| failed(&failure)) };
            speak_http(&state, stream, answer).await;
            drop(place);
        });
    }
}

async fn call(state: &Arc<State>, request: Request<Incoming>) -> Result<Response, Failure> {
    let (request, body) = request.into_parts();
    match (request.method, request.uri.path()) {
        (Method::GET, route::HELLO) => json(&hello(state)),
        (Method::GET, route::STATUS) => json(&status::status(state).await),
        (Method::GET, route::IMAGES) => json(&status::images(state).await.map_err(unavailable)?),
        (Method::POST, route::HISTORY) => json(&state.history.pulls.read(read(body).await?).await),
        (Method::GET, route::TOTALS) => json(&state.history.pulls.timeline()),
        (Method::POST, route::RUNTIME_PULLS) => {
            let pulls = state.draining.run_until_cancelled(state.history.pulls.exchange(read(body).await?));
            json(&pulls.await.unwrap_or_default())
        }
        (Method::PUT, route::ARRIVALS) => {
            let (direct, is_off) = (&state.settings.direct, state.bypass.load(Relaxed));
            state.history.pulls.note_arrivals(read(body).await?, direct, is_off).await;
            Ok(done())
        }
        (Method::POST, route::WARM) => warm::start(state.clone(), read(body).await?),
        (Method::POST, route::PREFETCH_RESOLVE) => json(&prefetch::resolve(state, read(body).await?).await?),
        (Method::POST, route::PREFETCH_DESCRIBE) => {
            json(&prefetch::describe(state, read(body).await?).await?)
        }
        (Method::POST, route::PREFETCH_LAYERS) => Ok(prefetch::layers(state.clone(), read(body).await?)),
        (Method::PUT, route::PREFETCHED) => {
            let record: PrefetchRecord = read(body).await?;
            state.history.unpacking.add_prefetch(&record);
            state.history.pulls.note_prefetch(&record);
            state.history.prefetch.add(record);
            Ok(done())
        }
        (Method::GET, route::PINS) => json(
            &state.cache.store().pins().await.map_err(unavailable)?.iter().map(listed).collect::<Vec<_>>(),
        ),
        (Method::POST, route::UNPIN) => {
            let UnpinRequest { image, owner } = read(body).await?;
            json(&Unpinned { found: unpin(state, &image, owner).await.map_err(unavailable)? })
        }
        (Method::POST, route::REMOVE) => json(&remove::on_this_node(state, read(body).await?).await?),
        (Method::POST, route::REMOVE_EVERYWHERE) => {
            json(&remove::everywhere(state, read(body).await?).await?)
        }
        (Method::PUT, route::MEMBERS) => {
            let Membership { zone, members, others, unlisted } = read(body).await?;
            let peers = state.cache.peers().ok_or_else(|| invalid("this proxy has no [peers] listen"))?;
            peers.set_members(zone, members, NonMembers { addresses: others, unlisted }).await;
            Ok(done())
        }
        (Method::PUT, route::BYPASS) => {
            set_bypass(state, read(body).await?).await;
            Ok(done())
        }
        (Method::PUT, route::AGENT) => {
            let report = read(body).await?;
            *state.agent.lock() = Some(report);
            Ok(done())
        }
        (Method::GET, route::PULLS) => unpacking::watch(state),
        (Method::PUT, route::RENEW) => unpacking::renew(state, &read(body).await?),
        (Method::PUT, route::RELEASE) => unpacking::release(state, &read(body).await?),
        (Method::POST, route::LAYER) => layer::stream(state, read(body).await?).await,
        (Method::POST, route::LAYER_FILE) => json(&layer::file(state, read(body).await?).await?),
        (Method::POST, route::LAYER_ACCESS) => json(&layer::check_access(state, read(body).await?).await?),
        (Method::PUT, route::OFFERS) => {
            state.offers.set(read(body).await?);
            Ok(done())
        }
        (Method::POST, route::ARCHIVE) => {
            state
                .offers
                .deliver(request.uri.query().unwrap_or_default().parse().map_err(invalid)?, body)
                .await;
            Ok(done())
        }
        (Method::GET, route::DAMAGED) => json(&state.cache.store().damaged_digests()),
        (Method::PUT, route::INCOMPLETE) => {
            state.history.unpacking.set_incomplete(read(body).await?);
            Ok(done())
        }
        (Method::PUT, route::UNPACK_READINESS) => {
            state.history.unpacking.set_readiness(read(body).await?);
            Ok(done())
        }
        (Method::PUT, route::UNPACKED) => {
            state.history.unpacking.add(read(body).await?);
            Ok(done())
        }
        (method, path) => Err(invalid(format_args!("this proxy has no call {method} {path}"))),
    }
}

fn hello(state: &State) -> Hello {
    Hello {
        version: env!("CARGO_PKG_VERSION").into(),
        instance: state.instance.clone(),
        listen: state.addresses(Role::Node).collect(),
        peer_listen: state.addresses(Role::Peers).next(),
        lacks_peer_certificate: state.cache.peers().is_some_and(|peers| peers.link().is_err()),
        wants_everyone: state.cache.peers().is_some_and(|peers| peers.wants_everyone()),
        last_request: Some(state.last_request.load(Relaxed)).filter(|time| *time > 0),
        bypass: state.bypass.load(Relaxed),
        evicted_pinned_files: state.cache.store().usage().evicted_pinned_files,
        agent: state.agent.lock().clone(),
    }
}

/// What `image` is at its registry. It differs for a name such as `localhost:7439/quay.io/app`.
fn upstream_name(state: &State, image: &ImageRef) -> Result<ImageRef, Failure> {
    let name = state
        .naming
        .name(Some(image.name.registry.clone()), image.name.repository.as_str())
        .map_err(invalid)?;
    Ok(ImageRef { name, reference: image.reference.clone() })
}

/// As stored in a pin.
fn owner_name(owner: Owner) -> &'static str {
    match owner {
        Owner::Cli => "cli",
        Owner::Agent => "agent",
    }
}

fn listed(pin: &nearpull_store::Pin) -> Pin {
    let owner = if pin.owner == owner_name(Owner::Agent) { Owner::Agent } else { Owner::Cli };
    Pin {
        image: pin.image.clone(),
        platform: pin.platform.clone(),
        owner,
        digest: pin.digest.clone(),
        size: pin.size(),
    }
}

async fn unpin(state: &State, image: &ImageRef, owner: Owner) -> io::Result<bool> {
    let mut pins = state.cache.store().pins().await?;
    pins.retain(|pin| pin.image == *image && pin.owner == owner_name(owner));
    let found = !pins.is_empty();
    for pin in pins {
        state.cache.store().unpin(pin).await?;
    }
    Ok(found)
}

async fn set_bypass(state: &State, Bypass { on }: Bypass) {
    if state.bypass.swap(on, Relaxed) == on {
        return;
    }
    info!(
        "the off switch is now {}",
        if on { "on: pulls go to their registries" } else { "off: serving pulls" }
    );
    let marker = bypass_marker(&state.settings.cache_dir);
    let record = async {
        if on { tokio::fs::write(&marker, "").await } else { tokio::fs::remove_file(&marker).await }
    };
    if let Err(error) =
        tokio::time::timeout(DISK_TIMEOUT, record).await.unwrap_or_else(|late| Err(late.into()))
    {
        warn!(%error, "cannot record the off switch for the next process");
    }
}

async fn read<T: DeserializeOwned>(body: Incoming) -> Result<T, Failure> {
    body::read_json(body).await.map_err(invalid)
}

fn json(value: &impl Serialize) -> Result<Response, Failure> {
    Ok(body::json(value))
}

fn done() -> Response {
    respond(StatusCode::NO_CONTENT, JSON, whole(""))
}

fn failed(failure: &Failure) -> Response {
    let status = if failure.kind == FailureKind::Invalid {
        StatusCode::BAD_REQUEST
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    respond(status, JSON, whole(serde_json::to_vec(failure).unwrap_or_default()))
}

fn invalid(cause: impl ToString) -> Failure {
    Failure { kind: FailureKind::Invalid, message: cause.to_string() }
}

fn unavailable(cause: impl ToString) -> Failure {
    Failure { kind: FailureKind::Unavailable, message: cause.to_string() }
}
