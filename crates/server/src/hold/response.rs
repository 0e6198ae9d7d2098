//! The responses of a held pull.
//!
//! A response that simply stayed open would harm the runtime in two ways: it cancels a pull that reads no byte for
//! a while, and each open response takes one of a few download slots that all its pulls share. So each response
//! carries one byte of the config and is then cut. The runtime frees the slot, queues for one behind its other
//! pulls, and asks for the rest by range. That is containerd. CRI-O has neither limit, and its response stays open.

use std::{sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::{StatusCode, header};
use nearpull_cache::{BlobAnswer, BlobBody, BlobContent, Caller, Error, Origin};
use nearpull_oci::{Accept, ContentRange, Digest, Manifest, Name, Reference, Resource};
use tokio::time::{Instant, sleep};

use super::{Hold, Holds, LARGEST_MANIFEST, Puller, offer};
use crate::{
    body::{Response, set, streamed},
    content::{blob_headers, blob_response},
    failure,
};

/// How long a response lasts while other pulls are under way, and while none is.
const SHORT_TURN: Duration = Duration::from_millis(50);
const LONG_TURN: Duration = Duration::from_secs(2);
/// containerd allows a minute without a byte, or five in most versions.
const LONGEST_TURN: Duration = Duration::from_secs(20);

/// Answers a request for the config of `manifest`, and holds the pull if the whole config was asked for.
pub fn begin(
    holds: &Arc<Holds>,
    puller: Puller,
    digest: &Digest,
    manifest: Arc<Manifest>,
    answer: BlobAnswer,
) -> Response {
    let (outcome, counters) = (answer.outcome, holds.cache.stats().of(&puller.name.registry));
    let count = move |length: usize| counters.add_served(outcome, 0, length as u64);
    let BlobContent::Whole(body) = answer.content else { return blob_response(digest, answer, None, count) };
    let holds = holds.clone();
    let pieces = stream::once(async move {
        let config = read_all(body).await?;
        count(config.len());
        Ok::<_, Error>(match offer(&holds, puller, manifest, config.clone(), false) {
            Some(hold) => turn(holds, hold, 0).left_stream(),
            None => stream::iter([Ok(config)]).right_stream(),
        })
    });
    blob_headers(digest, answer.size, streamed(pieces.try_flatten()))
}

/// Holds `response` if its manifest embeds the config, which containerd then never asks for.
pub fn begin_at_manifest(
    holds: &Arc<Holds>,
    puller: impl FnOnce() -> Puller,
    manifest: &Arc<Manifest>,
    response: &mut Response,
) {
    let may_hold = manifest.bytes().len() <= LARGEST_MANIFEST && !manifest.contents().layers.is_empty();
    if let Some(config) = manifest.contents().embedded_config.clone().filter(|_| may_hold)
        && let Some(puller) =
            Some(puller()).filter(|it| it.caller.origin == Origin::Node && it.caller.has_fallback)
        && let Some(hold) = offer(holds, puller, manifest.clone(), config, true)
    {
        *response.body_mut() = streamed(turn(holds.clone(), hold, 0));
    }
}

/// Answers a request for the rest of a held object. Returns nothing for any other request.
pub async fn resume(
    holds: &Arc<Holds>,
    caller: &Caller,
    name: &Name,
    digest: &Digest,
    first: u64,
) -> Option<Response> {
    if caller.origin != Origin::Node {
        return None;
    }
    let hold = holds.table.lock().find(name, digest)?.clone();
    let offset = Some(hold.client.lock().offset).filter(|offset| *offset as u64 == first)?;
    if hold.caller() != *caller {
        // The runtime has renewed its token. The layers that are still to come are read with the new one.
        let manifest = Reference::Digest(hold.manifest.digest().clone());
        holds.cache.manifest(caller, name, &manifest, Accept::anything(), false).await.ok()?;
        hold.client.lock().refusal = None;
        hold.caller.send_replace(caller.clone());
    } else if let Some(refusal) = hold.client.lock().refusal.take() {
        return Some(failure::of_cache(&refusal.into(), &Resource::Blob(digest.clone()), false));
    }
    let size = hold.held.len() as u64;
    let mut response = blob_headers(digest, Some(size - first), streamed(turn(holds.clone(), hold, offset)));
    *response.status_mut() = StatusCode::PARTIAL_CONTENT;
    set(&mut response, header::CONTENT_RANGE, ContentRange { span: Some(first..size), size });
    Some(response)
}

async fn read_all(mut body: BlobBody) -> Result<Bytes, Error> {
    let mut bytes = BytesMut::new();
    while let Some(piece) = body.next().await? {
        bytes.extend_from_slice(&piece);
    }
    Ok(bytes.freeze())
}

/// One response's body: the byte at `offset`, and then either the rest of the config or a cut.
fn turn(holds: Arc<Holds>, hold: Arc<Hold>, offset: usize) -> impl Stream<Item = Result<Bytes, Error>> {
    // A client that hangs up has given up its pull.
    let release_on_drop = hold.ended.clone().drop_guard();
    let mut rest = hold.held.slice(offset..);
    let first = rest.split_to(rest.len().min(1));
    let ending = async move {
        // With the last byte but one gone, a further response could not be held.
        if rest.len() <= 1 {
            return Ok(rest);
        }
        tokio::select! {
            biased;
            () = hold.ended.cancelled() => Ok(rest),
            () = until_cut(&holds, &hold, rest.len()) => {
                let mut client = hold.client.lock();
                (client.offset, client.last_cut) = (offset + 1, Instant::now());
                release_on_drop.disarm();
                Err(Error::broken("the response is cut so that the runtime asks again"))
            }
        }
    };
    stream::iter([Ok(first)]).chain(stream::once(ending))
}

async fn until_cut(holds: &Holds, hold: &Hold, bytes_left: usize) {
    // Other clients may not know how to resume, so nothing is cut before the agent has confirmed the runtime.
    let _ = hold.renewed.subscribe().wait_for(Option::is_some).await;
    if hold.client.lock().stays_open {
        return std::future::pending().await;
    }
    let (start, shortest) = (Instant::now(), shortest_turn(hold.started.elapsed(), bytes_left));
    sleep(shortest).await;
    while start.elapsed() < LONG_TURN && !holds.is_in_the_way(hold) {
        sleep(SHORT_TURN).await;
    }
}

/// Each turn uses up a byte. At this pace the remaining bytes last for twice the time held so far, and a minute.
fn shortest_turn(held: Duration, bytes_left: usize) -> Duration {
    let to_cover = 2 * held + Duration::from_secs(60);
    (to_cover / u32::try_from(bytes_left).unwrap_or(u32::MAX).max(1)).clamp(SHORT_TURN, LONGEST_TURN)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn longest_hold(config_size: usize) -> Duration {
        (2..config_size).rev().fold(Duration::ZERO, |held, left| held + shortest_turn(held, left))
    }

    #[test]
    fn even_on_a_busy_node_a_config_lasts_for_a_long_unpacking() {
        assert!(longest_hold(200) > Duration::from_secs(15 * 60), "{:?}", longest_hold(200));
        assert!(longest_hold(2000) > Duration::from_secs(60 * 60), "{:?}", longest_hold(2000));
    }

    #[test]
    fn an_ordinary_config_gives_way_at_the_shortest_turn() {
        assert_eq!(shortest_turn(Duration::from_secs(15), 2000), SHORT_TURN);
    }
}
