//! Where containerd keeps its files, on its own and in the Kubernetes distributions that bundle it.

use std::path::{Path, PathBuf};

use crate::{Host, Settings};

/// MicroK8s names its files by the snap's revision, to which the link `current` points.
const MICROK8S_DATA: &str = "/var/snap/microk8s";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Distribution {
    pub name: &'static str,
    pub config: &'static str,
    /// The hosts directory to use if the configuration names none.
    pub hosts_dir: &'static str,
    pub program: &'static str,
    /// Where to change a setting, if the distribution overwrites `config` when it starts.
    pub template: Option<&'static str>,
}

pub(super) const STOCK: Distribution = Distribution {
    name: "containerd",
    config: "/etc/containerd/config.toml",
    hosts_dir: "/etc/containerd/certs.d",
    program: "containerd",
    template: None,
};

/// Stock containerd comes last, since Docker brings it to nodes whose kubelet uses another.
const ALL: [Distribution; 6] = [
    Distribution {
        name: "k3s",
        config: "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
        hosts_dir: "/var/lib/rancher/k3s/agent/etc/containerd/certs.d",
        program: "/var/lib/rancher/k3s/data/current/bin/containerd",
        template: Some("/var/lib/rancher/k3s/agent/etc/containerd/config.toml.tmpl"),
    },
    Distribution {
        name: "RKE2",
        config: "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
        hosts_dir: "/var/lib/rancher/rke2/agent/etc/containerd/certs.d",
        program: "/var/lib/rancher/rke2/bin/containerd",
        template: Some("/var/lib/rancher/rke2/agent/etc/containerd/config.toml.tmpl"),
    },
    Distribution {
        name: "MicroK8s",
        config: "/var/snap/microk8s/current/args/containerd.toml",
        hosts_dir: "/var/snap/microk8s/current/args/certs.d",
        program: "/snap/microk8s/current/bin/containerd",
        template: Some("/var/snap/microk8s/current/args/containerd-template.toml"),
    },
    Distribution {
        name: "k0s",
        config: "/etc/k0s/containerd.toml",
        program: "/var/lib/k0s/bin/containerd",
        template: Some("/etc/k0s/containerd.d/registry.toml"),
        ..STOCK
    },
    Distribution {
        name: "Talos",
        config: "/etc/cri/containerd.toml",
        hosts_dir: "/etc/cri/conf.d/hosts",
        ..STOCK
    },
    STOCK,
];

impl Distribution {
    /// The one that the settings name, else the first whose configuration exists, else stock containerd.
    pub(super) fn find(host: &Host, settings: &Settings) -> Self {
        let is_named = |it: &Self| match (&settings.containerd_config, &settings.hosts_dir) {
            (Some(config), _) => config == Path::new(it.config),
            (None, Some(dir)) => dir == Path::new(it.hosts_dir) && it.hosts_dir != STOCK.hosts_dir,
            (None, None) => false,
        };
        let is_present = |it: &Self| settings.containerd_config.is_none() && host.exists(it.config);
        ALL.into_iter().find(is_named).or_else(|| ALL.into_iter().find(is_present)).unwrap_or(STOCK)
    }
}

pub(crate) fn is_present(host: &Host) -> bool {
    ALL.iter().map(|it| it.config).chain(["/etc/containerd", "/run/containerd"]).any(|path| host.exists(path))
}

/// `path`, with a MicroK8s revision replaced by `current`. A container has only that name mounted.
pub(super) fn without_revision(path: PathBuf) -> PathBuf {
    let Ok(below) = path.strip_prefix(MICROK8S_DATA) else { return path };
    let mut parts = below.iter();
    match parts.next().and_then(|revision| revision.to_str()) {
        Some(revision) if revision.trim_start_matches('x').parse::<u32>().is_ok() => {
            Path::new(MICROK8S_DATA).join("current").join(parts.as_path())
        }
        _ => path,
    }
}
