//! A layer's bytes for the agent: as a stream to unpack, or as a file to share with the runtime.

use std::{path::PathBuf, sync::Arc};

use bytes::Bytes;
use futures_util::stream;
use nearpull_admin::{Failure, FailureKind, LayerReader, LayerRequest, UNCACHED_HEADER};
use nearpull_cache::{
    BlobAnswer, BlobBody, BlobContent, Cache, Caller, Error, Origin, Outcome, Prefetch, Query, Rights,
};
use nearpull_history::{Client, Entry, RequestKind};
use nearpull_oci::{ByteRange, Digest, ImageRef, Reference};

use super::{invalid, prefetch, unavailable, unpacking, upstream_name, warm::failure_of};
use crate::{
    body::{Response, set, streamed},
    content::blob_headers,
    hold::Hold,
    state::State,
};

/// With the hold, if it is that of a pull.
async fn query_of(
    state: &State,
    reader: &LayerReader,
    digest: &Digest,
) -> Result<(Query, Option<Arc<Hold>>), Failure> {
    Ok(match reader {
        LayerReader::Hold(id) => {
            let hold = unpacking::find(state, id)?;
            if !hold.manifest.contents().layers.iter().any(|layer| layer.digest == *digest) {
                return Err(invalid(format_args!(
                    "{digest} is not a layer of the image that is being pulled"
                )));
            }
            (Query::blob(&hold.caller(), &hold.name, digest), Some(hold))
        }
        LayerReader::Prefetch(request) => {
            // These bytes go into the runtime, where any pod can use them. The node's credentials do not open them.
            let prefetch = Prefetch { need: prefetch::need_of(request.kind), rights: Rights::AnyPod };
            let caller = Caller::anonymous(Origin::Prefetch(prefetch));
            (Query::blob(&caller, &prefetch::admit(state, request).await?, digest), None)
        }
        LayerReader::Staging(request) => (
            Query::blob(&prefetch::caller_of(request), &prefetch::admit(state, request).await?, digest),
            None,
        ),
        LayerReader::Image(name) => {
            let name = upstream_name(
                state,
                &ImageRef { name: name.clone(), reference: Reference::Digest(digest.clone()) },
            )?
            .name;
            let credential = state.holds.credential_of(&name);
            (Query::blob(&Caller { credential, ..Caller::anonymous(Origin::Operator) }, &name, digest), None)
        }
    })
}

fn failure_of_layer(failure: Failure) -> Failure {
    // That kind would say that the hold has ended.
    if failure.kind == FailureKind::NotFound { unavailable(failure.message) } else { failure }
}

pub async fn file(
    state: &State,
    LayerRequest { reader, digest, size }: LayerRequest,
) -> Result<PathBuf, Failure> {
    let (query, _) = query_of(state, &reader, &digest).await?;
    // The runtime has been allowed the image. So it is enough that its repository has this blob.
    let is_known = matches!(reader, LayerReader::Image(_)) && state.cache.has_linked_blob(&query).await;
    if !is_known {
        state
            .images
            .store_blob(&query, size.unwrap_or_default())
            .await
            .map_err(failure_of)
            .map_err(failure_of_layer)?;
    }
    Ok(state.cache.store().offer_file(&query.key()))
}

/// For a layer that lies staged, and that the pull will therefore not read.
pub async fn check_access(
    state: &State,
    LayerRequest { reader, digest, size }: LayerRequest,
) -> Result<(), Failure> {
    let (query, _) = query_of(state, &reader, &digest).await?;
    let (_, real) = state.cache.blob_size(&query).await.map_err(failure_of).map_err(failure_of_layer)?;
    if real != size {
        return Err(unavailable(format_args!("{digest} is not the size that its manifest gives")));
    }
    state.images.note_blob(&query);
    Ok(())
}

pub async fn stream(
    state: &State,
    LayerRequest { reader, digest, size }: LayerRequest,
) -> Result<Response, Failure> {
    let (query, hold) = query_of(state, &reader, &digest).await?;
    let enter = |hold: &Arc<Hold>| {
        state.history.pulls.enter(Client::RUNTIME, &hold.name, RequestKind::LayerToUnpack(&digest))
    };
    let mut entry: Entry = hold.as_ref().map(enter).unwrap_or_default();
    let mut layer =
        Layer { cache: state.cache.clone(), query, hold, claimed_size: size.unwrap_or_default(), offset: 0 };
    let answer = layer.open().await.map_err(failure_of).map_err(failure_of_layer)?;
    if size.zip(answer.size).is_some_and(|(claimed, real)| claimed != real) {
        return Err(unavailable(format_args!("{digest} is not the size that its manifest gives")));
    }
    if !matches!(reader, LayerReader::Staging(_)) {
        state.images.note_blob(&layer.query);
    }
    // The runtime will not ask for this layer, so this is what the cache has served in its place.
    let (outcome, size, counters) =
        (answer.outcome, answer.size, state.cache.stats().of(&layer.query.name.registry));
    counters.add_served(outcome, 1, 0);
    entry.note_answer(outcome, size);
    let count = move |length: u64| {
        counters.add_served(outcome, 0, length);
        entry.note_bytes(length);
    };
    let pieces = stream::try_unfold(
        (layer, body_of(answer).map_err(unavailable)?, count),
        |(mut layer, mut body, mut count)| async move {
            let piece = layer.next(&mut body).await?.inspect(|piece| count(piece.len() as u64));
            Ok(piece.map(|piece| (piece, (layer, body, count))))
        },
    );
    let mut response = blob_headers(&digest, size, streamed(pieces));
    if outcome == Outcome::Passed {
        set(&mut response, UNCACHED_HEADER, 1);
    }
    Ok(response)
}

/// One layer's bytes, across as many of the runtime's tokens as it takes.
struct Layer {
    cache: Arc<Cache>,
    query: Query,
    hold: Option<Arc<Hold>>,
    claimed_size: u64,
    offset: u64,
}

impl Layer {
    async fn open(&mut self) -> Result<BlobAnswer, Error> {
        match self.ask().await {
            Err(error) => self.renew(error).await?,
            answer => return answer,
        }
        self.ask().await
    }

    /// With no read-ahead: the agent knows which layers it needs.
    async fn ask(&self) -> Result<BlobAnswer, Error> {
        match self.offset {
            0 => self.cache.blob_in_background(&self.query, self.claimed_size).await,
            offset => self.cache.blob(&self.query, &[ByteRange::From(offset)]).await,
        }
    }

    async fn next(&mut self, body: &mut BlobBody) -> Result<Option<Bytes>, Error> {
        let piece = match body.next().await {
            Err(error) => {
                self.renew(error).await?;
                *body = body_of(self.open().await?)?;
                body.next().await?
            }
            Ok(piece) => piece,
        };
        self.offset += piece.as_ref().map_or(0, |piece| piece.len() as u64);
        Ok(piece)
    }

    /// Succeeds if `error` is the refusal of a token, and the runtime has brought another.
    async fn renew(&mut self, error: Error) -> Result<(), Error> {
        let (Error::Refused(refusal), Some(hold)) = (&error, &self.hold) else { return Err(error) };
        self.query.caller = hold.caller_after(&self.query.caller, refusal).await.ok_or(error.clone())?;
        Ok(())
    }
}

fn body_of(answer: BlobAnswer) -> Result<BlobBody, Error> {
    match answer.content {
        BlobContent::Whole(body) => Ok(body),
        BlobContent::Ranges(mut ranges) if ranges.len() == 1 => Ok(ranges.remove(0).1),
        _ => Err(Error::broken("another range came than was asked for")),
    }
}
