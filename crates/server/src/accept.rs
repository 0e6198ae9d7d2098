//! The serving loop of one listener.

use std::{fs::File, io, net::SocketAddr, sync::Arc, time::Duration};

use nearpull_history::Refusal;
use nearpull_oci::{ErrorBody, ErrorCode};
use rustix::{io::Errno, net::SendFlags};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::{MissedTickBehavior, interval, sleep},
};
use tracing::warn;

use crate::{connection, listener::Role, peer, state::State};

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(10);

/// Accepts until the server drains. `index` is this loop's place in the heartbeat; `places` bounds its connections.
pub async fn run(state: Arc<State>, index: usize, role: Role, listener: TcpListener, places: Arc<Semaphore>) {
    let mut spare = spare_descriptor();
    let mut idle = interval(state.heartbeat.interval());
    idle.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        state.heartbeat.beat(index);
        let accepted = tokio::select! {
            biased;
            () = state.draining.cancelled() => break,
            accepted = listener.accept() => accepted,
            _ = idle.tick() => continue,
        };
        match accepted {
            Ok((stream, client)) => admit(&state, role, stream, client, &places),
            // A connection left in the queue would hang its pull, so a descriptor is kept to turn it away with.
            Err(error) if is_out_of_descriptors(&error) && spare.take().is_some() => {
                if let Ok(Ok((stream, _))) = tokio::time::timeout(Duration::ZERO, listener.accept()).await {
                    refuse(&state, stream, Refusal::Descriptors, "nearpull has run out of file descriptors");
                }
            }
            Err(_) => sleep(PAUSE_AFTER_ERROR).await,
        }
        spare = spare.or_else(spare_descriptor);
    }
    drop(listener);
    loop {
        state.heartbeat.beat(index);
        idle.tick().await;
    }
}

fn spare_descriptor() -> Option<File> {
    File::open("/").ok()
}

fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

fn admit(state: &Arc<State>, role: Role, stream: TcpStream, client: SocketAddr, places: &Arc<Semaphore>) {
    let client = SocketAddr::new(client.ip().to_canonical(), client.port());
    if role == Role::Pods && !state.settings.pods.allows(client.ip()) {
        return refuse(state, stream, Refusal::Source, "this address is not in pods.allowed_sources");
    }
    let Ok(place) = places.clone().try_acquire_owned() else {
        return refuse(state, stream, Refusal::Connections, "nearpull is at its limit of connections");
    };
    let shared = state.clone();
    state.connections.spawn(async move {
        match role {
            Role::Peers => Box::pin(peer::serve(shared, stream)).await,
            _ => connection::serve(shared, role, stream, client).await,
        }
        drop(place);
    });
}

/// Answers without reading the request, and so without holding anything.
fn refuse(state: &State, stream: TcpStream, reason: Refusal, message: &str) {
    state.history.requests.note_refusal(reason);
    if let Some(left_out) = state.failure_log.admit() {
        warn!(left_out, "refused a connection: {message}");
    }
    let (status, code) = match reason {
        Refusal::Source => ("403 Forbidden", ErrorCode::Denied),
        _ => ("503 Service Unavailable", ErrorCode::Unavailable),
    };
    let body = ErrorBody::render(code, message);
    let headers =
        format!("content-type: application/json\r\ncontent-length: {}\r\nconnection: close", body.len());
    let _ = rustix::net::send(
        &stream,
        format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes(),
        SendFlags::NOSIGNAL,
    );
    let _ = rustix::net::shutdown(&stream, rustix::net::Shutdown::Write);
    let _ = rustix::io::read(&stream, &mut [0; 4096]);
}
