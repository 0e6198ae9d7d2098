//! The proxy's life, from its listeners to its drain.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::{LocalBoxFuture, OptionFuture};
use nearpull_history::{History, LogLimiter};
use nearpull_images::Images;
use nearpull_oci::Naming;
use sd_notify::NotifyState;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, timeout, timeout_at},
};
use tracing::{info, warn};

use crate::{
    accept, admin, handover,
    hold::Holds,
    listener::{Listener, Role},
    listeners::Listeners,
    peer_uploads::PeerUploads,
    probe,
    run_dir::{self, Claim},
    state::{Settings, State},
    tls::LoopbackTls,
    watchdog::{self, Heartbeat},
};

/// For peers and for Prometheus, each.
const OTHER_CONNECTIONS: usize = 1024;
/// How long the start waits for the disk to show the off switch.
const FIRST_LOOK: Duration = Duration::from_millis(100);
/// How long the end waits for the disk. What is unsynced then is taken on by the next process.
const LAST_WRITES: Duration = Duration::from_secs(3);

/// Serves until SIGTERM or SIGINT, and then drains.
///
/// It is boxed so that the request path is compiled in this crate, with this crate's optimizations.
pub fn serve(
    listeners: Listeners,
    settings: Settings,
    images: Images,
) -> LocalBoxFuture<'static, io::Result<()>> {
    Box::pin(run(listeners, settings, images))
}

async fn run(listeners: Listeners, settings: Settings, images: Images) -> io::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // A write past a file size limit is to fail, not to kill.
    let _ignored = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
    let state = Arc::new(new_state(&listeners, settings, images));
    read_off_switch(&state).await;

    let mut loops = start_loops(&state, &listeners.0)?;
    watchdog::start(state.heartbeat.clone())?;
    loops.spawn(probe::answer(state.clone()));
    let history = state.history.clone();
    loops.spawn(async move { history.pulls.run().await });
    if let Some(peers) = state.cache.peers() {
        loops.spawn(peers.clone().run());
        let cache = state.cache.clone();
        loops.spawn(async move {
            if let Some(sharing) = cache.sharing() {
                sharing.keep_announcing().await;
            }
        });
    }
    if let Some(uploads) = state.images.uploads() {
        loops.spawn(uploads.clone().run());
    }
    let mut until_drain = JoinSet::new();
    until_drain.spawn(admin::serve(state.clone()));
    until_drain.spawn(offer(state.clone(), listeners.0));
    let cache_dir = state.settings.cache_dir.clone();
    let _in_use = tokio::task::spawn_blocking(move || run_dir::lock_in_use(&cache_dir));
    let _ = sd_notify::notify(&[NotifyState::Ready]);

    let mut told_to_stop = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    told_to_stop().await;
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    let deadline = Instant::now() + state.settings.shutdown_grace;
    let finish = async {
        // A held pull needs both the port and the admin socket. Released now, its runtime would start each layer from zero.
        let _ = timeout_at(deadline, state.holds.finish()).await;
        until_drain.shutdown().await;
        drain(&state, deadline).await;
    };
    tokio::select! { () = finish => {}
        () = told_to_stop() => warn!("told to stop again; not waiting"),
    }
    Ok(())
}

fn new_state(listeners: &Listeners, settings: Settings, images: Images) -> State {
    let cache = images.cache().clone();
    let (bound, upstream) = (listeners.addresses(), cache.upstreams().settings());
    let instance = format!("{:016x}", fastrand::u64(..));
    let history = Arc::new(History::new(cache.clone(), &instance));
    State {
        naming: Naming {
            default_registry: settings.default_registry.clone(),
            configured: upstream.registries.keys().cloned().collect(),
            own: upstream.own.clone(),
        },
        holds: Holds::new(cache.clone(), history.clone(), instance.clone()),
        offers: Default::default(),
        tls: LoopbackTls::new(settings.cache_dir.clone()),
        instance,
        heartbeat: Heartbeat::new(bound.len(), settings.watchdog),
        draining: Default::default(),
        connections: Default::default(),
        bypass: Default::default(),
        last_request: Default::default(),
        agent: Default::default(),
        peer_uploads: PeerUploads::new(settings.peer_bandwidth, cache.bandwidth()),
        hit_log: LogLimiter::new(200, Duration::from_secs(5)),
        failure_log: LogLimiter::new(10, Duration::from_secs(60)),
        bound,
        settings,
        cache,
        images,
        history,
    }
}

async fn read_off_switch(state: &Arc<State>) {
    let state = state.clone();
    let look =
        move || state.bypass.fetch_or(admin::bypass_marker(&state.settings.cache_dir).exists(), Relaxed);
    let _ = timeout(FIRST_LOOK, tokio::task::spawn_blocking(look)).await;
}

fn start_loops(state: &Arc<State>, listeners: &[Listener]) -> io::Result<JoinSet<()>> {
    let mut loops = JoinSet::new();
    let of_node = Arc::new(Semaphore::new(state.settings.connections));
    for (index, Listener { role, address, socket, origin, .. }) in listeners.iter().enumerate() {
        let places = match role {
            Role::Node => of_node.clone(),
            Role::Pods => Arc::new(Semaphore::new(state.settings.pods.connections)),
            _ => Arc::new(Semaphore::new(OTHER_CONNECTIONS)),
        };
        loops.spawn(accept::run(
            state.clone(),
            index,
            *role,
            TcpListener::from_std(socket.try_clone()?)?,
            places,
        ));
        info!(%address, role = %format!("{role:?}").to_lowercase(), origin, "listening");
    }
    Ok(loops)
}

async fn offer(state: Arc<State>, listeners: Vec<Listener>) {
    let mut socket = Claim::new(&state.settings.cache_dir, &state.instance, handover::SOCKET).await;
    loop {
        // Most who connect only look whether anyone is here, and have left by now.
        let _ = handover::send(socket.accept().await, &listeners);
    }
}

async fn drain(state: &State, deadline: Instant) {
    info!(connections = state.connections.len(), "draining");
    state.draining.cancel();
    state.connections.close();
    if timeout_at(deadline, state.connections.wait()).await.is_err() {
        warn!(
            connections = state.connections.len(),
            "the grace period is over; their clients will resume elsewhere"
        );
    }
    let uploads = state.images.uploads();
    OptionFuture::from(uploads.map(|uploads| uploads.finish(deadline))).await;
    let abandon = OptionFuture::from(uploads.map(|uploads| uploads.abandon()));
    let last_writes = async { tokio::join!(state.cache.settle(), state.history.pulls.finish(), abandon) };
    let _ = timeout(LAST_WRITES, last_writes).await;
}
