//! The listener for other nodes. Without a certificate from the cluster's CA a caller gets nothing.

use std::{sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use http::{HeaderValue, Request, StatusCode, request::Parts};
use hyper::body::Incoming;
use nearpull_cache::{RemovalOrder, Shared, Sharing};
use nearpull_oci::{ByteRange, Digest, ErrorCode, Name, Reference, Resource, Route};
use nearpull_peers::wire;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;

use crate::{
    admin::remove,
    body::{Response, json, read_json, set, streamed},
    connection::{close, speak_http},
    content::{blob_response, manifest_response, ranges_of},
    failure, inspect,
    state::State,
};

const HANDSHAKE: Duration = Duration::from_secs(3);

pub async fn serve(state: Arc<State>, mut stream: TcpStream) {
    let Some((sharing, link)) = state.cache.sharing().and_then(|it| Some((it, it.peers().link().ok()?)))
    else {
        return;
    };
    let _ = stream.set_nodelay(true);
    if let Ok(Ok(tls)) = timeout(HANDSHAKE, TlsAcceptor::from(link.server.clone()).accept(&mut stream)).await
    {
        speak_http(&state, tls, |request| route(&state, sharing, request)).await;
    }
    close(stream).await;
}

async fn route(state: &Arc<State>, sharing: &Sharing, request: Request<Incoming>) -> Response {
    let (peers, (request, body)) = (sharing.peers(), request.into_parts());
    let answer = async {
        Ok::<_, String>(match request.uri.path() {
            wire::PING => json(&peers.answer_ping(&read_json(body).await?)),
            wire::REFER => json(&peers.answer_referral_request(read_json(body).await?).await),
            wire::REPORT => {
                peers.answer_report(&read_json(body).await?);
                json(&())
            }
            wire::HOLDERS => {
                let subject: wire::Subject = read_json(body).await?;
                let is_offered = state.offers.find(&subject.digest, Duration::ZERO).await.is_some();
                // A layer that is still arriving has its own place in line.
                let has_it =
                    (is_offered && !peers.is_downloading(&subject)) || sharing.stores(&subject).await;
                json(&peers.answer_holders(&subject, has_it))
            }
            wire::RECORDS => json(&sharing.records(&read_json(body).await?).await),
            wire::ANNOUNCE => {
                sharing.note_announcement(read_json(body).await?);
                json(&())
            }
            wire::REMOVE => {
                let RemovalOrder { image, digests } = read_json(body).await?;
                json(&remove::here(state, &image, &digests).await.map_err(|error| error.to_string())?)
            }
            path if path.starts_with(nearpull_admin::inspect::PREFIX) => {
                inspect::answer(state, path, body).await
            }
            _ => pull(state, sharing, &request).await,
        })
    };
    answer
        .await
        .unwrap_or_else(|problem| failure::error(StatusCode::BAD_REQUEST, ErrorCode::Unsupported, &problem))
}

async fn pull(state: &Arc<State>, sharing: &Sharing, request: &Parts) -> Response {
    let (name, resource) = match state.naming.route(request.uri.path(), request.uri.query()) {
        Ok(Route::Pull(name, resource)) => (name, resource),
        Ok(Route::Ping) => return json(&serde_json::Map::new()),
        Err(mistake) => return failure::of_route(&mistake),
    };
    // With no ticket a caller is ahead of everyone, and may follow only a download from outside the cluster.
    let ticket =
        request.headers.get(wire::TICKET).and_then(|ticket| ticket.to_str().ok()?.parse().ok()).unwrap_or(0);
    let shared = match &resource {
        Resource::Manifest(Reference::Digest(digest)) => {
            let shared = sharing.manifest(&name, digest, ticket).await;
            shared.map(|Shared { answer, linked, relayed }| (manifest_response(&answer), linked, relayed))
        }
        Resource::Blob(digest) => {
            let Some(upload) = state.peer_uploads.start(digest) else {
                return failure::error(
                    StatusCode::SERVICE_UNAVAILABLE,
                    ErrorCode::Unavailable,
                    "this node is at its limit of uploads",
                );
            };
            let count = move |length| upload.count(length);
            let shared = match request.headers.get(wire::DIFF_ID) {
                Some(_) => archive(state, sharing, (&name, digest), request, ticket, count).await,
                None => sharing.blob(&name, digest, &ranges_of(request), ticket).await.map(
                    |Shared { answer, linked, relayed }| Shared {
                        answer: blob_response(digest, answer, None, count),
                        linked,
                        relayed,
                    },
                ),
            };
            shared.map(|Shared { answer, linked, relayed }| {
                (state.peer_uploads.limit(answer, relayed.is_some()), linked, relayed)
            })
        }
        // What a tag meant is a record, which the asker weighs.
        _ => None,
    };
    let Some((mut response, linked, relayed)) = shared else {
        return failure::not_found(&resource, "this node does not offer it");
    };
    for (name, value) in [(wire::LINKED, linked), (wire::RELAYED, relayed)] {
        response.headers_mut().extend(
            value.map(|value| (http::HeaderName::from_static(name), HeaderValue::from_static(value))),
        );
    }
    response
}

/// The archive that a blob inflates to, as the agent rebuilds it.
async fn archive(
    state: &State,
    sharing: &Sharing,
    (name, digest): (&Name, &Digest),
    request: &Parts,
    ticket: wire::Time,
    count: impl Fn(usize) + Send + 'static,
) -> Option<Shared<Response>> {
    let diff_id = request.headers.get(wire::DIFF_ID)?.to_str().ok()?.parse().ok()?;
    let offset = match ranges_of(request)[..] {
        [] => 0,
        [ByteRange::From(offset)] => offset,
        _ => return None,
    };
    let find = |name: Digest, within| async move { state.offers.find(&name, within).await };
    let Shared { answer: offer, linked, relayed } =
        sharing.unpacked(name, (digest, &diff_id), ticket, find).await?;
    if offer.expansion > wire::COMPRESSES_WELL && state.peer_uploads.is_slow() {
        return None;
    }
    let bytes = state.offers.open(&state.holds, offer.name, offset).await?;
    let mut answer = Response::new(streamed(bytes.inspect_ok(move |bytes| count(bytes.len()))));
    set(
        &mut answer,
        wire::UNPACKED,
        wire::Unpacked { blob_size: offer.blob_size, expansion: offer.expansion },
    );
    Some(Shared { answer, linked, relayed })
}
