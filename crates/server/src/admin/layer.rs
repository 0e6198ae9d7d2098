//! A layer's bytes for the agent: as a stream to unpack, or as a file to share with the runtime.

use std::{path::PathBuf, sync::Arc};

use bytes::Bytes;
use futures_util::stream;
use nearpull_admin::{BlobPlace, FACTS_HEADER, Failure, FailureKind, LayerReader, LayerRequest, StreamFacts};
use nearpull_cache::{
    BlobAnswer, BlobBody, BlobContent, Cache, Caller, Error, Origin, Outcome, Prefetch, Purpose, Query,
    Rights, Unpacked,
};
use nearpull_history::{Client, Entry, RequestKind};
use nearpull_oci::{ByteRange, Digest, ImageRef, Reference};
use nearpull_store::Room;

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
    LayerRequest { reader, digest, size, blob }: LayerRequest,
) -> Result<PathBuf, Failure> {
    let (query, _) = query_of(state, &reader, &digest).await?;
    // The runtime has been allowed the image. So it is enough that its repository has this blob.
    let is_known = matches!(reader, LayerReader::Image(_)) && state.cache.has_linked_blob(&query).await;
    if !is_known {
        state
            .images
            .store_blob(
                &query,
                size.unwrap_or_default(),
                if blob == BlobPlace::Runtime { Room::Runtime } else { Room::Cache },
            )
            .await
            .map_err(failure_of)
            .map_err(failure_of_layer)?;
    }
    Ok(state.cache.store().offer_file(&query.key()))
}

/// For a layer that lies staged, and that the pull will therefore not read.
pub async fn check_access(
    state: &State,
    LayerRequest { reader, digest, size, .. }: LayerRequest,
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
    LayerRequest { reader, digest, size, blob }: LayerRequest,
) -> Result<Response, Failure> {
    let (query, hold) = query_of(state, &reader, &digest).await?;
    let enter = |hold: &Arc<Hold>| {
        state.history.pulls.enter(Client::RUNTIME, &hold.name, RequestKind::LayerToUnpack(&digest))
    };
    let mut entry: Entry = hold.as_ref().map(enter).unwrap_or_default();
    let (room, diff_id) = match blob {
        BlobPlace::Runtime => (Some(Room::Runtime), None),
        BlobPlace::Nowhere { diff_id, may_be_archive } if !state.images.needs_blob(&query).await => {
            (None, Some((diff_id, may_be_archive)))
        }
        BlobPlace::Cache | BlobPlace::Nowhere { .. } => (Some(Room::Cache), None),
    };
    let archive = match &diff_id {
        Some((diff_id, true)) => state.cache.unpacked(&query, diff_id).await,
        _ => None,
    };
    let form = archive.as_ref().and_then(Unpacked::form);
    let (cache, claimed_size) = (state.cache.clone(), size.unwrap_or_default());
    let mut layer = Layer { cache, query, hold, claimed_size, room, archive, body: None, offset: 0 };
    let (outcome, real_size) = match form {
        Some((size, _)) => (Outcome::Passed, Some(size)),
        None => layer.open().await.map_err(failure_of).map_err(failure_of_layer)?,
    };
    if size.zip(real_size).is_some_and(|(claimed, real)| claimed != real) {
        return Err(unavailable(format_args!("{digest} is not the size that its manifest gives")));
    }
    if !matches!(reader, LayerReader::Staging(_)) {
        state.images.note_blob(&layer.query);
    }
    let is_only_copy = outcome == Outcome::Passed;
    let offer = diff_id.filter(|_| is_only_copy && state.cache.peers().is_some());
    let facts = StreamFacts {
        is_only_copy,
        expansion: form.map(|(_, expansion)| expansion),
        offer_as: offer.map(|(diff_id, _)| layer.query.subject().unpacked(&diff_id).digest),
    };

    // The runtime will not ask for this layer, so this is what the cache has served in its place.
    let counters = state.cache.stats().of(&layer.query.name.registry);
    counters.add_served(outcome, 1, 0);
    entry.note_answer(outcome, real_size);
    let mut counted = 0;
    let count = move |offset: u64| {
        let length = offset - std::mem::replace(&mut counted, offset);
        counters.add_served(outcome, 0, length);
        entry.note_bytes(length);
    };
    let pieces = stream::try_unfold((layer, count), |(mut layer, mut count)| async move {
        let piece = layer.next().await?;
        count(layer.offset);
        Ok(piece.map(|piece| (piece, (layer, count))))
    });
    let mut response = blob_headers(&digest, real_size.filter(|_| form.is_none()), streamed(pieces));
    set(&mut response, FACTS_HEADER, serde_json::to_string(&facts).map_err(unavailable)?);
    Ok(response)
}

/// One layer's bytes, across as many of the runtime's tokens as it takes.
struct Layer {
    cache: Arc<Cache>,
    query: Query,
    hold: Option<Arc<Hold>>,
    claimed_size: u64,
    room: Option<Room>,
    /// This node's place among those that want the archive, which is what it reads unless it has the blob's `body`.
    archive: Option<Unpacked>,
    body: Option<BlobBody>,
    /// In the blob. For an archive it is an estimate until the end.
    offset: u64,
}

impl Layer {
    async fn open(&mut self) -> Result<(Outcome, Option<u64>), Error> {
        let answer = match self.ask().await {
            Ok(answer) => answer,
            Err(error) => {
                self.renew(error).await?;
                self.ask().await?
            }
        };
        let described = (answer.outcome, answer.size);
        let body = body_of(answer)?;
        // A layer is offered to peers on the word of one download, which has hashed all that was read.
        if self.room.is_none() && self.body.as_ref().is_some_and(|earlier| !body.continues(earlier)) {
            return Err(Error::broken("the download has ended, and its rest cannot be verified"));
        }
        self.body = Some(body);
        Ok(described)
    }

    /// With no read-ahead: the agent knows which layers it needs.
    async fn ask(&mut self) -> Result<BlobAnswer, Error> {
        match self.offset {
            0 => {
                self.cache.blob_in_background(&self.query, self.claimed_size, Purpose::Read(self.room)).await
            }
            offset => self.cache.blob(&self.query, &[ByteRange::From(offset)]).await,
        }
    }

    async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        let piece = match self.read().await {
            Err(error) if self.body.is_some() => {
                self.renew(error).await?;
                self.open().await?;
                self.read().await?
            }
            piece => piece?,
        };
        let length = piece.as_ref().map(|piece| piece.len() as u64);
        let is_last = match self.archive.as_ref().and_then(Unpacked::form) {
            Some((size, expansion)) => {
                self.offset = length.map_or(size, |length| {
                    (self.offset + (length as f64 / expansion) as u64).min(size.saturating_sub(1))
                });
                length.is_none()
            }
            None => {
                self.offset += length.unwrap_or_default();
                self.offset == self.claimed_size
            }
        };
        if let Some(archive) = self.archive.as_mut().filter(|_| is_last) {
            archive.finish().await;
        }
        Ok(piece)
    }

    async fn read(&mut self) -> Result<Option<Bytes>, Error> {
        match (&mut self.body, &mut self.archive) {
            (Some(body), _) => body.next().await,
            (None, Some(archive)) => archive.next().await,
            (None, None) => Ok(None),
        }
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
