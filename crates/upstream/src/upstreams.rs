//! From a registry's name to the servers that stand for it.

mod decisions;

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use lru::LruCache;
use nearpull_oci::Registry;
use parking_lot::Mutex;
use tracing::warn;

use self::decisions::Decisions;
use crate::{
    BaseUrl, Endpoint, Error, Host, MirrorSettings, Settings, SingleFlight, StepAside, Tuning,
    connect::Connector,
    credentials::{Credentials, Keyring},
    endpoint::Parts,
    hosts,
    tls::Material,
};

const REGISTRIES: usize = 256;
/// How soon a changed certificate or `hosts.toml` shows.
pub(crate) const REREAD_AFTER: Duration = Duration::from_secs(1);
/// The default wait for a mirror that is only a source of bytes.
const MIRROR_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Upstream {
    pub registry: Arc<Endpoint>,
    pub mirrors: Vec<Arc<Mirror>>,
}

pub struct Mirror {
    pub endpoint: Arc<Endpoint>,
    /// It stands in for the registry: for tags, and for what is public.
    pub resolves: bool,
    /// The runtime's `hosts.toml` lists it, so it cannot always be skipped. See [`Self::step_aside_after`].
    pub is_runtimes: bool,
    pub(crate) stepped_aside: Mutex<Option<StepAside>>,
}

/// The configuration and the node's files, merged and read. While it stays the same, so does the [`Upstream`]
/// with its connections and tokens.
#[derive(PartialEq)]
struct Plan {
    server: (Host, Material),
    server_role: ServerRole,
    mirrors: Vec<PlannedMirror>,
    /// Files that were passed over.
    problems: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum ServerRole {
    /// The registry, at its own address or at the `url` in nearpull's configuration.
    Registry,
    /// Another host, named by `server` in `hosts.toml`. It is sent `?ns=`, as containerd would send it.
    Proxy,
    /// The last mirror, where the runtime may not contact the registry. It gets none of the registry's settings.
    LastMirror,
}

#[derive(PartialEq)]
struct PlannedMirror {
    settings: MirrorSettings,
    material: Material,
    is_runtimes: bool,
}

pub struct Upstreams {
    settings: Settings,
    credentials: Arc<Credentials>,
    built: Mutex<LruCache<Registry, (Plan, Arc<Upstream>)>>,
    recent: SingleFlight<Registry, Arc<Upstream>>,
    decisions: Decisions,
}

impl Upstreams {
    pub fn new(settings: Settings) -> Arc<Self> {
        let credentials = Arc::new(Credentials::new(settings.credentials.clone()));
        Arc::new(Self {
            decisions: Decisions::new(&settings),
            settings,
            credentials,
            built: Mutex::new(LruCache::unbounded()),
            recent: SingleFlight::default(),
        })
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The registries used lately.
    pub fn used(&self) -> Vec<(Registry, Arc<Upstream>)> {
        self.built
            .lock()
            .iter()
            .map(|(registry, (_, upstream))| (registry.clone(), upstream.clone()))
            .collect()
    }

    pub fn get<'a>(
        self: &'a Arc<Self>,
        registry: &'a Registry,
    ) -> BoxFuture<'a, Result<Arc<Upstream>, Error>> {
        Box::pin(async move {
            let refresh = || {
                let (upstreams, registry) = (self.clone(), registry.clone());
                async {
                    let upstream = tokio::task::spawn_blocking(move || upstreams.refresh(&registry)).await;
                    Ok((upstream.map_err(Error::broken)??, REREAD_AFTER))
                }
            };
            let limit = self.settings.of(registry).tuning.connect_timeout;
            tokio::time::timeout(limit, self.recent.get(registry.clone(), refresh)).await.unwrap_or_else(
                |_| {
                    let before = self.built.lock().get(registry).map(|(_, upstream)| upstream.clone());
                    before.ok_or_else(|| Error::timeout("the disk with the registry's settings", limit))
                },
            )
        })
    }

    fn refresh(&self, registry: &Registry) -> Result<Arc<Upstream>, Error> {
        let plan = self.plan(registry)?;
        let mut built = self.built.lock();
        if let Some((_, upstream)) = built.get(registry).filter(|(known, _)| *known == plan) {
            return Ok(upstream.clone());
        }
        plan.problems.iter().for_each(|problem| warn!(%registry, problem, "passing over a file"));
        let upstream = Arc::new(self.build(registry, &plan)?);
        built.put(registry.clone(), (plan, upstream.clone()));
        if built.len() > REGISTRIES {
            built.pop_lru();
        }
        Ok(upstream)
    }

