//! Whether bytes are piling up in a socket, which tells a slow network from a slow reader.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

const BACKLOG: u64 = 256 << 10;
/// A burst leaves bytes waiting too. They are a backlog only once the socket has not been emptied for this long, and
/// over this many bytes.
const LASTING: (Duration, usize) = (Duration::from_millis(50), 1 << 20);
/// Looking takes system calls, so it is done once in so many bytes.
const LOOK_EVERY: usize = 128 << 10;

/// Shows whether a connection's bytes arrive faster than this process reads them.
#[derive(Debug, Clone, Default)]
pub struct Backlog(Arc<Flags>);

#[derive(Debug, Default)]
struct Flags {
    was_seen: AtomicBool,
    is_lasting: AtomicBool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Waiting {
    /// After a burst, or a pause of this process.
    Briefly,
    /// This node is the bottleneck.
    Lasting,
}

impl Backlog {
    /// Whether bytes have been waiting since the last call.
    pub fn take(&self) -> Option<Waiting> {
        let was_seen = self.0.was_seen.swap(false, Relaxed);
        if self.0.is_lasting.load(Relaxed) {
            Some(Waiting::Lasting)
        } else {
            was_seen.then_some(Waiting::Briefly)
        }
    }
}

/// A socket that keeps a [`Backlog`] up to date.
pub struct Watched {
    socket: TcpStream,
    backlog: Backlog,
    since_look: usize,
    /// Since when the socket has had bytes waiting, and how many have been read meanwhile.
    busy: Option<(Instant, usize)>,
}

impl Watched {
    pub fn new(socket: TcpStream) -> (Self, Backlog) {
        let backlog = Backlog::default();
        (Self { socket, backlog: backlog.clone(), since_look: 0, busy: None }, backlog)
    }
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.socket).poll_read(cx, buffer);
        if read.is_pending() {
            self.busy = None;
            self.backlog.0.is_lasting.store(false, Relaxed);
        }
        ready!(read)?;
        self.since_look += buffer.filled().len() - before;
        if self.since_look >= LOOK_EVERY {
            let read = std::mem::take(&mut self.since_look);
            let unread = rustix::io::ioctl_fionread(&self.socket).unwrap_or_default();
            // A new connection's buffer is smaller than that, and the kernel counts its own overhead in the size.
            let buffer =
                rustix::net::sockopt::socket_recv_buffer_size(&self.socket).unwrap_or(usize::MAX) as u64;
            self.busy = (unread > 0)
                .then(|| self.busy.map_or((Instant::now(), 0), |(since, bytes)| (since, bytes + read)));
            let is_lasting =
                self.busy.is_some_and(|(since, bytes)| since.elapsed() >= LASTING.0 && bytes >= LASTING.1);
            let is_much = unread >= BACKLOG.min(buffer / 2);
            self.backlog.0.was_seen.fetch_or(is_much, Relaxed);
            self.backlog.0.is_lasting.store(is_lasting && is_much, Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Watched {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
