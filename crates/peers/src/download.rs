//! One download's dealings with the cluster.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc};

use http::StatusCode;
use nearpull_oci::Name;
use nearpull_upstream::{Error, Request, Response};
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};
use tracing::{debug, warn};

use crate::{
    MemberState, Peers, placement,
    wire::{self, Referral, ReferralRequest, Report, Standing, Subject, Time},
};

/// Peers and coordinators that one download gives up on before it goes to the registry.
const MOST_SETBACKS: usize = 8;

#[derive(Default)]
struct Progress {
    ticket: Option<Time>,
    /// Those that have given it a place.
    coordinators: BTreeSet<SocketAddr>,
    /// Whom it is fetching from.
    source: Option<SocketAddr>,
    avoid: Vec<SocketAddr>,
    failed: Option<SocketAddr>,
    /// Coordinators that did not answer.
    silent: Vec<SocketAddr>,
    /// Nodes to try if the coordinator knows of no source.
    likely: Vec<SocketAddr>,
}

/// Dropping it tells the coordinator that the download has failed, unless it was [`Self::finish`]ed.
pub struct PeerDownload {
    peers: Arc<Peers>,
    subject: Subject,
    standing: watch::Sender<Option<Standing>>,
    progress: Mutex<Progress>,
}

impl Peers {
    /// `None` if this node is already fetching the object.
    pub fn start_download(self: &Arc<Self>, name: &Name, subject: Subject) -> Option<PeerDownload> {
        let mut downloads = self.downloads.lock();
        if downloads.contains_key(&subject) {
            return None;
        }
        let (standing, receiver) = watch::channel(None);
        downloads.insert(subject.clone(), receiver);
        let progress = Mutex::new(Progress { likely: self.likely_holders(name), ..Progress::default() });
        Some(PeerDownload { peers: self.clone(), subject, standing, progress })
    }

    pub fn is_downloading(&self, subject: &Subject) -> bool {
        self.downloads.lock().contains_key(subject)
    }

    /// Whether the holder of `ticket` may wait for this node's download of `subject`.
    pub async fn may_follow(&self, subject: &Subject, ticket: Time) -> bool {
        let Some(mut standing) = self.downloads.lock().get(subject).cloned() else { return false };
        // It may be asked a moment before it hears its own place in line. Once it knows that, it must not keep an
        // earlier node waiting, since it may itself be waiting for that node.
        let placed = timeout(self.settings.timeout, standing.wait_for(Option::is_some)).await;
        matches!(placed, Ok(Ok(standing)) if standing.is_some_and(|it| it.is_ahead_of(ticket)))
    }

    /// Waits for the end of this node's download of `subject`. Its own deadlines bound that.
    pub async fn outcome(&self, subject: &Subject) {
        let Some(mut standing) = self.downloads.lock().get(subject).cloned() else { return };
        let _ = standing.wait_for(|standing| *standing == Some(Standing::Complete)).await;
    }
}

impl PeerDownload {
    /// Sends `request` to the peer that this download is to come from. `None` means that it is to come from
    /// outside the cluster, for good.
    pub async fn request(&self, request: &Request) -> Option<(SocketAddr, Response)> {
        while let Some((peer, ticket)) = self.source().await {
            let mut request = request.clone();
            request.headers.insert(wire::TICKET, ticket.into());
            let limit = self.peers.settings.tuning.stall_timeout;
            let pull = async {
                let response =
                    timeout(limit, self.peers.link()?.pull(peer, &self.subject.registry, &request)).await;
                response.unwrap_or_else(|_| Err(Error::timeout(peer, limit)))
            };
            match self.peers.watching(peer, pull).await {
                Ok(response) => return Some((peer, response)),
                Err(error) => self.leave(peer, &error),
            }
        }
        self.go_outside();
        None
    }

    /// This download is to come from outside the cluster, so any peer may follow it.
    pub fn go_outside(&self) {
        self.standing.send_replace(Some(Standing::Root));
    }

    /// Gives up on a peer, for this download.
    pub fn leave(&self, peer: SocketAddr, error: &Error) {
        debug!(%peer, digest = %self.subject.digest, %error, "leaving a peer");
        if error.status().is_none() {
            self.peers.doubt(peer);
        }
        let mut progress = self.progress.lock();
        progress.source = None;
        progress.avoid.push(peer);
        progress.failed = Some(peer).filter(|_| error.status() != Some(StatusCode::SERVICE_UNAVAILABLE));
    }

