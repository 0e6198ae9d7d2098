use std::{ffi::OsString, path::PathBuf, thread};

use anyhow::Context;
use nearpull_bucket::Bucket;
use nearpull_images::Images;
use nearpull_peers::Peers;
use nearpull_server::{Listeners, Role};
use nearpull_store::Store;
use nearpull_upstream::Upstreams;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::pod;
use crate::{
    commands::config_args::ConfigArgs,
    config::{Addresses, Config, flag},
    logging,
};

/// More would only add memory: the work is system calls, and hashing has threads of its own.
const MOST_WORKERS: usize = 8;

/// Serve pulls
#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten)]
    config: ConfigArgs,
    /// Listen here for the runtime; may be repeated [default: 127.0.0.1:7439 and [::1]:7439] [env: NEARPULL_LISTEN]
    #[arg(long, value_name = "ADDR", value_parser = flag::<Addresses>)]
    listen: Vec<Addresses>,
    /// Before listening, wait for this file, which `agent --prepared` makes
    #[arg(long, value_name = "FILE")]
    wait_for: Option<PathBuf>,
}

impl Serve {
    pub fn run(self) -> anyhow::Result<()> {
        let config = self.config.load()?;
        self.wait_for.as_deref().map(pod::wait_until_prepared).transpose()?;
        let config = config.follow_runtime();
        let for_runtime =
            if self.listen.is_empty() { &config.listen } else { &Addresses::flatten(&self.listen) };
        let wanted =
            for_runtime.iter().map(|address| (Role::Node, *address)).chain(config.proxy.listeners.clone());
        let wanted = wanted.chain(config.peers.as_ref().map(|peers| (Role::Peers, peers.address)));
        let listeners = Listeners::bind(&wanted.collect::<Vec<_>>(), &config.cache_dir)?;

        use_one_heap();
        let _log = logging::start(config.log);
        let descriptors = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors });
        let workers = thread::available_parallelism().map_or(1, usize::from).clamp(2, MOST_WORKERS);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
        let outcome = runtime.block_on(serve(listeners, config, self.config.flags()));
        // A stalled disk or name lookup must not keep the process from ending.
        runtime.shutdown_background();
        outcome
    }
}

/// glibc gives each thread a heap, and each keeps the most that it ever held. With one for all, 256 cold clients
/// take a sixth less memory, and hits are no slower.
fn use_one_heap() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "mallopt has no safe form")]
    // SAFETY: it only sets a number, and no other thread is running yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

async fn serve(listeners: Listeners, config: Config, config_flags: Vec<OsString>) -> anyhow::Result<()> {
    let Config { cache_dir, default_registry, proxy, mut upstream, peers, bucket, runtime, .. } = config;
    upstream.own = listeners.addresses().into_iter().map(|(_, address)| address).collect();
    let store = Store::open(nearpull_store::Settings {
        dir: cache_dir.clone(),
        max_size: proxy.max_size,
        min_free: proxy.min_free,
        kept: proxy.policy.keep.images.clone(),
    })?;
    let bound = listeners.addresses().into_iter().find(|(role, _)| *role == Role::Peers);
    let peers = peers
        .zip(bound)
        .map(|(peers, (_, address))| Peers::new(nearpull_peers::Settings { address, ..peers }));
    let images = Images::new(proxy.policy, store, Upstreams::new(upstream), peers, bucket.map(Bucket::new));
    let settings = nearpull_server::Settings {
        commit: env!("NEARPULL_COMMIT"),
        cache_dir,
        config_flags,
        default_registry,
        direct: runtime.direct,
        connections: proxy.connections,
        idle_timeout: proxy.idle_timeout,
        shutdown_grace: proxy.shutdown_grace,
        watchdog: proxy.watchdog,
        pods: proxy.pods,
        peer_bandwidth: proxy.peer_bandwidth,
    };
    Ok(nearpull_server::serve(listeners, settings, images).await?)
}

/// Succeed if this container's proxy is serving, for a liveness probe
#[derive(clap::Args)]
pub struct Probe {
    #[command(flatten)]
    config: ConfigArgs,
}

impl Probe {
    pub fn run(self) -> anyhow::Result<()> {
        nearpull_server::probe(&self.config.load()?.cache_dir)
            .context("no proxy in this container is serving")
    }
}
