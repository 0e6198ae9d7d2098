use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    str::FromStr,
};

use nearpull_oci::Registry;

use crate::Version;

const WELL_KNOWN_REGISTRIES: [&str; 9] = [
    "docker.io",
    "gcr.io",
    "ghcr.io",
    "mcr.microsoft.com",
    "nvcr.io",
    "public.ecr.aws",
    "quay.io",
    "registry.gitlab.com",
    "registry.k8s.io",
];

/// Whose configuration nearpull writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    /// Whichever the node's files show.
    Auto,
    Containerd,
    /// CRI-O, podman and skopeo, which share `registries.conf`.
    Crio,
    /// None, because the platform owns the runtime's configuration.
    External,
}

impl FromStr for Runtime {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "containerd" => Ok(Self::Containerd),
            "crio" | "cri-o" | "podman" => Ok(Self::Crio),
            "external" => Ok(Self::External),
            _ => Err(format!("{text:?} is not a runtime: write auto, containerd, crio or external")),
        }
    }
}

/// Paths are as the node sees them, except `host_root` and `export_dir`.
#[derive(Clone, Debug)]
pub struct Settings {
    pub runtime: Runtime,
    /// Where the runtime reaches nearpull.
    pub mirror: SocketAddr,
    /// By which the runtime knows nearpull, as PEM. Without it the configuration can be inspected, but not written.
    pub certificate: Option<String>,
    /// Where this process sees the node's `/`.
    pub host_root: PathBuf,
    /// containerd's hosts directory; found from its configuration if absent.
    pub hosts_dir: Option<PathBuf>,
    /// containerd's `config.toml`; found in the usual places if absent.
    pub containerd_config: Option<PathBuf>,
    /// It decides which of containerd's settings take effect. If it is absent, nearpull stays out of the files that
    /// containerd 1 and 2 read differently.
    pub containerd_version: Option<Version>,
    /// The registries to name where the runtime or platform has no catch-all.
    pub registries: Vec<Registry>,
    /// The registries that never go through nearpull.
    pub direct: Vec<Registry>,
    /// Where to keep a copy of the hosts directory that an unprivileged `serve` can read.
    pub export_dir: Option<PathBuf>,
    /// The node's directories that are mounted below `host_root`. If there are none, the whole node is there.
    pub mounted: Vec<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            runtime: Runtime::Auto,
            mirror: (Ipv4Addr::LOCALHOST, 7439).into(),
            certificate: None,
            host_root: "/".into(),
            hosts_dir: None,
            containerd_config: None,
            containerd_version: None,
            registries: WELL_KNOWN_REGISTRIES.iter().filter_map(|name| name.parse().ok()).collect(),
            direct: Vec::new(),
            export_dir: None,
            mounted: Vec::new(),
        }
    }
}

impl Settings {
    /// Whether the kubelet's runtime is CRI-O.
    pub fn is_crio(&self) -> bool {
        let is_containerd = self.hosts_dir.is_some() || self.containerd_config.is_some();
        self.runtime == Runtime::Crio
            || (self.runtime == Runtime::Auto && !is_containerd && self.host_root.join("etc/crio").exists())
    }

    pub fn usual_socket(&self) -> &'static str {
        if self.is_crio() { "/run/crio/crio.sock" } else { "/run/containerd/containerd.sock" }
    }

    /// What to write where the file now holds `current`.
    pub(crate) fn certificate<'a>(&'a self, current: Option<&'a str>) -> &'a str {
        const END: &str = "-----END CERTIFICATE-----";
        let present = current.and_then(|text| {
            text.get(text.find("-----BEGIN CERTIFICATE-----")?..text.find(END)? + END.len())
        });
        self.certificate.as_deref().or(present).unwrap_or("(this node's certificate)").trim_end()
    }

    /// For platforms that own the runtime's configuration, and cannot be given a certificate for each node.
    pub(crate) fn plain_url(&self) -> String {
        format!("http://{}", self.mirror)
    }

    /// Whether a mirror's URL, however it spells loopback, leads to nearpull.
    pub(crate) fn is_mirror(&self, url: &str) -> bool {
        let authority = url.rsplit("://").next().and_then(|rest| rest.split('/').next());
        authority.and_then(|name| name.parse::<Registry>().ok()).is_some_and(|name| {
            name.port() == Some(self.mirror.port())
                && (name.is_loopback() || name.ip() == Some(self.mirror.ip()))
        })
    }
}
