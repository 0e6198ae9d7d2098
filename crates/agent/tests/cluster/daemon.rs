//! A scripted daemon. An image's repository says how its warm goes.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    path::Path,
    sync::Arc,
};

use bytes::Bytes;
use futures_util::stream;
use http::Request;
use hyper::body::Incoming;
use nearpull_admin::*;
use nearpull_oci::{Digest, ImageRef, Platform};
use parking_lot::{Mutex, MutexGuard};
use serde_json::from_value;
use tokio::net::{TcpListener, UnixListener};

use crate::serve::{Reply, read_json, reply, serve, streamed};

#[derive(Default)]
pub struct State {
    pub hello: Hello,
    /// The port accepts connections and says nothing.
    pub silent: bool,
    pub probes: usize,
    pub pins: BTreeSet<(ImageRef, Owner)>,
    pub evicted: Vec<ImageRef>,
    pub membership: Option<Membership>,
    pub warms: BTreeMap<String, usize>,
    /// Every image warms, whatever its name.
    pub is_fixed: bool,
}

#[derive(Clone)]
pub struct Daemon {
    state: Arc<Mutex<State>>,
    pub address: SocketAddr,
}

impl Daemon {
    pub async fn start(cache_dir: &Path) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let daemon = Self { state: Arc::default(), address: port.local_addr().unwrap() };
        daemon.state().hello =
            Hello { instance: "1".into(), listen: vec![daemon.address], ..Hello::default() };
        std::fs::create_dir_all(cache_dir.join("run")).unwrap();
        let (on_port, on_socket) = (daemon.clone(), daemon.clone());
        serve(move |cx| port.poll_accept(cx), move |_| on_port.clone().probe());
        let socket = UnixListener::bind(socket_path(cache_dir)).unwrap();
        serve(move |cx| socket.poll_accept(cx), move |request| on_socket.clone().answer(request));
        daemon
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// The repositories and tags that the agent has pinned.
    pub fn pinned(&self) -> Vec<String> {
        self.state().pins.iter().filter(|pin| pin.1 == Owner::Agent).map(|pin| short(&pin.0)).collect()
    }

    pub fn warms(&self, image: &str) -> usize {
        self.state().warms.get(image).copied().unwrap_or_default()
    }

    async fn probe(self) -> Reply {
        self.state().probes += 1;
        if self.state().silent {
            std::future::pending::<()>().await;
        }
        reply(200, &())
    }

    async fn answer(self, request: Request<Incoming>) -> Reply {
        let (head, body) = request.into_parts();
        let body = read_json(body).await;
        let mut state = self.state();
        match head.uri.path() {
            route::HELLO => return reply(200, &state.hello),
            route::STATUS => {
                let disk = Disk { incomplete_pins: state.evicted.clone(), ..Disk::default() };
                return reply(200, &Status { disk, ..Status::default() });
            }
            route::RUNTIME_PULLS => return reply(200, &[(); 0]),
            route::WARM => return state.warm(from_value(body).unwrap()),
            route::PINS => return reply(200, &state.pins.iter().cloned().map(pin).collect::<Vec<_>>()),
            route::UNPIN => {
                let UnpinRequest { image, owner } = from_value(body).unwrap();
                return reply(200, &Unpinned { found: state.pins.remove(&(image, owner)) });
            }
            route::MEMBERS => state.membership = from_value(body).unwrap(),
            route::BYPASS => state.hello.bypass = from_value::<Bypass>(body).unwrap().on,
            route::AGENT => state.hello.agent = from_value(body).unwrap(),
            route::PREFETCH_RESOLVE => {
                return reply(503, &Failure { kind: FailureKind::NotFound, message: "no such tag".into() });
            }
            route::PREFETCHED => {}
            other => panic!("the agent has no business with {other}"),
        }
        reply(200, &())
    }
}

impl State {
    fn warm(&mut self, request: WarmRequest) -> Reply {
        let name = short(&request.image);
        *self.warms.entry(name.clone()).or_default() += 1;
        let fail = |kind| reply(200, &WarmEvent::Failed(Failure { kind, message: format!("{kind:?}") }));
        match name.split_once(':').unwrap().0 {
            "missing" if !self.is_fixed => fail(FailureKind::NotFound),
            "outage" if !self.is_fixed => fail(FailureKind::Unavailable),
            "hanging" if !self.is_fixed => endless(0),
            "endless" if !self.is_fixed => endless(1),
            repository => {
                self.pins.extend(request.pin.map(|owner| (request.image, owner)));
                let public = repository != "private";
                let warmed = Warmed { digest: Digest::sha256(b""), size: 1, public, anonymous: public };
                reply(200, &WarmEvent::Done(warmed))
            }
        }
    }
}

/// A warm that gains `step` bytes with every report and never ends.
fn endless(step: u64) -> Reply {
    streamed(stream::unfold(0, move |bytes| async move {
        tokio::time::sleep(PROGRESS_INTERVAL / 10).await;
        let event = serde_json::to_string(&WarmEvent::Progress(Progress { bytes, total: u64::MAX })).unwrap();
        Some((Ok(Bytes::from(event + "\n")), bytes + step))
    }))
}

fn pin((image, owner): (ImageRef, Owner)) -> Pin {
    Pin { image, owner, platform: Platform::host(), digest: Digest::sha256(b""), size: 1 }
}

fn short(image: &ImageRef) -> String {
    image.to_string().replace("registry.test/", "")
}
