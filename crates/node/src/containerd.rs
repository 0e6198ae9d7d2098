//! containerd's hosts directory.
//!
//! For each pull containerd takes the first directory that exists, the registry's own or else `_default`, and merges
//! nothing. So nearpull must be in every directory, and a directory that it creates must repeat the one that it hides.

mod block;
mod config;
mod directory;
mod distribution;
mod export;
mod validity;
mod version;

use std::{
    collections::{BTreeSet, HashSet},
    path::{Path, PathBuf},
};

use crate::Version;
use config::Config;
pub use config::{UnpackSettings, unpack_settings};
use directory::Directory;
pub(crate) use distribution::is_present;
pub use export::export;
use nearpull_oci::Registry;

use crate::{Change, Error, Finding, Goal, Host, Report, Settings, routes::Routes};

const DEFAULT: &str = "_default";

pub(crate) fn plan(host: &Host, settings: &Settings, goal: Goal, report: &mut Report) -> Result<(), Error> {
    let config = Config::read(host, settings);
    let (listed, unsplit) = (Tree::listed(host, settings, &config), Tree::unsplit(host, settings, &config));
    report.runtime = config.describe();
    if goal == Goal::Removed {
        plan_tree(&listed, goal, report)?;
        report.directories.push(listed.first);
    } else {
        // A later containerd may split the list. What is written must then still be right, whichever directory it reads.
        let has_settings = config.takes_list_as_one_name() && listed.has_operators_settings()?;
        let writes_unsplit = config.takes_list_as_one_name()
            && (config.is_known_not_to_split() || !has_settings)
            && (host.may_write(&unsplit.first) || host.exists(unsplit.first.join(DEFAULT)));
        let findings = config.findings(host, settings, &listed.first).into_iter();
        report
            .findings
            .extend(findings.filter(|it| !(writes_unsplit && matches!(it, Finding::ColonList { .. }))));
        if writes_unsplit && has_settings {
            report.findings.push(config.unread_settings(&listed.first));
            plan_tree(&listed, Goal::Removed, report)?;
        } else {
            plan_tree(&listed, goal, report)?;
            report.directories.push(listed.first);
        }
        if writes_unsplit {
            report.directories.push(unsplit.first.clone());
            return plan_tree(&unsplit, goal, report);
        }
    }
    if host.sees(&unsplit.first) && host.exists(&unsplit.first) {
        report.directories.extend((goal == Goal::Removed).then(|| unsplit.first.clone()));
        plan_tree(&unsplit, Goal::Removed, report)?;
    }
    Ok(())
}

fn plan_tree(tree: &Tree<'_>, goal: Goal, report: &mut Report) -> Result<(), Error> {
    let (host, mut names) = (tree.host, tree.names()?);
    if goal == Goal::Removed {
        names.reverse();
    }
    // Directories may be links to one another, such as registry-1.docker.io to docker.io.
    let mut seen = HashSet::new();
    let mut default_would_hide = false;
    for name in names {
        if !seen.insert(host.locate(tree.first.join(&name).join(directory::HOSTS_FILE))) {
            continue;
        }
        // A `_default` of ours would hide the settings that could not be copied from a later directory of the list.
        let is_held_back = name == DEFAULT && default_would_hide && !tree.has_own_default();
        match tree.change(&name, if is_held_back { Goal::Removed } else { goal }, &mut report.findings) {
            Ok(change) => report.changes.extend(change),
            Err(finding) => {
                default_would_hide |= !host.exists(tree.first.join(&name));
                report.findings.extend((!report.findings.contains(&finding)).then_some(finding));
            }
        }
    }
    Ok(())
}

/// The directories in which containerd looks for a registry's settings, in order, as this process finds them.
pub fn hosts_dirs(settings: &Settings) -> Vec<PathBuf> {
    let (host, mut settings) = (Host::new(settings), settings.clone());
    // The default depends on the version.
    if settings.containerd_version.is_none() && Config::read(&host, &settings).config_path().is_none() {
        settings.containerd_version = Version::installed(&settings);
    }
    let tree = Tree::new(&host, &settings, &Config::read(&host, &settings));
    tree.dirs().map(|dir| host.locate(dir)).collect()
}

/// The mirrors that the operator or the platform has set.
pub(crate) fn mirrors(host: &Host, settings: &Settings) -> Result<Routes, Error> {
    let tree = Tree::new(host, settings, &Config::read(host, settings));
    let of = |name: &String| {
        let mut mirrors = tree.operators(name).ok()??.mirrors();
        mirrors.retain(|url| !settings.is_mirror(url));
        Some((if name == DEFAULT { None } else { Some(registry_of(name)?) }, mirrors))
    };
    Ok(tree.names()?.iter().filter_map(of).collect())
}

/// The directories of `config_path`. Only the first is written.
struct Tree<'a> {
    host: &'a Host,
    settings: &'a Settings,
    first: PathBuf,
    later: Vec<PathBuf>,
    version: Option<Version>,
}

impl<'a> Tree<'a> {
    /// What containerd reads.
    fn new(host: &'a Host, settings: &'a Settings, config: &Config) -> Self {
        let is_unsplit = config.takes_list_as_one_name() && config.is_known_not_to_split();
        if is_unsplit { Self::unsplit(host, settings, config) } else { Self::listed(host, settings, config) }
    }

