//! The registries whose pulls or tags nearpull leaves to the runtime.

use std::sync::Arc;

use nearpull_upstream::{Scope, StepAside, Upstreams};

use super::{Check, Finding, proxy::Proxy};

const HOSTS: Check = Check("hosts");

pub async fn examine(upstreams: &Arc<Upstreams>, proxy: Option<&Proxy>) -> Vec<Finding> {
    let upstreams = upstreams.clone();
    let mut findings =
        HOSTS.on_disk(move || upstreams.survey_hosts_directories().iter().map(of_directory).collect()).await;
    // The proxy also knows what the mirrors have answered, and it may be unable to read a file that root can.
    for registry in proxy.iter().flat_map(|proxy| &proxy.status.registries) {
        let Some(why) = &registry.stepped_aside else { continue };
        if !findings.iter().any(|finding| finding.message.ends_with(why)) {
            let fix = "the runtime pulls by itself meanwhile. To cache a mirror that wants a login, give nearpull \
                       that login under [credentials], and set share_private for the registry";
            findings.push(HOSTS.warn(format_args!("{}: {why}", registry.name), fix));
        }
    }
    findings
}

fn of_directory((directory, step_aside): &(String, StepAside)) -> Finding {
    match step_aside.scope {
        Scope::Tags => HOSTS.note(format_args!("{directory}: layers are cached, but {step_aside}")),
        Scope::All => HOSTS.warn(
            format_args!("{directory}: {step_aside}"),
            "pulls work, but are not cached. Correct the file, or list the registry under runtime.direct",
        ),
    }
}
