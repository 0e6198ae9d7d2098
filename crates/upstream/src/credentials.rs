//! The node's own logins: a password file, Docker configs, then the kubelet's credential providers.
//!
//! Files are read again whenever a login is needed, so rotation needs no restart.

mod docker;
mod program;
mod provider;

use std::{path::Path, sync::Arc, time::Duration};

use nearpull_oci::{Registry, Repository};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tracing::warn;

pub use self::docker::PullSecret;

use crate::{CredentialSettings, Login, PasswordFile, SingleFlight};

const REREAD_AFTER: Duration = Duration::from_secs(1);
/// How long a source that failed is left alone, so that it floods neither the node nor the log.
const FAILURE_BACKOFF: Duration = Duration::from_secs(10);
/// Enough to read a file, or to find a helper's answer waiting.
const GLANCE: Duration = Duration::from_millis(20);
const FILE_TIMEOUT: Duration = Duration::from_secs(3);

/// What a source says. Its error names the source and holds none of its output.
type Found = Result<Option<Login>, String>;

async fn read_text(path: &Path) -> Result<String, String> {
    let bytes = timeout(FILE_TIMEOUT, tokio::fs::read(path)).await.unwrap_or_else(|late| Err(late.into()));
    Ok(encoding_rs::UTF_8.decode(&bytes.map_err(|error| format!("{}: {error}", path.display()))?).0.into())
}

/// The sources that all registries share.
pub struct Credentials {
    docker: docker::Configs,
    providers: Option<provider::Providers>,
}

impl Credentials {
    pub fn new(settings: CredentialSettings) -> Self {
        Self {
            docker: docker::Configs::new(settings.docker_configs),
            providers: settings.providers.map(|(config, bin_dir)| provider::Providers::new(config, bin_dir)),
        }
    }

    /// The logins for the server with these `names`. `None` if there can be none.
    pub fn keyring(
        self: &Arc<Self>,
        names: Vec<Registry>,
        password: Option<PasswordFile>,
    ) -> Option<Keyring> {
        let has_sources = password.is_some() || !self.docker.is_empty() || self.providers.is_some();
        let sources = Arc::new(Sources { shared: self.clone(), names, password });
        has_sources.then(|| Keyring { sources, found: SingleFlight::default(), slow_until: Mutex::default() })
    }
}

struct Sources {
    shared: Arc<Credentials>,
    names: Vec<Registry>,
    password: Option<PasswordFile>,
}

impl Sources {
    async fn find(&self, repository: &Repository) -> (Option<Login>, Duration) {
        let mut lifetime = REREAD_AFTER;
        let mut take = |found: Found| {
            let complain = |problem| {
                warn!(problem, "passing over a source of credentials");
                lifetime = FAILURE_BACKOFF;
            };
            found.map_err(complain).ok().flatten()
        };
        let mut login = None;
        if let Some(PasswordFile { username, path }) = &self.password {
            let with = |text: String| {
                Some(Login::Password { username: username.clone(), password: text.trim().into() })
            };
            login = take(read_text(path).await.map(with));
        }
        for name in &self.names {
            for config in self.shared.docker.paths() {
                if login.is_none() {
                    login = take(self.shared.docker.find(config, name, repository).await);
                }
            }
            if let (None, Some(providers)) = (&login, &self.shared.providers) {
                login = take(providers.find(name, repository).await);
            }
        }
        (login, lifetime)
    }
}

/// The node's logins for one server.
pub struct Keyring {
    sources: Arc<Sources>,
    found: SingleFlight<Repository, Option<Login>>,
    slow_until: Mutex<Option<Instant>>,
}

impl Keyring {
    pub async fn login(&self, repository: &Repository) -> Option<Login> {
        let (sources, subject) = (self.sources.clone(), repository.clone());
        self.found.get(repository.clone(), || async move { Ok(sources.find(&subject).await) }).await.ok()?
    }

