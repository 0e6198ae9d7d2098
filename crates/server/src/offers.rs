//! The layers that this node holds only as the runtime's files. The agent rebuilds their archives, and they pass through
//! here on their way to peers.

use std::{collections::HashMap, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use nearpull_admin::{ArchiveRequest, LayerOffer, PullEvent};
use nearpull_cache::Error;
use nearpull_oci::Digest;
use parking_lot::Mutex;
use tokio::{
    sync::{oneshot, watch},
    time::timeout,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::hold::Holds;

const AGENT_ANSWERS_WITHIN: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Offers {
    layers: watch::Sender<Vec<LayerOffer>>,
    requests: Mutex<Requests>,
}

#[derive(Default)]
struct Requests {
    next_number: u64,
    waiting: HashMap<u64, oneshot::Sender<(Incoming, DropGuard)>>,
}

impl Offers {
    pub fn set(&self, layers: Vec<LayerOffer>) {
        self.layers.send_replace(layers);
    }

    pub async fn find(&self, name: &Digest, within: Duration) -> Option<LayerOffer> {
        let (mut layers, is_it) = (self.layers.subscribe(), |offer: &&LayerOffer| offer.name == *name);
        let layers =
            timeout(within, layers.wait_for(|all| all.iter().any(|offer| is_it(&offer)))).await.ok()?.ok()?;
        layers.iter().find(is_it).cloned()
    }

    /// Has the agent send an archive from `offset` on.
    pub async fn open(
        &self,
        holds: &Holds,
        name: Digest,
        offset: u64,
    ) -> Option<impl Stream<Item = Result<Bytes, Error>> + use<>> {
        let (sender, upload) = oneshot::channel();
        let number = {
            let Requests { next_number, waiting } = &mut *self.requests.lock();
            waiting.retain(|_, sender| !sender.is_closed());
            *next_number += 1;
            waiting.insert(*next_number, sender);
            *next_number
        };
        holds.tell_agent(PullEvent::Archive(ArchiveRequest { number, name, offset }))?;
        let (body, being_read) = timeout(AGENT_ANSWERS_WITHIN, upload).await.ok()?.ok()?;
        Some(body.into_data_stream().map_err(move |error| {
            let _until_the_end = &being_read;
            Error::broken(error)
        }))
    }

    /// Passes the agent's answer to its request, and returns once the peer has had it or has gone.
    pub async fn deliver(&self, number: u64, body: Incoming) {
        let (request, is_read) = (self.requests.lock().waiting.remove(&number), CancellationToken::new());
        if request.is_some_and(|request| request.send((body, is_read.clone().drop_guard())).is_ok()) {
            is_read.cancelled().await;
        }
    }
}
