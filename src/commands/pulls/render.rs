//! Pulls as text: a table of all, and the details of the latest.

use std::time::{Duration, SystemTime};

use nearpull_admin::{BySource, PullQuery, PullRecord, PullResult, Puller, Wait};

use super::waterfall;
use crate::commands::table::{Table, from_now, percent, seconds, size};

/// How many waterfalls are drawn when a pod or an image was asked for.
const WATERFALLS: usize = 5;
/// The end of the year 9999, past which a time cannot be written.
const LATEST_TIME: u64 = 253_402_300_799;

/// `pulls` are oldest first, each with the name of its node if there are several nodes.
pub fn report(pulls: &[(Option<&str>, &PullRecord)], query: &PullQuery) -> String {
    if pulls.is_empty() {
        return nothing_found(query);
    }
    let header = ["STARTED", "IMAGE", "POD", "RESULT", "TIME", "MOSTLY", "SIZE", "FROM"];
    let table = if pulls.iter().any(|(node, _)| node.is_some()) {
        let rows = pulls.iter().map(|(node, pull)| prepend(node.unwrap_or_default().into(), row(pull)));
        Table::new(prepend("NODE", header), rows).to_string()
    } else {
        Table::new(header, pulls.iter().map(|(_, pull)| row(pull))).to_string()
    };
    let drawn = if query.pod.is_some() || query.image.is_some() { WATERFALLS } else { 1 };
    let latest = pulls[pulls.len().saturating_sub(drawn)..].iter().map(|(node, pull)| details(*node, pull));
    [table].into_iter().chain(latest).collect::<Vec<_>>().join("\n")
}

fn prepend<T>(first: T, [a, b, c, d, e, f, g, h]: [T; 8]) -> [T; 9] {
    [first, a, b, c, d, e, f, g, h]
}

fn nothing_found(query: &PullQuery) -> String {
    let of_image = query.image.as_ref().map(|image| format!(" of {image}")).unwrap_or_default();
    match &query.pod {
        Some(pod) => format!(
            "No pull{of_image} is on record for {pod}. It may still be queued behind one that `pulls` shows as running. \
             Or its images were on the node already, or the agent is not watching pods.\n"
        ),
        None => format!("No pull{of_image} is on record.\n"),
    }
}

fn row(pull: &PullRecord) -> [String; 8] {
    let pod = match &pull.pods[..] {
        [] => "-".into(),
        [pod] => pod.to_string(),
        [pod, others @ ..] => format!("{pod} +{}", others.len()),
    };
    let total = pull.bytes.total();
    [
        from_now(pull.started as u64),
        // Twelve digits of a digest, as in the other tables.
        match (&pull.tag, &pull.digest) {
            (None, Some(digest)) => format!("{}@{:.19}", pull.image, digest.to_string()),
            _ => pull.reference(),
        },
        pod,
        pull.result.as_str().into(),
        time(pull),
        mostly(pull).unwrap_or("-").into(),
        if total == 0 { "-".into() } else { size(total) },
        sources(&pull.bytes, |name, bytes| format!("{name} {}", percent(bytes as f64 / total as f64)))
            .unwrap_or_else(|| "-".into()),
    ]
}

/// Whether the pull went on, for all that nearpull knows, after the last that it saw.
fn is_cut_off(pull: &PullRecord) -> bool {
    matches!(pull.result, PullResult::Interrupted | PullResult::Unconfirmed)
}

/// With the wait before it, if one pod was asked for.
fn time(pull: &PullRecord) -> String {
    match pull.seconds + pull.wait.as_ref().map_or(0.0, |wait| wait.seconds) {
        0.0 if is_cut_off(pull) || pull.result == PullResult::Bypassed => "-".into(),
        all if is_cut_off(pull) => format!(">{}", seconds(all)),
        all => seconds(all),
    }
}

