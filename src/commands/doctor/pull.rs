//! One image's manifest, fetched directly and through nearpull.

mod ordinary_client;

use std::{
    env,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use http::Method;
use nearpull_oci::{Accept, Digest, ImageRef, MAX_MANIFEST_SIZE, Manifest, Reference, Registry};
use nearpull_upstream::{Endpoint, Error, Identity, Proxies, Request, Upstreams};

use super::{Check, Finding, fix::fix_for, proxy::Proxy};
use crate::config::Config;

const LOGIN: Check = Check("login");
const DIRECT: Check = Check("direct");
const THROUGH: Check = Check("through");
/// Added to the answer timeout, so that the proxy's own reason arrives.
const MARGIN: Duration = Duration::from_secs(2);

struct Fetched {
    digest: Digest,
    media_type: String,
    cache_status: Option<String>,
    took: Duration,
}

pub async fn compare(
    config: &Config,
    registry: &Arc<Endpoint>,
    proxy: Option<&Proxy>,
    image: &ImageRef,
) -> Vec<Finding> {
    let ImageRef { name, reference } = image;
    let request = Request::manifest(Method::GET, &name.repository, reference.clone(), &Accept::anything());
    let has_login = registry.has_login(&name.repository, None).await;
    let identity = if has_login || registry.has_client_auth() { Identity::Node } else { Identity::Anonymous };
    let mut findings = Vec::new();

    let mut direct = match fetch_ordinarily(config, registry, &request, &identity, image).await {
        Some(fetched) => Ok(fetched),
        None => fetch(registry, &request, &identity, reference).await,
    };
    let presented = if direct.is_ok() { identity } else { Identity::Anonymous };
    if let (true, Err(error @ Error::Refused(_))) = (has_login, &direct) {
        let fix = "check the image's name; then renew the login, or let it read this repository";
        findings.push(LOGIN.fail(format_args!("the node's login does not open {name}: {error}"), fix));
        direct = fetch(registry, &request, &Identity::Anonymous, reference).await;
    } else if has_login && direct.is_ok() {
        findings.push(LOGIN.ok(format_args!("the node's login opens {name}")));
    }
    findings.push(of_direct(image, &direct));

    let registry = &name.registry;
    match proxy {
        None => findings.push(THROUGH.note("not tried, since no proxy answers")),
        Some(proxy) if proxy.status.bypass || config.runtime.direct.contains(registry) => {
            findings
                .push(THROUGH.note(format_args!("not tried, since nearpull is switched off for {registry}")));
        }
        // The proxy could only repeat the registry's no.
        Some(_) if direct.as_ref().is_err_and(|error| !error.is_outage()) => {}
        Some(proxy) => {
            let request = Request {
                query: format!("ns={registry}").replace('[', "%5B").replace(']', "%5D"),
                ..request
            };
            let through = async {
                let proxy = as_registry(config, registry, proxy.address).await?;
                fetch(&proxy, &request, &presented, reference).await
            };
            findings.push(of_through(direct.as_ref().ok(), &through.await));
        }
    }
    findings
}

/// The proxy in the registry's place. It relays the registry's challenge, which is then answered as containerd would.
async fn as_registry(
    config: &Config,
    registry: &Registry,
    proxy: SocketAddr,
) -> Result<Arc<Endpoint>, Error> {
    let mut entry = config.upstream.of(registry).clone();
    entry.host.url = Some(format!("http://{proxy}").parse().map_err(Error::broken)?);
    entry.tuning.answer_timeout += MARGIN;
    let variable = |name: &str| match name {
        "NO_PROXY" => {
            let listed = env::var("NO_PROXY").or_else(|_| env::var("no_proxy")).unwrap_or_default();
            Some(format!("{listed},{proxy}"))
        }
        _ => env::var(name).ok(),
    };
    let upstreams = Upstreams::new(nearpull_upstream::Settings {
        registries: [(registry.clone(), entry)].into(),
        proxies: Proxies::new(variable),
        ..config.upstream.clone()
    });
    Ok(upstreams.get(registry).await?.registry.clone())
}

/// The direct pull by an ordinary client. `None` leaves it to the proxy's own client, which can present the
/// node's credentials, and whose errors say what to mend.
async fn fetch_ordinarily(
    config: &Config,
    registry: &Arc<Endpoint>,
    request: &Request,
    identity: &Identity,
    image: &ImageRef,
) -> Option<Fetched> {
    if *identity != Identity::Anonymous {
        return None;
    }
    // The ordinary client has no address guard, so ours goes the same way first. A HEAD costs no quota.
    let head = registry.send(&Request { method: Method::HEAD, ..request.clone() }, identity).await;
    if matches!(head, Err(Error::Forbidden(_) | Error::Unreachable(_) | Error::Timeout(_))) {
        return None;
    }
    let started = Instant::now();
    let bytes =
        ordinary_client::manifest(image, registry.base(), config.upstream.of(&image.name.registry)).await?;
    let content_type = head.as_ref().ok().and_then(|head| head.content_type());
    let manifest = Manifest::new(bytes.into(), content_type, expected_digest(&image.reference)).ok()?;
    Some(Fetched {
        digest: manifest.digest().clone(),
        media_type: manifest.media_type().into(),
        cache_status: None,
        took: started.elapsed(),
    })
}

fn expected_digest(reference: &Reference) -> Option<&Digest> {
    if let Reference::Digest(digest) = reference { Some(digest) } else { None }
}

async fn fetch(
    server: &Arc<Endpoint>,
    request: &Request,
    identity: &Identity,
    reference: &Reference,
) -> Result<Fetched, Error> {
    let started = Instant::now();
    let mut response = server.send(request, identity).await?;
    let limit = server.tuning().answer_timeout;
    let bytes = tokio::time::timeout(limit, response.bytes(MAX_MANIFEST_SIZE)).await;
    let bytes = bytes.map_err(|_| Error::timeout(server.origin(), limit))??;
    let manifest = Manifest::new(bytes, response.content_type(), expected_digest(reference))
        .map_err(|error| Error::broken(format_args!("{}: {error}", server.origin())))?;
    Ok(Fetched {
        digest: manifest.digest().clone(),
        media_type: manifest.media_type().into(),
        cache_status: response.header("cache-status").map(String::from),
        took: started.elapsed(),
    })
}

fn of_direct(image: &ImageRef, direct: &Result<Fetched, Error>) -> Finding {
    match direct {
        Ok(it) => DIRECT.ok(format_args!("{image} is {}, in {} ms", it.digest, it.took.as_millis())),
        Err(error @ Error::Refused(_)) => DIRECT.fail(
            format_args!("{image} is private or does not exist: {error}"),
            "check its name; a pod needs only its pull secret, but doctor and warm lists need [credentials]",
        ),
        // The registry's own check has said whether that is a failure.
        Err(error) if error.is_outage() && error.status().is_none() && !matches!(error, Error::Broken(_)) => {
            DIRECT.warn(format_args!("{image}: {error}"), fix_for(&image.name.registry, error))
        }
        Err(error) => DIRECT.fail(format_args!("{image}: {error}"), fix_for(&image.name.registry, error)),
    }
}

fn of_through(direct: Option<&Fetched>, through: &Result<Fetched, Error>) -> Finding {
    let through = match (through, direct) {
        (Ok(through), _) => through,
        (Err(error), None) => return THROUGH.fail(error, "mend the way to the registry first"),
        (Err(error), Some(_)) => {
            let fix =
                "give `nearpull serve` this command's configuration and proxy variables, and read its log";
            return THROUGH.fail(error, fix);
        }
    };
    let Fetched { digest, media_type, cache_status, took } = through;
    let how =
        format!("in {} ms ({})", took.as_millis(), cache_status.as_deref().unwrap_or("no Cache-Status"));
    match direct {
        None => THROUGH.ok(format_args!("{digest}, {how}")),
        Some(direct) if (&direct.digest, &direct.media_type) == (digest, media_type) => {
            THROUGH.ok(format_args!("the same manifest, {how}"))
        }
        Some(_) => THROUGH.fail(
            format_args!("another manifest: {digest}, {media_type}, {how}"),
            "unless the tag has just moved, the answer is stale or a resolving mirror is behind; see `nearpull status`",
        ),
    }
}
