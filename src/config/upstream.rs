//! `[upstream]`, `[credentials]` and the `[registry."name"]` tables: how registries are reached.

use std::{collections::HashMap, path::PathBuf};

use http::{HeaderMap, HeaderName, HeaderValue};
use nearpull_oci::{Registry, Repositories, RepositoryPattern};
use nearpull_upstream::{
    BaseUrl, CredentialSettings, Host, MirrorSettings, PasswordFile, Proxies, RegistrySettings, Settings,
    Tuning,
};

use super::{Table, Value, Variables, value::Timeout};

pub const HOSTS_DIRS: [&str; 2] = ["/etc/containerd/certs.d", "/etc/docker/certs.d"];

pub fn read(top: &mut Table<'_>, variables: Variables<'_>) -> Settings {
    let mut table = top.table("upstream");
    let defaults = RegistrySettings {
        host: Host { ca_files: table.paths("ca_files").unwrap_or_default(), ..Host::default() },
        tuning: tuning(&mut table, Tuning::default()),
        mirrors: mirrors(&mut table).unwrap_or_default(),
        ..RegistrySettings::default()
    };
    Settings {
        registries: registries(top.table("registry"), &defaults),
        defaults,
        hosts_dirs: table.paths("hosts_dirs").unwrap_or_else(|| HOSTS_DIRS.map(PathBuf::from).into()),
        credentials: credentials(top.table("credentials")),
        proxies: Proxies::new(variables),
        own: Vec::new(),
    }
}

fn tuning(table: &mut Table<'_>, base: Tuning) -> Tuning {
    // An operator who sets a limit means it for layers too.
    let answer_timeout = table.get("answer_timeout").map(|Timeout(limit)| limit);
    Tuning {
        connect_timeout: table.timeout("connect_timeout", base.connect_timeout),
        answer_timeout: answer_timeout.unwrap_or(base.answer_timeout),
        layer_timeout: answer_timeout.unwrap_or(base.layer_timeout),
        stall_timeout: table.timeout("stall_timeout", base.stall_timeout),
        stale_after: table.timeout("stale_after", base.stale_after),
        connections: table.limit("connections", base.connections),
        connections_per_blob: table.limit("connections_per_blob", base.connections_per_blob),
    }
}

fn registries(mut all: Table<'_>, defaults: &RegistrySettings) -> HashMap<Registry, RegistrySettings> {
    let mut registries = HashMap::new();
    for key in all.keys() {
        let settings = registry(all.table(key), Registry::parse(key).ok(), defaults);
        match Registry::parse(key).map(|name| (registries.insert(name.clone(), settings), name)) {
            Ok((None, _)) => {}
            Ok((Some(_), name)) => all.reject(key, format_args!("{name} already has a table")),
            Err(message) => all.reject(key, message),
        }
    }
    registries
}

fn registry(mut table: Table<'_>, name: Option<Registry>, defaults: &RegistrySettings) -> RegistrySettings {
    let mut host = host(&mut table);
    host.ca_files.extend(defaults.host.ca_files.iter().cloned());
    let (username, path) = (table.get("username"), table.path("password_file"));
    together(&table, "username", "password_file");
    RegistrySettings {
        host,
        tuning: tuning(&mut table, defaults.tuning),
        login: username.zip(path).map(|(username, path)| PasswordFile { username, path }),
        share_private: share_private(&mut table, name),
        challenge_first: table.get("challenge_first").unwrap_or(false),
        mirrors: mirrors(&mut table).unwrap_or_else(|| defaults.mirrors.clone()),
    }
}

/// `true`, `false`, or a pattern.
struct Shared(Vec<RepositoryPattern>);

impl Value for Shared {
    fn parse(text: &str) -> Result<Self, String> {
        match bool::parse(text) {
            Ok(true) => Ok(Self(Repositories::all().patterns().to_vec())),
            Ok(false) => Ok(Self(Vec::new())),
            Err(problem) if !text.contains(['/', '.']) => {
                Err(format!("{problem}, nor a pattern like registry.example/team/*"))
            }
            Err(_) => RepositoryPattern::parse(text).map(|pattern| Self(vec![pattern])),
        }
    }
}

fn share_private(table: &mut Table<'_>, registry: Option<Registry>) -> Repositories {
    let listed = table.list("share_private").unwrap_or_default();
    let patterns: Vec<RepositoryPattern> = listed.into_iter().flat_map(|Shared(patterns)| patterns).collect();
    for pattern in &patterns {
        if let Some(registry) = registry.as_ref().filter(|registry| !pattern.matches_host(registry)) {
            table.reject("share_private", format_args!("{pattern} names no repository of {registry}"));
        }
    }
    patterns.into()
}

fn mirrors(table: &mut Table<'_>) -> Option<Vec<MirrorSettings>> {
    let mirror = |mut table: Table<'_>| {
        if !table.has("url") {
            table.reject("url", "a mirror needs one");
        }
        MirrorSettings {
            host: host(&mut table),
            ns: table.get("ns").unwrap_or(true),
            resolve: table.get("resolve").unwrap_or(false),
            timeout: table.get("timeout").map(|Timeout(timeout)| timeout),
        }
    };
    let mirrors = table.tables("mirror").into_iter().map(mirror).collect();
    table.has("mirror").then_some(mirrors)
}

fn host(table: &mut Table<'_>) -> Host {
    let (cert, key) = (table.path("client_cert"), table.path("client_key"));
    if key.is_some() {
        together(table, "client_cert", "client_key");
    }
    Host {
        url: table.get("url"),
        ca_files: table.paths("ca_files").unwrap_or_default(),
        skip_verify: table.get("skip_verify").unwrap_or(false),
        client_cert: cert.map(|cert| (cert.clone(), key.unwrap_or(cert))),
        headers: headers(table.table("headers")),
    }
}

fn headers(mut table: Table<'_>) -> HeaderMap {
    let mut headers = HeaderMap::new();
    for key in table.keys() {
        let values: Vec<HeaderValue> = table.list(key).unwrap_or_default();
        match HeaderName::try_from(key) {
            Ok(name) => headers.extend(values.into_iter().map(|value| (name.clone(), value))),
            Err(_) => table.reject(key, "this is not a header's name"),
        }
    }
    headers
}

fn credentials(mut table: Table<'_>) -> CredentialSettings {
    together(&table, "provider_config", "provider_bin_dir");
    CredentialSettings {
        docker_configs: table.paths("docker_configs").unwrap_or_default(),
        providers: table.path("provider_config").zip(table.path("provider_bin_dir")),
    }
}

fn together(table: &Table<'_>, one: &str, other: &str) {
    for (given, missing) in [(one, other), (other, one)] {
        if table.has(given) && !table.has(missing) {
            table.reject(given, format_args!("this needs {missing} as well"));
        }
    }
}

// Neither message repeats the text, which may hold a secret.

impl Value for BaseUrl {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.parse()?)
    }
}

impl Value for HeaderValue {
    fn parse(text: &str) -> Result<Self, String> {
        let mut value =
            Self::from_str(text).map_err(|_| "a header's value cannot hold control characters")?;
        value.set_sensitive(true);
        Ok(value)
    }
}
