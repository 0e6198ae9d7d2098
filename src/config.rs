//! The configuration: a TOML file, beaten by `NEARPULL_*` variables. `config/nearpull.toml` describes each key.

mod agent;
mod bucket;
mod peers;
mod prefetch;
mod proxy;
mod reader;
mod runtime;
mod source;
mod unpack;
mod upstream;
mod value;

use std::{
    env,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use nearpull_oci::Registry;
pub use proxy::Proxy;
pub use reader::Table;
pub use runtime::dialled;
pub use source::{ConfigErrors, Variables};
pub use value::{Addresses, Value, flag};

use crate::logging;

const PORT: u16 = 7439;

#[derive(Debug)]
pub struct Config {
    pub listen: Vec<SocketAddr>,
    pub default_registry: Registry,
    pub cache_dir: PathBuf,
    pub log: logging::Settings,
    pub proxy: Proxy,
    pub peers: Option<nearpull_peers::Settings>,
    pub bucket: Option<nearpull_bucket::Settings>,
    pub upstream: nearpull_upstream::Settings,
    pub agent: nearpull_agent::Policy,
    pub runtime: nearpull_node::Settings,
    pub unpack: Option<nearpull_agent::UnpackSettings>,
    pub prefetch: Option<nearpull_agent::PrefetchSettings>,
}

impl Config {
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigErrors> {
        let text = file.map(source::read_file).transpose()?.unwrap_or_default();
        Self::parse(file.unwrap_or(Path::new("")), &text, &|name| env::var(name).ok())
    }

    /// Has the proxy read the hosts directories that this node's containerd reads, unless others are configured.
    /// Without them it would go to the registry where the runtime goes to a mirror.
    pub fn follow_runtime(mut self) -> Self {
        let may_be_containerd = self.runtime.runtime != nearpull_node::Runtime::Crio;
        if may_be_containerd && self.upstream.hosts_dirs == upstream::HOSTS_DIRS.map(PathBuf::from) {
            self.upstream.hosts_dirs = nearpull_node::hosts_dirs(&self.runtime);
        }
        self
    }

    pub fn parse(file: &Path, text: &str, variables: Variables<'_>) -> Result<Self, ConfigErrors> {
        reader::read(file, text, variables, |top| {
            let mut cache = top.table("cache");
            let listen = listen(top);
            let upstream = upstream::read(top, variables);
            let mut peers = top.table("peers");
            let proxy = proxy::read(top, &mut cache, &mut peers);
            let (agent, runtime) =
                (agent::read(top.table("agent")), runtime::read(top.table("runtime"), &listen));
            Self {
                agent,
                unpack: unpack::read(top.table("unpack"), &runtime, proxy.shutdown_grace),
                runtime,
                prefetch: prefetch::read(top.table("prefetch")),
                proxy,
                peers: peers::read(peers, upstream.defaults.tuning),
                bucket: bucket::read(top.table("bucket"), &upstream.defaults),
                upstream,
                listen,
                default_registry: (top.variable("NEARPULL_DEFAULT_REGISTRY").or(top.get("default_registry")))
                    .unwrap_or_else(Registry::docker_hub),
                cache_dir: (cache.variable("NEARPULL_CACHE_DIR").or(cache.path("dir")))
                    .unwrap_or_else(default_cache_dir),
                log: log(top.table("log")),
            }
        })
    }
}

fn listen(top: &mut Table<'_>) -> Vec<SocketAddr> {
    let given = top.variable_list("NEARPULL_LISTEN").or(top.list("listen"));
    if top.is_empty_list("listen") {
        top.reject("listen", "give at least one address, or leave the key out");
    }
    Addresses::flatten(&given.unwrap_or_else(|| vec![Addresses::localhost(PORT)]))
}

impl Value for logging::Format {
    fn parse(text: &str) -> Result<Self, String> {
        match &*text.to_ascii_lowercase() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err(format!("{text:?} is not a log format: write text or json")),
        }
    }
}

fn log(mut table: Table<'_>) -> logging::Settings {
    logging::Settings {
        level: table.variable("NEARPULL_LOG").or(table.get("level")).unwrap_or(tracing::Level::INFO),
        format: table
            .variable("NEARPULL_LOG_FORMAT")
            .or(table.get("format"))
            .unwrap_or(logging::Format::Text),
    }
}

fn default_cache_dir() -> PathBuf {
    let xdg = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let own = xdg.or_else(|| Some(env::home_dir()?.join(".cache")));
    own.filter(|_| !rustix::process::geteuid().is_root())
        .unwrap_or_else(|| "/var/lib".into())
        .join("nearpull")
}

#[cfg(test)]
mod schema;
#[cfg(test)]
mod tests;
