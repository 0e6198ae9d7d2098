mod in_cluster;

mod prefetch;
pub mod totals;
mod unpacking;

use std::{
    io::{self, Write},
    time::Duration,
};

use nearpull_admin::{
    AgentReport, BucketStatus, Client, Disk, Fill, ImageState, Peers, RegistryStatus, Server, Traffic,
};

use super::{
    block_on,
    cluster::ViewArgs,
    print_json,
    table::{Table, count, from_now, percent, size, span},
};
use crate::commands::config_args::ConfigArgs;

/// Show where the bytes came from, how long pulls took, and what nearpull is doing now
///
/// The first table is kept across restarts and upgrades. The other counts are since the proxy started.
#[derive(clap::Args)]
pub struct Status {
    #[command(flatten)]
    config: ConfigArgs,
    /// Print it as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    view: ViewArgs,
}

impl Status {
    pub fn run(self) -> anyhow::Result<()> {
        if self.view.is_cluster() {
            return in_cluster::run(&self.view, self.json);
        }
        let proxy = Client::new(&self.config.load()?.cache_dir);
        let status = block_on(async { Ok(proxy.status().await?) })?;
        if self.json {
            return print_json(&status);
        }
        let sections = [
            Some(totals::table(&status.pulls)),
            Some(summary(&status).to_string()),
            section(
                ["REGISTRY", "REQUESTS", "SERVED", "NOT FROM REGISTRY", "RATE LIMIT", "HEALTH"],
                status.registries.iter().flat_map(registry_rows),
            ),
            section(
                ["STEPPED ASIDE", "WHY"],
                status
                    .registries
                    .iter()
                    .filter_map(|it| Some([it.name.to_string(), it.stepped_aside.clone()?])),
            ),
            section(
                ["DOWNLOADING", "BLOB", "PROGRESS", "SOURCE", "FOR", "RATE"],
                status.fills.iter().map(fill_row),
            ),
            section(
                ["PINNED, BUT NOT STORED WHOLE"],
                status.disk.incomplete_pins.iter().map(|it| [it.to_string()]),
            ),
            section(prefetch::HEADER, status.prefetch.iter().flat_map(prefetch::rows)),
            section(prefetch::CLOSED_HEADER, status.prefetch.iter().flat_map(prefetch::closed_rows)),
            section(unpacking::HEADER, status.unpacking.iter().flat_map(unpacking::rows)),
            section(["NOT WARM", "STATE"], status.agent.iter().flat_map(image_rows)),
            section(["PEER NOT IN USE", "WHY"], status.peers.iter().flat_map(peer_rows)),
            section(
                ["PROBLEMS"],
                status.agent.iter().flat_map(|agent| &agent.problems).map(|it| [it.clone()]),
            ),
        ];
        let text = sections.into_iter().flatten().collect::<Vec<_>>().join("\n");
        Ok(io::stdout().write_all(text.as_bytes())?)
    }
}

fn section<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Option<String> {
    let mut rows = rows.peekable();
    rows.peek().is_some().then(|| Table::new(header, rows).to_string())
}

fn summary(status: &nearpull_admin::Status) -> Table<2> {
    let nearpull_admin::Status { version, commit, traffic, .. } = status;
    let listen = status.listen.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ");
    let asked = status
        .last_request
        .map_or("has not asked since the start".into(), |time| format!("last asked {}", from_now(time)));
    let sources = [traffic.from_registry, traffic.from_mirrors, traffic.from_peers].map(size);
    let lines = [
        ("Daemon", Some(format!("{version} ({commit}), started {}, on {listen}", from_now(status.started)))),
        ("Off switch", status.bypass.then(|| "ON: pulls go to their registries".into())),
        ("Runtime", Some(asked)),
        ("Served", Some(format!("{} in {}", size(traffic.served), count(traffic.requests, "request")))),
        (
            "Downloaded",
            Some(format!(
                "{} from registries, {} from mirrors, {} from peers",
                sources[0], sources[1], sources[2]
            )),
        ),
        ("Faults", faults(traffic, &status.disk)),
        ("Disk", Some(disk(&status.disk))),
        ("Peers", status.peers.as_ref().map(peers)),
        ("Bucket", status.bucket.as_ref().map(|it| bucket(it, traffic))),
        ("Unpacking", status.unpacking.as_ref().map(unpacking::summary)),
        ("Warm lists", status.agent.as_ref().map(warm_lists)),
    ];
    lines.into_iter().filter_map(|(name, text)| Some([name.into(), text?])).collect()
}

fn not_from_registry(traffic: &Traffic) -> String {
    match traffic.served {
        0 => "-".into(),
        served => format!("{} ({})", size(traffic.saved), percent(traffic.saved as f64 / served as f64)),
    }
}

