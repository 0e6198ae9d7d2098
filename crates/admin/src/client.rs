//! The client. Each call has a deadline and a connection of its own, so it reaches whichever proxy is current.

mod history;
mod prefetch;
mod unpacking;

use std::{
    io,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use futures_util::future::BoxFuture;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use nearpull_oci::ImageRef;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
};
use tokio_util::task::AbortOnDropHandle;

pub use self::unpacking::Pulls;
use crate::{CachedImage, Status, route, socket_path, wire::*};

const DEADLINE: Duration = Duration::from_secs(10);
/// Listing reads every stored manifest.
const LIST_DEADLINE: Duration = Duration::from_secs(120);
const REMOVAL_DEADLINE: Duration = Duration::from_secs(600);
const PROBE_DEADLINE: Duration = Duration::from_secs(2);
const MAX_ANSWER: usize = 16 << 20;
/// For calls that wait for a registry, and behind the runtime's pulls.
const REGISTRY_DEADLINE: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no proxy answers at {address}: {cause}")]
    Connect { address: String, cause: io::Error },
    #[error("the proxy did not answer within {} s", .0.as_secs())]
    Timeout(Duration),
    #[error("the connection to the proxy broke: {0}")]
    Broken(String),
    #[error("the proxy's answer is not understood: {0}")]
    Protocol(String),
    #[error(transparent)]
    Failed(#[from] Failure),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Failed(failure) => failure,
            other => Self { kind: FailureKind::Unavailable, message: other.to_string() },
        }
    }
}

#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
}

impl Client {
    /// A client of the proxy that uses `cache_dir`. Connects to nothing yet.
    pub fn new(cache_dir: &Path) -> Self {
        Self { socket: socket_path(cache_dir) }
    }

    pub async fn hello(&self) -> Result<Hello, Error> {
        self.get(route::HELLO).await
    }

    pub async fn status(&self) -> Result<Status, Error> {
        self.get(route::STATUS).await
    }

    pub async fn images(&self) -> Result<Vec<CachedImage>, Error> {
        let call = async { self.send(Method::GET, route::IMAGES, Bytes::new()).await?.bytes().await };
        decode(&within(LIST_DEADLINE, call).await?)
    }

    pub async fn warm(&self, request: &WarmRequest) -> Result<Warming, Error> {
        let answer = within(DEADLINE, self.send(Method::POST, route::WARM, encode(request)?)).await?;
        Ok(Warming(Lines::new(answer)))
    }

    pub async fn pins(&self) -> Result<Vec<Pin>, Error> {
        self.get(route::PINS).await
    }

    pub async fn unpin(&self, image: &ImageRef, owner: Owner) -> Result<Unpinned, Error> {
        self.post(route::UNPIN, &UnpinRequest { image: image.clone(), owner }).await
    }

    pub async fn remove(&self, image: &ImageRef) -> Result<Removed, Error> {
        self.post(route::REMOVE, &RemoveRequest { image: image.clone() }).await
    }

    pub async fn remove_everywhere(&self, image: &ImageRef) -> Result<RemovedEverywhere, Error> {
        let body = encode(&RemoveRequest { image: image.clone() })?;
        let call = async { self.send(Method::POST, route::REMOVE_EVERYWHERE, body).await?.bytes().await };
        decode(&within(REMOVAL_DEADLINE, call).await?)
    }

    pub async fn set_members(&self, membership: &Membership) -> Result<(), Error> {
        self.put(route::MEMBERS, membership).await
    }

    pub async fn set_bypass(&self, on: bool) -> Result<(), Error> {
        self.put(route::BYPASS, &Bypass { on }).await
    }

    pub async fn report(&self, report: &AgentReport) -> Result<(), Error> {
        self.put(route::AGENT, report).await
    }

    async fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T, Error> {
        decode(&self.call(Method::GET, route, Bytes::new()).await?)
    }

    async fn post<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T, Error> {
        decode(&self.call(Method::POST, route, encode(body)?).await?)
    }

    async fn put(&self, route: &str, body: &impl Serialize) -> Result<(), Error> {
        self.call(Method::PUT, route, encode(body)?).await.map(drop)
    }

    async fn call(&self, method: Method, route: &str, body: Bytes) -> Result<Bytes, Error> {
        within(DEADLINE, async { self.send(method, route, body).await?.bytes().await }).await
    }

    async fn connect(&self) -> Result<UnixStream, Error> {
        let stream = UnixStream::connect(&self.socket).await;
        stream.map_err(|cause| Error::Connect { address: self.socket.display().to_string(), cause })
    }

    fn send<'a>(
        &'a self,
        method: Method,
        route: &'a str,
        body: Bytes,
    ) -> BoxFuture<'a, Result<Answer, Error>> {
        Box::pin(async move {
            let answer = exchange(self.connect().await?, method, route, body).await?;
            let status = answer.response.status();
            if status.is_success() {
                return Ok(answer);
            }
            let failure = decode(&answer.bytes().await?);
            Err(failure.map_or_else(|_| Error::Protocol(format!("{status} from {route}")), Error::Failed))
        })
    }
}

