//! `/metrics`, read afresh from each figure's owner.

mod bucket;
mod prefetch;
mod unpacking;

use std::sync::atomic::Ordering::Relaxed;

use nearpull_admin::{AgentReport, ImageState, Unpacking};
use nearpull_cache::{Counters, Outcome, SourceKind};
use nearpull_images::Images;
use nearpull_peers::MemberState;
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::{
    history::History,
    labels::{Labels, labels},
};

pub const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;

/// What the page is read from. The plain values are those that only the server knows.
pub struct Process<'a> {
    pub images: &'a Images,
    pub history: &'a History,
    pub commit: &'static str,
    pub connections: usize,
    /// In seconds since the Unix epoch, or 0.
    pub last_request: u64,
    pub bypass: bool,
    pub agent: Option<AgentReport>,
    pub unpacking: Option<Unpacking>,
    pub peer_uploaded_bytes: u64,
}

struct Page(Registry);

impl Page {
    fn counters(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in samples {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    fn gauges(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in samples {
            family.get_or_create(&labels).set(value.try_into().unwrap_or(i64::MAX));
        }
        self.0.register(name, help, family);
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, prometheus_client::metrics::counter::ConstCounter::new(value));
    }

    fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, prometheus_client::metrics::gauge::ConstGauge::new(value));
    }
}

pub fn page(process: &Process) -> String {
    let mut page = Page(Registry::with_prefix("nearpull"));
    process.history.pulls.metrics.register(&mut page.0);
    add_requests(&mut page, process);
    add_registries(&mut page, process);
    add_disk(&mut page, process);
    add_node(&mut page, process);
    add_peers(&mut page, process);
    prefetch::add(&mut page, process);
    bucket::add(&mut page, process);
    unpacking::add(&mut page, process);
    let mut text = String::new();
    let _ = prometheus_text::encode(&mut text, &page.0);
    text
}

fn add_requests(page: &mut Page, process: &Process) {
    process.history.requests.register(&mut page.0);
    page.gauge("connections", "Open client connections", process.connections as u64);
    page.gauge("fills", "Downloads in progress", process.images.cache().downloads().len() as u64);
    page.gauge("last_request_timestamp_seconds", "When the runtime last asked, or 0", process.last_request);
}

fn add_registries(page: &mut Page, process: &Process) {
    let all = process.images.cache().stats().all();
    let each = || {
        all.iter().map(|(registry, counters)| {
            (registry.as_ref().map_or("other", |name| name.as_str()), &**counters)
        })
    };
    let by_outcome = |pick: fn((u64, u64)) -> u64| {
        each().flat_map(move |(registry, counters)| {
            Outcome::ALL.map(|outcome| {
                (
                    labels([("registry", registry), ("outcome", outcome.as_str())]),
                    pick(counters.served(outcome)),
                )
            })
        })
    };
    page.counters("requests", "Pull requests answered with content", by_outcome(|served| served.0));
    page.counters("served_bytes", "Bytes sent to clients", by_outcome(|served| served.1));
    let by_source = each().flat_map(|(registry, counters)| {
        SourceKind::ALL.map(|source| {
            (labels([("registry", registry), ("source", source.as_str())]), counters.fetched(source))
        })
    });
    page.counters("fetched_bytes", "Bytes downloaded", by_source);
    let by_registry = |pick: fn(&Counters) -> u64| {
        each().map(move |(registry, counters)| (labels([("registry", registry)]), pick(counters)))
    };
    page.counters(
        "resumes",
        "Transfers taken up again after a cut or a stall",
        by_registry(|it| it.resumes.load(Relaxed)),
    );
    page.counters(
        "digest_mismatches",
        "Downloads that had the wrong digest",
        by_registry(|it| it.mismatches.load(Relaxed)),
    );
    page.counter(
        "disk_errors",
        "Blobs passed through because the disk could not take them",
        each().map(|it| it.1.unkept.load(Relaxed)).sum(),
    );

    let is_labelled = |registry: &nearpull_oci::Registry| {
        process.images.cache().upstreams().settings().registries.contains_key(registry)
            || all.iter().any(|it| it.0.as_ref() == Some(registry))
    };
    let used =
        process.images.cache().upstreams().used().into_iter().filter(|(registry, _)| is_labelled(registry));
    let used: Vec<_> =
        used.map(|(registry, upstream)| (labels([("registry", registry.as_str())]), upstream)).collect();
    let up =
        used.iter().map(|(labels, it)| (labels.clone(), u64::from(it.registry.health().problem().is_none())));
    page.gauges("registry_up", "Whether the registry answered the latest request", up);
    let quotas = || used.iter().filter_map(|(labels, it)| Some((labels.clone(), it.registry.rate_limit()?)));
    page.gauges(
        "rate_limit",
        "The registry's quota of manifest downloads",
        quotas().map(|(labels, quota)| (labels, quota.limit)),
    );
    page.gauges(
        "rate_limit_remaining",
        "What is left of that quota",
        quotas().map(|(labels, quota)| (labels, quota.remaining)),
    );
}

