//! What `status` shows of unpacking.

use nearpull_admin::{UnpackReadiness, UnpackRecord, Unpacking};

use crate::commands::table::{count, size};

pub const HEADER: [&str; 6] =
    ["UNPACKED", "LAYERS", "FILES", "SIZE", "TOOK", "STAGES, OR WHY IT WAS DECLINED"];

pub fn summary(unpacking: &Unpacking) -> String {
    let state = match &unpacking.readiness {
        _ if unpacking.active => "on".into(),
        Some(UnpackReadiness::Unable { problem, .. }) => format!("NOT POSSIBLE ({problem})"),
        _ => "STOPPED (no agent is doing it)".into(),
    };
    let (images, bytes) = (count(unpacking.images, "image"), size(unpacking.work.bytes));
    format!("{state}; {images} and {bytes} unpacked, {} declined", unpacking.declined.values().sum::<u64>())
}

pub fn rows(unpacking: &Unpacking) -> impl Iterator<Item = [String; 6]> {
    let running = unpacking
        .running
        .iter()
        .map(|name| [name.to_string().as_str(), "-", "-", "-", "-", "running"].map(String::from));
    unpacking.recent.iter().map(row).chain(running)
}

fn row(UnpackRecord { image, manifest, seconds, work, declined }: &UnpackRecord) -> [String; 6] {
    let detail = match declined {
        Some(declined) => format!("declined ({}): {declined}", declined.reason.as_str()),
        None => work.stages_text(),
    };
    [
        format!("{image}@{:.12}", manifest.hex()),
        format!("{} new, {} reused", work.layers, work.reused_layers),
        work.files.to_string(),
        size(work.bytes),
        format!("{seconds:.1}s"),
        detail,
    ]
}
