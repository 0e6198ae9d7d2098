//! What nearpull has to tell the operator about the runtime's configuration, and what to do about each thing.

use std::{
    fmt, io,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use nearpull_oci::Registry;

#[derive(Debug, thiserror::Error)]
#[error("it is not mounted in nearpull's pod; add its directory to the chart's runtime.readOnlyPaths")]
pub(crate) struct NotMounted;

/// Something in the runtime's configuration that keeps some or all pulls from nearpull.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Finding {
    #[error("{} is left alone: {reason}", path.display())]
    Unreadable { path: PathBuf, reason: String },

    #[error("{} is not mounted in nearpull's pod", path.display())]
    NotMounted { path: PathBuf },

    #[error("containerd would refuse to start with {}: {reason}", config.display())]
    RejectedConfig { config: PathBuf, reason: String },

    #[error("found no configuration of containerd at {}", edit.file.display())]
    NoConfig { edit: Box<ConfigPathEdit> },

    #[error("found no runtime for Kubernetes: {} disables containerd's CRI plug-in", config.display())]
    CriDisabled { config: PathBuf, edit: Box<ConfigPathEdit> },

    #[error("containerd does not read {}: {} sets no config_path", edit.hosts_dir.display(), config.display())]
    NoConfigPath { config: PathBuf, edit: Box<ConfigPathEdit> },

    #[error(
        "containerd ignores the config_path in {}: its table does not match the file's version, or another table replaces it",
        config.display()
    )]
    IgnoredConfigPath { config: PathBuf, edit: Box<ConfigPathEdit> },

    #[error("containerd does not read {}: config_path in {} is {config_path:?}", hosts_dir.display(), config.display())]
    OtherConfigPath { config: PathBuf, config_path: String, hosts_dir: PathBuf },

    #[error(
        "containerd 2.1 and later take config_path {config_path:?} as one directory's name, and find no mirrors"
    )]
    ColonList { config_path: String, edit: Box<ConfigPathEdit> },

    #[error(
        "containerd takes config_path {config_path:?} as one directory's name. So it ignores the settings in the directories that this lists, and nearpull does too"
    )]
    UnreadSettings { config_path: String, edit: Box<ConfigPathEdit> },

    #[error("containerd does not read {}: {} lists registry.mirrors instead", edit.hosts_dir.display(), config.display())]
    LegacyMirrors { config: PathBuf, edit: Box<ConfigPathEdit> },

    #[error("containerd cannot use {}: {} has tls tables under registry.configs", edit.hosts_dir.display(), config.display())]
    LegacyTls { config: PathBuf, edit: Box<ConfigPathEdit> },

    #[error(
        "only containerd holds the logins for {} (in {}), so the pulls that need them are not cached",
        hosts.join(", "),
        config.display()
    )]
    RuntimeLogins { config: PathBuf, hosts: Vec<String> },

    #[error("containerd sends the registry.headers of {} to every registry, and nearpull does not", config.display())]
    RuntimeHeaders { config: PathBuf },

    #[error("the {snapshotter} snapshotter, set in {}, fetches layers by itself", config.display())]
    LazySnapshotter { config: PathBuf, snapshotter: String, mirror: SocketAddr },

    #[error("nearpull stays out of {}: {reason}", path.display())]
    IgnoredHostsFile { path: PathBuf, reason: &'static str },

    #[error("{} does not list nearpull, and hides _default from its registry", directory.display())]
    ShadowingDirectory { directory: PathBuf },

    #[error("{mirror} comes before nearpull in {}", path.display())]
    MirrorAhead { path: PathBuf, mirror: String },

    #[error("{} has an entry for nearpull that nearpull did not write, and which it leaves alone", path.display())]
    ForeignEntry { path: PathBuf },

    #[error(
        "{registry} is left out: {} requires signatures, which would not be found under the mirror's name because {reason}",
        policy.display()
    )]
    SignaturePolicy { registry: Registry, policy: PathBuf, reason: &'static str },

    #[error("{} is read after nearpull's drop-in and replaces its table for {prefix}", path.display())]
    LaterDropIn { path: PathBuf, prefix: String },

    #[error("CRI-O has not been told to read its configuration again: {reason}")]
    NotReloaded { reason: String },
}

/// The change to containerd's configuration that makes it read the hosts directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigPathEdit {
    pub file: PathBuf,
    /// The plug-in whose `registry` table this version of containerd reads.
    pub plugin: &'static str,
    /// The configuration has no `version = 2` yet, without which containerd ignores that table.
    pub needs_version: bool,
    pub hosts_dir: PathBuf,
}

impl fmt::Display for ConfigPathEdit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, plugin, hosts_dir, .. } = self;
        if self.needs_version {
            f.write_str("make `version = 2` the first line, give plug-ins their full names (\"cri\" is ")?;
            f.write_str("\"io.containerd.grpc.v1.cri\"), ")?;
        }
        let file = file.display();
        write!(
            f,
            "set config_path = {hosts_dir:?} under [plugins.{plugin:?}.registry] in {file}, and restart containerd"
        )
    }
}

