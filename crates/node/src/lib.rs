//! The host's side of nearpull: the container runtime's mirror configuration.
//!
//! Each operation reads the node's files, works out what they should hold, and writes the difference. All state is
//! in those files and in markers beside them, so anything can be repeated, or undone by another process.
//!
//! - Without nearpull, the runtime goes to the hosts that it would have gone to had nearpull never been installed.
//! - Bytes that nearpull did not write are never changed, and a file that does not parse is not touched.
//! - The runtime sees each file either before or after a change, and is never restarted.

mod cache_directory;
mod change;
mod containerd;
pub mod cri;
mod crio;
mod diff;
mod error;
mod finding;
mod host;
mod lock;
mod made_directories;
mod platform;
mod routes;
mod settings;
mod version;

use std::path::PathBuf;

pub use cache_directory::CacheDirectory;
pub use change::Change;
pub use containerd::{UnpackSettings, export as export_hosts, hosts_dirs, unpack_settings};
pub use error::Error;
pub use finding::{ConfigPathEdit, Finding};
use host::Host;
pub use platform::{Platform, platform_settings};
pub use settings::{Runtime, Settings};
pub use version::Version;

/// What an operation changed or would change, and what the operator should know.
#[derive(Debug, Default)]
pub struct Report {
    pub changes: Vec<Change>,
    pub findings: Vec<Finding>,
    /// The runtime whose configuration was read, as a person would name it.
    pub runtime: String,
    /// The directories that nearpull writes to, as the node spells them.
    directories: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Goal {
    Installed,
    Removed,
}

/// Makes nearpull the runtime's first mirror, writing only what differs.
pub fn ensure(settings: &Settings) -> Result<Report, Error> {
    export_hosts(settings)?;
    if settings.certificate.is_none() && settings.runtime != Runtime::External {
        return Err(Error::NoCertificate);
    }
    reach(settings, Goal::Installed)
}

/// Takes nearpull out of the runtime's configuration.
pub fn remove(settings: &Settings) -> Result<Report, Error> {
    reach(settings, Goal::Removed)
}

/// Reports what [`ensure`] would change, with the findings for the files as they are now. Writes nothing.
pub fn inspect(settings: &Settings) -> Result<Report, Error> {
    plan(settings, Goal::Installed)
}

/// Reports what [`remove`] would change. Writes nothing.
pub fn inspect_removal(settings: &Settings) -> Result<Report, Error> {
    plan(settings, Goal::Removed)
}

/// Whether this process may write to the hosts directory that the settings name.
pub fn can_write_hosts_dir(settings: &Settings) -> bool {
    let is_writable =
        |dir| rustix::fs::access(Host::new(settings).locate(dir), rustix::fs::Access::WRITE_OK).is_ok();
    settings.hosts_dir.as_ref().is_some_and(is_writable)
}

fn reach(settings: &Settings, goal: Goal) -> Result<Report, Error> {
    let host = Host::new(settings);
    let mut report = plan(settings, goal)?;
    if goal == Goal::Installed && !report.changes.is_empty() {
        for directory in &report.directories {
            made_directories::create(&host.locate(directory)).map_err(Error::io("create", directory))?;
        }
    }
    if report.changes.iter().any(crio::is_drop_in) {
        crio::reload::schedule(&host)?;
    }
    for change in &report.changes {
        change.apply(&host)?;
    }
    report.findings.retain(|it| !it.is_fixed_by_install() && !matches!(it, Finding::NotReloaded { .. }));
    if report.directories.iter().any(|directory| crio::is_drop_in_directory(directory)) {
        report.findings.extend(crio::reload::send(&host));
    }
    if goal == Goal::Removed {
        made_directories::remove(&Vec::from_iter(report.directories.iter().map(|it| host.locate(it))));
    }
    Ok(report)
}

fn plan(settings: &Settings, goal: Goal) -> Result<Report, Error> {
    let host = Host::new(settings);
    let mut report = Report::default();
    match (settings.runtime, goal) {
        (Runtime::External, _) => {}
        (Runtime::Containerd, _) => containerd::plan(&host, settings, goal, &mut report)?,
        (Runtime::Crio, _) => crio::plan(&host, settings, goal, &mut report)?,
        (Runtime::Auto, Goal::Installed) if uses_containerd(&host, settings)? => {
            containerd::plan(&host, settings, goal, &mut report)?;
        }
        (Runtime::Auto, Goal::Installed) => crio::plan(&host, settings, goal, &mut report)?,
        // The node's runtime may have changed since the install.
        (Runtime::Auto, Goal::Removed) => {
            containerd::plan(&host, settings, goal, &mut report)?;
            if settings.hosts_dir.is_none() {
                crio::plan(&host, settings, goal, &mut report)?;
            }
        }
    }
    Ok(report)
}

/// Docker brings a containerd to many CRI-O nodes, and skopeo a `registries.conf` to many containerd nodes.
fn uses_containerd(host: &Host, settings: &Settings) -> Result<bool, Error> {
    if settings.hosts_dir.is_some() || settings.containerd_config.is_some() {
        Ok(true)
    } else if host.exists("/etc/crio") {
        Ok(false)
    } else if containerd::is_present(host) {
        Ok(true)
    } else if host.exists("/etc/containers") {
        Ok(false)
    } else {
        Err(Error::NoRuntime)
    }
}