fn faults(traffic: &Traffic, disk: &Disk) -> Option<String> {
    let counts = [
        (traffic.stale, "stale answer"),
        (traffic.resumes, "resumed transfer"),
        (traffic.digest_mismatches, "wrong digest"),
        (disk.unkept_blobs, "uncached blob"),
        (disk.damaged_blobs, "damaged file"),
    ];
    let seen: Vec<_> = counts.iter().filter(|(n, _)| *n > 0).map(|(n, noun)| count(*n, noun)).collect();
    (!seen.is_empty()).then(|| seen.join(", "))
}

fn disk(disk: &Disk) -> String {
    let [used, max_size, limit, pinned, evicted, free] =
        [disk.stored + disk.staged, disk.max_size, disk.limit, disk.pinned, disk.evicted, disk.free]
            .map(size);
    let at_least = if disk.scanned { "" } else { "at least " };
    let held = if disk.limit < disk.max_size { format!(" (min_free leaves {limit})") } else { String::new() };
    format!("{at_least}{used} of {max_size}{held}, {pinned} pinned, {evicted} evicted, {free} free")
}

fn peers(peers: &Peers) -> String {
    let up = peers.members.iter().filter(|peer| peer.up).count();
    let certificate = match (&peers.certificate_problem, peers.certificate_expires) {
        (Some(problem), _) => format!(", no certificate: {problem}"),
        (None, Some(end)) => format!(", certificate ends {}", from_now(end)),
        (None, None) => String::new(),
    };
    format!("{up} of {} up, {} sent to them{certificate}", peers.members.len(), size(peers.uploaded))
}

fn bucket(bucket: &BucketStatus, traffic: &Traffic) -> String {
    let (read, images) = (size(traffic.from_bucket), count(bucket.images, "image"));
    let problem = bucket.read_problem.as_ref().or(bucket.write_problem.as_ref());
    let problem = problem.map(|it| format!("; FAILING: {}", it.cause)).unwrap_or_default();
    format!("{}, {read} downloaded, {} uploaded for {images}{problem}", bucket.url, size(bucket.uploaded))
}

fn warm_lists(agent: &AgentReport) -> String {
    if agent.lists.is_empty() {
        return "none selects this node".into();
    }
    let warm = agent.images.iter().filter(|listed| listed.state == ImageState::Warm).count();
    format!("{warm} of {} warm, from {}", count(agent.images.len() as u64, "image"), agent.lists.join(", "))
}

/// The registry, and under it its mirrors.
fn registry_rows(registry: &RegistryStatus) -> impl Iterator<Item = [String; 6]> {
    let row = |name: String, [requests, served, saved]: [String; 3], server: &Server| {
        let quota =
            server.rate_limit.map_or("-".into(), |it| format!("{} of {} left", it.remaining, it.limit));
        let well = if server.url.is_some() { "ok" } else { "not asked" };
        [name, requests, served, saved, quota, server.problem.as_deref().unwrap_or(well).into()]
    };
    let traffic = &registry.traffic;
    let figures = [traffic.requests.to_string(), size(traffic.served), not_from_registry(traffic)];
    let mirrors = registry.mirrors.iter().map(move |mirror| {
        row(format!("  via {}", mirror.url.as_deref().unwrap_or_default()), Default::default(), mirror)
    });
    [row(registry.name.to_string(), figures, &registry.server)].into_iter().chain(mirrors)
}

fn fill_row(fill: &Fill) -> [String; 6] {
    let progress =
        |total: u64| format!("{}% of {}", fill.bytes.saturating_mul(100) / total.max(1), size(total));
    [
        fill.image.to_string(),
        format!("{:.12}", fill.digest.hex()),
        fill.size.map_or("no answer yet".into(), progress),
        fill.source.clone().unwrap_or_else(|| "-".into()),
        span(Duration::from_secs(fill.seconds as u64)),
        format!("{}/s", size((fill.bytes as f64 / fill.seconds.max(0.001)) as u64)),
    ]
}

fn image_rows(agent: &AgentReport) -> impl Iterator<Item = [String; 2]> {
    agent.images.iter().filter_map(|listed| match &listed.state {
        ImageState::Warm => None,
        ImageState::Warming => Some([listed.image.to_string(), "warming".into()]),
        ImageState::Failing(failure) => Some([listed.image.to_string(), format!("failing: {failure}")]),
    })
}

fn peer_rows(peers: &Peers) -> impl Iterator<Item = [String; 2]> {
    peers.members.iter().filter_map(|peer| Some([peer.address.to_string(), peer.problem.clone()?]))
}