impl Finding {
    pub(crate) fn unreadable(path: &Path, reason: impl fmt::Display) -> Self {
        Self::Unreadable { path: path.into(), reason: reason.to_string() }
    }

    pub(crate) fn of_io(path: &Path, error: &io::Error) -> Self {
        match error.get_ref() {
            Some(cause) if cause.is::<NotMounted>() => Self::NotMounted { path: path.into() },
            _ => Self::unreadable(path, error),
        }
    }

    /// What the operator should do about it.
    pub fn fix(&self) -> String {
        match self {
            Self::Unreadable { .. } => "correct the file, and run the command again".into(),
            Self::NotMounted { .. } => "add its directory to the chart's runtime.readOnlyPaths".into(),
            Self::RejectedConfig { .. } => "correct the file before containerd next starts".into(),
            Self::NoConfig { edit } => format!(
                "if it is elsewhere, set runtime.containerd_config or use your platform's values for the chart. \
                 Otherwise create it: {edit}"
            ),
            Self::CriDisabled { edit, .. } => {
                format!("if the kubelet is to use this containerd, take CRI out of disabled_plugins, {edit}")
            }
            Self::NoConfigPath { edit, .. } | Self::IgnoredConfigPath { edit, .. } | Self::ColonList { edit, .. } => {
                edit.to_string()
            }
            Self::UnreadSettings { edit, .. } => format!("pulls work and are cached. If those settings are meant, {edit}"),
            Self::OtherConfigPath { config_path, .. } => {
                let first = config_path.split(':').next().unwrap_or_default();
                format!("pass --hosts-dir {first}, or set the chart's runtime.hostsDir to it")
            }
            Self::LegacyMirrors { edit, .. } | Self::LegacyTls { edit, .. } => format!(
                "move each mirror to {}/<registry>/hosts.toml with its TLS settings, delete the registry.mirrors \
                 tables and the tls tables under registry.configs, {edit}",
                edit.hosts_dir.display(),
            ),
            Self::RuntimeLogins { .. } => {
                "nothing is broken. To cache them, give nearpull the same logins under [credentials] and set \
                 share_private for those registries, or use pull secrets"
                    .into()
            }
            Self::RuntimeHeaders { .. } => {
                "the agent has the proxy leave all tags to the runtime. To limit that to the registries that need \
                 the headers, move them to a [header] table in those registries' hosts.toml"
                    .into()
            }
            // SOCI sends no ?ns=, so the path must name the registry. stargz accepts no path in a mirror.
            Self::LazySnapshotter { snapshotter, mirror, .. } if snapshotter == "soci" => format!(
                "to cache them, add for each registry to SOCI's own settings: [[resolver.host.\"REGISTRY\".mirrors]] \
                 with host = \"http://{mirror}/v2/REGISTRY\". The path must name the registry. Leave out \
                 `insecure`, with which SOCI would use plain HTTP for the registry itself"
            ),
            Self::LazySnapshotter { mirror, .. } => format!(
                "nothing is broken. Make nearpull the snapshotter's mirror only if its requests can name the \
                 registry in the path, as in http://{mirror}/v2/REGISTRY/; others are taken for Docker Hub"
            ),
            Self::IgnoredHostsFile { .. } => {
                "pulls work, but are not cached. Delete the file if its settings are stale. If they are meant, \
                 correct it; a line `[host]` at its end satisfies containerd 1.x"
                    .into()
            }
            Self::ShadowingDirectory { .. } | Self::MirrorAhead { .. } => "run `nearpull install`".into(),
            Self::ForeignEntry { .. } => "delete that entry, so that install and uninstall decide".into(),
            Self::SignaturePolicy { registry, .. } => {
                format!("nothing is broken; list {registry} under runtime.direct to silence this")
            }
            Self::LaterDropIn { .. } => "rename that file, so that it sorts before zz-nearpull.conf".into(),
            Self::NotReloaded { .. } => {
                "run `systemctl reload crio`, or allow the signal in the AppArmor or SELinux policy".into()
            }
        }
    }

    /// Whether no pull at all reaches nearpull because of it.
    pub fn is_blocking(&self) -> bool {
        matches!(
            self,
            Self::RejectedConfig { .. }
                | Self::NoConfig { .. }
                | Self::CriDisabled { .. }
                | Self::NoConfigPath { .. }
                | Self::IgnoredConfigPath { .. }
                | Self::OtherConfigPath { .. }
                | Self::ColonList { .. }
                | Self::LegacyMirrors { .. }
                | Self::LegacyTls { .. }
        )
    }

    /// Whether `nearpull install` is itself the fix.
    pub fn is_fixed_by_install(&self) -> bool {
        matches!(self, Self::ShadowingDirectory { .. } | Self::MirrorAhead { .. })
    }
}