    fn listed(host: &'a Host, settings: &'a Settings, config: &Config) -> Self {
        let (first, later) = config.hosts_dirs(host, settings);
        Self { host, settings, first, later, version: config.version }
    }

    /// The one directory whose name is the whole list, colons and all.
    fn unsplit(host: &'a Host, settings: &'a Settings, config: &Config) -> Self {
        Self { host, settings, first: config.unsplit_dir(), later: Vec::new(), version: config.version }
    }

    fn has_operators_settings(&self) -> Result<bool, Error> {
        Ok(self.names()?.iter().any(|name| !matches!(self.operators(name), Ok(None))))
    }

    fn directory(&self, path: PathBuf) -> Result<Directory, Finding> {
        Directory::read(self.host, path, self.version)
    }

    fn has_own_default(&self) -> bool {
        self.directory(self.first.join(DEFAULT)).is_ok_and(|directory| directory.is_operators)
    }

    /// Every directory that matters, in the order to write them: direct ones, then other registries, then `_default`.
    fn names(&self) -> Result<Vec<String>, Error> {
        let mut names = BTreeSet::from([DEFAULT.to_owned()]);
        // A later directory that is not mounted is reported when `_default` is looked for in it.
        for dir in self.dirs().filter(|dir| *dir == self.first || self.host.sees(dir)) {
            let found = self.host.list(dir).map_err(Error::io("list", dir))?;
            let is_directory = |name: &String| {
                let path = dir.join(name);
                !name.starts_with('.') && (self.host.locate(&path).is_dir() || !self.host.sees(&path))
            };
            names.extend(found.into_iter().filter(is_directory));
        }
        for registry in &self.settings.direct {
            if !registry.port().is_some_and(|port| names.contains(&format!("{}_{port}_", registry.host()))) {
                names.insert(registry.to_string());
            }
        }
        let mut names = Vec::from_iter(names);
        names.sort_by_key(|name| (name == DEFAULT, !self.is_direct(name)));
        Ok(names)
    }

    fn dirs(&self) -> impl Iterator<Item = &Path> {
        [&self.first].into_iter().chain(&self.later).map(PathBuf::as_path)
    }

    fn is_direct(&self, name: &str) -> bool {
        registry_of(name).is_some_and(|registry| self.settings.direct.contains(&registry))
    }

    /// The directory that containerd would use for `name` if nearpull had never been installed.
    fn operators(&self, name: &str) -> Result<Option<Directory>, Finding> {
        for path in self.dirs().flat_map(|dir| [dir.join(name), dir.join(DEFAULT)]) {
            let directory = self.directory(path)?;
            if directory.is_operators {
                return Ok(Some(directory));
            }
        }
        Ok(None)
    }

    fn change(&self, name: &str, goal: Goal, findings: &mut Vec<Finding>) -> Result<Option<Change>, Finding> {
        let directory = self.directory(self.first.join(name))?;
        let lists_us =
            |directory: &Directory| directory.mirrors().iter().any(|url| self.settings.is_mirror(url));
        if lists_us(&directory) {
            findings.push(Finding::ForeignEntry { path: directory.file() });
            return Ok(directory.restored());
        }
        let is_direct = self.is_direct(name);
        let entry = directory.entry_for(self.settings);
        if goal == Goal::Removed || (directory.is_operators && is_direct) {
            return Ok(directory.restored());
        }
        if directory.is_operators {
            if let Some(reason) = directory.why_stay_out() {
                findings.push(Finding::IgnoredHostsFile { path: directory.file(), reason });
                return Ok(directory.restored());
            }
            let change = directory.with_mirror(&entry)?;
            findings.extend(directory.unmounted_certificates(self.host));
            findings.extend(self.why_not_first(name, &directory));
            return Ok(change);
        }
        match self.operators(name)? {
            Some(source) if is_direct => directory.as_copy_of(&source, None),
            None if is_direct => directory.as_copy_of(&self.directory(self.first.join(DEFAULT))?, None),
            // `_default` serves this registry: a directory of ours is left over from earlier settings.
            Some(source) if name != DEFAULT && source.path.ends_with(DEFAULT) => Ok(directory.restored()),
            None if name != DEFAULT => Ok(directory.restored()),
            Some(source) => {
                let may_add = !lists_us(&source) && !source.is_uncertain();
                directory.as_copy_of(&source, may_add.then_some(&entry))
            }
            None => directory.with_mirror(&entry),
        }
    }

    fn why_not_first(&self, name: &str, directory: &Directory) -> Option<Finding> {
        let mut mirrors = directory.current_mirrors();
        match mirrors.iter().position(|url| self.settings.is_mirror(url)) {
            Some(0) => None,
            Some(_) => Some(Finding::MirrorAhead { path: directory.file(), mirror: mirrors.swap_remove(0) }),
            None => {
                (name != DEFAULT).then(|| Finding::ShadowingDirectory { directory: directory.path.clone() })
            }
        }
    }
}

/// A directory spells a port as `host:5000` or `host_5000_`.
fn registry_of(directory: &str) -> Option<Registry> {
    match directory.strip_suffix('_').and_then(|rest| rest.rsplit_once('_')) {
        Some((host, port)) => format!("{host}:{port}").parse().ok(),
        None => directory.parse().ok(),
    }
}
