//! A pull with the persistent connections, retries and resumes of a container runtime.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::pull::{LAYERS_AT_ONCE, call_to};
use crate::{Blob, Call, Client, Connection, Image, PATIENCE, Response, in_parallel};

/// Whose requests and retries a pull imitates. Neither falls back to another host here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    /// Resolves the tag by HEAD. After a 408 or 429 it tries again at once, six times in all.
    Containerd,
    /// containers/image, which podman and skopeo share. Resolves the tag by GET. After a 429 it waits for
    /// `Retry-After`, or else for 2 s and then twice as long each time, and tries five times in all.
    Crio,
}

/// How often a body that was cut is resumed without bringing a byte.
const FRUITLESS_RESUMES: usize = 3;

pub struct Pull<'a> {
    client: &'a Client,
    runtime: Runtime,
    image: &'a Image,
    layers: Vec<&'a Blob>,
    deadline: Instant,
    /// The answer to the last challenge.
    authorization: Mutex<Option<String>>,
    idle: Mutex<Vec<(SocketAddr, Connection)>>,
}

impl Client {
    pub fn pull_like<'a>(&'a self, runtime: Runtime, image: &'a Image) -> Pull<'a> {
        Pull {
            client: self,
            runtime,
            image,
            layers: image.layers.iter().collect(),
            deadline: Instant::now() + PATIENCE,
            authorization: Mutex::default(),
            idle: Mutex::default(),
        }
    }
}

impl Pull<'_> {
    /// Fetches the layers at these positions, as a runtime does that has the others.
    pub fn only(self, positions: &[usize]) -> Self {
        Self { layers: positions.iter().map(|&position| &self.image.layers[position]).collect(), ..self }
    }

    /// Closes its connections and fails with `TimedOut` if it has not finished by then.
    pub fn leaving_after(self, time: Duration) -> Self {
        Self { deadline: Instant::now() + time, ..self }
    }

    /// Fails unless every byte is the image's.
    pub fn run(self, reference: &str) -> io::Result<()> {
        let (client, image) = (self.client, self.image);
        let root = match self.runtime {
            Runtime::Containerd => self.resolve(reference).map(|()| image.digest())?,
            Runtime::Crio => reference,
        };
        self.fetch(&client.manifest(root), &image.root().content)?;
        if image.index.is_some() {
            self.fetch(&client.manifest(image.manifest.digest()), &image.manifest.content)?;
        }
        self.fetch(&client.blob(&image.config), &image.config)?;
        let next = AtomicUsize::new(0);
        let workers = in_parallel(LAYERS_AT_ONCE, |_| {
            while let Some(layer) = self.layers.get(next.fetch_add(1, Ordering::Relaxed)) {
                let skip_the_rest = |_: &io::Error| next.store(self.layers.len(), Ordering::Relaxed);
                self.fetch(&client.blob(layer), layer).inspect_err(skip_the_rest)?;
            }
            Ok(())
        });
        workers.into_iter().collect()
    }

    fn resolve(&self, reference: &str) -> io::Result<()> {
        let (address, response) = self.retrying("HEAD", &self.client.manifest(reference))?;
        let (status, digest) = (response.status, response.headers.get("docker-content-digest"));
        if (status, digest) != (200, Some(self.image.digest())) {
            return Err(io::Error::other(format!("{reference} resolved to {status} {digest:?}")));
        }
        self.recycle(address, response);
        Ok(())
    }

    /// Downloads `content`, resuming with a range wherever its body is cut.
    fn fetch(&self, call: &Call, content: &Blob) -> io::Result<()> {
        let (mut offset, mut fruitless) = (0, 0);
        loop {
            let call = if offset == 0 { call.clone() } else { call.clone().range(&format!("{offset}-")) };
            let (address, mut response) = self.retrying("GET", &call)?;
            let start = match response.status {
                200 => 0,
                206 => offset,
                status => return Err(io::Error::other(format!("status {status} for {content:?}"))),
            };
            let Err(error) = response.verify_part(content, start..content.size()) else {
                self.recycle(address, response);
                return Ok(());
            };
            fruitless = if start + response.received > offset { 0 } else { fruitless + 1 };
            offset = offset.max(start + response.received);
            let was_cut = matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset);
            if !was_cut || fruitless > FRUITLESS_RESUMES {
                return Err(error);
            }
        }
    }

    fn retrying(&self, method: &str, call: &Call) -> io::Result<(SocketAddr, Response)> {
        let mut tries = 0;
        loop {
            let (address, response) = self.following(method, call)?;
            tries += 1;
            let wait = match (self.runtime, response.status) {
                (Runtime::Containerd, 408 | 429) if tries < 6 => 0,
                (Runtime::Crio, 429) if tries < 5 => {
                    let asked = response.headers.get("retry-after").and_then(|seconds| seconds.parse().ok());
                    asked.unwrap_or(1 << tries).min(60)
                }
                _ => return Ok((address, response)),
            };
            self.recycle(address, response);
            let left = self.deadline.saturating_duration_since(Instant::now());
            thread::sleep(Duration::from_secs(wait).min(left));
        }
    }

    /// Follows one challenge, then one redirect.
    fn following(&self, method: &str, call: &Call) -> io::Result<(SocketAddr, Response)> {
        let authorized = || match &*self.authorization.lock() {
            Some(authorization) => call.clone().header("authorization", authorization),
            None => call.clone(),
        };
        let mut response = self.send(method, &authorized())?;
        if let (401, Some(challenge)) = (response.status, response.headers.get("www-authenticate")) {
            let authorization = self.client.answer(challenge)?;
            *self.authorization.lock() = Some(authorization);
            self.recycle(call.address, response);
            response = self.send(method, &authorized())?;
        }
        let (302 | 307, Some(location)) = (response.status, response.headers.get("location")) else {
            return Ok((call.address, response));
        };
        let mut target = call_to(location)?;
        call.headers.get("range").into_iter().for_each(|range| target.headers.set("range", range));
        self.recycle(call.address, response);
        Ok((target.address, self.send(method, &target)?))
    }

    /// Like Go's HTTP client, it repeats a request that failed on a connection that had been used before.
    fn send(&self, method: &str, call: &Call) -> io::Result<Response> {
        while let Some(connection) = self.take_idle(call.address) {
            if let Ok(response) = connection.send(method, call) {
                return Ok(response);
            }
        }
        if Instant::now() >= self.deadline {
            return Err(ErrorKind::TimedOut.into());
        }
        Connection::open(call.address)?.until(self.deadline).send(method, call)
    }

    fn take_idle(&self, address: SocketAddr) -> Option<Connection> {
        let mut idle = self.idle.lock();
        let position = idle.iter().rposition(|(to, _)| *to == address && Instant::now() < self.deadline)?;
        Some(idle.remove(position).1)
    }

    fn recycle(&self, address: SocketAddr, response: Response) {
        if let Ok(connection) = response.finish() {
            self.idle.lock().push((address, connection));
        }
    }
}