fn add_disk(page: &mut Page, process: &Process) {
    let usage = process.images.cache().store().usage();
    page.gauge("cache_stored_bytes", "Stored files", usage.stored);
    page.gauge("cache_staged_bytes", "Room held by downloads in progress", usage.staged);
    page.gauge("cache_pinned_bytes", "Room that pins claim", usage.pinned);
    page.gauge("cache_max_bytes", "The cap", usage.cap);
    page.gauge("cache_limit_bytes", "The cap, or less while the disk is short of min_free", usage.limit);
    page.gauge("disk_free_bytes", "Free space on the cache's disk", usage.disk_free);
    page.counter("evictions", "Files evicted", usage.evicted_files);
    page.counter("evicted_bytes", "Bytes evicted", usage.evicted_bytes);
    page.gauge(
        "kept_images_deleted",
        "Kept images that were served within a day although their registry no longer has them",
        process.images.retention().deleted() as u64,
    );
    page.counter(
        "damaged_blobs",
        "Stored blobs found damaged and dropped",
        process.images.cache().store().damaged(),
    );
}

fn add_node(page: &mut Page, process: &Process) {
    page.gauges(
        "build_info",
        "The version and its commit, as labels",
        [(labels([("version", env!("CARGO_PKG_VERSION")), ("commit", process.commit)]), 1)],
    );
    page.gauge("start_time_seconds", "When this process started", process.history.started);
    page.gauge("bypass", "Whether the off switch is on", process.bypass.into());
    let Some(report) = &process.agent else { return };
    let name = |image: &ImageState| match image {
        ImageState::Warming => "warming",
        ImageState::Warm => "warm",
        ImageState::Failing(_) => "failing",
    };
    let count = |wanted| {
        (
            labels([("state", wanted)]),
            report.images.iter().filter(|image| name(&image.state) == wanted).count() as u64,
        )
    };
    page.gauges("warm_images", "Images on this node's warm lists", ["warm", "warming", "failing"].map(count));
    page.gauge(
        "runtime_configured",
        "Whether the agent finds nearpull among the mirrors that the runtime reads",
        (report.mirror_in_place && !report.mirror_ignored).into(),
    );
    page.gauge(
        "agent_problems",
        "Things that the agent asks an operator to mend",
        report.problems.len() as u64,
    );
}

fn add_peers(page: &mut Page, process: &Process) {
    let Some(status) = process.images.cache().peers().map(|peers| peers.status()) else { return };
    let states = [
        ("up", MemberState::Up),
        ("down", MemberState::Down),
        ("unprobed", MemberState::Unprobed),
        ("shunned", MemberState::Shunned),
    ];
    let count = |(name, wanted)| {
        (
            labels([("state", name)]),
            status.members.iter().filter(|member| member.state == wanted).count() as u64,
        )
    };
    page.gauges("peers", "The cluster's members as this node sees them, itself included", states.map(count));
    page.counter("peer_uploaded_bytes", "Bytes sent to peers", process.peer_uploaded_bytes);
    let expiry =
        status.certificate.ok().flatten().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    page.gauge(
        "peer_certificate_expiry_timestamp_seconds",
        "When the peer certificate expires, or 0 with none",
        expiry.unwrap_or_default().as_secs(),
    );
}
