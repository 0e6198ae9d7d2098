//! The proxy's state, as `status` and `ls` show it.

use std::{
    collections::BTreeSet,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use nearpull_admin::{
    CachedImage, Disk, Fill, Peer, Peers, RateLimit, RegistryStatus, Server, Status, Traffic,
};
use nearpull_cache::{Counters, DownloadStatus, Outcome, SourceKind};
use nearpull_images::StoredImage;
use nearpull_oci::Registry;
use nearpull_peers::{Member, MemberState};
use nearpull_upstream::Endpoint;

use super::{bucket, hello, listed, upstream_name};
use crate::state::State;

/// `status` must answer even when the disk does not.
const PINS_DEADLINE: Duration = Duration::from_secs(2);

type AllCounters = [(Option<Registry>, Arc<Counters>)];

pub async fn status(state: &State) -> Status {
    let (hello, all) = (hello(state), state.cache.stats().all());
    Status {
        version: hello.version,
        commit: state.settings.commit.into(),
        started: state.history.started,
        listen: hello.listen,
        last_request: hello.last_request,
        bypass: hello.bypass,
        pulls: state.history.pulls.timeline().periods(unix_time(SystemTime::now())),
        traffic: traffic(all.iter().map(|(_, counters)| &**counters)),
        disk: disk(state, &all).await,
        registries: registries(state, &all),
        fills: state.cache.downloads().into_iter().map(fill).collect(),
        peers: peers(state),
        bucket: state.images.uploads().map(|uploads| bucket::status(uploads)),
        agent: hello.agent,
        prefetch: state.history.prefetch.status(),
        unpacking: state.unpacking(),
    }
}

pub async fn images(state: &State) -> io::Result<Vec<CachedImage>> {
    let pins: Vec<_> = state.cache.store().pins().await?.iter().map(listed).collect();
    let pins: Vec<_> =
        pins.iter().filter_map(|pin| Some((upstream_name(state, &pin.image).ok()?.name, pin))).collect();
    let describe = |stored: StoredImage| {
        let own = pins.iter().filter(|(name, pin)| *name == stored.image.name && pin.digest == stored.digest);
        CachedImage {
            pinned_by: own.map(|(_, pin)| pin.owner).collect::<BTreeSet<_>>().into_iter().collect(),
            image: stored.image,
            digest: stored.digest,
            size: stored.size,
            last_use: stored.last_use.map(unix_time),
            complete: stored.is_complete,
            kept: stored.is_kept,
            deleted_upstream: stored.is_deleted,
        }
    };
    Ok(state.images.inventory().list().await?.into_iter().map(describe).collect())
}

fn unix_time(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn traffic<'a>(all: impl Iterator<Item = &'a Counters>) -> Traffic {
    let mut sum = Traffic::default();
    for counters in all {
        for outcome in Outcome::ALL {
            let (requests, bytes) = counters.served(outcome);
            sum.requests += requests;
            sum.hits += if outcome.is_hit() { requests } else { 0 };
            sum.served += bytes;
        }
        sum.stale += counters.served(Outcome::Stale).0;
        sum.from_registry += counters.fetched(SourceKind::Registry);
        sum.from_mirrors += counters.fetched(SourceKind::Mirror);
        sum.from_peers += counters.fetched(SourceKind::Peer);
        sum.from_bucket += counters.fetched(SourceKind::Bucket);
        sum.resumes += counters.resumes.load(Relaxed);
        sum.digest_mismatches += counters.mismatches.load(Relaxed);
    }
    Traffic {
        hit_ratio: (sum.requests > 0).then(|| sum.hits as f64 / sum.requests as f64),
        saved: sum.served.saturating_sub(sum.from_registry),
        ..sum
    }
}

async fn disk(state: &State, all: &AllCounters) -> Disk {
    let incomplete = tokio::time::timeout(PINS_DEADLINE, state.cache.store().incomplete_pins()).await;
    let usage = state.cache.store().usage();
    let (incomplete, pinned) = incomplete.ok().and_then(Result::ok).unwrap_or((Vec::new(), usage.pinned));
    Disk {
        scanned: usage.scanned,
        stored: usage.stored,
        staged: usage.staged,
        shared: usage.shared,
        pinned,
        incomplete_pins: Vec::from_iter(incomplete.into_iter().map(|pin| pin.image).collect::<BTreeSet<_>>()),
        max_size: usage.cap,
        limit: usage.limit,
        free: usage.disk_free,
        evicted: usage.evicted_bytes,
        unkept_blobs: all.iter().map(|(_, counters)| counters.unkept.load(Relaxed)).sum(),
        damaged_blobs: state.cache.store().damaged(),
    }
}

/// Those that were asked, and those whose content was served with no need to ask.
fn registries(state: &State, all: &AllCounters) -> Vec<RegistryStatus> {
    let used = state.cache.upstreams().used();
    let stepped_aside = state.cache.upstreams().stepped_aside();
    let names = used.iter().map(|(name, _)| name).chain(stepped_aside.iter().map(|(name, _)| name));
    let names: BTreeSet<&Registry> = names.chain(all.iter().filter_map(|(name, _)| name.as_ref())).collect();
    let describe = |name: &Registry| {
        let upstream = used.iter().find(|(known, _)| known == name).map(|(_, upstream)| upstream);
        let mirrors = upstream.into_iter().flat_map(|upstream| &upstream.mirrors);
        let own = all.iter().filter(|(known, _)| known.as_ref() == Some(name));
        let by_settings = stepped_aside.iter().find(|(known, _)| known == name).map(|(_, it)| it.clone());
        let step_aside = by_settings.or_else(|| mirrors.clone().find_map(|mirror| mirror.stepped_aside()));
        RegistryStatus {
            name: name.clone(),
            stepped_aside: step_aside.map(|it| it.to_string()),
            server: upstream.map(|upstream| server(&upstream.registry)).unwrap_or_default(),
            mirrors: mirrors.map(|mirror| server(&mirror.endpoint)).collect(),
            traffic: traffic(own.map(|(_, counters)| &**counters)),
        }
    };
    names.into_iter().map(describe).collect()
}

fn server(endpoint: &Endpoint) -> Server {
    Server {
        url: Some(endpoint.origin().to_string()),
        problem: endpoint.health().problem().map(|problem| problem.to_string()),
        rate_limit: endpoint.rate_limit().map(|it| RateLimit { limit: it.limit, remaining: it.remaining }),
    }
}

fn fill(fill: DownloadStatus) -> Fill {
    Fill {
        image: fill.name,
        digest: fill.digest,
        bytes: fill.bytes,
        size: fill.size,
        source: fill.source.map(|source| source.as_str().into()),
        seconds: fill.elapsed.as_millis() as f64 / 1000.0,
    }
}

fn peers(state: &State) -> Option<Peers> {
    let status = state.cache.peers()?.status();
    let peer = |Member { address, state, problem }| Peer {
        address,
        up: state == MemberState::Up,
        problem: if state == MemberState::Shunned { Some("it sent wrong bytes".into()) } else { problem },
    };
    Some(Peers {
        members: status.members.into_iter().filter(|it| it.address != status.address).map(peer).collect(),
        uploaded: state.peer_uploads.bytes(),
        certificate_expires: status.certificate.clone().ok().flatten().map(unix_time),
        certificate_problem: status.certificate.err(),
    })
}
