//! `install` and `uninstall`.

use std::{
    io::{self, ErrorKind, Write},
    net::SocketAddr,
    path::{self, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use nearpull_admin::Error;
use nearpull_agent::Unpacker;
use nearpull_node::{CacheDirectory, Platform, Report, Runtime, Version};
use nearpull_oci::Registry;
use nearpull_store::{Amount, Store, TOP_LEVEL_NAMES, loopback};

use super::block_on;
use crate::{commands::config_args::ConfigArgs, config::Config};

/// Time for a pod to be stopped and to drain.
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
struct Target {
    #[command(flatten)]
    config: ConfigArgs,
    /// containerd or crio (also for podman) [default: whichever this machine has]
    #[arg(long, value_name = "NAME")]
    runtime: Option<Runtime>,
    /// containerd's hosts directory [default: its config_path]
    #[arg(long, value_name = "DIR")]
    hosts_dir: Option<PathBuf>,
    /// Show the changes as a diff, and make none
    #[arg(long)]
    dry_run: bool,
}

impl Target {
    fn load(&self) -> anyhow::Result<Config> {
        let mut config = self.config.load()?;
        config.runtime.runtime = self.runtime.unwrap_or(config.runtime.runtime);
        if let Some(dir) = &self.hosts_dir {
            config.runtime.hosts_dir = Some(path::absolute(dir)?);
        }
        Ok(config)
    }

    fn show(&self, report: &Report) -> io::Result<()> {
        for finding in &report.findings {
            writeln!(io::stderr(), "warning: {finding}\n    fix: {}", finding.fix())?;
        }
        let mut out = io::stdout().lock();
        report.changes.iter().try_for_each(|change| match self.dry_run {
            true => write!(out, "{}", change.diff()),
            false => writeln!(out, "{change}"),
        })?;
        if report.changes.is_empty() {
            writeln!(io::stderr(), "nothing to change")?;
        }
        Ok(())
    }
}

/// Make nearpull the container runtime's first mirror
///
/// The registry stays as the fallback, and the runtime is not restarted.
#[derive(clap::Args)]
pub struct Install {
    #[command(flatten)]
    target: Target,
    /// Print the settings for a platform that owns the runtime's configuration: bottlerocket, gke, k3s, rke2, talos
    #[arg(long, value_name = "PLATFORM", conflicts_with_all = ["dry_run", "runtime"])]
    print: Option<Platform>,
    /// With --print: a mirror that the platform has now, to keep after nearpull
    #[arg(long, value_name = "REGISTRY=URL", requires = "print", value_parser = registry_and_url)]
    keep_mirror: Vec<(Registry, String)>,
}

impl Install {
    pub fn run(self) -> anyhow::Result<()> {
        let Config { runtime: mut settings, cache_dir, .. } = self.target.load()?;
        if let Some(platform) = self.print {
            let text = nearpull_node::platform_settings(platform, &settings, &self.keep_mirror)?;
            for (registry, url) in &self.keep_mirror {
                writeln!(
                    io::stderr(),
                    "warning: nearpull must know of {url} too, or it goes straight to {registry}\n    fix: unless \
                     it reads the platform's hosts directory, add [[registry.\"{registry}\".mirror]] with url = {url:?} \
                     and resolve = true"
                )?;
            }
            return Ok(io::stdout().write_all(text.as_bytes())?);
        }
        if settings.runtime == Runtime::External {
            bail!(
                "the runtime's configuration is set as external; --print PLATFORM gives the settings for it"
            );
        }
        settings.containerd_version = settings.containerd_version.or_else(|| Version::installed(&settings));
        let mut report = if self.target.dry_run {
            settings.certificate = loopback::certificate(&cache_dir, settings.mirror.ip());
            nearpull_node::inspect(&settings)?
        } else {
            refuse_other_listener(settings.mirror, &cache_dir)?;
            settings.certificate = Some(loopback::identity(&cache_dir, settings.mirror.ip())?.certificate);
            nearpull_node::ensure(&settings)?
        };
        report.findings.retain(|finding| !finding.is_fixed_by_install());
        self.target.show(&report)?;
        self.warn_if_proxy_reads_elsewhere()
    }

    /// The proxy knows nothing of `--hosts-dir`, and would miss the mirrors that are listed there.
    fn warn_if_proxy_reads_elsewhere(&self) -> anyhow::Result<()> {
        let (proxy, ours) = (self.target.config.load()?.follow_runtime(), self.target.load()?.runtime);
        if let Some(dir) = nearpull_node::hosts_dirs(&ours).first()
            && self.target.hosts_dir.is_some()
            && ours.export_dir.is_none()
            && !proxy.upstream.hosts_dirs.contains(dir)
        {
            let dir = dir.display();
            writeln!(
                io::stderr(),
                "warning: the proxy does not read {dir}\n    fix: add it to upstream.hosts_dirs"
            )?;
        }
        Ok(())
    }
}

/// Take nearpull out of the container runtime's configuration
///
/// Needs no proxy. Edits made since the install are kept.
#[derive(clap::Args)]
pub struct Uninstall {
    #[command(flatten)]
    target: Target,
    /// Also empty the cache directory, once the proxy has stopped
    #[arg(long, conflicts_with = "dry_run")]
    purge: bool,
}

impl Uninstall {
    pub fn run(self) -> anyhow::Result<()> {
        let config = self.target.load()?;
        if self.target.dry_run {
            return Ok(self.target.show(&nearpull_node::inspect_removal(&config.runtime)?)?);
        }
        let mut report = nearpull_node::remove(&config.runtime)?;
        let mut purged = Ok(());
        if self.purge {
            complete_images(&config)?;
            purged = CacheDirectory::new(&config.cache_dir, &TOP_LEVEL_NAMES).purge(EXIT_TIMEOUT);
            // An agent that was still running has put the mirror back.
            report.changes.extend(nearpull_node::remove(&config.runtime)?.changes);
        }
        self.target.show(&report)?;
        Ok(purged?)
    }
}

/// The cache may hold the only copy of a blob that an unpacked image lacks.
fn complete_images(config: &Config) -> anyhow::Result<()> {
    let Some(unpack) =
        config.unpack.clone().filter(|it| !it.is_for_crio() && config.cache_dir.join("v1").exists())
    else {
        return Ok(());
    };
    let outcome = block_on(async {
        let (max_size, min_free) = (Amount::Percent(100.0), Amount::Bytes(0));
        let cache = Store::open(nearpull_store::Settings {
            dir: config.cache_dir.clone(),
            max_size,
            min_free,
            kept: Default::default(),
        })?;
        let unpacker = Unpacker::new(unpack, config.runtime.clone(), config.cache_dir.clone());
        Ok(unpacker.complete_images(&cache).await)
    })?;
    match outcome {
        Ok(images) => images.iter().try_for_each(|it| {
            writeln!(io::stderr(), "warning: {} stays incomplete: {}", it.image, it.cause)
        })?,
        Err(error) => writeln!(io::stderr(), "warning: cannot look for incomplete images: {error}")?,
    }
    Ok(())
}

fn registry_and_url(text: &str) -> Result<(Registry, String), String> {
    let (registry, url) = text.split_once('=').ok_or("write it like docker.io=https://mirror.example")?;
    Ok((registry.parse::<Registry>().map_err(|error| error.to_string())?, url.trim().into()))
}

/// A closed port is safe, since the runtime falls back at once. One that stays silent would hang every pull.
fn refuse_other_listener(mirror: SocketAddr, cache_dir: &Path) -> anyhow::Result<()> {
    block_on(async {
        match nearpull_admin::probe(mirror).await {
            Err(Error::Connect { cause, .. }) if cause.kind() == ErrorKind::ConnectionRefused => Ok(()),
            Ok(()) => nearpull_admin::Client::new(cache_dir).hello().await.map(drop).with_context(|| {
    format!("nothing was changed, since the certificate of the nearpull at {mirror} is not in {}; pass its --cache-dir", cache_dir.display())
}),
answer => answer.with_context(|| {
                format!("nothing was changed, since what holds {mirror} does not answer as nearpull does")
            }),
        }
    })
}
