//! The guard's port for the `--cluster` commands.

use std::{collections::VecDeque, convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header, request::Parts};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::{ServerConfig, crypto::aws_lc_rs::default_provider, pki_types::PrivatePkcs8KeyDer};
use serde::Serialize;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    answers::{Answers, now},
    collector,
    nodes::Nodes,
    report::{LONGEST_TIMEOUT, QUERY_HEADER, Query, TOKEN_HEADER, route},
    token::{Refusal, Verifier},
};
use crate::{Cluster, ObjectName};

/// Anyone can connect. When this many later connections have come, one that has shown no token yet is closed.
const ANONYMOUS_CONNECTIONS: usize = 256;
/// How many commands are answered at a time, and how many more may wait.
const ANSWERING: usize = 4;
const WAITING: usize = 60;
const GREETING: Duration = Duration::from_secs(10);
const LONGEST_CONNECTION: Duration = Duration::from_secs(300);
const HEADER_LIMIT: usize = 64 << 10;
const RETRY: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub struct Settings {
    pub listen: SocketAddr,
    /// The service account whose tokens are accepted.
    pub account: ObjectName,
    /// The Secret with the peers' certificate. Without it the nodes cannot be asked.
    pub peer_secret: Option<ObjectName>,
    pub peer_port: u16,
    /// The ConfigMap that keeps the totals of nodes that are gone. Without it they are kept in memory.
    pub totals: Option<ObjectName>,
}

struct Gateway {
    answers: Answers,
    verifier: Verifier,
    admitted: Semaphore,
    answering: Semaphore,
}

/// It never fails, since the guard's other duties matter more.
pub async fn serve(cluster: Cluster, settings: Settings) -> Infallible {
    let gateway = Arc::new(Gateway {
        answers: Answers::new(Nodes::new(cluster.clone(), settings.peer_secret, settings.peer_port)),
        verifier: Verifier::new(cluster.clone(), &settings.account),
        admitted: Semaphore::new(ANSWERING + WAITING),
        answering: Semaphore::new(ANSWERING),
    });
    tokio::select! {
        never = gateway.answers.nodes.watch() => never,
        never = collector::run(&cluster, &gateway.answers, settings.totals.as_ref()) => never,
        never = accept(&gateway, settings.listen) => never,
    }
}

async fn accept(gateway: &Arc<Gateway>, address: SocketAddr) -> Infallible {
    let (listener, tls) = listen(address).await;
    let mut latest = VecDeque::<CancellationToken>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        if latest.len() >= ANONYMOUS_CONNECTIONS {
            latest.drain(..1).for_each(|oldest| oldest.cancel());
        }
        let crowded_out = CancellationToken::new();
        latest.push_back(crowded_out.clone());
        tokio::spawn(timeout(
            LONGEST_CONNECTION,
            converse(gateway.clone(), tls.clone(), stream, crowded_out),
        ));
    }
}

/// During an upgrade the old guard may hold the port on the same node, and answers until it exits.
async fn listen(address: SocketAddr) -> (TcpListener, TlsAcceptor) {
    let mut has_complained = false;
    loop {
        let bound = TcpListener::bind(address).await.map_err(|error| error.to_string());
        match bound.and_then(|listener| Ok((listener, self_signed().map_err(|error| error.to_string())?))) {
            Ok(listening) => {
                info!(%address, "serving the cluster view");
                return listening;
            }
            Err(error) if !has_complained => warn!(%address, "cannot serve the cluster view yet: {error}"),
            Err(_) => {}
        }
        has_complained = true;
        sleep(RETRY).await;
    }
}

/// The API server's proxy encrypts, but checks no certificate, so any will do.
fn self_signed() -> Result<TlsAcceptor, Box<dyn std::error::Error>> {
    let made = rcgen::generate_simple_self_signed(["nearpull-view".to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], key.into())?;
    Ok(Arc::new(config).into())
}

async fn converse(
    gateway: Arc<Gateway>,
    tls: TlsAcceptor,
    stream: TcpStream,
    crowded_out: CancellationToken,
) {
    let _ = stream.set_nodelay(true);
    let trusted = CancellationToken::new();
    let service = service_fn(|request: Request<Incoming>| {
        let (gateway, trusted) = (gateway.clone(), trusted.clone());
        async move { Ok::<_, Infallible>(gateway.respond(request.into_parts().0, &trusted).await) }
    });
    let connection = async {
        let Ok(Ok(stream)) = timeout(GREETING, tls.accept(stream)).await else { return };
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(GREETING)
            .max_buf_size(HEADER_LIMIT)
            .keep_alive(false);
        let connection = http.serve_connection(TokioIo::new(stream), service);
        let _ = connection.await;
    };
    let must_go = async {
        crowded_out.cancelled().await;
        if trusted.is_cancelled() {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        () = connection => {}
        () = must_go => {}
    }
}

type Failure = (StatusCode, String);

impl Gateway {
    async fn respond(&self, request: Parts, trusted: &CancellationToken) -> Response<Full<Bytes>> {
        let outcome = match self.authenticate(&request).await {
            Ok(()) => {
                trusted.cancel();
                self.answer(&request).await
            }
            Err(failure) => Err(failure),
        };
        let (status, content_type, body) = match outcome {
            Ok(json) => (StatusCode::OK, "application/json", json),
            Err((status, text)) => (status, "text/plain; charset=utf-8", text + "\n"),
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
        response
    }

    async fn authenticate(&self, request: &Parts) -> Result<(), Failure> {
        let token = request.headers.get(TOKEN_HEADER).and_then(|token| token.to_str().ok());
        let token =
            token.ok_or((StatusCode::UNAUTHORIZED, "this needs a token of the viewer's role".into()))?;
        self.verifier.check(token, now()).await.map_err(|refusal| match refusal {
            Refusal::NoKeys(_) => (StatusCode::INTERNAL_SERVER_ERROR, refusal.to_string()),
            _ => (StatusCode::UNAUTHORIZED, refusal.to_string()),
        })
    }

    async fn answer(&self, request: &Parts) -> Result<String, Failure> {
        let query = request.headers.get(QUERY_HEADER).map_or(&[][..], HeaderValue::as_bytes);
        let Query { timeout_ms, filter } = serde_json::from_slice(query)
            .map_err(|error| (StatusCode::BAD_REQUEST, format!("the header {QUERY_HEADER}: {error}")))?;
        let time_limit = Duration::from_millis(timeout_ms).min(LONGEST_TIMEOUT);
        let busy = |_| (StatusCode::TOO_MANY_REQUESTS, "the guard is busy with other commands".into());
        let _admitted = self.admitted.try_acquire().map_err(busy)?;
        let _turn = self.answering.acquire().await;
        match (&request.method, request.uri.path()) {
            (&Method::GET, route::STATUS) => encode(self.answers.status(time_limit).await),
            (&Method::GET, route::DOCTOR) => encode(self.answers.doctor(time_limit).await),
            (&Method::GET, route::IMAGES) => encode(self.answers.images(time_limit, filter.image).await),
            (&Method::GET, route::PULLS) => encode(self.answers.pulls(time_limit, filter).await),
            _ => Err((StatusCode::NOT_FOUND, "the guard is too old for this command".into())),
        }
    }
}

fn encode(answer: Result<impl Serialize, String>) -> Result<String, Failure> {
    let json = answer.and_then(|answer| serde_json::to_string(&answer).map_err(|error| error.to_string()));
    json.map_err(|problem| (StatusCode::INTERNAL_SERVER_ERROR, problem))
}
