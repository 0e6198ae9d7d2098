//! Whether each registry can be reached: HTTP proxy, TLS, mirrors and the node's credentials, through nearpull's own client.

use std::{collections::BTreeSet, fmt, sync::Arc};

use futures_util::future::join_all;
use http::Method;
use nearpull_oci::{Accept, ImageRef, Name, Naming, Reference, Registry, Tag};
use nearpull_upstream::{Endpoint, Error, Identity, Request, Upstream, Upstreams};
use parking_lot::Mutex;
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

use super::{Check, Finding, Level, fix::fix_for, proxy::Proxy, pull, step_aside};
use crate::config::Config;

const REGISTRY: Check = Check("registry");
const MIRROR: Check = Check("mirror");
const FILES: Check = Check("files");
/// The repository to ask for where no image is named. A 404 shows well enough that the server answers.
const PROBE_REPOSITORY: &str = "nearpull/doctor";

pub async fn examine(config: &Config, proxy: Option<&Proxy>, image: Option<&ImageRef>) -> Vec<Finding> {
    let problems = Problems::default();
    let _ = tracing_subscriber::registry().with(problems.clone()).try_init();
    let own = proxy.map_or(&config.listen, |proxy| &proxy.status.listen).clone();
    let upstreams = Upstreams::new(nearpull_upstream::Settings { own, ..config.upstream.clone() });

    let mut findings = match image {
        Some(image) => of_image(config, &upstreams, proxy, image).await,
        None => of_configured(config, &upstreams, proxy).await,
    };
    findings.extend(step_aside::examine(&upstreams, proxy).await);
    let fix = "nearpull skips it until it is corrected; that needs no restart";
    findings.extend(problems.0.lock().iter().map(|problem| FILES.fail(problem, fix)));
    findings
}

async fn of_image(
    config: &Config,
    upstreams: &Arc<Upstreams>,
    proxy: Option<&Proxy>,
    image: &ImageRef,
) -> Vec<Finding> {
    // A name such as localhost:7439/quay.io/app is checked at its real registry.
    let naming = Naming {
        default_registry: config.default_registry.clone(),
        configured: config.upstream.registries.keys().cloned().collect(),
        own: upstreams.settings().own.clone(),
    };
    let name = naming.name(Some(image.name.registry.clone()), image.name.repository.as_str());
    let image = ImageRef { name: name.unwrap_or_else(|_| image.name.clone()), ..image.clone() };
    let upstream = match upstreams.get(&image.name.registry).await {
        Ok(upstream) => upstream,
        Err(error) => return vec![unreachable(REGISTRY, &image.name.registry, &error)],
    };
    let mut findings = of_servers(upstreams, &upstream, &image).await;
    findings.extend(pull::compare(config, &upstream.registry, proxy, &image).await);
    findings
}

async fn of_configured(config: &Config, upstreams: &Arc<Upstreams>, proxy: Option<&Proxy>) -> Vec<Finding> {
    let configured = &config.upstream.registries;
    let names: BTreeSet<&Registry> = configured.keys().chain([&config.default_registry]).collect();
    let examine = async |registry: &Registry| {
        let name = Name::new(registry.clone(), PROBE_REPOSITORY.parse().ok()?);
        let upstream = match upstreams.get(registry).await {
            Ok(upstream) => upstream,
            Err(error) => return Some(vec![unreachable(REGISTRY, registry, &error)]),
        };
        let has_login = upstream.registry.has_login(&name.repository, None).await;
        let login = if has_login { "the node has a login" } else { "the node has no login" };
        let advice = "`nearpull doctor IMAGE` tries a pull";
        if !configured.contains_key(registry) {
            let way = way_to(upstreams, &upstream.registry);
            return Some(vec![
                REGISTRY.note(format_args!("{registry}: {way} not contacted, {login}; {advice}")),
            ]);
        }
        let image = ImageRef { name, reference: Reference::Tag(Tag::latest()) };
        let mut findings = of_servers(upstreams, &upstream, &image).await;
        findings.extend(has_login.then(|| REGISTRY.note(format_args!("{registry}: {login}; {advice}"))));
        Some(findings)
    };
    let mut findings: Vec<_> =
        join_all(names.into_iter().map(examine)).await.into_iter().flatten().flatten().collect();

    let seen = proxy.iter().flat_map(|proxy| &proxy.status.registries);
    findings.extend(seen.filter(|seen| !configured.contains_key(&seen.name)).filter_map(|seen| {
        Some(REGISTRY.warn(
            format_args!(
                "{}: nearpull's latest request failed: {}",
                seen.name,
                seen.server.problem.as_ref()?
            ),
            "run `nearpull doctor IMAGE` with one of its images",
        ))
    }));
    findings
}

/// Whether the registry and each of its mirrors give any answer at all. No login is presented.
async fn of_servers(upstreams: &Upstreams, upstream: &Upstream, image: &ImageRef) -> Vec<Finding> {
    let ImageRef { name, reference } = image;
    let request = Request::manifest(Method::HEAD, &name.repository, reference.clone(), &Accept::anything());
    let ask = async |check: Check, server: &Arc<Endpoint>| {
        let identity = if server.has_client_auth() { Identity::ClientAuth } else { Identity::Anonymous };
        match server.send(&request, &identity).await {
            Err(error) if error.is_outage() => unreachable(check, &name.registry, &error),
            _ => check.ok(format_args!("{}: {} answers", name.registry, way_to(upstreams, server))),
        }
    };
    let mirrors = join_all(upstream.mirrors.iter().map(|mirror| ask(MIRROR, &mirror.endpoint)));
    let (mut registry, mirrors) = tokio::join!(ask(REGISTRY, &upstream.registry), mirrors);
    // Pulls go on without a mirror, and without the registry where a mirror stands in for it.
    let soften = |finding: &mut Finding| {
        if finding.level == Level::Fail {
            finding.level = Level::Warn;
        }
    };
    if upstream
        .mirrors
        .iter()
        .zip(&mirrors)
        .any(|(mirror, found)| mirror.resolves && found.level == Level::Ok)
    {
        soften(&mut registry);
    }
    let mut findings = [vec![registry], mirrors].concat();
    findings.iter_mut().skip(1).for_each(soften);
    findings
}

fn way_to(upstreams: &Upstreams, server: &Endpoint) -> String {
    let proxy = upstreams.settings().proxies.describe(server.origin());
    format!(
        "{}{}",
        server.origin(),
        proxy.map_or(String::new(), |proxy| format!(" through the proxy {proxy}"))
    )
}

fn unreachable(check: Check, registry: &Registry, error: &Error) -> Finding {
    check.fail(format_args!("{registry}: {error}"), fix_for(registry, error))
}

/// The `problem` of each log line: the files and helpers that the client passes over so that a pull can go on.
#[derive(Clone, Default)]
struct Problems(Arc<Mutex<BTreeSet<String>>>);

impl<S: Subscriber> Layer<S> for Problems {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut self.clone());
    }
}

impl tracing::field::Visit for Problems {
    fn record_str(&mut self, field: &Field, value: &str) {
        if field.name() == "problem" {
            self.0.lock().insert(value.into());
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {}
}