    /// For a peer that had a part in bytes with the wrong digest.
    pub fn shun(&self, peer: SocketAddr) {
        warn!(%peer, digest = %self.subject.digest, "shunning a peer that sent wrong bytes");
        self.peers.member_list.send_modify(|member_list| member_list.shun(peer));
    }

    pub fn finish(&self) {
        self.standing.send_replace(Some(Standing::Complete));
        self.report(true);
    }

    async fn source(&self) -> Option<(SocketAddr, Time)> {
        let digest = &self.subject.digest;
        loop {
            let coordinator = {
                let progress = self.progress.lock();
                if let Some(current) = progress.source.zip(progress.ticket) {
                    return Some(current);
                } else if progress.avoid.len() + progress.silent.len() >= MOST_SETBACKS {
                    return None;
                }
                let members = self.peers.usable().into_iter().map(|(member, _)| member);
                let members = members.filter(|it| !progress.silent.contains(it));
                placement::coordinator(digest, members)?
            };
            self.standing.send_replace(None);
            let Some(Referral { source, ticket }) = self.ask(coordinator).await else { continue };

            let mut progress = self.progress.lock();
            progress.failed = None;
            let source =
                source.or_else(|| progress.likely.iter().copied().find(|it| !progress.avoid.contains(it)))?;
            self.standing.send_replace(Some(Standing::Queued(ticket)));
            let state = self.peers.member_list.borrow().state(source);
            match state {
                MemberState::Down | MemberState::Shunned => progress.avoid.push(source),
                MemberState::Up | MemberState::Unprobed => progress.source = Some(source),
            }
        }
    }

    /// `None` if the coordinator does not answer. The ticket is always the first that this download got.
    async fn ask(&self, coordinator: SocketAddr) -> Option<Referral> {
        let ask = {
            let progress = self.progress.lock();
            ReferralRequest {
                subject: self.subject.clone(),
                from: self.peers.settings.address,
                zone: self.peers.zone(),
                ticket: progress.ticket,
                avoid: progress.avoid.clone(),
                failed: progress.failed,
            }
        };
        let referral =
            self.peers.call::<Referral>(coordinator, wire::REFER, &ask, self.peers.settings.timeout * 3);
        let referral = self.peers.watching(coordinator, referral).await;

        let mut progress = self.progress.lock();
        let Ok(Referral { source, ticket }) = referral else {
            self.peers.doubt(coordinator);
            progress.silent.push(coordinator);
            return None;
        };
        progress.coordinators.insert(coordinator);
        Some(Referral { source, ticket: *progress.ticket.get_or_insert(ticket) })
    }

    /// Frees this node's place at its parent, and has it offered to others or not.
    fn report(&self, has_it: bool) {
        let coordinators = std::mem::take(&mut self.progress.lock().coordinators);
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        for coordinator in coordinators {
            let (peers, report) = (
                self.peers.clone(),
                Report { subject: self.subject.clone(), from: self.peers.settings.address, has_it },
            );
            runtime.spawn(async move {
                peers.call::<()>(coordinator, wire::REPORT, &report, peers.settings.timeout * 3).await
            });
        }
    }
}

impl Drop for PeerDownload {
    fn drop(&mut self) {
        self.peers.downloads.lock().remove(&self.subject);
        self.report(false);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use nearpull_oci::Digest;
    use nearpull_upstream::Tuning;
    use tokio::time::{Instant, sleep};

    use super::*;
    use crate::Settings;

    #[tokio::test(start_paused = true)]
    async fn an_earlier_node_is_turned_away_as_soon_as_this_one_knows_its_place() {
        let peers = Peers::new(Settings {
            address: ([198, 51, 100, 1], 7440).into(),
            members: Vec::new(),
            zone: None,
            tls_dir: "absent".into(),
            private: true,
            tags_in_outage: false,
            timeout: Duration::from_secs(60),
            tuning: Tuning::default(),
        });
        let name: Name = "registry.test/app".parse().unwrap();
        let subject =
            Subject { registry: name.registry.clone(), digest: Digest::sha256(b""), is_manifest: false };
        let (download, began) = (peers.start_download(&name, subject.clone()).unwrap(), Instant::now());

        let hear_place = async {
            sleep(Duration::from_secs(1)).await;
            download.standing.send_replace(Some(Standing::Queued(5)));
        };
        let (earlier, later, ()) =
            tokio::join!(peers.may_follow(&subject, 4), peers.may_follow(&subject, 6), hear_place);

        assert_eq!((earlier, later, began.elapsed().as_secs()), (false, true, 1));
    }
}
