//! Whether a cluster meets nearpull's prerequisites, as far as its API server can tell.

use nearpull_cluster::view::{Findings, NodeInfo, Prerequisites};

use super::{Check, Finding};

const KUBERNETES: Check = Check("kubernetes");
const NODE: Check = Check("node");
const PLATFORM: Check = Check("platform");
const RUNTIME: Check = Check("runtime");

/// The chart's `kubeVersion`.
const OLDEST_KUBERNETES: [u32; 3] = [1, 26, 0];
const ADMISSION_POLICIES: [u32; 3] = [1, 30, 0];
/// The first that reads the `_default` hosts directory.
const OLDEST_CONTAINERD: [u32; 3] = [1, 6, 18];

pub fn examine(cluster: &Prerequisites, findings: &mut Findings) {
    of_cluster(cluster).into_iter().for_each(|finding| findings.add_general(finding));
    for node in &cluster.nodes {
        of_node(node).into_iter().for_each(|finding| findings.add(&node.name, finding));
    }
}

fn of_cluster(
    Prerequisites { kubernetes, namespace, pod_security, forbidden, .. }: &Prerequisites,
) -> Vec<Finding> {
    let version = match numbers(kubernetes) {
        Some(version) if version < OLDEST_KUBERNETES => {
            KUBERNETES.fail(format_args!("{kubernetes} is too old"), "upgrade to 1.26 or later")
        }
        Some(version) if version < ADMISSION_POLICIES => KUBERNETES.note(format_args!(
            "{kubernetes} works, but only 1.30 and later can confine each agent to its own Node"
        )),
        _ => KUBERNETES.ok(kubernetes),
    };
    let admission = Check("admission");
    let label = format!(
        "kubectl label --overwrite namespace {namespace} pod-security.kubernetes.io/enforce=privileged"
    );
    let admission = match pod_security.as_deref() {
        Some("privileged") => admission.ok(format_args!("the namespace {namespace} admits privileged pods")),
        Some(level) => {
            admission.fail(format_args!("Pod Security level {level} refuses nearpull's pods"), label)
        }
        None => admission.note(format_args!("if Pod Security is enforced by default, run `{label}`")),
    };
    let access = match &forbidden[..] {
        [] => Check("access").ok("no permission that the install needs was found missing"),
        missing => Check("access").warn(
            format_args!("you may not create {}", missing.join(", ")),
            "install as a cluster administrator",
        ),
    };
    let unseen = RUNTIME.note(
        "the API server cannot show whether containerd's config_path is set, or whether nearpull's ports are free; \
         run this again after the install",
    );
    vec![version, admission, access, unseen]
}

fn of_node(node: &NodeInfo) -> Vec<Finding> {
    let has = |key: &str, value: &str| node.labels.get(key).is_some_and(|it| it == value);
    let compute_type = "eks.amazonaws.com/compute-type";
    if node.os != "linux" && !node.os.is_empty() {
        return vec![NODE.note(format_args!("it runs {}, so it gets no pod and pulls as before", node.os))];
    } else if has(compute_type, "fargate") || has(compute_type, "auto") {
        let message = "Fargate and EKS Auto Mode allow no such pod or mirror";
        return vec![PLATFORM.warn(message, "leave these nodes out with the chart's affinity")];
    }
    let machine = match node.architecture.as_str() {
        architecture @ ("amd64" | "arm64") => NODE.ok(format_args!("Linux on {architecture}")),
        other => NODE.warn(
            format_args!("nearpull is not built for the architecture {other:?}"),
            "leave these nodes out with the chart's nodeSelector",
        ),
    };
    let disk = node.disk_pressure.then(|| {
        NODE.warn(
            "it is under disk pressure, so there is no room for a cache",
            "free space, or use another disk",
        )
    });
    let platform = platform(node).map(|name| {
        PLATFORM
            .note(format_args!("install with -f config/helm/platforms/{name}.yaml; see docs/platforms.md"))
    });
    [Some(machine), Some(of_runtime(&node.runtime)), disk, platform].into_iter().flatten().collect()
}

