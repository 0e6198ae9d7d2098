//! Whether pulls are unpacked while they download.

use nearpull_admin::{DeclineReason, Status, UnpackReadiness, Unpacking};

use super::{Check, Finding};
use crate::{commands::table::count, config::Config};

const UNPACK: Check = Check("unpack");

pub fn examine(config: &Config, status: Option<&Status>) -> Vec<Finding> {
    let incomplete = status.and_then(|status| status.unpacking.as_ref()).into_iter().flat_map(|it| &it.incomplete).map(|it| {
    UNPACK.warn(format_args!("{} runs, but cannot be exported or unpacked for another snapshotter: {}", it.image, it.cause),
        "the agent tries again; if the image is private, remove it from the node, so that its next pod pulls it anew")
});
    of_readiness(config, status).into_iter().chain(incomplete).collect()
}

fn of_readiness(config: &Config, status: Option<&Status>) -> Vec<Finding> {
    let start_agent = "run `nearpull agent` as root with this configuration, or read its log";
    let unpacking = status.and_then(|status| status.unpacking.as_ref());
    let finding = match unpacking.map(|it| (it, it.readiness.as_ref())) {
        Some((unpacking, Some(UnpackReadiness::Ready { syncs }))) if unpacking.active => {
            return of_working(unpacking, *syncs);
        }
        Some((_, Some(UnpackReadiness::Unable { problem, fix }))) => {
            UNPACK.warn(format_args!("the runtime unpacks every pull itself: {problem}"), fix)
        }
        _ if config.unpack.is_some() => UNPACK.warn("it is turned on, but no agent is doing it", start_agent),
        _ if config.runtime.is_crio() => UNPACK.note(
            "it is off, and unpacking is nearly all of CRI-O's time in a pull; \
             the chart's unpack.enabled=true with unpack.crio=true, or an [unpack] table, turns it on",
        ),
        _ => UNPACK.note(
            "it is off, so containerd unpacks layers one by one, which is most of a pull's time; \
             the chart's unpack.enabled=true or an [unpack] table turns it on",
        ),
    };
    vec![finding]
}

fn of_working(unpacking: &Unpacking, syncs: bool) -> Vec<Finding> {
    let syncs = if syncs { ", each layer synced to disk" } else { "" };
    let working =
        format!("pulls are unpacked as they download{syncs}; {} so far", count(unpacking.images, "image"));
    // Pulls by other clients, and those that the kubelet gave up, say nothing about this node.
    let mut own = unpacking.recent.iter().filter(|record| {
        let reason = record.declined.as_ref().map(|declined| declined.reason);
        !matches!(reason, Some(DeclineReason::OtherClient | DeclineReason::Cancelled))
    });
    let declined = own.next_back().and_then(|record| {
        let message = format!(
            "the last image, {}, was left to the runtime: {}",
            record.image,
            record.declined.as_ref()?
        );
        Some(UNPACK.note(message))
    });
    [UNPACK.ok(working)].into_iter().chain(declined).collect()
}