/// Checks that the listener at `address` really answers, as the runtime would find it.
pub async fn probe(address: SocketAddr) -> Result<(), Error> {
    within(PROBE_DEADLINE, async {
        let stream = TcpStream::connect(address)
            .await
            .map_err(|cause| Error::Connect { address: address.to_string(), cause })?;
        match exchange(stream, Method::GET, "/readyz", Bytes::new()).await?.response.status() {
            StatusCode::OK => Ok(()),
            status => Err(Error::Protocol(format!("{status} from http://{address}/readyz"))),
        }
    })
    .await
}

/// A running warm. Dropping it hangs up.
pub struct Warming(Lines);

impl Warming {
    /// Follows the warm to its end. It may take any time, but a proxy that falls silent is an error.
    pub async fn finish(mut self, mut on_progress: impl FnMut(Progress)) -> Result<Warmed, Error> {
        loop {
            match decode(&within(DEADLINE, self.0.next()).await?)? {
                WarmEvent::Progress(progress) => on_progress(progress),
                WarmEvent::Done(warmed) => return Ok(warmed),
                WarmEvent::Failed(failure) => return Err(failure.into()),
            }
        }
    }
}

/// An answer that comes a line at a time.
struct Lines {
    answer: Answer,
    buffer: BytesMut,
}

impl Lines {
    fn new(answer: Answer) -> Self {
        Self { answer, buffer: BytesMut::new() }
    }

    async fn next(&mut self) -> Result<BytesMut, Error> {
        loop {
            if let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                return Ok(self.buffer.split_to(end + 1));
            }
            if self.buffer.len() > MAX_ANSWER {
                return Err(Error::Protocol("an endless line".into()));
            }
            let frame = self.answer.response.frame().await;
            let frame = frame.ok_or_else(|| broken("its answer ended early"))?.map_err(broken)?;
            self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
    }
}

struct Answer {
    response: Response<Incoming>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl Answer {
    async fn bytes(mut self) -> Result<Bytes, Error> {
        Ok(Limited::new(self.response.body_mut(), MAX_ANSWER).collect().await.map_err(broken)?.to_bytes())
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    method: Method,
    path: &str,
    body: Bytes,
) -> Result<Answer, Error> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(header::HOST, "localhost")
        .header(header::CONTENT_TYPE, "application/json")
        .body(Full::new(body))
        .map_err(broken)?;
    Ok(Answer { response: sender.send_request(request).await.map_err(broken)?, _connection })
}

async fn within<T>(deadline: Duration, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    tokio::time::timeout(deadline, call).await.map_err(|_| Error::Timeout(deadline))?
}

fn encode(body: &impl Serialize) -> Result<Bytes, Error> {
    serde_json::to_vec(body).map(Bytes::from).map_err(|error| Error::Protocol(error.to_string()))
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(body).map_err(|error| Error::Protocol(error.to_string()))
}

fn broken(cause: impl ToString) -> Error {
    Error::Broken(cause.to_string())
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::UnixListener,
    };

    use super::*;

    /// Warms an image from a proxy that sends `parts` one by one and hangs up.
    async fn warm_from(parts: &[&str]) -> (Vec<u64>, Result<Warmed, Error>) {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir(dir.path().join("run")).unwrap();
        let listener = UnixListener::bind(socket_path(dir.path())).unwrap();
        let proxy = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            while stream.read_u8().await.unwrap() != b'}' {}
            for part in parts {
                stream.write_all(part.as_bytes()).await.unwrap();
                tokio::task::yield_now().await;
            }
        };
        let mut seen = Vec::new();
        let request =
            WarmRequest { image: "registry.test/app:1".parse().unwrap(), platform: None, pin: None };
        let client = async {
            Client::new(dir.path()).warm(&request).await?.finish(|progress| seen.push(progress.bytes)).await
        };
        let (result, ()) = tokio::join!(client, proxy);
        (seen, result)
    }

    #[tokio::test]
    async fn events_are_read_across_frames_and_unknown_kinds_are_transient() {
        let (seen, result) = warm_from(&[
            "HTTP/1.1 200 OK\r\n\r\n{\"event\":\"progress\",\"by",
            "tes\":1,\"total\":9,\"later\":0}\n{\"event\":\"progress\",\"bytes\":5,\"total\":9}\n",
            "{\"event\":\"failed\",\"kind\":\"later\",\"message\":\"why\"}\n",
        ])
        .await;
        assert_eq!(seen, [1, 5]);
        let failure = Failure::from(result.unwrap_err());
        assert_eq!(failure, Failure { kind: FailureKind::Unavailable, message: "why".into() });
    }

    #[tokio::test]
    async fn a_warm_that_ends_without_a_verdict_is_an_error() {
        let (_, result) =
            warm_from(&["HTTP/1.1 200 OK\r\n\r\n{\"event\":\"progress\",\"bytes\":9,\"total\":9}\n"]).await;
        assert!(matches!(result, Err(Error::Broken(_))), "{result:?}");
    }

    #[tokio::test]
    async fn a_port_that_accepts_and_stays_silent_fails_the_probe() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let result = probe(silent.local_addr().unwrap()).await;
        assert!(matches!(result, Err(Error::Timeout(_))), "{result:?}");
    }
}
