//! containerd's hosts directories, read as containerd reads them.
//!
//! The runtime asks nearpull first, so nearpull must go where the runtime would have gone next. This module works
//! out that list of hosts for a registry, and notes the settings that nearpull cannot reproduce.

mod file;
#[cfg(test)]
mod tests;

use std::{
    fs,
    io::{self, ErrorKind},
    net::SocketAddr,
    path::{Path, PathBuf},
};

use file::{Entry, HostsFile};
use http::header;
use nearpull_oci::Registry;

use crate::{Host, MirrorSettings, StepAside};

/// An entry with this loopback port is left out even when this process listens elsewhere: it is another nearpull.
const USUAL_PORT: u16 = 7439;
pub const DEFAULT_DIRECTORY: &str = "_default";

/// The hosts that the runtime would try for one registry if nearpull were not installed.
#[derive(Debug, Clone, PartialEq)]
pub struct Hosts {
    pub mirrors: Vec<MirrorSettings>,
    /// The last host. It is absent where the runtime may use the mirrors only.
    pub server: Option<Host>,
    pub step_aside: Option<StepAside>,
}

impl Default for Hosts {
    fn default() -> Self {
        Self { mirrors: Vec::new(), server: Some(Host::default()), step_aside: None }
    }
}

impl Hosts {
    /// Whether the runtime goes straight to the registry's own address.
    pub fn is_plain(&self) -> bool {
        let is_default = |server: &Host| server.url.is_none();
        self.mirrors.is_empty() && self.server.as_ref().is_some_and(is_default) && self.step_aside.is_none()
    }
}

/// Reads the first directory that exists for `name`, which is `registry` as an image spells it. Blocks.
pub fn read(roots: &[PathBuf], name: &str, registry: &Registry, own: &[SocketAddr]) -> Hosts {
    let without_colon =
        registry.port().and(name.rsplit_once(':')).map(|(host, port)| format!("{host}_{port}_"));
    let names: Vec<&str> = without_colon.as_deref().into_iter().chain([name, DEFAULT_DIRECTORY]).collect();
    for directory in roots.iter().flat_map(|root| names.iter().map(|name| root.join(name))) {
        let file = directory.join("hosts.toml");
        let hosts = match fs::read_to_string(&file) {
            Ok(text) if !text.is_empty() => file::parse(&text, &directory).map(|it| route(it, registry, own)),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.to_string()),
            _ => match certificate_directory(&directory) {
                Ok(host) => Ok(route(HostsFile::of(host), registry, own)),
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                Err(error) => Err(error.to_string()),
            },
        };
        let mut hosts = hosts.unwrap_or_else(|problem| Hosts {
            step_aside: Some(StepAside::all(format!("nearpull cannot read it: {problem}"))),
            ..Hosts::default()
        });
        hosts.step_aside = hosts.step_aside.map(|step_aside| step_aside.in_file(&file));
        return hosts;
    }
    Hosts::default()
}

/// Docker's layout: `*.crt` are CAs, and `name.cert` with `name.key` is a client certificate.
fn certificate_directory(directory: &Path) -> io::Result<Host> {
    let mut files = fs::read_dir(directory)?.map(|file| Ok(file?.path())).collect::<io::Result<Vec<_>>>()?;
    files.sort_unstable();
    let ending = |wanted: &'static str| {
        files.iter().filter(move |file| file.extension().is_some_and(|e| e == wanted)).cloned()
    };
    let with_key = |cert: PathBuf| {
        (cert.clone(), Some(cert.with_extension("key")).filter(|key| key.exists()).unwrap_or(cert))
    };
    Ok(Host {
        ca_files: ending("crt").collect(),
        client_cert: ending("cert").next().map(with_key),
        ..Host::default()
    })
}

/// Whether `host` is the registry's own address. containerd sends `?ns=` to every other host.
pub fn is_registry_itself(host: &Host, registry: &Registry) -> bool {
    host.url.as_ref().is_none_or(|url| url.origin.registry().as_ref() == Some(registry))
}

fn route(file: HostsFile, registry: &Registry, own: &[SocketAddr]) -> Hosts {
    let is_nearpull = |entry: &Entry| {
        let Some(origin) = entry.host.url.as_ref().map(|url| &url.origin) else { return false };
        origin.is_loopback()
            && (origin.port() == USUAL_PORT || own.iter().any(|own| own.port() == origin.port()))
    };
    let HostsFile { mut hosts, mut server, is_server_optional, unknown_key, has_runtime_headers } = file;
    hosts.retain(|entry| !is_nearpull(entry));
    if is_nearpull(&server) {
        server = Entry::default();
    }
    let has_server = server.can_pull && (hosts.is_empty() || !is_server_optional);
    hosts.retain(|entry| entry.can_pull);

    // A `[host]` table often names the server again, to give it settings. nearpull's list ends there.
    let is_server = |entry: &Entry| {
        is_registry_itself(&entry.host, registry) || (has_server && entry.host.url == server.host.url)
    };
    let end = hosts.iter().position(|entry| entry.can_resolve && is_server(entry));
    let mut rest = hosts.split_off(end.unwrap_or(hosts.len()));
    rest.extend(has_server.then(|| server.clone()));
    let has_later_host = rest.iter().any(|entry| entry.can_resolve && !is_server(entry));
    let server = rest.into_iter().next();

    let last = server.as_ref().or(hosts.last());
    let step_aside = if let Some(key) = unknown_key {
        Some(StepAside::all(format!("nearpull does not understand its key {key:?}")))
    } else if last.is_none() {
        Some(StepAside::all("it lets the runtime pull from no host"))
    } else if has_runtime_headers {
        Some(StepAside::tags(
            "containerd's registry.headers go with every request, and nearpull does not send them",
        ))
    } else if has_later_host {
        Some(StepAside::tags("it lists another host after the registry"))
    } else if last.is_some_and(|entry| !entry.can_resolve) {
        Some(StepAside::tags("its last host may not resolve tags"))
    } else {
        let resolvers = hosts.iter().chain(&server).filter(|entry| entry.can_resolve);
        resolvers.filter_map(|entry| why_answer_may_differ(&entry.host)).next().map(StepAside::tags)
    };
    let mirror = |entry: Entry| MirrorSettings {
        ns: !is_registry_itself(&entry.host, registry),
        host: entry.host,
        resolve: entry.can_resolve,
        timeout: None,
    };
    Hosts { mirrors: hosts.into_iter().map(mirror).collect(), server: server.map(|it| it.host), step_aside }
}

/// The ways in which the runtime's request to `host` differs from nearpull's, so that a tag may mean another image.
fn why_answer_may_differ(host: &Host) -> Option<&'static str> {
    let has_tls_settings = host.skip_verify || !host.ca_files.is_empty() || host.client_cert.is_some();
    let is_http_without_port =
        host.url.as_ref().is_some_and(|url| !url.origin.is_tls() && url.origin.uri().port().is_none());
    if host.headers.keys().any(|name| name != header::USER_AGENT) {
        Some("the runtime adds headers to every request, and nearpull first asks without them")
    } else if has_tls_settings && is_http_without_port {
        Some("an http:// host has TLS settings, so the runtime tries its HTTPS port first")
    } else {
        None
    }
}