    fn plan(&self, registry: &Registry) -> Result<Plan, Error> {
        let configured = self.settings.of(registry);
        let mut node =
            hosts::read(&self.settings.hosts_dirs, registry.as_str(), registry, &self.settings.own);
        let shared_cas = || self.settings.defaults.host.ca_files.iter().cloned();

        let mut server = configured.host.clone();
        let mut server_role = ServerRole::Registry;
        match node.server {
            // The node's certificates and headers for one address are not sent to another.
            Some(host) if server.url.is_none() || server.url == host.url || host.url.is_none() => {
                if !hosts::is_registry_itself(&host, registry) {
                    server_role = ServerRole::Proxy;
                }
                server.url = server.url.or(host.url);
                server.ca_files.extend(host.ca_files);
                server.skip_verify |= host.skip_verify;
                server.client_cert = server.client_cert.or(host.client_cert);
                let own_headers = std::mem::replace(&mut server.headers, host.headers);
                server.headers.extend(own_headers);
            }
            None if server.url.is_none() => {
                let no_host = || Error::Forbidden(format!("the runtime has no host for {registry}").into());
                server = node.mirrors.pop().ok_or_else(no_host)?.host;
                server.ca_files.extend(shared_cas());
                server_role = ServerRole::LastMirror;
            }
            _ => {}
        }

        let (mut mirrors, mut problems) = (Vec::<PlannedMirror>::new(), Vec::new());
        let own = configured.mirrors.iter().cloned().map(|mirror| (mirror, false));
        for (mut settings, is_runtimes) in own.chain(node.mirrors.into_iter().map(|mirror| (mirror, true))) {
            settings.host.ca_files.extend(shared_cas());
            match mirrors.iter().position(|earlier| earlier.settings.host.url == settings.host.url) {
                // A mirror that both lists name keeps nearpull's connection settings, and takes the runtime's
                // place in the order and the runtime's role.
                Some(index) if is_runtimes && !mirrors[index].is_runtimes => {
                    let mut mirror = mirrors.remove(index);
                    mirror.settings.resolve |= settings.resolve;
                    (mirror.settings.ns, mirror.is_runtimes) = (settings.ns, true);
                    mirrors.push(mirror);
                }
                Some(_) => {}
                None => match Material::read(&settings.host) {
                    Ok(material) => mirrors.push(PlannedMirror { settings, material, is_runtimes }),
                    Err(error) => problems.push(error.to_string()),
                },
            }
        }
        let material = Material::read(&server)?;
        Ok(Plan { server: (server, material), server_role, mirrors, problems })
    }

    fn build(&self, registry: &Registry, plan: &Plan) -> Result<Upstream, Error> {
        let configured = self.settings.of(registry);
        let (host, material) = &plan.server;
        let mut parts = self.parts(registry, host, material, configured.tuning)?;
        parts.ns = (plan.server_role != ServerRole::Registry).then(|| registry.clone());
        // Logins may be filed under the image's registry or under where it really is.
        let takes_login = plan.server_role != ServerRole::LastMirror;
        let names = [
            takes_login.then(|| registry.clone()),
            parts.base.origin.registry().filter(|name| name != registry),
        ];
        let login = configured.login.clone().filter(|_| takes_login);
        parts.keyring = self.credentials.keyring(names.into_iter().flatten().collect(), login);

        let mirror = |PlannedMirror { settings: mirror, material, is_runtimes }: &PlannedMirror| {
            // Enough of the answer timeout must be left for the registry. One that resolves may be the only way out.
            let quarter = configured.tuning.answer_timeout / 4;
            let time_limit =
                mirror.timeout.unwrap_or(if mirror.resolve { quarter } else { quarter.min(MIRROR_TIMEOUT) });
            let tuning = Tuning {
                connect_timeout: configured.tuning.connect_timeout.min(time_limit / 2),
                answer_timeout: time_limit,
                stall_timeout: configured.tuning.stall_timeout.min(time_limit),
                ..configured.tuning
            };
            let parts = self.parts(registry, &mirror.host, material, tuning)?;
            let keyring: Option<Keyring> =
                self.credentials.keyring(parts.base.origin.registry().into_iter().collect(), None);
            let parts =
                Parts { ns: mirror.ns.then(|| registry.clone()), is_last_resort: false, keyring, ..parts };
            Ok::<_, Error>(Mirror {
                endpoint: Endpoint::new(parts),
                resolves: mirror.resolve,
                is_runtimes: *is_runtimes,
                stepped_aside: Mutex::default(),
            })
        };
        Ok(Upstream {
            registry: Endpoint::new(parts),
            mirrors: plan
                .mirrors
                .iter()
                .map(|planned| mirror(planned).map(Arc::new))
                .collect::<Result<_, _>>()?,
        })
    }

    fn parts(
        &self,
        registry: &Registry,
        host: &Host,
        material: &Material,
        tuning: Tuning,
    ) -> Result<Parts, Error> {
        let base = host.url.clone().or_else(|| BaseUrl::of(registry));
        let base = base.ok_or_else(|| Error::broken(format_args!("{registry} makes no valid URL")))?;
        let connector = |material: Material| Connector {
            home: Some(base.origin.clone()),
            is_configured: host.url.is_some() || self.settings.registries.contains_key(registry),
            is_local: false.into(),
            own: self.settings.own.clone(),
            proxies: self.settings.proxies.clone(),
            timeout: tuning.connect_timeout,
            material,
            tls: Default::default(),
            server_name: None,
        };
        Ok(Parts {
            ns: None,
            tuning,
            is_last_resort: true,
            connector: connector(material.without_client_cert()),
            cert_connector: material.has_client_cert().then(|| connector(material.clone())),
            auth_headers: host.headers.clone(),
            keyring: None,
            base,
        })
    }
}
