//! A layer's bytes, for the agent to unpack.

use nearpull_admin::{Failure, FailureKind, LayerReader, LayerRequest, PrefetchKind};
use nearpull_cache::{Caller, Origin, Prefetch, Query};
use nearpull_history::{Client, Entry, RequestKind};

use super::{invalid, prefetch, unavailable, unpacking, warm::failure_of};
use crate::{body::Response, content::blob_response, state::State};

pub async fn stream(
    state: &State,
    LayerRequest { reader, digest }: LayerRequest,
) -> Result<Response, Failure> {
    let (query, mut entry) = match reader {
        LayerReader::Hold(id) => {
            let hold = unpacking::find(state, &id)?;
            if !hold.manifest.contents().layers.iter().any(|layer| layer.digest == digest) {
                return Err(invalid(format_args!(
                    "{digest} is not a layer of the image that is being pulled"
                )));
            }
            let entry =
                state.history.pulls.enter(Client::RUNTIME, &hold.name, RequestKind::LayerToUnpack(&digest));
            (Query::blob(&hold.caller(), &hold.name, &digest), entry)
        }
        LayerReader::Prefetch(request) => {
            // These bytes go into the runtime, where any pod can use them. The node's credentials do not open them.
            let caller = Caller::anonymous(Origin::Prefetch(match request.kind {
                PrefetchKind::Bound => Prefetch::Unpack,
                PrefetchKind::Guess => Prefetch::Guess,
            }));
            (Query::blob(&caller, &prefetch::admit(state, &request).await?, &digest), Entry::default())
        }
    };
    let answer = state.cache.blob(&query, &[]).await.map_err(|error| match failure_of(error) {
        // That kind would say that the hold has ended.
        Failure { kind: FailureKind::NotFound, message } => unavailable(message),
        failure => failure,
    })?;
    state.images.note_blob(&query);
    // The runtime will not ask for this layer, so this is what the cache has served in its place.
    let (outcome, counters) = (answer.outcome, state.cache.stats().of(&query.name.registry));
    counters.add_served(outcome, 1, 0);
    entry.note_answer(outcome, answer.size);
    Ok(blob_response(&digest, answer, None, move |length| {
        counters.add_served(outcome, 0, length as u64);
        entry.note_bytes(length as u64);
    }))
}