fn mostly(pull: &PullRecord) -> Option<&'static str> {
    let phases = pull.time.iter().map(|(phase, seconds)| (phase.as_str(), *seconds));
    let parts = phases.chain(pull.wait.iter().flat_map(waterfall::parts_of));
    parts.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| !is_cut_off(pull)).map(|(name, _)| name)
}

fn describe(wait: &Wait) -> String {
    let Some(queue) = &wait.queue else {
        return format!(
            "{} until the kubelet asked: for volumes, the sandbox, earlier containers or a pull that went around nearpull",
            seconds(wait.seconds)
        );
    };
    let behind = Vec::from_iter(queue.behind.iter().map(|it| format!("{} for {}", it.image, it.pod)));
    format!("{} in the kubelet's queue, behind {}", seconds(queue.seconds), behind.join(", "))
}

fn advise(wait: &Wait) -> Option<&'static str> {
    Some(match wait.queue.as_ref()?.is_serial {
        true => {
            "this kubelet pulled one image at a time; set serializeImagePulls: false in its configuration"
        }
        false => "if the kubelet's configuration has maxParallelImagePulls, raise it",
    })
}

/// The sources that gave at least a thousandth of the bytes, the largest first.
fn sources(bytes: &BySource, describe: impl Fn(&str, u64) -> String) -> Option<String> {
    let mut named = bytes.named();
    named.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
    let shown = named.into_iter().filter(|(_, part)| *part > bytes.total() / 1000);
    Some(shown.map(|(name, bytes)| describe(name, bytes)).collect::<Vec<_>>().join(", "))
        .filter(|text| !text.is_empty())
}

fn details(node: Option<&str>, pull: &PullRecord) -> String {
    let started = SystemTime::UNIX_EPOCH + Duration::from_secs((pull.started as u64).min(LATEST_TIME));
    let pods: Vec<_> = pull.pods.iter().map(ToString::to_string).collect();
    let result = match pull.result {
        PullResult::Bypassed => "reached the node without passing through nearpull".into(),
        result if is_cut_off(pull) => {
            format!("{}; nearpull saw its first {}, and not its end", result.as_str(), seconds(pull.seconds))
        }
        PullResult::Complete if !pull.has_known_end() => {
            format!(
                "complete after {}, not counting what the client did after the last byte",
                seconds(pull.seconds)
            )
        }
        result => format!("{} after {}", result.as_str(), seconds(pull.seconds)),
    };
    let client = match pull.client {
        Puller::Node => None,
        Puller::Pod => Some("a pod, through the port for pods".into()),
        Puller::Remote => Some("another machine".into()),
    };
    let layers = match (pull.layers, pull.layers_present) {
        (0, _) => None,
        (all, 0) => Some(all.to_string()),
        (all, had) => Some(format!("{all}, of which the runtime had {had} ({})", size(pull.bytes_present))),
    };
    let lines = [
        ("Image", Some(pull.reference())),
        ("Digest", pull.tag.as_ref().and(pull.digest.as_ref()).map(ToString::to_string)),
        ("Node", node.map(String::from)),
        ("Pods", (!pods.is_empty()).then(|| pods.join(", "))),
        ("Fetched", pull.rollout.as_ref().map(|it| format!("ahead, for the rollout of {it}"))),
        ("Client", client),
        ("Waited", pull.wait.as_ref().map(describe)),
        ("Advice", pull.wait.as_ref().and_then(advise).map(String::from)),
        ("Started", Some(humantime::format_rfc3339_seconds(started).to_string())),
        ("Result", Some(result)),
        ("Cause", pull.cause.clone()),
        ("Bytes", sources(&pull.bytes, |name, bytes| format!("{} from {name}", size(bytes)))),
        ("Layers", layers),
        ("Retries", (pull.retries > 0).then(|| pull.retries.to_string())),
    ];
    let facts: Table<2> = lines.into_iter().filter_map(|(name, text)| Some([name.into(), text?])).collect();
    if pull.steps.is_empty() { facts.to_string() } else { format!("{facts}\n{}", waterfall::draw(pull)) }
}