fn of_runtime(runtime: &str) -> Finding {
    match runtime.split_once("://").unwrap_or_default() {
        ("containerd", version) if numbers(version).is_some_and(|it| it < OLDEST_CONTAINERD) => RUNTIME.fail(
            format_args!("containerd {version} has no mirror for all registries"),
            "upgrade it to 1.6.18 or later",
        ),
        ("containerd", version) => RUNTIME.ok(format_args!("containerd {version}")),
        ("cri-o", version) => {
            RUNTIME.note(format_args!("CRI-O {version}: set runtime.kind=crio. Unpacking needs containerd"))
        }
        _ => {
            RUNTIME.fail(format_args!("the runtime {runtime:?} is not supported"), "use containerd or CRI-O")
        }
    }
}

/// The name of the chart's values file for this node's platform.
fn platform(node: &NodeInfo) -> Option<&'static str> {
    let has = |key: &str| node.labels.contains_key(key);
    let signs = [
        ("bottlerocket", node.os_image.starts_with("Bottlerocket")),
        ("talos", node.os_image.starts_with("Talos")),
        ("openshift", has("node.openshift.io/os_id")),
        ("k3s", node.kubelet.contains("+k3s") || node.kubelet.contains("+rke2")),
        ("k0s", node.kubelet.contains("+k0s")),
        ("microk8s", has("microk8s.io/cluster")),
        ("eks", node.kubelet.contains("-eks-")),
        ("gke", node.kubelet.contains("-gke.")),
        ("aks", has("kubernetes.azure.com/cluster")),
    ];
    signs.into_iter().find_map(|(name, is_it)| is_it.then_some(name))
}

/// Reads `v1.34.3-eks-1a2b3c` and `1.6.20~ds1`.
fn numbers(version: &str) -> Option<[u32; 3]> {
    let mut parts =
        version.trim_start_matches('v').split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().ok());
    Some([parts.next()??, parts.next()??, parts.next().flatten().unwrap_or(0)])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::doctor::Level;

    #[test]
    fn a_runtime_is_judged_by_its_kind_and_version() {
        let runtimes = [
            "containerd://1.6.20~ds1",
            "containerd://2.1.5-k3s1",
            "containerd://1.6.8",
            "cri-o://1.35.0",
            "docker://27",
            "",
        ];
        assert_eq!(
            runtimes.map(|runtime| of_runtime(runtime).level),
            [Level::Ok, Level::Ok, Level::Fail, Level::Note, Level::Fail, Level::Fail]
        );
    }

    #[test]
    fn an_old_cluster_and_a_restricted_namespace_fail() {
        let levels = |kubernetes: &str, level: &str| {
            let cluster = Prerequisites {
                kubernetes: kubernetes.into(),
                pod_security: Some(level.into()),
                ..Default::default()
            };
            Vec::from_iter(of_cluster(&cluster).iter().take(2).map(|finding| finding.level))
        };
        assert_eq!(levels("v1.25.16-eks-1a2b3c", "baseline"), [Level::Fail, Level::Fail]);
        assert_eq!(levels("v1.29.1+k3s1", "privileged"), [Level::Note, Level::Ok]);
    }

    #[test]
    fn bottlerocket_on_eks_gets_its_own_values() {
        let eks = NodeInfo { kubelet: "v1.34.1-eks-1a2b3c".into(), ..Default::default() };
        let bottlerocket =
            NodeInfo { os_image: "Bottlerocket OS 1.50.0 (aws-k8s-1.34)".into(), ..eks.clone() };
        assert_eq!(
            [&eks, &bottlerocket, &NodeInfo::default()].map(platform),
            [Some("eks"), Some("bottlerocket"), None]
        );
    }
}
