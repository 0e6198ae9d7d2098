//! The liveness probe of one container. During an upgrade two processes answer on the same port, so an HTTP
//! probe cannot tell which one is alive.

use std::{
    fs,
    io::{self, Read},
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            net::{SocketAddr, UnixListener, UnixStream},
        },
    },
    path::Path,
    sync::Arc,
    time::Duration,
};

use nearpull_oci::Digest;
use tokio::io::AsyncWriteExt;

use crate::state::State;

const TIMEOUT: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(500);

/// An abstract name, which needs no disk, and which only processes of the same container work out alike.
fn address(cache_dir: &Path) -> io::Result<SocketAddr> {
    let container = fs::read_link("/proc/self/ns/mnt")?;
    let subject =
        [container.as_os_str().as_bytes(), std::path::absolute(cache_dir)?.as_os_str().as_bytes()].concat();
    SocketAddr::from_abstract_name(format!("nearpull-{}", Digest::sha256(&subject).hex()))
}

/// Succeeds if this container's `serve` is making progress. Blocks.
pub fn probe(cache_dir: &Path) -> io::Result<()> {
    let mut stream = UnixStream::connect_addr(&address(cache_dir)?)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.read_exact(&mut [0])
}

pub async fn answer(state: Arc<State>) {
    let bind = || {
        let listener = UnixListener::bind_addr(&address(&state.settings.cache_dir)?)?;
        listener.set_nonblocking(true)?;
        tokio::net::UnixListener::from_std(listener)
    };
    loop {
        if let Ok(listener) = bind() {
            while let Ok((mut stream, _)) = listener.accept().await {
                if state.heartbeat.is_beating() {
                    let _ = tokio::time::timeout(RETRY, stream.write_all(b"\n")).await;
                }
            }
        }
        tokio::time::sleep(RETRY).await;
    }
}
