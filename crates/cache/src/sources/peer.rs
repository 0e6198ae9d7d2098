//! The other nodes of the cluster. They get no credential, and this node authorizes its own caller.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use futures_util::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture, stream};
use nearpull_oci::Digest;
use nearpull_peers::{PeerDownload, Peers, wire};
use nearpull_policy::Visibility;
use nearpull_upstream::{Error, Tuning};
use parking_lot::Mutex;

use super::{Extent, Host, Miss, OpenRequest, Opened, Relay, Source};
use crate::{SourceKind, access::Mode};

pub struct PeerSource {
    peers: Arc<Peers>,
    host: Host,
    /// Present if what is wanted is the layer's archive, which has this digest.
    diff_id: Option<Digest>,
    /// This node's place in the cluster's tree for the object. It is taken once the caller is known to have access.
    download: OnceLock<Option<PeerDownload>>,
    /// The peers that have answered, the latest last.
    used: Mutex<Vec<SocketAddr>>,
}

impl PeerSource {
    pub fn new(peers: Arc<Peers>, tuning: &Tuning, diff_id: Option<Digest>) -> Self {
        // A peer passes bytes on in the order in which they reach it, so it gets one stream for a blob.
        let host = Host { connections_per_blob: 1, ..Host::new("peers", tuning) };
        Self { peers, host, diff_id, download: OnceLock::new(), used: Mutex::default() }
    }

    fn download(&self) -> Option<&PeerDownload> {
        self.download.get()?.as_ref()
    }

    async fn fetch(&self, wanted: &OpenRequest<'_>) -> Result<Opened, Miss> {
        let (query, options) = (wanted.query, wanted.options);
        let none = || Miss::Unavailable(Error::broken("no peer offers it"));
        // No peer is asked for a caller who would be refused whatever it says.
        let best_case = wanted.authorize(Mode::PeerLink(Visibility::Anyone, options)).await?;
        if !self.peers.shares_private()
            && !best_case.is_stale()
            && !wanted.access.was_public(&query.name).await
        {
            return Err(none());
        }
        let (mut request, mut subject) = (wanted.request(), query.subject());
        if let Some(diff_id) = &self.diff_id {
            subject = subject.unpacked(diff_id);
            request.headers.insert(wire::DIFF_ID, diff_id.to_string().parse().map_err(|_| none())?);
        }
        let download = self.download.get_or_init(|| self.peers.start_download(&query.name, subject));
        let (peer, response) =
            download.as_ref().ok_or_else(none)?.request(&request).await.ok_or_else(none)?;
        self.used.lock().push(peer);

        let grant = match response.header(wire::LINKED) {
            _ if best_case.description().is_some() => best_case,
            Some(wire::LINKED_FOR_ANYONE) => best_case,
            Some(_) => wanted.authorize(Mode::PeerLink(Visibility::Credential, options)).await?,
            None => wanted.authorize(Mode::Records(&[], options)).await?,
        };
        let (extent, expansion) = match self.diff_id {
            Some(_) => {
                let form: wire::Unpacked =
                    response.header(wire::UNPACKED).and_then(|it| it.parse().ok()).ok_or_else(none)?;
                (Extent::Span { start: 0, end: None, size: Some(form.blob_size) }, Some(form.expansion))
            }
            None => {
                let size = response.content_range().map(|range| range.size).or(response.length());
                (Extent::of(&response, size, wanted.ranges).map_err(Miss::Unavailable)?, None)
            }
        };
        let relay = match response.header(wire::RELAYED) {
            None => Relay::None,
            Some(from) if from == SourceKind::Peer.as_str() => Relay::FromPeer,
            Some(_) => Relay::FromOutside,
        };
        let least_share = response.header(wire::LEAST_SHARE).and_then(|it| it.parse().ok());
        let opened = Opened::new(grant, format!("peer:{peer}"), extent, response).if_covered();
        let opened = opened.map_err(Miss::Unavailable)?;
        // A peer is waited for only while it answers probes.
        let body =
            stream::try_unfold((self.peers.clone(), opened.body), move |(peers, mut body)| async move {
                Ok(peers.watching(peer, body.try_next()).await?.map(|chunk| (chunk, (peers, body))))
            });
        Ok(Opened { body: body.boxed(), relay, least_share, expansion, ..opened })
    }
}

impl Source for PeerSource {
    fn kind(&self) -> SourceKind {
        SourceKind::Peer
    }

    fn host(&self) -> Host {
        self.host.clone()
    }

    fn open<'a>(&'a self, wanted: &'a OpenRequest<'a>) -> BoxFuture<'a, Result<Opened, Miss>> {
        let leave = |miss: &Miss| {
            if let Miss::Unavailable(_) = miss {
                self.download().iter().for_each(|download| download.go_outside());
            }
        };
        self.fetch(wanted).map(move |opened| opened.inspect_err(leave)).boxed()
    }

    /// The coordinator may know another peer.
    fn note_failure(&self, error: &Error) -> bool {
        let latest = self.used.lock().last().copied();
        self.download().zip(latest).map(|(download, peer)| download.leave(peer, error)).is_some()
    }

    /// A peer holds back the last byte until it has checked the digest. So one that broke off may only have been
    /// passing on what a registry's gateway had sent it.
    fn note_mismatch(&self, error: &Error, sent_all: bool) {
        self.note_failure(error);
        if let Some((download, peer)) =
            self.download().zip(self.used.lock().last().copied()).filter(|_| sent_all)
        {
            download.shun(peer);
        }
    }

    fn note_outpaced(&self) {
        self.download().iter().for_each(|download| download.go_outside());
    }

    fn note_complete(&self, _: bool) {
        self.download().iter().for_each(|download| download.finish());
    }
}
