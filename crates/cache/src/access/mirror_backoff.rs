//! The mirrors that are being skipped: altogether after a failure, and for one repository after a miss.

use std::time::Duration;

use nearpull_oci::{Name, Reference, Registry, Repository, Resource};
use nearpull_upstream::{Endpoint, Error, ExpiringMap};
use tracing::{debug, warn};

const BACKOFF: Duration = Duration::from_secs(30);
const REMEMBERED: usize = 1024;

/// A mirror, the registry that it was asked about, and the repository if it is skipped for that alone.
type Scope = (String, Registry, Option<Repository>);

/// With the error that each is skipped for.
pub struct MirrorBackoff(ExpiringMap<Scope, Error>);

fn scope(mirror: &Endpoint, name: &Name, is_for_all: bool) -> Scope {
    (mirror.base().to_string(), name.registry.clone(), (!is_for_all).then(|| name.repository.clone()))
}

impl MirrorBackoff {
    pub fn new() -> Self {
        Self(ExpiringMap::new(REMEMBERED))
    }

    /// Repeats the error for which the mirror is being skipped.
    pub fn check(&self, mirror: &Endpoint, name: &Name) -> Result<(), Error> {
        [true, false].into_iter().find_map(|all| self.0.get(&scope(mirror, name, all))).map_or(Ok(()), Err)
    }

    pub fn note(&self, mirror: &Endpoint, name: &Name, resource: &Resource, error: &Error) {
        // A missing tag says little about the mirror: most signature tags, for one, exist nowhere.
        let is_tag = matches!(resource, Resource::Manifest(Reference::Tag(_)));
        if error.is_outage() {
            self.note_failure(mirror, name, error);
        } else if !is_tag {
            debug!(image = %name, %error, "the mirror does not have it");
            self.0.insert(scope(mirror, name, false), error.clone(), BACKOFF);
        }
    }

    pub fn note_failure(&self, mirror: &Endpoint, name: &Name, error: &Error) {
        if !self.0.contains(&scope(mirror, name, true)) {
            warn!(registry = %name.registry, %error, "skipping a mirror for {} s", BACKOFF.as_secs());
        }
        self.0.insert(scope(mirror, name, true), error.clone(), BACKOFF);
    }
}
