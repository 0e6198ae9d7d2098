//! One client connection, from its first request to its FIN.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{HeaderValue, Request, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use nearpull_cache::Origin;
use nearpull_history::Process;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{
    body::{Response, TEXT, respond, whole},
    listener::Role,
    login, pull,
    socket::{Files, WriteTimeout, ZeroCopy},
    state::State,
    tls,
};

/// Several times the longest token that a registry issues.
const HEADER_LIMIT: usize = 64 << 10;
/// While draining, how long a connection that was just accepted may take over its first request.
const FIRST_REQUEST: Duration = Duration::from_secs(1);
const LINGER: Duration = Duration::from_secs(2);

pub async fn serve(state: Arc<State>, role: Role, mut stream: TcpStream, client: SocketAddr) {
    let _ = stream.set_nodelay(true);
    let is_draining = async {
        state.draining.cancelled().await;
        sleep(FIRST_REQUEST).await;
    };
    let wants_tls = tokio::select! {
        biased;
        first = timeout(state.settings.idle_timeout, tls::is_wanted(&stream)) => first.ok(),
        () = is_draining => None,
    };
    match wants_tls {
        Some(true) if role == Role::Node => {
            let secure = async {
                if let Some(tls) = state.tls.accept(&mut stream).await {
                    speak_http(&state, tls, |request| route(&state, role, client, None, request)).await;
                }
            };
            Box::pin(secure).await;
        }
        Some(_) => {
            let files = Files::default();
            let socket = ZeroCopy { stream: &mut stream, files: files.clone() };
            speak_http(&state, socket, |request| route(&state, role, client, Some(files.clone()), request))
                .await;
        }
        None => {}
    }
    close(stream).await;
}

/// Closing a socket with unread input sends RST and drops what is still queued, so the input is read first.
pub async fn close(mut stream: TcpStream) {
    let _ = stream.shutdown().await;
    if matches!(rustix::io::ioctl_fionread(&stream), Ok(1..)) {
        let _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
    }
}

/// Answers requests until the client leaves, idles, or the server drains.
pub async fn speak_http<F>(
    state: &State,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    answer: impl Fn(Request<Incoming>) -> F,
) where
    F: Future<Output = Response>,
{
    // Looking at a token locks it, so each connection has its own.
    let (asked, draining) = (Notify::new(), state.draining.child_token());
    let service = service_fn(|request| {
        asked.notify_one();
        let response = answer(request);
        async {
            let mut response = response.await;
            if draining.is_cancelled() {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        }
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(state.settings.idle_timeout)
        .max_header_size(HEADER_LIMIT)
        .max_buf_size(HEADER_LIMIT)
        // Queues body frames where it would otherwise copy them.
        .writev(true)
        .serve_connection(TokioIo::new(WriteTimeout::new(stream, state.settings.idle_timeout)), service);
    tokio::pin!(connection);

    // Clients try again when a used connection closes, but not when a new one does.
    let is_time_to_go = async {
        draining.cancelled().await;
        let _ = timeout(FIRST_REQUEST, asked.notified()).await;
    };
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = is_time_to_go => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

/// A connection has `files` unless it uses TLS.
async fn route(
    state: &Arc<State>,
    role: Role,
    client: SocketAddr,
    files: Option<Files>,
    request: Request<Incoming>,
) -> Response {
    let (request, body) = request.into_parts();
    let verdict = |is_well: bool, problem: &'static str| match is_well {
        true => respond(StatusCode::OK, TEXT, whole("ok\n")),
        false => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, whole(problem)),
    };
    let origin = match (role, request.uri.path()) {
        (Role::Pods, _) => Origin::Pod,
        (_, "/healthz") => {
            return verdict(state.heartbeat.is_beating(), "a serving loop has stopped turning\n");
        }
        (_, "/readyz") => return verdict(!state.draining.is_cancelled(), "shutting down\n"),
        (Role::Node, login::REALM) if client.ip().is_loopback() => {
            return login::answer(&request, body).await;
        }
        (_, "/metrics") => return metrics(state),
        (Role::Node, _) if client.ip().is_loopback() => Origin::Node,
        (Role::Node, _) => Origin::Remote,
        _ => {
            return respond(
                StatusCode::NOT_FOUND,
                TEXT,
                whole("this port serves /metrics, /healthz and /readyz\n"),
            );
        }
    };
    pull::handle(state, (origin, client), files, &request).await
}

fn metrics(state: &State) -> Response {
    let page = nearpull_history::page(&Process {
        images: &state.images,
        history: &state.history,
        commit: state.settings.commit,
        connections: state.connections.len(),
        last_request: state.last_request.load(Relaxed),
        bypass: state.bypass.load(Relaxed),
        agent: state.agent.lock().clone(),
        unpacking: state.unpacking(),
        peer_uploaded_bytes: state.peer_uploads.bytes(),
    });
    respond(StatusCode::OK, nearpull_history::CONTENT_TYPE, whole(page))
}
