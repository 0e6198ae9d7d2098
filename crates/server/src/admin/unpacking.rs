//! The agent's calls about held pulls.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use futures_util::stream;
use http::StatusCode;
use nearpull_admin::{Failure, FailureKind, HoldId, PROGRESS_INTERVAL, PullEvent, Renewal};
use nearpull_cache::Error;

use super::{done, invalid, unavailable};
use crate::{
    body::{Response, respond, streamed},
    hold::Hold,
    state::State,
};

/// The watch lives in its response, so it ends when the agent hangs up.
pub fn watch(state: &State) -> Result<Response, Failure> {
    let watch = state.holds.watch(&state.draining).ok_or_else(|| unavailable("another agent is watching"))?;
    state.offers.set(Vec::new());
    let lines = stream::unfold(watch, |mut watch| async {
        let event = tokio::select! {
            biased;
            () = watch.gone.cancelled() => return None,
            event = watch.events.recv() => event?,
            () = tokio::time::sleep(3 * PROGRESS_INTERVAL) => PullEvent::Idle,
        };
        Some((serde_json::to_string(&event).map(|line| (line + "\n").into()).map_err(Error::broken), watch))
    });
    Ok(respond(StatusCode::OK, "application/x-ndjson", streamed(lines)))
}

pub fn renew(state: &State, Renewal { id, stays_open }: &Renewal) -> Result<Response, Failure> {
    let hold = find(state, id)?;
    let cause = if state.bypass.load(Relaxed) {
        "the off switch is on"
    } else if !stays_open && hold.is_abandoned() {
        "the runtime has not asked for the rest of the config"
    } else {
        hold.renew(*stays_open);
        *hold.boost.lock() = state.cache.boost(&hold.name, &hold.manifest);
        return Ok(done());
    };
    hold.release();
    Err(Failure { kind: FailureKind::NotFound, message: cause.into() })
}

pub fn release(state: &State, id: &HoldId) -> Result<Response, Failure> {
    find(state, id)?.release();
    Ok(done())
}

pub fn find(state: &State, id: &HoldId) -> Result<Arc<Hold>, Failure> {
    if id.instance != state.instance {
        return Err(invalid("another proxy has taken over"));
    }
    let ended = || Failure { kind: FailureKind::NotFound, message: "the pull is no longer waiting".into() };
    state.holds.get(id.number).ok_or_else(ended)
}
