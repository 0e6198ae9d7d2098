//! Whether bytes are piling up in a socket, which tells a slow network from a slow reader.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

/// So many unread bytes are more than a burst.
const BACKLOG: u64 = 256 << 10;
/// Looking takes system calls, so it is done once in so many bytes.
const LOOK_EVERY: usize = 128 << 10;

/// Set while a connection's bytes arrive faster than this process reads them.
#[derive(Debug, Clone, Default)]
pub struct Backlog(Arc<AtomicBool>);

impl Backlog {
    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// A socket that keeps a [`Backlog`] up to date.
pub struct Watched {
    socket: TcpStream,
    backlog: Backlog,
    since_look: usize,
}

impl Watched {
    pub fn new(socket: TcpStream) -> (Self, Backlog) {
        let backlog = Backlog::default();
        (Self { socket, backlog: backlog.clone(), since_look: 0 }, backlog)
    }
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        self.since_look += buffer.filled().len() - before;
        if self.since_look >= LOOK_EVERY {
            self.since_look = 0;
            let unread = rustix::io::ioctl_fionread(&self.socket).unwrap_or_default();
            // A new connection's buffer is smaller than that, and the kernel counts its own overhead in the size.
            let buffer =
                rustix::net::sockopt::socket_recv_buffer_size(&self.socket).unwrap_or(usize::MAX) as u64;
            self.backlog.0.store(unread >= BACKLOG.min(buffer / 2), Relaxed);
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
