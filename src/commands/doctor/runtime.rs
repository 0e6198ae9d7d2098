//! Whether the container runtime sends its pulls to nearpull.

use nearpull_admin::{AgentReport, Status};
use nearpull_node::{Error, Runtime, Settings, Version};
use nearpull_oci::Registry;
use nearpull_store::loopback;

use super::{Check, Finding, proxy::Proxy};
use crate::{commands::table::from_now, config::Config};

const RUNTIME: Check = Check("runtime");

pub async fn examine(config: &Config, proxy: Option<&Proxy>) -> Vec<Finding> {
    let mirror = proxy.map_or(config.runtime.mirror, |proxy| proxy.address);
    let (settings, cache_dir) = (Settings { mirror, ..config.runtime.clone() }, config.cache_dir.clone());
    let status = proxy.map(|proxy| &proxy.status);
    let agent = status.and_then(|status| status.agent.clone());
    let mut findings = if status.is_some_and(|status| status.bypass) {
        vec![RUNTIME.note("its configuration is not checked while the off switch is on")]
    } else if settings.runtime == Runtime::External {
        vec![
            RUNTIME
                .note("the platform owns its configuration; `nearpull install --print` gives the settings"),
        ]
    } else {
        // In the chart's pods, only the agent's container sees the node's files.
        let look = move || {
            if settings.host_root.exists() {
                of_files(Settings { certificate: loopback::certificate(&cache_dir, mirror.ip()), ..settings })
            } else {
                of_agent(agent)
            }
        };
        RUNTIME.on_disk(look).await
    };
    findings.extend(config.runtime.is_crio().then(|| of_private_images(config)).flatten());
    findings.extend(status.map(of_requests));
    findings
}

fn of_files(settings: Settings) -> Vec<Finding> {
    let containerd_version = settings.containerd_version.or_else(|| Version::installed(&settings));
    let settings = Settings { containerd_version, ..settings };
    let report = match nearpull_node::inspect(&settings) {
        Ok(report) => report,
        Err(Error::NoRuntime) => {
            let fix = "if there is one, set runtime.kind or runtime.hosts_dir";
            return vec![RUNTIME.warn("found no container runtime: looked for containerd, k3s, RKE2, MicroK8s, k0s, Talos and CRI-O", fix)];
        }
        Err(error) => return vec![RUNTIME.fail(error, "run this as root")],
    };
    let judge = |finding: &nearpull_node::Finding| {
        let is_unread = matches!(finding, nearpull_node::Finding::Unreadable { .. });
        match finding.is_blocking() || finding.is_fixed_by_install() || is_unread {
            true => RUNTIME.fail(finding, finding.fix()),
            false => RUNTIME.warn(finding, finding.fix()),
        }
    };
    let mut findings: Vec<Finding> = report.findings.iter().map(judge).collect();
    let paths: Vec<String> =
        report.changes.iter().map(|change| change.path().display().to_string()).collect();
    if !paths.is_empty() && !report.findings.iter().any(nearpull_node::Finding::is_fixed_by_install) {
        let message =
            format!("nearpull is not installed, or no longer as configured, in {}", paths.join(", "));
        findings.push(RUNTIME.fail(message, "run `nearpull install`"));
    } else if findings.is_empty() {
        findings
            .push(RUNTIME.ok(format_args!("{}: its first mirror is {}", report.runtime, settings.mirror)));
    }
    findings
}

fn of_agent(agent: Option<AgentReport>) -> Vec<Finding> {
    let read_log = "read the agent's log: `kubectl logs POD -c agent`";
    let Some(agent) = agent else {
        return vec![RUNTIME.warn("runtime.host_root is not there, and no agent has reported", read_log)];
    };
    let verdict = if agent.mirror_ignored {
        RUNTIME.fail("the agent finds that it ignores its mirrors", "do as the agent says below")
    } else if agent.mirror_in_place {
        RUNTIME.ok("the agent keeps nearpull as its first mirror")
    } else {
        RUNTIME.fail("the agent has not made nearpull its mirror", read_log)
    };
    let problems = agent
        .problems
        .iter()
        .map(|problem| Check("agent").warn(problem, "correct that; the agent looks again by itself"));
    [verdict].into_iter().chain(problems).collect()
}

/// CRI-O gives its mirrors no pull secrets.
fn of_private_images(config: &Config) -> Option<Finding> {
    let is_closed = |registry: &&Registry| config.upstream.of(registry).share_private.is_empty();
    let closed = Vec::from_iter(config.runtime.registries.iter().filter(is_closed).map(Registry::as_str));
    (!closed.is_empty()).then(|| {
        RUNTIME.note(format_args!(
            "CRI-O pulls private images from {} directly, since it gives no mirror a pull secret. To cache and unpack them, give \
             nearpull a login with the chart's credentials.pullSecrets or under [credentials], and set share_private for the registry",
            closed.join(", ")
        ))
    })
}

fn of_requests(status: &Status) -> Finding {
    match status.last_request {
        Some(time) => RUNTIME.ok(format_args!("it last asked {}", from_now(time))),
        None => RUNTIME.note("it has not asked since the proxy started; pull an image, and look again"),
    }
}
