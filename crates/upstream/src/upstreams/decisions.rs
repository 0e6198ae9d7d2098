//! Deciding when to step aside: from the runtime's hosts directories, and from how its mirrors answer.

use std::{collections::BTreeSet, fs, net::SocketAddr, num::NonZeroUsize, path::PathBuf, sync::Arc};

use http::StatusCode;
use lru::LruCache;
use nearpull_oci::{Registry, Resource};
use parking_lot::Mutex;
use tracing::warn;

use super::{Mirror, REREAD_AFTER, Upstreams};
use crate::{
    Error, Settings, SingleFlight,
    hosts::{self, DEFAULT_DIRECTORY},
    step_aside::{StepAside, is_tag},
    tls::Material,
};

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// Stands for the registries that have no directory of their own. The name is reserved, so it has none either.
const ANY_REGISTRY: &str = "any.invalid";

/// What the hosts directories have said lately, by the registry's name as images spell it.
pub(crate) struct Decisions {
    recent: SingleFlight<String, Option<StepAside>>,
    directories: Arc<Directories>,
}

struct Directories {
    roots: Vec<PathBuf>,
    own: Vec<SocketAddr>,
    /// The latest decisions to step aside. They are shown by `status`, and stand while the disk does not answer.
    latest: Mutex<LruCache<String, StepAside>>,
}

impl Decisions {
    pub(crate) fn new(settings: &Settings) -> Self {
        let (roots, own) = (settings.hosts_dirs.clone(), settings.own.clone());
        let directories = Directories { roots, own, latest: Mutex::new(LruCache::new(REMEMBERED)) };
        Self { recent: SingleFlight::default(), directories: Arc::new(directories) }
    }
}

impl Upstreams {
    /// Whether the runtime's settings for a registry go beyond what nearpull can do. `name` is the registry as the
    /// image spells it, since containerd has one directory for `docker.io` and another for `index.docker.io`.
    pub async fn step_aside(&self, name: &str) -> Option<StepAside> {
        let Decisions { recent, directories } = &self.decisions;
        if directories.roots.is_empty() {
            return None;
        }
        let read = || {
            let (directories, name) = (directories.clone(), name.to_owned());
            async {
                let decision = tokio::task::spawn_blocking(move || directories.decide_and_record(name)).await;
                Ok((decision.map_err(Error::broken)?, REREAD_AFTER))
            }
        };
        let limit = self.settings().defaults.tuning.connect_timeout;
        match tokio::time::timeout(limit, recent.get(name.to_owned(), read)).await {
            Ok(Ok(decision)) => decision,
            _ => directories.latest.lock().get(name).cloned(),
        }
    }

    /// The decisions to step aside that requests have met lately.
    pub fn stepped_aside(&self) -> Vec<(Registry, StepAside)> {
        let latest = self.decisions.directories.latest.lock();
        latest.iter().filter_map(|(name, decision)| Some((name.parse().ok()?, decision.clone()))).collect()
    }

    /// The decisions to step aside for every hosts directory, by the directory's name. Blocks.
    pub fn survey_hosts_directories(&self) -> Vec<(String, StepAside)> {
        let directories = &self.decisions.directories;
        let entries = directories.roots.iter().filter_map(|root| fs::read_dir(root).ok()).flatten().flatten();
        let entries = entries.filter(|entry| entry.path().is_dir());
        let names: BTreeSet<String> =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        let survey = |directory: String| {
            let name = match directory.strip_suffix('_').and_then(|rest| rest.rsplit_once('_')) {
                Some((host, port)) => format!("{host}:{port}"),
                None if directory == DEFAULT_DIRECTORY => ANY_REGISTRY.into(),
                None => directory.clone(),
            };
            Some((directory, directories.decide(&name)?))
        };
        names.into_iter().filter_map(survey).collect()
    }
}

impl Directories {
    fn decide_and_record(&self, name: String) -> Option<StepAside> {
        let decision = self.decide(&name);
        let mut latest = self.latest.lock();
        match &decision {
            Some(new) if latest.put(name.clone(), new.clone()).as_ref() != Some(new) => {
                warn!(registry = name, "{new}");
            }
            Some(_) => {}
            None => _ = latest.pop(&name),
        }
        decision
    }

    fn decide(&self, name: &str) -> Option<StepAside> {
        let registry: Registry = name.parse().ok()?;
        let read = |name| hosts::read(&self.roots, name, &registry, &self.own);
        let hosts = read(registry.as_str());
        // The cache keeps one set of tags for all spellings of a registry's name.
        if name != registry.as_str() && !(hosts.is_plain() && read(name).is_plain()) {
            return Some(StepAside::all(format!("{name} may have other hosts than {registry}")));
        }
        let mut all = hosts.mirrors.iter().map(|mirror| &mirror.host).chain(&hosts.server);
        if let Some(error) = all.find_map(|host| Material::read(host).err()) {
            return Some(StepAside::all(format!(
                "a certificate in its hosts directory cannot be used: {error}"
            )));
        }
        hosts.step_aside
    }
}

impl Mirror {
    /// Whether a request from the runtime must end here, now that this mirror has failed it, rather than go on to
    /// the next host. The runtime would have tried this mirror itself, and might have had a different answer: it has
    /// logins, CAs and proxy settings of its own, and it waits longer.
    ///
    /// `was_challenged` says that the mirror asked for a token. Its 404 may then hide an image that a login would show.
    pub fn step_aside_after(
        &self,
        resource: &Resource,
        error: &Error,
        was_challenged: bool,
    ) -> Option<StepAside> {
        let is_absent = error.status() == Some(StatusCode::NOT_FOUND) && !was_challenged;
        let origin = self.endpoint.origin();
        let decision = match error {
            _ if !self.is_runtimes => return None,
            Error::Refused(_) => StepAside::all(format!("its mirror {origin} wants a login: {error}")),
            _ if is_tag(resource) && !is_absent => {
                StepAside::tags(format!("its mirror {origin} did not resolve a tag: {error}"))
            }
            _ => return None,
        };
        *self.stepped_aside.lock() = Some(decision.clone());
        Some(decision)
    }

    /// The latest result of [`Self::step_aside_after`] that ended a request.
    pub fn stepped_aside(&self) -> Option<StepAside> {
        self.stepped_aside.lock().clone()
    }
}