    /// Does not wait for a helper that was too slow just now.
    pub async fn login_within(&self, repository: &Repository, time_limit: Duration) -> Option<Login> {
        let was_slow = self.slow_until.lock().is_some_and(|until| Instant::now() < until);
        let login = timeout(if was_slow { GLANCE } else { time_limit }, self.login(repository)).await;
        *self.slow_until.lock() = login.is_err().then(|| Instant::now() + program::LONGEST_RUN);
        login.ok()?
    }

    /// Has the next lookup ask every source anew.
    pub fn forget(&self, repository: &Repository) {
        self.found.forget_if(repository, Option::is_some);
        for name in &self.sources.names {
            self.sources.shared.docker.forget(name);
            self.sources.shared.providers.iter().for_each(|providers| providers.forget(name, repository));
        }
    }
}

/// How closely a key of a Docker config or of a provider, such as `*.example.com:5000/team`, fits an image.
/// The rules are the kubelet's: a `*` stays within one label, ports are equal, and the path is a prefix.
fn fit(key: &str, registry: &Registry, repository: &Repository) -> Option<usize> {
    let key = key.trim().to_ascii_lowercase();
    let key = key.split_once("://").map_or(&*key, |(_, rest)| rest);
    let (authority, path) = key.split_once('/').unwrap_or((key, ""));
    // As in https://index.docker.io/v1/
    let path =
        if matches!(path.split('/').next(), Some("v1" | "v2")) { &path[2..] } else { path }.trim_matches('/');

    let (host, port) =
        authority.rsplit_once(':').map_or((authority, None), |(host, port)| (host, Some(port)));
    let by_glob = host.split('.').count() == registry.host().split('.').count()
        && host.split('.').zip(registry.host().split('.')).all(|(pattern, label)| glob(pattern, label))
        && port == registry.port().map(|port| port.to_string()).as_deref();
    let by_name = authority.parse::<Registry>().is_ok_and(|name| name == *registry);
    ((by_name || by_glob) && repository.as_str().starts_with(path))
        .then_some(path.len() * 2 + usize::from(by_name))
}

fn glob(pattern: &str, label: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == label };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = label.strip_prefix(start).and_then(|label| label.strip_suffix(end));
    between
        .and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1)))
        .is_some()
}

/// The value whose key fits an image best.
fn best_fit<'a, T>(
    entries: impl IntoIterator<Item = (&'a String, T)>,
    registry: &Registry,
    repository: &Repository,
) -> Option<T> {
    let fits = entries.into_iter().filter_map(|(key, value)| Some((fit(key, registry, repository)?, value)));
    fits.max_by_key(|(fit, _)| *fit).map(|(_, value)| value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fits(key: &str, image: &str) -> Option<usize> {
        let name: nearpull_oci::Name = image.parse().unwrap();
        fit(key, &name.registry, &name.repository)
    }

    #[test]
    fn keys_match_as_the_kubelet_matches_them() {
        for (key, image) in [
            ("https://index.docker.io/v1/", "docker.io/library/nginx"),
            (" HTTPS://Registry.Example:5000/ ", "registry.example:5000/app"),
            ("*.dkr.ecr.*.amazonaws.com", "123.dkr.ecr.eu-west-1.amazonaws.com/app"),
            ("*-docker.pkg.dev/team", "eu-docker.pkg.dev/team/app"),
            ("[::1]:5000", "[::1]:5000/app"),
        ] {
            assert!(fits(key, image).is_some(), "{key}");
        }
        for (key, image) in [
            ("*.example", "a.b.example/app"),
            ("registry.example", "registry.example:5000/app"),
            ("registry.example/team", "registry.example/other"),
            ("registry.example", "registry.example.evil/app"),
        ] {
            assert_eq!(fits(key, image), None, "{key}");
        }
        let image = "a.example/team/app";
        assert!(
            fits("a.example/team", image) > fits("a.example", image)
                && fits("a.example", image) > fits("*.example", image)
        );
    }
}
