//! The metrics of unpacking. They exist once an agent that unpacks has reported.

use std::sync::atomic::AtomicU64;

use nearpull_admin::DeclineReason;
use prometheus_client::metrics::{counter::Counter, family::Family};

use super::{Labels, Page, Process, labels};

pub(super) fn add(page: &mut Page, process: &Process) {
    let Some(status) = &process.unpacking else { return };
    let work = &status.work;
    page.gauge("unpack_active", "Whether the agent is ready to unpack pulls", status.active.into());
    page.gauge("unpack_running", "Pulls that are being unpacked", status.running.len() as u64);
    page.counter("unpack_images", "Pulls in which the runtime had to unpack nothing", status.images);
    let declined = DeclineReason::ALL.map(|reason| {
        (labels([("reason", reason.as_str())]), status.declined.get(&reason).copied().unwrap_or(0))
    });
    page.counters("unpack_declined", "Pulls that were left to the runtime", declined);
    let layers = [("unpacked", work.layers), ("reused", work.reused_layers)];
    let layers = layers.map(|(outcome, count)| (labels([("outcome", outcome)]), count));
    page.counters("unpack_layers", "Layers that were unpacked, or that the runtime had already", layers);
    page.counter("unpack_bytes", "Bytes unpacked, after decompression", work.bytes);
    let stages = Family::<Labels, Counter<f64, AtomicU64>>::default();
    for (stage, seconds) in &work.stages {
        stages.get_or_create(&labels([("stage", stage)])).inc_by(*seconds);
    }
    page.0.register("unpack_stage_seconds", "Time in each stage, added up over layers", stages);
}
